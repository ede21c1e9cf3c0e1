"""What the panels share: the view, and what is selected in it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from engine.text.tokenizer import Tokenizer
from inspector.live.prompts import PromptView
from inspector.live.session import Session
from inspector.live.view import CacheView


@dataclass(slots=True)
class Board:
    session: Session
    # Redraws the panels.
    changed: Callable[[], None]
    prompt_id: int | None = None
    # While a block is selected, the detail panel shows it in place of the prompt.
    block: int | None = None
    # Whether the selection moves to each new prompt.
    following: bool = True
    # How often the user has asked to follow, which also sends the events to their end.
    follows: int = 0
    misses_only: bool = False
    # Derived by `update`: the prompts listed, and the selected one's blocks by position.
    listed: list[PromptView] = field(default_factory=list)
    resident: dict[int, int] = field(default_factory=dict)
    lit: frozenset[int] = frozenset()

    @property
    def view(self) -> CacheView:
        return self.session.view

    @property
    def tokenizer(self) -> Tokenizer:
        return self.session.encoder.tokenizer

    @property
    def block_size(self) -> int:
        return self.view.info.block_size if self.view.info else self.session.config.block_size

    @property
    def prompt(self) -> PromptView | None:
        return None if self.prompt_id is None else self.view.prompts.get(self.prompt_id)

    def update(self) -> None:
        self.listed = [p for p in self.view.prompts.values() if p.leading_miss or not self.misses_only]
        if self.following:
            self.prompt_id = self.listed[-1].id if self.listed else None
        self.resident = self.view.resident(self.prompt) if self.prompt else {}
        self.lit = frozenset(self.resident.values())

    def select_prompt(self, prompt_id: int) -> None:
        self.prompt_id, self.block, self.following = prompt_id, None, False
        self.changed()

    def select_block(self, block: int) -> None:
        self.block = block
        self.changed()

    def follow(self) -> None:
        self.block, self.following = None, True
        self.follows += 1
        self.changed()
