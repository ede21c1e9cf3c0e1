"""`agent:` in place of a path, its groups, and `--since`."""

import json
import os
import time
from datetime import UTC, datetime

import pytest

import inspector
from inspector.logs.agents import AGENTS
from inspector.logs.files.paths import expand
from tests.harness import cli, report, write_lines

NOW, DAY = time.time(), 86_400


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "ho[m]e"))
    for variable in {store.variable for stores in AGENTS.values() for store in stores} - {None}:
        monkeypatch.delenv(variable, raising=False)
    return tmp_path / "ho[m]e"


def put(path, records=()):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_lines(path, records)


def claude_session(number, cwd, size, start=NOW - 600):
    session = f"{number:08}-0000-0000-0000-000000000000"
    for turn in range(4):
        usage = {"input_tokens": 0, "cache_read_input_tokens": size * turn, "cache_creation_input_tokens": size}
        yield {
            "type": "assistant",
            "sessionId": session,
            "cwd": cwd,
            "uuid": f"{number}-{turn}",
            "timestamp": start + 60 * turn,
            "message": {"id": f"{number}-{turn}", "role": "assistant", "model": "claude-sonnet-4-5", "usage": usage},
        }


SESSIONS = {
    "claude-code": [".claude/projects/p/s.jsonl", ".claude/projects/p/s/subagents/agent-a.jsonl"],
    "codex": [".codex/archived_sessions/rollout-b.jsonl", ".codex/sessions/2026/03/01/rollout-a.jsonl"],
    "pi": [".pi/agent/sessions/--p--/s.jsonl"],
    "opencode": [".local/share/opencode/opencode.db"],
    "gemini-cli": [".gemini/tmp/p/chats/session-a.json", ".gemini/tmp/p/chats/session-b.jsonl"],
    "cline": [
        ".cline/data/tasks/1/ui_messages.json",
        ".config/Code/User/globalStorage/saoudrizwan.claude-dev/tasks/2/ui_messages.json",
    ],
}
OTHERS = [
    *(".claude/.credentials.json", ".claude/history.jsonl", ".claude/projects/p/memory/notes.jsonl"),
    *(".codex/auth.json", ".codex/history.jsonl", ".pi/agent/auth.json", ".local/share/opencode/auth.json"),
    *(".gemini/oauth_creds.json", ".gemini/tmp/p/logs.json", ".cline/data/secrets.json"),
    ".cline/data/tasks/1/settings.json",
]


def test_an_agents_name_stands_for_its_sessions_and_nothing_else_of_its(home):
    assert list(expand(["agent:"], may_be_empty=True)) == []
    every = {name for names in SESSIONS.values() for name in names}
    for name in (*every, *OTHERS):
        put(home / name)
    for agent, names in {**SESSIONS, "": every}.items():
        assert {listed.file for listed in expand([f"agent:{agent}"])} == {str(home / name) for name in names}


def test_a_variable_moves_the_sessions(home, monkeypatch):
    put(home / ".claude/projects/p/s.jsonl", claude_session(1, "/a", 2000))
    put(home / "moved/projects/p/s.jsonl", claude_session(2, "/a", 3000))
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(home / "moved"))
    assert inspector.analyze("agent:claude-code").prompt_tokens == 30_000


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["agent:pi"], ".pi/agent/sessions"),
        (["agent:"], ".jsonl\n  codex "),
        (["agent:clod"], "agent:claude-code"),
        (["agent:", "--since", "01/02/2026"], "such as 7d"),
    ],
)
def test_an_error_says_where_it_looked_or_what_it_takes(arguments, said):
    result = cli("analyze", *arguments)
    assert result.exit_code == 2
    assert said in result.stderr


def test_projects_and_sessions_are_listed_dearest_first_and_redacted(home):
    for number, (cwd, size) in enumerate([("/src/ferry", 2000), ("/src/depot", 9000), ("/src/ferry", 3000)]):
        put(home / f".claude/projects/p/{number}.jsonl", claude_session(number, cwd, size))
    found = report("agent:")
    assert [(group["key"], group["requests"]) for group in found["groups"]] == [("/src/depot", 4), ("/src/ferry", 8)]
    assert [int(group["key"][:8]) for group in found["sessions"]] == [1, 2, 0]
    assert report(home / ".claude", "--group-by", "project")["groups"] == found["groups"]
    assert "depot 00000001" in cli("analyze", "agent:").stdout
    hidden = cli("analyze", "agent:", "--redact").output + json.dumps(report("agent:", "--redact"))
    assert "By project" in hidden
    assert [word for word in ("depot", "ferry", "00000001-") if word in hidden] == []


def test_since_opens_no_older_file_and_cuts_a_conversation_without_a_break(home):
    old = put(home / ".claude/projects/p/old.jsonl", claude_session(1, "/a", 2000))
    os.utime(old, (NOW - 9 * DAY,) * 2)
    start = time.time() - 7 * DAY
    put(home / ".claude/projects/p/new.jsonl", claude_session(2, "/a", 3000, start - 65))
    found = report("agent:", "--since", "7d")
    assert (found["requests"], found["prompt_tokens"], found["findings"], found["cache_drops"]) == (2, 21_000, [], [])
    assert (found["since"]["earlier_calls"], found["since"]["unopened_files"]) == (2, 1)
    assert "without 2 earlier calls and 1 older file" in cli("analyze", "agent:", "--since", "168h").stdout
    assert inspector.analyze("agent:", since=datetime.fromtimestamp(start, UTC)).requests == 2
    assert "No call was made since" in cli("analyze", "agent:", "--since", "90m").stderr


def test_sessions_that_are_cut_to_their_last_call_are_not_taken_for_one_conversation(home):
    for number, size in enumerate((9000, 20_000, 3000)):
        *earlier, last = claude_session(number, "/a", size, NOW - DAY - 150 + number)
        if number == 2:
            last["message"]["usage"] = {
                "input_tokens": 0,
                "cache_read_input_tokens": 0,
                "cache_creation_input_tokens": 12_000,
            }
        put(home / f".claude/projects/p/{number}.jsonl", [*earlier, last])
    found = report("agent:", "--since", datetime.fromtimestamp(NOW - DAY, UTC).isoformat())
    # The one break is against the call before it in its own session, which --since left out.
    breaks = [(drop["index"], drop["previous_index"], drop["lost_tokens"]) for drop in found["cache_drops"]]
    assert (found["requests"], breaks) == (3, [(11, 10, 9000)])


def test_since_keeps_calls_with_no_date_and_says_so():
    found = inspector.analyze([{"prompt_token_ids": [1, 2, 3], "timestamp": 5}], since="1h")
    assert found.requests == 1
    assert any("--since cannot" in warning for warning in found.warnings)
