"""Caches that are wrong on purpose. Nothing but a lesson imports this."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from engine.cache.keys import KeyChain, block_key
from engine.commands import Submit
from engine.core import Engine

if TYPE_CHECKING:
    from engine.model.runner import ModelRunner


class _UnchainedKeys(KeyChain):
    """A key is made from its block's tokens, and from nothing before them."""

    def extend(self, token_ids: Iterable[int]) -> None:
        self.token_ids.extend(token_ids)
        full = len(self.token_ids) // self.block_size
        self.keys += (block_key(self.root, self.block_tokens(at)) for at in range(len(self.keys), full))


class BreakableEngine(Engine):
    _unchained = False

    def chain_of(self, request: Submit) -> KeyChain:
        chain = super().chain_of(request)
        return _UnchainedKeys(chain.root, chain.block_size, request.token_ids) if self._unchained else chain

    @contextmanager
    def unchained(self) -> Iterator[None]:
        self._unchained = True
        try:
            yield
        finally:
            self._unchained = False


@contextmanager
def shifted(runner: "ModelRunner", by: int) -> Iterator[None]:
    """Tokens are computed as if they stood `by` places later, and are cached under their usual keys."""
    call = runner.call

    def later(tokens: list[int], positions: list[int], *rest: Any) -> Any:
        return call(tokens, [position + by for position in positions], *rest)

    vars(runner)["call"] = later
    try:
        yield
    finally:
        del vars(runner)["call"]
