"""Draws a report's sections as one page that fetches nothing and runs no script."""

from collections.abc import Iterable
from pathlib import Path

import jinja2
from rich.console import Console
from rich.text import Text

from inspector.report.parts import Section


def page(title: str, sections: Iterable[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    console = Console()

    def spans(text: Text) -> list[tuple[str, str]]:
        """Each stretch with its style, whose words are the page's classes."""
        segments = Text.assemble(text).render(console)
        return [(one.text, str(one.style or "").replace("not dim", "")) for one in segments if one.text]

    environment.filters |= {"spans": spans, "kind": lambda part: type(part).__name__}
    environment.globals["zip"] = zip
    return environment.get_template("page.html.jinja").render(title=title, sections=filter(None, map(list, sections)))
