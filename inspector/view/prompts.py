"""One request as its events describe it."""

from array import array
from typing import Literal

from msgspec import Struct

from engine import events as ev
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.request import Request
from inspector.prompts.tokenized import TokenizedRequest

# "lost" is a request that ended while its events were not reaching us.
Status = Literal["queued", "prefill", "decoding", "preempted", "lost"] | ev.FinishReason


class PromptView(Struct, frozen=True, gc=False):
    queued: ev.RequestQueued
    # How many came before it.
    number: int
    # For one that someone else sent, this is known only from its admission on.
    tokenized: TokenizedRequest | None = None
    # From its admission on, unless that was before we listened.
    report: MissReport | None = None
    status: Status = "queued"
    message: str = ""
    # These five are from its first admission.
    cached_tokens: int | None = None
    waited_ms: float | None = None
    slot: int | None = None
    # Long enough to hit, and its first block did not.
    leading_miss: bool = False
    # The share of the pool that was not free.
    occupancy: float | None = None
    # What a hosted cache did with it.
    call: ev.CallServed | None = None
    ttft_ms: float | None = None
    reported: ev.RequestReported | None = None
    output_ids: tuple[int, ...] = ()
    reply: str = ""
    # Its full-attention block at each position, kept after it ends; and the event that last added to that table.
    table: tuple[int, ...] = ()
    held_at: int = -1
    # Tells its prefix from others, once it has blocks.
    colour: int | None = None
    # When it came and when it ended, by the clock of its events.
    time: float = 0
    ended: float | None = None

    @property
    def id(self) -> int:
        return self.queued.request

    @property
    def request(self) -> Request | None:
        return self.tokenized.request if self.tokenized else None

    @property
    def early_break(self) -> bool:
        return self.report is not None and self.report.early_break

    @property
    def salt(self) -> str | None:
        return self.queued.salt

    @property
    def token_ids(self) -> "array[int]":
        return self.queued.token_ids

    @property
    def num_tokens(self) -> int:
        """On a hosted cache, in its provider's tokens once those are known."""
        return self.call.prompt_tokens if self.call else self.queued.num_tokens

    @property
    def cached_ids(self) -> int:
        """About how many of our own tokens its hit covers."""
        return (self.cached_tokens or 0) * self.queued.num_tokens // max(self.num_tokens, 1)

    @property
    def active(self) -> bool:
        return self.status in ("queued", "prefill", "decoding", "preempted")


def server_blocks(reported: ev.RequestReported, block_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The server's own blocks that it hit, and those that it stored."""
    blocks, hit = reported.server_blocks or (), (reported.cached_tokens or 0) // block_size
    return blocks[:hit], blocks[hit:]


def eviction_text(reported: ev.RequestReported) -> str:
    """The eviction that caused a miss, as the server's own events show it. Empty if there was none."""
    if reported.cleared:
        return "the server's cache had been reset"
    by = "" if reported.evicted_by is None else f" for #{reported.evicted_by}"
    return "" if reported.evicted_block is None else f"the server had evicted its block {reported.evicted_block}{by}"
