"""Every lesson, in the order to teach them."""

from engine.errors import UserError
from inspector.lessons.lesson import Lesson
from inspector.lessons.topics import (
    basics,
    breakpoints,
    chained_hash,
    eviction,
    hybrid,
    radix,
    refcounts,
    sampling,
    shared_prefix,
    tenants,
    unchained,
    variable_first,
    wrong_offset,
)

_IN_ORDER = (
    basics,
    shared_prefix,
    chained_hash,
    refcounts,
    eviction,
    variable_first,
    wrong_offset,
    unchained,
    sampling,
    tenants,
    radix,
    breakpoints,
    hybrid,
)

LESSONS: dict[str, Lesson] = {topic.lesson.name: topic.lesson for topic in _IN_ORDER}


def number_of(lesson: Lesson) -> int:
    return list(LESSONS).index(lesson.name)


def heading(lesson: Lesson) -> str:
    return f"Lesson {number_of(lesson)}: {lesson.title}"


def find_lesson(name_or_number: str) -> Lesson:
    for lesson in LESSONS.values():
        if name_or_number in (lesson.name, str(number_of(lesson))):
            return lesson
    raise UserError(
        f"There is no lesson {name_or_number!r}. Choose from {', '.join(LESSONS)}, or 0 to {len(LESSONS) - 1}."
    )
