"""A lesson from the dashboard's side: the results that have come so far, and where each lies in the history."""

import msgspec

from engine import events as ev
from engine.config import EngineConfig
from engine.process.parent import EngineProcess
from inspector.lessons.lesson import Lesson, Result
from inspector.logs.log import Log
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.sources.backends import Channel, Embedded
from inspector.sources.sender import Sender

_REPLY_TOKENS = 24


def engine_for(lesson: Lesson) -> EngineProcess:
    return EngineProcess("inspector.lessons.child", lesson.name)


class Course:
    """The engine runs ahead while the learner reads. A step is then shown by playing its part of the history."""

    def __init__(self, lesson: Lesson, channel: Channel, device: str, pace: float) -> None:
        self.lesson = lesson
        # Rounding in 16 bits is as large as the faults that some lessons show.
        config = EngineConfig(
            device=device,
            dtype="float32",
            num_blocks=lesson.num_blocks,
            min_decode_seconds=pace,
            spare_a_core=bool(pace),
        )
        encoder = Encoder(TextOptions())
        self.sender = Sender(Embedded(channel, config), encoder, Log([], []), max_tokens=_REPLY_TOKENS, interval=0)
        self.sender.session.attribution.budget = None
        self.sender.fleet.feeds.append(self)
        self.results: list[Result] = []
        # The position at which each step begins, and then the one at which the last ends.
        self.positions: list[int] = []
        self._read = 0

    @property
    def complete(self) -> bool:
        return len(self.results) == len(self.lesson.steps)

    def trouble(self) -> None:
        """The engine's own failure is an event."""

    def pump(self) -> bool:
        timeline = self.sender.session.timeline
        while not self.complete and self._read < timeline.end:
            event, self._read = timeline.entry(self._read).event, self._read + 1
            if isinstance(event, ev.Ready | ev.StepTaught):
                self.positions.append(self._read)
            if isinstance(event, ev.StepTaught):
                self.results.append(msgspec.msgpack.decode(event.result, type=Result))
                self.sender.next_index = timeline.live.num_prompts + 1
        return False
