"""Offload tiers, what to do about a cache that is too small, and the replicas that a log shows."""

import gzip
import json

import pytest

from tests.harness import DATA, cli, per_request, read_lines, report, write_lines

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


def served(path, *periods, start=0, turns=3):
    """A proxy's log. In each period, its server has other settings, and four prompts of 10 blocks take turns."""
    lines = []
    for facts in periods:
        server = {"cache": "vllm", "block_size": 16, "upstream": path.name, **facts}
        for at in range(4 * turns):
            hits = at >= 4 and server["num_blocks"] * server["block_size"] > 700 and not server.get("caching_off")
            usage = {"prompt_tokens": 161, "prompt_tokens_details": {"cached_tokens": 160 if hits else 0}}
            line = {"proxy_log": 1, "timestamp": start + len(lines), "request": {"prompt": [at % 4 + 1] * 161}}
            lines.append({**line, "response": {"usage": usage}, "server": server})
    return write_lines(path, lines)


def kinds(summary):
    return {finding["kind"]: finding for finding in summary["findings"]}


def test_each_period_has_its_own_pool_and_the_advice_is_for_the_last(tmp_path):
    small, large = {"num_blocks": 11}, {"num_blocks": 1000}
    grown, shrunk = served(tmp_path / "grown", small, large), report(served(tmp_path / "shrunk", large, small))
    for summary in (report(grown), shrunk):
        assert (summary["cached_tokens"], summary["reported"]["differing_requests"]) == (8 * 160, 0)
    assert "since been given 1,000 blocks" in kinds(report(grown))["eviction"]["advice"]
    assert "override" not in cli("analyze", grown).stdout
    assert shrunk["hit_rate_after_plan"] > 0.6
    assert "With your options" in report(grown, "--num-blocks", 11)["verdict"]
    assert cli("watch", grown, "--headless").stdout.count("predicted 160, reported 160") == 8


@pytest.mark.parametrize("other", [{"num_blocks": 11}, {"num_blocks": 6, "block_size": 32}])
def test_unequal_replicas_give_one_answer_in_either_order(tmp_path, other):
    logs = served(tmp_path / "a", {"num_blocks": 1000}), served(tmp_path / "b", other, start=0.5)
    for summary in (report(*logs), report(*reversed(logs))):
        assert (summary["cached_tokens"], summary["reported"]["differing_requests"]) == (8 * 160, 0)
        assert {group["key"]: group["cached_tokens"] for group in summary["groups"]} == {"a": 8 * 160, "b": 0}
        assert ("settings differ" in summary["verdict"]) == ("block_size" in other)


def test_a_restart_of_one_replica_leaves_the_other_warm(tmp_path):
    restarted = served(tmp_path / "a", {"num_blocks": 1000}, {"num_blocks": 1000, "kv_cache_dtype": "fp8"})
    summary = report(restarted, served(tmp_path / "b", {"num_blocks": 1000}, start=0.5, turns=6))
    assert (summary["reported"]["differing_requests"], summary["hit_rate_ceiling"]) == (0, summary["hit_rate"])


def test_a_cache_that_was_off_is_blamed_only_for_that_time(tmp_path):
    log = served(tmp_path / "log", {"num_blocks": 1000, "caching_off": True}, {"num_blocks": 1000})
    stale = write_lines(
        tmp_path / "stale", [{**line, "server": read_lines(log)[0]["server"]} for line in read_lines(log)[12:]]
    )
    off = kinds(report(log))["cache_off"]
    assert (off["lost_tokens"], "turned on since" in off["advice"]) == (8 * 160, True)
    assert report(stale)["findings"] == []


def test_what_ifs_on_logged_replicas():
    one, sticky = (report(*REPLICAS, *more) for more in (("--replicas", 1), ("--router", "sticky", "--redact")))
    assert (one["replicas"], round(one["hit_rate"], 3), sticky["replicas"]) == (1, 0.825, 2)
    assert all("With your options" in summary["verdict"] and not summary["findings"] for summary in (one, sticky))
    assert [group["key"] for group in report(*REPLICAS, "--group-by", "replica", "--redact")["groups"]] == [
        "group 1",
        "group 2",
    ]
    assert max(router["busiest_replica"] for router in sticky["routers"]) <= 1.25 / 2 + 5 / sticky["requests"]


def test_flags_assume_no_type_and_fp8_is_not_advised_twice(tmp_path, tiny_model):
    def ways(*more, **facts):
        summary = report(served(tmp_path / "log", {"num_blocks": 11, **facts}), *more)
        return summary["block_bytes"], {way["option"]: way for way in summary["capacity_options"]}

    (wide, of_wide), (narrow, of_fp8) = ways("--model", tiny_model), ways("--model", tiny_model, kv_cache_dtype="fp8")
    assert (wide, "fp8" in of_wide, "fp8" in of_fp8 | ways(kv_cache_dtype="fp8")[1]) == (2 * narrow, True, False)
    assert of_wide["gpu_memory"]["flag"].startswith("--num-gpu-blocks-override")
    assert "for KV in 16 bits" in of_wide["cpu_tier"]["flag"]
    assert "fills with about 656 tokens" in of_wide["disk_tier"]["text"]
    assert [key for key, way in ways(cache="radix")[1].items() if way["estimated"]] == ["cpu_tier", "disk_tier"]


def test_a_traces_blocks_are_not_the_servers(tmp_path):
    prompts = [{"hash_ids": [4 * at + n for n in range(4)], "input_length": 4 * 512} for at in range(4)]
    size = report(write_lines(tmp_path / "trace.jsonl", prompts * 2), "--num-blocks", 5)["size_for_95_percent"]
    assert size["flag"] == f"--block-size 64 --num-gpu-blocks-override {8 * size['num_blocks'] + 1}"


def test_the_size_for_unfixed_prompts_gives_way_to_the_plans(tmp_path):
    def chat(user, turn):
        system = {"role": "system", "content": "Be kind. " * 9 + f"\nTime: 12:{user}{turn}:00\n" + "Be brief. " * 20}
        said = [
            {"role": role, "content": f"Note {user} {at} on the printer. " * 12}
            for at, role in enumerate(["user", "assistant"] * 4)
        ]
        return {"messages": [system, *said[: 2 * turn + 1]], "user": str(user)}

    log = write_lines(tmp_path / "log", [chat(user, turn) for turn in range(4) for user in range(6)])
    text = " ".join(cli("analyze", log, "--num-blocks", 70).stdout.split())
    assert "with the prompts unfixed. Finding 2 has the size for the fixed ones." in text
    assert (text.count("--num-gpu-blocks-override"), "More room" in text) == (1, False)
