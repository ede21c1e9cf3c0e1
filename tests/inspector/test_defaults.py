"""With no options: the right cache, and totals in which every served call counts once."""

import gzip
import json

import pytest

from engine.errors import UserError
from inspector.logs.samples import sample_path
from tests.harness import DATA, cli, per_request, read_lines, report, write_lines
from tests.inspector.test_hosted import HOUR, MARK, RULES, answered, claude, every, gpt, questions, text
from tests.traffic import Writer, assistant, chat, system, user

AGENT, CLOCKS = DATA / "sdk-agent", read_lines(sample_path("clock_first"))
TIMED = [record | {"timestamp": 1_790_000_000 + at} for at, record in enumerate(CLOCKS)]


@pytest.fixture
def log(tmp_path):
    return lambda records, name="log.jsonl": write_lines(tmp_path / name, records)


def words(*arguments):
    return " ".join(cli("analyze", *arguments).stdout.split())


def test_bare_bodies_follow_their_providers_rules(log):
    for path in (AGENT / "converse_stream.jsonl.gz", log(claude(asked, ()) for asked in questions(9))):
        summary = report(path)
        assert (summary["cache"], summary["hit_rate"], summary["findings"][0]["kind"]) == ("anthropic", 0, "breakpoint")
        assert cli("analyze", path, "--fail-under", "1%").exit_code == 1
    assert report(log(map(gpt, questions(3))))["cache"] == "openai"
    on_azure = {
        "url": "https://acme.openai.azure.com/openai/deployments/prod/chat/completions",
        "request": gpt("Hi", "prod"),
    }
    on_bedrock = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 9, "messages": [user("Hi")]}
    assert [report(log([record]))["cache"] for record in (on_azure, on_bedrock)] == ["openai", "anthropic"]


@pytest.mark.parametrize(
    ("reply", "cache", "size"),
    [
        ({"system_fingerprint": "vllm-0.35.0-ab"}, "vllm", 64),
        ({"system_fingerprint": "vllm-0.32.0-ab"}, "vllm", 16),
        ({"system_fingerprint": "vllm-0.20.1-ab"}, "vllm-0.23", 16),
        ({"prompt_logprobs": None}, "vllm", 16),
        ({"choices": [{"message": assistant("Yes."), "matched_stop": 2}]}, "radix", 1),
    ],
    ids=str,
)
def test_a_reply_of_the_users_own_server_outranks_a_models_name(reply, cache, size, log):
    summary = report(log({"request": gpt(asked), "response": reply} for asked in questions(3)))
    assert (summary["cache"], summary["block_size"]) == (cache, size)


@pytest.mark.parametrize(
    ("options", "size", "said"),
    [
        ((), 16, "this is the embedded engine's cache"),
        (("--cache", "vllm"), 64, "the default of vLLM 0.35"),
        (("--model", "HuggingFaceTB/SmolLM2-135M-Instruct"), 64, "the default of vLLM 0.35"),
        (("--cache", "vllm-0.23"), 16, "the default of vLLM 0.23"),
        (("--cache", "radix"), 1, "the default of SGLang"),
    ],
    ids=str,
)
def test_a_named_server_has_its_own_block_size(options, size, said):
    assert report("sample:support_bot", *options)["block_size"] == size
    assert said in words("sample:support_bot", *options)


@pytest.mark.parametrize(
    ("hits", "options", "size"),
    [
        ([96], ("--cache", "vllm"), 32),
        ([128], (), 16),
        ([128, 256, 384], (), 128),
        ([48, 80], ("--cache", "radix"), 16),
        ([101, 77], (), 16),
        ([128, 256, 384], ("--block-size", 32), 32),
    ],
    ids=str,
)
def test_the_servers_counts_outrank_a_default_block_size(hits, options, size, log):
    records = [{"prompt_token_ids": list(range(500)), "cached_tokens": hit} for hit in (0, *hits)]
    assert report(log(records), *options)["block_size"] == size


@pytest.mark.parametrize(
    "options",
    [
        ("--cache", "radix", "--num-blocks", 900),
        ("--num-blocks", 40, "--block-size", 32, "--replicas", 2, "--router", "sticky"),
        ("--cache", "llama.cpp", "--slots", 4, "--cache-ram", 0),
        ("--cache", "llama.cpp", "--cache-ram", 0),
        ("--kv-groups", "window:64,full"),
        ("--cache", "openai"),
        (),
    ],
    ids=str,
)
def test_a_baseline_brings_its_cache(options, tmp_path):
    stored, baseline = report("sample:support_bot", *options), tmp_path / "baseline.json"
    baseline.write_text(json.dumps(stored))
    assert report("sample:support_bot", "--baseline", baseline) == stored | {"cache_was_given": True}


def test_a_cache_that_nobody_named_gives_way_to_the_new_logs(log, tmp_path):
    unmarked, baseline = log([claude(asked, ()) for asked in questions(9)], "claude"), tmp_path / "baseline.json"
    for earlier in (log(map(gpt, questions(9))), "sample:support_bot"):
        baseline.write_text(json.dumps(report(earlier)))
        assert "The hit rate fell from" in cli("analyze", unmarked, "--baseline", baseline).stderr
    baseline.write_text(json.dumps(report(unmarked, "--cache", "vllm")))
    assert report(unmarked, "--baseline", baseline)["cache"] == "vllm"


def test_options_override_a_baselines_cache(tmp_path):
    (baseline := tmp_path / "baseline.json").write_text(json.dumps(report("sample:support_bot", "--num-blocks", 90)))

    def settings(*options):
        summary = report("sample:support_bot", "--baseline", baseline, "--tolerance", "100%", *options)
        return summary["cache"], summary["block_size"], summary["num_blocks"]

    assert settings("--block-size", 32) == ("vllm", 32, 90)
    assert settings("--cache", "radix") == ("radix", 1, None)
    assert settings("--cache", "anthropic") == ("anthropic", None, None)


def test_the_servers_counts_are_the_headline_and_gate_too(log):
    path = log({"prompt_token_ids": list(range(161)), "cached_tokens": 0} for _ in range(5))
    assert words(path).startswith("Hit rate 0.0% (as reported) 0 of 805 prompt tokens, in 5 requests; predicted 79.5%")
    assert cli("analyze", path, "--fail-under", "50%").exit_code == 1
    predicted = log([{"prompt_token_ids": list(range(161))}] * 5, "predicted")
    (baseline := path.with_name("baseline")).write_text(json.dumps(report(predicted)))
    assert cli("analyze", path, "--baseline", baseline).exit_code == 1
    assert "the server reported 0.0%" in " ".join(cli("compare", predicted, path).stdout.split())


def test_the_counts_of_one_cold_call_fail_no_gate(log):
    prompt = {"prompt_token_ids": list(range(161))}
    assert cli("analyze", log([prompt | {"cached_tokens": 0}, *[prompt] * 4]), "--fail-under", "50%").exit_code == 0


def counted(*files):
    summary = report(*files)
    return summary["requests"], summary["duplicate_records"]


def test_a_file_that_is_given_twice_counts_once(log, tmp_path):
    (tmp_path / "copy.gz").write_bytes(gzip.compress(log(CLOCKS).read_bytes()))
    assert counted("sample:clock_first", "sample:clock_first") == counted(tmp_path) == (12, 12)
    assert report(tmp_path)["hit_rate"] == 0


def test_rotated_logs_that_overlap_count_each_call_once(log, tmp_path):
    (older := tmp_path / "log.1.gz").write_bytes(gzip.compress(log(TIMED[:8]).read_bytes()))
    assert counted(older, log(TIMED[4:])) == (12, 4)
    assert report(older, log(TIMED[4:]))["hit_rate"] == 0


def test_of_two_loggers_the_one_with_usage_is_kept(log):
    answers = [
        {"request": one, "response": {"id": f"r{at}", "usage": {"prompt_tokens": 200}}} for at, one in enumerate(TIMED)
    ]
    summary = report(log(TIMED), log(answers, "gateway"))
    assert (summary["requests"], summary["duplicate_records"], summary["reported"]["requests"]) == (12, 12, 12)


def test_true_repeats_still_count(log):
    for first, second in ({"request_id": "a"}, {"request_id": "b"}), ({"seed": 1}, {"seed": 2}):
        assert counted(log([TIMED[0] | first]), log([TIMED[0] | second], "other")) == (2, 0)
    assert counted(log([CLOCKS[0] | {"date": "2026-10-01"}]), log([CLOCKS[0] | {"date": "2026-10-01"}], "other")) == (
        2,
        0,
    )

    def with_id(record, reply_id):
        return {"request": record, "response": {"id": reply_id}}

    assert counted(log(TIMED * 2)) == (24, 0)
    assert counted(log(TIMED * 2), log(TIMED, "other")) == (24, 12)
    assert counted(log(CLOCKS[:8]), log(CLOCKS[4:], "other")) == (16, 0)
    assert counted(log([with_id(TIMED[0], "a")]), log([with_id(TIMED[0], "b")], "other")) == (2, 0)
    assert counted(log(with_id(record, "mock") for record in CLOCKS * 2)) == (24, 0)
    assert counted(log([with_id(record, f"r{at}") for at, record in enumerate(CLOCKS)] * 2)) == (12, 12)


def test_a_fixed_copy_beside_its_log_is_no_traffic(log, tmp_path):
    original, fixed = log(CLOCKS), tmp_path / "fixed.jsonl"
    before = report(original, "--write-fixed", fixed)
    for files in ([tmp_path], [fixed, original]):
        summary = report(*files)
        assert (summary["requests"], summary["hit_rate"], summary["files_passed_over"]) == (12, 0, 1)
    original.rename(tmp_path / ".hidden")
    assert report(tmp_path)["hit_rate"] == report(fixed)["hit_rate"] == before["hit_rate_after_all_fixes"]


@pytest.mark.parametrize(
    "failed",
    [
        lambda body: {"request": body, "response": {"status_code": 429, "body": {"error": {"message": "Slow down"}}}},
        lambda body: {"request": body, "response": {"type": "error", "error": {"type": "overloaded_error"}}},
        lambda body: {"request": body, "http_status": 503},
        lambda body: {"request": body, "response": {"object": "error", "type": "BadRequestError", "code": 400}},
        lambda body: {"request": body, "response": {"__type": "ThrottlingException"}},
        lambda body: body | {"status": "429"},
        lambda body: body | {"error": "Rate limited"},
    ],
)
def test_a_refused_call_caches_nothing(failed, log):
    summary = report(log(record for body in CLOCKS for record in (failed(body), body)), "--strict")
    assert (summary["requests"], summary["hit_rate"]) == (12, 0)
    assert summary["inputs"][0]["passed_over"] == {"failed call": 12}


@pytest.mark.parametrize(
    ("marks", "title"), [([MARK] * 5, "more than 4 cache breakpoints"), ([MARK, HOUR], "the longer lifetime after")]
)
def test_a_request_that_the_provider_would_refuse_is_a_finding(marks, title, log):
    body = claude("Why?") | {"system": [text(f"{RULES} {at}", mark) for at, mark in enumerate(marks)]}
    for times in (1, 3):
        summary = report(log([body] * times))
        assert (summary["hit_rate"], [title in one["title"] for one in summary["findings"]]) == (0, [True])


def test_a_logged_refusal_of_five_breakpoints_is_a_finding(log):
    body = claude("Why?") | {"system": [text(f"{RULES} {at}", MARK) for at in range(5)]}
    refused = {"request": body, "response": {"status_code": 400, "body": {"error": {"message": "Too many"}}}}
    assert [one["where"] for one in report(log([refused]))["findings"]] == ["a refused request"]


def test_calls_to_another_cache_count_as_their_server_reported(tmp_path):
    files = AGENT / "no_breakpoints.jsonl.gz", AGENT / "gemini.jsonl.gz"
    alone, both = report(files[0]), report(*files)
    assert (both["prompt_tokens"] - alone["prompt_tokens"], both["uncached_tokens"]["unknown"]) == (39_477, 39_477)
    assert sum(line["prompt_tokens"] for line in per_request(tmp_path, *files)) == both["prompt_tokens"]
    assert sum(both["uncached_tokens"].values()) == both["prompt_tokens"]
    assert both["hit_rate_after_all_fixes"] == pytest.approx(125_561 / both["prompt_tokens"], abs=0.001)


def test_calls_that_cannot_be_counted_are_named_in_the_verdict(log):
    summary = report(log([*map(claude, questions(3)), chat(user("Hi"), model="llama")]))
    assert "The rate leaves out 1 call" in summary["verdict"]


@pytest.mark.parametrize("usage", [None, (3000, 0, 0)])
def test_a_few_hosted_calls_do_not_hit_in_a_servers_cache(usage, log):
    tools = [{"name": "search", "description": "Finds a page.", "input_schema": {"type": "object"}}]
    hosted = [claude(asked, ()) | {"tools": tools} for asked in questions(3)]
    own = [record | {"model": "llama"} for record in CLOCKS]
    mixed = log([*own, *(answered(body, *usage) if usage else body for body in hosted)], "mixed.jsonl")
    alone, both = report(log(own)), report(mixed)
    assert (both["cache"], both["cached_tokens"]) == ("vllm", alone["cached_tokens"])
    assert both["prompt_tokens"] - alone["prompt_tokens"] == (9000 if usage else 0)
    assert [one["title"] for one in both["findings"]] == [one["title"] for one in alone["findings"]]
    assert ("The rate leaves out 3 calls" in both["verdict"]) == (not usage)
    other = both["other_cache"]
    assert (other["cache"], other["hit_rate"], other["findings"][0]["kind"]) == ("anthropic", 0, "breakpoint")
    assert "the 3 calls to the anthropic cache hit 0.0%" in both["verdict"]
    gate = "analyze", mixed, "--fail-on-findings", "--allow", "volatile_value"
    assert [cli(*gate, *more).exit_code for more in ((), ("--allow", "breakpoint"))] == [1, 0]
    assert cli("analyze", mixed, "--baseline", log([both], "baseline.json")).exit_code == 0
    assert report(mixed, "--cache", "vllm")["cached_tokens"] > alone["cached_tokens"] + 1000


def test_a_gate_on_findings_fails_if_the_calls_to_another_cache_cannot_be_read(log, monkeypatch):
    def offline(name):
        raise UserError(f"Cannot download {name}.")

    monkeypatch.setattr("engine.text.store.load_tokenizer", offline)
    mixed = log([*every(1, map(claude, questions(3))), chat(user("Hi"), model="llama")])
    result = cli("analyze", mixed, "--fail-on-findings", "--json")
    assert (result.exit_code, json.loads(result.stdout)["findings"]) == (1, [])
    assert "could not be checked for findings. Cannot download" in result.stderr


@pytest.mark.parametrize("size", [0, 10])
def test_a_stubs_usage_is_no_size(size, log):
    bodies = list(map(claude, questions(4)))
    stubbed, bare = report(log(answered(body, size, 0, 0) for body in bodies)), report(log(bodies))
    assert (stubbed["prompt_tokens"], stubbed["hit_rate"]) == (bare["prompt_tokens"], bare["hit_rate"])
    assert "reported" not in stubbed


_USAGE = {"usage": {"prompt_tokens": 2000, "prompt_tokens_details": {"cached_tokens": 1792}}}


@pytest.mark.parametrize(
    ("records", "why"),
    [
        ([{"ts": at, "type": "say", "text": f"Step {at} is done."} for at in range(9)], "its keys are ts, type, text"),
        ([{"event_type": "note", "text": "Done."}], "its keys are event_type, text"),
        ([chat(user("Hi"), usage={"prompt_tokens": 9, "cacheHit": 0})], "usage at usage.cache_hit"),
        ([chat(user("Hi"), n_cached=0)], "usage at n_cached"),
        ([{"step": 1}, {"step": 2}, {"text": "Done."}], "2 of its 3 records have no prompt"),
        ([chat(user("Hi"), assistant("Yes.") | {"extra": _USAGE}, user("Why?"))], "messages.extra.usage.prompt_tokens"),
        ([chat(user("Hi"), stats={"tokens": {"cache": {"read": 5}}})], "usage at stats.tokens.cache.read"),
    ],
)
def test_an_unknown_file_is_refused_with_the_reason(records, why, log):
    result = cli("analyze", log(records))
    assert (result.exit_code, why in " ".join(result.stderr.split())) == (2, True)


def test_a_prompt_may_quote_usage_and_a_text_may_be_named(log):
    assert report(log([chat(system(Writer().text(2)), user(json.dumps(_USAGE)))]))["requests"] == 1
    assert report(log([{"type": "question", "text": "Why?"}]), "--field", "text")["requests"] == 1
