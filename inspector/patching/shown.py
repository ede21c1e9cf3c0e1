"""One real request before and after a step of the plan."""

from typing import NamedTuple

from inspector.logs import writer
from inspector.logs.log import Log
from inspector.logs.request import Provider, Request
from inspector.patching.differences import FieldEdit, differences

_MOST = 4


class ShownEdits(NamedTuple):
    edits: list[FieldEdit]
    # How many further edits the request has.
    more: int


def edits_shown(
    log: Log | None, logged: Request, before: Request, after: Request, provider: Provider | None = None
) -> ShownEdits:
    """`logged` is the request of its report, with no fix. `provider` is that of its cache, if its name does not tell."""
    found = list(differences(writer.record(before), writer.record(after)))
    return ShownEdits(found[:_MOST], len(found[_MOST:]))
