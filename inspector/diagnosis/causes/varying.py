"""Text that varies stands before text that does not: a value such as a clock, or a question before its document."""

import re
from collections import Counter
from collections.abc import Sequence

from inspector.diagnosis.cause import Cause
from inspector.diagnosis.difference import Difference, Side
from inspector.diagnosis.document import RAW, SYSTEM_ROLES, Slot, append, pieces, rewrite, slots, squeeze
from inspector.diagnosis.excerpt import differing, excerpts
from inspector.logs.request import Prompt, Request

# They only put a name to what was seen to vary.
_NAMES = (
    (re.compile(r"\d:\d\d|\b1[5-9]\d{8}"), "A clock"),
    (re.compile(r"\d{4}[-/年]\d|\b\d\d?[./]\d\d?[./]\d{2,4}\b"), "A date"),
    (re.compile(r"\b(?=[0-9a-f-]*\d)[0-9a-f-]{5,}\b", re.IGNORECASE), "An id"),
    (re.compile(r"^\W*\d+\W*$"), "A number"),
)
_SHORT_VALUE = 32
# Longer than this, varying text is content in its own right, such as retrieved passages.
_LONG_TEXT = 400
# A line up to this long moves whole, so that a value keeps its label.
_WHOLE_LINE = 200


def looks_like_value(old: str, new: str) -> bool:
    start, tail = differing(old, new)
    core = max(old[start : len(old) - tail], new[start : len(new) - tail], key=len)
    words = core.split()
    if max(len(old), len(new)) > _LONG_TEXT or new.rstrip().endswith(("?", "？")):
        return False
    return len(core) <= _SHORT_VALUE or sum(any(map(str.isdigit, word)) for word in words) >= 0.3 * len(words)


def detect(difference: Difference) -> Cause:
    old, new = difference.old, difference.new
    size = max(len(old.first_change), len(new.first_change))
    followed_here = any(kept and slot is new.slot for (slot, _), kept in zip(new.rest, new.kept, strict=True))
    if new.slot.role in SYSTEM_ROLES:
        is_value = size <= _LONG_TEXT or not followed_here
    else:
        # With a question of its own at the end, what varies at the front is not the question.
        asks_later = not new.kept[-1] and not old.kept[-1] and size <= _WHOLE_LINE
        is_value = asks_later or looks_like_value(old.first_change, new.first_change)
    evidence = excerpts(_quoted(old), _quoted(new))
    notes = _varying(old, new) | _varying(new, old)
    if not is_value:
        advice = "Put the fixed text first and the changing text after it: KV is valid only where it was computed."
        return Cause(
            "content_moved", new.slot.where, "Fixed text follows changing text", advice, evidence, put_last, notes
        )
    name = next((name for pattern, name in _NAMES if all(pattern.search(e.changed) for e in evidence)), "A value")
    end = "the prompt" if new.slot.role == RAW else "the last message"
    advice = f"Move the varying line to the end of {end}, or leave it out."
    return Cause(
        "volatile_value", new.slot.where, f"{name} changes before stable text", advice, evidence, move_to_end, notes
    )


def _quoted(side: Side) -> str:
    """The first differing piece, and the next if it is stable, as context."""
    following = [
        piece.text
        for (slot, piece), kept in zip(side.rest[1:2], side.kept[1:], strict=False)
        if kept and slot is side.slot
    ]
    return side.rest[0][1].text + "".join(following)


def _varying(own: Side, other: Side) -> frozenset[str]:
    """Its own pieces, in the message where it parts, that have stable text somewhere after them."""
    theirs = {piece.key for _, piece in other.rest}
    system = own.slot.role in SYSTEM_ROLES
    end = len(own.rest) if system else max((at for at, kept in enumerate(own.kept) if kept), default=0)
    return frozenset(
        piece.key
        for slot, piece in own.rest[:end]
        if piece.key not in theirs and (slot.role in SYSTEM_ROLES if system else slot.message == own.slot.message)
    )


def pull(text: str, varying: frozenset[str]) -> tuple[str, list[str]]:
    """The text without what varies, and what was taken out."""
    lines: list[list[str]] = [[]]
    for piece in pieces(text):
        lines[-1].append(piece.text)
        if "\n" in piece.text:
            lines.append([])
    kept, taken = [], []
    for line in lines:
        whole = sum(map(len, line)) <= _WHOLE_LINE and any(squeeze(part) in varying for part in line)
        moving = [whole or squeeze(part) in varying for part in line]
        kept += [part for part, moves in zip(line, moving, strict=True) if not moves]
        if any(moving):
            taken.append("".join(part for part, moves in zip(line, moving, strict=True) if moves).strip())
            # The line break stays if some of its line does.
            if not all(moving) and moving[-1]:
                kept[-1] = kept[-1].rstrip() + line[-1][len(line[-1].rstrip()) :]
    return ("".join(kept).strip() if taken else text), taken


def _opening(prompt: Prompt) -> list[Slot]:
    """The system messages and the first user turn: later turns are history, and stay as they are."""
    every = [slot for slot in slots(prompt) if slot.editable]
    reply = next((at for at, slot in enumerate(every) if slot.role == "assistant"), len(every))
    return [slot for at, slot in enumerate(every) if at < reply or slot.role in SYSTEM_ROLES]


def move_to_end(requests: Sequence[Request], varying: frozenset[str]) -> list[Prompt]:
    repaired = []
    for request in requests:
        pulled = {slot: pull(slot.text, varying) for slot in _opening(request.prompt)}
        taken = [line for _, lines in pulled.values() for line in lines]
        prompt = rewrite(request.prompt, {slot: kept for slot, (kept, _) in pulled.items()})
        repaired.append(append(prompt, "\n".join(taken)) if taken else prompt)
    return repaired


def put_last(requests: Sequence[Request], varying: frozenset[str]) -> list[Prompt]:
    """Within the opening turn, so that a conversation's later turns repeat it. What recurs most goes first."""
    openings = [{slot: pull(slot.text, varying) for slot in _opening(request.prompt)} for request in requests]
    times = Counter(line for pulled in openings for _, lines in pulled.values() for line in lines)
    repaired = []
    for request, pulled in zip(requests, openings, strict=True):
        taken = sorted((line for _, lines in pulled.values() for line in lines), key=lambda line: -times[line])
        prompt = rewrite(request.prompt, {slot: kept for slot, (kept, _) in pulled.items()})
        from_system = any(lines and slot.role in SYSTEM_ROLES for slot, (_, lines) in pulled.items())
        rest = _opening(prompt)
        message = None if from_system or not rest or rest[-1].role in SYSTEM_ROLES else rest[-1].message
        repaired.append(append(prompt, "\n".join(taken), message) if taken else prompt)
    return repaired
