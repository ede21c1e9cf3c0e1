"""Where one cache's events are, and what is known of it before they come."""

import ipaddress
import re
from enum import StrEnum

from msgspec import Struct

from engine.errors import UserError


class PublishedBy(StrEnum):
    # Also the `publisher` that `serve` lists.
    OURS = "prefix-inspect"
    VLLM = "vLLM"
    SGLANG = "SGLang"


class TierSize(Struct, frozen=True):
    """Of an offload tier in CPU memory, in tokens. 0 is unknown."""

    tokens: int = 0
    chunk: int = 0


class Address(Struct, frozen=True):
    endpoint: str
    # True, False, or None for a bind that gives way to a connect if the server has the port.
    bind: bool | None = False
    replay: str | None = None
    # Known only for an endpoint that the server itself has listed.
    kind: PublishedBy | None = None
    block_size: int = 0
    num_blocks: int = 0
    tier: TierSize = TierSize()
    # The server whose metrics count this cache's hits, and its rank there.
    server: str | None = None
    rank: int | None = None
    # The tokenizer, where our own server on this machine has named it.
    model: str | None = None


def zmq_endpoint(given: str) -> str:
    endpoint = f"tcp://{given}" if re.fullmatch(r"[\w.*-]+:\d+|\[[\w:]+\]:\d+", given) else given
    if not re.fullmatch(r"tcp://\S+:\d{1,5}|ipc://.+", endpoint):
        raise UserError(f"'{given}' is no endpoint. Pass tcp://HOST:PORT, ipc://PATH, or the server's http:// address.")
    return endpoint


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
