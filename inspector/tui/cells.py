"""Rich's own rendering and wrapping, with a fast path for the plain text that nearly every line is."""

import re

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

# Terminals disagree on the width of joined emoji and of emoji variants, and one wrong cell bends a whole frame.
_UNSTEADY = re.compile(r"(?<=[\u2000-\U0010ffff])\u200d|\ufe0f")


def _steady(text: Text) -> Text:
    if text.plain.isascii() or not _UNSTEADY.search(text.plain):
        return text
    return Text(_UNSTEADY.sub("\u200c", text.plain), text.style, spans=text.spans)


def segments(text: Text, base: Style, width: int, console: Console) -> list[Segment]:
    """The text, cut or padded to exactly `width` cells."""
    text = _steady(text)
    if isinstance(text.style, Style):
        base += text.style
    if (length := _length(text.plain)) > width:
        text = text.copy()
        text.truncate(width, overflow="ellipsis")
        length = _length(text.plain)
    plain, done, made = text.plain, 0, []
    for start, end, style in text.spans:
        if start < done or not isinstance(style, Style):
            # Styles that overlap, or that go by name.
            made = [Segment(part.text, base + part.style) for part in text.render(console) if part.text]
            done = len(plain)
            break
        if start > done:
            made.append(Segment(plain[done:start], base))
        if end > start:
            made.append(Segment(plain[start:end], base + style))
        done = end
    rest = plain[done:] + " " * (width - length)
    return [*made, Segment(rest, base)] if rest else made


def wrap(text: Text, width: int, console: Console) -> list[Text]:
    if "\n" in text.plain or _length(text.plain) != len(text):
        return list(_steady(text).wrap(console, width))
    return list(text.divide(_breaks(text.plain, width))) if len(text) > width else [text]


def wrap_plain(text: str, width: int, console: Console) -> list[str]:
    if _length(text) != len(text):
        return [line.plain for line in _steady(Text(text)).wrap(console, width)]
    ends = _breaks(text, max(width, 1))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]


def shortened(text: str, width: int, *, pad: bool = False) -> str:
    """The text, cut with an ellipsis if it is wider than `width` cells."""
    text = _steady(Text(text)).plain
    if cell_len(text) > width:
        return set_cell_size(text, width - 1) + "…" if width > 0 else ""
    return set_cell_size(text, width) if pad else text


def _breaks(text: str, width: int) -> list[int]:
    ends, start = [], 0
    while len(text) - start > width:
        start = text.rfind(" ", start + 1, start + width) + 1 or start + width
        ends.append(start)
    return ends


def _length(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)
