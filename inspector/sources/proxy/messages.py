"""What the forwarding process tells its parent. No header is among it, so no credential is."""

import re
from enum import Enum, auto
from urllib.parse import urlsplit

from msgspec import Struct

from inspector.logs.formats import providers

_MODEL_CALLS = (
    "/completions",
    "/responses",
    "/messages",
    "/generate",
    "/api/chat",
    ":generateContent",
    ":streamGenerateContent",
    "/converse",
    "/converse-stream",
    "/invoke",
    "/invoke-with-response-stream",
    ":rawPredict",
    ":streamRawPredict",
)
# What a gateway puts before an API's own path may be a secret.
_API_PATH = re.compile(r"/(v\d\w*|models?|deployments|api)/.*|(/chat)?/[^/]*$")


def logged_url(url: str) -> str:
    parts = urlsplit(url)
    host, path = f"{parts.scheme}://{parts.hostname}", _API_PATH.search(parts.path.rstrip("/"))
    # A provider's host tells whose rules apply, even to a model with a made-up name.
    return (host if providers.of_request({"url": f"{host}/"}) else "") + (path[0] if path else "")


def is_model_call(path: str) -> bool:
    """For a POST."""
    return path.rstrip("/").endswith(_MODEL_CALLS)


class Ending(Enum):
    WHOLE = auto()
    CLIENT_HUNG_UP = auto()
    PROXY_STOPPED = auto()
    UPSTREAM_FAILED = auto()


class RequestSeen(Struct, array_like=True, tag=True):
    exchange: int
    time: float
    path: str
    encoding: str
    body: bytes


class RequestAccepted(Struct, array_like=True, tag=True):
    """The server has streamed the first bytes of a reply."""

    exchange: int
    ttft_ms: float


class ResponseSeen(Struct, array_like=True, tag=True):
    exchange: int
    # When it ended.
    time: float
    # 0 where none came.
    status: int
    encoding: str
    body: bytes
    # Until the first bytes of a streamed reply.
    ttft_ms: float | None
    ending: Ending
    # What the upstream did, if it failed.
    failure: str = ""


class RequestNotSeen(Struct, array_like=True, tag=True):
    """A request was passed on, but is not inspected."""

    reason: str


class Notice(Struct, array_like=True, tag=True):
    """A warning for the user."""

    text: str


class CacheReset(Struct, array_like=True, tag=True):
    """The server has agreed to clear its cache."""


Message = RequestSeen | RequestAccepted | ResponseSeen | RequestNotSeen | Notice | CacheReset
