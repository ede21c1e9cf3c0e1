"""A live run without its screen: folds a source's events into a timeline, and gives each prompt its case."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from engine import events as ev
from inspector.live.casebook import Casebook
from inspector.live.timeline import Timeline
from inspector.logs.encoded import Encoded
from inspector.logs.encoder import Encoder
from inspector.logs.request import Text


class Session:
    def __init__(self, title: str, receive: Callable[[], list[ev.Batch]], encoder: Encoder, *, decodes: bool) -> None:
        """`decodes` is whether the encoder's tokenizer is the one that the events' ids came from."""
        self.title = title
        self.encoder = encoder
        self.decodes = decodes
        self.casebook = Casebook(self.quote, self._read)
        self.timeline = Timeline(self.casebook.annotate)
        self._receive = receive
        self._pending: deque[ev.Batch] = deque()
        self._warnings: list[str] = []

    @property
    def ready(self) -> bool:
        return self.timeline.live.info is not None and self.timeline.live.failure is None

    def fold(self) -> bool:
        """Fold one batch. Returns whether there was one, as more may then be waiting."""
        if not self._pending:
            self._pending.extend(self._receive())
        if not self._pending:
            return False
        self.timeline.add(self._pending.popleft())
        return True

    def fold_own(self, *events: ev.Event) -> None:
        self.timeline.add(ev.Batch(time.time(), 0, events))

    def warn(self, text: str) -> None:
        self._warnings.append(text)

    def take_warnings(self) -> list[str]:
        warnings, self._warnings = self._warnings, []
        return warnings

    def text(self, token_ids: Sequence[int]) -> str:
        """Of a block on its own. A character that its edge cuts shows as `⋯`."""
        if not self.decodes:
            return self._id_text(token_ids)
        text = self.encoder.tokenizer.decode(token_ids)
        whole = text.strip("\ufffd")
        return "⋯" * text.startswith("\ufffd") + whole + "⋯" * (text.endswith("\ufffd") and bool(whole))

    def span(self, token_ids: Sequence[int], start: int, end: int) -> str:
        """Of part of a prompt. A character that an edge cuts goes to the part where it ends."""
        if self.decodes:
            return self.encoder.tokenizer.decode_span(token_ids, start, end)
        return self._id_text(token_ids[start:end]) if start < len(token_ids) else "the rest, short of a block"

    def quote(self, prompt: Encoded, start: int, end: int) -> str:
        if self.decodes and prompt.tokens_per_id == 1:
            return self.encoder.tokenizer.decode_span(prompt.ids, start, end)
        return self.encoder.quote(prompt, start, end)

    def _id_text(self, token_ids: Sequence[int]) -> str:
        info = self.timeline.live.info
        return ("hash " if info and info.tokens_per_id > 1 else "ids ") + " ".join(map(str, token_ids))

    def _read(self, prompt: Encoded) -> Encoded:
        if not self.decodes:
            return prompt
        return replace(
            prompt, request=replace(prompt.request, prompt=Text(self.encoder.tokenizer.decode(prompt.ids), False))
        )
