"""Takes the varying stretches out of a text, so that what stays still reads as it was meant."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

from msgspec import Struct

from inspector.diagnosis.document import pieces, size_of
from inspector.diagnosis.json_values import NOTHING, JsonSpan, beyond, common_part, dumps, json_spans

# Up to this many stable bytes move with a value, so that it keeps its label.
_LABEL = 64
_HEADING = r"(?:#+ [^\n]{1,60}|[^\n]{1,60}[:：]|\[[^\n]{1,60}\])\n"
_HEADING_BEFORE = re.compile(rf"^(?:{_HEADING}|<(?P<tag>\w+)>\n)\s*\Z", re.MULTILINE)
_HEADING_AFTER = re.compile(rf"{_HEADING}|\Z")
_FENCE_BEFORE = re.compile(r"^```\w*\n\Z", re.MULTILINE)
_WORD_PART = re.compile(r"[A-Za-z0-9\u00c0-\u0dff:/+-]*(?:\.\d+)?")
# Stable members of fewer bytes are not worth parting from the rest, so the value moves whole.
_WORTH_KEEPING = 128
# A value's place in other texts is known by this many characters before it.
_LEAD = 20


class _Stretch(Struct, frozen=True):
    start: int
    end: int
    # The text after it and the text before it, by which the same stretch is recognised in other requests.
    places: tuple[str, str]
    whole_sentences: bool


class _Split(NamedTuple):
    start: int
    end: int
    # Empty if the whole value moves.
    stays: str
    moves: str


class _JsonSplitter:
    """Takes the varying members out of JSON in a text, so that both what stays and what moves are valid JSON."""

    def __init__(self, texts: Iterable[str], varying: frozenset[str]) -> None:
        self._spans = {text: list(_placed(text)) for text in texts if any(p.key in varying for p in pieces(text))}
        versions: dict[tuple[str, int], list[Any]] = {}
        for place, span in (pair for spans in self._spans.values() for pair in spans):
            versions.setdefault(place, []).append(span.value)
        self._common = {place: common_part(values) for place, values in versions.items() if len(values) > 1}

    def spans(self, text: str) -> list[JsonSpan]:
        return [span for _, span in self._spans.get(text, ())]

    def splits(self, text: str, varies: list[tuple[int, int]]) -> Iterator[_Split]:
        """Of the values that one of these spans of varying text reaches into."""
        for place, (start, end, value) in self._spans.get(text, ()):
            common, written = self._common.get(place, NOTHING), text[start:end]
            if any(a < end and start < b for a, b in varies) and (rest := beyond(value, common)) is not NOTHING:
                stays = "" if common is NOTHING else dumps(common, written)
                whole = len(stays) < _WORTH_KEEPING
                yield _Split(start, end, "" if whole else stays, written if whole else dumps(rest))


class Extractor:
    """It sees all of an application's texts first, to learn how much of each stretch really varies."""

    def __init__(self, texts: Iterable[str], varying: frozenset[str]) -> None:
        distinct = list(dict.fromkeys(texts))
        splitter = _JsonSplitter(distinct, varying)
        # JSON goes first. For each text: what is left of it then, and what was taken out.
        self._after_json = {text: _pull_json(text, splitter, varying) for text in distinct}
        left = dict.fromkeys(text for text, _ in self._after_json.values())
        self._stretches = {text: list(_outside_json(text, varying)) for text in left}
        alike: dict[str, set[str]] = {}
        for text, stretches in self._stretches.items():
            for stretch in stretches:
                for place in stretch.places:
                    alike.setdefault(place, set()).add(text[stretch.start : stretch.end])
        self._margins = {place: _margins(list(texts)) for place, texts in alike.items() if len(texts) > 1}
        self._bare = {place: bare for place, texts in alike.items() if (bare := _bare_form(texts))}

    def pull(self, text: str, taken: list[str]) -> str:
        """The text without what varies, which is added to `taken`.

        Whole sentences move. A value inside a long sentence or a code block, or under one of several like labels,
        would lose its meaning if moved alone, so it leaves a reference in its place.
        """
        text, members = self._after_json[text]
        taken += members
        stretches = self._stretches[text]
        shapes = Counter(_shape(text, stretch) for stretch in stretches)
        kept, done = [], 0
        for stretch, limit in zip(stretches, [*(s.start for s in stretches[1:]), len(text)], strict=False):
            if bare := next((self._bare[p] for p in stretch.places if p in self._bare), None):
                kept.append(text[done : stretch.start])
                done = stretch.end - len(bare)
                taken += filter(None, [text[stretch.start : done].strip()])
                continue
            head, tail = next((self._margins[p] for p in stretch.places if p in self._margins), ("", ""))
            start, end = _with_label(text, stretch, done, limit)
            if (
                (not stretch.whole_sentences and (start, end) == (stretch.start, stretch.end))
                or size_of(head + tail) > _LABEL
                or shapes[_shape(text, stretch)] > 1
                or text.count("```", 0, stretch.start) % 2
            ):
                start = stretch.start + len(head)
                end = start + len(text[start : stretch.end - len(tail)].rstrip())
                reference = f"{{value_{len(taken) + 1}}}"
                kept += [text[done:start], reference]
                taken.append(f"{reference} = {text[start:end]}")
            else:
                start, end = _with_heading(text, start, end, done)
                moved, before = text[start:end], text[done:start]
                # The line break stays if some of its line does.
                mid_line = before and not before.endswith("\n") and "\n" in moved
                kept.append(before.rstrip() + moved[len(moved.rstrip()) :] if mid_line else before)
                taken.append(moved.strip())
            done = end
        return "".join([*kept, text[done:]]).strip() if stretches else text


def _pull_json(text: str, splitter: _JsonSplitter, varying: frozenset[str]) -> tuple[str, list[str]]:
    if not splitter.spans(text):
        return text, []
    kept, taken, done = [], [], 0
    for split in splitter.splits(text, [(stretch.start, stretch.end) for stretch in _stretches(text, varying)]):
        start, end = (split.start, split.end) if split.stays else _with_title(text, split, done)
        kept += [text[done:start], split.stays]
        taken.append(split.moves if split.stays else text[start:end].strip())
        done = end
    return "".join([*kept, text[done:]]), taken


def _with_title(text: str, split: _Split, least: int) -> tuple[int, int]:
    """A value that moves whole takes its label, its code fence and its heading along."""
    start, end = _with_label(text, _Stretch(split.start, split.end, ("", ""), True), least, len(text))
    if (opening := _FENCE_BEFORE.search(text, max(least, start - _LABEL), start)) and text.startswith("```", end):
        start, end = opening.start(), text.find("\n", end) + 1 or len(text)
    return _with_heading(text, start, len(text) - len(text[end:].lstrip("\n")), least)


def _outside_json(text: str, varying: frozenset[str]) -> Iterator[_Stretch]:
    """What varies in JSON has been taken out. So a value that is left stays, unless it is within one sentence."""
    keys = varying.intersection(piece.key for piece in pieces(text))
    if keys and (spans := list(json_spans(text))):
        ends = accumulate((len(piece.text) for piece in pieces(text)), initial=0)
        keys -= {
            piece.key
            for piece, (first, last) in zip(pieces(text), pairwise(ends), strict=True)
            if any(first < end and start < last and not (first <= start and end <= last) for start, end, _ in spans)
        }
    return _stretches(text, keys)


def _stretches(text: str, varying: frozenset[str]) -> Iterator[_Stretch]:
    all_pieces = pieces(text)
    at = number = 0
    for varies, group in groupby(all_pieces, key=lambda piece: piece.key in varying):
        run = list(group)
        end, after = at + sum(len(piece.text) for piece in run), number + len(run)
        if varies:
            whole = run[-1].ends_sentence and (number == 0 or all_pieces[number - 1].ends_sentence)
            following = all_pieces[after].key if after < len(all_pieces) else ""
            preceding = all_pieces[number - 1].key if number else ""
            yield _Stretch(at, end, (f"before {following}", f"after {preceding}"), whole)
        at, number = end, after


def _margins(texts: list[str]) -> tuple[str, str]:
    """What they all begin with and end with, leaving the value's first and last word whole."""
    head = os.path.commonprefix(texts)  # noqa: RUF071
    tail = os.path.commonprefix([text[len(head) :][::-1] for text in texts])[::-1]  # noqa: RUF071
    return head[: len(head) - _word_part(head[::-1])], tail[_word_part(tail) :]


def _bare_form(texts: set[str]) -> str | None:
    """The text that some have alone, and the others after a value. Only that value has to move."""
    bare = min(texts, key=len)
    prefixed = all(text.endswith(bare) and text[-len(bare) - 1].isspace() for text in texts - {bare})
    return bare if len(texts) > 1 and prefixed else None


def _word_part(text: str) -> int:
    found = _WORD_PART.match(text)
    return found.end() if found else 0


def _shape(text: str, stretch: _Stretch) -> str:
    return re.sub(r"\d+", "0", text[stretch.start : stretch.end]).strip()


def _with_label(text: str, stretch: _Stretch, least: int, most: int) -> tuple[int, int]:
    """Its whole lines, if little else is on them."""
    start = text.rfind("\n", 0, stretch.start) + 1
    last = stretch.start + len(text[stretch.start : stretch.end].rstrip())
    end = text.find("\n", last) + 1 or len(text)
    rest = size_of(text[start : stretch.start] + text[stretch.end : end])
    fits = rest <= _LABEL and least <= start and end <= most
    return (start, max(end, stretch.end)) if fits else (stretch.start, stretch.end)


def _with_heading(text: str, start: int, end: int, least: int) -> tuple[int, int]:
    """A section that moves whole takes its heading, or its tags, along."""
    heading = _HEADING_BEFORE.search(text, max(least, start - 2 * _LABEL), start)
    if not heading:
        return start, end
    if heading["tag"]:
        closing = re.compile(rf"</{heading['tag']}>\s*").match(text, end)
        return (heading.start(), closing.end()) if closing else (start, end)
    ends_section = text.endswith("\n\n", 0, end) or _HEADING_AFTER.match(text, end)
    return (heading.start() if ends_section else start), end


def _placed(text: str) -> Iterator[tuple[tuple[str, int], JsonSpan]]:
    seen: Counter[str] = Counter()
    for span in json_spans(text):
        # A clock may stand just before it.
        lead = re.sub(r"\d", "0", text[max(span.start - _LEAD, 0) : span.start])
        seen[lead] += 1
        yield (lead, seen[lead]), span
