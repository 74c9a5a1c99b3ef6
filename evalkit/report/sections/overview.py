"""Quality and speed, each against cost."""

from collections.abc import Callable, Sequence
from math import inf, isfinite, isnan, nan
from typing import NamedTuple

from evalkit.report.charts import MOST_TAGS, Axis, Chart, Limit, NoChart, Plot, Rows, Series, dollars, key
from evalkit.report.data import ReportData, passes_on_trust
from evalkit.report.sections.candidates import cost_row
from evalkit.report.sections.quality import MainMetric, main_metrics
from evalkit.report.wording import (
    counted,
    known,
    listed,
    sentences,
    time_name,
    time_unit,
    when,
)
from evalkit.run.decision import CostRow

MOST_CANDIDATES = 24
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
    ends: Callable[[CostRow], Ends]  # a candidate's value, low and high
    less_is_better: bool = True
    borrowed: Callable[[CostRow], bool] = lambda _: False  # whether the value is another machine's


def _quality(main: MainMetric) -> _Measure:
    """A difference is turned so that down is better, as it is for latency."""
    sign = -1 if main.difference and not main.lower_is_better else 1

    def ends(candidate: CostRow) -> Ends:
        row = main.row_for(candidate)
        return (sign * row.value, sign * row.low, sign * row.high) if row else (nan, nan, nan)

    def borrowed(candidate: CostRow) -> bool:
        return not candidate.machine and main.row_for(candidate) is not None

    label = f"Quality{when(main.difference, ' lost')}: {main.metric.label} ({main.unit})"
    ceiling = main.difference or main.lower_is_better
    limit = None if main.bound is None else Limit(sign * main.bound, "fails the gate", ceiling)
    return _Measure(Axis(label, stretch=ceiling, zero=ceiling, limit=limit), ends, ceiling, borrowed)


def _speed(data: ReportData, drawn: list[CostRow]) -> _Measure | None:
    """Any deadline can be met with enough replicas, so a bulk job's speed is that of one."""
    metric = data.time_metric
    values = [each.capacity_rps if data.bulk else each.time_ms(metric) for each in drawn]
    if all(map(isnan, values)):
        return None
    if data.bulk:
        axis = Axis("Speed of a replica (items a second)", stretch=True)
        return _Measure(
            axis, lambda each: (each.capacity_rps / each.replicas, nan, nan), less_is_better=False
        )
    target_ms = data.targets_ms.get(metric)
    unit = time_unit(max(target_ms or 0, *(ms for ms in values if not isnan(ms))))
    limit = Limit(target_ms / unit.size, "fails the gate") if target_ms else None
    axis = Axis(f"Speed: {time_name(metric)} ({unit.name})", stretch=True, limit=limit)
    return _Measure(axis, lambda each: (each.time_ms(metric) / unit.size, nan, nan))


def _dollars(candidate: CostRow) -> Ends:
    return candidate.usd_per_month, candidate.usd_per_month_low, candidate.usd_per_month_high


def _replicas(candidate: CostRow) -> Ends:
    return candidate.replicas, candidate.replicas_low, candidate.replicas_high


def _plot(
    data: ReportData, candidates: list[CostRow], cost: _Measure, side: _Measure
) -> tuple[Plot, list[str]]:
    """Also the names on the front. No estimate, figure on trust or other machine's figure is among them."""
    names, points = [each.variant or each.offer for each in candidates], []
    for each, name in zip(candidates, names, strict=True):
        (x, x_low, x_high), (y, y_low, y_high) = cost.ends(each), side.ends(each)
        measured = each.evidence in ("measured", "simulated") and not (side.borrowed(each) or each.on_trust)
        point = Series("", data.hue_of(each), [x], [y], "none", "filled" if measured else "hollow")
        tag = name if names.count(name) == 1 else each.candidate
        points.append(point._replace(x_range=([x_low], [x_high]), y_range=([y_low], [y_high]), tag=tag))
    sure = [
        i
        for i, each in enumerate(candidates)
        if each.evidence != "estimated"
        and not (side.borrowed(each) or each.on_trust)
        and isfinite(points[i].y[0])
    ]
    sign = 1 if side.less_is_better else -1
    front = [sure[i] for i in pareto_front([(points[i].x[0], sign * points[i].y[0]) for i in sure])]
    marks = []
    if len(points) > MOST_TAGS:
        by_hue = {data.hue_of(each): each.variant or each.offer for each in candidates}
        marks += [key(by_hue[hue], marker="filled", hue=hue) for hue in sorted(by_hue)]
    if candidates[0].label == "recommended":
        ring = Series("recommended", None, points[0].x, points[0].y, "none", "ring")
        trusted = ring._replace(label="chosen on trust", marker="trust_ring")
        marks.append(trusted if candidates[0].on_trust else ring)
    if len(corners := dict.fromkeys((points[i].x[0], points[i].y[0]) for i in front)) > 1:
        marks.append(
            Series("Pareto front", None, [x for x, _ in corners], [y for _, y in corners], "front", "none")
        )
    return Plot(cost.axis, side.axis, [*points, *marks]), [candidates[i].candidate for i in front]


def _not_drawn(data: ReportData, drawn: list[CostRow]) -> str:
    absent = [each.candidate for each in data.candidates if each not in drawn]
    return when(absent, f"Not drawn: {listed(absent)}.")


def _costs_alone(data: ReportData, drawn: list[CostRow]) -> Chart:
    rows = [
        cost_row(data, each, *_dollars(each)) for each in sorted(drawn, key=lambda each: each.usd_per_month)
    ]
    dearest = when(rows[-1].value > rows[0].value, f", and {rows[-1].label} the most, at {rows[-1].text}")
    absent = _not_drawn(data, drawn)
    sentence = sentences(
        f"{when(absent, 'Of these, ')}{rows[0].label} costs the least, at {rows[0].text} a month{dearest}.",
        "Neither quality nor speed was measured.",
        absent,
    )
    return Chart("Monthly cost", sentence, [Rows(dollars("Cost (dollars a month)"), rows)])


def _gates_passed(data: ReportData) -> str:
    passing = [each for each in data.candidates if each.verdict == "pass"]
    if not passing:
        return f"Of {counted(len(data.candidates), 'candidate')}, none is known to pass every gate."
    trusted = sum(bool(each.on_trust) for each in passing)
    if len(passing) == 1:
        name = passing[0].candidate
        return f"{when(len(data.candidates) > 1, 'Only ')}{name} passes every gate{when(trusted, ' (on trust)')}."
    how = when(trusted, f" ({'all' if trusted == len(passing) else trusted} on trust)")
    cheapest = ""
    if data.winner and data.decision.compared:
        cheapest = f", and none of them costs less than {data.winner.candidate}"
        cheapest += when(passes_on_trust(data.winner) and trusted < len(passing), ", which is on trust")
    return f"{len(passing)} of {len(data.candidates)} candidates pass every gate{how}{cheapest}."


def overview(data: ReportData) -> Chart:
    if not data.candidates:
        raise NoChart("The cost stage has not run.")
    priced = any(known(each.usd_per_month) for each in data.candidates)
    cost = _Measure(Axis("Replicas (count)", stretch=True), _replicas)
    if priced:
        cost = _Measure(dollars("Cost (dollars a month)", stretch=True), _dollars)
    drawn = [each for each in data.candidates if known(cost.ends(each)[0])][:MOST_CANDIDATES]
    quality = main_metrics(data)
    sides = [_quality(quality[0])] if quality and drawn else []
    sides += filter(None, [_speed(data, drawn)])
    if not sides and priced:
        return _costs_alone(data, drawn)
    if not sides:
        raise NoChart("No candidate has both a cost and a measurement.")
    plots, fronts = zip(*(_plot(data, drawn, cost, side) for side in sides), strict=True)
    gain = f"{'better quality' if quality else 'more speed'} without {'costing more' if priced else 'more replicas'}"
    borrowers = [each.candidate for each in drawn if sides[0].borrowed(each)]
    sentence = sentences(
        _gates_passed(data),
        when(
            len(drawn) > 1 and fronts[0],
            f"The Pareto front is {listed(fronts[0])}: nothing measured gives {gain}.",
        ),
        when(not priced, "Nothing has a price, so replicas stand in for cost."),
        when(borrowers, f"The quality drawn for {listed(borrowers)} was scored on another machine."),
        _not_drawn(data, drawn),
    )
    hollow = key("not measured there", marker="hollow")._replace(shape=1)
    legend = [hollow] if any(series.marker == "hollow" for series in plots[0].series) else []
    return Chart("Quality and speed against cost", sentence, plots, legend)
