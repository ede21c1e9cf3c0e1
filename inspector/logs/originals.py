"""Reads a log's files again, for the records that its requests came from."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice, takewhile
from typing import Any

from msgspec import Struct

from inspector.logs.envelopes.call import ModelCall
from inspector.logs.envelopes.table import open_envelopes
from inspector.logs.files import containers
from inspector.logs.files.containers import Container
from inspector.logs.files.opencode_store import opencode_records
from inspector.logs.files.parquet_records import parquet_records
from inspector.logs.files.sources import Source
from inspector.logs.files.stream import Record, as_text
from inspector.logs.format_names import ENVELOPES
from inspector.logs.records import ReadOptions, read_call, read_plain
from inspector.logs.request import Place, Request


class Original(Struct, frozen=True):
    place: Place
    entry: Record | ModelCall
    # As it reads by itself. Empty if it was skipped.
    requests: list[Request]


class LogFile(Struct, frozen=True):
    source: Source
    container: Container
    options: ReadOptions

    def originals(self, line: int | None = None) -> Iterator[Original]:
        """All of them, or those that begin on that line. Lines of JSON before it are not parsed."""
        name, options = self.source.name, self.options
        with ExitStack() as stack:
            records: Iterator[Any]
            data = stack.enter_context(self.source.open())
            if self.container is Container.PARQUET:
                records = parquet_records(data, name)
            elif self.container is Container.SQLITE:
                records = opencode_records(self.source.file, name)
            else:
                stream = stack.enter_context(as_text(data, name))
                if line and self.container is Container.JSON:
                    next(islice(stream.lines(), line - 1, line - 1), None)
                records = containers.records(stream, self.container, name, options.field)
            if line:
                calls = (record for record in records if getattr(record, "line", 0) >= line)
                records = takewhile(lambda record: record.line == line, calls)
            if options.has_envelopes:
                only = options.format if options.format in ENVELOPES else None
                records = (entry for _, entry in open_envelopes(records, name, only))
            for entry in records:
                if isinstance(entry, Record | ModelCall):
                    yield Original(Place(name, entry.line), entry, self._read(entry))

    def lines(self) -> Iterator[str | None]:
        with self.source.open() as data, as_text(data, self.source.name) as stream:
            yield from stream.lines()

    def _read(self, entry: Record | ModelCall) -> list[Request]:
        if isinstance(entry, Record) and entry.problem:
            return []
        results = (
            read_call(entry, "", self.options)
            if isinstance(entry, ModelCall)
            else read_plain(entry.value, self.options)
        )
        return [result[1] for result in results if isinstance(result, tuple)]
