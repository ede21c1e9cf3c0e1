"""Every lesson, in the order to teach them."""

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


def heading(lesson: Lesson) -> str:
    return f"Lesson {list(LESSONS).index(lesson.name)}: {lesson.title}"


def lesson_after(lesson: Lesson) -> Lesson | None:
    later = list(LESSONS.values())[list(LESSONS).index(lesson.name) + 1 :]
    return later[0] if later else None
