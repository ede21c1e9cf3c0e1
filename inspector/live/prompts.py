"""One request as its events describe it."""

from dataclasses import dataclass, field
from typing import Literal

from engine import events as ev
from inspector.live.leading_miss import LeadingMiss

# "lost" is a request that ended while its events were not reaching us.
Status = Literal["queued", "prefill", "decoding", "preempted", "lost"] | ev.FinishReason


@dataclass(slots=True, eq=False)
class PromptView:
    id: int
    token_ids: tuple[int, ...]
    salt: str | None
    namespace: str | None
    status: Status = "queued"
    message: str = ""
    # These three are from its first admission.
    cached_tokens: int | None = None
    waited_ms: float | None = None
    leading_miss: LeadingMiss | None = None
    ttft_ms: float | None = None
    output_ids: list[int] = field(default_factory=list)
    reply: str = ""
    # The block at each position, and the key it had then. Both outlive the request.
    table: list[int] = field(default_factory=list)
    keys: dict[int, bytes] = field(default_factory=dict)

    @property
    def active(self) -> bool:
        return self.status in ("queued", "prefill", "decoding", "preempted")

    def add_token(self, token: ev.TokenGenerated) -> None:
        self.status = "decoding"
        self.output_ids.append(token.token_id)
        self.reply += token.text
        if self.ttft_ms is None:
            self.ttft_ms = token.elapsed_ms
