"""The dashboard under a production load: the time from a key to its repaint, lost events, memory, and idle CPU.

Three processes: a real pool that publishes on a real socket, the dashboard in a pseudo-terminal, and this one, which
types. A key counts as repainted when the text that it brings up has arrived at the terminal.
"""

import fcntl
import itertools
import os
import pty
import random
import re
import select
import struct
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median, quantiles

import click
import psutil
import zmq

from engine import events as ev
from engine.cache.keys import KeyChain, pack, root_key
from engine.cache.pool import BlockPool
from engine.cache.spec import CacheSpec
from engine.process.stream import Publisher
from engine.scheduler import Scheduler
from engine.sequence import Sequence

BLOCKS, BLOCK_SIZE = 100_000, 16
# Blocks stored or evicted each second. Hits, allocations and releases come on top, and are about twice as many.
RATE = 50_000
IN_FLIGHT = 32
READY = ev.Ready("benchmark", "none", "none", BLOCK_SIZE, BLOCKS, 8192)


def traffic() -> Iterator[tuple[list[ev.Event], BlockPool]]:
    """Each request shares one of 200 prefixes of 32 blocks, and has 64 of its own."""
    rng, events = random.Random(0), [READY]
    pool = BlockPool(CacheSpec(BLOCK_SIZE, BLOCKS), events.append)
    scheduler = Scheduler[Sequence](pool, on_admit=lambda s: events.append(ev.RequestAdmitted(s.id, s.num_computed, 0)))
    prefixes = [rng.choices(range(30_000), k=32 * BLOCK_SIZE) for _ in range(200)]
    noise = rng.choices(range(30_000), k=1_000_000)
    for request in itertools.count(1):
        start = rng.randrange(len(noise) - 64 * BLOCK_SIZE - 5)
        tokens = rng.choice(prefixes) + noise[start : start + 64 * BLOCK_SIZE + 5]
        events.append(ev.RequestQueued(request, pack(tokens)))
        scheduler.add(Sequence(request, KeyChain(root_key(READY.model), BLOCK_SIZE, tokens), len(tokens)))
        scheduler.schedule()
        events.append(ev.TokenGenerated(request, 0, "", 20 + rng.random() * 10))
        if len(scheduler.running) > IN_FLIGHT:
            scheduler.remove(ended := next(iter(scheduler.running)))
            events.append(ev.RequestFinished(ended.id, "stop"))
        yield events, pool
        events.clear()


def publish(endpoint: str, seconds: float) -> None:
    publisher = Publisher(endpoint)
    while not publisher.someone_subscribed(timeout=1):
        pass
    started, sent, full_at, sent_when_full, total = time.monotonic(), 0, None, 0, 0
    for step, (events, pool) in enumerate(traffic()):
        publisher.publish(ev.Batch(time.time(), step, tuple(events)))
        total += len(events)
        sent += sum(len(e.blocks) for e in events if isinstance(e, ev.BlocksStored | ev.BlocksEvicted))
        time.sleep(max(started + sent / RATE - time.monotonic(), 0))
        if pool.evictions and not full_at:
            full_at, sent_when_full = time.monotonic(), sent
            print("full", flush=True)
        if full_at and time.monotonic() - full_at > seconds:
            print(total, round((sent - sent_when_full) / (time.monotonic() - full_at)), flush=True)
            break
    while True:
        publisher.publish(ev.Batch(time.time(), 0, ()))
        time.sleep(0.5)


def dashboard(endpoint: str, result: str) -> None:
    from inspector.prompts.encoder import Encoder, TextOptions
    from inspector.sources.attach.address import Address
    from inspector.sources.attach.endpoint import Endpoint
    from inspector.sources.monitor import Monitor
    from inspector.tui.app import InspectorApp

    monitor = Monitor(Encoder(TextOptions()), decodes=False)
    Endpoint(monitor, zmq.Context(), Address(endpoint))
    InspectorApp(monitor).run()
    Path(result).write_text(str(monitor.caches[0].timeline.end))
    os._exit(0)


class Terminal:
    def __init__(self, command: list[str], columns: int, rows: int) -> None:
        self.fd, child = pty.openpty()
        fcntl.ioctl(child, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        env = {**os.environ, "TERM": "xterm-256color", "COLORTERM": "truecolor"}
        self.process = psutil.Popen(command, stdin=child, stdout=child, stderr=child, env=env)
        os.close(child)

    def read(self, seconds: float, until: bytes | None = None) -> re.Match[bytes] | None:
        deadline, seen = time.monotonic() + seconds, b""
        while (left := deadline - time.monotonic()) > 0:
            if select.select([self.fd], [], [], left)[0]:
                seen = seen[-200:] + os.read(self.fd, 1 << 16)
                if until and (found := re.search(until, seen)):
                    return found
        return None

    def press(self, key: bytes, effect: bytes) -> float:
        """Milliseconds until `effect` shows."""
        started = time.monotonic()
        os.write(self.fd, key)
        if not self.read(5, effect):
            raise SystemExit(f"{key!r} never showed {effect!r}")
        return (time.monotonic() - started) * 1000


def keys(views: bool) -> Iterator[tuple[str, bytes, bytes]]:
    """What a person does, in rounds: each key with a text that only it can bring up."""
    while True:
        yield "select", b"\x1b[A", rb"f follows"
        yield "pause", b" ", rb"paused"
        yield "step back", b",", "▸".encode()
        yield "live", b"f", rb" live"
        yield "filter", b"m", rb"misses only"
        yield "filter", b"m", rb"block missed: "
        for key, title in ((b"o", rb"Overview"), (b"D", rb"Diff"), (b"a", rb"What if")) * views:
            yield "open a view", key, title
            yield "close it", key, rb"Eviction order"


@click.command()
@click.option("--seconds", default=40.0, help="How long the load lasts, once the pool is full.")
@click.option("--size", default="140x40", help="The terminal's.")
@click.option("--views", is_flag=True, help="Also open the overview, the diff and what if in each round.")
def main(seconds: float, size: str, views: bool) -> None:
    rng, times = random.Random(0), {}
    with tempfile.TemporaryDirectory() as folder:
        endpoint, result = f"ipc://{folder}/events", f"{folder}/result"
        command = [sys.executable, __file__]
        with subprocess.Popen([*command, "publish", endpoint, str(seconds)], stdout=subprocess.PIPE, text=True) as pool:
            terminal = Terminal([*command, "dashboard", endpoint, result], *map(int, size.split("x")))
            try:
                while not select.select([pool.stdout], [], [], 0)[0]:
                    terminal.read(0.1)
                pool.stdout.readline()
                started, memory = time.monotonic(), []
                terminal.process.cpu_percent()
                for name, key, effect in keys(views):
                    if name == "select" and time.monotonic() - started > seconds - 2:
                        break
                    terminal.read(0.1 + 0.2 * rng.random())
                    times.setdefault(name, []).append(terminal.press(key, effect))
                    memory.append(terminal.process.memory_info().rss / 1e6)
                loaded = terminal.process.cpu_percent()
                terminal.read(5)
                sent, rate = map(int, pool.stdout.readline().split())
                terminal.process.cpu_percent()
                terminal.read(10)
                idle = terminal.process.cpu_percent()
                terminal.press(b"q", rb"\x1b\[\?1049l")
                terminal.process.wait(10)
            finally:
                pool.kill()
                if terminal.process.is_running():
                    terminal.process.kill()
        folded = Path(result).read_text()
    print(f"{BLOCKS:,} blocks, {rate:,} stored or evicted a second, {size}")
    for name, ms in {**times, "all keys": list(itertools.chain(*times.values()))}.items():
        print(
            f"  {name:<10} median {median(ms):3.0f} ms, 95th percentile {quantiles(ms, n=20)[-1]:3.0f} ms, of {len(ms)}"
        )
    print(f"  events lost: {sent - int(folded)} of {sent:,}")
    tenths = (max(memory[len(memory) * n // 10 : len(memory) * (n + 1) // 10]) for n in range(10))
    print(f"  most memory in each tenth of the run: {', '.join(f'{mb:.0f}' for mb in tenths)} MB")
    print(f"  one core: {loaded:.0f}% under load, {idle:.1f}% idle")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["publish", endpoint, seconds]:
            publish(endpoint, float(seconds))
        case ["dashboard", endpoint, result]:
            dashboard(endpoint, result)
        case _:
            main()
