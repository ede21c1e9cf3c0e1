"""What the commands that open the dashboard share."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from engine.errors import UserError
from inspector.cli import options
from inspector.cli.reporting import print_json, warn
from inspector.config.settings import OUTPUT
from inspector.runtime import hangup

if TYPE_CHECKING:
    from inspector.sources.monitor import Monitor
    from inspector.sources.sender import Sender
    from inspector.tui.app import InspectorApp

_IDLE_SECONDS = 0.005

record_option = options.file_option(OUTPUT, "--record", "FILE", "Save what is shown to a new file, for `replay`.")
headless_option = options.option(
    OUTPUT, "--headless", is_flag=True, help="Print a line for each call, in place of the dashboard."
)
theme_option = options.option(
    OUTPUT, "--theme", type=click.Choice(["dark", "light"]), default="dark", help="The colours."
)


def need_terminal(*, input_was_piped: bool = False, instead: str = "use `prefix-inspect analyze FILE`") -> None:
    if input_was_piped and sys.stdout.isatty():
        # The keys come from the terminal that standard output goes to.
        terminal = os.open(os.ttyname(sys.stdout.fileno()), os.O_RDWR)
        os.dup2(terminal, 0)
        os.close(terminal)
    if not (os.isatty(0) and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
        raise UserError(f"The dashboard needs a terminal. For a pipe or a script, {instead}.")


def run(monitor: "Monitor", theme: str, sender: "Sender | None" = None) -> None:
    from inspector.tui.app import InspectorApp

    run_app(InspectorApp(monitor, sender, theme))


def run_app(app: "InspectorApp") -> None:
    with guarded():
        error = app.run()
    if error:
        raise error
    if app.sender and (failure := app.sender.watched.timeline.live.failure):
        raise UserError(failure)
    if app.return_code:
        sys.exit(app.return_code)


@contextmanager
def guarded() -> Iterator[None]:
    """Within it, even a SIGKILL leaves a working terminal."""
    import subprocess
    import termios

    flags = map(str, termios.tcgetattr(sys.stdout)[:4])
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("terminal_guard.py")), *flags]
    guard = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
    try:
        yield
    finally:
        guard.communicate(b"done")


@contextmanager
def recording(monitor: "Monitor", name: str | None) -> Iterator[None]:
    from inspector.sources.recorder import Recorder

    monitor.recorder = Recorder(name) if name else None
    try:
        yield
    finally:
        monitor.close()


@contextmanager
def exporting(monitor: "Monitor", host: str, port: int | None) -> Iterator[None]:
    if port is None:
        yield
        return
    from inspector.report.exporter import Exporter

    with closing(Exporter(monitor, host, port)) as exporter:
        click.echo(f"Metrics are at {exporter.url}", err=True)
        yield


def run_without(
    monitor: "Monitor",
    until: Callable[[], bool],
    each_turn: Callable[[], None] = lambda: None,
    idle_seconds: float = _IDLE_SECONDS,
) -> None:
    """In place of the dashboard. Ctrl-C and SIGTERM end it early, and in good order."""
    with uninterrupted() as stopped:
        while not stopped.is_set() and not until():
            if not monitor.pump():
                time.sleep(idle_seconds)
            warn(monitor.take_warnings())
            each_turn()


@contextmanager
def uninterrupted() -> Iterator[threading.Event]:
    """Within it, a signal to stop only sets the event."""
    stopped = threading.Event()
    handlers = {n: signal.signal(n, lambda *_: stopped.set()) for n in hangup.stop_signals()}
    try:
        yield stopped
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def print_troubles(monitor: "Monitor") -> None:
    from inspector.runtime.wording import visible

    warn(monitor.take_warnings())
    for trouble in filter(None, (feed.trouble() for feed in monitor.feeds)):
        click.echo("\n".join(map(visible, trouble.splitlines())), err=True)


def print_summary(monitor: "Monitor") -> None:
    from inspector.report.monitor_json import summary

    print_json(summary(monitor))
