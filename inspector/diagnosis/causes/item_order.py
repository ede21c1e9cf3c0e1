"""The same documents, lines or list items, in another order."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby

from msgspec import Struct

from engine.text.memo import by_text
from inspector.diagnosis.cause import Cause, Effect, Fix, Stage, Traffic
from inspector.diagnosis.difference import Difference
from inspector.diagnosis.document import TextField, rewrite, squeeze, text_fields
from inspector.diagnosis.excerpt import excerpts
from inspector.logs.request import Prompt

# What may stand between items, coarsest first. The first never matches: its items are whole messages or parts.
_SEPARATORS = tuple(
    map(re.compile, (r"(?!)", r"\n\s*\n", r"\n", r"(?<=[.!?。])\s+|\n|</?\w+>", r"[,;:|\n\[\]()，、]|\.(?!\w)"))
)
_BY_LINE = 2
# A number or a letter that belongs to the place in the list, and not to the item there.
_LABEL = re.compile(
    r"\s*(?:<\w+ \w+=\"?\d{1,2}\"?>|(?:#+ )?(?:\w+ )?[\[(]?(?:\d{1,2}|(?P<letter>[A-Ha-h]))[\].):]+(?=\s))?\s*"
)
_ADVICE = "Sort these items by a stable key, such as an id, before building the prompt."
_CHOICES = " If they are shuffled on purpose, against position bias, this is what that costs."
# An item this short that nearly every request has, among items that come and go, is a label on its own line.
_FRAME_CHARS = 60
_NEARLY_ALL = 0.9
# Items of one list differ in length by less than this factor, and its labels by more.
_ALIKE = 6


class _Item(Struct, frozen=True):
    text_field: TextField
    start: int
    end: int
    key: str


def detect(difference: Difference) -> Cause | None:
    old, new = difference.old, difference.new
    if new.text_field.role in ("assistant", "tool") or old.text_field.role != new.text_field.role:
        return None
    nears = [_near(side.text_fields, side.text_field) for side in (old, new)]
    for level in range(len(_SEPARATORS)):
        # A message's own text can be a list; several messages can only be one as wholes.
        before, after = ([key for text_field in near for key in _KEYS[level](text_field.text)] for near in nears)
        if moved := moved_items(before, after):
            lettered = any(
                (label := _LABEL.match(line)) and label["letter"] for line in new.text_field.text.splitlines()
            )
            title, advice = "The same items, in another order", _ADVICE + _CHOICES * lettered
            evidence = excerpts(old.text_field.text, new.text_field.text)
            return Cause(
                "unstable_order",
                new.text_field.where,
                title,
                advice,
                evidence,
                (_FIXES[level],),
                moved,
                may_be_chance=True,
            )
    return None


def _near(every: Sequence[TextField], first: TextField) -> list[TextField]:
    """The run of slots of one role that `first` is in."""
    start = end = every.index(first)
    while start and every[start - 1].role == first.role:
        start -= 1
    while end < len(every) and every[end].role == first.role:
        end += 1
    return list(every[start:end])


def moved_items(before: list[str], after: list[str]) -> frozenset[str]:
    """The items that changed places, if that is what the first difference is."""
    first = next(((a, b) for a, b in zip(before, after, strict=False) if a != b), None)
    if first is None or (first[0] not in after and first[1] not in before):
        return frozenset()
    once = [{key for key, times in Counter(keys).items() if times == 1} for keys in (before, after)]
    # A value that only passes unchanged lines, as "in progress" goes down a plan, has not changed places with them.
    common = (once[0] & once[1]) - {a for a, b in zip(before, after, strict=False) if a == b}
    if not common.intersection(first):
        return frozenset()
    moved = _out_of_order(before, after, common)
    # A text that has only passed a label is in another field, and no list is in another order.
    least = max(map(len, moved), default=0) / _ALIKE
    return moved if _out_of_order(before, after, {key for key in moved if len(key) >= least}) else frozenset()


def _out_of_order(before: list[str], after: list[str], among: set[str]) -> frozenset[str]:
    pairs = zip((key for key in before if key in among), (key for key in after if key in among), strict=True)
    return frozenset(key for a, b in pairs if a != b for key in (a, b))


def _items(among: Sequence[TextField], level: int) -> list[_Item]:
    items = []
    for text_field in among:
        start = 0
        gaps = [gap.span() for gap in _SEPARATORS[level].finditer(text_field.text)] if level else []
        for end, following in [*gaps, (len(text_field.text), 0)]:
            label = _LABEL.match(text_field.text, start, end)
            start = label.end() if label else start
            if text := text_field.text[start:end].rstrip():
                items.append(_Item(text_field, start, start + len(text), _squeezed(text)))
            start = following
    return items


@by_text(1_000_000)
def _squeezed(text: str) -> str:
    """A line at a time, as most lines of a long item are known already."""
    return "".join(map(_squeezed, text.split("\n"))) if "\n" in text and text.isascii() else squeeze(text)


def _keys(level: int, text: str) -> list[str]:
    # From single lines on, a line's items are its own, and the lines that did not change are known already.
    if level >= _BY_LINE and "\n" in text:
        return [key for line in text.split("\n") for key in _KEYS[level](line)]
    return [item.key for item in _items([TextField("", "", text)], level)]


def _fix(level: int, traffic: Traffic) -> list[Prompt]:
    """Items take the order in which they first appeared, which keeps a document's own paragraphs together."""
    lists = [list(_lists(request.prompt, level, traffic.notes)) for request in traffic.requests]
    times = Counter(item.key for found in lists for items in found for item in items)
    usual = _NEARLY_ALL * sum(map(bool, lists))
    rank: dict[str, int] = {}
    first_orders: dict[frozenset[str], list[str]] = {}
    fixed = []
    for request, found in zip(traffic.requests, lists, strict=True):
        texts: dict[TextField, str] = {}
        for places in found:
            items = {item.key: item for item in places}
            # Sorting would part such labels from their items. The same items can only be put back as they first were.
            framed = any(len(key) < _FRAME_CHARS and times[key] >= usual for key in items)
            order = list(items) if framed else sorted(items, key=lambda key: rank.setdefault(key, len(rank)))
            ordered = [items[key] for key in first_orders.setdefault(frozenset(items), order)]
            # From the end, so that the offsets before stay true.
            for place, item in zip(places[::-1], ordered[::-1], strict=True):
                text = texts.get(place.text_field, place.text_field.text)
                texts[place.text_field] = (
                    text[: place.start] + item.text_field.text[item.start : item.end] + text[place.end :]
                )
        fixed.append(rewrite(request.prompt, texts))
    return fixed


def _lists(prompt: Prompt, level: int, moved: frozenset[str]) -> Iterator[list[_Item]]:
    """In each run of one role's slots, the items from the first that was seen to move to the last."""
    for role, run in groupby(
        (text_field for text_field in text_fields(prompt) if text_field.editable),
        key=lambda text_field: text_field.role,
    ):
        items = [] if role in ("assistant", "tool") else _items(list(run), level)
        times = Counter(item.key for item in items)
        marked = [at for at, item in enumerate(items) if item.key in moved and times[item.key] == 1]
        if marked:
            yield [item for item in items[marked[0] : marked[-1] + 1] if times[item.key] == 1]


_KEYS: list[Callable[[str], list[str]]] = [by_text(1_000_000)(partial(_keys, n)) for n in range(len(_SEPARATORS))]
_FIXES = [Fix(partial(_fix, level), Stage.NORMALISE, Effect.REORDERS) for level in range(len(_SEPARATORS))]
