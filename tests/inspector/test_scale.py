"""Long logs, and work on several processes or a cluster: the report is the same, or says where it is not."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from array import array
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from uuid import UUID

import psutil
import pytest
from msgspec.structs import replace

from engine.cache.spec import CacheSpec
from engine.errors import WorkError
from engine.text.store import load_tokenizer
from inspector.analysis.losses import Losses
from inspector.diagnosis.memory import FOR_A_LOG
from inspector.logs.reader import store_logs
from inspector.logs.records import ReadOptions
from inspector.logs.request import Missing, Request
from inspector.logs.store import StoredRequests
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.blocks.split_replay import split_replay
from inspector.predict.protocol import Admitted, BlocksChanged
from inspector.predict.replay import replay
from inspector.prompts.tokenized import TokenizedRequest
from inspector.runtime.progress import Meter
from inspector.runtime.resident import Resident
from inspector.runtime.spool import spooled
from inspector.runtime.workers import Workers, source_digest
from tests.harness import cli, per_request, report, write_lines
from tests.inspector.test_hosted import MARK, RULES, claude, every, text
from tests.traffic import Writer, assistant, chat, system, user

EXACT = ("requests", "prompt_tokens", "cached_tokens", "leading_block_misses", "evicted_blocks", "capacity_curve")
EXACT += ("tenants", "routers", "shared_prefixes", "preemptions", "reported")


def chats(requests, clock_from=None, **extra):
    """Two applications, with twelve chats at a time. From `clock_from` on, one begins with the time."""
    write, rng = Writer(), random.Random(0)
    openings, talks = [write.text(12), write.text(12)], [[] for _ in range(12)]
    for number in range(requests):
        talk = talks[at := rng.randrange(len(talks))]
        del talk[: len(talk) * (len(talk) > 8)]
        talk.append(user(f"{number}: {write.text(2)}"))
        clock = f"Time: 09:{number // 60:02}:{number % 60:02}\n" * (at % 2 and number >= (clock_from or requests))
        fields = {name: make(number, at) for name, make in extra.items()}
        yield chat(system(clock + openings[at % 2]), *talk, timestamp=1_790_000_000 + number, **fields)
        talk.append(assistant(write.text(3)))


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("inspector.logs.files.pieces.PIECE_CHARS", 50_000)
    monkeypatch.setattr("inspector.runtime.spool._PACK_ITEMS", 70)
    monkeypatch.setattr("inspector.runtime.spool._APPENDED", 50)
    monkeypatch.setattr("inspector.runtime.scratch._IN_MEMORY", 1000)
    monkeypatch.setattr("inspector.predict.blocks.split_replay._BATCH", 40)
    monkeypatch.setattr("inspector.predict.hosted.split_replay._BATCH", 20)
    monkeypatch.setattr("inspector.analysis.reuse._PACKS", 2)


@pytest.fixture
def long_from_100(small_pieces, monkeypatch):
    """So that a few hundred requests take the way of a million."""
    from inspector.diagnosis.memory import Memory

    monkeypatch.setattr("inspector.analysis.budget.MOST_REQUESTS", 100)
    monkeypatch.setattr("inspector.analysis.advisors.sampling._SAMPLE_REQUESTS", 200)
    monkeypatch.setattr("inspector.analysis.budget.FOR_A_LONG_LOG", Memory(80, 10**6, 3000, 10**5, branches=25))


@pytest.mark.parametrize(
    "options",
    [
        (),
        ("--num-blocks", 150),
        ("--num-blocks", 150, "--replicas", 3, "--router", "sticky", "--group-by", "tenant", "--prices", "3,0.3"),
        ("--num-blocks", 300, "--step-ms", 40),
        ("--kv-groups", "window:64,full", "--num-blocks", 400),
    ],
    ids=str,
)
def test_a_long_log_has_the_figures_that_it_has_in_memory(options, long_from_100, tmp_path):
    usage = {"prompt_tokens_details": {"cached_tokens": 16}, "completion_tokens": 60}
    records = list(
        chats(400, cache_salt=lambda _, at: f"t{at % 3}", model=lambda _, at: f"m{at % 2}", usage=lambda *_: usage)
    )
    random.Random(0).shuffle(records)
    log = write_lines(tmp_path / "log.jsonl", records)
    long, whole = report(log, *options, "--jobs", 1), report(log, *options, "--in-memory")
    assert any("This log is long" in warning for warning in long["warnings"])
    assert not any("This log is long" in warning for warning in whole["warnings"])
    lost = [[bucket.pop("lost_tokens") for bucket in summary["timeline"]] for summary in (long, whole)]
    for key in (*EXACT, "timeline", "groups", "cost"):
        assert long.get(key) == whole.get(key), key
    # What another tenant sent long ago is forgotten.
    assert lost[0] == pytest.approx(lost[1], abs=40)
    assert long["uncached_tokens"] == pytest.approx(whole["uncached_tokens"], abs=40)
    assert [(f["kind"], f["hit_rate_after_fix"]) for f in long["findings"]] == [
        (f["kind"], f["hit_rate_after_fix"]) for f in whole["findings"]
    ]
    lines, own = (per_request(tmp_path, log, *options, *more) for more in ((), ("--in-memory",)))
    assert [line["index"] for line in lines] == list(range(400))
    assert [line["cached_tokens"] for line in lines] == [line["cached_tokens"] for line in own]
    assert all(a["evicted_by"] in (None, b["evicted_by"]) for a, b in zip(lines, own, strict=True))


def hosted_calls(requests, clock_from):
    """The chats as calls to Claude, with a breakpoint on the system prompt and on the last message."""
    for call in chats(requests, clock_from):
        opening, *history, last = call["messages"]
        body = claude([*history, user([text(last["content"], MARK)])], rules=opening["content"] + RULES)
        yield body | {"timestamp": call["timestamp"]}


@pytest.mark.parametrize("clock_from", [None, 150])
def test_a_long_hosted_log_has_the_figures_that_it_has_in_memory(clock_from, long_from_100, tmp_path):
    log = write_lines(tmp_path / "log.jsonl", hosted_calls(400, clock_from))
    long, whole = (report(log, "--cache", "anthropic", *more) for more in (("--jobs", 1), ("--in-memory",)))
    assert any("This log is long" in warning for warning in long["warnings"])
    for key in (*EXACT, "timeline", "written_tokens"):
        assert long.get(key) == whole.get(key), key
    assert long["cost"]["total"] == whole["cost"]["total"]
    assert [one["kind"] for one in long["findings"]] == (["volatile_value"] if clock_from else [])
    for key in ("requests", "lost_tokens", "lost_cost", "saved_tokens", "saved_cost"):
        assert [one[key] for one in long["findings"]] == pytest.approx([one[key] for one in whole["findings"]], rel=0.1)


@pytest.mark.parametrize("cache", ["anthropic", "deepseek"])
def test_models_and_tenants_that_are_replayed_apart_hit_as_they_do_together(cache, long_from_100, tmp_path):
    """Only one tenant's calls have usage, and the other's sizes are estimated from those."""
    calls = list(hosted_calls(150, 100))
    for number, call in enumerate(calls):
        call |= {"team": f"t{number % 2}", "model": f"claude-{('sonnet', 'opus', 'sonnet')[number % 3]}-4-6"}
        if number % 2:
            call["response"] = {"usage": {"input_tokens": len(json.dumps(call)) // 3}}
    arguments = write_lines(tmp_path / "log.jsonl", calls), "--cache", cache, "--tenant-field", "team"
    together = everything(tmp_path, *arguments, "--jobs", 1)
    assert together["cached_tokens"] and len(together["tenants"]) == 2
    assert everything(tmp_path, *arguments, "--jobs", 3) == together


@pytest.mark.parametrize("cache", ["anthropic", "openai", "deepseek"])
def test_a_hosted_caches_entries_serve_as_well_from_disk(cache, monkeypatch, tmp_path):
    calls = [claude("Why?", rules=f"Shop {n * n % 7}.\n{RULES}") for n in range(30)]
    log = write_lines(tmp_path / "log.jsonl", every(100, calls))
    in_memory = per_request(tmp_path, log, "--cache", cache)
    monkeypatch.setattr("inspector.predict.hosted.entries._FIRST_ROOM", 1)
    assert per_request(tmp_path, log, "--cache", cache) == in_memory
    assert any(line["cached_tokens"] for line in in_memory)


def test_text_that_only_the_hosted_cache_remembers_is_not_lost_twice(long_from_100, tmp_path):
    """Each clock comes again after more requests than are compared, when its entry has expired."""
    calls = [claude("Why?", rules=f"Time: 10:{n % 100 // 60:02}:{n % 100 % 60:02}\n{RULES}") for n in range(300)]
    log = write_lines(tmp_path / "log.jsonl", every(10, calls))
    summary = report(log, "--jobs", 1)
    [clock] = (one for one in summary["findings"] if one["kind"] == "volatile_value")
    assert clock["lost_tokens"] == pytest.approx(summary["uncached_tokens"]["prompt_changed"], rel=0.05)


def test_a_long_log_with_only_usage_has_the_report_that_it_has_in_memory(long_from_100, tmp_path):
    def call(number):
        session, turn = number % 8, number // 8
        read = 0 if turn % 10 == 0 else 1900 + 100 * turn
        usage = {"prompt_tokens": 2000 + 100 * turn, "prompt_tokens_details": {"cached_tokens": read}}
        return {"model": "gpt-4o", "usage": usage, "session_id": f"s{session}", "timestamp": 1_790_000_000 + number}

    log = write_lines(tmp_path / "log.jsonl", map(call, range(400)))
    long, whole = report(log, "--jobs", 1), report(log, "--in-memory")
    assert (long["basis"], long["requests"], len(long["cache_drops"])) == ("usage", 400, 32)
    assert long | {"warnings": []} == whole | {"warnings": []}


def test_what_was_evicted_before_the_oldest_memory_is_still_evicted(long_from_100, tmp_path):
    prompts = [list(range(1000 * n, 1000 * n + 65)) for n in (*range(150), 0)]
    log = write_lines(tmp_path / "log.jsonl", [{"prompt_token_ids": ids} for ids in prompts])
    last = per_request(tmp_path, log, "--num-blocks", 20)[-1]
    assert (last["cause"], last["uncached_tokens"]["evicted"], last["evicted_by"]) == ("eviction", 64, None)


def test_a_fault_that_begins_late_in_a_long_log_is_counted_whole_and_its_fix_is_scaled(long_from_100, tmp_path):
    log = write_lines(tmp_path / "log.jsonl", chats(900, clock_from=500))
    long, whole = report(log), report(log, "--in-memory")
    [scaled], [exact] = long["findings"], whole["findings"]
    for key in ("kind", "where", "requests", "since", "application"):
        assert scaled[key] == exact[key], key
    assert len(scaled["evidence"]) == 2
    assert scaled["lost_tokens"] == pytest.approx(exact["lost_tokens"], rel=0.01)
    assert scaled["saved_tokens"] == pytest.approx(exact["saved_tokens"], rel=0.05)
    assert long["hit_rate_after_all_fixes"] == pytest.approx(whole["hit_rate_after_all_fixes"], abs=0.01)
    assert (studied := scaled["scaled_from_requests"]) < 400 and exact["scaled_from_requests"] is None
    assert f"an estimate, scaled from {studied} requests" in " ".join(cli("analyze", log).stdout.split())
    number = scaled["examples"][0]
    assert f"{number // 60:02}:{number % 60:02}" in cli("explain", log, number).stdout


def test_a_long_log_loads_its_tokenizer_once_however_many_edits_are_tried(long_from_100, monkeypatch, tmp_path):
    def shortened(record):
        first, *history = record["messages"]
        history[:-3] = [message | {"content": message["content"][:9]} for message in history[:-3]]
        return record | {"messages": [first, *history]}

    loads = []
    monkeypatch.setattr("engine.text.store.load_tokenizer", lambda name: loads.append(name) or load_tokenizer(name))
    [finding, *_] = report(write_lines(tmp_path / "log.jsonl", map(shortened, chats(300))), "--jobs", 1)["findings"]
    assert (finding["kind"], len(loads)) == ("history_rewritten", 1)


def slow_chats(write):
    """Each keeps its last turns, and they lie further apart than a stretch of the sample is long."""
    opening, talks = write.text(3), [[] for _ in range(40)]
    for number in range(360):
        (talk := talks[number % 40]).append(user(f"{number}: {write.text(2)}"))
        yield chat(system(opening), *talk[-5:])
        talk.append(assistant(write.text(3)))


def rare_job(write):
    usual, job = write.text(2), write.text(150)
    for number in range(300):
        yield chat(system(usual if number % 60 else f"Time: 09:{number // 60:02}:07\n{job}"), user(write.question()))


def hidden_order(write):
    opening, rng, fields = write.text(3), random.Random(0), [(name, write.text(1)) for name in "abcdefgh"]
    for number in range(300):
        # A few have no clock, so that the order costs a little on its own account too.
        clock = f"Time: 09:{number // 60:02}:{number % 60:02}\n" * (number % 25 > 1)
        yield chat(system(f"{clock}{opening}\n{json.dumps(dict(rng.sample(fields, 8)))}"), user(write.question()))


@pytest.mark.parametrize("traffic", [slow_chats, rare_job, hidden_order])
def test_a_fault_that_requests_in_a_row_do_not_show_is_found_too(traffic, long_from_100, monkeypatch, tmp_path):
    monkeypatch.setattr("inspector.analysis.advisors.sampling._SAMPLE_REQUESTS", 50)
    log = write_lines(tmp_path / "log.jsonl", traffic(Writer()))
    long, whole = report(log, "--jobs", 1), report(log, "--in-memory")
    assert {f["kind"] for f in long["findings"]} == {f["kind"] for f in whole["findings"]} != set()
    assert long["hit_rate_after_all_fixes"] == pytest.approx(whole["hit_rate_after_all_fixes"], abs=0.04)


def test_a_fault_that_another_hides_for_half_of_the_log_is_not_saved_twice(long_from_100, tmp_path):
    """Chats keep their last turns throughout. Behind the clock, that shows only where a request has none."""
    records = list(chats(600, clock_from=300))
    for number, record in enumerate(records):
        first, *history = record["messages"]
        if number % 5 == 0 and first["content"].startswith("Time"):
            first = system(first["content"].partition("\n")[2])
        record["messages"] = [first, *history[-3:]]
    log = write_lines(tmp_path / "log.jsonl", records)
    long, whole = report(log, "--jobs", 1), report(log, "--in-memory")
    assert {f["kind"] for f in long["findings"]} == {"volatile_value", "history_rewritten"}
    assert long["hit_rate_after_plan"] == pytest.approx(whole["hit_rate_after_plan"], abs=0.02)


@pytest.mark.parametrize("unmarked", [range(420), range(200), range(300, 550)], ids=str)
def test_faults_that_overlap_for_part_of_a_long_log_each_get_their_share(unmarked, long_from_100, tmp_path):
    """Where a clock hides a missing breakpoint, the losses look as they do where there is only the clock."""
    clocks = (f"Time: 10:{n // 60:02}:{n % 60:02}\n" if 100 <= n < 400 else "" for n in range(600))
    calls = [claude(f"Why {n}?", () if n in unmarked else MARK, clock + RULES) for n, clock in enumerate(clocks)]
    log = write_lines(tmp_path / "log.jsonl", every(10, calls))
    long, whole = (report(log, *more)["findings"] for more in (("--jobs", 1), ("--in-memory",)))
    assert sorted(f["kind"] for f in whole) == ["breakpoint", "volatile_value"]
    assert [f["kind"] for f in long] == [f["kind"] for f in whole]
    for key in ("hit_rate_after_fix", "hit_rate_after_step"):
        assert [f[key] for f in long] == pytest.approx([f[key] for f in whole], abs=0.025)


@pytest.mark.parametrize("blocks", [60, 400])
def test_a_long_logs_fixes_are_priced_among_the_traffic_that_evicts(blocks, long_from_100, tmp_path):
    """A rare job's prompt is evicted before it comes again, so its fix pays only on a larger cache."""
    write = Writer(9)
    job, records = write.text(30), list(chats(800, clock_from=400))
    for number in range(7, 800, 20):
        records[number]["messages"] = [
            system(f"Run: {UUID(int=7919**9 * number % 2**128)}\n{job}"),
            user(write.question()),
        ]
    arguments = write_lines(tmp_path / "log.jsonl", records), "--num-blocks", blocks
    long, whole = (report(*arguments, *more)["findings"] for more in (("--jobs", 1), ("--in-memory",)))
    alone = [
        {f["title"]: f["hit_rate_after_fix"] for f in one if f["kind"] == "volatile_value"} for one in (long, whole)
    ]
    assert len(alone[1]) == 2 and alone[0] == pytest.approx(alone[1], abs=0.02)


def test_a_fix_of_slow_chats_is_not_promised_on_a_cache_that_may_evict_them(long_from_100, monkeypatch, tmp_path):
    monkeypatch.setattr("inspector.analysis.advisors.sampling._SAMPLE_REQUESTS", 20)
    log = write_lines(tmp_path / "log.jsonl", slow_chats(Writer()))
    caveats = [
        any("only if the cache keeps" in one["detail"] for one in report(log, "--jobs", 1, *size)["findings"])
        for size in ((), ("--num-blocks", 700))
    ]
    assert caveats == [False, True]


def test_a_longer_lifetime_is_priced_from_each_customers_latest_call(long_from_100, monkeypatch, tmp_path):
    """The call with the longest match, whose question began alike, is mostly much older than that."""
    monkeypatch.setattr("inspector.analysis.budget.FOR_A_LONG_LOG", FOR_A_LOG)
    rng, write = random.Random(0), Writer()
    rules = [Writer(50 + customer).text(100, "\n") for customer in range(10)]
    calls = [claude(write.question(), rules=rng.choice(rules)) for _ in range(500)]
    log = write_lines(tmp_path / "log.jsonl", every(90, calls))
    [long], [whole] = (report(log, *more)["findings"] for more in (("--jobs", 1), ("--in-memory",)))
    assert (long["kind"], long["saved_cost"]) == ("expiry", pytest.approx(whole["saved_cost"], rel=0.1))


def test_a_change_of_model_in_a_long_log_is_priced_for_the_whole_log(long_from_100, tmp_path):
    calls = list(hosted_calls(600, None))
    for call in calls:
        call["model"] = "claude-sonnet-4-6" if len(call["messages"]) % 4 == 1 else "claude-sonnet-4-5"
    log = write_lines(tmp_path / "log.jsonl", calls)
    [long], [whole] = (report(log, *more)["findings"] for more in (("--jobs", 1), ("--in-memory",)))
    for key in ("title", "requests", "lost_tokens"):
        assert long[key] == whole[key], key
    assert len(long["evidence"]) == len(whole["evidence"]) == 2
    assert long["saved_cost"] == pytest.approx(whole["saved_cost"], rel=0.1)


def test_a_longer_lifetime_that_pays_only_in_the_quiet_hours_of_a_long_log_is_no_step(long_from_100, tmp_path):
    """Each long question is sent twice. The last pairs come too rarely for the shorter lifetime."""
    write, times = Writer(), accumulate([9] * 400 + [400, 9] * 50, initial=1_790_000_000)
    bodies = (claude([user([text(write.text(70), MARK)])]) for _ in range(250))
    calls = [body | {"timestamp": next(times)} for body in bodies for _ in range(2)]
    log = write_lines(tmp_path / "log.jsonl", calls)
    long, whole = report(log, "--jobs", 1), report(log, "--in-memory")
    for summary in (long, whole):
        assert [f["saved_cost"] for f in summary["findings"] if f["kind"] == "expiry"] == [None]


def test_tokens_that_a_prompts_fix_and_a_router_would_both_win_count_once(long_from_100, tmp_path):
    """Each id is sent twice, to two replicas. With the id moved, both replicas have the rest already."""
    write = Writer()
    opening = write.text(20)
    records = (
        chat(system(f"Case {7919 * (n // 2 + 50)}\n{opening}"), user(f"{n}: {write.text(8)}"), pod=n % 2)
        for n in range(400)
    )
    arguments = write_lines(tmp_path / "log.jsonl", records), "--replica-field", "pod"
    long, whole = report(*arguments), report(*arguments, "--in-memory")
    assert [f["kind"] for f in long["findings"]] == [f["kind"] for f in whole["findings"]] == ["volatile_value"]
    assert long["hit_rate_after_plan"] == pytest.approx(whole["hit_rate_after_plan"], abs=0.01)


def everything(tmp_path, *arguments):
    return report(*arguments, "--per-request", tmp_path / "out") | {"lines": (tmp_path / "out").read_text()}


@pytest.fixture
def untidy(tmp_path):
    """With a fault, a bad line, a role that the template drops, and Windows' line endings."""
    records = [json.dumps(record) for record in chats(300, clock_from=100)]
    records[150:150] = ["{not json", json.dumps({"messages": [{"role": "user"}, {"role": 7, "content": "é"}]})]
    (log := tmp_path / "log.jsonl").write_text("\r\n".join(records), newline="")
    return log, "--num-blocks", 200, "--replicas", 2


@pytest.mark.parametrize("length", ["small_pieces", "long_from_100"])
def test_the_report_is_the_same_from_any_number_of_processes(length, untidy, tmp_path, request):
    request.getfixturevalue(length)
    alone = everything(tmp_path, *untidy, "--jobs", 1)
    assert alone["findings"] and alone["skipped"][0]["line"] == 151
    assert everything(tmp_path, *untidy, "--jobs", 3) == alone


@pytest.mark.parametrize(
    "options",
    [
        ("--replica-field", "pod"),
        ("--replicas", 3, "--router", "prefix", "--cache", "radix", "--block-size", 16),
        ("--replicas", 2, "--offload-blocks", 160, "--offload-chunk", 16),
    ],
    ids=str,
)
def test_replicas_that_are_replayed_apart_hit_as_they_do_together(options, long_from_100, tmp_path):
    """Requests overlap, each chat moves between the replicas, and the cache is cleared once."""
    fields = {"pod": lambda n, at: f"pod-{(at + n // 50) % 3}", "duration_ms": lambda n, _: 500 + n * 700 % 4000}
    fields |= {"ttft_ms": lambda n, _: n * 300 % 500, "output_length": lambda n, _: 1 + n % 90}
    fields |= {"proxy_log": lambda *_: 1, "cache_cleared": lambda n, _: n == 150}
    arguments = write_lines(tmp_path / "log.jsonl", chats(300, 200, **fields)), "--num-blocks", 120, *options
    alone, together = everything(tmp_path, *arguments, "--jobs", 1), everything(tmp_path, *arguments, "--in-memory")
    assert everything(tmp_path, *arguments, "--jobs", 2) == alone
    assert all(map(alone["uncached_tokens"].get, ("evicted", "other_replica", "cleared")))
    exact = [key for key in EXACT if key != "capacity_curve"]
    assert list(map(alone.get, exact)) == list(map(together.get, exact))
    hits = [[json.loads(line)["cached_tokens"] for line in one["lines"].splitlines()] for one in (alone, together)]
    assert hits[0] == hits[1]


@pytest.mark.parametrize("step_ms", [None, 30])
def test_replicas_that_are_replayed_apart_give_their_outcomes_in_the_order_that_they_do_together(step_ms):
    """Else a request would be blamed on one that was sent after it."""
    rng, names = random.Random(0), ("a", "b", "c")
    deployment = Deployment(CacheSpec(2, 30), 3, "logged", step_ms, replica_names=names)
    make_keys, requests = deployment.key_maker(), []
    for index, arrival in enumerate(accumulate(rng.expovariate(3) for _ in range(600))):
        times = {"time": arrival, "ttft": rng.random() / 2, "duration": rng.choice([None, *[0.5 + rng.random()] * 9])}
        request = Request(Missing(), index=index, replica=rng.choice(names), output_length=9, **times)
        ids, reply = (array("I", rng.choices([1, 2], k=rng.randint(1, 14))) for _ in range(2))
        requests.append(make_keys(TokenizedRequest(request, (ids,), len(ids), reply, "m"), None))

    def plain(outcomes):
        return [replace(one, keys=list(one.keys)) if isinstance(one, Admitted) else one for one in outcomes]

    together = plain(replay(requests, deployment, FOR_A_LOG))
    assert sum(isinstance(one, BlocksChanged) for one in together) > 100
    for jobs in (1, 2):
        with Workers(jobs) as workers:
            workers.start_for(2, 0, 0)
            assert plain(split_replay(requests, deployment, workers)) == together


def test_each_resident_keeps_its_state_on_a_worker_of_its_own():
    with Workers(2) as workers, ExitStack() as stack:
        workers.start_for(2, 0, 0)
        residents = [stack.enter_context(Resident(workers, number, Joiner)) for number in range(2)]
        results = [[one.submit(data) for data in (b"a", b"b", b"")][-1].result() for one in residents]
    assert [joined for joined, _ in results] == [b"ab", b"ab"]
    assert len({os.getpid(), *(process for _, process in results)}) == 3


class Joiner:
    joined = b""

    def __call__(self, data):
        self.joined += data
        return self.joined, os.getpid()


def local_cluster(tmp_path, workers):
    import distributed

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path / "dask"}
    return distributed.LocalCluster(n_workers=workers, threads_per_worker=1, **options)


@pytest.mark.parametrize(("task", "spared"), [("_tokenize", 0), ("_step", 1)])
def test_a_cluster_gives_the_same_report_even_if_a_worker_dies(task, spared, untidy, long_from_100, tmp_path):
    """A worker that dies in its second step takes a replica's cache with it."""
    import distributed

    class DiesOnce(distributed.WorkerPlugin):
        begun = 0

        def transition(self, key, start, finish, **_):
            self.begun += finish == "executing" and task in str(key)
            if self.begun > spared and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)

    alone = everything(tmp_path, *untidy, "--jobs", 1)
    with local_cluster(tmp_path, workers=2) as cluster, cluster.get_client() as client:
        client.register_plugin(DiesOnce())
        assert everything(tmp_path, *untidy, "--cluster", cluster.scheduler_address) == alone
        assert (tmp_path / "died").exists()


def test_a_cluster_whose_workers_all_go_away_is_reported(tmp_path, monkeypatch):
    """On a cluster of its own, where no worker is being restarted and could still turn up."""
    with local_cluster(tmp_path, workers=1) as cluster, Workers(cluster=cluster.scheduler_address) as workers:
        with cluster.get_client() as client:
            client.retire_workers(list(client.nthreads()))
        monkeypatch.setattr("inspector.runtime.workers._CONNECT_SECONDS", 0.2)
        with pytest.raises(WorkError, match="its workers went away"):
            list(workers.map(abs, [1]))


def test_the_digest_that_a_clusters_workers_must_match_covers_both_packages(monkeypatch):
    read = []
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.parts[-3:]) or b"")
    source_digest()
    assert {("engine", "text", "tokenizer.py"), ("inspector", "logs", "reader.py")} <= set(read)


def calls_with_and_without_prompts(tmp_path):
    """Out of order. Many have the same time, and some have none."""
    rng, records = random.Random(0), []
    for number in range(400):
        record = {"model": f"m{number % 2}", "usage": {"prompt_tokens": 100 + number}}
        if rng.random() < 0.5:
            record["prompt"] = f"Question {number}"
        if rng.random() < 0.9:
            record["timestamp"] = rng.randrange(60)
        records.append(record)
    times = accumulate((record.get("timestamp") for record in records), lambda last, now: last if now is None else now)
    order = [index for _, index in sorted((time, index) for index, time in enumerate(times))]
    return store_logs([str(write_lines(tmp_path / "log.jsonl", records))], ReadOptions(), Workers()), order


def test_calls_without_a_prompt_are_on_disk_and_merge_with_the_rest_by_time(small_pieces, tmp_path):
    log, order = calls_with_and_without_prompts(tmp_path)
    assert isinstance(log.promptless, StoredRequests)
    times = [request.time for request in log.promptless if request.time is not None]
    assert times == sorted(times)
    assert all(log.promptless.find(at).reported_prompt_tokens == 100 + at for at in log.promptless.indexes[::50])
    assert log.promptless_representatives.counts.total() == len(log.promptless) == 400 - len(log.requests)
    assert [request.index for request in log.all_requests()] == order
    assert list(log.in_memory().all_requests()) == list(log.all_requests())


def test_a_request_that_loses_its_prompt_moves_to_the_promptless(small_pieces, tmp_path):
    def without_prompt(request):
        return replace(request, prompt=Missing()) if request.model == "m1" else request

    log, order = calls_with_and_without_prompts(tmp_path)
    changed = log.changed(without_prompt)
    assert isinstance(changed.requests, StoredRequests) and isinstance(changed.promptless, StoredRequests)
    assert list(changed.requests) == [request for request in log.requests if request.model == "m0"]
    assert [request.index for request in changed.all_requests()] == order
    assert log.in_memory().changed(without_prompt) == changed.in_memory()
    assert log.changed(lambda request: request) is log


def test_a_piece_of_a_file_that_has_changed_is_refused(tmp_path):
    from inspector.logs.files.pieces import Location

    (log := tmp_path / "log.jsonl").write_text("{}\n")
    with pytest.raises(WorkError, match="changed while it was read"):
        Location(str(log), 0, 3, 1).read()


@pytest.mark.parametrize(
    ("number", "target", "code"),
    [(signal.SIGINT, "all", 130), (signal.SIGKILL, "parent", -9), (signal.SIGKILL, "workers", 2)],
)
def test_no_process_and_no_file_outlives_a_run_that_is_ended(number, target, code, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-m", "inspector", "analyze", "-", "--jobs", "2", "--per-request", scratch / "out"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0, "start_new_session": True}
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}, **pipes) as process:
        line = json.dumps({"prompt": "word " * 20_000}).encode() + b"\n"
        while (
            len(workers := psutil.Process(process.pid).children()) < 2 or time.time() < workers[1].create_time() + 0.5
        ):
            process.stdin.write(line)
            time.sleep(0.005)
        for pid in {"all": [-process.pid], "parent": [process.pid], "workers": [w.pid for w in workers]}[target]:
            os.kill(pid, number)
        # Standard error closes only when the last worker has ended.
        try:
            errors = process.communicate(line * 50, timeout=30)[1].decode()
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in errors, list(scratch.iterdir())) == (code, False, [])
    assert ("Pass fewer --jobs" in errors) == (target == "workers")


def test_progress_has_the_stage_the_rate_and_the_time_left(monkeypatch):
    shown, times = [], iter([0, 10])
    monkeypatch.setattr("inspector.runtime.progress.time.monotonic", lambda: next(times))
    Meter(shown.append, "Replaying").at(2500, 0.25)
    assert shown == ["Replaying", "Replaying: 2,500 requests, 250 a second, 25% done, 30 s left"]


def test_a_spool_reads_and_sorts_as_a_list_does(small_pieces):
    rng = random.Random(0)
    items = [(rng.randrange(40), at) for at in range(500)]
    spool = spooled(items)
    assert (list(spool), spool[-1], spool[65:215], spool[70:70]) == (items, items[-1], items[65:215], [])
    assert list(spool.sorted_by([key for key, _ in items])) == sorted(items)


def test_losses_are_a_mapping_however_they_came():
    losses = Losses.total([Losses([(9, 1), (9, 2), (3, 0)]), Losses([(4, 5), (9, 4)])])
    assert (dict(losses), list(losses), 5 in losses, 3 in losses) == ({3: 0, 4: 5, 9: 7}, [3, 4, 9], False, True)
