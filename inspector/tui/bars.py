"""Small pictures made of block glyphs."""

from collections.abc import Sequence

from rich.text import Text

from inspector.prompts.prices import Counts
from inspector.runtime.wording import block_bar, visible
from inspector.tui.palette import Palette
from inspector.view.preview import Preview

_EIGHTHS = " ▁▂▃▄▅▆▇█"


def blocks_text(cached_tokens: int, num_tokens: int, block_size: int, palette: Palette, width: int) -> Text:
    full, rest = divmod(num_tokens, block_size)
    hit, computed, partial = map(len, block_bar(cached_tokens // block_size, full, bool(rest), width))
    # Squares, as the bars of one row and the next would merge.
    return Text.assemble(("■" * hit, palette.hit), ("□" * computed, palette.computed), ("·" * partial, palette.muted))


def call_bar(counts: Counts, length: int, palette: Palette, width: int) -> Text:
    """`length` cells for its read, written and plain tokens, in a column of this width."""
    read, cached = (
        round(length * part / max(counts.prompt, 1)) for part in (counts.read, counts.read + counts.written)
    )
    parts = (
        ("█" * read, palette.hit),
        ("▒" * (cached - read), palette.computed),
        ("░" * (length - cached), palette.muted),
    )
    return Text.assemble(*parts, " " * (width - length))


def preview_text(preview: Preview | str, palette: Palette, width: int, *, long: bool = False) -> Text:
    if isinstance(preview, str):
        return Text(visible(preview), palette.computed)
    size, matched = preview.block_size, preview.cached_tokens // preview.block_size
    words = f"{matched}/{preview.num_tokens // size} would match"
    if long:
        words += f": {matched * size:,} of {preview.num_tokens:,} tokens"
    return Text.assemble(blocks_text(matched * size, preview.num_tokens, size, palette, width), " ", words)


def share_bar(share: float, width: int, palette: Palette) -> Text:
    """Its whole width is 100%."""
    filled = round(share * width)
    return Text.assemble(("■" * filled, palette.hit), ("□" * (width - filled), palette.computed))


def columns(shares: Sequence[float], height: int = 1) -> list[str]:
    """A column for each share from 0 to 1, top line first. Zero still shows, to tell it from no value."""
    # Short of the top, so that it does not merge with the line above.
    levels = [max(round(share * (8 * height - 1)), 1) for share in shares]
    return ["".join(_EIGHTHS[min(max(n - 8 * row, 0), 8)] for n in levels) for row in reversed(range(height))]
