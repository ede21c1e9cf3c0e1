"""A cache that never evicts and that nobody watches. It keeps keys and no blocks, which makes a replay quick."""

from bisect import bisect_left

from engine.cache.keys import matchable_blocks
from engine.cache.protocol import Cache, Emit, Listener
from engine.cache.spec import CacheSpec
from engine.sequence import BlockTable, Sequence


class KeySet(Cache):
    def __init__(self, spec: CacheSpec, emit: Emit | None = None, listener: Listener | None = None) -> None:
        super().__init__(spec, emit, listener)
        self._keys: set[bytes] = set()

    def lookup(self, sequence: Sequence) -> BlockTable:
        # A key is only stored after all that come before it, so the first missing one can be found by halving.
        known, most = self._keys, matchable_blocks(sequence.num_tokens, self.spec.block_size)
        return BlockTable(sequence, bisect_left(sequence.chain.keys, True, 0, most, key=lambda key: key not in known))

    def has_room(self, table: BlockTable, num_tokens: int) -> bool:
        return True

    def admit(self, table: BlockTable) -> None:
        """Nothing is evicted, so nothing needs holding."""

    def grow(self, table: BlockTable, num_tokens: int) -> None:
        start, table.num_keyed = table.num_keyed, num_tokens // self.spec.block_size
        self._keys.update(table.sequence.chain.keys[start : table.num_keyed])

    def idle_steps(self, table: BlockTable) -> int:
        return -(table.sequence.num_computed + 1) % self.spec.block_size

    def discard(self, table: BlockTable, num_computed: int) -> None:
        self._keys.difference_update(table.sequence.chain.keys[num_computed // self.spec.block_size : table.num_keyed])

    def release(self, table: BlockTable, *, finished: bool) -> None:
        """Its keys stay."""

    def names(self) -> list[bytes]:
        return list(self._keys)

    def clear(self) -> None:
        self._keys.clear()
