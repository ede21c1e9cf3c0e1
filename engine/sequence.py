"""One request inside the engine."""

import random
from dataclasses import dataclass, field

from msgspec import Struct

from engine import events as ev
from engine.cache.keys import KeyChain
from engine.cache.pool import BlockTable
from engine.config import SamplingParams
from engine.text.reply import ReplyStream


@dataclass(slots=True, eq=False)
class Sequence:
    queued: ev.RequestQueued
    sampling: SamplingParams
    # The prompt, then the generated tokens.
    chain: KeyChain
    reply: ReplyStream
    # Its own generator, so that a seeded reply does not depend on what else is in the batch.
    rng: random.Random
    arrived: float
    # None while it waits.
    table: BlockTable | None = None
    # Leading tokens whose KV is in the pool.
    num_computed: int = 0
    admitted: ev.RequestAdmitted | None = None
    output: list[ev.TokenGenerated] = field(default_factory=list)

    @property
    def id(self) -> int:
        return self.queued.request

    @property
    def num_tokens(self) -> int:
        return len(self.chain.token_ids)


class Chunk(Struct, frozen=True):
    """The tokens `start:end` of a sequence, computed in one step."""

    sequence: Sequence
    table: BlockTable
    start: int
    end: int

    @property
    def samples(self) -> bool:
        """Whether it reaches the newest token, and so gives the next one."""
        return self.end == self.sequence.num_tokens
