"""One copy of each distinct message and tool set. A log repeats them in every turn, so they would fill the memory."""

import marshal
from collections.abc import Iterable, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

from msgspec import msgpack
from msgspec.structs import replace
from xxhash import xxh3_128_digest

from engine.text.chat import Chat
from engine.text.memo import Recent
from engine.text.shared import shared
from inspector.logs.request import Request

# By digest, the messages and tool sets that were decoded before.
KnownParts = Recent[bytes, Any]
_ENCODE, _DECODE = msgpack.Encoder().encode, msgpack.Decoder().decode
# msgpack begins a map or a list with a higher byte, and marshal with a lower one.
_LEAST_OF_MSGPACK = 0x80


class ChatParts(NamedTuple):
    """The messages and tool sets of some requests."""

    # Each distinct one. Unlike `==`, these bytes tell key orders apart, and 1 from true.
    encoded: Sequence[bytes]
    # For each chat, the number of its messages; and for those and then its tools, their places in `encoded`.
    lengths: Sequence[int]
    places: Sequence[int]

    @staticmethod
    def of(requests: Iterable[Request]) -> "ChatParts":
        parts, lengths = list[Any](), []
        for request in requests:
            if isinstance(chat := request.prompt, Chat):
                parts += chat.messages
                parts.append(chat.tools)
                lengths.append(len(chat.messages))
        # Most turns have their history as the same objects already.
        by_identity = dict(zip(map(id, parts), parts, strict=True))
        try:
            encoded = list(map(_ENCODE, by_identity.values()))
        except (UnicodeEncodeError, OverflowError):
            encoded = list(map(_encoded, by_identity.values()))
        numbers = dict(zip(dict.fromkeys(encoded), count()))
        place_of = dict(zip(by_identity, map(numbers.__getitem__, encoded), strict=True))
        return ChatParts(list(numbers), lengths, list(map(place_of.__getitem__, map(id, parts))))

    def put_into(self, requests: list[Request], known: KnownParts | None = None) -> list[Request]:
        """The requests that it was made of, with equal parts as one object. Only those not `known` are decoded."""
        if not self.lengths:
            return requests
        by_digest = dict(zip(map(xxh3_128_digest, self.encoded), self.encoded, strict=True))
        known = known or KnownParts(None)
        distinct = known.get_or_make(list(by_digest), lambda new: map(_decoded, map(by_digest.__getitem__, new)))
        parts, lengths, filled = map(distinct.__getitem__, self.places), iter(self.lengths), requests.copy()
        for at, request in enumerate(requests):
            if isinstance(chat := request.prompt, Chat):
                messages = tuple(islice(parts, next(lengths)))
                filled[at] = replace(request, prompt=replace(chat, messages=messages, tools=next(parts)))
        return filled


def without_parts(request: Request) -> Request:
    chat = request.prompt
    return replace(request, prompt=replace(chat, messages=(), tools=())) if isinstance(chat, Chat) else request


def _encoded(part: Any) -> bytes:
    try:
        return _ENCODE(part)
    except (UnicodeEncodeError, OverflowError):
        # Half a character, or a number of over 64 bits. marshal takes those too, and three times as long.
        return marshal.dumps(dict(part) if isinstance(part, dict) else list(map(dict, part)), 2)


def _decoded(data: bytes) -> Any:
    part = _DECODE(data) if data[0] >= _LEAST_OF_MSGPACK else marshal.loads(data)
    return shared(part) if type(part) is dict else tuple(map(shared, part))
