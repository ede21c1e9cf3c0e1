"""A logged record with a fix made in its body, inside whatever wraps that."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace

from engine.errors import RequestError
from engine.text.chat import Chat
from inspector.logs import writer
from inspector.logs.envelopes.call import ModelCall
from inspector.logs.fields import Fields, canonical, mapping, unquoted
from inspector.logs.files.stream import Record
from inspector.logs.formats import frameworks, providers, replies, responses
from inspector.logs.formats.metadata import MODEL_IN_URL
from inspector.logs.formats.table import dialect_by_url, holds_prompt, read_record
from inspector.logs.request import Provider, Reply, Request
from inspector.patching.bodies import as_read, patched, reads_as
from inspector.patching.dialects import CHAT, DIALECTS, Dialect
from inspector.patching.paths import JsonPath, first_path, get, put
from inspector.patching.prompts import Sent
from inspector.predict.hosted.setup import HostedSetup
from inspector.predict.protocol import CacheSetup

_WRAPPERS = ("request", "request_body", "proxy_server_request", "body", "params")


class Logged(Struct, frozen=True):
    """A record that holds the body of one request."""

    record: Any
    # From the record to its body. With `--field`, or in a list of prompts, the prompt alone may stand there.
    path: JsonPath
    format: str
    # What the body reads as by itself.
    own: Request

    @property
    def dialect(self) -> Dialect:
        return DIALECTS.get(self.format, CHAT)

    @property
    def body(self) -> Fields:
        body: Fields = _as_body(get(self.record, self.path))
        return body

    def with_body(self, body: Fields) -> Any:
        was = unquoted(get(self.record, self.path))
        return put(self.record, self.path, body if isinstance(was, dict) else body.get("messages", body.get("prompt")))

    def share(self, sent: Sent, reply: object) -> None:
        """Adds its messages, tools and reply to those that other requests may take."""
        with unless_unwritable():
            if isinstance(self.own.prompt, Chat):
                sent.add_body(self.body, as_read(self.own))
            response = mapping(
                replies.whole(get(self.record, first_path(self.record, ["response"], ["response_body"])))
            )
            if isinstance(reply, Reply):
                items = self.dialect.reply(mapping(response.get("body")) or response)
                said = responses.convert(list(reply.items), "output", set()) if reply.items else [reply.message]
                for message, some in zip(said, self.dialect.split(items), strict=False):
                    sent.add_message({**message, "role": "assistant"}, some)

    def fixed(self, logged: Request, fixed: Request, others: Sent, provider: Provider | None, held: int) -> "Logged":
        """Raises ValueError if the body would not read as the fixed request."""
        provider = provider or logged.provider or providers.by_name(logged.model)
        body = patched(self.body, self.own, logged, fixed, others, provider, held=held)
        record = self.with_body(body)
        [again] = read_record(_as_body(get(record, self.path)), self.format, is_request=True)[1]
        if not reads_as(again, fixed, held):
            raise ValueError("The patched body reads as another prompt.")
        if fixed.model != logged.model and fixed.model:
            record = _with_model(record, self.path, fixed.model)
        return Logged(record, self.path, self.format, again)


@contextmanager
def unless_unwritable() -> Iterator[None]:
    """The readers take more shapes than the APIs do, and a body in one of those cannot be patched."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, StopIteration, RequestError):
        yield


def record_of(entry: Record | ModelCall) -> Any:
    """An export's call becomes a request with its response. Nothing else of the export is kept: it may hold keys."""
    if isinstance(entry, Record):
        return entry.value
    usage = entry.usage
    details = {"cached_tokens": usage.cached, "cache_write_tokens": usage.written}
    counts = {"prompt_tokens": usage.prompt, "completion_tokens": usage.output, "prompt_tokens_details": details}
    record = {**entry.facts, "request": entry.request, "response": entry.response, "usage": usage.prompt and counts}
    return {key: value for key, value in record.items() if value is not None}


def logged_in(entry: Record | ModelCall, field: str | None, number: int = 0, among: int = 1) -> Logged | None:
    """Of the record's request with that number. None where it has no body of its own, as in a transcript."""
    record, path = record_of(entry), list[str | int]()
    with unless_unwritable():
        if field:
            path += (int(step) if step.isdecimal() else step for step in re.findall(r"[^.\[\]$]+", field))
            path = [field] if field in record else path
            if canonical(str(path[-1])) in ("messages", "contents"):
                path.pop()
        name = entry.dialect if isinstance(entry, ModelCall) else None
        while not holds_prompt(held := mapping(get(record, path))) and (key := _wrapper(held)):
            name, path = name or dialect_by_url(held.get("url")), [*path, key]
        if among > 1:
            listed = path if isinstance(unquoted(get(record, path)), list) else [*path, "prompt"]
            path = [*listed, number]
        body = _as_body(get(record, path))
        found, [own] = read_record(body, None if name in ("plain", "openai") or among > 1 else name, is_request=True)
        # A tracer's or a framework's own form of a chat is no API's body.
        if found != "transcript" and not any(
            map(frameworks.is_framework_message, unquoted(body.get("messages")) or ())
        ):
            return Logged(record, path, found, own)
    return None


def provider_in(setup: CacheSetup, request: Request) -> Provider | None:
    """Whose marks it takes. None leaves that to its model's name."""
    return setup.rules_of(request).provider if isinstance(setup, HostedSetup) else None


def plain(request: Request, provider: Provider | None) -> Logged:
    """An OpenAI body that is made from the request alone, with its breakpoints and settings."""
    own = replace(request, hosted=None, with_header=None)
    made = Logged(writer.record(request), (), "openai" if isinstance(request.prompt, Chat) else "plain", own)
    if request.hosted:
        with unless_unwritable():
            return made.fixed(made.own, request, Sent(CHAT), provider, 0)
    return made


def _wrapper(record: Fields) -> str | None:
    return next((key for key in _WRAPPERS if isinstance(unquoted(record.get(key)), dict)), None)


def _as_body(value: Any) -> Any:
    value = unquoted(value)
    if isinstance(value, str | list):
        return {"messages" if isinstance(value, list) and isinstance(value[0], dict) else "prompt": value}
    return value


def _with_model(record: Any, path: JsonPath, model: str) -> Any:
    """Wherever the record names it: in the body, beside it, or in the URL."""

    def in_url(found: re.Match[str]) -> str:
        return found[0].replace(found[1] or found[2], quote(model, safe="" if "%" in found[0] else ":@"))

    for depth in range(len(path) + 1):
        for key in ("model", "model_id", "url"):
            if isinstance(named := get(record, here := [*path[:depth], key]), str):
                record = put(record, here, MODEL_IN_URL.sub(in_url, named) if key == "url" else model)
    return record
