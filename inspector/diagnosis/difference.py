"""Where a request's texts part from its relative's, and what they still have in common after that."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from inspector.diagnosis.document import Piece, Slot, pieces

# Characters in a row that are text sent again, and not a phrase that happens to recur.
LEAST_RUN = 60


@dataclass(frozen=True)
class Side:
    """One request, from its first differing piece on."""

    slots: Sequence[Slot]
    rest: Sequence[tuple[Slot, Piece]]
    # For each of those, whether the other side has it too, in a long enough run.
    kept: Sequence[bool]

    @property
    def slot(self) -> Slot:
        return self.rest[0][0]

    @cached_property
    def kept_chars(self) -> int:
        return sum(len(piece.text) for (_, piece), kept in zip(self.rest, self.kept, strict=True) if kept)

    @cached_property
    def first_change(self) -> str:
        """Its own text up to where the two meet again, within the first differing slot."""
        text = []
        for (slot, piece), kept in zip(self.rest, self.kept, strict=True):
            if kept or slot is not self.slot:
                break
            text.append(piece.text)
        return "".join(text)


@dataclass(frozen=True)
class Difference:
    old: Side
    new: Side


def difference(old: Sequence[Slot], new: Sequence[Slot]) -> Difference | None:
    """None if one only continues the other. Linear: pieces are looked up, not aligned."""
    equal = 0
    while equal < min(len(old), len(new)) and (old[equal].role, old[equal].text) == (new[equal].role, new[equal].text):
        equal += 1
    old_rest, new_rest = (
        [(slot, piece) for slot in side[equal:] for piece in pieces(slot.text)] for side in (old, new)
    )
    same = 0
    for (old_slot, a), (new_slot, b) in zip(old_rest, new_rest, strict=False):
        if a.text != b.text or old_slot.role != new_slot.role or (old_slot is old[equal]) != (new_slot is new[equal]):
            break
        same += 1
    if same == min(len(old_rest), len(new_rest)):
        return None
    old_rest, new_rest = old_rest[same:], new_rest[same:]
    return Difference(Side(old, old_rest, _kept(old_rest, new_rest)), Side(new, new_rest, _kept(new_rest, old_rest)))


def _kept(own: Sequence[tuple[Slot, Piece]], other: Sequence[tuple[Slot, Piece]]) -> list[bool]:
    theirs = {piece.key for _, piece in other}
    kept: list[bool] = []
    for shared, group in groupby((piece for _, piece in own), key=lambda piece: piece.key in theirs):
        run = list(group)
        kept += [shared and sum(len(piece.text) for piece in run) >= LEAST_RUN] * len(run)
    return kept
