"""Other servers' event streams, over real sockets."""

import json
import random
import threading

import msgpack
import pytest
import zmq

from inspector.report.monitor_json import summary
from inspector.sources.attach.address import Address
from inspector.sources.attach.endpoint import Endpoint
from inspector.sources.attach.stream import Stream
from tests.harness import cli
from tests.servers import STREAMS, Rig, capture, frames, http_server, removed, stored
from tests.traffic import Writer

CAPTURES = sorted(path.name.removesuffix(".msgpack") for path in STREAMS.glob("*.msgpack"))
CHAT = "vllm_0.32.0_server_chat"


def expected(name):
    return json.loads((STREAMS / f"{name}.expected.json").read_text())


def counts(state):
    return state["batches"], state["missed_batches"], state["resident_blocks"], state["partial"]


@pytest.mark.parametrize("name", CAPTURES)
def test_each_capture_ends_in_the_engines_own_state(rig, name):
    rig.publish(rig.attach(), capture(name))
    state, truth = summary(rig.monitor), expected(name)
    assert counts(state) == (truth["batches"], 0, truth["resident_blocks"], False)
    [source] = state["sources"]
    [cache] = source["caches"]
    assert (source["kind"].lower(), source["malformed"], source["unknown_removals"]) == (truth["engine"], 0, 0)
    assert (cache["block_size"], cache["evictions"]) == (truth["block_size"], truth["removed_hashes"])
    assert (cache["blocks_in_use"], cache["hit_rate"], cache["num_blocks"]) == (None, None, None)


def test_salts_and_adapters_are_told_apart(rig):
    rig.publish(rig.attach(), capture("vllm_0.35.0_lib"))
    prompts = rig.monitor.caches[0].timeline.live.prompts.values()
    assert {(p.salt, p.queued.namespace) for p in prompts} == {
        (None, None),
        ("tenant-a", None),
        ("tenant-b", None),
        (None, "sql-adapter"),
        ("tenant-a", "sql-adapter"),
    }
    assert {"tenant", "evicted"} <= set(map(rig.monitor.caches[0].cause_label, prompts))


def test_we_can_bind_for_a_server_that_connects(rig, tmp_path):
    rig.feed = Endpoint(rig.monitor, rig.context, Address("ipc://" + str(tmp_path / "k"), bind=True))
    socket = rig.context.socket(zmq.XPUB)
    socket.connect(rig.feed.address.endpoint)
    rig.until(lambda: socket.poll(0))
    rig.publish(socket, capture(CHAT))
    assert counts(summary(rig.monitor)) == (19, 0, 3, False)


def test_a_late_join_and_a_gap_make_the_picture_partial_until_a_clear(rig):
    socket, messages = rig.attach(), capture("vllm_0.35.0_lib")
    rig.publish(socket, messages[2:5])
    assert (summary(rig.monitor)["missed_batches"], rig.monitor.caches[0].timeline.live.incomplete) == (
        0,
        "We joined after 2 batches.",
    )
    rig.publish(socket, messages[8:17])
    state = summary(rig.monitor)
    assert (state["missed_batches"], state["partial"], state["sources"][0]["unknown_removals"] > 0) == (3, True, True)
    rig.publish(socket, messages[17:])
    assert counts(summary(rig.monitor)) == (20, 3, 23, False)


@pytest.mark.parametrize("with_topic", [False, True])
def test_the_replay_socket_fills_a_late_join_a_gap_and_a_restart(rig, with_topic):
    router, endpoint = rig.socket(zmq.ROUTER)
    socket, messages, kept = rig.attach(replay=endpoint), capture("vllm_0.10.2_lib"), []

    def caught_up(batches):
        if router.poll(0):
            peer, _, start = router.recv_multipart()
            for _, *rest in [*kept[int.from_bytes(start, "big") :], [b"", b"\xff" * 8, b""]]:
                router.send_multipart([peer, b"", *[b""] * with_topic, *rest])
        return rig.feed.stream.stats.batches == batches

    kept += messages[:5]
    socket.send_multipart(messages[4])
    rig.until(lambda: caught_up(5))
    kept += messages[5:]
    socket.send_multipart(messages[-1])
    rig.until(lambda: caught_up(24))
    assert counts(summary(rig.monitor)) == (24, 0, 22, False)
    # A new server's batches have new times.
    kept[:] = [frames(at, *msgpack.unpackb(message[2])[1]) for at, message in enumerate(messages[:3])]
    socket.send_multipart(kept[2])
    rig.until(lambda: caught_up(27))
    assert counts(summary(rig.monitor)) == (27, 0, 9, False)


def test_a_replay_socket_that_does_not_answer_is_given_up_on(rig, monkeypatch):
    monkeypatch.setattr("inspector.sources.attach.endpoint._REPLAY_SILENCE_SECONDS", 0.05)
    _router, endpoint = rig.socket(zmq.ROUTER)
    rig.publish(rig.attach(replay=endpoint), capture(CHAT)[1:3])
    assert summary(rig.monitor)["partial"]


def test_a_restart_empties_the_picture_and_a_lost_connection_is_said(rig):
    socket = rig.attach()
    rig.publish(socket, [*capture("sglang_1.0.1_lib"), frames(0, stored([1, 2], range(32)))])
    assert counts(summary(rig.monitor)) == (22, 0, 2, False)
    socket.close()
    assert "Disconnected" in rig.until(rig.feed.trouble)


@pytest.mark.parametrize(("replay", "restarted"), [(False, True), (True, True), (True, False)])
def test_a_restart_behind_a_lost_connection_never_joins_two_caches_in_silence(rig, tmp_path, replay, restarted):
    endpoint, (router, replay_at) = f"ipc://{tmp_path}/k", rig.socket(zmq.ROUTER)
    kept = [frames(at, stored([at], [at] * 4)) for at in range(3)]
    rig.feed = Endpoint(rig.monitor, rig.context, Address(endpoint, replay=replay_at if replay else None))

    def answering(done):
        if router.poll(0):
            peer, _, start = router.recv_multipart()
            for _, *rest in [*kept[int.from_bytes(start, "big") :], [b"", b"\xff" * 8, b""]]:
                router.send_multipart([peer, b"", *rest])
        return done

    for last in (2, 5):
        socket, _ = rig.socket(endpoint=endpoint)
        rig.until(lambda socket=socket: answering(socket.poll(0)))
        for message in kept[3:] if last == 5 else kept:
            socket.send_multipart(message)
        rig.until(lambda last=last: answering(rig.feed.stream.expected > last))
        socket.close()
        rig.until(lambda: answering(rig.feed.disconnected))
        kept[:] = (
            [frames(at, stored([9], range(4)) if at == 5 else removed([])) for at in range(6)]
            if restarted
            else [*kept, *(frames(at, stored([at], [at] * 4)) for at in range(3, 6))]
        )
    state = summary(rig.monitor)
    assert (state["resident_blocks"], state["partial"]) == ((4, True) if not replay else (1 if restarted else 6, False))


def test_removals_of_blocks_from_before_we_joined_count_as_evictions(rig):
    rig.publish(rig.attach(), capture(CHAT)[10:16])
    [cache] = summary(rig.monitor)["sources"][0]["caches"]
    assert (cache["evictions"], cache["median_lifetime_seconds"]) == (25, None)


def test_tiers_groups_byte_hashes_and_what_a_later_release_adds(rig):
    one, two = b"\x01" * 32, b"\x02" * 32
    window = {**stored([two], range(8), group_idx=1), "block_size": 4}
    events = [
        stored([one, two], range(8), medium="GPU", novelty={"a": 1}),
        {"type": "FromTheFuture"},
        ["AlsoNew", 1],
        [
            "BlockStored",
            [one, two],
            None,
            list(range(8)),
            4,
            None,
            "CPU",
            None,
            None,
            0,
            "full_attention",
            None,
            "more",
        ],
        window,
        removed([two], medium="GPU"),
    ]
    rig.publish(rig.attach(), [frames(0, *events)])
    [source] = summary(rig.monitor)["sources"]
    assert {cache["name"]: cache["resident_blocks"] for cache in source["caches"]} == {
        "main": 1,
        "CPU": 2,
        "group 1": 1,
    }
    assert (source["resident_blocks"], source["malformed"]) == (4, 0)


def test_malformed_and_oversized_frames_are_counted_and_skipped(rig, monkeypatch):
    monkeypatch.setattr("inspector.sources.attach.stream.LARGEST_FRAME", 2000)
    bad = [
        [b"one frame"],
        [b"", b"short", b""],
        [b"", (1).to_bytes(8, "big"), b"\xc1"],
        frames(2, stored([[1]], range(4))),
        frames(3, stored([5], [-1] * 4)),
        frames(4, stored([5], [70_000] * 1000)),
        [b"prefix-inspect", (77).to_bytes(8, "big"), msgpack.packb({"version": 9})],
    ]
    rig.publish(rig.attach(), [frames(0, stored([1], range(4))), *bad, frames(5, stored([2], range(4), 1))])
    state = summary(rig.monitor)
    assert (state["malformed"], *counts(state)) == (7, 2, 0, 2, True)


def test_damaged_captures_never_raise_and_can_be_rewound(rig):
    rng = random.Random(0)
    for round_ in range(150):
        watched = rig.monitor.open(str(round_))
        stream = Stream(rig.monitor, watched)
        for topic, sequence, payload in capture(rng.choice(CAPTURES)):
            damaged = bytearray(payload)
            damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8) if rng.random() < 0.3 else 0
            stream.take([topic, sequence, bytes(damaged)])
        assert watched.timeline.at(watched.timeline.end // 2).position == watched.timeline.end // 2
    assert summary(rig.monitor)["malformed"] > 20


def test_a_clock_at_the_front_is_found_from_events_alone(tokenizer):
    rig, rules = Rig(tokenizer.name), Writer().text(12)
    messages = []
    for at in range(12):
        ids = tokenizer.encode(f"Time: 09:{at:02}:00\n{rules}", add_special_tokens=False)[:128]
        # As older SGLang does it, one block at a time.
        events = [stored([100 * at + n], ids[16 * n : 16 * n + 16], 100 * at + n - 1 if n else None) for n in range(8)]
        messages.append(frames(at, *events))
    rig.publish(rig.attach(), messages)
    rig.context.destroy(linger=0)
    [finding] = summary(rig.monitor)["sources"][0]["caches"][0]["findings"]
    assert (finding["kind"], finding["requests"]) == ("volatile_value", 11)
    assert "«09:00:00»" in finding["evidence"][0]


def test_a_prefix_on_two_replicas_is_known_by_its_content_and_not_its_hash(rig):
    rig.publish(rig.attach(), [frames(0, stored([1, 2, 3], range(12)))])
    rig.publish(rig.attach(), [frames(0, stored([7, 8, 9], [*range(8), 0, 0, 0, 0]))])
    assert (summary(rig.monitor)["resident_blocks"], summary(rig.monitor)["duplicated_blocks"]) == (6, 2)


def attach_while_publishing(socket, messages, *arguments):
    def publish():
        socket.recv()
        for message in messages:
            socket.send_multipart(message)

    thread = threading.Thread(target=publish, daemon=True)
    thread.start()
    result = cli("attach", *arguments, "--json", "--duration", 1)
    thread.join(5)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_from_vllms_http_address_to_its_events_size_and_hit_rate(rig):
    socket, endpoint = rig.socket()
    sources = {
        "0": {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": endpoint.replace("127.0.0.1", "*")}
    }
    pages = {"/kv_event_sources": sources, "/metrics": (STREAMS / f"{CHAT}.metrics.txt").read_bytes()}
    with http_server(lambda request: request.reply(pages[request.path])) as url:
        state = attach_while_publishing(socket, capture(CHAT), f"{url}/v1")
    [cache] = state["sources"][0]["caches"]
    assert (cache["resident_blocks"], cache["num_blocks"], cache["server_hit_rate"]) == (3, 32, 1408 / 3725)


def test_from_sglangs_http_address_and_into_a_recording(rig, tmp_path):
    socket, endpoint = rig.socket()
    events = {
        "endpoint_host": "*",
        "endpoint_port_base": int(endpoint.rpartition(":")[2]),
        "block_size": 16,
        "dp_size": 1,
    }
    metrics = b"sglang:page_size 16\nsglang:max_total_num_tokens 384\nsglang:prompt_tokens_total 100\n"
    metrics += b'sglang:cached_tokens_total{cache_source="a"} 10\nsglang:cached_tokens_total{cache_source="b"} 15\n'
    pages = {"/server_info": {"kv_events": events}, "/metrics": metrics}
    with http_server(lambda r: r.reply(pages.get(r.path, {}), 200 if r.path in pages else 404)) as url:
        state = attach_while_publishing(socket, capture("sglang_1.0.1_lib"), url, "--record", tmp_path / "r")
    [cache] = state["sources"][0]["caches"]
    assert (cache["resident_blocks"], cache["num_blocks"], cache["server_hit_rate"]) == (23, 24, 0.25)
    assert json.loads(cli("replay", tmp_path / "r", "--json").stdout) == state


def test_when_nothing_arrives_it_says_how_to_turn_events_on(tmp_path):
    result = cli("attach", f"ipc://{tmp_path}/k", "--json", "--duration", 0)
    assert counts(json.loads(result.stdout)) == (0, 0, 0, True)
    for words in ("--kv-events-config", "enable_kv_cache_events", "SGLang", "--bind"):
        assert words in result.stderr


def test_unusable_addresses_are_explained(rig):
    _socket, taken = rig.socket()
    with http_server(lambda request: request.reply({}, 404)) as url:
        for arguments, words in (
            (["nonsense"], "is no endpoint"),
            ([taken, "--bind"], "leave out --bind"),
            ([taken, taken], "given twice"),
            ([url], "lists no KV event endpoint"),
        ):
            result = cli("attach", *arguments, "--json")
            assert (result.exit_code, words in result.stderr) == (2, True)
    assert "Is the server running?" in cli("attach", url, "--json").stderr
