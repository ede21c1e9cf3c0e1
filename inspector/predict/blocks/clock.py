"""The clocks that drive simulated servers: a log's own times, or steps of a fixed length."""

import heapq
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeVar

from engine.scheduler import Scheduler
from engine.sequence import Sequence
from inspector.logs.request import Request
from inspector.predict.blocks.server import SimulatedServer

# A request that ends at some time leaves before one that begins at that time.
_END, _PASS_END, _BEGIN = range(3)
# On a GPU, a decoding step takes about this many seconds, and so does a pass over this many tokens of a prompt.
_STEP_SECONDS, _TOKENS_A_STEP = 0.02, 256


@dataclass(slots=True, eq=False, kw_only=True)
class LoggedSequence(Sequence):
    request: Request
    server: SimulatedServer[Any]
    # Its prompt, and as much of its reply as gets KV.
    total_tokens: int
    arrival: int

    @property
    def is_stored_late(self) -> bool:
        return self.server.cache.spec.kind.stores_after_pass


L = TypeVar("L", bound=LoggedSequence)
# Where a clock is within one `run_until`. It orders the events of replicas that have clocks of their own.
Turn = tuple[float, ...]


def begin_time(request: Request) -> float:
    """The first token is the nearest that a client sees to the moment of the lookup."""
    return (request.time or 0) + min(request.ttft or 0, math.inf if request.duration is None else request.duration)


def _first_token_time(sequence: LoggedSequence, computed_tokens: int = 0) -> float:
    """If it is not logged, the request's duration is shared out over the steps that it took."""
    request = sequence.request
    if request.ttft is not None:
        return begin_time(request)
    # It waits for the step that is under way, and its own pass is taken in only after the next has been launched.
    steps = 3 + computed_tokens / _TOKENS_A_STEP
    reply = max(sequence.total_tokens - sequence.prompt_tokens, (request.output_length or 0) - 1)
    if request.duration is None or not (reply or request.output_length):
        return min((request.time or 0) + steps * _STEP_SECONDS, end_time(request))
    return (request.time or 0) + request.duration * steps / (steps + reply)


def end_time(request: Request) -> float:
    return math.inf if request.duration is None else (request.time or 0) + request.duration


class LoggedClock(Generic[L]):
    """A request looks up at its first token, grows evenly, and holds its blocks until it ends.

    On SGLang it looks up when it leaves the queue, and others can hit its prompt from its first token on.
    One whose end is not logged ends before the next begins.
    """

    def __init__(self, on_finish: Callable[[L], None]) -> None:
        self._on_finish = on_finish
        self._due: list[tuple[float, int, int, L]] = []
        self._order = count()
        self.turn: Turn = ()
        self._begun: dict[SimulatedServer[L], dict[L, None]] = {}

    def send(self, sequence: L) -> None:
        """In order of arrival."""
        request = sequence.request
        if request.time is None or request.duration is None:
            sequence.server.begin(sequence)
            self._finish(sequence)
        else:
            self.expect(sequence)

    def run_until(self, time: float) -> None:
        while self._due and self._due[0][0] <= time:
            self._tick()

    def expect(self, sequence: L) -> None:
        """The proxy calls this before it knows the end, and `expect_end` once it does."""
        time = (sequence.request.time or 0) if sequence.is_stored_late else begin_time(sequence.request)
        heapq.heappush(self._due, (time, _BEGIN, next(self._order), sequence))

    def expect_end(self, sequence: L) -> None:
        if sequence.request.duration is not None and sequence in self._begun.get(sequence.server, ()):
            heapq.heappush(self._due, (end_time(sequence.request), _END, next(self._order), sequence))

    def abort(self, sequence: L) -> None:
        self._due = sorted(due for due in self._due if due[3] is not sequence)
        self._begun.get(sequence.server, {}).pop(sequence, None)
        sequence.server.abort(sequence)

    def _tick(self) -> None:
        """Begins or ends the request that is due first."""
        now, what, order, sequence = heapq.heappop(self._due)
        self.turn = now, what, sequence.arrival
        if what == _PASS_END:
            sequence.server.end_pass(sequence)
            return
        if what == _BEGIN and sequence.is_stored_late and (later := self._queued_until(sequence, now)) > now:
            heapq.heappush(self._due, (later, _BEGIN, order, sequence))
            return
        begun = self._begun.setdefault(sequence.server, {})
        for other in list(begun):
            start, end = begin_time(other.request), end_time(other.request)
            if other is sequence or other.is_in_pass or (what == _BEGIN and _repeats_reply(sequence, other)):
                continue
            if start < now and end < math.inf:
                share = 1 if now >= end else (now - start) / (end - start)
                reply = other.total_tokens - other.prompt_tokens
                other.server.decode(other, other.prompt_tokens + min(int(share * (reply + 1)), reply))
        if what == _BEGIN:
            # Whatever the times say, a request that quotes a reply was sent after that reply had ended.
            ended = [other for other in begun if _repeats_reply(sequence, other)]
        else:
            ended = [sequence] if sequence in begun else []
        for other in ended:
            del begun[other]
            self._finish(other)
        if what == _BEGIN:
            begun[sequence] = None
            sequence.is_in_pass = sequence.is_stored_late
            sequence.server.begin(sequence)
            if sequence.is_in_pass:
                time = _first_token_time(sequence, sequence.prompt_tokens - sequence.cached_tokens)
                heapq.heappush(self._due, (time, _PASS_END, next(self._order), sequence))
            self.expect_end(sequence)

    def _queued_until(self, sequence: L, now: float) -> float:
        """It looks up after any first or last token that came over a step before its own first token."""
        if (limit := _first_token_time(sequence) - _STEP_SECONDS) <= now:
            return now
        others = [due[3].request for due in self._due if due[3].server is sequence.server]
        others = [other for other in others if (other.time or 0) <= now]
        seen = [*(begin_time(other) for other in others if other.ttft), *map(end_time, others)]
        return max((time for time in seen if time < limit), default=now)

    def _finish(self, sequence: L) -> None:
        sequence.server.end(sequence, sequence.total_tokens)
        self._on_finish(sequence)


def _repeats_reply(sequence: LoggedSequence, earlier: LoggedSequence) -> bool:
    size = earlier.server.cache.spec.block_size
    blocks = earlier.total_tokens // size
    within = earlier.prompt_tokens < blocks * size <= sequence.prompt_tokens
    return within and sequence.chain.keys[blocks - 1] == earlier.chain.keys[blocks - 1]


class StepClock(Generic[L]):
    """Requests arrive at their times, and each step of a server's scheduler takes the same time."""

    def __init__(self, on_finish: Callable[[L], None], step_ms: float) -> None:
        self._on_finish = on_finish
        # Times are whole microseconds, so that a request that arrives just as a step begins is always in it.
        self._step = max(round(step_ms * 1000), 1)
        self._arrived = 0
        # When each server can begin its next step; and those that have work, each with the arrival that began that.
        self._now: dict[Scheduler[L], int] = {}
        self._busy: dict[Scheduler[L], int] = {}
        self.turn: Turn = ()

    def send(self, sequence: L) -> None:
        """In order of arrival. One with no time arrives with the one before it."""
        if (time := sequence.request.time) is not None:
            self._arrived = round(time * 1e6)
        scheduler = sequence.server.scheduler
        self._now[scheduler] = max(self._now.get(scheduler, self._arrived), self._arrived)
        self._busy.setdefault(scheduler, sequence.arrival)
        scheduler.add(sequence)

    def run_until(self, time: float) -> None:
        """Run every step that begins before that time."""
        for scheduler, since in list(self._busy.items()):
            self.turn = (since,)
            due = sys.maxsize if time == math.inf else -((self._now[scheduler] - round(time * 1e6)) // self._step)
            self._now[scheduler] += self._run(scheduler, due) * self._step
            if not (scheduler.running or scheduler.waiting):
                del self._busy[scheduler]

    def _run(self, scheduler: Scheduler[L], most: int) -> int:
        """Returns how many steps it took."""
        steps, idle_steps = 0, scheduler.cache.idle_steps
        while steps < most and (scheduler.running or scheduler.waiting):
            queued, chunks = len(scheduler.waiting), scheduler.schedule()
            steps += 1
            # SGLang makes up a batch while the one before it runs, so a prompt can be hit from the step after next.
            for sequence in scheduler.unstored:
                sequence.is_in_pass = not sequence.is_in_pass and sequence.num_computed >= sequence.prompt_tokens
            for chunk in chunks:
                sequence = chunk.sequence
                if chunk.end == sequence.total_tokens:
                    scheduler.remove(sequence)
                    self._on_finish(sequence)
                elif chunk.end == sequence.num_tokens:
                    sequence.idle_steps = idle = min(idle_steps(chunk.table), sequence.total_tokens - chunk.end - 1)
                    sequence.num_computed += idle
                    sequence.num_tokens += idle + 1
            # A request that was refused in a step that changed nothing would be refused in the next one too.
            if scheduler.unstored:
                continue
            if not scheduler.waiting or (not chunks and len(scheduler.waiting) == queued):
                steps += scheduler.skip_idle_steps(most - steps)
        return steps
