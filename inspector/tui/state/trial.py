"""The changes that the what-if view is trying."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from inspector.analysis.finding import Finding
from inspector.analysis.replayer import Change, Replayer
from inspector.predict.blocks.deployment import Deployment
from inspector.view.findings import Subject, subject


@dataclass(slots=True)
class Trial:
    # The findings whose fixes are made.
    fixed: set[Subject] = field(default_factory=set)
    # None for the server as it is.
    deployment: Deployment | None = None
    # For a hosted cache: by option, its choice.
    chosen: dict[str, str] = field(default_factory=dict)

    def toggle(self, finding: Finding) -> None:
        if server := _server_of(finding):
            self.deployment = None if self.has(finding) else server
        elif finding.change:
            self.fixed ^= {subject(finding)}

    def has(self, finding: Finding) -> bool:
        return self.deployment == server if (server := _server_of(finding)) else subject(finding) in self.fixed

    def change(self, findings: Sequence[Finding], replayer: Replayer) -> Change:
        ticked = (finding.change for finding in findings if self.has(finding))
        return replayer.combined([*ticked, Change(setup=self.deployment)])


def _server_of(finding: Finding) -> Deployment | None:
    """The server that its fix sets up. That takes the place of any other on trial."""
    return finding.change.setup if isinstance(finding.change.setup, Deployment) else None
