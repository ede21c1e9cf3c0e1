"""Building blocks of terminal reports. Text is printed as Text, never as markup."""

from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from inspector.diagnosis.excerpt import Excerpt

Section = Iterable[RenderableType]


def print_sections(console: Console, sections: Iterable[Section]) -> None:
    for number, section in enumerate(filter(None, map(list, sections))):
        if number:
            console.print()
        for part in section:
            # Rich pads lines to the full width, which only litters a pipe.
            for line in console.render_lines(part, pad=False):
                text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
                text.rstrip()
                console.print(text, soft_wrap=True)


def title(text: str, aside: str = "") -> Text:
    return Text.assemble((text, "bold"), (f"  {aside}", "dim"))


def indented(part: RenderableType, by: int = 2) -> Padding:
    return Padding(part, (0, 0, 0, by))


def note(text: str, by: int = 2) -> Padding:
    return indented(Text(text, "dim"), by)


def table(*numbers: str, expand: bool = False, header: bool = True) -> Table:
    made = Table(box=None, header_style="dim", padding=(0, 0, 0, 2), expand=expand, show_header=header)
    for name in numbers:
        made.add_column(name, justify="right", no_wrap=True)
    return made


def share_bar(share: float, width: int, style: str) -> Text:
    eighths = round(share * width * 8)
    return Text("█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip(), style)


def evidence_table(indexes: Iterable[int], evidence: Iterable[Excerpt]) -> Table:
    """The marks stay in a pipe, where the colour does not."""
    made = table("", expand=True, header=False)
    made.add_column(ratio=1, overflow="fold")
    for index, excerpt, colour in zip(indexes, evidence, ("red", "green"), strict=False):
        marked = Text.assemble(excerpt.before, (f"«{excerpt.changed}»", f"bold {colour}"), excerpt.after)
        made.add_row(Text(f"#{index}", "dim"), marked)
    return made
