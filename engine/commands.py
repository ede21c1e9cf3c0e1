"""Everything a parent process can ask of its engine."""

from msgspec import Struct, field

from engine.config import EngineConfig, SamplingParams


class Start(Struct, frozen=True):
    """The first command. It can come late: the child imports torch in the meantime."""

    config: EngineConfig


class Submit(Struct, frozen=True):
    request: int
    token_ids: tuple[int, ...]
    salt: str | None = None
    sampling: SamplingParams = field(default_factory=SamplingParams)
    # Partitions the cache as an adapter would, for a log of several models.
    namespace: str | None = None


class Cancel(Struct, frozen=True):
    request: int


class Clear(Struct, frozen=True):
    pass


class Teach(Struct, frozen=True):
    """For the lessons' process: drop the engine and its cache, keep the weights, and run this lesson on a new one."""

    lesson: str


Command = Start | Submit | Cancel | Clear | Teach
