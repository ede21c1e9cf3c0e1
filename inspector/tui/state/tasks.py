"""The slow work that the panels of one cache need, with its latest results."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from inspector.tui.background import Sliced, Threaded
from inspector.view import duplicates, prefix_tree
from inspector.view.cache import CacheView
from inspector.view.findings import Ranking
from inspector.view.prompt_fix import FixedPair, fix_prompt, has_fix
from inspector.view.prompts import PromptView
from inspector.view.session import Session

_AT_ONCE_SECONDS = 0.003


class Tasks:
    """Each copies what it needs when it starts, as the view moves on while it runs."""

    def __init__(self, session: Session) -> None:
        self.tree: Sliced[prefix_tree.Tree] = Sliced(prefix_tree.Tree())
        self.duplicates: Sliced[duplicates.Duplicates] = Sliced(duplicates.Duplicates())
        self.ranking: Threaded[Ranking] = Threaded(Ranking())
        self.fixed_pair: Threaded[FixedPair | None] = Threaded(None)
        # Nobody asked for this one, and keys are slower while it runs, so it gets a fiftieth of the time.
        self.confirming: Threaded[None] = Threaded(None, rest=49)
        self._session = session

    @property
    def all(self) -> Sequence[Sliced[Any] | Threaded[Any]]:
        return (self.tree, self.duplicates, self.ranking, self.fixed_pair, self.confirming)

    def want_tree(self, view: CacheView) -> None:
        self.tree.want(view.changed_at, lambda: prefix_tree.build(list(view.pool.blocks), view.spec.full_group or 0))
        # A small one is done at once, and so shows the same moment as the other panels.
        self.tree.advance(time.monotonic() + _AT_ONCE_SECONDS)

    def want_duplicates(self, views: Sequence[CacheView]) -> None:
        changes = tuple(view.changed_at for view in views)
        self.duplicates.want(changes, lambda: duplicates.find([list(view.pool.blocks) for view in views]))

    def want_ranking(self, view: CacheView) -> None:
        self.ranking.want((view.num_prompts, view.prompt_tokens, len(view.active)), lambda: self._session.ranking(view))

    def want_fix(self, prompt: PromptView, block_size: int) -> None:
        if (report := prompt.report) and has_fix(report):
            self.fixed_pair.want(prompt.id, lambda: partial(fix_prompt, report, self._session.encoder, block_size))

    def want_causes(self) -> None:
        if (attribution := self._session.attribution).blames_text:
            self.confirming.want(attribution.changes, self._session.confirming)

    def stop(self) -> None:
        """Those of a view that is being left."""
        for task in (self.tree, self.duplicates, self.ranking):
            task.stop()
