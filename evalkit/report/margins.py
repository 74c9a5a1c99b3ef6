"""Quality in the terms of its gate: a difference or a level, and the bounds that it must keep."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from evalkit.report.facts import Facts
from evalkit.report.wording import Rounded, known, metric_name, rounded
from evalkit.study import Gate
from evalkit.study.sets import LOWER_IS_BETTER

# Metrics that already compare with the reference, so that their difference from it says nothing new.
LIKENESSES = (
    "kl_divergence", "kl_divergence_p99", "top1_agreement", "cosine_to_reference", "flip_rate", "flips_to_wrong",
    "flips_to_right",
)  # fmt: skip
_UNITS = {"kl_divergence": "nats", "kl_divergence_p99": "nats", "bits_per_byte": "bits", "perplexity": "tokens",
          "spearman": "−1 to 1", "cosine_to_reference": "1 is the same"}  # fmt: skip


def worst_first(row: Any) -> int:
    return {"fail": 0, "inconclusive": 1}.get(row.verdict, 2)


@dataclass(frozen=True)
class Margin:
    set: str
    metric: str
    gate: Gate | None
    difference: bool  # from the reference; else the metric's own value
    relative: bool  # in percent of the reference's value
    rows: pd.DataFrame  # variant, machine, label, value, low, high, verdict

    @property
    def name(self) -> str:
        return f"{metric_name(self.metric)} on {self.set}"

    @property
    def lower_is_better(self) -> bool:
        if self.gate and not self.difference:
            return self.gate.at_most is not None
        return self.metric in LOWER_IS_BETTER

    @property
    def bound(self) -> float | None:
        if not self.gate:
            return None
        if self.gate.margin is None:
            return self.gate.at_most if self.gate.at_most is not None else self.gate.at_least
        return self.gate.margin * (100 if self.relative else 1) * (1 if self.lower_is_better else -1)

    @property
    def unit(self) -> str:
        return (
            "%"
            if self.relative
            else _UNITS.get(self.metric, "its own scale" if ":" in self.metric else "0 to 1")
        )

    def show(self, row: Any) -> Rounded:
        return rounded(
            row.value, row.low, row.high, "%" if self.relative else "", plus=self.difference, gate=self.bound
        )

    def row_for(self, candidate: Any) -> Any:
        """Its own machine's, or None. On an offer that was not run on, its variant's worst, as the gate takes."""
        rows = self.rows[self.rows["variant"] == candidate.variant].dropna(subset="value")
        own = rows[rows["machine"] == candidate.machine] if known(candidate.machine) else rows
        return min(own.itertuples(), key=worst_first, default=None)


def _margin(facts: Facts, name: str, metric: str, gate: Gate | None) -> Margin:
    rows = facts.quality[(facts.quality["set"] == name) & (facts.quality["metric"] == metric)]
    difference = gate.margin is not None if gate else metric not in LIKENESSES and rows["delta"].notna().any()
    relative = gate.relative if gate else difference and metric in ("perplexity", "bits_per_byte")
    if difference:
        size = (rows["value"] - rows["delta"]).abs() / 100 if relative else 1
        ends = {"value": "delta", "low": "delta_low", "high": "delta_high"}
        rows = rows.assign(**{end: rows[column] / size for end, column in ends.items()})
        rows.loc[(rows["delta_low"] == 0) & (rows["delta_high"] == 0), list(ends)] = 0.0
    verdicts = facts.gates[(facts.gates["set"] == name) & (facts.gates["metric"] == metric)]
    if gate and "rule" in verdicts:
        verdicts = verdicts[verdicts["rule"] == gate.rule]
    by_place = {(row.variant, row.machine): row.verdict for row in verdicts.itertuples()}
    rows = rows.assign(
        verdict=[by_place.get(place) for place in zip(rows["variant"], rows["machine"], strict=True)]
    )
    rows = rows.replace([float("inf"), float("-inf")], float("nan"))
    return Margin(name, metric, gate, bool(difference), bool(relative), facts.labelled(rows))


def margins(facts: Facts) -> list[Margin]:
    """One for each gate, then the main metric of each set that has none. Only those with something measured."""
    scored = facts.quality.dropna(subset="value")
    if scored.empty:
        return []
    found = [_margin(facts, gate.set, gate.metric, gate) for gate in facts.study.gates]
    found = [margin for margin in found if margin.rows["value"].notna().any()]
    gated = {margin.set for margin in found}
    firsts = scored.drop_duplicates("set").itertuples()
    return found + [_margin(facts, row.set, row.metric, None) for row in firsts if row.set not in gated]
