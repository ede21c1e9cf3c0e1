"""Why each call to a hosted cache did not read more. The log is replayed with one more limit lifted each time."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from msgspec.structs import replace

from inspector.diagnosis.cause import Cause, Loss
from inspector.diagnosis.causes import hosted as causes
from inspector.diagnosis.diagnoser import Diagnoser, Diagnosis
from inspector.diagnosis.miss_report import Ledger, MissReport
from inspector.predict.hosted.cache import Served, replays_with_limits_lifted
from inspector.predict.hosted.call import HostedCall
from inspector.predict.hosted.prefixes import PrefixMaker
from inspector.predict.hosted.rules import Writes

# So few matching tokens behind the last entry are the start of a block that differs, and no loss to mend.
_ROUNDING = 128


def attributed(
    calls: Sequence[HostedCall], maker: PrefixMaker, diagnoser: Diagnoser
) -> Iterator[tuple[MissReport, Served, Served]]:
    """Each report comes with what was served, and with what would have been if nothing expired."""
    runs = replays_with_limits_lifted(calls, maker)
    call_of, scale_of = {call.prompt.index: call for call in calls}, dict[int, float]()
    for call, *served in zip(calls, *runs, strict=True):
        counts, found = served[0].counts, diagnoser.observe(call.prompt)
        scale_of[call.prompt.index] = scale = counts.prompt / call.prompt.num_tokens
        # A provider adds text of its own in front, so the shorter prompt tells best what a shared prefix comes to.
        shorter = found.nearest if found.nearest and found.nearest.num_tokens < call.prompt.num_tokens else call.prompt
        diagnosis = replace(_scaled(found, scale), shared_tokens=round(found.shared_tokens * scale_of[shorter.index]))
        nearest = call_of[found.nearest.index] if found.nearest else None
        reads = list(accumulate((min(one.counts.read, counts.prompt) for one in served), max))
        not_ready, expired, spoiled, out_of_reach, too_short = (more - less for less, more in pairwise(reads))
        if call.rules.takes_marks and served[-1].last_read >= 0:
            # The size of what was read is known. Only the rest is scaled, as an image behind it can skew the scale.
            beyond = found.shared_tokens - sum(map(len, call.prompt.parts[: served[-1].last_read + 1]))
            diagnosis = replace(diagnosis, shared_tokens=served[-1].counts.read + round(beyond * scale))
        shared = max(min(diagnosis.shared_tokens, counts.prompt), reads[-1])
        rest, rules = shared - reads[-1], call.rules
        if shared < rules.minimum and not reads[-2]:
            too_short, rest = (shared, 0) if shared > _ROUNDING else (0, shared)
        is_loss = rest > max(_ROUNDING, rules.step) and rules.writes is not Writes.EVERYWHERE
        unmarked, not_stored = rest * is_loss * rules.takes_marks, rest * is_loss * (not rules.takes_marks)
        changed = min(diagnosis.changed_tokens, counts.prompt - shared)
        ledger = Ledger(
            first_seen=counts.prompt - shared - changed,
            block_rounding=rest * (not is_loss),
            prompt_changed=changed,
            absent=not_ready,
            not_kept=not_stored,
            expired=expired,
            setting_changed=spoiled,
            under_minimum=too_short,
            no_breakpoint=out_of_reach + unmarked,
        )
        losses = (
            Loss(causes.PARALLEL, not_ready),
            Loss(causes.EXPIRY, expired),
            Loss(_setting(call, nearest, calls) if spoiled else causes.DROPPED_THINKING, spoiled),
            Loss(causes.MARK_OUT_OF_REACH, out_of_reach),
            Loss(causes.UNDER_MINIMUM, too_short),
            Loss(_mark_fault(call, found, nearest), unmarked),
            Loss(causes.NOT_STORED_YET, not_stored),
        )
        lost = tuple(loss for loss in losses if loss.tokens)
        yield (
            MissReport(call.prompt, diagnosis, 0, counts.read, not counts.read, ledger, lost, (), hosted_counts=counts),
            served[0],
            served[2],
        )


def _scaled(diagnosis: Diagnosis, scale: float) -> Diagnosis:
    """From our tokens to the provider's."""
    return replace(
        diagnosis,
        removed_tokens=round(diagnosis.removed_tokens * scale),
        losses=tuple(Loss(cause, round(tokens * scale)) for cause, tokens in diagnosis.losses),
    )


def _setting(call: HostedCall, nearest: HostedCall | None, calls: Sequence[HostedCall]) -> Cause:
    """The latest request with this prefix may have had the same settings, and left no entry."""
    for other in (nearest, *(() if call.rules.drops_thinking else calls)):
        if other and other.prompt.model == call.prompt.model:
            differing = (
                name
                for name in {**call.settings, **other.settings}
                if call.settings.get(name) != other.settings.get(name)
            )
            if name := next(differing, None):
                return causes.changed_setting(name)
    return causes.DROPPED_THINKING


def _mark_fault(call: HostedCall, diagnosis: Diagnosis, nearest: HostedCall | None) -> Cause:
    if not call.marks or not (nearest or call).marks:
        return causes.NO_MARK
    writer = nearest or call
    end = sum(map(len, writer.prompt.parts[: max(writer.marks) + 1]))
    return causes.MARK_CHANGES if end > diagnosis.shared_tokens else causes.MARK_TOO_EARLY
