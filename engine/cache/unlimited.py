"""A cache that never evicts and that nobody watches. It keeps keys and no blocks, which makes a replay quick."""

from bisect import bisect_left

from engine.cache.keys import KeyChain, matchable_blocks
from engine.cache.protocol import BlockTable
from engine.cache.spec import CacheSpec


class KeySet:
    evictions = 0

    def __init__(self, spec: CacheSpec, *_listeners: None) -> None:
        self.spec = spec
        self._keys: set[bytes] = set()

    def lookup(self, request: int, chain: KeyChain, num_tokens: int) -> BlockTable:
        # A key is only stored after all that come before it, so the first missing one can be found by halving.
        known, most = self._keys, matchable_blocks(num_tokens, self.spec.block_size)
        return BlockTable(request, chain, bisect_left(chain.keys, True, 0, most, key=lambda key: key not in known))

    def has_room(self, table: BlockTable, num_tokens: int) -> bool:
        return True

    def admit(self, table: BlockTable) -> None:
        """Nothing is evicted, so nothing needs holding."""

    def grow(self, table: BlockTable, num_tokens: int) -> None:
        start, table.num_keyed = table.num_keyed, num_tokens // self.spec.block_size
        self._keys.update(table.chain.keys[start : table.num_keyed])

    def discard(self, table: BlockTable, num_computed: int) -> None:
        self._keys.difference_update(table.chain.keys[num_computed // self.spec.block_size : table.num_keyed])

    def release(self, table: BlockTable) -> None:
        """Its keys stay."""

    def clear(self) -> None:
        self._keys.clear()
