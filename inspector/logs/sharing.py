"""One copy of each distinct message and tool set. A log repeats them in every turn, so they would fill the memory."""

import marshal
from collections.abc import Hashable, Iterable, Iterator
from hashlib import blake2b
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

    def of_all(self, requests: Iterable[Request]) -> list[Request]:
        """The same requests, with equal messages and tools as one object. Nobody may change those."""
        given = list(requests)
        self._first.count_uses(len(given))
        chats = [request.prompt for request in given if isinstance(request.prompt, Chat)]
        messages = self._earliest(list(chain.from_iterable(chat.messages for chat in chats)))
        tool_sets = self._earliest([chat.tools for chat in chats if chat.tools])
        for at, request in enumerate(given):
            if isinstance(chat := request.prompt, Chat):
                own, tools = tuple(islice(messages, len(chat.messages))), chat.tools and next(tool_sets)
                given[at] = replace(request, prompt=replace(chat, messages=own, tools=tools))
        return given

    def _earliest(self, values: list[Any]) -> Iterator[Any]:
        is_dicts = {dict}.issuperset(map(type, values))
        if is_dicts and _TEXT.issuperset(map(type, chain.from_iterable(map(dict.values, values)))):
            # Plain chats' messages are all flat, and this loop runs in C.
            return self._first.setdefault_all(list(map(tuple, map(chain, values, map(dict.values, values)))), values)
        # By identity first, as these requests often share their parts with each other already.
        distinct = {id(value): value for value in values}
        earliest = self._first.setdefault_all(list(map(_key, distinct.values())), distinct.values())
        return map(dict(zip(distinct, earliest, strict=True)).__getitem__, map(id, values))


def _key(value: Any) -> Hashable:
    if type(value) is dict and _TEXT.issuperset(map(type, value.values())):
        return (*value, *value.values())
    # Unlike `==`, these bytes tell key orders apart, and 1 from true. Nothing is ever loaded from them.
    return blake2b(marshal.dumps(value, 2), digest_size=16).digest()
