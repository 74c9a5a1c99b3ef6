"""Speed against load and against the engine's settings, and the simulation against real runs."""

from math import nan
from typing import Any

import pandas as pd

from evalkit.report.charts.spec import Axis, Chart, Limit, NoChart, Plot, Series, key
from evalkit.report.facts import Facts
from evalkit.report.wording import (
    PLAIN,
    Unit,
    about,
    capital,
    counted,
    duration,
    figure_of,
    known,
    listed,
    percent,
    rate,
    sentences,
    time_name,
    time_unit,
    when,
)


def _lines(
    facts: Facts, rows: pd.DataFrame, along: str, unit: Unit = PLAIN, line: Any = "solid"
) -> list[Series]:
    """A series of measurements for each variant. On each further machine it has another marker."""
    machines, series = list(facts.variants["machine"].unique()), []
    for _, own in rows.sort_values(along, kind="stable").groupby("label", sort=False):
        first = own.iloc[0]
        hue, (value, low, high) = (
            facts.hue(first["variant"]),
            ((own[end] / unit.size).tolist() for end in ("value", "low", "high")),
        )
        shape = hue + 5 * machines.index(first["machine"])
        series.append(
            Series(first["label"], hue, own[along].tolist(), value, line, y_range=(low, high), shape=shape)
        )
    return sorted(series, key=lambda each: each.hue or 0)


def _focus(facts: Facts, rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of the variant that a sentence is about: the recommended one if it is there, else the first."""
    subject = facts.subject
    own = (
        rows[(rows["variant"] == subject.variant) & (rows["machine"] == subject.machine)]
        if subject
        else rows[:0]
    )
    return own if len(own) else rows[rows["label"] == rows["label"].iloc[0]]


def _load_panel(facts: Facts, curves: pd.DataFrame, metric: str) -> Plot:
    timed = pd.concat([facts.timed(scenario, metric) for scenario in ("expected", "peak")])
    target_ms = facts.targets_ms.get(metric)
    unit = time_unit(max(target_ms or 0, curves[metric].max()))
    series = []
    for line in _lines(facts, curves.assign(value=curves[metric], low=nan, high=nan), "offered_rps", unit):
        series.append(line := line._replace(label="", line="dashed", marker="none", y_range=None))
        if facts.several_machines and known(line.y[-1]):  # a variant's colour is the same on each
            series.append(line._replace(x=line.x[-1:], y=line.y[-1:], marker="hollow"))
    series += [each._replace(label="") for each in _lines(facts, timed, "offered_rps", unit, "none")]
    limit = Limit(target_ms / unit.size, "misses the target") if target_ms else None
    capacities = curves.groupby("label")["offered_rps"].max()
    x = Axis("Load on one replica (requests a second)", stretch=capacities.max() > 6 * capacities.min())
    return Plot(x, Axis(f"{capital(time_name(metric))} ({unit.name})", stretch=True, limit=limit), series)


def _room_under_load(facts: Facts, own: pd.DataFrame, metric: str) -> str:
    idle, busy = own.iloc[0], own.iloc[-1]
    opening = (
        f"In the simulation, an almost idle replica of {idle['label']} has a {time_name(metric)} of "
        f"{duration(idle[metric])}."
    )
    if not (targets := {name: ms for name, ms in facts.targets_ms.items() if name in own}):
        return f"{opening} At {rate(about(busy['offered_rps']))} it is {duration(busy[metric])}."
    within = own[~(own[list(targets)] > pd.Series(targets)).any(axis=1).cummax()]
    if within.empty:
        return f"{opening} Even then it misses {'a' if len(targets) > 1 else 'the'} target."
    most = rate(about(within["offered_rps"].max()))
    return f"{opening} One replica meets {'every' if len(targets) > 1 else 'the'} target up to about {most}."


def latency_against_load(facts: Facts) -> Chart:
    """The median is always there, since a short run times too few requests to give a p95."""
    curves = facts.records("latency_against_load")
    if facts.cost.empty or curves.empty:
        raise NoChart(
            "No variant's speed was simulated." if len(facts.cost) else "The cost stage has not run."
        )
    curves = facts.labelled(curves)
    wanted = dict.fromkeys([facts.time_metric, "latency_ms_p50", "latency_ms_p95"])
    if not (
        metrics := [metric for metric in wanted if metric in curves and curves[metric].notna().any()][:2]
    ):
        raise NoChart("No variant's latency was simulated.")
    sentence = _room_under_load(facts, _focus(facts, curves).sort_values("load"), metrics[0])
    panels = [_load_panel(facts, curves, metric) for metric in metrics]
    names = _lines(facts, curves.assign(value=0, low=0, high=0), "load", line="none")
    legend = [*names, key("simulated", "dashed")]
    if any(series.line == "none" for panel in panels for series in panel.series):
        legend.append(key("measured", marker="filled"))
        shared = facts.records("engines").get("tested_replicas", pd.Series()).gt(1).any()
        if shared and facts.study.routing == "round_robin":
            sentence += (
                " The curves are for random arrivals. The tests sent one replica's turns, which queue less."
            )
    return Chart("Latency against load", sentence, panels, legend)


def _sweep(
    facts: Facts, scenario: str, along: str, x_label: str, rates: dict[str, str], times: bool
) -> tuple[list[Plot], pd.DataFrame]:
    """A panel for each of `rates` and, with `times`, one for latency. Also the first panel's rows for the sentence."""
    panels, first = [], None
    for metric in (*rates, *(["latency_ms_p50"] if times else [])):
        rows = facts.timed(scenario, metric)
        if along in rows and rows[along].nunique() > 1:
            unit = PLAIN if metric in rates else time_unit(rows["value"].max())
            ticks = sorted(set(rows[along]))
            x = Axis(x_label, stretch=ticks[0] > 0, zero=False, ticks=ticks)
            y = Axis(rates.get(metric, f"Median latency ({unit.name})"), stretch=metric not in rates)
            panels.append(Plot(x, y, _lines(facts, rows, along, unit)))
            first = rows if first is None else first
    if first is None:
        why = (
            "It was not part of this run's sweeps."
            if facts.study.speed.sweeps
            else "The sweeps are off. Set speed.sweeps."
        )
        raise NoChart(why)
    return panels, _focus(facts, first).sort_values(along)


def _gain(own: pd.DataFrame, along: str, noun: str, unit: str) -> str:
    first, best = next(own.itertuples()), max(own.itertuples(), key=lambda row: row.value)
    start = f"{figure_of(first).value} {unit} with {counted(getattr(first, along), noun)}"
    if best.Index == first.Index:
        return f"{first.label} reaches {start}, and gains nothing from more."
    return f"{first.label} goes from {start} to {figure_of(best).value} with {getattr(best, along):.0f}."


def threads(facts: Facts) -> Chart:
    rates = {
        "prefill_tokens_per_s": "Reading (tokens a second)",
        "decode_tokens_per_s": "Writing (tokens a second)",
    }
    panels, own = _sweep(facts, "thread_sweep", "threads", "Threads (count)", rates, times=False)
    verb = "reading" if own["metric"].iloc[0].startswith("prefill") else "writing"
    return Chart(
        "Speed against threads", f"In {verb}, {_gain(own, 'threads', 'thread', 'tokens a second')}", panels
    )


def _under_full_load(facts: Facts, scenario: str, along: str, x_label: str, noun: str, title: str) -> Chart:
    panels, own = _sweep(
        facts, scenario, along, x_label, {"requests_per_s": "Throughput (requests a second)"}, True
    )
    return Chart(title, _gain(own, along, noun, "requests a second"), panels)


def concurrency(facts: Facts) -> Chart:
    return _under_full_load(
        facts,
        "concurrency_sweep",
        "concurrency",
        "Clients at once (count)",
        "client",
        "Speed against concurrency",
    )


def batch_size(facts: Facts) -> Chart:
    return _under_full_load(
        facts, "batch_sweep", "batch_size", "Batch size (requests)", "slot", "Speed against batch size"
    )


def batch_wait(facts: Facts) -> Chart:
    panels, own = _sweep(facts, "wait_sweep", "batch_wait_ms", "Wait for a fuller batch (ms)", {}, times=True)
    least, most = own.iloc[0], own.iloc[-1]
    sentence = (
        f"At half load, the median latency of {least['label']} is {duration(least['value'])} with a wait of "
        f"{least['batch_wait_ms']:g} ms, and {duration(most['value'])} with {most['batch_wait_ms']:g} ms."
    )
    return Chart("Latency against batching wait", sentence, panels)


def compared_latencies(facts: Facts) -> pd.DataFrame:
    """Predictions beside timings, for whole requests and first tokens. Only load tests are `held_out`."""
    rows = facts.records("predicted_against_measured")
    if facts.cost.empty or rows.empty:
        return pd.DataFrame(columns=["variant", "machine", "metric", "error", "held_out"])
    return facts.labelled(rows[~rows["metric"].str.startswith("tpot")].dropna(subset="error"))


def _misses(rows: pd.DataFrame) -> str:
    tests, fitted = rows[rows["held_out"]], rows[~rows["held_out"]]
    untested = when(
        len(fitted),
        f"No load test gave a figure for {listed(fitted['label'])}. Single requests stand in, which the "
        "simulation was fitted on, so they are no independent check.",
    )
    if tests.empty:
        return f"{untested} It is typically off by {percent(fitted['error'].abs().median())} on them."
    worst = max(tests.itertuples(), key=lambda row: abs(row.error))
    return sentences(
        f"Over {counted(len(tests), 'figure')} from load tests that it was not fitted on, the simulation was "
        f"typically off by {percent(tests['error'].abs().median())}.",
        f"Its largest miss was {percent(abs(worst.error))} too {'high' if worst.error > 0 else 'low'}, for the "
        f"{time_name(worst.metric)} of {worst.label} at the {worst.scenario} load.",
        untested,
    )


def predicted_against_measured(facts: Facts) -> Chart:
    rows = compared_latencies(facts)
    if rows.empty:
        raise NoChart("Nothing was timed that the simulation could be held against.")
    panels = []
    for measure, name in (("latency_ms", "latency"), ("ttft_ms", "time to first token")):
        if len(own := rows[rows["metric"].str.startswith(measure)]):
            unit = time_unit(own[["measured", "high", "predicted_high"]].max(axis=None))
            points = _lines(
                facts, own.assign(value=own["predicted"], x=own["measured"] / unit.size), "x", unit, "none"
            )
            series = []
            for each in points:
                mine = own[own["label"] == each.label].sort_values("measured", kind="stable")
                low, high, *predicted = (
                    (mine[end] / unit.size).tolist()
                    for end in ("low", "high", "predicted_low", "predicted_high")
                )
                series.append(each._replace(x_range=(low, high), y_range=(predicted[0], predicted[1])))
            x, y = (Axis(f"{side} {name} ({unit.name})", stretch=True) for side in ("Measured", "Predicted"))
            panels.append(Plot(x, y, series, diagonal=True))
    return Chart(
        "Predicted against measured latency", _misses(rows), panels, [key("a perfect prediction", "front")]
    )
