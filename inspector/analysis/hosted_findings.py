"""Findings on a hosted cache's marks, lifetime, minimum and settings. A fix is judged by its cost, writes included."""

from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import median

from msgspec.structs import replace

from inspector.analysis.finding import Finding, with_figures, worth_telling
from inspector.analysis.hosted_replays import Changes, HostedReplays, Trial
from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes import hosted as causes
from inspector.predict.hosted.cache import ALL_LIMITS, Limit
from inspector.predict.hosted.call import HostedCall
from inspector.predict.hosted.rules import Writes
from inspector.runtime.wording import span

# A prefix is padded to this much more than the minimum, as its size is an estimate.
_MARGIN = 1.05
# A change of the marks that leaves more than this share of the cost is not worth making.
_WORTH_A_CHANGE = 0.99


def hosted_findings(replays: HostedReplays, idle: Mapping[int, float]) -> Iterator[Finding]:
    """`idle` has, by request, how long the entry that it would have read had lain unused."""
    for finding in _losses(replays):
        match finding.cause.kind:
            case "breakpoint":
                yield from _breakpoint(finding, replays)
            case "expiry":
                yield _expiry(finding, replays, median(idle.get(index, 0) for index in finding.losses))
            case "under_minimum":
                yield _minimum(finding, replays)
            case "parallel_writes":
                yield _with_trial(finding, replays, replays.run(limits=ALL_LIMITS & ~Limit.NOT_READY))
            case "setting_changed":
                yield _setting(finding, replays)
            case _:
                yield finding


def _losses(replays: HostedReplays) -> Iterator[Finding]:
    """One for each fault, in the words of the form that cost most. One fix places all marks, so they are one fault."""
    losses: dict[tuple[str, str], Counter[int]] = {}
    forms: dict[tuple[str, str], Counter[Cause]] = {}
    for report in replays.reports:
        for cause, tokens in report.cache_losses:
            losses.setdefault((cause.kind, cause.where), Counter())[report.index] += tokens
            forms.setdefault((cause.kind, cause.where), Counter())[cause] += tokens
    for key, lost in losses.items():
        like = {index for group in replays.groups_with(lost) for index in group}
        reports = [report for report in replays.reports if report.index in like]
        if worth_telling(lost, sum(report.prompt_tokens for report in reports), replays.now.totals.prompt_tokens):
            applications = {report.diagnosis.application for report in reports}
            yield Finding(
                forms[key].most_common(1)[0][0], dict(lost), min(applications) if len(applications) == 1 else None
            )


def _with_trial(finding: Finding, replays: HostedReplays, trial: Trial, advice: str = "", detail: str = "") -> Finding:
    finding = replace(finding.with_advice(advice or finding.cause.advice), detail=detail)
    return with_figures(finding, replays.now.totals, trial.totals)


def _pays(replays: HostedReplays, trial: Trial) -> bool:
    return replays.cheapest(replays.now, trial) is trial


def _cost_change(replays: HostedReplays, trial: Trial) -> str:
    now = replays.now
    share = trial.totals.cost / now.totals.cost if now.totals.cost else trial.weight / now.weight
    return f"{abs(share - 1):.0%} {'less' if share < 1 else 'more'}"


def _example(finding: Finding, replays: HostedReplays) -> HostedCall:
    return next(call for call in replays.calls if call.prompt.index == finding.examples[0])


def _breakpoint(finding: Finding, replays: HostedReplays) -> Iterator[Finding]:
    placed, call = replays.with_marks(finding.losses, {}), _example(finding, replays)
    short = replays.run(placed)
    trial = replays.cheapest(short, replays.run(replays.with_long_lifetime(finding.losses, placed)))
    detail = (
        f"In #{call.prompt.index} the marks are on: {', '.join(call.blocks[at].where for at in call.marks)}."
        * bool(call.marks)
    )
    if call.is_implicit:
        detail = "OpenAI writes only at the end of the last input, unless you give it a prompt_cache_breakpoint."
    if finding.cause is causes.MARK_OUT_OF_REACH:
        detail += f" Each looks back {call.rules.lookback} blocks."
    if other := _other_limit(replays, placed, trial, finding):
        yield _with_trial(finding, replays, other[0], f"{finding.cause.advice} {other[1]}", detail)
    elif _pays(replays, trial):
        longer = f' Give them "ttl": "{call.rules.long_ttl}", as the calls are far apart.' * (trial is not short)
        yield _with_trial(
            finding,
            replays,
            trial,
            finding.cause.advice + longer,
            f"{detail} With the fix, the input costs {_cost_change(replays, trial)}.".strip(),
        )
    elif trial.totals.computed < replays.now.totals.computed:
        advice = (
            f"None is advised: with its dearer writes, marking this text would cost {_cost_change(replays, trial)}."
        )
        yield _with_trial(finding, replays, trial, advice, detail)
    else:
        advice = "None is advised: in a replay with marks placed, no entry was read in its lifetime."
        yield replace(finding.with_advice(advice), detail=detail)


def _other_limit(replays: HostedReplays, placed: Changes, trial: Trial, finding: Finding) -> tuple[Trial, str] | None:
    """With no entries to read, a second fault costs nothing yet. It shows once the marks are placed."""
    if 2 * (replays.now.totals.computed - trial.totals.computed) >= finding.lost_tokens:
        return None
    calls = [call for call in replays.calls if call.prompt.index in finding.losses]
    names = dict.fromkeys(name for call in calls for name in call.settings)
    varying = " and ".join(name for name in names if len({call.settings.get(name) for call in calls}) > 1)
    further_fixes = {
        Limit.NOT_READY: "sends one request first, and the rest when its first token has come",
        Limit.SETTINGS: f"keeps {varying or 'the thinking blocks'} the same from request to request",
    }
    for limit, fix in further_fixes.items():
        lifted = replays.run(placed, ALL_LIMITS & ~limit)
        if _pays(replays, lifted) and 2 * (trial.totals.computed - lifted.totals.computed) >= finding.lost_tokens:
            return lifted, f"Marks alone save little here, so the replay also {fix}."
    return None


def _expiry(finding: Finding, replays: HostedReplays, gap: float) -> Finding:
    call = _example(finding, replays)
    rules, trial = call.rules, replays.run(replays.with_long_lifetime(finding.losses, {}))
    is_long = all(call.marks.values()) if rules.takes_marks else call.asks_for_long
    lifetime = rules.long_lifetime if is_long else rules.lifetime
    detail = f"An entry lives {span(lifetime)}, and the usual gap here is {span(gap)}."
    if trial.totals.computed >= replays.now.totals.computed:
        advice = (
            "None is advised: no lifetime on offer outlasts these gaps. Sending the work closer together would help."
        )
        if rules.takes_marks and not any(replays.now.counts[index].read for index in finding.losses):
            advice += " As it is, the marks only make the input dearer."
        return replace(finding.with_advice(advice), detail=detail)
    option = {Writes.AT_MARKS: "ttl in each cache_control", Writes.AT_MARKS_OR_END: "prompt_cache_options.ttl"}
    if _pays(replays, trial):
        how = f'Set {option.get(rules.writes, "prompt_cache_retention")} to "{rules.long_ttl}".'
        pays = "It pays for its dearer writes: the" if rules.long_write_price > rules.write_price else "The"
        return _with_trial(finding, replays, trial, f"{how} {pays} input costs {_cost_change(replays, trial)}.", detail)
    dearer = f"the input would cost {_cost_change(replays, trial)}"
    advice = f'Keep this lifetime. "{rules.long_ttl}" does not pay for its dearer writes: {dearer}.'
    return _with_trial(finding, replays, trial, advice, detail)


def _minimum(finding: Finding, replays: HostedReplays) -> Finding:
    minimum, padding = _example(finding, replays).rules.minimum, dict[int, int]()
    rules_of = {call.prompt.index: call.rules for call in replays.calls}
    for group in replays.groups_with(finding.losses):
        shared = median(finding.losses[index] for index in group if index in finding.losses)
        padding |= dict.fromkeys(group, max(round(_MARGIN * rules_of[group[0]].minimum - shared), 0))
    trial = replays.run(
        replays.with_marks(finding.losses, {}),
        edit=lambda call: replace(call, padding=padding.get(call.prompt.index, 0)),
    )
    detail = (
        f"They share about {round(median(finding.losses.values())):,} tokens, and this model caches from {minimum:,}."
    )
    if _pays(replays, trial):
        return _with_trial(
            finding,
            replays,
            trial,
            detail=f"{detail} Lengthened and marked, the input costs {_cost_change(replays, trial)}.",
        )
    advice = f"None is advised: lengthened to the minimum, the input would cost {_cost_change(replays, trial)}."
    return _with_trial(finding, replays, trial, advice, detail)


def _setting(finding: Finding, replays: HostedReplays) -> Finding:
    name, like = finding.cause.where, {index for group in replays.groups_with(finding.losses) for index in group}
    if name == "images":
        return _with_trial(finding, replays, replays.run(replays.with_marks(finding.losses, {})))
    values = Counter(
        next((value for key, value in call.settings.items() if key == name), "the default")
        for call in replays.calls
        if call.prompt.index in like
    )

    def pinned(call: HostedCall) -> HostedCall:
        if call.prompt.index not in like:
            return call
        if finding.cause is causes.DROPPED_THINKING:
            return replace(call, rules=replace(call.rules, drops_thinking=False))
        return replace(call, settings={key: value for key, value in call.settings.items() if key != name})

    # Not the values themselves, which may hold a schema or a user's name.
    detail = f"These requests have {len(values):,} values for it." * (len(values) > 1)
    return _with_trial(finding, replays, replays.run(edit=pinned), detail=detail)


def with_all_fixes(replays: HostedReplays, fixed: Changes, findings: list[Finding]) -> Trial:
    """The fixed prompts, with marks placed and the longer lifetime wherever that makes them cheaper."""
    unmarked = {index for finding in findings if finding.cause.kind == "breakpoint" for index in finding.losses}
    expired = {index for finding in findings if finding.cause.kind == "expiry" for index in finding.losses}
    moved = {index for finding in findings if finding.keys for index in finding.losses}
    best = replays.run(fixed) if fixed else replays.now
    options = [fixed, *[replays.with_marks(unmarked | moved, fixed)] * bool(unmarked or moved)]
    if idle := expired | unmarked | (moved if replays.has_long_gaps else set()):
        options += [replays.with_long_lifetime(idle, changes) for changes in options]
    trials = [replays.run(changes) for changes in options[1:]]
    worth = (trial for trial in trials if trial.weight < _WORTH_A_CHANGE * best.weight)
    return replays.cheapest(best, *worth)
