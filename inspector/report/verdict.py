"""The report's answer in a few sentences. It says "Nothing to fix" only when nothing speaks against that."""

from collections import Counter
from collections.abc import Iterator

from inspector.analysis.finding import NOTABLE
from inspector.analysis.reported import OTHER_LENGTH, Comparison
from inspector.analysis.result import Analysis
from inspector.logs.request import Hashes
from inspector.runtime.wording import count

NO_CACHED_COUNT = "No call has a cached count. Most tracers leave out a 0, so perhaps nothing really hit."
# A smaller share of the tokens is not mentioned.
_WORTH_A_WORD = 0.005
# Each model has to compute a common prefix once. Even in a short log, that is less than this share.
_SPLIT = 0.1


def is_healthy(analysis: Analysis) -> bool:
    agrees = analysis.comparison.agrees if analysis.comparison else not _may_be_zero(analysis)
    return agrees and not (
        analysis.findings
        or (analysis.hosted and analysis.hosted.on_writes)
        or analysis.skipped
        or analysis.num_partial
        or _is_unexplained(analysis)
        or _is_split(analysis)
    )


def verdict(analysis: Analysis) -> str:
    against = analysis.comparison
    sentences = list(_blame(analysis) if analysis.findings else _no_findings(analysis))
    if analysis.hosted and analysis.hosted.on_writes:
        sentences.append(analysis.hosted.on_writes)
    if _is_split(analysis):
        names = len(analysis.tally.partitions)
        sentences.append(
            f"The log names {names:,} models or adapters, which share no cache: under one name, "
            f"{analysis.lost_between_models / analysis.prompt_tokens:.0%} more of the tokens would hit."
        )
    if analysis.skipped:
        were = "was" if analysis.num_skipped == 1 else "were"
        sentences.append(f"{count(analysis.num_skipped, 'record')} {were} skipped, so this is not the whole log.")
    if analysis.num_partial:
        lacking = f"{min(analysis.num_partial, analysis.num_requests):,} of {count(analysis.num_requests, 'request')}"
        sentences.insert(
            0, f"The log lacks some or all of the prompt of {lacking}, so the true rate may be far from this."
        )
    if against and against.agrees:
        sentences.append(f"{_reported(against, analysis)}, as predicted.")
    elif against:
        sentences.insert(0, _disagreement(against, analysis))
    elif _may_be_zero(analysis):
        sentences.insert(0, NO_CACHED_COUNT)
    return " ".join(sentences)


def _may_be_zero(analysis: Analysis) -> bool:
    return analysis.cached_tokens > 0 and any(request.omits_zero for request in analysis.log.representatives)


def _reported(against: Comparison, analysis: Analysis) -> str:
    some = against.requests < analysis.num_requests
    among = f" in the {count(against.requests, 'request')} with its counts" if some else ""
    return f"The server reported {against.reported_rate:.1%}{among}"


def _disagreement(against: Comparison, analysis: Analysis) -> str:
    if (times := against.reported_prompt_tokens / against.predicted_prompt_tokens) > OTHER_LENGTH:
        why = f"it counted {times:.1f} times as many tokens, so the log may lack part of each prompt"
    elif abs(against.reported_rate - against.predicted_rate) < NOTABLE:
        why = f"the totals are near, but {count(against.num_differing, 'request differs', 'requests differ')}"
    elif analysis.hosted and against.reported_rate < against.predicted_rate:
        why = "the provider may have routed or evicted, or a gateway changed the requests after they were logged"
    elif analysis.hosted:
        why = "its cache may have been warm, be shared with other traffic, or hold earlier replies"
    elif not against.reported_tokens:
        why = "its prefix cache, or its count of cached tokens, may be off"
    elif against.reported_rate < against.predicted_rate:
        why = "its cache may be smaller, of another kind, spread over replicas or shared with other traffic"
    else:
        why = "its cache may have been warm, or hold replies that the log lacks"
    predicted = f"our prediction of {against.predicted_rate:.1%}"
    return f"{_reported(against, analysis)}, and {predicted} does not explain it: {why}."


def _blame(analysis: Analysis) -> Iterator[str]:
    losses: Counter[str] = Counter()
    for finding in analysis.findings:
        losses[finding.cause.name] += finding.lost_tokens
    shares = [f"{name} ({tokens / analysis.prompt_tokens:.0%})" for name, tokens in losses.most_common()]
    lead = "Misses" if analysis.comparison is None or analysis.comparison.agrees else "In the prediction, misses"
    yield f"{lead} are caused by: {', '.join(shares).replace('%)', '% of all tokens)', 1)}."
    after, saved = analysis.prompts.after_fixes, analysis.prompts.saved_tokens
    if after and saved and saved > 0:
        fewer = saved / (after.computed + saved)
        fixed = "these fixes" if analysis.hosted else "the prompts fixed"
        about = "about " * any(finding.scaled_from for finding in analysis.findings)
        yield f"With {fixed}, a replay computes {about}{fewer:.0%} fewer tokens and hits {about}{after.hit_rate:.1%}."
    if _is_unexplained(analysis):
        yield _unexplained(analysis, "Another ")


def _no_findings(analysis: Analysis) -> Iterator[str]:
    ledger, tokens = analysis.ledger, analysis.prompt_tokens
    if _is_unexplained(analysis):
        yield _unexplained(analysis, "We found no fault with a fix, but ")
    else:
        yield "Nothing to fix." if is_healthy(analysis) else "We found no fault in the prompts that we read."
    if len(analysis.reports) == 1:
        yield "One request has nothing earlier to hit."
    elif all(isinstance(request.prompt, Hashes) for request in analysis.log.representatives):
        yield f"{ledger.first_seen / tokens:.0%} of the tokens follow a prefix that is new."
        yield "A hash trace has no text, so whether its prompts could share more is unknown."
    elif ledger.block_rounding > ledger.first_seen and not analysis.hosted:
        yield f"{ledger.block_rounding / tokens:.0%} of the tokens match, but only full blocks are cached."
    elif not _is_split(analysis):
        yield f"{ledger.first_seen / tokens:.0%} of the tokens are new text, which no cache can serve."
    if (compacted := sum(analysis.prompts.compactions.values())) >= _WORTH_A_WORD * tokens:
        times = count(len(analysis.prompts.compactions), "compaction")
        yield f"{times} had {compacted / tokens:.1%} computed again, which is a cost and not a fault."
    if _WORTH_A_WORD * tokens <= analysis.unexplained_tokens and not _is_unexplained(analysis):
        yield f"Another {analysis.unexplained_tokens / tokens:.1%} are scattered repeats, too few to matter."


def _is_split(analysis: Analysis) -> bool:
    return analysis.lost_between_models >= _SPLIT * analysis.prompt_tokens


def _is_unexplained(analysis: Analysis) -> bool:
    return analysis.unexplained_tokens >= NOTABLE * analysis.prompt_tokens


def _unexplained(analysis: Analysis, lead: str) -> str:
    text = f"{lead}{analysis.unexplained_tokens / analysis.prompt_tokens:.1%} of the tokens were sent before and missed"
    if other := analysis.prompts.largest_other:
        return f"{text}, most of all at {other.cause.where}, as in #{other.examples[0]}; `explain` shows it."
    return f"{text}."
