"""Fixes that move varying text after the stable text, for prompts of different conversations."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import takewhile

from inspector.diagnosis.cause import Effect, Fix, Stage, Traffic
from inspector.diagnosis.document import (
    SYSTEM_ROLES,
    TextField,
    lines,
    list_marker,
    pieces,
    rewrite,
    size_of,
    split_cue,
    text_fields,
)
from inspector.diagnosis.fixes.appending import Appender, only_grows, turns
from inspector.diagnosis.fixes.stretches import Extractor
from inspector.logs.request import Prompt

# Text is no value if this many prompts have it, and this share of them, and it has this many bytes: a few sentences.
_MANY_PROMPTS, _MANY_SHARE, _LONGER_THAN_A_VALUE = 10, 0.1, 200


def append_taken(traffic: Traffic, pulled: Sequence[tuple[Prompt, list[str]]]) -> list[Prompt]:
    """Each prompt with what was taken out of it at its end. A conversation gets each text once, and keeps it."""
    appender, fixed = Appender(), []
    for (prompt, taken), (_, before, alignment) in zip(pulled, turns(traffic), strict=True):
        if before is not None and only_grows(alignment):
            fixed.append(appender.add(prompt, [text for text in taken if text not in pulled[before][1]], before))
        else:
            fixed.append(appender.add(prompt, taken))
    return fixed


def _move(traffic: Traffic, *, is_content: bool) -> list[Prompt]:
    openings = [_opening(request.prompt) for request in traffic.requests]
    # A conversation counts once, however many turns repeat its opening.
    firsts = [o for o, request in zip(openings, traffic.requests, strict=True) if request.index not in traffic.previous]
    times = Counter(key for opening in firsts for key in {p.key for field in opening for p in pieces(field.text)})
    texts = {field.text for opening in firsts for field in opening}
    varying = traffic.notes.union(_never_compared(firsts, times, traffic.notes))
    if is_content:
        varying = varying.union(*(_rare(text, times, varying) for text in texts))
    else:
        varying = varying.difference(*(_instructions(text, times, varying, len(firsts)) for text in texts))
    varying = varying.union(_rest_of_lists(texts, varying))
    extractor = Extractor((field.text for opening in openings for field in opening), varying)
    pulled = []
    for request, opening in zip(traffic.requests, openings, strict=True):
        taken: list[str] = []
        prompt = rewrite(request.prompt, {field: _pulled(extractor, field.text, taken) for field in opening})
        if is_content:
            # What recurs most goes first.
            taken.sort(key=lambda text: -sum(times[p.key] * p.size for p in pieces(text)) / max(size_of(text), 1))
        pulled.append((prompt, taken))
    return append_taken(traffic, pulled)


def _pulled(extractor: Extractor, text: str, taken: list[str]) -> str:
    """A closing cue keeps the whitespace after it, which is part of a template's generation prompt."""
    left = extractor.pull(text, taken)
    return left.rstrip() + text[len(text.rstrip()) :] if split_cue(text)[1] and split_cue(left)[1] else left


def _never_compared(firsts: Sequence[list[TextField]], times: Counter[str], noted: frozenset[str]) -> Iterator[str]:
    """The pieces unique to a system prompt that no detector compared, such as the very first clock."""
    tops = [[p.key for field in first if field.role in SYSTEM_ROLES for p in pieces(field.text)] for first in firsts]
    if any(not noted.isdisjoint(top) for top in tops):
        yield from (key for top in tops if noted.isdisjoint(top) for key in top if times[key] == 1)


def _rare(text: str, times: Counter[str], varying: frozenset[str]) -> set[str]:
    """What few prompts have, before text that more have. A pair that shares it by chance would not show it.

    An ending that never recurs is taken too, so that it stays after what is moved.
    """
    body = pieces(split_cue(text)[0])
    if not any(piece.key in varying for piece in body):
        return set()
    gains: Counter[int] = Counter()
    for piece in body:
        gains[times[piece.key]] += piece.size * (times[piece.key] - 1)
    fixed = gains.most_common(1)[0][0]
    end = max(at for at, piece in enumerate(body) if times[piece.key] == fixed)
    ending = takewhile(lambda piece: times[piece.key] == 1, reversed(body[end + 1 :]))
    return {piece.key for piece in body[:end] if 2 * times[piece.key] < fixed} | {piece.key for piece in ending}


def _instructions(text: str, times: Counter[str], varying: frozenset[str], prompts: int) -> list[str]:
    """Long text that many prompts have, and that was taken for a value when two sorts of prompt were first compared.

    Moved after the question, it would be computed for each of them.
    """
    least = max(_MANY_PROMPTS, _MANY_SHARE * prompts)
    common = [piece for piece in pieces(text) if piece.key in varying and times[piece.key] >= least]
    return [piece.key for piece in common] if sum(piece.size for piece in common) >= _LONGER_THAN_A_VALUE else []


def _rest_of_lists(texts: Iterable[str], varying: frozenset[str]) -> set[str]:
    """A list that mostly varies moves whole, with the entries that happen to be the same in the prompts compared."""
    balance: Counter[str] = Counter()
    for text in texts:
        if varying.isdisjoint(piece.key for piece in pieces(text)):
            continue
        for paragraph in re.split(r"\n\s*\n", text):
            lists: dict[str, list[str]] = {}
            for line in lines(paragraph):
                if marker := list_marker(line):
                    lists.setdefault(marker, []).extend(piece.key for piece in pieces(line))
            for keys in lists.values():
                lead = sum(1 if key in varying else -1 for key in keys)
                balance.update({key: lead for key in keys if key not in varying})
    return {key for key, lead in balance.items() if lead > 0}


def _opening(prompt: Prompt) -> list[TextField]:
    """The system messages and the first user turn: later turns are history, and stay as they are."""
    fields = [field for field in text_fields(prompt) if field.editable]
    reply = next((at for at, field in enumerate(fields) if field.role == "assistant"), len(fields))
    return fields[:reply]


MOVE_VALUE = Fix(partial(_move, is_content=False), Stage.MOVE, Effect.MOVES)
MOVE_CONTENT = Fix(partial(_move, is_content=True), Stage.MOVE, Effect.MOVES)
