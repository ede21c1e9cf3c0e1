"""Key chains for a whole log. Prompts that begin with the same parts share the keys of those, hashed once."""

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import cast

from engine.cache.keys import KeyChain, root_key
from inspector.prompts.tokenized import TokenizedRequest


@dataclass(slots=True)
class _Prefix:
    # Kept, so that its id stays its own.
    part: "array[int] | None"
    # The keys that this part completes, the last key so far, and the ids that fill no block yet.
    keys: list[bytes]
    last: bytes
    rest: "array[int]"
    following: dict[int, "_Prefix"] = field(default_factory=dict)


class Chains:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._roots: dict[tuple[str, str | None, str | None], _Prefix] = {}
        self._first_parent: dict[int, Hashable] = {}
        self._renamed: dict[tuple[Hashable, int], int] = {}

    def of(self, prompt: TokenizedRequest, output: "array[int]", *, with_tokens: bool) -> KeyChain:
        """Of the prompt and its output. Only a radix cache reads the tokens, which would take most of the memory."""
        partition = (prompt.model, prompt.request.adapter, prompt.request.salt)
        if (prefix := self._roots.get(partition)) is None:
            prefix = self._roots[partition] = _Prefix(None, [], root_key(*partition), array("I"))
        chain = KeyChain(prefix.last, self._block_size // prompt.tokens_per_id)
        if with_tokens:
            chain.token_ids = prompt.ids + output
        if chain.block_size == 1 < prompt.tokens_per_id:
            chain.keys = cast(list[bytes], self._named(chain.root, prompt.ids.tolist()))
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

    def _named(self, root: bytes, ids: list[int]) -> Sequence[Hashable]:
        """Keys for a trace that has an id for each block. A replay only compares keys, so they need be no hashes.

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
