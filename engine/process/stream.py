"""Event batches on ZeroMQ, in the three frames that vLLM uses: topic, sequence number, payload."""

import threading
import time

import zmq

from engine.codec import CodecError, decode_batch, encode_batch
from engine.events import Batch, Failed, Snapshot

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
        self._sequence = 0
        # Download progress arrives on the hub client's threads.
        self._lock = threading.Lock()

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


class Subscriber:
    """Yields only batches that can be folded: after a gap, none until a snapshot."""

    def __init__(self, endpoint: str, backlog: int = 10_000) -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.SUB)
        self._socket.setsockopt(zmq.RCVHWM, backlog)
        self._socket.connect(endpoint)
        self._expected = 0
        self._in_step = True
        self._subscribe()

    def receive(self, timeout: float = 0, limit: int = 32) -> list[Batch]:
        """What has arrived, waiting up to `timeout` seconds for the first batch."""
        batches = []
        for count in range(limit):
            if not self._socket.poll(0 if count else int(timeout * 1000)):
                break
            if batch := self._accept(self._socket.recv_multipart()):
                batches.append(batch)
        if not self._in_step and time.monotonic() - self._asked > _ASK_AGAIN_SECONDS:
            self._subscribe()
        return batches

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _subscribe(self) -> None:
        self._socket.subscribe(TOPIC)
        self._asked = time.monotonic()

    def _accept(self, frames: list[bytes]) -> Batch | None:
        try:
            _, number, payload = frames
            batch = decode_batch(payload)
        except (ValueError, CodecError):
            self._in_step = False
            return None
        sequence = int.from_bytes(number, "big")
        first = batch.events[0] if batch.events else None
        self._in_step = isinstance(first, Snapshot) or (self._in_step and sequence == self._expected)
        self._expected = sequence + 1
        return batch if self._in_step or isinstance(first, Failed) else None
