"""Everything a parent process can ask of its engine."""

from dataclasses import dataclass, field

from engine.config import EngineConfig, SamplingParams


@dataclass(frozen=True, slots=True)
class Start:
    """The first command. It can come late: the child imports torch in the meantime."""

    config: EngineConfig


@dataclass(frozen=True, slots=True)
class Submit:
    request: int
    token_ids: tuple[int, ...]
    salt: str | None = None
    sampling: SamplingParams = field(default_factory=SamplingParams)
    # Partitions the cache as an adapter would, for a log of several models.
    namespace: str | None = None


@dataclass(frozen=True, slots=True)
class Cancel:
    request: int


@dataclass(frozen=True, slots=True)
class Clear:
    pass


Command = Start | Submit | Cancel | Clear
