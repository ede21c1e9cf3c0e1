"""The ways in which a whole log, or one file of it, is refused."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from engine.errors import RequestError, UserError

# How the reason begins for a call that the proxy saw refused. It is listed as skipped, but is no bad record.
UNSERVED = "It reached no cache."
# A route of an API, such as /v1/messages or /embeddings, is no file's path.
_START_OF_PATH = r"(?:~\w*|\.\.?|/(?!v\d+/|api/)[^\s/]+|[\w.-]+(?=/[^\s/]+/))(?=/)"
# Up to the next space, less the punctuation of the sentence.
_REST_OF_PATH = r"""(?:/\S*?)?(?=[.,:;)'"…]*(?:\s|$))"""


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


def is_path(model: str) -> bool:
    """As opposed to a name on the hub, which has one slash at most."""
    return model.startswith(("/", "~", ".")) or model.count("/") > 1 or os.path.lexists(model)


def without_paths(message: str, given: Iterable[str | None] = ()) -> str:
    """For our own messages and those of libraries. The paths that were `given` may be relative, or hold spaces."""
    forms = {form for path in given if path for form in (path, os.path.normpath(path), os.path.realpath(path))}
    known = [re.escape(form) for form in sorted(forms, key=len, reverse=True) if form.strip("./-")]
    return re.sub(rf"(?<![\w/.:~-])(?:{'|'.join([*known, _START_OF_PATH])}){_REST_OF_PATH}", "[path]", message)


@contextmanager
def redacting(redact: bool, paths: Iterable[str | None]) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        if not redact or (isinstance(error, OSError) and not error.filename):
            raise
        message = error.redacted if isinstance(error, QuotingError) else str(error)
        raise UserError(without_paths(message, paths)) from None
