"""The KV events of vLLM and SGLang, in their array and map encodings."""

from dataclasses import dataclass
from typing import Any

import msgpack
import msgspec
from msgspec import Struct

from engine.cache.keys import pack
from inspector.sources.attach.address import PublishedBy

Hash = int | bytes | str
# The rank, tier and group of one cache.
PoolId = tuple[int, str, int]

MAIN_TIER = "GPU"
# The fields of an array, in order. Later releases only add to its end.
_ARRAYS = {
    "BlockStored": (
        *("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"),
        *("lora_name", "extra_keys", "group_idx", "kv_cache_spec_kind", "kv_cache_spec_sliding_window"),
    ),
    "BlockRemoved": ("block_hashes", "medium", "group_idx"),
    "AllBlocksCleared": (),
}


class _Fields(msgspec.Struct):
    block_hashes: list[Any]
    parent_block_hash: Any = None
    token_ids: list[Any] = []
    block_size: int = 0
    lora_id: int | None = None
    lora_name: str | None = None
    medium: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    cache_salt: str | None = None
    kv_cache_spec_kind: Any = None
    kv_cache_spec_sliding_window: Any = None


@dataclass(slots=True)
class StoreEvent:
    pool: PoolId
    hashes: list[Hash]
    parent: Hash | None
    block_size: int
    # Each block's packed ids. None where they cannot be told apart, as in a sliding-window group.
    tokens: list[bytes] | None
    # What else entered each block's hash, such as an image's id.
    extras: list[bytes]
    adapter: str | None
    salt: str | None
    # What its group of layers keeps, as `--kv-groups` writes it, if the server says.
    keeps: str | None = None
    # How many events were joined to make it.
    pieces: int = 1


class RemoveEvent(Struct, frozen=True):
    pool: PoolId
    hashes: list[Hash]


class ClearEvent(Struct, frozen=True):
    rank: int


BlockEvent = StoreEvent | RemoveEvent


class EventBatch(Struct, frozen=True):
    time: float
    events: list[BlockEvent | ClearEvent]
    # None unless something in it could only have come from one kind of server.
    server: PublishedBy | None


def decode(payload: bytes) -> EventBatch:
    """Raises ValueError. Unknown tags and fields are passed over."""
    try:
        time, listed, *more = msgpack.unpackb(payload, strict_map_key=False)
        rank = msgspec.convert(more[0] if more else 0, int | None) or 0
        known = [fields for fields in map(_named, msgspec.convert(listed, list[Any])) if fields]
        if not 0 <= time < 1e11:
            raise ValueError("Its time is not a Unix time.")
        events = [_event(fields, rank) for fields in known]
        return EventBatch(float(time), events, next(filter(None, map(_server, known)), None))
    except (TypeError, KeyError, IndexError, OverflowError, msgpack.UnpackException, msgspec.ValidationError) as error:
        raise ValueError(f"Not a batch of KV events: {error}") from error


def _named(event: Any) -> dict[str, Any] | None:
    if isinstance(event, dict):
        return event if event["type"] in _ARRAYS else None
    if not isinstance(event, list) or not isinstance(event[0], str):
        raise TypeError("an event has no tag")
    return {"type": event[0], **dict(zip(_ARRAYS[event[0]], event[1:], strict=False))} if event[0] in _ARRAYS else None


def _event(given: dict[str, Any], rank: int) -> BlockEvent | ClearEvent:
    if given["type"] == "AllBlocksCleared":
        return ClearEvent(rank)
    fields = msgspec.convert({key: value for key, value in given.items() if isinstance(key, str)}, _Fields)
    hashes, size = fields.block_hashes, fields.block_size
    if not set(map(type, hashes)) <= {int, bytes, str} or not isinstance(fields.parent_block_hash, Hash | None):
        raise TypeError("a hash is neither a number nor bytes")
    pool = (rank, fields.medium or MAIN_TIER, fields.group_idx or 0)
    if given["type"] == "BlockRemoved":
        return RemoveEvent(pool, hashes)
    ids = fields.token_ids
    if ids and isinstance(ids[0], list):
        # Under EAGLE, SGLang sends each token with the next.
        ids = [pair[0] for pair in ids]
    packed, step = pack(ids), 4 * size
    whole = size > 0 and len(ids) == len(hashes) * size
    tokens = [packed[at : at + step] for at in range(0, len(packed), step)] if whole else None
    adapter = fields.lora_name or (None if fields.lora_id is None else f"LoRA {fields.lora_id}")
    keys = [_without_adapter(keys or [], fields.lora_name) for keys in fields.extra_keys or ()]
    # The keys have no labels. In a first block's keys, the text that is not the adapter's name is the salt.
    texts = [key for key in keys[0] if isinstance(key, str)] if keys and fields.parent_block_hash is None else []
    salt = fields.cache_salt or next(reversed(texts), None)
    extras = [
        repr(rest).encode() if (rest := [key for key in block_keys if key != salt]) else b"" for block_keys in keys
    ]
    extras = (extras + [b""] * len(hashes))[: len(hashes)]
    return StoreEvent(pool, hashes, fields.parent_block_hash, size, tokens, extras, adapter, salt, _keeps(fields))


def _keeps(fields: _Fields) -> str | None:
    kind, window = fields.kv_cache_spec_kind, fields.kv_cache_spec_sliding_window
    if kind in ("full_attention", "mla_attention"):
        return "full"
    if kind == "mamba":
        return "mamba"
    return f"window:{window}" if isinstance(window, int) and 1 < window < 2**31 else None


def _without_adapter(keys: list[Any], name: str | None) -> list[Any]:
    first = keys[0] if keys else None
    return keys[1:] if name and (first == name or (isinstance(first, list) and name in first)) else keys


def _server(fields: dict[str, Any]) -> PublishedBy | None:
    """vLLM's hashes are unsigned or bytes, and SGLang's are signed."""
    hashes = fields.get("block_hashes") or ()
    if (
        "cache_salt" in fields
        or fields.get("medium") == "CPU_PINNED"
        or any(isinstance(value, int) and value < 0 for value in hashes)
    ):
        return PublishedBy.SGLANG
    if "group_idx" in fields or any(not isinstance(value, int) or value >= 2**63 for value in hashes):
        return PublishedBy.VLLM
    return None
