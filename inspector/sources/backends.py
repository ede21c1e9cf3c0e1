"""What a session can send prompts to: the embedded engine, or its cache alone."""

import time
from typing import Protocol

from engine import events as ev
from engine.cache.keys import KeyChain, pack, root_key
from engine.cache.pool import BlockPool, check_fits
from engine.commands import Cancel, Clear, Command, Start
from engine.config import EngineConfig, SamplingParams
from engine.errors import RequestError
from inspector.prompts.tokenized import TokenizedRequest

NO_MODEL = "no model"


class Channel(Protocol):
    def send(self, command: Command) -> None: ...

    def receive(self) -> list[ev.Batch]: ...


class Embedded:
    """The real model, which generates its own replies."""

    has_model = True

    def __init__(self, channel: Channel, config: EngineConfig) -> None:
        self.config = config
        self.receive = channel.receive
        self._send = channel.send

    def start(self) -> None:
        self._send(Start(self.config))

    def queued(self, prompt: TokenizedRequest) -> ev.RequestQueued:
        """The event that this prompt would come back as."""
        submit = prompt.submit(prompt.index, SamplingParams(), self.config.model)
        return ev.RequestQueued(prompt.index, pack(submit.token_ids), submit.salt or None, submit.namespace)

    def submit(self, prompt: TokenizedRequest, sampling: SamplingParams) -> None:
        self._send(prompt.submit(prompt.index, sampling, self.config.model))

    def cancel(self, request: int) -> None:
        self._send(Cancel(request))

    def clear(self) -> None:
        self._send(Clear())


class CacheOnly:
    """The pool with no model behind it. A request ends at once, its logged reply cached, exactly as in `analyze`."""

    has_model = False

    def __init__(self, config: EngineConfig, tokens_per_id: int = 1) -> None:
        self.config = config
        self._tokens_per_id = tokens_per_id
        self._events: list[ev.Event] = []
        self._steps = 0

    def start(self) -> None:
        size, count = self.config.block_size, self.config.num_blocks
        self._pool = BlockPool(size, count, self._events.append)
        self._events.append(ev.Ready(self.config.model, NO_MODEL, "", size, count, 0, self._tokens_per_id))

    def receive(self) -> list[ev.Batch]:
        # `start` runs on another thread, so only what was read is removed.
        events = tuple(self._events)
        del self._events[: len(events)]
        return [ev.Batch(time.time(), self._steps, events)] if events else []

    def queued(self, prompt: TokenizedRequest) -> ev.RequestQueued:
        namespace, salt = prompt.namespace(self.config.model), prompt.request.salt or None
        return ev.RequestQueued(prompt.index, pack(prompt.ids), salt, namespace, prompt.num_tokens)

    def submit(self, prompt: TokenizedRequest, sampling: SamplingParams) -> None:
        pool, size, queued = self._pool, self.config.block_size, self.queued(prompt)
        self._steps += 1
        self._events.append(queued)
        try:
            check_fits(prompt.num_tokens, size, pool.num_blocks)
        except RequestError as error:
            self._events.append(ev.RequestFinished(prompt.index, "refused", str(error)))
            return
        output = prompt.output_within(size, pool.num_blocks)
        root = root_key(self.config.model, queued.namespace, queued.salt)
        chain = KeyChain(root, size // prompt.tokens_per_id, prompt.ids + output)
        hit = pool.match(chain, prompt.num_tokens)
        self._events.append(ev.RequestAdmitted(prompt.index, len(hit) * size, 0.0))
        table = pool.acquire(prompt.index, chain, hit)
        pool.grow(table, prompt.num_tokens + len(output))
        pool.release(table)
        self._events.append(ev.RequestFinished(prompt.index, "stop"))

    def cancel(self, request: int) -> None:
        """Nothing is ever running."""

    def clear(self) -> None:
        self._pool.clear()


Backend = Embedded | CacheOnly
