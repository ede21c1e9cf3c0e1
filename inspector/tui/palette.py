"""The dashboard's themes, and the styles that line-drawing widgets take from whichever theme is on."""

from functools import cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from rich.style import Style
from textual.app import App
from textual.color import Color
from textual.theme import Theme

THEMES = {
    "dark": Theme(
        name="prefix-inspect",
        primary="#7aa2f7",
        secondary="#7dcfff",
        accent="#bb9af7",
        success="#8fd694",
        warning="#e8b86d",
        error="#f7768e",
        foreground="#d0d6e8",
        background="#14161f",
        surface="#1b1e2b",
        panel="#262a3b",
    ),
    "light": Theme(
        name="prefix-inspect-light",
        primary="#2c5cc5",
        secondary="#0f7390",
        accent="#7443c2",
        success="#1d7a3c",
        warning="#9a6100",
        error="#c02643",
        foreground="#1d2233",
        background="#fbfbfd",
        surface="#f0f1f6",
        panel="#e1e4ee",
        dark=False,
    ),
}


# For prefixes and conversations. None is the colour of a hit, of computing or of a miss.
_LABELS = {
    "dark": ("#7aa2f7", "#f5a0dc", "#4fd6c8", "#d9c7a3", "#b18cf7", "#b9cc5e"),
    "light": ("#2c5cc5", "#b5308c", "#08796f", "#7a5c3a", "#7443c2", "#66750a"),
}
# A terminal with 256 colours rounds a tint to grey, or to another hue. So there each prefix has two of its colours.
_INKS_AND_TINTS = {
    "dark": ("87afff 005faf", "ff87d7 87005f", "5fd7d7 005f5f", "d7af87 875f00", "af87ff 5f00af", "afd75f 005f00"),
    "light": ("005fd7 afd7ff", "af0087 ffafd7", "008787 87d7d7", "875f00 ffd7af", "5f00d7 d7afff", "5f8700 d7ff87"),
}
# How many steps an idle block fades in.
FADES = 5
BOLD = Style(bold=True)


class PrefixStyles(Struct, frozen=True):
    ink: Style
    # For a card's title and its body, in use and idle. The first of `idle` is nearest to eviction.
    held: Style
    body: Style
    idle: tuple[Style, ...]
    idle_body: Style


class Palette(Struct, frozen=True):
    base: Style
    edge: Style
    hit: Style
    computed: Style
    miss: Style
    cached: Style
    accent: Style
    muted: Style
    faint: Style
    # Backgrounds: the row under the cursor, and what belongs to the selected prompt.
    cursor: Style
    lit: Style
    # A free block.
    empty: Style
    prefixes: tuple[PrefixStyles, ...]


def palette_of(app: App[Any]) -> Palette:
    has_tints = app.is_headless or app.console.color_system == "truecolor"
    return _palette("dark" if app.current_theme.dark else "light", has_tints)


@cache
def _palette(name: str, has_tints: bool) -> Palette:
    theme, dark = THEMES[name], name == "dark"
    colours = theme.foreground, theme.background, theme.primary, theme.accent, theme.success, theme.warning, theme.error
    foreground, background, primary, accent, success, warning, error = map(Color.parse, colours)

    def prefix(colour: Color) -> PrefixStyles:
        def tinted(share: float, text: Color = foreground) -> Style:
            return Style(color=text.rich_color, bgcolor=background.blend(colour, share).rich_color)

        idle = tuple(tinted(0.16 + 0.05 * step) for step in range(FADES))
        dim = background.blend(foreground, 0.75)
        return PrefixStyles(
            Style(color=colour.rich_color), tinted(1, background) + BOLD, tinted(0.3), idle, tinted(0.08, dim)
        )

    def untinted(pair: str) -> PrefixStyles:
        """Only the title's text fades."""
        ink, tint = (Color.parse(f"#{digits}") for digits in pair.split())
        texts = (background.blend(foreground, 0.8 + 0.05 * step).monochrome for step in range(FADES))
        idle = tuple(Style(color=text.rich_color, bgcolor=tint.rich_color) for text in texts)
        body = Style(color=ink.rich_color, bgcolor=background.blend(foreground, 0.08).monochrome.rich_color)
        return replace(prefix(ink), body=idle[-1], idle=idle, idle_body=body)

    prefixes = map(prefix, map(Color.parse, _LABELS[name])) if has_tints else map(untinted, _INKS_AND_TINTS[name])
    faint = Style(color=background.blend(foreground, 0.36 if dark else 0.45).rich_color)
    return Palette(
        base=Style(color=foreground.rich_color, bgcolor=background.rich_color),
        edge=Style(color=background.blend(foreground, 0.25).rich_color),
        hit=Style(color=success.rich_color),
        computed=Style(color=warning.rich_color),
        miss=Style(color=error.rich_color, bold=True),
        cached=Style(color=primary.rich_color),
        accent=Style(color=accent.rich_color),
        muted=Style(color=background.blend(foreground, 0.62 if dark else 0.7).rich_color),
        faint=faint,
        cursor=Style(bgcolor=background.blend(primary, 0.24 if dark else 0.16).rich_color),
        lit=Style(bgcolor=background.blend(accent, 0.26 if dark else 0.16).rich_color),
        empty=faint + Style(bgcolor=background.blend(foreground, 0.04).rich_color),
        prefixes=tuple(prefixes),
    )
