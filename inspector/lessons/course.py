"""The course from the dashboard's side: one engine process, whose events go to whichever lesson is open."""

import time
from collections.abc import Callable, Iterable, Iterator

from engine import events as ev
from engine.commands import Command, Start, Teach
from engine.config import MAX_BATCH_TOKENS, EngineConfig
from engine.defaults import DEFAULT_BLOCK_SIZE
from engine.errors import UserError
from engine.process.parent import EngineProcess
from inspector.lessons.lesson import Lesson
from inspector.lessons.progress import LessonProgress
from inspector.prompts.encoder import Encoder, TextOptions
from inspector.runtime.wording import loading_text
from inspector.sources.backends import Channel


def course_process() -> EngineProcess:
    return EngineProcess("inspector.lessons.child")


def course_config(device: str, pace: float) -> EngineConfig:
    """`pace` is the least time between two tokens of a reply."""
    return EngineConfig(
        device=device,
        # Rounding in 16 bits is as large as the faults that some lessons show.
        dtype="float32",
        # For the warm-up. Each lesson then makes a pool of its own.
        num_blocks=MAX_BATCH_TOKENS // DEFAULT_BLOCK_SIZE,
        min_decode_seconds=pace,
        spare_a_core=bool(pace),
    )


class Course:
    """Starts lessons on the engine, and passes on only the open lesson's events."""

    def __init__(self, process: Channel, device: str, pace: float) -> None:
        self.send = process.send
        self.encoder = Encoder(TextOptions())
        # The latest news of the model's loading, and why the engine has stopped, if it has.
        self.loading: ev.Loading | None = None
        self.failure: str | None = None
        self._process, self._config = process, course_config(device, pace)
        self._started = False
        # A lesson is asked for only after the engine's `Start`.
        self._unsent: Command | None = None
        # Each lesson's events begin with its `Ready`. While one is still due, events belong to an earlier lesson.
        self._readies_due = 0
        # What a lesson that opens late has missed, and must hear first.
        self._missed: list[ev.Event] = []

    def start(self) -> None:
        """Load the tokenizer, then the model. The tokenizer can take seconds, so call this on a thread."""
        try:
            self.encoder.load()
        except UserError as error:
            self.failure = str(error)
            self._missed.append(ev.Failed(self.failure))
        else:
            self.send(Start(self._config))
            self._started = True

    def open(self, lesson: Lesson) -> LessonProgress:
        """The lesson begins on an empty cache. The lesson that was open must no longer be pumped."""
        self._unsent = Teach(lesson.name)
        self._missed = [ev.Failed(self.failure)] if self.failure else [self.loading] if self.loading else []
        return LessonProgress(lesson, self, self._config, self.encoder)

    def run(self, lessons: Iterable[Lesson], tell: Callable[[str], None]) -> Iterator[LessonProgress]:
        """With no screen: starts, and runs each lesson to its end. `tell` hears how far it is."""
        self.start()
        for lesson in lessons:
            progress = self.open(lesson)
            live = progress.sender.watched.timeline.live
            while not progress.complete:
                if self.failure:
                    raise UserError(self.failure)
                step = len(progress.results) + 1
                tell(f"Running {lesson.name}, step {step}" if live.info else loading_text(live.loading))
                if not progress.sender.monitor.pump():
                    time.sleep(0.05)
            yield progress

    def receive(self) -> list[ev.Batch]:
        if self._unsent and self._started:
            self.send(self._unsent)
            self._unsent, self._readies_due = None, self._readies_due + 1
        missed, self._missed = self._missed, []
        return [ev.Batch(time.time(), 0, tuple(missed)), *filter(self._is_current, self._process.receive())]

    def _is_current(self, batch: ev.Batch) -> bool:
        match batch.events:
            case (ev.Loading() as loading, *_):
                self.loading = loading
                return True
            case (ev.Failed(message), *_):
                self.failure = message
                return True
            case (ev.Ready(), *_):
                self.loading, self._readies_due = ev.Loading("Starting the lesson"), self._readies_due - 1
        return not (self._readies_due or self._unsent)
