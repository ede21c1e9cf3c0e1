"""Why a request missed. `diagnoser.py` is the way in. It takes one request at a time, so it also runs live."""
