"""What the proxy keeps of a body, and the headers that it passes."""

import json
import socket

import pytest

from inspector.logs.formats import metadata
from inspector.logs.formats.table import read_record
from inspector.sources.proxy.credentials import CredentialFilter
from tests.harness import DATA, read_lines
from tests.inspector.test_proxy import WHOLE, fetch
from tests.servers import http_server, proxy, wait_for
from tests.traffic import chat, user

SIGNED = "https://me:SECRET@files.example/a.png?signature=SECRET"


@pytest.mark.parametrize(
    "body",
    [
        {"extra_body": {"apiToken": "SECRET", "aws": [{"id": "SECRET", "user": "SECRET"}]}},
        {"metadata": {"sessionToken": "SECRET", "prompt": "SECRET", "user": {"privateKey": "SECRET"}}},
        {"extra_body": '{"apiToken": "SECRET"}', "metadata": "SECRET", "parameters": {"properties": {"a": "SECRET"}}},
        {"messages": [{"role": "user", "trace": "SECRET", "content": [{"type": "text", "text": "", "a": "SECRET"}]}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": SIGNED}}]}]},
        {"messages": [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": SIGNED}}]}]},
        {"contents": [{"parts": [{"fileData": {"fileUri": SIGNED}}]}]},
        {"input": [{"role": "user", "content": [{"type": "input_file", "file_url": SIGNED}]}]},
        {"mcp_servers": [{"url": "https://mcp.example/s/SECRET/mcp", "authorization_token": "SECRET"}]},
        {"input": [{"type": "tool_search_output", "tools": [{"type": "mcp", "authorization": "SECRET"}]}]},
        {"tools": [{"container": {"network_policy": {"domain_secrets": [{"value": "SECRET"}]}}}]},
        {"extra_body": {"input": {"apiToken": "SECRET"}}, "prompt": {"id": "stored", "key": "SECRET"}},
        {"type": "error", "message": "The key SECRET is wrong."},
    ],
)
def test_no_string_outside_the_known_fields_is_kept(body):
    assert "SECRET" not in json.dumps(CredentialFilter().body(body))


def test_equal_values_stay_equal_within_a_run_only():
    body = {"a": "one", "b": {"c": "one"}, "d": "two"}
    kept = CredentialFilter().body(body)
    assert kept["a"] == kept["b"]["c"] != kept["d"]
    assert kept["a"] != CredentialFilter().body(body)["a"]


def test_a_prompts_words_stay_and_a_renewed_token_changes_no_tool():
    schema = {"type": "object", "properties": {"password": {"type": "string"}, "headers": {"type": "object"}}}
    call = {"role": "assistant", "content": [{"type": "tool_use", "input": {"password": "typed by the model"}}]}
    own = [{"type": "function", "function": {"name": "log_in", "parameters": schema}}, {"input_schema": schema}]
    mcp = {"type": "mcp", "server_url": "https://me:1@docs.example/mcp?key=1", "authorization": "1", "headers": {}}
    assert CredentialFilter().body({"messages": [call], "tools": [*own, mcp]}) == {
        "messages": [call],
        "tools": [*own, {"type": "mcp", "server_url": "https://docs.example/mcp"}],
    }


@pytest.mark.parametrize("path", [*metadata._USERS, *metadata._SESSIONS, *metadata._RELEASES, *metadata._ADAPTERS])
def test_every_label_that_is_read_is_kept(path):
    body = "label"
    for key in reversed(path.split(".")):
        body = {key: body}
    assert CredentialFilter().body(body) == body


def test_real_calls_are_read_as_they_were():
    compared, credentials = 0, CredentialFilter()
    for file in [*DATA.glob("sdk-agent/*.jsonl*"), *DATA.glob("provider-rules/*.jsonl*")]:
        for record in read_lines(file)[:3]:
            if isinstance(record.get("request"), dict) and isinstance(record.get("response"), dict):
                filtered = record | {key: credentials.body(record[key]) for key in ("request", "response")}
                assert read_record(filtered, None) == read_record(record, None), file
                compared += 1
    assert compared >= 30


def test_only_named_fields_reach_the_log_and_nothing_secret_is_recorded_or_printed(tmp_path):
    labels = {"team": "search", "apiToken": "SECRET", "runs": [{"name": "nightly", "key": "SECRET"}]}
    options = ("--keep-field", "metadata.team", "--keep-field", "request.metadata.runs[].name")
    with (
        http_server(lambda request: request.reply({**WHOLE, "metadata": labels})) as url,
        proxy(f"{url}/SECRET/v1", "--log", tmp_path / "log", "--record", tmp_path / "rec", *options) as front,
    ):
        fetch(front, body=json.dumps(chat(user("Why?"), metadata=labels)).encode())
        assert "SECRET" not in front.lines + front.stdout.readline() + front.errors()
    [line] = read_lines(tmp_path / "log")
    kept = line["request"]["metadata"]
    assert (kept["team"], kept["runs"][0]["name"], line["response"]["metadata"]) == ("search", "nightly", kept)
    assert not any(b"SECRET" in file.read_bytes() for file in tmp_path.iterdir())


def test_large_headers_and_any_bytes_pass_both_ways(tmp_path):
    lines = [b"X-Large: " + b"a" * 60_000, b"X-Latin: caf\xe9 \xff", b"X-Utf8: caf\xc3\xa9", b"Content-Encoding: \xe9"]
    lines += [b"X-Twice: 1", b"X-Twice: 2"]
    answered, seen = [*lines, b"Set-Cookie: a=" + b"\xe9" * 100_000, *(b"X-%d: a" % at for at in range(200))], []

    def upstream(request):
        seen[:] = (f"{name}: {value}".encode("latin-1") for name, value in request.headers.raw_items())
        head = answered if request.command == "POST" else []
        request.wfile.write(b"\r\n".join([b"HTTP/1.1 200 Tr\xe8s bien", *head, b"Content-Length: 2", b"", b"{}"]))

    with (
        http_server(upstream) as url,
        proxy(url, "--log", tmp_path / "log") as front,
        socket.create_connection(("127.0.0.1", int(front.url.rpartition(":")[2]))) as client,
    ):
        head = [b"POST /v1/completions?%s HTTP/1.1" % (b"a" * 9000), b"Host: a", b"Connection: close", *lines]
        client.sendall(b"\r\n".join([*head, b"Content-Length: 2", b"", b"{}"]))
        status, *received = b"".join(iter(lambda: client.recv(65536), b"")).split(b"\r\n")
    assert (status, received[: len(answered)]) == (b"HTTP/1.1 200 Tr\xe8s bien", answered)
    assert [line for line in seen if line in lines] == lines
    assert len(read_lines(tmp_path / "log")) == 1


def test_a_template_that_is_stopped_ends_the_inspection_and_requests_still_pass(tmp_path):
    (template := tmp_path / "large.jinja").write_text("{{ 'x' * 10**10 if messages[0].content == 'Why?' else 'x' }}")
    with http_server(lambda request: request.reply(WHOLE)) as url, proxy(url, "--chat-template", template) as front:
        body = json.dumps(chat(user("Why?"))).encode()
        assert fetch(front, body=body)[0].status == 200
        wait_for(lambda: f"{template} was stopped" in front.errors())
        assert fetch(front, body=body)[0].status == 200
