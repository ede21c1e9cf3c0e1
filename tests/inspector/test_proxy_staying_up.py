"""A proxy that runs for a week: restarts, rotation, and a server that comes and goes."""

import json
import signal
import stat
import subprocess
import sys

import pytest

from engine.errors import UserError
from inspector.sources.proxy import upstream
from inspector.sources.proxy.credentials import CredentialFilter
from tests.harness import DATA, cli, per_request, read_lines, report
from tests.inspector.test_proxy import fetch
from tests.servers import http_server, proxy, wait_for

CONFIG = 'vllm:cache_config_info{{block_size="16",num_gpu_blocks="9",engine="0",enable_prefix_caching="{}"}} 1.0\n'
TIER = 'vllm:kv_offload_config_info{engine="0",cpu_num_chunks="50",cpu_blocks_per_chunk="1"} 1.0\n'
STARTED, COUNTED = "process_start_time_seconds {}\n", "vllm:prefix_cache_queries_total {}\n"


class Server:
    """It reports no cached count, as vLLM does by default."""

    def __init__(self, metrics, *, is_up=True):
        self.metrics, self.is_up = metrics, is_up

    def __call__(self, request):
        if not self.is_up:
            request.reply({"error": "Loading"}, 503)
        else:
            request.reply(self.metrics.encode() if request.path == "/metrics" else {"choices": [{"text": ""}]})


def send(front, first=1):
    body = {"prompt": list(range(first, first + 100)), "team": "red"}
    return fetch(front, "/v1/completions", json.dumps(body).encode())[0].status


def test_a_log_goes_on_through_a_kill_a_restart_and_a_rotation(tmp_path):
    log, rotated = tmp_path / "log.jsonl", tmp_path / "log.jsonl.1"
    with http_server(Server(CONFIG.format(False))) as url:
        with proxy(url, "--log", log) as front:
            send(front)
            refused = cli("proxy", "--upstream", url, "--log", log, "--port", 0, "--headless")
            assert "Another proxy is writing" in refused.stderr
        log.write_bytes(log.read_bytes() + b'{"proxy_log": 1, "ind')
        with proxy(url, "--log", log) as front:
            send(front)
            wait_for(lambda: log.read_bytes().count(b"\n") == 3)
            log.rename(rotated)
            front.send_signal(signal.SIGHUP)
            wait_for(log.exists)
            send(front), send(front)
        rotated.with_name("notes").write_text("Mine.")
        refused = cli("proxy", "--upstream", url, "--log", tmp_path / "notes", "--port", 0, "--headless")
    assert ("exists already" in refused.stderr, (tmp_path / "notes").read_text()) == (True, "Mine.")
    assert stat.S_IMODE(log.stat().st_mode) == 0o600
    piece = report(log)
    assert (piece["requests"], piece["block_size"], piece["num_blocks"], piece["reported"]["hit_rate"]) == (2, 16, 8, 0)
    assert [(one["kind"], one["lost_tokens"]) for one in piece["findings"]] == [("cache_off", 96)]
    whole = report(log, rotated, "--group-by", "team")
    assert (whole["replicas"], whole["skipped_records"], len(whole["groups"])) == (1, 1, 1)
    assert [line["index"] for line in per_request(tmp_path, log, rotated)] == [0, 1, 2, 3]


def test_a_server_that_starts_late_is_asked_again_and_tells_its_tier(tmp_path):
    server, log, recording = Server(CONFIG.format(True) + TIER, is_up=False), tmp_path / "log", tmp_path / "recording"
    with http_server(server) as url, proxy(url, "--log", log, "--record", recording) as front:
        assert send(front) == 503
        server.is_up = True
        for first in (1, 1000, 1):
            send(front, first)
    assert read_lines(log)[1]["server"]["offload_blocks"] == 50
    cli("replay", recording, "--per-request", tmp_path / "live.jsonl")
    for lines in (per_request(tmp_path, log), read_lines(tmp_path / "live.jsonl")):
        assert [(line["cached_tokens"], line["offload_tokens"]) for line in lines] == [(0, 0), (0, 0), (96, 80)]


def test_a_restart_empties_the_cache_and_its_tier_and_new_settings_get_a_new_one(tmp_path):
    small = CONFIG.format(True)
    large = small.replace('"9"', '"99",cache_dtype="fp8"')
    server, log, recording = Server(small + TIER + STARTED.format(1)), tmp_path / "log", tmp_path / "recording"
    with http_server(server) as url, proxy(url, "--log", log, "--record", recording) as front:
        for number, metrics in enumerate((small, small, large), 1):
            server.metrics, server.is_up = metrics + TIER + STARTED.format(number), True
            for first in (1, 1000, 1):
                send(front, first)
            wait_for(lambda: len(read_lines(log)) == 4 * number - 1)  # noqa: B023
            server.is_up = False
            send(front)
    assert [line["index"] for line in read_lines(log) if line.get("cache_cleared")] == [4, 8]
    assert read_lines(log)[8]["server"]["kv_cache_dtype"] == "fp8"
    cli("replay", recording, "--per-request", tmp_path / "live.jsonl")
    want = [(0, 0), (0, 0), (96, 80)] * 2 + [(0, 0), (0, 0), (96, 0)]
    for lines in (per_request(tmp_path, log), read_lines(tmp_path / "live.jsonl")):
        assert [(line["cached_tokens"], line["offload_tokens"]) for line in lines] == want


@pytest.mark.parametrize(
    ("states", "restarts"),
    [
        ([STARTED.format(1), "down", STARTED.format(1), STARTED.format(2)], [False, True]),
        ([COUNTED.format(50), COUNTED.format(90), "down", COUNTED.format(70)], [False, True]),
        (["", "down", "", "closed", ""], [False, True]),
        ([STARTED.format(1), "closed", STARTED.format(1)], [False]),
        # Two servers behind one address.
        ([STARTED.format(2), STARTED.format(1)] * 2, [False] * 3),
        ([COUNTED.format(50), COUNTED.format(90)] * 2, [False] * 3),
    ],
)
def test_only_a_certain_restart_counts(monkeypatch, states, restarts):
    monkeypatch.setattr(upstream, "_PAUSE_SECONDS", -1)
    server, found = Server(CONFIG.format(True) + states[0]), []
    with http_server(server) as url:
        asked = upstream.Upstream(url, CredentialFilter())
        for state in states[1:]:
            server.metrics, server.is_up = CONFIG.format(True) + state, state != "down"
            if state == "down":
                with pytest.raises(UserError):
                    asked.poll(url)
            elif state == "closed":
                asked.failed("The upstream did not answer: connection refused.")
            else:
                found.append(asked.serves_after_restart())
    assert found == restarts


def test_a_reader_that_goes_away_is_no_failure():
    with http_server(Server("")) as url:
        command = [sys.executable, "-m", "inspector", "proxy", "--upstream", url, "--port", "0", "--headless"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as front:
            front.url = front.stdout.readline().split()[1]
            front.stdout.close()
            assert send(front) == 200
            front.terminate()
    assert front.returncode == 0


def test_a_tier_of_unknown_size_is_told():
    metrics = (DATA / "live" / "vllm_offload.metrics.txt").read_text()
    with http_server(Server(metrics)) as url, proxy(url) as front:
        wait_for(lambda: "Pass --offload-memory" in front.errors())
        assert send(front) == 200
