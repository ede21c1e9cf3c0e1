"""The parent's handle on an engine process. Imports no torch."""

import contextlib
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Self

from engine import events as ev
from engine.codec import encode_command
from engine.commands import Command, Start
from engine.process import ipc
from engine.process.stream import Subscriber

# A socket's whole path must fit in about 100 bytes.
_LONGEST_TEMP_FOLDER = 60


class EngineProcess:
    """Starts the child at once; send `Start` first. Its end, however it comes, arrives as a `Failed` event."""

    def __init__(self, module: str = "engine.process.child") -> None:
        too_long = len(tempfile.gettempdir().encode()) > _LONGEST_TEMP_FOLDER
        # Readable by its owner only, as events carry prompts and salts.
        self._folder = Path(tempfile.mkdtemp(prefix="prefix-inspect-", dir="/tmp" if too_long else None))
        socket = self._folder / "events"
        self.endpoint = f"ipc://{socket}"
        self._log = self._folder / "log"
        with self._log.open("wb") as log:
            # -P keeps an engine.py in the working folder from shadowing ours. Its own session keeps Ctrl-C ours.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(socket)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self._child.pid
        self._subscriber = Subscriber(self.endpoint)
        self._public: str | None = None
        self.ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, command: Command) -> None:
        assert self._child.stdin is not None
        if isinstance(command, Start):
            self._public = command.config.events
        encoded = encode_command(command)
        # A dead engine is reported by `receive`. A thread that was starting it may find the pipe closed by `close`.
        with contextlib.suppress(BrokenPipeError, ValueError):
            self._child.stdin.write(encoded)
            self._child.stdin.flush()

    def receive(self, timeout: float = 0) -> list[ev.Batch]:
        if self.ended:
            return []
        status = self._child.poll()
        # Its last events may still be on their way.
        batches = self._subscriber.receive(timeout if status is None else 0.1)
        if status is not None and not batches:
            batches = [ev.Batch(time.time(), 0, (ev.Failed(self._cause_of_death(status)),))]
        self.ended = any(isinstance(event, ev.Failed) for batch in batches for event in batch.events)
        return batches

    def close(self) -> None:
        self.ended = True
        self._child.kill()
        self._child.wait()
        assert self._child.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._child.stdin.close()
        self._subscriber.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        ipc.remove_if_unused(self._public)

    def _cause_of_death(self, status: int) -> str:
        if status == -signal.SIGKILL:
            return (
                "The engine was killed (SIGKILL). If the system did that for lack of memory, "
                "pass a smaller --num-blocks or --model."
            )
        how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
        last_output = ""
        with contextlib.suppress(OSError, IndexError):
            last_output = " Its last output: " + self._log.read_text(errors="replace").strip().splitlines()[-1]
        return f"The engine ended with {how}.{last_output}"
