"""Tokenizes a request block by block, in a hosted cache's order.

The providers' tokenizers are not public. Ours tells where prompts part and how large each block is beside the others.
"""

import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec.structs import replace

from engine.errors import RequestError
from engine.text.chat import Chat, checked_text
from inspector.logs.formats.content import text_part
from inspector.logs.request import Reply, Request, Skipped, Text
from inspector.predict.hosted.blocks import Block, blocks_of
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.prompts.tokenized import TokenizedRequest

_BATCH = 64
_SERVER_CALL = re.compile(r'"type": "\w+_(tool_use|call)"')


def as_hosted(request: Request) -> Request:
    """With its system prompt in the blocks that it was sent in. Replies are left out, as they are not cached."""
    prompt = request.prompt
    if isinstance(prompt, Text):
        prompt = Chat(({"role": "user", "content": prompt.text},))
    elif isinstance(prompt, Chat) and request.hosted and len(parts := request.hosted.system_parts) > 1:
        system = {**prompt.messages[0], "content": list(map(text_part, parts))}
        prompt = replace(prompt, messages=(system, *prompt.messages[1:]))
    if request.hosted and request.hosted.server_tools:
        # A reply keeps the provider's own blocks as their JSON.
        ran = not isinstance(request.output, Reply) or _SERVER_CALL.search(repr(request.output.message))
        request = replace(request, hosted=replace(request.hosted, ran_server_tools=bool(ran)))
    return replace(request, prompt=prompt, output=None, server_ids=None, with_header=None, messages_api=None)


class HostedEncoder(Encoder):
    """A prompt's `parts` are its blocks."""

    def __init__(self, options: TextOptions) -> None:
        super().__init__(options)
        self._ids: dict[tuple[str, str], array[int]] = {}

    def encode_all(self, requests: Iterable[Request]) -> Iterator[TokenizedRequest | Skipped]:
        pending = iter(requests)
        while batch := list(islice(pending, _BATCH)):
            every = list(map(self._keys, batch))
            new = list({key: None for keys in every if isinstance(keys, list) for key in keys if key not in self._ids})
            for key, parts in zip(new, self._tokenized(list(map("".join, new))), strict=True):
                self._ids[key] = array("I", b"".join(parts))
            for request, keys in zip(batch, every, strict=True):
                if isinstance(keys, Skipped):
                    yield keys
                    continue
                parts = tuple(map(self._ids.__getitem__, keys))
                yield TokenizedRequest(request, parts, sum(map(len, parts)), array("I"), request.model or "")

    @staticmethod
    def _keys(request: Request) -> list[tuple[str, str]] | Skipped:
        try:
            if not isinstance(request.prompt, Chat):
                raise RequestError("A hosted API takes text, and this prompt is token ids or hashes.")
            blocks: list[Block] = blocks_of(request.prompt)
            if not blocks:
                raise RequestError("The prompt has no text.")
            return [(checked_text(block.opening), checked_text(block.text)) for block in blocks]
        except RequestError as error:
            return Skipped(request.place, str(error), request.index)
