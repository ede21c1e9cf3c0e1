"""The engine's process for the course. It loads the model once, and gives each lesson a new engine on those weights."""

import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from engine import events as ev
from engine.commands import Teach
from engine.config import EngineConfig
from engine.process.child import Inbox, main, serve
from engine.process.stream import Publisher
from inspector.lessons.lab import Lab
from inspector.lessons.table import LESSONS
from inspector.prompts.encoder import Encoder, TextOptions

if TYPE_CHECKING:
    from engine.model.runner import ModelRunner


def teach(config: EngineConfig, runner: "ModelRunner", inbox: Inbox, publisher: Publisher) -> None:
    """Runs every step of a lesson, reports each result, and takes the learner's prompts until the next lesson."""
    command, _ = inbox.get()
    assert isinstance(command, Teach)
    encoder = Encoder(TextOptions(config.model))
    while True:
        lesson = LESSONS[command.lesson]
        lab = Lab(lesson, config, encoder, runner, publisher.publish)
        for step in lesson.steps:
            # No prompt can be sent before the last step, so a command means that the learner has left this lesson.
            if not inbox.empty():
                break
            result = msgspec.msgpack.encode(step.run(lab))
            publisher.publish(ev.Batch(time.time(), lab.view.step, (ev.StepTaught(result),)))
        command = serve(lab.hand_over(), inbox, publisher, config.min_decode_seconds)


if __name__ == "__main__":
    os._exit(main(Path(sys.argv[1]), teach))
