"""Sentences that more than one part of a report says."""

from collections.abc import Iterator
from datetime import UTC, datetime

from inspector.analysis.finding import Drop, Finding, Sign, replay_text
from inspector.analysis.result import Analysis
from inspector.diagnosis.causes import usage
from inspector.diagnosis.causes.hosted import EXPIRY
from inspector.diagnosis.miss_report import MissReport
from inspector.logs.format_names import TITLES
from inspector.logs.request import Event, Request
from inspector.logs.times import is_relative
from inspector.prompts.prices import Counts
from inspector.runtime.wording import count, dollars, span, visible

RATE_DEFINITIONS = {
    "replay": "cached prompt tokens over all prompt tokens, for the whole log, from a cold cache",
    "usage": "cached prompt tokens over all prompt tokens, as the server reported them",
}
# A smaller excess would be printed as 0%.
_DEARER = 0.005
NO_SIGN = "no cause"
_SIGNS: dict[Sign, str] = {"idle": "an idle gap", "other_model": "another model", "shorter_prompt": "a shorter prompt"}
_BREAKS = {
    EXPIRY: "a pause that outlasts the lifetime",
    usage.SEVERAL_CACHES: "calls on several caches",
    usage.SYSTEM: "a change of the system prompt",
    usage.MESSAGES: "a change of earlier messages",
    usage.OPENING_HELD: "a change after the fixed opening",
    usage.UNMARKED: "a prompt's end with no mark",
    usage.COMPACTION: "a compaction",
    usage.SHORTENED: "a much shorter prompt",
    usage.UNKNOWN: NO_SIGN,
    usage.REWIND: "a rewind to an earlier turn",
}


def figure(tokens: int | None) -> str:
    return "?" if tokens is None else f"{tokens:,}"


def headline(analysis: Analysis) -> tuple[str, str, str]:
    """The rate, how far to trust it, and what it is of."""
    sums, lengths, requests = analysis.sums, analysis.overview.lengths_only, count(analysis.num_requests, "request")
    if not sums.prompt_tokens:
        return (
            "Hit rate unknown",
            "",
            f"{lengths.prompt_tokens:,} prompt tokens, in {requests}" if lengths.requests else requests,
        )
    basis, counts, predicted = (
        " (an estimate)" if analysis.estimated else "",
        Counts(sums.prompt_tokens, sums.cached_tokens),
        "",
    )
    if analysis.facts.basis == "usage":
        basis = " (as reported)"
        requests = f"{sums.reported:,} of {requests}" if sums.reported < sums.requests else requests
    elif analysis.is_compared and not analysis.engine:
        # The server's counts are the truth. The prediction is there to explain them.
        others = (
            f" for {count(sums.reported, 'request')}, and else predicted"
            if sums.billed.prompt > sums.reported_prompt_tokens
            else ""
        )
        basis, counts, predicted = f" (as reported{others})", sums.billed, f"; predicted {sums.hit_rate:.1%}"
    tokens = f"{counts.read:,} of {counts.prompt:,} prompt tokens"
    return f"Hit rate {counts.read / counts.prompt:.1%}", basis, f"{tokens}, in {requests}{predicted}"


def cost_sentence(analysis: Analysis) -> str | None:
    whole, pricing, after = analysis.overview.whole, analysis.history.pricing, analysis.cost_after_plan
    if not (pricing and whole.priced):
        return None
    text = f"{dollars(whole.cost)}, and {dollars(whole.cost_without_cache)} with no cache"
    if whole.cost > (1 + _DEARER) * whole.cost_without_cache > 0:
        text += f": caching costs {whole.cost / whole.cost_without_cache - 1:.0%} more than none"
    text += "." if after is None else f". After the plan it is {dollars(after)}."
    if month := analysis.overview.per_month(whole.cost):
        then = "" if after is None else f", and {dollars(month * after / whole.cost)} after the plan"
        text += f" At the pace of these {span(analysis.overview.seconds)}, a month costs {dollars(month)}{then}."
    if whole.price_guesses:
        text += " That is an estimate, as a price is assumed."
    if analysis.facts.is_own_server and not pricing.given and whole.priced_as_reported < whole.priced:
        text += " That is no bill: the prices are the provider's, and the hits are by another cache's rules."
    if models := analysis.overview.unpriced_models:
        more = f" and {len(models) - 1} more" if len(models) > 1 else ""
        text += f" That leaves out {visible(models[0][:60])}{more}, with no known price."
    return text


def prefill_sentence(analysis: Analysis) -> str | None:
    if not (each := analysis.overview.prefill_seconds_per_token):
        return None
    counts, saved = analysis.overview.whole.billed, analysis.conclusion.saved_tokens
    now, uncached = span(each * (counts.prompt - counts.read)), span(each * counts.prompt)
    text = f"about {now}, and {uncached} with no cache, at {1 / each:,.0f} tokens a second."
    return f"{text} The fixes would save {span(each * saved)}." if saved and saved > 0 else text


def moment(time: float, width: float = 60) -> str:
    """As exact as steps of `width` seconds need."""
    if is_relative(time) or time >= 1e11:
        return f"{time:,.0f} s"
    form = "%a %Y-%m-%d" + (" %H:%M" if width < 86_400 else "") + (":%S" if width < 60 else "")
    return datetime.fromtimestamp(time, UTC).strftime(form)


def onset_sentence(finding: Finding) -> str:
    """Where, since when, and at what cost so far."""
    # Each fact has its first word apart, as the sentence begins with a capital.
    facts: list[tuple[str, str]] = []
    if finding.models:
        facts.append(("on", " and ".join(visible(model[:60]) for model in finding.models[:3])))
    if onset := finding.onset:
        release, before = onset.request.release, onset.before
        if before:
            facts.append(("since", _when(onset.request)))
        elif not onset.is_at_start:
            facts.append(("first", f"seen at {_when(onset.request)}"))
        elif onset.request.time is not None:
            facts.append(("from", f"the start, at {_when(onset.request)}"))
        if release:
            was = f", after {visible(before.release[:40])}" if before and before.release not in (None, release) else ""
            facts.append(("with", f"release {visible(release[:40])}{was}"))
    if finding.until:
        facts.append(("last", f"seen at {_when(finding.until)}"))
    clauses = (f"{word if at else word.title()} {rest}" for at, (word, rest) in enumerate(facts))
    sentences = [f"{', '.join(clauses)}."] if facts else []
    if finding.lost_cost is not None:
        sentences.append(f"It has cost {dollars(finding.lost_cost)}{'' if finding.until else ' so far'}.")
    return " ".join(sentences)


def _when(request: Request) -> str:
    if request.time is None:
        return f"#{request.index}"
    return f"{moment(request.time)}{'' if is_relative(request.time) else ' UTC'} (#{request.index})"


def after_fix(finding: Finding, analysis: Analysis) -> str | None:
    text, seconds = (
        replay_text(finding),
        analysis.overview.prefill_seconds(finding.saved_tokens),
    )
    return f"{text}; about {span(seconds)} less prefill" if seconds and seconds > 0 else text


def unfixed(analysis: Analysis) -> str:
    """For a figure on the cache's size. The plan's own is for the fixed prompts, which may need more room or less."""
    return " with the prompts unfixed" if any(step.keys for step in analysis.conclusion.steps) else ""


def why(report: MissReport, analysis: Analysis) -> str:
    cause = analysis.conclusion.cause_of(report)
    verb = cause and {"eviction": "evicted", "slot_overwritten": "overwritten"}.get(cause.kind)
    if verb and report.evicted_by is not None:
        return f"{verb} by #{report.evicted_by}"
    return cause.name if cause else "first seen" if report.leading_miss else ""


def sign_name(sign: Sign) -> str:
    return sign.value if isinstance(sign, Event) else _SIGNS[sign]


def break_name(drop: Drop) -> str:
    """Its cause in a few words, or else what stands out in the log there."""
    if not drop.cause:
        return sign_name(drop.signs[0]) if drop.signs else NO_SIGN
    return _BREAKS.get(drop.cause) or f"a change of {drop.cause.where}"


def signs_text(drop: Drop) -> str:
    details: dict[Sign, str] = {
        "idle": f" of {span(drop.gap_seconds or 0)}",
        "other_model": f" ({visible(drop.request.model or 'unnamed')[:60]})",
    }
    return ", ".join(sign_name(sign) + details.get(sign, "") for sign in drop.signs) or NO_SIGN


def method(analysis: Analysis) -> Iterator[str]:
    whole, pricing, log = analysis.overview.whole, analysis.history.pricing, analysis.log
    yield f"The rate is {RATE_DEFINITIONS[analysis.facts.basis]}."
    yield from analysis.method
    if engine := analysis.engine:
        yield f"Measured with {visible(engine.model)} on {engine.device} in {engine.dtype}."
    elif analysis.facts.is_own_server and (tokenizer := analysis.settings["tokenizer"]):
        yield f"Tokenized with {visible(tokenizer)}."
    if pricing and whole.priced:
        counts = {0: "predicted", whole.priced: "the server's"}.get(
            whole.priced_as_reported, "the server's or else predicted"
        )
        prices = "your prices" if pricing.given else "the prices that genai-prices lists"
        yield f"Costs are of input alone, from {counts} counts, at {prices}."
    if others := log.other_files:
        names = [*map(visible, others[:3]), "…"][: len(others)]
        yield f"Passed over {count(len(others), 'other file')}: {', '.join(names)}"
    for given in log.inputs:
        taken = [TITLES[name] + (f" ({n:,})" if len(given.formats) > 1 else "") for name, n in given.formats.items()]
        passed = " and ".join(count(number, noun) for noun, number in given.passed_over.items())
        what = (" and ".join(taken) or "holding no request") + (f", passing over {passed}" if passed else "")
        yield f"Read {visible(given.file)} as {what}."
