"""What the reports say of money, time and groups."""

from datetime import UTC, datetime

from inspector.analysis.finding import Finding
from inspector.analysis.overview import Overview, Part
from inspector.logs.request import Request
from inspector.logs.times import is_relative
from inspector.runtime.wording import count, dollars, span, visible


def cost_sentence(overview: Overview, saved: float | None = None) -> str | None:
    if not (cost := overview.cost):
        return None
    text = f"{dollars(cost.total)}, and {dollars(cost.without_cache)} with no cache."
    if saved and saved > 0:
        text += f" The fixes would have saved {dollars(saved)}."
    if overview.own_server and not cost.is_given and cost.reported_requests < cost.requests:
        text += " That is no bill: the prices are the provider's, and the hits are by another cache's rules."
    if models := cost.unpriced_models:
        more = f" and {len(models) - 1} more" * (len(models) > 1)
        text += f" That leaves out {visible(models[0][:60])}{more}, with no known price."
    return text


def cost_method(overview: Overview) -> list[str]:
    if not (cost := overview.cost):
        return []
    counts = "the server's" if cost.reported_requests == cost.requests else "predicted"
    counts = "the server's or else predicted" if 0 < cost.reported_requests < cost.requests else counts
    prices = "your prices" if cost.is_given else "the prices that genai-prices lists"
    return [f"Costs are of input alone, from {counts} counts, at {prices}."]


def prefill_sentence(overview: Overview, saved_tokens: int | None) -> str | None:
    if not (prefill := overview.prefill):
        return None
    each = prefill.seconds_per_token
    now, uncached = span(each * prefill.computed_tokens), span(each * prefill.prompt_tokens)
    text = f"about {now}, and {uncached} with no cache, at {1 / each:,.0f} tokens a second."
    return text + (f" The fixes would save {span(each * saved_tokens)}." if saved_tokens and saved_tokens > 0 else "")


def moment(time: float, width: float = 60) -> str:
    """As exact as steps of `width` seconds need."""
    if is_relative(time) or time >= 1e11:
        return f"{time:,.0f} s"
    form = "%a %Y-%m-%d" + (" %H:%M" if width < 86_400 else "") + (":%S" if width < 60 else "")
    return datetime.fromtimestamp(time, UTC).strftime(form)


def onset_sentence(finding: Finding) -> str | None:
    """Where, since when, and at what cost so far."""
    facts = [f"on {' and '.join(visible(model[:60]) for model in finding.models[:3])}"] * bool(finding.models)
    if onset := finding.onset:
        time, release, before = onset.request.time, onset.request.release, onset.before
        at = _when(onset.request)
        facts += [f"since {at}"] if before else [f"from the start, at {at}"] * (time is not None)
        if release:
            was = f", after {visible(before.release[:40])}" if before and before.release not in (None, release) else ""
            facts.append(f"with release {visible(release[:40])}{was}")
    facts += [f"last seen at {_when(finding.until)}"] if finding.until else []
    text = ", ".join(facts) + "." * bool(facts)
    if finding.lost_cost is not None:
        text += f" It has cost {dollars(finding.lost_cost)}{' so far' * (not finding.until)}."
    return (text[:1].upper() + text[1:]).strip() or None


def _when(request: Request) -> str:
    time = request.time
    return (
        f"#{request.index}" if time is None else f"{moment(time)}{' UTC' * (not is_relative(time))} (#{request.index})"
    )


def saved_time(finding: Finding, overview: Overview) -> str:
    if not (overview.prefill and finding.saved_tokens and finding.saved_tokens > 0):
        return ""
    return f"; about {span(finding.saved_tokens * overview.prefill.seconds_per_token)} less prefill"


def timeline_caption(overview: Overview) -> str:
    is_dated = not is_relative(start_of(overview.timeline[0]))
    return f"the hit rate for each {span(overview.bucket_seconds).removeprefix('1 ')}" + ", in UTC" * is_dated


def start_of(part: Part) -> float:
    return float(part.key or 0)


def has_plot(overview: Overview) -> bool:
    """With a request or two in each bucket, it would show only noise."""
    return len(overview.timeline) >= 4 and sum(part.requests for part in overview.timeline) >= 20


def groups_caption(overview: Overview) -> str:
    return f"{count(len(overview.groups), 'group')}, those that lose most first"
