"""What the proxy knows of the server that it passes to."""

import errno
import os
import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

from msgspec.structs import replace

from engine.errors import UserError
from inspector.logs.server_facts import ServerFacts
from inspector.sources.asking import Answers, ask
from inspector.sources.attach.address import is_loopback
from inspector.sources.attach.metrics import Metrics
from inspector.sources.proxy.credentials import CredentialFilter

_UNASKED = "The upstream does not answer yet. It is asked for its model and cache once it has served a request."
# No server restarts in less. A restart that is quicker than a poll still leaves such a pause in its replies.
_PAUSE_SECONDS = 1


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

        self._age = self._least_age = self.answers.age
        self._seen, self._served_at, self._lock = {self.answers.facts}, time.monotonic(), threading.Lock()
        # What has happened since it was last asked.
        self._was_down = self._was_closed = self._has_restarted = False

    @property
    def facts(self) -> ServerFacts:
        """For a line of the log."""
        return replace(self.answers.facts or ServerFacts(), upstream=self._address)

    def failed(self, reason: str) -> None:
        if self.answers.facts:
            self._may_be_new = self._was_down = True
            self._was_closed |= os.strerror(errno.ECONNREFUSED).lower() in reason.lower()

    def poll(self, server: str) -> Metrics:
        with self._lock:
            try:
                metrics = Metrics.of(server)
            except UserError as error:
                self.failed(str(error))
                raise
            self._note_age(metrics.age())
            self._may_be_new |= self._has_restarted or metrics.size(None)[1] != (self.facts.num_blocks or 0)
            return metrics

    def serves_after_restart(self) -> bool:
        """Called as it serves a request, before that is logged. After a failure or a pause, it is asked again."""
        has_paused, self._served_at = time.monotonic() - self._served_at > _PAUSE_SECONDS, time.monotonic()
        if not (self._may_be_new or (has_paused and self.answers.facts)):
            return False
        with self._lock:
            old = new = self.answers
            with suppress(UserError):
                new = ask(self.url)
                self._note_age(new.age)
            # An age outranks a closed port, which may be a tunnel's, and settings that come back, as a balancer's do.
            restarted = self._has_restarted or (self._was_closed and not new.age)
            is_changed = new.facts not in (None, old.facts) and (
                restarted or not new.age or new.facts not in self._seen
            )
            if is_changed or not old.facts:
                self.answers = new
                self._seen.add(new.facts)
            self._may_be_new = self._was_down = self._was_closed = self._has_restarted = False
        self._served_at = time.monotonic()
        return old.facts is not None and (restarted or is_changed)

    def _note_age(self, age: float) -> None:
        """Behind a load balancer each answer may be another server's, so without an outage only a new low counts."""
        before = self._age if self._was_down else self._least_age
        if age and (not before or age < before):
            self._has_restarted |= bool(before)
            self._least_age = age
        self._age = age or self._age
