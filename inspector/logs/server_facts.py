"""What a server said of itself. The proxy keeps it in its log, so that the log needs no options."""

from functools import lru_cache
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

# The key that holds it in a proxy's log. Every line has it, so that any piece of the log stands alone.
SERVER = "server"

_Count = Annotated[int, Meta(ge=1, le=2**31)]
# It becomes a path and a helper process's argument, which take neither a NUL nor half a character.
_ModelName = Annotated[str, Meta(pattern=r"^[^\x00\ud800-\udfff]*$")]


class ServerFacts(Struct, frozen=True, omit_defaults=True):
    """None is unknown. All but the last three are named as the options are."""

    cache: str | None = None
    model: _ModelName | None = None
    block_size: _Count | None = None
    num_blocks: _Count | None = None
    kv_cache_dtype: str | None = None
    offload_blocks: _Count | None = None
    offload_chunk: _Count | None = None
    offload_disk: bool = False
    slots: _Count | None = None
    ctx_size: _Count | None = None
    template_text: str | None = None
    caching_off: bool = False
    # The address that the proxy passed to, with no secret in it. Logs of different upstreams are of different replicas.
    upstream: str | None = None


@lru_cache(maxsize=256)
def settings_of(facts: ServerFacts) -> ServerFacts | None:
    """Without the address. Equal ones become one object, as every request has them. None if the server told none."""
    return replace(facts, upstream=None) if facts.cache else None


def facts_in(logged: object) -> ServerFacts | None:
    """None if there are none, or they are damaged."""
    try:
        return msgspec.convert(logged, ServerFacts | None, strict=False)
    except (msgspec.ValidationError, UnicodeEncodeError):
        return None
