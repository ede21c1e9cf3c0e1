"""Findings on a hybrid model: the tokens were cached for full attention, but no window or state was kept there."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from engine.cache.groups import FULL
from inspector.analysis.advisors.blocks import BlockAdvisor
from inspector.analysis.finding import Finding
from inspector.analysis.losses import Losses
from inspector.analysis.replayer import Change
from inspector.diagnosis.causes.cache import EDIT_NOT_KEPT, PREFIX_NOT_KEPT, REPLY_NOT_KEPT
from inspector.diagnosis.ledger import EVICTED, NOT_KEPT
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.blocks.routing import routed
from inspector.predict.keys import KeyedRequest
from inspector.predict.protocol import CacheSetup
from inspector.predict.replay import Shares, shares
from inspector.prompts.prices import Pricing
from inspector.runtime.wording import count

_RETENTION = "The server's --prefix-cache-retention-interval keeps more; we do not replay it."


class _Fix(NamedTuple):
    advice: str
    change: Change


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
        replayed = {fix: after.computed for fix in fixes if (after := advisor.replayer.totals(fix.change))}
        if replayed and min(replayed.values()) < advisor.replayer.now.computed:
            advice, change = min(replayed, key=replayed.__getitem__)
            yield finding.with_fix(change, advice)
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
    if advisor.replayer.totals(change):
        room = "This replay has the same memory." if blocks else "Pass your --cache-memory to see if you have the room."
        cost = f"a long prompt takes up to {len(cache.groups) / cache.groups.count(FULL):.3g} times the memory"
        advice = f"Start vLLM with --disable-hybrid-kv-cache-manager. It then keeps every token, and {cost}. {room}"
        yield _Fix(advice, change)


def _warm_up(advisor: BlockAdvisor, lost: Losses, *, is_edit: bool) -> _Fix:
    """Each prefix that was lost is first sent as a prompt of its own, as a prompt's end is always kept."""
    size = advisor.deployment.cache.block_size
    # By request, the blocks that it would have hit.
    wanted = {
        report.index: (report.cached_tokens + report.ledger[EVICTED] + report.ledger[NOT_KEPT]) // size
        for report in advisor.history.reports
        if report.index in lost
    }

    def warmed(requests: Iterable[KeyedRequest], deployment: Deployment, replica: int) -> Iterator[KeyedRequest]:
        def there() -> Iterator[KeyedRequest]:
            return (keyed for keyed, to in routed(requests, deployment) if to == replica)

        prefixes = {(n, keyed.keys(size)[n - 1]) for keyed in there() if (n := blocks_wanted(keyed))}
        lengths = sorted({blocks for blocks, _ in prefixes})
        for keyed in there():
            keys = list(keyed.keys(size)) if prefixes else []
            for blocks in lengths[: bisect_left(lengths, keyed.prompt.num_tokens / size)] if prefixes else ():
                if (one := (blocks, keys[blocks - 1])) in prefixes:
                    prefixes.remove(one)
                    yield _prefix_of(keyed, blocks * size + 1)
            yield keyed

    def blocks_wanted(keyed: KeyedRequest) -> int:
        # Another step of the plan may have made its prompt shorter.
        return min(wanted.get(keyed.prompt.index, 0), keyed.prompt.num_tokens // size)

    def send(requests: Iterable[KeyedRequest], setup: CacheSetup, pricing: Pricing | None) -> Shares:
        assert isinstance(setup, Deployment)
        requests, alone = list(requests) if isinstance(requests, Iterator) else requests, replace(setup, replicas=1)
        return (one for at in range(setup.replicas) for one in shares(warmed(requests, setup, at), alone, pricing))

    after = advisor.replayer.totals(change := Change(sender=send))
    sent = after.requests - len(advisor.history) if after else 0
    what = "the part of each prompt that will not change" if is_edit else "each shared prefix"
    verb = "Only append to a conversation. Or send" if is_edit else "Send"
    advice = (
        f"{verb} {what} by itself first, with max_tokens 1: vLLM keeps the end of every prompt. The replay counts "
        f"those {count(sent, 'request')} too."
    )
    return _Fix(advice, change)


def _prefix_of(keyed: KeyedRequest, num_tokens: int) -> KeyedRequest:
    request = replace(keyed.prompt.request, duration=None, ttft=None)
    return replace(keyed, prompt=replace(keyed.prompt, request=request, num_tokens=num_tokens), total_tokens=num_tokens)
