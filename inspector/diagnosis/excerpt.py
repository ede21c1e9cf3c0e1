"""Two texts, quoted where they first differ."""

import operator
import re
from collections.abc import Iterable
from itertools import takewhile

from msgspec import Struct

from inspector.runtime.wording import visible

_CONTEXT = 28
_LONGEST = 72
# From Thai on, most scripts have no spaces to end a word; their combining marks still stay with their letter.
_WORD_END = re.compile(r"(?:[^\s,\"\u0e00-\U0010ffff]|[\u0e31\u0e34-\u0e3a\u0e47-\u0e4e]){0,40}")


class Excerpt(Struct, frozen=True):
    """Ready to show: control characters, and the spaces that matter, have been replaced by visible signs."""

    before: str
    changed: str
    after: str

    def __str__(self) -> str:
        return f"{self.before}«{self.changed}»{self.after}"


def shared_start(a: str, b: str) -> int:
    low, high = 0, min(len(a), len(b))
    # By halves, as comparing two slices is far quicker than a loop over their characters. Most differ near the start.
    middle = min(_CONTEXT, high)
    while low < high:
        if b.startswith(a[low:middle], low):
            low = middle
        else:
            high = middle - 1
        middle = (low + high + 1) // 2
    return low


def shared_items(a: Iterable[object], b: Iterable[object]) -> int:
    """How many leading items the two have in common."""
    return len(list(takewhile(bool, map(operator.eq, a, b))))


def shared_ends(a: str, b: str) -> tuple[int, int]:
    """How many characters the two share at the start, and then at the end."""
    start = shared_start(a, b)
    return start, shared_start(a[start:][::-1], b[start:][::-1])


def excerpts(old: str, new: str, *, spacing: bool = False) -> tuple[Excerpt, Excerpt]:
    """With `spacing`, the texts look alike, and only the first place where they differ is marked."""
    start, tail = shared_ends(old, new)
    if spacing and (old[start : start + 1].isspace() or new[start : start + 1].isspace()):
        start = len(old[:start].rstrip())
        ends = [len(text) - len(text[start:].lstrip()) for text in (old, new)]
    elif spacing:
        ends = [start + max(_word_length(text[start:]), 1) for text in (old, new)]
    else:
        # Whole words, so that a time or a name is quoted whole.
        cores = [text[start : len(text) - tail] for text in (old, new)]
        if any(_word_length(core) for core in cores):
            start -= _word_length(old[max(start - 40, 0) : start][::-1])
        ends = [len(text) - tail for text in (old, new)]
        if any(_word_length(core[-1:]) for core in cores):
            ends = [end + _word_length(old[len(old) - tail :]) for end in ends]
    return _excerpt(old, start, ends[0], spacing), _excerpt(new, start, ends[1], spacing)


def _word_length(text: str) -> int:
    found = _WORD_END.match(text)
    return found.end() if found else 0


def _excerpt(text: str, start: int, end: int, spacing: bool) -> Excerpt:
    before = "…" + text[start - _CONTEXT : start] if start > _CONTEXT else text[:start]
    changed, after = text[start:end], text[end : end + _CONTEXT]
    if len(text) > end + _CONTEXT:
        after += "…"
    if after.endswith("…") and " " in after[_CONTEXT // 2 :]:
        after = after.rpartition(" ")[0] + "…"
    if len(changed) > _LONGEST:
        changed, after = changed[:_LONGEST] + "…", ""
    if spacing:
        changed = "".join("·" if c == " " else c if c.isascii() else ascii(c).strip("'") for c in changed)
    else:
        changed = re.sub(r"^ +| +$| {2,}", lambda spaces: "·" * len(spaces[0]), changed)
    return Excerpt(visible(before), visible(changed), visible(after))
