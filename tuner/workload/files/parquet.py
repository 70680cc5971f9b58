"""Stream a Parquet file. Its rows are numbered as lines are."""

import gzip
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from tuner.errors import InputError
from tuner.workload.files.cells import Column, Lines, Table

_BATCH_ROWS = 8192


def parquet_table(path: Path) -> Table:
    def read(wanted: Collection[str]) -> Iterator[tuple[Lines, dict[str, Column]]]:
        first = 1
        with _opened(path) as file:
            for batch in file.iter_batches(_BATCH_ROWS, columns=list(wanted), use_threads=False):
                if batch.num_rows:
                    yield range(first, first + batch.num_rows), {name: _plain(batch.column(name)) for name in wanted}
                first += batch.num_rows

    with _opened(path) as file:
        return Table(file.schema_arrow.names, read)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as raw:
            source = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else str(path)
            with parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False) as file:
                yield file
    except (pyarrow.ArrowException, OSError, EOFError) as error:
        raise InputError(f"{path}: the Parquet file is cut or damaged ({error}); copy it again") from None


def _plain(column: Column) -> Column:
    """Dates and bytes become text, so that they are read as those of a CSV file are."""
    types = pyarrow.types
    if types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if types.is_duration(column.type):
        return [None if each is None else each.total_seconds() for each in column.to_pylist()]
    if types.is_float32(column.type):
        # By way of text, 0.7 stays 0.7.
        return column.cast("string").cast("float64")
    as_text = types.is_temporal(column.type) or types.is_binary(column.type) or types.is_large_binary(column.type)
    return column.cast("string") if as_text else column
