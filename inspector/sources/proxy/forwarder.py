"""The process that passes requests through. It does nothing else, so inspection cannot delay or fail one.

It gets its listening socket from its parent, reports on standard output, and ends when its standard input closes.
"""

import asyncio
import errno
import itertools
import os
import queue
import re
import socket
import sys
import threading
import time
import urllib.request
from collections.abc import AsyncIterator

import aiohttp
import msgspec
from aiohttp import http_writer, web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from inspector.sources.attach.address import is_loopback
from inspector.sources.proxy.messages import (
    CacheReset,
    Ending,
    Message,
    RequestAccepted,
    RequestNotSeen,
    RequestSeen,
    ResponseSeen,
    is_model_call,
)

_ASKS_FOR_STREAM = re.compile(rb'"stream"\s*:\s*true')
_RESETS = ("/reset_prefix_cache", "/flush_cache")
_STREAMS = ("text/event-stream", "application/x-ndjson")
# An address that ends in its API's version stands for the client's /v1.
_VERSIONED = re.compile(r"/v\d\w*(/openai)?$")
_OUT_OF_FILES = "The proxy has as many connections open as the system allows. Raise `ulimit -n`, and start it again."
_LARGEST_COPY = 64 << 20
# What may wait for a parent that has fallen behind.
_BACKLOG_BYTES = 512 << 20
_GRACE_SECONDS = 1.0
# Far above what servers take, so that the client and the upstream decide what is too large.
_LONGEST_LINE, _MOST_HEADERS = 1 << 20, 4096
# These are about one connection, and not about the request.
_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade", "host", "expect"}
)


class _Reporter:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        # Each only grows, and is written by one thread, so they need no lock.
        self._put_bytes = self._sent_bytes = 0
        self._thread = threading.Thread(target=self._write)
        self._thread.start()

    @property
    def has_room(self) -> bool:
        return self._put_bytes - self._sent_bytes < _BACKLOG_BYTES

    def put(self, message: Message) -> None:
        self._put_bytes += len(getattr(message, "body", b""))
        self._queue.put(message)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _write(self) -> None:
        while message := self._queue.get():
            payload = msgspec.msgpack.encode(message)
            try:
                sys.stdout.buffer.writelines((len(payload).to_bytes(4, "big"), payload))
                sys.stdout.buffer.flush()
            except OSError:
                return
            self._sent_bytes += len(getattr(message, "body", b""))


class Forwarder:
    def __init__(self, upstream: str, reporter: _Reporter) -> None:
        self._upstream, self._reporter = upstream.rstrip("/"), reporter
        self._client = _client(aiohttp.TCPConnector(limit=0, keepalive_timeout=2))
        self._single_use = _client(aiohttp.TCPConnector(limit=0, force_close=True))
        self._exchanges = itertools.count(1)
        self._through = _http_proxy(URL(upstream))
        self.stopping = False

    async def close(self) -> None:
        await self._client.close()
        await self._single_use.close()

    def _client_for(self, body: object) -> aiohttp.ClientSession:
        """llama-server closes a connection after a stream, unannounced, which would fail the next request on it.

        Without TLS a new connection costs next to nothing.
        """
        streams = isinstance(body, bytes) and _ASKS_FOR_STREAM.search(body)
        return self._single_use if streams and self._upstream.startswith("http:") else self._client

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body, exchange = await self._read(request)
        started, status, encoding, copy, ttft_ms = time.monotonic(), 0, "", bytearray(), None
        ending, failure = Ending.CLIENT_HUNG_UP, ""
        response: web.StreamResponse | None = None
        try:
            async with self._client_for(body).request(
                request.method,
                self._url(request),
                headers=_passed(request.headers),
                data=body,
                allow_redirects=False,
                proxy=self._through,
            ) as answer:
                status, encoding = answer.status, _as_utf8(answer.headers.get("Content-Encoding", ""))
                # It is told before the client can send its next request. vLLM may decline with `success: false`.
                if status == 200 and request.path.rstrip("/").endswith(_RESETS):
                    said = await answer.read()
                    if b"false" not in said:
                        self._reporter.put(CacheReset())
                    return web.Response(body=said, headers=_passed(answer.headers))
                response = web.StreamResponse(status=status, reason=answer.reason, headers=_passed(answer.headers))
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    if exchange and len(copy) < _LARGEST_COPY:
                        copy += chunk
                    if ttft_ms is None and answer.content_type in _STREAMS:
                        ttft_ms = (time.monotonic() - started) * 1000
                        if exchange and status < 300:
                            self._reporter.put(RequestAccepted(exchange, ttft_ms))
                    await response.write(chunk)
                ending = Ending.WHOLE
                await response.write_eof()
        except (aiohttp.ClientError, OSError) as error:
            is_ours = getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE)
            if request.transport and not request.transport.is_closing():
                ending = Ending.UPSTREAM_FAILED
                failure = f"The upstream {'broke off' if response else 'did not answer'}: {_cause(error)}."
                failure = _OUT_OF_FILES if is_ours else failure
                if response:
                    # The client must see that the reply was cut, and not an end that looks whole.
                    request.transport.close()
            own_status, code = (503, "unavailable") if is_ours else (502, "bad_gateway")
            answer_body = {"message": failure, "type": "server_error", "param": None, "code": code}
            return response or web.json_response({"error": answer_body}, status=own_status)
        finally:
            if exchange:
                ending = Ending.PROXY_STOPPED if self.stopping and ending is Ending.CLIENT_HUNG_UP else ending
                seen = ResponseSeen(exchange, time.time(), status, encoding, bytes(copy), ttft_ms, ending, failure)
                self._reporter.put(seen)
        return response

    def _url(self, request: web.BaseRequest) -> URL:
        """Only the path and query are the client's, so it cannot choose another host."""
        target = request.rel_url.raw_path_qs
        if target.startswith("/v1/") and _VERSIONED.search(URL(self._upstream).path):
            target = target.removeprefix("/v1")
        return URL(f"{self._upstream}/{target.removeprefix('/')}", encoded=True)

    async def _read(self, request: web.BaseRequest) -> tuple[bytes | AsyncIterator[bytes] | None, int]:
        """The body to send on; and the exchange's number, or 0 if it is not inspected."""
        if not request.body_exists:
            return None, 0
        body = bytearray()
        inspected = request.method == "POST" and is_model_call(request.path)
        while inspected and len(body) <= _LARGEST_COPY and (chunk := await request.content.readany()):
            body += chunk
        if inspected and len(body) <= _LARGEST_COPY and self._reporter.has_room:
            exchange, whole = next(self._exchanges), bytes(body)
            self._reporter.put(
                RequestSeen(
                    exchange,
                    # Only now, so that the times are in the order of the messages.
                    time.time(),
                    _as_utf8(request.path),
                    _as_utf8(request.headers.get("Content-Encoding", "")),
                    whole,
                )
            )
            return whole, exchange
        if inspected:
            large = len(body) > _LARGEST_COPY
            self._reporter.put(
                RequestNotSeen(f"its body is over {_LARGEST_COPY >> 20} MiB" if large else "the log fell behind")
            )

        async def rest() -> AsyncIterator[bytes]:
            yield bytes(body)
            async for chunk in request.content.iter_any():
                yield chunk

        return rest(), 0


def _http_proxy(upstream: URL) -> str | None:
    """From HTTP_PROXY and its like. aiohttp's own `trust_env` would also add passwords from .netrc to requests."""
    host = upstream.host or ""
    if is_loopback(host) or urllib.request.proxy_bypass(host):
        return None
    return urllib.request.getproxies().get(upstream.scheme)


def _passed(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    dropped = _HOP_BY_HOP | {name.strip() for name in headers.get("Connection", "").lower().split(",")}
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)


def _as_utf8(text: str) -> str:
    """For a message to the parent, which cannot hold other bytes."""
    return text.encode(errors="replace").decode()


def _serialize_headers(status_line: str, headers: CIMultiDict[str]) -> bytes:
    """aiohttp reads a byte that is no UTF-8 as a surrogate, which its own function drops. This restores the byte."""
    lines = [status_line, *(f"{name}: {value}" for name, value in headers.items())]
    if any("\r" in line or "\n" in line for line in lines):
        raise ValueError("A header holds a line break.")
    return "\r\n".join([*lines, "", ""]).encode(errors="surrogateescape")


def _cause(error: Exception) -> str:
    """Never the error's own text, which can quote the URL and so a key in its query."""
    if isinstance(error, aiohttp.ClientPayloadError | aiohttp.ServerDisconnectedError):
        return "it closed the connection"
    number = getattr(error, "errno", None)
    return os.strerror(number).lower() if isinstance(number, int) and 1 < number < 200 else type(error).__name__


def _client(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        # A reply may take any time. Nothing is added, decoded, or remembered for the next client.
        timeout=aiohttp.ClientTimeout(sock_connect=30),
        auto_decompress=False,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        max_line_size=_LONGEST_LINE,
        max_field_size=_LONGEST_LINE,
        max_headers=_MOST_HEADERS,
    )


async def main(descriptor: int) -> None:
    upstream, reporter = sys.stdin.readline().strip(), _Reporter()
    # aiohttp has no setting for this, and nothing else in this process uses it.
    http_writer._serialize_headers = _serialize_headers
    forwarder = Forwarder(upstream, reporter)
    server = web.Server(
        forwarder.handle,
        handler_cancellation=True,
        access_log=None,
        auto_decompress=False,
        max_line_size=_LONGEST_LINE,
        max_field_size=_LONGEST_LINE,
        max_headers=_MOST_HEADERS,
    )
    runner = web.ServerRunner(server, shutdown_timeout=_GRACE_SECONDS)
    try:
        await runner.setup()
        await web.SockSite(runner, socket.socket(fileno=descriptor)).start()
        await asyncio.to_thread(sys.stdin.read)
    finally:
        forwarder.stopping = True
        await runner.cleanup()
        await forwarder.close()
        reporter.close()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
