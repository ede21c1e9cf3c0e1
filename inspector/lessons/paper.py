"""A lesson on paper: a worksheet of its questions, the key to them, or a handout that has both."""

import textwrap
from collections.abc import Callable, Iterable

from engine.errors import UserError
from inspector.lessons.drawing import plain_lines, table_lines
from inspector.lessons.lab import rehearse
from inspector.lessons.lesson import Lesson
from inspector.lessons.progress import LessonProgress
from inspector.lessons.table import heading
from inspector.prompts.encoder import Encoder, TextOptions

_WIDTH = 100
_INDENT = " " * 5
_INNER_WIDTH = _WIDTH - len(_INDENT)
_ANSWER_LINE = "   " + "_" * (_WIDTH - 3)


def worksheet(lessons: Iterable[Lesson], warn: Callable[[str], None]) -> str:
    encoder, parts = Encoder(TextOptions()), ["Cover the later steps as you go: a picture can show an earlier answer."]
    try:
        encoder.load()
    except UserError as error:
        warn(f"The worksheet has no pictures, as they need the tokenizer. {error}")
    for lesson in lessons:
        parts.append(_underlined(heading(lesson)))
        results = rehearse(lesson, encoder) if encoder.loaded else []
        for at, step in enumerate(lesson.steps):
            parts.append(_paragraph(step.text, f"{at + 1}. "))
            if results:
                parts.append(_indented(plain_lines(results[at].question_picture, _INNER_WIDTH)))
            parts += [_paragraph(f"Predict: {step.question}"), _ANSWER_LINE]
    return "\n\n".join(parts)


def answers(taught: Iterable[LessonProgress], *, is_key: bool) -> str:
    """A handout; or the worksheet's key, which leaves out the text before each question."""
    parts = []
    for progress in taught:
        parts.append(_underlined(heading(progress.lesson) + (" (answer key)" if is_key else "")))
        for number, (step, result) in enumerate(zip(progress.lesson.steps, progress.results, strict=True), 1):
            if is_key:
                parts.append(_paragraph(step.question, f"{number}. "))
            else:
                parts += [_paragraph(step.text, f"{number}. "), _paragraph(f"Predict: {step.question}")]
            drawn = plain_lines(result.picture, _INNER_WIDTH), table_lines(result.table, _INNER_WIDTH)
            parts += [*map(_indented, filter(None, drawn)), _paragraph(result.text)]
        parts.append(progress.provenance)
    return "\n\n".join(parts)


def _indented(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), _INDENT)


def _underlined(title: str) -> str:
    return f"{title}\n{'=' * len(title)}"


def _paragraph(text: str, first: str = "   ") -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent="   ")
