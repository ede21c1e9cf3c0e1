"""Runs independent tasks in this process, on other cores, or on a Dask cluster. Results come in order either way."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Self, TypeVar

from engine.errors import UserError, WorkError, first_line
from engine.optional import require

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

K = TypeVar("K")
T = TypeVar("T")
R = TypeVar("R")

# Without --jobs, processes are started for a log of this many requests or bytes, where they begin to save time.
_WORTH_REQUESTS, _WORTH_BYTES = 4000, 32 << 20
# Each process takes about 100 MB, and with more than this the ordered replay is what everything waits for.
_MOST_BY_DEFAULT = 8
_CONNECT_SECONDS = 10
# The first results are slow anyway, as memos are empty. This many long waits in a row show that workers are short.
_WAITS = 6


class Workers:
    def __init__(self, jobs: int | None = 1, cluster: str | None = None) -> None:
        """With `jobs` None, all cores are used once there is enough work."""
        self._count, self._cluster = jobs or min(_cores(), _MOST_BY_DEFAULT), cluster
        self._has_jobs_option = jobs is not None
        # An executor for each task that can run at once. The last is left idle while this process has work of its own.
        self._lanes: list[Executor] = []
        self._by_number: list[Executor] = []
        self._failures: tuple[type[BaseException], ...] = ()
        self._await_worker: Callable[[], None] | None = None
        self._stack = ExitStack()
        # An id that tells its tasks from those of other runs on the same workers.
        self.run = os.urandom(16)

    def __enter__(self) -> Self:
        if self._cluster:
            self._connect(self._cluster)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        self._lanes = []

    @property
    def running(self) -> bool:
        return bool(self._lanes)

    @property
    def count(self) -> int:
        """How many tasks can run at once."""
        return self._count if self._lanes else 1

    def start_for(self, tasks: int, requests: int, num_bytes: int) -> bool:
        """Starts processes if that much work gains from them. Returns whether it is settled where work runs."""
        gains = tasks > 1 and (self._has_jobs_option or requests >= _WORTH_REQUESTS or num_bytes >= _WORTH_BYTES)
        if gains and not self.running and self._count > 1:
            self._start_processes()
        return self.running or self._count == 1

    def map(self, task: Callable[[T], R], items: Iterable[T], *, keeps_a_core: bool = False) -> Iterator[R]:
        """Only a few items are taken ahead of the result that is being used, so memory does not grow with them.

        `keeps_a_core` is for a caller that is busy with the results. One worker is then left idle, so that fewer of
        them fill their memos with the same text, until the caller waits twice as long as it works.
        """
        if not self._lanes:
            yield from map(task, items)
            return
        pending: deque[Future[R]] = deque()
        lanes, long_waits = self._lanes[:-1] if keeps_a_core and len(self._lanes) > 1 else self._lanes, 0
        with self._failure_reported():
            for number, item in enumerate(items):
                pending.append(lanes[number % len(lanes)].submit(task, item))
                if len(pending) > 2 * self._count + 2:
                    asked_at, result, ready_at = monotonic(), self._result(pending.popleft()), monotonic()
                    yield result
                    waited, worked = ready_at - asked_at, monotonic() - ready_at
                    long_waits = long_waits + 1 if waited > 2 * worked else 0
                    if long_waits >= _WAITS:
                        lanes = self._lanes
            while pending:
                yield self._result(pending.popleft())

    def call_on(self, number: int, task: Callable[[], R]) -> R:
        """Waits for it. One number always means the same worker, while that is there. 0 is the one left idle."""
        with self._failure_reported():
            return self._result(self._by_number[number % len(self._by_number)].submit(task))

    @contextmanager
    def _failure_reported(self) -> Iterator[None]:
        try:
            yield
        except self._failures as error:
            if self._cluster:
                why = f"Its scheduler or its workers went away ({first_line(error)})."
                raise WorkError(f"The cluster at {self._cluster} did not finish the work. {why}") from error
            raise WorkError("A worker process was ended, perhaps for want of memory. Pass fewer --jobs.") from error

    def _result(self, future: "Future[R]") -> R:
        """Dask waits for ever for a worker to come back. A worker that Dask's nanny restarts is back in seconds."""
        from concurrent.futures import wait

        while self._await_worker and wait([future], _CONNECT_SECONDS).not_done:
            self._await_worker()
        return future.result()

    def warm_up(self, task: Callable[[], None]) -> None:
        """Runs it on each worker that `keeps_a_core` uses. Nobody waits: a real task will meet any error again."""
        for lane in self._lanes[:-1]:
            lane.submit(task)

    def run_everywhere(self, task: Callable[[], None]) -> None:
        """Here, and on each worker. Nobody waits for those."""
        task()
        for worker in self._by_number if self.running else ():
            worker.submit(task)

    def paired(
        self, task: Callable[[T], R], pairs: Iterable[tuple[K, T]], *, keeps_a_core: bool = False
    ) -> Iterator[tuple[K, R]]:
        """Like `map` over the second of each pair. The first stays here, and comes back with the result."""
        # `itertools.tee` would hold on to dozens of pairs.
        waiting = deque[K]()

        def items() -> Iterator[T]:
            for kept, item in pairs:
                waiting.append(kept)
                yield item

        return ((waiting.popleft(), result) for result in self.map(task, items(), keeps_a_core=keeps_a_core))

    def _start_processes(self) -> None:
        from concurrent.futures import BrokenExecutor

        from inspector.runtime.worker_process import SWITCH_SECONDS, WorkerProcess

        # A fork has our modules loaded already, but is only safe on Linux, and with no other thread.
        forks = sys.platform == "linux" and len(list(Path("/proc/self/task").iterdir())) == 1
        self._lanes = [self._stack.enter_context(WorkerProcess(forks=forks)) for _ in range(self._count)]
        self._by_number, self._failures = self._lanes[::-1], (BrokenExecutor,)
        self._stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(SWITCH_SECONDS)

    def _connect(self, address: str) -> None:
        require("--cluster", "distributed")
        import logging
        from concurrent.futures import CancelledError

        import distributed

        # Its client logs tracebacks for the failures that we report in a line, and does so even after it is closed.
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        logger = logging.getLogger("distributed")
        self._stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        try:
            client = self._stack.enter_context(
                distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
            )
            client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
        except distributed.exceptions.WorkerStartTimeoutError:
            raise UserError(f"The cluster at {address} has no worker. Start one with `dask worker`.") from None
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot reach a Dask scheduler at {address}: {first_line(error)}") from error
        try:
            theirs = set(client.run(source_digest).values())
        except ImportError:
            theirs = {""}
        if theirs != {source_digest()}:
            raise UserError(f"The workers at {address} need this same version of prefix-inspect. Install it there.")
        self._count = sum(client.nthreads().values())
        self._lanes = [client.get_executor(pure=False)]
        self._by_number = [
            client.get_executor(pure=False, workers=[worker], allow_other_workers=True) for worker in client.nthreads()
        ]
        self._await_worker = lambda: client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
        gone = distributed.exceptions.WorkerStartTimeoutError, distributed.comm.core.CommClosedError
        self._failures = (distributed.KilledWorker, CancelledError, *gone)


def source_digest() -> int:
    """Other code on a worker would give other tokens without any error."""
    import zlib

    root = Path(__file__).parents[2]
    files = sorted(chain(root.glob("engine/**/*.py"), root.glob("inspector/**/*.py")))
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
