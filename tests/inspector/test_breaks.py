"""Findings from usage alone, and the providers' own diagnoses."""

import json
import re
from datetime import UTC, datetime

import pytest

from inspector.sources.proxy.credentials import CredentialFilter
from tests.harness import DATA, per_request, report, write_lines
from tests.inspector.test_hosted import RULES, START, claude, questions
from tests.inspector.test_usage import SESSION, claude_code
from tests.traffic import assistant, user

EXPECTED = json.loads((DATA / "sessions" / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_session_gets_its_cause_its_breaks_and_its_loss(name):
    summary, want = report(DATA / "sessions" / f"{name}.jsonl.gz"), EXPECTED[name]
    assert (summary["requests"], len(summary["cache_drops"])) == (want["requests"], want["breaks"])
    assert len(summary["findings"]) == bool(want["cause"])
    for finding in summary["findings"]:
        assert re.search(want["cause"], f"{finding['kind']} {finding['where']}")
        assert finding["lost_tokens"] == pytest.approx(want["lost_tokens"], rel=0.001)
        assert sum(drop["lost_cost"] for drop in summary["cache_drops"]) == pytest.approx(finding["lost_cost"])
        assert (finding["saved_cost"] is None) == (name == "pauses_overnight")


def calls(*steps, model="claude-sonnet-4-6", session="s"):
    """A step is (minute, read, written), and what else its reply has."""
    for minute, read, written, *more in steps:
        usage = {"input_tokens": 3, "cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        reply = {"type": "message", "model": model, "usage": usage, **dict(*more)}
        yield {"timestamp": START + 60 * minute, "session_id": session, "response": reply}


def findings(tmp_path, records):
    return report(write_lines(tmp_path / "log.jsonl", list(records)))["findings"]


def diagnosed(reason):
    return {"diagnostics": {"cache_miss_reason": {"type": reason}}}


def test_the_longer_lifetime_is_priced_with_its_dearer_writes(tmp_path):
    [found] = findings(tmp_path, calls((0, 0, 100_000), (10, 0, 101_000), (20, 0, 102_000)))
    # 303,000 tokens are written at $3.75 a million now. Then 102,000 are at $6, and 201,006 are read at $0.30.
    assert found["saved_cost"] == pytest.approx(0.303 * 3.75 - 0.102 * 6 - 0.201 * 0.3, abs=0.0001)
    [found] = findings(tmp_path, calls((0, 0, 20_000), (10, 0, 21_000), (11, 21_000, 150_000)))
    assert (found["saved_cost"], found["advice"].startswith("Keep this lifetime")) == (None, True)


def test_two_causes_are_two_steps_that_sum(tmp_path):
    steps = (0, 0, 90_000), (10, 0, 91_000), (11, 0, 92_000, diagnosed("tools_changed")), (21, 0, 93_000)
    summary = report(write_lines(tmp_path / "log.jsonl", list(calls(*steps))))
    assert [one["kind"] for one in summary["findings"]] == ["tool_set_changed", "expiry"]
    left = summary["cost"]["total"] - sum(one["saved_cost"] for one in summary["findings"])
    assert left == pytest.approx(0.093 * 6 + 0.273 * 0.3, abs=0.0002)


@pytest.mark.parametrize(
    ("last", "kind"),
    [
        ((3, 21_000, 3000), "history_rewritten"),
        ((3, 12_000, 12_000), "opening_held"),
        ((3, 0, 24_000), "unknown"),
        ((30, 0, 24_000, diagnosed("system_changed")), "system_changed"),
        ((30, 0, 24_000, diagnosed("previous_message_not_found")), "expiry"),
        ((3, 12_000, 2000), None),
    ],
)
def test_what_a_read_falls_back_to_tells_the_cause(last, kind, tmp_path):
    found = findings(tmp_path, calls((0, 12_000, 8000), (1, 20_000, 1000), (2, 21_000, 2000), last))
    assert [one["kind"] for one in found] == ([kind] if kind else [])


def test_a_conversation_that_is_never_written_lacks_a_mark(tmp_path):
    records = list(calls(*((minute, 0, 0) for minute in range(3))))
    for at, record in enumerate(records):
        record["response"]["usage"]["input_tokens"] = 20_000 + 1000 * at
    assert [(one["kind"], one["lost_tokens"]) for one in findings(tmp_path, records)] == [("breakpoint", 41_000)]


@pytest.mark.parametrize(
    ("reason", "differs"),
    [("system_changed", []), ("tools_changed", [{"index": 1, "provider": "tools_changed", "ours": "system"}])],
)
def test_a_diagnosis_that_is_not_ours_is_reported(reason, differs, tmp_path):
    first, second = questions(2)
    bodies = claude(first, rules=f"Mode: plan\n{RULES}"), claude([user(first), assistant("Yes."), user(second)])
    replies = calls((0, 0, 1800), (1, 0, 1795, diagnosed(reason)))
    log = write_lines(
        tmp_path / "log.jsonl", [{"request": body, **one} for body, one in zip(bodies, replies, strict=True)]
    )
    summary = report(log)
    assert (summary["diagnosis_disagreements"], "own diagnosis" in summary["verdict"]) == (differs, bool(differs))
    assert per_request(tmp_path, log)[1]["provider_diagnosis"] == reason


def test_the_proxy_keeps_a_diagnosis_as_it_is():
    reply = diagnosed("tools_changed") | {"prompt_cache_diagnostics": {"type": "cache_miss", "reason": "model_changed"}}
    assert CredentialFilter().body(reply) == reply


def test_no_fix_wins_back_an_entry_that_had_expired(tmp_path):
    [found] = findings(tmp_path, [*calls((0, 0, 90_000)), *calls((20, 0, 91_000), model="claude-opus-4-6")])
    assert (found["kind"], found["saved_tokens"]) == ("expiry", None)
    [found] = findings(tmp_path, calls((0, 0, 90_000), (20, 0, 91_000, diagnosed("system_changed"))))
    assert (found["kind"], found["saved_tokens"]) == ("system_changed", None)


def test_the_first_call_since_a_time_is_set_against_the_last_before_it(tmp_path):
    log = write_lines(tmp_path / "log.jsonl", list(calls((0, 0, 90_000), (1, 90_000, 1000), (90, 0, 92_000))))
    summary = report(log, "--since", datetime.fromtimestamp(START + 3600, UTC).isoformat())
    assert (summary["requests"], [drop["lost_tokens"] for drop in summary["cache_drops"]]) == (1, [91_003])


def test_both_branches_of_a_fork_go_on_without_a_break_and_under_their_own_ids(tmp_path):
    shared = (0, 20_000, 0), (1, 500, 19_997)
    for name, first, step in (("a", 2, 900), ("b", 3, 1000)):
        own = [(first + 2 * at, step + 3, 20_494 + step * at) for at in range(3)]
        lines = claude_code(*shared, *own, *([(30, 25_000, 0)] if name == "b" else []))
        for line in lines[1:]:
            line["sessionId"] = SESSION[:-1] + name
        text = "\n".join(map(json.dumps, lines))
        (tmp_path / f"{name}.jsonl").write_text(re.sub(r"msg ([2-9])", rf"msg {name}\1", text))
    assert [(drop["cause"], drop["session"][-1]) for drop in report(tmp_path)["cache_drops"]] == [("expiry", "b")]
