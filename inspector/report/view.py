"""An analysis as one reader gets it: with or without its prompts' text, and with lists of some length."""

from collections.abc import Sequence

from msgspec import Struct

from inspector.analysis.history import MOST_WORST
from inspector.analysis.result import Analysis
from inspector.report.parts import Section, note
from inspector.report.redactor import Redactor


class View(Struct, frozen=True):
    analysis: Analysis
    redactor: Redactor
    everything: bool = False
    # None for a page, which has room for long lists.
    terminal_width: int | None = None

    def limit(self, in_terminal: int, on_page: int = MOST_WORST) -> int | None:
        return None if self.everything else in_terminal if self.terminal_width else on_page

    def more(self, listed: Sequence[object], total: int) -> Section:
        if len(listed) < total:
            yield note(f"… and {total - len(listed):,} more. --all lists them.")
