"""The blocks that the upstream should hold, by vLLM's rules: a request takes them when it comes, and frees them when
its reply ends."""

from collections.abc import Callable

from engine import events as ev
from engine.cache.keys import KeyChain, pack, root_key
from engine.cache.pool import BlockPool, BlockTable, check_fits
from engine.errors import RequestError
from inspector.prompts.tokenized import TokenizedRequest

PREDICTED = "predicted"


class Predictor:
    def __init__(self, model: str, block_size: int, num_blocks: int, emit: Callable[[ev.Event], None]) -> None:
        self._model, self._emit = model, emit
        self._pool = BlockPool(block_size, num_blocks, emit)
        # Each with the tokens that it hit. Oldest first.
        self._running: dict[int, tuple[BlockTable, int]] = {}
        emit(ev.Ready(model, PREDICTED, "", block_size, num_blocks, 0))

    def begin(self, prompt: TokenizedRequest) -> bool:
        """Returns False for one that is refused."""
        pool, namespace, salt = self._pool, prompt.namespace(self._model), prompt.request.salt or None
        self._emit(ev.RequestQueued(prompt.index, pack(prompt.ids), salt, namespace))
        try:
            check_fits(prompt.num_tokens, pool.block_size, pool.num_blocks)
        except RequestError as error:
            self._emit(ev.RequestFinished(prompt.index, "refused", str(error)))
            return False
        chain = KeyChain(root_key(self._model, namespace, salt), pool.block_size, prompt.ids)
        hit = pool.match(chain, prompt.num_tokens)
        # The server would keep it waiting until the oldest ended.
        while not pool.has_room(prompt.num_tokens, hit, hit=True):
            pool.release(self._running.pop(next(iter(self._running)))[0])
        self._emit(ev.RequestAdmitted(prompt.index, len(hit) * pool.block_size, 0.0))
        table = pool.acquire(prompt.index, chain, hit)
        pool.grow(table, prompt.num_tokens)
        self._running[prompt.index] = (table, len(hit) * pool.block_size)
        return True

    def end(self, request: int, answered: TokenizedRequest | None, reason: ev.FinishReason, message: str) -> None:
        pool = self._pool
        if running := self._running.pop(request, None):
            table, cached_tokens = running
            if reason == "refused":
                pool.discard(table, cached_tokens)
            elif answered and pool.has_room(len(table.chain.token_ids) + len(answered.output_ids), table.blocks):
                table.chain.extend(answered.output_ids)
                pool.grow(table, len(table.chain.token_ids))
            pool.release(table)
        self._emit(ev.RequestFinished(request, reason, message))
