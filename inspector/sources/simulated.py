"""A simulated server that tells what it does as events, for `watch --no-model` and the proxy."""

import time
from dataclasses import dataclass

from engine import events as ev
from engine.cache.keys import KeyChain, root_key
from inspector.predict.blocks.clock import LoggedSequence
from inspector.predict.blocks.deployment import Deployment
from inspector.predict.blocks.server import SimulatedServer
from inspector.predict.keys import reply_of
from inspector.prompts.tokenized import TokenizedRequest
from inspector.view.source import ready_for


@dataclass(slots=True, eq=False, kw_only=True)
class Simulated(LoggedSequence):
    # The events that tell of its end.
    ending: tuple[ev.Event, ...] = ()


class SimulatedCache:
    """A request is queued and is given its reply here. Its owner's clock says when it runs."""

    def __init__(self, model: str, device: str, deployment: Deployment, tokens_per_id: int = 1) -> None:
        self.events: list[ev.Event] = [ready_for(deployment, model, device, tokens_per_id)]
        self._model, self._deployment = model, deployment
        self._server = SimulatedServer[Simulated](deployment.cache, self._admitted, self.events.append)
        self._steps = 0

    def receive(self) -> list[ev.Batch]:
        batches = [ev.Batch(time.time(), self._steps, tuple(self.events))] if self.events else []
        self.events.clear()
        return batches

    def queue(self, prompt: TokenizedRequest) -> Simulated:
        """Raises RequestError if it is too large. The caller then tells of its end."""
        self.events.append(prompt.queued(self._model))
        self._deployment.cache.check_fits(prompt.num_tokens)
        return self._sequence(prompt)

    def would_hit(self, prompt: TokenizedRequest) -> int:
        """In tokens, if it were sent now."""
        return self._server.cache.lookup(self._sequence(prompt)).num_keyed * self._deployment.cache.block_size

    def answer(self, sequence: Simulated, prompt: TokenizedRequest, *ending: ev.Event) -> None:
        """`prompt` has its reply by now."""
        ids, sequence.total_tokens = reply_of(prompt, self._deployment)
        sequence.chain.extend(ids)
        sequence.request, sequence.ending = prompt.request, ending

    def finished(self, sequence: Simulated) -> None:
        self.events += sequence.ending

    def clear(self) -> None:
        self._server.cache.clear()

    def _sequence(self, prompt: TokenizedRequest) -> Simulated:
        spec, request, length = self._deployment.cache, prompt.request, prompt.num_tokens
        if spec.slots:
            root = root_key("", request.adapter)
        else:
            root = root_key(self._model, prompt.namespace(self._model), request.salt)
        chain = KeyChain(root, prompt.ids_in(spec.block_size), prompt.ids)
        return Simulated(
            prompt.index, chain, length, request.slot_options, request=request, server=self._server, total_tokens=length
        )

    def _admitted(self, sequence: Simulated) -> None:
        self._steps += 1
        choice = sequence.table.choice if sequence.table else None
        self.events.append(ev.RequestAdmitted(sequence.id, sequence.num_computed, 0.0, choice))
