"""Raw results by the content of their input, so that nothing is scored twice."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from evalkit.core.files import atomic


class Store:
    """One variant's results for one method. Each batch is a file, written whole or not at all.

    A file is named for its content, since Parquet's own checksums leave out its column names and counts.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.rows: dict[str, dict[str, Any]] = {}
        if folder.exists():
            folder.touch()  # when it was last used, for pruning
        for file in sorted(folder.glob("*.parquet")):
            with contextlib.suppress(OSError):  # what is unreadable or damaged is scored again
                if _name(content := file.read_bytes()) == file.name:
                    self._take(content)
                else:
                    file.unlink()

    def add(self, keys: list[str], rows: list[dict[str, Any]]) -> None:
        table = pa.Table.from_pylist([{"key": key, **row} for key, row in zip(keys, rows, strict=True)])
        pq.write_table(table, buffer := pa.BufferOutputStream())
        content = buffer.getvalue().to_pybytes()
        with atomic(self._folder / _name(content)) as partial:
            partial.write_bytes(content)
        self._take(content)

    def _take(self, content: bytes) -> None:
        table = pq.ParquetFile(pa.BufferReader(content)).read()
        self.rows |= table.to_pandas().set_index("key").to_dict("index")


def _name(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:24]}.parquet"
