"""Finds a request's relatives and its application by the text they share, wherever in the prompt that is.

Each piece of text remembers the latest request that had it, so no request is compared with more than a few others.
"""

import json
from collections import Counter
from collections.abc import Hashable, Iterable
from itertools import takewhile

from engine.text.chat import Chat
from engine.text.memo import by_text
from inspector.diagnosis.document import RAW, SYSTEM_ROLES, Slot, pieces, slots
from inspector.diagnosis.excerpt import shared_start
from inspector.diagnosis.json_values import canonical
from inspector.diagnosis.windows import token_marks
from inspector.logs.request import Hashes, Prompt, Reply, Text, Tokens

_CANDIDATES = 4
# Shorter pieces, such as a closing tag, say nothing about who is related.
_LEAST_PIECE = 12
_LONG_SENTENCE = 120
# A raw prompt has no system message, so its opening stands for one.
_OPENING = 600
_ENOUGH_SHARED = 200
_NO_OPENING = {"no system prompt": 1}
# A mark of token ids stands for about eight of them, at four characters each.
_MARK_CHARS = 32


class Fingerprints:
    def __init__(self, memo_chars: int) -> None:
        self._marks_in = by_text(memo_chars)(_marks_of)
        self._tool_marks = by_text(memo_chars // 8)(_marks_of_tools)

    def of(self, prompt: Prompt, reply: Reply | Tokens | None = None) -> dict[str, int]:
        """Marks of its text, or of its ids if it has none, each with the length that it stands for."""
        if isinstance(prompt, Tokens) and prompt.text is None:
            return dict.fromkeys(token_marks(prompt.ids), _MARK_CHARS)
        marks = self._of_slots(slots(prompt, reply))
        if isinstance(prompt, Chat) and prompt.tools:
            marks |= self._tool_marks(json.dumps(prompt.tools))
        return marks

    def of_missed(self, prompt: Prompt, nearest: Prompt | None) -> dict[str, int]:
        """Without the start that it shares with the request that matched furthest, which says nothing of the rest."""
        if isinstance(prompt, Text) and isinstance(nearest, Text):
            last_line = prompt.text.rfind("\n", 0, shared_start(prompt.text, nearest.text)) + 1
            return self._marks_in(prompt.text[last_line:]) or self.of(prompt)
        if not (isinstance(prompt, Chat) and isinstance(nearest, Chat) and prompt.tools == nearest.tools):
            return self.of(prompt)
        own = slots(prompt)
        pairs = zip(own, slots(nearest), strict=False)
        same = sum(1 for _ in takewhile(lambda pair: pair[0].text == pair[1].text, pairs))
        return self._of_slots(own[same:]) or self.of(prompt)

    def of_reply(self, prompt: Prompt, reply: Reply | Tokens) -> dict[str, int]:
        return self._of_slots(slots(Chat(()), reply)) if isinstance(prompt, Chat) else {}

    def _of_slots(self, among: list[Slot]) -> dict[str, int]:
        marks: dict[str, int] = {}
        for slot in among:
            marks |= self._marks_in(slot.text)
        return marks


def _marks_of_tools(listed: str) -> dict[str, int]:
    return {key: len(key) for key in map(canonical, json.loads(listed))}


def _marks_of(text: str) -> dict[str, int]:
    marks: dict[str, int] = {}
    previous = ""
    for piece in pieces(text):
        key = piece.key
        if len(key) < _LEAST_PIECE:
            # With the pieces before it, a short one is as telling as any.
            key = (previous + key)[-2 * _LEAST_PIECE :]
        if len(key) >= _LEAST_PIECE:
            marks[key] = piece.size
        if piece.size >= _LONG_SENTENCE:
            # Its end stays when a value changes earlier in it.
            marks[key[-2 * _LEAST_PIECE :]] = _LEAST_PIECE
        previous = key
    return marks


class Relatives:
    def __init__(self) -> None:
        self._latest: dict[Hashable, dict[str, int]] = {}

    def candidates(self, partition: Hashable, text: dict[str, int]) -> list[int]:
        latest = self._latest.get(partition, {})
        votes: Counter[int] = Counter()
        for key in filter(latest.__contains__, text):
            votes[latest[key]] += text[key]
        return [request for request, _ in votes.most_common(_CANDIDATES)]

    def add(self, partition: Hashable, request: int, keys: Iterable[str]) -> None:
        self._latest.setdefault(partition, {}).update(dict.fromkeys(keys, request))

    def forget(self, before: int) -> None:
        kept = {name: {k: r for k, r in latest.items() if r >= before} for name, latest in self._latest.items()}
        self._latest = {name: latest for name, latest in kept.items() if latest}


class Applications:
    """Requests belong to one application when their system prompts are mostly the same."""

    def __init__(self) -> None:
        self._owner: dict[str, int] = {}
        self._latest: dict[str, int] = {}
        self.count = 0

    def forget(self, before: int) -> None:
        self._latest = {key: request for key, request in self._latest.items() if request >= before}
        self._owner = {key: self._owner[key] for key in self._latest}

    def assign(self, prompt: Prompt, request: int, known: int | None) -> int:
        opening = _opening(prompt)
        if known is None and len(opening) == 1:
            known = self._owner.get(min(opening))
        if known is None:
            votes: Counter[int] = Counter()
            for key in filter(self._owner.__contains__, opening):
                votes[self._owner[key]] += opening[key]
            best, shared = votes.most_common(1)[0] if votes else (0, 0)
            if shared >= min(sum(opening.values()) / 2, _ENOUGH_SHARED):
                known = best
            else:
                known, self.count = self.count, self.count + 1
        for key in opening:
            self._owner.setdefault(key, known)
            self._latest[key] = request
        return known


def _opening(prompt: Prompt) -> dict[str, int]:
    """Its marks, each with the length that it stands for."""
    if isinstance(prompt, Hashes):
        return _NO_OPENING
    if isinstance(prompt, Tokens) and prompt.text is None:
        return dict.fromkeys(token_marks(prompt.ids[: _OPENING // 4]), _MARK_CHARS) or _NO_OPENING
    every = slots(prompt)
    texts = [slot.text for slot in every if slot.role in SYSTEM_ROLES and slot.message <= 2]
    texts = texts or [slot.text[:_OPENING] for slot in every if slot.role == RAW]
    return {piece.key: len(piece.key) for text in texts for piece in pieces(text) if piece.key} or _NO_OPENING
