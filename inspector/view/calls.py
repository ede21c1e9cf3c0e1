"""The calls to a hosted cache: each one's bill, its conversation, the entry that it left, and whether it broke."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from inspector.analysis.advisors.breaks import lifetime_of
from inspector.analysis.finding import Conclusion, Drop
from inspector.diagnosis.cause import Loss
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.formats import providers
from inspector.logs.request import Provider, Request
from inspector.predict.hosted.setup import HostedSetup
from inspector.predict.keys import KeyedRequest
from inspector.predict.protocol import CacheSetup
from inspector.prompts.prices import Counts, Pricing, reported_counts

# Show a change that is not a finding if it cost this share of the prompt, such as a deliberate edit by the user.
NOTABLE_SHARE = 0.1
# Older calls are only part of the totals.
_KEPT_CALLS = 20_000


class Conversation(NamedTuple):
    """The calls that build on one entry. A session has several if it has sub-agents."""

    # Both count from 0, in the order of their first calls.
    session: int
    place: int

    @property
    def session_label(self) -> str:
        rounds, letter = divmod(self.session, 26)
        return f"{chr(ord('A') + letter)}{rounds or ''}"

    @property
    def label(self) -> str:
        return f"{self.session_label}.{self.place}" if self.place else self.session_label


class Break(NamedTuple):
    # Largest first.
    losses: list[Loss]
    tokens: int
    cost: float | None


@dataclass(slots=True)
class Call:
    id: int
    # The number of the event that told of it.
    event: int
    conversation: Conversation
    time: float | None
    model: str | None
    # The call before it in its conversation.
    previous: int | None
    # As billed: the provider's where the log has them.
    counts: Counts
    cost: float | None = None
    # The size of the entry that it left, the seconds for which that lives, and whether those are the longer lifetime.
    entry_tokens: int = 0
    lifetime: float | None = None
    is_long: bool = False
    # A provider that caches unasked promises no lifetime, and often keeps an entry for longer.
    may_outlive: bool = False
    broke: Break | None = None

    def seconds_left(self, now: float | None) -> float | None:
        """None where the log has no times, or the lifetime is unknown."""
        if now is None or self.time is None or self.lifetime is None:
            return None
        return self.lifetime - max(now - self.time, 0)


@dataclass(slots=True)
class Tally:
    calls: int = 0
    prompt_tokens: int = 0
    read: int = 0
    written: int = 0
    priced: int = 0
    cost: float = 0.0
    breaks: int = 0
    lost_tokens: int = 0
    lost_cost: float = 0.0
    # The latest call of each conversation.
    latest: dict[Conversation, Call] = field(default_factory=dict)

    def add(self, call: Call) -> None:
        self.calls += 1
        self.prompt_tokens += call.counts.prompt
        self.read += call.counts.read
        self.written += call.counts.written
        if call.cost is not None:
            self.priced += 1
            self.cost += call.cost
        if call.broke:
            self.breaks += 1
            self.lost_tokens += call.broke.tokens
            self.lost_cost += call.broke.cost or 0


class CallBook:
    """It outlasts the list of prompts, which keeps few of an agent's long ones."""

    def __init__(self, setup: CacheSetup, pricing: Pricing | None) -> None:
        self._setup, self._pricing = setup, pricing
        self.by_id: dict[int, Call] = {}
        self._changes, self._older = 0, Tally()
        self._sessions: dict[Hashable, int] = {}
        self._sizes = Counter[int]()
        # By session and thread, the id of the latest call.
        self._latest: dict[Hashable, int] = {}
        self._tally: tuple[Hashable, Tally] = None, Tally()

    def add(self, report: MissReport, event: int, conclusion: Conclusion) -> None:
        """A call may be given again, once it has its reply."""
        request = report.request
        counts = reported_counts(request, report.counts) or report.counts
        call = self.by_id.get(report.index) or self._new(report, event, counts)
        bill = self._pricing.billed(request, counts) if self._pricing else None
        call.counts, call.cost = counts, bill.cost if bill else None
        self._leave_entry(call, report)
        call.broke = self._break(call, report, conclusion, None)
        self._changes += 1

    def _new(self, report: MissReport, event: int, counts: Counts) -> Call:
        request = report.request
        # The text tells a sub-agent from its parent, also where the log gives both one name.
        by_text = isinstance(self._setup, HostedSetup) and bool(report.prompt.num_tokens) and not request.thread
        key = (request.session, request.thread) if request.session or request.thread else request.model
        before = report.diagnosis.previous if by_text else self._latest.get(key)
        previous = None if before is None else self.by_id.get(before)
        session = self._sessions.setdefault(request.session, len(self._sizes)) if request.session else None
        if previous and session in (None, previous.conversation.session):
            conversation = previous.conversation
        else:
            session = len(self._sizes) if session is None else session
            conversation, before = Conversation(session, self._sizes[session]), None
            self._sizes[session] += 1
        self._latest[key] = report.index
        call = Call(report.index, event, conversation, request.time, request.model, before, counts)
        self.by_id[call.id] = call
        if len(self.by_id) > _KEPT_CALLS:
            self._older.add(self.by_id.pop(next(iter(self.by_id))))
        return call

    def _leave_entry(self, call: Call, report: MissReport) -> None:
        counts, request = call.counts, report.request
        if isinstance(self._setup, HostedSetup) and report.prompt.num_tokens:
            sent = self._setup.call(KeyedRequest(report.prompt))
            call.is_long = [sent.asks_for_long, *sent.breakpoints.values()][-1]
            call.lifetime = sent.rules.long_lifetime if call.is_long else sent.rules.lifetime
            is_automatic = not sent.rules.takes_breakpoints and counts.prompt >= sent.rules.minimum
        else:
            previous = self.previous(call)
            call.is_long = counts.written_long > 0 if counts.written else bool(previous and previous.is_long)
            call.lifetime = None if request.served_by else lifetime_of(request, call.is_long)
            is_automatic = not counts.written and _caches_unasked(request)
        call.may_outlive = is_automatic
        call.entry_tokens = counts.prompt if is_automatic else counts.read + counts.written

    def previous(self, call: Call) -> Call | None:
        return None if call.previous is None else self.by_id.get(call.previous)

    def judge(self, reports: Collection[MissReport], conclusion: Conclusion) -> None:
        """Takes each call's causes from the findings of these reports. It can run on a thread."""
        drops, known = {drop.request.index: drop for drop in conclusion.drops or ()}, {one.index for one in reports}
        for report in reports:
            # Without the call before it, a break no longer shows, so that call keeps its verdict.
            if (call := self.by_id.get(report.index)) and (call.previous is None or call.previous in known):
                call.broke = self._break(call, report, conclusion, drops.get(call.id))
        self._changes += 1

    def _break(self, call: Call, report: MissReport, conclusion: Conclusion, drop: Drop | None) -> Break | None:
        if drop and drop.cause and drop.lost_tokens:
            return Break([Loss(drop.cause, drop.lost_tokens)], drop.lost_tokens, drop.lost_cost)
        losses = conclusion.losses_of(report)
        if not losses:
            # A change of model shows only in its finding.
            found = (one for one in conclusion.findings if not one.is_hidden and one.losses.get(call.id))
            losses = [Loss(one.cause, one.losses[call.id]) for one in found]
        if not losses and call.previous is not None:
            least = NOTABLE_SHARE * call.counts.prompt
            losses = sorted(
                (one for one in report.diagnosis.losses if one.tokens >= least), key=lambda one: -one.tokens
            )
        # What the provider read beyond our prediction was not lost.
        tokens = sum(loss.tokens for loss in losses) - max(call.counts.read - report.cached_tokens, 0)
        if (tokens := min(tokens, call.counts.prompt - call.counts.read)) <= 0:
            return None
        cost = self._pricing.lost_cost(report.request, call.counts, tokens) if self._pricing else None
        return Break(losses, tokens, cost)

    def tally(self, position: int, among: Iterable[int] | None = None, among_key: Hashable = None) -> Tally:
        """Of the calls before this position in the history: all, or those `among`, which `among_key` stands for."""
        if self._tally[0] != (key := (self._changes, position, among_key)):
            tally = replace(self._older, latest={}) if among is None else Tally()
            for call in self.by_id.values() if among is None else filter(None, map(self.by_id.get, among)):
                if call.event < position:
                    tally.add(call)
                    tally.latest[call.conversation] = call
            self._tally = key, tally
        return self._tally[1]


def _caches_unasked(request: Request) -> bool:
    return (request.provider or providers.by_name(request.model)) is not Provider.ANTHROPIC
