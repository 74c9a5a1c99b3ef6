"""Quality in the terms of its gates, and every figure behind them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
from markupsafe import Markup

from evalkit.report.charts import Axis, Chart, Limit, NoChart, Row, Rows
from evalkit.report.data import ReportData, typed_rows
from evalkit.report.markup import NOTHING, Cell, Line, bullets, folded, paragraph, table, titled
from evalkit.report.wording import (
    Rounded,
    capital,
    compact,
    counted,
    figure_of,
    known,
    listed,
    rounded,
    sentences,
    when,
)
from evalkit.run.decision import CostRow
from evalkit.study import Gate
from evalkit.study.sets import metric_of
from evalkit.tasks.metric import Metric


class QualityRow(NamedTuple):
    """Of quality.csv, with the variant's label and the verdict of a gate."""

    variant: str
    machine: str
    metric: str
    value: float
    low: float
    high: float
    n: float
    delta: float
    delta_low: float
    delta_high: float
    label: str = ""
    verdict: str = ""


def without_likenesses(rows: pd.DataFrame) -> pd.DataFrame:
    """Those compare with the reference already, and say nothing of the task."""
    return rows.loc[[not metric_of(name).is_likeness for name in rows["metric"]]]


def worst_first(verdict: str) -> int:
    return {"fail": 0, "inconclusive": 1}.get(verdict, 2)


@dataclass(frozen=True)
class MainMetric:
    set: str
    metric: Metric
    gate: Gate | None
    difference: bool  # from the reference; else the metric's own value
    relative: bool  # in percent of the reference's value
    rows: list[QualityRow]  # whose value and interval are in those terms

    @property
    def name(self) -> str:
        return f"{self.metric.label} on {self.set}"

    @property
    def lower_is_better(self) -> bool:
        if self.gate and not self.difference:
            return self.gate.at_most is not None
        return self.metric.lower_is_better

    @property
    def bound(self) -> float | None:
        if not self.gate:
            return None
        if self.gate.margin is None:
            return self.gate.at_most if self.gate.at_most is not None else self.gate.at_least
        return self.gate.margin * (100 if self.relative else 1) * (1 if self.lower_is_better else -1)

    @property
    def unit(self) -> str:
        return "%" if self.relative else self.metric.unit

    def show(self, row: QualityRow) -> Rounded:
        return rounded(
            row.value, row.low, row.high, "%" if self.relative else "", plus=self.difference, gate=self.bound
        )

    def row_for(self, candidate: CostRow) -> QualityRow | None:
        """Its own machine's. On an offer that was not run on, its variant's worst, as the gate takes."""
        rows = (row for row in self.rows if row.variant == candidate.variant and known(row.value))
        own = (row for row in rows if candidate.machine in ("", row.machine))
        return min(own, key=lambda row: worst_first(row.verdict), default=None)


def _main_metric(data: ReportData, name: str, metric: Metric, gate: Gate | None) -> MainMetric:
    rows = data.quality[(data.quality["set"] == name) & (data.quality["metric"] == metric.name)]
    difference = gate.margin is not None if gate else not metric.is_likeness and rows["delta"].notna().any()
    relative = gate.relative if gate else difference and metric.relative
    if difference:
        size = (rows["value"] - rows["delta"]).abs() / 100 if relative else 1
        ends = {"value": "delta", "low": "delta_low", "high": "delta_high"}
        rows = rows.assign(**{end: rows[column] / size for end, column in ends.items()})
        rows.loc[(rows["delta_low"] == 0) & (rows["delta_high"] == 0), list(ends)] = 0.0
    verdicts = data.gates[(data.gates["set"] == name) & (data.gates["metric"] == metric.name)]
    if gate and "rule" in verdicts:
        verdicts = verdicts[verdicts["rule"] == gate.rule]
    by_place = {(row.variant, row.machine): row.verdict for row in verdicts.itertuples()}
    rows = rows.assign(
        verdict=[by_place.get(place) for place in zip(rows["variant"], rows["machine"], strict=True)]
    )
    rows = rows.replace([float("inf"), float("-inf")], float("nan"))
    return MainMetric(
        name, metric, gate, bool(difference), bool(relative), typed_rows(QualityRow, data.labelled(rows))
    )


def main_metrics(data: ReportData) -> list[MainMetric]:
    """One for each gate, then the main metric of each set that has none. Only those with something measured."""
    scored = data.quality.dropna(subset="value")
    if scored.empty:
        return []
    found = [_main_metric(data, gate.set, metric_of(gate.metric), gate) for gate in data.study.gates]
    found = [main for main in found if any(known(row.value) for row in main.rows)]
    gated = {main.set for main in found}
    firsts = scored.drop_duplicates("set").itertuples()
    return found + [
        _main_metric(data, row.set, metric_of(row.metric), None) for row in firsts if row.set not in gated
    ]


def _verdicts(main: MainMetric, reference: str | None) -> str:
    trivial = (reference, "pass") if main.difference else None
    judged = [row for row in main.rows if (row.variant, row.verdict) != trivial]
    if not main.gate:
        return f"The set {main.set} has no gate."
    words = {
        "pass": ("passes", "pass"),
        "inconclusive": ("is not settled", "are not settled"),
        "fail": ("fails", "fail"),
    }
    parts = [
        f"{listed(names)} {verbs[len(names) > 1]}"
        for verdict, verbs in words.items()
        if (names := [row.label for row in judged if row.verdict == verdict])
    ]
    return f"With {main.name} to be {main.gate.rule}, {'; '.join(parts)}." if parts else ""


def _signed(tick: float) -> str:
    return f"{'+' if tick > 0 else ''}{compact(tick)}"


def _panel(data: ReportData, main: MainMetric) -> Rows:
    rows = []
    for each in main.rows:
        shown = main.show(each)
        text, more, verdict = shown.value, shown.range and f"({shown.range})", each.verdict
        if main.difference and each.variant == data.study.reference and each.value == 0:
            text, more, verdict = "reference", "", when(verdict != "pass", verdict)
        row = Row(each.label, data.hue(each.variant), each.value, each.low, each.high, text, more)
        rows.append(row._replace(verdict=verdict))
    what = "Difference from the reference" if main.difference else "Value"
    label = f"{what} ({main.unit}); {'lower' if main.lower_is_better else 'higher'} is better"
    limit = None if main.bound is None else Limit(main.bound, "fails the gate", main.lower_is_better)
    from_zero = main.difference or main.lower_is_better
    axis = Axis(label, _signed if main.difference else compact, bool(limit) and from_zero, from_zero, limit)
    return Rows(
        axis, rows, f"{capital(main.name)}, {main.gate.rule if main.gate else 'not gated'}", bars=False
    )


def quality(data: ReportData) -> Chart:
    if not (found := main_metrics(data)):
        raise NoChart("No quality has been measured in this run.")
    told = sentences(*(_verdicts(main, data.study.reference) for main in found))
    rule = (
        "A variant passes only if its whole interval lies outside the shaded area." if found[0].gate else ""
    )
    panels = [_panel(data, main) for main in found]
    return Chart("Quality against the gates", sentences(told, rule), panels, side_by_side=False)


def _by_metric(data: ReportData, rows: pd.DataFrame, cell: Callable[[QualityRow], Cell]) -> Markup:
    metrics, lines = list(rows["metric"].unique()), []
    for label, own in rows.groupby("label", sort=False):
        cells, count = {each.metric: cell(each) for each in typed_rows(QualityRow, own)}, own["n"].max()
        name = Cell(label, when(known(count), counted(count, "item")), data.hue(own["variant"].iloc[0]))
        note = sentences(*dict.fromkeys(map(data.worded, own.get("note", ()))))
        lines.append(Line([name, *(cells.get(metric, "") for metric in metrics)], note))
    return table(["Variant", *(capital(metric_of(metric).label) for metric in metrics)], lines)


def quality_figures(data: ReportData) -> Markup:
    def difference(row: QualityRow) -> Cell:
        return Cell(*rounded(row.delta, row.delta_low, row.delta_high, plus=True))

    tables = []
    for name, rows in data.labelled(data.quality).groupby("set", sort=False):
        compared = without_likenesses(rows[rows["variant"] != data.study.reference])
        differences = _by_metric(data, compared.dropna(subset="delta").assign(note=""), difference)
        values = _by_metric(data, rows, lambda row: Cell(*figure_of(row)))
        lead = differences and paragraph(
            f"The difference from {data.study.reference}, item by item:", quiet=True
        )
        tables.append(folded(f"Every figure on {name}", values, lead, differences))
    return NOTHING.join(tables)


def unsettled(data: ReportData) -> Markup:
    if "reason" not in data.gates:
        return NOTHING
    rows = data.labelled(data.gates[data.gates["verdict"] == "inconclusive"])
    return titled(
        "Not settled", bullets(f"{each.label}: {data.worded(each.reason)}" for each in rows.itertuples())
    )
