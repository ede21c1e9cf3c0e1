"""What a lesson is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

if TYPE_CHECKING:
    from inspector.lessons.lab import Lab


class Result(Struct, frozen=True):
    text: str
    # What was measured, for the lesson's test.
    figures: Mapping[str, float | bool]
    # Its first row is the heading.
    table: Sequence[Sequence[str]] = ()
    # What to light up: a prompt, or one of its blocks; and in which view.
    prompt: int | None = None
    block: int | None = None
    view: Literal["cache", "tree"] = "cache"


class Step(Struct, frozen=True):
    text: str
    question: str
    run: Callable[["Lab"], Result]


@dataclass(slots=True)
class Lesson:
    name: str
    title: str
    # Something to try at the end.
    exercise: str
    num_blocks: int = 48
    # Most lessons keep prompts apart with tenants and clears, whose causes would only distract.
    shows_causes: bool = False
    steps: list[Step] = field(default_factory=list)

    def step(self, text: str, question: str) -> Callable[[Callable[["Lab"], Result]], None]:
        return lambda run: self.steps.append(Step(text, question, run))
