"""The block pool for other programs: token ids in, cached tokens out."""

from array import array
from collections.abc import Iterable
from typing import Self

from engine.cache.keys import MAX_TOKEN_ID, KeyChain, root_key
from engine.cache.pool import BlockPool, BlockTable
from engine.defaults import DEFAULT_BLOCK_SIZE
from engine.errors import RequestError, checked_count


class Lease:
    """The blocks of one running request, which cannot be evicted until it is released. From `acquire`."""

    def __init__(self, pool: BlockPool, table: BlockTable, cached_tokens: int) -> None:
        self.cached_tokens = cached_tokens
        self._pool, self._table = pool, table

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def blocks(self) -> tuple[int, ...]:
        """In position order. Empty once released."""
        return tuple(self._table.blocks)

    def extend(self, token_ids: Iterable[int]) -> None:
        """Add generated tokens. A server stores all of a reply's but the last."""
        ids, table = checked_ids(token_ids), self._table
        if not table.blocks:
            raise RequestError("The lease has been released.")
        total = len(table.chain.token_ids) + len(ids)
        if not self._pool.has_room(total, table.blocks):
            raise _no_room(total, self._pool)
        table.chain.extend(ids)
        self._pool.grow(table, total)

    def release(self) -> None:
        """Its full blocks stay cached. A second call does nothing."""
        self._pool.release(self._table)


class PrefixCache:
    """Refcounted blocks under vLLM's rules, with no model. `num_blocks` counts usable blocks; None never evicts."""

    def __init__(self, *, block_size: int = DEFAULT_BLOCK_SIZE, num_blocks: int | None = None) -> None:
        limit = None if num_blocks is None else checked_count("num_blocks", num_blocks)
        self._pool = BlockPool(checked_count("block_size", block_size), limit)

    @property
    def evictions(self) -> int:
        return self._pool.evictions

    def lookup(self, token_ids: Iterable[int], *, salt: str | None = None) -> int:
        """The tokens that this prompt would hit now. Changes nothing."""
        chain = self._chain(token_ids, salt)
        return len(self._pool.match(chain, len(chain.token_ids))) * self._pool.block_size

    def acquire(self, token_ids: Iterable[int], *, salt: str | None = None) -> Lease:
        """Hit what is cached of a prompt, and store the rest. Without room, raises RequestError and changes nothing."""
        pool, chain = self._pool, self._chain(token_ids, salt)
        if not (length := len(chain.token_ids)):
            raise RequestError("The prompt is empty.")
        hit = pool.match(chain, length)
        if not pool.has_room(length, hit, hit=True):
            raise _no_room(length, pool)
        table = pool.acquire(0, chain, hit)
        pool.grow(table, length)
        return Lease(pool, table, len(hit) * pool.block_size)

    def refcounts(self) -> dict[int, int]:
        """Of the blocks that are held."""
        return self._pool.refcounts()

    def eviction_order(self) -> list[int]:
        """The cached blocks that nobody holds, next to go first."""
        return self._pool.eviction_order()

    def clear(self) -> None:
        """Forget every key. Leases keep their blocks, but nothing can hit them."""
        self._pool.clear()

    def _chain(self, token_ids: Iterable[int], salt: str | None) -> KeyChain:
        return KeyChain(root_key("", salt=checked_salt(salt)), self._pool.block_size, checked_ids(token_ids))


def checked_salt(salt: object) -> str | None:
    if salt is not None and not isinstance(salt, str):
        raise RequestError(f"A salt is a string, not {type(salt).__name__}.")
    return salt and salt.encode(errors="backslashreplace").decode()


def checked_ids(token_ids: Iterable[int]) -> "array[int]":
    if isinstance(token_ids, str | bytes):
        raise RequestError("These are not token ids. Tokenize the text first.")
    try:
        return array("I", iter(token_ids))
    except (TypeError, OverflowError) as error:
        raise RequestError(f"Token ids are whole numbers from 0 to {MAX_TOKEN_ID}: {error}.") from error


def _no_room(num_tokens: int, pool: BlockPool) -> RequestError:
    return RequestError(
        f"There is no room for {num_tokens:,} tokens: the cache has {pool.num_blocks:,} blocks of {pool.block_size}, "
        f"and {len(pool.refcounts()):,} are held. Release a lease, or raise num_blocks."
    )
