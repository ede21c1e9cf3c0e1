"""One copy of each distinct message and tool set. A log repeats them in every turn, so they would fill the memory."""

import marshal
from collections.abc import Hashable, Iterable
from hashlib import blake2b
from itertools import compress, count
from operator import not_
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
        # By identity, as these requests often share their parts with each other already. The list keeps them alive.
        given, known, first = list(requests), dict[int, Any](), self._first.setdefault
        self._first.count_uses(len(given))
        shared = []
        for request in given:
            if isinstance(chat := request.prompt, Chat):
                messages = list(map(known.get, map(id, chat.messages)))
                for at in compress(count(), map(not_, messages)):
                    message = chat.messages[at]
                    is_flat = _TEXT.issuperset(map(type, message.values()))
                    earliest = first((*message, *message.values()), message) if is_flat else self._nested(message)
                    messages[at] = known[id(message)] = earliest
                if tools := chat.tools:
                    tools = known.get(id(tools)) or known.setdefault(id(tools), self._nested(tools))
                request = replace(request, prompt=replace(chat, messages=tuple(messages), tools=tools))
            shared.append(request)
        return shared

    def _nested(self, value: Any) -> Any:
        # Unlike `==`, these bytes tell key orders apart, and 1 from true. Nothing is ever loaded from them.
        return self._first.setdefault(blake2b(marshal.dumps(value, 2), digest_size=16).digest(), value)
