"""`prefix-inspect demo`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from engine.errors import UserError
from engine.optional import require_torch
from inspector.cli import completion, options, outputs, screen
from inspector.cli.progress import progress_line
from inspector.cli.reporting import warn

if TYPE_CHECKING:
    from inspector.lessons.lesson import Lesson
    from inspector.lessons.progress import LessonProgress

_DECODE_SECONDS = 0.06


@click.command(short_help="Learn or teach how a prefix cache works.")
@click.argument("names", nargs=-1, metavar="[LESSON]...", shell_complete=completion.lessons)
@click.option("--list", "listing", is_flag=True, help="Print the lessons, with their numbers and minutes.")
@click.option("--plain", is_flag=True, help="Print the text and the results, for a pipe or a handout.")
@click.option("--worksheet", is_flag=True, help="Print the questions and their pictures. Needs no model.")
@click.option("--key", is_flag=True, help="Print the worksheet's answers, as measured now.")
@options.file_option("Options", "--html", "OUT.html", "Write slides of the screens, as one self-contained page.")
@options.settings("device")
@screen.theme_option
def demo(
    names: Sequence[str],
    listing: bool,
    plain: bool,
    worksheet: bool,
    key: bool,
    html: str | None,
    device: str,
    theme: str,
) -> None:
    """Learn or teach how a prefix cache works, on a real model.

    A LESSON is a name or a number. One leads on to the next, and several play in the order given. With none, it opens a
    menu, and the options that print or write take the whole course.

    \b
    Examples:
      prefix-inspect demo
      prefix-inspect demo 4
      prefix-inspect demo basics eviction --html slides.html
      prefix-inspect demo wrong-offset --plain > handout.txt
      prefix-inspect demo --worksheet > worksheet.txt
      prefix-inspect demo --key > key.txt
    """
    from inspector.lessons import paper
    from inspector.lessons.table import LESSONS, find_lesson, number_of

    chosen = [find_lesson(name) for name in dict.fromkeys(find_lesson(name).name for name in names)]
    lessons = chosen or list(LESSONS.values())
    if sum((listing, plain, worksheet, key, html is not None)) > 1:
        raise UserError("Pass only one of --list, --plain, --worksheet, --key and --html.")
    if not (listing or worksheet):
        require_torch("Without it, only --list and --worksheet work.")
    if listing:
        for lesson in lessons:
            click.echo(f"{lesson.name:<16}{number_of(lesson):>2}  {lesson.title:<48}{lesson.minutes:>2} min")
    elif worksheet:
        click.echo(paper.worksheet(lessons, lambda warning: warn([warning])))
    elif plain or key:
        click.echo(paper.answers(_run(lessons, device), is_key=key))
    elif html is not None:
        from inspector.tui.lesson_slides import slides

        outputs.check_outputs({"--html": html}, ())
        outputs.write(html, [slides(_run(lessons, device), theme)])
    else:
        screen.need_terminal(instead="pass --list, --plain, --worksheet or --html")
        _show(chosen, device, theme)


def _show(chosen: Sequence["Lesson"], device: str, theme: str) -> None:
    from inspector.lessons.course import Course, course_process
    from inspector.tui.lesson_apps import CourseApp

    with course_process() as process:
        course = Course(process, device, _DECODE_SECONDS)
        screen.run_app(CourseApp(course, chosen, theme))
    if course.failure:
        raise UserError(course.failure)


def _run(lessons: Sequence["Lesson"], device: str) -> list["LessonProgress"]:
    from inspector.lessons.course import Course, course_process

    with course_process() as process, progress_line() as tell:
        return list(Course(process, device, pace=0).run(lessons, tell))
