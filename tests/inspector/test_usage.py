"""Logs that lack their prompts, and are reported from the server's counts."""

import json

import pytest

import inspector
from tests.harness import cli, per_request, report, write_lines

SESSION = "0a0a0a0a-0000-4000-8000-000000000000"


def claude_code(*steps):
    """A step is a call, as (minute, computed, cached) and what else differs, or a line as it is."""
    lines, parent = [{"type": "file-history-snapshot", "snapshot": {}}], None
    for number, step in enumerate(steps):
        common = {"sessionId": SESSION, "version": "2.1"}
        if isinstance(step, dict):
            lines.append({**common, "uuid": (parent := f"line {number}"), **step})
            continue
        minute, computed, cached, more = (*step, {})[:4]
        usage = {"input_tokens": 3, "cache_creation_input_tokens": computed - 3, "cache_read_input_tokens": cached}
        message = {"id": f"msg {number}", "role": "assistant", "model": more.get("model", "sonnet"), "usage": usage}
        common |= {"timestamp": f"2026-03-01T10:{minute:02}:00Z", "parentUuid": parent, **more}
        lines.append(
            {**common, "type": "user", "uuid": f"ask {number}", "message": {"role": "user", "content": "Go on."}}
        )
        # A reply takes a line for each block.
        for block in "ab":
            lines.append(
                {
                    **common,
                    "type": "assistant",
                    "uuid": f"{block} {number}",
                    "parentUuid": lines[-1]["uuid"],
                    "message": message,
                }
            )
        parent = parent if more.get("isSidechain") else lines[-1]["uuid"]
    return lines


STEPS = [
    (0, 20_000, 0),
    (1, 500, 20_000),
    (2, 3000, 0, {"isSidechain": True, "parentUuid": None}),
    (20, 21_000, 0),
    (21, 500, 21_000),
    (22, 22_000, 0, {"model": "opus"}),
    (23, 500, 22_000, {"model": "opus"}),
    {"type": "system", "subtype": "compact_boundary"},
    (24, 2000, 15_000, {"model": "opus"}),
    (25, 500, 17_000, {"model": "opus"}),
    (26, 2500, 15_000, {"model": "opus", "parentUuid": "b 8"}),
    (27, 18_000, 0, {"model": "opus"}),
    (28, 18_500, 0, {"model": "opus", "version": "2.2"}),
    (29, 3, 0, {"model": "<synthetic>"}),
]


@pytest.fixture
def session(tmp_path):
    return write_lines(tmp_path / "session.jsonl", claude_code(*STEPS))


def test_a_claude_code_session_has_its_true_rate_and_no_prediction(session):
    summary, calls = report(session), [step for step in STEPS[:-1] if isinstance(step, tuple)]
    cached = sum(call[2] for call in calls)
    totals = len(calls), cached + sum(call[1] for call in calls), cached
    assert tuple(summary[key] for key in ("requests", "prompt_tokens", "cached_tokens")) == totals
    assert (summary["basis"], summary["estimated"], summary["skipped"]) == ("usage", True, [])
    assert summary["reported"]["hit_rate"] == summary["hit_rate"] == round(cached / totals[1], 6)
    assert sum(summary["uncached_tokens"].values()) == totals[1] - cached
    assert "Nothing to fix" not in summary["verdict"]


def test_each_drop_comes_with_what_the_log_shows_there(session):
    drops = {
        drop["index"]: (drop["signs"], drop["lost_tokens"], drop["fell"]) for drop in report(session)["cache_drops"]
    }
    assert drops == {
        3: (["idle"], 20_500, True),
        5: (["other_model"], 21_500, True),
        7: (["compaction"], 2000, True),
        9: (["rewind"], 2000, False),
        10: ([], 17_500, True),
        11: (["new_version"], 18_000, False),
    }


def test_every_form_of_the_report_works(session, tmp_path):
    shown = cli("analyze", session, "--html", tmp_path / "page.html").stdout
    for text in (shown, (tmp_path / "page.html").read_text(), cli("explain", session, 3).stdout):
        assert "19 minutes" in text
    assert per_request(tmp_path, session)[3]["cache_drop"] == ["idle"]
    assert inspector.analyze(session).hit_rate == report(session)["hit_rate"]
    for gate in ("--fail-under", "--fail-under-reported"):
        assert [cli("analyze", session, gate, rate).exit_code for rate in ("50%", "60%")] == [0, 1]
    assert "--num-blocks had no effect" in cli("analyze", session, "--num-blocks", 9).stderr
    for refused in (
        ["analyze", session, "--write-fixed", tmp_path / "out"],
        ["analyze", session, "--engine"],
    ):
        assert "prompts" in cli(*refused).stderr


def test_a_resumed_session_does_not_count_its_past_again(tmp_path):
    write_lines(tmp_path / "a.jsonl", claude_code(*STEPS[:2]))
    write_lines(tmp_path / "b.jsonl", claude_code(*STEPS[:4]))
    assert report(tmp_path)["requests"] == 4


def test_a_stop_hook_does_not_hide_the_break_after_it(tmp_path):
    hook = {"type": "progress", "parentUuid": "b 1", "parentToolUseID": "hook", "data": {"type": "hook_progress"}}
    log = write_lines(tmp_path / "log.jsonl", claude_code(*STEPS[:2], hook, STEPS[3]))
    assert [drop["lost_tokens"] for drop in report(log)["cache_drops"]] == [20_500]


@pytest.mark.parametrize("has_own_file", [False, True])
def test_a_subagents_calls_in_progress_lines_are_counted_once(has_own_file, tmp_path):
    inner = {"isSidechain": True, "agentId": "a1"}
    own = json.loads(json.dumps(claude_code((2, 3000, 0, inner), (3, 100, 3000, inner))).replace("msg ", "sub "))
    held = [{key: line[key] for key in ("type", "timestamp", "message")} for line in own[1:]]
    progress = [{"type": "progress", "parentToolUseID": "t", "data": {"agentId": "a1", "message": m}} for m in held]
    write_lines(tmp_path / "main.jsonl", claude_code(*STEPS[:2], *progress, (4, 500, 20_500)))
    if has_own_file:
        write_lines(tmp_path / "agent-a1.jsonl", own)
    summary = report(tmp_path)
    assert (summary["requests"], summary["cached_tokens"], summary["cache_drops"]) == (5, 43_500, [])


def rollout(*counts):
    lines, total = [("session_meta", {"id": "s"}), ("turn_context", {"model": "gpt"})], {}
    for count in counts:
        if count == "compacted":
            lines.append(("compacted", {"message": "summary"}))
            continue
        lines += [("response_item", {"type": kind}) for kind in ("reasoning", "function_call", "function_call_output")]
        last = dict(zip(("input_tokens", "cached_input_tokens"), count or (), strict=False))
        total = {key: total.get(key, 0) + tokens for key, tokens in last.items()}
        info = count and {"total_token_usage": total, "last_token_usage": last}
        lines += [("event_msg", {"type": "token_count", "info": info})] * 2
    return [
        {"timestamp": f"2026-03-01T10:00:{at:02}Z", "type": kind, "payload": payload}
        for at, (kind, payload) in enumerate(lines)
    ]


def test_a_codex_call_is_a_change_of_the_running_totals(tmp_path):
    summary = report(
        write_lines(tmp_path / "log.jsonl", rollout((5000, 0), (6000, 4992), (6000, 4992), "compacted", (3000, 2048)))
    )
    assert (summary["requests"], summary["prompt_tokens"], summary["cached_tokens"]) == (4, 20_000, 12_032)
    assert [drop["signs"] for drop in summary["cache_drops"]] == [["compaction"]]


def test_with_neither_prompts_nor_counts_the_rate_is_unknown(tmp_path):
    summary = report(log := write_lines(tmp_path / "log.jsonl", rollout(None, None)))
    assert (summary["requests"], summary["hit_rate"]) == (2, None)
    assert "Hit rate unknown" in cli("analyze", log, "--html", tmp_path / "page.html").stdout
    assert cli("analyze", log, "--fail-under", "1%").exit_code == 2


def usage(prompt, cached):
    return {"usage": {"prompt_tokens": prompt, "prompt_tokens_details": {"cached_tokens": cached}}}


@pytest.mark.parametrize(
    "text",
    [
        "model,prompt_tokens,cached_tokens\nm,100,0\nm,100,50",
        "\n".join(json.dumps({"choices": [], **usage(100, cached)}) for cached in (0, 50)),
        "\n".join(
            json.dumps({"request": {"input": "More.", "previous_response_id": "r"}, "response": usage(100, n)})
            for n in (0, 50)
        ),
    ],
    ids=["table", "replies", "history on the server"],
)
def test_any_log_of_usage_without_whole_prompts(text, tmp_path):
    summary = report(write_lines(tmp_path / "log", [text]))
    assert (summary["basis"], summary["hit_rate"]) == ("usage", 0.25)


def test_our_own_output_is_no_log_of_usage(tmp_path):
    per_request(tmp_path, "sample:support_bot")
    assert cli("analyze", tmp_path / "out.jsonl").exit_code == 2


def test_a_few_calls_without_a_prompt_are_counted_beside_a_replay(tmp_path):
    whole = [{"prompt_token_ids": list(range(40)), **usage(40, cached)} for cached in (0, 32, 32)]
    summary = report(write_lines(tmp_path / "log.jsonl", [*whole, usage(50, 16)]))
    assert (summary["basis"], summary["requests"], summary["prompt_tokens"], summary["estimated"]) == (
        "replay",
        4,
        170,
        True,
    )
    assert (summary["reported"]["prompt_tokens"], summary["reported"]["cached_tokens"]) == (170, 80)
    assert summary["verdict"].startswith("The log lacks some or all of the prompt of 1 of 4 requests")


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_a_drop_on_resuming_is_found_whichever_file_comes_first(names, tmp_path):
    write_lines(tmp_path / f"{names[0]}.jsonl", claude_code(*STEPS[:2]))
    resumed = [{**line, "sessionId": SESSION.replace("0a", "0b")} for line in claude_code(*STEPS[:2], STEPS[3])]
    write_lines(tmp_path / f"{names[1]}.jsonl", resumed)
    assert [drop["signs"] for drop in report(tmp_path)["cache_drops"]] == [["idle"]]


def test_a_codex_home_with_a_fork_and_a_history_of_typed_prompts(tmp_path):
    write_lines(tmp_path / "parent.jsonl", rollout((5000, 0), (6000, 4992)))
    fork = json.dumps(rollout((5000, 0), (6000, 4992), (7000, 5888))).replace("T10", "T11").replace('"s"', '"fork"')
    write_lines(tmp_path / "fork.jsonl", json.loads(fork))
    write_lines(tmp_path / "history.jsonl", [{"text": f"Question {number}"} for number in range(9)])
    assert report(tmp_path)["prompt_tokens"] == 18_000


def test_calls_that_each_have_a_trace_of_their_own_are_compared_by_model(tmp_path):
    rows = [{"session_id": at, "model": "m", **usage(2000, n)} for at, n in enumerate((0, 1536, 1408, 0, 1536))]
    assert [drop["index"] for drop in report(write_lines(tmp_path / "log", rows))["cache_drops"]] == [3]


def test_a_row_of_counts_that_cannot_be_a_call_is_skipped(tmp_path):
    table = "model,input_tokens,cache_read_input_tokens\nm,10,30\nm,12k,0\nTotal,12010,30"
    summary = report(write_lines(tmp_path / "log.csv", [table]))
    assert (summary["hit_rate"], [skip["line"] for skip in summary["skipped"]]) == (0.75, [3, 4])


def test_a_reported_rate_is_no_baseline_for_a_predicted_one(session, tmp_path):
    (tmp_path / "baseline").write_text(json.dumps(report(session)))
    assert "do not compare" in cli("analyze", "sample:support_bot", "--baseline", tmp_path / "baseline").stderr
