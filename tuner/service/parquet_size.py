"""A program that prints how many bytes a Parquet file's values take, `damaged`, or nothing if memory runs out."""

import gzip
import resource
import sys
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet, types

_BATCH_ROWS = 512
# A row of nulls takes no room in Arrow, and does once it is a request.
_MIN_ROW_BYTES = 16


def file_size(path: Path, limit: int) -> int:
    size = 0
    with path.open("rb") as raw:
        source = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else str(path)
        with parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False) as file:
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                size += max(sum(map(_size, batch.columns)), batch.num_rows * _MIN_ROW_BYTES)
                if size > limit:
                    break
    return size


def _size(values: Any) -> int:
    """With every repeated value counted each time."""
    kind = values.type
    if isinstance(kind, pyarrow.BaseExtensionType):
        return _size(values.storage)
    if types.is_dictionary(kind):
        return _size(values.dictionary_decode())
    if types.is_string_view(kind) or types.is_binary_view(kind):
        return _size(values.cast(pyarrow.large_binary()))
    if types.is_struct(kind):
        return sum(map(_size, values.flatten()))
    if types.is_nested(kind):
        return len(values) + _size(values.values)
    return int(max(values.nbytes, len(values)))


def main(path: str, limit: str, memory: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (int(memory), int(memory)))
    try:
        print(file_size(Path(path), int(limit)))
    except (MemoryError, pyarrow.ArrowCapacityError):
        sys.exit(1)
    except (pyarrow.ArrowException, OSError, EOFError, ValueError) as error:
        if "alloc" in str(error):
            sys.exit(1)
        print("damaged")


if __name__ == "__main__":
    main(*sys.argv[1:])
