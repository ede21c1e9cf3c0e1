"""A log that lacks its prompts is reported from the server's own counts. Nothing is predicted."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Literal

from msgspec import Struct

from inspector.analysis.overview import Overview
from inspector.logs.log import Log
from inspector.logs.notes import Notes
from inspector.logs.request import Event, Request
from inspector.logs.times import in_time_order

# The shortest time for which Anthropic and OpenAI keep an unused prefix.
_IDLE_SECONDS = 300
# They cache nothing shorter, so a call may lack this much of the one before it with no fault.
_LEAST_CACHED = 1024

LACKS_PROMPTS = "The log lacks whole prompts"

Sign = Event | Literal["idle", "other_model", "shorter_prompt"]


class Reported(Struct, frozen=True):
    """Over the requests with a cached count. If none has one, over those with a count of their prompt."""

    requests: int
    prompt_tokens: int
    cached_tokens: int | None

    @property
    def hit_rate(self) -> float | None:
        return None if self.cached_tokens is None or not self.prompt_tokens else self.cached_tokens / self.prompt_tokens


def reported(requests: Iterable[Request]) -> Reported:
    # Of those that lack a cached count, and of those that have one.
    requests_of, tokens_of, cached_tokens = [0, 0], [0, 0], 0
    for request in requests:
        if prompt := request.reported_prompt_tokens:
            cached = request.reported_cached_tokens
            requests_of[cached is not None] += 1
            tokens_of[cached is not None] += max(prompt, cached or 0)
            cached_tokens += cached or 0
    if requests_of[True]:
        return Reported(requests_of[True], tokens_of[True], cached_tokens)
    return Reported(requests_of[False], tokens_of[False], None)


class Drop(Struct, frozen=True):
    """A call that hit less than the one before it in its conversation, or far less than that one had sent."""

    request: Request
    previous: Request
    fell: bool
    # At most so many more would have hit, had it begun with all of the previous prompt.
    lost_tokens: int
    gap_seconds: float | None
    # What the log shows between the two. It may be no cause.
    signs: tuple[Sign, ...]


class UsageAnalysis(Struct, frozen=True, dict=True):
    log: Log
    # In order of time.
    calls: list[Request]
    drops: list[Drop]
    warnings: list[str]
    # Why nothing is predicted, as the start of a sentence.
    why: str
    overview: Overview = Overview()

    @cached_property
    def reported(self) -> Reported:
        return reported(self.calls)


def needs_usage(log: Log) -> bool:
    """Whether most of the log lacks its prompts, and has the server's counts to stand in. A replay would mislead."""
    if not log.requests:
        return True
    kinds = (*log.representatives, *log.promptless)
    if reported(call for call in kinds if call.is_partial).cached_tokens is None:
        return False
    # A partial call adds to both sums, and a whole one subtracts from them.
    calls = tokens = 0
    for call in chain(log.requests, log.promptless):
        sign = 1 if call.is_partial else -1
        calls, tokens = calls + sign, tokens + sign * _size(call)
    return calls >= 0 or tokens >= 0


def _size(call: Request) -> int:
    """In tokens. Where the log does not say, a rough count will do."""
    return call.reported_prompt_tokens or getattr(call.prompt, "num_tokens", 0) or len(repr(call.prompt)) // 4


def from_usage(log: Log, unused_options: Sequence[str], why: str) -> UsageAnalysis:
    calls = in_time_order(sorted([*log.requests, *log.promptless], key=lambda call: call.index))
    notes = Notes()
    for call in calls:
        for caveat in call.caveats:
            # The other estimates concern tokens of ours, and there are none.
            if caveat.partial or not caveat.estimate:
                notes.add(caveat, call.place)
    warnings = notes.warnings()
    warnings += [f"To replay its prompts, pass --field {log.field_hint}."] * bool(log.field_hint)
    warnings += [f"Nothing is replayed, so {' and '.join(unused_options)} had no effect."] * bool(unused_options)
    return UsageAnalysis(log, calls, list(_drops(calls)), warnings, why)


def _drops(calls: Sequence[Request]) -> Iterator[Drop]:
    sizes = Counter((call.session, call.thread) for call in calls)
    last: dict[object, Request] = {}
    for call in calls:
        if call.reported_prompt_tokens and call.reported_cached_tokens is not None:
            # Tracers give each call an id of its own where the application sets none. Those go by their model.
            is_linked = bool(call.session or call.thread) and sizes[call.session, call.thread] > 1
            key = (call.session, call.thread) if is_linked else call.model
            previous, last[key] = last.get(key), call
            if previous and (drop := _drop(previous, call, is_linked)):
                yield drop


def _drop(previous: Request, call: Request, is_linked: bool) -> Drop | None:
    before, now = previous.reported_prompt_tokens or 0, call.reported_prompt_tokens or 0
    cached, was = call.reported_cached_tokens or 0, previous.reported_cached_tokens or 0
    fell, lost = cached < was, max(min(before, now) - cached, 0)
    stalled = lost >= max(_LEAST_CACHED, min(before, now) / 2)
    # Calls that are not known to be of one conversation need not share much, so only a deep fall tells.
    if not ((fell or stalled) if is_linked else cached < min(was, now) / 2):
        return None
    lost = lost if is_linked else min(was, now) - cached
    gap = None if call.time is None or previous.time is None else call.time - previous.time
    signs: list[Sign] = [*call.events]
    if call.model != previous.model:
        signs.append("other_model")
    if gap is not None and gap >= _IDLE_SECONDS:
        signs.append("idle")
    if now < before and not {Event.COMPACTION, Event.REWIND} & set(call.events):
        signs.append("shorter_prompt")
    return Drop(call, previous, fell, lost, gap, tuple(signs))
