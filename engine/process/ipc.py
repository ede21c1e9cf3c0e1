"""The files behind ipc:// endpoints. ZeroMQ deletes whatever is at the path when it binds, and nothing when it ends."""

import contextlib
import os
import socket
from pathlib import Path

from engine.errors import UserError

_SCHEME = "ipc://"


def check_unused(endpoint: str) -> None:
    """A socket that its process left behind may be taken over. A live one, or any other file, may not."""
    path = endpoint.removeprefix(_SCHEME)
    if not endpoint.startswith(_SCHEME) or not os.path.lexists(path):
        return
    if not Path(path).is_socket():
        raise UserError(f"{path} exists, and is no socket. Pass another endpoint.")
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
        probe.settimeout(1)
        probe.connect(path)
        raise UserError(f"Another process listens on {endpoint}. Pass another endpoint, or connect to that one.")


def remove(endpoint: str) -> None:
    with contextlib.suppress(OSError):
        if endpoint.startswith(_SCHEME):
            Path(endpoint.removeprefix(_SCHEME)).unlink()


def remove_if_unused(endpoint: str | None) -> None:
    with contextlib.suppress(UserError):
        if endpoint:
            check_unused(endpoint)
            remove(endpoint)
