"""`--headless`: a line for each call, in place of the dashboard."""

from collections.abc import Iterator
from pathlib import PurePath

from inspector.config.choice import pricing_for
from inspector.logs.request import Request
from inspector.logs.times import date_of
from inspector.prompts.prices import Counts, Pricing, reported_counts
from inspector.runtime.wording import dollars, visible
from inspector.sources.live import LiveCache
from inspector.view.attribution import TimeBudget
from inspector.view.prompts import PromptView, eviction_text

# This many characters of an id tell it from the others. The end is taken, as some ids begin with their time.
_ID_CHARS = 8


class CallLines:
    def __init__(self, live: LiveCache) -> None:
        self._live, self._watched = live, live.watched
        # A cause is named once a finding bears it out. Replaying the fixes for that gets a tenth of the time.
        self._budget = TimeBudget(0.1, 2)
        self._pricings: dict[object, Pricing | None] = {}

    def take(self) -> Iterator[str]:
        """Of the calls that have ended since it was last asked."""
        watched, ended = self._watched, self._live.ended
        if ended and not watched.setup.facts.unit:
            # Usage alone is quick to judge, and shows no cause before that.
            watched.ranking(watched.timeline.live)()
        elif ended:
            with self._budget.spending() as allowed:
                if allowed:
                    watched.confirm_causes()
        while ended:
            if prompt := watched.timeline.live.prompts.get(ended.popleft()):
                parts = (f"#{prompt.id}", *_origin(prompt.request), *self._outcome(prompt), prompt.message)
                yield visible("  ".join(filter(None, parts)))

    def _outcome(self, prompt: PromptView) -> Iterator[str]:
        if not (report := prompt.report):
            return
        request, facts, pricing = report.request, self._watched.setup.facts, self._pricing(report.request)
        reported = reported_counts(request, report.counts)
        counts = reported or report.counts
        if facts.is_own_server:
            told = "unknown" if reported is None else f"{reported.read:,}"
            yield f"{prompt.num_tokens:,} tokens  predicted {report.cached_tokens:,}, reported {told}"
        elif not counts.prompt:
            yield "no counts"
        else:
            yield f"{counts.prompt:,} tokens  {'' if reported else 'predicted: '}{_split(counts)}"
            if facts.unit and report.cached_tokens != counts.read:
                yield f"(predicted {report.cached_tokens:,})"
        if bill := pricing and pricing.billed(request, counts):
            yield dollars(bill.cost)
        losses = self._watched.losses(prompt)
        lost = sum(loss.tokens for loss in losses)
        if call := self._watched.call(prompt):
            # As the screen for hosted caches tells it.
            losses, lost = (call.broke.losses, call.broke.tokens) if call.broke else ([], 0)
        if losses:
            cause = losses[0].cause
            price = pricing.lost_cost(request, counts, lost) if pricing else None
            yield f"{cause.label}: {cause.title} ({lost:,} tokens lost{f', {dollars(price)}' if price else ''})"
        elif facts.is_own_server:
            yield self._watched.cause_label(prompt)
        if prompt.reported:
            yield eviction_text(prompt.reported)

    def _pricing(self, request: Request) -> Pricing | None:
        if (key := (self._watched.setup, request.model)) not in self._pricings:
            self._pricings[key] = pricing_for(self._watched.settings, self._watched.setup, [request])
        return self._pricings[key]


def _origin(request: Request | None) -> Iterator[str]:
    if request is None:
        return
    if date := date_of(request):
        yield f"{date:%Y-%m-%dT%H:%M:%SZ}"
    ids = "/".join(name[-_ID_CHARS:] for name in (request.session, request.thread) if name)
    yield f"{PurePath(request.project or '').name} {ids}".strip()


def _split(counts: Counts) -> str:
    return f"read {counts.read:,}, written {counts.written:,}, plain {counts.prompt - counts.read - counts.written:,}"
