"""One cache as we follow it: its timeline, each prompt's cause, and the text of its ids."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec import Struct

from engine.cache.spec import CacheSpec
from inspector.analysis.finding import confirmed_by
from inspector.diagnosis.attributor import MissAttributor
from inspector.diagnosis.cause import Loss
from inspector.diagnosis.diagnoser import NOT_COMPARED
from inspector.diagnosis.memory import Memory
from inspector.diagnosis.miss_report import Confirmed, MissReport
from inspector.prompts.encoder import Encoder
from inspector.simulation.deployment import Deployment
from inspector.view.attribution import EventAttribution
from inspector.view.cache import CacheView
from inspector.view.findings import Ranking, rank
from inspector.view.prompts import PromptView
from inspector.view.source import deployment_of
from inspector.view.timeline import Timeline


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


class Pool(Struct, frozen=True):
    """Which of a stream's caches: its main one, or another rank, tier or group."""

    name: str = ""
    # False for a tier or a group.
    is_replica: bool = True


class Session:
    def __init__(self, stats: StreamStats, pool: Pool, encoder: Encoder, memory: Memory, *, decodes: bool) -> None:
        """`decodes` is whether the encoder's tokenizer is the one that the events' ids came from."""
        self.stats = stats
        self.pool = pool
        self.encoder = encoder
        self.decodes = decodes
        # How far the clock of its events is ahead of ours.
        self.clock_offset = 0.0
        self.attribution = EventAttribution(
            lambda spec: MissAttributor(self.encoder, spec, memory),
            lambda prompt: self.encoder.with_text(prompt) if self.decodes else prompt,
        )
        self.timeline = Timeline(self.attribution.annotate)
        # From the latest findings, and the requests with a change in their text that those took in.
        self.confirmed: Confirmed = {}
        self._judged: Collection[int] = ()

    @property
    def title(self) -> str:
        return f"{self.stats.name} {self.pool.name}".strip()

    @property
    def ready(self) -> bool:
        return self.timeline.live.info is not None and self.timeline.live.failure is None

    def text(self, token_ids: Sequence[int]) -> str:
        """Of a block on its own. A character that its edge cuts shows as `⋯`."""
        if not self.decodes:
            return self._id_text(token_ids)
        text = self.encoder.tokenizer.decode(token_ids)
        whole = text.strip("\ufffd")
        return "⋯" * text.startswith("\ufffd") + whole + "⋯" * (text.endswith("\ufffd") and bool(whole))

    def block_text(self, token_ids: Sequence[int], position: int) -> str:
        """Of one block of a prompt. A character that an edge cuts goes to the block where it ends."""
        info = self.timeline.live.info
        step = info.ids_per_block if info else 1
        return self.span_text(token_ids, position * step, (position + 1) * step)

    def span_text(self, token_ids: Sequence[int], start: int, end: int) -> str:
        if self.decodes:
            return self.encoder.tokenizer.decode_span(token_ids, start, end)
        return self._id_text(token_ids[start:end]) if start < len(token_ids) else "the rest, short of a block"

    def ranking(self, view: CacheView, *, text_only: bool = False) -> Callable[[], Ranking]:
        """Takes that moment's reports now, and returns the slow work on them, which can run on a thread."""
        deployment = deployment_of(view.info) if view.info else Deployment(CacheSpec(1))
        return partial(rank, view.reports(), self.encoder, deployment, text_only=text_only)

    def confirming(self) -> Callable[[], None]:
        """Likewise, the work that decides which changes in the prompts so far are causes."""
        live = self.timeline.live
        work, judged = self.ranking(live, text_only=True), {r.index for r in live.reports() if r.diagnosis.losses}

        def confirm() -> None:
            self.confirmed, self._judged = confirmed_by(work().findings), judged

        return confirm

    def confirm_causes(self) -> None:
        if self.attribution.blames_text:
            self.confirming()()

    def losses(self, prompt: PromptView) -> list[Loss]:
        return prompt.report.losses(self.confirmed) if prompt.report else []

    def is_judged(self, report: MissReport) -> bool:
        """Whether the findings have taken in the changes in its text, if it has any."""
        return not report.diagnosis.losses or report.index in self._judged

    def cause_label(self, prompt: PromptView) -> str:
        """Empty for a prompt that lost nothing but its own new text."""
        report = prompt.report
        if report and (cause := report.cause(self.confirmed)):
            return cause.label
        if report and not self.is_judged(report):
            return "…"
        return "" if not prompt.leading_miss else "cold" if report and report.diagnosis is not NOT_COMPARED else "?"

    def _id_text(self, token_ids: Sequence[int]) -> str:
        info = self.timeline.live.info
        return ("hash " if info and info.ids_per_block < info.block_size else "ids ") + " ".join(map(str, token_ids))
