"""What a lesson is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from engine.config import EngineConfig
from engine.defaults import DEFAULT_BLOCK_SIZE
from inspector.lessons.picture import Picture

if TYPE_CHECKING:
    from inspector.lessons.lab import Lab


class Subject(Enum):
    """What a lesson teaches from. It is in view under the card at any size of screen, and other panels give way."""

    PICTURE = auto()
    PROMPTS = auto()
    BLOCK_MAP = auto()
    EVICTION_ORDER = auto()
    TREE = auto()


class Result(Struct, frozen=True):
    text: str
    # What was measured, for the lesson's test.
    figures: Mapping[str, float | bool]
    # Its first row is the heading.
    table: Sequence[Sequence[str]] = ()
    # What to select: a prompt, or one of its blocks.
    prompt: int | None = None
    block: int | None = None
    picture: Picture | None = None
    # The prompts whose misses are a fault that the lesson is about. No other prompt of a lesson shows a cause.
    flagged: Sequence[int] = ()


class LessonStep(Struct, frozen=True):
    text: str
    question: str
    run: Callable[["Lab"], Result]


@dataclass(slots=True)
class Lesson:
    name: str
    title: str
    # Something to try at the end.
    exercise: str
    subject: Subject
    num_blocks: int = 48
    # It must divide the default, as all lessons share one KV tensor.
    block_size: int = DEFAULT_BLOCK_SIZE
    # Whether its exercise is done on the picture, and not on the dashboard.
    ends_on_picture: bool = False
    # For a lesson that does not run the loaded model: whose rules it replays.
    replays: str | None = None
    steps: list[LessonStep] = field(default_factory=list)

    def step(self, text: str, question: str) -> Callable[[Callable[["Lab"], Result]], None]:
        return lambda run: self.steps.append(LessonStep(text, question, run))

    def configured(self, config: EngineConfig) -> EngineConfig:
        return replace(config, num_blocks=self.num_blocks, block_size=self.block_size)
