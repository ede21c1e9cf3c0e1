"""llama-server's cache. A slot holds one sequence of tokens, and a RAM cache holds sequences moved out of slots.

Nothing is shared. A request reuses the start of one sequence and destroys the rest of it. Its "blocks" are single
tokens, whose chained keys make it quick to compare two sequences.
"""

from array import array
from collections import deque
from dataclasses import dataclass
from itertools import count, islice

from msgspec import Struct

from engine import events as ev
from engine.cache.protocol import Cache, Emit, Listener
from engine.cache.saved_sequences import SavedSequences, Tokens
from engine.cache.spec import CacheSpec
from engine.sequence import BlockTable, Sequence, SlotOptions

# The server's own figures. A slot is saved first if less than this share of it would survive.
_SAVE_BELOW = 0.5
# What a saved sequence takes beside its KV: bytes for each token, and a header for itself and for each layer.
_TOKEN_BYTES, _HEADER_BYTES = 12, 24
# How many lost sequences are remembered, to say who destroyed a prefix; and how many saved ones an event lists.
_REMEMBERED, _LISTED = 512, 200


class _Lost(Struct, frozen=True):
    tokens: Tokens
    by: int
    from_ram: bool


@dataclass(slots=True, eq=False)
class _Slot:
    id: int
    tokens: Tokens | None = None
    busy: bool = False
    last_used: int = -1


@dataclass(slots=True, eq=False)
class _SlotPlan(BlockTable):
    """What admitting a request will do. A request with no slot has to wait."""

    slot: _Slot | None = None
    # Whether the slot's sequence is saved first, and the serial number of a better one to take out of the RAM cache.
    saves: bool = False
    restored: int | None = None
    # The sequence whose start the request reuses.
    source: Tokens | None = None


def _plan(table: BlockTable) -> _SlotPlan:
    assert isinstance(table, _SlotPlan)
    return table


class SlotCache(Cache):
    def __init__(self, spec: CacheSpec, emit: Emit | None = None, listener: Listener | None = None) -> None:
        super().__init__(spec, emit, listener)
        assert spec.slots is not None
        self._rules = spec.slots
        self._slots = [_Slot(number) for number in range(spec.slots.count)]
        self._saved = SavedSequences()
        self._lost: deque[_Lost] = deque(maxlen=_REMEMBERED)
        self._clock = count()

    def lookup(self, sequence: Sequence) -> BlockTable:
        options = sequence.slot_options or SlotOptions()
        prompt = Tokens(sequence.id, sequence.chain, sequence.num_tokens)
        slot, swaps = self._choose(prompt, options.id_slot)
        if slot is None:
            return _SlotPlan(sequence)
        plan = _SlotPlan(sequence, slot=slot, source=slot.tokens)
        if swaps and self._rules.ram_mib != 0:
            plan.saves, plan.restored = True, self._saved.best(prompt, slot.tokens)
            if plan.restored is not None:
                plan.source = self._saved.sequences[plan.restored]
        if plan.source and options.cache_prompt:
            reused = plan.source.common(prompt)
            if self._rules.reuse:
                reused += _moved_runs(plan.source, sequence, reused, self._rules.reuse)
            plan.num_keyed = min(reused, sequence.num_tokens - 1)
        if self._emit or self._listener:
            plan.choice = self._explain(prompt, slot, plan.num_keyed)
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
        chain = table.sequence.chain
        if plan.source and plan.source.common(Tokens(request, chain, len(chain.keys))) < plan.source.length:
            self._lost.append(_Lost(plan.source, request, from_ram=False))
        if plan.saves and plan.slot.tokens:
            self._saved.add(plan.slot.tokens)
        if plan.restored is not None:
            self._saved.remove(plan.restored)
        self._trim_ram(request)
        plan.slot.tokens = None
        if self._rules.unified and self._rules.ram_mib != 0:
            for slot in self._slots:
                if slot.tokens and not slot.busy:
                    self._saved.add(slot.tokens)
                    self._trim_ram(request)
                    slot.tokens = None

    def grow(self, table: BlockTable, num_tokens: int) -> None:
        its_slot, sequence = _plan(table).slot, table.sequence
        assert its_slot is not None
        its_slot.tokens = Tokens(sequence.id, sequence.chain, num_tokens)
        if self._rules.unified and self.spec.num_blocks:
            excess = sum(slot.tokens.length for slot in self._slots if slot.tokens) - self.spec.num_blocks
            for slot in self._slots:
                if excess > 0 and slot.tokens and not slot.busy:
                    self._lost.append(_Lost(slot.tokens, sequence.id, from_ram=False))
                    excess, slot.tokens = excess - slot.tokens.length, None
        self._emit_slots()

    def discard(self, table: BlockTable, num_computed: int) -> None:
        if slot := _plan(table).slot:
            slot.tokens = Tokens(table.sequence.id, table.sequence.chain, num_computed) if num_computed else None

    def release(self, table: BlockTable, *, finished: bool) -> None:
        slot = _plan(table).slot
        assert slot is not None
        table.held, slot.busy, slot.last_used = False, False, next(self._clock)
        self._emit_slots()

    def clear(self) -> None:
        self._saved = SavedSequences()
        self._lost.clear()
        for slot in self._slots:
            slot.tokens = slot.tokens if slot.busy else None
        if self._emit:
            self._emit(ev.CacheCleared())
        self._emit_slots()

    def _choose(self, prompt: Tokens, pinned: int | None) -> tuple[_Slot | None, bool]:
        """The slot, and whether its sequence is exchanged with the RAM cache first."""
        if pinned is not None:
            slot = self._slots[pinned % len(self._slots)]
            return None if slot.busy else slot, False
        idle = [slot for slot in self._slots if not slot.busy]
        matches = ((slot.tokens.common(prompt), -slot.id, slot.tokens.length) for slot in idle if slot.tokens)
        common, best, length = max(matches, default=(0, 0, 0))
        if common / prompt.length > self._rules.similarity > 0:
            return self._slots[-best], common / length < _SAVE_BELOW
        return min(idle, key=lambda slot: (slot.last_used, -slot.id), default=None), True

    def _trim_ram(self, request: int) -> None:
        """The oldest entries of the RAM cache go while it is over the limit, but never the last one."""
        saved, most_mib = self._saved, self._rules.ram_mib
        while most_mib is not None and self._saved_bytes > most_mib * 2**20 and len(saved.sequences) > 1:
            self._lost.append(_Lost(saved.remove(next(iter(saved.sequences))), request, from_ram=True))

    @property
    def _saved_bytes(self) -> int:
        headers = len(self._saved.sequences) * _HEADER_BYTES * (1 + self._rules.layers)
        return self._saved.num_tokens * ((self.spec.block_bytes or 0) + _TOKEN_BYTES) + headers

    def _explain(self, prompt: Tokens, slot: _Slot, cached: int) -> ev.SlotChoice:
        """The longest prefix that the server holds anywhere, and who destroyed the tokens that follow it."""
        in_slots = (slot.tokens.common(prompt) for slot in self._slots if slot.tokens)
        most = prompt.length - 1
        known = held = min(max(cached, self._saved.longest_match(prompt), *in_slots), most)
        choice, keys = ev.SlotChoice(slot.id, held), prompt.chain.keys
        key = keys[known]
        for lost in reversed(self._lost):
            if known < most and known < lost.tokens.length and lost.tokens.chain.keys[known] == key:
                key = keys[known := min(lost.tokens.common(prompt), most)]
                choice = ev.SlotChoice(slot.id, held, known, lost.by, lost.from_ram)
        return choice

    def _emit_slots(self) -> None:
        if self._emit:
            slots = tuple(
                ev.HeldTokens(slot.tokens.request, slot.tokens.length, slot.busy) if slot.tokens else None
                for slot in self._slots
            )
            saved = self._saved.sequences.values()
            listed = tuple(ev.HeldTokens(tokens.request, tokens.length) for tokens in islice(saved, _LISTED))
            self._emit(ev.SlotsChanged(slots, listed, len(saved), self._saved_bytes))


def _moved_runs(source: Tokens, sequence: Sequence, common: int, least: int) -> int:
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
