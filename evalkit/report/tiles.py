"""The four figures of the first screen."""

from math import inf
from typing import Any, NamedTuple

from evalkit.report.facts import Facts, on_trust
from evalkit.report.margins import margins, worst_first
from evalkit.report.wording import (
    capital,
    cost,
    counted,
    duration,
    known,
    metric_name,
    percent,
    text_of,
    usd,
    when,
)
from evalkit.units import show_bytes, show_duration, show_number


class Tile(NamedTuple):
    name: str
    figure: str
    details: list[str]
    verdict: str = ""  # of its gate


def _tile(name: str, figure: str, *details: str, verdict: Any = "") -> Tile:
    return Tile(name, figure, [detail for detail in details if detail], text_of(verdict))


def _unmeasured(name: str, candidate: Any) -> Tile:
    trusted = name.lower() in on_trust(candidate)
    return _tile(
        name, "Not measured", when(trusted, "Taken on trust"), verdict=getattr(candidate, name.lower())
    )


def _cost(candidate: Any) -> Tile:
    if not known(candidate.usd_per_month):
        sized = known(candidate.replicas) or candidate.price_basis == "by the token"
        return _tile("Monthly cost", "Unknown", "It has no price" if sized else "Its speed is unknown")
    each = when(
        known(candidate.usd_per_1k_requests), f"{usd(candidate.usd_per_1k_requests)} per 1,000 requests"
    )
    shown = cost(candidate.usd_per_month, candidate.usd_per_month_low, candidate.usd_per_month_high)
    return _tile(
        "Monthly cost",
        shown.value,
        shown.range and f"Range: {shown.range}",
        each,
        when(candidate.evidence == "estimated", "An estimate"),
    )


def _quality(facts: Facts, candidate: Any) -> Tile:
    """By the gate that it did worst on, or else the first."""
    if not known(candidate.quality):
        return _tile("Quality", "Not judged", "The study has no model")
    found = [(margin, row) for margin in margins(facts) if margin.gate and (row := margin.row_for(candidate))]
    if not found:
        return _unmeasured("Quality", candidate)
    margin, row = min(found, key=lambda pair: worst_first(pair[1]))
    elsewhere = when(not known(candidate.machine), f"Scored on {row.machine}, not on {candidate.offer}")
    if candidate.variant == facts.study.reference and row.verdict == "pass":
        return _tile("Quality", "No loss", "It is the reference", elsewhere, verdict=candidate.quality)
    (figure, interval), what = margin.show(row), capital(metric_name(margin.metric))
    if margin.difference:
        way = "worse" if (row.value > 0) == margin.lower_is_better else "better"
        figure = f"{figure.lstrip('+−')} {way}" if figure.strip("0.%") else "About equal"
        what += f", against {facts.study.reference}"
    gate = f"Gate: {margin.gate.rule}" if margin.gate else ""
    return _tile(
        "Quality", figure, what, interval and f"Range: {interval}", gate, elsewhere, verdict=candidate.quality
    )


def _latency(facts: Facts, candidate: Any) -> Tile:
    if (bulk := facts.study.workload.bulk) and known(candidate.job_s):
        return _tile(
            "Time for the job", show_duration(candidate.job_s), f"Deadline: {show_duration(bulk.deadline_s)}"
        )
    metrics = dict.fromkeys([*facts.targets_ms, "latency_ms_p95", "latency_ms_p50"])
    figures = {metric: value for metric in metrics if known(value := getattr(candidate, metric))}
    if not figures:
        return _unmeasured("Latency", candidate)
    targets = facts.targets_ms
    missed = (metric for metric in figures if figures[metric] > targets.get(metric, inf))
    metric = next(missed, next(iter(figures)))
    measure, _, percentile = metric.rpartition("_p")
    name = {"latency_ms": "Latency", "ttft_ms": "Time to first token", "tpot_ms": "Time per token"}[measure]
    basis = "Estimated" if candidate.evidence == "estimated" else "Simulated"
    return _tile(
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


def _fleet(facts: Facts, candidate: Any) -> Tile:
    if candidate.price_basis == "by the token":
        return _tile("Hardware", "None", "It is paid by the token")
    if not known(candidate.replicas):
        return _tile("Hardware", "Unknown", "It could not be sized")
    in_process = known(candidate.machine) and not facts.study.variant(candidate.variant).endpoint
    each = when(in_process, hardware_words(facts.manifest.get("hardware", {}).get(candidate.machine, {})))
    busy = [
        f"{percent(candidate.utilization)} busy on average",
        f"{percent(candidate.peak_utilization)} at the peak",
    ]
    if facts.bulk:
        busy = [f"{show_number(candidate.billed_hours)} machine hours billed a month"]
    size = each and when(candidate.replicas > 1, "Each: ") + each
    return _tile("Hardware", counted(candidate.replicas, "replica"), size, *busy, verdict=candidate.memory)


def tiles(facts: Facts, candidate: Any) -> list[Tile]:
    return [
        _cost(candidate),
        _quality(facts, candidate),
        _latency(facts, candidate),
        _fleet(facts, candidate),
    ]
