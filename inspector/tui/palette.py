"""The dashboard's themes, and the styles that line-drawing widgets take from whichever theme is on."""

from functools import cache

from msgspec import Struct
from rich.style import Style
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


_LABELS = {
    "dark": ("#7aa2f7", "#4fd6be", "#bb9af7", "#fca7ea", "#7dcfff"),
    "light": ("#2c5cc5", "#0b7a6b", "#7443c2", "#a8338f", "#0f7390"),
}
BOLD = Style(bold=True)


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
    # These tell conversations apart. None is the colour of a read, a write or a break.
    labels: tuple[Style, ...]


def palette_of(theme: Theme) -> Palette:
    return _palette("dark" if theme.dark else "light")


@cache
def _palette(name: str) -> Palette:
    theme, dark = THEMES[name], name == "dark"
    colours = theme.foreground, theme.background, theme.primary, theme.accent, theme.success, theme.warning, theme.error
    foreground, background, primary, accent, success, warning, error = map(Color.parse, colours)
    return Palette(
        base=Style(color=foreground.rich_color, bgcolor=background.rich_color),
        edge=Style(color=background.blend(foreground, 0.25).rich_color),
        hit=Style(color=success.rich_color),
        computed=Style(color=warning.rich_color),
        miss=Style(color=error.rich_color, bold=True),
        cached=Style(color=primary.rich_color),
        accent=Style(color=accent.rich_color),
        muted=Style(color=background.blend(foreground, 0.62 if dark else 0.7).rich_color),
        faint=Style(color=background.blend(foreground, 0.36 if dark else 0.45).rich_color),
        cursor=Style(bgcolor=background.blend(primary, 0.24 if dark else 0.16).rich_color),
        lit=Style(bgcolor=background.blend(accent, 0.26 if dark else 0.16).rich_color),
        labels=tuple(Style(color=colour, bold=True) for colour in _LABELS[name]),
    )
