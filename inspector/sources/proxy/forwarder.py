"""The process that passes requests through. It does nothing else, so inspection cannot delay or fail one.

It gets its routes from its parent, reports on standard output, and ends when its standard input closes.
"""

import asyncio
import errno
import itertools
import logging
import os
import queue
import re
import socket
import sys
import threading
import time
import urllib.request
from collections.abc import AsyncIterator
from functools import lru_cache, partial

import aiohttp
import msgspec
from aiohttp import http_writer, web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from inspector.sources.attach.address import is_loopback
from inspector.sources.proxy import signing
from inspector.sources.proxy.messages import (
    CacheReset,
    Ending,
    Message,
    Notice,
    RequestAccepted,
    RequestNotSeen,
    RequestSeen,
    ResponseSeen,
    is_model_call,
    logged_url,
)
from inspector.sources.proxy.routes import BEDROCK, Route

_ASKS_FOR_STREAM = re.compile(rb'"stream"\s*:\s*true')
_RESETS = ("/reset_prefix_cache", "/flush_cache")
_STREAMS = ("text/event-stream", "application/x-ndjson", "application/vnd.amazon.eventstream")
_OUT_OF_FILES = "The proxy has as many connections open as the system allows. Raise `ulimit -n`, and start it again."
_OR_CAPTURE = "In Python, `inspector.capture()` sees such calls with no proxy."
_NO_REGION = f"The proxy cannot tell this Bedrock call's region. Set AWS_REGION. {_OR_CAPTURE}"
_NO_HTTP2 = (
    "A client spoke HTTP/2, which the proxy does not. AWS's SDK for Node does so to Bedrock, unless its "
    "`requestHandler` is a `NodeHttpHandler`."
)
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
        self._notices: set[str] = set()
        self._thread = threading.Thread(target=self._write)
        self._thread.start()

    @property
    def has_room(self) -> bool:
        return self._put_bytes - self._sent_bytes < _BACKLOG_BYTES

    def put(self, message: Message) -> None:
        self._put_bytes += len(getattr(message, "body", b""))
        self._queue.put(message)

    def warn_once(self, text: str) -> None:
        if text not in self._notices:
            self._notices.add(text)
            self.put(Notice(text))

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
    def __init__(self, reporter: _Reporter) -> None:
        self._reporter = reporter
        self._client = _client(aiohttp.TCPConnector(limit=0, keepalive_timeout=2))
        self._single_use = _client(aiohttp.TCPConnector(limit=0, force_close=True))
        self._exchanges = itertools.count(1)
        self.stopping = False

    async def close(self) -> None:
        await self._client.close()
        await self._single_use.close()

    def _client_for(self, url: URL, body: object) -> aiohttp.ClientSession:
        """llama-server closes a connection after a stream, unannounced, which would fail the next request on it.

        Without TLS a new connection costs next to nothing.
        """
        streams = isinstance(body, bytes) and _ASKS_FOR_STREAM.search(body)
        return self._single_use if streams and url.scheme == "http" else self._client

    async def handle(self, route: Route, request: web.BaseRequest) -> web.StreamResponse:
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        authorization, target = request.headers.get("Authorization", ""), request.rel_url.raw_path_qs
        is_signed = authorization.startswith(signing.ALGORITHM)
        if not (address := route.url(target, signing.signed_region(authorization))):
            return self._refusal(400, _NO_REGION)
        url, headers = URL(address, encoded=True), _passed(request.headers)
        if route.upstream == BEDROCK and not is_signed:
            self._reporter.warn_once(f"A Bedrock call with an API key names no region, so it goes to {route.region}.")
        if request.headers.get("Upgrade", "").lower() == "websocket":
            self._reporter.warn_once("A client asked for a WebSocket, which the proxy does not pass.")
        # A slash in a model's ARN stays escaped.
        path = logged_url(address) if route.has_whole_path else request.rel_url.path_safe
        body, exchange = await self._read(request, path, is_signed)
        started, status, encoding, copy, ttft_ms = time.monotonic(), 0, "", bytearray(), None
        ending, failure = Ending.CLIENT_HUNG_UP, ""
        response: web.StreamResponse | None = None
        try:
            unsigned = ""
            try:
                if is_signed:
                    headers["Authorization"] = await asyncio.to_thread(
                        signing.signed_anew, request.method, target, request.headers, body or b"", url
                    )
            except signing.CannotSign as reason:
                # It is still passed on, as a mock or a gateway may not check the signature.
                unsigned = f"The proxy could not sign this AWS request anew for its host, as {reason}. {_OR_CAPTURE}"
            async with self._client_for(url, body).request(
                request.method, url, headers=headers, data=body, allow_redirects=False, proxy=_http_proxy(url.origin())
            ) as answer:
                status, encoding = answer.status, _as_utf8(answer.headers.get("Content-Encoding", ""))
                if unsigned and status in (401, 403):
                    return self._refusal(status, unsigned)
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

    def _refusal(self, status: int, message: str) -> web.Response:
        """In the shape of AWS's errors, so that its SDKs show the message."""
        self._reporter.warn_once(message)
        return web.json_response({"message": message}, status=status, headers={"x-amzn-ErrorType": "ProxyException"})

    async def _read(
        self, request: web.BaseRequest, path: str, is_signed: bool
    ) -> tuple[bytes | AsyncIterator[bytes] | None, int]:
        """The body to send on; and the exchange's number, or 0 if it is not inspected. `path` is for the log."""
        if not request.body_exists:
            return None, 0
        body = bytearray()
        inspected = request.method == "POST" and is_model_call(request.path)
        while (inspected or is_signed) and len(body) <= _LARGEST_COPY and (chunk := await request.content.readany()):
            body += chunk
        if inspected and len(body) <= _LARGEST_COPY and self._reporter.has_room:
            exchange, whole = next(self._exchanges), bytes(body)
            self._reporter.put(
                RequestSeen(
                    exchange,
                    # Only now, so that the times are in the order of the messages.
                    time.time(),
                    _as_utf8(path),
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

        return bytes(body) if is_signed and len(body) <= _LARGEST_COPY else rest(), 0


@lru_cache
def _http_proxy(upstream: URL) -> str | None:
    """From HTTP_PROXY and its like. aiohttp's own `trust_env` would also add passwords from .netrc to requests."""
    host = upstream.host or ""
    if is_loopback(host) or urllib.request.proxy_bypass(host):
        return None
    proxies = urllib.request.getproxies()
    for_all = proxies.get("all", "")
    return proxies.get(upstream.scheme) or (for_all if for_all.startswith("http") else None)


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


async def main() -> None:
    routes, reporter = msgspec.json.decode(sys.stdin.readline(), type=list[Route]), _Reporter()
    # aiohttp has no setting for this, and nothing else in this process uses it.
    http_writer._serialize_headers = _serialize_headers

    def notice_http2(record: logging.LogRecord) -> bool:
        if record.exc_info and "PRI" in str(record.exc_info[1]):
            reporter.warn_once(_NO_HTTP2)
        return False

    # Such a request reaches no handler, and only aiohttp's log tells of it.
    logger = logging.Logger("forwarder")
    logger.addFilter(notice_http2)
    forwarder, runners = Forwarder(reporter), []
    try:
        for route in routes:
            server = web.Server(
                partial(forwarder.handle, route),
                handler_cancellation=True,
                access_log=None,
                logger=logger,
                auto_decompress=False,
                max_line_size=_LONGEST_LINE,
                max_field_size=_LONGEST_LINE,
                max_headers=_MOST_HEADERS,
            )
            runners.append(runner := web.ServerRunner(server, shutdown_timeout=_GRACE_SECONDS))
            await runner.setup()
            await web.SockSite(runner, socket.socket(fileno=route.descriptor)).start()
        await asyncio.to_thread(sys.stdin.read)
    finally:
        forwarder.stopping = True
        await asyncio.gather(*(runner.cleanup() for runner in runners))
        await forwarder.close()
        reporter.close()


if __name__ == "__main__":
    asyncio.run(main())
