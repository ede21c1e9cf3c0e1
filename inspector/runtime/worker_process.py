"""One worker process, as an executor.

`ProcessPoolExecutor` and loky have one pipe for all results, and wait for ever if a process is killed while it writes
there. With a pipe to each process, a killed process shows as the end of its pipe.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

# How often Python switches threads. A pipe gives its data in small reads, and each has to wait for the GIL.
SWITCH_SECONDS = 0.001


class WorkerProcess(Executor):
    def __init__(self, *, forks: bool) -> None:
        context = multiprocessing.get_context("fork") if forks else multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        # Neither starts its thread before the first task, so further workers can still be forked.
        self._sender, self._receiver = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._lock = threading.Lock()

    def submit(self, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        # Results come in the order of the tasks, whichever threads submit them.
        with self._lock:
            sent = self._sender.submit(self._pipe.send, partial(task, *args, **kwargs))
            return self._receiver.submit(self._result, sent)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """At once. A task can take minutes, and has nothing to save."""
        self._process.kill()
        self._process.join()
        for threads in (self._sender, self._receiver):
            threads.shutdown(cancel_futures=True)
        self._pipe.close()

    def _result(self, sent: Future[None]) -> Any:
        try:
            sent.result()
            result, error = self._pipe.recv()
        except (OSError, EOFError) as lost:
            raise BrokenExecutor from lost
        if error:
            raise error
        return result


def _serve(pipe: Connection) -> None:
    # Ctrl-C is the parent's to handle. If it is killed instead, nobody would tell this process to stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(multiprocessing.parent_process(),), daemon=True).start()
    # The parent's ordered replay is what everything waits for, so it must never lack a core.
    os.nice(10)
    # A worker is one core. numpy and the tokenizer would each start a thread for every core.
    os.environ.update(OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    # The next task comes in, and the last result goes out, while this one is worked on.
    receiver, sender = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
    sys.setswitchinterval(SWITCH_SECONDS)
    coming = receiver.submit(pipe.recv_bytes)
    with suppress(OSError, EOFError):
        while task := coming.result():
            coming = receiver.submit(pipe.recv_bytes)
            sender.submit(pipe.send_bytes, pickle.dumps(_outcome(pickle.loads(task)), pickle.HIGHEST_PROTOCOL))


def _outcome(task: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return task(), None
    except Exception as error:
        error.add_note(traceback.format_exc())
        return None, error


def _end_with(parent: multiprocessing.process.BaseProcess) -> None:
    parent.join()
    os._exit(1)
