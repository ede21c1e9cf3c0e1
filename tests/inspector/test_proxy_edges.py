"""The proxy with other vendors' routes, encodings and addresses, and at its limits."""

import base64
import json
import random
import resource
import sys
from contextlib import ExitStack

import brotli
import psutil
import pytest

from tests.harness import cli, read_lines, report
from tests.inspector.test_proxy import WHOLE, fetch
from tests.servers import http_server, proxy, wait_for
from tests.traffic import chat, user

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def test_every_encoding_and_vendors_route_is_logged_with_its_usage(tmp_path, monkeypatch):
    whole, asked = json.dumps({**WHOLE, "tools": [{"authorization": "SECRET"}]}).encode(), []
    ollama = [{"message": {"role": "assistant", "content": text}} for text in ("Be", "cause.")]
    gemini = [{"candidates": [{"content": {"role": "model", "parts": [{"text": "Because."}]}}]}]
    gemini.append({"usageMetadata": {"promptTokenCount": 9, "cachedContentTokenCount": 7}})
    converse = {"output": {"message": {"role": "assistant", "content": [{"text": "Because."}]}}}
    converse["usage"] = {"inputTokens": 2, "cacheReadInputTokens": 7}
    plain = chat(user("Why?"))
    routes = {
        "/v1/chat/completions?br": (plain, brotli.compress(whole), {"Content_Encoding": "br"}),
        "/v1/chat/completions?zstd": (plain, zstd.compress(whole), {"Content_Encoding": "zstd"}),
        "/api/chat": (plain, "\n".join(map(json.dumps, ollama)).encode(), {"Content_Type": "application/x-ndjson"}),
        "/models/m:streamGenerateContent": ({"contents": [{"parts": [{"text": "Why?"}]}]}, gemini, {}),
        "/model/m/converse": ({"messages": [{"role": "user", "content": [{"text": "Why?"}]}]}, converse, {}),
    }

    def corporate_proxy(request):
        asked.append(request.path)
        _, reply, headers = next((route for path, route in routes.items() if request.path.endswith(path[3:])), [{}] * 3)
        request.reply(reply, **headers)

    with http_server(corporate_proxy) as url:
        monkeypatch.setenv("http_proxy", url)
        with proxy("http://model.invalid/v1beta/openai", "--log", tmp_path / "log") as front:
            for path, (body, *_) in routes.items():
                fetch(front, path, json.dumps(body).encode())
        monkeypatch.undo()
    assert "http://model.invalid/v1beta/openai/chat/completions?br" in asked
    assert "SECRET" not in (tmp_path / "log").read_text()
    assert all("Because." in json.dumps(line["response"]) for line in read_lines(tmp_path / "log"))
    report(tmp_path / "log", "--per-request", tmp_path / "each")
    assert [line.get("reported_cached_tokens") for line in read_lines(tmp_path / "each")] == [7, 7, None, 7, 7]


def test_a_file_sent_as_text_passes_and_only_its_own_request_is_skipped(tmp_path):
    large = json.dumps(chat(user(base64.b64encode(random.Random(1).randbytes(6 << 20)).decode()))).encode()
    with http_server(lambda request: request.reply(WHOLE)) as url, proxy(url, "--log", tmp_path / "log") as front:
        assert [fetch(front)[0].status, fetch(front, body=large)[0].status, fetch(front)[0].status] == [200] * 3
        lines = sorted(front.stdout.readline() for _ in range(3))
    assert ["in one piece" in line for line in lines] == [False, True, False]
    summary = report(tmp_path / "log")
    assert (summary["requests"], ["in one piece" in skip["reason"] for skip in summary["skipped"]]) == (2, [True])


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux sets another process's limits.")
def test_at_the_limit_of_open_files_the_upstream_is_not_blamed():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        url = stack.enter_context(http_server(lambda request: request.reply(WHOLE, Connection="close")))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
        front = stack.enter_context(proxy(url))
        fetch(front)
        [forwarder] = [child for child in psutil.Process(front.pid).children() if "forwarder" in str(child.cmdline())]
        assert forwarder.rlimit(resource.RLIMIT_NOFILE) == (limits[1], limits[1])
        wait_for(lambda: len(forwarder.net_connections()) == 1)
        # Room for the client's connection, and none for the upstream's.
        forwarder.rlimit(resource.RLIMIT_NOFILE, (forwarder.num_fds() + 1, limits[1]))
        reply, body = fetch(front)
    assert (reply.status, b"ulimit -n" in body) == (503, True)


@pytest.mark.parametrize("credentials", ["me:SECRET", ":SECRET"])
def test_an_address_with_a_password_is_refused_and_not_repeated(credentials):
    with http_server(lambda request: request.reply({})) as url:
        result = cli("attach", url.replace("//", f"//{credentials}@"), "--json")
    assert (result.exit_code, "no user name or password" in result.stderr, "SECRET" in result.output) == (
        2,
        True,
        False,
    )
