"""What the proxy knows of the server that it passes to."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

from msgspec.structs import replace

from engine.errors import UserError
from inspector.logs.server_facts import ServerFacts
from inspector.sources.asking import Answers, ask
from inspector.sources.attach.address import is_loopback
from inspector.sources.proxy.credentials import CredentialFilter

_UNASKED = "The upstream does not answer yet. It is asked for its model and cache once it has served a request."


class Upstream:
    def __init__(self, url: str, credentials: CredentialFilter) -> None:
        # The name has no secret in it.
        self.url, self.name = url, credentials.server_url(url)
        parts = urlsplit(url)
        # Each replica may have a proxy beside it, and all of those call it localhost.
        host = socket.gethostname() if is_loopback(parts.hostname or "") else parts.hostname
        # A gateway may have a path for each replica. A digest in that would differ from log to log.
        steps = [step for step in urlsplit(self.name).path.split("/") if step and ":" not in step]
        self._address = "/".join([f"{host}:{parts.port}" if parts.port else str(host), *steps]).removesuffix("/v1")
        try:
            self.answers, self._may_be_new = ask(url), False
        except UserError:
            self.answers, self._may_be_new = Answers(None, [], {_UNASKED: ()}), True

    def facts_after(self, status: int) -> ServerFacts:
        """For the log's line of a reply with this status, which is 0 if none came.

        A server that serves again after a failure may have been restarted with other settings, so it is asked again.
        """
        if not status or status >= 500:
            self._may_be_new |= self.answers.facts is not None
        elif self._may_be_new and status < 300:
            self._may_be_new = False
            with suppress(UserError):
                self.answers = ask(self.url)
        return replace(self.answers.facts or ServerFacts(), upstream=self._address)
