"""The proxy, `watch` and `analyze` give each request one number, one hit and one cause."""

import gzip
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine.config import EngineConfig
from inspector.config.server_choice import choose_server
from inspector.config.settings import Settings
from inspector.logs.reader import read_logs
from inspector.logs.samples import sample_path
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.sources.backends import CacheOnly
from inspector.sources.recorder import Recorder
from inspector.sources.sender import Sender
from tests.harness import BLOCK_KINDS, DATA, cli, per_request, read_lines, report, write_lines
from tests.inspector.test_proxy import begin_stream, delta, event, fetch
from tests.servers import http_server, proxy
from tests.traffic import Writer, assistant, chat, system, user

CASES = json.loads((DATA / "cases" / "expected.json").read_text())
COMPARED = ("index", "prompt_tokens", "cached_tokens", "leading_miss", "early_break", "cause")
COMPARED += ("uncached_tokens", "evicted_by", "application")


def agreed(folder, recording, log, *options):
    """The lines of `analyze`, once the recording's are seen to equal them."""
    result = cli("replay", recording, "--per-request", folder / "replayed.jsonl")
    assert (result.exit_code, result.output) == (0, "")
    live, analyzed = read_lines(folder / "replayed.jsonl"), per_request(folder, log, *options)
    assert [[line[key] for key in COMPARED] for line in live] == [[line[key] for key in COMPARED] for line in analyzed]
    assert [set(line) for line in live] == [set(line) for line in analyzed]
    return analyzed


def watched(folder, path, num_blocks, cache="vllm", template=None, **more):
    log = read_logs([str(path)])
    if num_blocks and not log.trace_block_size:
        more = {"block_size": 16} | more
    settings = Settings(num_blocks=num_blocks, cache=cache, chat_template=template, **more)
    backend = CacheOnly(EngineConfig(), choose_server(settings, log)[0], log.trace_block_size)
    sender = Sender(backend, Encoder(TextOptions(chat_template=template), log), log, max_tokens=1, interval=0)
    sender.monitor.recorder = Recorder(str(folder / "watch.rec"))
    sender.start()
    while sender.monitor.pump():
        pass
    sender.monitor.close()
    return agreed(folder, folder / "watch.rec", path, *settings.as_options())


@pytest.mark.parametrize("name", ["five_apps", "tenants", "small_cache", "sliding_window", "template_moves_system"])
def test_watch_agrees_on_planted_faults(name, tmp_path):
    template = next((str(DATA / "cases" / o) for o in CASES[name]["options"] if str(o).endswith(".jinja")), None)
    assert any(line["cause"] for line in watched(tmp_path, DATA / "cases" / f"{name}.jsonl.gz", 150, template=template))


@pytest.mark.parametrize("cache", BLOCK_KINDS)
def test_watch_agrees_on_every_kind_of_cache(cache, tmp_path):
    lines = watched(tmp_path, DATA / "parity" / "shared_system.jsonl.gz", 120, cache)
    assert {line["cause"] for line in lines} == {None, "eviction", "volatile_value"}


@pytest.mark.parametrize(
    ("name", "blocks", "more", "cause"),
    [
        ("live/vllm_hybrid.exchanges", 48, {"kv_groups": "window:64,full", "block_size": 32}, "not_kept"),
        ("scheduler/busy_mamba", 130, {"kv_groups": "mamba,full", "block_size": 576, "step_ms": 20}, "not_kept"),
        ("scheduler/busy_preemption", 150, {"block_size": 64, "step_ms": 20}, "eviction"),
        ("live/llamacpp_1slot_noram.exchanges", None, {"slots": 1, "cache_ram": 0}, "slot_overwritten"),
    ],
)
def test_watch_agrees_on_busy_servers_groups_and_slots(name, blocks, more, cause, tmp_path):
    lines = watched(tmp_path, DATA / f"{name}.jsonl.gz", blocks, "vllm" if blocks else "llama.cpp", **more)
    assert cause in {line["cause"] for line in lines}


def test_watch_agrees_on_a_healthy_agent_log_that_is_out_of_time_order(public_data, tmp_path):
    lines = watched(tmp_path, public_data / "lmcache_miniswe.jsonl.gz", 100_000)
    assert (len(lines), {line["cause"] for line in lines}) == (214, {None})


def test_watch_agrees_on_a_trace(tmp_path):
    picks = random.Random(0).choices(range(1, 9), k=30)
    records = [{"input_length": 512 * 4 + 7, "hash_ids": [0, n, n + 10, n + 20, 99]} for n in picks]
    assert any(line["evicted_by"] for line in watched(tmp_path, write_lines(tmp_path / "trace", records), 14))


def test_a_file_named_repaired_keeps_its_causes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "repaired").write_bytes(sample_path("clock_first").read_bytes())
    assert [line["cause"] for line in watched(tmp_path, "repaired", 99)] == [None] + ["volatile_value"] * 11


def test_a_recording_of_the_first_release_counts_from_0_too(tmp_path):
    cli("replay", DATA / "recording_v1.rec", "--per-request", tmp_path / "out")
    lines = [(line["index"], line["cause"]) for line in read_lines(tmp_path / "out") if line["replica"] == 0]
    assert lines == [(0, None), (1, "volatile_value"), (2, "volatile_value"), (3, "volatile_value")]


def scripted(request):
    """It answers as the request's `script` says."""
    body = json.loads(request.body)
    script = body.get("script", {})
    if body.get("stream") and "status" not in script:
        begin_stream(request, delta(role="assistant"))
        time.sleep(script.get("seconds", 0))
        request.wfile.write(event(delta(content=script["reply"])) + b"0\r\n\r\n")
        return
    time.sleep(script.get("seconds", 0))
    choice = {"message": assistant(script.get("reply", "Yes."))}
    request.reply(
        {"choices": [choice], "usage": {"cached_tokens": 0}, **script.get("more", {})}, script.get("status", 200)
    )


def send(front, body):
    return fetch(front, "/v1/completions" if "prompt" in body else "/v1/chat/completions", json.dumps(body).encode())


def proxied(folder, client, *options, upstream=scripted):
    log, recording = folder / "log", folder / "proxy.rec"
    with http_server(upstream) as url, proxy(url, "--log", log, "--record", recording, *options) as front:
        client(front)
        # Each line is printed once its request has been inspected.
        front.stdout.readline()
    return agreed(folder, recording, log, *options)


def test_the_proxy_agrees_on_refusals_batches_tools_and_the_servers_own_ids(tmp_path):
    w = Writer()
    clocks = [
        json.loads(line) for line in gzip.decompress((DATA / "cases/clock_first.jsonl.gz").read_bytes()).splitlines()
    ]
    opening = w.text(8)
    bodies = [
        clocks[0],
        {**clocks[1], "script": {"status": 429}},
        *clocks[1:12],
        {"prompt": [f"{opening} {w.question()}" for _ in range(3)]},
        {"messages": "unreadable"},
        chat(user(opening)),
        chat(user(opening), tools=w.tools(2)),
        chat(user(opening), cache_salt="other"),
        {"prompt": "Hi", "return_token_ids": True, "script": {"more": {"prompt_token_ids": list(range(40))}}},
    ]
    lines = proxied(tmp_path, lambda front: [send(front, body) for body in bodies], "--num-blocks", 200)
    assert [line["index"] for line in lines] == [0, *range(2, 16), *range(17, 21)]
    assert {line["cause"] for line in lines} >= {"volatile_value", "isolation"}
    assert lines[-1]["prompt_tokens"] == 40
    assert "The server answered 429" in cli("explain", tmp_path / "log", 1).stderr
    assert "Request 17 " in cli("explain", tmp_path / "log", 17).stdout


def test_the_proxy_agrees_when_a_reply_overflows_the_pool(tmp_path):
    w = Writer()
    first, second = {"prompt": w.text(5)}, {"prompt": w.text(5)}
    bodies = [first, {**second, "script": {"reply": w.text(40)}}, first]
    lines = proxied(tmp_path, lambda front: [send(front, body) for body in bodies], "--num-blocks", 20)
    assert (lines[2]["cached_tokens"], lines[2]["cause"], lines[2]["evicted_by"]) == (0, "eviction", 1)


@pytest.mark.parametrize("cache", ["vllm", "radix"])
def test_the_proxy_and_watch_agree_on_clients_that_overlap_in_a_tight_pool(cache, tmp_path):
    rules = Writer().text(6)

    def talk(front, seed):
        w, history = Writer(seed), [system(rules)]
        for _ in range(5):
            history.append(user(w.question()))
            script = {"reply": w.text(3), "seconds": w.rng.random() / 20}
            if w.rng.random() < 0.2:
                send(front, chat(*history, script={"status": 500, "seconds": 0.01}))
            send(front, chat(*history, stream=seed % 2 == 0, script=script))
            history.append(assistant(script["reply"]))

    def clients(front):
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda seed: talk(front, seed), range(1, 9)))

    lines = proxied(tmp_path, clients, "--num-blocks", 50, "--block-size", 16, "--cache", cache)
    logged = [record["index"] for record in read_lines(tmp_path / "log")]
    assert (len(lines), logged != sorted(logged), any(line["evicted_by"] for line in lines)) == (40, True, True)
    watched(tmp_path, tmp_path / "log", 50, cache)


def test_a_running_request_keeps_its_blocks_and_a_slow_one_holds_up_no_prediction(tmp_path):
    w, arrived, release = Writer(), threading.Event(), threading.Event()
    slow, *others = (chat(user(w.text(8))) for _ in range(4))

    def upstream(request):
        if request.command == "POST" and not arrived.is_set():
            arrived.set()
            assert release.wait(60)
        scripted(request)

    def client(front):
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(send, front, slow)
            arrived.wait()
            for body in others:
                send(front, body)
            assert [front.stdout.readline().split()[0] for _ in others] == ["#1", "#2", "#3"]
            release.set()
            waiting.result()
        send(front, slow)

    *_, again = proxied(tmp_path, client, "--num-blocks", 20, upstream=upstream)
    # One at a time, the three others would have evicted it.
    assert again["cached_tokens"] == again["prompt_tokens"] // 16 * 16


def test_joined_proxy_logs_keep_one_number_for_each_request(tmp_path):
    records = [{"proxy_log": 1, "index": index, "request": {"prompt": [1, index]}} for index in (1, 0, 3, 0, 1)]
    log = write_lines(tmp_path / "log", records)
    later = write_lines(tmp_path / "later", [record | {"url": "/v1/completions"} for record in records])
    assert [request.index for request in read_logs([str(log), str(later)]).requests] == [1, 0, 3, 4, 5, 7, 6, 9, 10, 11]


def test_only_what_is_written_of_a_reply_can_be_hit(tmp_path):
    prompt, reply = list(range(100)), list(range(200, 300))
    record = {"proxy_log": 1, "duration_ms": 5000}
    records = [
        {**record, "timestamp": 0, "prompt_token_ids": prompt, "output_token_ids": reply},
        *(
            {**record, "timestamp": second, "prompt_token_ids": prompt + reply[:end]}
            for second, end in ((1, 60), (6, 99))
        ),
    ]
    assert [line["cached_tokens"] for line in per_request(tmp_path, write_lines(tmp_path / "log", records))] == [
        0,
        112,
        192,
    ]
    assert report(tmp_path / "log")["findings"] == []
