"""Opens the port that `serve` or `proxy` listens on."""

import contextlib
import resource
import socket

from engine.errors import UserError


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """The socket, and its URL. Port 0 takes any that is free."""
    host = host.strip("[]")
    # Each client takes a file, or two through the proxy, and the usual soft limit is 1,024.
    with contextlib.suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise UserError(f"Cannot listen on {host}:{port}: {reason}. Pass another --port or --host.") from error
    return listener, f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
