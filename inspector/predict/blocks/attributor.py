"""Why a request to a server's cache did not hit more. Each limit of that cache is lifted in turn."""

from collections import defaultdict

from msgspec.structs import replace

from engine.cache.keys import matchable_blocks
from engine.cache.kinds import VLLM
from engine.cache.runs import KeyRuns, Reach
from engine.cache.spec import CacheSpec
from inspector.diagnosis.cause import Cause, Loss
from inspector.diagnosis.causes import cache as causes
from inspector.diagnosis.diagnoser import LEAST_REPEATED, Diagnosis
from inspector.diagnosis.ledger import BLOCK_ROUNDING
from inspector.diagnosis.memory import Memory
from inspector.diagnosis.miss_report import Eviction, MissReport, ledger_of
from inspector.predict.blocks.cache_history import BlockHistory, Lost, make_history
from inspector.predict.blocks.options import hit_limit
from inspector.predict.protocol import Admitted, BlocksChanged
from inspector.prompts.tokenized import TokenizedRequest

# In seconds. A forward pass takes less, even over a full batch.
_LONGEST_PASS = 2


class BlockAttributor:
    def __init__(self, spec: CacheSpec, replicas: int, memory: Memory) -> None:
        self._spec, self._replicas = spec, replicas
        # By replica.
        self._histories = defaultdict[int, BlockHistory](lambda: make_history(spec, memory.keys, memory.branches))
        # In a replay, the keys that went to each replica, and to any. These are small, and are never forgotten.
        self._sent_to, self._sent = defaultdict[int, Reach](Reach), Reach()

    @property
    def has_forgotten(self) -> bool:
        return any(history.has_forgotten for history in self._histories.values())

    def note(self, change: BlocksChanged) -> None:
        self._histories[change.replica].note(change.names, change.eviction)

    def report(self, admitted: Admitted, diagnosis: Diagnosis) -> MissReport:
        prompt, counts, keys, replica = admitted.keyed.prompt, admitted.counts, admitted.keys, admitted.replica
        size, cached = self._spec.block_size, counts.read
        most = matchable_blocks(counts.prompt, size) if admitted.matchable is None else admitted.matchable
        if self._spec.slots and cached > diagnosis.shared_tokens:
            diagnosis = _less_reused(diagnosis, cached - diagnosis.shared_tokens)
        # The blocks that had been sent to any replica, and to this one.
        history, anywhere, here = self._histories[replica], 0, 0
        lost = history.lost(keys, cached, most, admitted.choice)
        if isinstance(keys, KeyRuns) and self._replicas > 1:
            anywhere, here = (min(sent.shared(keys), most) for sent in (self._sent, self._sent_to[replica]))
            for sent in (self._sent, self._sent_to[replica]):
                sent.add(keys, len(keys))
        elif known_ids := admitted.keyed.known_ids:
            here = min(prompt.tokens_in(known_ids) // size, most)
        if here * size > cached and history.has_forgotten and not _follows_closely(prompt, diagnosis):
            lost = _with_forgotten(lost, here * size - cached, self._spec)
        # What would have hit with one more limit lifted each time.
        nothing_lost = cached + lost.tokens
        one_replica = max(anywhere * size, nothing_lost)
        all_sent = max(min(diagnosis.shared_tokens // size, most) * size, one_replica)
        matched = max(diagnosis.shared_tokens, all_sent)
        losses: tuple[Loss, ...] = ()
        if all_sent > cached and (limit := hit_limit(prompt.request, self._spec.kind)).tokens // size == cached // size:
            # No cache would have given it more.
            losses, lost = (Loss(causes.PROMPT_LOGPROBS[limit.field], all_sent - cached),), Lost()
        elif all_sent > cached:
            losses = self._losses(prompt, diagnosis, lost, one_replica - nothing_lost, all_sent - one_replica)
        rounding = matched - all_sent
        if LEAST_REPEATED <= rounding == diagnosis.shared_tokens < size:
            losses += (Loss(causes.SHORT_PREFIX, rounding),)
        elif rounding > VLLM.block_size and size > prompt.tokens_in(1):
            # No default block size loses this much. A hash trace's own blocks are not the server's choice.
            losses += (Loss(causes.LARGE_BLOCK, rounding),)
        ledger, leading_miss = ledger_of(counts, matched, diagnosis, losses, BLOCK_ROUNDING), most > 0 and not cached
        report = MissReport(prompt, diagnosis, counts, ledger, leading_miss, losses, lost.evictions, replica)
        return replace(report, offload_tokens=admitted.offload_tokens) if admitted.offload_tokens else report

    def _losses(
        self, prompt: TokenizedRequest, diagnosis: Diagnosis, lost: Lost, elsewhere: int, untraced: int
    ) -> tuple[Loss, ...]:
        """`untraced` tokens were sent before, and this cache has no record of losing them."""
        evicted = cleared = overwritten = isolated = absent = 0
        for eviction, tokens in lost.evictions:
            if eviction.overwritten:
                overwritten += tokens
            elif eviction.cleared:
                cleared += tokens
            else:
                evicted += tokens
        if self._spec.slots:
            # Slots ignore tenants, and keep only their latest losses on record.
            overwritten += untraced
        elif diagnosis.nearest and diagnosis.nearest.request.salt != prompt.request.salt:
            isolated = untraced
        else:
            absent = untraced
        # A server's own events have no times, and lack much else that could explain it.
        is_timed = self._spec.kind.stores_after_pass and prompt.request.time is not None
        is_off = (options := prompt.request.slot_options) is not None and not options.cache_prompt
        losses = (
            (causes.EVICTION, evicted),
            (causes.CLEARED, cleared),
            (causes.OVERWRITTEN, overwritten),
            (causes.CACHE_OFF if is_off else causes.NOT_RESTORED, lost.not_restored),
            (_not_kept(diagnosis), lost.not_kept),
            (causes.ROUTING, elsewhere),
            (causes.ISOLATION, isolated),
            (causes.NOT_CACHED_YET if is_timed else causes.ABSENT, absent),
        )
        return tuple(Loss(cause, tokens) for cause, tokens in losses if tokens)


def _follows_closely(prompt: TokenizedRequest, diagnosis: Diagnosis) -> bool:
    """Whether its prefix was sent so lately that it may not be cached yet. Its eviction would still be on record."""
    now, before = prompt.request.time, diagnosis.nearest.request.time if diagnosis.nearest else None
    return now is not None and before is not None and now - before < _LONGEST_PASS


def _with_forgotten(lost: Lost, tokens: int, spec: CacheSpec) -> Lost:
    """This cache once had this many tokens after the hit. Where the history lacks them, they left it long ago."""
    if (rest := tokens - lost.tokens + lost.not_restored) <= 0:
        return lost
    if spec.is_hybrid and spec.num_blocks is None:
        return replace(lost, not_kept=lost.not_kept + rest)
    return replace(lost, evictions=(*lost.evictions, (Eviction(None, cleared=spec.num_blocks is None), rest)))


def _less_reused(diagnosis: Diagnosis, reused: int) -> Diagnosis:
    """llama-server's `--cache-reuse` wins back tokens after a change, so the change cost that much less."""
    total = diagnosis.changed_tokens
    left = max(total - reused, 0)
    losses = tuple(Loss(cause, tokens * left // total) for cause, tokens in diagnosis.losses if left)
    return replace(diagnosis, losses=losses)


def _not_kept(diagnosis: Diagnosis) -> Cause:
    if diagnosis.nearest and diagnosis.shared_tokens > diagnosis.nearest.num_tokens:
        return causes.REPLY_NOT_KEPT
    return causes.PREFIX_NOT_KEPT if diagnosis.previous is None else causes.EDIT_NOT_KEPT
