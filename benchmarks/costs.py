"""What a command costs, with all the processes that it starts."""

import contextlib
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from statistics import median

import psutil

OURS = [str(Path(sys.executable).with_name("prefix-inspect"))]


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    # The peak of the processes' resident memory added up. Pages that they share count for each.
    megabytes: float

    def __str__(self) -> str:
        return f"{self.cpu:.1f} s of CPU, {self.wall:.1f} s of wall time, {self.megabytes:.0f} MB"


def cost(*command: object) -> Cost:
    before, started, peak = _cpu_seconds(), time.perf_counter(), 0
    child = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    ended = threading.Event()

    def watch() -> None:
        """Seldom, as each look takes milliseconds from the cores that are being timed."""
        nonlocal peak
        while not ended.wait(0.25 + (time.perf_counter() - started) / 200):
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(one.memory_info().rss for one in (own, *own.children(recursive=True))))

    own = psutil.Process(child.pid)
    threading.Thread(target=watch).start()
    child.wait()
    ended.set()
    if child.returncode:
        raise SystemExit(f"{command} ended with {child.returncode}")
    return Cost(time.perf_counter() - started, _cpu_seconds() - before, peak / 1e6)


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def analyze(path: Path, *options: object) -> Callable[[], Cost]:
    return partial(cost, *OURS, "analyze", path, *options)


def compare(title: str, by: str, rounds: int, ours: Callable[[], Cost], theirs: Callable[[], Cost]) -> None:
    """In turns, as a shared machine's speed drifts."""
    pairs = [(ours(), theirs()) for _ in range(rounds)]
    ratios = sorted(getattr(a, by) / getattr(b, by) for a, b in pairs)
    print(f"{title}: {median(ratios):.2f}x the {by} time ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    for name, costs in zip(("ours", "against"), zip(*pairs, strict=True), strict=True):
        print(f"  {name}: {Cost(*map(median, zip(*map(astuple, costs), strict=True)))}")
