"""Tokenizes a request block by block, in a hosted cache's order.

The providers' tokenizers are not public. Ours tells where prompts part and how large each block is beside the others.
Unless the user names another, it is the built-in one, so the answer is the same offline.
"""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from more_itertools import chunked
from msgspec.structs import replace

from engine.errors import RequestError
from engine.text.chat import Chat, checked_text
from inspector.logs.formats.content import text_part
from inspector.logs.request import HostedFields, Reply, Request, Skipped, Text
from inspector.predict.hosted.blocks import blocks_as_sent
from inspector.predict.hosted.rules import Rules
from inspector.prompts.encoder import Encoder
from inspector.prompts.tokenized import TokenizedRequest

if TYPE_CHECKING:
    from engine.text.tokenizer import Tokenizer

_BATCH = 64
_SERVER_CALL = re.compile(r'"type": "\w+_(tool_use|call)"')


def _as_hosted(request: Request) -> Request:
    """With its system prompt and tool changes as they were sent. Replies are left out, as they are not cached."""
    prompt, fields = request.prompt, request.hosted
    if fields and fields.unfolded and isinstance(prompt, Chat):
        prompt, fields = fields.unfolded, replace(fields, unfolded=None)
    if isinstance(prompt, Text):
        prompt = Chat(({"role": "user", "content": prompt.text},))
    elif isinstance(prompt, Chat) and fields and len(fields.system_parts) > 1:
        system = {**prompt.messages[0], "content": list(map(text_part, fields.system_parts))}
        prompt, fields = replace(prompt, messages=(system, *prompt.messages[1:])), replace(fields, system_parts=())
    if fields and fields.server_tools and fields.ran_server_tools is None:
        # A reply keeps the provider's own blocks as their JSON.
        ran = not isinstance(request.output, Reply) or _SERVER_CALL.search(repr(request.output.message))
        fields = replace(fields, ran_server_tools=bool(ran))
    unused = dict.fromkeys(("output", "server_ids", "with_header", "messages_api"))
    return replace(request, prompt=prompt, hosted=fields, **unused)


class HostedEncoder(Encoder):
    """A prompt's `parts` are its blocks."""

    runs_on_workers = False

    def __init__(self, plain: Encoder, rules_of: Callable[[Request], Rules] | None = None) -> None:
        super().__init__(plain.options)
        self._plain, self._rules_of = plain, rules_of
        # A block's ids are known while any prompt in memory has them, so a history is not tokenized again each turn.
        self._ids = WeakValueDictionary[tuple[str, str], "array[int]"]()

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from engine.text.pieces import PieceTokenizer

        return self._plain.tokenizer if self.options.names_tokenizer else PieceTokenizer()

    def load(self) -> None:
        if self.options.names_tokenizer:
            self._plain.load()

    def encode_all(self, requests: Iterable[Request]) -> Iterator[TokenizedRequest | Skipped]:
        for batch in chunked(map(_as_hosted, map(self._with_order, requests)), _BATCH):
            every = list(map(self._keys, batch))
            ids = {key: self._ids.get(key) for keys in every if isinstance(keys, list) for key in keys}
            new = [key for key, known in ids.items() if known is None]
            for key, pieces in zip(new, self._tokenized(list(map("".join, new))), strict=True):
                ids[key] = self._ids[key] = array("I", b"".join(pieces))
            for request, keys in zip(batch, every, strict=True):
                if isinstance(keys, Skipped):
                    yield keys
                    continue
                parts = tuple(filter(None, map(ids.__getitem__, keys)))
                yield TokenizedRequest(request, parts, sum(map(len, parts)), array("I"), request.model or "")

    def _with_order(self, request: Request) -> Request:
        if not (self._rules_of and self._rules_of(request).tools_after_system):
            return request
        return replace(request, hosted=replace(request.hosted or HostedFields(), tools_after_system=True))

    @staticmethod
    def _keys(request: Request) -> list[tuple[str, str]] | Skipped:
        try:
            if not isinstance(request.prompt, Chat):
                raise RequestError("A hosted API takes text, and this prompt is token ids or hashes.")
            if not (blocks := blocks_as_sent(request)):
                raise RequestError("The prompt has no text.")
            return [(checked_text(block.opening), checked_text(block.text)) for block in blocks]
        except RequestError as error:
            return Skipped(request.place, str(error), request.index)
