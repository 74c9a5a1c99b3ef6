"""The figures of the first screen."""

from math import inf
from typing import Any, NamedTuple

from evalkit.core.units import show_bytes, show_duration, show_number
from evalkit.report.facts import Facts, is_exact, on_trust, price_of
from evalkit.report.margins import Margin, margins, worst_first
from evalkit.report.scores import Score, task_scores
from evalkit.report.wording import (
    capital,
    counted,
    duration,
    known,
    listed,
    metric_name,
    percent,
    price,
    rounded,
    text_of,
    when,
)


class Tile(NamedTuple):
    name: str
    figure: str
    details: list[str]
    verdict: str = ""  # of its gate, or "trust"


def _tile(name: str, figure: str, *details: str, verdict: Any = "") -> Tile:
    return Tile(name, figure, [detail for detail in details if detail], text_of(verdict))


def _marked(tile: Tile, candidate: Any, *parts: str) -> Tile:
    """So that what is taken on trust never looks like a measured pass."""
    trusted = [part for part in parts if part in on_trust(candidate)]
    if not trusted or tile.verdict in ("fail", "inconclusive"):
        return tile
    words = "Taken on trust" if len(parts) == 1 else f"{capital(listed(trusted))} on trust"
    return tile._replace(details=[*tile.details, words], verdict="trust")


def _unmeasured(name: str, candidate: Any) -> Tile:
    return _tile(name, "Not measured", verdict=getattr(candidate, name.lower()))


def _cost(candidate: Any) -> Tile:
    if not known(candidate.usd_per_month):
        sized = known(candidate.replicas) or candidate.price_basis == "by the token"
        return _tile("Monthly cost", "Unknown", "It has no price" if sized else "Its speed is unknown")
    shown, each = price_of(candidate), unit_price(candidate, "usd_per_1k_requests")
    return _tile(
        "Monthly cost",
        capital(shown.value),
        shown.range and f"Range: {shown.range}",
        each and f"{capital(each)} per 1,000 requests",
        when(candidate.evidence == "estimated", "An estimate"),
    )


def unit_price(candidate: Any, column: str) -> str:
    """It is no surer than the monthly cost that it is a share of."""
    value, exact = getattr(candidate, column), is_exact(candidate) and not price_of(candidate).range
    return when(known(value), price(value, exact=exact).value)


def _against_reference(facts: Facts, score: Score) -> list[str]:
    reference, row = facts.study.reference, score.row
    if not score.labelled:
        return [f"Against {reference}'s own answers"]
    if not known(score.reference):
        return []
    if score.show(row.value) == score.show(score.reference):
        return [f"The same as {reference}'s"]
    change = f"{'Down' if row.delta < 0 else 'Up'} from {reference}'s {score.show(score.reference)}"
    chance = row.delta_low <= 0 <= row.delta_high
    return [change, "Unlikely to be chance" if score.surely_worse else when(chance, "That may be chance")]


def _score(facts: Facts, candidate: Any, score: Score) -> Tile:
    """A sure loss that no gate watches is amber, since nothing else would show it."""
    row = score.row
    interval = rounded(row.value, row.low, row.high).range
    basis = [when(known(row.n), counted(row.n, "item")), when(not score.gated, "no gate")]
    return _tile(
        score.name,
        score.show(row.value),
        *_against_reference(facts, score),
        interval and f"Range: {interval}",
        ", ".join(filter(None, basis)),
        when(not known(candidate.machine), f"Scored on {row.machine}"),
        verdict="inconclusive"
        if score.surely_worse and score.labelled and not score.gated
        else score.verdict,
    )


def shown_gate(facts: Facts, candidate: Any) -> tuple[Margin, Any] | None:
    """The gate that it did worst on, or else the first, with its row."""
    found = [(margin, row) for margin in margins(facts) if margin.gate and (row := margin.row_for(candidate))]
    return min(found, key=lambda pair: worst_first(pair[1]), default=None)


def _quality(facts: Facts, candidate: Any) -> Tile:
    if not known(candidate.quality):
        return _tile("Quality", "Not judged", "The study has no model")
    if not (found := shown_gate(facts, candidate)):
        return _unmeasured("Quality", candidate)
    (margin, row), reference, verdict = found, facts.study.reference, candidate.quality
    elsewhere = when(not known(candidate.machine), f"Scored on {row.machine}, not on {candidate.offer}")
    gate = f"Gate: {margin.gate.rule}" if margin.gate else ""
    own = facts.verdicts(candidate.variant, candidate.machine)
    if "weak_reference" in set(own.get("cause", ())) and row.verdict != "fail":
        why = f"The reference, {reference}, does too poorly to show a loss"
        return _tile(
            "Quality", "Cannot tell", why, gate, verdict="fail" if verdict == "fail" else "inconclusive"
        )
    if candidate.variant == reference and verdict == "pass" and (own["verdict"] == "pass").all():
        return _tile("Quality", "No loss", "It is the reference for the others", elsewhere, verdict=verdict)
    if candidate.variant == reference and margin.difference:
        shown = "fail" if verdict == "fail" else "inconclusive"
        return _tile("Quality", "Not settled", "It is the reference", elsewhere, verdict=shown)
    (figure, interval), what = margin.show(row), capital(metric_name(margin.metric))
    if margin.difference:
        way = "worse" if (row.value > 0) == margin.lower_is_better else "better"
        figure = f"{figure.lstrip('+−')} {way}" if figure.strip("0.%") else "About equal"
        what += f", against {reference}"
    return _tile("Quality", figure, what, interval and f"Range: {interval}", gate, elsewhere, verdict=verdict)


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
    verdict = candidate.verdict if candidate.failed_gate == "capacity" else candidate.memory
    return _tile("Hardware", counted(candidate.replicas, "replica"), size, *busy, verdict=verdict)


def _with_errors(tile: Tile, candidate: Any) -> Tile:
    """A latency is only that of the requests that were answered."""
    share, verdict = getattr(candidate, "error_rate", 0), text_of(getattr(candidate, "errors", ""))
    if not (known(share) and share):
        return tile
    worst = next((each for each in ("fail", "inconclusive") if each in (verdict, tile.verdict)), tile.verdict)
    return tile._replace(details=[*tile.details, f"{percent(share)} of requests fail"], verdict=worst)


def tiles(facts: Facts, candidate: Any) -> list[Tile]:
    return [
        _cost(candidate),
        *(_score(facts, candidate, score) for score in task_scores(facts, candidate)[:1]),
        _marked(_quality(facts, candidate), candidate, "quality"),
        _marked(_with_errors(_latency(facts, candidate), candidate), candidate, "latency"),
        _marked(_fleet(facts, candidate), candidate, "capacity", "memory", "availability"),
    ]
