"""What one version of a text has that another lacks, by lines. Detectors name it, and fixes append it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from msgspec import Struct

from engine.text.memo import by_text
from inspector.diagnosis.difference import LEAST_RUN
from inspector.diagnosis.document import lines, pieces, size_of, squeeze
from inspector.diagnosis.excerpt import shared_items
from inspector.diagnosis.json_values import NOTHING, beyond, common_part, dumps, json_spans

# A longer line is a paragraph, and is compared sentence by sentence.
_LONG_LINE = 600
_BULLET = re.compile(r"(?:[-*•]|\d{1,3}[.)])\s")
_TEXT_AND_PARENT = attrgetter("text", "parent")
_HEADING = re.compile(r"#+ (.{1,60})|(.{1,60})[:：]|<(\w[^<>]{0,60})>|\[(.{1,60})\]|(\S{1,60}\.\w{1,4})")


class Unit(Struct, frozen=True, gc=False):
    """A line, a sentence of a long line, or a whole JSON value."""

    text: str
    key: str
    # The title of the section that it is in, or nothing.
    heading: str
    json: Any = NOTHING
    # The line that it is indented under. Without that, `status: done` would not say what is done.
    parent: str = ""


class TextChanges(Struct, frozen=True):
    # Each is a run of neighbouring units.
    removed: Sequence[Sequence[Unit]]
    added: Sequence[Sequence[Unit]]

    def additions(self) -> Iterator[tuple[str, str]]:
        """Each added run's heading and text. JSON that was there before gives only the members that changed."""
        before = [unit.json for run in self.removed for unit in run if _is_json(unit)]
        for run in self.added:
            texts = (_changed_members(unit, before.pop(0)) if before and _is_json(unit) else unit.text for unit in run)
            yield run[0].heading, "".join(_under_parents(run, texts)).strip()


def changes(old: str, new: str) -> TextChanges:
    old_units, new_units = _listed_units(old), _listed_units(new)
    # What both begin and end with is no change. Most often that is nearly all. Each pass trims one end, and reverses.
    for _ in range(2):
        same = shared_items(map(_TEXT_AND_PARENT, old_units), map(_TEXT_AND_PARENT, new_units))
        old_units, new_units = old_units[same:][::-1], new_units[same:][::-1]
    old_units, new_units = list(_by_sentences(old_units, new_units)), list(_by_sentences(new_units, old_units))
    return TextChanges(_missing_runs(old_units, new_units), _missing_runs(new_units, old_units))


def text_of(runs: Sequence[Sequence[Unit]]) -> str:
    return "\n".join("".join(unit.text for unit in run).strip() for run in runs)


def share_found(text: str, within: str) -> float:
    """The share of a text's bytes that another has too, wherever."""
    whole = {piece.key for piece in pieces(within)}
    others = [piece for piece in pieces(text) if piece.key not in whole]
    squeezed = squeeze(within) if others else ""
    return (size_of(text) - sum(piece.size for piece in others if piece.key not in squeezed)) / max(size_of(text), 1)


def _under_parents(run: Sequence[Unit], texts: Iterable[str]) -> Iterator[str]:
    given = {""}
    for unit, text in zip(run, texts, strict=True):
        if unit.parent not in given and _HEADING.fullmatch(unit.parent.strip()) is None:
            yield unit.parent
        given |= {unit.parent, unit.text}
        yield text


def _is_json(unit: Unit) -> bool:
    return unit.json is not NOTHING


def _changed_members(unit: Unit, before: Any) -> str:
    changed = beyond(unit.json, common_part([before, unit.json]))
    if isinstance(before, dict) and isinstance(changed, dict):
        # As in a JSON merge patch, null stands for a member that is gone.
        changed |= dict.fromkeys(key for key in before if key not in unit.json)
    return "" if changed is NOTHING else dumps(changed) + "\n"


def _by_sentences(units: Sequence[Unit], other: Sequence[Unit]) -> Iterator[Unit]:
    """A changed line is cut into sentences if the other text has much of it, so that a fix does not send that again."""
    keys, other_keys = ({unit.key for unit in side} for side in (units, other))
    in_changed = {piece.key for unit in other if unit.key not in keys for piece in pieces(unit.text)}
    for unit in units:
        sentences = () if unit.key in other_keys or _is_json(unit) else pieces(unit.text)
        if sum(piece.size for piece in sentences if piece.key in in_changed) < LEAST_RUN:
            yield unit
            continue
        first, *rest = sentences
        # The start of a list's entry says what a later change in it is about.
        parent = first.text if _BULLET.match(first.text) and first.key in in_changed else unit.parent
        yield Unit(first.text, first.key, unit.heading, NOTHING, unit.parent)
        yield from (Unit(piece.text, piece.key, unit.heading, NOTHING, parent) for piece in rest)


def _missing_runs(units: Sequence[Unit], other: Sequence[Unit]) -> list[list[Unit]]:
    """The runs of `units` that `other` lacks."""
    unmatched = Counter((unit.key, unit.parent.strip()) for unit in other)

    def lacks(unit: Unit) -> bool:
        unmatched[key := (unit.key, unit.parent.strip())] -= 1
        return unmatched[key] < 0

    return [list(run) for lacking, run in groupby((unit for unit in units if unit.key), key=lacks) if lacking]


def _line_units(line: str, heading: str, parent: str) -> list[Unit]:
    if len(line) <= _LONG_LINE:
        return [Unit(line, squeeze(line), heading, NOTHING, parent)]
    return [Unit(piece.text, piece.key, heading, NOTHING, parent) for piece in pieces(line)]


@by_text(2_000_000)
def _listed_units(text: str) -> list[Unit]:
    """Each version of a text is compared with the one before it and the one after, and again for each fix."""
    return list(_units(text))


def _units(text: str) -> Iterator[Unit]:
    heading, done, indent = "", 0, 0
    outer: list[tuple[int, str]] = []
    for start, end, value in (*json_spans(text), (len(text), len(text), NOTHING)):
        for line in lines(text[done:start]):
            outer = [(depth, above) for depth, above in outer if depth < indent]
            yield from _line_units(line, heading, outer[-1][1] if outer else "")
            outer.append((indent, line))
            # A line ends with the indentation of the next.
            indent = len(line) - line.rfind("\n") - 1 if "\n" in line else 0
            if titled := _HEADING.fullmatch(line.strip()):
                # In a list of files every line looks like a title, and the first one is.
                heading = heading if heading and titled.lastindex == 5 else next(filter(None, titled.groups()))
            elif line.count("\n") > 1:
                heading = ""
        if start < end:
            yield Unit(text[start:end] + "\n", squeeze(text[start:end]), heading, value)
        done = end
