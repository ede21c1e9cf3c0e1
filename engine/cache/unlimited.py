"""A cache that never evicts and emits no events. It keeps only runs of keys, which makes a replay quick."""

from engine.cache.keys import matchable_blocks
from engine.cache.protocol import Cache, Emit, Listener
from engine.cache.runs import KeyRuns, Reach
from engine.cache.spec import CacheSpec
from engine.sequence import BlockTable, Sequence


def _runs_of(sequence: Sequence) -> KeyRuns:
    keys: object = sequence.chain.keys
    assert isinstance(keys, KeyRuns)
    return keys


class KeySet(Cache):
    """Its sequences must have their keys in runs, as a replay's do."""

    def __init__(self, spec: CacheSpec, emit: Emit | None = None, listener: Listener | None = None) -> None:
        super().__init__(spec, emit, listener)
        self._reach = Reach()

    def lookup(self, sequence: Sequence) -> BlockTable:
        hit = min(self._reach.shared(_runs_of(sequence)), sequence.matchable(self.spec.block_size))
        return BlockTable(sequence, hit, epoch=self._epoch)

    def serve_alone(self, keys: KeyRuns, prompt_tokens: int, total_tokens: int) -> int:
        """All that a scheduler would do for a request while no other runs. Returns the tokens that it hit."""
        size = self.spec.block_size
        hit = min(self._reach.shared(keys), matchable_blocks(prompt_tokens, size))
        self._reach.add(keys, total_tokens // size)
        return hit * size

    def has_room(self, table: BlockTable, num_tokens: int) -> bool:
        return True

    def admit(self, table: BlockTable) -> None:
        """Nothing is evicted, so nothing needs holding."""

    def grow(self, table: BlockTable, num_tokens: int) -> None:
        if not self.spec.kind.stores_after_pass:
            self.store(table, num_tokens)

    def store(self, table: BlockTable, num_tokens: int) -> None:
        # After a clear its leading blocks have no keys, so nothing could reach the later ones.
        if table.epoch == self._epoch:
            table.num_keyed = num_tokens // self.spec.block_size
            self._reach.add(_runs_of(table.sequence), table.num_keyed)

    def idle_steps(self, table: BlockTable) -> int:
        if self.spec.kind.stores_after_pass:
            return super().idle_steps(table)
        return -(table.sequence.num_computed + 1) % self.spec.block_size

    def discard(self, table: BlockTable, num_computed: int) -> None:
        keys, ends = _runs_of(table.sequence), self._reach.ends
        for branch, start, _ in keys.within(num_computed // self.spec.block_size, table.num_keyed):
            ends[branch] = min(ends.get(branch, start), start)

    def release(self, table: BlockTable, *, finished: bool) -> None:
        """Its keys stay."""

    def names(self) -> KeyRuns:
        """Each branch is listed from position 0. That adds keys before its start, which no prompt has."""
        return KeyRuns([(branch, 0, end) for branch, end in self._reach.ends.items()])

    def clear(self) -> None:
        self._epoch += 1
        self._reach = Reach()
