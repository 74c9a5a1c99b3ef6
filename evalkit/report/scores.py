"""A candidate's own score on each set that stands for the user's task, whether a gate watches it or not."""

from math import nan
from typing import Any, NamedTuple

from evalkit.report.facts import Facts
from evalkit.report.margins import LIKENESSES, worst_first
from evalkit.report.wording import capital, known, metric_name


class Score(NamedTuple):
    set: str
    metric: str
    row: Any  # of quality.csv
    reference: float  # the reference's score; NaN for the reference itself, and where it has none
    gated: bool
    verdict: str  # the worst of its gates; empty without one
    labelled: bool  # else the "right" answers are the reference's own

    @property
    def name(self) -> str:
        return f"{capital(metric_name(self.metric))} on {self.set}"

    @property
    def surely_worse(self) -> bool:
        return bool(self.row.delta_high < 0)

    def show(self, value: float) -> str:
        """Two decimals, and more only to tell it from the reference's, or either from a perfect score."""
        figures = {figure for figure in (self.row.value, self.reference, 1.0) if known(figure)}
        apart = (count for count in (2, 3) if len({round(each, count) for each in figures}) == len(figures))
        return f"{value:z.{next(apart, 4)}f}".replace("-", "−")


def _labelled(facts: Facts, name: str, metric: str) -> bool:
    items = facts.records("items").reindex(columns=["set", "expected"])
    expected = items.loc[items["set"] == name, "expected"]
    return metric == "valid_json" or expected.empty or bool(expected.fillna("").ne("").any())


def _score(facts: Facts, candidate: Any, spec: Any) -> Score | None:
    """On the metric that a gate names, or else the set's first."""
    rows = facts.quality[
        (facts.quality["set"] == spec.name) & (facts.quality["variant"] == candidate.variant)
    ]
    rows = rows[~rows["metric"].isin(LIKENESSES)].dropna(subset="value")
    if known(candidate.machine):
        rows = rows[rows["machine"] == candidate.machine]
    if rows.empty:
        return None
    gated = [gate.metric for gate in facts.study.gates if gate.set == spec.name]
    metric = next(name for name in (*gated, *rows["metric"]) if name in set(rows["metric"]))
    row: Any = next(rows[rows["metric"] == metric].sort_values("value").itertuples())
    verdicts = facts.verdicts(row.variant, row.machine)
    verdicts = verdicts[(verdicts["set"] == spec.name) & (verdicts["metric"] == metric)]
    worst = min(verdicts.itertuples(), key=worst_first, default=None)
    return Score(
        spec.name,
        metric,
        row,
        nan if row.variant == facts.study.reference else row.value - row.delta,
        metric in gated,
        str(worst.verdict) if worst else "",
        spec.kind != "generate" or _labelled(facts, spec.name, metric),
    )


def task_scores(facts: Facts, candidate: Any) -> list[Score]:
    """The least comfortable first. A text set has no right answers, and so no score on a task."""
    found = (_score(facts, candidate, spec) for spec in facts.study.sets if spec.kind != "text")

    def comfort(score: Score) -> tuple[Any, ...]:
        lost = score.row.delta / abs(score.reference) if known(score.reference) and score.reference else 0
        return worst_first(score), not score.labelled, not score.surely_worse, lost, score.row.value

    return sorted(filter(None, found), key=comfort)
