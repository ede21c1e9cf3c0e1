"""One publisher's frames, in order: whose they are, what was missed, and which cache each event is of."""

import time
from collections.abc import Callable
from itertools import groupby

from cachebox import FIFOCache
from msgspec.structs import replace

from engine import events as ev
from engine.codec import decode_batch
from engine.process.stream import TOPIC, Follower
from inspector.runtime.wording import count
from inspector.sources.attach import wire
from inspector.sources.attach.address import PublishedBy, TierSize
from inspector.sources.attach.chains import Chains
from inspector.sources.attach.tiers import Tier, offload_rules
from inspector.sources.monitor import Monitor
from inspector.view.watched_cache import CacheId, WatchedCache

LARGEST_FRAME = 64 << 20
_MOST_POOLS = 64
# A batch that is sent twice is recognised if no more than this many came in between.
_REMEMBERED_BATCHES = 10_000
_OUTLIVES_RESET = "a reset leaves this tier as it is, unless it had reset_external=true"
_TURN_OR_REPLY = (
    "Events cannot tell a reply that fills a block from a short next turn, so one chain here may be several turns of a "
    "chat. `proxy` sees each request."
)


def sequence_of(frames: list[bytes]) -> int | None:
    return int.from_bytes(frames[1], "big") if len(frames) == 3 and len(frames[1]) == 8 else None


class Stream:
    def __init__(
        self, monitor: Monitor, watched: WatchedCache, ask_for_snapshot: Callable[[], None] = lambda: None
    ) -> None:
        self.watched = watched
        self.stats = watched.stats
        # What is at the other end, once that is known.
        self.server: PublishedBy | None = None
        # The main cache's, where the server or the user has told us.
        self.block_size = self.num_blocks = 0
        self.tier = TierSize()
        # The sequence number that should come next.
        self.expected = 0
        # Hashes of the latest batches. Each holds its time, so they tell a batch sent twice from a restart.
        self._taken: FIFOCache[int, None] = FIFOCache(_REMEMBERED_BATCHES)
        # By rank, whether a hybrid model's groups share its main pool.
        self._is_hybrid: dict[int, bool] = {}
        self._has_warned_of_guess = False
        self.follower = Follower(ask_for_snapshot)
        self._monitor = monitor
        self._pools: dict[wire.PoolId, tuple[WatchedCache, Chains]] = {}
        self._tiers: dict[wire.PoolId, Tier] = {}
        self._incomplete: str | None = None
        # Our own engine numbers its requests from 1 again after a restart.
        self._id_offset = self._last_id = 0

    def take(self, frames: list[bytes]) -> None:
        sequence = sequence_of(frames)
        if sequence is None:
            self.stats.malformed += 1
            return
        if self.has_taken(frames):
            return
        is_ours = frames[0] == TOPIC and self.server in (None, PublishedBy.OURS)
        try:
            if len(frames[2]) > LARGEST_FRAME and not is_ours:
                raise ValueError("It is too large.")
            decoded = decode_batch(frames[2]) if is_ours else wire.decode(frames[2])
        except ValueError:
            self._skip(sequence)
            return
        self._taken[hash((frames[1], frames[2]))] = None
        if isinstance(decoded, ev.Batch):
            self._take_ours(sequence, decoded)
        else:
            self._take_theirs(sequence, decoded)

    def take_metrics(self, counted: ev.ServerCounted | None, tier: TierSize) -> None:
        self.tier = tier
        # Zeros tell a server that has no count for this rank from one that was never asked.
        self._tell_counts(self.watched, counted or self.watched.timeline.live.counted or ev.ServerCounted(0, 0))
        self._update_tiers()

    def _tell_counts(self, watched: WatchedCache, counted: ev.ServerCounted) -> None:
        if counted != watched.timeline.live.counted:
            self._monitor.tell(watched, counted)

    def _update_tiers(self) -> None:
        """Their sizes and hits come to light bit by bit, from events and metrics."""
        for (rank, _, _), (watched, chains) in self._pools.items():
            if not (watched.id.is_replica and (info := watched.timeline.live.info)):
                continue
            tiers = {pool: tier for pool, tier in self._tiers.items() if pool[0] == rank}
            chains.tiers = [tier.chains for tier in tiers.values()]
            for pool, tier in tiers.items():
                self._resize(self._pools[pool][0], tier.size(chains, self.tier, is_partial=bool(self._incomplete)))
                if counted := watched.timeline.live.counted:
                    hits = counted.cpu_tokens if tier.is_in_memory else counted.storage_tokens
                    self._tell_counts(self._pools[pool][0], ev.ServerCounted(counted.queried_tokens, hits))
            rules = offload_rules(list(tiers.values()), chains.block_size, self.tier, self.server)
            self._resize(watched, ev.Resized(info.block_size, info.num_blocks, rules))

    def _resize(self, watched: WatchedCache, size: ev.Resized) -> None:
        if (info := watched.timeline.live.info) and size != ev.Resized(info.block_size, info.num_blocks, info.offload):
            self._monitor.tell(watched, size)

    def has_taken(self, frames: list[bytes]) -> bool:
        return hash((frames[1], frames[2])) in self._taken

    def resized(self, block_size: int, num_blocks: int) -> None:
        """Only a restart changes the size. Batches that the new server has sent by now must be taken again."""
        self.block_size, self.num_blocks = block_size, num_blocks
        self._taken.clear()
        self.restarted()
        for watched, chains in self._pools.values():
            if watched.id.is_replica and (info := watched.timeline.live.info):
                chains.block_size = block_size
                self._monitor.tell(watched, replace(info, block_size=block_size, num_blocks=num_blocks, offload=None))

    def restarted(self) -> None:
        """A server's cache does not outlive it."""
        self._monitor.notice(self.watched, "the server restarted")
        self.expected, self._id_offset = 0, self._last_id
        if self.server is not PublishedBy.OURS:
            self._clear(None, time.time() + self.watched.clock_offset)

    def _skip(self, sequence: int) -> None:
        self.stats.malformed += 1
        # Its number is trusted only if it is the one that was due.
        if sequence == self.expected:
            self.expected += 1
            if self.server is not PublishedBy.OURS:
                self.lose("A batch was malformed or too large, and was skipped.")

    def _count(self, sequence: int) -> int:
        """Returns how many batches were passed over."""
        if sequence < self.expected:
            self.restarted()
        missed, self.expected = sequence - self.expected, sequence + 1
        if self.stats.first_sequence is None:
            self.stats.first_sequence = sequence
        else:
            self.stats.missed_batches += missed
        return missed

    def _take_ours(self, sequence: int, batch: ev.Batch) -> None:
        self.server = self.stats.kind = PublishedBy.OURS
        self._count(sequence)
        if (accepted := self.follower.accept(sequence, batch)) and accepted.events:
            self.stats.batches += 1
            events = tuple(self._renumbered(event) for event in accepted.events)
            self._monitor.add(self.watched, replace(accepted, events=events))

    def _renumbered(self, event: ev.Event) -> ev.Event:
        if isinstance(event, ev.Failed):
            # It may start again, and we go on listening.
            return ev.Incomplete(f"The server's engine stopped: {event.message}")
        event = ev.renumbered(event, self._id_offset)
        if isinstance(event, ev.Snapshot):
            self._last_id = max([self._last_id, *(active.queued.request for active in event.requests)])
        elif isinstance(event, ev.RequestQueued):
            self._last_id = max(self._last_id, event.request)
        return event

    def _take_theirs(self, sequence: int, frame: wire.EventBatch) -> None:
        stats, joining = self.stats, self.stats.first_sequence is None
        if frame.server:
            self.server = stats.kind = frame.server
        stats.batches += 1
        if missed := self._count(sequence):
            batches = count(missed, "batch", "batches")
            self.lose(f"We joined after {batches}." if joining else f"{batches} did not reach us.")
        # A clear is for several pools of its rank, so it cannot wait until after another pool's events.
        for _, run in groupby(frame.events, key=lambda event: isinstance(event, wire.ClearEvent)):
            by_pool: dict[wire.PoolId, list[wire.BlockEvent]] = {}
            for event in run:
                if isinstance(event, wire.ClearEvent):
                    self._clear(event.rank, frame.time)
                else:
                    by_pool.setdefault(self._pool_of(event, frame), []).append(event)
            for pool, events in by_pool.items():
                self._translate(pool, events, frame.time, sequence)
        if self._tiers:
            self._update_tiers()

    def _pool_of(self, event: wire.BlockEvent, frame: wire.EventBatch) -> wire.PoolId:
        rank, tier, _ = event.pool
        if tier == wire.MAIN_TIER and rank not in self._is_hybrid and isinstance(event, wire.StoreEvent):
            stores = (other for other in frame.events if isinstance(other, wire.StoreEvent))
            kinds = {store.keeps for store in stores if store.pool[:2] == (rank, tier)}
            self._is_hybrid[rank] = "full" in kinds and len(kinds) > 1 and None not in kinds
        return (rank, tier, 0) if tier == wire.MAIN_TIER and self._is_hybrid.get(rank) else event.pool

    def _translate(self, pool: wire.PoolId, events: list[wire.BlockEvent], at: float, step: int) -> None:
        if pool not in self._pools:
            stores = {event.pool[2]: event for event in reversed(events) if isinstance(event, wire.StoreEvent)}
            if not stores or len(self._pools) >= _MOST_POOLS:
                self.stats.unknown_removals += sum(len(e.hashes) for e in events if isinstance(e, wire.RemoveEvent))
                if stores:
                    self.stats.malformed += 1
                return
            self._open(pool, dict(sorted(stores.items())), at)
        watched, chains = self._pools[pool]
        if tier := self._tiers.get(pool):
            main = self._pools.get((pool[0], wire.MAIN_TIER, 0))
            if tier.was_emptied(events):
                self._empty(pool, at)
            tier.take(events, main[1] if main else None)
        before = chains.unknown_removals
        translated = tuple(chains.translate(events, at))
        self.stats.unknown_removals += chains.unknown_removals - before
        self._monitor.add(watched, ev.Batch(at, step, translated))
        if chains.has_guessed and not tier and not self._has_warned_of_guess:
            self._has_warned_of_guess = True
            self._monitor.notice(watched, _TURN_OR_REPLY)
            self._monitor.warn(_TURN_OR_REPLY)
        if watched is self.watched and 0 < self.num_blocks < len(watched.timeline.live.pool.blocks):
            self._monitor.warn(f"{watched.title} holds more than {self.num_blocks:,} blocks, so that is not its size.")
            self.num_blocks = 0

    def _open(self, pool: wire.PoolId, stores: dict[int, wire.StoreEvent], at: float) -> None:
        """`stores` has the first store of each of the pool's groups."""
        rank, tier, group = pool
        kinds = [str(store.keeps) for store in stores.values()] if len(stores) > 1 else ["full"]
        full_group = kinds.index("full")
        block_size = [*stores.values()][full_group].block_size or self.block_size or 1
        groups = {server_group: number for number, server_group in enumerate(stores)} if len(stores) > 1 else None
        first_rank = next(iter(self._pools), pool)[0]
        name = [f"rank {rank}"] if rank != first_rank else []
        if tier != wire.MAIN_TIER:
            name.append(tier[:20])
        if group:
            name.append(f"group {group}")
        is_replica = tier == wire.MAIN_TIER and not group
        watched = self._monitor.cache(self.stats, CacheId(" ".join(name), is_replica=is_replica))
        self._pools[pool] = (watched, Chains(block_size, groups, full_group))
        num_blocks = self.num_blocks if watched is self.watched else 0
        ready = ev.Ready("", "", "", block_size, num_blocks, 0, inferred=True, groups=",".join(kinds))
        if self.server is PublishedBy.SGLANG:
            ready = replace(ready, cache="radix")
        if tier != wire.MAIN_TIER:
            ready, self._tiers[pool] = replace(ready, is_tier=True), Tier(tier, self._pools[pool][1])
        events = (ready, ev.Incomplete(self._incomplete)) if self._incomplete else (ready,)
        self._monitor.add(watched, ev.Batch(at, 0, events))

    def lose(self, reason: str) -> None:
        """Events were lost, so each of its caches is marked incomplete until it is next cleared."""
        self._incomplete = reason
        for watched, _ in self._pools.values():
            self._monitor.tell(watched, ev.Incomplete(reason))

    def _clear(self, rank: int | None, at: float) -> None:
        """A rank is reset. With None, the server has restarted."""
        self._incomplete = None
        for pool in (pool for pool in self._pools if rank in (None, pool[0])):
            tier = self._tiers.get(pool)
            if tier and rank is not None and not (tier.is_in_memory and self.server is PublishedBy.SGLANG):
                tier.has_outlived_reset = True
                self._monitor.notice(self._pools[pool][0], _OUTLIVES_RESET)
            else:
                self._empty(pool, at)

    def _empty(self, pool: wire.PoolId, at: float) -> None:
        watched, chains = self._pools[pool]
        chains.clear()
        if tier := self._tiers.get(pool):
            tier.has_outlived_reset = False
        self._monitor.add(watched, ev.Batch(at, 0, (ev.CacheCleared(),)))
