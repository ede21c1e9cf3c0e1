"""A prompt: why it missed, where it parts from its nearest earlier one, the fix, and its reply."""

from collections.abc import Iterator
from pathlib import PurePath

from rich.text import Text

from engine import events as ev
from inspector.diagnosis.cause import Loss
from inspector.diagnosis.causes.cache import CLEARED, EVICTION, ISOLATION, OVERWRITTEN
from inspector.diagnosis.diagnoser import NOT_COMPARED
from inspector.diagnosis.miss_report import MissReport
from inspector.diagnosis.parting import Parting
from inspector.logs.request import TYPED
from inspector.runtime.wording import count, evictor, milliseconds, tenant_name, visible
from inspector.tui.facts.layout import Fact, difference, key_hint
from inspector.tui.palette import BOLD, Palette
from inspector.tui.state.dashboard import DashboardState
from inspector.view.calls import NOTABLE_SHARE
from inspector.view.prompts import PromptView, eviction_text, server_blocks

_AROUND_PARTING = 12
_LISTED_BLOCKS = 8
_STATUS = {
    "queued": "Waiting for blocks, or for its turn.",
    "preempted": "Preempted: it gave up its blocks, and resumes when there is room.",
    "cancelled": "Cancelled.",
    "lost": "The engine's events stopped before it ended.",
}


def prompt_facts(state: DashboardState, prompt: PromptView, palette: Palette) -> Iterator[Fact]:
    if not state.source.requests:
        size = state.block_size
        known, stored = (prompt.cached_tokens or 0) // size, len(prompt.table) - (prompt.cached_tokens or 0) // size
        hint = "" if state.watched.decodes else " Pass --model to see their text."
        yield Fact(Text(f"{count(stored, 'block')} stored after {known:,} that were cached.{hint}", palette.muted))
    else:
        yield Fact(Text(" · ".join(_figures(prompt)), palette.muted))
    if reported := prompt.reported:
        yield from _against_server(prompt, reported, palette)
        yield from _on_server(reported, state.view.spec.block_size, palette)
    if message := prompt.message or _STATUS.get(prompt.status):
        failed = prompt.status in ("refused", "error", "lost")
        yield Fact(Text(visible(message), palette.miss if failed else palette.computed))
    if prompt.cached_tokens is not None and prompt.id not in state.watched.intended:
        yield from _why(state, prompt, palette)
    # In a lesson's steps, a reply of one token was only asked for to time it.
    has_reply = len(prompt.output_ids) > (1 if state.lesson_lock else 0)
    if has_reply or (prompt.status == "prefill" and state.sender and state.sender.backend.has_model):
        yield Fact(Text.assemble(("Reply ", palette.accent), visible(prompt.reply), "▏" if prompt.active else ""))


def _figures(prompt: PromptView) -> Iterator[str]:
    tokens = count(prompt.num_tokens, "token")
    yield tokens if prompt.cached_tokens is None else f"{prompt.cached_tokens:,} of {tokens} hit"
    if prompt.report and prompt.report.offload_tokens:
        yield f"{prompt.report.offload_tokens:,} of them from a lower tier"
    if prompt.slot is not None:
        yield f"slot {prompt.slot}"
    if prompt.report and prompt.report.preemptions:
        yield f"preempted, {count(prompt.report.recomputed_tokens, 'token')} computed again"
    if prompt.ttft_ms is not None:
        waited = prompt.waited_ms or 0
        queued = f" ({milliseconds(waited)} queued)" if waited >= 0.25 * prompt.ttft_ms else ""
        yield f"TTFT {milliseconds(prompt.ttft_ms)}{queued}"
    if prompt.request and prompt.request.fix_of is not None:
        yield f"#{prompt.request.fix_of}, fixed"
    if prompt.salt:
        yield f"tenant {tenant_name(prompt.salt)}"
    if prompt.request and prompt.request.fix_of is None and (place := prompt.request.place) != TYPED:
        yield f"{visible(PurePath(place.file).name)} line {place.line:,}"


def _against_server(prompt: PromptView, reported: ev.RequestReported, palette: Palette) -> Iterator[Fact]:
    if reported.cached_tokens is None:
        way_out = "Turn on its cache report, and for a stream ask for stream_options.include_usage."
        yield Fact(Text(f"That is our prediction; the server reported no count. {way_out}", palette.muted))
    elif reported.cached_tokens == prompt.cached_tokens:
        yield Fact(Text("That is our prediction, and the server reported the same.", palette.hit))
    else:
        why = "Its block size, cache size or routing differs, or it was warm before we began."
        if reported.cached_tokens < (prompt.cached_tokens or 0):
            why = "Other traffic or a reset took its blocks, or its block size, cache size or routing differs."
        if reported.evicted_block is not None:
            why = "What took its blocks did not pass the proxy, or its cache is smaller."
        if reported.prompt_tokens not in (None, prompt.num_tokens):
            why = f"It counted {reported.prompt_tokens:,} prompt tokens: pass its --model or --chat-template."
        words = f"That is our prediction; the server reported {reported.cached_tokens:,}. {why}"
        yield Fact(Text(words, palette.computed))


def _on_server(reported: ev.RequestReported, block_size: int, palette: Palette) -> Iterator[Fact]:
    if reported.server_blocks:
        hit, stored = server_blocks(reported, block_size)
        line = Text.assemble(("Server's blocks ", palette.accent))
        for name, blocks, style in (("hit", hit, palette.hit), ("stored", stored, palette.computed)):
            if blocks:
                numbers = " ".join(map(str, blocks[:_LISTED_BLOCKS])) + (" …" if len(blocks) > _LISTED_BLOCKS else "")
                line.append(f"{len(blocks):,} {name} ({numbers})  ", style)
        yield Fact(line)
    if eviction := eviction_text(reported):
        yield Fact(Text(f"{eviction.capitalize()}.", palette.miss))


def _why(state: DashboardState, prompt: PromptView, palette: Palette) -> Iterator[Fact]:
    report, watched = prompt.report, state.watched
    losses = watched.losses(prompt)
    if report:
        diagnosis = report.diagnosis
        unconfirmed = [
            loss
            for loss in diagnosis.losses
            if loss.cause.finding_key(diagnosis.application) not in watched.confirmed
            and loss.tokens >= NOTABLE_SHARE * prompt.num_tokens
        ]
        listed = [*losses, *unconfirmed]
        first_fix = next((loss for loss in listed if loss.cause.fixes), None)
        for loss in listed:
            if loss in losses or not watched.is_judged(report):
                yield Fact(Text(loss.cause.title, BOLD), Text(f"{loss.cause.name}: ", palette.miss))
            else:
                aside = " This is no finding, as a fix would save little over all prompts."
                yield Fact(Text.assemble(f"{loss.cause.title}.", (aside, palette.muted)))
            yield from evidence_facts(report, loss, palette)
            # Before the advice, which a small panel may have no room for.
            if loss is first_fix:
                yield from fix_facts(state, prompt, palette)
            later = f"The {loss.tokens:,} tokens after it were sent before. " if loss.cause.evidence else ""
            yield Fact(Text.assemble((later, palette.muted), loss.cause.advice))
        if diagnosis is not NOT_COMPARED and not listed:
            yield from _no_cause(state, report, palette)
    if report is None or report.diagnosis is NOT_COMPARED:
        why = "prompts came too fast" if report else "we did not see its start"
        yield Fact(Text(f"Its text was not compared with earlier prompts: {why}.", palette.muted))


def evidence_facts(report: MissReport, loss: Loss, palette: Palette) -> Iterator[Fact]:
    cause, tokens, diagnosis = loss.cause, count(loss.tokens, "token"), report.diagnosis
    needed = f"{tokens} that it needed {'was' if loss.tokens == 1 else 'were'}"
    if cause in (EVICTION, CLEARED):
        evictions = [pair for pair in report.evictions if pair[0].cleared == (cause is CLEARED)]
        largest = sorted(evictions, key=lambda pair: -pair[1])[:3]
        names = ["a clear" if eviction.cleared else evictor(eviction.by) for eviction, _ in largest]
        if len(largest) == 1:
            yield Fact(Text(f"{needed} evicted by {names[0]}."))
        else:
            shares = ", ".join(f"{lost:,} by {name}" for (_, lost), name in zip(largest, names, strict=True))
            more = " and more" if len(evictions) > len(largest) else ""
            yield Fact(Text(f"{needed} evicted{':' if shares else ''} {shares}{more}."))
        if any(eviction.event >= 0 for eviction, _ in evictions):
            which = "that eviction" if len(largest) == 1 else "the eviction that took most"
            yield key_hint("b", f"rewind to {which}.", palette)
    elif cause is OVERWRITTEN and report.evicted_by is None:
        yield Fact(Text(f"{needed} overwritten."))
    elif cause is OVERWRITTEN:
        yield Fact(Text(f"{needed} overwritten by #{report.evicted_by}."))
        yield key_hint("b", "rewind to that request.", palette)
    elif cause.evidence and (relative := diagnosis.relative):
        # Only the first change has a known position.
        is_first = cause.evidence == diagnosis.losses[0].cause.evidence
        at = f" at token {report.as_billed(report.prompt.shared_tokens(relative)):,}," if is_first else ""
        yield Fact(Text(f"Differs from #{relative.index}{at} in {visible(cause.where)}:"))
        yield from difference((relative.index, report.index), cause.evidence, palette)
    elif diagnosis.nearest:
        whose = ", but for another tenant" if cause is ISOLATION else ""
        yield Fact(Text(f"#{diagnosis.nearest.index} had these {tokens}{whose}."))


def fix_facts(state: DashboardState, prompt: PromptView, palette: Palette) -> Iterator[Fact]:
    if state.tasks.fixed_pair.key != prompt.id:
        yield Fact(Text("Trying the fix…", palette.muted))
    elif (found := state.tasks.fixed_pair.result) is None:
        yield Fact(Text("The fix cannot be tried without this prompt's text and tokenizer.", palette.muted))
    elif found.shared_tokens <= (prompt.cached_tokens or 0):
        yield Fact(Text("The automatic fix gains nothing for this prompt.", palette.muted))
    else:
        gain = f"{found.shared_tokens:,} of {found.num_tokens:,} tokens can then match."
        yield (key_hint("R", f"resend it fixed: {gain}", palette) if state.sender else Fact(Text(f"Fixed, {gain}")))


def _no_cause(state: DashboardState, report: MissReport, palette: Palette) -> Iterator[Fact]:
    earlier = report.diagnosis.earlier
    if report.leading_miss:
        words = "No earlier prompt began this way, so there was nothing to hit."
        yield Fact(Text(words), Text("first seen: ", palette.muted))
    elif earlier and (parting := Parting.of(earlier, report.prompt)).relation:
        yield Fact(Text(f"It {parting.relation} #{earlier.index}.", palette.muted))
    elif earlier:
        at = report.as_billed(parting.at)
        words = f"It is the same as #{earlier.index} up to token {at:,}, where its new text begins:"
        yield Fact(Text(words, palette.muted))
        evidence = parting.evidence(state.watched.encoder, _AROUND_PARTING)
        yield from difference((earlier.index, report.index), evidence, palette)
