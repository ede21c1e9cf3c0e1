"""Findings on llama-server's slots. Its settings work together, so the fix is found by replaying several."""

from collections.abc import Iterator
from itertools import product

from msgspec import Struct
from msgspec.structs import replace

from engine.cache.kinds import MOST_SLOTS
from engine.events import SlotRules
from inspector.analysis.advisors.blocks import BlockAdvisor
from inspector.analysis.capacity import ENOUGH
from inspector.analysis.finding import Finding
from inspector.analysis.replayer import Change, Edit
from inspector.analysis.sizes import Ram, Slots
from inspector.analysis.sums import NOTABLE
from inspector.diagnosis import ledger
from inspector.diagnosis.causes.cache import CACHE_OFF, NOT_RESTORED, OVERWRITTEN
from inspector.logs.request import Request
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.replay import Totals

_DEFAULT = SlotRules()
# At 0 every request swaps with the RAM cache. The others keep a chat out of a slot that has only its system prompt.
_SIMILARITIES = (0.0, 0.5, 0.9)
_SLOTS_TRIED = (1, 2, 4, 8)
# The shortest run for --cache-reuse, as llama-server's own presets have it.
_REUSE = 256
# A setting has to win back this share of the loss. Less is luck in how these requests fell.
_WORTH_A_RESTART = 0.1
_NO_BETTER = (
    "None is advised: in replays, more or fewer slots, more RAM and other similarities saved next to no tokens. "
    "Slots share nothing, so a chat that keeps its own has to compute any shared prefix there first."
)


class _Trial(Struct, frozen=True):
    # llama-server's flags that change.
    flags: tuple[str, ...]
    change: Change
    totals: Totals
    changes_only_a_size: bool = False
    has_fewer_slots: bool = False


def slot_findings(advisor: BlockAdvisor) -> Iterator[Finding]:
    if lost := advisor.losses(CACHE_OFF):
        yield Finding(CACHE_OFF, lost, None).with_fix(_with_options(advisor, cache_prompt=True))
    if not (lost := advisor.losses(OVERWRITTEN, NOT_RESTORED)):
        return
    overwritten = {(r.evicted_by, r.index): n for r in advisor.history.reports if (n := r.ledger[ledger.OVERWRITTEN])}
    finding = Finding(OVERWRITTEN if 2 * sum(overwritten.values()) >= sum(lost.values()) else NOT_RESTORED, lost, None)
    if finding.cause is OVERWRITTEN:
        by, victim = worst = max(overwritten, key=overwritten.__getitem__)
        if by is not None:
            finding = finding.with_note(
                f"At worst, #{by} overwrote {overwritten[worst]:,} tokens that #{victim} needed."
            )
    trials, now = list(_trials(advisor)), advisor.replayer.now.computed
    worth = [trial for trial in trials if now - trial.totals.computed >= _WORTH_A_RESTART * finding.lost_tokens]
    if not worth:
        yield finding.with_advice(_NO_BETTER)
        return
    # Fewer slots have a price that a replay does not show, so they come last.
    worth = [trial for trial in worth if not trial.has_fewer_slots] or worth
    best = max(now - trial.totals.computed for trial in worth)
    good = (trial for trial in worth if now - trial.totals.computed >= ENOUGH * best)
    chosen = min(good, key=lambda trial: len(trial.flags) + len(trial.change.edits))
    advice = [f"Start llama-server with {' '.join(chosen.flags)}."] if chosen.flags else []
    if chosen.change.edits:
        advice.append("Leave id_slot out of the requests.")
    if chosen.has_fewer_slots:
        advice.append("Fewer slots serve fewer requests at once.")
    others = [
        f"{trial.flags[0]} gives {trial.totals.hit_rate:.1%}"
        for trial in trials
        if trial is not chosen and trial.changes_only_a_size and trial.totals.computed < now
    ]
    if others:
        finding = finding.with_note(f"By itself, {'; '.join(others)}.")
    yield finding.with_fix(chosen.change, " ".join(advice))


def _trials(advisor: BlockAdvisor) -> Iterator[_Trial]:
    """Of two that change as many settings, the cheaper comes first."""
    deployment, capacity, replayer = advisor.deployment, advisor.capacity, advisor.replayer
    rules = deployment.cache.slots
    assert rules is not None
    resized: list[tuple[tuple[str, ...], Deployment]] = [((), deployment)]
    if rules.ram_mib is not None:
        enough = {capacity.enough} if isinstance(capacity.sizes, Ram) else set()
        larger = sorted(mib for mib in {_DEFAULT.ram_mib or 0, *enough} if mib > rules.ram_mib)
        resized += [((f"--cache-ram {mib}",), deployment.with_slots(ram_mib=mib)) for mib in larger]
    slots = Slots(deployment, capacity.sizes.longest)
    # With fewer slots, a prefix that the requests share is computed fewer times.
    counts = {1, rules.count // 2, 2 * rules.count, capacity.enough if isinstance(capacity.sizes, Slots) else 1}
    resized += [((slots.flag(n),), slots.at(n)) for n in sorted(counts - {0, rules.count}) if n <= MOST_SLOTS]
    options = (report.request.slot_options for report in advisor.history.reports)
    unpinned = _with_options(advisor, id_slot=None) if any(one and one.id_slot is not None for one in options) else None
    replayer.prepare(
        server.with_slots(similarity=one) for (_, server), one in product(resized, (rules.similarity, *_SIMILARITIES))
    )
    for (flags, server), similarity in product(resized, (None, *_SIMILARITIES)):
        fewer = server.cache.slots is not None and server.cache.slots.count < rules.count
        if similarity is not None:
            flags = (*flags, f"--slot-prompt-similarity {similarity:g}")
            server = server.with_slots(similarity=similarity)
        yield _Trial(flags, Change(setup=server), replayer.on(server), similarity is None and bool(flags), fewer)
        if unpinned and (after := replayer.totals(both := replace(unpinned, setup=server))):
            yield _Trial(flags, both, after, has_fewer_slots=fewer)


def _with_options(advisor: BlockAdvisor, **changes: object) -> Change:
    def apply(requests: list[Request]) -> Iterator[Request]:
        return (replace(one, slot_options=replace(one.slot_options, **changes)) for one in requests if one.slot_options)

    return Change(edits=(Edit(apply, (tuple(advisor.history),)),))


def with_reuse(finding: Finding, advisor: BlockAdvisor) -> Finding:
    """llama-server can shift what follows a gap, so a trimmed conversation has a fix that changes no prompt."""
    rules = advisor.deployment.cache.slots
    if not (finding.cause.trims and rules and not rules.reuse):
        return finding
    after = advisor.replayer.on(advisor.deployment.with_slots(reuse=_REUSE))
    if advisor.replayer.now.computed - after.computed < _WORTH_A_RESTART * finding.lost_tokens:
        return finding
    return finding.with_note(
        f"With the prompts as they are, llama-server's --cache-reuse {_REUSE} gives {after.hit_rate:.1%}. It shifts KV "
        "that was computed after the dropped turns, so answers can differ."
    )


def matching_options(advisor: BlockAdvisor) -> str | None:
    """A log does not say how its server was started. These options give the counts that it reported, if any do."""
    deployment, errors = advisor.deployment, {}
    reported = {report.index: report.reported for report in advisor.history.reports if report.reported is not None}
    for count, ram_off in product((None, *_SLOTS_TRIED), (False, True)):
        other, options = deployment, []
        if count:
            other, options = other.with_slots(count=count, unified=False).with_blocks(None), [f"--slots {count}"]
        if ram_off:
            other, options = other.with_slots(ram_mib=0), [*options, "--cache-ram 0"]
        ours = advisor.replayer.shares(Change(setup=other)) or {}
        errors[" ".join(options)] = sum(abs(ours[index].cached_tokens - theirs) for index, theirs in reported.items())
    best = min(errors, key=errors.__getitem__)
    return best if best and errors[best] < NOTABLE * advisor.history.sums.predicted_prompt_tokens else None
