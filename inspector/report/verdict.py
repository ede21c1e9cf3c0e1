"""The report's answer in a few sentences. It says "Nothing to fix" only when nothing speaks against that."""

from collections import Counter
from collections.abc import Iterator, Sequence

from inspector.analysis.finding import Drop
from inspector.analysis.result import Analysis
from inspector.analysis.sums import NOTABLE, OTHER_LENGTH
from inspector.diagnosis.ledger import BLOCK_ROUNDING, FIRST_SEEN, NO_BREAKPOINT, UNDER_MINIMUM
from inspector.logs.request import Hashes
from inspector.report import prose
from inspector.runtime.wording import count, dollars

_NO_CACHED_COUNT = "No call has a cached count. Most tracers leave out a 0, so perhaps nothing really hit."
# A smaller share of the tokens is not mentioned.
_WORTH_A_WORD = 0.005
# Each model has to compute a common prefix once. Even in a short log, that is less than this share.
_SPLIT = 0.1


def is_healthy(analysis: Analysis) -> bool:
    return not (
        analysis.findings
        or analysis.conclusion.why_not_healthy(analysis.history.sums)
        or analysis.skipped
        or analysis.disagreements
        or analysis.overview.uncounted
        or analysis.history.unreplayed.reported
        or analysis.encoder.notes.num_partial
        or _may_be_zero(analysis)
        or _is_split(analysis)
    )


def verdict(analysis: Analysis) -> str:
    drops = analysis.conclusion.drops
    return " ".join([*(_of_prediction(analysis) if drops is None else _of_usage(analysis, drops)), *analysis.remarks])


def _of_prediction(analysis: Analysis) -> Iterator[str]:
    sums, requests = analysis.history.sums, analysis.num_requests
    among = f" in the {count(sums.reported, 'replayed request')} with its counts" if sums.reported < requests else ""
    reported = f"The server reported {sums.reported_rate:.1%}{among}"
    shortfalls = " and ".join(finding.cause.where for finding in analysis.findings if finding.is_shortfall)
    if shortfalls:
        gap = "Part of the gap" if analysis.conclusion.leaves_gap(sums) else "The gap"
        yield f"{reported}, where the prompts allow {sums.predicted_rate:.1%}. {gap} goes with {shortfalls}."
    elif sums.disagrees and analysis.facts.is_what_if:
        yield f"{reported} as it was run. With your options, a replay hits {sums.predicted_rate:.1%}."
    elif sums.disagrees:
        predicted = f"our prediction of {sums.predicted_rate:.1%}"
        yield f"{reported}, and {predicted} does not explain it: {_why_other(analysis)}."
    elif _may_be_zero(analysis):
        yield _NO_CACHED_COUNT
    if partial := analysis.encoder.notes.num_partial:
        lacking = f"{min(partial, requests):,} of {count(requests, 'request')}"
        yield f"The log lacks some or all of the prompt of {lacking}, so the true rate may be far from this."
    yield from _blame(analysis) if analysis.findings else _no_findings(analysis)
    if _is_split(analysis):
        yield (
            f"The log names {analysis.partitions:,} models or adapters, which share no cache: under one name, "
            f"{analysis.lost_between_models / sums.prompt_tokens:.0%} more of the tokens would hit."
        )
    if others := analysis.disagreements:
        ours = f"we find a change in {others[0].ours}" if others[0].ours else "we find no change"
        yield (
            f"The provider's own diagnosis differs from ours on {count(len(others), 'call')}. For "
            f"#{others[0].request} it says {others[0].theirs}, and {ours}: a gateway may change what was logged."
        )
    if analysis.skipped:
        were = "was" if analysis.num_skipped == 1 else "were"
        yield f"{count(analysis.num_skipped, 'record')} {were} skipped, so this is not the whole log."
    if uncounted := analysis.overview.uncounted:
        yield f"The rate leaves out {count(uncounted, 'call')} to another cache, for which the log has no usage."
    other = analysis.other_cache
    if (counted := analysis.history.unreplayed.reported) > (other.num_requests if other else 0):
        yield f"{count(counted, 'call is', 'calls are')} counted from usage alone, so a fault there may not show."
    if analysis.is_compared and not (sums.disagrees or shortfalls):
        yield f"{reported}, as predicted."
    if other:
        name = f"the {other.facts.name}" if other.facts.name else "another"
        calls = count(other.num_requests, "call")
        yield f"Taken as a log of their own, the {calls} to {name} cache hit {other.sums.hit_rate:.1%}."
        yield verdict(other)


def _of_usage(analysis: Analysis, drops: Sequence[Drop]) -> Iterator[str]:
    sums, log = analysis.sums, analysis.log
    if not sums.prompt_tokens:
        yield "The log has neither whole prompts to replay nor the server's counts of cached tokens."
        omits_zero = any(call.omits_zero for call in (*log.representatives, *log.promptless_representatives))
        yield _NO_CACHED_COUNT if omits_zero else "Log one of them."
        return
    yield f"The server reported {sums.hit_rate:.1%}. {analysis.facts.why_unpredicted}, so nothing is predicted."
    shortfalls = [finding for finding in analysis.findings if finding.is_shortfall]
    for finding in shortfalls:
        share = finding.lost_tokens / sums.prompt_tokens
        yield f"Up to {share:.0%} of the tokens repeat a prefix, and their misses go with {finding.cause.where}."
    if of_text := sum(finding.lost_tokens for finding in analysis.findings if finding.keys):
        yield f"{of_text / sums.prompt_tokens:.0%} of the tokens were sent before, but after text that changed."
    if shortfalls or of_text:
        return
    if not drops:
        never = "Nothing ever hit: the prompts may change at their start or be too short, or the cache may be off."
        yield "No call broke the cache." if sums.cached_tokens else never
        return
    lost = Counter[str]()
    for drop in drops:
        lost[prose.break_name(drop)] += drop.lost_tokens
    shares = ", ".join(f"{name} ({tokens / sums.prompt_tokens:.1%})" for name, tokens in lost.most_common())
    cost = f" and {dollars(money)}" if (money := sum(drop.lost_cost or 0 for drop in drops)) else ""
    what = "The cache broke" if any(drop.cause for drop in drops) else "The cached count fell"
    breaks = f"{what} at {count(len(drops), 'call')}"
    yield f"{breaks}, which cost up to {lost.total() / sums.prompt_tokens:.1%} of the tokens{cost}."
    yield f"The log shows {shares if len(lost) > 1 else next(iter(lost))}."


def _may_be_zero(analysis: Analysis) -> bool:
    omits_zero = any(request.omits_zero for request in analysis.log.representatives)
    return omits_zero and analysis.sums.cached_tokens > 0 and not analysis.sums.reported


def _why_other(analysis: Analysis) -> str:
    sums, facts = analysis.history.sums, analysis.facts
    if (times := sums.reported_prompt_tokens / sums.predicted_prompt_tokens) > OTHER_LENGTH:
        return f"it counted {times:.1f} times as many tokens, so the log may lack part of each prompt"
    if abs(sums.reported_rate - sums.predicted_rate) < NOTABLE:
        return f"the totals are near, but {count(sums.differing, 'request differs', 'requests differ')}"
    if facts.is_own_server and not sums.reported_cached_tokens:
        return "its prefix cache, or its count of cached tokens, may be off"
    return facts.why_less if sums.reported_rate < sums.predicted_rate else facts.why_more


def _blame(analysis: Analysis) -> Iterator[str]:
    losses, found = Counter[str](), analysis.conclusion
    for finding in found.findings:
        losses[finding.cause.name] += finding.lost_tokens
    shares = [
        f"{name} ({tokens / analysis.sums.prompt_tokens:.0%}{'' if at else ' of all tokens'})"
        for at, (name, tokens) in enumerate((+losses).most_common())
    ]
    is_only_predicted = analysis.history.sums.disagrees and not any(one.is_shortfall for one in found.findings)
    subject = "In the prediction, misses" if is_only_predicted else "Misses"
    yield f"{subject} are caused by: {', '.join(shares)}." if shares else f"{found.findings[0].cause.title}."
    if (after := found.after_fixes) and (saved := found.saved_tokens) and saved > 0:
        fewer = saved / (after.computed + saved)
        fixed = "the prompts fixed" if all(step.keys for step in found.steps) else "these fixes"
        about = "about " if any(finding.scaled_from for finding in found.findings) else ""
        who = "the server" if any(step.is_shortfall for step in found.steps) else "a replay"
        about = "about " if who == "the server" else about
        yield f"With {fixed}, {who} computes {about}{fewer:.0%} fewer tokens and hits {about}{after.hit_rate:.1%}."
    if _is_unexplained(analysis):
        yield f"Another {_unexplained(analysis)}."


def _no_findings(analysis: Analysis) -> Iterator[str]:
    ledger, tokens, found = analysis.history.ledger, analysis.sums.prompt_tokens, analysis.conclusion
    if _is_unexplained(analysis):
        yield f"We found no fault with a fix, but {_unexplained(analysis)}."
    elif analysis.other_cache:
        yield f"We found no fault in the calls to the {analysis.facts.name} cache."
    else:
        yield "Nothing to fix." if is_healthy(analysis) else "We found no fault in the prompts that we read."
    if len(analysis.history) == 1:
        yield "One request has nothing earlier to hit."
    elif all(isinstance(request.prompt, Hashes) for request in analysis.log.representatives):
        yield f"{ledger[FIRST_SEEN] / tokens:.0%} of the tokens follow a prefix that is new."
        yield "A hash trace has no text, so whether its prompts could share more is unknown."
    elif ledger[BLOCK_ROUNDING] > ledger[FIRST_SEEN]:
        yield f"{ledger[BLOCK_ROUNDING] / tokens:.0%} of the tokens match, but only full blocks are cached."
    elif not _is_split(analysis):
        yield f"{ledger[FIRST_SEEN] / tokens:.0%} of the tokens are new text, which no cache can serve."
    if ledger[NO_BREAKPOINT] >= _SPLIT * tokens:
        yield f"{ledger[NO_BREAKPOINT] / tokens:.0%} repeat with no cache mark, but in a replay marks did not pay."
    if ledger[UNDER_MINIMUM] >= _SPLIT * tokens:
        yield f"{ledger[UNDER_MINIMUM] / tokens:.0%} repeat, but are shorter than this model's minimum for caching."
    if (compacted := sum(found.compactions.values())) >= _WORTH_A_WORD * tokens:
        times = count(len(found.compactions), "compaction")
        yield f"{times} had {compacted / tokens:.1%} computed again, which is a cost and not a fault."
    if _WORTH_A_WORD * tokens <= found.unexplained_tokens and not _is_unexplained(analysis):
        yield f"Another {found.unexplained_tokens / tokens:.1%} are scattered repeats, too few to matter."


def _is_split(analysis: Analysis) -> bool:
    return analysis.lost_between_models >= _SPLIT * analysis.sums.prompt_tokens


def _is_unexplained(analysis: Analysis) -> bool:
    return analysis.conclusion.unexplained_tokens >= NOTABLE * analysis.sums.prompt_tokens


def _unexplained(analysis: Analysis) -> str:
    found = analysis.conclusion
    text = f"{found.unexplained_tokens / analysis.sums.prompt_tokens:.1%} of the tokens were sent before and missed"
    if other := found.largest_other:
        return f"{text}, most of all at {other.cause.where}, as in #{other.examples[0]}; `explain` shows it"
    return text
