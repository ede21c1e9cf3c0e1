"""Request times, and the order that they give."""

import math
import re
from array import array
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import accumulate

from msgspec.structs import replace

from inspector.logs.request import Caveat, Request
from inspector.runtime.spool import ranks_of

UNREADABLE = Caveat(
    "The time is neither a number nor ISO 8601 (a date such as 01/02/2026 is ambiguous), so these keep their "
    "place in the file.",
    estimate=False,
)
_ABSENT = Caveat("No time, though other requests have one, so these keep their place in the file.", estimate=False)

_DAYS = Caveat(
    "The times look like a spreadsheet's date numbers, and are read as days. If they are seconds, count them from 0.",
    estimate=False,
)
_DAYS_IN_1970, _DAYS_IN_2015, _DAYS_IN_2050 = 25_569, 42_005, 54_789

# 1973 in each unit. No log is older, and no relative time is as large.
_UNITS = ((1e17, 1e9), (1e14, 1e6), (1e11, 1e3))
# Earlier than this, in 2001, a time is taken to count from the log's own start.
_FIRST_DATE = 1e9


def seconds(value: object) -> float | None:
    if (type(value) is float or type(value) is int) and 0 <= value < _UNITS[-1][0]:
        return float(value)
    if isinstance(value, str):
        text = value.strip().strip('"')
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)?([eE]\+?[0-9]+)?", text):
            return _from_date(text)
        value = float(text)
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e20:
        return None
    for least, per_second in _UNITS:
        if value >= least:
            return value / per_second
    return float(value)


def span(milliseconds: object) -> float | None:
    """A length of time, in seconds."""
    try:
        value = float(milliseconds) if isinstance(milliseconds, str | int | float) else math.nan
    except (ValueError, OverflowError):
        return None
    return value / 1000 if 0 <= value < math.inf else None


def _from_date(text: str) -> float | None:
    text = (re.sub(r"^(\d{4})/(\d\d)/", r"\1-\2-", text) if "/" in text else text).replace(" UTC", "Z")
    for parse in (datetime.fromisoformat, _from_http_date):
        try:
            moment = parse(text)
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        except (ValueError, OverflowError):
            pass
    return None


def _from_http_date(text: str) -> datetime:
    from email.utils import parsedate_to_datetime

    return parsedate_to_datetime(text)


def between(start: object, end: object) -> float | None:
    """The milliseconds from one logged time to another."""
    first, last = seconds(start), seconds(end)
    return None if first is None or last is None else round((last - first) * 1000, 3)


def is_relative(time: float) -> bool:
    return time < _FIRST_DATE


def are_days(times: Iterable[float]) -> bool:
    """A spreadsheet that loses a column's format saves its dates as days since 1899. These are one table's times."""
    return all(_DAYS_IN_2015 <= time < _DAYS_IN_2050 for time in times if not math.isnan(time))


def from_days(request: Request) -> Request:
    if request.time is None:
        return request
    return replace(request, time=round((request.time - _DAYS_IN_1970) * 86_400, 3), caveats=(*request.caveats, _DAYS))


def date_of(request: Request) -> datetime | None:
    return datetime.fromtimestamp(request.time, UTC) if request.time and _FIRST_DATE <= request.time < 1e11 else None


def order_keys(times: Iterable[float]) -> "array[float]":
    """A request without a time, which is NaN here, stays after the request before it."""
    return array("d", accumulate(times, lambda last, time: last if math.isnan(time) else time, initial=-math.inf))[1:]


def time_ranks(indexes: Sequence[int], times: Sequence[float]) -> "array[int]":
    """Each request's place in the order of time. Equal and absent times go by the requests' numbers."""
    by_index = array("q", sorted(range(len(indexes)), key=indexes.__getitem__))
    ranks = ranks_of(order_keys(times[at] for at in by_index))
    return array("q", (ranks[place] for place in ranks_of(indexes)))


def noted_if_untimed(request: Request) -> Request:
    """For a log in which others have a time."""
    is_noted = request.time is not None or UNREADABLE in request.caveats or _ABSENT in request.caveats
    return request if is_noted else replace(request, caveats=(*request.caveats, _ABSENT))
