"""Submits the routes' requests to the engine's process, and follows each through the same view as the dashboard."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from engine import events as ev
from engine.commands import Cancel, Clear, Submit
from engine.config import SamplingParams
from engine.process.parent import EngineProcess
from inspector.server.bodies import ApiError
from inspector.view.prompts import PromptView
from inspector.view.timeline import Timeline


@dataclass(slots=True, eq=False)
class Submission:
    """The engine's requests for one HTTP request."""

    # By request, its latest state. None until the engine has queued it.
    prompts: dict[int, PromptView | None]
    changed: asyncio.Event


class EngineClient:
    def __init__(self, process: EngineProcess, max_queue: int, on_event: Callable[[ev.Event], None]) -> None:
        """`on_event` hears of loading, readiness and failure."""
        self._process, self._max_queue, self._on_event = process, max_queue, on_event
        self._timeline = Timeline(bound=1)
        self.view = self._timeline.live
        self._submissions: dict[int, Submission] = {}
        self._last_id = 0
        self._stop = threading.Event()
        self._reader = threading.Thread(target=self._read, args=(asyncio.get_running_loop(),), daemon=True)
        self._reader.start()

    def check_ready(self) -> None:
        if self.view.failure or not self.view.info:
            raise ApiError(503, self.view.failure or "The model is still loading. Try again shortly.", "unavailable")

    def check_room(self, count: int) -> None:
        self.check_ready()
        if count > self._max_queue:
            raise ApiError(400, f"It asks for {count} replies, and this server takes {self._max_queue} at a time.")
        if len(self._submissions) + count > self._max_queue:
            raise ApiError(429, f"The queue is full, at {self._max_queue} requests. Try again shortly.", "queue_full")

    def submit(self, requests: Sequence[tuple[Sequence[int], SamplingParams]], salt: str | None) -> Submission:
        self.check_room(len(requests))
        submission = Submission({}, asyncio.Event())
        for tokens, sampling in requests:
            self._last_id += 1
            submission.prompts[self._last_id], self._submissions[self._last_id] = None, submission
            self._process.send(Submit(self._last_id, tuple(tokens), salt, sampling))
        return submission

    def release(self, submission: Submission) -> None:
        """Call this however its HTTP request ended. What is still running is cancelled, and so frees its blocks."""
        for request, prompt in submission.prompts.items():
            del self._submissions[request]
            if prompt is None or prompt.active:
                self._process.send(Cancel(request))

    def clear(self) -> None:
        self._process.send(Clear())

    def close(self) -> None:
        self._stop.set()
        self._reader.join()

    def _read(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._stop.is_set() and not self._process.ended:
            for batch in self._process.receive(timeout=0.1):
                loop.call_soon_threadsafe(self._fold, batch)

    def _fold(self, batch: ev.Batch) -> None:
        self._timeline.add(batch)
        for event in batch.events:
            if isinstance(event, ev.Loading | ev.Ready | ev.Failed):
                self._on_event(event)
            everyone = isinstance(event, ev.Failed | ev.Snapshot)
            for request in self._submissions if everyone else (getattr(event, "request", 0),):
                if submission := self._submissions.get(request):
                    # A request that a snapshot lacks may have come and gone in the events that we missed.
                    lost = PromptView(ev.RequestQueued(request, b""), 0, status="lost") if everyone else None
                    submission.prompts[request] = self.view.prompts.get(request, lost)
                    submission.changed.set()
