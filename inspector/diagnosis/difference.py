"""Where a request's texts part from its relative's, and what they still have in common after that."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby, takewhile

from msgspec import Struct

from inspector.diagnosis.document import Piece, TextField, pieces, size_of
from inspector.diagnosis.excerpt import differing

# Bytes in a row that are text sent again, and not a phrase that happens to recur.
LEAST_RUN = 60


class Side(Struct, frozen=True, dict=True):
    """One request, from its first differing piece on."""

    text_fields: Sequence[TextField]
    rest: Sequence[tuple[TextField, Piece]]
    # For each of those, whether the other side has it too, in a long enough run.
    kept: Sequence[bool]

    @property
    def text_field(self) -> TextField:
        return self.rest[0][0]

    @cached_property
    def changed(self) -> list[Piece]:
        """Its own pieces up to where the two meet again, within the first differing slot."""
        own = takewhile(
            lambda pair: not pair[1] and pair[0][0] is self.text_field, zip(self.rest, self.kept, strict=True)
        )
        return [piece for (_, piece), _ in own]

    @cached_property
    def first_change(self) -> str:
        return "".join(piece.text for piece in self.changed)


class Difference(Struct, frozen=True, dict=True):
    old: Side
    new: Side
    # The key of the last piece before they part; empty at the start of a slot.
    before: str = ""

    @cached_property
    def tail(self) -> int:
        """The bytes that the first differing pieces end with, if they are many: a sentence goes on after a value."""
        old, new = self.old.rest[0][1].text, self.new.rest[0][1].text
        size = size_of(new[len(new) - differing(old, new)[1] :])
        return size if size >= LEAST_RUN and not self.new.kept[0] else 0

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """The new side as runs of its own text and then of repeated text, in bytes."""
        runs = [[0, 0]]
        for (_, piece), kept in zip(self.new.rest, self.new.kept, strict=True):
            if not kept and runs[-1][1]:
                runs.append([0, 0])
            runs[-1][kept] += piece.size
        runs[0] = [runs[0][0] - self.tail, runs[0][1] + self.tail]
        return [(own, repeated) for own, repeated in runs if repeated]

    @property
    def repeated(self) -> int:
        return sum(repeated for _, repeated in self.runs)


def difference(old: Sequence[TextField], new: Sequence[TextField]) -> Difference | None:
    """None if one only continues the other. Linear: pieces are looked up, not aligned."""
    equal = 0
    while equal < min(len(old), len(new)) and (old[equal].role, old[equal].text) == (new[equal].role, new[equal].text):
        equal += 1
    old_rest, new_rest = (
        [(text_field, piece) for text_field in side[equal:] for piece in pieces(text_field.text)] for side in (old, new)
    )
    same = 0
    for (old_slot, a), (new_slot, b) in zip(old_rest, new_rest, strict=False):
        if a.text != b.text or old_slot.role != new_slot.role or (old_slot is old[equal]) != (new_slot is new[equal]):
            break
        same += 1
    if same == min(len(old_rest), len(new_rest)):
        return None
    same += _is_joint(old_rest[same : same + 2], new_rest[same : same + 2])
    before = new_rest[same - 1][1].key if same else ""
    old_rest, new_rest = old_rest[same:], new_rest[same:]
    sides = Side(old, old_rest, _kept(old_rest, new_rest)), Side(new, new_rest, _kept(new_rest, old_rest))
    return Difference(*sides, before)


def _is_joint(old: Sequence[tuple[TextField, Piece]], new: Sequence[tuple[TextField, Piece]]) -> bool:
    """Whether the first pieces differ only in the space that leads to different second ones, as when a list grows."""
    if len(old) < 2 or len(new) < 2 or old[0][0].role != new[0][0].role:
        return False
    return old[0][1].text.rstrip() == new[0][1].text.rstrip() and old[1][1].key != new[1][1].key


def _kept(own: Sequence[tuple[TextField, Piece]], other: Sequence[tuple[TextField, Piece]]) -> list[bool]:
    theirs = {piece.key for _, piece in other}
    kept: list[bool] = []
    for shared, group in groupby((piece for _, piece in own), key=lambda piece: piece.key in theirs):
        run = list(group)
        kept += [shared and sum(piece.size for piece in run) >= LEAST_RUN] * len(run)
    return kept
