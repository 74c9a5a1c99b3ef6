"""The figures of the first screen: cost, the score on the task, quality, latency and hardware."""

from math import inf, nan
from typing import Any, NamedTuple

from evalkit.core.units import show_bytes, show_duration, show_number
from evalkit.report.data import ReportData, on_trust, price_of
from evalkit.report.sections.candidates import unit_price
from evalkit.report.sections.quality import LIKENESSES, MainMetric, main_metrics, worst_first
from evalkit.report.wording import (
    capital,
    counted,
    duration,
    known,
    listed,
    metric_name,
    percent,
    rounded,
    text_of,
    when,
)


class TaskScore(NamedTuple):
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


def _labelled(data: ReportData, name: str, metric: str) -> bool:
    items = data.records("items").reindex(columns=["set", "expected"])
    expected = items.loc[items["set"] == name, "expected"]
    return metric == "valid_json" or expected.empty or bool(expected.fillna("").ne("").any())


def _score(data: ReportData, candidate: Any, spec: Any) -> TaskScore | None:
    """On the metric that a gate names, or else the set's first."""
    rows = data.quality[(data.quality["set"] == spec.name) & (data.quality["variant"] == candidate.variant)]
    rows = rows[~rows["metric"].isin(LIKENESSES)].dropna(subset="value")
    if known(candidate.machine):
        rows = rows[rows["machine"] == candidate.machine]
    if rows.empty:
        return None
    gated = [gate.metric for gate in data.study.gates if gate.set == spec.name]
    metric = next(name for name in (*gated, *rows["metric"]) if name in set(rows["metric"]))
    row: Any = next(rows[rows["metric"] == metric].sort_values("value").itertuples())
    verdicts = data.verdicts(row.variant, row.machine)
    verdicts = verdicts[(verdicts["set"] == spec.name) & (verdicts["metric"] == metric)]
    worst = min(verdicts.itertuples(), key=worst_first, default=None)
    return TaskScore(
        spec.name,
        metric,
        row,
        nan if row.variant == data.study.reference else row.value - row.delta,
        metric in gated,
        str(worst.verdict) if worst else "",
        spec.kind != "generate" or _labelled(data, spec.name, metric),
    )


def task_scores(data: ReportData, candidate: Any) -> list[TaskScore]:
    """The least comfortable first. A text set has no right answers, and so no score on a task."""
    found = (_score(data, candidate, spec) for spec in data.study.sets if spec.kind != "text")

    def comfort(score: TaskScore) -> tuple[Any, ...]:
        lost = score.row.delta / abs(score.reference) if known(score.reference) and score.reference else 0
        return worst_first(score), not score.labelled, not score.surely_worse, lost, score.row.value

    return sorted(filter(None, found), key=comfort)


class KeyFigure(NamedTuple):
    name: str
    figure: str
    details: list[str]
    verdict: str = ""  # of its gate, or "trust"


def _figure(name: str, figure: str, *details: str, verdict: Any = "") -> KeyFigure:
    return KeyFigure(name, figure, [detail for detail in details if detail], text_of(verdict))


def _marked(shown: KeyFigure, candidate: Any, *parts: str) -> KeyFigure:
    """So that what is taken on trust never looks like a measured pass."""
    trusted = [part for part in parts if part in on_trust(candidate)]
    if not trusted or shown.verdict in ("fail", "inconclusive"):
        return shown
    words = "Taken on trust" if len(parts) == 1 else f"{capital(listed(trusted))} on trust"
    return shown._replace(details=[*shown.details, words], verdict="trust")


def _unmeasured(name: str, candidate: Any) -> KeyFigure:
    return _figure(name, "Not measured", verdict=getattr(candidate, name.lower()))


def _cost(candidate: Any) -> KeyFigure:
    if not known(candidate.usd_per_month):
        sized = known(candidate.replicas) or candidate.price_basis == "by the token"
        return _figure("Monthly cost", "Unknown", "It has no price" if sized else "Its speed is unknown")
    shown, each = price_of(candidate), unit_price(candidate, "usd_per_1k_requests")
    return _figure(
        "Monthly cost",
        capital(shown.value),
        shown.range and f"Range: {shown.range}",
        each and f"{capital(each)} per 1,000 requests",
        when(candidate.evidence == "estimated", "An estimate"),
    )


def _against_reference(data: ReportData, score: TaskScore) -> list[str]:
    reference, row = data.study.reference, score.row
    if not score.labelled:
        return [f"Against {reference}'s own answers"]
    if not known(score.reference):
        return []
    if score.show(row.value) == score.show(score.reference):
        return [f"The same as {reference}'s"]
    change = f"{'Down' if row.delta < 0 else 'Up'} from {reference}'s {score.show(score.reference)}"
    chance = row.delta_low <= 0 <= row.delta_high
    return [change, "Unlikely to be chance" if score.surely_worse else when(chance, "That may be chance")]


def _score_figure(data: ReportData, candidate: Any, score: TaskScore) -> KeyFigure:
    """A sure loss that no gate watches is amber, since nothing else would show it."""
    row = score.row
    interval = rounded(row.value, row.low, row.high).range
    basis = [when(known(row.n), counted(row.n, "item")), when(not score.gated, "no gate")]
    return _figure(
        score.name,
        score.show(row.value),
        *_against_reference(data, score),
        interval and f"Range: {interval}",
        ", ".join(filter(None, basis)),
        when(not known(candidate.machine), f"Scored on {row.machine}"),
        verdict="inconclusive"
        if score.surely_worse and score.labelled and not score.gated
        else score.verdict,
    )


def shown_gate(data: ReportData, candidate: Any) -> tuple[MainMetric, Any] | None:
    """The gate that it did worst on, or else the first, with its row."""
    found = [
        (margin, row) for margin in main_metrics(data) if margin.gate and (row := margin.row_for(candidate))
    ]
    return min(found, key=lambda pair: worst_first(pair[1]), default=None)


def _quality(data: ReportData, candidate: Any) -> KeyFigure:
    if not known(candidate.quality):
        return _figure("Quality", "Not judged", "The study has no model")
    if not (found := shown_gate(data, candidate)):
        return _unmeasured("Quality", candidate)
    (margin, row), reference, verdict = found, data.study.reference, candidate.quality
    elsewhere = when(not known(candidate.machine), f"Scored on {row.machine}, not on {candidate.offer}")
    gate = f"Gate: {margin.gate.rule}" if margin.gate else ""
    own = data.verdicts(candidate.variant, candidate.machine)
    if "weak_reference" in set(own.get("cause", ())) and row.verdict != "fail":
        why = f"The reference, {reference}, does too poorly to show a loss"
        return _figure(
            "Quality", "Cannot tell", why, gate, verdict="fail" if verdict == "fail" else "inconclusive"
        )
    if candidate.variant == reference and verdict == "pass" and (own["verdict"] == "pass").all():
        return _figure("Quality", "No loss", "It is the reference for the others", elsewhere, verdict=verdict)
    if candidate.variant == reference and margin.difference:
        shown = "fail" if verdict == "fail" else "inconclusive"
        return _figure("Quality", "Not settled", "It is the reference", elsewhere, verdict=shown)
    (figure, interval), what = margin.show(row), capital(metric_name(margin.metric))
    if margin.difference:
        way = "worse" if (row.value > 0) == margin.lower_is_better else "better"
        figure = f"{figure.lstrip('+−')} {way}" if figure.strip("0.%") else "About equal"
        what += f", against {reference}"
    return _figure(
        "Quality", figure, what, interval and f"Range: {interval}", gate, elsewhere, verdict=verdict
    )


def _latency(data: ReportData, candidate: Any) -> KeyFigure:
    if (bulk := data.study.workload.bulk) and known(candidate.job_s):
        return _figure(
            "Time for the job", show_duration(candidate.job_s), f"Deadline: {show_duration(bulk.deadline_s)}"
        )
    metrics = dict.fromkeys([*data.targets_ms, "latency_ms_p95", "latency_ms_p50"])
    figures = {metric: value for metric in metrics if known(value := getattr(candidate, metric))}
    if not figures:
        return _unmeasured("Latency", candidate)
    targets = data.targets_ms
    missed = (metric for metric in figures if figures[metric] > targets.get(metric, inf))
    metric = next(missed, next(iter(figures)))
    measure, _, percentile = metric.rpartition("_p")
    name = {"latency_ms": "Latency", "ttft_ms": "Time to first token", "tpot_ms": "Time per token"}[measure]
    basis = "Estimated" if candidate.evidence == "estimated" else "Simulated"
    return _figure(
        name,
        duration(figures[metric]),
        f"For {percentile}% of requests",
        when(known(candidate.replicas), f"{basis} at the peak"),
        when(metric in targets, f"Target: {duration(targets.get(metric, inf))}"),
        verdict=candidate.latency,
    )


def hardware_words(hardware: dict[str, Any]) -> str:
    if not hardware:
        return ""
    sizes = [counted(hardware["cores"], "core"), show_bytes(hardware["ram_bytes"]), hardware.get("gpu")]
    return ", ".join(filter(None, sizes))


def _fleet(data: ReportData, candidate: Any) -> KeyFigure:
    if candidate.price_basis == "by the token":
        return _figure("Hardware", "None", "It is paid by the token")
    if not known(candidate.replicas):
        return _figure("Hardware", "Unknown", "It could not be sized")
    in_process = known(candidate.machine) and not data.study.variant(candidate.variant).endpoint
    each = when(in_process, hardware_words(data.manifest.get("hardware", {}).get(candidate.machine, {})))
    busy = [
        f"{percent(candidate.utilization)} busy on average",
        f"{percent(candidate.peak_utilization)} at the peak",
    ]
    if data.bulk:
        busy = [f"{show_number(candidate.billed_hours)} machine hours billed a month"]
    size = each and when(candidate.replicas > 1, "Each: ") + each
    verdict = candidate.verdict if candidate.failed_gate == "capacity" else candidate.memory
    return _figure("Hardware", counted(candidate.replicas, "replica"), size, *busy, verdict=verdict)


def _with_errors(shown: KeyFigure, candidate: Any) -> KeyFigure:
    """A latency is only that of the requests that were answered."""
    share, verdict = getattr(candidate, "error_rate", 0), text_of(getattr(candidate, "errors", ""))
    if not (known(share) and share):
        return shown
    worst = next(
        (each for each in ("fail", "inconclusive") if each in (verdict, shown.verdict)), shown.verdict
    )
    return shown._replace(details=[*shown.details, f"{percent(share)} of requests fail"], verdict=worst)


def key_figures(data: ReportData, candidate: Any) -> list[KeyFigure]:
    return [
        _cost(candidate),
        *(_score_figure(data, candidate, score) for score in task_scores(data, candidate)[:1]),
        _marked(_quality(data, candidate), candidate, "quality"),
        _marked(_with_errors(_latency(data, candidate), candidate), candidate, "latency"),
        _marked(_fleet(data, candidate), candidate, "capacity", "memory", "availability"),
    ]
