"""What one cache once held, so that the attributor can tell how far a prompt would have hit had nothing been lost."""

from collections.abc import Collection, Iterable
from itertools import groupby, islice, takewhile
from typing import cast

from cachebox import LRUCache
from msgspec import Struct

from engine.cache.groups import Key, Name, longest_hit
from engine.cache.runs import KeyRuns, runs_among
from engine.cache.spec import CacheSpec
from engine.events import SlotChoice
from inspector.diagnosis.miss_report import Eviction


class Lost(Struct, frozen=True, gc=False):
    """The tokens after a prompt's hit that this cache had computed before. They follow each other in this order."""

    not_restored: int = 0
    # Each with the tokens that it took.
    evictions: tuple[tuple[Eviction, int], ...] = ()
    not_kept: int = 0

    @property
    def tokens(self) -> int:
        evicted = sum(tokens for _, tokens in self.evictions) if self.evictions else 0
        return self.not_restored + evicted + self.not_kept


_NOTHING = Lost()


class BlockHistory:
    """For a cache that stores every full block."""

    def __init__(self, spec: CacheSpec, most_keys: int) -> None:
        self._spec = spec
        # By name, how it left. None for a hybrid model's block that is still there.
        self._known: LRUCache[Name, Eviction | None] = LRUCache(most_keys)

    @property
    def has_forgotten(self) -> bool:
        return self._known.is_full()

    def note(self, names: Iterable[Name], eviction: Eviction | None) -> None:
        self._known.update(dict.fromkeys(names, eviction))

    def lost(self, keys: Iterable[Key], cached: int, most: int, choice: SlotChoice | None) -> Lost:
        """`cached` is the tokens that it hit, and `most` the blocks that could have."""
        if not self._known:
            return _NOTHING
        # A cache evicts a prompt's tail before its head, so the evicted keys follow the hit without a gap.
        size = self._spec.block_size
        evictions = filter(None, takewhile(bool, map(self._known.get, islice(keys, cached // size, most))))
        return Lost(evictions=tuple((eviction, len(list(run)) * size) for eviction, run in groupby(evictions)))


class KeyRunHistory(BlockHistory):
    """The same for a replay, whose keys come in runs. It takes one entry for each branch, whatever the block size."""

    def __init__(self, spec: CacheSpec, most_keys: int) -> None:
        self._spec = spec
        # By branch, the stretches `start:end` that were evicted, in order.
        self._gone: LRUCache[int, list[tuple[int, int, Eviction]]] = LRUCache(most_keys)

    @property
    def has_forgotten(self) -> bool:
        return self._gone.is_full()

    def note(self, names: Iterable[Name], eviction: Eviction | None) -> None:
        assert eviction is not None
        for branch, start, end in runs_among(cast(Collection[int], names)):
            old = self._gone.get(branch) or ()
            self._gone[branch] = [
                *[(first, min(last, start), by) for first, last, by in old if first < start],
                (start, end, eviction),
                *[(max(first, end), last, by) for first, last, by in old if last > end],
            ]

    def lost(self, keys: Iterable[Key], cached: int, most: int, choice: SlotChoice | None) -> Lost:
        if not self._gone:
            return _NOTHING
        assert isinstance(keys, KeyRuns)
        size, found = self._spec.block_size, list[tuple[Eviction, int]]()
        for branch, at, end in keys.within(cached // size, most):
            for first, last, eviction in self._gone.get(branch) or ():
                if first <= at < min(last, end):
                    earlier = found.pop()[1] if found and found[-1][0] == eviction else 0
                    found.append((eviction, earlier + (min(last, end) - at) * size))
                    at = min(last, end)
            if at < end:
                break
        return Lost(evictions=tuple(found)) if found else _NOTHING


class GroupHistory(BlockHistory):
    """For a hybrid model. The prompt is looked up again among all blocks that were ever stored."""

    def __init__(self, spec: CacheSpec, most_keys: int) -> None:
        super().__init__(spec, most_keys)
        self._sent: LRUCache[Key, None] = LRUCache(most_keys)

    def lost(self, keys: Iterable[Key], cached: int, most: int, choice: SlotChoice | None) -> Lost:
        groups, size, keys = self._spec.groups, self._spec.block_size, list(keys)
        hit, (ever, in_full) = cached // size, longest_hit(groups, size, keys[:most], self._known.__contains__)
        if in_full is None:
            # No layer keeps every token, so only the earlier requests tell what was computed here.
            in_full = len(list(takewhile(self._sent.__contains__, keys[:most])))
            self._sent.update(dict.fromkeys(keys))
        # One missing block is enough to lose the whole stretch, so the first of them takes the blame.
        wanted = ((number, keys[at]) for number, group in enumerate(groups) for at in group.needed(ever, size))
        eviction = next(filter(None, map(self._known.get, wanted)), None) if ever > hit else None
        evictions = ((eviction, (ever - hit) * size),) if eviction else ()
        return Lost(evictions=evictions, not_kept=max(in_full - max(ever, hit), 0) * size)


class SlotHistory(BlockHistory):
    """A cache of slots compares sequences anyway, and tells what it found."""

    def lost(self, keys: Iterable[Key], cached: int, most: int, choice: SlotChoice | None) -> Lost:
        if choice is None:
            return _NOTHING
        held = max(choice.held_tokens, cached)
        eviction, tokens = Eviction(choice.lost_to, overwritten=not choice.from_ram), choice.lost_tokens - held
        return Lost(held - cached, ((eviction, tokens),) if tokens > 0 else ())


def make_history(spec: CacheSpec, most_keys: int, most_branches: int | None) -> BlockHistory:
    """`most_branches` is given where the keys come in runs."""
    if most_branches and not (spec.slots or spec.is_hybrid):
        return KeyRunHistory(spec, most_branches)
    return (SlotHistory if spec.slots else GroupHistory if spec.is_hybrid else BlockHistory)(spec, most_keys)
