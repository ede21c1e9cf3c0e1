"""Takes the varying members out of JSON in a text, so that both what stays and what moves are valid JSON."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from inspector.diagnosis.document import pieces
from inspector.diagnosis.json_values import NOTHING, JsonSpan, beyond, common_part, dumps, json_spans

# Stable members of fewer bytes are not worth parting from the rest, so the value moves whole.
_WORTH_KEEPING = 128
# A value's place in other texts is known by this many characters before it.
_LEAD = 20


class Split(NamedTuple):
    start: int
    end: int
    # Empty if the whole value moves.
    stays: str
    moves: str


class JsonSplitter:
    def __init__(self, texts: Iterable[str], varying: frozenset[str]) -> None:
        self._spans = {text: list(_placed(text)) for text in texts if any(p.key in varying for p in pieces(text))}
        versions: dict[tuple[str, int], list[Any]] = {}
        for place, span in (pair for spans in self._spans.values() for pair in spans):
            versions.setdefault(place, []).append(span.value)
        self._common = {place: common_part(values) for place, values in versions.items() if len(values) > 1}

    def spans(self, text: str) -> list[JsonSpan]:
        return [span for _, span in self._spans.get(text, ())]

    def splits(self, text: str, varies: list[tuple[int, int]]) -> Iterator[Split]:
        """Of the values that one of these spans of varying text reaches into."""
        for place, (start, end, value) in self._spans.get(text, ()):
            common, written = self._common.get(place, NOTHING), text[start:end]
            if any(a < end and start < b for a, b in varies) and (own := beyond(value, common)) is not NOTHING:
                stays = "" if common is NOTHING else dumps(common, written)
                whole = len(stays) < _WORTH_KEEPING
                yield Split(start, end, "" if whole else stays, written if whole else dumps(own))


def _placed(text: str) -> Iterator[tuple[tuple[str, int], JsonSpan]]:
    seen: Counter[str] = Counter()
    for span in json_spans(text):
        lead = text[max(span.start - _LEAD, 0) : span.start]
        seen[lead] += 1
        yield (lead, seen[lead]), span
