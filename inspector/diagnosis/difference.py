"""Where a request's texts part from its relative's, and what they still have in common after that."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from operator import attrgetter

from msgspec import Struct

from inspector.diagnosis.document import Piece, TextField, pieces, size_of
from inspector.diagnosis.excerpt import Excerpt, excerpts, shared_ends, shared_items

# Bytes in a row that are text sent again, and not a phrase that happens to recur.
LEAST_RUN = 60
_ROLE_AND_TEXT = attrgetter("role", "text")


class Remainder(Struct, frozen=True, dict=True):
    """What is left of one request from its first differing piece on. `fields` has all its fields."""

    fields: Sequence[TextField]
    rest: Sequence[tuple[TextField, Piece]]
    # For each piece of `rest`, whether the other request has it too, in a long enough run.
    is_repeated: Sequence[bool]

    @property
    def field(self) -> TextField:
        return self.rest[0][0]

    @cached_property
    def changed(self) -> list[Piece]:
        """Its pieces up to where the two requests agree again, within the first differing field."""
        changed, first = [], self.field
        for (field, piece), is_repeated in zip(self.rest, self.is_repeated, strict=True):
            if is_repeated or field is not first:
                break
            changed.append(piece)
        return changed

    @cached_property
    def first_change(self) -> str:
        return "".join(piece.text for piece in self.changed)


class Difference(Struct, frozen=True, dict=True):
    old: Remainder
    new: Remainder
    # The key of the last piece before they part; empty at the start of a field.
    before: str = ""

    @property
    def evidence(self) -> tuple[Excerpt, Excerpt]:
        return excerpts(self.old.field.text, self.new.field.text)

    @cached_property
    def tail(self) -> int:
        """The bytes that the first differing pieces end with, if they are many: a sentence goes on after a value."""
        old, new = self.old.rest[0][1].text, self.new.rest[0][1].text
        size = size_of(new[len(new) - shared_ends(old, new)[1] :])
        return size if size >= LEAST_RUN and not self.new.is_repeated[0] else 0

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """The new request as pairs of byte counts: a run of new text, and the run of repeated text after it."""
        runs = [[0, 0]]
        for (_, piece), is_repeated in zip(self.new.rest, self.new.is_repeated, strict=True):
            if not is_repeated and runs[-1][1]:
                runs.append([0, 0])
            runs[-1][1 if is_repeated else 0] += piece.size
        runs[0] = [runs[0][0] - self.tail, runs[0][1] + self.tail]
        return [(fresh, repeated) for fresh, repeated in runs if repeated]

    @property
    def repeated(self) -> int:
        return sum(repeated for _, repeated in self.runs)


def difference(old: Sequence[TextField], new: Sequence[TextField]) -> Difference | None:
    """None if one only continues the other. Linear: pieces are looked up, not aligned."""
    equal = shared_items(map(_ROLE_AND_TEXT, old), map(_ROLE_AND_TEXT, new))
    old_rest, new_rest = (
        [(field, piece) for field in side[equal:] for piece in pieces(field.text)] for side in (old, new)
    )
    same = 0
    for (old_field, a), (new_field, b) in zip(old_rest, new_rest, strict=False):
        in_same_field = old_field.role == new_field.role and (old_field is old[equal]) == (new_field is new[equal])
        if a.text != b.text or not in_same_field:
            break
        same += 1
    if same == min(len(old_rest), len(new_rest)):
        return None
    if _is_joint(old_rest[same : same + 2], new_rest[same : same + 2]):
        same += 1
    before = new_rest[same - 1][1].key if same else ""
    old_rest, new_rest = old_rest[same:], new_rest[same:]
    old_repeats, new_repeats = _repeated_pieces(old_rest, new_rest), _repeated_pieces(new_rest, old_rest)
    return Difference(Remainder(old, old_rest, old_repeats), Remainder(new, new_rest, new_repeats), before)


def _is_joint(old: Sequence[tuple[TextField, Piece]], new: Sequence[tuple[TextField, Piece]]) -> bool:
    """Whether the first pieces differ only in the space that leads to different second ones, as when a list grows."""
    if len(old) < 2 or len(new) < 2 or old[0][0].role != new[0][0].role:
        return False
    return old[0][1].text.rstrip() == new[0][1].text.rstrip() and old[1][1].key != new[1][1].key


def _repeated_pieces(rest: Sequence[tuple[TextField, Piece]], other: Sequence[tuple[TextField, Piece]]) -> list[bool]:
    other_keys = {piece.key for _, piece in other}
    is_repeated: list[bool] = []
    for shared, group in groupby((piece for _, piece in rest), key=lambda piece: piece.key in other_keys):
        run = list(group)
        is_repeated += [shared and sum(piece.size for piece in run) >= LEAST_RUN] * len(run)
    return is_repeated
