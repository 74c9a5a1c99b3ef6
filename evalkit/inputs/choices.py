"""A choice set's options, and which of them its answers mean."""

import re
from string import ascii_uppercase
from typing import Any, NamedTuple

from evalkit.core.errors import InputError
from evalkit.inputs.columns import Columns, clean, decoded

_LETTER = re.compile(r"\(?([A-Za-z])[.):]?")
_INDEX = re.compile(r"([0-9]{1,4})(?:[.,]0+)?")


class Options(NamedTuple):
    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()  # where the file gives each choice a name of its own


def _parsed(cell: Any) -> Options:
    cell = decoded(cell)
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):  # the Hub's layout of ARC
        labels = cell.get("label")
        return Options(
            tuple(map(clean, cell["text"])), tuple(map(clean, labels if isinstance(labels, list) else ()))
        )
    if isinstance(cell, dict):
        given = {label: text for label, text in cell.items() if text is not None}
        ordered = sorted(given, key=lambda label: (len(str(label)), str(label)))
        return Options(tuple(clean(given[label]) for label in ordered), tuple(map(clean, ordered)))
    if isinstance(cell, list) and all(isinstance(one, dict) for one in cell):  # AI2's own
        return Options(*(tuple(clean(one.get(part)) for one in cell) for part in ("text", "label")))
    if isinstance(cell, list):
        return Options(tuple(map(clean, cell)))
    text = clean(cell).strip()
    return Options(tuple(part.strip() for part in text.split("\n" if "\n" in text else "|")) if text else ())


def read_options(columns: Columns) -> list[Options]:
    """Empty for a row that has no choices at all."""
    cells = (
        columns.table.frame[columns.spread].to_numpy(object).tolist()
        if columns.spread
        else columns.cells("choices")
    )
    rows = []
    for row, cell in enumerate(cells):
        texts, labels = _parsed(cell)
        while texts and not texts[-1]:
            texts = texts[:-1]
        if len(texts) == 1 or "" in texts:
            raise InputError(
                f"{columns.where(row, 'choices')}: needs two or more choices, none of them empty. "
                'Write them like ["yes", "no"] or yes|no, or in columns A, B, C.'
            )
        rows.append(Options(texts, labels[: len(texts)]))
    return rows


def _position(word: str, words: tuple[str, ...]) -> int | None:
    if word.strip() in words:
        return words.index(word.strip())
    alike = [at for at, other in enumerate(words) if other.strip().casefold() == word.strip().casefold()]
    return alike[0] if len(alike) == 1 else None


def _readings(answer: str, options: Options) -> dict[str, int | None]:
    letter, index = _LETTER.fullmatch(answer), _INDEX.fullmatch(answer)
    places = {
        "a choice's label": _position(answer, options.labels),
        "a letter": ascii_uppercase.index(letter[1].upper()) if letter else None,
        "a choice's text": _position(answer, options.texts),
        "an index from 0": int(index[1]) if index else None,
        "an index from 1": int(index[1]) - 1 if index else None,
    }
    return {
        way: at if at is not None and 0 <= at < len(options.texts) else None for way, at in places.items()
    }


def read_answers(columns: Columns, given: dict[int, tuple[str, Options]], base: int | None) -> dict[int, int]:
    """Each row's answer, counted from 0. One way of writing answers holds for the whole file."""
    rows = {row: _readings(answer, options) for row, (answer, options) in given.items()}
    ways = list(next(iter(rows.values()))) if base is None else [f"an index from {base}"]
    readings = {way: {row: at for row in rows if (at := rows[row][way]) is not None} for way in ways}
    fitting = {way: reading for way, reading in readings.items() if len(reading) == len(rows)}
    if not fitting:
        way = max(ways, key=lambda way: len(readings[way]))
        row = next(row for row in rows if row not in readings[way])
        why = "which 'answer_base' asks for" if base is not None else "like most rows"
        how = f" when read as {way}, {why}" if readings[way] or base is not None else ""
        raise InputError(
            f"{columns.where(row, 'answer')}: '{given[row][0][:40]}' names none of the "
            f"{len(given[row][1].texts)} choices{how}. "
            "Write all answers in one way: as a letter, an index or the choice's text."
        )
    first, *others = fitting.values()
    if "a choice's label" not in fitting and any(other != first for other in others):
        cure = "Set 'answer_base' to 0 or 1 for an index, or write the answers as letters."
        if "a letter" in fitting:
            cure = "Write the answers as indexes, and set 'answer_base'."
        raise InputError(f"{columns.table.path}: every answer could be {' or '.join(fitting)}. {cure}")
    return first
