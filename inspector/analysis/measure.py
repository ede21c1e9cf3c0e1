"""Sends requests to a real server, one at a time and from a cold cache, and keeps what it answers."""

import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import urllib3
from msgspec.structs import replace

from engine.errors import UserError
from engine.text.chat import Chat
from inspector.logs import writer
from inspector.logs.fields import at_path
from inspector.logs.formats.content import text_part
from inspector.logs.request import Request, Text, Tokens

Json = dict[str, Any]

_OF_A_PROMPT = (
    *("messages", "prompt", "tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
    *("add_special_tokens", "cache_salt", "id_slot", "cache_prompt"),
)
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


def cold_bodies(requests: Sequence[Request], target: Target) -> list[Json]:
    """They share with each other what they did, and with no earlier request. Each asks for one token."""
    fresh, ids = secrets.token_hex(6), tuple(secrets.choice(_ID_RANGE) for _ in range(_FRESH_IDS))
    bodies = []
    for request in requests:
        salted = replace(request, salt=f"{fresh}{request.salt or ''}")
        record = writer.record(salted if target.takes_salts else _prefixed(request, f"{fresh}\n", ids))
        named = request.adapter or request.model
        body = {"model": named if named in target.names else next(iter(target.names), named), "max_tokens": 1}
        given = {"prompt": list(record["prompt_token_ids"])} if isinstance(request.prompt, Tokens) else {}
        bodies.append(body | given | {key: record[key] for key in _OF_A_PROMPT if key in record})
    return bodies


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


def exchanges(bodies: Sequence[Json], target: Target, progress: Callable[[str], None]) -> Iterator[Json]:
    """Records of a log. A request that fails is an error, as two runs with different gaps would not compare."""
    headers = {"Content-Type": "application/json"} | (
        {"Authorization": f"Bearer {target.api_key}"} if target.api_key else {}
    )
    with urllib3.PoolManager(retries=False, timeout=urllib3.Timeout(connect=10, read=_REPLY_SECONDS)) as pool:
        for number, body in enumerate(bodies, 1):
            progress(f"Sending request {number:,} of {len(bodies):,}")
            url, payload = (
                f"{target.root}/v1/{'chat/' if 'messages' in body else ''}completions",
                json.dumps(body).encode(),
            )
            started = time.perf_counter()
            try:
                answer = pool.request("POST", url, body=payload, headers=headers)
                elapsed, reply = time.perf_counter() - started, answer.json() if answer.data[:1] == b"{" else {}
            except (urllib3.exceptions.HTTPError, ValueError) as error:
                raise UserError(f"Request {number:,} of {len(bodies):,} got no answer: {error}") from error
            if answer.status != 200:
                said = str(at_path(reply, "error.message") or reply.get("message") or "")[:300]
                why = "Pass a valid --api-key." if answer.status in (401, 403) else said
                raise UserError(f"The server answered {answer.status} to request {number:,} of {len(bodies):,}. {why}")
            # Its one token is left out, as it never gets KV.
            counts = {key: reply[key] for key in ("usage", "timings") if key in reply}
            yield {"request": body, "response": counts, "ttft_ms": round(1000 * elapsed, 3)}
