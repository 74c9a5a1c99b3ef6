"""JSON and JSON Lines as a stream of records."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.json

from evalkit.core.errors import InputError
from evalkit.core.text_files import MAX_CELLS
from evalkit.inputs.cells import key

MAX_DEPTH = 100
_START = re.compile(r"""\s*(?:(?://|#).*+\s*+)*(?:\{\s*(?:["'}]|//|/\*|\w+\s*:)|\[\s*(?:[\[{"\]]|//|/\*))""")
_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_FLAT_TYPES: dict[frozenset[type], pa.DataType] = {
    frozenset(): pa.string(),
    frozenset({str}): pa.string(),
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
}


class Records(NamedTuple):
    numbered: Iterator[tuple[int, Any]]
    unit: str  # what the numbers count: "line" or "record"


def is_json(text: str) -> bool:
    return _START.match(text) is not None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        for name, value in pairs:
            if content[name] != value:
                raise ValueError(f"the key '{name}' is given twice, with different values")
    return content


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        holders = [holder for holder in level if isinstance(holder, list | dict)]
        if not holders:
            return
        level = [inner for held in holders for inner in (held.values() if isinstance(held, dict) else held)]
    raise RecursionError


def _values(path: Path, text: str, notes: list[str]) -> Iterator[tuple[int, Any]]:
    """Each top-level value with its first line, so that values may also span lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys, strict=False)
    line, counted, end = 1, 0, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, after = decoder.raw_decode(text, start)
            if text.count("[", start, after) + text.count("{", start, after) > MAX_DEPTH:
                _check_depth(value)
            if _SURROGATE.search(text, start, after):
                json.dumps(value, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            if end and text.find("\n", start) < 0 and text[start] == "{":
                notes.append(f"Dropped line {line}, the last, which is cut short.")
                return
            within = f", in the value that starts on line {line}" if error.lineno != line else ""
            raise InputError(
                f"{path}, line {error.lineno}: not valid JSON at column {error.colno}{within} "
                f"({error.msg.removesuffix(' at')}). Correct or remove it."
            ) from None
        except RecursionError:
            raise InputError(f"{path}, line {line}: nested more than {MAX_DEPTH} deep. Flatten it.") from None
        except UnicodeError:
            raise InputError(
                f"{path}, line {line}: holds half a character, like \\ud83d. Remove it."
            ) from None
        except ValueError as error:
            raise InputError(f"{path}, from line {line}: {error}. Correct it.") from None
        end = after
        yield line, value


def read_flat_lines(text: str, head: list[Any]) -> pa.Table | None:
    """The fast way, for an object on every line with only the keys and plain types that `head` shows."""
    lines = text.count("\n") + (not text.endswith("\n"))
    if text.count("\n{") + 1 != lines or not all(isinstance(row, dict) for row in head):
        return None
    kinds: dict[str, set[type]] = {}
    for name, value in chain.from_iterable(row.items() for row in head):
        kinds.setdefault(name, set()).add(type(value))
    types = {name: _FLAT_TYPES.get(frozenset(seen - {type(None)})) for name, seen in kinds.items()}
    if None in types.values() or len(set(map(key, types))) < len(types) or lines * len(types) > MAX_CELLS:
        return None
    options = pyarrow.json.ParseOptions(pa.schema(types), unexpected_field_behavior="error")
    try:
        table = pyarrow.json.read_json(pa.BufferReader(text.encode()), parse_options=options)
        table.validate(full=True)
    except pa.ArrowException:  # the slow way reads it, or names the line
        return None
    return table if table.num_rows == lines else None


def _squad_rows(path: Path, articles: list[dict[str, Any]]) -> list[dict[str, Any]]:
    try:
        return [
            {"title": article.get("title"), "context": paragraph["context"], **question}
            for article in articles
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]
    except (KeyError, TypeError):
        raise InputError(
            f"{path}: in the SQuAD layout every article needs 'paragraphs', each with 'context' and 'qas'."
        ) from None


def _by_row_number(columns: list[dict[str, Any]]) -> bool:
    """As pandas writes a frame by default."""
    return all(column.keys() == columns[0].keys() for column in columns) and all(map(str.isdigit, columns[0]))


def _are_rows(name: str, first: dict[str, Any], known_beside: int, expected: set[str]) -> bool:
    """Tells the rows in a wrapper from one row's own list of messages or choices."""
    if "paragraphs" in first:
        return True
    if {"role", "from"} & first.keys() or (known_beside and key(name) in expected):
        return False
    return len(expected & set(map(key, first))) >= known_beside


def _rows_within(path: Path, document: dict[str, Any], expected: set[str]) -> list[Any]:
    """The rows of a file that is one object: a wrapper, columns, rows by name, or a single row."""
    values = list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [document["columns"], *document["data"]]
    objects = {name: value for name, value in document.items() if isinstance(value, dict)}
    if objects and len(objects) == len(values) and _by_row_number(values):
        return [{name: column[row] for name, column in document.items()} for row in values[0]]
    if len(objects) > 0.9 * len(values) and not expected & set(map(key, document)):
        return [{"id": name, **row} for name, row in objects.items()]
    lists = {name: value for name, value in document.items() if isinstance(value, list) and value}
    tables = {name: rows for name, rows in lists.items() if isinstance(rows[0], dict)}
    if not tables and len(lists) == len(values) and len(set(map(len, values))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    beside = len(expected & set(map(key, document.keys() - tables.keys())))
    wrapped = {name: rows for name, rows in tables.items() if _are_rows(name, rows[0], beside, expected)}
    if len(wrapped) > 1:
        raise InputError(f"{path}: holds several tables ({', '.join(wrapped)}). Save one by itself.")
    for rows in wrapped.values():
        return _squad_rows(path, rows) if "paragraphs" in rows[0] else rows
    return [document]


def read_records(path: Path, text: str, expected: set[str], notes: list[str]) -> Records:
    """`notes` is added to as the records are consumed."""
    values = _values(path, text, notes)
    first = list(islice(values, 2))
    if len(first) > 1:
        return Records(chain(first, values), "line")
    document = first[0][1]
    rows = _rows_within(path, document, expected) if isinstance(document, dict) else document
    return Records(enumerate(rows, 1), "record")
