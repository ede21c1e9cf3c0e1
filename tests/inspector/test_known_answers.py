"""Logs whose figures are known from servers, from their cache classes, or by construction."""

import json

import pytest

from tests.harness import DATA, cli, per_request, read_lines, report, write_lines

CASES = json.loads((DATA / "cases" / "expected.json").read_text())
SERVERS = json.loads((DATA / "servers" / "expected.json").read_text())


@pytest.mark.parametrize("name", SERVERS)
def test_servers_own_logs_and_templating(name, monkeypatch):
    monkeypatch.chdir(DATA / "servers")
    summary, figures = report(name, *SERVERS[name]["options"]), ("requests", "prompt_tokens", "cached_tokens")
    assert [summary[key] for key in figures] == [SERVERS[name][key] for key in figures]
    assert (summary["estimated"], summary["skipped"]) == (False, [])


@pytest.mark.parametrize("name", ["exact_repeats", "multi_turn", "salted_tenants", "shared_system"])
@pytest.mark.parametrize(
    ("cache", "answers"),
    [("vllm", "."), ("vllm-0.23", "vllm-0.23"), ("radix", "sglang-tokens"), ("radix", "sglang-pages")],
)
def test_each_requests_cached_tokens_equal_the_real_caches(name, cache, answers, tmp_path):
    expected = json.loads((DATA / "parity" / answers / f"{name}.expected.json").read_text())
    options = ["--cache", cache, "--block-size", expected["block_size"], "--num-blocks", expected["usable_blocks"]]
    lines = per_request(tmp_path, DATA / "parity" / f"{name}.jsonl.gz", *options)
    assert [line["cached_tokens"] for line in lines] == expected["cached_tokens"]


@pytest.mark.parametrize("name", CASES)
def test_each_planted_case_gives_its_totals_findings_and_fixed_rate(name, monkeypatch):
    monkeypatch.chdir(DATA / "cases")
    summary, case = report(f"{name}.jsonl.gz", *CASES[name]["options"]), CASES[name]
    assert (summary["prompt_tokens"], summary["cached_tokens"]) == (case["prompt_tokens"], case["cached_tokens"])
    assert (summary["estimated"], summary["skipped"], summary["warnings"]) == (False, [], [])
    assert sorted(finding["kind"] for finding in summary["findings"]) == case["findings"]
    if "hit_rate_after_fix" in case:
        assert summary["findings"][0]["hit_rate_after_fix"] == pytest.approx(case["hit_rate_after_fix"], abs=0.04)


@pytest.mark.parametrize("with_ids", [True, False])
def test_a_running_vllms_counts_are_predicted_from_messages_and_replies(with_ids, tmp_path):
    exchanges = read_lines(DATA / "vllm_exchanges.jsonl")
    for exchange in [] if with_ids else exchanges:
        del exchange["response"]["prompt_token_ids"], exchange["response"]["choices"][0]["token_ids"]
    log = write_lines(tmp_path / "log.jsonl", exchanges)
    lines = per_request(tmp_path, log, "--block-size", 32, "--num-blocks", 32)
    usages = [exchange["response"]["usage"] for exchange in exchanges]
    assert [line["prompt_tokens"] for line in lines] == [usage["prompt_tokens"] for usage in usages]
    counts = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
    assert [line["cached_tokens"] for line in lines] == [line["reported_cached_tokens"] for line in lines] == counts


def test_the_requests_that_differ_most_from_the_server_are_listed():
    options = [DATA / "vllm_exchanges.jsonl", "--block-size", 32]
    reported = report(*options)["reported"]
    # With no limit, what the server had evicted is predicted to hit.
    assert reported["largest_differences"][0] == {"index": 18, "cached_tokens": 96, "reported_cached_tokens": 0}
    assert (reported["requests"], reported["differing_requests"]) == (22, 2)
    assert "20 of 22 requests equal" in cli("analyze", *options).stdout


@pytest.mark.parametrize(
    ("file", "options", "name", "figures"),
    [
        ("taubench_gpt4o_airline.json", [], "transcript", {"requests": 2454}),
        ("lmcache_miniswe.jsonl", [], "agent-trace", {"requests": 214, "prompt_tokens": 992_205}),
        (
            "mooncake_conversation_trace.jsonl",
            [],
            "hash-trace",
            {"prompt_tokens": 144_793_823, "cached_tokens": 54_063_104},
        ),
        ("mooncake_conversation_trace.jsonl", ["--num-blocks", 8192], "hash-trace", {"cached_tokens": 27_843_072}),
        ("llamafactory_glaive_toolcall_en_demo.json", [], "transcript", {"requests": 957}),
        ("anthropic_bodies.jsonl", ["--block-size", 16], "anthropic", {"requests": 66}),
        ("responses_bodies.jsonl", ["--block-size", 16], "responses", {"requests": 76}),
        ("vllm_0.6.3_server.log", [], "vllm-log", {"requests": 42}),
        ("mt_bench_question.jsonl", [], "questions", {"requests": 80}),
    ],
)
def test_public_logs_read_whole_and_give_their_known_figures(public_data, file, options, name, figures):
    summary = report(public_data / f"{file}.gz", *options, "--strict")
    assert {key: summary[key] for key in figures} == figures
    assert list(summary["inputs"][0]["formats"]) == [name]
    # The one fault in their prompts: each step of a pipeline has its own instruction before the same problem.
    kinds = ["eviction"] if "--num-blocks" in options else ["content_moved"] if name == "vllm-log" else []
    assert [finding["kind"] for finding in summary["findings"]] == kinds


def test_public_exports_give_their_true_counts(public_data):
    manifest = json.loads((public_data / "formats" / "manifest.json").read_text())
    for name, true in manifest.get("files", manifest).items():
        summary = report(public_data / "formats" / name)
        counts = summary["requests"], *map(summary.get("reported", {}).get, ("prompt_tokens", "cached_tokens"))
        # Gemini leaves out a cached count of 0.
        cached = 0 if "gemini" in name or "google" in name else true["reported_cached_tokens"]
        assert counts == (true["requests"], true["reported_prompt_tokens"], cached), name
