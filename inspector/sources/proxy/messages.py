"""What the forwarding process tells its parent. No header is among it, so no credential is."""

from msgspec import Struct

HUNG_UP = "The client hung up."
STOPPED = "The proxy stopped."


class RequestSeen(Struct, array_like=True, tag=True):
    exchange: int
    time: float
    path: str
    encoding: str
    body: bytes


class ResponseSeen(Struct, array_like=True, tag=True):
    exchange: int
    # 0 where none came.
    status: int
    encoding: str
    body: bytes
    # Until the first bytes of a streamed reply.
    ttft_ms: float | None
    # Why the reply is not whole, if it is not.
    broken: str | None


class RequestNotSeen(Struct, array_like=True, tag=True):
    """A request was passed on, but is not inspected."""

    reason: str


Message = RequestSeen | ResponseSeen | RequestNotSeen
