"""A request as a cache sees it."""

import random
from array import array

from msgspec import Struct

from engine.cache.keys import KeyChain, blocks_for, root_key
from engine.commands import Submit
from engine.config import SamplingParams
from inspector.logs.request import Request

# Every vocabulary has these, and none uses them for control tokens alone.
_MADE_UP_IDS = range(300, 30_000)


class TokenizedRequest(Struct, frozen=True):
    request: Request
    # The prompt's ids, in parts that other prompts share, so that memory follows distinct text.
    parts: "tuple[array[int], ...]"
    num_tokens: int
    # The generated tokens that get KV: all but the last one sampled.
    output_ids: "array[int]"
    # The logged model, or the one in use if the log names none.
    model: str
    tokens_per_id: int = 1

    @staticmethod
    def empty(request: Request) -> "TokenizedRequest":
        """For one that could not be encoded."""
        return TokenizedRequest(request, (), 0, array("I"), "")

    @property
    def ids(self) -> "array[int]":
        """For a hash trace, one for each `tokens_per_id` tokens, the partial rest left out."""
        return self.parts[0] if len(self.parts) == 1 else array("I", b"".join(self.parts))

    @property
    def index(self) -> int:
        return self.request.index

    def chain(self, block_size: int) -> KeyChain:
        root = root_key(self.model, self.request.adapter, self.request.salt)
        return KeyChain(root, block_size // self.tokens_per_id, self.ids)

    def output_within(self, block_size: int, num_blocks: int | None) -> "array[int]":
        """A reply ends where the pool does."""
        return self.output_ids[: None if num_blocks is None else num_blocks * block_size - self.num_tokens]

    def namespace(self, engine_model: str) -> str | None:
        """The log's models and adapters stay apart, though one model runs them all."""
        partition = (self.model, self.request.adapter)
        return None if partition == (engine_model, None) else repr(partition)

    def submit(self, request_id: int, sampling: SamplingParams, engine_model: str) -> Submit:
        return Submit(request_id, self._engine_tokens(), self.request.salt, sampling, self.namespace(engine_model))

    def _engine_tokens(self) -> tuple[int, ...]:
        """Tokens that a model can run. For a hash trace they are made up, and share what its ids share."""
        if self.tokens_per_id == 1:
            return tuple(self.ids)
        tokens: list[int] = []
        ids = self.ids
        for at in range(blocks_for(self.num_tokens, self.tokens_per_id)):
            seed = ids[at] if at < len(ids) else f"rest of {self.index}"
            tokens += random.Random(seed).choices(_MADE_UP_IDS, k=self.tokens_per_id)
        return tuple(tokens[: self.num_tokens])
