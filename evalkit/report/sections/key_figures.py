"""The figures of the first screen: cost, the score on the task, quality, latency and hardware."""

from math import inf, nan
from typing import NamedTuple

from evalkit.core.units import show_bytes, show_duration, show_number
from evalkit.report.data import ReportData, is_hosted, price_of, typed_rows
from evalkit.report.sections.candidates import unit_price
from evalkit.report.sections.quality import (
    MainMetric,
    QualityRow,
    main_metrics,
    without_likenesses,
    worst_first,
)
from evalkit.report.wording import (
    TIMES,
    capital,
    counted,
    duration,
    known,
    listed,
    percent,
    rounded,
    when,
)
from evalkit.run.decision import CostRow
from evalkit.run.manifest import Hardware
from evalkit.study import SetSpec
from evalkit.study.sets import metric_of
from evalkit.tasks.metric import Metric


class TaskScore(NamedTuple):
    set: str
    metric: Metric
    row: QualityRow
    reference: float  # the reference's score; NaN for the reference itself, and where it has none
    gated: bool
    verdict: str  # the worst of its gates; empty without one
    labelled: bool  # else the "right" answers are the reference's own

    @property
    def name(self) -> str:
        return f"{capital(self.metric.label)} on {self.set}"

    @property
    def surely_worse(self) -> bool:
        return bool(self.row.delta_high < 0)

    def show(self, value: float) -> str:
        """Two decimals, and more only to tell it from the reference's, or either from a perfect score."""
        figures = {figure for figure in (self.row.value, self.reference, 1.0) if known(figure)}
        apart = (count for count in (2, 3) if len({round(each, count) for each in figures}) == len(figures))
        return f"{value:z.{next(apart, 4)}f}".replace("-", "−")


def _labelled(data: ReportData, name: str) -> bool:
    items = data.records("items").reindex(columns=["set", "expected"])
    expected = items.loc[items["set"] == name, "expected"]
    return expected.empty or bool(expected.fillna("").ne("").any())


def _score(data: ReportData, candidate: CostRow, spec: SetSpec) -> TaskScore | None:
    """On the metric that a gate names, or else the set's first."""
    rows = data.quality[(data.quality["set"] == spec.name) & (data.quality["variant"] == candidate.variant)]
    rows = without_likenesses(rows).dropna(subset="value")
    if candidate.machine:
        rows = rows[rows["machine"] == candidate.machine]
    if rows.empty:
        return None
    gated = [gate.metric for gate in data.study.gates if gate.set == spec.name]
    metric = next(name for name in (*gated, *rows["metric"]) if name in set(rows["metric"]))
    row = min(typed_rows(QualityRow, rows[rows["metric"] == metric]), key=lambda row: row.value)
    verdicts = data.verdicts(row.variant, row.machine)
    verdicts = verdicts[(verdicts["set"] == spec.name) & (verdicts["metric"] == metric)]
    return TaskScore(
        spec.name,
        metric_of(metric),
        row,
        nan if row.variant == data.study.reference else row.value - row.delta,
        metric in gated,
        min(verdicts["verdict"], key=worst_first, default=""),
        not spec.task.writes or metric_of(metric).form_only or _labelled(data, spec.name),
    )


def task_scores(data: ReportData, candidate: CostRow) -> list[TaskScore]:
    """The least comfortable first."""
    found = (_score(data, candidate, spec) for spec in data.study.sets if spec.task.has_right_answers)

    def comfort(score: TaskScore) -> tuple[float, ...]:
        lost = score.row.delta / abs(score.reference) if known(score.reference) and score.reference else 0
        return worst_first(score.verdict), not score.labelled, not score.surely_worse, lost, score.row.value

    return sorted(filter(None, found), key=comfort)


class KeyFigure(NamedTuple):
    name: str
    figure: str
    details: list[str]
    verdict: str = ""  # of its gate, or "trust"


def _figure(name: str, figure: str, *details: str, verdict: str = "") -> KeyFigure:
    return KeyFigure(name, figure, [detail for detail in details if detail], verdict)


def _marked(shown: KeyFigure, candidate: CostRow, *parts: str) -> KeyFigure:
    """So that what is taken on trust never looks like a measured pass."""
    trusted = [part for part in parts if part in candidate.on_trust]
    if not trusted or shown.verdict in ("fail", "inconclusive"):
        return shown
    words = "Taken on trust" if len(parts) == 1 else f"{capital(listed(trusted))} on trust"
    return shown._replace(details=[*shown.details, words], verdict="trust")


def _cost(candidate: CostRow, noun: str) -> KeyFigure:
    if not known(candidate.usd_per_month):
        sized = known(candidate.replicas) or is_hosted(candidate)
        return _figure("Monthly cost", "Unknown", "It has no price" if sized else "Its speed is unknown")
    shown, each = price_of(candidate), unit_price(candidate, candidate.usd_per_1k_requests)
    return _figure(
        "Monthly cost",
        capital(shown.value),
        shown.range and f"Range: {shown.range}",
        each and f"{capital(each)} per 1,000 {noun}s",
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


def _score_figure(data: ReportData, candidate: CostRow, score: TaskScore) -> KeyFigure:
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
        when(not candidate.machine, f"Scored on {row.machine}"),
        verdict="inconclusive"
        if score.surely_worse and score.labelled and not score.gated
        else score.verdict,
    )


def shown_gate(data: ReportData, candidate: CostRow) -> tuple[MainMetric, QualityRow] | None:
    """The gate that it did worst on, or else the first, with its row."""
    found = [(main, row) for main in main_metrics(data) if main.gate and (row := main.row_for(candidate))]
    return min(found, key=lambda pair: worst_first(pair[1].verdict), default=None)


def _quality(data: ReportData, candidate: CostRow) -> KeyFigure:
    if not candidate.quality:
        return _figure("Quality", "Not judged", "The study has no model")
    if not (found := shown_gate(data, candidate)):
        return _figure("Quality", "Not measured", verdict=candidate.quality)
    (main, row), reference, verdict = found, data.study.reference, candidate.quality
    elsewhere = when(not candidate.machine, f"Scored on {row.machine}, not on {candidate.offer}")
    gate = f"Gate: {main.gate.rule}" if main.gate else ""
    own = data.verdicts(candidate.variant, candidate.machine)
    if "weak_reference" in set(own.get("cause", ())) and row.verdict != "fail":
        why = f"The reference, {reference}, does too poorly to show a loss"
        return _figure(
            "Quality", "Cannot tell", why, gate, verdict="fail" if verdict == "fail" else "inconclusive"
        )
    if candidate.variant == reference and verdict == "pass" and (own["verdict"] == "pass").all():
        return _figure("Quality", "No loss", "It is the reference for the others", elsewhere, verdict=verdict)
    if candidate.variant == reference and main.difference:
        shown = "fail" if verdict == "fail" else "inconclusive"
        return _figure("Quality", "Not settled", "It is the reference", elsewhere, verdict=shown)
    (figure, interval), what = main.show(row), capital(main.metric.label)
    if main.difference:
        way = "worse" if (row.value > 0) == main.lower_is_better else "better"
        figure = f"{figure.lstrip('+−')} {way}" if figure.strip("0.%") else "About equal"
        what += f", against {reference}"
    return _figure(
        "Quality", figure, what, interval and f"Range: {interval}", gate, elsewhere, verdict=verdict
    )


def _latency(data: ReportData, candidate: CostRow) -> KeyFigure:
    if (bulk := data.study.workload.bulk) and known(candidate.job_s):
        return _figure(
            "Time for the job", show_duration(candidate.job_s), f"Deadline: {show_duration(bulk.deadline_s)}"
        )
    metrics = dict.fromkeys([*data.targets_ms, "latency_ms_p95", "latency_ms_p50"])
    figures = {metric: value for metric in metrics if known(value := candidate.time_ms(metric))}
    if not figures:
        return _figure("Latency", "Not measured", verdict=candidate.latency)
    targets = data.targets_ms
    missed = (metric for metric in figures if figures[metric] > targets.get(metric, inf))
    metric = next(missed, next(iter(figures)))
    served = data.decision.confirmation
    if served and served.confirmed and candidate is data.winner:
        metric, figures = served.metric, {served.metric: served.value_ms}
    measure, _, percentile = metric.rpartition("_p")
    basis = "Estimated" if candidate.evidence == "estimated" else "Simulated"
    basis = "Measured" if data.decision.confirmed and candidate is data.winner else basis
    return _figure(
        capital(TIMES[measure]),
        duration(figures[metric]),
        f"For {percentile}% of requests",
        when(known(candidate.replicas), f"{basis} at the peak"),
        when(metric in targets, f"Target: {duration(targets.get(metric, inf))}"),
        verdict=candidate.latency,
    )


def hardware_words(hardware: Hardware | None) -> str:
    if not hardware:
        return ""
    sizes = [
        counted(hardware.cores, "core"),
        show_bytes(hardware.ram_bytes) if hardware.ram_bytes else "",
        hardware.gpu,
    ]
    return ", ".join(filter(None, sizes))


def _fleet(data: ReportData, candidate: CostRow) -> KeyFigure:
    if is_hosted(candidate):
        return _figure("Hardware", "None", f"It is paid {candidate.price_basis}")
    if not known(candidate.replicas):
        return _figure("Hardware", "Unknown", "It could not be sized")
    in_process = candidate.machine and not data.study.variant(candidate.variant).remote
    each = when(in_process, hardware_words(data.info.hardware.get(candidate.machine)))
    busy = [
        f"{percent(candidate.utilization)} busy on average",
        f"{percent(candidate.peak_utilization)} at the peak",
    ]
    if data.bulk:
        busy = [f"{show_number(candidate.billed_hours)} machine hours billed a month"]
    size = each and when(candidate.replicas > 1, "Each: ") + each
    if each and candidate.machines < candidate.replicas:
        size = f"On {counted(candidate.machines, 'machine')} with {each}"
    if not each and known(candidate.gpus_per_replica):
        size = (
            f"Each on {counted(candidate.gpus_per_replica, 'GPU')}; {counted(candidate.machines, 'machine')}"
        )
    verdict = candidate.verdict if candidate.failed_gate == "capacity" else candidate.memory
    return _figure("Hardware", counted(candidate.replicas, "replica"), size, *busy, verdict=verdict)


def _with_errors(shown: KeyFigure, candidate: CostRow) -> KeyFigure:
    """A latency is only that of the requests that were answered."""
    share, verdict = candidate.error_rate, candidate.errors
    if not (known(share) and share):
        return shown
    worst = next(
        (each for each in ("fail", "inconclusive") if each in (verdict, shown.verdict)), shown.verdict
    )
    return shown._replace(details=[*shown.details, f"{percent(share)} of requests fail"], verdict=worst)


def key_figures(data: ReportData, candidate: CostRow) -> list[KeyFigure]:
    return [
        _cost(candidate, data.noun),
        *(_score_figure(data, candidate, score) for score in task_scores(data, candidate)[:1]),
        _marked(_quality(data, candidate), candidate, "quality"),
        _marked(_with_errors(_latency(data, candidate), candidate), candidate, "latency"),
        _marked(_fleet(data, candidate), candidate, "capacity", "memory", "availability"),
    ]
