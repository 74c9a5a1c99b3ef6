"""The tables behind the charts."""

from collections.abc import Callable
from typing import Any

import pandas as pd
from markupsafe import Markup

from evalkit.core.units import show_bytes, show_duration, show_number
from evalkit.report.charts.loads import compared_latencies
from evalkit.report.choices import name_cell
from evalkit.report.facts import Facts
from evalkit.report.margins import LIKENESSES
from evalkit.report.markup import NOTHING, Cell, Cells, Line, bullets, folded, paragraph, table, titled
from evalkit.report.wording import (
    Unit,
    capital,
    counted,
    figure_of,
    in_unit,
    known,
    metric_name,
    percent,
    rate,
    rounded,
    sentences,
    text_of,
    time_name,
    time_unit,
    when,
)
from evalkit.stages.cost.capacity.memory import MOST_SLOTS

_SCENARIOS = {
    "single": "one at a time",
    "expected": "expected load",
    "peak": "peak load",
    "bulk": "full load",
}
_LOSSES = {"error_rate": "not served", "unfinished_rate": "unfinished"}


def remarks(facts: Facts, stage: str) -> Markup:
    return bullets((note.text for note in facts.notes(stage)), quiet=True)


def _by_metric(facts: Facts, rows: pd.DataFrame, cell: Callable[[Any], Cell]) -> Markup:
    metrics, lines = list(rows["metric"].unique()), []
    for label, own in rows.groupby("label", sort=False):
        cells, count = {each.metric: cell(each) for each in own.itertuples()}, own["n"].max()
        name = Cell(label, when(known(count), counted(count, "item")), facts.hue(own["variant"].iloc[0]))
        note = facts.unquoted(sentences(*dict.fromkeys(own.get("note", ()))))
        lines.append(Line([name, *(cells.get(metric, "") for metric in metrics)], note))
    return table(["Variant", *(capital(metric_name(metric)) for metric in metrics)], lines)


def quality_figures(facts: Facts) -> Markup:
    def difference(row: Any) -> Cell:
        return Cell(*rounded(row.delta, row.delta_low, row.delta_high, plus=True))

    tables = []
    for name, rows in facts.labelled(facts.quality).groupby("set", sort=False):
        compared = rows[(rows["variant"] != facts.study.reference) & ~rows["metric"].isin(LIKENESSES)]
        differences = _by_metric(facts, compared.dropna(subset="delta").assign(note=""), difference)
        values = _by_metric(facts, rows, lambda row: Cell(*figure_of(row)))
        lead = differences and paragraph(
            f"The difference from {facts.study.reference}, item by item:", quiet=True
        )
        tables.append(folded(f"Every figure on {name}", values, lead, differences))
    return NOTHING.join(tables)


def unsettled(facts: Facts) -> Markup:
    if "reason" not in facts.gates:
        return NOTHING
    rows = facts.labelled(facts.gates[facts.gates["verdict"] == "inconclusive"])
    return titled(
        "Not settled", bullets(f"{each.label}: {facts.unquoted(each.reason)}" for each in rows.itertuples())
    )


def _percentile(row: Any) -> Cell:
    if row and known(row.value):
        return Cell(*figure_of(row, time_unit(row.value)))
    return Cell(when(row, "unfinished" if "unfinished" in text_of(getattr(row, "note", "")) else "too few"))


def timed_latencies(facts: Facts) -> Markup:
    rows = facts.labelled(facts.speed[facts.speed["scenario"].isin(_SCENARIOS)])
    wanted = dict.fromkeys(
        ["latency_ms_p50", "latency_ms_p95", *facts.targets_ms, "ttft_ms_p50", "tpot_ms_p50"]
    )
    metrics = [metric for metric in wanted if metric in set(rows.dropna(subset="value")["metric"])][:5]
    lines = []
    for (label, scenario), own in rows.groupby(["label", "scenario"], sort=False):
        figures, first = {each.metric: each for each in own.itertuples()}, own.iloc[0]
        if not figures.keys() & {*wanted, "error_rate"}:
            continue
        offered = f"{show_number(first['offered_rps'], 2)} a second" if known(first["offered_rps"]) else ""
        cells = [
            Cell(
                label,
                sentences(_SCENARIOS[scenario], offered and f"of {offered}"),
                facts.hue(first["variant"]),
            )
        ]
        cells += [_percentile(figures.get(metric)) for metric in metrics]
        shares = ((figures.get(metric), words) for metric, words in _LOSSES.items())
        lost = next((f"{percent(each.value)} {words}" for each, words in shares if each and each.value), "")
        lines.append([*cells, Cell(f"{own['n'].max():,.0f}", lost)])
    few = rows[rows["metric"].isin(wanted)]["value"].isna().any()
    found = table(["Variant", *(capital(time_name(metric)) for metric in metrics), "Requests"], lines)
    return found + paragraph(
        when(few, "A percentile is given only where enough requests were timed to their end."), quiet=True
    )


def memory_fit(facts: Facts) -> Markup:
    fits, lines = facts.records("memory_fit"), []
    for each in fits.dropna(subset="available_bytes").itertuples() if len(fits) and len(facts.cost) else ():
        cells: Cells = [
            name_cell(facts, facts.candidate(each.candidate)),
            Cell(
                "fits" if each.fits else "does not fit",
                when(each.together, "also beside others"),
                badge="pass" if each.fits else "fail",
            ),
            Cell(show_bytes(each.needed_bytes), each.evidence),
            show_bytes(each.available_bytes),
            Cell(
                f"{each.most_slots:,.0f}{when(each.most_slots >= MOST_SLOTS, '+')}",
                f"of {each.context:,} tokens",
            ),
            f"{each.most_context:,.0f}",
        ]
        lines.append(cells)
    headings = ["Candidate", "Verdict", "Needs", "Has", "Most slots", "Longest context"]
    return folded("What fits on each offer", table(headings, lines, 2))


def failover(facts: Facts) -> Markup:
    lost = {each.label: each.value for each in facts.timed("failover", "requests_lost").itertuples()}
    back = {
        each.label: figure_of(each, Unit("s", 1))
        for each in facts.timed("failover", "recovery_s").itertuples()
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


def http_overhead(facts: Facts) -> Markup:
    rows = facts.labelled(facts.speed[facts.speed["metric"] == "http_overhead_ms"].dropna(subset="value"))
    texts = (
        f"{each.label}: HTTP adds {figure_of(each, Unit('ms', 1))} to a request."
        for each in rows.itertuples()
    )
    return titled("What HTTP adds", bullets(texts))


def predictions(facts: Facts) -> Markup:
    lines: list[Cells] = []
    for each in compared_latencies(facts).itertuples():
        unit = time_unit(each.measured)
        measured = Cell(*in_unit(unit, each.measured, each.low, each.high))
        predicted = Cell(*in_unit(unit, each.predicted, each.predicted_low, each.predicted_high))
        name, figure = (
            Cell(each.label, hue=facts.hue(each.variant)),
            Cell(capital(time_name(each.metric)), _SCENARIOS[each.scenario]),
        )
        lines.append(
            [name, figure, measured, predicted, f"{each.error:+z.0%}".replace("-", "−"), f"{each.n:,}"]
        )
    return folded(
        "Every comparison",
        table(["Variant", "Figure", "Measured", "Predicted", "Error", "Requests"], lines, 2),
    )


def request_log(facts: Facts) -> Markup:
    traffic = facts.decision.get("traffic", {})
    if not (log := traffic.get("log")):
        return NOTHING
    texts = [
        f"The log has {log['requests']:,} requests over {show_duration(log['duration_s'])}:",
        f"{rate(log['mean_rps'])} on average,",
        f"and {show_number(log['peak_to_mean'], 2)} times that in its busiest minute.",
    ]
    if traffic["scale"] != 1:
        texts.append(f"The study takes {show_number(traffic['scale'])} times this traffic.")
    if log["burstiness"] is not None:
        texts.append(
            f"Its burstiness is {show_number(log['burstiness'], 2)}, where 0 is even and 1 is random."
        )
    for side in ("input", "output"):
        if known(log[f"{side}_tokens_mean"]):
            median, long, longest = (
                f"{log[f'{side}_tokens_{figure}']:,.0f}" for figure in ("p50", "p95", "max")
            )
            texts.append(
                f"The median {side} has {median} tokens, 95% have {long} or fewer, and the longest has {longest}."
            )
    notes = bullets(map(facts.unquoted, facts.manifest.get("traffic", {}).get("notes", [])), quiet=True)
    return paragraph(" ".join(texts)) + notes
