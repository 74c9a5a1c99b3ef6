"""Quality and speed, each against cost."""

from collections.abc import Callable, Sequence
from math import inf, isfinite, nan
from typing import Any, NamedTuple

import pandas as pd

from evalkit.report.charts import MOST_TAGS, Axis, Chart, Limit, NoChart, Plot, Rows, Series, dollars, key
from evalkit.report.data import ReportData, on_trust, passes_on_trust
from evalkit.report.sections.candidates import cost_row
from evalkit.report.sections.quality import MainMetric, main_metrics
from evalkit.report.wording import (
    counted,
    known,
    listed,
    metric_name,
    sentences,
    time_name,
    time_unit,
    when,
)

MOST_CANDIDATES = 24
_COST = "usd_per_month"
Ends = tuple[float, float, float]


def pareto_front(points: Sequence[tuple[float, float]]) -> list[int]:
    """The places of the points that no other beats, where less is better in both; from left to right."""
    front, best = [], (inf, inf)
    for index in sorted(range(len(points)), key=lambda index: points[index]):
        if points[index][1] < best[1] or points[index] == best:
            front.append(index)
            best = points[index]
    return front


class _Measure(NamedTuple):
    """What one panel sets against cost."""

    axis: Axis
    ends: Callable[[Any], Ends]  # a candidate's value, low and high
    less_is_better: bool = True
    borrowed: Callable[[Any], bool] = lambda _: False  # whether the value is another machine's


def _quality(margin: MainMetric) -> _Measure:
    """A difference is turned so that down is better, as it is for latency."""
    sign = -1 if margin.difference and not margin.lower_is_better else 1

    def ends(candidate: Any) -> Ends:
        row = margin.row_for(candidate)
        return (sign * row.value, sign * row.low, sign * row.high) if row else (nan, nan, nan)

    def borrowed(candidate: Any) -> bool:
        return not known(candidate.machine) and margin.row_for(candidate) is not None

    label = f"Quality{when(margin.difference, ' lost')}: {metric_name(margin.metric)} ({margin.unit})"
    ceiling = margin.difference or margin.lower_is_better
    limit = None if margin.bound is None else Limit(sign * margin.bound, "fails the gate", ceiling)
    return _Measure(Axis(label, stretch=ceiling, zero=ceiling, limit=limit), ends, ceiling, borrowed)


def _speed(data: ReportData, table: pd.DataFrame) -> _Measure | None:
    """Any deadline can be met with enough replicas, so a bulk job's speed is that of one."""
    metric = data.time_metric
    if table["capacity_rps" if data.bulk else metric].isna().all():
        return None
    if data.bulk:
        axis = Axis("Speed of a replica (items a second)", stretch=True)
        return _Measure(
            axis, lambda each: (each.capacity_rps / each.replicas, nan, nan), less_is_better=False
        )
    target_ms = data.targets_ms.get(metric)
    unit = time_unit(max(target_ms or 0, table[metric].max()))
    limit = Limit(target_ms / unit.size, "fails the gate") if target_ms else None
    axis = Axis(f"Speed: {time_name(metric)} ({unit.name})", stretch=True, limit=limit)
    return _Measure(axis, lambda each: (getattr(each, metric) / unit.size, nan, nan))


def _name(candidate: Any) -> str:
    return str(candidate.variant if known(candidate.variant) else candidate.offer)


def _plot(data: ReportData, table: pd.DataFrame, column: str, side: _Measure) -> tuple[Plot, list[str]]:
    """Also the names on the front. No estimate, figure on trust or other machine's figure is among them."""
    candidates: list[Any] = list(table.itertuples())
    names, points = [_name(each) for each in candidates], []
    for each, name in zip(candidates, names, strict=True):
        value, low, high = side.ends(each)
        point = Series(
            "", data.hue_of(each), [getattr(each, column)], [value], "none", y_range=([low], [high])
        )
        measured = each.evidence in ("measured", "simulated") and not (side.borrowed(each) or on_trust(each))
        points.append(
            point._replace(
                marker="filled" if measured else "hollow",
                x_range=([getattr(each, f"{column}_low")], [getattr(each, f"{column}_high")]),
                tag=name if names.count(name) == 1 else each.candidate,
            )
        )
    sure = [
        i
        for i, each in enumerate(candidates)
        if each.evidence != "estimated"
        and not (side.borrowed(each) or on_trust(each))
        and isfinite(points[i].y[0])
    ]
    sign = 1 if side.less_is_better else -1
    front = [sure[i] for i in pareto_front([(points[i].x[0], sign * points[i].y[0]) for i in sure])]
    marks = []
    if len(points) > MOST_TAGS:
        by_hue = {data.hue_of(each): _name(each) for each in candidates}
        marks += [key(by_hue[hue], marker="filled", hue=hue) for hue in sorted(by_hue)]
    if candidates[0].label == "recommended":
        ring = Series("recommended", None, points[0].x, points[0].y, "none", "ring")
        trusted = ring._replace(label="chosen on trust", marker="trust_ring")
        marks.append(trusted if on_trust(candidates[0]) else ring)
    if len(corners := dict.fromkeys((points[i].x[0], points[i].y[0]) for i in front)) > 1:
        marks.append(
            Series("Pareto front", None, [x for x, _ in corners], [y for _, y in corners], "front", "none")
        )
    x_axis = (
        dollars("Cost (dollars a month)", True) if column == _COST else Axis("Replicas (count)", stretch=True)
    )
    return Plot(x_axis, side.axis, [*points, *marks]), [candidates[i].candidate for i in front]


def _not_drawn(data: ReportData, table: pd.DataFrame) -> str:
    absent = data.cost.loc[~data.cost.index.isin(table.index), "candidate"]
    return when(len(absent), f"Not drawn: {listed(absent)}.")


def _costs_alone(data: ReportData, table: pd.DataFrame) -> Chart:
    rows = []
    for each in table.sort_values(_COST).itertuples():
        ends = each.usd_per_month, each.usd_per_month_low, each.usd_per_month_high
        rows.append(cost_row(data, each, *ends))
    dearest = when(rows[-1].value > rows[0].value, f", and {rows[-1].label} the most, at {rows[-1].text}")
    absent = _not_drawn(data, table)
    sentence = sentences(
        f"{when(absent, 'Of these, ')}{rows[0].label} costs the least, at {rows[0].text} a month{dearest}.",
        "Neither quality nor speed was measured.",
        absent,
    )
    return Chart("Monthly cost", sentence, [Rows(dollars("Cost (dollars a month)"), rows)])


def _gates_passed(data: ReportData) -> str:
    passing = data.cost[data.cost["verdict"] == "pass"]
    if passing.empty:
        return f"Of {counted(len(data.cost), 'candidate')}, none is known to pass every gate."
    trusted = sum(bool(on_trust(each)) for each in passing.itertuples())
    if len(passing) == 1:
        name = passing["candidate"].iloc[0]
        return f"{when(len(data.cost) > 1, 'Only ')}{name} passes every gate{when(trusted, ' (on trust)')}."
    cheapest = (
        f", and none of them costs less than {data.winner.candidate}" if data.decision.get("compared") else ""
    )
    how = when(trusted, f" ({'all' if trusted == len(passing) else trusted} on trust)")
    cheapest += when(
        cheapest and passes_on_trust(data.winner) and trusted < len(passing), ", which is on trust"
    )
    return f"{len(passing)} of {len(data.cost)} candidates pass every gate{how}{cheapest}."


def overview(data: ReportData) -> Chart:
    if data.cost.empty:
        raise NoChart("The cost stage has not run.")
    priced = data.cost[_COST].notna().any()
    column = _COST if priced else "replicas"
    table = data.cost.dropna(subset=column).head(MOST_CANDIDATES).astype({column: float})
    quality = main_metrics(data)
    sides = [_quality(quality[0])] if quality and len(table) else []
    sides += filter(None, [_speed(data, table)])
    if not sides and priced:
        return _costs_alone(data, table)
    if not sides:
        raise NoChart("No candidate has both a cost and a measurement.")
    plots, fronts = zip(*(_plot(data, table, column, side) for side in sides), strict=True)
    gain = f"{'better quality' if quality else 'more speed'} without {'costing more' if priced else 'more replicas'}"
    borrowers = [str(each.candidate) for each in table.itertuples() if sides[0].borrowed(each)]
    sentence = sentences(
        _gates_passed(data),
        when(
            len(table) > 1 and fronts[0],
            f"The Pareto front is {listed(fronts[0])}: nothing measured gives {gain}.",
        ),
        when(not priced, "Nothing has a price, so replicas stand in for cost."),
        when(borrowers, f"The quality drawn for {listed(borrowers)} was scored on another machine."),
        _not_drawn(data, table),
    )
    hollow = key("not measured there", marker="hollow")._replace(shape=1)
    legend = [hollow] if any(series.marker == "hollow" for series in plots[0].series) else []
    return Chart("Quality and speed against cost", sentence, plots, legend)
