"""A live feed from one ZeroMQ endpoint, which fills its gaps from the server's replay socket."""

import time
from collections import deque

import zmq
from zmq.utils.monitor import parse_monitor_message

from engine.errors import UserError
from engine.process import ipc
from engine.process.stream import TOPIC
from inspector.sources.attach.address import Address, PublishedBy
from inspector.sources.attach.stream import Stream, sequence_of
from inspector.sources.monitor import Monitor

_BACKLOG = 100_000
# ZeroMQ drops the connection past this. Between `stream.LARGEST_FRAME` and this, a frame is counted and skipped.
_LARGEST_MESSAGE = 1 << 30
_END_OF_REPLAY = b"\xff" * 8
_REPLAY_SILENCE_SECONDS = 2.0
_PATIENCE_SECONDS = 3.0
_WATCHED = zmq.EVENT_ACCEPTED | zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
_MAY_HAVE_RESTARTED = "The connection was lost, and the server may have restarted since."
_VLLM = """--kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"ipc:///tmp/kv"}'"""
_SGLANG = """--kv-events-config '{"publisher":"zmq","endpoint":"ipc:///tmp/kv"}'"""
_FLAGS = f"""\
Events are off unless the server is started with:
vLLM:   {_VLLM}
SGLang: {_SGLANG}
A server binds an endpoint with * or ipc://, and we connect. To one that names a host, such as \
tcp://127.0.0.1:5557, the server connects, and we need --bind."""

_PORT_TAKEN = (
    "Another process has that port, such as another attach or proxy. A server that connects has one observer; for "
    "more, have it bind an ipc:// endpoint."
)


class Endpoint:
    def __init__(self, monitor: Monitor, context: "zmq.Context[zmq.Socket[bytes]]", address: Address) -> None:
        self.address = address
        self._monitor, self._context = monitor, context
        self._socket = self._new_socket(zmq.SUB, address.endpoint)
        self._connections = self._socket.get_monitor_socket(_WATCHED)
        self._port_is_taken = False
        self.bound = self._open(address)
        self._socket.subscribe(b"")
        watched = monitor.open(address.endpoint, address.kind or "")
        self.stream = Stream(monitor, watched, lambda: self._socket.subscribe(TOPIC))
        self.stream.block_size, self.stream.num_blocks = address.block_size, address.num_blocks
        self.stream.server, self.stream.tier = address.kind, address.tier
        self._opened_at = time.monotonic()
        # Whether the replay under way is to tell if the server is still the same one.
        self._checking = False
        # The publishers that are connected now, and whether one ever was.
        self._peers, self._had_peer = 0, False
        # The file descriptors of all connections. Another observer's has no handshake, and is no publisher's.
        self._open_connections: set[int] = set()
        self._was_refused = False
        # Live frames that wait for a replay, and the number of the last live one.
        self._held: deque[list[bytes]] = deque()
        self._last_live: int | None = None
        self._replay: zmq.Socket[bytes] | None = None
        self._replay_heard_at = 0.0
        self._ask_replay()
        monitor.feeds.append(self)

    @property
    def disconnected(self) -> bool:
        return self._had_peer and not self._peers

    @property
    def is_shut_out(self) -> bool:
        """Whether another observer has the port that the server connects to."""
        return self._was_refused and not self._had_peer

    def move(self, address: Address) -> None:
        """The server is back, and may publish elsewhere."""
        if address.endpoint != self.address.endpoint and not self.bound:
            self._socket.disconnect(self.address.endpoint)
            self._socket.connect(address.endpoint)
            self.address, self.stream.stats.name = address, address.endpoint

    def resized(self, block_size: int, num_blocks: int) -> None:
        """Its metrics show another size, so it has restarted."""
        if self.stream.server is PublishedBy.OURS:
            return
        self.stream.resized(block_size, num_blocks)
        self._last_live = None
        if self.address.replay:
            self._ask_replay()
        elif self.stream.stats.batches:
            self.stream.lose("The server restarted with another size, and its first batches may be missing.")

    def trouble(self) -> str | None:
        endpoint = self.address.endpoint
        if self.disconnected:
            return f"Disconnected from {endpoint}. This picture is its last; we go on when it is back."
        if self.is_shut_out:
            return f"Cannot listen on {endpoint}. {_PORT_TAKEN}"
        if self.stream.stats.first_sequence is not None or time.monotonic() - self._opened_at <= _PATIENCE_SECONDS:
            return None
        if self._port_is_taken and not self._peers:
            return f"No events from {endpoint}. {_PORT_TAKEN}"
        if self.stream.stats.malformed:
            return f"What comes from {endpoint} is not KV events of vLLM, SGLang or prefix-inspect. Check the address."
        if self._peers:
            return f"Connected to {endpoint}, but no events yet: one comes when a request fills a new block.\n{_FLAGS}"
        nothing = "nothing has connected to it" if self.bound else "nothing has answered there"
        return f"No events from {endpoint}: {nothing}.\n{_FLAGS}"

    def lose_patience(self) -> None:
        """From now on `trouble` reports a silent endpoint, with no wait."""
        self._opened_at -= _PATIENCE_SECONDS

    def pump(self) -> bool:
        # A socket that binds hands a new publisher its subscription only when it is polled.
        waiting = _readable(self._socket)
        self._watch_peers()
        if self._replay:
            return self._read_replay(self._replay)
        if self._held:
            self._take(self._held.popleft())
        elif waiting:
            self._arrive(self._socket.recv_multipart())
        else:
            if self.stream.server is PublishedBy.OURS:
                self.stream.follower.catch_up()
            return False
        return True

    def _new_socket(self, kind: int, endpoint: str) -> "zmq.Socket[bytes]":
        socket = self._context.socket(kind)
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.RCVHWM, _BACKLOG)
        socket.setsockopt(zmq.MAXMSGSIZE, _LARGEST_MESSAGE)
        socket.setsockopt(zmq.IPV6, "[" in endpoint)
        return socket

    def _open(self, address: Address) -> bool:
        try:
            if address.bind is not False:
                ipc.check_unused(address.endpoint)
                try:
                    self._socket.bind(address.endpoint.replace("//localhost:", "//127.0.0.1:"))
                except zmq.ZMQError as error:
                    self._port_is_taken = error.errno == zmq.EADDRINUSE
                    if address.bind:
                        raise
                else:
                    return True
            self._socket.connect(address.endpoint)
        except zmq.ZMQError as error:
            other = "If the server binds it, leave out --bind." if address.bind else "Name a host, or pass --bind."
            other = f"{_PORT_TAKEN} {other}" if self._port_is_taken else other
            verb = "bind" if address.bind else "connect to"
            raise UserError(f"Cannot {verb} {address.endpoint}: {zmq.strerror(error.errno or 0)}. {other}") from error
        return False

    def _watch_peers(self) -> None:
        while _readable(self._connections):
            message = parse_monitor_message(self._connections.recv_multipart())
            if message["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                if self.disconnected and self.stream.expected and self.stream.server is not PublishedBy.OURS:
                    self._reconnected()
                self._peers, self._had_peer = self._peers + 1, True
            elif message["event"] == zmq.EVENT_DISCONNECTED:
                self._open_connections.discard(int(message["value"]))
                self._peers = min(self._peers, len(self._open_connections))
                self._was_refused = self._port_is_taken
            else:
                self._open_connections.add(int(message["value"]))
        self.stream.stats.connected = self._peers > 0

    def _reconnected(self) -> None:
        """A server that has restarted says nothing of it, and its numbers may have passed ours."""
        if self.address.replay and not self._replay:
            self._ask_replay(checking=True)
        else:
            self.stream.lose(_MAY_HAVE_RESTARTED)

    def _check(self, frames: list[bytes]) -> bool:
        """We asked for our last batch again, and this is the first frame back. Returns whether the rest is of use."""
        stream, self._checking = self.stream, False
        if frames[1] != _END_OF_REPLAY and sequence_of(frames) != stream.expected - 1:
            stream.lose(_MAY_HAVE_RESTARTED)
        elif not stream.has_taken(frames):
            stream.restarted()
            self._last_live = None
            self._ask_replay()
            return False
        return True

    def _arrive(self, frames: list[bytes]) -> None:
        sequence = sequence_of(frames)
        if sequence is None or not self.address.replay or not _looks_like_batch(frames):
            self.stream.take(frames)
            return
        if self.stream.has_taken(frames):
            return
        if self._last_live is not None and sequence <= self._last_live:
            self.stream.restarted()
        self._last_live = sequence
        if sequence > self.stream.expected:
            self._ask_replay()
        self._held.append(frames)

    def _take(self, frames: list[bytes]) -> None:
        """Skips a batch that has already come, as one can come both live and in a replay."""
        if (sequence_of(frames) or 0) >= self.stream.expected:
            self.stream.take(frames)

    def _ask_replay(self, *, checking: bool = False) -> None:
        if not self.address.replay:
            return
        if self._replay:
            self._replay.close()
        self._checking = checking
        # A new socket each time, so that the rest of an answer that we gave up on cannot reach us.
        self._replay, self._replay_heard_at = self._new_socket(zmq.DEALER, self.address.replay), time.monotonic()
        try:
            self._replay.connect(self.address.replay)
        except zmq.ZMQError as error:
            raise UserError(f"Cannot connect to the replay socket {self.address.replay}: {error.strerror}.") from error
        first = self.stream.expected - 1 if checking else self.stream.expected
        self._replay.send_multipart([b"", first.to_bytes(8, "big")], zmq.NOBLOCK)

    def _read_replay(self, socket: "zmq.Socket[bytes]") -> bool:
        if _readable(socket):
            # Some releases send the topic too, and some do not.
            frames, self._replay_heard_at = [b"", *socket.recv_multipart()[-2:]], time.monotonic()
            if len(frames) < 3 or (self._checking and not self._check(frames)):
                return True
            if frames[1] != _END_OF_REPLAY:
                self._take(frames)
                return True
        elif time.monotonic() - self._replay_heard_at < _REPLAY_SILENCE_SECONDS:
            return False
        else:
            self._monitor.notice(self.stream.watched, f"no answer from the replay socket {self.address.replay}")
            if self._checking:
                self.stream.lose(_MAY_HAVE_RESTARTED)
        socket.close()
        self._replay = None
        return True


def _readable(socket: "zmq.Socket[bytes]") -> bool:
    """`poll` makes a poller each time, which costs as much as folding a small batch."""
    return bool(int(socket.getsockopt(zmq.EVENTS)) & int(zmq.POLLIN))


def _looks_like_batch(frames: list[bytes]) -> bool:
    """A batch is a short msgpack array. The sequence number of anything else is no sign of a gap or a restart."""
    return frames[2][:1] in (b"\x92", b"\x93", b"\x94", b"\x95")
