"""What the forwarding process tells its parent. No header is among it, so no credential is."""

from enum import Enum, auto

from msgspec import Struct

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


class CacheReset(Struct, array_like=True, tag=True):
    """The server has agreed to clear its cache."""


Message = RequestSeen | RequestAccepted | ResponseSeen | RequestNotSeen | CacheReset
