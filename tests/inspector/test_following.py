"""`watch --follow` and `watch --headless`."""

import asyncio
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
import time

import pytest

from inspector.logs.agents import AGENTS
from inspector.logs.following import Follower
from inspector.logs.records import ReadOptions
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.sources.log_feed import LogFeed
from inspector.sources.monitor import Monitor
from inspector.tui.app import InspectorApp
from tests.harness import DATA, cli, per_request, read_lines
from tests.inspector.test_usage import STEPS, claude_code, rollout
from tests.inspector.tui.conftest import Screen
from tests.servers import wait_for


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for variable in {store.variable for stores in AGENTS.values() for store in stores} - {None}:
        monkeypatch.delenv(variable, raising=False)
    return tmp_path / "home"


def text_of(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def append(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(text)


def calls(*numbers):
    return text_of({"prompt": f"p{number}", "timestamp": 1.79e9 + number} for number in numbers)


def following(*paths):
    """A function that gives the new requests, once there are this many."""
    follower = Follower(list(map(str, paths)), ReadOptions())

    def new(number):
        found = []
        wait_for(lambda: found.extend(follower.poll().all_requests()) or len(found) >= number)
        assert len(found) == number
        return found

    return new


def texts(requests):
    return [request.prompt.text for request in requests]


@pytest.mark.parametrize("is_folder", [False, True])
def test_each_call_comes_once_through_half_lines_rotation_and_truncation(is_folder, tmp_path):
    log = tmp_path / "logs" / "calls.jsonl"
    new = following(log.parent if is_folder else log)
    new(0)
    append(log, calls(0) + calls(1)[:20])
    assert texts(new(1)) == ["p0"]
    append(log, calls(1)[20:-1])
    assert texts(new(1)) == ["p1"]
    append(log, "\n" + calls(2))
    rotated = log.rename(f"{log}.1")
    append(log, calls(3))
    assert texts(new(2)) == ["p2", "p3"]
    append(rotated, calls(4))
    assert [(one.prompt.text, one.place.line) for one in new(1)] == [("p4", 4)]
    log.with_suffix(".jsonl.2").write_text(log.read_text())
    log.write_text(calls(5, 6))
    assert [(one.prompt.text, one.index) for one in new(2)] == [("p5", 5), ("p6", 6)]
    new(0)


@pytest.mark.parametrize(("name", "head"), [("prompts.txt", ""), ("prompts.csv", "prompt\n")])
def test_other_lines_wait_for_their_ending_and_may_repeat(name, head, tmp_path):
    append(log := tmp_path / name, f"{head}Say it.\nSay")
    new = following(log)
    assert texts(new(1)) == ["Say it."]
    append(log, " it.\n")
    assert texts(new(1)) == ["Say it."]


def test_a_file_that_is_written_anew_gives_its_new_calls(tmp_path):
    def write(*counts):
        events = [{"ts": 1.79e12 + at, "text": json.dumps({"tokensIn": size})} for at, size in enumerate(counts)]
        (tmp_path / "next").write_text(json.dumps([{"type": "say", "say": "api_req_started", **e} for e in events]))
        (tmp_path / "next").rename(tmp_path / "ui_messages.json")

    new = following(tmp_path / "ui_messages.json")
    write(100, 0)
    new(1)
    write(100, 200)
    assert [one.reported_prompt_tokens for one in new(1)] == [200]


def test_agents_begin_with_the_last_day_and_an_old_session_comes_whole_when_it_resumes(home):
    lines = rollout((5000, 0), (6000, 4992))
    append(old := home / ".codex/sessions/2026/old.jsonl", text_of(lines[:7]))
    os.utime(old, (0, 0))
    (folder := home / ".local/share/opencode").mkdir(parents=True)
    database = sqlite3.connect(folder / "opencode.db", isolation_level=None)
    database.executescript(
        """PRAGMA journal_mode=WAL; CREATE TABLE session (id, parent_id, directory, time_created);
        CREATE TABLE message (id, session_id, time_created, data);
        INSERT INTO session VALUES ('ses_old', NULL, '/a', 0), ('ses_new', NULL, '/b', 1)"""
    )

    def answer(session, age, size):
        message = {"role": "assistant", "time": {"created": (time.time() - age) * 1000}, "tokens": {"input": size}}
        database.execute("INSERT INTO message VALUES (?, ?, ?, ?)", (size, session, size, json.dumps(message)))

    answer("ses_old", 200_000, 100)
    answer("ses_new", 60, 200)
    new = following("agent:")
    assert [one.reported_prompt_tokens for one in new(1)] == [200]
    answer("ses_new", 0, 300)
    append(old, text_of(lines[7:]))
    assert [one.reported_prompt_tokens for one in new(3)] == [5000, 6000, 300]
    database.close()


@pytest.mark.parametrize("name", ["pauses", "subagent_in_progress_lines"])
def test_a_session_read_line_by_line_has_the_counts_and_causes_of_analyze(name, tmp_path):
    log = tmp_path / "session.jsonl"
    follower, feed = Follower([str(log)], ReadOptions()), LogFeed(Monitor(Encoder(TextOptions()), decodes=False), "")
    for record in read_lines(DATA / "sessions" / f"{name}.jsonl.gz"):
        append(log, text_of([record]))
        feed.add(follower.poll())
        while feed.pump():
            pass
    watched = feed.live.watched
    watched.ranking(watched.timeline.live)()
    live = [(one.id, one.num_tokens, one.cached_tokens) for one in watched.timeline.live.prompts.values()]
    analyzed = per_request(tmp_path, log)
    assert live == [(line["index"], line["prompt_tokens"], line["cached_tokens"]) for line in analyzed]
    broken = [one.id for one in watched.timeline.live.prompts.values() if watched.losses(one)]
    assert broken == [line["index"] for line in analyzed if line["cause"]]


def test_headless_prints_a_line_a_call_and_a_break_has_its_cause_and_price():
    lines = cli("watch", "--headless", DATA / "sessions" / "pauses.jsonl.gz").stdout.splitlines()
    assert (len(lines), sum("tokens lost" in line for line in lines)) == (60, 4)
    assert lines[12] == (
        "#12  2026-09-07T09:11:39Z  depot b2bdc7fb  33,043 tokens  read 0, written 33,040, plain 3  $0.12  "
        "expiry: Entries expire in idle gaps (30,898 tokens lost, $0.11)"
    )


def test_a_replayed_log_gets_the_hits_of_analyze(tmp_path):
    append(log := tmp_path / "ids.jsonl", text_of({"prompt_token_ids": list(range(size))} for size in (40, 70, 90)))
    printed = re.findall(r"predicted (\d+)", cli("watch", "--headless", log).stdout)
    assert list(map(int, printed)) == [line["cached_tokens"] for line in per_request(tmp_path, log)] != [0, 0, 0]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, None])
def test_the_command_waits_for_an_agent_and_ends_cleanly(ending, home):
    words, lines = [sys.executable, "-m", "inspector", "watch", "agent:", "--headless"], claude_code(*STEPS[:2])
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "Following" in process.stderr.readline()
            append(log := home / ".claude/projects/p/s.jsonl", text_of(lines[:3]))
            assert "read 0, written 19,997, plain 3" in process.stdout.readline()
            if ending:
                process.send_signal(ending)
            else:
                process.stdout.close()
                append(log, text_of(lines[3:]))
            assert process.wait(30) == (0 if ending else 128 + signal.SIGPIPE)
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()


def test_the_dashboard_waits_for_the_first_call_and_then_shows_it(tmp_path):
    monitor, log = Monitor(Encoder(TextOptions()), decodes=False), tmp_path / "log.jsonl"
    feed, follower = LogFeed(monitor, "log.jsonl"), Follower([str(log)], ReadOptions())

    async def watch():
        feed.add(follower.poll())
        async with Screen(InspectorApp(monitor)).open((120, 30)) as screen:
            assert "No call yet. Following log.jsonl." in screen.text()
            append(log, text_of(claude_code(*STEPS[:2])))
            feed.add(follower.poll())
            await screen.settle()
            assert "No call yet" not in screen.text()
            assert "2 calls: 20k read, 20.5k written, 6 plain" in screen.text()

    asyncio.run(watch())
