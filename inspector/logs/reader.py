"""Reads log files into requests, in the order that they replay."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine.errors import RequestError, UserError
from inspector.logs import times
from inspector.logs.envelopes.call import Call, Entry, FileTotal, PassedOver
from inspector.logs.envelopes.table import opened
from inspector.logs.errors import NotALog, QuotingError, UnknownShape, without_quotes
from inspector.logs.field_hint import working_path
from inspector.logs.fields import whole_number
from inspector.logs.files import containers
from inspector.logs.files.compression import STDIN, open_bytes
from inspector.logs.files.containers import Container
from inspector.logs.files.parquet_records import PARQUET_MAGIC, parquet_records
from inspector.logs.files.paths import Listed, expand
from inspector.logs.files.stream import TOO_LARGE, Record, as_text
from inspector.logs.format_names import ENVELOPES, FILE_FORMATS, TITLES
from inspector.logs.formats import hash_trace, usage
from inspector.logs.records import ReadOptions, no_tenant, read_call, read_plain
from inspector.logs.request import CACHE_CLEARED, PROXY_LOG, Hashes, Input, Log, Missing, Place, Request, Skipped
from inspector.logs.server_facts import SERVER, ServerFacts, facts_in
from inspector.logs.sharing import Sharing
from inspector.logs.truncation import CUT, is_cut
from inspector.wording import count

# Bad records beyond so many are only counted.
MOST_LISTED = 100
# So many records of an unknown shape are kept, to try a `--field` on.
_TRIED = 20
# Hidden files; and the large bodies that Bedrock keeps beside its log, whose calls that log has already.
_NEVER_A_LOG = re.compile(r"(^|/)(\.git/|\.[^/]*$|data/[^/]+_(in|out)put\.json(\.gz)?$)")
_NO_REQUEST = {
    Container.VLLM_LOG: "Run vLLM with --enable-log-requests.",
    Container.SGLANG_LOG: "Run SGLang with --log-requests --log-requests-level 3.",
}


def read_logs(files: Iterable[str | BytesIO], options: ReadOptions | None = None) -> Log:
    """This is the one place where a log is gathered, as its order and a trace's block size depend on all of it."""
    options = options or ReadOptions()
    reader = _LogReader(options)
    requests = usage.with_zeros([request for listed in expand(files) for request in reader.read(listed)])
    promptless = [request for request in requests if isinstance(request.prompt, Missing)]
    requests = [request for request in requests if not isinstance(request.prompt, Missing)]
    trace_block_size = _check_trace(requests, reader.skipped, reader.block_size or options.block_size)
    if not (requests or any(request.is_partial for request in promptless)):
        raise reader.refusal(len(promptless))
    if options.tenant_field and all(no_tenant(options) in request.caveats for request in (*requests, *promptless)):
        raise UserError(f"No record has the field '{options.tenant_field}'. Check --tenant-field.")
    return Log(
        times.in_time_order(requests),
        reader.skipped,
        reader.inputs,
        any(request.time is not None for request in requests or promptless),
        trace_block_size,
        promptless,
        reader.unlisted,
        reader.other_files,
        None if requests else reader.field_hint(),
        next(iter(reader.servers), None),
        ["The logs are of servers that differ. The first one's settings are used for all."] * (len(reader.servers) > 1),
    )


class _LogReader:
    """Gives the requests of one file after another, and numbers them."""

    def __init__(self, options: ReadOptions) -> None:
        self.inputs, self.other_files, self.skipped, self.unlisted = list[Input](), list[str](), list[Skipped](), 0
        # That of a hash trace which states its own.
        self.block_size: int | None = None
        self.servers: dict[ServerFacts, None] = {}
        # Whether the cache was cleared since the last request that reached it.
        self._cleared = False
        self._options = options
        self._sharing = Sharing()
        self._unknown: list[Any] = []
        # The session of each call that has an id, and the sessions that go on from another.
        self._session_of: dict[tuple[str | None, Hashable], object] = {}
        self._resumes: dict[str, object] = {}
        self._next_index = 0
        # What the proxy's numbers are counted from, and the numbers given out in this file.
        self._base, self._taken = 0, set[int]()
        # Whether anything in this file was a request or a call, if only a bad one.
        self._is_log = False

    def read(self, listed: Listed) -> list[Request]:
        file = listed.file
        name = "records" if isinstance(file, BytesIO) else "standard input" if file == STDIN else file
        self._base, self._taken, self._is_log = self._next_index, set(), False
        num_inputs, num_skipped, unlisted = len(self.inputs), len(self.skipped), self.unlisted
        try:
            with ExitStack() as stack:
                container, records = self._open(stack, listed, name)
                requests = list(self._requests(container, records, name))
            if not (listed.is_named or self._is_log):
                raise NotALog(name)
        except NotALog:
            if listed.is_named:
                raise
            del self.inputs[num_inputs:], self.skipped[num_skipped:]
            self.unlisted, self._next_index = unlisted, self._base
            self.other_files.append(name)
            return []
        except UserError as error:
            if listed.is_named:
                raise
            self._skip(Skipped(Place(name, 1), str(error)))
            self.inputs.append(Input(name, {}))
            return []
        return times.from_spreadsheet(requests) if container is Container.CSV else requests

    def _open(self, stack: ExitStack, listed: Listed, name: str) -> tuple[Container, Iterator[Record | Entry]]:
        options = self._options
        if not listed.is_named and _NEVER_A_LOG.search(Path(name).as_posix()):
            raise NotALog(name)
        source = stack.enter_context(open_bytes(listed.file, name))
        if (first := source.peek(1024)).startswith(PARQUET_MAGIC):
            return Container.PARQUET, parquet_records(source, name)
        stream = stack.enter_context(as_text(source, name))
        if options.format in FILE_FORMATS:
            container = Container(options.format)
        elif options.format is None or options.format in ENVELOPES:
            container = containers.detect(first, stream.head, name, options.field)
        else:
            container = Container.JSON
        # Among other files, a text is more likely a README than prompts.
        if container is Container.TEXT and not (listed.is_named or options.format):
            raise NotALog(name)
        return container, containers.records(stream, container, name, options.field)

    def _requests(self, container: Container, records: Iterator[Record | Entry], file: str) -> Iterator[Request]:
        options, formats, passed_over, total = self._options, Counter[str](), Counter[str](), 0
        has_envelopes = not options.field and options.format in (None, "csv", *ENVELOPES)
        only = options.format if options.format in ENVELOPES else None
        entries = opened(records, file, only) if has_envelopes else ((None, record) for record in records)
        own_name, is_empty = container.value if container in FILE_FORMATS else None, True
        for envelope, entry in entries:
            name, is_empty = envelope or own_name, False
            self._is_log |= envelope is not None or container in _NO_REQUEST
            if isinstance(entry, Call) and entry.id is not None:
                entry = self._once(entry, name)
            if isinstance(entry, FileTotal):
                total += entry.prompt_tokens
            elif isinstance(entry, PassedOver):
                passed_over[entry.value] += 1
            else:
                for format_name, request in self._numbered(entry, Place(file, entry.line), name):
                    formats[name or format_name] += 1
                    yield request
        if is_empty and container in _NO_REQUEST:
            reason = f"Taken for {TITLES[container]}, but it holds no request. {_NO_REQUEST[container]}"
            self._skip(Skipped(Place(file, 1), reason))
        self.inputs.append(Input(file, dict(formats.most_common()), dict(passed_over.most_common()), total))

    def _once(self, call: Call, name: str | None) -> Call | PassedOver:
        """A session that begins with another's calls is that one, resumed."""
        session = call.facts.get("session_id")
        if (name, call.id) in self._session_of:
            self._resumes.update({str(session): self._session_of[name, call.id]} if session else {})
            return PassedOver.REPEATED
        session = self._session_of[name, call.id] = self._resumes.get(str(session), session)
        return replace(call, facts={**call.facts, "session_id": session})

    def _numbered(self, entry: Record | Call, place: Place, name: str | None) -> Iterator[tuple[str, Request]]:
        results: Iterable[tuple[str, Request] | RequestError]
        logged = None
        if isinstance(entry, Call):
            results, self.block_size = read_call(entry, str(name), self._options), self.block_size or entry.block_size
        elif entry.problem:
            # A broken file among others is reported. But settings in .json files often have comments.
            results = [RequestError(entry.problem)]
            self._is_log |= entry.problem == TOO_LARGE or not place.file.endswith(".json")
        else:
            results = read_plain(entry.value, self._options)
            is_proxys = isinstance(entry.value, dict) and PROXY_LOG in entry.value
            logged = whole_number(entry.value.get("index")) if is_proxys else None
            if is_proxys:
                self._cleared |= entry.value.get(CACHE_CLEARED) is True
                self.servers.update({facts: None} if (facts := facts_in(entry.value.get(SERVER))) else {})
        for at, result in enumerate(results):
            if isinstance(entry, Record) and not entry.problem:
                self._note_shape(entry.value, result)
            if isinstance(result, RequestError):
                self._skip(Skipped(place, str(result), None if logged is None else self._number(logged + at)))
                continue
            format_name, request = result
            caveats = (*request.caveats, CUT) if is_cut(request) else request.caveats
            prompt, index = self._sharing.of(request.prompt), self._number(None if logged is None else logged + at)
            cleared, self._cleared = self._cleared, False
            yield (
                format_name,
                replace(request, prompt=prompt, place=place, index=index, caveats=caveats, after_clear=cleared),
            )

    def _note_shape(self, value: object, result: tuple[str, Request] | RequestError) -> None:
        # A list of strings is prompts when the user names its file, and more likely something else in a folder.
        self._is_log |= isinstance(value, dict) and not isinstance(result, UnknownShape)
        lacks_prompt = (
            isinstance(result[1].prompt, Missing) if isinstance(result, tuple) else isinstance(result, UnknownShape)
        )
        if lacks_prompt and len(self._unknown) < _TRIED:
            self._unknown.append(value)

    def _skip(self, skipped: Skipped) -> None:
        # One with a number can be asked for by it.
        if len(self.skipped) < MOST_LISTED or skipped.index is not None:
            self.skipped.append(skipped)
        else:
            self.unlisted += 1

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

    def field_hint(self) -> str | None:
        def reads(record: Any, path: str) -> bool:
            results = list(read_plain(record, replace(self._options, field=path, tenant_field=None)))
            return bool(results) and all(isinstance(r, tuple) and not isinstance(r[1].prompt, Missing) for r in results)

        return working_path(self._unknown, reads)

    def refusal(self, empty_prompts: int) -> UserError:
        hint = f" Pass --field {path}." if (path := self.field_hint()) else ""
        if self.skipped:
            skip = self.skipped[0]
            lead = f"No record could be used ({len(self.skipped) + self.unlisted:,} tried). {skip.place}: "
            return QuotingError(lead + skip.reason + hint, f"{lead}{without_quotes(skip.reason).rstrip('.')}.{hint}")
        if not self.inputs:
            seen = f"among {count(len(self.other_files), 'file')}" + "".join(
                f", such as {f}" for f in self.other_files[:1]
            )
            return UserError(f"Found no log {seen}.{hint or ' Pass a file by name to learn why.'}")
        names = ", ".join(given.file for given in self.inputs[:3]) + ", …" * (len(self.inputs) > 3)
        if empty_prompts:
            return UserError(f"{names}: every prompt is empty.")
        others = sum((Counter(given.passed_over) for given in self.inputs), Counter[str]())
        holds = " and ".join(count(number, noun) for noun, number in others.items())
        return UserError(
            f"{names}: the log holds only {holds}." if holds else f"{names}: the log is empty, or holds no request."
        )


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
