"""Findings on llama-server's slots. Its settings work together, so the fix is found by replaying several."""

from collections.abc import Iterator, Sequence
from itertools import product

from msgspec import Struct
from msgspec.structs import replace

from engine.cache.kinds import MOST_SLOTS
from engine.events import SlotRules
from inspector.analysis.capacity import ENOUGH, Capacity
from inspector.analysis.finding import NOTABLE, Finding
from inspector.analysis.replays import Replays
from inspector.analysis.sizes import Slots
from inspector.diagnosis.causes.cache import NOT_RESTORED, OVERWRITTEN
from inspector.simulation.deployment import Deployment
from inspector.simulation.jobs import Job
from inspector.simulation.replay import Totals, admissions, totals

_DEFAULT = SlotRules()
# At 0 every request swaps with the RAM cache. The others keep a chat out of a slot that has only its system prompt.
_SIMILARITIES = (0.0, 0.5, 0.9)
_SLOTS_TRIED = (1, 2, 4, 8)
# A setting has to win back this share of the loss. Less is luck in how these requests fell.
_WORTH_A_RESTART = 0.1
_NO_BETTER = (
    "None is advised: in replays, more slots, a RAM cache and other similarities saved next to no tokens. Slots "
    "share nothing, so a chat that keeps its own has to compute any shared prefix there first."
)


class _Trial(Struct, frozen=True):
    # llama-server's flags that change.
    flags: tuple[str, ...]
    drops_options: bool
    totals: Totals
    is_more_room_alone: bool = False


def slot_findings(replays: Replays, capacity: Capacity) -> Iterator[Finding]:
    lost = replays.losses(OVERWRITTEN, NOT_RESTORED)
    if not lost:
        return
    overwritten = {(r.evicted_by, r.index): r.ledger.overwritten for r in replays.reports if r.ledger.overwritten}
    cause = OVERWRITTEN if 2 * sum(overwritten.values()) >= sum(lost.values()) else NOT_RESTORED
    finding = Finding(cause, lost, None)
    if cause is OVERWRITTEN:
        by, victim = worst = max(overwritten, key=overwritten.__getitem__)
        detail = f"At worst, #{by} overwrote {overwritten[worst]:,} tokens that #{victim} needed."
        finding = replace(finding, detail=detail * (by is not None))
    trials, now = list(_trials(replays, capacity)), replays.now.computed
    best = max(now - trial.totals.computed for trial in trials)
    if best < _WORTH_A_RESTART * finding.lost_tokens:
        yield replace(finding, cause=replace(cause, advice=_NO_BETTER))
        return
    good = (trial for trial in trials if now - trial.totals.computed >= ENOUGH * best)
    chosen = min(good, key=lambda trial: len(trial.flags) + trial.drops_options)
    advice = [f"Start llama-server with {' '.join(chosen.flags)}."] * bool(chosen.flags)
    advice += ["Leave id_slot and cache_prompt out of the requests."] * chosen.drops_options
    others = [
        f"{trial.flags[0]} gives {trial.totals.hit_rate:.1%}"
        for trial in trials
        if trial is not chosen and trial.is_more_room_alone and trial.totals.computed < now
    ]
    if others:
        finding = replace(finding, detail=f"{finding.detail} By itself, {'; '.join(others)}.".strip())
    yield replays.with_fix(finding, " ".join(advice), chosen.totals)


def _trials(replays: Replays, capacity: Capacity) -> Iterator[_Trial]:
    """Of two that change as many settings, the cheaper comes first."""
    deployment, rules = replays.deployment, replays.deployment.cache.slots
    assert rules is not None
    rooms: list[tuple[tuple[str, ...], Deployment]] = [((), deployment)]
    if rules.ram_mib == 0:
        rooms.append(((f"--cache-ram {_DEFAULT.ram_mib}",), deployment.with_slots(ram_mib=_DEFAULT.ram_mib)))
    slots = Slots(deployment, capacity.sizes.longest)
    more = {2 * rules.count, capacity.enough} if isinstance(capacity.sizes, Slots) else {2 * rules.count}
    rooms += [((slots.flag(count),), slots.at(count)) for count in sorted(more) if rules.count < count <= MOST_SLOTS]
    has_options = any(job.prompt.request.slot_options for job in replays.jobs)
    plain = list(map(_without_options, replays.jobs)) if has_options else []
    for (flags, room), similarity in product(rooms, (None, *_SIMILARITIES)):
        if similarity is not None:
            flags, room = (*flags, f"--slot-prompt-similarity {similarity:g}"), room.with_slots(similarity=similarity)
        yield _Trial(flags, False, replays.on(room), similarity is None and bool(flags))
        if has_options:
            yield _Trial(flags, True, totals(plain, room))


def _without_options(job: Job) -> Job:
    return replace(job, prompt=replace(job.prompt, request=replace(job.prompt.request, slot_options=None)))


def matching_options(jobs: Sequence[Job], deployment: Deployment) -> str | None:
    """A log does not say how its server was started. These options give the counts that it reported, if any do."""
    tokens = sum(job.prompt.num_tokens for job in jobs if job.prompt.request.reported_cached_tokens is not None)
    errors = {}
    for count, ram_off in product((None, *_SLOTS_TRIED), (False, True)):
        other = deployment.with_slots(count=count, unified=False).with_blocks(None) if count else deployment
        run = admissions(jobs, other.with_slots(ram_mib=0) if ram_off else other)
        counts = ((one.cached_tokens, one.job.prompt.request.reported_cached_tokens) for one in run)
        options = [f"--slots {count}"] * bool(count) + ["--cache-ram 0"] * ram_off
        errors[" ".join(options)] = sum(abs(ours - theirs) for ours, theirs in counts if theirs is not None)
    best = min(errors, key=errors.__getitem__)
    return best if best and errors[best] < NOTABLE * tokens else None
