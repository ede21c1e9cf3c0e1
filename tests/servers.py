"""Our commands as real processes, and stand-ins for other people's servers, on loopback and ipc only."""

import json
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgpack
import zmq

from inspector.prompts.encoder import Encoder, TextOptions
from inspector.sources.attach.address import Address
from inspector.sources.attach.endpoint import Endpoint
from inspector.sources.monitor import Monitor
from tests.harness import DATA

STREAMS = DATA / "streams"


def wait_for(done, pump=lambda: False):
    deadline = time.monotonic() + 60
    while not (result := done()):
        assert time.monotonic() < deadline
        if not pump():
            time.sleep(0.005)
    return result


@contextmanager
def command(*arguments, ready):
    """Its `url` is the first in its output, and `lines` are those up to the one that says `ready`."""
    words = [sys.executable, "-m", "inspector", *map(str, arguments)]
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(words, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        process.errors = lambda: (errors.seek(0), errors.read())[1]
        try:
            process.lines = ""
            while ready not in process.lines:
                line = process.stdout.readline()
                assert line, process.errors()
                process.lines += line
            process.url = next(iter(re.findall(r"http://[\d.:]+\d", process.lines)), None)
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait(30)


def serve(*arguments):
    return command("serve", "--port", 0, *arguments, ready="Watch it")


def proxy(upstream, *arguments):
    return command("proxy", "--upstream", upstream, "--port", 0, "--headless", *arguments, ready="Passing")


@contextmanager
def http_server(handle):
    """`handle(request)` answers with `request.reply`, or by itself."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        # Otherwise each reply's body waits 40 ms for its headers to be acknowledged.
        disable_nagle_algorithm = True

        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            handle(self)

        do_POST = do_GET

        def reply(self, body, status=200, **headers):
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in {"Content_Length": len(body), **headers}.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def capture(name):
    with (STREAMS / f"{name}.msgpack").open("rb") as file:
        return list(msgpack.Unpacker(file))


def frames(sequence, *events, rank=0):
    return [b"", sequence.to_bytes(8, "big"), msgpack.packb([time.time(), events, rank])]


def stored(hashes, tokens, parent=None, **more):
    fields = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": list(tokens)}
    return {"type": "BlockStored", **fields, "block_size": len(tokens) // len(hashes), **more}


def removed(hashes, **more):
    return {"type": "BlockRemoved", "block_hashes": hashes, **more}


class Rig:
    """A fleet, and the sockets that publish to it."""

    def __init__(self, model=None):
        self.context = zmq.Context()
        self.monitor = Monitor(Encoder(TextOptions(model)), decodes=model is not None)

    def socket(self, kind=zmq.XPUB, endpoint="tcp://127.0.0.1:*"):
        socket = self.context.socket(kind)
        socket.bind(endpoint)
        return socket, socket.last_endpoint.decode()

    def attach(self, **address):
        """A publisher that has seen our subscription."""
        socket, endpoint = self.socket()
        self.feed = Endpoint(self.monitor, self.context, Address(endpoint, **address))
        socket.recv()
        return socket

    def publish(self, socket, messages):
        stats = self.feed.stream.stats
        expected = stats.batches + stats.malformed + len(messages)
        for message in messages:
            socket.send_multipart(message)
        self.until(lambda: stats.batches + stats.malformed >= expected)

    def until(self, done):
        return wait_for(done, self.monitor.pump)
