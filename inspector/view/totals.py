"""The sums of all requests that a cache has served. They only grow, and any thread may read them."""

import threading
from dataclasses import replace

from engine import events as ev
from inspector.analysis.sums import Sums
from inspector.diagnosis.ledger import Ledger
from inspector.diagnosis.miss_report import MissReport
from inspector.prompts.prices import Pricing

# Only a run's first requests are ever shown again on another cache, so only this many are remembered.
_REMEMBERED = 10_000


class Totals:
    def __init__(self) -> None:
        self._sums, self._ledger, self._lock = Sums(), Ledger(), threading.Lock()
        self._counted: set[int] = set()

    def add(self, report: MissReport, pricing: Pricing | None) -> None:
        """A request that comes again keeps the figures that it was first counted with."""
        if report.index in self._counted:
            return
        if len(self._counted) < _REMEMBERED:
            self._counted.add(report.index)
        with self._lock:
            self._sums.add_report(report, pricing)
            for reason, tokens in report.ledger.items() if report.prompt_tokens else ():
                self._ledger[reason] += tokens

    def add_counted(self, before: ev.ServerCounted | None, now: ev.ServerCounted) -> None:
        """For a server whose own counts come from its metrics, and not with each request."""
        more = now.since(before)
        with self._lock:
            self._sums.reported_prompt_tokens += more.queried_tokens
            self._sums.reported_cached_tokens += more.hit_tokens

    def read(self) -> tuple[Sums, dict[str, int]]:
        """With the uncached tokens by the key of their reason."""
        with self._lock:
            return replace(self._sums), self._ledger.as_json()
