"""Collects this process's model calls, and checks them."""

import threading
from collections.abc import Iterable
from importlib import import_module
from typing import Any, Self

import msgspec

from engine.errors import UserError
from inspector.api import Report, analyze
from inspector.capturing.call import Call
from inspector.capturing.clients import WRAPPED, Method
from inspector.report.gates import check_allowed, no_findings
from inspector.report.schema import Summary
from inspector.sources.proxy.credentials import CredentialFilter

NO_CALL = (
    "No model call was seen. Calls are seen where they reach httpx, requests, aiohttp or botocore in this process, so "
    "mock the transport, and not the SDK's own methods. For another process, use `prefix-inspect run`."
)


class Capture:
    """Use it in a `with`. Its options are those of `analyze`, such as `cache="anthropic"`."""

    def __init__(self, **options: Any) -> None:
        self._options, self._calls = options, list[Call]()

    def __enter__(self) -> Self:
        _CLIENTS.add(self._calls)
        return self

    def __exit__(self, *_: object) -> None:
        _CLIENTS.remove(self._calls)

    @property
    def records(self) -> list[dict[str, Any]]:
        """The calls so far, as the lines of a proxy's log."""
        return [call.record() for call in list(self._calls)]

    def report(self, **options: Any) -> Report:
        """Of the calls so far."""
        if not self._calls:
            raise UserError(NO_CALL)
        return analyze(self.records, **self._options | options)

    def assert_no_findings(self, allow: str | Iterable[str] = (), **options: Any) -> None:
        """`allow` has the kinds or the places of breaks that are meant, as in "compaction" or "tools"."""
        __tracebackhide__ = True
        check_allowed(allowed := (allow,) if isinstance(allow, str) else tuple(allow))
        if not self._calls:
            raise AssertionError(NO_CALL)
        summary = msgspec.convert(self.report(**options).json, Summary)
        passed, lines = no_findings(summary, allowed, "Pass allow={!r}")
        if not passed:
            raise AssertionError("\n".join(lines))


def capture(**options: Any) -> Capture:
    """Collects the model calls that this process makes inside a `with`, on any thread."""
    return Capture(**options)


class _Clients:
    """The clients are wrapped while any capture is open. Captures may overlap, and each gets every call."""

    def __init__(self) -> None:
        self._lock, self._credentials = threading.Lock(), CredentialFilter()
        self._open: list[list[Call]] = []
        self._wrapped: list[tuple[type, str, Method, Method]] = []

    def add(self, calls: list[Call]) -> None:
        with self._lock:
            for module, class_name, name, wrap in () if self._open else WRAPPED:
                try:
                    # An SDK may import its client only when it first sends.
                    owner = getattr(import_module(module), class_name)
                except ImportError:
                    continue
                original = getattr(owner, name)
                setattr(owner, name, wrapper := wrap(original, self._begin))
                self._wrapped.append((owner, name, original, wrapper))
            self._open = [*self._open, calls]

    def remove(self, calls: list[Call]) -> None:
        with self._lock:
            self._open = [other for other in self._open if other is not calls]
            while self._wrapped and not self._open:
                owner, name, original, wrapper = self._wrapped.pop()
                # A mock that was set over ours has to stay. If it later puts ours back, that only passes calls on.
                if getattr(owner, name) is wrapper:
                    setattr(owner, name, original)

    def _begin(self, method: str, url: str, encoding: str, body: object) -> Call | None:
        every = self._open
        if call := Call.of(method, url, encoding, body, self._credentials) if every else None:
            for calls in every:
                calls.append(call)
        return call


_CLIENTS = _Clients()
