"""The miss attributor. It takes requests and what the cache did, in order, and says why each uncached token missed.

`analyze` and `explain` feed it from a replay; `watch`, `proxy`, `attach` and `replay` from events.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import groupby, islice, takewhile

from cachebox import LRUCache
from msgspec import Struct

from engine.cache.keys import matchable_blocks
from inspector.diagnosis.cause import Loss
from inspector.diagnosis.causes import cache as causes
from inspector.diagnosis.diagnoser import LEAST_REPEATED, NOT_COMPARED, Diagnoser
from inspector.diagnosis.miss_report import Eviction, Ledger, MissReport
from inspector.prompts.encoder import Encoder
from inspector.prompts.tokenized import TokenizedRequest


class Memory(Struct, frozen=True):
    """How much of the past the attributor keeps. What is older can no longer explain a miss."""

    requests: int
    # The ids of those requests.
    ids: int
    # Evicted keys, for each replica.
    keys: int
    # Characters of text whose fingerprints are at hand. Others are computed again.
    text: int


# A file is read once, so it may take a few GB. A live source never ends, and gets about 200 MB.
FOR_A_FILE = Memory(requests=250_000, ids=500_000_000, keys=20_000_000, text=48_000_000)
FOR_A_STREAM = Memory(requests=5000, ids=5_000_000, keys=400_000, text=4_000_000)


class MissAttributor:
    def __init__(self, encoder: Encoder, block_size: int, memory: Memory, replicas: int = 1) -> None:
        self._block_size, self._memory, self._replicas = block_size, memory, replicas
        self._diagnoser = Diagnoser(encoder, memory.requests, memory.ids, memory.text)
        # By replica and key.
        self._evicted: dict[int, LRUCache[bytes, Eviction]] = {}
        # With several replicas, the keys that went to any.
        self._sent: LRUCache[bytes, None] = LRUCache(memory.keys)

    @property
    def has_forgotten(self) -> bool:
        lost_keys = self._sent.is_full() or any(table.is_full() for table in self._evicted.values())
        return lost_keys or self._diagnoser.has_forgotten

    def evicted(self, keys: Iterable[bytes], eviction: Eviction, replica: int = 0) -> None:
        if replica not in self._evicted:
            self._evicted[replica] = LRUCache(self._memory.keys)
        self._evicted[replica].update(dict.fromkeys(keys, eviction))

    def forget_evictions(self) -> None:
        """For when events were lost, and the keys may have come and gone since."""
        self._evicted.clear()

    def finished(self, prompt: TokenizedRequest) -> None:
        """Its reply is known now, and later prompts may repeat it."""
        self._diagnoser.add_reply(prompt)

    def admitted(
        self,
        prompt: TokenizedRequest,
        keys: Iterable[bytes],
        cached_tokens: int,
        replica: int = 0,
        *,
        matchable: int | None = None,
        compare: bool = True,
    ) -> MissReport:
        """`keys` are the prompt's, and are read only as far as needed. `matchable` is the most blocks that could hit.

        Without `compare`, its text is passed over, which saves nearly all of the time. Evictions are still traced.
        """
        size, length = self._block_size, prompt.num_tokens
        most = matchable_blocks(length, size) if matchable is None else matchable
        diagnosis = self._diagnoser.observe(prompt) if compare else NOT_COMPARED
        elsewhere = 0
        if self._replicas > 1:
            keys = list(keys)
            elsewhere = bisect_left(keys, True, 0, most, key=lambda key: key not in self._sent)
            self._sent.update(dict.fromkeys(keys))
        evictions = self._evictions(islice(keys, cached_tokens // size, most), replica)
        # What would have hit with one more limit lifted each time. Each step is a line of the ledger.
        never_evicted = cached_tokens + sum(tokens for _, tokens in evictions)
        one_replica = max(elsewhere * size, never_evicted)
        all_sent = max(min(diagnosis.shared_tokens // size, most) * size, one_replica)
        to_the_token = max(diagnosis.shared_tokens, all_sent)
        changed = min(diagnosis.changed_tokens, length - to_the_token)
        other_tenant = diagnosis.nearest is not None and diagnosis.nearest.request.salt != prompt.request.salt
        ledger = Ledger(
            first_seen=length - to_the_token - changed,
            block_rounding=to_the_token - all_sent,
            prompt_changed=changed,
            evicted=never_evicted - cached_tokens,
            other_replica=one_replica - never_evicted,
            isolated=(all_sent - one_replica) * other_tenant,
            absent=(all_sent - one_replica) * (not other_tenant),
        )
        short = LEAST_REPEATED <= ledger.block_rounding == diagnosis.shared_tokens < size
        losses = _cache_losses(ledger, evictions) if all_sent > cached_tokens else ()
        if short:
            losses += (Loss(causes.SHORT_PREFIX, ledger.block_rounding),)
        leading_miss = most > 0 and not cached_tokens
        return MissReport(prompt, diagnosis, replica, cached_tokens, leading_miss, ledger, losses, evictions)

    def _evictions(self, missed: Iterable[bytes], replica: int) -> tuple[tuple[Eviction, int], ...]:
        """A cache evicts a prompt's tail before its head, so the evicted keys follow the hit without a gap."""
        if replica not in self._evicted:
            return ()
        known = filter(None, takewhile(bool, map(self._evicted[replica].get, missed)))
        return tuple((eviction, len(list(run)) * self._block_size) for eviction, run in groupby(known))


def _cache_losses(ledger: Ledger, evictions: Sequence[tuple[Eviction, int]]) -> tuple[Loss, ...]:
    cleared = sum(tokens for eviction, tokens in evictions if eviction.cleared)
    losses = (
        Loss(causes.EVICTION, ledger.evicted - cleared),
        Loss(causes.CLEARED, cleared),
        Loss(causes.ROUTING, ledger.other_replica),
        Loss(causes.ISOLATION, ledger.isolated),
        Loss(causes.ABSENT, ledger.absent),
    )
    return tuple(loss for loss in losses if loss.tokens)
