"""What a report is made of. A section is a run of these parts and of Rich's text and tables.

The terminal draws them with Rich, and `page.py` as HTML. Text is always a `Text`, and never markup.
"""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from inspector.diagnosis.excerpt import Excerpt

Section = Iterable[RenderableType]


class Title(Struct, frozen=True):
    text: str
    aside: str = ""

    def __rich__(self) -> Text:
        return Text.assemble((self.text, "bold"), (f"  {self.aside}", "dim"))


class Card(Struct, frozen=True):
    """Parts that belong together. A page frames them."""

    parts: Sequence[RenderableType]

    def __rich__(self) -> Group:
        return Group(*self.parts)


class Bar(Struct, frozen=True):
    glyphs: Text
    # For a page: the size, colour and name of each stretch, and the share of its column that all of them fill.
    stretches: Sequence[tuple[float, str, str]]
    share: float = 1

    def __rich__(self) -> Text:
        return self.glyphs


class Number(Struct, frozen=True):
    """A request's number. On a page, one that has its place in the log is linked to by the others."""

    index: int
    place: str | None = None

    def __rich__(self) -> Text:
        return Text(str(self.index)) if self.place else Text(f"#{self.index}", "dim")


class Quote(Struct, frozen=True):
    excerpt: Excerpt
    colour: str

    def __rich__(self) -> Text:
        """The marks stay in a pipe, where the colour does not."""
        return Text.assemble(
            self.excerpt.before, (f"«{self.excerpt.changed}»", f"bold {self.colour}"), self.excerpt.after
        )


class Column(Struct, frozen=True):
    """One of a chart. Its height is a hit rate."""

    # From 0. A place may have no column.
    place: int
    rate: float
    style: str
    label: str
    tooltip: str
    # Its tokens, as a share of the busiest column's; and the server's own rate, if that differs.
    volume: float | None = None
    reported_rate: float | None = None


class Chart(Struct, frozen=True):
    columns: Sequence[Column]
    # Places with a word above them.
    marks: Sequence[tuple[int, str]]
    caption: str
    lines: Sequence[Text]
    # Whether a page joins the columns' tops with a line, in place of drawing them.
    is_curve: bool = False

    def __rich__(self) -> Group:
        return Group(*self.lines)


def print_sections(console: Console, sections: Iterable[Section]) -> None:
    for number, section in enumerate(filter(None, map(list, sections))):
        if number:
            console.print()
        # Rich pads lines to the full width, which only litters a pipe.
        for line in console.render_lines(Group(*section), pad=False):
            text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
            text.rstrip()
            console.print(text, soft_wrap=True)


def indented(part: RenderableType, by: int = 2) -> Padding:
    return Padding(part, (0, 0, 0, by))


def note(text: str, by: int = 2) -> Padding:
    return indented(Text(text, "dim"), by)


def table(*numbers: str, expand: bool = False, header: bool = True) -> Table:
    made = Table(box=None, header_style="dim", padding=(0, 0, 0, 2), expand=expand, show_header=header)
    for name in numbers:
        made.add_column(name, justify="right", no_wrap=True)
    return made


def share_bar(share: float, style: str = "green", colour: str = "") -> Bar:
    eighths = round(share * 64)
    return Bar(Text("█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip(), style), [(1, colour or style, "")], share)


def column_glyph(eighths: int, row: int) -> str:
    """The part of a column of this height that is in this row, counted from the bottom."""
    return " ▁▂▃▄▅▆▇█"[min(max(eighths - 8 * row, 0), 8)]


def evidence_table(indexes: Iterable[int], evidence: Iterable[Excerpt]) -> Table:
    made = table("", expand=True, header=False)
    made.add_column(ratio=1, overflow="fold")
    for index, excerpt, colour in zip(indexes, evidence, ("red", "green"), strict=False):
        made.add_row(Number(index), Quote(excerpt, colour))
    return made
