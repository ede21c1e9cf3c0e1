"""llama-server's cache. A slot holds one sequence of tokens, and a RAM cache holds sequences moved out of slots.

Nothing is shared. A request reuses the start of one sequence and destroys the rest of it. Its "blocks" are single
tokens, whose chained keys make it quick to compare two sequences.
"""

from array import array
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from itertools import count

from msgspec import Struct

from engine import events as ev
from engine.cache.keys import KeyChain
from engine.cache.protocol import Cache, Emit, Listener
from engine.cache.spec import CacheSpec
from engine.sequence import BlockTable, Sequence, SlotOptions

# The server's own figures. A slot is saved first if less than this share of it would survive.
_SAVE_BELOW = 0.5
# A saved sequence is restored only if this share of it is of use.
_RESTORE_FROM = 0.25
# What a saved sequence takes beside its KV: bytes for each token, and a header for itself and for each layer.
_TOKEN_BYTES, _HEADER_BYTES = 12, 24
# How many lost sequences are remembered, to say who destroyed a prefix; and how many saved ones an event lists.
_REMEMBERED, _LISTED = 512, 200


class _Tokens(Struct, frozen=True):
    """The first `length` tokens of a request."""

    request: int
    chain: KeyChain
    length: int

    def shares(self, chain: KeyChain, length: int) -> bool:
        """Whether it begins with that many tokens of the chain."""
        return length <= min(self.length, len(chain.keys)) and self.chain.keys[length - 1] == chain.keys[length - 1]

    def common(self, sequence: Sequence) -> int:
        keys, other = self.chain.keys, sequence.chain.keys
        return bisect_left(range(min(self.length, sequence.num_tokens)), True, key=lambda at: keys[at] != other[at])


class _Lost(Struct, frozen=True):
    tokens: _Tokens
    by: int
    from_ram: bool


@dataclass(slots=True, eq=False)
class _Slot:
    id: int
    tokens: _Tokens | None = None
    busy: bool = False
    last_used: int = -1


@dataclass(slots=True, eq=False)
class _SlotPlan(BlockTable):
    """What admitting a request will do. A request with no slot has to wait."""

    slot: _Slot | None = None
    # The RAM cache, once the slot has been saved and any better sequence taken out. None if it is left alone.
    saved: list[_Tokens] | None = None
    # The sequence whose start the request reuses.
    source: _Tokens | None = None


def _plan(table: BlockTable) -> _SlotPlan:
    assert isinstance(table, _SlotPlan)
    return table


class SlotCache(Cache):
    def __init__(self, spec: CacheSpec, emit: Emit | None = None, listener: Listener | None = None) -> None:
        super().__init__(spec, emit, listener)
        assert spec.slots is not None
        self._rules = spec.slots
        self._slots = [_Slot(number) for number in range(spec.slots.count)]
        # Oldest first.
        self._saved: list[_Tokens] = []
        self._lost: deque[_Lost] = deque(maxlen=_REMEMBERED)
        self._clock = count()

    def lookup(self, sequence: Sequence) -> BlockTable:
        options = sequence.slot_options or SlotOptions()
        slot, swaps = self._choose(sequence, options.id_slot)
        if slot is None:
            return _SlotPlan(sequence)
        plan = _SlotPlan(sequence, slot=slot, source=slot.tokens)
        if swaps and self._rules.ram_mib != 0:
            plan.saved = _with_saved(self._saved, slot.tokens)
            if better := _best_saved(plan.saved, slot.tokens, sequence):
                plan.saved, plan.source = [tokens for tokens in plan.saved if tokens is not better], better
        if plan.source and options.cache_prompt:
            reused = plan.source.common(sequence)
            if self._rules.reuse:
                reused += _moved_runs(plan.source, sequence, reused, self._rules.reuse)
            plan.num_keyed = min(reused, sequence.num_tokens - 1)
        if self._emit or self._listener:
            plan.choice = self._explain(sequence, slot, plan.num_keyed)
        return plan

    def has_room(self, table: BlockTable, num_tokens: int) -> bool:
        its_slot = _plan(table).slot
        if its_slot is None or self.spec.num_blocks is None or not self._rules.unified:
            return its_slot is not None
        others = (slot.tokens.length for slot in self._slots if slot.busy and slot.tokens and slot is not its_slot)
        return sum(others) + num_tokens <= self.spec.num_blocks

    def admit(self, table: BlockTable) -> None:
        plan, request = _plan(table), table.sequence.id
        assert plan.slot is not None
        plan.held = plan.slot.busy = True
        if plan.source and not plan.source.shares(table.sequence.chain, plan.source.length):
            self._lost.append(_Lost(plan.source, request, from_ram=False))
        plan.slot.tokens = None
        if plan.saved is not None:
            self._trim_ram(plan.saved, request)
        if self._rules.unified and self._rules.ram_mib != 0:
            for slot in self._slots:
                if slot.tokens and not slot.busy:
                    self._trim_ram(_with_saved(self._saved, slot.tokens), request)
                    slot.tokens = None

    def grow(self, table: BlockTable, num_tokens: int) -> None:
        its_slot, sequence = _plan(table).slot, table.sequence
        assert its_slot is not None
        its_slot.tokens = _Tokens(sequence.id, sequence.chain, num_tokens)
        if self._rules.unified and self.spec.num_blocks:
            excess = sum(slot.tokens.length for slot in self._slots if slot.tokens) - self.spec.num_blocks
            for slot in self._slots:
                if excess > 0 and slot.tokens and not slot.busy:
                    self._lost.append(_Lost(slot.tokens, sequence.id, from_ram=False))
                    excess, slot.tokens = excess - slot.tokens.length, None
        self._emit_slots()

    def discard(self, table: BlockTable, num_computed: int) -> None:
        if slot := _plan(table).slot:
            slot.tokens = _Tokens(table.sequence.id, table.sequence.chain, num_computed) if num_computed else None

    def release(self, table: BlockTable, *, finished: bool) -> None:
        slot = _plan(table).slot
        assert slot is not None
        table.held, slot.busy, slot.last_used = False, False, next(self._clock)
        self._emit_slots()

    def clear(self) -> None:
        self._saved = []
        self._lost.clear()
        for slot in self._slots:
            slot.tokens = slot.tokens if slot.busy else None
        if self._emit:
            self._emit(ev.CacheCleared())
        self._emit_slots()

    def _choose(self, sequence: Sequence, pinned: int | None) -> tuple[_Slot | None, bool]:
        """The slot, and whether its sequence is exchanged with the RAM cache first."""
        if pinned is not None:
            slot = self._slots[pinned % len(self._slots)]
            return None if slot.busy else slot, False
        idle = [slot for slot in self._slots if not slot.busy]
        matches = ((slot.tokens.common(sequence), -slot.id, slot.tokens.length) for slot in idle if slot.tokens)
        common, best, length = max(matches, default=(0, 0, 0))
        if common / sequence.num_tokens > self._rules.similarity > 0:
            return self._slots[-best], common / length < _SAVE_BELOW
        return min(idle, key=lambda slot: (slot.last_used, -slot.id), default=None), True

    def _trim_ram(self, saved: list[_Tokens], request: int) -> None:
        """Make `saved` the RAM cache. Its oldest entries go while it is over the limit, but never the last one."""
        excess = 0 if self._rules.ram_mib is None else sum(map(self._bytes, saved)) - self._rules.ram_mib * 2**20
        while excess > 0 and len(saved) > 1:
            oldest, saved = saved[0], saved[1:]
            excess -= self._bytes(oldest)
            self._lost.append(_Lost(oldest, request, from_ram=True))
        self._saved = saved

    def _bytes(self, tokens: _Tokens) -> int:
        return tokens.length * ((self.spec.block_bytes or 0) + _TOKEN_BYTES) + _HEADER_BYTES * (1 + self._rules.layers)

    def _explain(self, sequence: Sequence, slot: _Slot, cached: int) -> ev.SlotChoice:
        """The longest prefix that the server holds anywhere, and who destroyed the tokens that follow it."""
        held, most = cached, sequence.num_tokens - 1
        for tokens in (*(slot.tokens for slot in self._slots), *self._saved):
            if tokens and held < most and tokens.shares(sequence.chain, held + 1):
                held = min(tokens.common(sequence), most)
        choice = ev.SlotChoice(slot.id, held)
        for lost in reversed(self._lost):
            if (known := max(held, choice.lost_tokens)) < most and lost.tokens.shares(sequence.chain, known + 1):
                choice = ev.SlotChoice(slot.id, held, min(lost.tokens.common(sequence), most), lost.by, lost.from_ram)
        return choice

    def _emit_slots(self) -> None:
        if self._emit:
            slots = tuple(
                ev.HeldTokens(slot.tokens.request, slot.tokens.length, slot.busy) if slot.tokens else None
                for slot in self._slots
            )
            saved = tuple(ev.HeldTokens(tokens.request, tokens.length) for tokens in self._saved[:_LISTED])
            self._emit(ev.SlotsChanged(slots, saved, len(self._saved), sum(map(self._bytes, self._saved))))


def _with_saved(saved: list[_Tokens], new: _Tokens | None) -> list[_Tokens]:
    """Of two sequences where one is the start of the other, only the longer is kept."""
    if new is None or any(old.shares(new.chain, new.length) for old in saved):
        return saved
    return [*(old for old in saved if not new.shares(old.chain, old.length)), new]


def _best_saved(saved: list[_Tokens], in_slot: _Tokens | None, sequence: Sequence) -> _Tokens | None:
    """A winner must match more tokens and also a larger share of itself, so the longest match may lose."""
    best, most = None, in_slot.common(sequence) if in_slot else 0
    best_share = most / in_slot.length if in_slot else -1.0
    for tokens in saved:
        if tokens.shares(sequence.chain, max(most + 1, int(tokens.length * _RESTORE_FROM))):
            common = tokens.common(sequence)
            share = common / tokens.length
            if share >= _RESTORE_FROM and share > best_share and common > most:
                best, most, best_share = tokens, common, share
    return best


def _moved_runs(source: _Tokens, sequence: Sequence, common: int, least: int) -> int:
    """`--cache-reuse`: the prompt's next tokens, for as long as they stand further on in the slot in long runs."""
    old, new = source.chain.token_ids[: source.length], sequence.chain.token_ids[: sequence.num_tokens]
    at_old = at_new = common
    while at_new + least <= len(new) and (at_old := _find(old, new[at_new : at_new + least], at_old)) >= 0:
        while at_old < len(old) and at_new < len(new) and old[at_old] == new[at_new]:
            at_old, at_new = at_old + 1, at_new + 1
    return at_new - common


def _find(tokens: "array[int]", run: "array[int]", start: int) -> int:
    packed, size = tokens.tobytes(), tokens.itemsize
    at = packed.find(run, start * size)
    while at > 0 and at % size:
        at = packed.find(run, at + 1)
    return at // size
