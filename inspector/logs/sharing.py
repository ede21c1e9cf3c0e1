"""One copy of each distinct message and tool set. A log repeats them in every turn, so they would fill the memory."""

import marshal
from collections.abc import Hashable, Iterable, Sequence
from hashlib import sha256
from itertools import chain, islice
from typing import Any

from msgspec.structs import replace

from engine.text.chat import Chat
from engine.text.memo import Recent
from inspector.logs.request import Request

_TEXT = frozenset({str})


class Sharing:
    def __init__(self, most_requests: int | None = None) -> None:
        """With `most_requests`, a message is forgotten once about that many requests in a row have come without it."""
        self._first = Recent[Hashable, Any](most_requests)

    def of_all(self, requests: Iterable[Request], digests: Sequence[bytes] | None = None) -> list[Request]:
        """The same requests, with equal messages and tools as one object. Nobody may change those.

        `digests` are what `digests_of` gave for them, perhaps in another process.
        """
        given = list(requests)
        self._first.count_uses(len(given))
        if not (parts := _parts(given)):
            return given
        distinct = _distinct(parts)
        earliest = self._first.setdefault_all(digests or _keys(distinct.values()), distinct.values())
        shared = map(dict(zip(distinct, earliest, strict=True)).__getitem__, map(id, parts))
        for at, request in enumerate(given):
            if isinstance(chat := request.prompt, Chat):
                messages = tuple(islice(shared, len(chat.messages)))
                given[at] = replace(request, prompt=replace(chat, messages=messages, tools=next(shared)))
        return given


def digests_of(requests: Iterable[Request]) -> list[bytes]:
    return list(map(_digest, _distinct(_parts(requests)).values()))


def _parts(requests: Iterable[Request]) -> list[Any]:
    """Each chat's messages, and then its tools."""
    chats = (request.prompt for request in requests if isinstance(request.prompt, Chat))
    return list(chain.from_iterable((*chat.messages, chat.tools) for chat in chats))


def _distinct(parts: list[Any]) -> dict[int, Any]:
    return dict(zip(map(id, parts), parts, strict=True))


def _keys(values: Iterable[Any]) -> list[Hashable]:
    """Most messages hold only text, which is quicker to compare than to digest."""
    return [
        (*value, *texts)
        if type(value) is dict and _TEXT.issuperset(map(type, texts := value.values()))
        else _digest(value)
        for value in values
    ]


def _digest(value: Any) -> bytes:
    # Unlike `==`, these bytes tell key orders apart, and 1 from true. Nothing is ever loaded from them.
    return sha256(marshal.dumps(value, 2)).digest()
