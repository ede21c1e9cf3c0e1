"""Runs independent tasks in this process, on other cores, or on a Dask cluster. Results come in order either way."""

import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from typing import TYPE_CHECKING, Self, TypeVar

from engine.errors import UserError, WorkError, first_line

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

T = TypeVar("T")
R = TypeVar("R")

# Unasked, processes are started only for this many tasks. That is 8 MB of a log, where they begin to gain.
_WORTH_STARTING = 4
# Each process takes about 100 MB, and with more than this the ordered replay is what everything waits for.
_MOST_UNASKED = 8
_CONNECT_SECONDS = 10


class Workers:
    def __init__(self, jobs: int | None = 1, cluster: str | None = None) -> None:
        """With `jobs` None, all cores are used once there is enough work."""
        self._count, self._cluster = jobs or min(_cores(), _MOST_UNASKED), cluster
        self._least_tasks = 2 if jobs else _WORTH_STARTING
        self._executor: Executor | None = None
        self._failures: tuple[type[BaseException], ...] = ()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        if self._cluster:
            self._connect(self._cluster)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        self._executor = None

    @property
    def running(self) -> bool:
        return self._executor is not None

    def start_for(self, tasks: int) -> bool:
        """Returns whether so many tasks would leave this process."""
        if not self.running and self._count > 1 and tasks >= self._least_tasks:
            self._start_processes()
        return self.running

    def map(self, task: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Only a few items are taken ahead of the result that is being used, so memory does not grow with them."""
        items = iter(items)
        first = deque(islice(items, self._least_tasks if self._count > 1 else 0))
        self.start_for(len(first))
        items = chain((first.popleft() for _ in range(len(first))), items)
        if self._executor is None:
            yield from map(task, items)
            return
        pending: deque[Future[R]] = deque()
        try:
            for item in items:
                pending.append(self._executor.submit(task, item))
                if len(pending) > self._count + 1:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except self._failures as error:
            if self._cluster:
                raise WorkError(f"The cluster at {self._cluster} lost a task: {first_line(error)}") from error
            raise WorkError("A worker process was ended, perhaps for want of memory. Pass fewer --jobs.") from error

    def paired(self, task: Callable[[T], R], items: Iterable[T]) -> Iterator[tuple[T, R]]:
        """Each item with its result. `itertools.tee` would hold on to dozens of items."""
        taken = deque[T]()

        def noted() -> Iterator[T]:
            for item in items:
                taken.append(item)
                yield item

        return ((taken.popleft(), result) for result in self.map(task, noted()))

    def _start_processes(self) -> None:
        import multiprocessing
        from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

        # A fork has our modules loaded already, but it is only safe on Linux and with no other thread.
        forks = sys.platform == "linux" and threading.active_count() == 1
        # The processes use the cores, so the tokenizer's own threads would only get in their way.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        context = multiprocessing.get_context("fork" if forks else "spawn")
        pool = ProcessPoolExecutor(self._count, context, initializer=_follow_parent)
        self._executor, self._failures = pool, (BrokenExecutor,)

        def stop() -> None:
            # A task can take minutes, and has nothing to save. Python 3.14 offers this as `kill_workers`.
            for process in list(pool._processes.values()):
                process.kill()
            pool.shutdown(cancel_futures=True)

        self._stack.callback(stop)

    def _connect(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise UserError("--cluster needs Dask: pip install 'prefix-inspect[cluster]'") from None
        from concurrent.futures import CancelledError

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
        self._executor = client.get_executor(pure=False)
        self._failures = (distributed.KilledWorker, distributed.comm.core.CommClosedError, CancelledError)


def source_digest() -> int:
    """Other code on a worker would give other tokens without any error."""
    import zlib
    from pathlib import Path

    root = Path(__file__).parent.parent
    files = sorted(chain(root.glob("engine/**/*.py"), root.glob("inspector/**/*.py")))
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _follow_parent() -> None:
    """Ctrl-C is the parent's to handle. If it is killed instead, nobody would tell this process to stop."""
    import multiprocessing

    def end_with(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with, args=(multiprocessing.parent_process(),), daemon=True).start()
