"""Every glyph that the dashboard draws, with its meaning. The help lists them all, and a panel those that it shows."""

from typing import NamedTuple

from engine.cache.groups import Keeps

# Before whatever belongs with the selection.
LIT = "▐"
# For a cached block, by what its group keeps.
CACHED_GLYPHS = {Keeps.ALL: "▪", Keeps.WINDOW: "▫", Keeps.STATE: "◆"}


class Glyph(NamedTuple):
    symbols: str
    # A style of the palette.
    style: str
    meaning: str


LEGEND = {
    "A prompt's blocks": (
        Glyph("■", "hit", "matched: found in the cache, so not computed"),
        Glyph("□", "computed", "computed"),
        Glyph("·", "muted", "partial: its last tokens, too few to fill a block and be cached"),
        Glyph("!", "miss", "its leading (first) block missed, so all of it was computed"),
        Glyph("»", "miss", "early break: its match ends near the front, though the rest was sent before"),
        Glyph("≠", "base", "the server reported another number than we predicted"),
        Glyph("▸", "cached", "selected; in the tree also a folded branch"),
        Glyph("*", "accent", "pinned: the diff compares other prompts with this one"),
    ),
    "The block map: a colour is a prefix, and it fades as its eviction nears": (
        Glyph("●2", "base", "refcount: how many running prompts use the block (+ is over 9)"),
        Glyph("▪1", "cached", "cached and idle, and its place in the eviction order (LRU)"),
        Glyph("▫ ◆", "cached", "the same, for a sliding window and for a Mamba state"),
        Glyph(LIT, "base", "a block of the selected prompt; a prompt that holds the selected block"),
        Glyph("▲", "hit", "just hit, so its refcount rose"),
        Glyph("▼", "base", "just released, so its refcount fell"),
        Glyph("×", "miss", "evicted"),
        Glyph("?", "accent", "has the text that you searched for"),
        Glyph("·", "faint", "free"),
        Glyph("░ ▒▓█", "hit", "several blocks to a cell: cached but never hit; hit more and more"),
    ),
    "Elsewhere": (
        Glyph("«»", "computed", "the text that differs between two prompts; empty if one has none there"),
        Glyph("┊ ▶", "accent", "in a diff: the edge of a block, and the first difference"),
        Glyph("⏎ ⇥ ⋯", "muted", "a line break, a tab, and text that is left out or cut by a block's edge"),
        Glyph("▁▂▃▄▅▆▇", "hit", "a plot's columns. Its caption gives the scale"),
        Glyph("▲", "miss", "on the whole run: where the finding with that number began"),
        Glyph("≈", "muted", "an estimate"),
        Glyph("━●╌", "computed", "the history bar: the past, the moment on show, and what came later"),
        Glyph("● ○ ‖ ◌ ✕", "muted", "in the header: live, idle, paused, waiting, stopped"),
    ),
}

CALL_LEGEND = {
    "A call's tokens": (
        Glyph("█", "hit", "read from the cache, at a small part of the price"),
        Glyph("▒", "computed", "written to the cache, which may cost more than plain"),
        Glyph("░", "muted", "plain: neither read nor written"),
        Glyph("✕", "miss", "a break: it paid again for what could have been read"),
        Glyph("◆", "accent", "a breakpoint: the prompt up to here becomes an entry"),
    ),
    "Elsewhere": (
        Glyph("A B", "cached", "sessions"),
        Glyph("A.1", "accent", "another conversation of session A, such as a sub-agent's"),
        Glyph("━╌", "hit", "the share of its lifetime that an entry has left"),
        Glyph("«» ▶", "computed", "in a diff: the text that differs, and the first difference"),
        Glyph("*", "accent", "pinned: the diff compares other calls with this one"),
    ),
}

# A frame's legend draws these in the colours that they have in the panel.
GLYPH_STYLES = {"■": "hit", "█": "hit", "□": "computed", "▒": "computed", "░": "faint", "×": "miss", "✕": "miss"}


def fitted(width: int, *entries: str) -> str:
    """As many of a panel's entries as fit in its frame, the first being the most needed."""
    kept = list(filter(None, entries))
    while len("  ".join(kept)) > width - 4 and len(kept) > 1:
        kept.pop()
    return "  ".join(kept)
