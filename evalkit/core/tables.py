"""DataFrames that show themselves with units and a sensible number of digits."""

import re
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from evalkit.core.units import show_bytes, show_number, show_share, show_usd

_UNITS: dict[str, Callable[[float], str]] = {  # by what a column or a metric is called
    r"_bytes$": show_bytes,
    r"_rps$|_per_s$": lambda rate: f"{show_number(rate)}/s",
    r"_ms(_|$)": lambda ms: f"{show_number(ms)} ms" if ms < 1000 else f"{show_number(ms / 1000)} s",
    r"_s$|^seconds$": lambda seconds: f"{show_number(seconds)} s",
    r"^usd": show_usd,
    r"^utilization$|^error$|_share$": show_share,
}
_OF_THE_METRIC = re.compile(r"^(value|low|high|(delta|measured|predicted)(_low|_high)?)$")
_STYLE = """<style>.ek-frame { overflow-x: auto; }
.ek-frame table.dataframe { table-layout: auto; margin-left: 0; }
.ek-frame table.dataframe td, .ek-frame table.dataframe th { max-width: 48em; text-align: left; vertical-align: top; }
.ek-frame table.dataframe td { white-space: pre; }
.ek-frame table.dataframe td.ek-long { white-space: pre-line; min-width: 13em; }</style>"""


def _shown(value: Any, name: str) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if not isinstance(value, Real):
        return str(value)
    number = float(value)
    unit = next((show for pattern, show in _UNITS.items() if re.search(pattern, name)), None)
    if unit and np.isfinite(number):
        return unit(number).replace(" ", "\xa0")
    return f"{number:,.0f}" if isinstance(value, Integral) or abs(number) >= 1e4 else show_number(number, 4)


class Table(pd.DataFrame):
    """A selection of it is a Table too. Whatever is computed from it is a plain DataFrame, whose unit is unknown."""

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        return Table(part) if isinstance(part, pd.DataFrame) else part

    def drop(self, *args: Any, **keys: Any) -> Any:
        rest = super().drop(*args, **keys)
        return rest if rest is None else Table(rest)

    def filter(self, *args: Any, **keys: Any) -> "Table":
        return Table(super().filter(*args, **keys))

    def _worded(self) -> pd.DataFrame:
        """The first rows, as text. Columns with nothing in them are left out."""
        frame = pd.DataFrame(self).dropna(axis="columns", how="all").head(pd.get_option("display.max_rows"))
        by_index = "metric" in frame.index.names  # every column then holds that metric
        metrics = (
            frame.index.get_level_values("metric") if by_index else frame.get("metric", [""] * len(frame))
        )
        rows = [
            [
                _shown(value, str(metric if by_index or _OF_THE_METRIC.match(str(column)) else column))
                for column, value in zip(frame.columns, values, strict=True)
            ]
            for metric, values in zip(metrics, frame.astype(object).to_numpy(), strict=True)
        ]
        return pd.DataFrame(rows, frame.index, frame.columns)

    def _rest(self, shown: pd.DataFrame) -> str:
        return f"The first {len(shown):,} of {len(self):,} rows." if len(shown) < len(self) else ""

    def __repr__(self) -> str:
        if self.empty:
            return "No rows."
        shown = self._worded()
        return f"{shown.to_string(index=any(shown.index.names))}\n{self._rest(shown)}".rstrip()

    def _repr_html_(self) -> str:
        if self.empty:
            return "<p>No rows.</p>"
        shown = self._worded().replace("\n", "\ue000", regex=True)  # pandas would print a line's end as \n
        html = shown.to_html(index=any(shown.index.names), border=0).replace("\ue000", "\n")
        html = re.sub(r"<td>(?=[^<]{25})", '<td class="ek-long">', html)
        return f'{_STYLE}<div class="ek-frame mathjax_ignore tex2jax_ignore">{html}{self._rest(shown)}</div>'
