"""Charts with a row for each variant."""

from typing import Any

import pandas as pd

from evalkit.core.units import show_bytes, show_duration, show_number
from evalkit.report.charts.spec import Axis, Chart, Limit, NoChart, Row, Rows
from evalkit.report.facts import Facts
from evalkit.report.margins import Margin, margins
from evalkit.report.wording import (
    PLAIN,
    Unit,
    capital,
    compact,
    figure_of,
    known,
    listed,
    sentences,
    size_unit,
    text_of,
    time_unit,
    when,
)


def _need_timings(facts: Facts, rows: pd.DataFrame, what: str) -> pd.DataFrame:
    if rows.empty:
        raise NoChart(
            f"No variant's {what} was measured."
            if len(facts.speed)
            else "Nothing has been timed in this run."
        )
    return rows


def _rows(facts: Facts, table: pd.DataFrame, unit: Unit = PLAIN) -> list[Row]:
    rows = []
    for each in table.itertuples():
        shown = figure_of(each, unit)
        value, low, high = (end / unit.size for end in (each.value, each.low, each.high))
        row = Row(each.label, facts.hue(each.variant), value, low, high, shown.value)
        rows.append(
            row._replace(more=shown.range and f"({shown.range})", estimated=each.evidence == "estimated")
        )
    return rows


def _extremes(rows: list[Row], lead: str, other: str, most_first: bool, unit: str = "") -> str:
    """`lead` and `other` are such as "is the fastest" and "the slowest"."""
    first, *rest = sorted(rows, key=lambda row: row.value, reverse=most_first)
    if not rest:
        return f"{first.label} was measured at {first.text}{unit}."
    tied = [row.label for row in rest if row.low <= first.high and first.low <= row.high]
    return sentences(
        f"{first.label} {lead}, at {first.text}{unit}, and {rest[-1].label} {other}, at {rest[-1].text}.",
        f"The intervals do not tell {first.label} from {listed(tied)}." if tied else "",
    )


def sizes(facts: Facts) -> Chart:
    built = facts.labelled(facts.variants.dropna(subset="size_bytes")).drop_duplicates(
        ["variant", "size_bytes"]
    )
    if built.empty:
        raise NoChart("No variant has weights of its own in this run.")
    unit, rows = size_unit(built["size_bytes"].max()), []
    for each in built.itertuples():
        bits = f"({show_number(each.bits_per_weight)} bits a weight)" if known(each.bits_per_weight) else ""
        name = each.variant if built["variant"].is_unique else each.label
        rows.append(
            Row(
                name,
                facts.hue(each.variant),
                each.size_bytes / unit.size,
                text=show_bytes(each.size_bytes),
                more=bits,
            )
        )
    sentence = _extremes(rows, "is the smallest", "the largest", most_first=False)
    return Chart("Size of the weights", sentence, [Rows(Axis(f"Size of the weights ({unit.name})"), rows)])


def _verdicts(margin: Margin, reference: str | None) -> str:
    trivial = (margin.rows["variant"] == reference) & (margin.rows["verdict"] == "pass") & margin.difference
    judged = margin.rows[~trivial]
    if not margin.gate:
        return f"The set {margin.set} has no gate."
    words = {
        "pass": ("passes", "pass"),
        "inconclusive": ("is not settled", "are not settled"),
        "fail": ("fails", "fail"),
    }
    parts = [
        f"{listed(names)} {verbs[len(names) > 1]}"
        for verdict, verbs in words.items()
        if len(names := judged.loc[judged["verdict"] == verdict, "label"])
    ]
    return f"With {margin.name} to be {margin.gate.rule}, {'; '.join(parts)}." if parts else ""


def _margin_panel(facts: Facts, margin: Margin) -> Rows:
    rows = []
    each: Any
    for each in margin.rows.itertuples():
        shown = margin.show(each)
        text, more, verdict = shown.value, shown.range and f"({shown.range})", text_of(each.verdict)
        if margin.difference and each.variant == facts.study.reference and each.value == 0:
            text, more, verdict = "reference", "", when(verdict != "pass", verdict)
        row = Row(each.label, facts.hue(each.variant), each.value, each.low, each.high, text, more)
        rows.append(row._replace(verdict=verdict))
    what = "Difference from the reference" if margin.difference else "Value"
    label = f"{what} ({margin.unit}); {'lower' if margin.lower_is_better else 'higher'} is better"
    limit = None if margin.bound is None else Limit(margin.bound, "fails the gate", margin.lower_is_better)
    from_zero = margin.difference or margin.lower_is_better
    axis = Axis(
        label,
        lambda tick: f"{'+' if margin.difference and tick > 0 else ''}{compact(tick)}",
        bool(limit) and from_zero,
        from_zero,
        limit,
    )
    return Rows(
        axis, rows, f"{capital(margin.name)}, {margin.gate.rule if margin.gate else 'not gated'}", bars=False
    )


def quality(facts: Facts) -> Chart:
    if not (found := margins(facts)):
        raise NoChart("No quality has been measured in this run.")
    told = sentences(*(_verdicts(margin, facts.study.reference) for margin in found))
    rule = (
        "A variant passes only if its whole interval lies outside the shaded area." if found[0].gate else ""
    )
    panels = [_margin_panel(facts, margin) for margin in found]
    return Chart("Quality against the gates", sentences(told, rule), panels, side_by_side=False)


def throughput(facts: Facts) -> Chart:
    rows = _rows(
        facts, _need_timings(facts, facts.timed("bulk", "requests_per_s"), "throughput at full load")
    )
    sentence = _extremes(rows, "serves the most", "the fewest", most_first=True, unit=" requests a second")
    return Chart("Throughput", sentence, [Rows(Axis("One replica at full load (requests a second)"), rows)])


def token_rates(facts: Facts) -> Chart:
    phases = {
        "prefill_tokens_per_s": ("Reading the prompt", "reads"),
        "decode_tokens_per_s": ("Writing the answer", "writes"),
    }
    panels, parts, close = [], [], False
    for metric, (title, verb) in phases.items():
        if rows := _rows(facts, facts.timed("single", metric)):
            panels.append(Rows(Axis("Tokens a second"), rows, title))
            best = max(rows, key=lambda row: row.value)
            parts.append(
                f"{best.label} {verb} {when(len(rows) > 1, 'fastest, at ')}{best.text} tokens a second"
            )
            close |= any(row.high >= best.low for row in rows if row is not best)
    _need_timings(facts, pd.DataFrame(parts), "token rate")
    alike = len({tuple(row.label for row in panel.rows) for panel in panels}) == 1
    sentence = f"With one request at a time, {'; '.join(parts)}.{when(close, ' The intervals leave the order open.')}"
    return Chart("Token rates", sentence, panels, side_by_side=alike)


def memory(facts: Facts) -> Chart:
    panels, parts = [], []
    for metric, what in (("peak_memory_bytes", "memory"), ("peak_gpu_memory_bytes", "GPU memory")):
        if len(peaks := facts.timed("bulk", metric)):
            unit = size_unit(peaks["value"].max())
            rows = [row._replace(text=show_bytes(row.value * unit.size)) for row in _rows(facts, peaks, unit)]
            panels.append(Rows(Axis(f"Peak {what} under load ({unit.name})"), rows))
            parts.append(
                _extremes(
                    rows, f"needs the least {what}", "the most", False, when(len(rows) == 1, f" of {what}")
                )
            )
    _need_timings(facts, pd.DataFrame(parts), "memory")
    return Chart("Peak memory", sentences(*parts), panels, side_by_side=False)


def cold_start(facts: Facts) -> Chart:
    starts = _need_timings(facts, facts.timed("cold_start", "cold_start_s"), "cold start")
    unit = time_unit(1000 * starts["value"].max())
    unit, target_s = unit._replace(size=unit.size / 1000), facts.study.availability.recovery_s
    rows = _rows(facts, starts, unit)
    near = target_s and target_s < 4 * starts["value"].max()
    limit = Limit(target_s / unit.size, "over the recovery target") if target_s and near else None
    sentence = sentences(
        _extremes(rows, "is the quickest from launch to a first answer", "the slowest", most_first=False),
        f"The recovery target is {show_duration(target_s)}." if target_s else "",
    )
    return Chart(
        "Cold start",
        sentence,
        [Rows(Axis(f"From launch to the first answer ({unit.name})", limit=limit), rows)],
    )
