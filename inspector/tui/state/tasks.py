"""The slow work that the panels of one cache need, with its latest results."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from inspector.analysis.finding import Finding
from inspector.runtime.background import Sliced, Threaded
from inspector.tui.state.trial import Trial
from inspector.view import duplicates, fleet, prefix_tree
from inspector.view.cache import CacheView
from inspector.view.findings import Ranking
from inspector.view.groups import GroupBy, RequestGroup, groups_of
from inspector.view.prompt_diff import PromptDiff, prompt_diff
from inspector.view.prompt_fix import FixedPair, fix_prompt, has_fix
from inspector.view.prompts import PromptView
from inspector.view.watched_cache import WatchedCache
from inspector.view.what_if import WhatIf, what_if

_AT_ONCE_SECONDS = 0.003


class Tasks:
    """Each task copies what it needs when it starts, as the view moves on while it runs."""

    def __init__(self, watched: WatchedCache) -> None:
        self.tree: Sliced[prefix_tree.Tree] = Sliced(prefix_tree.Tree())
        self.duplicates: Sliced[duplicates.Duplicates] = Sliced(duplicates.Duplicates())
        self.ranking: Threaded[Ranking] = Threaded(Ranking())
        self.fleet: Threaded[list[Ranking]] = Threaded([], rest=19)
        self.fixed_pair: Threaded[FixedPair | None] = Threaded(None)
        # Confirms the rows' causes in every view. Keys are slower while it runs, so it gets a fiftieth of the time.
        self.confirming: Threaded[Ranking] = Threaded(Ranking(), rest=49)
        self.groups: Threaded[list[RequestGroup]] = Threaded([])
        self.diff: Threaded[PromptDiff | None] = Threaded(None)
        self.what_if: Threaded[WhatIf | str | None] = Threaded(None)
        self._watched = watched

    @property
    def all(self) -> Sequence[Sliced[Any] | Threaded[Any]]:
        return (
            self.tree,
            self.duplicates,
            self.ranking,
            self.fleet,
            self.fixed_pair,
            self.confirming,
            self.groups,
            self.diff,
            self.what_if,
        )

    def want_tree(self, view: CacheView) -> None:
        self.tree.want(view.changed_at, lambda: prefix_tree.build(list(view.pool.blocks), view.spec.full_group or 0))
        # A small tree is built at once, and so shows the same moment as the other panels.
        self.tree.advance(time.monotonic() + _AT_ONCE_SECONDS)

    def want_duplicates(self, views: Sequence[CacheView]) -> None:
        changes = tuple(view.changed_at for view in views)
        self.duplicates.want(changes, lambda: duplicates.find([list(view.pool.blocks) for view in views]))

    def want_fleet(self, replicas: Sequence[WatchedCache]) -> None:
        self.fleet.want(fleet.changes(replicas), lambda: fleet.rankings(replicas))

    @property
    def routing(self) -> tuple[Finding, Ranking] | None:
        """The finding that no replica shows on its own."""
        found = ((finding, ranking) for ranking in self.fleet.result for finding in ranking.findings)
        return next((pair for pair in found if pair[0].cause.kind == "routing"), None)

    def want_ranking(self, view: CacheView) -> None:
        self.ranking.want((_traffic(view), len(self._watched.intended)), lambda: self._watched.ranking(view))

    def want_groups(self, view: CacheView, by: GroupBy) -> None:
        """Their figures come at once, and their costs and findings once those are known."""
        key, ranking = (_traffic(view), by, self.ranking.key), self.ranking.result
        pricing = ranking.replayer.pricing if ranking.replayer else None
        self.groups.want(key, lambda: partial(groups_of, view.reports(), by, pricing, ranking.all))

    def want_diff(self, old: PromptView, new: PromptView) -> None:
        self.diff.want((old.id, new.id), lambda: partial(prompt_diff, old, new, self._watched.blocks_text))

    def want_what_if(self, trial: Trial) -> None:
        if replayer := self.ranking.result.replayer:
            change = trial.change(self.ranking.result.findings, replayer)
            chosen = tuple(trial.chosen.items())
            self.what_if.want((self.ranking.key, change, chosen), lambda: partial(what_if, replayer, change, chosen))

    def want_fix(self, prompt: PromptView, block_size: int) -> None:
        if (report := prompt.report) and has_fix(report):
            self.fixed_pair.want(prompt.id, lambda: partial(fix_prompt, report, self._watched.encoder, block_size))

    def want_causes(self) -> None:
        watched = self._watched
        attribution, source = watched.attribution, watched.timeline.live.source
        if attribution.blames_text or attribution.blames_cache or attribution.has_fields or source.calls:
            self.confirming.want(
                (attribution.changes, len(watched.intended)), lambda: watched.ranking(watched.timeline.live)
            )

    def stop(self) -> None:
        """Drops the tasks of a view that is being left."""
        for task in (self.tree, self.duplicates, self.ranking, self.groups, self.diff, self.what_if):
            task.stop()


def _traffic(view: CacheView) -> tuple[int, int, int]:
    return view.num_prompts, view.prompt_tokens, len(view.active)
