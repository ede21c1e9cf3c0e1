"""The block pool for other programs: token ids in, cached tokens out."""

from array import array
from collections.abc import Iterable
from typing import Self

from engine.cache.keys import MAX_TOKEN_ID, KeyChain, root_key
from engine.cache.pool import BlockPool
from engine.cache.spec import CacheSpec
from engine.defaults import DEFAULT_BLOCK_SIZE
from engine.errors import RequestError, checked_count
from engine.scheduler import Scheduler
from engine.sequence import Sequence


class Lease:
    """The blocks of one running request, which cannot be evicted until it is released. From `acquire`."""

    def __init__(self, scheduler: Scheduler[Sequence], sequence: Sequence) -> None:
        self.cached_tokens = sequence.cached_tokens
        self._scheduler, self._sequence = scheduler, sequence

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def blocks(self) -> tuple[int, ...]:
        """In position order. Empty once released."""
        return tuple(self._sequence.table.blocks if self._sequence.table else ())

    def extend(self, token_ids: Iterable[int]) -> None:
        """Add generated tokens. A server stores all of a reply's but the last."""
        ids, sequence, cache = checked_ids(token_ids), self._sequence, self._scheduler.cache
        if sequence.table is None:
            raise RequestError("The lease has been released.")
        if not cache.has_room(sequence.table, sequence.num_tokens + len(ids)):
            raise _no_room(sequence.num_tokens + len(ids), self._scheduler)
        sequence.extend(ids)
        self._scheduler.advance(sequence, sequence.num_tokens)

    def release(self) -> None:
        """Its full blocks stay cached. A second call does nothing."""
        self._scheduler.remove(self._sequence)


class PrefixCache:
    """Refcounted blocks under vLLM's rules, with no model. `num_blocks` counts usable blocks; None never evicts."""

    def __init__(self, *, block_size: int = DEFAULT_BLOCK_SIZE, num_blocks: int | None = None) -> None:
        limit = None if num_blocks is None else checked_count("num_blocks", num_blocks)
        self._pool = BlockPool(CacheSpec(checked_count("block_size", block_size), limit))
        self._scheduler = Scheduler[Sequence](self._pool)

    @property
    def evictions(self) -> int:
        return self._pool.evictions

    def lookup(self, token_ids: Iterable[int], *, salt: str | None = None) -> int:
        """The tokens that this prompt would hit now. Changes nothing."""
        chain = self._chain(token_ids, salt)
        return self._pool.lookup(Sequence(0, chain, len(chain.token_ids))).num_keyed * chain.block_size

    def acquire(self, token_ids: Iterable[int], *, salt: str | None = None) -> Lease:
        """Hit what is cached of a prompt, and store the rest. Without room, raises RequestError and changes nothing."""
        chain = self._chain(token_ids, salt)
        sequence = Sequence(0, chain, len(chain.token_ids))
        if not sequence.num_tokens:
            raise RequestError("The prompt is empty.")
        if not self._scheduler.admit(sequence):
            raise _no_room(sequence.num_tokens, self._scheduler)
        return Lease(self._scheduler, sequence)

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
        return KeyChain(root_key("", salt=checked_salt(salt)), self._pool.spec.block_size, checked_ids(token_ids))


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


def _no_room(num_tokens: int, scheduler: Scheduler[Sequence]) -> RequestError:
    spec = scheduler.cache.spec
    held = {block for sequence in scheduler.running if sequence.table for block in sequence.table.blocks}
    return RequestError(
        f"There is no room for {num_tokens:,} tokens: the cache has {spec.num_blocks:,} blocks of {spec.block_size}, "
        f"and {len(held):,} are held. Release a lease, or raise num_blocks."
    )
