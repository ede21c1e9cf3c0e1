"""The engine's process for a lesson: it runs every step, reports each result, and then takes the learner's prompts."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from engine import events as ev
from engine.config import EngineConfig
from engine.core import Engine
from engine.process.child import main
from inspector.lessons.lab import Lab
from inspector.lessons.table import LESSONS

if TYPE_CHECKING:
    from engine.model.runner import ModelRunner


def teach(
    name: str, config: EngineConfig, runner: "ModelRunner", _: object, publish: Callable[[ev.Batch], None]
) -> Engine:
    lab = Lab(config, runner, publish)
    for step in LESSONS[name].steps:
        result = msgspec.msgpack.encode(step.run(lab))
        publish(ev.Batch(time.time(), lab.view.step, (ev.StepTaught(result),)))
    return lab.hand_over()


if __name__ == "__main__":
    os._exit(main(Path(sys.argv[1]), partial(teach, sys.argv[2])))
