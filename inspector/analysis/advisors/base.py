"""What a kind of cache adds to an analysis. By default that is nothing."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from inspector.analysis.advisors.models import model_switches
from inspector.analysis.finding import Conclusion, Finding, worth_telling
from inspector.analysis.losses import Losses
from inspector.analysis.replayer import Replayer
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.log import Log
from inspector.predict.keys import KeyedRequest
from inspector.prompts.encoder import Encoder

if TYPE_CHECKING:
    from inspector.analysis.result import Analysis


class Advisor:
    # Whether its fixes change requests. That takes their text, and one such fix can bring out another fault.
    edits_requests = False

    def __init__(self, replayer: Replayer) -> None:
        self.replayer, self.history = replayer, replayer.history
        # What was left undone because the log is long, as sentences.
        self.shortcuts: list[str] = []

    def begin(self, log: Log, encoder: Encoder) -> None:
        """Called before a log is replayed. A dashboard has no log, and calls only `conclude`."""

    def watch(self, keyed: KeyedRequest, report: MissReport) -> None:
        """Gets each request of a log as it is replayed, while it still has its text."""

    def findings(self) -> Iterable[Finding]:
        """Those where the prompts' text is not at fault, each with its fix. The planner tells which fixes pay."""
        return model_switches(self.replayer)

    def last_steps(self, made: Sequence[Finding]) -> list[Finding]:
        """Changes that pay once all others are `made`, though no token is lost for want of them."""
        return []

    def declined(self, finding: Finding, dearer: float) -> Finding | None:
        """For a finding whose fix would raise the bill by the share `dearer`. None if it is then no fault."""
        # A fault in the text gets here only if its fix wins tokens back on a cache that keeps everything.
        return finding.declined(dearer) if finding.keys else finding.declined(dearer).as_advisory()

    def conclude(self, found: Conclusion) -> Conclusion:
        """Has the last word on the planned findings."""
        return found

    def describe(self, analysis: "Analysis") -> "Analysis":
        """Adds the parts of a report that only this cache has."""
        return analysis

    def losses(self, *causes: Cause) -> Losses:
        """The tokens that these causes cost each request. Empty if that is too little for a finding."""
        found, tokens = self.history.cache_losses, self.history.sums.prompt_tokens
        losses = Losses.total(found[cause] for cause in causes if cause in found)
        return losses if worth_telling(losses, tokens, self.history) else Losses()

    def losses_by_application(self, cause: Cause) -> Iterator[tuple[int, Losses]]:
        """Of the applications where it is enough for a finding."""
        history, found = self.history, dict[int, Losses]()
        for index, tokens in history.cache_losses.get(cause, Losses()).items():
            found.setdefault(history.application_of(index) or 0, Losses()).add(index, tokens)
        for application, losses in found.items():
            if worth_telling(losses, history.application_tokens[application], history):
                yield application, losses
