"""Hosted caches. No recording shows expiry, the lookback or a changed setting, so these follow the guides."""

import json

import pytest

from tests.harness import cli, per_request, read_lines, report, write_lines
from tests.traffic import Writer, assistant, system, user

RULES, START = Writer(1).text(130, "\n"), 1_780_000_000
MARK, HOUR = {"cache_control": {"type": "ephemeral"}}, {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
EXPLICIT = {"prompt_cache_breakpoint": {"mode": "explicit"}}


def text(words, mark=()):
    return {"type": "text", "text": words, **dict(mark)}


def questions(count):
    writer = Writer(2)
    return [writer.question() for _ in range(count)]


def claude(asked, mark=MARK, rules=RULES, **more):
    messages = [user(asked)] if isinstance(asked, str) else asked
    return {"model": "claude-sonnet-4-6", "max_tokens": 9, "system": [text(rules, mark)], "messages": messages, **more}


def gpt(asked, model="gpt-4o", rules=RULES, **more):
    return {"model": model, "messages": [system(rules), user(asked)], **more}


def every(seconds, bodies):
    return [{**body, "timestamp": START + seconds * at} for at, body in enumerate(bodies)]


def answered(body, plain, read, written):
    usage = {"input_tokens": plain, "cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    return {"request": body, "response": {"type": "message", "usage": usage}}


@pytest.fixture
def reads(tmp_path):
    def run(records, cache="anthropic", *options):
        lines = per_request(tmp_path, write_lines(tmp_path / "log.jsonl", records), "--cache", cache, *options)
        for line in lines:
            assert sum(line["uncached_tokens"].values()) == line["prompt_tokens"] - line["cached_tokens"]
            assert min(line["uncached_tokens"].values()) >= 0
        return [line["cached_tokens"] for line in lines]

    return run


@pytest.fixture
def finding(tmp_path):
    def run(records, kind, cache="anthropic"):
        """The log's one finding. Where its fix is written, the fixed log must give the rate that was promised."""
        log, fixed = write_lines(tmp_path / "log.jsonl", records), tmp_path / "fixed.jsonl"
        summary = report(log, "--cache", cache, "--write-fixed", fixed)
        assert [one["kind"] for one in summary["findings"]] == [kind]
        if summary["hit_rate_after_all_fixes"] is not None:
            again = report(fixed, "--cache", cache)
            assert (again["hit_rate"], again["findings"]) == (
                pytest.approx(summary["hit_rate_after_all_fixes"], abs=0.01),
                [],
            )
            assert again["cost"]["total"] == pytest.approx(
                summary["cost"]["total"] - summary["cost"]["saved_by_all_fixes"], rel=0.03
            )
        return summary["findings"][0]

    return run


@pytest.fixture
def by_kind(tmp_path):
    def run(records):
        summary = report(write_lines(tmp_path / "log.jsonl", records), "--cache", "anthropic")
        return {one["kind"]: one for one in summary["findings"]}

    return run


def hit(reads):
    return [read > 0 for read in reads]


def test_a_read_has_the_size_that_an_earlier_call_reported_whatever_its_own_usage_says(reads):
    first, second = map(claude, questions(2))
    for own in (answered(second, 20, 1777, 0), answered(second, 5, 1500, 99), {"request": second}):
        assert reads([answered(first, 20, 0, 1777), own]) == [0, 1777]


def test_requests_with_no_breakpoint_read_nothing(finding, tmp_path):
    found = finding([claude(asked, ()) for asked in questions(20)], "breakpoint")
    assert ("no cache breakpoint" in found["title"], found["hit_rate_after_fix"] > 0.9, found["saved_cost"] > 0) == (
        True,
    ) * 3
    assert [line["system"] for line in read_lines(tmp_path / "fixed.jsonl")] == [[text(RULES, MARK)]] * 20
    assert cli("analyze", tmp_path / "log.jsonl", "--cache", "anthropic", "--fail-under", "80%").exit_code == 1


@pytest.mark.parametrize(
    "body",
    [
        lambda asked: claude([user([text(asked, MARK)])], ()),
        lambda asked: claude(asked, (), **MARK),
        lambda asked: claude("Go.", rules=f"{RULES}\nToday's topic: {asked}"),
    ],
    ids=["on the question", "automatic", "on a text whose end varies"],
)
def test_a_mark_on_a_block_that_changes(body, finding):
    found = finding(list(map(body, questions(12))), "breakpoint")
    assert ("block that changes" in found["title"], found["hit_rate_after_fix"] > 0.85) == (True, True)


def conversation(turns, new_blocks=1):
    writer, history, bodies = Writer(3), [], []
    for _ in range(turns):
        history.append(user([text(writer.text(4)) for _ in range(new_blocks)]))
        bodies.append(claude(list(history), (), **MARK))
        history.append(assistant(writer.text(12)))
    return bodies


@pytest.mark.parametrize(("new_blocks", "is_read"), [(18, True), (19, False)])
def test_a_breakpoint_tries_20_positions_of_which_it_is_the_first(new_blocks, is_read, reads):
    assert hit(reads(conversation(2, new_blocks))) == [False, is_read]


def test_an_entry_out_of_the_lookbacks_reach(finding):
    assert "further back" in finding(conversation(4, 25), "breakpoint")["title"]


def test_a_history_after_the_only_mark(finding):
    bodies = [{**claude(body["messages"])} for body in conversation(8)]
    assert "after the last" in finding(bodies, "breakpoint")["title"]


@pytest.mark.parametrize(("model", "is_read"), [("claude-sonnet-4-6", True), ("us.anthropic.claude-sonnet-4-6", False)])
def test_a_run_of_tool_calls_is_one_position_on_claudes_own_api(model, is_read, reads):
    calls = [{"type": "tool_use", "id": f"c{at}", "name": "f", "input": {}} for at in range(25)]
    results = [{"type": "tool_result", "tool_use_id": call["id"], "content": "Done."} for call in calls]
    turns = [user("Go."), assistant(calls), user(results)]
    assert hit(reads([claude(turns[:end], (), **MARK, model=model) for end in (1, 3)])) == [False, is_read]


@pytest.mark.parametrize(
    ("mark", "gap", "is_read"), [(MARK, 290, True), (MARK, 310, False), (HOUR, 3500, True), (HOUR, 3700, False)]
)
def test_an_entry_lives_from_its_last_use(mark, gap, is_read, reads):
    assert hit(reads(every(gap, [claude(asked, mark) for asked in questions(4)]))) == [False, *[is_read] * 3]


def test_a_read_renews_an_entry_that_the_call_does_not_mark(reads):
    first, *later = questions(3)
    bodies = [claude(first), *(claude([user([text(asked, MARK)])], ()) for asked in later)]
    assert hit(reads(every(290, bodies))) == [False, True, True]


@pytest.mark.parametrize(("mark", "is_read"), [(MARK, False), (HOUR, True)])
def test_a_top_level_mark_has_its_own_lifetime(mark, is_read, reads):
    assert hit(reads(every(3500, [claude("Go.", (), **mark)] * 2))) == [False, is_read]


def test_the_longer_lifetime_is_advised_only_where_it_pays_for_its_writes(finding, by_kind):
    bodies = list(map(claude, questions(12)))
    often = finding(every(600, bodies), "expiry")
    assert ('to "1h"' in often["advice"], often["saved_cost"] > 0) == (True, True)
    # Every pair but one comes after more than an hour.
    times = [0, 600, *range(10_000, 110_000, 10_000)]
    for gaps, words in ((times, "does not pay"), (range(0, 120_000, 10_000), "no lifetime on offer")):
        records = [{**body, "timestamp": START + time} for body, time in zip(bodies, gaps, strict=True)]
        found = by_kind(records)
        assert (words in found["expiry"]["advice"], found["expiry"]["saved_cost"]) == (True, None)
        # Nothing is read, so the one step that pays is to write nothing.
        assert found["unread_writes"]["saved_cost"] > 0


def test_parallel_requests_all_write(finding, reads):
    bodies = [{**claude(asked), "ttft_ms": 2000} for asked in questions(6)]
    assert hit(reads(every(0.5, bodies))) == [False] * 4 + [True] * 2
    assert finding(every(0, bodies), "parallel_writes")["hit_rate_after_fix"] > 0.8


def test_a_turn_that_holds_a_reply_came_after_that_reply_whatever_the_clock_says(reads):
    assert hit(reads(every(0, conversation(3)))) == [False, True, True]


def test_the_minimum_is_the_models_and_can_be_overridden(finding, reads, tmp_path):
    bodies = [claude(asked, model="claude-haiku-4-5") for asked in questions(20)]
    found = finding(bodies, "under_minimum")
    assert ("caches from 4,096" in found["detail"], found["saved_cost"] > 0) == (True, True)
    (tmp_path / "rules.toml").write_text("[[anthropic.models]]\nmatch = 'haiku'\nminimum = 1000\n")
    assert hit(reads(bodies[:2], "anthropic", "--cache-rules", tmp_path / "rules.toml")) == [False, True]


@pytest.mark.parametrize(
    "rules", ["[anthropic]\nminimun = 5", "[claude]", "[openai]\nstep = 0", "[[openai.models]]\nstep = 1", "a b"]
)
def test_a_mistake_in_the_rules_is_named(rules, tmp_path):
    (tmp_path / "rules.toml").write_text(rules)
    result = cli("analyze", "sample:misplaced_mark", "--cache-rules", tmp_path / "rules.toml")
    assert (result.exit_code, "is no table of rules" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("setting", "spoils"),
    [
        ({"tool_choice": {"type": "any"}}, "messages"),
        ({"thinking": {"type": "enabled", "budget_tokens": 2000}}, "messages"),
        ({"output_config": {"effort": "low"}}, "messages"),
        ({"speed": "fast"}, "system"),
        ({"output_config": {"effort": "high"}, "tool_choice": {"type": "auto"}, "temperature": 0.5}, "nothing"),
    ],
)
def test_a_setting_spoils_the_prefix_from_its_own_place_on(setting, spoils, reads):
    first, second = ({**body, "system": [text(RULES, MARK)]} for body in conversation(2))
    expected = {"nothing": reads([first, second])[1], "messages": reads([first, claude("Other.")])[1], "system": 0}
    assert len(set(expected.values())) == 3
    assert reads([first, {**second, **setting}])[1] == expected[spoils]


def test_a_setting_that_changes_is_named(finding):
    bodies = [
        {**body, "thinking": {"type": "enabled", "budget_tokens": 1024 + at}} for at, body in enumerate(conversation(5))
    ]
    found = finding(bodies, "setting_changed")
    assert (found["where"], found["hit_rate_after_fix"] > 0.7) == ("thinking", True)


@pytest.mark.parametrize(("model", "is_kept"), [("claude-sonnet-4-5", False), ("claude-sonnet-4-6", True)])
def test_older_models_drop_thinking_at_a_new_user_turn(model, is_kept, reads):
    call = [{"type": "thinking", "thinking": "Hm."}, {"type": "tool_use", "id": "c", "name": "f", "input": {}}]
    result = [{"type": "tool_result", "tool_use_id": "c", "content": Writer().text(30)}]
    turns = [user("Go."), assistant(call), user(result), assistant("Done."), user("More.")]
    _, second, third = reads([claude(turns[:end], (), **MARK, model=model) for end in (1, 3, 5)])
    assert (third > second) == is_kept


@pytest.mark.parametrize("mark", [MARK, ()], ids=["marked", "unmarked"])
def test_the_marks_that_a_fix_of_the_prompts_needs_are_a_step_of_their_own(mark, by_kind):
    found = by_kind([claude(asked, mark, f"Time: 10:{at:02}:00\n{RULES}") for at, asked in enumerate(questions(12))])
    assert list(found) == (["volatile_value"] if mark else ["volatile_value", "breakpoint"])
    assert (found["volatile_value"]["saved_tokens"] > 1000) == bool(mark)
    assert list(found.values())[-1]["hit_rate_after_step"] > 0.85


def test_tools_come_first_so_their_order_spoils_everything(finding):
    writer = Writer(4)
    tools = [
        {"name": tool["function"]["name"], "description": writer.text(3), "input_schema": {}}
        for tool in writer.tools(6)
    ]
    assert (
        finding([claude(asked, tools=writer.shuffled(tools)) for asked in questions(10)], "unstable_order")[
            "saved_cost"
        ]
        > 0
    )


def test_marks_mean_the_same_through_bedrock_and_openrouter(reads):
    def converse(asked):
        blocks = {"system": [{"text": RULES}, {"cachePoint": {"type": "default"}}]}
        return {"modelId": "anthropic.claude-sonnet-4-6", **blocks, "messages": [user([{"text": asked}])]}

    def openrouter(asked):
        return gpt(asked, "anthropic/claude-sonnet-4.6", [text(RULES, MARK)])

    direct, *others = (reads(list(map(body, questions(2)))) for body in (claude, converse, openrouter))
    assert (hit(direct), others) == ([False, True], [direct] * 2)


def test_openai_reads_in_steps_of_128_from_1024_tokens(reads, finding):
    def counted(body, tokens):
        return {"request": body, "response": {"usage": {"prompt_tokens": tokens}}}

    body = gpt("Hello")
    assert [reads([counted(body, tokens), body], "openai")[1] for tokens in (1023, 1024, 2000)] == [0, 1024, 1920]
    assert reads([body, {**body, "reasoning_effort": "low"}, {**body, "tool_choice": "none"}], "openai")[1:] == [
        0,
        reads([body] * 2, "openai")[1],
    ]
    assert (
        finding([gpt(asked, rules=RULES[:3300]) for asked in questions(9)], "under_minimum", "openai")[
            "hit_rate_after_fix"
        ]
        > 0.7
    )


def test_from_gpt_5_6_only_breakpoints_are_written(reads, finding):
    implicit = [gpt(asked, "gpt-5.6") for asked in questions(8)]
    assert hit(reads([*implicit[:2], implicit[0]], "openai")) == [False, False, True]
    assert finding(implicit, "breakpoint", "openai")["hit_rate_after_fix"] > 0.8
    marked = [
        gpt(asked, "gpt-5.6", [text(RULES, EXPLICIT)], prompt_cache_key=key)
        for asked, key in zip(questions(3), "aab", strict=True)
    ]
    assert hit(reads(marked, "openai")) == [False, True, False]
    assert hit(reads([{**implicit[0], "prompt_cache_options": {"mode": "explicit"}}] * 2, "openai")) == [False, False]


@pytest.mark.parametrize(("added", "is_read"), [(20, True), (21, False)])
def test_the_implicit_breakpoint_tries_20_earlier_message_ends(added, is_read, reads):
    first = gpt("Go.", "gpt-5.6")
    second = {**first, "messages": [*first["messages"], *map(user, questions(added))]}
    assert hit(reads([first, second], "openai")) == [False, is_read]


def test_the_implicit_breakpoint_is_on_the_last_input_and_not_on_a_begun_reply(reads):
    bodies = [{"model": "gpt-5.6", "messages": [system(RULES), user("Go."), assistant(one)]} for one in questions(2)]
    # In a bare body, a last assistant message would be read as the logged reply.
    assert hit(reads([{"request": body, "response": None} for body in bodies], "openai")) == [False, True]


@pytest.mark.parametrize(("asked", "is_read"), [({}, True), ({"prompt_cache_retention": "in_memory"}, False)])
def test_openai_keeps_an_entry_longer_by_default_where_it_offers_that(asked, is_read, reads):
    assert hit(reads(every(1200, [gpt("Go.", "gpt-4.1", **asked)] * 2), "openai")) == [False, is_read]


def test_deepseek_keeps_an_entry_for_hours(reads):
    assert hit(reads(every(7200, [gpt("Go.", "deepseek-v4-flash")] * 2), "deepseek")) == [False, True]


def test_deepseek_reads_a_document_from_the_third_question(reads):
    counts = reads([gpt(asked, "deepseek-v4-flash") for asked in questions(3)], "deepseek")
    assert (hit(counts), counts[2] % 128) == ([False, False, True], 0)


def test_a_hosted_cache_is_chosen_unless_a_server_of_the_users_own_shows(tmp_path):
    def summary(records, *options):
        return report(write_lines(tmp_path / "log.jsonl", records), *options)

    bodies = [claude(asked, ()) for asked in questions(2)]
    replies = [answered(body, 1800, 0, 0) for body in bodies]
    of_vllm = [{**pair, "response": {**pair["response"], "id": "chatcmpl-1"}} for pair in replies]
    assert [summary(log)["cache"] for log in (replies, bodies, of_vllm)] == ["anthropic", "anthropic", "vllm"]
    assert summary(replies, "--block-size", 16)["cache"] == "vllm"
    assert summary([body | {"cache_salt": "a"} for body in bodies])["cache"] == "vllm"
    assert (
        "a server of your own" in cli("analyze", tmp_path / "log.jsonl", "--cache", "openai", "--num-blocks", 9).stderr
    )


def test_what_a_log_cannot_predict_is_said(tmp_path):
    def warnings(*records):
        return " ".join(report(write_lines(tmp_path / "log.jsonl", records), "--cache", "anthropic")["warnings"])

    assert "was warm" in warnings(answered(claude("Hi"), 3, 1800, 0))
    assert "Server tools" in warnings(claude("Hi", tools=[{"type": "web_search_20250305", "name": "web_search"}]))
    assert "sizes estimated" in warnings(claude("Hi"))
    assert "table of rules lacks" in warnings(claude("Hi", model="claude-next"))
    assert "how the provider routes" in " ".join(cli("analyze", "sample:misplaced_mark").stdout.split())


def test_a_log_that_lost_its_marks_and_gemini_are_reported_from_usage(tmp_path):
    unmarked = [answered(claude(asked, ()), 20, 1800, 0) for asked in questions(2)]
    gemini = [
        {
            "request": {"contents": [{"parts": [{"text": RULES}]}]},
            "response": {"usageMetadata": {"promptTokenCount": 1800}},
        }
    ] * 2
    summaries = [report(write_lines(tmp_path / "log.jsonl", log)) for log in (unmarked, gemini)]
    assert [(one["basis"], one["cached_tokens"]) for one in summaries] == [("usage", 3600), ("usage", 0)]


def test_the_sample_with_a_misplaced_mark_in_every_form(tmp_path):
    result = cli("analyze", "sample:misplaced_mark", "--html", tmp_path / "page.html", "--redact")
    explained = cli("explain", "sample:misplaced_mark", 3).stdout
    for shown in (result.stdout, (tmp_path / "page.html").read_text(), explained):
        assert "on a block that changes" in shown
    assert ("ferry" in result.output, "ferry" in explained, "◆" in explained) == (False, True, True)


def test_recorded_reads_are_predicted_from_earlier_calls_alone(public_data, tmp_path):
    manifest, pairs = json.loads((public_data / "hosted" / "manifest.json").read_text()), []
    for name, known in manifest.get("files", manifest).items():
        calls = read_lines(public_data / "hosted" / name)
        for at in range(1, len(calls)) if known["rules"] != "gemini" and not known["warm_start"] else ():
            if known["predictable"][at] and not known["counts_reply"][at]:
                log = write_lines(tmp_path / "log.jsonl", [*calls[:at], {**calls[at], "response": None}])
                pairs.append((per_request(tmp_path, log)[at]["cached_tokens"], known["reported_cached"][at]))
    assert [predicted for predicted, _ in pairs] == [read for _, read in pairs]
    assert len(pairs) == 58


def test_other_images_share_no_text_whatever_their_true_size(tmp_path):
    def image(number):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": f"iVBOR{number}"}}

    bodies = [claude([user([image(at), text(asked)])]) for at, asked in enumerate(questions(8))]
    records = [answered(body, 3000, 2000 * bool(at), 2000 * (not at)) for at, body in enumerate(bodies)]
    log = write_lines(tmp_path / "log.jsonl", every(10, records))
    assert report(log, "--cache", "anthropic")["findings"] == report(log, "--cache", "vllm")["findings"] == []
    cli("analyze", log, "--write-fixed", tmp_path / "fixed")
    assert read_lines(tmp_path / "fixed") == read_lines(log)


@pytest.mark.parametrize(
    ("mark", "own", "way"),
    [(HOUR, False, "the shorter lifetime is enough"), (MARK, True, "no marks"), (MARK, False, None)],
)
def test_writes_that_do_not_pay_are_named(tmp_path, mark, own, way):
    bodies = [claude(asked, mark, Writer(9 + at).text(130) if own else RULES) for at, asked in enumerate(questions(15))]
    log, fixed = write_lines(tmp_path / "log.jsonl", every(280, bodies)), tmp_path / "fixed.jsonl"
    summary = report(log, "--cache", "anthropic", "--write-fixed", fixed)
    again, cost = report(fixed, "--cache", "anthropic"), summary["cost"]
    assert [way in one["advice"] for one in summary["findings"]] == ([True] if way else [])
    assert again["verdict"].startswith("Nothing to fix")
    assert again["cost"]["total"] == pytest.approx(cost["total"] - (cost["saved_by_all_fixes"] or 0), rel=0.01)


def test_a_second_fault_that_shows_only_after_the_fix_is_the_next_step(by_kind):
    clocked = [claude(asked, rules=f"Now: 09:{at:02}:00\n{RULES}") for at, asked in enumerate(questions(10))]
    unmarked = [claude(asked, ()) for asked in questions(10)]
    for records, kinds in (
        (every(900, clocked), ["volatile_value", "expiry"]),
        (every(0.01, unmarked), ["breakpoint", "parallel_writes"]),
    ):
        found = by_kind(records)
        assert (list(found), found[kinds[1]]["hit_rate_after_step"] > 0.8) == (kinds, True)
        assert "pays off with the steps after it" in found[kinds[0]]["detail"]


def test_a_failed_call_is_neither_cached_nor_billed(tmp_path):
    first, second = map(claude, questions(2))
    served = [answered(first, 10, 0, 2000), answered(second, 10, 2000, 0)]
    failed = {"request": first, "response": {"type": "error", "error": {"type": "overloaded_error"}}}
    with_error, without = (
        report(write_lines(tmp_path / "log.jsonl", every(10, records)), "--cache", "anthropic")
        for records in ([failed, *served], served)
    )
    assert (with_error["cached_tokens"], with_error["cost"]["total"]) == (2000, without["cost"]["total"])


def test_a_fault_that_ended_says_when(tmp_path):
    rules = [f"Now: 09:{at:02}:00\n{RULES}" if 10 <= at < 25 else RULES for at in range(45)]
    log = write_lines(tmp_path / "log.jsonl", every(20, map(claude, questions(45), [MARK] * 45, rules)))
    assert [one["until_index"] for one in report(log, "--cache", "anthropic")["findings"]] == [24]


def test_logs_with_and_without_usage_compare_in_like_tokens(tmp_path):
    bodies = list(map(claude, questions(4)))
    told = [answered(body, 30, 9000 * bool(at), 9000 * (not at)) for at, body in enumerate(bodies)]
    logs = write_lines(tmp_path / "a.jsonl", told), write_lines(tmp_path / "b.jsonl", bodies)
    assert set(json.loads(cli("compare", *logs, "--cache", "anthropic", "--json").stdout)["change"].values()) == {0}
    assert "no bill" in " ".join(cli("analyze", logs[1], "--cache", "vllm").stdout.split())


def test_a_mark_is_written_on_a_tool_result_that_has_no_parts(finding):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c", "content": []}
    history = [system(RULES), user("Go."), {"role": "assistant", "tool_calls": [call]}, result]
    finding([{"model": "gpt-5.6", "messages": [*history, user(one)]} for one in questions(8)], "breakpoint", "openai")


def test_of_five_breakpoints_the_last_four_are_written(reads):
    """Their usage shows that they were served, so a gateway took a mark off."""
    writer = Writer(3)
    parts = [text(RULES, MARK), *(text(writer.text(20), MARK) for _ in range(4))]
    other = text(writer.text(20), MARK)
    first, whole, opening = (claude("Why?") | {"system": blocks} for blocks in (parts, parts, [parts[0], other]))
    assert reads([answered(first, 5, 0, 2900), answered(whole, 5, 2900, 0), opening]) == [0, 2900, 0]


def test_a_loss_is_priced_at_what_was_paid_less_the_price_of_a_read(tmp_path):
    records = [answered(claude("Why?", ()), 2000, 0, 0) for _ in range(11)]
    [found] = report(write_lines(tmp_path / "log", records), "--prices", "3,0.3")["findings"]
    # 20,000 tokens at $3 a million, where a read would have cost $0.30.
    assert (found["lost_tokens"], found["lost_cost"]) == (20_000, 0.054)


def test_changed_text_counts_for_no_more_than_the_provider_billed(tmp_path):
    """The document is about 900 of our tokens, but the usage leaves only 100 after the read."""
    document = Writer(3).text(60)
    bodies = [claude([user([text(f"Order {n}. "), text(document)])]) for n in (1001, 2002)]
    records = [answered(bodies[0], 900, 0, 1900), answered(bodies[1], 100, 1900, 0)]
    line = per_request(tmp_path, write_lines(tmp_path / "log", records))[1]
    left = line["uncached_tokens"]
    assert (line["prompt_tokens"], line["cached_tokens"], left["first_seen"]) == (2000, 1900, 0)
    assert (left["block_rounding"], left["prompt_changed"]) == (4, 96)
