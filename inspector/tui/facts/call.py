"""A call to a hosted cache: what it cost, why it broke the cache, and how it compares with an earlier call."""

import time
from collections.abc import Iterator

from rich.text import Text

from inspector.logs.times import is_relative
from inspector.runtime.wording import count, dollars, span, visible
from inspector.tui.facts.layout import Fact, key_hint
from inspector.tui.facts.prompt import evidence_facts, fix_facts
from inspector.tui.palette import BOLD, Palette
from inspector.tui.state.dashboard import DashboardState
from inspector.view.calls import Break, Call, Conversation
from inspector.view.prompts import PromptView

_AWAITS_REPLIES = "It is predicted once its reply, and those of all earlier calls, have given their sizes."
# A provider's count of a block's framing differs from our estimate by a few tokens.
_SAME_READ = 0.01


def clock_time(seconds: float | None) -> str:
    """In UTC, as in the reports."""
    return "-" if seconds is None else time.strftime("%H:%M:%S", time.gmtime(seconds % 86_400))


def conversation_text(conversation: Conversation, palette: Palette, width: int = 0) -> Text:
    style = palette.prefixes[(conversation.session + 2 * conversation.place) % len(palette.prefixes)].ink + BOLD
    return Text.assemble((f"{conversation.label:<{width}}", style))


def call_facts(state: DashboardState, prompt: PromptView, palette: Palette) -> Iterator[Fact]:
    call, request = state.watched.call(prompt), prompt.request
    if not (call and request):
        words = prompt.message or (_AWAITS_REPLIES if prompt.active else "This call was not replayed.")
        yield Fact(Text(visible(words), palette.muted if prompt.active else palette.miss))
        return
    if call.broke:
        yield from _break(state, prompt, call, call.broke, palette)
    else:
        yield Fact(Text(_verdict(state, call)))
    predicted, read = prompt.cached_tokens or 0, call.counts.read
    if request.reported_cached_tokens is None:
        guess = "" if state.source.only_reports else ", so its counts are our prediction"
        yield Fact(Text(f"The provider reported no cached count for it{guess}.", palette.muted))
    elif prompt.report and abs(predicted - read) > _SAME_READ * call.counts.prompt:
        facts = state.watched.setup.facts
        why = facts.why_less if read < predicted else facts.why_more
        yield Fact(Text(f"We predicted a read of {predicted:,}, and Parts shows that: {why}.", palette.computed))
    place = f"{request.place.file.rpartition('/')[2]}:{request.place.line}" if request.place.line else ""
    names = (call.model, request.session and f"session {request.session}", place)
    yield Fact(Text())
    yield Fact(Text(visible(" · ".join(filter(None, names))), palette.muted))


def _verdict(state: DashboardState, call: Call) -> str:
    counts, cost = call.counts, "" if call.cost is None else f", and cost {dollars(call.cost)}"
    first = "It begins a conversation. " if call.previous is None else _gap(state, call)
    return f"{first}It read {counts.read:,} of {count(counts.prompt, 'token')} from the cache{cost}."


def _gap(state: DashboardState, call: Call) -> str:
    previous = state.watched.calls.previous(call)
    if not previous or previous.time is None or call.time is None:
        return ""
    return f"It came {span(max(call.time - previous.time, 0))} after #{previous.id}. "


def _break(state: DashboardState, prompt: PromptView, call: Call, broke: Break, palette: Palette) -> Iterator[Fact]:
    main, previous = broke.losses[0].cause, state.watched.calls.previous(call)
    yield Fact(Text(visible(main.title), BOLD), Text("✕ ", palette.miss))
    price = "" if broke.cost is None else f", for {dollars(broke.cost)} extra"
    yield Fact(Text.assemble((f"{count(broke.tokens, 'token')} lost{price}.", palette.miss)))
    if main.kind == "expiry" and previous and previous.lifetime:
        yield Fact(Text(f"{_gap(state, call)}That entry lived {span(previous.lifetime)}."))
    for loss in broke.losses:
        if loss.cause is not main:
            yield Fact(Text(f"Also {count(loss.tokens, 'token')}: {visible(loss.cause.title)}.", palette.muted))
        if prompt.report and loss.cause.evidence and prompt.report.diagnosis.losses:
            yield from evidence_facts(prompt.report, loss, palette)
    if state.compared:
        view = "compare it with" if state.source.only_reports else "see its diff against"
        yield key_hint("D", f"{view} #{state.compared.id}.", palette)
    # The findings know whether the usual fix pays on this traffic.
    findings = (one for one in state.watched.latest.findings if one.cause.kind == main.kind and call.id in one.losses)
    if finding := next(findings, None):
        yield Fact(Text(finding.cause.advice), Text("Fix: ", BOLD))
    if main.fixes:
        yield from fix_facts(state, prompt, palette)


def comparison(old: Call, new: Call, palette: Palette) -> list[Text]:
    """For a log that has no text to compare."""

    def figures(call: Call) -> dict[str, str]:
        counts, has_date = call.counts, call.time is not None and not is_relative(call.time)
        return {
            "conversation": call.conversation.label,
            "model": visible(call.model or "-"),
            "time (UTC)": (time.strftime("%a %d ", time.gmtime(call.time)) if has_date else "") + clock_time(call.time),
            "prompt": f"{counts.prompt:,}",
            "read": f"{counts.read:,}",
            "written": f"{counts.written:,}",
            "plain": f"{counts.prompt - counts.read - counts.written:,}",
            "entry left": f"{call.entry_tokens:,}",
            "its lifetime": span(call.lifetime) if call.lifetime else "unknown",
            "cost": "-" if call.cost is None else dollars(call.cost),
        }

    before, after = figures(old), figures(new)
    width = max(map(len, [*before.values(), *after.values()])) + 3
    lines = [Text(f" {'':<13}{f'#{old.id}':>{width}}{f'#{new.id}':>{width}}", BOLD)]
    for name, value in after.items():
        style = palette.muted if value == before[name] else palette.base
        lines.append(
            Text.assemble((f" {name:<13}", palette.muted), (f"{before[name]:>{width}}{value:>{width}}", style))
        )
    apart = "" if old.time is None or new.time is None else f" They are {span(abs(new.time - old.time))} apart."
    lines += [
        Text(),
        Text(f" #{old.id} left {old.entry_tokens:,} tokens, and #{new.id} read {new.counts.read:,}.{apart}"),
    ]
    if new.broke:
        lines.append(Text(f" ✕ {visible(new.broke.losses[0].cause.title)}", palette.miss))
    return lines
