"""What a header or a cell means: its name, its text, its number."""

import json
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from evalkit.core.errors import InputError

# Only in a column of numbers or times: in a column of text these are text.
NO_VALUE = ("-", "–", "—", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "unknown", "\\n")

_EXPONENT = r"(?:[eE][+-]?[0-9]+)?"
_WRITTEN_WITH = {
    ".": rf"[+-]?(?:(?:[1-9][0-9]{{0,2}}(?:,[0-9]{{3}})+|[0-9]+)(?:\.[0-9]*)?|\.[0-9]+){_EXPONENT}",
    ",": rf"[+-]?(?:(?:[1-9][0-9]{{0,2}}(?:\.[0-9]{{3}})+|[0-9]+)(?:,[0-9]+)?|,[0-9]+){_EXPONENT}",
}
_OTHER_MARK = {".": ",", ",": "."}


@lru_cache(maxsize=4096)
def fold(header: str) -> str:
    return "_".join(header.replace("\ufeff", "").replace("\u200b", "").lower().split())


def key(name: str) -> str:
    """What the spellings of one name share: `Input Tokens`, `inputTokens` and `input-tokens`."""
    return re.sub(r"[\W_]", "", name.lower())


def as_text(value: Any) -> str:
    """A cell of any format as a CSV file would hold it, so that formats agree."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):  # older Parquet writers do not mark text as such
        return value.decode(errors="replace")
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if pd.isna(value):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def as_texts(cells: pd.Series) -> pd.Series:
    """A column's cells as stripped text, with every way of writing "no value" made empty."""
    written = cells.fillna("") if cells.dtype == "str" else cells.map(as_text).astype("str")
    texts = written.str.strip()
    short = texts[texts.str.len().between(1, max(map(len, NO_VALUE)))]
    blanks = [text for text in short.unique() if text.lower() in NO_VALUE]
    return texts.mask(texts.isin(blanks), "") if blanks else texts


def marks_shown(texts: Iterable[str]) -> set[str]:
    """The decimal marks that these cells prove to be in use."""
    fits = ([mark for mark, form in _WRITTEN_WITH.items() if re.fullmatch(form, text)] for text in texts)
    return {marks[0] for marks in fits if len(marks) == 1}


def parse_numbers(
    cells: pd.Series, where: Callable[[int], str], decimal_mark: Callable[[str], str | None], whole: bool
) -> np.ndarray:
    """One decimal mark holds for the column. `decimal_mark` is asked only when its cells fit both."""
    if pd.api.types.is_numeric_dtype(cells) and not pd.api.types.is_bool_dtype(cells):
        numbers = cells.to_numpy(dtype=float, na_value=np.nan)
    else:
        texts = as_texts(cells)
        if not texts.str.fullmatch("[0-9]*").all():
            texts = with_decimal_point(texts, where, decimal_mark, whole)
        numbers = texts.mask(texts == "").astype("float64[pyarrow]").to_numpy(dtype=float, na_value=np.nan)
    if (infinite := np.isinf(numbers)).any():
        raise InputError(f"{where(int(infinite.argmax()))}: the number is infinite. Correct or empty it.")
    return numbers


def with_decimal_point(
    written: pd.Series, where: Callable[[int], str], decimal_mark: Callable[[str], str | None], whole: bool
) -> pd.Series:
    """The numbers' own digits, written like 1234.5."""
    texts = written.str.replace("−", "-").str.replace(r"^(?:US)?\$ ?([0-9.])", r"\1", regex=True)
    texts = texts.str.replace("[ \u00a0\u202f'’]([0-9]{3})", r"\1", regex=True)
    misfits = {mark: ~texts.str.fullmatch(f"(?:{form})?").to_numpy() for mark, form in _WRITTEN_WITH.items()}
    marks = [mark for mark, misfit in misfits.items() if not misfit.any()]
    if not marks:
        neither = misfits["."] & misfits[","]
        row = int((neither if neither.any() else min(misfits.values(), key=np.sum)).argmax())
        problem = "is not a number" if neither.any() else "has another decimal mark than the other rows"
        raise InputError(f"{where(row)}: '{written.iloc[row][:40]}' {problem}. Write it like 1234.5.")
    if len(marks) == 2 and (marked := texts.str.contains("[.,]").to_numpy()).any():
        row = int(marked.argmax())
        seen = "." if "." in texts.iloc[row] else ","
        thousands = whole and not texts[texts != ""].str.endswith(f"{seen}000").all()
        mark = _OTHER_MARK[seen] if thousands else decimal_mark(seen)
        if mark is None:
            raise InputError(
                f"{where(row)}: in '{written.iloc[row]}', '{seen}' may mark decimals or thousands. "
                "Remove the thousands marks, or add a 0 after the decimals."
            )
        marks = [mark]
    return texts.str.replace(_OTHER_MARK[marks[0]], "").str.replace(",", ".")
