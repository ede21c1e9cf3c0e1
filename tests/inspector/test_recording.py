"""Recordings: what is written opens again, whole, cut short or damaged."""

import errno
import json
import random

import msgpack
import pytest

from engine.config import EngineConfig
from inspector.logs.demo_traffic import demo_traffic
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.report.monitor_json import summary
from inspector.sources.backends import CacheOnly
from inspector.sources.monitor import Monitor
from inspector.sources.playback import Playback
from inspector.sources.recorder import Recorder
from inspector.sources.sender import Sender
from tests.harness import DATA, cli
from tests.servers import STREAMS

FIXTURE = DATA / "recording_v1.rec"


def played(path):
    monitor = Monitor(Encoder(TextOptions()), decodes=False)
    Playback(monitor, str(path))
    while monitor.pump():
        pass
    return monitor


def recording_tour(path):
    sender = Sender(
        CacheOnly(EngineConfig(num_blocks=48)), Encoder(TextOptions()), demo_traffic(), max_tokens=1, interval=0
    )
    sender.monitor.recorder = Recorder(str(path))
    sender.start()
    return sender


def test_a_replay_has_the_same_moments_causes_and_text_and_needs_no_model(tmp_path, monkeypatch):
    sender = recording_tour(tmp_path / "r")
    while sender.monitor.pump():
        pass
    sender.monitor.close()
    monkeypatch.delattr("engine.text.store.load_tokenizer")
    live, again = sender.watched, played(tmp_path / "r").caches[0]
    assert again.timeline.end == live.timeline.end
    for watched in (live, again):
        watched.confirm_causes()
    for position in (30, 111, live.timeline.end):
        before, after = (watched.timeline.at(position) for watched in (live, again))
        assert before.pool.blocks == after.pool.blocks
        assert list(map(live.cause_label, before.prompts.values())) == list(
            map(again.cause_label, after.prompts.values())
        )
    assert "support assistant" in again.text(after.prompts[1].token_ids)
    assert summary(played(tmp_path / "r")) == summary(sender.monitor)


def test_the_version_1_fixture_opens_whole():
    result = cli("replay", FIXTURE, "--json")
    state, kept = json.loads(result.stdout), json.loads(FIXTURE.with_suffix(".json").read_text())
    caches = [cache for source in state["sources"] for cache in source["caches"]]
    assert (result.stderr, state["malformed"]) == ("", 0)
    assert {name: state[name] for name in kept["totals"]} == kept["totals"]
    assert [{name: cache[name] for name in own} for cache, own in zip(caches, kept["caches"], strict=True)] == kept[
        "caches"
    ]
    assert [finding["kind"] for finding in caches[0]["findings"]] == ["volatile_value"]


def test_a_file_cut_anywhere_opens_up_to_its_last_whole_batch(tmp_path):
    whole, cut, batches = FIXTURE.read_bytes(), tmp_path / "cut", []
    for length in range(100, len(whole), len(whole) // 25):
        cut.write_bytes(whole[:length])
        monitor = played(cut)
        batches.append(sum(stats.batches for stats in monitor.streams))
        assert not any(stats.malformed for stats in monitor.streams)
    assert batches == sorted(batches)
    assert (batches[0], batches[-1] > 20) == (0, True)
    result = cli("replay", cut, "--json")
    assert (result.exit_code, "cut short" in result.stderr) == (0, True)


def test_a_damaged_file_gives_a_result_or_a_clear_error(tmp_path):
    rng, whole = random.Random(0), FIXTURE.read_bytes()
    for _ in range(20):
        damaged = bytearray(whole)
        for _ in range(rng.choice([1, 5, 40])):
            damaged[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
        (tmp_path / "r").write_bytes(damaged)
        assert cli("replay", tmp_path / "r", "--json").exit_code in (0, 2)


def test_a_bare_capture_of_frames_opens_too():
    assert json.loads(cli("replay", STREAMS / "sglang_1.0.1_lib.msgpack", "--json").stdout)["resident_blocks"] == 23


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not a recording"),
        (b'{"prompt": "a"}', "use `watch`"),
        (msgpack.packb({"format": "prefix-inspect recording", "version": 2}), "format version 2"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, content, words):
    (tmp_path / "r").write_bytes(content)
    result = cli("replay", tmp_path / "r", "--json")
    assert (result.exit_code, words in result.stderr) == (2, True)


def test_a_full_disk_stops_the_recording_aloud_and_nothing_else(tmp_path):
    class Full:
        def write(self, _=None):
            raise OSError(errno.ENOSPC, "No space left on device")

        close = write

    sender = recording_tour(tmp_path / "r")
    sender.monitor.recorder._file.close()
    sender.monitor.recorder._file = Full()
    while sender.monitor.pump():
        pass
    [warning] = sender.monitor.take_warnings()
    assert ("No space left" in warning, sender.watched.timeline.live.num_prompts) == (True, 31)
