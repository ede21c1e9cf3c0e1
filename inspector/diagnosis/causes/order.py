"""The same things in another order: documents, lines or list items; example turns; or the members of a JSON value."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from engine.text.chat import Chat
from engine.text.memo import by_text
from inspector.diagnosis.cause import Cause, Effect, Fix, Stage, Traffic
from inspector.diagnosis.difference import Difference
from inspector.diagnosis.document import TextField, rewrite, rewrite_chats, rewrite_fields, squeeze, text_fields
from inspector.diagnosis.excerpt import shared_start
from inspector.diagnosis.json_values import canonical, json_at, json_spans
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
    field: TextField
    start: int
    end: int
    key: str


def of_items(difference: Difference) -> Cause | None:
    old, new = difference.old, difference.new
    if new.field.role in ("assistant", "tool") or old.field.role != new.field.role:
        return None
    nears = [_near(side.fields, side.field) for side in (old, new)]
    for level in range(len(_SEPARATORS)):
        # A list is either inside one text, or made of whole messages.
        before, after = ([key for field in near for key in _KEYS[level](field.text)] for near in nears)
        if moved := _moved_items(before, after):
            labels = filter(None, map(_LABEL.match, new.field.text.splitlines()))
            advice = _ADVICE + _CHOICES if any(label["letter"] for label in labels) else _ADVICE
            return _reordered(difference, "The same items, in another order", advice, _ITEM_FIXES[level], moved)
    return None


def _reordered(difference: Difference, title: str, advice: str, fix: Fix, moved: frozenset[str]) -> Cause:
    where = difference.new.field.where
    return Cause("unstable_order", where, title, advice, difference.evidence, (fix,), moved, may_be_chance=True)


def _near(fields: Sequence[TextField], first: TextField) -> list[TextField]:
    """`first` and its neighbours of the same role."""
    start = end = fields.index(first)
    while start and fields[start - 1].role == first.role:
        start -= 1
    while end < len(fields) and fields[end].role == first.role:
        end += 1
    return list(fields[start:end])


def _moved_items(before: list[str], after: list[str]) -> frozenset[str]:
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


def _items(fields: Sequence[TextField], level: int) -> list[_Item]:
    items = []
    for field in fields:
        start = 0
        gaps = [gap.span() for gap in _SEPARATORS[level].finditer(field.text)] if level else []
        for end, following in [*gaps, (len(field.text), 0)]:
            label = _LABEL.match(field.text, start, end)
            start = label.end() if label else start
            if text := field.text[start:end].rstrip():
                items.append(_Item(field, start, start + len(text), _squeezed(text)))
            start = following
    return items


@by_text(1_000_000)
def _squeezed(text: str) -> str:
    """A line at a time, as most lines of a long item are known already."""
    return "".join(map(_squeezed, text.split("\n"))) if "\n" in text and text.isascii() else squeeze(text)


def _keys(level: int, text: str) -> list[str]:
    # At these levels no item spans lines, so the keys of unchanged lines come from the memo.
    if level >= _BY_LINE and "\n" in text:
        return [key for line in text.split("\n") for key in _KEYS[level](line)]
    return [item.key for item in _items([TextField("", "", text)], level)]


def _order_items(level: int, traffic: Traffic) -> list[Prompt]:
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
                text = texts.get(place.field, place.field.text)
                texts[place.field] = text[: place.start] + item.field.text[item.start : item.end] + text[place.end :]
        fixed.append(rewrite(request.prompt, texts))
    return fixed


def _lists(prompt: Prompt, level: int, moved: frozenset[str]) -> Iterator[list[_Item]]:
    """In each run of one role's fields, the items from the first that was seen to move to the last."""
    for role, run in groupby((field for field in text_fields(prompt) if field.editable), key=attrgetter("role")):
        items = [] if role in ("assistant", "tool") else _items(list(run), level)
        times = Counter(item.key for item in items)
        places = [at for at, item in enumerate(items) if item.key in moved and times[item.key] == 1]
        if places:
            yield [item for item in items[places[0] : places[-1] + 1] if times[item.key] == 1]


_KEYS: list[Callable[[str], list[str]]] = [by_text(1_000_000)(partial(_keys, n)) for n in range(len(_SEPARATORS))]


def of_examples(difference: Difference) -> Cause | None:
    """Example turns, each a question and its answer."""
    moved = _moved_items(*(list(_turns(side.fields).values()) for side in (difference.old, difference.new)))
    if not moved:
        return None
    title, advice = "The same example turns, in another order", "Give the examples in one fixed order."
    return _reordered(difference, title, advice, _EXAMPLE_FIX, moved)


def _order_examples(traffic: Traffic) -> list[Prompt]:
    """Turns take the order in which they first appeared."""
    rank: dict[str, int] = {}

    def ordered(chat: Chat) -> Chat:
        turns = {at: key for at, key in _turns(text_fields(chat)).items() if key in traffic.notes}
        messages = list(chat.messages)
        for place, at in zip(turns, sorted(turns, key=lambda at: rank.setdefault(turns[at], len(rank))), strict=True):
            messages[place : place + 2] = chat.messages[at : at + 2]
        return replace(chat, messages=tuple(messages))

    return rewrite_chats(traffic.requests, ordered)


def _turns(fields: Sequence[TextField]) -> dict[int, str]:
    """By the question's place in the messages. An answer that calls a tool is not a whole turn."""
    calls = {field.message for field in fields if not field.editable}
    return {
        asked.message: squeeze(f"{asked.text}\0{answer.text}")
        for asked, answer in pairwise(fields)
        if (asked.role, answer.role) == ("user", "assistant") and answer.message not in calls
    }


def of_json(difference: Difference) -> Cause | None:
    old, new = difference.old.field, difference.new.field
    at = shared_start(old.text, new.text)
    before, after = (json_at(field.text, at) for field in (old, new))
    if not (before and after and canonical(before.value) == canonical(after.value)):
        return None
    evidence = difference.evidence
    if new.role == "assistant":
        # Sorting what the model wrote is the fault, not the fix.
        advice = "Send the model's JSON back in the order it wrote it, and do not sort it."
        return Cause("unstable_order", new.where, "The model's JSON comes back reordered", advice, evidence)
    title, advice = "The same JSON, in another order", "Serialise this JSON in one fixed order, with sorted keys."
    return Cause(
        "unstable_order", new.where, title, advice, evidence, (_JSON_FIX,), frozenset({canonical(after.value)})
    )


def _order_json(traffic: Traffic) -> list[Prompt]:
    first: dict[str, str] = {}

    def fixed(field: TextField) -> str:
        if field.role == "assistant":
            return field.text
        text, parts, done = field.text, [], 0
        for start, end, value in json_spans(text):
            if (form := canonical(value)) in traffic.notes:
                parts += [text[done:start], first.setdefault(form, text[start:end])]
                done = end
        return "".join([*parts, text[done:]])

    return rewrite_fields(traffic.requests, fixed)


_ITEM_FIXES = [Fix(partial(_order_items, level), Stage.NORMALISE, Effect.REORDERS) for level in range(len(_SEPARATORS))]
_EXAMPLE_FIX = Fix(_order_examples, Stage.NORMALISE, Effect.REORDERS)
_JSON_FIX = Fix(_order_json, Stage.NORMALISE, Effect.REORDERS)
