"""`attach` on servers as they are run: with offload tiers, ranks, replicas and other observers."""

import re

import msgpack
import pytest
import zmq

from inspector.config.choice import choose_cache
from inspector.config.inputs import read_log
from inspector.config.settings import Settings
from inspector.report.monitor_json import summary
from inspector.sources.attach.address import Address
from inspector.sources.attach.discovery import with_metrics
from inspector.sources.attach.endpoint import Endpoint
from inspector.sources.attach.metrics import Metrics
from inspector.sources.attach.polling import Polling
from inspector.tui.app import InspectorApp
from tests.harness import DATA, cli, report
from tests.inspector.tui.conftest import Screen
from tests.servers import frames, http_server, removed, stored

LIVE = DATA / "live"
RESET = {"type": "AllBlocksCleared"}
CONFIG = 'vllm:cache_config_info{block_size="4",num_gpu_blocks="9",engine="0"} 1\n'


def metrics_of(text):
    with http_server(lambda request: request.reply(text.encode())) as url:
        return Metrics.of(url)


def follow(rig, metrics, batches):
    """The caches, once these events and metrics are in."""
    with http_server(lambda request: request.reply(metrics.encode())) as url:
        known = with_metrics(Address(""), url, Metrics.of(url))
        socket = rig.attach(block_size=known.block_size, num_blocks=known.num_blocks, tier=known.tier)
        rig.publish(socket, batches)
        Polling(rig.monitor, url, [rig.feed])
        rig.until(lambda: rig.feed.stream.watched.timeline.live.counted)
    return summary(rig.monitor)["sources"][-1]["caches"]


def captured(name):
    with (LIVE / f"{name}.msgpack").open("rb") as file:
        batches = [[b"", at.to_bytes(8, "big"), one[-1]] for at, one in enumerate(msgpack.Unpacker(file))]
    return (LIVE / f"{name}.metrics.txt").read_text(), batches


def chunk(value):
    return stored([value], [], medium="CPU")


@pytest.mark.parametrize(
    ("name", "tokens", "on_gpu", "loaded", "size"),
    [("vllm_offload", 13915, 5248, 576, None), ("vllm_offload_described", 27830, 9312, 2912, 128)],
)
def test_a_tiers_size_and_hits_and_the_rate_that_clients_get(rig, name, tokens, on_gpu, loaded, size):
    gpu, cpu = follow(rig, *captured(name))
    assert gpu["server_hit_rate"] == (on_gpu + loaded) / tokens
    assert gpu["server_hit_tokens"] == {"GPU": on_gpu, "CPU": loaded, "storage": 0}
    assert (cpu["block_size"], cpu["num_blocks"], cpu["server_hit_rate"]) == (32, size, loaded / tokens)
    # What was loaded again is no loss, and only a tier that evicts needs more room.
    advised = [one["advice"] for one in gpu["findings"] + cpu["findings"] if one["kind"] == "eviction"]
    assert [advice.startswith("Give the server a CPU tier") for advice in advised] == ([True] if size else [])


def test_an_older_release_has_its_gpu_and_external_hits_added():
    older = re.sub(r"vllm:prompt_tokens_cached.*\n", "", captured("vllm_offload")[0])
    counted = metrics_of(older).counted(0)
    assert (counted.queried_tokens, counted.hit_tokens, counted.cpu_tokens) == (13915, 5824, 576)


@pytest.mark.parametrize("is_told", [False, True])
def test_a_chunk_of_several_blocks(rig, is_told):
    told = 'vllm:kv_offload_config_info{cpu_num_chunks="50",cpu_blocks_per_chunk="2",engine="0"} 1\n'
    batches = [frames(0, stored([1, 2, 3, 4], range(16))), frames(1, chunk(4)), frames(2, chunk(2))]
    _, cpu = follow(rig, CONFIG + told if is_told else CONFIG, batches)
    assert (cpu["block_size"], cpu["resident_blocks"], cpu["num_blocks"]) == (8, 2, 50 if is_told else None)


def test_a_reset_leaves_vllms_tier_until_it_shows_that_it_was_emptied(rig):
    socket = rig.attach()

    def resident(*batches):
        rig.publish(socket, batches)
        return [cache["resident_blocks"] for cache in summary(rig.monitor)["sources"][0]["caches"]]

    assert resident(frames(0, stored([1, 2], range(8)), chunk(1), chunk(2)), frames(1, RESET)) == [0, 2]
    assert resident(frames(2, stored([1], range(4))), frames(3, chunk(1))) == [1, 1]


def test_hicache_has_its_size_and_hits_and_is_flushed(rig):
    metrics = "sglang:page_size 4\nsglang:hicache_host_total_tokens 400\nsglang:prompt_tokens_total 100\n"
    metrics += 'sglang:cached_tokens_total{cache_source="device"} 10\n'
    metrics += 'sglang:cached_tokens_total{cache_source="host"} 15\n'
    batches = [frames(0, stored([1], range(4)), stored([1], range(4), medium="CPU_PINNED")), frames(1, RESET)]
    gpu, host = follow(rig, metrics, batches)
    assert (gpu["server_hit_rate"], host["server_hit_rate"]) == (0.25, 0.15)
    assert (host["num_blocks"], host["resident_blocks"]) == (100, 0)


def test_a_rank_has_only_its_own_counts():
    text = "sglang:prompt_tokens_total 100\nsglang:cached_tokens_total 40\n"
    for mode, tokens in (("prefill_cache", 40), ("prefill_compute", 10), ("decode", 7)):
        text += f'sglang:realtime_tokens_total{{dp_rank="0",mode="{mode}"}} {tokens}\n'
    metrics = metrics_of(text)
    assert (metrics.counted(None).hit_rate, metrics.counted(0).hit_rate, metrics.counted(1)) == (0.4, 0.8, None)


def test_sglangs_replies_are_no_requests_and_the_advised_size_gains(rig):
    [cache] = follow(rig, *captured("sglang_page1"))
    view = rig.monitor.caches[0].timeline.live
    assert (cache["cache"], view.num_prompts, view.cached_tokens) == ("radix", 49, 5077)
    [finding] = [one for one in cache["findings"] if one["kind"] == "eviction"]
    # The proxy's log of the same run gains as much at that size.
    assert ("--max-total-tokens 2963" in finding["advice"], finding["saved_tokens"]) == (True, 1115)


@pytest.mark.parametrize(("medium", "flag"), [({}, "--num-gpu-blocks-override"), ({"cache_salt": None}, "--max-total")])
def test_a_size_that_is_advised_gains_and_has_the_servers_own_flag(rig, medium, flag):
    batches = []
    for at in range(12):
        gone = [removed([10 * ((at - 2) % 3) + n for n in range(4)])] if at > 1 else []
        ids = range(100 * (at % 3), 100 * (at % 3) + 64)
        batches.append(frames(at, *gone, stored([10 * (at % 3) + n for n in range(4)], ids, **medium)))
    rig.publish(rig.attach(num_blocks=8), batches)
    [finding] = summary(rig.monitor)["findings"]
    assert (finding["kind"], flag in finding["advice"], finding["saved_tokens"]) == ("eviction", True, 9 * 48)


async def test_replicas_show_the_routing_loss_that_their_logs_do(rig):
    logs = [str(LIVE / f"vllm_replica_{name}.exchanges.jsonl.gz") for name in "ab"]
    for name in logs:
        choice, known, batches = choose_cache(Settings(), read_log([name], Settings())), set(), []
        for prompt in choice.encoder.encode_all(choice.log.requests):
            keys = list(prompt.chain(32).keys)
            if new := [key for key in keys if key not in known]:
                start = len(keys) - len(new)
                event = stored(new, prompt.ids[32 * start : 32 * len(keys)], keys[start - 1] if start else None)
                batches.append([*frames(len(batches))[:2], msgpack.packb([prompt.request.time, [event]])])
                known.update(new)
        rig.publish(rig.attach(), batches)
    [ours], [logged] = summary(rig.monitor)["findings"], report(*logs)["findings"]
    assert (ours["kind"], ours["advice"]) == ("routing", logged["advice"])
    # Events do not show a turn that fills one block or none.
    for key in ("lost_tokens", "saved_tokens"):
        assert 0.8 * logged[key] < ours[key] <= logged[key]
    async with Screen(InspectorApp(rig.monitor)).open((80, 24)) as d:
        while "top finding routing" not in d.text("#header"):
            await d.pilot.pause(0.05)
        assert f"{ours['lost_tokens']:,} tokens" in d.words("#detail") and "Use a sticky router" in d.words("#detail")


def test_a_second_observer_says_so_and_does_not_disturb_the_first(rig):
    first = rig.feed = Endpoint(rig.monitor, rig.context, Address("tcp://127.0.0.1:*", bind=True))
    server = rig.context.socket(zmq.XPUB)
    server.connect(taken := first._socket.last_endpoint.decode())
    rig.until(lambda: server.poll(0))
    rig.publish(server, [frames(0, stored([1], range(4)))])
    second = Endpoint(rig.monitor, rig.context, Address(taken, bind=None))
    assert "Cannot listen" in rig.until(second.trouble)
    rig.publish(server, [frames(1, stored([2], range(4, 8)))])
    assert (first.trouble(), first.stream.stats.connected, first.stream.watched.timeline.live.incomplete) == (
        None,
        True,
        None,
    )
    server.close()
    assert "Disconnected" in rig.until(first.trouble)


@pytest.mark.parametrize(("salt", "kinds"), [("prefix-inspect-{:012x}", []), ("tenant-{}", ["isolation"])])
def test_the_runs_of_measure_are_no_tenants(rig, salt, kinds):
    events = (stored(list(range(10 * at, 10 * at + 8)), range(128), cache_salt=salt.format(at)) for at in range(4))
    rig.publish(rig.attach(), [frames(at, event) for at, event in enumerate(events)])
    assert [finding["kind"] for finding in summary(rig.monitor)["findings"]] == kinds


def test_a_served_name_is_no_other_model(tokenizer):
    for options in ([], ["--model", tokenizer.name, "--tokenizer", tokenizer.name]):
        assert "The log names" not in cli("analyze", LIVE / "vllm_offload.exchanges.jsonl.gz", *options).output
