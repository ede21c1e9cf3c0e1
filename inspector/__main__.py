"""Where the program starts, as `prefix-inspect` and as `python -m inspector`. `main` is the click command."""

import signal
import threading

# Until the commands are loaded there is nothing to tidy up, so Ctrl-C may end the process without a traceback.
_quiet = (
    signal.getsignal(signal.SIGINT) is signal.default_int_handler
    and threading.current_thread() is threading.main_thread()
)
if _quiet:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
try:
    from inspector.cli.main import main
finally:
    if _quiet:
        signal.signal(signal.SIGINT, signal.default_int_handler)

if __name__ == "__main__":
    main(prog_name="prefix-inspect")
