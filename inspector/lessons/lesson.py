"""What a lesson is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec import Struct

from engine.defaults import DEFAULT_BLOCK_SIZE
from inspector.lessons.picture import Picture

if TYPE_CHECKING:
    from inspector.lessons.lab import Lab


# In a class: to read a step, predict and discuss; and as long again for the exercise.
_MINUTES_A_STEP = 2


class Result(Struct, frozen=True):
    text: str
    # What was measured, for the lesson's test.
    figures: Mapping[str, float | bool]
    picture: Picture
    # Its first row is the heading.
    table: Sequence[Sequence[str]] = ()
    # What the dashboard's panels select.
    prompt: int | None = None
    # The picture to predict from, where that is not the answer's with its outcomes hidden.
    before: Picture | None = None
    # The prompts whose misses are a fault that the lesson is about. No other prompt of a lesson shows a cause.
    flagged: Sequence[int] = ()

    @property
    def question_picture(self) -> Picture:
        return self.before or self.picture.unanswered()


class LessonStep(Struct, frozen=True):
    text: str
    question: str
    run: Callable[["Lab"], Result]


@dataclass(slots=True)
class Lesson:
    name: str
    title: str
    # Something to try at the end. A command stands between backticks.
    exercise: str
    num_blocks: int = 48
    block_size: int = DEFAULT_BLOCK_SIZE
    # For a lesson that shows time: about how many tokens follow its prefix, which `Lab.lengthened` sizes.
    computed_on_a_hit: int | None = None
    # Whether each step plays on the block map under its picture, where there is room.
    shows_pool: bool = False
    # Whether its exercise is done on the picture, and not on the dashboard.
    ends_on_picture: bool = False
    # For a lesson that does not run the loaded model: whose rules it replays.
    replays: str | None = None
    steps: list[LessonStep] = field(default_factory=list)

    def step(self, text: str, question: str) -> Callable[[Callable[["Lab"], Result]], None]:
        return lambda run: self.steps.append(LessonStep(text, question, run))

    @property
    def minutes(self) -> int:
        return _MINUTES_A_STEP * (len(self.steps) + 1)
