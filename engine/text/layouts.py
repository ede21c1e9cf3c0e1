"""What a chat template writes around the messages' texts, so that a plain chat need not be rendered each turn.

A layout holds for all chats with the same roles, tools and arguments. It cuts a chat's prompt into one piece for each
message, and a piece that an earlier turn had is not even put together again.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from operator import itemgetter
from threading import Lock
from typing import TYPE_CHECKING

from cachebox import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from engine.errors import RequestError, UserError
from engine.text.chat import Chat, checked_text, is_plain
from engine.text.framed import Frame, Framed
from engine.text.template import ChatTemplate
from engine.text.tracing import PLACEHOLDER, Conditions, TracingSandbox, Untraceable, check_intact, placeholder

if TYPE_CHECKING:
    from engine.text.segments import Segments

# A trace takes as long as several renders, so it waits until this many chats have had its shape.
_WORTH_A_TRACE = 16
_MOST_SHAPES = 512
# By whether a placeholder has kept the space at its start, and at its end.
_TRIMS: dict[tuple[bool, bool], Callable[[str], str]] = {
    (True, True): str,
    (True, False): str.rstrip,
    (False, True): str.lstrip,
    (False, False): str.strip,
}


class _Layout(Struct, frozen=True):
    # One for each message, and one for the end of the prompt.
    frames: Sequence[Frame]
    conditions: Conditions
    # Each format in which the template wrote the time, and what it wrote.
    dates: dict[str, str]


@dataclass(slots=True)
class _Shape:
    # They are known by their identity, so they must stay alive.
    tools: object
    chats: int = 0
    is_traced: bool = False
    layout: _Layout | None = None


class _Clock:
    """Stands in for the request's time in a trace."""

    def __init__(self, now: datetime) -> None:
        self._now, self.dates = now, dict[str, str]()

    def strftime(self, form: str) -> str:
        return self.dates.setdefault(form, self._now.strftime(form))


class Layouts:
    def __init__(self, template: ChatTemplate, segments: "Segments") -> None:
        self._template, self._segments = template, segments
        self._shapes: LRUCache[Hashable, _Shape] = LRUCache(_MOST_SHAPES)
        # Shapes share their equal frames, so that a message is known again in the next turn.
        self._frame = lru_cache(_MOST_SHAPES)(Frame)
        self._traced: tuple[ChatTemplate, TracingSandbox] | None = None
        # A dashboard tries fixes on a thread.
        self._lock = Lock()

    def framed(self, chat: Chat, now: datetime | None) -> Framed | None:
        """The prompt that the template would render. None if only a render can tell."""
        messages, arguments = chat.messages, repr(chat.template_kwargs) if chat.template_kwargs else ""
        if chat.continue_final_message or not all(map(is_plain, messages)):
            return None
        key = (*map(itemgetter("role"), messages), id(chat.tools), arguments, chat.add_generation_prompt)
        if (shape := self._shapes.get(key)) is None:
            shape = self._shapes[key] = _Shape(chat.tools)
        shape.chats += 1
        if shape.chats < _WORTH_A_TRACE:
            return None
        if not shape.is_traced:
            shape.is_traced, shape.layout = True, self._trace(chat, now or datetime.now())
        if (layout := shape.layout) is None:
            return None
        if layout.dates and any((now or datetime.now()).strftime(form) != was for form, was in layout.dates.items()):
            self._shapes[key] = _Shape(chat.tools)
            return None
        texts = [message["content"] for message in messages]
        if not layout.conditions.hold_for(texts):
            return None
        return Framed(list(zip(layout.frames, (*map(checked_text, texts), ""), strict=True)))

    def _trace(self, chat: Chat, now: datetime) -> _Layout | None:
        messages = tuple({**message, "content": placeholder(at)} for at, message in enumerate(chat.messages))
        try:
            with self._lock:
                template, sandbox = self._traced = self._traced or self._template.traced()
                sandbox.conditions = Conditions()
                check_intact(text := template.render(replace(chat, messages=messages), clock := _Clock(now)))
                checked_text(text)
                conditions = sandbox.conditions
        except (Untraceable, RequestError, UserError):
            return None
        pieces = PLACEHOLDER.split(text)
        (before, *between), numbers = pieces[::4], pieces[2::4]
        if numbers != list(map(str, range(len(messages)))):
            return None
        frames = []
        for start, end, following in zip(pieces[1::4], pieces[3::4], between, strict=True):
            if (cut := self._segments.first_cut(following)) is None:
                return None
            frames.append(self._frame(before, _TRIMS[bool(start), bool(end)], following[:cut]))
            before = following[cut:]
        return _Layout([*frames, self._frame(before, str, "")], conditions, clock.dates)
