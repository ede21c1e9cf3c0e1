"""The ways in which a whole log, or one file of it, is refused."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from engine.errors import RequestError, UserError


class UnknownShape(RequestError):
    """A record in which no prompt was found, as opposed to a request with a fault."""


class NotServed(RequestError):
    """A call that was answered with an error. It is neither cached nor billed, and is no bad record."""


class NotALog(UserError):
    """Among the files of a folder, such a file is passed over."""


class FixedCopy(NotALog):
    """What `--write-fixed` made of a log is no more traffic, so beside another log it is passed over."""


class QuotingError(UserError):
    """Its message may hold prompt text."""

    def __init__(self, message: str, redacted: str) -> None:
        super().__init__(message)
        self.redacted = redacted


class NoPromptColumn(QuotingError, NotALog):
    pass


def without_quotes(reason: str) -> str:
    """The reason for skipping a record may quote it, after a colon or a quote."""
    return re.split(r"[:;'\"]", reason)[0].rstrip()


@contextmanager
def redacting(redact: bool) -> Iterator[None]:
    try:
        yield
    except QuotingError as error:
        if redact:
            raise UserError(error.redacted) from None
        raise
