"""Reads log files into requests, in the order that they replay."""

from collections import Counter
from collections.abc import Iterable, Iterator
from io import BytesIO
from itertools import chain
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from engine.errors import RequestError, UserError
from inspector.logs.fields import at_path, canonical, fields, label, unquoted, whole_number
from inspector.logs.files import containers
from inspector.logs.files.stream import STDIN, open_text
from inspector.logs.format_names import FILE_FORMATS, TITLES
from inspector.logs.formats import hash_trace
from inspector.logs.formats.envelope import with_envelope
from inspector.logs.formats.table import read_record
from inspector.logs.request import PROXY_LOG, Caveat, Hashes, Input, Log, Place, Request, Skipped
from inspector.logs.sharing import Sharing
from inspector.logs.times import in_time_order
from inspector.logs.truncation import CUT, is_cut

# Where a wrapper keeps the request, and so where a tenant's field may be.
_BODIES = ("", "body.", "request.", "request.body.")


class ReadOptions(Struct, frozen=True):
    format: str | None = None
    field: str | None = None
    tenant_field: str | None = None
    # Settles a hash trace's block size where its counts leave that open.
    block_size: int | None = None


def read_logs(files: Iterable[str | BytesIO], options: ReadOptions | None = None) -> Log:
    """This is the one place where a log is gathered, as its order and a trace's block size depend on all of it."""
    options = options or ReadOptions()
    reader, requests, skipped = LogReader(options), list[Request](), list[Skipped]()
    for item in chain.from_iterable(map(reader.read, files)):
        requests.append(item) if isinstance(item, Request) else skipped.append(item)
    trace_block_size = _check_trace(requests, skipped, options.block_size)
    if not requests:
        if not skipped:
            names = ", ".join(given.file for given in reader.inputs)
            raise UserError(f"{names}: the log is empty, or holds no request.")
        raise UserError(f"No record could be used ({len(skipped):,} tried). {skipped[0].place}: {skipped[0].reason}")
    if options.tenant_field and all(_no_tenant(options) in request.caveats for request in requests):
        raise UserError(f"No record has the field '{options.tenant_field}'. Check --tenant-field.")
    by_time = any(request.time is not None for request in requests)
    return Log(in_time_order(requests), skipped, reader.inputs, by_time, trace_block_size)


class LogReader:
    """Gives the requests of one file after another as they are read, and numbers them."""

    def __init__(self, options: ReadOptions) -> None:
        # One for each file that has been read to its end.
        self.inputs: list[Input] = []
        self._options = options
        self._sharing = Sharing()
        self._next_index = 0
        # What the proxy's numbers are counted from, and the numbers given out in this file.
        self._base, self._taken = 0, set[int]()

    def read(self, file: str | BytesIO) -> Iterator[Request | Skipped]:
        name = "records" if isinstance(file, BytesIO) else "standard input" if file == STDIN else file
        options, formats, empty = self._options, Counter[str](), True
        self._base, self._taken = self._next_index, set()
        with open_text(file, name) as stream:
            if options.format is None:
                container = containers.detect(stream, name, options.field)
            else:
                container = options.format if options.format in FILE_FORMATS else containers.JSON
            for record in containers.records(stream, container, name, options.field):
                place, empty = Place(name, record.line), False
                logged = whole_number(record.value.get("index")) if _is_proxys(record.value) else None
                results = _read(record.value, options) if record.problem is None else [RequestError(record.problem)]
                for at, result in enumerate(results):
                    if isinstance(result, RequestError):
                        yield Skipped(place, str(result), None if logged is None else self._number(logged + at))
                        continue
                    format_name, request = result
                    formats[format_name if container == containers.JSON else container] += 1
                    caveats = (*request.caveats, CUT) if is_cut(request) else request.caveats
                    prompt, index = (
                        self._sharing.of(request.prompt),
                        self._number(None if logged is None else logged + at),
                    )
                    yield replace(request, prompt=prompt, place=place, index=index, caveats=caveats)
        if empty and container == "vllm-log":
            reason = f"Taken for {TITLES[container]}, but it holds no request. Run vLLM with --enable-log-requests."
            yield Skipped(Place(name, 1), reason)
        self.inputs.append(Input(name, dict(formats.most_common())))

    def _number(self, logged: int | None) -> int:
        """The proxy numbers requests as they arrive and logs them as they end, so its numbers are kept."""
        index = self._next_index
        if logged is not None:
            if self._base + logged in self._taken:
                # Logs were joined, and the next one begins here.
                self._base = self._next_index
            index = self._base + logged
        self._taken.add(index)
        self._next_index = max(self._next_index, index + 1)
        return index


def _is_proxys(record: object) -> bool:
    return isinstance(record, dict) and PROXY_LOG in record


def _read(record: Any, options: ReadOptions) -> Iterator[tuple[str, Request] | RequestError]:
    record_format = None if options.format in FILE_FORMATS else options.format
    bodies = [record]
    if options.field:
        found = unquoted(at_path(record, options.field))
        if found is None:
            yield RequestError(f"The record has no field '{options.field}'.")
            return
        parent, _, key = options.field.rpartition(".")
        if canonical(key) in ("messages", "hash_ids") and isinstance(found, list):
            # Tools and the salt stand beside the messages.
            beside = unquoted(at_path(record, parent))
            found = {**beside, key: found} if isinstance(beside, dict) and key in beside else {key: found}
        bodies = found if _is_list_of_records(found) else [found]
    for body in bodies:
        try:
            name, requests = read_record(body, record_format)
            if options.field and isinstance(record, dict):
                requests = with_envelope(requests, _wrapper(record))
            if options.tenant_field:
                requests = _with_tenant(requests, [record, body], options)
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


def _no_tenant(options: ReadOptions) -> Caveat:
    return Caveat(f"No '{options.tenant_field}', so these keep the partition they had.", estimate=False)


def _with_tenant(requests: list[Request], places: list[Any], options: ReadOptions) -> list[Request]:
    values = (at_path(place, f"{body}{options.tenant_field}") for place in places for body in _BODIES)
    tenant = label(next((value for value in values if value is not None), None), str(options.tenant_field))
    if tenant is None:
        return [replace(request, caveats=(*request.caveats, _no_tenant(options))) for request in requests]
    # A logged salt still holds: the field splits its partition further.
    return [replace(request, salt=f"{tenant} ({request.salt})" if request.salt else tenant) for request in requests]


def _check_trace(requests: list[Request], skipped: list[Skipped], given: int | None) -> int | None:
    """Find a hash trace's block size, and move the records that do not fit it to `skipped`."""
    prompts = [request.prompt for request in requests if isinstance(request.prompt, Hashes)]
    if not prompts:
        return None
    size = hash_trace.block_size_of(prompts, given)
    kept = []
    for request in requests:
        if isinstance(prompt := request.prompt, Hashes) and not hash_trace.fits(prompt, size):
            reason = f"{len(prompt.ids):,} hash_ids do not fit {prompt.num_tokens:,} tokens in blocks of {size}."
            skipped.append(Skipped(request.place, reason, request.index))
        else:
            kept.append(request)
    requests[:] = kept
    return size
