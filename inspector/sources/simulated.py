"""A simulated server that tells what it does as events, for `watch --no-model` and the proxy."""

import time

from engine import events as ev
from engine.cache.keys import KeyChain, root_key
from engine.cache.spec import CacheSpec
from engine.errors import RequestError
from engine.scheduler import Sequence
from inspector.prompts.tokenized import TokenizedRequest
from inspector.simulation.server import SimulatedServer


class SimulatedCache:
    """A request is queued, then begins, then ends. It may also be refused at any point."""

    def __init__(self, model: str, device: str, spec: CacheSpec, tokens_per_id: int = 1) -> None:
        size, blocks = spec.block_size, spec.num_blocks or 0
        self.events: list[ev.Event] = [
            ev.Ready(model, device, "", size, blocks, 0, tokens_per_id, cache=spec.kind.name)
        ]
        self._model, self._spec = model, spec
        self._server = SimulatedServer[Sequence](spec, self._admitted, self.events.append)
        self._sequences: dict[int, Sequence] = {}
        self._steps = 0

    def receive(self) -> list[ev.Batch]:
        batches = [ev.Batch(time.time(), self._steps, tuple(self.events))] if self.events else []
        self.events.clear()
        return batches

    def queue(self, prompt: TokenizedRequest) -> bool:
        """Returns False if it is refused as too large."""
        self.events.append(queued := prompt.queued(self._model))
        try:
            self._spec.check_fits(prompt.num_tokens)
        except RequestError as error:
            self.events.append(ev.RequestFinished(prompt.index, "refused", str(error)))
            return False
        root = root_key(self._model, queued.namespace, queued.salt)
        chain = KeyChain(root, prompt.ids_in(self._spec.block_size), prompt.ids)
        self._sequences[prompt.index] = Sequence(prompt.index, chain, prompt.num_tokens)
        return True

    def begin(self, request: int) -> None:
        self._steps += 1
        self._server.begin(self._sequences[request])

    def end(self, prompt: TokenizedRequest, reason: ev.FinishReason = "stop", message: str = "") -> None:
        """`prompt` has its reply by now."""
        sequence = self._sequences.pop(prompt.index)
        sequence.chain.extend(prompt.output_ids)
        self._server.end(sequence, prompt.num_tokens + len(prompt.output_ids))
        self.events.append(ev.RequestFinished(prompt.index, reason, message))

    def refuse(self, request: int, message: str) -> None:
        self._server.abort(self._sequences.pop(request))
        self.events.append(ev.RequestFinished(request, "refused", message))

    def clear(self) -> None:
        self._server.cache.clear()

    def _admitted(self, sequence: Sequence) -> None:
        self.events.append(ev.RequestAdmitted(sequence.id, sequence.num_computed, 0.0))
