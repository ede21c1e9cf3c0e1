"""The rows of a Parquet file, numbered from 1."""

import io
from collections.abc import Iterator
from itertools import count
from typing import Any

from engine.errors import UserError, first_line
from engine.optional import require
from inspector.logs.files.stream import Record

# With the byte that follows it in every such file, as a text may begin with those letters too.
PARQUET_MAGIC = b"PAR1\x15"
_BATCH = 64


def parquet_records(source: io.BufferedReader, name: str) -> Iterator[Record]:
    require(f"The Parquet file {name}", "pyarrow")
    import pyarrow
    from pyarrow import parquet

    numbers = count(1)
    try:
        # Its index is at its end.
        table = parquet.ParquetFile(source if source.seekable() else io.BytesIO(source.read()))
        # Python's dates and times hold neither nanoseconds nor years past 9999.
        schema = pyarrow.schema(
            column.with_type(pyarrow.string()) if pyarrow.types.is_temporal(column.type) else column
            for column in table.schema_arrow
        )
        for batch in table.iter_batches(_BATCH):
            for row in batch.cast(schema).to_pylist(maps_as_pydicts="strict"):
                yield Record(next(numbers), _as_json(row))
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise UserError(f"{name} is a Parquet file that is damaged or cut short: {first_line(error)}") from error


def _as_json(value: Any) -> Any:
    """A column gives each object the keys of all the others, as nulls. In a tool's schema they would be prompt text."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return value if value and isinstance(value[0], int) else list(map(_as_json, value))
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if value is None or isinstance(value, str | int | float) else str(value)
