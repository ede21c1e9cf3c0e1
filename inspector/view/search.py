"""Finding prompts and blocks: by their text, tenant, cause and state."""

import re
from collections.abc import Callable, Generator, Sequence
from enum import Enum

from msgspec import Struct

from engine import events as ev
from engine.text.chat import Chat
from inspector.diagnosis.document import text_fields
from inspector.runtime.wording import tenant_name
from inspector.view.blocks import Block
from inspector.view.prompts import PromptView
from inspector.view.watched_cache import WatchedCache

STATES = ("running", "queued", "done", "failed", "cancelled", "hit", "miss")
_FILTER = re.compile(r'(?:^|\s)(tenant|cause|state):(?:"([^"]*)"|(\S*))')
_SLICE = 200


class Order(Enum):
    ARRIVAL = "arrival"
    LOST_TOKENS = "lost tokens"
    HIT_RATE = "hit rate"
    FIRST_TOKEN = "first token"
    LENGTH = "length"


# The most notable come first.
SORT_KEYS: dict[Order, Callable[[WatchedCache, PromptView], float]] = {
    Order.LOST_TOKENS: lambda watched, p: -sum(loss.tokens for loss in watched.losses(p)),
    Order.HIT_RATE: lambda _, p: 2 if p.cached_tokens is None else p.cached_tokens / max(p.num_tokens, 1),
    Order.FIRST_TOKEN: lambda _, p: -(p.ttft_ms or 0),
    Order.LENGTH: lambda _, p: -p.num_tokens,
}


def causes_of(watched: WatchedCache, prompt: PromptView) -> set[str]:
    call = watched.call(prompt)
    causes = [loss.cause for loss in (call.broke.losses if call and call.broke else watched.losses(prompt))]
    return {
        watched.cause_label(prompt),
        watched.cause_name(prompt),
        watched.why_computed(prompt),
        *(name for cause in causes for name in (cause.label, cause.kind, cause.name)),
    }


def states_of(watched: WatchedCache, prompt: PromptView) -> tuple[str, ...]:
    status = {"prefill": "running", "decoding": "running", "preempted": "queued", "stop": "done", "length": "done"}
    status |= dict.fromkeys(("refused", "error", "lost"), "failed")
    states = (prompt.status, status.get(prompt.status, ""))
    if prompt.cached_tokens is None:
        return states
    return (*states, "miss" if prompt.leading_miss or watched.losses(prompt) else "hit")


class Query(Struct, frozen=True):
    """Words to find, and filters such as `tenant:acme cause:clock state:running`. A filter's start is enough."""

    source: str = ""
    text: str = ""
    filters: tuple[tuple[str, str], ...] = ()

    @staticmethod
    def parse(source: str) -> "Query":
        filters = tuple((name, (quoted or bare).casefold()) for name, quoted, bare in _FILTER.findall(source))
        return Query(source.strip(), _fold(_FILTER.sub("", source)).strip(), filters)

    def with_filter(self, word: str) -> str:
        """The source, with `word` in place of its filter of that name."""
        others = _FILTER.sub(lambda found: "" if word.startswith(f"{found[1]}:") else found[0], self.source)
        return f"{others} {word}".strip()

    def admits(self, watched: WatchedCache, prompt: PromptView) -> bool:
        for name, start in self.filters:
            if name == "tenant":
                user = prompt.request and prompt.request.user
                values: Sequence[str] | set[str] = (tenant_name(prompt.salt).casefold(), (user or "").casefold())
            else:
                values = (causes_of if name == "cause" else states_of)(watched, prompt)
            if not any(value and value.startswith(start) for value in values):
                return False
        return True


class TextSearch:
    """Reads each prompt and each block once for one query, a slice at a time."""

    def __init__(self, watched: WatchedCache, text: str) -> None:
        self._watched = watched
        self._text = text
        self.prompts: dict[int, bool] = {}
        # The blocks in which a match ends, in block order.
        self.blocks: list[int] = []
        self.has_run = False
        # A move to the next or previous block that was asked for before any was known.
        self.postponed_move = 0
        self._verdicts: dict[bytes, bool] = {}

    def run(self, prompts: Sequence[PromptView], pool: Sequence[Block]) -> Generator[None, None, None]:
        known, self.prompts = self.prompts, {p.id: self.prompts[p.id] for p in prompts if p.id in self.prompts}
        for prompt in reversed(prompts):
            if prompt.id not in known:
                self.prompts[prompt.id] = self._text in _fold(self._prompt_text(prompt))
                yield
        contents: dict[bytes, ev.CachedBlock] = {}
        for start in range(0, len(pool), 20 * _SLICE):
            contents |= {b.content.key: b.content for b in pool[start : start + 20 * _SLICE] if b.content is not None}
            yield
        verdicts, found = {}, []
        for start in range(0, len(pool), _SLICE):
            for content in filter(None, (block.content for block in pool[start : start + _SLICE])):
                verdict = self._verdicts.get(content.key)
                verdicts[content.key] = self._ends_in(content, contents) if verdict is None else verdict
                if verdicts[content.key]:
                    found.append(content.block)
            yield
        self.blocks, self._verdicts, self.has_run = found, verdicts, True

    def _prompt_text(self, prompt: PromptView) -> str:
        request = prompt.request
        texts = []
        # Tools and ids are only text once they are rendered.
        if request and not (isinstance(request.prompt, Chat) and request.prompt.tools):
            texts = [text_field.text for text_field in text_fields(request.prompt) if text_field.editable]
        return "\n".join(texts) or self._watched.text(prompt.token_ids)

    def _ends_in(self, content: ev.CachedBlock, contents: dict[bytes, ev.CachedBlock]) -> bool:
        """Whether a match ends in this block. It may begin in the block's parents."""
        ids, before = content.token_ids, content.token_ids[:0]
        while len(before) < len(self._text) and (parent := contents.get(content.parent)):
            content, before = parent, parent.token_ids + before
        before = before[-len(self._text) :]
        at = _fold(self._watched.text(before + ids)).rfind(self._text)
        return at >= 0 and (not before or at + len(self._text) > len(_fold(self._watched.text(before)).rstrip("⋯")))


def _fold(text: str) -> str:
    return " ".join(text.casefold().split())
