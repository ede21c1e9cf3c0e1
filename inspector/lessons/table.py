"""Every lesson, in the order to teach them."""

from inspector.lessons.lesson import Lesson
from inspector.lessons.topics import (
    chained_hash,
    eviction,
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
)

LESSONS: dict[str, Lesson] = {topic.lesson.name: topic.lesson for topic in _IN_ORDER}
