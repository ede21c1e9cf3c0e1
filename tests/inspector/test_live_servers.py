"""The proxy and `measure` learn a server's cache from the server: a real llama-server, and a stand-in for vLLM."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from socket import create_server
from types import SimpleNamespace

import pytest

from tests.harness import cli, per_request, read_lines, report, write_lines
from tests.inspector import test_write_fixed as write_fixed
from tests.inspector.test_proxy import fetch
from tests.llama import llama_server, write_model
from tests.servers import frames, http_server, proxy, removed, stored, wait_for
from tests.traffic import Writer, chat, system, user

METRICS = b"""vllm:cache_config_info{block_size="4",num_gpu_blocks="5"} 1
vllm:num_requests_running 2
vllm:num_requests_waiting 3
vllm:num_preemptions_total 7
"""


def clocked(path, count=6):
    writer = Writer(3)
    rules = writer.text(16)
    return write_lines(
        path, [chat(system(f"Now: 09:{at:02}:00\n{rules}"), user(writer.question())) for at in range(count)]
    )


@pytest.fixture(scope="module")
def llama(tmp_path_factory, tokenizer):
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not on PATH. conda-forge has it, as llama.cpp.")
    write_model(model := tmp_path_factory.mktemp("llama") / "tiny.gguf", tokenizer)
    with llama_server(model, "-c", 4096, "-np", 2, "--cache-ram", 0) as url:
        yield url


def test_a_real_llama_server_through_the_proxy(llama, tmp_path):
    writer, log = Writer(5), tmp_path / "log"
    rules = [writer.text(8) for _ in range(3)]
    with proxy(llama, "--log", log, "--cache-ram", 0) as front:
        for at in (0, 1, 0, 1, 2, 0, 2, 1):
            fetch(front, body=json.dumps(chat(system(rules[at]), user(writer.question()), max_tokens=3)).encode())
        printed = [front.stdout.readline() for _ in range(8)]
    lines = per_request(tmp_path, log, "--cache-ram", 0)
    told = [line["reported_cached_tokens"] for line in lines]
    assert ([line["cached_tokens"] for line in lines], max(told) > 50) == (told, True)
    assert all(f"predicted {tokens}, reported {tokens}" in line for tokens, line in zip(told, printed, strict=True))
    assert {"cache": "llama.cpp", "slots": 2, "ctx_size": 4096}.items() <= read_lines(log)[0]["server"].items()


def test_no_request_after_a_stream_is_lost(llama):
    with proxy(llama) as front:
        bodies = (json.dumps(chat(user("Hi"), max_tokens=2, stream=at % 3 > 0)).encode() for at in range(300))
        assert {fetch(front, body=body)[0].status for body in bodies} == {200}


def test_a_fix_is_measured_on_a_real_llama_server(llama, tmp_path):
    options = clocked(tmp_path / "log"), "--upstream", llama, "--cache-ram", 0, "--json", "--yes"
    for _ in range(2):
        result = json.loads(cli("measure", *options).stdout)
        before, after = result["before"], result["after"]
        assert before["reported_hit_rate"] < 0.15 < 0.6 < after["reported_hit_rate"] < 5 / 6
        assert after["predicted_hit_rate"] == pytest.approx(after["reported_hit_rate"], abs=0.02)


@contextmanager
def vllm(rig, answer):
    socket, endpoint = rig.socket()
    pages = {
        "/v1/models": {"data": [{"id": "ours", "owned_by": "vllm", "max_model_len": 1000}]},
        "/metrics": METRICS,
        "/kv_event_sources": {"0": {"endpoint": endpoint.replace("127.0.0.1", "*")}},
        "/reset_prefix_cache": {"success": True},
    }
    with http_server(
        lambda request: request.reply(pages.get(request.path) or answer(json.loads(request.body), socket))
    ) as url:
        yield url, socket


def test_the_servers_blocks_are_joined_and_its_log_needs_no_option(rig, tmp_path):
    first, second = list(range(10, 23)), list(range(30, 43))
    script = iter(
        [
            (0, [stored([1, 2, 3], first[:12])]),
            (0, [removed([3, 2, 1]), stored([4, 5, 6], second[:12])]),
            (0, [removed([6, 5, 4]), stored([1, 2, 3], first[:12])]),
            (12, []),
            (0, [{"type": "AllBlocksCleared"}, stored([1, 2, 3], first[:12])]),
        ]
    )
    sequence, log = iter(range(9)), tmp_path / "log"

    def answer(_, socket):
        cached, events = next(script)
        socket.send_multipart(frames(next(sequence), *events))
        return {"usage": {"prompt_tokens": 13, "prompt_tokens_details": {"cached_tokens": cached}}}

    with vllm(rig, answer) as (url, socket), proxy(url, "--log", log, "--record", tmp_path / "rec") as front:
        socket.recv()
        for ids in (first, second, first, first, None, first):
            fetch(front, "/v1/completions" if ids else "/reset_prefix_cache", json.dumps({"prompt": ids}).encode())
        printed = [front.stdout.readline().strip().partition(" tokens  ")[2] for _ in range(5)]
    assert [re.sub(r": .* \(12 tokens lost\)", "", line) for line in printed[2:]] == [
        "predicted 0, reported 0  evicted  the server had evicted its block 0 for #1",
        "predicted 12, reported 12",
        "predicted 0, reported 0  cleared  the server's cache had been reset",
    ]
    assert report(log)["uncached_tokens"].items() >= {"evicted": 12, "cleared": 12}.items()
    assert [line["cached_tokens"] for line in per_request(tmp_path, log)] == [0, 0, 0, 12, 0]
    assert (report(log)["num_blocks"], report(log, "--block-size", 1)["num_blocks"]) == (4, 16)
    assert "absent" not in str(report(log)["findings"])
    assert cli("replay", tmp_path / "rec", "--json").exit_code == 0


def test_measure_asks_first_salts_each_run_anew_and_clears_nothing(rig, tmp_path):
    sent = []
    with vllm(rig, lambda body, _: sent.append(body) or {"usage": {}}) as (url, _):
        options = clocked(tmp_path / "log"), "--upstream", url, "--num-blocks", 1000
        refused = cli("measure", *options)
        assert (refused.exit_code, "12 requests" in refused.stderr, sent) == (2, True, [])
        assert "--enable-prompt-tokens-details" in cli("measure", *options, "--yes").stdout
    assert [len({body["cache_salt"] for body in run}) for run in (sent[:6], sent[6:], sent)] == [1, 1, 2]
    assert {(body["model"], body["max_tokens"]) for body in sent} == {("ours", 1)}


def test_measure_leaves_out_what_the_servers_context_cannot_take(rig, tmp_path):
    sent, log = [], write_lines(tmp_path / "log", [{"prompt_token_ids": [7] * length} for length in (20, 1200, 20)])
    with vllm(rig, lambda body, _: sent.append(body) or {"usage": {}}) as (url, _):
        result = cli("measure", log, "--upstream", url, "--num-blocks", 1000, "--yes")
    assert ([len(body["prompt"]) for body in sent], "1 request will not be sent" in result.stderr) == ([20, 20], True)


def test_a_prompt_too_large_for_both_caches_shows_the_servers_answer():
    with (
        http_server(lambda request: request.reply({"error": "too long"}, status=400)) as url,
        proxy(url, "--num-blocks", 2) as front,
    ):
        fetch(front, "/v1/completions", json.dumps({"prompt": [7] * 99}).encode())
        assert front.stdout.readline().strip().split("  ")[::2] == ["#0", "The server answered 400."]


def test_serve_lists_its_model_only_once_it_can_answer(tiny_model):
    with create_server(("127.0.0.1", 0)) as probe:
        front = SimpleNamespace(url=f"http://127.0.0.1:{probe.getsockname()[1]}")
    words = [sys.executable, "-m", "inspector", "serve", "--model", str(tiny_model), "--port", front.url.split(":")[2]]

    def is_listed():
        with suppress(OSError):
            return fetch(front, "/v1/models", None, method="GET")[0].status == 200

    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(is_listed)
            assert fetch(front, "/v1/completions", b'{"prompt": [5, 6], "max_tokens": 1}')[0].status == 200
        finally:
            process.terminate()


@pytest.mark.parametrize("has_route", [True, False])
def test_measure_sends_the_logs_own_bodies_on_their_route(tmp_path, has_route):
    sent = []

    def answer(request):
        if request.command != "POST":
            return request.reply({"data": [{"id": "ours"}]})
        if request.path == "/v1/messages" and not has_route:
            return request.reply({}, status=404)
        sent.append((request.path, json.loads(request.body)))
        return request.reply({"usage": {}})

    records = write_fixed.clocked(write_fixed.anthropic, 6)
    with http_server(answer) as url:
        result = cli("measure", write_lines(tmp_path / "log", records), "--upstream", url, "--yes")
    assert result.exit_code == 0, result.output
    sent = [(path, body) for path, body in sent if "messages" in body]
    assert (len(sent), "has no /v1/messages" in result.stderr) == (12, not has_route)
    path, body = sent[-1]
    assert path == ("/v1/messages" if has_route else "/v1/chat/completions")
    if has_route:
        fresh = body["system"][0]["text"].partition("\n")[0]
        system, result = f"{fresh}\n{write_fixed.RULES}", "None.\nTime: 09:45:05"
        fixed = write_fixed.anthropic(system, write_fixed.NAMES, "Where is order 5?", result)["params"]
        assert body == fixed | {"model": "ours", "max_tokens": 1, "stream": False}
