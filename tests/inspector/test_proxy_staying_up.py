"""A proxy that runs for a week: restarts, rotation, and a server that comes and goes."""

import json
import signal
import stat

from tests.harness import DATA, cli, per_request, read_lines, report
from tests.inspector.test_proxy import fetch
from tests.servers import http_server, proxy, wait_for

CONFIG = 'vllm:cache_config_info{{block_size="16",num_gpu_blocks="9",engine="0",enable_prefix_caching="{}"}} 1.0\n'
TIER = 'vllm:kv_offload_config_info{engine="0",cpu_num_chunks="50",cpu_blocks_per_chunk="1"} 1.0\n'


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


def test_a_tier_of_unknown_size_is_told():
    metrics = (DATA / "live" / "vllm_offload.metrics.txt").read_text()
    with http_server(Server(metrics)) as url, proxy(url) as front:
        wait_for(lambda: "Pass --offload-memory" in front.errors())
        assert send(front) == 200
