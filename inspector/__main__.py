"""Where the program starts, as `prefix-inspect` and as `python -m inspector`."""

import signal
import sys


def main() -> None:
    try:
        # Imported here, so that Ctrl-C during start-up prints no traceback.
        from inspector.cli.main import main as command
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    command(prog_name="prefix-inspect")


if __name__ == "__main__":
    main()
