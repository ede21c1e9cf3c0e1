"""Gathers the requests of one file after another, and what became of the records that gave none."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from io import SEEK_CUR, BufferedReader, BytesIO
from itertools import chain
from pathlib import Path
from typing import Any

from engine.errors import UserError, WorkError
from inspector.logs import times
from inspector.logs.batch import MOST_UNKNOWN, BatchMaker, RequestBatch, read_piece
from inspector.logs.duplicates import EqualFiles, Repeats, duplicates
from inspector.logs.envelopes.call import Entry, FileTotal, ModelCall, PassedOver
from inspector.logs.envelopes.table import is_in_envelope, open_envelopes, with_file_facts
from inspector.logs.errors import FixedCopy, NotALog, QuotingError, without_quotes
from inspector.logs.files import containers
from inspector.logs.files.compression import STDIN
from inspector.logs.files.containers import Container
from inspector.logs.files.json_records import json_lines
from inspector.logs.files.opencode_store import SQLITE_MAGIC, opencode_records
from inspector.logs.files.parquet_records import PARQUET_MAGIC, parquet_records
from inspector.logs.files.paths import Listed
from inspector.logs.files.pieces import PIECE_CHARS, FilePiece, pieces
from inspector.logs.files.sources import Source
from inspector.logs.files.stream import MAX_RECORD_CHARS, Record, as_text
from inspector.logs.format_names import ENVELOPES, FILE_FORMATS, TITLES
from inspector.logs.log import Input
from inspector.logs.numbering import Numbering
from inspector.logs.originals import LogFile
from inspector.logs.records import ReadOptions, working_field
from inspector.logs.request import FIXED_COPY, Place, Skipped
from inspector.logs.samples import path_of
from inspector.logs.server_facts import ServerFacts
from inspector.logs.store import StoredRequests
from inspector.logs.unknown_files import check_is_known
from inspector.runtime.progress import Meter
from inspector.runtime.scratch import Scratch
from inspector.runtime.wording import count
from inspector.runtime.workers import Workers

# Bad records beyond this many are only counted.
_MOST_LISTED = 100
# The requests in one pack, where a file is read in this process and not in pieces.
_BATCH = 256
# Hidden files; and the large bodies that Bedrock keeps beside its log, whose calls that log has already.
NEVER_A_LOG = re.compile(r"(^|/)(\.git/|\.[^/]*$|data/[^/]+_(in|out)put\.json(\.gz)?$)")
_NO_REQUEST = {
    Container.VLLM_LOG: "Run vLLM with --enable-log-requests.",
    Container.SGLANG_LOG: "Run SGLang with --log-requests --log-requests-level 3.",
}


class FileReader:
    """Gathers the requests of one file after another."""

    def __init__(self, options: ReadOptions, workers: Workers, meter: Meter, total_bytes: int) -> None:
        self.inputs, self.other_files, self.skipped, self.unlisted = list[Input](), list[str](), list[Skipped](), 0
        self.files: list[LogFile] = []
        self._scratch = Scratch()
        self.requests, self.promptless = StoredRequests(self._scratch), StoredRequests(self._scratch)
        # Set if a hash trace states its block size.
        self.block_size: int | None = None
        # For a log that has them only on a line that was skipped.
        self.server: ServerFacts | None = None
        # The files that our proxy wrote in front of a server.
        self.proxy_logs: set[str] = set()
        # Whether the cache was cleared since the last request that reached it.
        self._cleared = False
        self._options, self._workers, self._meter = options, workers, meter
        # Of all files: their size, that of those before this one, and the bytes read. 0 is unknown.
        self._total_bytes, self._earlier_bytes, self._read_bytes = total_bytes, 0, 0
        self._unknown: list[Any] = []
        self.fixed_copies: list[Listed] = []
        self._times_by_file: list[Iterable[float]] = []
        self._read_files, self._inputs_by_file = EqualFiles(), dict[str, Input]()
        self._file_numbers: dict[str, int] = {}
        self._repeats = Repeats()
        self._numbering = Numbering()
        # Whether anything in this file was a request or a call, if only a bad one.
        self._is_log = False

    def name_of(self, file: str | BytesIO) -> str:
        """A path can name a user, a project or a session, so a redacted report knows each file by a number."""
        if isinstance(file, BytesIO):
            return "records"
        if file == STDIN:
            return "standard input"
        if self._options.numbers_files:
            return f"file {self._file_numbers.setdefault(file, len(self._file_numbers) + 1)}"
        return file

    def read(self, listed: Listed, *, has_others: bool) -> None:
        file, name = listed.file, self.name_of(listed.file)
        is_comparable = has_others and size_of(file)
        original_file = self._read_files.equal_to(str(file)) if is_comparable else ""
        original = self._inputs_by_file.get(original_file)
        # Two files of one request each may be equal by right.
        if original and (sum(original.formats.values()) > 1 or path_of(original_file).samefile(path_of(str(file)))):
            self.inputs.append(Input(name, {}, {PassedOver.REPEATED.value: sum(original.formats.values())}))
            return
        self._numbering.begin_file()
        self._is_log = False
        num_inputs, num_skipped, unlisted = len(self.inputs), len(self.skipped), self.unlisted
        requests, promptless = StoredRequests(self._scratch), StoredRequests(self._scratch)
        num_unknown, unread, source = 0, None, Source(file, name)
        try:
            if not listed.is_named and NEVER_A_LOG.search(Path(str(file)).as_posix()):
                raise NotALog(name)
            with ExitStack() as stack:
                container, records = self._open(stack, stack.enter_context(source.open()), listed, name, has_others)
                for batch in self._batches(container, records, name, Path(str(file))):
                    num_unknown, unread = num_unknown + batch.num_unknown, unread or batch.unread_usage
                    # A broken file among others is reported. But settings in .json files often have comments.
                    self._is_log |= batch.is_broken and _ending(listed) != "json"
                    self._number_all(batch, name, requests, promptless)
                    share = min(self._read_bytes / max(self._total_bytes, 1), 1)
                    self._meter.at(self._numbering.next_index, share if self._total_bytes else None)
            if not (listed.is_named or self._is_log):
                raise NotALog(name)
            if not (self._options.format or self._options.field):
                check_is_known(name, [requests.profile, promptless.profile], num_unknown, unread)
        except NotALog as error:
            if isinstance(error, FixedCopy):
                self.fixed_copies.append(listed)
            elif listed.is_named:
                raise
            del self.inputs[num_inputs:], self.skipped[num_skipped:]
            self.unlisted = unlisted
            self._numbering.forget_file()
            self.other_files.append(name)
            return
        except UserError as error:
            if listed.is_named or isinstance(error, WorkError):
                raise
            del self.inputs[num_inputs:], self.skipped[num_skipped:]
            self.unlisted = unlisted
            self._skip(Skipped(Place(name, 1), str(error)))
            self.inputs.append(Input(name, {}))
            return
        finally:
            self._read_bytes = self._earlier_bytes = self._earlier_bytes + size_of(file)
        if container is Container.CSV and times.are_days(requests.profile.times + promptless.profile.times):
            requests, promptless = requests.changed(times.from_days), promptless.changed(times.from_days)
        self.files.append(LogFile(source, container, self._options))
        self.requests.join(requests)
        self.promptless.join(promptless)
        self._times_by_file.append(requests.profile.times + promptless.profile.times)
        if is_comparable:
            self._read_files.add(str(file))
            self._inputs_by_file[str(file)] = self.inputs[-1]

    def drop_duplicates(self) -> None:
        if not (found := duplicates([self.requests, self.promptless], self._times_by_file)):
            return
        self.requests, self.promptless = (
            store.replaced_by(request for request in store if request.index not in found)
            for store in (self.requests, self.promptless)
        )
        by_file = Counter(found.values())
        self.inputs = [given.without(by_file.pop(given.file, 0), PassedOver.REPEATED) for given in self.inputs]

    def _open(
        self, stack: ExitStack, source: BufferedReader, listed: Listed, name: str, has_others: bool
    ) -> tuple[Container, Iterator[Any]]:
        """The file's kind, and its records. JSON Lines come as batches, which workers may have read."""
        options = self._options
        if (first := source.peek(1024)).startswith(PARQUET_MAGIC):
            return Container.PARQUET, parquet_records(source, name)
        if first.startswith(SQLITE_MAGIC):
            return Container.SQLITE, opencode_records(listed.file, name)
        if first.startswith(FIXED_COPY.encode()) and has_others:
            raise FixedCopy(name)
        if options.has_envelopes and not options.format and _begins_with_export(source):
            return Container.JSON, self._read_export(source, name)
        stream = stack.enter_context(as_text(source, name))
        if options.format in FILE_FORMATS:
            container = Container(options.format)
        elif options.format is None or options.format in ENVELOPES:
            container = containers.detect(first, stream.head, name, _ending(listed), options.field)
        else:
            container = Container.JSON
        # Among other files, a text is more likely a README than prompts.
        if container is Container.TEXT and not (listed.is_named or options.format):
            raise NotALog(name)
        rest = containers.records(stream, container, name, options.field)
        if container is not Container.JSON or options.format in ENVELOPES:
            return container, rest
        return container, chain(self._read_pieces(pieces(stream, listed.file), name), rest)

    def _read_export(self, source: BufferedReader, name: str) -> Iterator[Record]:
        """Its records depend on each other, so workers are of no use, and its bytes need not become text first."""
        start = source.tell()

        def lines() -> Iterator[bytes]:
            while line := source.readline(MAX_RECORD_CHARS):
                self._read_bytes += len(line)
                yield line

        def careful() -> Iterator[Any]:
            source.seek(start)
            with as_text(source, name) as stream:
                yield from containers.records(stream, Container.JSON, name, None)

        return json_lines(lines(), 1, careful())

    def _read_pieces(self, cut: Iterator[FilePiece], file: str) -> Iterator[RequestBatch | Record]:
        """Enough pieces are cut first to tell whether workers are worth starting."""
        ahead, chars = deque[FilePiece](), 0
        for piece in cut:
            ahead.append(piece)
            chars += len(piece.text or "")
            if self._workers.start_for(
                len(ahead), self._numbering.next_index + piece.first_line, self._earlier_bytes + chars
            ):
                break
        cut = chain((ahead.popleft() for _ in range(len(ahead))), cut)
        read = partial(read_piece, file, self._options)
        for piece, batch in self._workers.paired(read, ((piece, piece) for piece in cut)):
            where = piece.location
            self._read_bytes = self._earlier_bytes + (where.start + where.size if where else 0)
            yield from piece.records() if batch is None else [batch]

    def _batches(self, container: Container, records: Iterator[Any], file: str, path: Path) -> Iterator[RequestBatch]:
        options, formats, passed_over, total = self._options, Counter[str | None](), Counter[str](), 0
        only = options.format if options.format in ENVELOPES else None
        entries: Iterator[tuple[str | None, Record | Entry | RequestBatch]] = (
            open_envelopes(records, file, only) if options.has_envelopes else ((None, record) for record in records)
        )
        file_format, is_empty = container.value if container in FILE_FORMATS else None, True
        maker = BatchMaker(file, options)

        def counted(batch: RequestBatch) -> RequestBatch:
            formats.update(read.format for read in batch.reads)
            passed_over.update(batch.passed_over)
            return batch

        for envelope, entry in entries:
            name, is_empty = envelope or file_format, False
            self._is_log |= envelope is not None or container in _NO_REQUEST
            if isinstance(entry, ModelCall) and envelope:
                entry = with_file_facts(entry, envelope, path)
            if isinstance(entry, ModelCall) and entry.id is not None:
                entry = self._repeats.unless_repeated(entry, name)
            if len(maker) >= (1 if isinstance(entry, RequestBatch) else _BATCH):
                yield counted(maker.take())
            if isinstance(entry, RequestBatch):
                yield counted(entry)
            elif isinstance(entry, FileTotal):
                total += entry.prompt_tokens
            elif isinstance(entry, PassedOver):
                passed_over[entry.value] += 1
            else:
                self.block_size = self.block_size or (entry.block_size if isinstance(entry, ModelCall) else None)
                maker.add(entry, name)
        yield counted(maker.take())
        if is_empty and container in _NO_REQUEST:
            reason = f"Taken for {TITLES[container]}, but it holds no request. {_NO_REQUEST[container]}"
            self._skip(Skipped(Place(file, 1), reason))
        named = {name: number for name, number in formats.most_common() if name}
        self.inputs.append(Input(file, named, dict(passed_over.most_common()), total))

    def _number_all(self, batch: RequestBatch, file: str, requests: StoredRequests, promptless: StoredRequests) -> None:
        self._is_log |= batch.is_log
        for facts in batch.servers:
            if facts.cache:
                self.server = facts
                self.proxy_logs.add(file)
        self._unknown += batch.unknown[: MOST_UNKNOWN - len(self._unknown)]
        indexes, promptless_indexes, after_clear = list[int](), list[int](), list[int]()
        for read in batch.reads:
            self._cleared |= read.after_clear
            if read.problem is not None:
                index = None if read.proxy_index is None else self._numbering.take(read.proxy_index)
                self._skip(Skipped(Place(file, read.line), read.problem, index))
            elif read.has_prompt:
                indexes.append(self._numbering.take(read.proxy_index))
                if self._cleared:
                    after_clear.append(indexes[-1])
                    self._cleared = False
            else:
                promptless_indexes.append(self._numbering.take(read.proxy_index))
        requests.add_numbered(batch.with_prompt, indexes, after_clear)
        promptless.add_numbered(batch.promptless, promptless_indexes)

    def _skip(self, skipped: Skipped) -> None:
        # A numbered record is always listed, as `explain` can be asked for it.
        if len(self.skipped) < _MOST_LISTED or skipped.index is not None:
            self.skipped.append(skipped)
        else:
            self.unlisted += 1

    def field_hint(self) -> str | None:
        return working_field(self._unknown, self._options)

    def refusal(self) -> UserError:
        hint = f" Pass --field {path}." if (path := self.field_hint()) else ""
        if self.skipped:
            skip = self.skipped[0]
            lead = f"No record could be used ({len(self.skipped) + self.unlisted:,} tried). {skip.place}: "
            return QuotingError(lead + skip.reason + hint, f"{lead}{without_quotes(skip.reason).rstrip('.')}.{hint}")
        if not self.inputs:
            files = count(len(self.other_files), "file")
            example = f", such as {self.other_files[0]}" if self.other_files else ""
            return UserError(f"Found no log among {files}{example}.{hint or ' Pass a file by name to learn why.'}")
        names = ", ".join(given.file for given in self.inputs[:3]) + (", …" if len(self.inputs) > 3 else "")
        if self.promptless:
            return UserError(f"{names}: every prompt is empty.")
        others = sum((Counter(given.passed_over) for given in self.inputs), Counter[str]())
        holds = " and ".join(count(number, noun) for noun, number in others.items())
        if holds:
            return UserError(f"{names}: the log holds only {holds}.")
        return UserError(f"{names}: the log is empty, or holds no request.")


def _ending(listed: Listed) -> str:
    return containers.ending_of(listed.file) if isinstance(listed.file, str) else ""


def _begins_with_export(source: BufferedReader) -> bool:
    """Only of a plain file, which can be read again from its start."""
    if not (isinstance(source, BufferedReader) and source.seekable()):
        return False
    line = source.readline(PIECE_CHARS)
    source.seek(-len(line), SEEK_CUR)
    return line.startswith(b"{") and any(is_in_envelope(record.value) for record in json_lines([line], 1, ()))


def size_of(file: str | BytesIO) -> int:
    """0 where it is unknown."""
    try:
        return path_of(file).stat().st_size if isinstance(file, str) else 0
    except (OSError, ValueError, UserError):
        return 0
