"""The commands as real processes, while things around them go wrong."""

import os
import pty
import re
import resource
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import termios
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from inspector.logs.samples import sample_path
from tests.harness import cli, read_lines, write_lines
from tests.servers import serve, wait_for

OURS = [sys.executable, "-m", "inspector"]
STYLES_AND_MOVES = re.compile(rb"\x1b\[[0-9;]*[mH]")
LEAVES_THE_SCREEN = b"\x1b[?1049l"


@pytest.fixture
def short_folder():
    """A socket's path has about 100 bytes."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


def have_ended(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return wait_for(lambda: not any(map(alive, processes)))


@contextmanager
def in_a_terminal(*arguments, **options):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (30, 120))
    modes, seen = termios.tcgetattr(theirs), bytearray()
    env = {**os.environ, "TERM": "xterm-256color", **options.pop("env", {})}
    process = psutil.Popen(
        [*OURS, *map(str, arguments)], stdin=theirs, stdout=theirs, stderr=theirs, env=env, **options
    )

    def read():
        seen.extend(os.read(ours, 1 << 16) if select.select([ours], [], [], 0.01)[0] else b"")

    process.shows = lambda text: wait_for(lambda: text in seen or text in STYLES_AND_MOVES.sub(b"", seen), read)
    process.restored = lambda: wait_for(lambda: termios.tcgetattr(theirs)[:4] == modes[:4], read)
    process.type = lambda keys: os.write(ours, keys)
    try:
        yield process
    finally:
        if process.poll() is None:
            process.kill()
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_dashboard_leaves_no_process_no_socket_and_a_working_terminal(number, tiny_model, short_folder):
    with in_a_terminal("--model", tiny_model, env={"TMPDIR": str(short_folder)}) as dashboard:
        dashboard.shows(b"Eviction order")
        wait_for(lambda: list(short_folder.glob("prefix-inspect-*/events")))
        processes = [dashboard, *dashboard.children()]
        dashboard.send_signal(number)
        assert dashboard.shows(LEAVES_THE_SCREEN) and dashboard.restored() and have_ended(processes)
        assert not list(short_folder.glob("prefix-inspect-*"))


def test_a_full_disk_stops_a_recording_aloud_and_what_was_written_opens(tmp_path, tokenizer):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))

    log = write_lines(tmp_path / "log", read_lines(sample_path("support_bot")) * 60)
    with in_a_terminal(
        "watch", log, "--no-model", "--interval", 0, "--record", tmp_path / "r", preexec_fn=small_disk
    ) as ui:
        ui.shows(b"recording stopped")
        ui.type(b"q")
        assert ui.shows(LEAVES_THE_SCREEN) and ui.wait() == 0
    result = cli("replay", tmp_path / "r", "--json")
    assert (result.exit_code, "cut short" in result.stderr, '"requests": 0' in result.stdout) == (0, True, False)


def test_an_engine_killed_in_mid_run_leaves_a_report_of_what_was_measured(tiny_model, tmp_path):
    log = write_lines(tmp_path / "log", read_lines(sample_path("support_bot")) * 200)
    arguments = ["analyze", log, "--engine", "--model", tiny_model, "--num-blocks", 99]
    with in_a_terminal(*arguments) as analysis:
        analysis.shows(b"0 of 2,400")
        [engine] = analysis.children()
        engine.kill()
        assert analysis.shows(b"Hit rate") and analysis.shows(b"engine was killed") and analysis.wait() == 2


def test_a_killed_server_leaves_no_socket_and_a_second_one_takes_nothing_of_the_first(tiny_model, short_folder):
    events = ["--model", tiny_model, "--events", f"ipc://{short_folder}/kv"]
    with serve(*events) as server:
        port = server.url.rpartition(":")[2]
        assert "already in use" in cli("serve", "--port", port).stderr
        assert "Another process listens" in cli("serve", "--port", 0, *events).stderr
        assert (short_folder / "kv").is_socket()
        children = psutil.Process(server.pid).children()
        server.kill()
        assert have_ended(children) and not (short_folder / "kv").exists()


def test_binding_takes_over_a_dead_socket_but_no_other_file(short_folder):
    path = short_folder / "kv"
    arguments = ["attach", f"ipc://{path}", "--bind", "--json", "--duration", 0]
    path.write_text("mine")
    assert ("is no socket" in cli(*arguments).stderr, path.read_text()) == (True, "mine")
    path.unlink()
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    assert (cli(*arguments).exit_code, path.exists()) == (0, False)


def test_two_first_runs_at_once_share_one_saved_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFIX_INSPECT_CACHE", str(tmp_path))
    runs = [subprocess.Popen([*OURS, "analyze", "sample:tenants", "--json"], stdout=subprocess.PIPE) for _ in range(2)]
    outputs = {run.communicate()[0].decode() for run in runs}
    assert outputs == {cli("analyze", "sample:tenants", "--json").stdout}
    assert len(list((tmp_path / "tokenizers").iterdir())) == 1


@pytest.mark.parametrize("arguments", [["analyze", "sample:tenants"], ["analyze", "sample:tenants", "--json"]])
def test_a_closed_pipe_is_quiet_and_no_failed_gate(arguments, tokenizer):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*OURS, *arguments], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_to_a_full_disk_is_a_message(tokenizer):
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([*OURS, "analyze", "sample:tenants"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (2, "Error: No space left on device.\n")


def test_ctrl_c_ends_a_long_run_quietly():
    # A test run in the background ignores the signal, and its children would too.
    with in_a_terminal("analyze", "-", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as analysis:
        analysis.shows(b"Reading the log")
        analysis.send_signal(signal.SIGINT)
        assert analysis.wait(60) == 128 + signal.SIGINT


@pytest.mark.parametrize("module", ["click", "inspector.cli.watch", "msgspec", "tokenizers"])
def test_ctrl_c_during_an_import_ends_quietly(module):
    script = f"""
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, args: event == "import" and args[0] == {module!r} and signal.raise_signal(signal.SIGINT))
runpy.run_module("inspector", run_name="__main__")
"""
    result = subprocess.run([sys.executable, "-c", script, "analyze", "sample:tenants"], capture_output=True)
    assert (result.returncode in (-signal.SIGINT, 128 + signal.SIGINT), result.stderr) == (True, b"")


def test_a_helper_process_ends_with_its_parent(tmp_path):
    script = "import time, engine.helper as h; h.run_helper(lambda name: open(name, 'w') and time.sleep(600))"
    (tmp_path / "slow.py").write_text(script)
    ask = f"from engine.helper import ask_helper; ask_helper('slow', {str(tmp_path / 'began')!r})"
    with psutil.Popen([sys.executable, "-c", ask], env={**os.environ, "PYTHONPATH": str(tmp_path)}) as parent:
        wait_for((tmp_path / "began").exists)
        helpers = parent.children()
        parent.kill()
    assert len(helpers) == 1 and have_ended(helpers)


def test_a_models_own_code_is_never_run(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = '"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M", "AutoTokenizer": ["own.T", "own.T"]'
    for name in ("config.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text().replace("{", f'{{"auto_map": {{{classes}}},', 1))
    result = cli("analyze", "sample:tenants", "--engine", "--model", folder, "--cache-memory", "1MB")
    assert (result.exit_code, (tmp_path / "ran").exists()) == (0, False)
