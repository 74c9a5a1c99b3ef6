"""How long a replica takes to start, and what happens when a machine fails."""

from math import isclose

from markupsafe import Markup

from evalkit.core.units import show_duration
from evalkit.report.charts import Axis, Chart, Limit, Rows
from evalkit.report.data import ReportData
from evalkit.report.markup import NOTHING, Cell, paragraph, table, titled
from evalkit.report.sections.timings import extremes, need_timings, timing_rows
from evalkit.report.wording import (
    Unit,
    figure_of,
    known,
    percent,
    sentences,
    time_unit,
)


def cold_start(data: ReportData) -> Chart:
    starts = need_timings(data, data.timed("cold_start", "cold_start_s"), "cold start")
    unit = time_unit(1000 * starts["value"].max())
    unit, target_s = unit._replace(size=unit.size / 1000), data.study.availability.recovery_s
    rows = timing_rows(data, starts, unit)
    near = target_s and target_s < 4 * starts["value"].max()
    limit = Limit(target_s / unit.size, "over the recovery target") if target_s and near else None
    sentence = sentences(
        extremes(rows, "is the quickest from launch to a first answer", "the slowest", most_first=False),
        f"The recovery target is {show_duration(target_s)}." if target_s else "",
    )
    return Chart(
        "Cold start",
        sentence,
        [Rows(Axis(f"From launch to the first answer ({unit.name})", limit=limit), rows)],
    )


def availability(data: ReportData) -> Markup:
    winner = data.winner
    if not winner or data.bulk or not known(winner.capacity_after_failure):
        return NOTHING
    left = winner.capacity_after_failure
    carried = (
        "nothing is served"
        if not left
        else f"the rest are {percent(1 / left)} busy at the peak"
        if left >= 1
        else f"the rest carry {percent(left)} of the peak"
    )
    start = ""
    if known(winner.cold_start_s):
        took, timed = show_duration(winner.cold_start_s), data.timed("cold_start", "cold_start_s")
        measured = any(isclose(value, winner.cold_start_s) for value in timed["value"])
        start = (
            f"On a machine that is already up, a new replica answers after about {took}."
            if measured
            else f"By the study, a new one takes {took} to start."
        )
    return paragraph(sentences(f"If one machine of {winner.candidate} fails, {carried}.", start))


def failover(data: ReportData) -> Markup:
    lost = {each.label: each.value for each in data.timed("failover", "requests_lost").itertuples()}
    back = {
        each.label: figure_of(each, Unit("s", 1))
        for each in data.timed("failover", "recovery_s").itertuples()
    }
    lines = [
        [
            label,
            Cell(*back[label]) if label in back else "did not recover",
            f"{lost[label]:,.0f}" if label in lost else "unknown",
        ]
        for label in dict.fromkeys([*back, *lost])
    ]
    found = table(["Server", "Time to recover", "Requests lost"], lines)
    return (
        titled("Failover drill", paragraph("Each server was killed under load, and started again."), found)
        if lines
        else NOTHING
    )
