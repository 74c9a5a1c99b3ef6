"""A DataFrame or a Dataset as a file for the table reader: Parquet, or JSON where Parquet would change a cell."""

import json
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from evalkit.core.errors import InputError

File = tuple[str, bytes]  # its suffix and its content
_TIME = "timestamp"  # the column that a log's reader looks for first
_AS_TEXT = (date, time, timedelta, Decimal, UUID, PurePath, pd.Interval, pd.Period)


def frame_file(given: pd.DataFrame | pd.Series) -> File:
    frame = given.to_frame("text" if given.name is None else given.name) if given.ndim == 1 else given
    _require_rows(len(frame))
    columns = [(_name(name), frame.iloc[:, at]) for at, name in enumerate(frame.columns)]
    columns = [*_from_index(frame.index, [name for name, _ in columns]), *columns]
    if not columns:
        raise InputError("the table has no columns. Check the step that made it.")
    names, arrays = [name for name, _ in columns], [_exact_array(*column) for column in columns]
    if len(set(names)) < len(names):
        raise InputError(f"two columns are named '{max(names, key=names.count)}'. Rename or remove one.")
    if all(array is not None for array in arrays):
        return _parquet(pa.Table.from_arrays(arrays, names))
    rows = zip(*([_plain(cell, name) for cell in cells.array] for name, cells in columns), strict=True)
    lines = (json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=False) for row in rows)
    return ".json", ("[" + ",\n".join(lines) + "]\n").encode(errors="replace")


def dataset_file(dataset: Any) -> File:
    """A ClassLabel is stored as its names, which are what a model is asked for and what a report shows."""
    from datasets import ClassLabel

    _require_rows(len(dataset))
    if dataset.format["type"] == "custom":
        raise InputError("a Dataset's transform cannot be stored. Apply it with .map() instead.")
    table = dataset.with_format("arrow")[:]
    for at, name in enumerate(table.column_names):
        if isinstance(feature := dataset.features[name], ClassLabel):
            codes = table[name].to_pylist()  # -1 is a label that was withheld
            words = [None if code is None or code < 0 else feature.names[code] for code in codes]
            table = table.set_column(at, name, pa.array(words, pa.string()))
    return _parquet(table)


def _require_rows(count: int) -> None:
    if not count:
        raise InputError("the table has no rows. Check the filter that made it.")


def _parquet(table: pa.Table) -> File:
    """Without metadata and chunks, which differ between equal tables."""
    for at, cells in enumerate(table.columns):
        if pa.types.is_float32(cells.type):  # or a reference of 0.1 would read 0.10000000149011612
            table = table.set_column(at, table.column_names[at], cells.cast(pa.string()).cast(pa.float64()))
    pq.write_table(table.replace_schema_metadata().combine_chunks(), buffer := pa.BufferOutputStream())
    return ".parquet", buffer.getvalue().to_pybytes()


def _name(label: object) -> str:
    return "_".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)


def _from_index(index: pd.Index, taken: list[str]) -> list[tuple[str, pd.Series]]:
    """A level with a name is a column. One of times is also the time of a request, unless it holds only days."""
    found: dict[str, pd.Index] = {}
    for level in map(index.get_level_values, range(index.nlevels)):
        level = level.to_timestamp() if isinstance(level, pd.PeriodIndex) else level
        if level.name is not None:
            found.setdefault(_name(level.name), level)
        clock = isinstance(level, pd.DatetimeIndex) and not level.is_normalized
        if (clock or isinstance(level, pd.TimedeltaIndex)) and _TIME not in map(str.lower, found):
            found[_TIME] = level
    spelt = {name.strip().lower() for name in taken}
    return [(name, level.to_series()) for name, level in found.items() if name.lower() not in spelt]


def _exact_array(name: str, cells: pd.Series) -> pa.Array | None:
    """None where Arrow has no type for the cells, or would change them, as by adding keys that a mapping lacks."""
    of_one_type = cells.dtype.kind in "biufmM" and not isinstance(cells.dtype, pd.SparseDtype)
    try:
        if of_one_type or isinstance(cells.dtype, pd.StringDtype):
            return pa.array(cells, from_pandas=True)
        plain = [_plain(cell, name) for cell in cells]
        array = pa.array(plain)
        pq.write_table(pa.table({name: array[:1]}), pa.MockOutputStream())  # it refuses some nested types
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None
    return array if json.dumps(array.to_pylist()) == json.dumps(plain) else None


def _plain(cell: Any, column: str) -> Any:
    if isinstance(cell, dict):
        return {str(key): _plain(each, column) for key, each in cell.items()}
    if isinstance(cell, list | tuple | np.ndarray):
        return [_plain(each, column) for each in cell]
    if isinstance(cell, set | frozenset):
        return sorted((_plain(each, column) for each in cell), key=str)
    if pd.isna(cell) is True:
        return None
    if isinstance(cell, np.floating):
        return float(str(cell))
    if isinstance(cell, (*_AS_TEXT, np.datetime64, np.timedelta64)):
        return str(cell)
    if isinstance(cell := cell.item() if isinstance(cell, np.generic) else cell, bytes):
        return cell.decode(errors="replace")
    if isinstance(cell, str | int | float):
        return cell
    raise InputError(
        f"the column '{column}' holds a {type(cell).__name__}, which cannot be stored. Drop the column, or "
        "convert it to text."
    )
