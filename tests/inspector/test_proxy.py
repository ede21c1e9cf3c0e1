"""What passes through the proxy, and what it logs, against a scripted upstream."""

import gzip
import http.client
import json
import signal
import socket
import stat
import threading

import psutil
import pytest

from tests.harness import read_lines, report
from tests.servers import http_server, proxy, wait_for
from tests.traffic import Writer, chat, system, user

BODY = json.dumps(chat(system(Writer(1).text(6)), user("Why?"), api_key="SECRET"), indent=3).encode()
USAGE = {"prompt_tokens_details": {"cached_tokens": 7}}
WHOLE = {"choices": [{"message": {"role": "assistant", "content": "Because."}}], "usage": USAGE}


def post(front, path="/v1/chat/completions", body=BODY, headers=None, method="POST"):
    connection = http.client.HTTPConnection(front.url.removeprefix("http://"), timeout=30)
    connection.request(method, path, body, headers or {})
    return connection, connection.getresponse()


def fetch(*arguments, **options):
    connection, reply = post(*arguments, **options)
    body = reply.read()
    connection.close()
    return reply, body


def event(chunk):
    text = f"data: {json.dumps(chunk)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(text), text)


def begin_stream(request, *chunks):
    request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
    request.wfile.write(b"".join(map(event, chunks)))


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields}]}


def test_bytes_and_credentials_pass_unchanged_and_no_credential_is_kept(tmp_path):
    seen, packed, log = [], gzip.compress(json.dumps(WHOLE).encode()), tmp_path / "log"

    def upstream(request):
        seen.append((request.path, request.body, dict(request.headers)))
        if "wrong" in request.path:
            request.reply({"error": {"message": "Incorrect key SECRET"}}, 401)
        else:
            request.reply(packed, 200, Content_Encoding="gzip", Set_Cookie="a=SECRET", X_Own="1")

    with http_server(upstream) as url, proxy(f"{url}/v1", "--log", log, "--record", tmp_path / "rec") as front:
        assert [path for path, *_ in seen] == ["/v1/models", "/metrics"]
        seen.clear()
        headers = {"Authorization": "Bearer SECRET", "Accept-Encoding": "gzip"}
        reply, body = fetch(front, "/v1/chat/completions?key=SECRET%20a", headers=headers)
        assert (body, reply.headers["Content-Encoding"], reply.headers["X-Own"]) == (packed, "gzip", "1")
        assert seen[0] == (
            "/v1/chat/completions?key=SECRET%20a",
            BODY,
            {**headers, "Host": url[7:], "Content-Length": str(len(BODY))},
        )
        assert fetch(front, "/v1/chat/completions?wrong")[0].status == 401
        assert (
            fetch(front, body=b"\xff not json")[0].status
            == fetch(front, "/v1/models", None, method="GET")[0].status
            == 200
        )
        assert ("Cookie" in seen[1][2], seen[2][1]) == (False, b"\xff not json")
        lines = [front.stdout.readline() for _ in range(3)]
    assert "predicted 0, reported 7" in lines[0]
    assert all(
        b"SECRET" not in file.read_bytes() and stat.S_IMODE(file.stat().st_mode) == 0o600 for file in tmp_path.iterdir()
    )
    summary = report(log)
    assert (summary["requests"], [skip["reason"][:44] for skip in summary["skipped"]]) == (
        1,
        ["It reached no cache. The server answered 401", "Its body is no JSON object that we can read."],
    )
    assert len(read_lines(log)) == 3


def test_a_stream_passes_as_it_comes_and_is_logged_whole(tmp_path):
    received = threading.Event()
    call = {"index": 0, "id": "c", "function": {"name": "look", "arguments": '{"a"'}}

    def upstream(request):
        begin_stream(request, delta(role="assistant", content="Be"))
        assert received.wait(30)
        rest = (
            delta(content="cause.", tool_calls=[call]),
            delta(tool_calls=[{"index": 0, "function": {"arguments": ":1}"}}]),
        )
        request.wfile.write(b"".join(map(event, (*rest, {"choices": [], "usage": USAGE}))) + b"0\r\n\r\n")

    with http_server(upstream) as url, proxy(url, "--log", tmp_path / "log") as front:
        connection, reply = post(front)
        assert b'"Be"' in reply.readline()
        received.set()
        assert b"cached_tokens" in reply.read()
        connection.close()
    [record] = read_lines(tmp_path / "log")
    message = record["response"]["choices"][0]["message"]
    assert (message["content"], message["tool_calls"][0]["function"]) == (
        "Because.",
        {"name": "look", "arguments": '{"a":1}'},
    )
    assert report(tmp_path / "log")["reported"]["cached_tokens"] == 7


def test_an_upstream_that_dies_or_is_absent(tmp_path):
    def upstream(request):
        begin_stream(request, delta(content="Be"), {"error": {"message": "SECRET"}})
        request.close_connection = True

    with (
        http_server(upstream) as url,
        proxy(url, "--log", tmp_path / "log") as front,
        pytest.raises(http.client.IncompleteRead),
    ):
        fetch(front)
    assert ("broke_off" in read_lines(tmp_path / "log")[0], "SECRET" in (tmp_path / "log").read_text()) == (True, False)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with proxy(f"http://127.0.0.1:{closed.getsockname()[1]}") as front:
            reply, body = fetch(front)
    assert (reply.status, json.loads(body)["error"]["message"]) == (
        502,
        "The upstream did not answer: connection refused.",
    )


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_requests_pass_while_inspection_stands_still_and_a_signal_flushes_the_log(tmp_path, how):
    with http_server(lambda request: request.reply(WHOLE)) as url, proxy(url, "--log", tmp_path / "log") as front:
        fetch(front)
        front.send_signal(signal.SIGSTOP)
        assert [fetch(front)[0].status for _ in range(99)] == [200] * 99
        front.send_signal(signal.SIGCONT)
        front.send_signal(how)
        assert (front.wait(), "Logged 100 requests" in front.errors()) == (0, True)
    assert len(read_lines(tmp_path / "log")) == 100
    assert report(tmp_path / "log")["verdict"].startswith("The server reported 7.6%, and our prediction")


def test_the_log_keeps_its_own_times_and_the_next_command_has_the_same_options(tmp_path):
    log = tmp_path / "log"
    with http_server(lambda request: request.reply(WHOLE)) as url, proxy(url, "--log", log, "--block-size", 8) as front:
        for claimed in (2_000_000_000, 1_000_000_000):
            fetch(front, body=json.dumps({**json.loads(BODY), "timestamp": claimed}).encode())
        front.send_signal(signal.SIGINT)
        assert (front.wait(), f"Next: prefix-inspect analyze {log} --block-size 8\n" in front.errors()) == (0, True)
    report(log, "--per-request", tmp_path / "each")
    assert [line["cached_tokens"] > 0 for line in read_lines(tmp_path / "each")] == [False, True]


def test_a_killed_proxy_leaves_no_forwarder(tmp_path):
    with http_server(lambda request: request.reply(WHOLE)) as url, proxy(url, "--model", tmp_path / "absent") as front:
        assert fetch(front)[0].status == 200
        wait_for(lambda: "are not inspected" in front.errors())
        children = psutil.Process(front.pid).children()
        front.kill()
    wait_for(lambda: all(not child.is_running() or child.status() == psutil.STATUS_ZOMBIE for child in children))
