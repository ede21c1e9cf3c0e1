"""SGLang caches a prompt only after its forward pass, and some options of a request change its hit on either server."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import cli, per_request, report, write_lines
from tests.inspector.test_proxy import fetch
from tests.inspector.test_real_servers import equal, exchanges
from tests.servers import http_server, proxy

RADIX, VLLM = ("--cache", "radix"), ("--cache", "vllm", "--block-size", 1)


def asked(at, shared=100, **fields):
    return {"model": "m", "prompt": [*range(shared), 50_000 + at], **fields}


def hits(tmp_path, records, *options):
    return [line["cached_tokens"] for line in per_request(tmp_path, write_lines(tmp_path / "log", records), *options)]


@pytest.mark.parametrize(("name", "least"), [("sglang_page1_clients4", 45), ("sglang_clients8", 61)])
def test_a_busy_sglang_is_replayed_by_its_logged_times(name, least, tmp_path):
    assert equal(per_request(tmp_path, exchanges(name))) >= least


def test_both_servers_are_followed_on_a_requests_options(tmp_path):
    assert equal(lines := per_request(tmp_path, exchanges("vllm_options"))) == len(lines)
    lines = per_request(tmp_path, exchanges("sglang_requests"))
    # The first call to /generate names no model, so we keep it apart from those that do.
    assert [line["index"] for line in lines if not equal([line])] == [17]
    assert "With n above 1" in " ".join(report(exchanges("sglang_requests"))["warnings"])


@pytest.mark.parametrize("size", [(), ("--num-blocks", 1000)])
@pytest.mark.parametrize(
    ("times", "clock"),
    [({"duration_ms": 900}, ()), ({"duration_ms": 900, "ttft_ms": 80}, ()), ({}, ("--step-ms", 20))],
)
def test_requests_that_arrive_together_are_told_that_their_prefix_was_not_cached_yet(times, clock, size, tmp_path):
    records = [asked(at, timestamp=t, output_length=30, **times) for at, t in enumerate([5, 5.001, 5.002, 5.003, 5.3])]
    assert hits(tmp_path, records, *VLLM, *clock, *size) == [0, 100, 100, 100, 100]
    assert hits(tmp_path, records, *RADIX, *clock, *size) == [0, 0, 0, 0, 100]
    summary = report(tmp_path / "log", *RADIX, *clock, *size)
    assert summary["uncached_tokens"].items() >= {"absent": 300, "evicted": 0}.items()
    assert [(one["kind"], one["saved_tokens"]) for one in summary["findings"]] == [("parallel_writes", 300)]


@pytest.mark.parametrize("clock", [(), ("--step-ms", 20)])
def test_a_burst_longer_than_two_passes_hits_its_first_requests(clock, tmp_path):
    records = [asked(at, 4095, timestamp=5, duration_ms=9000, output_length=30) for at in range(8)]
    found = hits(tmp_path, records, *RADIX, *clock)
    assert found == [0] * 4 + [4095] * 4


def test_a_request_that_was_queued_hits_what_was_answered_before_it(tmp_path):
    records = [asked(at, timestamp=5, duration_ms=900, ttft_ms=ms) for at, ms in enumerate([80, 82, 400])]
    assert hits(tmp_path, records, *RADIX) == [0, 0, 100]


def test_the_proxy_predicts_a_burst_as_its_log_does(tmp_path):
    together = threading.Barrier(3, timeout=20)

    def answer(request):
        if request.command == "POST":
            together.wait()
        request.reply({"usage": {"prompt_tokens": 101, "completion_tokens": 1}})

    with http_server(answer) as url, proxy(url, *RADIX, "--log", tmp_path / "log") as front:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda at: fetch(front, "/v1/completions", json.dumps(asked(at)).encode()), range(3)))
        printed = "".join(front.stdout.readline() for _ in range(3))
    assert (printed.count("predicted 0"), printed.count("parallel_writes")) == (3, 2)
    assert report(tmp_path / "log", *RADIX)["uncached_tokens"]["absent"] == 200


@pytest.mark.parametrize(
    ("fields", "on_vllm", "on_sglang"),
    [
        ({"prompt_logprobs": 0}, 0, 100),
        ({"echo": True, "logprobs": 1}, 0, 0),
        ({"echo": True, "logprobs": 0}, 0, 100),
        ({"echo": True}, 100, 100),
        ({"return_logprob": True, "logprob_start_len": 40}, 100, 40),
        ({"return_logprob": True, "logprob_start_len": -1}, 100, 100),
        ({"extra_key": "a"}, 100, 0),
    ],
)
def test_an_option_limits_its_requests_hit_and_not_what_it_stores(fields, on_vllm, on_sglang, tmp_path):
    for server, hit in ((VLLM, on_vllm), (RADIX, on_sglang)):
        assert hits(tmp_path, [asked(0), asked(1, **fields), asked(2)], *server) == [0, hit, 100]


def test_a_log_without_usage_has_the_finding_on_logprobs_and_its_fix(tmp_path):
    log = write_lines(tmp_path / "log", [asked(at, prompt_logprobs=1) for at in range(5)])
    summary = report(log, *VLLM)
    assert [(one["where"], one["saved_tokens"]) for one in summary["findings"]] == [("prompt_logprobs", 400)]
    assert {point["hit_rate"] for point in summary["capacity_curve"]} == {0}
    cli("analyze", log, *VLLM, "--write-fixed", tmp_path / "fixed")
    assert report(tmp_path / "fixed", *VLLM)["cached_tokens"] == 400
