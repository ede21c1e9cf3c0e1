"""Key chains for a whole log. Prompts that begin with the same parts share the keys of those, hashed once."""

from array import array
from dataclasses import dataclass, field

from engine.cache.keys import KeyChain, root_key
from inspector.logs.encoded import Encoded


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

    def of(self, prompt: Encoded, output: "array[int]", *, with_tokens: bool) -> KeyChain:
        """Of the prompt and its output. Only a radix cache reads the tokens, which would take most of the memory."""
        partition = (prompt.model, prompt.request.adapter, prompt.request.salt)
        if (prefix := self._roots.get(partition)) is None:
            prefix = self._roots[partition] = _Prefix(None, [], root_key(*partition), array("I"))
        chain = KeyChain(prefix.last, self._block_size // prompt.tokens_per_id)
        for part in (*prompt.parts, output) if output else prompt.parts:
            if (known := prefix.following.get(id(part))) is None:
                grown = KeyChain(prefix.last, chain.block_size, prefix.rest + part)
                rest = grown.token_ids[len(grown.keys) * chain.block_size :]
                known = _Prefix(part, grown.keys, grown.keys[-1] if grown.keys else prefix.last, rest)
                prefix.following[id(part)] = known
            chain.keys += known.keys
            prefix = known
        if with_tokens:
            chain.token_ids = prompt.ids + output
        return chain
