"""One cache as we follow it: its timeline, each prompt's cause, and the text of its ids."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from engine import events as ev
from engine.cache.keys import blocks_for
from inspector.analysis.observer import Observer
from inspector.config.settings import Settings
from inspector.diagnosis import ledger
from inspector.diagnosis.cause import Loss
from inspector.diagnosis.diagnoser import NOT_COMPARED
from inspector.diagnosis.memory import Memory
from inspector.diagnosis.miss_report import Confirmed, MissReport
from inspector.logs.request import Missing
from inspector.prompts.encoder import Encoder
from inspector.prompts.prices import Pricing, parse_prices
from inspector.view.attribution import EventAttribution
from inspector.view.cache import Annotation, CacheView
from inspector.view.calls import Call, CallBook
from inspector.view.findings import Ranking, rank
from inspector.view.prompts import PromptView
from inspector.view.run_history import RunHistory
from inspector.view.source import setup_of
from inspector.view.timeline import Timeline
from inspector.view.totals import Totals

# In place of a cause.
FIRST_SEEN, CHECKING, NOT_CHECKED = "first seen", "checking…", "not checked"
# As in `<|im_start|>system`, where a block's edge may have cut the role.
_MARKER = re.compile(r"<\|im_start\|>\w*|<\|\w+\|>(?:(?:system|user|assistant|tool)\b)?")


@dataclass(slots=True)
class StreamStats:
    """One stream of events, which may tell of several caches."""

    name: str
    # The engine at its other end, once that is known.
    kind: str = ""
    # None where there is no socket.
    connected: bool | None = None
    batches: int = 0
    missed_batches: int = 0
    malformed: int = 0
    first_sequence: int | None = None
    # Removals of blocks that we never saw stored.
    unknown_removals: int = 0
    # The name that its server's metrics give its model.
    model: str | None = None


class CacheId(Struct, frozen=True):
    """Which of a stream's caches: its main one, or another rank, tier or group."""

    name: str = ""
    # False for a tier or a group.
    is_replica: bool = True


class WatchedCache:
    def __init__(
        self,
        stats: StreamStats,
        cache_id: CacheId,
        encoder: Encoder,
        memory: Memory,
        settings: Settings,
        *,
        decodes: bool,
    ) -> None:
        """`decodes` is whether the encoder's tokenizer is the one that the events' ids came from."""
        self.stats, self.id, self.plain_encoder, self.decodes = stats, cache_id, encoder, decodes
        self._memory, self.settings = memory, settings
        # How far the clock of its events is ahead of ours.
        self.clock_offset = 0.0
        self.totals = Totals()
        self.start_over()

    def start_over(self) -> None:
        """Forgets all events."""
        self.attribution = EventAttribution(
            self._observer_for, lambda prompt: self.encoder.with_text(prompt) if self.decodes else prompt
        )
        self.timeline, self.run = Timeline(self._annotate), RunHistory()
        # Requests that a lesson made to miss. They show no cause, and are part of no finding.
        self.intended: Collection[int] = ()
        # The live view's findings, as last worked out.
        self.latest = Ranking()
        # The causes that those findings confirm, and the requests with changed text that they covered.
        self.confirmed: Confirmed = {}
        self._judged: Collection[int] = ()

    def _observer_for(self, info: ev.Ready | None) -> Observer:
        self.setup = setup_of(info)
        prices = None if self.settings.prices is None else parse_prices(self.settings.prices)
        pricing = Pricing(prices, self.setup.price_factors, self.setup.facts.bills_writes)
        # With --model, the user has said what really runs under the log's names.
        self._pricing = pricing if prices or not self.settings.model else None
        self.calls = CallBook(self.setup, self._pricing)
        self._encoders: dict[Encoder, Encoder] = {}
        return Observer(self.setup, self.encoder, self._memory)

    @property
    def encoder(self) -> Encoder:
        """For its kind of cache. A recording brings its tokenizer, and so a new plain encoder, as it plays."""
        if self.plain_encoder not in self._encoders:
            self._encoders[self.plain_encoder] = self.setup.encoder(self.plain_encoder)
        return self._encoders[self.plain_encoder]

    @property
    def title(self) -> str:
        return f"{self.stats.name} {self.id.name}".strip()

    @property
    def ready(self) -> bool:
        return self.timeline.live.info is not None and self.timeline.live.failure is None

    def text(self, token_ids: Sequence[int]) -> str:
        """The text of a block on its own. A character that its edge cuts shows as `⋯`."""
        if not self.decodes:
            return self._id_text(token_ids)
        text = self.encoder.tokenizer.decode(token_ids)
        whole = text.strip("\ufffd")
        start, end = "⋯" if text.startswith("\ufffd") else "", "⋯" if whole and text.endswith("\ufffd") else ""
        return start + whole + end

    def words(self, token_ids: Sequence[int]) -> str:
        """For a small space: its text without a template's markers and line breaks, unless it has nothing else."""
        text = self.text(token_ids)
        return " ".join(_MARKER.sub(" ", text).split()) or text

    def block_text(self, token_ids: Sequence[int], position: int) -> str:
        """The text of one block of a prompt. A character that an edge cuts goes to the block where it ends."""
        info = self.timeline.live.info
        step = info.ids_per_block if info else 1
        return self.span_text(token_ids, position * step, (position + 1) * step)

    def span_text(self, token_ids: Sequence[int], start: int, end: int) -> str:
        if self.decodes:
            return self.encoder.tokenizer.decode_span(token_ids, start, end)
        return self._id_text(token_ids[start:end]) if start < len(token_ids) else "the rest, short of a block"

    def ranking(self, view: CacheView) -> Callable[[], Ranking]:
        """Takes that moment's reports now, and returns the slow work on them, which can run on a thread."""
        setup, encoder = setup_of(view.info), self.encoder
        reports = [_without_losses(one) if one.index in self.intended else one for one in view.reports()]
        is_live, unreplayed = view is self.timeline.live, view.unreplayed()

        def work() -> Ranking:
            ranking = rank(reports, setup, encoder, self.settings, {} if is_live else self.confirmed, unreplayed)
            if view is self.timeline.live:
                # The rows, the header and the findings then all tell of the same ones.
                self.confirmed, self.latest = ranking.conclusion.confirmed, ranking
                self._judged = {report.index for report in reports if report.diagnosis.losses}
                self.calls.judge(reports, ranking.conclusion)
            return ranking

        return work

    def confirm_causes(self) -> None:
        """Decides which changes in the prompts so far are causes."""
        if self.attribution.blames_text or self.attribution.has_fields:
            self.ranking(self.timeline.live)()

    def losses(self, prompt: PromptView) -> list[Loss]:
        report = prompt.report
        return self.latest.conclusion.losses_of(report) if report and prompt.id not in self.intended else []

    def call(self, prompt: PromptView) -> Call | None:
        """None until a hosted cache has served it."""
        return self.calls.by_id.get(prompt.id) if prompt.report or not prompt.active else None

    def missed(self, prompt: PromptView) -> bool:
        """Whether it broke a hosted cache, or missed the first block of any other."""
        return call.broke is not None if (call := self.call(prompt)) else prompt.leading_miss

    def blocks_text(self, prompt: PromptView) -> list[str]:
        """The text of each of its blocks. Where the cache has none, it is one text."""
        ids, live = prompt.token_ids, self.timeline.live
        if not live.source.blocks:
            return [self.span_text(ids, 0, len(ids))]
        gap = "" if self.decodes else "\n"
        return [self.block_text(ids, at) + gap for at in range(blocks_for(prompt.num_tokens, live.spec.block_size))]

    def is_judged(self, report: MissReport) -> bool:
        """Whether the findings have taken in the changes in its text, if it has any."""
        return not report.diagnosis.losses or report.index in self._judged or report.index in self.intended

    def cause_name(self, prompt: PromptView) -> str:
        """Empty for a prompt that lost nothing but its own new text."""
        report, losses = prompt.report, self.losses(prompt)
        if losses or prompt.id in self.intended:
            return losses[0].cause.name if losses else ""
        if report and not self.is_judged(report):
            return CHECKING
        is_compared = report and report.diagnosis is not NOT_COMPARED
        return "" if not prompt.leading_miss else FIRST_SEEN if is_compared else NOT_CHECKED

    def why_computed(self, prompt: PromptView) -> str:
        """For a partial hit that has no cause: why some of its full blocks were computed. Otherwise empty."""
        report, size = prompt.report, self.timeline.live.spec.block_size
        if report is None or prompt.id in self.intended or self.cause_name(prompt):
            return ""
        if report.cached_tokens // size == report.prompt_tokens // size or not self.setup.facts.unit:
            return ""
        if report.diagnosis is NOT_COMPARED:
            return NOT_CHECKED
        if report.ledger[ledger.PROMPT_CHANGED] > report.ledger[ledger.FIRST_SEEN]:
            return "changed"
        if report.diagnosis.shared_tokens != report.prompt_tokens:
            return "new text"
        return "" if report.call else "last token"

    def cause_label(self, prompt: PromptView) -> str:
        """`cause_name`, with a loss in one word."""
        losses = self.losses(prompt)
        return losses[0].cause.label if losses else self.cause_name(prompt)

    def _annotate(self, event: ev.Event, number: int, view: CacheView) -> Annotation:
        known = self.attribution.annotate(event, number, view)
        if isinstance(known, MissReport) and not ((seen := view.prompts.get(known.index)) and seen.report):
            self.run.add(known.index, known.prompt_tokens, known.cached_tokens)
        self._count(event, known, view)
        if view.source.calls and isinstance(known, MissReport):
            self.calls.add(known, number, self.latest.conclusion)
        elif view.source.calls and known and isinstance(event, ev.RequestFinished) and event.reason != "refused":
            self.calls.add(MissReport.unreplayed(known.request), number, self.latest.conclusion)
        return known

    def _count(self, event: ev.Event, known: Annotation, view: CacheView) -> None:
        """A request counts once it has ended, as its server may yet refuse it."""
        if isinstance(event, ev.ServerCounted):
            self.totals.add_counted(view.counted, event)
        elif isinstance(event, ev.ChainStored) and event.queued and isinstance(known, MissReport):
            self.totals.add(known, self._pricing)
        elif isinstance(event, ev.RequestFinished) and event.reason != "refused":
            if report := known if isinstance(known, MissReport) else view.prompts[event.request].report:
                self.totals.add(report, self._pricing)
            elif known and isinstance(known.request.prompt, Missing):
                self.totals.add(MissReport.unreplayed(known.request), self._pricing)

    def _id_text(self, token_ids: Sequence[int]) -> str:
        info = self.timeline.live.info
        return ("hash " if info and info.ids_per_block < info.block_size else "ids ") + " ".join(map(str, token_ids))


def _without_losses(report: MissReport) -> MissReport:
    return replace(report, cache_losses=(), diagnosis=replace(report.diagnosis, losses=()))
