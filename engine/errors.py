"""Errors whose message is meant for the user: it names the cause and the way out."""


class UserError(Exception):
    """Unusable input or environment. Shown as a message, never as a traceback."""


class RequestError(UserError):
    """One request cannot be served. The others go on."""


def first_line(error: BaseException) -> str:
    """A library's error, cut to fit in one of our messages."""
    lines = str(error).strip().splitlines()
    return (" ".join(lines) if lines[0].rstrip().endswith(":") else lines[0])[:300] if lines else type(error).__name__
