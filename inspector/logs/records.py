"""From one record or call to its requests, as `--format`, `--field` and `--tenant-field` have it read."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from engine.errors import RequestError
from inspector.logs.envelopes.call import ModelCall, requests_of
from inspector.logs.errors import UnknownShape
from inspector.logs.fields import at_path, canonical, fields, label, unquoted
from inspector.logs.format_names import ENVELOPES, FILE_FORMATS
from inspector.logs.formats.metadata import with_metadata
from inspector.logs.formats.other_fields import with_other_fields
from inspector.logs.formats.table import PROMPT_KEYS, read_record
from inspector.logs.request import Caveat, Missing, Request

# Where a wrapper keeps the request, and so where a tenant's field may be.
_BODIES = ("", "body.", "request.", "request.body.")
# As `--replica-field`, it gives each file a replica.
BY_FILE = "file"
# A request with its format's name, or why it is skipped.
ReadResult = tuple[str, Request] | RequestError

# For `working_field`.
_DEPTH = 5
_REQUEST_KEYS = frozenset({*PROMPT_KEYS, "contents", "hash_ids", "conversations", "request"})
_PROMPT_KEY = re.compile("prompt|question|query|message|instruction|content|text|input|utterance")
# Any other key would need quotes in a shell, or is prompt text itself.
_PLAIN_KEY = re.compile(r"[\w@.-]{1,60}")


class ReadOptions(Struct, frozen=True):
    format: str | None = None
    field: str | None = None
    tenant_field: str | None = None
    # Settles a hash trace's block size where its counts leave that open.
    block_size: int | None = None
    group_field: str | None = None
    numbers_files: bool = False
    replica_field: str | None = None

    @property
    def has_envelopes(self) -> bool:
        return not self.field and self.format in (None, "csv", *ENVELOPES)


def read_call(call: ModelCall, name: str, options: ReadOptions) -> Iterator[ReadResult]:
    try:
        beside = call.source if isinstance(call.source, dict) else {}
        logged = {"request": call.request, **call.facts, **beside, **call.headers, "response": call.response}
        requests = with_other_fields(requests_of(call), logged)
        requests = _with_users_fields(requests, [call.source, call.request, call.facts], options)
    except RequestError as error:
        yield error
    else:
        yield from ((name, request) for request in requests)


def read_plain(record: Any, options: ReadOptions) -> Iterator[ReadResult]:
    """For a record that is in no envelope."""
    record_format = None if options.format in (*FILE_FORMATS, *ENVELOPES) else options.format
    bodies = [record]
    if options.field:
        found = unquoted(at_path(record, options.field))
        if found is None:
            yield UnknownShape(f"The record has no field '{options.field}'.")
            return
        parent, _, key = options.field.rpartition(".")
        if canonical(key) in ("messages", "hash_ids", "contents") and isinstance(found, list):
            # Tools and the salt stand beside the messages.
            beside = unquoted(at_path(record, parent))
            found = {**beside, key: found} if isinstance(beside, dict) and key in beside else {key: found}
        bodies = found if _is_list_of_records(found) else [found]
    for body in bodies:
        try:
            name, requests = read_record(body, record_format)
            if options.field and isinstance(record, dict):
                requests = with_other_fields(with_metadata(requests, _wrapper(record)), record)
            requests = _with_users_fields(requests, [record, body], options)
        except RequestError as error:
            yield error
        else:
            yield from ((name, request) for request in requests)


def _wrapper(record: dict[str, Any]) -> dict[str, Any]:
    # The user has said where the prompt is, so ids elsewhere in the record do not replace it.
    return {key: value for key, value in fields(record, "The record").items() if key != "prompt_token_ids"}


def _is_list_of_records(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return not isinstance(value[0], int) and not (isinstance(value[0], dict) and "role" in map(canonical, value[0]))


def no_tenant(options: ReadOptions) -> Caveat:
    return Caveat(f"No '{options.tenant_field}', so these keep the partition they had.", estimate=False)


def _value_at(path: str, places: list[Any]) -> Any:
    values = (at_path(place, f"{body}{path}") for place in places for body in _BODIES)
    return next((value for value in values if value is not None), None)


def _with_users_fields(requests: list[Request], places: list[Any], options: ReadOptions) -> list[Request]:
    if options.group_field and (value := _value_at(options.group_field, places)) is not None:
        group = json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list | bool) else value
        requests = [replace(request, group=label(group, options.group_field)) for request in requests]
    if options.replica_field not in (None, BY_FILE) and options.replica_field:
        name = label(_value_at(options.replica_field, places), options.replica_field)
        requests = [replace(request, replica=name) for request in requests]
    if not options.tenant_field:
        return requests
    tenant = label(_value_at(options.tenant_field, places), options.tenant_field)
    if tenant is None:
        return [replace(request, caveats=(*request.caveats, no_tenant(options))) for request in requests]

    def within(salt: str | None) -> str:
        """A logged salt still holds: the field splits its partition further."""
        return f"{tenant} ({salt})" if salt else tenant

    plain = (None if one.salt_without_key is None else within(one.salt_without_key) for one in requests)
    return [replace(r, salt=within(r.salt), salt_without_key=salt) for r, salt in zip(requests, plain, strict=True)]


def working_field(records: Sequence[Any], options: ReadOptions) -> str | None:
    """A `--field` that was tried on all of `records`, and reads them. A whole request is preferred to a string."""
    candidates = sorted(_candidates(records[0], _DEPTH), key=lambda found: found[0]) if records else []
    for _, path in candidates[:20]:
        if all(_has_prompts(record, replace(options, field=path, tenant_field=None)) for record in records):
            return path
    return None


def _has_prompts(record: Any, options: ReadOptions) -> bool:
    results = list(read_plain(record, options))
    return bool(results) and all(isinstance(r, tuple) and not isinstance(r[1].prompt, Missing) for r in results)


def _candidates(record: Any, depth: int) -> Iterator[tuple[float, str]]:
    for key, held in record.items() if isinstance(record, dict) and depth else ():
        if not _PLAIN_KEY.fullmatch(key):
            continue
        value = unquoted(held)
        inner = value[0] if isinstance(value, list) and value else value
        if isinstance(inner, dict):
            names = set(map(canonical, inner))
            if names & _REQUEST_KEYS or ("role" in names and inner is not value):
                yield 0, key
            # A path into a list would read its first item alone, and lose the rest.
            if inner is value or len(value) == 1:
                step = key if inner is value else f"{key}.0"
                yield from ((rank, f"{step}.{path}") for rank, path in _candidates(inner, depth - 1))
        elif isinstance(inner, str) and " " in inner and _PROMPT_KEY.search(canonical(key)):
            yield 1 + 1 / len(inner), key
