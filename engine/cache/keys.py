"""Chained block keys. A key names a block's tokens and everything before them."""

import sys
from array import array
from collections.abc import Iterable
from hashlib import blake2b

import msgpack

KEY_BYTES = 16
MAX_TOKEN_ID = 2**32 - 1
# Copying a hasher takes a third less time than making one.
_new_hasher = blake2b(digest_size=KEY_BYTES).copy


def root_key(model: str, adapter: str | None = None, salt: str | None = None) -> bytes:
    """The parent of block 0. Requests with no salt, or an empty one, share the public partition."""
    # msgpack states each length, so no two combinations encode alike; `person` keeps roots apart from blocks.
    partition = msgpack.packb([model, adapter or None, salt or None])
    return blake2b(partition, digest_size=KEY_BYTES, person=b"root").digest()


def pack(token_ids: Iterable[int]) -> bytes:
    """4 bytes each, little-endian."""
    tokens = array("I", token_ids)
    if sys.byteorder == "big":
        tokens.byteswap()
    return tokens.tobytes()


def unpack(packed: bytes) -> "array[int]":
    tokens = array("I", packed)
    if sys.byteorder == "big":
        tokens.byteswap()
    return tokens


def block_key(parent: bytes, packed: bytes) -> bytes:
    return blake2b(parent + packed, digest_size=KEY_BYTES).digest()


def blocks_for(num_tokens: int, block_size: int) -> int:
    """Blocks that hold this many tokens, the partial one included."""
    return -(-num_tokens // block_size)


def matchable_blocks(num_tokens: int, block_size: int) -> int:
    """The most blocks a prompt can hit. Its last token is always computed, to get logits."""
    return max(num_tokens - 1, 0) // block_size


class KeyChain:
    """A growing run of tokens, with the key of each full block."""

    __slots__ = ("block_size", "keys", "root", "token_ids")

    def __init__(self, root: bytes, block_size: int, token_ids: Iterable[int] = ()) -> None:
        self.root = root
        self.block_size = block_size
        self.token_ids = array("I")
        self.keys: list[bytes] = []
        if token_ids:
            self.extend(token_ids)

    def extend(self, token_ids: Iterable[int]) -> None:
        tokens, keys, size = self.token_ids, self.keys, self.block_size
        tokens.extend(token_ids)
        key = keys[-1] if keys else self.root
        packed, step = pack(tokens[len(keys) * size :]), 4 * size
        for start in range(0, len(packed) - step + 1, step):
            # `block_key`, written out: this loop runs for every block of every prompt.
            hasher = _new_hasher()
            hasher.update(key + packed[start : start + step])
            keys.append(key := hasher.digest())

    def block_tokens(self, position: int) -> bytes:
        start = position * self.block_size
        return pack(self.token_ids[start : start + self.block_size])
