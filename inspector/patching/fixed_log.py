"""A whole log with its fixes made, record by record, for `--write-fixed` and `measure`."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import chain

from engine.errors import UserError
from engine.text.chat import Chat
from inspector.logs.log import Log
from inspector.logs.originals import LogFile, Original
from inspector.logs.request import Place, Provider, Request
from inspector.patching.bodies import history, turns
from inspector.patching.dialects import Dialect
from inspector.patching.prompts import Sent, message_key
from inspector.patching.records import Logged, logged_in, plain, unless_unwritable


class Patcher:
    """It reads the log's files once more, as a fix may bring in a message or a tool of any other request."""

    def __init__(self, log: Log, provider_of: Callable[[Request], Provider | None]) -> None:
        self._log, self._provider_of = log, provider_of
        self._sent: dict[Dialect, Sent] = {}
        # The requests whose records could not be patched, and were written anew.
        self.remade: set[int] = set()
        replies = {request.index: request.output for request in log.requests}
        for index, found in self.logged():
            found.share(self._sent.setdefault(found.dialect, Sent(found.dialect)), replies.get(index))

    def logged(self) -> Iterator[tuple[int, Logged]]:
        """The requests that have a body of their own, by index."""
        for file, original, requests in self.records():
            for number, request in enumerate(requests):
                if found := logged_in(original.entry, file.options.field, number, len(requests)):
                    yield request.index, found

    def records(self) -> Iterator[tuple[LogFile, Original, list[Request]]]:
        """In the files' order, each with its requests as the log has them. A call that was logged twice comes once."""
        waiting = defaultdict[Place, deque[Request]](deque)
        for request in sorted(chain(self._log.requests, self._log.promptless), key=lambda one: one.index):
            waiting[request.place].append(request)
        skipped = {skip.place for skip in self._log.skipped}
        for file in self._log.files:
            for original in file.originals():
                here = waiting[original.place]
                requests = [here.popleft() for own in original.requests if here and is_same_call(own, here[0])]
                if requests or not original.requests or original.place in skipped:
                    yield file, original, requests
        if lost := next((place for place, requests in waiting.items() if requests), None):
            raise UserError(f"{lost} has changed since it was read. Run this again on a copy of the log.")

    def fixed(self, found: Logged | None, logged: Request, fixed: Request, held: int = 0) -> Logged | None:
        """None if the record cannot be patched."""
        if found:
            with unless_unwritable():
                return found.fixed(logged, fixed, self._sent[found.dialect], self._provider_of(logged), held)
            self.remade.add(logged.index)
        return None

    def plain(self, request: Request) -> Logged:
        return plain(request, self._provider_of(request))


class Chains:
    """Tells whether a chained request can stay chained: whether its parent, once fixed, leads to its fixed history."""

    def __init__(self, logged: Mapping[int, Request], fixed: Mapping[int, Request]) -> None:
        self._logged, self._fixed = logged, fixed
        self._fixed_turns: dict[Hashable, tuple[Hashable, ...]] = {}
        self._unchained: set[Hashable] = set()

    def held(self, own: Request, logged: Request, fixed: Request) -> int:
        """How many of its fixed turns the server would have."""
        if not (before := history(own, logged)):
            return 0
        if not self._fixed_turns:
            chats = (one for one in self._logged.values() if isinstance(one.prompt, Chat))
            self._fixed_turns = {_turn_keys(one): _turn_keys(self._fixed.get(one.index, one)) for one in chats}
        old = _turn_keys(logged)[: len(before)]
        # The parent's prompt, and then its reply.
        end = next((end for end in reversed(before) if old[:end] in self._fixed_turns), 0)
        on_server = self._fixed_turns.get(old[:end], ()) + old[end:]
        new = _turn_keys(fixed)
        # A conversation or a thread lacks the calls that were sent outside it. A reply can always be continued.
        has_gap = own.link and (own.link.conversation or own.link.is_thread) and old[:end] in self._unchained
        if new[: len(on_server)] == on_server and len(new) > len(on_server) and not has_gap:
            return len(on_server)
        self._unchained.add(_turn_keys(logged))
        return 0


def _turn_keys(request: Request) -> tuple[Hashable, ...]:
    return tuple(map(message_key, turns(request)))


def is_same_call(own: Request, logged: Request) -> bool:
    """One line may hold many calls. A chained request has other messages than its record."""
    if own.call_id and own.call_id != logged.call_id:
        return False
    if isinstance(own.prompt, Chat) and isinstance(logged.prompt, Chat) and not own.link:
        return message_key(own.prompt.messages[-1]) == message_key(logged.prompt.messages[-1])
    return True
