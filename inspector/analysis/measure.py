"""Sends requests to a real server, one at a time and from a cold cache, and keeps what it answers."""

import json
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import urllib3
from msgspec.structs import replace

from engine.errors import UserError
from engine.text.chat import Chat
from inspector.logs.fields import at_path, canonical
from inspector.logs.formats.content import text_part
from inspector.logs.formats.metadata import REPLY_KEYS, TIMES
from inspector.logs.request import CACHE_CLEARED, PROXY_LOG, Request, Text, Tokens
from inspector.patching.dialects import CHAT
from inspector.patching.fixed_log import Patcher
from inspector.patching.paths import get, put
from inspector.patching.records import Logged
from inspector.prompts.tokenized import MEASURE_SALT

Json = dict[str, Any]

# What a flat record has beside its request, and the fields that would ask for more than one whole token.
_NOT_SENT = {*TIMES, *REPLY_KEYS, "duration_ms", "ttft_ms", "session_id", "url", PROXY_LOG, CACHE_CLEARED, "lora_name"}
_NOT_SENT |= {"max_tokens", "max_completion_tokens", "min_tokens", "n", "best_of", "stream", "stream_options"}
_COMPLETIONS = "/v1/completions"
_NO_SUCH_ROUTE = (404, 405, 501)
_REPLY_SECONDS = 600
# Room in the context for the reply, the fresh prefix, and the few tokens that a fix may add.
SPARE_TOKENS = 24
# This many fresh ids stand before a prompt of ids. Every vocabulary has them, and none as special tokens.
_FRESH_IDS, _ID_RANGE = 4, range(300, 1000)


@dataclass(frozen=True)
class Target:
    root: str
    # The model names that it answers to.
    names: Sequence[str]
    takes_salts: bool
    api_key: str | None = None


class Call(NamedTuple):
    route: str
    body: Json


def cold_calls(
    requests: Sequence[tuple[Request, Request]], records: Mapping[int, Logged], patcher: Patcher, target: Target
) -> Iterator[list[Call]]:
    """They share with each other what they did, and with no earlier request. Each asks for one token.

    A request comes as logged and as it is to be sent. Its last call is a plain one, for a server that lacks its route.
    """
    fresh, ids = secrets.token_hex(6), tuple(secrets.choice(_ID_RANGE) for _ in range(_FRESH_IDS))
    for logged, request in requests:
        salted = replace(request, salt=f"{MEASURE_SALT}{fresh}{request.salt or ''}", salt_without_key=None)
        cold = salted if target.takes_salts else _prefixed(request, f"{fresh}\n", ids)
        own = patcher.fixed(records.get(logged.index), logged, cold)
        plain = patcher.plain(replace(cold, output=None, server_ids=None, hosted=None))
        yield [_call(one, cold, target) for one in (own, plain) if one and one.dialect.route]


def takes_salt(record: Logged) -> bool:
    """A server may ignore `cache_salt` on a route that is not OpenAI's chat or completions."""
    return record.dialect.route in (CHAT.route, None)


def _call(record: Logged, request: Request, target: Target) -> Call:
    named, dialect = request.adapter or request.model, record.dialect
    body = {key: value for key, value in record.body.items() if canonical(key) not in _NOT_SENT}
    body |= {"model": named if named in target.names else next(iter(target.names), named), "stream": False}
    body = put(put(body, ["cache_salt"], request.salt), dialect.max_tokens[0], 1)
    if isinstance(prompt := request.prompt, Chat):
        return Call(str(dialect.route), body)
    given = {key: value for key, value in body.items() if key not in ("input_ids", "text", "input")}
    given["prompt"] = (
        prompt.text if isinstance(prompt, Text) else list(prompt.ids) if isinstance(prompt, Tokens) else ""
    )
    return Call(_COMPLETIONS, given | {"max_tokens": 1})


def has_api_shape(record: Logged) -> bool:
    """A data set's row may read as a chat, and be no body that a server takes."""
    return not isinstance(record.own.prompt, Chat) or get(record.body, record.dialect.messages[0]) is not None


def _prefixed(request: Request, text: str, ids: tuple[int, ...]) -> Request:
    match prompt := request.prompt:
        case Tokens():
            return replace(request, prompt=Tokens([*ids, *prompt.ids]))
        case Text():
            return replace(request, prompt=replace(prompt, text=text + prompt.text))
        case Chat():
            first, content = prompt.messages[0], prompt.messages[0].get("content") or ""
            content = text + content if isinstance(content, str) else [text_part(text), *content]
            return replace(
                request, prompt=replace(prompt, messages=({**first, "content": content}, *prompt.messages[1:]))
            )
    raise UserError("A hash trace has no text or ids to send. Pass a log of prompts.")


def exchanges(
    calls: Sequence[list[Call]], target: Target, missing: set[str], progress: Callable[[str], None]
) -> Iterator[Json]:
    """Records of a log. `missing` gathers the routes that the server lacks.

    A request that fails is an error, as two runs with different gaps would not compare.
    """
    headers = {"Content-Type": "application/json"} | (
        {"Authorization": f"Bearer {target.api_key}"} if target.api_key else {}
    )
    with urllib3.PoolManager(retries=False, timeout=urllib3.Timeout(connect=10, read=_REPLY_SECONDS)) as pool:
        for number, choices in enumerate(calls, 1):
            progress(f"Sending request {number:,} of {len(calls):,}")
            for route, body in (call for call in choices if call.route not in missing):
                payload, started = json.dumps(body).encode(), time.perf_counter()
                try:
                    answer = pool.request("POST", target.root + route, body=payload, headers=headers)
                    elapsed, reply = time.perf_counter() - started, answer.json() if answer.data[:1] == b"{" else {}
                except (urllib3.exceptions.HTTPError, ValueError) as error:
                    raise UserError(f"Request {number:,} of {len(calls):,} got no answer: {error}") from error
                if answer.status not in _NO_SUCH_ROUTE or route == choices[-1].route:
                    break
                missing.add(route)
            if answer.status != 200:
                said = str(at_path(reply, "error.message") or reply.get("message") or "")[:300]
                why = "Pass a valid --api-key." if answer.status in (401, 403) else said
                raise UserError(f"The server answered {answer.status} to request {number:,} of {len(calls):,}. {why}")
            # Its one token is left out, as it never gets KV.
            counts = {key: reply[key] for key in ("usage", "timings", "prompt_eval_count") if key in reply}
            yield {"url": route, "request": body, "response": counts, "ttft_ms": round(1000 * elapsed, 3)}
