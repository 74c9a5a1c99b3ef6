"""Verdicts, from the quality table alone: gates are redone long after the models and sets are gone."""

from math import ceil, floor, isnan, log, log10, nan, sqrt
from typing import NamedTuple

import pandas as pd

from evalkit.quality.embeddings import LEAST_UNSEEN_DISTANCE, SPEARMAN_SWING
from evalkit.run import TABLES
from evalkit.stats import Interval
from evalkit.stats.interval import TAIL
from evalkit.study.sets import EVALUATE_PREFIX, LOWER_IS_BETTER, Gate
from evalkit.units import show_number

COLUMNS = [*TABLES["gates"].split(), "rule", "reason"]
MOST_GROWTH = 100  # an estimate at the very bound would call for endless items
_ZERO_FOR_THE_REFERENCE = ("kl_divergence", "kl_divergence_p99", "flip_rate", "flips_to_wrong")


class Verdict(NamedTuple):
    verdict: str
    reason: str
    items_needed: float = nan


def judge(quality: pd.DataFrame, gates: list[Gate], variants: pd.DataFrame, reference: str) -> pd.DataFrame:
    """gates.csv. A figure counts only for the variant and the machine that it was measured on."""
    rows = []
    for _, entry in variants.iterrows():
        own = quality[(quality["variant"] == entry["variant"]) & (quality["machine"] == entry["machine"])]
        for gate in gates:
            on_set = own[own["set"] == gate.set]
            figures = on_set[on_set["metric"] == gate.metric]
            compared = gate.margin is not None and entry.get("status") == "ok"
            if compared and entry["variant"] == reference and figures["value"].isna().all():
                verdict = Verdict("pass", "It is the reference.")
            elif figures.empty:
                verdict = Verdict("inconclusive", _absence(gate, entry, on_set))
            else:
                verdict = _verdict(gate, figures.iloc[0], entry["variant"] == reference)
            place = {"variant": entry["variant"], "machine": entry["machine"], "set": gate.set}
            rows.append({**place, "metric": gate.metric, "rule": gate.rule, **verdict._asdict()})
    return pd.DataFrame(rows, columns=COLUMNS)


def size_warning(gate: Gate, n_items: int, *, windows: bool = False) -> str | None:
    """Where even a variant that matches the reference on every item could not pass.

    With `windows`, the items are the windows of a text that a language model reads.
    """
    name = f"The gate on {gate.set} ({gate.metric} {gate.rule})"
    room = _room(gate, windows)
    if room is not None and room <= 0:
        return f"{name} leaves no room for chance, so no number of items can pass it. Loosen the gate."
    least = 2 if room is None or room >= 1 else ceil(log(TAIL) / log(1 - room))
    if n_items >= least:
        return None
    return (
        f"{name} takes at least {least:,} {'windows' if windows else 'items'}, even for a variant with no "
        f"loss at all, and the set has {n_items:,}. Raise 'limit', add data or loosen the gate."
    )


def _room(gate: Gate, windows: bool) -> float | None:
    """The share of unseen bad items that the gate can bear; None where the metric's range is not known."""
    if gate.relative and gate.metric in _ZERO_FOR_THE_REFERENCE:
        return 0
    if windows or gate.metric.startswith(EVALUATE_PREFIX):
        return None
    room = 1 - gate.at_least if gate.at_least is not None else gate.margin or gate.at_most or 0
    swings = {"cosine_to_reference": LEAST_UNSEEN_DISTANCE, "spearman": SPEARMAN_SWING}
    return room / swings.get(gate.metric, 1)


def _absence(gate: Gate, entry: pd.Series, on_set: pd.DataFrame) -> str:
    if not on_set.empty:
        return f"{gate.set} gave no {gate.metric}, only {', '.join(on_set['metric'])}."
    error = entry.get("error")
    return f"It was not scored on {gate.set}{f': {error}' if isinstance(error, str) and error else '.'}"


def _verdict(gate: Gate, row: pd.Series, is_reference: bool) -> Verdict:
    subject = f"{gate.metric} on {gate.set}"
    note = row["note"] if isinstance(row.get("note"), str) else ""
    value = Interval(*row[["value", "low", "high"]].astype(float))
    delta = Interval(*row[["delta", "delta_low", "delta_high"]].astype(float))
    if isnan(value.value):
        return Verdict("inconclusive", f"{subject} is unknown. {note}".strip())

    if gate.margin is None:
        figure, ceiling = value, gate.at_most is not None
        bound = gate.at_most if gate.at_most is not None else gate.at_least or 0.0
        finding = f"{subject} is {_show(value)}"
    elif is_reference:
        return Verdict("pass", f"It is the reference: {subject} is {show_number(value.value, 4)}.")
    elif isnan(delta.value):
        return Verdict("inconclusive", f"{subject} cannot be compared with the reference's. {note}".strip())
    else:
        figure, ceiling = delta, gate.metric in LOWER_IS_BETTER
        unit = abs(value.value - delta.value) if gate.relative else 1
        bound = gate.margin * unit * (1 if ceiling else -1)
        shown = _show(delta, "+", 100 / unit, "%") if gate.relative and unit else _show(delta, "+")
        finding = f"{subject} differs from the reference's by {shown}"

    finding = f"{finding}; the gate is {gate.rule}."
    if isnan(figure.low) or isnan(figure.high):
        return Verdict("inconclusive", f"{finding} There are too few items for an interval.")
    if figure.high <= bound if ceiling else figure.low >= bound:
        return Verdict("pass", finding)
    if figure.low > bound if ceiling else figure.high < bound:
        return Verdict("fail", finding)
    return _unsettled(finding, figure, bound, ceiling, row)


def _unsettled(finding: str, figure: Interval, bound: float, ceiling: bool, row: pd.Series) -> Verdict:
    """How many more items would pull the interval clear of the bound, if the estimate stays where it is."""
    gap = abs(bound - figure.value)
    upward = bound > figure.value if gap else ceiling
    reach = figure.high - figure.value if upward else figure.value - figure.low
    unseen = min(row["unseen"], reach) if pd.notna(row.get("unseen")) else 0
    # With k times the items the reach is hypot(scatter / sqrt(k), unseen / k); solve for reach = gap.
    scatter_squared = reach**2 - unseen**2
    growth: float = MOST_GROWTH
    if gap**2 > 0:
        root = sqrt(scatter_squared**2 + 4 * (gap * unseen) ** 2)
        growth = min((scatter_squared + root) / (2 * gap**2), MOST_GROWTH)
    more = max(row["n"] * (growth - 1), 1)
    step = 10 ** max(floor(log10(more)) - 1, 0)
    needed = ceil(more / step) * step
    if growth == MOST_GROWTH:
        advice = f"The estimate lies at the bound: it would take {needed:,} more items or far more to settle."
    else:
        advice = f"About {needed:,} more {'item' if needed == 1 else 'items'} would settle it."
    return Verdict("inconclusive", f"{finding} {advice}", needed)


def _show(interval: Interval, plus: str = "", scale: float = 1, unit: str = "") -> str:
    value, low, high = (
        f"{plus if end > 0 else ''}{show_number(round(end * scale, 9), 3 if plus else 4)}{unit}"
        for end in interval
    )
    return value if isnan(interval.low) or interval.low == interval.high else f"{value} ({low} to {high})"
