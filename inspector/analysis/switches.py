"""Follows conversations across models, which the diagnoser does not, as each model has a cache of its own."""

from itertools import accumulate
from typing import NamedTuple

from cachebox import LRUCache

from engine.text.chat import Chat, content_text
from inspector.analysis.losses import Losses
from inspector.diagnosis.document import SYSTEM_ROLES
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.request import Request

# As many turns as the longest log that is held in memory has.
_MOST_TURNS = 20_000


class Turn(NamedTuple):
    number: int
    model: str | None
    prompt_tokens: int


class Switches:
    def __init__(self, most_turns: int = _MOST_TURNS) -> None:
        # What each request lost because its conversation came from another model.
        self.losses = Losses()
        # By the messages that a request ended with: the latest such request for each model.
        self._ends: LRUCache[int, dict[str | None, Turn]] = LRUCache(most_turns)

    def add(self, report: MissReport) -> int | None:
        """In order of arrival. Returns the index of the turn before it."""
        model, keys = report.request.model, _keys(report.request)
        earlier = next(filter(None, map(self._ends.get, reversed(keys[:-1]))), {})
        previous = earlier.get(model) or next(reversed(earlier.values()), None)
        if previous and previous.model != model:
            lost = min(previous.prompt_tokens, report.prompt_tokens) - report.cached_tokens
            if lost > 0:
                self.losses.add(report.index, lost)
        for key in keys[-1:]:
            self._ends.setdefault(key, {})[model] = Turn(report.index, model, report.prompt_tokens)
        return previous.number if previous else None


def _keys(request: Request) -> list[int]:
    """For each message, a hash of the conversation up to it. System prompts are left out: many name the model."""
    messages = request.prompt.messages if isinstance(request.prompt, Chat) else ()
    texts = (content_text(one.get("content") or "") for one in messages if one.get("role") not in SYSTEM_ROLES)
    return list(accumulate(texts, lambda key, text: hash((key, text)), initial=hash(request.salt)))[1:]
