"""The miss attributor. It takes requests and what the cache did, in order, and says why each uncached token missed.

`analyze` and `explain` feed it from a replay; `watch`, `proxy`, `attach` and `replay` from events.
"""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from engine.cache.groups import Key, Name
from engine.cache.keys import matchable_blocks
from engine.cache.runs import KeyRuns, Reach
from engine.cache.spec import CacheSpec
from engine.defaults import HYBRID_BLOCK_SIZE
from engine.events import SlotChoice
from inspector.diagnosis.cache_history import BlockHistory, Lost, make_history
from inspector.diagnosis.cause import Cause, Loss
from inspector.diagnosis.causes import cache as causes
from inspector.diagnosis.diagnoser import LEAST_REPEATED, NOT_COMPARED, Diagnoser, Diagnosis
from inspector.diagnosis.memory import Memory
from inspector.diagnosis.miss_report import Eviction, Ledger, MissReport
from inspector.diagnosis.steady_causes import SteadyCauses
from inspector.prompts.encoder import Encoder
from inspector.prompts.tokenized import TokenizedRequest


class MissAttributor:
    def __init__(
        self, encoder: Encoder, spec: CacheSpec, memory: Memory, replicas: int = 1, steady: SteadyCauses | None = None
    ) -> None:
        self._spec, self._replicas = spec, replicas
        self._diagnoser = Diagnoser(encoder, memory, steady)
        # By replica.
        self._histories = defaultdict[int, BlockHistory](lambda: make_history(spec, memory.keys, memory.branches))
        # In a replay, the keys that went to each replica, and to any. These are small, and are never forgotten.
        self._sent_to, self._sent = defaultdict[int, Reach](Reach), Reach()

    @property
    def has_forgotten(self) -> bool:
        return self._diagnoser.has_forgotten or any(history.has_forgotten for history in self._histories.values())

    def stored(self, names: Iterable[Name], replica: int = 0) -> None:
        """Needed only on a hybrid model, which does not store every block."""
        self._histories[replica].note(names, None)

    def evicted(self, names: Iterable[Name], eviction: Eviction, replica: int = 0) -> None:
        self._histories[replica].note(names, eviction)

    def forget_evictions(self) -> None:
        """For when events were lost, and the keys may have come and gone since."""
        self._histories.clear()

    def finished(self, prompt: TokenizedRequest) -> None:
        """Its reply is known now, and later prompts may repeat it."""
        self._diagnoser.add_reply(prompt)

    def admitted(
        self,
        prompt: TokenizedRequest,
        keys: Iterable[Key],
        cached_tokens: int,
        replica: int = 0,
        *,
        choice: SlotChoice | None = None,
        matchable: int | None = None,
        compare: bool = True,
        known_ids: int = 0,
    ) -> MissReport:
        """`keys` are the prompt's, and are read only as far as needed. `matchable` is the most blocks that could hit.

        Without `compare`, its text is passed over, which saves nearly all of the time. Evictions are still traced.
        A replay knows how many of its leading ids were ever sent, however long ago: `known_ids`.
        """
        size, length, has_slots = self._spec.block_size, prompt.num_tokens, self._spec.slots is not None
        most = matchable_blocks(length, size) if matchable is None else matchable
        diagnosis = self._diagnoser.observe(prompt, known_ids) if compare else NOT_COMPARED
        if has_slots and cached_tokens > diagnosis.shared_tokens:
            diagnosis = _less_reused(diagnosis, cached_tokens - diagnosis.shared_tokens)
        history, elsewhere, here = self._histories[replica], 0, 0
        lost = history.lost(keys, cached_tokens, most, choice)
        if isinstance(keys, KeyRuns) and self._replicas > 1:
            elsewhere, here = (min(sent.shared(keys), most) for sent in (self._sent, self._sent_to[replica]))
            for sent in (self._sent, self._sent_to[replica]):
                sent.add(keys, len(keys))
        elif known_ids:
            here = min(prompt.tokens_in(known_ids) // size, most)
        if here * size > cached_tokens and history.has_forgotten:
            lost = _with_forgotten(lost, here * size - cached_tokens, self._spec)
        overwritten = cleared = evicted = 0
        for eviction, tokens in lost.evictions:
            overwritten += tokens * eviction.overwritten
            cleared += tokens * eviction.cleared
            evicted += tokens * (not (eviction.overwritten or eviction.cleared))
        # What would have hit with one more limit lifted each time. Each step is a line of the ledger.
        nothing_lost = cached_tokens + lost.not_restored + overwritten + cleared + evicted + lost.not_kept
        one_replica = max(elsewhere * size, nothing_lost)
        all_sent = max(min(diagnosis.shared_tokens // size, most) * size, one_replica)
        to_the_token = max(diagnosis.shared_tokens, all_sent)
        changed = min(diagnosis.changed_tokens, length - to_the_token)
        # Slots ignore tenants, and keep only their latest losses on record.
        untraced, nearest = all_sent - one_replica, diagnosis.nearest
        isolated = untraced * (not has_slots and nearest is not None and nearest.request.salt != prompt.request.salt)
        ledger = Ledger(
            first_seen=length - to_the_token - changed,
            block_rounding=to_the_token - all_sent,
            prompt_changed=changed,
            evicted=evicted,
            other_replica=one_replica - nothing_lost,
            isolated=isolated,
            absent=(untraced - isolated) * (not has_slots),
            not_kept=lost.not_kept,
            overwritten=overwritten + untraced * has_slots,
            not_restored=lost.not_restored,
            cleared=cleared,
        )
        losses = _cache_losses(prompt, ledger, diagnosis) if all_sent > cached_tokens else ()
        if LEAST_REPEATED <= ledger.block_rounding == diagnosis.shared_tokens < size:
            losses += (Loss(causes.SHORT_PREFIX, ledger.block_rounding),)
        elif ledger.block_rounding > HYBRID_BLOCK_SIZE and size > prompt.tokens_in(1):
            # No default block size loses this much. A hash trace's own blocks are not the server's choice.
            losses += (Loss(causes.LARGE_BLOCK, ledger.block_rounding),)
        leading_miss = most > 0 and not cached_tokens
        return MissReport(prompt, diagnosis, replica, cached_tokens, leading_miss, ledger, losses, lost.evictions)


def _with_forgotten(lost: Lost, tokens: int, spec: CacheSpec) -> Lost:
    """This cache once had so many tokens after the hit. Where the history lacks them, they left it long ago."""
    if (rest := tokens - lost.not_kept - sum(taken for _, taken in lost.evictions)) <= 0:
        return lost
    if spec.is_hybrid and spec.num_blocks is None:
        return replace(lost, not_kept=lost.not_kept + rest)
    return replace(lost, evictions=(*lost.evictions, (Eviction(None, cleared=spec.num_blocks is None), rest)))


def _less_reused(diagnosis: Diagnosis, reused: int) -> Diagnosis:
    """llama-server's `--cache-reuse` wins back tokens behind a change, so the change cost that much less."""
    total = diagnosis.changed_tokens
    left = max(total - reused, 0)
    losses = tuple(Loss(cause, tokens * left // total) for cause, tokens in diagnosis.losses if left)
    return replace(diagnosis, losses=losses)


def _cache_losses(prompt: TokenizedRequest, ledger: Ledger, diagnosis: Diagnosis) -> tuple[Loss, ...]:
    is_off = (options := prompt.request.slot_options) is not None and not options.cache_prompt
    losses = (
        Loss(causes.EVICTION, ledger.evicted),
        Loss(causes.CLEARED, ledger.cleared),
        Loss(causes.OVERWRITTEN, ledger.overwritten),
        Loss(causes.CACHE_OFF if is_off else causes.NOT_RESTORED, ledger.not_restored),
        Loss(_not_kept(diagnosis), ledger.not_kept),
        Loss(causes.ROUTING, ledger.other_replica),
        Loss(causes.ISOLATION, ledger.isolated),
        Loss(causes.ABSENT, ledger.absent),
    )
    return tuple(loss for loss in losses if loss.tokens)


def _not_kept(diagnosis: Diagnosis) -> Cause:
    if diagnosis.nearest and diagnosis.shared_tokens > diagnosis.nearest.num_tokens:
        return causes.REPLY_NOT_KEPT
    return causes.PREFIX_NOT_KEPT if diagnosis.previous is None else causes.EDIT_NOT_KEPT
