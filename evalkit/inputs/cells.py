"""What a header or a cell means: its name, and its text in any format."""

import json
import re
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

# Only in a column of numbers or times: in a column of text these are text.
NO_VALUE = ("-", "–", "—", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "unknown", "\\n")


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
