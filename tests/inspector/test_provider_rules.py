"""What providers charge and cache, where that goes by a model's name, a tier or a setting."""

import json

import pytest

from inspector.logs.formats.providers import by_name
from inspector.predict.hosted.rules import rule_book
from tests.harness import DATA, cli, read_lines, report, write_lines
from tests.inspector.test_hosted import MARK, RULES, answered, claude, every, gpt, questions, text
from tests.inspector.test_hosted_live import proxied
from tests.inspector.test_proxy import fetch
from tests.traffic import assistant, user

CASES = DATA / "provider-rules"
EXPECTED = json.loads((CASES / "expected.json").read_text())
# A million tokens would reach the prices for long prompts.
TOKENS = 100_000
OPUS, CLAUDE_USAGE = "claude-opus-5-5", {"input_tokens": TOKENS, "cache_read_input_tokens": 0}
GPT_USAGE = {"prompt_tokens": TOKENS, "prompt_tokens_details": {"cached_tokens": 0}}
COMPACTION = {"type": "compaction", "input_tokens": TOKENS, "cache_read_input_tokens": TOKENS}
# The first day of December 2026, when all these models had a price.
DECEMBER = 1_796_083_200


@pytest.fixture
def analyzed(tmp_path):
    return lambda records, *options: report(write_lines(tmp_path / "log.jsonl", records), *options)


@pytest.fixture
def price(analyzed):
    def run(record, *options):
        """The cost for each million of `TOKENS`, and whether that is marked as a guess."""
        summary = analyzed([{"timestamp": DECEMBER, **record}], *options)
        cost, says_why = summary["cost"], any(" price" in warning for warning in summary["warnings"])
        assert cost["estimated"] == says_why
        return round(cost["total"] * 1e6 / TOKENS, 4), cost["estimated"]

    return run


@pytest.mark.parametrize("name", EXPECTED)
def test_a_provider_rule_gives_its_known_figure(name):
    expected = EXPECTED[name]
    summary = report(CASES / f"{name}.jsonl.gz", *expected.get("options", ()))
    least, most = expected.get("hit_rate", (0, 1))
    assert least <= summary["hit_rate"] <= most
    if "cost" in expected:
        assert summary["cost"]["total"] == pytest.approx(expected["cost"], rel=0.002)
    if "finding" in expected:
        assert [one["kind"] for one in summary["findings"]] == (["setting_changed"] if expected["finding"] else [])


@pytest.mark.parametrize(
    ("model", "provider", "dollars", "is_guess"),
    [
        ("litellm_proxy/claude-sonnet-4-5", "anthropic", 3, False),
        ("litellm_proxy/anthropic/claude-sonnet-4-5-20250929", "anthropic", 3, False),
        ("anthropic/claude-opus-5.5:batch", "anthropic", 2, False),
        ("bedrock/converse/us.anthropic.claude-sonnet-4-5-20250929-v1:0", "anthropic", 3.3, False),
        ("vertex_ai/claude-opus-5-5@default", "anthropic", 4, False),
        ("openrouter/anthropic/claude-sonnet-4.5", "anthropic", 3, False),
        ("azure/eu/gpt-4o-2024-08-06", "openai", 2.5, False),
        ("litellm_proxy/o4-mini", "openai", 1.1, False),
        ("openai:gpt-5", "openai", 1.25, False),
        ("us.openai.gpt-6.2-sol", "openai", 2.2, False),
        ("deepseek/deepseek-chat", "deepseek", 0.135, False),
        ("deepseek-flash", "deepseek", 0.15, False),
        ("vertex_ai/gemini-2.5-flash", "gemini", 0.3, False),
        ("claude-opus-4-10", "anthropic", 15, True),
        ("prod-gpt-5", "openai", 1.25, True),
    ],
)
def test_a_gateways_name_has_its_provider_and_its_price(model, provider, dollars, is_guess, price):
    assert (by_name(model), price({"model": model, "usage": GPT_USAGE})) == (provider, (dollars, is_guess))


def test_a_model_that_people_host_themselves_has_no_provider():
    names = (
        *("openai/gpt-oss-120b", "openai.gpt-oss-20b-1:0", "openai-community/gpt2", "nomic-ai/gpt4all-j"),
        *("deepseek-ai/DeepSeek-V3", "deepseek-ai/deepseek-v4-flash", "DeepSeek-V4-Pro", "deepseek/deepseek-r1"),
        *("someone/Qwen3-27B-Claude-Opus-Distilled", "hosted_vllm/gpt-4o", "AIDC-AI/Marco-o1"),
    )
    assert list(filter(by_name, names)) == []


def test_the_tier_of_the_reply_outranks_that_of_the_request(price):
    asked = gpt("Hi", "gpt-5.5", service_tier="priority")
    assert price({"request": asked, "response": {"usage": GPT_USAGE}}) == (12.5, False)
    assert price({"request": asked, "response": {"usage": GPT_USAGE, "service_tier": "default"}}) == (5, False)
    chunks = [{"service_tier": "flex", "choices": []}, {"choices": [], "usage": GPT_USAGE}]
    assert price({**asked, "response": chunks}) == (2.5, False)
    events = [
        {"type": "message_start", "message": {"usage": CLAUDE_USAGE | {"speed": "standard"}}},
        {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 1}},
    ]
    assert price({"request": claude("Hi", (), model=OPUS, speed="fast"), "response": events}) == (4, False)


def test_a_batchs_files_have_its_price(price, analyzed):
    reply = {"model": "gpt-5.5", "service_tier": "default", "usage": GPT_USAGE}
    assert price({"custom_id": "a", "response": {"status_code": 200, "body": reply}}) == (2.5, False)
    body = claude("Hi")
    alone, batch = (analyzed([one], "--cache", "anthropic") for one in (body, {"custom_id": "a", "params": body}))
    assert batch["cost"]["total"] == pytest.approx(alone["cost"]["total"] / 2)


def test_exports_and_rows_of_counts_have_tiers_and_passes(price):
    message = {
        "role": "assistant",
        "model": OPUS,
        "usage": CLAUDE_USAGE | {"speed": "fast", "iterations": [COMPACTION]},
    }
    assert price({"type": "assistant", "sessionId": "s", "message": message}) == (8 + 8.4, False)
    attributes = {
        "gen_ai.request.model": "gpt-5.5",
        "gen_ai.usage.input_tokens": TOKENS,
        "gen_ai.usage.cache_read.input_tokens": 0,
        "openai.request.service_tier": "priority",
        "openai.response.service_tier": "flex",
    }
    assert price({"span_id": "a", "attributes": attributes}) == (2.5, False)
    asked = {"model": "gpt-5.5", "startTime": DECEMBER, "model_parameters": {"service_tier": "flex"}}
    assert price(asked | {"call_type": "completion", "metadata": {"usage_object": GPT_USAGE}}) == (2.5, False)
    assert price(asked | {"type": "GENERATION", "usageDetails": {"input": TOKENS, "input_cached": 0}}) == (2.5, False)
    row = {"model": "gpt-5.5", "service_tier": "fast", "prompt_tokens": TOKENS, "cached_tokens": 0}
    assert price(row) == (12.5, False)


def test_each_extra_pass_is_billed_at_its_own_model(price):
    advisor = {"type": "advisor_message", "model": "claude-fable-5", "input_tokens": TOKENS}
    passes = [advisor, {"type": "message", **CLAUDE_USAGE}]
    assert price({"model": OPUS, "usage": CLAUDE_USAGE | {"iterations": passes}}) == (4 + 10, False)
    assert price({"model": OPUS, "usage": {"input_tokens": 0, "iterations": [COMPACTION]}}) == (4.2, False)


def test_a_price_that_is_not_listed_is_marked_as_a_guess(price, tmp_path):
    assert price({"model": OPUS, "usage": CLAUDE_USAGE | {"inference_geo": "us"}}) == (4.4, True)
    flex = {"model": "global.openai.gpt-5.6-sol", "serviceTier": {"type": "flex"}, "usage": CLAUDE_USAGE}
    assert price(flex) == (2.5, True)
    written = {"usage": {"inputTokens": 0, "cacheReadInputTokens": 0, "cacheWriteInputTokens": TOKENS}}
    assert price({"model": "us.amazon.nova-pro-v1:0", **written}) == (0.8, True)
    assert price({"model": OPUS, **written}, "--prices", "2,1,0") == (0, False)
    assert price({"model": OPUS, **written}, "--prices", "2,1") == (2.5, True)
    assert "That is an estimate" in " ".join(cli("analyze", tmp_path / "log.jsonl", "--prices", "2,1").stdout.split())


@pytest.mark.parametrize(
    ("model", "minimum", "is_known", "drops_thinking"),
    [
        ("claude-sonnet-5", 1024, True, False),
        ("claude-sonnet-5-6", 512, False, False),
        ("claude-opus-4-10", 1024, False, False),
        ("claude-opus-4-20250514", 1024, True, True),
        ("us.anthropic.claude-haiku-4-5-20251001-v1:0", 4096, True, True),
        ("anthropic/claude-haiku-5.5", 512, True, False),
        ("azure/o3", 1024, True, True),
        ("gpt-7", 1024, False, False),
    ],
)
def test_a_version_that_the_table_lacks_is_a_guess(model, minimum, is_known, drops_thinking):
    rules = rule_book().of(by_name(model), model)
    assert (rules.minimum, rules.is_known, rules.drops_thinking) == (minimum, is_known, drops_thinking)


def test_a_model_from_before_the_cache_reads_nothing(analyzed):
    summary = analyzed([gpt(asked, "gpt-4-1106-preview") for asked in questions(4)], "--cache", "openai")
    assert summary["hit_rate"] == 0
    assert [one["title"] for one in summary["findings"]] == ["This model has no prompt cache"]


@pytest.mark.parametrize(
    ("model", "setting", "is_change"),
    [
        (OPUS, {"thinking": {"type": "adaptive", "display": "summarized"}}, False),
        ("claude-opus-5", {"thinking": {"type": "disabled"}}, True),
        ("claude-sonnet-4-6", {"thinking": {"type": "disabled"}}, False),
        ("claude-sonnet-4-6", {"output_format": {"type": "json_schema", "schema": {}}}, True),
        ("gpt-5.2", {"reasoning_effort": "none"}, False),
        ("gpt-5.2", {"reasoning_effort": "medium"}, True),
        ("gpt-5", {"reasoning_effort": "medium", "service_tier": "auto"}, False),
    ],
)
def test_naming_a_default_is_no_change(model, setting, is_change, analyzed):
    body = gpt("Hi", model) if model.startswith("gpt") else claude([user([text(RULES, MARK)])], (), model=model)
    summary = analyzed(every(10, [body, body | setting]), "--cache", by_name(model))
    assert (summary["hit_rate"] == 0) == is_change


def test_reasoning_context_decides_whether_earlier_reasoning_stays(analyzed):
    def causes(model, context):
        bodies = [record["request"] for record in read_lines(CASES / "oai_reasoning_turns.jsonl.gz")[:4]]
        changed = [body | {"model": model, "reasoning": {"context": context}} for body in bodies]
        return [one["kind"] for one in analyzed(changed, "--cache", "openai")["findings"]]

    assert (causes("gpt-5.2", "all_turns"), causes("gpt-5.6-sol", "current_turn")) == ([], ["setting_changed"])


def test_a_thread_with_no_replies_is_not_told_to_drop_its_marks(analyzed):
    bodies = [record["request"] for record in read_lines(CASES / "thread.jsonl.gz")]
    summary = analyzed(bodies, "--cache", "anthropic")
    assert (summary["findings"], summary["cost"]["saved_by_all_fixes"]) == ([], None)


def test_tool_changes_and_the_tier_survive_a_recording_and_a_fixed_copy(tmp_path):
    added = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "late"}, **MARK}
    turns = [user("Hi"), {"role": "system", "content": [text("Look it up."), added]}, assistant("Yes"), user("And?")]
    tools = [{"name": name, "input_schema": {}, "defer_loading": name == "late"} for name in ("early", "late")]
    bodies = [claude(turns[:end], model=OPUS, tools=tools, speed="fast") for end in (1, 2, 4)]
    log, fixed = write_lines(tmp_path / "log.jsonl", every(10, bodies)), tmp_path / "fixed.jsonl"
    summary = report(log, "--cache", "anthropic", "--write-fixed", fixed)
    again = report(fixed, "--cache", "anthropic")
    assert (again["hit_rate"], again["cost"], again["findings"]) == (summary["hit_rate"], summary["cost"], [])
    assert read_lines(fixed)[-1]["messages"][1] == turns[1]

    def client(front):
        for body in bodies:
            fetch(front, "/v1/messages", json.dumps(body).encode())
        return len(bodies)

    reply = answered({}, 10, 0, 2000)["response"]
    reply["usage"] |= {"speed": "standard", "iterations": [COMPACTION]}
    summary, lines, _ = proxied(tmp_path, lambda request: request.reply(reply), client)
    assert [line["cached_tokens"] for line in lines] == [0, 2000, 2000]
    assert summary["cost"]["total"] == pytest.approx(3 * (10 * 4 + 2000 * 5 + TOKENS * 4.2) / 1e6)
