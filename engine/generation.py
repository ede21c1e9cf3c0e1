"""A request that the model runs: its sequence, and what sampling and the events need beside it."""

import random
from dataclasses import dataclass, field

from engine import events as ev
from engine.config import SamplingParams
from engine.sequence import Sequence
from engine.text.reply import ReplyStream


@dataclass(slots=True, eq=False, kw_only=True)
class Generation(Sequence):
    queued: ev.RequestQueued
    sampling: SamplingParams
    reply: ReplyStream
    # Its own generator, so that a seeded reply does not depend on what else is in the batch.
    rng: random.Random
    arrived: float
    # Its first admission.
    admitted: ev.RequestAdmitted | None = None
    output: list[ev.TokenGenerated] = field(default_factory=list)
