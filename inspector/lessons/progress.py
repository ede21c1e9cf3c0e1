"""One lesson from the dashboard's side: the results that have come so far, and where each lies in the history."""

import msgspec

from engine import events as ev
from engine.config import EngineConfig
from inspector.lessons.lab import rehearse
from inspector.lessons.lesson import Lesson, Result
from inspector.lessons.picture import Picture
from inspector.logs.log import Log
from inspector.prompts.encoder import Encoder
from inspector.sources.backends import Channel, Embedded
from inspector.sources.sender import Sender

_REPLY_TOKENS = 24


class LessonProgress:
    """The engine runs ahead while the learner reads. A step is then shown by playing its part of the history."""

    def __init__(self, lesson: Lesson, channel: Channel, config: EngineConfig, encoder: Encoder) -> None:
        self.lesson = lesson
        self.sender = Sender(Embedded(channel, config), encoder, Log([], []), max_tokens=_REPLY_TOKENS, interval=0)
        self.sender.watched.attribution.budget = None
        self.sender.monitor.feeds.append(self)
        self.results: list[Result] = []
        # The position at which each step begins, and then the one at which the last ends.
        self.positions: list[int] = []
        # A lesson's prompts miss because it means them to, unless a result flags them.
        self._intended: set[int] = set()
        self.sender.watched.intended = self._intended
        self._read = 0
        self._encoder = encoder
        self._rehearsed: list[Result] = []

    @property
    def complete(self) -> bool:
        return len(self.results) == len(self.lesson.steps)

    @property
    def provenance(self) -> str:
        """Where its figures come from, for a page that is read without the screen."""
        if self.lesson.replays:
            return f"Replayed in this run by {self.lesson.replays}, with no model."
        info = self.sender.watched.timeline.live.info
        assert info is not None
        return f"Measured in this run, with {info.model} on {info.device} in {info.dtype}."

    def question_picture(self, step: int) -> Picture | None:
        """It needs only the tokenizer, so it shows while the model loads or runs."""
        if step < len(self.results):
            return self.results[step].question_picture
        if not self._rehearsed and self._encoder.loaded:
            self._rehearsed = rehearse(self.lesson, self._encoder)
        return self._rehearsed[step].question_picture if self._rehearsed else None

    def trouble(self) -> None:
        """The engine's own failure is an event."""

    def pump(self) -> bool:
        timeline = self.sender.watched.timeline
        while not self.complete and self._read < timeline.end:
            event, self._read = timeline.entry(self._read).event, self._read + 1
            if isinstance(event, ev.RequestQueued):
                self._intended.add(event.request)
            if isinstance(event, ev.Ready | ev.StepTaught):
                self.positions.append(self._read)
            if isinstance(event, ev.StepTaught):
                self.results.append(msgspec.msgpack.decode(event.result, type=Result))
                self._intended.difference_update(self.results[-1].flagged)
                self.sender.next_index = timeline.live.num_prompts + 1
        return False
