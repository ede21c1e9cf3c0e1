"""The engine's process. Commands come on standard input, and events leave on a socket in a private folder.

Only the parent holds that pipe, and the system closes it however the parent ends, so this process ends too.
"""

import contextlib
import gc
import os
import queue
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from engine import events as ev
from engine.codec import read_commands
from engine.commands import Cancel, Clear, Command, Start, Submit, Teach
from engine.config import EngineConfig
from engine.core import Engine
from engine.errors import UserError
from engine.process import ipc
from engine.process.stream import Publisher
from engine.text.store import load_tokenizer

if TYPE_CHECKING:
    from engine.model.runner import ModelRunner

# A subscriber notices lost batches only when another arrives, so an idle engine sends empty ones.
_HEARTBEAT_SECONDS = 0.5

# Each command with the time it arrived, which is where a first-token time starts.
Inbox = queue.SimpleQueue[tuple[Command, float]]


def _run_engine(config: EngineConfig, runner: "ModelRunner", inbox: Inbox, publisher: Publisher) -> None:
    engine = Engine(config, runner, load_tokenizer(config.tokenizer or config.model), publisher.publish)
    serve(engine, inbox, publisher, config.min_decode_seconds)
    raise ValueError("This engine has no lessons.")


def main(socket: Path, work: Callable[[EngineConfig, "ModelRunner", Inbox, Publisher], None] = _run_engine) -> int:
    """Loads the model, and gives it to `work`, which runs for as long as the process does."""
    inbox = Inbox()
    publisher = Publisher(f"ipc://{socket}")
    threading.Thread(target=_listen, args=(inbox, socket.parent, publisher), daemon=True).start()

    def announce(event: ev.Event) -> None:
        publisher.publish(ev.Batch(time.time(), 0, (event,)))

    while not publisher.someone_subscribed(timeout=1):
        pass
    try:
        announce(ev.Loading("Importing torch"))
        # Going through torch's and transformers' objects would take a second here, and later hold up some steps.
        gc.disable()
        from engine.model.loader import load_runner

        gc.freeze()
        gc.enable()
        announce(ev.Loading("Fetching the tokenizer"))
        start, _ = inbox.get()
        assert isinstance(start, Start)
        if start.config.events:
            publisher.also_bind(start.config.events)
        work(start.config, load_runner(start.config, announce), inbox, publisher)
    except UserError as error:
        announce(ev.Failed(str(error)))
    except Exception as error:
        announce(ev.Failed(f"The engine crashed: {type(error).__name__}: {error}"))
    publisher.close()
    return 1


def _listen(inbox: Inbox, folder: Path, publisher: Publisher) -> None:
    try:
        with open(0, "rb", buffering=0) as pipe:
            for command in read_commands(pipe):
                inbox.put((command, time.monotonic()))
    except Exception:
        traceback.print_exc()
        os._exit(1)
    # A killed parent could not tidy up. The main thread may be deep in a download or a forward pass.
    for endpoint in publisher.endpoints:
        ipc.remove(endpoint)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def serve(engine: Engine, inbox: Inbox, publisher: Publisher, min_decode_seconds: float) -> Teach:
    """Obeys commands until one asks for another engine, and returns that one."""
    stepped = 0.0
    while True:
        if not engine.busy:
            wait = _HEARTBEAT_SECONDS
        else:
            wait = stepped + min_decode_seconds - time.monotonic() if engine.only_decoding else 0
        with contextlib.suppress(queue.Empty):
            command, arrived = inbox.get(timeout=max(wait, 0))
            while not isinstance(command, Teach):
                _obey(engine, command, arrived)
                command, arrived = inbox.get_nowait()
            return command
        engine.flush(even_if_empty=not engine.busy)
        if publisher.someone_subscribed():
            engine.publish_snapshot()
        stepped = time.monotonic()
        engine.step()


def _obey(engine: Engine, command: Command, arrived: float) -> None:
    match command:
        case Submit():
            engine.submit(command, arrived)
        case Cancel():
            engine.cancel(command.request)
        case Clear():
            engine.pool.clear()
        case Start():
            raise ValueError("The engine has already started.")


if __name__ == "__main__":
    # Not sys.exit: the listener still blocks on the pipe.
    os._exit(main(Path(sys.argv[1])))
