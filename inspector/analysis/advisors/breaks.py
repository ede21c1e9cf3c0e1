"""Finds the calls at which a conversation lost its cached prefix, and why, from their usage alone.

Where a provider counts its writes, a call's read plus its write is the size of the entry that it leaves. So each read
names the call whose entry it found.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from cachebox import LRUCache
from msgspec.structs import replace

from inspector.analysis.finding import Drop, Sign
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes import usage as causes
from inspector.diagnosis.causes.hosted import EXPIRY
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.request import Event, Request
from inspector.predict.hosted.rules import Writes, rules_by_name
from inspector.prompts.prices import Pricing

# A provider that promises no lifetime may drop an unused prefix after this many seconds.
_IDLE_SECONDS = 300
# Providers cache nothing shorter, so a call may lack this much of the one before it with no fault.
_LEAST_CACHED = 1024
# A conversation remembers this many of its latest entries.
_MOST_ENTRIES = 256
# A branch is followed from any of this many of the latest calls.
_MOST_CALLS = 20_000
# A prompt that is shorter than this share of the one before it was compacted, even if the log does not say so.
_COMPACTED = 0.7
_OF_EVENTS = {Event.NEW_VERSION: causes.NEW_VERSION, Event.NEW_SETTINGS: causes.SETTINGS}


def lifetime_of(request: Request, was_long: bool) -> float:
    """The seconds for which the entry that this call left stays unused in the cache, at the least."""
    rules = rules_by_name(request.model)
    if rules.writes is Writes.EVERYWHERE:
        return rules.long_lifetime if rules.long_by_default else _IDLE_SECONDS
    return rules.long_lifetime if was_long else rules.lifetime


@dataclass(slots=True)
class _Conversation:
    last: Request
    # 0 where its first call is not in the log.
    first_entry: int
    # Whether its latest write was for the longer lifetime.
    is_long: bool = False
    # The sizes of its entries, oldest first; and of those, the ones that a call could have read and did not.
    entries: list[int] = field(default_factory=list)
    passed_over: set[int] = field(default_factory=set)
    has_several_caches: bool = False

    def add(self, call: Request) -> None:
        read = call.reported_cached_tokens or 0
        # A rewind reads an older entry too, but never comes back to the one that it left.
        self.has_several_caches |= read in self.passed_over
        if call.model != self.last.model or call.events:
            self.passed_over.clear()
            self.entries.clear()
        elif read in self.entries:
            self.passed_over.update(self.entries[self.entries.index(read) + 1 :])
        if call.reported_written_tokens:
            self.is_long = bool(call.reported_long_tokens)
            self.entries.append(_entry(call))
            self.passed_over.discard(_entry(call))
            del self.entries[:-_MOST_ENTRIES]
        self.last = call


class Breaks:
    def __init__(self, reports: Iterable[MissReport], pricing: Pricing | None, earlier: Iterable[Request]) -> None:
        """It reads `reports` twice. `earlier` has the last call of each conversation before those."""
        self.drops: list[Drop] = []
        # By index, the reads that only the longer lifetime made possible.
        self.kept_by_long: dict[int, int] = {}
        # How many conversations began with a read of each size. That is text which they all open with.
        self.openings = Counter[int]()
        # By a conversation's hash, which takes less memory than its name: its calls in all.
        sizes, has_branches = Counter[int](), False
        for report in reports:
            sizes[hash((report.request.session, report.request.thread))] += 1
            has_branches |= report.request.follows is not None
        conversations: dict[Hashable, _Conversation] = {
            (call.session, call.thread): _Conversation(call, 0, bool(call.reported_long_tokens)) for call in earlier
        }
        # By id, the latest calls, each with whether its entry is for the longer lifetime.
        by_id, found = LRUCache[str | None, tuple[Request, bool]](_MOST_CALLS), []
        so_far = Counter[Hashable]()
        for report in (report for report in reports if report.prompt_tokens):
            call, key = report.request, (report.request.session, report.request.thread)
            size = sizes[hash(key)]
            # Tracers give each call an id of its own where the application sets none. Those go by their model.
            is_linked = any(key) and (size > 1 or bool(call.project or call.follows) or key in conversations)
            conversation = conversations.get(name := key if is_linked else call.model)
            parent, is_long = by_id.get(call.follows) or (None, False)
            if parent and not (conversation and conversation.last is parent):
                # A fork, a rewind or a resumed session goes on from that call, and owes nothing to any later one.
                first_entry = conversation.first_entry if conversation else 0
                conversation = conversations[name] = _Conversation(parent, first_entry, is_long, [_entry(parent)])
            if conversation is None:
                conversation = conversations[name] = _Conversation(call, _entry(call))
                self.openings[report.cached_tokens] += 1
            elif drop := _drop(conversation, call, is_linked):
                cost = pricing.lost_cost(call, report.counts, drop.lost_tokens) if pricing else None
                found.append((replace(drop, lost_cost=cost), conversation))
            if conversation.is_long and _gap(conversation.last, call) > lifetime_of(call, False):
                self.kept_by_long[call.index] = report.cached_tokens
            conversation.add(call)
            if call.call_id and has_branches:
                by_id[call.call_id[1]] = call, conversation.is_long
            so_far[key] += 1
            if so_far[key] == size:
                # It has ended, and a long log has no room for all that did.
                del so_far[key]
                conversations.pop(key, None)
        for drop, conversation in found:
            # Only a later call shows that an older entry was read from another cache, and not after a change.
            is_guess = drop.cause in (causes.UNKNOWN, causes.MESSAGES, causes.OPENING_HELD) and not drop.is_diagnosed
            is_routed = is_guess and conversation.has_several_caches
            self.drops.append(replace(drop, cause=causes.SEVERAL_CACHES) if is_routed else drop)


def _entry(call: Request) -> int:
    return (call.reported_cached_tokens or 0) + (call.reported_written_tokens or 0)


def _gap(previous: Request, call: Request) -> float:
    return 0 if call.time is None or previous.time is None else call.time - previous.time


def _drop(conversation: _Conversation, call: Request, is_linked: bool) -> Drop | None:
    previous, diagnosed = conversation.last, causes.DIAGNOSED.get(call.miss_reason or "")
    before, now = previous.reported_prompt_tokens or 0, call.reported_prompt_tokens or 0
    cached, was = call.reported_cached_tokens or 0, previous.reported_cached_tokens or 0
    fell, lost = cached < was, max(min(before, now) - cached, 0)
    stalled = lost >= max(_LEAST_CACHED, min(before, now) / 2)
    missed_entry = bool(previous.reported_written_tokens) and cached < min(_entry(previous), now)
    if not is_linked and not diagnosed:
        # Calls that are not known to be of one conversation need not share much, so only a deep fall tells.
        if cached >= min(was, now) / 2:
            return None
        lost = min(was, now) - cached
    elif not (fell or stalled or missed_entry or (diagnosed and lost)):
        return None
    signs: list[Sign] = [*call.events]
    if call.model != previous.model:
        signs.append("other_model")
    if _gap(previous, call) > lifetime_of(previous, conversation.is_long):
        signs.append("idle")
    if now < before and not {Event.COMPACTION, Event.REWIND} & set(call.events):
        signs.append("shorter_prompt")
    gap = None if call.time is None or previous.time is None else _gap(previous, call)
    # A cache that counts no writes also reads a little less now and then, with no cause at all.
    is_chance = previous.reported_written_tokens is None and lost < _LEAST_CACHED and not call.events
    cause = _cause(conversation, call, signs, diagnosed) if (is_linked and not is_chance) or diagnosed else None
    return Drop(call, previous, fell, lost, gap, tuple(signs), cause, bool(diagnosed), conversation.is_long)


def _cause(conversation: _Conversation, call: Request, signs: list[Sign], diagnosed: Cause | None) -> Cause:
    previous, read = conversation.last, call.reported_cached_tokens or 0
    # The provider's word outranks any guess. That messages changed is only less exact than how.
    if diagnosed not in (None, causes.MESSAGES) and diagnosed:
        return diagnosed
    if Event.COMPACTION in signs:
        return causes.COMPACTION
    is_cut = (call.reported_prompt_tokens or 0) < _COMPACTED * (previous.reported_prompt_tokens or 0)
    if is_cut and Event.REWIND not in signs and "other_model" not in signs:
        return causes.SHORTENED
    # An entry that has expired is lost whatever else changed. A server of the user's own has no lifetime.
    if not diagnosed and "idle" in signs and not call.served_by:
        return EXPIRY
    if not diagnosed and "other_model" in signs:
        return causes.MODEL
    if Event.REWIND in signs:
        return causes.REWIND
    if cause := diagnosed or next((_OF_EVENTS[event] for event in call.events if event in _OF_EVENTS), None):
        return cause
    if previous.reported_written_tokens is None or not rules_by_name(call.model).takes_breakpoints:
        return causes.UNKNOWN
    if read >= _entry(previous):
        return causes.UNMARKED
    if read in conversation.entries:
        return causes.MESSAGES
    if not read:
        return causes.UNKNOWN
    return causes.MESSAGES if 0 < conversation.first_entry <= read else causes.OPENING_HELD
