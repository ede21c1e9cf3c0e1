"""One real request before and after a step of the plan."""

import re
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from engine.errors import UserError
from inspector.logs.log import Log
from inspector.logs.request import Provider, Request
from inspector.patching.bodies import history, turns
from inspector.patching.differences import FieldEdit, differences
from inspector.patching.fixed_log import is_same_call
from inspector.patching.prompts import Sent
from inspector.patching.records import Logged, logged_in, plain, unless_unwritable

_MOST = 4


class ShownEdits(NamedTuple):
    edits: list[FieldEdit]
    # How many further edits the request has.
    more: int


def edits_shown(
    log: Log, logged: Request, before: Request, after: Request, provider: Provider | None = None
) -> ShownEdits:
    """`logged` is the request of its report, with no fix. `provider` is its cache's, where its model does not tell."""
    old, new = (plain(replace(one, output=None, server_ids=None), provider).record for one in (before, after))
    # The file may be gone by now.
    with unless_unwritable(), suppress(UserError, OSError):
        if found := _find(log, logged):
            # A chained request is shown as it was sent, unless the step changes the length of its history.
            held = len(history(found.own, logged))
            if held and len({len(turns(one)) for one in (logged, before, after)}) > 1:
                held = 0
            sides = [found.fixed(logged, one, Sent(found.dialect), provider, held) for one in (before, after)]
            old, new = ({"model": one.model} | side.body for one, side in zip((before, after), sides, strict=True))
    edits = sorted(differences(old, new), key=lambda edit: edit.path.startswith(("messages", "input", "contents")))
    # One of each kind is chosen first, or a change to every turn would hide the others.
    kinds = [re.sub(r"\d+", "", edit.path) for edit in edits]
    chosen = sorted(range(len(edits)), key=lambda at: kinds.index(kinds[at]) < at)[:_MOST]
    return ShownEdits([edits[at] for at in sorted(chosen)], len(edits) - len(chosen))


def _find(log: Log, logged: Request) -> Logged | None:
    for file in (file for file in log.files if file.source.name == logged.place.file):
        for original in file.originals(logged.place.line):
            if len(original.requests) == 1 and is_same_call(original.requests[0], logged):
                return logged_in(original.entry, file.options.field)
    return None
