"""One cache as we follow it: its timeline, each prompt's case, and the text of its ids."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from inspector.logs.request import Text
from inspector.prompts.encoder import Encoder
from inspector.prompts.tokenized import TokenizedRequest
from inspector.view.casebook import Casebook
from inspector.view.timeline import Timeline


@dataclass(slots=True)
class StreamStats:
    """One stream of events, which may tell of several caches."""

    name: str
    # The engine at its other end, once that is known.
    kind: str = ""
    # None where there is no socket.
    connected: bool | None = None
    batches: int = 0
    missed_batches: int = 0
    malformed: int = 0
    first_sequence: int | None = None
    # Removals of blocks that we never saw stored.
    unknown_removals: int = 0


class Session:
    def __init__(self, stats: StreamStats, pool: str, encoder: Encoder, *, decodes: bool) -> None:
        """`decodes` is whether the encoder's tokenizer is the one that the events' ids came from."""
        self.stats = stats
        # Its rank, tier or group. Empty for the stream's main cache.
        self.pool = pool
        self.encoder = encoder
        self.decodes = decodes
        # How far the clock of its events is ahead of ours.
        self.clock_offset = 0.0
        self.casebook = Casebook(self.quote, self._read)
        self.timeline = Timeline(self.casebook.annotate)

    @property
    def title(self) -> str:
        return f"{self.stats.name} {self.pool}".strip()

    @property
    def ready(self) -> bool:
        return self.timeline.live.info is not None and self.timeline.live.failure is None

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

    def quote(self, prompt: TokenizedRequest, start: int, end: int) -> str:
        if self.decodes and prompt.tokens_per_id == 1:
            return self.encoder.tokenizer.decode_span(prompt.ids, start, end)
        return self.encoder.quote(prompt, start, end)

    def _id_text(self, token_ids: Sequence[int]) -> str:
        info = self.timeline.live.info
        return ("hash " if info and info.tokens_per_id > 1 else "ids ") + " ".join(map(str, token_ids))

    def _read(self, prompt: TokenizedRequest) -> TokenizedRequest:
        if not self.decodes or prompt.tokens_per_id > 1:
            return prompt
        return replace(
            prompt, request=replace(prompt.request, prompt=Text(self.encoder.tokenizer.decode(prompt.ids), False))
        )
