"""`--since`: which files and calls are too early."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from io import BytesIO
from pathlib import Path

from msgspec.structs import replace

from engine.errors import UserError
from inspector.logs.request import Caveat, Missing, Request
from inspector.logs.times import date_of

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_UNDATED = Caveat("No date, so --since cannot leave these out.", estimate=False)


def parse_since(when: object) -> float:
    """In Unix seconds. A time with no zone is the user's own."""
    text = str(when).strip()
    if age := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smhdw])", text):
        return max(time.time() - float(age[1]) * _SECONDS[age[2]], 0)
    try:
        return max(datetime.fromisoformat(text).astimezone(UTC).timestamp(), 0)
    except (ValueError, OverflowError):
        raise UserError(
            f"--since takes an age such as 7d, 12h or 90m, or a date or time such as 2026-03-01T09:00, not {text!r}."
        ) from None


@dataclass(slots=True)
class Since:
    """It counts what it leaves out, for the report."""

    seconds: float
    files: int = 0
    calls_by_file: Counter[str] = field(default_factory=Counter)
    # By conversation, its last call that is left out. The first that counts may have lost what that one cached.
    last_calls: dict[tuple[str | None, str | None], Request] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{datetime.fromtimestamp(self.seconds, UTC):%Y-%m-%d %H:%M} UTC"

    def keeps_file(self, file: str | BytesIO) -> bool:
        if isinstance(file, BytesIO):
            return True
        try:
            # SQLite writes to the second file, and only now and then to the first.
            changed = [path.stat().st_mtime for path in (Path(file), Path(f"{file}-wal")) if path.is_file()]
        except OSError:
            # Opening it gives the message.
            return True
        if changed and max(changed) < self.seconds:
            self.files += 1
            return False
        return True

    def later(self, requests: Sequence[Request]) -> Iterator[Request]:
        for request in requests:
            if not (date := date_of(request)):
                yield replace(request, caveats=(*request.caveats, _UNDATED))
            elif date.timestamp() >= self.seconds:
                yield request
            else:
                self.calls_by_file[request.place.file] += 1
                if request.session and request.reported_cached_tokens is not None:
                    self.last_calls[request.session, request.thread] = replace(request, prompt=Missing(), output=None)
