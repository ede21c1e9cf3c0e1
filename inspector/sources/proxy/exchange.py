"""A request and its reply, as a record of the proxy's log."""

import contextlib
import io
import json
import time
from datetime import UTC, datetime
from typing import Any

import msgspec
import urllib3

from engine.errors import RequestError
from inspector.logs.formats import streamed
from inspector.logs.formats.table import holds_prompt, read_record
from inspector.logs.request import CACHE_CLEARED, PROXY_LOG
from inspector.logs.server_facts import SERVER, ServerFacts
from inspector.sources.proxy import aws_events
from inspector.sources.proxy.credentials import CredentialFilter
from inspector.sources.proxy.messages import Ending, RequestSeen, ResponseSeen

VERSION = 1
_LARGEST_DECODED = 256 << 20

Record = dict[str, Any]
_CANCELLED = {Ending.CLIENT_HUNG_UP: "The client hung up.", Ending.PROXY_STOPPED: "The proxy stopped."}


class Exchange:
    """The relay's thread fills it in as the reply comes, and the inspection reads it."""

    def __init__(self, seen: RequestSeen, index: int, credentials: CredentialFilter, *, after_clear: bool) -> None:
        """`index` is the number of its first prompt."""
        self.index, self._credentials = index, credentials
        self.seen_at = self._answered_at = time.monotonic()
        self.time = seen.time
        body = _body(seen, credentials)
        # Its record before the reply, and with it.
        self.request: Record = {
            PROXY_LOG: VERSION,
            "index": index,
            "timestamp": datetime.fromtimestamp(seen.time, UTC).isoformat(),
            "url": seen.path,
            **({CACHE_CLEARED: True} if after_clear else {}),
            **(
                {"unread_request": "Its body is no JSON object that we can read."}
                if body is None
                else {"request": body}
            ),
        }
        self.answered: Record | None = None
        self.cancelled = False
        # Known from the first bytes of a streamed reply.
        self.ttft_ms: float | None = None
        self.has_prompt = body is None or holds_prompt(body)
        self.asks_for_ids = bool(body and body.get("return_token_ids"))
        self.may_continue = bool(body and ("input" in body or "thread" in body))
        self.num_prompts = 1
        # The completions API takes a list of prompts.
        if body and isinstance(body.get("prompt"), list):
            with contextlib.suppress(RequestError):
                self.num_prompts = len(read_record(self.request, None)[1])

    @property
    def refusal(self) -> str | None:
        """Why it reached no cache."""
        return self.answered.get("unserved") if self.answered else None

    @property
    def since_answer(self) -> float:
        return time.monotonic() - self._answered_at

    def answer(self, seen: ResponseSeen, server: ServerFacts | None = None) -> Record:
        self._answered_at = time.monotonic()
        self.cancelled = seen.ending in _CANCELLED
        ended = {"http_status": seen.status or None, "duration_ms": round((seen.time - self.time) * 1000, 3)}
        facts = {SERVER: msgspec.to_builtins(server)} if server else {}
        self.answered = self.request | ended | _reply(seen, self._credentials) | facts
        return self.answered


def _body(seen: RequestSeen, credentials: CredentialFilter) -> Record | None:
    try:
        body = json.loads(_decoded(seen.body, seen.encoding))
        return credentials.body(body) if isinstance(body, dict) else None
    except (ValueError, RecursionError):
        return None


def _reply(seen: ResponseSeen, credentials: CredentialFilter) -> Record:
    if seen.status >= 300:
        # Not its body: an error can quote the key that it refuses.
        return {"unserved": f"The server answered {seen.status}."}
    record: Record = {}
    if seen.ending is not Ending.WHOLE:
        reached_server = seen.status or seen.ending in _CANCELLED
        record["broke_off" if reached_server else "unserved"] = _CANCELLED.get(seen.ending, seen.failure)
    if seen.ttft_ms is not None:
        record["ttft_ms"] = round(seen.ttft_ms, 2)
    try:
        body = _decoded(seen.body, seen.encoding)
        if aws_events.starts_frame(body):
            reply: object = list(aws_events.events_in(body))
        else:
            text = body.decode(errors="replace")
            reply = json.loads(text) if seen.ttft_ms is None else list(streamed.events_in(text))
        # Gemini streams one array of chunks, unless it is asked for events.
        reply = credentials.body(streamed.assemble(reply) if isinstance(reply, list) else reply)
    except (ValueError, RecursionError):
        return {**record, "unread_reply": "It was cut off, or is in no shape or encoding that we can read."}
    if isinstance(reply, dict) and reply.pop("error", None):
        record["broke_off"] = "The server sent an error."
    return {**record, "response": reply} if isinstance(reply, dict) and reply else record


def _decoded(body: bytes, encoding: str) -> bytes:
    try:
        reply = urllib3.HTTPResponse(io.BytesIO(body), {"Content-Encoding": encoding}, preload_content=False)
        return reply.read(_LARGEST_DECODED)
    except urllib3.exceptions.HTTPError as error:
        raise ValueError(f"It is not valid {encoding}.") from error
