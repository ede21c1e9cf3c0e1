"""Replays calls on a hosted cache, in the provider's own tokens.

A call reads what an earlier call wrote, and that call's usage gave the size. Its own usage never feeds its read.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from enum import Flag, auto
from itertools import accumulate

from msgspec.structs import replace

from engine import events as ev
from inspector.diagnosis.memory import Memory
from inspector.predict.hosted.call import HostedCall
from inspector.predict.hosted.entries import Entry, EntryTable
from inspector.predict.hosted.prefixes import Prefixes, looked_up, prefixes_of, tokens_kept
from inspector.predict.hosted.refusals import refusal
from inspector.predict.hosted.rules import Writes
from inspector.predict.in_order import InOrderPredictor
from inspector.predict.keys import KeyedRequest
from inspector.predict.protocol import Emit
from inspector.prompts.prices import Counts

# Our estimate of a size is within this share of the provider's count. A count that is further off is of something else.
_NEAR = 0.3


class Limit(Flag):
    """What keeps a call from reading. A replay without one shows what it costs."""

    NOT_READY = auto()
    LIFETIME = auto()
    SETTINGS = auto()
    LOOKBACK = auto()
    MINIMUM = auto()


ALL_LIMITS = ~Limit(0)
# Lifting the last two limits changes nothing for a call that takes no breakpoints.
_CACHES_WITHOUT_BREAKPOINTS = 4


class SizeRatios:
    """For the calls that have no usage. All tenants of a model count, as they have one tokenizer."""

    def __init__(self) -> None:
        # By model: the provider's tokens and ours, over the calls so far that have usage.
        self._counted: dict[str, tuple[int, int]] = {}

    def take(self, call: HostedCall) -> float:
        """The provider's tokens for one of ours, by the calls before this one."""
        theirs, ours = self._counted.get(call.prompt.model, (0, 0))
        if size := _reported_size(call):
            self._counted[call.prompt.model] = theirs + size, ours + tokens_kept(call)
        return (theirs or 1) / (ours or 1)


class HostedPredictor(InOrderPredictor):
    def __init__(
        self, emit: Emit, prepare: Callable[[KeyedRequest], HostedCall], limits: Limit, memory: Memory | None
    ) -> None:
        super().__init__(emit)
        self._prepare, self._caches, self._ratios = prepare, CachesInStep(limits, memory), SizeRatios()

    def serve(self, keyed: KeyedRequest) -> tuple[Counts, ev.CallServed]:
        return self._caches.serve(call := self._prepare(keyed), self._ratios.take(call))

    def would_hit(self, keyed: KeyedRequest) -> int:
        return self._caches.would_hit(self._prepare(keyed))


class CachesInStep:
    def __init__(self, limits: Limit, memory: Memory | None) -> None:
        """With an attributor's `memory`, more caches run beside the real one, each with one more limit lifted."""
        steps = accumulate(Limit if memory else (), lambda left, limit: left & ~limit, initial=limits)
        # A prefix has one key with its settings, and another without.
        tables = {with_settings: EntryTable(memory) for with_settings in (True, False)}
        self._caches = [_Cache(left, tables[Limit.SETTINGS in left], number) for number, left in enumerate(steps)]

    def serve(self, call: HostedCall, ratio: float) -> tuple[Counts, ev.CallServed]:
        """`ratio` is from `SizeRatios`."""
        caches = self._caches if call.rules.takes_breakpoints else self._caches[:_CACHES_WITHOUT_BREAKPOINTS]
        kinds = {one.has_settings for one in caches}
        prefixes = {with_settings: prefixes_of(call, with_settings=with_settings) for with_settings in kinds}
        served = [one.serve(call, prefixes[one.has_settings], ratio) for one in caches]
        served += [served[-1]] * (len(self._caches) - len(caches))
        (counts, result), *lifted = served
        if not lifted:
            return counts, result
        return counts, replace(
            result,
            lifted_reads=tuple(other.read for other, _ in lifted),
            last_matched=lifted[-1][1].last_read,
            breakpoints=tuple((at, call.rules.long_ttl if long else None) for at, long in call.breakpoints.items()),
            # The second of them is the first in which nothing expires.
            idle_seconds=lifted[1][1].idle_seconds,
        )

    def would_hit(self, call: HostedCall) -> int:
        _, entry = self._caches[0].longest(call, prefixes_of(call, with_settings=True))
        return entry.size // call.rules.step * call.rules.step if entry else 0


class _Cache:
    def __init__(self, limits: Limit, table: EntryTable, number: int) -> None:
        self._table, self._number = table, number
        # Looking into a `Flag` is slow.
        self.has_settings, self._looks_back = Limit.SETTINGS in limits, Limit.LOOKBACK in limits
        self._has_minimum = Limit.MINIMUM in limits
        self._waits, self._expires = Limit.NOT_READY in limits, Limit.LIFETIME in limits

    def serve(self, call: HostedCall, prefixes: Prefixes, ratio: float) -> tuple[Counts, ev.CallServed]:
        if refusal(call):
            size, _ = _sizes(call, prefixes, [], ratio)
            return Counts(size), ev.CallServed(size)
        rules, now = call.rules, call.prompt.request.time
        place, entry = self.longest(call, prefixes)
        read = entry.size // rules.step * rules.step if entry else 0
        is_exact = not entry or entry.is_exact or not rules.takes_breakpoints
        idle = now - entry.used if entry and now is not None and entry.used is not None else None
        # The read is settled. From here on this call's usage may be used, for the sake of later ones.
        if entry:
            _correct_size(entry, call)
            entry.used = now
        prompt, size_at = _sizes(call, prefixes, [(prefixes.ends[place], entry.size)] if entry else [], ratio)
        written = self._write(call, prefixes, size_at)
        # Only what lies beyond the read is paid for as a write.
        paid = max([read, *(size for size, _ in written)]) - read
        paid_long = max([read, *(size for size, is_long in written if is_long)]) - read
        last_read = max((block for block, at in prefixes.place_of.items() if at <= place), default=-1)
        counts = Counts(max(prompt, read + paid), read, paid, paid_long)
        return counts, ev.CallServed(
            counts.prompt, paid, paid_long, last_read=last_read, idle_seconds=idle, is_exact=is_exact
        )

    def longest(self, call: HostedCall, prefixes: Prefixes) -> tuple[int, Entry | None]:
        places: Iterable[int] = range(len(prefixes.keys) - 1, -1, -1)
        if call.rules.takes_breakpoints:
            blocks = looked_up(call, has_lookback=self._looks_back)
            places = sorted((prefixes.place_of[block] for block in blocks if block in prefixes.place_of), reverse=True)
        now = call.prompt.request.time
        for place in places:
            entry = self._live(prefixes.keys[place], now)
            if entry and (
                not self._waits or now is None or now >= entry.ready or entry.written_by in prefixes.answered
            ):
                return place, entry
        return -1, None

    def _live(self, key: int, now: float | None) -> Entry | None:
        entry = self._table[key].entries.get(self._number)
        if entry and self._expires and now is not None and entry.used is not None and now - entry.used > entry.lifetime:
            return None
        return entry

    def _write(
        self, call: HostedCall, prefixes: Prefixes, size_at: Callable[[int], tuple[int, bool]]
    ) -> list[tuple[int, bool]]:
        """Writes or renews its entries. Returns each cached breakpoint's size, and whether it lives long."""
        rules, request, now = call.rules, call.prompt.request, call.prompt.request.time
        wait = rules.first_token if request.duration is None else min(rules.first_token, request.duration)
        wait = wait if request.ttft is None else request.ttft
        ready = -math.inf if now is None else now + wait
        minimum = rules.minimum if self._has_minimum else 1
        # If the provider cached nothing, an estimate just above the minimum was really below it.
        cached_nothing = (request.reported_cached_tokens, request.reported_written_tokens) == (0, 0)
        if cached_nothing and rules.takes_breakpoints and minimum > 1:
            minimum = round(minimum * (1 + _NEAR))
        cached, takes_breakpoints, places = [], rules.takes_breakpoints, self._written_places(call, prefixes)
        if not takes_breakpoints:
            places = places[bisect_left(places, rules.minimum, key=lambda place: size_at(place[0])[0]) :]
        for place, is_long in places:
            lifetime = rules.long_lifetime if is_long else rules.lifetime
            if entry := self._live(prefixes.keys[place], now):
                entry.used, entry.ready, entry.lifetime = now, min(entry.ready, ready), max(entry.lifetime, lifetime)
            if not entry or (not entry.is_exact and (takes_breakpoints or place == len(prefixes.keys) - 1)):
                size, is_exact = size_at(place)
                if entry and is_exact:
                    entry.size, entry.is_exact = size, True
                elif not entry and (size >= minimum or (is_exact and takes_breakpoints)):
                    entry = Entry(size, is_exact, ready, prefixes.keys[-1], lifetime, now)
                    self._table[prefixes.keys[place]].entries[self._number] = entry
            if entry and takes_breakpoints:
                cached.append((entry.size, is_long))
        return cached

    def _written_places(self, call: HostedCall, prefixes: Prefixes) -> Sequence[tuple[int, bool]]:
        keys = prefixes.keys
        if call.rules.takes_breakpoints:
            marked = [(prefixes.place_of[block], is_long) for block, is_long in call.breakpoints.items()]
            return marked[-call.rules.most_marks :]
        if call.rules.writes is Writes.NOWHERE:
            return []
        if call.rules.writes is Writes.EVERYWHERE:
            return [(place, call.asks_for_long) for place in range(len(keys))]
        shared = bisect_left(keys, True, key=lambda key: self._number not in self._table[key].seen_by)
        for stored in map(self._table.__getitem__, keys):
            if self._number not in stored.seen_by:
                stored.seen_by += (self._number,)
        return [(place, False) for place in (shared - 1, len(keys) - 1) if place >= 0]


def _sizes(
    call: HostedCall, prefixes: Prefixes, known: list[tuple[int, int]], ratio: float
) -> tuple[int, Callable[[int], tuple[int, bool]]]:
    """Its prompt's size; and for a place, the size up to there and whether the provider reported that."""
    ours = prefixes.ends[-1]
    if prompt := _reported_size(call):
        reported = [(end, size + call.padding) for end, size in _reported(call, prefixes)]
        prompt += call.padding
    else:
        start, size = known[0] if known else (call.padding, call.padding)
        reported, prompt = [], size + round((ours - start) * ratio)
    exact = dict(reported)
    # Between known sizes, a prefix grows as our tokens do. Of two that contradict each other, the first stands.
    anchors = [(call.padding, call.padding)]
    for point in (*reported, (ours, prompt), *known):
        if all(point[0] != end and (point[0] > end) == (point[1] >= size) for end, size in anchors):
            anchors.append(point)
    anchors.sort()

    def size_at(place: int) -> tuple[int, bool]:
        end = prefixes.ends[place]
        at = min(bisect_left(anchors, (end, 0)), len(anchors) - 1)
        (end_before, before), (end_after, after) = anchors[max(at - 1, 0)], anchors[at]
        return before + (after - before) * (end - end_before) // max(end_after - end_before, 1), end in exact

    return prompt, size_at


def _reported_size(call: HostedCall) -> int:
    # The usage of a call in which a server tool ran adds up several passes.
    return 0 if call.fields.ran_server_tools else call.prompt.request.reported_prompt_tokens or 0


def _reported(call: HostedCall, prefixes: Prefixes) -> list[tuple[int, int]]:
    """The sizes that its usage gives, each with its end in our tokens."""
    request = call.prompt.request
    if not call.rules.takes_breakpoints:
        return [(prefixes.ends[-1], request.reported_prompt_tokens or 0)]
    read, written, long = (
        request.reported_cached_tokens or 0,
        request.reported_written_tokens,
        request.reported_long_tokens,
    )
    if written is None or not (call.breakpoints and read + written):
        return []
    long_points = [block for block, is_long in call.breakpoints.items() if is_long]
    sizes = {max(long_points): read + long} if long and long_points else {}
    sizes[max(call.breakpoints)] = read + written
    return [(prefixes.ends[prefixes.place_of[block]], size) for block, size in sorted(sizes.items(), reverse=True)]


def _correct_size(entry: Entry, call: HostedCall) -> None:
    """An entry's size is also reported when a call reads it."""
    read = call.prompt.request.reported_cached_tokens
    if not read or call.fields.ran_server_tools or call.padding:
        return
    is_news = call.rules.takes_breakpoints or not read <= entry.size < read + call.rules.step
    if is_news and not entry.is_exact and abs(read - entry.size) <= _NEAR * read:
        entry.size, entry.is_exact = read, call.rules.takes_breakpoints
