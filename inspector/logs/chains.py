"""Rebuilds the prompts whose history is on the server, from the earlier calls and replies in the log."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import chain, groupby
from typing import Any

from cachebox import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from engine.text.chat import Chat, Message
from inspector.logs.formats import responses
from inspector.logs.formats.content import MEDIA, PROVIDER_ONLY, Caveats
from inspector.logs.formats.marks import unmarked
from inspector.logs.formats.responses import NO_HISTORY
from inspector.logs.request import INHERITED, LOGGED_AT, Caveat, Link, Reply, Request
from inspector.logs.store import StoredRequests
from inspector.logs.truncation import is_short
from inspector.runtime.packing import packed, unpacked
from inspector.runtime.scratch import Scratch

# The histories of this many turns stay in memory. Any other is put together again from disk.
_RECENT_TURNS = 256
_FIRST_SEEN = Caveat(
    "A `conversation` is taken to begin with its first call in the log, as that call's count of tokens allows it.",
    estimate=False,
)


class _End(Enum):
    """What comes before a turn that has no parent in the log."""

    START = auto()
    UNKNOWN = auto()


class _History(Struct, frozen=True):
    messages: tuple[Message, ...] = ()
    caveats: frozenset[Caveat] = frozenset()
    # Whether a turn of a Claude thread had a system prompt, or tools.
    had_system: bool = False
    had_tools: bool = False


class Chains:
    """Takes calls in the order of time. Each turn is kept once, on disk, as any reply may yet be continued."""

    def __init__(self) -> None:
        self._scratch = Scratch()
        # The latest call with each reply's id, and in each conversation. A mock gives out an id more than once.
        self._latest: dict[str, int] = {}
        # By a request's number. A parent is still an id if it had not come yet.
        self._parents: dict[int, int | str | _End] = {}
        # Where each turn is on disk, and each item of a reply.
        self._turns: dict[int, tuple[int, int]] = {}
        self._items: dict[str, tuple[int, int]] = {}
        self._recent: LRUCache[int, _History | None] = LRUCache(_RECENT_TURNS)

    def add(self, request: Request) -> None:
        """For a call that has ended, as it was logged."""
        items = request.output.items if isinstance(request.output, Reply) else ()
        if not (request.link or items) or request.index in self._parents:
            return
        self._parents[request.index] = self._parent_of(request)
        for name in filter(None, (_reply_id(request), request.link.conversation if request.link else None)):
            self._latest[name] = request.index
        self._items |= {item["id"]: self._saved(item) for item in items if isinstance(item.get("id"), str)}
        if isinstance(request.prompt, Chat) and isinstance(request.output, Reply):
            self._turns[request.index] = self._saved(request)

    def whole(self, request: Request) -> Request:
        """With the prompt that its provider saw. It is returned as it is if the log lacks any of that."""
        if NO_HISTORY not in request.caveats or not (request.link and isinstance(chat := request.prompt, Chat)):
            return request
        caveats: Caveats = {_FIRST_SEEN} if request.link.conversation else set()
        history, own = self._history(self._parent_of(request)), self._input(request, chat, caveats)
        own_system = num_system(chat)
        # Claude's documents do not say whether a thread keeps the system prompt or tools that a turn leaves out.
        if (
            not history
            or own is None
            or (history.had_system and not own_system)
            or (history.had_tools and not chat.tools)
        ):
            return request

        def extended(logged: Chat) -> Chat:
            at = num_system(logged)
            rest = own if logged is chat else logged.messages[at:]
            return replace(logged, messages=(*logged.messages[:at], *history.messages, *rest))

        if hosted := request.hosted:
            # A system message that opened the input no longer opens the prompt, so it is counted from the end.
            size = len((hosted.unfolded or chat).messages)
            marks = [
                mark
                if mark.message is None or mark.message < own_system
                else replace(mark, message=mark.message - size)
                for mark in hosted.breakpoints
            ]
            parts, unfolded = hosted.system_parts if own_system else (), hosted.unfolded and extended(hosted.unfolded)
            hosted = replace(hosted, breakpoints=tuple(marks), system_parts=parts, unfolded=unfolded)
        gained = sorted((caveats | history.caveats).difference(request.caveats), key=lambda caveat: caveat.text)
        return replace(
            request,
            prompt=extended(chat),
            with_header=request.with_header and extended(request.with_header),
            hosted=hosted,
            link=replace(request.link, items=()),
            caveats=(*(caveat for caveat in request.caveats if caveat != NO_HISTORY), *gained),
        )

    def _parent_of(self, request: Request) -> int | str | _End:
        link = request.link or Link()
        if request.index in self._parents:
            return self._parents[request.index]
        if link.parent:
            return self._latest.get(link.parent, link.parent)
        if link.conversation:
            return self._latest.get(link.conversation, _End.START if _counts_no_history(request) else _End.UNKNOWN)
        return _End.UNKNOWN if NO_HISTORY in request.caveats and not link.items else _End.START

    def _history(self, last: int | str | _End) -> _History | None:
        """Up to the end of that turn's reply."""
        walked: dict[int, None] = {}
        while True:
            at = self._latest.get(last, _End.UNKNOWN) if isinstance(last, str) else last
            if isinstance(at, _End) or at in self._recent or at in walked or at not in self._turns:
                break
            walked[at], last = None, self._parents[at]
        history = _History() if at is _End.START else self._recent.get(at) if isinstance(at, int) else None
        if not walked:
            return history
        turns = [history, *(self._turn(index) for index in reversed(walked) if history)]
        known = list(filter(None, turns))
        self._recent[next(iter(walked))] = history = _joined(known) if len(known) == len(turns) else None
        return history

    def _turn(self, index: int) -> _History | None:
        """What this call added to its history."""
        request = self._loaded(self._turns[index])
        chat, reply, is_thread = request.prompt, request.output, bool(request.link and request.link.is_thread)
        caveats = {caveat for caveat in request.caveats if caveat.partial or caveat in (MEDIA, PROVIDER_ONLY)}
        sent = self._input(request, chat, caveats)
        # A change of tools within a thread holds for its later turns, which are read without it.
        if sent is None or (request.hosted and request.hosted.unfolded):
            return None
        answered = responses.convert(list(reply.items), "output", caveats) if reply.items else [reply.message]
        return _History(
            tuple(map(_inherited, (*sent, *answered))),
            frozenset(caveats - {NO_HISTORY}),
            had_system=is_thread and num_system(chat) > 0,
            had_tools=is_thread and bool(chat.tools),
        )

    def _input(self, request: Request, chat: Chat, caveats: Caveats) -> list[Message] | None:
        """Its messages after the instructions, with the items that it refers to. None if one of those is unknown."""
        if not (request.link and request.link.items):
            return list(chat.messages[num_system(chat) :])
        items, referred = list(request.link.items), set[str]()
        for at, item in enumerate(items):
            if responses.is_reference(item):
                if (place := self._items.get(str(item.get("id")))) is None:
                    return None
                items[at] = self._loaded(place)
                referred.add(f"input[{at}]")
        # Breakpoints were taken off the logged messages, and have to come off these too.
        messages = unmarked(Chat(tuple(responses.convert(items, "input", caveats)))).messages
        return [_inherited(one) if one[LOGGED_AT].partition(".")[0] in referred else one for one in messages]

    def _saved(self, value: object) -> tuple[int, int]:
        return self._scratch.append(data := packed([value])), len(data)

    def _loaded(self, place: tuple[int, int]) -> Any:
        return unpacked(self._scratch.read(*place))[0]


def with_histories(requests: StoredRequests) -> StoredRequests:
    """`requests` are in the order of time. A log without chains is not read for this."""
    if not any(NO_HISTORY in request.caveats for request in requests.profile):
        return requests
    chains, times = Chains(), dict[str | None, float | None]()
    for request in requests:
        chains.add(request)
        times.setdefault(_reply_id(request), request.time)
    return requests.replaced_by(map(chains.whole, _parents_first(requests, times)))


def _parents_first(requests: Iterable[Request], to_come: dict[str | None, float | None]) -> Iterator[Request]:
    """Where times are equal or absent, a call still comes after its parent. `to_come` has each reply's time."""
    for time, together in groupby(requests, lambda request: request.time):
        waiting = defaultdict[str | None, list[Request]](list)
        for request in together:
            parent = request.link.parent if request.link else None
            if parent and parent in to_come and to_come[parent] == time:
                waiting[parent].append(request)
                continue
            ready = [request]
            while ready:
                yield (next_one := ready.pop())
                to_come.pop(_reply_id(next_one), None)
                ready += reversed(waiting.pop(_reply_id(next_one), []))
        # Those in a cycle.
        yield from chain(*waiting.values())


def _reply_id(request: Request) -> str | None:
    return request.call_id[1] if request.call_id and request.call_id[0] == "reply" else None


def _counts_no_history(request: Request) -> bool:
    """A conversation is made by a call of its own, so only the server's count can show that it was still empty."""
    can_tell = request.reported_prompt_tokens and {MEDIA, PROVIDER_ONLY}.isdisjoint(request.caveats)
    return bool(can_tell) and not is_short(request)


def num_system(chat: Chat) -> int:
    """1 if it opens with `instructions` or `system`. Those belong to one call, and are no part of a history."""
    return int(chat.messages[0].get(LOGGED_AT) in ("instructions", "system"))


def _inherited(message: Message) -> Message:
    return {**message, LOGGED_AT: INHERITED + message.get(LOGGED_AT, "reply").removeprefix(INHERITED)}


def _joined(turns: list[_History]) -> _History:
    return _History(
        tuple(chain.from_iterable(turn.messages for turn in turns)),
        frozenset(chain.from_iterable(turn.caveats for turn in turns)),
        any(turn.had_system for turn in turns),
        any(turn.had_tools for turn in turns),
    )
