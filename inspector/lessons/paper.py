"""A lesson on paper: a worksheet of its questions, the key to them, or a handout that has both."""

import textwrap
from collections.abc import Iterator, Sequence

from inspector.lessons.drawing import plain_lines
from inspector.lessons.layout import table_lines
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.picture import Picture
from inspector.lessons.table import heading

_WIDTH = 100
_INDENT = " " * 5
_ANSWER_LINE = "   " + "_" * (_WIDTH - 3)


def worksheet(lesson: Lesson, results: Sequence[Result]) -> Iterator[str]:
    """Like `answer_key` and `handout`, it yields paragraphs."""
    yield _underlined(heading(lesson))
    for number, (step, result) in enumerate(zip(lesson.steps, results, strict=True), 1):
        yield from (_paragraph(step.text, f"{number}. "), _picture(result.question_picture))
        yield from (_paragraph(f"Predict: {step.question}"), _ANSWER_LINE)


def answer_key(lesson: Lesson, results: Sequence[Result]) -> Iterator[str]:
    yield _underlined(f"{heading(lesson)} (answer key)")
    for number, (step, result) in enumerate(zip(lesson.steps, results, strict=True), 1):
        yield _paragraph(step.question, f"{number}. ")
        yield from _answer(result)


def handout(lesson: Lesson, results: Sequence[Result]) -> Iterator[str]:
    yield _underlined(heading(lesson))
    for number, (step, result) in enumerate(zip(lesson.steps, results, strict=True), 1):
        yield from (_paragraph(step.text, f"{number}. "), _paragraph(f"Predict: {step.question}"))
        yield from _answer(result)


def _answer(result: Result) -> Iterator[str]:
    yield _picture(result.picture)
    if result.table:
        yield textwrap.indent("\n".join(table_lines(result.table, _WIDTH - len(_INDENT))), _INDENT)
    yield _paragraph(result.text)


def _picture(picture: Picture) -> str:
    return textwrap.indent("\n".join(plain_lines(picture, _WIDTH - len(_INDENT))), _INDENT)


def _underlined(title: str) -> str:
    return f"{title}\n{'=' * len(title)}"


def _paragraph(text: str, first: str = "   ") -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent="   ")
