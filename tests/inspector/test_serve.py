"""`serve`, `proxy` and `attach` as real processes, driven by the official client."""

import json
import os
import random
import re
import signal
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from inspector.report.monitor_json import summary
from inspector.sources.attach.address import Address
from inspector.sources.attach.discovery import discover
from inspector.sources.attach.endpoint import Endpoint
from inspector.sources.attach.polling import Polling
from tests.harness import DATA, cli, read_lines, report
from tests.servers import proxy, serve, wait_for
from tests.traffic import Writer, system, user

RULES = Writer(1).text(6)
ENDLESS = {"max_tokens": 300, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server(tiny_model, own_cache):
    keys = ("--api-key", "acme=a", "--api-key", "globex=b")
    with serve("--model", tiny_model, "--alias", "m", "--num-blocks", 120, "--max-queue", 40, *keys) as process:
        process.events = re.search(r"attach (\S+)", process.lines)[1]
        yield process


def client(server, key="a"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def ask(api, question="Why?", **options):
    messages = [system(RULES), user(question)]
    return api.chat.completions.create(
        **{"model": "m", "messages": messages, "max_tokens": 4, "temperature": 0, **options}
    )


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def http(server, path, body=None):
    request = urllib.request.Request(server.url + path, body, {"Authorization": "Bearer a"})
    try:
        with urllib.request.urlopen(request) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.status, json.load(error)["error"]["message"]


def metric(server, name):
    return float(re.search(rf"^{name}{{.*}} (\S+)", http(server, "/metrics")[1], re.MULTILINE)[1])


def test_the_recorded_exchanges_give_vllms_replies_and_counts_and_the_proxy_predicts_them(tmp_path):
    pool, log, exchanges = (
        ("--block-size", 32, "--num-blocks", 32),
        tmp_path / "log",
        read_lines(DATA / "vllm_exchanges.jsonl"),
    )
    with serve(*pool, "--dtype", "float32") as real, proxy(real.url, "--log", log, *pool) as front:
        for exchange in exchanges:
            asked, theirs = dict(exchange["request"]), exchange["response"]
            ours = client(front).chat.completions.create(
                model=asked.pop("model"), messages=asked.pop("messages"), extra_body=asked
            )
            [choice] = theirs["choices"]
            assert (ours.choices[0].message.content, ours.choices[0].finish_reason) == (
                choice["message"]["content"],
                choice["finish_reason"],
            )
            assert cached(ours) == theirs["usage"]["prompt_tokens_details"]["cached_tokens"]
        lines = [front.stdout.readline() for _ in exchanges]
    assert all(re.search(r"predicted (\d+), reported \1\b", line) for line in lines)
    against = report(log, *pool, "--strict")["reported"]
    assert (against["requests"], against["differing_requests"]) == (22, 0)


def test_a_stream_equals_the_whole_reply(server):
    options = {"max_tokens": 12, "extra_body": {"return_token_ids": True, "ignore_eos": True}}
    whole = ask(client(server), **options)
    *chunks, last = ask(client(server), stream=True, stream_options={"include_usage": True}, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == whole.choices[0].token_ids
    assert (chunks[0].prompt_token_ids, chunks[-1].choices[0].finish_reason) == (whole.prompt_token_ids, "length")
    assert (last.usage.completion_tokens, cached(last)) == (12, (whole.usage.prompt_tokens - 1) // 16 * 16)


def test_completions_take_text_ids_and_lists_of_them(server, tokenizer):
    ids, create = tokenizer.encode(RULES, add_special_tokens=False), client(server).completions.create
    several = create(model="m", prompt=[RULES, "Hello"], n=2, max_tokens=3, temperature=0)
    assert [choice.index for choice in several.choices] == [0, 1, 2, 3]
    assert (several.usage.prompt_tokens, several.usage.completion_tokens) == (len(ids) + 1, 12)
    streamed = create(model="m", prompt=ids, max_tokens=3, temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in streamed) == several.choices[0].text
    assert [model.id for model in client(server).models.list()][1:] == [client(server).models.retrieve("m").id]


def test_the_key_decides_the_tenant_and_no_salt_reaches_another(server):
    assert http(server, "/reset_prefix_cache", b"")[0] == 200
    asked = [
        ("a", None),
        ("a", None),
        ("b", None),
        ("b", "acme"),
        ("b", "../acme"),
        ("a", "x"),
        ("b", "acme/x"),
        ("a", "x"),
    ]
    hits = [cached(ask(client(server, key), extra_body={"cache_salt": salt})) > 0 for key, salt in asked]
    assert hits == [False, True, False, False, False, False, False, True]
    with pytest.raises(openai.AuthenticationError):
        ask(client(server, "wrong"))


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"model": "other"}, 404, "does not exist"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"logprobs": True}, 400, "logprobs is not supported"),
        ({"messages": [user("word " * 600)], "stream": True}, 400, "past the model's context"),
        ({"messages": [user("x" * 9_000_000)]}, 413, "larger than 8 MiB"),
    ],
)
def test_errors_come_in_openais_shape(server, options, status, words):
    with pytest.raises(openai.APIStatusError) as raised:
        ask(client(server), **options)
    assert (raised.value.status_code, words in raised.value.body["message"]) == (status, True)


@pytest.mark.parametrize(
    ("name", "neutral", "changing"),
    [
        ("presence_penalty", 0.0, 0.5),
        ("frequency_penalty", 0, -1),
        ("repetition_penalty", 1.0, 1.1),
        ("logit_bias", {}, {"5": 100}),
        ("top_k", -1, 20),
        ("min_p", 0, 0.1),
        ("min_tokens", 0, 3),
        ("tool_choice", "none", "required"),
        ("tool_choice", "auto", {"type": "function", "function": {"name": "look"}}),
        ("response_format", {"type": "text"}, {"type": "json_object"}),
        ("structured_outputs", None, {"choice": ["yes"]}),
        ("chat_template", None, "{{ messages }}"),
        ("logprobs", False, 0),
        ("skip_special_tokens", True, False),
    ],
)
def test_a_value_that_would_change_the_reply_is_refused(server, name, neutral, changing):
    def status_for(value):
        body = {"messages": [user("Why?")], "max_tokens": 1, "user": "me", name: value}
        return http(server, "/v1/chat/completions", json.dumps(body).encode())

    status, message = status_for(changing)
    assert (status_for(neutral)[0], status, message.split()[0]) == (200, 400, name)


def test_a_greedy_request_may_have_cut_offs_and_a_stream_may_have_usage_throughout(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(ask(client(server), stream=True, stream_options=options, extra_body={"top_k": 20, "min_p": 0.1}))
    assert all(chunk.usage.completion_tokens for chunk in chunks)


def test_other_bad_requests(server):
    assert http(server, "/v1/completions", b"{broken")[0] == 400
    assert http(server, "/v1/completions", b'{"prompt": [99999]}')[0] == 400
    assert http(server, "/v1/nothing") == (404, "Not Found: GET /v1/nothing")
    assert http(server, "/health")[0] == 200


def test_a_full_queue_gives_429_and_a_hang_up_frees_its_blocks(server):
    with ask(client(server), n=40, stream=True, **ENDLESS) as stream:
        next(stream)
        with pytest.raises(openai.RateLimitError):
            ask(client(server))
    wait_for(lambda: metric(server, "vllm:kv_cache_usage_perc") == metric(server, "vllm:num_requests_waiting") == 0)
    assert ask(client(server)).choices


def test_32_clients_with_hang_ups_through_a_proxy_leave_every_refcount_at_zero(server, rig, tiny_model, tmp_path):
    feed = Endpoint(rig.monitor, rig.context, Address(server.events))
    live = feed.stream.watched.timeline.live
    rig.until(lambda: live.info)

    def converse(number):
        rng, api = random.Random(number), client(front, "ab"[number % 2])
        for turn in range(3):
            question = Writer(number + turn).question()
            if (how := rng.choice(["whole", "stream", "hang up"])) == "whole":
                assert ask(api, question, max_tokens=8).choices
                continue
            with ask(api, question, stream=True, **(ENDLESS if how == "hang up" else {})) as stream:
                assert next(stream) if how == "hang up" else list(stream)

    with proxy(server.url, "--log", tmp_path / "log", "--model", tiny_model) as front, ThreadPoolExecutor(32) as pool:
        list(pool.map(converse, range(32)))
    rig.until(lambda: live.num_prompts == 96 and not live.active)
    assert (live.pool.in_use, metric(server, "vllm:kv_cache_usage_perc")) == (0, 0)
    assert {"cancelled", "length"} <= {prompt.status for prompt in live.prompts.values()}
    assert (
        summary(rig.monitor)["malformed"],
        report(tmp_path / "log", "--model", tiny_model, "--strict")["requests"],
    ) == (0, 96)
    # One that joins now, by the HTTP address, gets the same picture from a snapshot.
    late = json.loads(cli("attach", server.url, "--json", "--duration", 1.5).stdout)
    assert (late["resident_blocks"], late["partial"]) == (metric(server, "prefix_inspect:cached_blocks"), False)
    assert late["resident_blocks"] == summary(rig.monitor)["resident_blocks"]


def test_attach_follows_a_restart_and_a_dead_engine_ends_the_server(tiny_model, rig, tmp_path):
    port, live = 0, None
    for run in (1, 2):
        # On the same port, and with its events somewhere else each time.
        with serve("--model", tiny_model, "--alias", "*", "--port", port) as process:
            port = process.url.rpartition(":")[2]
            if live is None:
                feed = Endpoint(rig.monitor, rig.context, *discover(process.url, may_bind=False))
                Polling(rig.monitor, process.url, [feed])
                live = feed.stream.watched.timeline.live
            rig.until(lambda live=live: live.info and not live.pool.num_idle)
            ask(client(process))
            rig.until(lambda run=run, live=live: live.num_prompts == run and not live.active)
            [engine] = psutil.Process(process.pid).children()
            os.kill(engine.pid, signal.SIGKILL)
            assert (process.wait(), "The engine was killed" in process.errors()) == (2, True)
    assert (list(live.prompts), summary(rig.monitor)["malformed"]) == ([1, 2], 0)


def test_a_port_in_use_and_a_bad_key_are_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Pass another --port" in cli("serve", "--port", taken.getsockname()[1]).stderr
    assert "no / in the tenant's name" in cli("serve", "--api-key", "a/b=c").stderr
