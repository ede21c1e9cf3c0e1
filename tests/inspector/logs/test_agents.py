"""Coding agents' sessions."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from engine.errors import UserError
from inspector.logs.envelopes.call import Logged, PassedOver
from inspector.logs.envelopes.table import ENVELOPES
from inspector.logs.fields import fields
from inspector.logs.reader import read_logs
from inspector.logs.request import TYPED, Event
from tests.harness import cli, report, write_lines
from tests.inspector.logs import agents
from tests.inspector.logs.agents import FOLDER, MODEL
from tests.inspector.logs.exports import MESSAGES, START

COMPACTION, REWIND, SETTINGS = (Event.COMPACTION,), (Event.REWIND,), (Event.NEW_SETTINGS,)


def calls_of(*files):
    return list(read_logs(map(str, files)).all_requests())


def counts(call):
    return call.reported_prompt_tokens, call.reported_cached_tokens, call.reported_written_tokens


@pytest.mark.parametrize(
    ("session", "project", "events"),
    [
        (agents.pi, FOLDER, [(), (), SETTINGS, COMPACTION, REWIND]),
        (agents.opencode, FOLDER, [(), SETTINGS, COMPACTION, COMPACTION]),
        (agents.cline, FOLDER, [(), SETTINGS, COMPACTION]),
        (agents.atif, None, [(), COMPACTION, ()]),
    ],
)
def test_each_call_has_its_counts_and_what_came_before_it(tmp_path, session, project, events):
    calls = calls_of(write_lines(tmp_path / "log", session()))
    assert [call.events for call in calls] == events
    assert {(*counts(call), call.model, call.project) for call in calls} == {(2503, 2000, 500, MODEL, project)}
    assert len({call.session for call in calls}) == 1
    assert all(START < call.time < START + 10 for call in calls)


def test_a_count_that_is_no_number_is_reported(tmp_path):
    lines = agents.pi()
    lines[2]["message"]["usage"]["input"] = "n/a"
    log = read_logs([str(write_lines(tmp_path / "log", lines))])
    assert ([skip.place.line for skip in log.skipped], len(log.promptless)) == ([3], 4)


def test_a_fork_of_a_pi_session_counts_its_past_once(tmp_path):
    header, *entries = agents.pi()
    write_lines(tmp_path / "a.jsonl", [header, *entries[:4]])
    write_lines(tmp_path / "b.jsonl", [header | {"id": "fork"}, *entries])
    calls = calls_of(tmp_path)
    assert [(call.session, call.reported_long_tokens) for call in calls] == [("s", 500)] * 2 + [("fork", 500)] * 3
    assert calls[2].follows == calls[1].call_id[1]


def test_gemini_clis_lines_and_its_older_object_give_each_call_once_with_its_project(tmp_path):
    (chats := tmp_path / "ferry/chats/parent").mkdir(parents=True)
    (tmp_path / "ferry/.project_root").write_text(FOLDER)
    header, *lines = agents.gemini_cli(kind="subagent")
    calls = calls_of(write_lines(chats / "s.jsonl", [header, *lines]))
    assert [call.events for call in calls] == [(), REWIND, COMPACTION]
    assert {(*counts(c), c.session, c.thread, c.project) for c in calls} == {(2503, 2000, None, "parent", "s", FOLDER)}
    whole = header | {"messages": [line for line in lines if line.get("tokens")]}
    assert [call.time for call in calls_of(write_lines(tmp_path / "s.json", [whole]))] == [c.time for c in calls]


@pytest.mark.parametrize(("name", "lines", "needed"), [("pi", agents.pi(), 3), ("gemini-cli", agents.gemini_cli(), 4)])
def test_a_call_is_known_as_soon_as_its_line_is(name, lines, needed):
    records = iter([Logged(TYPED, fields(line, "")) for line in lines])
    next(ENVELOPES[name].read(records))
    assert len(list(records)) == len(lines) - needed


def test_a_mini_swe_agent_trajectory_has_a_prompt_for_each_reply(tmp_path):
    calls = calls_of(write_lines(tmp_path / "a.json", agents.mini_swe_agent()))
    assert [(len(call.prompt.messages), call.reported_cached_tokens) for call in calls] == [(2, 64), (4, 64)]
    ending = [{"role": "assistant", "content": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}, MESSAGES[1]]
    assert len(calls_of(write_lines(tmp_path / "b.json", [MESSAGES + ending]))) == 2


def test_claude_trace_has_whole_prompts_with_the_usage_of_a_stream(tmp_path):
    log = read_logs([str(write_lines(tmp_path / "log", agents.claude_trace()))])
    assert [(*counts(call), call.time, call.ttft) for call in log.requests] == [(2503, 2000, 500, START, 2)]
    assert log.passed_over(PassedOver.FAILED) == 1


def test_opencodes_store_is_read_while_it_runs_and_after_with_nothing_changed(tmp_path):
    def files():
        return {path.name: path.stat().st_size for path in tmp_path.iterdir()}

    def check():
        before = files()
        assert [(c.session, c.thread) for c in calls_of(store)] == [("ses_1", None), ("ses_1", "ses_2")]
        assert files() == before

    with closing(sqlite3.connect(store := tmp_path / "open?code.db", isolation_level=None)) as database:
        database.executescript(
            "PRAGMA journal_mode = WAL; CREATE TABLE session (id, parent_id, directory, time_created);"
            "CREATE TABLE message (id, session_id, time_created, data);"
        )
        for number, parent in ((1, None), (2, "ses_1")):
            data, session = json.dumps(agents.opencode_message(number)), f"ses_{number}"
            database.execute("INSERT INTO session VALUES (?, ?, ?, ?)", (session, parent, FOLDER, number))
            database.execute("INSERT INTO message VALUES (?, ?, ?, ?)", (number, session, number, data))
        check()
        os.utime(store, (0, 0))
        assert report(store, "--since", "2026-01-01")["requests"] == 2
    check()
    assert list(files()) == [store.name]
    assert cli("explain", store, 1).exit_code == 0


def test_another_database_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE account (key)")
    with pytest.raises(UserError, match="without opencode's sessions"):
        calls_of(tmp_path / "other.db")


def test_agents_and_providers_go_in_one_report(tmp_path):
    for session in (agents.pi, agents.opencode, agents.cline, agents.gemini_cli):
        write_lines(tmp_path / f"{session.__name__}.json", session())
    found = report(tmp_path, "--group-by", "project")
    assert [(group["key"], group["requests"]) for group in found["groups"]] == [(FOLDER, 12), ("9126", 3)]
    assert found["cost"]["requests"] == 15


@pytest.mark.skipif("PREFIX_INSPECT_DATA" not in os.environ, reason="needs other people's logs")
@pytest.mark.parametrize(
    "name", ["pi-session.jsonl.gz", "opencode.db", "opencode-export.json.gz", "gemini-cli-session.json.gz"]
)
def test_real_sessions_have_their_totals(name):
    folder = Path(os.environ["PREFIX_INSPECT_DATA"], "agents")
    expected, found = json.loads((folder / "manifest.json").read_text())[name], report(folder / name)
    assert all(found[key] == expected[key] for key in ("requests", "prompt_tokens", "cached_tokens"))
