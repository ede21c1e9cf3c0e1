"""Writes that cost more than their reads save. No token is lost to them, so they are advice, and no finding."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from inspector.analysis.finding import Finding
from inspector.analysis.hosted_replays import HostedReplays, Trial
from inspector.logs.request import Request
from inspector.predict.hosted.placement import with_marks_placed, with_short_lifetime, without_marks
from inspector.prompts.prices import Counts

# The last writes of any log are never read. Among fewer calls, or for a smaller saving, that may be all there is.
_LEAST_CALLS = 10
_WORTH_A_CHANGE = 0.95


class CheaperWrites(NamedTuple):
    trial: Trial
    advice: str


def cheaper_writes(
    replays: HostedReplays, best: Trial, findings: Sequence[Finding], *, has_times: bool
) -> CheaperWrites | None:
    """`best` has all other fixes. Each application gets the first of these changes that is about the cheapest."""
    call_of = {call.prompt.index: call for call in replays.calls}

    def weight(trial: Trial, group: Sequence[int]) -> float:
        return sum(call_of[index].rules.factors.of(trial.counts[index]) for index in group)

    def with_free_writes(group: Sequence[int]) -> float:
        counts = ((call_of[index].rules.factors, best.counts[index]) for index in group)
        return sum(factors.of(Counts(own.prompt, own.read)) for factors, own in counts)

    def placed(requests: list[Request]) -> list[Request]:
        long = not has_times and any(any(call_of[request.index].marks.values()) for request in requests)
        return with_marks_placed(requests, replays.rules_of, long=long)

    options: dict[str, Callable[[list[Request]], list[Request]]] = {
        "the shorter lifetime": lambda requests: list(map(with_short_lifetime, requests)) if has_times else requests,
        "no marks": lambda requests: [without_marks(request, replays.rules_of(request)) for request in requests],
        "marks on repeated text alone" + ", for the shorter lifetime" * has_times: placed,
    }
    groups = [
        group
        for group in _healthy_groups(replays, findings)
        if len(group) >= _LEAST_CALLS and with_free_writes(group) < _WORTH_A_CHANGE * weight(best, group)
    ]
    chosen: dict[int, tuple[str, Trial]] = {}
    for name, change in options.items() if groups else ():
        changed = (one for group in groups for one in change([replays.request(at, best.changes) for at in group]))
        trial = replays.run({**best.changes, **{request.index: request for request in changed}})
        for number, group in enumerate(groups):
            if weight(trial, group) < _WORTH_A_CHANGE * weight(chosen.get(number, ("", best))[1], group):
                chosen[number] = name, trial
    changes = {index: trial.changes[index] for number, (_, trial) in chosen.items() for index in groups[number]}
    if not changes or (final := replays.run({**best.changes, **changes})).weight >= 0.99 * best.weight:
        return None
    ways = "; or ".join(dict.fromkeys(name for name, _ in chosen.values()))
    saving = 1 - (final.totals.cost / best.totals.cost if best.totals.cost else final.weight / best.weight)
    return CheaperWrites(
        final,
        f"Some cache writes cost more than their reads save. With {ways}, this log's input costs {saving:.0%} less"
        f"{' again' * bool(best.changes)}; --write-fixed shows where.",
    )


def _healthy_groups(replays: HostedReplays, findings: Sequence[Finding]) -> list[list[int]]:
    """Where a finding tells why writes are not read, that comes first. Prompts that share nothing are one group."""
    faulty = {index for finding in findings for index in finding.losses}
    groups = [group for group in replays.groups_with(replays.now.counts) if faulty.isdisjoint(group)]
    return [*(group for group in groups if len(group) > 1), [group[0] for group in groups if len(group) == 1]]
