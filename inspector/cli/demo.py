"""`prefix-inspect demo`."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import click

from engine.errors import UserError
from engine.optional import require_torch
from inspector.cli import completion, options, screen

if TYPE_CHECKING:
    from inspector.lessons.lesson import Lesson, Result

_DECODE_SECONDS = 0.06


@click.command(short_help="Learn or teach how a prefix cache works.")
@click.argument("name", required=False, metavar="[LESSON]", shell_complete=completion.lessons)
@click.option("--list", "listing", is_flag=True, help="Print the lessons, one a line.")
@click.option("--plain", is_flag=True, help="Print the text and the results, for a pipe or a handout.")
@click.option("--worksheet", is_flag=True, help="Print the questions without their answers. Needs no model.")
@click.option("--key", is_flag=True, help="Print the worksheet's answers, as measured now.")
@options.settings("device")
@screen.theme_option
def demo(name: str | None, listing: bool, plain: bool, worksheet: bool, key: bool, device: str, theme: str) -> None:
    """Learn or teach how a prefix cache works, on a real model.

    Each lesson leads on to the next. With no LESSON, it opens a menu, and the options that print take the whole course.

    \b
    Examples:
      prefix-inspect demo
      prefix-inspect demo eviction
      prefix-inspect demo wrong-offset --plain > handout.txt
      prefix-inspect demo --worksheet > worksheet.txt
      prefix-inspect demo --key > key.txt
    """
    from inspector.lessons import paper
    from inspector.lessons.table import LESSONS

    if listing:
        click.echo("\n".join(f"{lesson.name:<16}{lesson.title}" for lesson in LESSONS.values()))
        return
    if name and name not in LESSONS:
        raise UserError(f"There is no lesson {name!r}. Choose from {', '.join(LESSONS)}.")
    if plain + worksheet + key > 1:
        raise UserError("Pass only one of --plain, --worksheet and --key. Each prints a document of its own.")
    lessons = [LESSONS[name]] if name else list(LESSONS.values())
    if worksheet:
        click.echo("\n\n\n".join("\n\n".join(paper.worksheet(lesson)) for lesson in lessons))
        return
    require_torch("Without it, only --list and --worksheet work.")
    if plain or key:
        _print(lessons, paper.answer_key if key else paper.handout, device)
    else:
        screen.need_terminal(instead="pass --list, --plain or --worksheet")
        _show(lessons[0] if name else None, device, theme)


def _show(first: "Lesson | None", device: str, theme: str) -> None:
    from inspector.lessons.course import Course, course_process
    from inspector.tui.lesson_apps import CourseApp

    with course_process() as process:
        course = Course(process, device, _DECODE_SECONDS)
        screen.run_app(CourseApp(course, first, theme))
    if course.failure:
        raise UserError(course.failure)


def _print(
    lessons: Sequence["Lesson"], paragraphs: Callable[["Lesson", Sequence["Result"]], Iterable[str]], device: str
) -> None:
    import time

    from inspector.cli.progress import progress_line
    from inspector.lessons.course import Course, course_process
    from inspector.runtime.wording import loading_text

    parts = []
    with course_process() as process, progress_line() as tell:
        course = Course(process, device, pace=0)
        course.start()
        for lesson in lessons:
            progress = course.open(lesson)
            live = progress.sender.watched.timeline.live
            while not progress.complete:
                if course.failure:
                    raise UserError(course.failure)
                step = len(progress.results) + 1
                tell(f"Running {lesson.name}, step {step}" if live.info else loading_text(live.loading))
                if not progress.sender.monitor.pump():
                    time.sleep(0.05)
            assert live.info is not None
            how = f"Measured in this run, with {live.info.model} on {live.info.device} in {live.info.dtype}."
            if lesson.replays:
                how = f"Replayed in this run by {lesson.replays}, with no model."
            parts.append("\n\n".join([*paragraphs(lesson, progress.results), how]))
    click.echo("\n\n\n".join(parts))
