"""One copy of each distinct message and tool set. A log repeats them in every turn, so they would fill the memory."""

import marshal
from collections.abc import Iterable, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

from msgspec import msgpack
from msgspec.structs import replace
from xxhash import xxh3_128_digest

from engine.text.chat import Chat
from inspector.logs.request import Request


class ChatParts(NamedTuple):
    """The distinct messages and tool sets of some requests. Once they are shared, nobody may change them."""

    distinct: Sequence[Any]
    # Of each. They are the same in every process.
    digests: Sequence[bytes]
    # For each chat's messages and then its tools, their places in `distinct`.
    places: Sequence[int]

    @staticmethod
    def of(requests: Iterable[Request]) -> "ChatParts":
        parts: list[Any] = []
        for request in requests:
            if isinstance(chat := request.prompt, Chat):
                parts += chat.messages
                parts.append(chat.tools)
        # The turns of a transcript have their messages as one object already.
        by_identity = dict(zip(map(id, parts), parts, strict=True))
        digests = _digests(list(by_identity.values()))
        by_digest = dict(zip(digests, by_identity.values(), strict=True))
        place_of = dict(zip(by_identity, map(dict(zip(by_digest, count())).__getitem__, digests), strict=True))
        return ChatParts(list(by_digest.values()), list(by_digest), list(map(place_of.__getitem__, map(id, parts))))

    def put_into(self, requests: list[Request]) -> list[Request]:
        """The requests that it was made of, with equal parts as one object."""
        parts, shared = map(self.distinct.__getitem__, self.places), requests.copy()
        for at, request in enumerate(requests) if self.places else ():
            if isinstance(chat := request.prompt, Chat):
                messages = tuple(islice(parts, len(chat.messages)))
                shared[at] = replace(request, prompt=replace(chat, messages=messages, tools=next(parts)))
        return shared


def _digests(values: list[Any]) -> list[bytes]:
    """Unlike `==`, these tell key orders apart, and 1 from true."""
    try:
        return list(map(xxh3_128_digest, map(msgpack.Encoder().encode, values)))
    except (UnicodeEncodeError, OverflowError):
        # Half a character, or a number of over 64 bits. marshal takes those too, and three times as long.
        return [xxh3_128_digest(marshal.dumps(value, 2)) for value in values]
