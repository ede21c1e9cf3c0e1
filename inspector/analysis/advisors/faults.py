"""Gathers the requests' causes into faults: one for each mechanism, however it looks from request to request."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from inspector.analysis.finding import Finding
from inspector.analysis.fixes import FaultFix
from inspector.analysis.text_losses import shared_form, trims_rarely
from inspector.diagnosis.cause import Cause, FindingKey, Fix
from inspector.diagnosis.document import SYSTEM_ROLES, text_fields
from inspector.diagnosis.miss_report import MissReport

# Varying text is a field of a prompt template if the same stable text follows it in this share of the breaks, and
# in at least this many. One passage of a corpus of a hundred does not.
_ONE_PLACE = 0.15
_LEAST_AT_ONE_PLACE = 3
# A prompt is a near copy if it repeats this share of what missed. Two of four retrieved passages are not enough.
_NEAR_COPY = 0.6
# The first break of a conversation can look unlike its later ones, and is at most this share of five turns' loss.
_STRAY = 0.25


class Break(NamedTuple):
    """One request's loss to one cause."""

    report: MissReport
    cause: Cause
    tokens: int

    @property
    def is_near_copy(self) -> bool:
        diagnosis = self.report.diagnosis
        return diagnosis.changed_tokens >= _NEAR_COPY * (self.report.prompt_tokens - diagnosis.shared_tokens)


@dataclass(slots=True)
class Fault:
    breaks: list[Break] = field(default_factory=list)

    @property
    def applications(self) -> frozenset[int]:
        return frozenset(report.diagnosis.application for report, _, _ in self.breaks)

    @property
    def keys(self) -> frozenset[FindingKey]:
        return frozenset(cause.finding_key(report.diagnosis.application) for report, cause, _ in self.breaks)

    @property
    def lost_tokens(self) -> int:
        return sum(tokens for _, _, tokens in self.breaks)

    def losses(self) -> dict[int, int]:
        losses: Counter[int] = Counter()
        for report, _, tokens in self.breaks:
            losses[report.index] += tokens
        return dict(losses)

    def is_compaction(self) -> bool:
        """True if the history is trimmed only rarely, which is deliberate."""
        if not all(cause.trims and not cause.may_be_chance for _, cause, _ in self.breaks):
            return False
        often = sum(tokens for report, _, tokens in self.breaks if report.diagnosis.trims_often)
        return trims_rarely(often, self.lost_tokens)

    def is_systematic(self) -> bool:
        """Whether the prompts are built so. If not, only a fix that wins tokens back shows that it is a fault."""
        following = self._anchors(1)
        least = max(_LEAST_AT_ONE_PLACE, _ONE_PLACE * following.total())
        return self._mostly(
            lambda seen: (
                not seen.cause.may_be_chance
                or seen.is_near_copy
                or (seen.cause.anchors is not None and following[seen.cause.anchors[1]] >= least)
            )
        )

    def stays_in_place(self) -> bool:
        """False where varying text is somewhere else each time, as in a file that is being edited."""
        preceding, following = self._anchors(0), self._anchors(1)
        least = min(max(2, _ONE_PLACE * preceding.total()), preceding.total())

        def stays(seen: Break) -> bool:
            if seen.cause.anchors is None or following[seen.cause.anchors[1]] >= max(least, 1):
                return True
            # Retrieved passages begin at one place too, and are neither a value nor followed by the same text.
            return preceding[seen.cause.anchors[0]] >= least and (
                seen.is_near_copy or seen.cause.kind == "volatile_value"
            )

        return self._mostly(stays)

    def _anchors(self, side: int) -> Counter[str]:
        return Counter(cause.anchors[side] for _, cause, _ in self.breaks if cause.anchors)

    def _mostly(self, holds: Callable[[Break], bool]) -> bool:
        return 2 * sum(seen.tokens for seen in self.breaks if holds(seen)) >= self.lost_tokens

    def includes(self, other: "Fault") -> bool:
        """Whether the other is this fault under a wrong name: much smaller, at the same place, with the same fix."""
        ours, theirs = self.fix().steps.keys(), other.fix().steps.keys()
        places = {seen.cause.where for seen in self.breaks}
        return (
            other.lost_tokens <= _STRAY * self.lost_tokens
            and bool(theirs)
            and theirs <= ours
            and other._mostly(lambda seen: seen.cause.where in places)
            and not self.is_compaction()
        )

    def finding(self) -> Finding:
        """In the words of the form that cost most, quoting its first instance."""
        forms: Counter[str] = Counter()
        for _, cause, tokens in self.breaks:
            forms[cause.title] += tokens
        title = forms.most_common(1)[0][0]
        alike = [seen for seen in self.breaks if seen.cause.title == title]
        places = Counter(seen.cause.where for seen in alike)
        report, cause, _ = max(alike, key=lambda seen: places[seen.cause.where])
        if cause.kind == "unstable_order":
            # Two orders can agree for a while. The list begins where they part soonest.
            report, cause, _ = min(alike, key=lambda seen: seen.report.diagnosis.shared_tokens)
        if not self.stays_in_place():
            title = "A long text is edited at another place each time" if self.is_systematic() else "Scattered repeats"
            advice = "Send the text unchanged, and describe each edit after it. Refresh it only now and then."
            cause = replace(cause, kind="content_moved", title=title, advice=advice, value_name="")
        assert report.diagnosis.relative is not None
        quoted, losses = (report.diagnosis.relative.index, report.index), self.losses()
        if cause.trims:
            removed = sum(seen.report.diagnosis.removed_tokens for seen in self.breaks)
            detail = f"These edits took out {removed:,} tokens, and had {self.lost_tokens:,} computed again."
        else:
            detail = f"Each time, about {self.lost_tokens // len(losses):,} tokens after it are computed again."
        if 2 * places[cause.where] < len(alike):
            detail = f"It is at another message from turn to turn. {detail}"
        if len(self.applications) > 1 and cause.value_name:
            detail = f"It is in {len(self.applications):,} different prompts. {detail}"
        application = min(self.applications) if len(self.applications) == 1 else None
        in_a_row = sum(seen.report.diagnosis.previous in losses for seen in self.breaks)
        return Finding(
            cause,
            losses,
            application,
            quoted,
            detail,
            keys=self.keys,
            is_compaction=cause.trims and 2 * in_a_row < len(self.breaks),
            in_system_prompt=is_in_system_prompt(cause, report),
        )

    def fix(self) -> FaultFix:
        # Varying text is taken for a value in some requests and for content in others. One fix has to serve all.
        moving: Counter[tuple[Fix, ...]] = Counter()
        for _, cause, tokens in self.breaks:
            if cause.anchors is not None:
                moving[cause.fixes] += tokens
        steps: dict[Fix, set[str]] = {}
        for _, cause, _ in self.breaks if self.stays_in_place() else ():
            for step in moving.most_common(1)[0][0] if cause.anchors else cause.fixes:
                steps.setdefault(step, set()).update(cause.notes)
        noted = {step: frozenset(notes) for step, notes in steps.items()}
        return FaultFix(self.applications, noted, faulty=frozenset(seen.report.index for seen in self.breaks))


def is_in_system_prompt(cause: Cause, report: MissReport) -> bool:
    return any(one.role in SYSTEM_ROLES and one.where == cause.where for one in text_fields(report.request.prompt))


def faults(reports: Sequence[MissReport]) -> list[Fault]:
    """Largest loss first."""
    by_key: dict[FindingKey, Fault] = {}
    for report in reports:
        for cause, tokens in report.diagnosis.losses:
            if tokens:
                by_key.setdefault(cause.finding_key(report.diagnosis.application), Fault()).breaks.append(
                    Break(report, cause, tokens)
                )
    merged: dict[Hashable, Fault] = {}
    for finding_key, fault in by_key.items():
        report, cause, _ = max(fault.breaks, key=lambda seen: seen.tokens)
        # One sort of value at one place is one fault, however many prompts it is put into.
        value = cause.value_name and (finding_key[1], cause.where, cause.value_name)
        merged.setdefault(shared_form(report, cause) or value or finding_key, Fault()).breaks.extend(fault.breaks)
    found: dict[frozenset[int], list[Fault]] = {}
    for fault in sorted(merged.values(), key=lambda fault: -fault.lost_tokens):
        neighbours = found.setdefault(fault.applications, [])
        if larger := next((other for other in neighbours if other.includes(fault)), None):
            larger.breaks += fault.breaks
        else:
            neighbours.append(fault)
    return sorted(chain(*found.values()), key=lambda fault: -fault.lost_tokens)
