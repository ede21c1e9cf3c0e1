"""Finds a request's relatives and its application by the text they share, wherever in the prompt that is.

A fingerprint is a short key for a piece of text. For each one we remember only the latest request that had it, so no
request is compared with more than a few others.
"""

import json
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import compress, filterfalse

from engine.text.chat import Chat, Message
from engine.text.memo import by_text
from inspector.diagnosis.document import SYSTEM_ROLES, keys_and_sizes, text_fields, texts_in
from inspector.diagnosis.excerpt import shared_items, shared_start
from inspector.diagnosis.json_values import canonical
from inspector.diagnosis.windows import token_fingerprints
from inspector.logs.request import Prompt, Reply, Text, Tokens

_CANDIDATES = 4
# Shorter pieces, such as a closing tag, say nothing about who is related.
_LEAST_PIECE = 12
_LONG_SENTENCE = 120
# A raw prompt has no system message, so its opening stands for one.
_OPENING = 600
_ENOUGH_SHARED = 200
# A shorter message, such as a greeting, does not tell one conversation from another.
_TELLING_END = 40
_NO_OPENING = {"no system prompt": 1}
# A fingerprint of token ids stands for about eight of them, at four characters each.
_WINDOW_CHARS = 32


class Fingerprints:
    def __init__(self, memo_chars: int) -> None:
        self._of_text = by_text(memo_chars)(_text_fingerprints)
        self._of_tools = by_text(memo_chars // 8)(_tool_fingerprints)

    def of(self, prompt: Prompt, reply: Reply | Tokens | None = None) -> dict[str, int]:
        """Fingerprints of its text, or of its ids if it has none, each with the length that it stands for."""
        if isinstance(prompt, Tokens) and prompt.text is None:
            return dict.fromkeys(token_fingerprints(prompt.ids), _WINDOW_CHARS)
        if not isinstance(prompt, Chat):
            return self._of_texts(field.text for field in text_fields(prompt))
        messages = [*prompt.messages, reply.message] if isinstance(reply, Reply) else prompt.messages
        fingerprints = self._of_texts(texts_in(messages))
        if prompt.tools:
            fingerprints |= self._of_tools(json.dumps(prompt.tools))
        return fingerprints

    def of_added(self, chat: Chat, known: int) -> dict[str, int]:
        """Of its first message, and of those after the first `known`."""
        return self._of_texts(texts_in((chat.messages[0], *chat.messages[known:])))

    def of_missed(self, prompt: Prompt, nearest: Prompt | None) -> dict[str, int]:
        """Of the text after the start that it shares with `nearest`. That start says nothing about the rest."""
        if isinstance(prompt, Text) and isinstance(nearest, Text):
            last_line = prompt.text.rfind("\n", 0, shared_start(prompt.text, nearest.text)) + 1
            return self._of_text(prompt.text[last_line:]) or self.of(prompt)
        if not (isinstance(prompt, Chat) and isinstance(nearest, Chat) and prompt.tools == nearest.tools):
            return self.of(prompt)
        texts = texts_in(prompt.messages)
        same = shared_items(texts, texts_in(nearest.messages))
        return self._of_texts(texts[same:]) or self.of(prompt)

    def of_reply(self, prompt: Prompt, reply: Reply | Tokens) -> dict[str, int]:
        if isinstance(prompt, Chat) and isinstance(reply, Reply):
            return self._of_texts(texts_in([reply.message]))
        return {}

    def _of_texts(self, texts: Iterable[str]) -> dict[str, int]:
        fingerprints: dict[str, int] = {}
        for text in texts:
            fingerprints |= self._of_text(text)
        return fingerprints


def _tool_fingerprints(listed: str) -> dict[str, int]:
    return {key: len(key) for key in map(canonical, json.loads(listed))}


def _text_fingerprints(text: str) -> dict[str, int]:
    fingerprints: dict[str, int] = {}
    previous = ""
    for key, size in keys_and_sizes(text):
        if len(key) < _LEAST_PIECE:
            # With the pieces before it, a short one is as telling as any.
            key = (previous + key)[-2 * _LEAST_PIECE :]
        if len(key) >= _LEAST_PIECE:
            fingerprints[key] = size
        if size >= _LONG_SENTENCE:
            # Its end stays when a value changes earlier in it.
            fingerprints[key[-2 * _LEAST_PIECE :]] = _LEAST_PIECE
        previous = key
    return fingerprints


class Relatives:
    def __init__(self) -> None:
        # By partition and key, the latest request that began a conversation with it, and the latest that added it.
        self._openings: dict[Hashable, dict[str, int]] = {}
        self._additions: dict[Hashable, dict[str, int]] = {}
        # By request, a later one that has all its text. So a turn need not fingerprint its history again.
        self._successors: dict[int, int] = {}
        self._waiting = deque[tuple[Hashable, int, Callable[[], Iterable[str]]]]()

    def share_in_no_opening(self, partition: Hashable, text: dict[str, int]) -> float:
        unknown = filterfalse(self._openings.get(partition, {}).__contains__, text)
        return sum(map(text.__getitem__, unknown)) / max(sum(text.values()), 1)

    def candidates(self, partition: Hashable, text: dict[str, int], *, only_openings: bool) -> list[int]:
        openings, additions = self._openings.get(partition, {}), {} if only_openings else self._added_to(partition)
        votes: dict[int, int] = {}
        for key, length in text.items():
            if key in openings or key in additions:
                request = max(openings.get(key, 0), additions.get(key, 0))
                request = request if only_openings else self._last_successor(request)
                votes[request] = votes.get(request, 0) + length
        return sorted(votes, key=votes.__getitem__, reverse=True)[:_CANDIDATES]

    def add_opening(self, partition: Hashable, request: int, keys: Iterable[str]) -> None:
        self._openings.setdefault(partition, {}).update(dict.fromkeys(keys, request))

    def add_later(
        self, partition: Hashable, request: int, keys: Callable[[], Iterable[str]], inherits: int | None = None
    ) -> None:
        """For what a turn or a reply adds. The request also takes over every key of the request `inherits`.

        The keys are made only when they are needed, which in most logs is never.
        """
        self._waiting.append((partition, request, keys))
        if inherits is not None:
            self._successors[inherits] = request

    def _added_to(self, wanted: Hashable) -> dict[str, int]:
        while self._waiting:
            partition, request, keys = self._waiting.popleft()
            latest = self._additions.setdefault(partition, {})
            latest.update({key: request for key in keys() if latest.get(key, 0) <= request})
        return self._additions.get(wanted, {})

    def has_successor(self, request: int) -> bool:
        return request in self._successors

    def forget(self, before: int) -> None:
        waiting, self._waiting = self._waiting, deque()
        for partition, request, keys in waiting:
            if (heir := request if request >= before else self._last_successor(request)) >= before:
                self._waiting.append((partition, heir, keys))
        for index in (self._openings, self._additions):
            for partition, latest in list(index.items()):
                for key in list(compress(latest, map(before.__gt__, latest.values()))):
                    if (successor := self._last_successor(latest[key])) < before:
                        del latest[key]
                    else:
                        latest[key] = successor
                if not latest:
                    del index[partition]
        self._successors = {request: successor for request, successor in self._successors.items() if request >= before}

    def _last_successor(self, request: int) -> int:
        last = request
        while last in self._successors:
            last = self._successors[last]
        while request != last:
            self._successors[request], request = last, self._successors[request]
        return last


class Histories:
    """Finds the turn before a chat without any fingerprint, where that turn's messages came back unchanged."""

    def __init__(self) -> None:
        # By how a chat ends, its request. None where several end so, as only fingerprints tell those apart.
        self._by_end: dict[Hashable, int | None] = {}
        self._added = deque[tuple[int, Hashable]]()

    def add(self, partition: Hashable, request: int, chat: Chat) -> None:
        if key := _end(partition, chat, len(chat.messages)):
            self._by_end[key] = None if key in self._by_end else request
            self._added.append((request, key))

    def before(self, partition: Hashable, chat: Chat) -> int | None:
        """The one request that ended just before its last answer. None if it has been sent already itself."""
        messages = chat.messages
        for at in reversed(range(len(messages))):
            if messages[at].get("role") == "assistant":
                is_resent = _end(partition, chat, len(messages)) in self._by_end
                return None if is_resent else self._by_end.get(_end(partition, chat, at))
        return None

    def forget(self, before: int) -> None:
        while self._added and self._added[0][0] < before:
            self._by_end.pop(self._added.popleft()[1], None)


def _end(partition: Hashable, chat: Chat, length: int) -> Hashable:
    content = chat.messages[length - 1].get("content") if length else None
    return (partition, length, content) if isinstance(content, str) and len(content) >= _TELLING_END else None


class Applications:
    """Requests belong to one application when their system prompts are mostly the same."""

    def __init__(self) -> None:
        self._owner: dict[str, int] = {}
        self._latest: dict[str, int] = {}
        # The system messages seen since the last `forget`, by their `id`. They need not be fingerprinted again.
        self._fresh: dict[tuple[int, ...], list[Message]] = {}
        # Of those, the ones that were put to a vote: its result, and their fingerprints.
        self._voted: dict[tuple[int, ...], tuple[int, dict[str, int]]] = {}
        # The lines of those messages. Where one line varies, the others need not be fingerprinted again.
        self._fresh_lines: set[str] = set()
        self.count = 0

    def forget(self, before: int) -> None:
        self._fresh.clear()
        self._fresh_lines.clear()
        self._voted.clear()
        self._latest = {key: request for key, request in self._latest.items() if request >= before}
        self._owner = {key: self._owner[key] for key in self._latest}

    def assign(self, prompt: Prompt, request: int, known: int | None) -> int:
        first = prompt.messages[:3] if isinstance(prompt, Chat) else ()
        system = [message for message in first if message.get("role") in SYSTEM_ROLES]
        identity = tuple(map(id, system))
        is_repeated = bool(system) and self._fresh.setdefault(identity, system) is not system
        if is_repeated and known is not None:
            return known
        if is_repeated and (voted := self._voted.get(identity)):
            self._latest.update(dict.fromkeys(voted[1], request))
            return voted[0]
        texts = "\n".join(texts_in(system)).split("\n") if system else []
        if known is not None and texts and not (texts := list(filterfalse(self._fresh_lines.__contains__, texts))):
            return known
        self._fresh_lines.update(texts)
        opening = _opening(prompt, texts)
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
        if is_repeated:
            self._voted[identity] = known, opening
        self._owner.update(dict.fromkeys(filterfalse(self._owner.__contains__, opening), known))
        self._latest.update(dict.fromkeys(opening, request))
        return known


def _opening(prompt: Prompt, system_texts: Sequence[str]) -> dict[str, int]:
    """Its fingerprints, each with the length that it stands for."""
    if isinstance(prompt, Tokens) and prompt.text is None:
        return dict.fromkeys(token_fingerprints(prompt.ids[: _OPENING // 4]), _WINDOW_CHARS) or _NO_OPENING
    texts = system_texts if isinstance(prompt, Chat) else [field.text[:_OPENING] for field in text_fields(prompt)]
    return {key: len(key) for text in texts for key, _ in keys_and_sizes(text) if key} or _NO_OPENING
