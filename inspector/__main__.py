"""Where the program starts, as `prefix-inspect` and as `python -m inspector`."""

import signal


def main() -> None:
    # Until the commands are loaded there is nothing to tidy up, so Ctrl-C may end the process without a traceback.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from inspector.cli.main import main as command

    signal.signal(signal.SIGINT, handler)
    command(prog_name="prefix-inspect")


if __name__ == "__main__":
    main()
