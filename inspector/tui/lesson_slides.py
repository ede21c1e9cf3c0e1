"""Slides for a class: the lessons' own screens, drawn with no terminal, as one page that fetches nothing."""

import asyncio
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, product
from pathlib import Path

import jinja2
from rich.cells import cell_len
from rich.segment import Segment

from inspector.lessons.progress import LessonProgress
from inspector.lessons.table import heading
from inspector.tui.app import InspectorApp
from inspector.tui.palette import THEMES
from inspector.tui.screens.lesson import LessonScreen
from inspector.tui.widgets.panel import Panel

# Terminals of about a projector's shape: one with large text, and one with room for the block map too.
_SIZE, _SIZE_WITH_MAP = (100, 30), (120, 36)

# Its text, its style as CSS, and the cells that it must be held to if its glyphs may come from another font.
Stretch = tuple[str, str, int]
Screenshot = list[list[Stretch]]


class _Projector(InspectorApp):
    def __init__(self, progress: LessonProgress, theme: str) -> None:
        super().__init__(progress.sender.monitor, None, theme)
        self._progress = progress
        # NO_COLOR is about the terminal.
        self.no_color = False

    def get_default_screen(self) -> LessonScreen:
        return LessonScreen(self._progress, None)


def slides(taught: Sequence[LessonProgress], theme: str) -> str:
    """Of lessons that have run to their ends."""
    lessons = [(progress, asyncio.run(_screenshots(progress, theme))) for progress in taught]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(Path(__file__).with_name("lesson_slides.html.jinja").read_text("utf-8"))
    styles = sorted({css for _, shots in lessons for shot in shots for line in shot for _, css, _ in line})
    return template.render(lessons=lessons, styles=styles, heading=heading, theme=THEMES[theme], size=_SIZE)


async def _screenshots(progress: LessonProgress, theme: str) -> list[Screenshot]:
    """Each step's question and then its answer, without the line of keys."""
    screenshots, size = [], _SIZE_WITH_MAP if progress.lesson.shows_pool else _SIZE
    async with _Projector(progress, theme).run_test(size=size) as pilot:
        screen = pilot.app.screen
        assert isinstance(screen, LessonScreen)
        for step, asked in product(range(len(progress.lesson.steps)), (False, True)):
            screen.show_step(step, asked=asked)
            # The card takes its height from its text, and the panels under it are then laid out again.
            await pilot.pause()
            screen.sync()
            panels = sorted((one for one in screen.query(Panel) if one.region.area), key=lambda one: one.region.y)
            strips = (strip for panel in panels for strip in panel.render_lines(panel.size.region))
            screenshots.append([list(_stretches(strip)) for strip in strips])
    return screenshots


def _stretches(segments: Iterable[Segment]) -> Iterator[Stretch]:
    for css, run in groupby(segments, lambda segment: segment.style.get_html_style() if segment.style else ""):
        for text in re.findall(r"[ -~]+|─+|.", "".join(segment.text for segment in run)):
            yield text, css, 0 if text.isascii() else cell_len(text)
