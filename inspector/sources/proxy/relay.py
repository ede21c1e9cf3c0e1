"""Runs the forwarder, and writes the log on a thread of its own, so that the log waits for no inspection."""

import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import IO, NamedTuple, Self

import msgspec

from inspector.logs.request import CACHE_CLEARED, RESTARTED
from inspector.logs.writer import line
from inspector.sources.asking import Answers
from inspector.sources.proxy.credentials import CredentialFilter
from inspector.sources.proxy.exchange import Exchange, Record
from inspector.sources.proxy.messages import (
    CacheReset,
    Ending,
    Message,
    Notice,
    RequestAccepted,
    RequestSeen,
    ResponseSeen,
)
from inspector.sources.proxy.routes import Route
from inspector.sources.proxy.upstream import Upstream

# Requests that may wait for inspection. Later ones are still logged.
_BACKLOG = 2000
_STOP_SECONDS = 15


class Step(NamedTuple):
    exchange: Exchange
    # False for its beginning. That comes again if it turns out to be the first after a restart.
    ends: bool
    # What the restarted server said. By the time of this step's inspection, it may say otherwise.
    answers: Answers | None = None


class Relay:
    def __init__(
        self,
        routes: Sequence[Route],
        write: Callable[[bytes], object] | None,
        credentials: CredentialFilter,
        server: Upstream | None = None,
        first_index: int = 0,
    ) -> None:
        """It takes over the routes' sockets. `write` takes a line of the log."""
        # For the inspection, in the order they happened.
        self.steps: deque[Step] = deque()
        self.warnings: deque[str] = deque()
        self.first_index = self.next_index = first_index
        self.logged = self.uninspected = 0
        # Whether every model call has been logged.
        self.is_complete = True
        self._write_line, self._server, self._credentials = write, server, credentials
        self._can_write = True
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "inspector.sources.proxy.forwarder"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[route.descriptor for route in routes],
            # Ctrl-C is ours, so that we can end it in good order.
            start_new_session=True,
        )
        for route in routes:
            os.close(route.descriptor)
        assert self._child.stdin is not None
        # Not an argument, where `ps` would show a secret in its path.
        self._child.stdin.write(msgspec.json.encode(routes) + b"\n")
        self._child.stdin.flush()
        self._reader = threading.Thread(target=self._read, args=(self._child.stdout,), daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def running(self) -> bool:
        return self._reader.is_alive()

    def miss(self, warning: str) -> None:
        """A call is missing from the log."""
        self.is_complete = False
        self.warnings.append(warning)

    def stop(self) -> None:
        """Replies under way get a moment to end. Every request is in the log when this returns."""
        assert self._child.stdin is not None
        self._child.stdin.close()
        try:
            self._child.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()
        self._reader.join()

    def _read(self, pipe: IO[bytes]) -> None:
        decoder = msgspec.msgpack.Decoder(Message)
        # Each with whether it is inspected.
        unanswered: dict[int, tuple[Exchange, bool]] = {}

        def served() -> None:
            if self._server and self._server.serves_after_restart():
                # What the old server had under way has ended, so the oldest of the rest was the new one's first.
                first, inspected = next(iter(unanswered.values()))
                first.request = first.request | {CACHE_CLEARED: True, RESTARTED: True}
                if inspected:
                    self.steps.append(Step(first, ends=False, answers=self._server.answers))

        def end(message: ResponseSeen) -> None:
            if message.exchange not in unanswered:
                return
            if self._server and (message.ending is Ending.UPSTREAM_FAILED or message.status >= 500):
                self._server.failed(message.failure)
            elif 0 < message.status < 300 and message.ttft_ms is None:
                served()
            exchange, inspected = unanswered.pop(message.exchange)
            self._write(exchange.answer(message, self._server.facts if self._server else None))
            if inspected:
                self.steps.append(Step(exchange, ends=True))

        cleared = False
        with pipe:
            while (size := int.from_bytes(pipe.read(4), "big")) and len(payload := pipe.read(size)) == size:
                match message := decoder.decode(payload):
                    case RequestSeen():
                        exchange = Exchange(message, self.next_index, self._credentials, after_clear=cleared)
                        if not exchange.has_prompt and message.path.endswith("/invoke"):
                            # Bedrock's embeddings and images take the same route as its chats.
                            continue
                        cleared = False
                        inspected = len(self.steps) < _BACKLOG
                        unanswered[message.exchange] = (exchange, inspected)
                        self.next_index += exchange.num_prompts
                        self.uninspected += not inspected
                        if inspected:
                            self.steps.append(Step(exchange, ends=False))
                    case RequestAccepted():
                        if message.exchange in unanswered:
                            served()
                            unanswered[message.exchange][0].ttft_ms = round(message.ttft_ms, 2)
                    case ResponseSeen():
                        end(message)
                    case CacheReset():
                        cleared = True
                    case Notice():
                        self.warnings.append(message.text)
                    case _:
                        self.miss(f"A request was passed on but not logged, as {message.reason}.")
        for number in list(unanswered):
            end(ResponseSeen(number, time.time(), 0, "", b"", None, Ending.PROXY_STOPPED))

    def _write(self, record: Record) -> None:
        if self._write_line is None:
            return
        try:
            self._write_line(line(record))
            self.logged, self._can_write = self.logged + 1, True
        except RecursionError:
            self.miss("A request was passed on but not logged, as it is nested too deeply.")
        except OSError as error:
            if self._can_write:
                self.miss(f"The log stopped after {self.logged:,} requests: {error.strerror}. Requests still pass.")
            self._can_write = False
