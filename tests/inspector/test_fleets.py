"""Offload tiers, what to do about a cache that is too small, and the replicas that a log shows."""

import gzip
import json

import pytest

from tests.harness import DATA, cli, per_request, report, write_lines

TIERS, LIVE = DATA / "offload", DATA / "live"
REPLICAS = [LIVE / f"vllm_replica_{name}.exchanges.jsonl.gz" for name in "ab"]
POOL = ("--block-size", 64, "--num-blocks", 50)


@pytest.mark.parametrize("name", sorted(path.name.partition(".")[0] for path in TIERS.glob("*.json")))
def test_each_request_hits_and_loads_what_vllms_connector_gave_it(name, tmp_path):
    want = json.loads((TIERS / f"{name}.expected.json").read_text())
    lines = per_request(tmp_path, TIERS / f"{name}.jsonl.gz", *want["options"])
    for key in ("cached_tokens", "offload_tokens"):
        assert [line[key] for line in lines] == want[key]
    assert all(sum(one["uncached_tokens"].values()) == one["prompt_tokens"] - one["cached_tokens"] for one in lines)
    assert min(min(line["uncached_tokens"].values()) for line in lines) >= 0


def test_a_tier_that_no_option_names_is_found_in_the_servers_counts():
    summary = report(LIVE / "vllm_offload.exchanges.jsonl.gz")
    assert summary["hit_rate"] == pytest.approx(summary["reported"]["hit_rate"], abs=0.005)
    assert (summary["offload_tokens"] > 0, summary["estimated"]) == (True, True)


@pytest.mark.parametrize("more", [("--cache", "radix"), ("--offload-backend", "lmcache")])
def test_hicache_and_lmcache_are_estimates_that_grow_with_the_tier(more):
    log = TIERS / "large_tier.jsonl.gz"
    small, large = (report(log, *POOL, *more, "--offload-blocks", blocks) for blocks in (100, 2000))
    assert small["hit_rate"] + 0.05 < large["hit_rate"] <= large["hit_rate_ceiling"]
    assert (large["estimated"], any("estimates" in warning for warning in large["warnings"])) == (True, True)


def test_each_way_to_more_room_gives_its_rate_when_it_is_replayed():
    log = TIERS / "large_tier.jsonl.gz"
    summary = report(log, *POOL)
    ways = summary["capacity_options"]
    assert [way["option"] for way in ways] == ["gpu_memory", "fp8", "cpu_tier", "disk_tier", "replicas"]
    for way in ways:
        assert report(log, "--block-size", 64, *way["replay_with"])["hit_rate"] == way["hit_rate"] > summary["hit_rate"]


def test_no_gpu_is_advised_to_hold_what_none_can(tmp_path):
    prompts = [{"hash_ids": list(range(64 * at, 64 * at + 64)), "input_length": 64 * 512} for at in range(40)]
    summary = report(write_lines(tmp_path / "trace.jsonl", prompts * 2), "--num-blocks", 640)
    assert "a CPU tier of" in summary["findings"][0]["advice"]
    assert summary["hit_rate_after_plan"] > 0.47 > summary["hit_rate"] == 0


def test_a_server_whose_type_is_unknown_gets_its_size_in_blocks():
    size = report(REPLICAS[0])["size_for_95_percent"]
    assert size["flag"] == f"--num-gpu-blocks-override {size['num_blocks'] + 1}"


def test_the_logs_of_two_replicas_are_two_caches(tmp_path):
    records = [
        json.loads(line) | {"pod": path.name}
        for path in REPLICAS
        for line in gzip.decompress(path.read_bytes()).splitlines()
    ]
    joined = write_lines(tmp_path / "joined.jsonl", [{k: v for k, v in one.items() if k != "index"} for one in records])
    for arguments in (REPLICAS, (*REPLICAS, "--replica-field", "file"), (joined, "--replica-field", "pod")):
        summary = report(*arguments)
        assert (summary["replicas"], summary["router"], summary["reported"]["differing_requests"]) == (2, "logged", 0)
        assert (round(summary["hit_rate"], 3), summary["findings"][0]["kind"]) == (0.688, "routing")
    assert "lack the field 'node'" in cli("analyze", joined, "--replica-field", "node").stderr


def test_the_upstream_tells_replicas_from_the_pieces_of_one_log(tmp_path):
    def piece(name, upstream, start):
        lines = [{"proxy_log": 1, "timestamp": start + at, "request": {"prompt": [1] * 200}} for at in range(3)]
        return write_lines(tmp_path / name, [{**line, "server": {"upstream": upstream}} for line in lines])

    one = piece("a", "http://a", 0)
    assert [report(one, piece("b", other, 100))["replicas"] for other in ("http://a", "http://b")] == [1, 2]
