"""Event batches on ZeroMQ, in the three frames that vLLM uses: topic, sequence number, payload."""

import threading
import time
from collections.abc import Callable

import zmq

from engine.codec import decode_batch, encode_batch
from engine.errors import UserError
from engine.events import Batch, Failed, Snapshot
from engine.process import ipc

TOPIC = b"prefix-inspect"
_SUBSCRIBE = b"\x01"
_ASK_AGAIN_SECONDS = 1.0


class Publisher:
    """Never blocks: batches for a subscriber that is `backlog` behind are dropped, and it asks for a snapshot."""

    def __init__(self, endpoint: str, backlog: int = 10_000) -> None:
        self._context = zmq.Context()
        # XPUB shows us each subscription, and a subscription is how a snapshot is asked for.
        self._socket = self._context.socket(zmq.XPUB)
        self._socket.setsockopt(zmq.XPUB_VERBOSE, 1)
        self._socket.setsockopt(zmq.SNDHWM, backlog)
        self._socket.bind(endpoint)
        self.endpoints = [endpoint]
        self._sequence = 0
        # Download progress arrives on the hub client's threads.
        self._lock = threading.Lock()

    def also_bind(self, endpoint: str) -> None:
        ipc.check_unused(endpoint)
        try:
            with self._lock:
                self._socket.bind(endpoint)
                self.endpoints.append(endpoint)
        except zmq.ZMQError as error:
            raise UserError(f"Cannot publish events on {endpoint}: {error.strerror}. Pass another --events.") from error

    def publish(self, batch: Batch) -> None:
        payload = encode_batch(batch)
        with self._lock:
            self._socket.send_multipart([TOPIC, self._sequence.to_bytes(8, "big"), payload])
            self._sequence += 1

    def someone_subscribed(self, timeout: float = 0) -> bool:
        """Whether anyone has subscribed since the last call."""
        subscribed = False
        with self._lock:
            while self._socket.poll(0 if subscribed else int(timeout * 1000)):
                subscribed |= self._socket.recv().startswith(_SUBSCRIBE)
        return subscribed

    def close(self) -> None:
        """Gives the last batches a moment to leave."""
        self._context.destroy(linger=1000)


class Follower:
    """Passes only batches that can be folded: after a gap, none until a snapshot."""

    def __init__(self, ask_for_snapshot: Callable[[], None]) -> None:
        self.in_step = True
        self._ask = ask_for_snapshot
        self._asked = time.monotonic()
        self._expected = 0

    def accept(self, sequence: int, batch: Batch) -> Batch | None:
        first = batch.events[0] if batch.events else None
        follows, self._expected = self.in_step and sequence == self._expected, sequence + 1
        if isinstance(first, Snapshot):
            self.in_step = True
            # One that another subscriber asked for would only wipe our blocks' history.
            return None if follows else batch
        # A publisher that has started again begins at 0.
        self.in_step = follows or not sequence
        return batch if self.in_step or isinstance(first, Failed) else None

    def catch_up(self) -> None:
        if not self.in_step and time.monotonic() - self._asked > _ASK_AGAIN_SECONDS:
            self._asked = time.monotonic()
            self._ask()


class Subscriber:
    def __init__(self, endpoint: str, backlog: int = 10_000) -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.SUB)
        self._socket.setsockopt(zmq.RCVHWM, backlog)
        self._socket.connect(endpoint)
        self._socket.subscribe(TOPIC)
        self._follower = Follower(lambda: self._socket.subscribe(TOPIC))

    def receive(self, timeout: float = 0, limit: int = 32) -> list[Batch]:
        """What has arrived, waiting up to `timeout` seconds for the first batch."""
        batches: list[Batch] = []
        wait = int(timeout * 1000)
        while len(batches) < limit and self._socket.poll(wait):
            wait = 0
            try:
                _, number, payload = self._socket.recv_multipart()
                if batch := self._follower.accept(int.from_bytes(number, "big"), decode_batch(payload)):
                    batches.append(batch)
            except ValueError:
                self._follower.in_step = False
        self._follower.catch_up()
        return batches

    def close(self) -> None:
        self._context.destroy(linger=0)
