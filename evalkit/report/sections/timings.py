"""Rows of speed.csv as the bars and lines of a chart, for the sections on speed."""

import pandas as pd

from evalkit.report.charts import LineKind, NoChart, Row, Series
from evalkit.report.data import ReportData
from evalkit.report.wording import (
    PLAIN,
    Unit,
    figure_of,
    listed,
    sentences,
)


def need_timings(data: ReportData, rows: pd.DataFrame, what: str) -> pd.DataFrame:
    if rows.empty:
        raise NoChart(
            f"No variant's {what} was measured." if len(data.speed) else "Nothing has been timed in this run."
        )
    return rows


def timing_rows(data: ReportData, table: pd.DataFrame, unit: Unit = PLAIN) -> list[Row]:
    rows = []
    for each in table.itertuples():
        shown = figure_of(each, unit)
        value, low, high = (end / unit.size for end in (each.value, each.low, each.high))
        row = Row(each.label, data.hue(each.variant), value, low, high, shown.value)
        rows.append(
            row._replace(more=shown.range and f"({shown.range})", estimated=each.evidence == "estimated")
        )
    return rows


def extremes(rows: list[Row], lead: str, other: str, most_first: bool, unit: str = "") -> str:
    """`lead` and `other` are such as "is the fastest" and "the slowest"."""
    first, *rest = sorted(rows, key=lambda row: row.value, reverse=most_first)
    if not rest:
        return f"{first.label} was measured at {first.text}{unit}."
    tied = [row.label for row in rest if row.low <= first.high and first.low <= row.high]
    return sentences(
        f"{first.label} {lead}, at {first.text}{unit}, and {rest[-1].label} {other}, at {rest[-1].text}.",
        f"The intervals do not tell {first.label} from {listed(tied)}." if tied else "",
    )


def timing_lines(
    data: ReportData, rows: pd.DataFrame, along: str, unit: Unit = PLAIN, line: LineKind = "solid"
) -> list[Series]:
    """A series of measurements for each variant. On each further machine it has another marker."""
    machines, series = list(data.variants["machine"].unique()), []
    for _, own in rows.sort_values(along, kind="stable").groupby("label", sort=False):
        first = own.iloc[0]
        hue, (value, low, high) = (
            data.hue(first["variant"]),
            ((own[end] / unit.size).tolist() for end in ("value", "low", "high")),
        )
        shape = hue + 5 * machines.index(first["machine"])
        series.append(
            Series(first["label"], hue, own[along].tolist(), value, line, y_range=(low, high), shape=shape)
        )
    return sorted(series, key=lambda each: each.hue or 0)


def subject_rows(data: ReportData, rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of the variant that a sentence is about: the recommended one if it is there, else the first."""
    subject = data.subject
    own = (
        rows[(rows["variant"] == subject.variant) & (rows["machine"] == subject.machine)]
        if subject
        else rows[:0]
    )
    return own if len(own) else rows[rows["label"] == rows["label"].iloc[0]]
