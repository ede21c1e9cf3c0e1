"""Findings on a hybrid model: the tokens were cached for full attention, but no window or state was kept there."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from engine.cache.groups import FULL
from inspector.analysis.advisors.blocks import BlockAdvisor
from inspector.analysis.finding import Finding, with_figures
from inspector.analysis.losses import Losses
from inspector.analysis.replayer import Change
from inspector.diagnosis.causes.cache import EDIT_NOT_KEPT, PREFIX_NOT_KEPT, REPLY_NOT_KEPT
from inspector.diagnosis.ledger import EVICTED, NOT_KEPT
from inspector.predict.blocks.routing import routed
from inspector.predict.keys import KeyedRequest
from inspector.predict.replay import Totals, totals
from inspector.runtime.wording import count

_RETENTION = "The server's --prefix-cache-retention-interval keeps more; we do not replay it."


class _Fix(NamedTuple):
    advice: str
    after: Totals
    change: Change | None = None


def not_kept_findings(advisor: BlockAdvisor) -> Iterator[Finding]:
    cache = advisor.deployment.cache
    # vLLM learns that a prefix is shared from the blocks of full attention.
    learns = FULL in cache.groups
    junction = ", and where a second request found a shared prefix to end" if learns else ""
    rule = f"vLLM keeps this model's {'state' if cache.has_states else 'window'} only at a prompt's end{junction}."
    for cause in (PREFIX_NOT_KEPT, REPLY_NOT_KEPT, EDIT_NOT_KEPT):
        if not (lost := advisor.losses(cause)):
            continue
        finding = Finding(cause, lost, None, detail=f"{rule} {_RETENTION}")
        if cause is PREFIX_NOT_KEPT and not learns:
            finding = replace(finding, cause=replace(cause, title="A shared prefix is never kept"))
        fixes = list(_keep_every_token(advisor))
        if cause is not REPLY_NOT_KEPT:
            fixes.append(_warm_up(advisor, lost, is_edit=cause is EDIT_NOT_KEPT))
        gains = [fix for fix in fixes if fix.after.computed < advisor.replayer.now.computed]
        if gains:
            advice, after, change = min(gains, key=lambda fix: fix.after.computed)
            yield with_figures(finding.with_advice(advice), advisor.replayer.now, after, change)
        else:
            why = "no fix that we replayed gains in a cache of this size" if fixes else "the prompts are not at fault"
            yield finding.with_advice(f"None is advised: {why}.")


def _keep_every_token(advisor: BlockAdvisor) -> Iterator[_Fix]:
    """Window layers can be cached like full ones, in the same memory, where the model has both. Mamba layers cannot."""
    cache = advisor.deployment.cache
    if cache.has_states or FULL not in cache.groups:
        return
    blocks = cache.num_blocks and max(cache.num_blocks // len(cache.groups), 1)
    change = Change(setup=advisor.deployment.with_cache(groups=(FULL,), num_blocks=blocks))
    if after := advisor.replayer.totals(change):
        room = "This replay has the same memory." if blocks else "Pass your --cache-memory to see if you have the room."
        cost = f"a long prompt takes up to {len(cache.groups) / cache.groups.count(FULL):.3g} times the memory"
        advice = f"Start vLLM with --disable-hybrid-kv-cache-manager. It then keeps every token, and {cost}. {room}"
        yield _Fix(advice, after, change)


def _warm_up(advisor: BlockAdvisor, lost: Losses, *, is_edit: bool) -> _Fix:
    """Each prefix that was lost is first sent as a prompt of its own, as a prompt's end is always kept."""
    size = advisor.deployment.cache.block_size
    wanted: dict[int, set[tuple[int, int]]] = {}
    for keyed, report in zip(advisor.replayer.keyed, advisor.history.reports, strict=True):
        prefixes = wanted.setdefault(report.replica, set())
        if report.index in lost:
            blocks = (report.cached_tokens + report.ledger[EVICTED] + report.ledger[NOT_KEPT]) // size
            prefixes.add((blocks, keyed.keys(size)[blocks - 1]))
    sent, alone = sum(map(len, wanted.values())), replace(advisor.deployment, replicas=1)

    def warmed(replica: int) -> Iterator[KeyedRequest]:
        prefixes = wanted[replica]
        lengths = sorted({blocks for blocks, _ in prefixes})
        for keyed in (keyed for keyed, to in routed(advisor.replayer.metered, advisor.deployment) if to == replica):
            keys = list(keyed.keys(size)) if prefixes else []
            for blocks in lengths[: bisect_left(lengths, keyed.prompt.num_tokens / size)] if prefixes else ():
                if (one := (blocks, keys[blocks - 1])) in prefixes:
                    prefixes.remove(one)
                    yield _prefix_of(keyed, blocks * size + 1)
            yield keyed

    after = Totals.sum(totals(warmed(replica), alone, advisor.replayer.pricing) for replica in wanted)
    what = "the part of each prompt that will not change" if is_edit else "each shared prefix"
    verb = "Only append to a conversation. Or send" if is_edit else "Send"
    advice = (
        f"{verb} {what} by itself first, with max_tokens 1: vLLM keeps the end of every prompt. The replay counts "
        f"those {count(sent, 'request')} too."
    )
    return _Fix(advice, after)


def _prefix_of(keyed: KeyedRequest, num_tokens: int) -> KeyedRequest:
    request = replace(keyed.prompt.request, duration=None, ttft=None)
    return replace(keyed, prompt=replace(keyed.prompt, request=request, num_tokens=num_tokens), total_tokens=num_tokens)
