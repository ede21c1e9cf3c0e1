"""`prefix-inspect demo`."""

import textwrap
from typing import TYPE_CHECKING

import click

from engine.errors import UserError
from inspector.cli import completion, screen

if TYPE_CHECKING:
    from inspector.lessons.lesson import Lesson

_DECODE_SECONDS = 0.06
_WIDTH = 100


@click.command()
@click.argument("name", required=False, metavar="[LESSON]", shell_complete=completion.lessons)
@click.option("--list", "listing", is_flag=True, help="Print the lessons, one a line.")
@click.option("--plain", is_flag=True, help="Print the lesson and its results, for a pipe or a handout.")
@click.option("--device", default="auto", metavar="NAME", help="auto, cuda, cuda:N, mps or cpu.")
@screen.theme_option
def demo(name: str | None, listing: bool, plain: bool, device: str, theme: str) -> None:
    """Learn or teach how a prefix cache works, on a real model. With no LESSON, opens a menu.

    \b
    Examples:
      prefix-inspect demo
      prefix-inspect demo eviction
      prefix-inspect demo wrong-offset --plain > handout.txt
    """
    from inspector.lessons.table import LESSONS

    if listing:
        click.echo("\n".join(f"{lesson.name:<16}{lesson.title}" for lesson in LESSONS.values()))
    elif name not in LESSONS and (name or plain):
        raise UserError(
            f"{f'There is no lesson {name!r}' if name else '--plain needs a lesson'}. Choose from {', '.join(LESSONS)}."
        )
    elif name and plain:
        _print(LESSONS[name], device)
    else:
        screen.need_terminal(instead="pass --list, or a lesson with --plain")
        chosen = name or _choose(theme, None)
        while chosen:
            _show(LESSONS[chosen], device, theme)
            chosen = None if name else _choose(theme, chosen)


def _choose(theme: str, after: str | None) -> str | None:
    from inspector.tui.lesson_apps import Menu

    with screen.guarded():
        return Menu(theme, after=after).run()


def _show(lesson: "Lesson", device: str, theme: str) -> None:
    from inspector.lessons.course import Course, engine_for
    from inspector.tui.lesson_apps import LessonApp

    with engine_for(lesson) as process:
        screen.run_app(LessonApp(Course(lesson, process, device, _DECODE_SECONDS), theme))


def _print(lesson: "Lesson", device: str) -> None:
    import time

    from inspector.cli.progress import progress_line
    from inspector.lessons.course import Course, engine_for
    from inspector.lessons.layout import table_lines
    from inspector.wording import loading_text

    with engine_for(lesson) as process, progress_line() as progress:
        course = Course(lesson, process, device, pace=0)
        live = course.sender.session.timeline.live
        course.sender.start()
        while not course.complete:
            if live.failure:
                raise UserError(live.failure)
            progress(f"Running step {len(course.results) + 1}" if live.info else loading_text(live.loading))
            if not course.sender.fleet.pump():
                time.sleep(0.05)
    assert live.info is not None
    parts = [f"{lesson.title}\n{'=' * len(lesson.title)}"]
    for number, (step, result) in enumerate(zip(lesson.steps, course.results, strict=True), 1):
        parts += [_paragraph(step.text, f"{number}. "), _paragraph(f"Predict: {step.question}")]
        parts += filter(
            None, ["\n".join(f"     {line}" for line in table_lines(result.table)), _paragraph(result.text)]
        )
    parts.append(f"Measured in this run, with {live.info.model} on {live.info.device} in {live.info.dtype}.")
    click.echo("\n\n".join(parts))


def _paragraph(text: str, first: str = "   ") -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent="   ")
