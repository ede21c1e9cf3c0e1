"""Why a call to a hosted cache did not read more, from what it would have read with one more limit lifted each time."""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, pairwise

from cachebox import LRUCache
from msgspec.structs import replace

from engine import events as ev
from inspector.diagnosis.cause import Cause, Loss
from inspector.diagnosis.causes import hosted as causes
from inspector.diagnosis.diagnoser import Diagnosis
from inspector.diagnosis.ledger import ENTRY_ROUNDING, UNKNOWN
from inspector.diagnosis.memory import Memory
from inspector.diagnosis.miss_report import MissReport, ledger_of, scaled
from inspector.logs.notes import Notes
from inspector.logs.request import Caveat, Provider
from inspector.predict.hosted.call import HostedCall
from inspector.predict.hosted.refusals import refusal
from inspector.predict.hosted.rules import Setting, Writes
from inspector.predict.keys import KeyedRequest
from inspector.predict.protocol import Admitted, BlocksChanged
from inspector.prompts.prices import Counts

# Up to 128 matching tokens after the last entry count as rounding, not as a missing breakpoint.
_ROUNDING = 128
_NO_USAGE = Caveat("Calls with no usage have their sizes estimated with another tokenizer.")
_INNER_BREAKPOINT = Caveat("A read up to a breakpoint whose size no earlier call reported is estimated.")
_SERVER_TOOLS = Caveat("Server tools add text and make several passes, whose reads a log cannot predict.", partial=True)
_BEST_CASE = Caveat("Gemini's implicit cache promises no hit, so this is the best case. Only its usage gives the rate.")
_WARM = Caveat("Calls read more than any earlier call had written: the cache was warm.", estimate=False)


class HostedAttributor:
    has_forgotten = False

    def __init__(self, call_of: Callable[[KeyedRequest], HostedCall], memory: Memory, notes: Notes) -> None:
        self._call_of, self._notes = call_of, notes
        # By index, for each call that the diagnoser may still name: the provider's tokens for one of ours.
        self._scales: LRUCache[int, float] = LRUCache(2 * memory.requests)
        # By model: its latest settings, and the ones that they took the place of.
        self._settings: dict[str, list[Mapping[Setting, str]]] = {}

    def note(self, change: BlocksChanged) -> None:
        """A hosted cache has no blocks."""

    def report(self, admitted: Admitted, found: Diagnosis) -> MissReport:
        call, counts, served = self._call_of(admitted.keyed), admitted.counts, admitted.call or ev.CallServed(0)
        diagnosis, rules = self._in_provider_tokens(call, counts, served, found), call.rules
        lifted = served.lifted_reads or (0,) * 5
        reads = list(accumulate((min(read, counts.prompt) for read in (counts.read, *lifted)), max))
        not_ready, expired, spoiled, out_of_reach, too_short = (more - less for less, more in pairwise(reads))
        matched = max(min(diagnosis.shared_tokens, counts.prompt), reads[-1])
        if (forgotten := matched - diagnosis.shared_tokens) > _ROUNDING:
            diagnosis = _without_first(diagnosis, forgotten)
        unwritten = matched - reads[-1]
        if matched < rules.minimum and not reads[-2]:
            too_short, unwritten = (matched if matched > _ROUNDING else 0), 0
        if unwritten <= max(_ROUNDING, rules.step) or rules.writes is Writes.EVERYWHERE:
            unwritten = 0
        nearest = self._call_of(KeyedRequest(found.nearest)) if found.nearest and (spoiled or unwritten) else None
        every = (
            Loss(causes.PARALLEL, not_ready),
            Loss(causes.EXPIRY, expired),
            Loss(self._changed_setting(call, nearest), spoiled),
            Loss(causes.OUT_OF_REACH, out_of_reach),
            Loss(causes.UNDER_MINIMUM, too_short),
            Loss(_why_unwritten(call, found, nearest), unwritten),
        )
        for caveat in _caveats(call, counts, served):
            self._notes.add(caveat, call.prompt.request.place)
        losses = tuple(loss for loss in every if loss.tokens)
        if refused := refusal(call):
            # It is a fault even where no earlier call has its text.
            losses = (Loss(refused, matched),)
        rest = ENTRY_ROUNDING
        if call.prompt.request.is_partial:
            # Its sizes and breakpoints are those of a part, so what the cache cost it cannot be told.
            losses, rest = (), UNKNOWN
        ledger = ledger_of(counts, matched, diagnosis, losses, rest)
        return MissReport(call.prompt, diagnosis, counts, ledger, not counts.read, losses, call=served)

    def _in_provider_tokens(
        self, call: HostedCall, counts: Counts, served: ev.CallServed, found: Diagnosis
    ) -> Diagnosis:
        prompt, nearest = call.prompt, found.nearest
        self._scales[prompt.index] = scale = counts.prompt / prompt.num_tokens
        if call.rules.takes_breakpoints and served.last_matched >= 0:
            # The size of what was read is known. Only the rest is scaled, as an image after it can skew the scale.
            rest = found.shared_tokens - sum(map(len, prompt.parts[: served.last_matched + 1]))
            shared = served.lifted_reads[-1] + round(rest * scale)
        else:
            # A provider adds text of its own in front, so the shorter prompt tells best what a shared prefix comes to.
            shorter = nearest if nearest and nearest.num_tokens < prompt.num_tokens else prompt
            shared = round(found.shared_tokens * self._scales.get(shorter.index, scale))
        return replace(scaled(found, scale), shared_tokens=shared)

    def _changed_setting(self, call: HostedCall, nearest: HostedCall | None) -> Cause:
        """The latest request with this prefix may have had the same settings, and left no entry."""
        latest = self._settings.setdefault(call.prompt.model, [call.settings])
        if latest[0] != call.settings:
            latest[:] = call.settings, latest[0]
        earlier = [nearest.settings] if nearest else []
        for settings in earlier if call.rules.drops_thinking else earlier + latest:
            for name in {**call.settings, **settings}:
                if call.settings.get(name) != settings.get(name):
                    return causes.changed_setting(name)
        return causes.DROPPED_THINKING


def _without_first(diagnosis: Diagnosis, tokens: int) -> Diagnosis:
    """The cache remembers a longer prefix than the diagnoser does, so no change in the text cost these tokens."""
    losses = []
    for cause, lost in diagnosis.losses:
        losses.append(Loss(cause, max(lost - tokens, 0)))
        tokens = max(tokens - lost, 0)
    return replace(diagnosis, losses=tuple(losses))


def _why_unwritten(call: HostedCall, diagnosis: Diagnosis, nearest: HostedCall | None) -> Cause:
    """Why no entry ends where the text that this call repeats does."""
    writer = nearest or call
    if not call.rules.takes_breakpoints:
        return causes.NO_CACHE if call.rules.writes is Writes.NOWHERE else causes.NOT_STORED_YET
    if not (call.breakpoints and writer.breakpoints):
        return causes.NO_BREAKPOINT
    if writer.is_implicit and not writer.fields.breakpoints:
        return causes.IMPLICIT_BREAKPOINT
    end = sum(map(len, writer.prompt.parts[: max(writer.breakpoints) + 1]))
    return causes.BREAKPOINT_CHANGES if end > diagnosis.shared_tokens else causes.BREAKPOINT_TOO_EARLY


def _caveats(call: HostedCall, counts: Counts, served: ev.CallServed) -> Iterator[Caveat]:
    request, rules = call.prompt.request, call.rules
    for caveat in request.caveats:
        # The others concern our count of its tokens, which its usage replaces.
        if caveat.partial or not caveat.estimate or not request.reported_prompt_tokens:
            yield caveat
    if not request.reported_prompt_tokens:
        yield _NO_USAGE
    elif not served.is_exact and counts.read != request.reported_cached_tokens:
        yield _INNER_BREAKPOINT
    if call.fields.ran_server_tools:
        yield _SERVER_TOOLS
    elif request.reported_cached_tokens and not counts.read:
        yield _WARM
    if rules.provider is Provider.GEMINI:
        yield _BEST_CASE
    if not rules.is_known:
        name = (request.model or "these requests' model")[:80]
        yield Caveat(
            f"The table of rules lacks {name}, so a minimum of {rules.minimum:,} is assumed. --cache-rules sets it."
        )
    if refusal(call):
        return
    if call.breakpoints and not call.is_implicit and not counts.read + counts.written:
        yield Caveat(f"Marked calls are under the minimum of {rules.minimum:,} tokens, so nothing is cached.", False)
    if len(call.breakpoints) > rules.most_marks:
        yield Caveat(f"Of more than {rules.most_marks} breakpoints in a call, the last ones are used.")
