"""Gives a log's requests their block keys. Prompts that begin with the same parts share those keys, hashed once."""

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import cast

from msgspec import Struct

from engine.cache.keys import MAX_TOKEN_ID, KeyChain, root_key
from inspector.prompts.tokenized import TokenizedRequest
from inspector.simulation.deployment import Deployment

# Longer than any model's reply. A logged count above it is a mistake, and would only fill the memory.
_LONGEST_REPLY = 1 << 20


class Job(Struct, frozen=True):
    """A request with its keys for one block size, so that it can be replayed many times."""

    prompt: TokenizedRequest
    # The keys of its prompt and reply. It holds token ids only for a cache that compares them, as they are large.
    chain: KeyChain
    total_tokens: int
    # The first request of its conversation, where a router needs that.
    conversation: int = 0


def reply_of(prompt: TokenizedRequest, deployment: Deployment) -> "tuple[array[int], int]":
    """The ids of its reply that get KV, and its length in tokens with them. A reply stops where the cache does."""
    length, logged = prompt.num_tokens, prompt.request.output_length
    if deployment.step_ms is None or prompt.output_ids or not logged:
        total = deployment.cache.fitting(length + len(prompt.output_ids))
        return prompt.output_ids[: total - length], total
    # How long a request runs decides how busy the server is. Ids that no prompt has stand in for its reply.
    total = deployment.cache.fitting(length + min(logged, _LONGEST_REPLY) - 1)
    return array("I", [MAX_TOKEN_ID - prompt.index]) * (prompt.ids_in(total) - prompt.ids_in(length)), total


@dataclass(slots=True)
class _Prefix:
    # Kept, so that no other object gets its `id`.
    part: "array[int] | None"
    # The keys that this part completes, the last key so far, and the ids that fill no block yet.
    keys: list[bytes]
    last: bytes
    rest: "array[int]"
    following: dict[int, "_Prefix"] = field(default_factory=dict)


class JobMaker:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._spec = deployment, deployment.cache
        self._roots: dict[tuple[str, str | None, str | None], _Prefix] = {}
        self._first_parent: dict[int, Hashable] = {}
        self._renamed: dict[tuple[Hashable, int], int] = {}

    def of(self, prompt: TokenizedRequest, conversation: int = 0) -> Job:
        """Raises RequestError for a prompt larger than the cache, which a server would refuse."""
        self._spec.check_fits(prompt.num_tokens)
        output, total = reply_of(prompt, self._deployment)
        chain = self._chain(prompt, output)
        if self._spec.slots and self._spec.slots.reuse:
            chain.token_ids = prompt.ids + output
        return Job(prompt, chain, total, conversation)

    def _chain(self, prompt: TokenizedRequest, output: "array[int]") -> KeyChain:
        request = prompt.request
        partition = ("", request.adapter, None) if self._spec.slots else (prompt.model, request.adapter, request.salt)
        if (prefix := self._roots.get(partition)) is None:
            prefix = self._roots[partition] = _Prefix(None, [], root_key(*partition), array("I"))
        chain = KeyChain(prefix.last, prompt.ids_in(self._spec.block_size))
        if chain.block_size == 1 < self._spec.block_size:
            chain.keys = cast(list[bytes], self._ids_as_keys(chain.root, (prompt.ids + output).tolist()))
            return chain
        for part in (*prompt.parts, output) if output else prompt.parts:
            if (known := prefix.following.get(id(part))) is None:
                grown = KeyChain(prefix.last, chain.block_size, prefix.rest + part)
                rest = grown.token_ids[len(grown.keys) * chain.block_size :]
                known = _Prefix(part, grown.keys, grown.keys[-1] if grown.keys else prefix.last, rest)
                prefix.following[id(part)] = known
            chain.keys += known.keys
            prefix = known
        return chain

    def _ids_as_keys(self, root: bytes, ids: list[int]) -> Sequence[Hashable]:
        """Keys for a trace that has an id for each block. A replay only compares keys, so they need not be hashes.

        An id serves as its own key after the parent that it first had, which in a chained trace is always.
        """
        parents: list[Hashable] = [root, *ids[:-1]]
        if list(map(self._first_parent.setdefault, ids, parents)) == parents:
            return ids
        keys: list[Hashable] = [root]
        for own in ids:
            if self._first_parent[own] == keys[-1]:
                keys.append(own)
            else:
                keys.append(self._renamed.setdefault((keys[-1], own), -1 - len(self._renamed)))
        return keys[1:]
