"""Predictions against what vLLM's scheduler, a running vLLM and a running llama-server reported."""

import gzip
import json

import pytest

from tests.harness import DATA, cli, per_request, read_lines, report, write_lines

WORKLOADS = sorted(path.name.partition(".")[0] for path in (DATA / "scheduler").glob("*.json"))
LLAMA_RUNS = sorted(path.name.partition(".")[0] for path in (DATA / "live").glob("llamacpp*.json"))
LLAMA_FLAGS = {"-c": "--ctx-size", "-np": "--slots"}


def expected(folder, name):
    return json.loads((DATA / folder / f"{name}.expected.json").read_text())


def exchanges(name):
    return DATA / "live" / f"{name}.exchanges.jsonl.gz"


def records(name):
    return list(map(json.loads, gzip.decompress(exchanges(name).read_bytes()).splitlines()))


def equal(lines):
    return sum(line["cached_tokens"] == line["reported_cached_tokens"] for line in lines)


@pytest.mark.parametrize("name", WORKLOADS)
def test_no_request_differs_from_vllms_scheduler(name, tmp_path):
    truth = expected("scheduler", name)
    options = ["--kv-groups", ",".join(truth["groups"]), "--num-blocks", truth["usable_blocks"]]
    for setting in ("block_size", "max_num_seqs", "max_num_batched_tokens", "step_ms"):
        options += [f"--{setting.replace('_', '-')}", truth[setting]] if truth.get(setting) else []
    summary = report(DATA / "scheduler" / f"{name}.jsonl.gz", *options, "--per-request", tmp_path / "out")
    lines = read_lines(tmp_path / "out")
    assert [line["cached_tokens"] for line in lines] == truth["cached_tokens"]
    assert [line.get("preemptions", 0) for line in lines] == truth["preemptions_by_request"]
    assert sum(summary["uncached_tokens"].values()) == summary["prompt_tokens"] - summary["cached_tokens"]
    assert min(tokens for line in lines for tokens in line["uncached_tokens"].values()) >= 0
    assert {"num_blocks": truth["usable_blocks"], "hit_rate": summary["hit_rate"]} in summary["capacity_curve"] or (
        truth["groups"] == ["full"] and not truth.get("step_ms")
    )


def test_a_running_vllm_with_a_window_model(tmp_path):
    options = ["--kv-groups", "window:64,full", "--block-size", 32, "--num-blocks", 48]
    assert equal(per_request(tmp_path, exchanges("vllm_hybrid"), *options)) >= 62


@pytest.mark.parametrize("name", ["vllm_clients4", "vllm_clients8"])
def test_a_busy_vllm_is_replayed_by_its_logged_times(name, tmp_path):
    timed = [
        one | {"duration_ms": ms} for one, ms in zip(records(name), expected("live", name)["duration_ms"], strict=True)
    ]
    lines = per_request(tmp_path, write_lines(tmp_path / "log", timed), "--block-size", 32, "--num-blocks", 48)
    assert equal(lines) >= 0.9 * len(lines)


@pytest.mark.parametrize("name", LLAMA_RUNS)
def test_no_request_differs_from_llama_server(name, tmp_path):
    truth = expected("live", name)
    lines = per_request(tmp_path, exchanges(name), *(LLAMA_FLAGS.get(flag, flag) for flag in truth["flags"]))
    assert [line["cached_tokens"] for line in lines] == truth["cached_tokens"]
    assert equal(lines) == len(lines)


def test_llama_servers_replies_are_noticed_and_tell_how_it_was_started():
    summary = report(exchanges("llamacpp_1slot_noram"))
    assert (summary["cache"], summary["reported"]["agrees"]) == ("llama.cpp", False)
    assert "Nothing to fix" not in summary["verdict"]
    assert "fit --slots 1 --cache-ram 0" in summary["warnings"][-1]
    assert "Pass --cache llama.cpp" in cli("analyze", exchanges("llamacpp_default"), "--block-size", 16).stderr


def test_llama_server_ignores_salts_and_its_timings_are_enough(tmp_path):
    logged = records("llamacpp_options")
    for record in logged:
        del record["response"]["usage"]
    summary = report(write_lines(tmp_path / "log", logged), "--slots", 2)
    assert (summary["reported"]["requests"], summary["reported"]["differing_requests"]) == (9, 0)
    assert any("ignores cache_salt" in warning for warning in summary["warnings"])
