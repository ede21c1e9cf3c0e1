"""The ledger, the capacity curve, routers and tenants."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from engine.cache.spec import CacheSpec
from inspector.analysis.budget import Budget
from inspector.analysis.run import analyze
from inspector.config.choice import Choice
from inspector.config.server_choice import choose_server
from inspector.config.settings import ROUTERS as OFFERED_ROUTERS
from inspector.config.settings import Settings
from inspector.diagnosis.ledger import ABSENT, EVICTED, ISOLATED, NOT_KEPT, OTHER_REPLICA
from inspector.logs.log import Input, Log
from inspector.logs.reader import read_logs
from inspector.logs.request import Request, Tokens
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.blocks.routing import ROUTERS
from inspector.predict.keys import KeyMaker
from inspector.predict.replay import totals
from inspector.prompts.encoder import Encoder, TextOptions
from tests.harness import BLOCK_KINDS, DATA, cli, per_request, report, write_lines
from tests.traffic import Writer, chat, system, user

RUNS = [tuple(range(100 * at, 100 * at + length)) for at, length in enumerate((1, 3, 16, 45, 70))]
PROMPTS = st.lists(st.sampled_from(RUNS), min_size=1, max_size=4).map(lambda runs: sum(runs, ()))
REQUESTS = st.lists(st.tuples(PROMPTS, st.sampled_from([None, "a"]), st.sampled_from(RUNS)), min_size=1, max_size=14)


def predict(log, encoder, deployment):
    return analyze(Choice(log, deployment, encoder), Budget())


@given(
    REQUESTS,
    st.sampled_from(list(BLOCK_KINDS)),
    st.sampled_from([1, 4, 16, 64]),
    st.none() | st.integers(0, 20),
    st.integers(1, 3),
    st.sampled_from(OFFERED_ROUTERS),
)
def test_every_uncached_token_is_in_exactly_one_line(records, rules, size, spare, replicas, router):
    requests = [
        Request(Tokens(ids), index=at, salt=salt, output=Tokens(out)) for at, (ids, salt, out) in enumerate(records)
    ]
    log = Log(requests, [], [Input("typed", {})])
    options = Deployment(
        CacheSpec(size, None if spare is None else 280 // size + 1 + spare, BLOCK_KINDS[rules]), replicas, router
    )
    analysis = predict(log, Encoder(TextOptions(), log), options)
    for outcome in analysis.history.values():
        lines = outcome.ledger.values()
        assert (sum(lines), min(lines) >= 0) == (outcome.prompt_tokens - outcome.cached_tokens, True)

    # Each of the cache's lines is what another replay wins back.
    def cached(requests, **changes):
        jobs = list(map(KeyMaker(options).of, Encoder(TextOptions()).encode_all(requests)))
        return totals(jobs, replace(options, **changes)).cached_tokens

    ledger = analysis.history.ledger
    unlimited = list(map(KeyMaker(options).of, Encoder(TextOptions()).encode_all(requests)))
    assert ledger[ABSENT] == 0
    if router != "sticky":
        kept = totals(unlimited, options.with_blocks(None)).cached_tokens
        assert kept == analysis.sums.cached_tokens + ledger[EVICTED]
    if spare is None:
        assert ledger[EVICTED] == 0
        assert cached(requests, replicas=1) == analysis.sums.cached_tokens + ledger[OTHER_REPLICA]
        unsalted = [replace(request, salt=None) for request in requests]
        assert cached(unsalted, replicas=1) == analysis.sums.cached_tokens + ledger[OTHER_REPLICA] + ledger[ISOLATED]
    assert sum(finding.lost_tokens for finding in analysis.findings) <= analysis.sums.uncached_tokens


SERVERS = [
    *(
        {"kv_groups": groups, "block_size": 16, "num_blocks": blocks, "step_ms": step}
        for groups in ("full", "window:20,full", "mamba,full", "window:20")
        for blocks in (None, 45)
        for step in (None, 1)
    ),
    *({"slots": slots, "cache_ram": 0, "cache_reuse": reuse} for slots in (None, 1, 3) for reuse in (0, 8)),
]


@given(REQUESTS, st.sampled_from(SERVERS), st.integers(1, 2))
def test_the_ledger_adds_up_on_hybrid_and_busy_servers_and_slots(records, server, replicas):
    requests = [
        Request(Tokens(ids), index=at, salt=salt, output=Tokens(out), time=at / 200)
        for at, (ids, salt, out) in enumerate(records)
    ]
    log = Log(requests, [], [Input("typed", {})], by_time=True)
    deployment = replace(choose_server(Settings(**server), log)[0], replicas=replicas)
    for outcome in predict(log, Encoder(TextOptions(), log), deployment).history.values():
        lines = outcome.ledger.values()
        assert (sum(lines), min(lines) >= 0) == (outcome.prompt_tokens - outcome.cached_tokens, True)
        assert server.get("num_blocks") or not outcome.ledger[EVICTED]
        assert server.get("kv_groups", "full") != "full" or not outcome.ledger[NOT_KEPT]


LOGS = [f"parity/{name}" for name in ("exact_repeats", "multi_turn", "salted_tenants", "shared_system")]
LOGS += [f"cases/{name}" for name in ("small_cache", "five_apps", "tenants", "healthy_chat")]


@pytest.mark.parametrize(("rules", "replicas"), [("vllm", 1), ("vllm", 3), ("vllm-0.23", 1), ("radix", 1)])
@pytest.mark.parametrize("name", LOGS)
def test_the_curve_is_within_a_point_of_exact_replays(name, rules, replicas):
    log = read_logs([str(DATA / f"{name}.jsonl.gz")])
    encoder, options = Encoder(TextOptions(), log), Deployment(CacheSpec(16, None, BLOCK_KINDS[rules]), replicas)
    analysis = predict(log, encoder, options)
    jobs = list(map(KeyMaker(options).of, (outcome.prompt for outcome in analysis.history.values())))
    capacity = analysis.capacity
    assert capacity.ceiling == pytest.approx(analysis.sums.hit_rate)
    for blocks, rate in capacity.curve:
        assert rate == pytest.approx(totals(jobs, options.with_blocks(blocks)).hit_rate, abs=0.01), blocks
    assert dict(capacity.curve)[capacity.enough] >= 0.95 * capacity.ceiling


@pytest.mark.parametrize("cache", BLOCK_KINDS)
def test_an_eviction_names_the_request_that_caused_it(cache, tmp_path):
    talk, small, title = list(range(100, 165)), list(range(300, 310)), list(range(400, 500))
    log = write_lines(tmp_path / "log.jsonl", [{"prompt_token_ids": ids} for ids in (talk, small, title, small, talk)])
    last = per_request(tmp_path, log, "--num-blocks", 7, "--block-size", 16, "--cache", cache)[-1]
    assert (last["cause"], last["evicted_by"], last["uncached_tokens"]["evicted"]) == ("eviction", 2, 64)
    [finding] = report(log, "--num-blocks", 7, "--block-size", 16, "--cache", cache)["findings"]
    assert "#2 evicted" in finding["detail"]
    assert finding["hit_rate_after_fix"] == report(log)["hit_rate"]


def test_routers_are_compared_side_by_side(tmp_path):
    log = write_lines(tmp_path / "log.jsonl", [chat(system("Help."), *h) for h in Writer().conversations(7, 6)])
    assert [line["replica"] for line in per_request(tmp_path, log, "--replicas", 3)] == [0, 1, 2] * 14
    summary = report(log, "--replicas", 3)
    rates = {router["router"]: router["hit_rate"] for router in summary["routers"]}
    assert ("logged", *rates) == tuple(ROUTERS) == ("logged", *OFFERED_ROUTERS)
    assert rates["round-robin"] == summary["hit_rate"] < rates["prefix"] - 0.1
    assert all(router["busiest_replica"] < 0.5 for router in summary["routers"])
    sticky = report(log, "--replicas", 3, "--router", "sticky")
    assert (sticky["hit_rate"], sticky["findings"]) == (rates["sticky"], [])


def test_rates_by_tenant(tmp_path):
    log = write_lines(
        tmp_path / "log.jsonl", [{"prompt_token_ids": list(range(40)), "cache_salt": salt} for salt in "aaab"]
    )
    assert [(t["tenant"], t["requests"], t["cached_tokens"]) for t in report(log)["tenants"]] == [
        ("a", 3, 64),
        ("b", 1, 0),
    ]


def test_users_who_hit_on_each_others_text_are_noted(tmp_path):
    w = Writer()
    rules, secret = w.text(10), w.text(6)
    records = [chat(system(rules), user(w.text(4)), user=name) for name in ("ann", "ben", "cy")]
    assert report(write_lines(tmp_path / "log.jsonl", records))["timing_side_channel"] == []
    records += [chat(system(rules), user(secret), user=name) for name in ("ann", "ann", "ben")]
    log = write_lines(tmp_path / "log.jsonl", records)
    assert report(log)["timing_side_channel"] == [{"index": 5, "hit_on": 3}]
    assert "Timing side channel" in cli("analyze", log).stdout
    assert json.loads(cli("analyze", log, "--tenant-field", "user", "--json").stdout)["timing_side_channel"] == []


def test_a_salt_for_each_request_is_not_called_the_price_of_isolation(tmp_path):
    w, rules = Writer(), Writer(1).text(10)
    records = [chat(system(rules), user(w.question()), cache_salt=f"s{at}") for at in range(24)]
    [finding] = report(write_lines(tmp_path / "log.jsonl", records))["findings"]
    assert (finding["kind"], "from the tenant alone" in finding["advice"]) == ("isolation", True)


def test_a_teams_own_part_of_a_system_prompt_is_a_side_channel_too(tmp_path):
    w = Writer()
    rules, teams = w.text(10), [w.text(4), w.text(4)]
    records = [chat(system(f"{rules} {teams[at % 2]}"), user(w.question()), user=f"u{at}") for at in range(4)]
    exposed = report(write_lines(tmp_path / "log.jsonl", records))["timing_side_channel"]
    assert exposed == [{"index": 2, "hit_on": 0}, {"index": 3, "hit_on": 1}]
