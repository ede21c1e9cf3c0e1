"""The one request type that every log format is read into."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.text.chat import Chat


@dataclass(frozen=True, slots=True)
class Place:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: tuple[int, ...]


Prompt = Chat | Text | Tokens


@dataclass(frozen=True, slots=True)
class Request:
    place: Place
    prompt: Prompt
    salt: str | None = None
    # As logged, and unchecked: they matter only to an engine that generates.
    sampling: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Skipped:
    place: Place
    reason: str


@dataclass(frozen=True, slots=True)
class Log:
    requests: list[Request]
    skipped: list[Skipped]
