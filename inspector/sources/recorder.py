"""Writes a recording. The format is described in docs/recordings.md."""

import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from engine import events as ev
from engine.cache.keys import pack
from engine.codec import encode_batch
from engine.errors import UserError
from engine.text.chat import Chat
from inspector.logs.request import LOGGED_AT, Request
from inspector.logs.writer import line, record, reply
from inspector.prompts.encoder import Encoder
from inspector.prompts.tokenized import TokenizedRequest
from inspector.runtime import private_file
from inspector.view.watched_cache import WatchedCache

FORMAT = "prefix-inspect recording"
VERSION = 1


class Answer(msgspec.Struct, frozen=True):
    """A request whose reply came after its `prompt` record was written."""

    prompt: TokenizedRequest


class StartOver(msgspec.Struct, frozen=True):
    """All before it is void, as the requests come again on another cache."""


Recordable = ev.Batch | TokenizedRequest | Answer | StartOver | str | None
# What a request knows that a line of a log does not keep.
EXTRA_FIELDS = (
    *("hosted", "provider", "served_by", "tier", "extra_passes", "release", "thread", "events", "caveats"),
    *("reported_prompt_tokens", "reported_cached_tokens", "reported_written_tokens", "reported_long_tokens"),
    *("other_fields", "server"),
)


class Recorder:
    def __init__(self, name: str) -> None:
        self.name = name
        self._file = private_file.create(name)
        self._has_tokenizer = False
        try:
            self._put({"format": FORMAT, "version": VERSION, "indexed": True})
        except OSError as error:
            self.close()
            raise UserError(f"Cannot write {name}: {error.strerror}.") from error

    def write(self, watched: WatchedCache, stream: int, what: Recordable) -> None:
        if watched.decodes and watched.plain_encoder.loaded and not self._has_tokenizer:
            self._has_tokenizer = True
            self._put(_tokenizer(watched.plain_encoder))
        fields: dict[str, Any] = {"stream": stream, "pool": watched.id.name, "is_replica": watched.id.is_replica}
        if isinstance(what, TokenizedRequest):
            self._put({"type": "prompt", **fields, **_prompt(what)})
        elif isinstance(what, Answer):
            prompt = what.prompt
            answer = {"request": prompt.index, "record": line(reply(prompt.request)), "output": pack(prompt.output_ids)}
            self._put({"type": "reply", **fields, **answer, "extra": _extra(prompt.request)})
        elif isinstance(what, StartOver):
            self._put({"type": "start_over", **fields})
        elif isinstance(what, str):
            self._put({"type": "notice", **fields, "text": what.encode(errors="backslashreplace").decode()})
        else:
            self._put({"type": "batch", **fields, "tally": asdict(watched.stats), "batch": what and encode_batch(what)})

    def close(self) -> None:
        private_file.close(self._file)

    def _put(self, fields: dict[str, Any]) -> None:
        # At once, so that a kill costs at most the record that it cuts.
        self._file.write(msgspec.msgpack.encode(fields))
        self._file.flush()


def _tokenizer(encoder: Encoder) -> dict[str, Any]:
    """With it, a recording shows its text on a machine that has never had the model."""
    spec, options = encoder.tokenizer.spec, encoder.options
    if options.chat_template:
        spec = replace(spec, chat_templates={"default": Path(options.chat_template).read_text(encoding="utf-8-sig")})
    return {
        "type": "tokenizer",
        "name": encoder.tokenizer.name,
        "named": bool(options.names_tokenizer or options.chat_template),
        "stands_in": encoder.templates.uses_fallback_template,
        "spec": zlib.compress(msgspec.msgpack.encode(spec), 1),
    }


def _prompt(prompt: TokenizedRequest) -> dict[str, Any]:
    return {
        "request": prompt.index,
        "record": line(record(prompt.request)),
        "place": [prompt.request.place.file.encode(errors="replace").decode(), prompt.request.place.line],
        "model": prompt.model,
        "tokens": pack(prompt.ids),
        "output": pack(prompt.output_ids),
        "length": prompt.num_tokens,
        "tokens_per_id": prompt.tokens_per_id,
        "fix_of": prompt.request.fix_of,
        "reported_cached_tokens": prompt.request.reported_cached_tokens,
        "extra": _extra(prompt.request),
    }


def _extra(request: Request) -> bytes:
    messages = request.prompt.messages if isinstance(request.prompt, Chat) else ()
    known = {name: value for name in EXTRA_FIELDS if (value := getattr(request, name)) not in (None, (), {})}
    return line(msgspec.to_builtins(known) | {LOGGED_AT: [message.get(LOGGED_AT) for message in messages]})
