"""Words and numbers as the report and the dashboard both show them."""

import math
import unicodedata
from collections.abc import Iterable

from engine import events as ev

PUBLIC = "public"
WHOLE_WINDOWS = (
    "This model has sliding-window layers, and the embedded engine keeps all their blocks. vLLM keeps few, and hits "
    "less. `analyze` without --engine, and `watch --no-model`, follow vLLM."
)

_PICTURES = {"\n": "⏎", "\t": "⇥", "\r": "␍", "\x7f": "␡"}
# Control, format, surrogate, line and paragraph separator.
_UNSAFE_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
# They hold emoji and some scripts together, and move nothing.
_JOINERS = "\u200c\u200d"


def visible(text: str) -> str:
    """Untrusted text as one line that a terminal can only print: no escapes, no direction overrides."""
    text = text.replace("\n", _PICTURES["\n"])
    return text if text.isprintable() else "".join(map(_picture, text))


def _picture(character: str) -> str:
    if character in _PICTURES:
        return _PICTURES[character]
    if character < " ":
        return chr(0x2400 + ord(character))
    if unicodedata.category(character) in _UNSAFE_CATEGORIES and character not in _JOINERS:
        return character.encode("unicode_escape").decode()
    return character


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def short_number(number: int) -> str:
    if number < 10_000:
        return str(number)
    return f"{number / 1000:.3g}k" if number < 999_500 else f"{round(number / 1e6, 2 if number < 1e7 else 0):g}M"


def dollars(amount: float) -> str:
    """With cents, or with two digits of a smaller amount."""
    places = 2 if not 0 < abs(amount) < 0.0995 else min(1 - math.floor(math.log10(abs(amount))), 8)
    sign = "-" if amount < 0 else ""
    return f"{sign}${abs(amount):,.{places}f}"


def milliseconds(value: float) -> str:
    return f"{value:,.0f} ms" if value >= 10 else f"{value:.1f} ms"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 0):.0f} s"
    return f"{seconds / 60:.0f} m" if seconds < 5970 else f"{seconds / 3600:.0f} h"


def span(seconds: float) -> str:
    """In words, for a sentence."""
    units = (("day", 86_400, 2), ("hour", 3600, 1), ("minute", 60, 1.5), ("second", 1, 0))
    name, size = next((name, size) for name, size, least in units if seconds >= least * size or size == 1)
    amount = round(seconds / size, 1 if seconds < 10 * size else None)
    return f"1 {name}" if amount == 1 else f"{amount:,g} {name}s"


def block_ranges(blocks: Iterable[int], prefix: str = "b") -> str:
    """In rising order, as in `b3 b7–b12`."""
    runs: list[list[int]] = []
    for block in sorted(blocks):
        if runs and block - runs[-1][1] == 1:
            runs[-1][1] = block
        else:
            runs.append([block, block])
    return " ".join(f"{prefix}{low}" if low == high else f"{prefix}{low}–{prefix}{high}" for low, high in runs)


def evictor(request: int | None) -> str:
    return "an unseen request" if request is None else f"#{request}"


def tenant_name(salt: str | None) -> str:
    return f'"{salt}"' if salt == PUBLIC else visible(salt) if salt else PUBLIC


def salt_of(typed: str) -> str | None:
    return None if typed.strip() in ("", PUBLIC) else typed.strip()


def loading_text(event: ev.Loading) -> str:
    if not event.total_bytes:
        return event.stage
    return f"{event.stage}: {event.done_bytes / 1e6:,.0f} of {event.total_bytes / 1e6:,.0f} MB"


def block_bar(matched: int, full: int, partial: bool, width: int) -> tuple[str, str, str]:
    """Glyphs for matched, computed and partial blocks. One for each block where they fit, else to scale."""
    tail = "░" if partial else ""
    room = width - len(tail)
    if full > room:
        scaled = round(matched * room / full)
        # Never hide that something hit, or that something missed.
        least, most = min(matched, 1), room - 1 if matched < full else room
        matched, full = min(max(scaled, least), most), room
    return "█" * matched, "▒" * (full - matched), tail


def listed(items: Iterable[str]) -> str:
    """As in "a, b and c"."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
