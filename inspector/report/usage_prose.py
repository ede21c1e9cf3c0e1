"""What a report from usage alone says, whether in a terminal, in JSON or on a page."""

from collections import Counter

from inspector.analysis.usage import Drop, Sign, UsageAnalysis
from inspector.logs.request import Event, Request
from inspector.logs.times import date_of
from inspector.report.verdict import NO_CACHED_COUNT
from inspector.runtime.wording import count, span, visible

DEFINITION = "cached prompt tokens over all prompt tokens, as the server reported them"
_NO_SIGN = "no cause"
UNSEEN = (
    "Where it shows no cause, the part of the prompt that it lacks may have changed, or the provider may have "
    "evicted the prefix or chosen another machine. Whole requests would tell: `prefix-inspect proxy` logs them."
)
_SIGNS: dict[Sign, str] = {"idle": "an idle gap", "other_model": "another model", "shorter_prompt": "a shorter prompt"}


def sign_key(sign: Sign) -> str:
    return sign.name.lower() if isinstance(sign, Event) else sign


def _name(sign: Sign) -> str:
    return sign.value if isinstance(sign, Event) else _SIGNS[sign]


def shown_at(drop: Drop) -> str:
    details: dict[Sign, str] = {
        "idle": f" of {span(drop.gap_seconds or 0)}",
        "other_model": f" ({visible(drop.request.model or 'unnamed')[:60]})",
    }
    return ", ".join(_name(sign) + details.get(sign, "") for sign in drop.signs) or _NO_SIGN


def headline(analysis: UsageAnalysis) -> tuple[str, str]:
    """The rate, and what it is of."""
    total, calls = analysis.reported, count(len(analysis.calls), "request")
    if total.hit_rate is None:
        return "Hit rate unknown", f"{total.prompt_tokens:,} prompt tokens, in {calls}" if total.requests else calls
    among = f"{total.requests:,} of " * (total.requests < len(analysis.calls))
    return (
        f"Hit rate {total.hit_rate:.1%}",
        f"{total.cached_tokens:,} of {total.prompt_tokens:,} prompt tokens, in {among}{calls}",
    )


def verdict(analysis: UsageAnalysis) -> str:
    total, drops = analysis.reported, analysis.drops
    if total.hit_rate is None:
        neither = "The log has neither whole prompts to replay nor the server's counts of cached tokens."
        return f"{neither} {NO_CACHED_COUNT if any(call.omits_zero for call in analysis.calls) else 'Log one of them.'}"
    text = f"The server reported {total.hit_rate:.1%}. {analysis.why}, so nothing is predicted."
    if not drops:
        never = "Nothing ever hit: the prompts may change at their start or be too short, or the cache may be off."
        return f"{text} {'No fall of the cached count stands out.' if total.cached_tokens else never}"
    lost = Counter[str]()
    for drop in drops:
        lost[_name(drop.signs[0]) if drop.signs else _NO_SIGN] += drop.lost_tokens
    shares = ", ".join(f"{name} ({tokens / total.prompt_tokens:.1%})" for name, tokens in lost.most_common())
    verb = "fell" if all(drop.fell for drop in drops) else "fell or stalled"
    cost = f"up to {lost.total() / total.prompt_tokens:.1%} of the tokens"
    where = f"There the log shows {shares if len(lost) > 1 else next(iter(lost))}."
    return f"{text} The cached count {verb} at {count(len(drops), 'call')}, which cost {cost}. {where}"


def when(call: Request) -> str:
    return f"{date:%m-%d %H:%M:%S}" if (date := date_of(call)) else ""


def figure(tokens: int | None) -> str:
    return "?" if tokens is None else f"{tokens:,}"
