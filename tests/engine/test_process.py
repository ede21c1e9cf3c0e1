"""The child process and its sockets, for real."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from engine import events as ev
from engine.commands import Cancel, Clear, Start, Submit
from engine.config import EngineConfig, SamplingParams
from engine.process.parent import EngineProcess
from engine.process.stream import Publisher, Subscriber
from inspector.view.timeline import Timeline


def fold_until(source, timeline, done):
    deadline = time.monotonic() + 120
    while not done():
        assert time.monotonic() < deadline, timeline.live.failure
        for batch in source.receive(timeout=0.05):
            timeline.add(batch)


def test_an_engine_process_from_start_to_death(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "engine.py").write_text("raise SystemExit('the user has an engine.py too')")
    monkeypatch.chdir(tmp_path)
    ours, theirs = Timeline(), Timeline()
    view, late = ours.live, theirs.live
    with EngineProcess() as process:
        process.send(Start(EngineConfig(model=tiny_model, num_blocks=40, min_decode_seconds=0.2)))
        process.send(Submit(1, tuple(range(40)), "a", SamplingParams(max_tokens=1)))
        process.send(Submit(2, tuple(range(41)), "a", SamplingParams(max_tokens=400, ignore_eos=True)))
        fold_until(process, ours, lambda: 2 in view.prompts and view.prompts[2].output_ids)
        assert view.prompts[2].cached_tokens == 32

        subscriber = Subscriber(process.endpoint)
        fold_until(subscriber, theirs, lambda: late.info)
        assert late.prompts[2].status == "decoding"
        process.send(Cancel(2))
        fold_until(subscriber, theirs, lambda: not late.active)
        fold_until(process, ours, lambda: not view.active)
        subscriber.close()
        assert late.prompts[2].output_ids == view.prompts[2].output_ids
        assert late.pool.free_order() == view.pool.free_order()

        process.send(Clear())
        fold_until(process, ours, lambda: not view.pool.num_idle)

        os.kill(process.pid, signal.SIGKILL)
        fold_until(process, ours, lambda: view.failure)
        assert "killed" in view.failure
        process.send(Clear())
    assert not Path(process.endpoint.removeprefix("ipc://")).parent.exists()
    # As a thread does that was still starting it when the user quit.
    process.send(Clear())


PARENT = """
import time
from engine.process.parent import EngineProcess
process = EngineProcess()
while not process.receive(timeout=1):
    pass
print(process.pid, process.endpoint, flush=True)
time.sleep(600)
"""


def test_the_engine_ends_with_a_killed_parent_and_leaves_no_socket():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE, text=True) as parent:
        pid, endpoint = parent.stdout.readline().split()
        child = psutil.Process(int(pid))
        folder = Path(endpoint.removeprefix("ipc://")).parent
        mode = folder.stat().st_mode & 0o777
        parent.kill()
    deadline = time.monotonic() + 60
    with pytest.raises(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        raise psutil.NoSuchProcess(child.pid)
    assert (mode, folder.exists()) == (0o700, False)


def test_a_stalled_subscriber_never_blocks_and_resumes_at_a_snapshot():
    snapshot = ev.Snapshot(ev.Ready("m", "cpu", "float32", 4, 1, 8), (), (0,), (), 0)
    with tempfile.TemporaryDirectory() as folder:
        publisher = Publisher(f"ipc://{folder}/s", backlog=5)
        subscriber = Subscriber(f"ipc://{folder}/s", backlog=5)
        assert publisher.someone_subscribed(timeout=30)
        for step in range(2000):
            publisher.publish(ev.Batch(0.0, step, (ev.Loading("x" * 10_000),)))
        received, deadline = [], time.monotonic() + 60
        while not any(snapshot in batch.events for batch in received):
            assert time.monotonic() < deadline
            publisher.publish(ev.Batch(0.0, 2000, (snapshot,) if publisher.someone_subscribed() else ()))
            received += subscriber.receive(timeout=0.05)
        subscriber.close()
        publisher.close()
    steps = [batch.step for batch in received[:-1]]
    assert 0 < len(steps) < 2000
    assert steps == list(range(len(steps)))
