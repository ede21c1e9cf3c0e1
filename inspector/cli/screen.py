"""What the commands that open the dashboard share."""

import os
import sys
from typing import TYPE_CHECKING

import click

from engine.errors import UserError

if TYPE_CHECKING:
    from inspector.live.sender import Sender
    from inspector.live.session import Session

theme_option = click.option("--theme", type=click.Choice(["dark", "light"]), default="dark", help="The colours.")


def need_terminal(*, input_was_piped: bool = False, instead: str = "use `prefix-inspect analyze FILE`") -> None:
    if input_was_piped and sys.stdout.isatty():
        # The keys come from the terminal that standard output goes to.
        terminal = os.open(os.ttyname(sys.stdout.fileno()), os.O_RDWR)
        os.dup2(terminal, 0)
        os.close(terminal)
    if not (os.isatty(0) and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
        raise UserError(f"The dashboard needs a terminal. For a pipe or a script, {instead}.")


def run(session: "Session", sender: "Sender | None", theme: str) -> None:
    """Ends the command."""
    from inspector.tui.app import InspectorApp

    app = InspectorApp(session, sender, theme)
    app.run()
    if failure := session.timeline.live.failure:
        raise UserError(failure)
    sys.exit(app.return_code)
