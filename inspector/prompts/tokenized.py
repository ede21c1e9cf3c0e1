"""A request with its tokens, as caches and the miss attributor take it.

A hash trace has one id for a whole block of tokens. The methods here hide that: their callers count in tokens.
"""

import random
import re
from array import array
from collections.abc import Hashable

from msgspec import Struct
from msgspec.structs import replace

from engine import events as ev
from engine.cache.keys import KeyChain, blocks_for, pack, root_key
from engine.commands import Submit
from engine.config import SamplingParams
from inspector.logs.request import Hashes, Missing, Request, Tokens
from inspector.prompts.prefix_index import shared_ids

# Every vocabulary has these, and none uses them for control tokens alone.
_MADE_UP_IDS = range(300, 30_000)
# The last tokens of a prompt may come out otherwise once text follows them.
_UNSTEADY_END = 2
# `measure` starts each run cold with a salt of this form. Its runs are not tenants that could share.
MEASURE_SALT = "prefix-inspect-"
_MEASURE_RUN = re.compile(MEASURE_SALT + "[0-9a-f]{12}")
_NO_PROMPT, _NO_IDS = Missing(), array("I")


class TokenizedRequest(Struct, frozen=True):
    request: Request
    # The prompt's ids, in parts that other prompts share, so that memory follows distinct text.
    parts: "tuple[array[int], ...]"
    num_tokens: int
    # The generated tokens that get KV: all but the last one sampled.
    output_ids: "array[int]"
    # The logged model, or the one in use if the log names none.
    model: str
    # Above 1 for a hash trace, whose partial last block then has no id.
    tokens_per_id: int = 1

    @staticmethod
    def empty(request: Request) -> "TokenizedRequest":
        """For one that could not be tokenized."""
        return TokenizedRequest(request, (), 0, array("I"), "")

    @staticmethod
    def of_event(queued: ev.RequestQueued, info: ev.Ready) -> "TokenizedRequest":
        """For one that someone else sent, of which only the event is known."""
        ids, step = queued.token_ids, info.tokens_per_id
        prompt = Tokens(ids) if step == 1 else Hashes(tuple(ids), queued.num_tokens)
        request = Request(prompt, index=queued.request, salt=queued.salt, adapter=queued.namespace)
        return TokenizedRequest(request, (ids,), queued.num_tokens, array("I"), info.model, step)

    def without_text(self) -> "TokenizedRequest":
        """Without its ids either. It is then small enough to be kept on disk for each request of a long log."""
        request = replace(self.request, prompt=_NO_PROMPT, output=None, server_ids=None, hosted=None)
        return TokenizedRequest(request, (), self.num_tokens, _NO_IDS, self.model, self.tokens_per_id)

    @property
    def ids(self) -> "array[int]":
        return self.parts[0] if len(self.parts) == 1 else array("I", b"".join(self.parts))

    @property
    def index(self) -> int:
        return self.request.index

    @property
    def id_space(self) -> Hashable:
        """Ids can be compared between requests for which this is equal. Their salts may differ."""
        run = _MEASURE_RUN.search(self.request.salt) if self.request.salt else None
        return self.model, self.request.adapter, self.tokens_per_id, run and run[0]

    def tokens_in(self, num_ids: int) -> int:
        return num_ids * self.tokens_per_id

    def ids_in(self, num_tokens: int) -> int:
        return num_tokens // self.tokens_per_id

    def shared_tokens(self, earlier: "TokenizedRequest") -> int:
        """Its common prefix with an earlier prompt and that one's reply."""
        return self.tokens_in(shared_ids(self.ids, earlier.ids + earlier.output_ids))

    @property
    def continued_from(self) -> int:
        """A later prompt that begins with this many of its ids goes on from it."""
        return max(self.ids_in(self.num_tokens) - self.ids_in(_UNSTEADY_END), 1)

    def is_continued_by(self, shared: int) -> bool:
        """`shared` is how many of its ids a later prompt begins with."""
        return shared >= self.continued_from

    def chain(self, block_size: int) -> KeyChain:
        return KeyChain(
            root_key(self.model, self.request.adapter, self.request.salt), self.ids_in(block_size), self.ids
        )

    def queued(self, engine_model: str) -> ev.RequestQueued:
        salt, namespace = self.request.salt or None, self.namespace(engine_model)
        return ev.RequestQueued(self.index, pack(self.ids), salt, namespace, self.num_tokens)

    def submit(self, sampling: SamplingParams, engine_model: str) -> Submit:
        return Submit(self.index, self._engine_tokens(), self.request.salt, sampling, self.namespace(engine_model))

    def namespace(self, engine_model: str) -> str | None:
        """The log's models and adapters stay apart, though one engine runs them all."""
        partition = (self.model, self.request.adapter)
        return None if partition == (engine_model, None) else repr(partition)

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
