"""vLLM's cache for a model with window or Mamba layers. Each group has its own blocks, and all draw on one pool.

A request can resume only where every group can. Full attention keeps every block. The other groups keep what is needed
to resume at the end of a prompt and at a junction, which is a place where an earlier lookup found full attention
cached and them not. So a shared prefix first hits on its third use.
"""

from dataclasses import dataclass, field
from itertools import takewhile

from engine import events as ev
from engine.cache.groups import Group, Keeps, Name, longest_hit
from engine.cache.keys import blocks_for, matchable_blocks
from engine.cache.old_states import OldStates
from engine.cache.pool import BlockPool
from engine.cache.protocol import Emit, Listener
from engine.cache.spec import CacheSpec
from engine.sequence import BlockTable, Sequence


@dataclass(slots=True, eq=False)
class GroupTables(BlockTable):
    """A request's blocks in each group. Here `num_keyed` is always the length of its hit, and `blocks` is empty."""

    # For each group, its blocks by position, in rising order. Positions may be missing.
    groups: list[dict[int, int]] = field(default_factory=list)
    # How many blocks full attention matched, if that was more than the hit. Otherwise 0.
    junction: int = 0
    # After a preemption the reply so far is computed again as part of the prefill, but for its newest token.
    prefill_end: int = 0
    # For each Mamba group, the furthest state that this request has stored.
    tips: dict[int, int] = field(default_factory=dict)


def _tables(table: BlockTable) -> GroupTables:
    assert isinstance(table, GroupTables)
    return table


class HybridPool(BlockPool):
    def __init__(self, spec: CacheSpec, emit: Emit | None = None, listener: Listener | None = None) -> None:
        super().__init__(spec, emit, listener)
        self._size = spec.block_size
        self._groups = list(enumerate(spec.groups))
        self._windows = {group.window for group in spec.groups if group.keeps is Keeps.WINDOW}
        self._old_states = {number: OldStates() for number, group in self._groups if group.keeps is Keeps.STATE}
        # The states stored in this step. Unlike attention's blocks, they cannot be read before the step has run.
        self._unwritten: set[Name] = set()

    def lookup(self, sequence: Sequence) -> BlockTable:
        keys = sequence.chain.keys[: sequence.matchable(self._size)]
        hit, in_full = longest_hit(self.spec.groups, self._size, keys, self._oldest.__contains__)
        return GroupTables(
            sequence,
            hit,
            epoch=self._epoch,
            groups=[
                {at: self._oldest[n, keys[at]] for at in group.needed(hit, self._size)} for n, group in self._groups
            ],
            junction=in_full if in_full and in_full > hit else 0,
            prefill_end=max(sequence.prompt_tokens, sequence.num_tokens - 1),
        )

    def begin_step(self) -> None:
        self._unwritten.clear()

    def cut(self, table: BlockTable, start: int, end: int) -> int:
        """A Mamba state exists only where a chunk ends or saves inside, so chunks end where states are wanted."""
        table, size = _tables(table), self._size
        if not self._old_states or start >= table.prefill_end:
            return end
        stops = [table.junction * size, blocks_for(start, size) * size]
        if end < table.prefill_end or not self._saves_inside(table, start, table.prefill_end):
            stops.append(matchable_blocks(table.sequence.num_tokens, size) * size)
        block_fits_step = size <= (self.spec.max_num_batched_tokens or size)
        if end < table.prefill_end and (block_fits_step or end - end % size > start):
            end = max(end - end % size, start)
        return min((stop for stop in stops if start < stop < end), default=end)

    def can_admit(self, table: BlockTable, chunk_end: int) -> bool:
        table, hit, total = _tables(table), table.num_keyed, table.sequence.num_tokens
        if hit and any((n, table.sequence.chain.keys[hit - 1]) in self._unwritten for n in self._old_states):
            return False
        if self.spec.num_blocks is None:
            return True
        for_chunk = for_all = 0
        room = len(self._free)
        for number, group in self._groups:
            blocks = table.groups[number].values()
            room -= len(blocks) - self._num_held(blocks)
            for_chunk += len(self._new_positions(table, group, hit * self._size, chunk_end))
            if group.keeps is Keeps.WINDOW:
                for_all += max(min(blocks_for(total, self._size), self.spec.most_held(group)) - hit, 0)
            else:
                for_all += len(self._new_positions(table, group, hit * self._size, total))
        return max(for_chunk, for_all) <= room

    def has_room(self, table: BlockTable, num_tokens: int) -> bool:
        table, start = _tables(table), table.sequence.num_computed
        if self.spec.num_blocks is None or blocks_for(start, self._size) == blocks_for(num_tokens, self._size):
            return True
        needed = sum(len(self._new_positions(table, group, start, num_tokens)) for group in self.spec.groups)
        return needed <= len(self._free)

    def admit(self, table: BlockTable) -> None:
        table.held = True
        for number, blocks in enumerate(_tables(table).groups):
            self._hold(table.sequence.id, blocks.values(), number)

    def grow(self, table: BlockTable, num_tokens: int) -> None:
        table, start = _tables(table), table.sequence.num_computed
        if blocks_for(start, self._size) < blocks_for(num_tokens, self._size):
            for number, group in self._groups:
                positions = self._new_positions(table, group, start, num_tokens)
                blocks = self._allocate(table.sequence.id, len(positions), number)
                table.groups[number].update(zip(positions, blocks, strict=True))
        if start // self._size < num_tokens // self._size:
            for number, group in self._groups:
                if kept := self._kept(table, number, group, start, num_tokens):
                    names = self._store(table, number, kept)
                    if group.keeps is Keeps.STATE:
                        self._unwritten.update(names)

    def release_passed(self, table: BlockTable) -> None:
        table, computed = _tables(table), table.sequence.num_computed
        for number, group in self._groups:
            if group.keeps is Keeps.WINDOW:
                first_read = (computed - group.window + 1) // self._size
            elif group.keeps is Keeps.STATE:
                reply_state = self._reply_state(table)
                first_read = (computed - 1) // self._size if reply_state is None else reply_state
            else:
                continue
            blocks = table.groups[number]
            if passed := list(takewhile(first_read.__gt__, blocks)):
                self._release_blocks(table.sequence.id, list(map(blocks.pop, passed)))

    def idle_steps(self, table: BlockTable) -> int:
        size, steps = self._size, super().idle_steps(table)
        computed = table.sequence.num_computed
        # The first step after a prefill, and a block's second, may release a state or the prefill's blocks.
        if computed <= _tables(table).prefill_end + 1 or (self._old_states and computed % size == 1):
            return 0
        for window in self._windows:
            steps = min(steps, (window - 1 - computed) % size)
        return steps

    def release(self, table: BlockTable, *, finished: bool) -> None:
        table = _tables(table)
        for number, blocks in enumerate(table.groups):
            if number in self._old_states:
                last = self._reply_state(table)
                if last is not None and last in blocks and blocks[last] not in self._name_of:
                    self._store(table, number, [last])
                if finished:
                    self._demote_old_state(table, number)
            self._release_blocks(table.sequence.id, list(blocks.values()))
        table.groups, table.held = [], False

    def discard(self, table: BlockTable, num_computed: int) -> None:
        first, groups = num_computed // self._size, _tables(table).groups
        self._discard(table.sequence.id, [block for blocks in groups for at, block in blocks.items() if at >= first])
        # No epoch matches this one, so `release` will not store the state of its reply.
        table.epoch = -1

    def _saves_inside(self, table: GroupTables, start: int, end: int) -> bool:
        """Whether the kernel hands out the state at the chunk's last block edge, beside the one at its end."""
        return end >= table.prefill_end and not start % self._size and end - 1 >= start + self._size

    def _new_positions(self, table: GroupTables, group: Group, start: int, end: int) -> range:
        positions = range(blocks_for(start, self._size), blocks_for(end, self._size))
        if group.keeps is Keeps.STATE:
            return positions[-2:] if self._saves_inside(table, start, end) else positions[-1:]
        return positions

    def _kept(self, table: GroupTables, number: int, group: Group, start: int, end: int) -> list[int]:
        """Which of the positions that this chunk completes can be hit from now on."""
        size, prompt = self._size, table.sequence.prompt_tokens
        completed = range(start // size, end // size)
        if group.keeps is Keeps.ALL:
            return list(completed)
        last_matchable = matchable_blocks(prompt, size)
        resume_points = {last_matchable, prompt // size, table.junction}
        if completed.start >= max(resume_points):
            return []
        wanted = {at for point in resume_points for at in group.needed(point, size)}
        if group.keeps is Keeps.STATE and self._saves_inside(table, start, end):
            checkpoint = blocks_for(end, size) - 2
            if checkpoint + 1 not in (last_matchable, table.junction):
                wanted.discard(checkpoint)
        return sorted(at for at in wanted if at in completed and at in table.groups[number])

    def _store(self, table: GroupTables, number: int, positions: list[int]) -> list[Name]:
        if table.epoch != self._epoch:
            return []
        keys, blocks = table.sequence.chain.keys, [table.groups[number][at] for at in positions]
        names: list[Name] = [(number, keys[at]) for at in positions]
        self._index(blocks, names)
        table.tips[number] = max(positions[-1], table.tips.get(number, 0))
        if self._listener:
            self._listener.stored(names)
        if self._emit:
            contents = (table.content(block, at, number) for block, at in zip(blocks, positions, strict=True))
            self._emit_stored(ev.BlocksStored(table.sequence.id, tuple(contents)))
        return names

    def _reply_state(self, table: GroupTables) -> int | None:
        """The position of the latest state that ends beyond the prompt. The next turn can resume there."""
        last = table.sequence.num_computed // self._size - 1
        return last if last >= table.sequence.prompt_tokens // self._size else None

    def _demote_old_state(self, table: GroupTables, number: int) -> None:
        keys, states = table.sequence.chain.keys, self._old_states[number]
        hit, junction, tip = (
            keys[at] if at >= 0 else None
            for at in (table.num_keyed - 1, table.junction - 1, table.tips.get(number, -1))
        )
        old = states.finished(hit, junction, tip)
        block = None if old is None else self._oldest.get((number, old))
        if block is not None and block not in self._refcounts:
            self._free.demote(block)
            if self._emit:
                self._emit(ev.BlocksDemoted(table.sequence.id, (block,)))
        if tip not in (None, hit, junction) and self.spec.num_blocks and len(states) > self.spec.num_blocks + 1:
            states.keep_only(lambda key: (number, key) in self._oldest)
