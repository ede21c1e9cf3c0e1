"""What a kind of cache adds to an analysis. By default that is nothing."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from inspector.analysis.finding import Conclusion, Finding, with_figures, worth_telling
from inspector.analysis.losses import Losses
from inspector.analysis.replayer import Change, Replayer
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.log import Log
from inspector.predict.keys import KeyedRequest
from inspector.prompts.encoder import Encoder

if TYPE_CHECKING:
    from inspector.analysis.result import Analysis


class Advisor:
    def __init__(self, replayer: Replayer) -> None:
        self.replayer, self.history = replayer, replayer.history
        # What was left undone because the log is long, as sentences.
        self.shortcuts: list[str] = []

    def begin(self, log: Log, encoder: Encoder) -> None:
        """Called before a log is replayed. A dashboard has no log, and calls only `conclude`."""

    def watch(self, keyed: KeyedRequest, report: MissReport) -> None:
        """Gets each request of a log as it is replayed, while it still has its text."""

    def support(self, change: Change, ideal_saving: int) -> tuple[Change, list[str]]:
        """A fix of the prompts, with whatever else this cache needs for it to pay; and those additions in words."""
        return change, []

    def conclude(self, of_prompts: Conclusion) -> Conclusion:
        """Adds the findings where the cache is at fault."""
        return of_prompts

    def describe(self, analysis: "Analysis") -> "Analysis":
        """Adds the parts of a report that only this cache has."""
        return analysis

    def losses(self, *causes: Cause) -> Losses:
        """The tokens that these causes cost each request. Empty if that is too little for a finding."""
        found, tokens = self.history.cache_losses, self.history.sums.prompt_tokens
        losses = Losses.total(found[cause] for cause in causes if cause in found)
        return losses if worth_telling(losses, tokens, tokens) else Losses()

    def losses_by_application(self, cause: Cause) -> Iterator[tuple[int, Losses]]:
        """Of the applications where it is enough for a finding."""
        history, found = self.history, dict[int, Losses]()
        for index, tokens in history.cache_losses.get(cause, Losses()).items():
            found.setdefault(history.application_of(index) or 0, Losses()).add(index, tokens)
        for application, losses in found.items():
            if worth_telling(losses, history.application_tokens[application], history.sums.prompt_tokens):
                yield application, losses

    def with_fix(self, finding: Finding, change: Change, advice: str = "") -> Finding:
        after = self.replayer.totals(change)
        finding = finding.with_advice(advice or finding.cause.advice)
        return with_figures(finding, self.replayer.now, after, change) if after else finding
