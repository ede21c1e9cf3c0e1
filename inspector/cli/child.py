"""Runs the user's command as a shell would. It shares our process group, so the terminal's keys reach it directly."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence

_FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_FROM_KEYS, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_POLL_SECONDS = 0.02


def run(command: Sequence[str], environment: Mapping[str, str], stdout: int | None, tick: Callable[[], None]) -> int:
    """Its exit code. Raises OSError if it cannot be started. `tick` is called often while it runs."""
    pending: list[int] = []

    def note(number: int, _: object) -> None:
        if not (number in _FROM_KEYS and _is_in_foreground()):
            pending.append(number)

    with contextlib.ExitStack() as stack:
        for number in _PASSED_ON:
            # One that is ignored, as by nohup, stays so for the command.
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, note))
        # It gets the files that we inherited, such as make's job server. Python opens ours as not inheritable.
        child = subprocess.Popen(command, env=environment, stdout=stdout, close_fds=False)
        while True:
            changed, status = os.waitpid(child.pid, os.WNOHANG | os.WUNTRACED)
            if changed and not os.WIFSTOPPED(status):
                child.returncode = code = os.waitstatus_to_exitcode(status)
                return code if code >= 0 else 128 - code
            if changed and os.WSTOPSIG(status) == signal.SIGTSTP:
                # It read Ctrl-Z by itself, and the shell only watches us.
                signal.raise_signal(signal.SIGTSTP)
                pending.append(signal.SIGCONT)
            while pending:
                os.kill(child.pid, pending.pop(0))
            tick()
            time.sleep(_POLL_SECONDS)


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), open(os.ctermid(), "rb", buffering=0) as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
