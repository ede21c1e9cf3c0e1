"""One call that a client of this process makes. It becomes the record that the proxy would have logged."""

import json
import time
from urllib.parse import urlsplit

from inspector.logs.formats.table import holds_prompt
from inspector.sources.proxy.credentials import CredentialFilter
from inspector.sources.proxy.exchange import Exchange, Record
from inspector.sources.proxy.messages import Ending, RequestSeen, ResponseSeen, is_model_call, logged_url


class Call:
    def __init__(self, url: str, encoding: str, body: bytes, credentials: CredentialFilter) -> None:
        seen = RequestSeen(0, time.time(), logged_url(url), encoding, body)
        self._exchange = Exchange(seen, 0, credentials, after_clear=False)
        self._status, self._is_stream, self._ended = 0, False, seen.time
        self._first_chunk: float | None = None
        self._chunks: list[bytes] = []

    @staticmethod
    def of(method: str, url: str, encoding: str, body: object, credentials: CredentialFilter) -> "Call | None":
        """None for any other request, such as one to a chat service's `/messages`."""
        if method.upper() != "POST" or not is_model_call(urlsplit(url).path) or not isinstance(body, str | bytes):
            return None
        call = Call(url, encoding, body.encode(errors="surrogatepass") if isinstance(body, str) else body, credentials)
        return call if holds_prompt(call._exchange.request.get("request")) else None

    def answered(self, status: int, content_type: str = "") -> None:
        self._status, self._ended = status, time.time()
        self._is_stream = "event-stream" in content_type or "ndjson" in content_type

    def add(self, chunk: object) -> None:
        """A piece of the reply as its client reads it: decompressed bytes, or an event that is already parsed."""
        if isinstance(chunk, dict):
            self._is_stream, chunk = True, json.dumps(chunk, default=repr) + "\n"
        if chunk and isinstance(chunk, str | bytes):
            self._chunks.append(chunk.encode(errors="replace") if isinstance(chunk, str) else chunk)
            self._ended = time.time()
            self._first_chunk = self._first_chunk or self._ended

    def record(self) -> Record:
        """With as much of the reply as the client has read."""
        started = self._exchange.time
        ttft_ms = 1000 * ((self._first_chunk or self._ended) - started) if self._is_stream else None
        ending = Ending.WHOLE if self._status else Ending.UPSTREAM_FAILED
        reply = ResponseSeen(
            0, self._ended, self._status, "", b"".join(self._chunks), ttft_ms, ending, "It got no answer."
        )
        return {key: value for key, value in self._exchange.answer(reply).items() if key != "index"}
