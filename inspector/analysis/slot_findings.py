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
from inspector.analysis.sizes import Ram, Slots
from inspector.diagnosis.causes.cache import CACHE_OFF, NOT_RESTORED, OVERWRITTEN
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.blocks.replay import Totals, admissions, totals
from inspector.predict.keys import KeyedRequest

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
    drops_id_slot: bool
    totals: Totals
    changes_only_a_size: bool = False
    has_fewer_slots: bool = False


def slot_findings(replays: Replays, capacity: Capacity) -> Iterator[Finding]:
    if lost := replays.losses(CACHE_OFF):
        after = totals(
            [_with_options(keyed, cache_prompt=True) for keyed in replays.keyed_requests], replays.deployment
        )
        yield replays.with_fix(Finding(CACHE_OFF, lost, None), CACHE_OFF.advice, after)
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
    worth = [trial for trial in trials if now - trial.totals.computed >= _WORTH_A_RESTART * finding.lost_tokens]
    if not worth:
        yield finding.with_advice(_NO_BETTER)
        return
    # Fewer slots have a price that a replay does not show, so they come last.
    worth = [trial for trial in worth if not trial.has_fewer_slots] or worth
    best = max(now - trial.totals.computed for trial in worth)
    good = (trial for trial in worth if now - trial.totals.computed >= ENOUGH * best)
    chosen = min(good, key=lambda trial: len(trial.flags) + trial.drops_id_slot)
    advice = [f"Start llama-server with {' '.join(chosen.flags)}."] * bool(chosen.flags)
    advice += ["Leave id_slot out of the requests."] * chosen.drops_id_slot
    advice += ["Fewer slots serve fewer requests at once."] * chosen.has_fewer_slots
    others = [
        f"{trial.flags[0]} gives {trial.totals.hit_rate:.1%}"
        for trial in trials
        if trial is not chosen and trial.changes_only_a_size and trial.totals.computed < now
    ]
    if others:
        finding = finding.with_note(f"By itself, {'; '.join(others)}.")
    yield replays.with_fix(finding, " ".join(advice), chosen.totals)


def _trials(replays: Replays, capacity: Capacity) -> Iterator[_Trial]:
    """Of two that change as many settings, the cheaper comes first."""
    deployment, rules = replays.deployment, replays.deployment.cache.slots
    assert rules is not None
    resized: list[tuple[tuple[str, ...], Deployment]] = [((), deployment)]
    if rules.ram_mib is not None:
        enough = {capacity.enough} if isinstance(capacity.sizes, Ram) else set()
        larger = sorted(mib for mib in {_DEFAULT.ram_mib or 0, *enough} if mib > rules.ram_mib)
        resized += [((f"--cache-ram {mib}",), deployment.with_slots(ram_mib=mib)) for mib in larger]
    slots = Slots(deployment, capacity.sizes.longest)
    # With fewer slots, a prefix that the requests share is computed fewer times.
    counts = {1, rules.count // 2, 2 * rules.count, *[capacity.enough] * isinstance(capacity.sizes, Slots)}
    resized += [((slots.flag(n),), slots.at(n)) for n in sorted(counts - {0, rules.count}) if n <= MOST_SLOTS]
    options = (keyed.prompt.request.slot_options for keyed in replays.keyed_requests)
    names_slots = any(one and one.id_slot is not None for one in options)
    plain = [_with_options(keyed, id_slot=None) for keyed in replays.keyed_requests] if names_slots else []
    replays.prepare(
        server.with_slots(similarity=one) for (_, server), one in product(resized, (rules.similarity, *_SIMILARITIES))
    )
    for (flags, server), similarity in product(resized, (None, *_SIMILARITIES)):
        fewer = server.cache.slots is not None and server.cache.slots.count < rules.count
        if similarity is not None:
            flags = (*flags, f"--slot-prompt-similarity {similarity:g}")
            server = server.with_slots(similarity=similarity)
        yield _Trial(flags, False, replays.on(server), similarity is None and bool(flags), fewer)
        if names_slots:
            yield _Trial(flags, True, totals(plain, server), has_fewer_slots=fewer)


def _with_options(keyed: KeyedRequest, **changes: object) -> KeyedRequest:
    request = keyed.prompt.request
    options = request.slot_options and replace(request.slot_options, **changes)
    return replace(keyed, prompt=replace(keyed.prompt, request=replace(request, slot_options=options)))


def with_reuse(finding: Finding, replays: Replays) -> Finding:
    """llama-server can shift what follows a gap, so a trimmed conversation has a fix that changes no prompt."""
    rules = replays.deployment.cache.slots
    if not (finding.cause.trims and rules and not rules.reuse):
        return finding
    after = replays.on_any(replays.deployment.with_slots(reuse=_REUSE))
    if after is None or replays.now.computed - after.computed < _WORTH_A_RESTART * finding.lost_tokens:
        return finding
    detail = (
        f"With the prompts as they are, llama-server's --cache-reuse {_REUSE} gives {after.hit_rate:.1%}. It shifts KV "
        "that was computed behind the dropped turns, so answers can differ."
    )
    return finding.with_note(detail)


def matching_options(keyed_requests: Sequence[KeyedRequest], deployment: Deployment) -> str | None:
    """A log does not say how its server was started. These options give the counts that it reported, if any do."""
    tokens = sum(
        keyed.prompt.num_tokens for keyed in keyed_requests if keyed.prompt.request.reported_cached_tokens is not None
    )
    errors = {}
    for count, ram_off in product((None, *_SLOTS_TRIED), (False, True)):
        other = deployment.with_slots(count=count, unified=False).with_blocks(None) if count else deployment
        run = admissions(keyed_requests, other.with_slots(ram_mib=0) if ram_off else other)
        counts = ((one.cached_tokens, one.keyed.prompt.request.reported_cached_tokens) for one in run)
        options = [f"--slots {count}"] * bool(count) + ["--cache-ram 0"] * ram_off
        errors[" ".join(options)] = sum(abs(ours - theirs) for ours, theirs in counts if theirs is not None)
    best = min(errors, key=errors.__getitem__)
    return best if best and errors[best] < NOTABLE * tokens else None
