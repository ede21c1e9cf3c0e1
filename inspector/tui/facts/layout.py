"""Lines that the kinds of selection share."""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from rich.style import Style
from rich.text import Text

from inspector.diagnosis.excerpt import Excerpt
from inspector.tui.palette import BOLD, Palette


class Fact(Struct, frozen=True):
    """A paragraph, which wraps beside its label."""

    text: Text
    label: Text | None = None


def labelled(label: str, value: str, palette: Palette, style: Style | str = "") -> Fact:
    return Fact(Text.assemble((value, style)), Text(f"{label:<9}", palette.muted))


def key_hint(key: str, words: str, palette: Palette) -> Fact:
    """`words` follow "Press KEY to"."""
    key_style = palette.accent + BOLD
    return Fact(Text.assemble(("Press ", palette.muted), (key, key_style), (f" to {words}", palette.muted)))


def difference(ids: Iterable[int], evidence: Iterable[Excerpt], palette: Palette) -> Iterator[Fact]:
    """Each prompt's excerpt, with the changed text in « », so that it shows without colour too."""
    names = [f"#{number} " for number in ids]
    for name, excerpt in zip(names, evidence, strict=False):
        # One colour for both sides, as green would read as the right one.
        text = Text.assemble(excerpt.before, (f"«{excerpt.changed}»", palette.computed + BOLD), excerpt.after)
        yield Fact(text, Text(name.rjust(max(map(len, names)) + 1), palette.muted))
