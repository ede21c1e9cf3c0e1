"""A prompt: why it missed, where it parts from its nearest earlier one, the fix, and its reply."""

from collections.abc import Iterator

from rich.style import Style
from rich.text import Text

from engine import events as ev
from inspector.diagnosis.excerpt import excerpts
from inspector.diagnosis.nearest import shared_tokens
from inspector.logs.request import TYPED
from inspector.tui.facts.layout import Fact, difference, key_hint
from inspector.tui.palette import Palette
from inspector.tui.state import DashboardState
from inspector.view.case import FIXED, Case, Reason
from inspector.view.prompts import PromptView
from inspector.wording import count, evictor, milliseconds, tenant_name, visible

_WINDOW_TOKENS = 12
_STATUS = {
    "queued": "Waiting for blocks, or for its turn.",
    "preempted": "Preempted: it gave up its blocks, and resumes when there is room.",
    "cancelled": "Cancelled.",
    "lost": "The engine's events stopped before it ended.",
}


def prompt_facts(board: DashboardState, prompt: PromptView, palette: Palette, *, roomy: bool) -> Iterator[Fact]:
    if board.inferred:
        size = board.block_size
        known, stored = (prompt.cached_tokens or 0) // size, len(prompt.table) - (prompt.cached_tokens or 0) // size
        hint = "" if board.session.decodes else " Pass --model to see their text."
        yield Fact(Text(f"{count(stored, 'block')} stored after {known:,} that were cached.{hint}", palette.muted))
    else:
        yield Fact(Text(" · ".join(_figures(prompt, roomy)), palette.muted))
    if reported := prompt.reported:
        yield from _against_server(prompt, reported, palette)
    if message := prompt.message or _STATUS.get(prompt.status):
        failed = prompt.status in ("refused", "error", "lost")
        yield Fact(Text(visible(message), palette.miss if failed else palette.computed))
    if prompt.cached_tokens is not None and board.explains:
        yield from _why(board, prompt, palette)
    # A reply of one token was only asked for to time it.
    if len(prompt.output_ids) > bool(board.locked) or (
        prompt.status == "prefill" and board.sender and board.sender.backend.has_model
    ):
        yield Fact(Text.assemble(("Reply ", palette.accent), visible(prompt.reply), "▏" if prompt.active else ""))


def _figures(prompt: PromptView, roomy: bool) -> Iterator[str]:
    tokens = count(prompt.num_tokens, "token")
    yield tokens if prompt.cached_tokens is None else f"{prompt.cached_tokens:,} of {tokens} hit"
    if prompt.ttft_ms is not None:
        waited = prompt.waited_ms or 0
        queued = f" ({milliseconds(waited)} queued)" if waited >= 0.25 * prompt.ttft_ms else ""
        yield f"first token {milliseconds(prompt.ttft_ms)}{queued}"
    if roomy and prompt.case and (place := prompt.case.prompt.request.place) != TYPED:
        yield f"#{place.line}, fixed" if place.file == FIXED else visible(str(place).rpartition("/")[2])
    if prompt.salt and len(prompt.salt) > 6:
        yield f"tenant {tenant_name(prompt.salt)}"


def _against_server(prompt: PromptView, reported: ev.RequestReported, palette: Palette) -> Iterator[Fact]:
    if reported.cached_tokens is None:
        way_out = "Turn on its cache report, and for a stream ask for stream_options.include_usage."
        yield Fact(Text(f"That is our prediction; the server reported no count. {way_out}", palette.muted))
    elif reported.cached_tokens == prompt.cached_tokens:
        yield Fact(Text("That is our prediction, and the server reported the same.", palette.hit))
    else:
        why = "Its block size, cache size or routing differs, or it was warm before we began."
        if reported.prompt_tokens not in (None, prompt.num_tokens):
            why = f"It counted {reported.prompt_tokens:,} prompt tokens: pass its --model or --chat-template."
        yield Fact(
            Text(f"That is our prediction; the server reported {reported.cached_tokens:,}. {why}", palette.computed)
        )


def _why(board: DashboardState, prompt: PromptView, palette: Palette) -> Iterator[Fact]:
    case = prompt.case
    for number, reason in enumerate(case.reasons if case else ()):
        assert case is not None
        yield Fact(Text(reason.cause.title, Style(bold=True)), Text("! ", palette.miss))
        yield from _evidence(case, reason, palette)
        # Before the advice, which a small panel may have no room for.
        if reason.cause.fix and not any(earlier.cause.fix for earlier in case.reasons[:number]):
            yield from _fix(board, prompt, palette)
        later = f"{reason.tokens:,} later tokens are the same. " if reason.cause.evidence else ""
        yield Fact(Text.assemble((later, palette.muted), reason.cause.advice))
    if case is None or case.diagnosis is None:
        why = "it came in a rush" if case else "we did not see its start"
        yield Fact(Text(f"Its text was not compared with earlier prompts: {why}.", palette.muted))
    elif not case.reasons:
        if prompt.leading_miss:
            yield Fact(Text("A cold miss: no earlier prompt on record began like it."), Text("! ", palette.miss))
        elif case.earlier:
            yield from _parting(board, case, palette)


def _evidence(case: Case, reason: Reason, palette: Palette) -> Iterator[Fact]:
    cause, tokens = reason.cause, count(reason.tokens, "token")
    if reason.departures:
        shares = [
            (f"{lost:,} " if len(reason.departures) > 1 else "")
            + ("by a clear" if d.request is None else f"by {evictor(d.request)}")
            for d, lost in reason.departures[:3]
        ]
        more = " and more" * (len(reason.departures) > 3)
        yield Fact(Text(f"{tokens} that it needed were evicted{':' * (len(shares) > 1)} {', '.join(shares)}{more}."))
        yield key_hint("b", "goes back to " + ("that moment." if len(shares) == 1 else "the largest."), palette)
    elif cause.evidence and case.earlier:
        at = shared_tokens(case.earlier.ids + case.earlier.output_ids, case.prompt.ids)
        yield Fact(Text(f"Differs from #{case.earlier.index} at token {at:,}, in {visible(cause.where)}:"))
        yield from difference((case.earlier.index, case.prompt.index), cause.evidence, palette)
    elif reason.kind == "isolation":
        yield Fact(Text(f"#{reason.earlier} had these {tokens}, but for another tenant."))
    else:
        yield Fact(Text(f"#{reason.earlier} had these {tokens}."))


def _fix(board: DashboardState, prompt: PromptView, palette: Palette) -> Iterator[Fact]:
    if board.fixed_pair.key != (board.session, prompt.id):
        yield Fact(Text("Trying the fix…", palette.muted))
    elif (found := board.fixed_pair.result) is None:
        yield Fact(Text("The fix cannot be tried without this prompt's text and tokenizer.", palette.muted))
    elif found.shared_tokens <= (prompt.cached_tokens or 0):
        yield Fact(Text("Our mechanical fix wins nothing back for this one.", palette.muted))
    else:
        gain = f"{found.shared_tokens:,} of {found.num_tokens:,} tokens can then match."
        yield (key_hint("R", f"resends it fixed: {gain}", palette) if board.sender else Fact(Text(f"Fixed, {gain}")))


def _parting(board: DashboardState, case: Case, palette: Palette) -> Iterator[Fact]:
    assert case.earlier is not None
    earlier, own = case.earlier, case.prompt
    at = shared_tokens(earlier.ids, own.ids) * own.tokens_per_id
    if at >= min(len(earlier.ids), len(own.ids)) * own.tokens_per_id:
        how = "continues" if len(own.ids) > len(earlier.ids) else "repeats" if own.ids == earlier.ids else "begins"
        yield Fact(Text(f"It {how} #{earlier.index}.", palette.muted))
        return
    yield Fact(Text(f"It parts from #{earlier.index} at token {at:,}, where its own text begins:", palette.muted))
    step = _WINDOW_TOKENS * own.tokens_per_id
    quotes = (board.session.quote(side, max(at - step // 3, 0), at + step) for side in (earlier, own))
    yield from difference((earlier.index, own.index), excerpts(*quotes), palette)
