"""cost.csv: a row for each candidate, with the findings that explain it."""

from typing import Any

import numpy as np

from evalkit.core.findings import NOTHING, Finding, joined
from evalkit.core.units import MONTH_S
from evalkit.run.decision import GATES, LIKELY_CHEAPEST, CostRow
from evalkit.stages.cost.decision import gates
from evalkit.stages.cost.decision.advice import WayToPass, advise
from evalkit.stages.cost.decision.caveats import caveats
from evalkit.stages.cost.decision.outcomes import Outcome, passing
from evalkit.stages.cost.wording import decision as say
from evalkit.stages.cost.wording.advice import measure_on


def likely_cheapest(outcomes: list[Outcome]) -> Outcome | None:
    """Where nothing was measured or passes: the cheapest that is not likely to miss a target."""
    if passing(outcomes) or any(each.measured for each in outcomes):
        return None
    if not any(each.candidate.evidence == "estimated" for each in outcomes):
        return None
    return min(
        (each for each in outcomes if each.hopeful and np.isfinite(each.usd)),
        key=lambda each: each.rank,
        default=None,
    )


def _label(outcome: Outcome, winner: Outcome | None) -> str:
    if outcome is winner:
        return "recommended"
    if outcome.verdict == "pass" and np.isnan(outcome.usd):
        return "not compared"
    if outcome.verdict != "inconclusive":
        return ""
    to_beat = np.inf if winner is None or np.isnan(winner.usd) else winner.usd * (1 - 1e-9)
    if outcome.candidate.evidence == "estimated":
        return "worth measuring" if outcome.usd_range.low < to_beat else ""
    return "cheaper if confirmed" if outcome.usd < to_beat < np.inf else ""


def _reason(outcome: Outcome, winner: Outcome | None) -> Finding:
    if outcome.gate and outcome.verdict == "inconclusive" and outcome.candidate.evidence == "estimated":
        told = ("capacity", outcome.gate, "latency")
        reasons = dict.fromkeys(outcome.checks.get(gate, gates.PASS).reason for gate in told)
        return joined(
            [*reasons, estimate.description if (estimate := outcome.candidate.estimate) else NOTHING]
        )
    if outcome.gate and outcome.verdict == "inconclusive" and outcome.candidate.offer.served_by:
        return joined(dict.fromkeys([outcome.candidate.no_service, outcome.checks[outcome.gate].reason]))
    if outcome.gate:
        return outcome.checks[outcome.gate].reason
    if np.isnan(outcome.usd):
        return say.UNPRICED
    if winner is None or outcome is winner:
        return say.CHEAPEST
    if outcome.rank[1] > winner.rank[1]:
        return say.dearer(winner.candidate.name, outcome.usd - winner.usd, outcome.exact and winner.exact)
    return say.same_cost(winner.candidate.name, outcome.rank[2] > winner.rank[2])


def _row(outcome: Outcome, winner: Outcome | None) -> CostRow:
    candidate, traffic, fleet = outcome.candidate, outcome.traffic, outcome.fleet
    offer, memory, pricing = candidate.offer, candidate.memory, candidate.pricing
    error_rate = outcome.error_share
    successful = 1 - error_rate or np.nan
    tokens = sum(float(side.mean()) for side in pricing.tokens_per_request(traffic))
    tokens = tokens if tokens and traffic.demand.counts_tokens else np.nan
    usd_per_request = at_full = outcome.usd / (traffic.requests_per_month * successful)
    if fleet:
        at_full = pricing.always_on_usd(fleet.machines).value / (outcome.capacity_rps * MONTH_S * successful)
    low, high = (
        end.machines * candidate.replicas_per_machine if end else np.nan for end in outcome.fleet_range
    )
    measured = candidate.build if candidate.measured_here else None
    estimated = candidate.evidence == "estimated" and outcome.verdict != "fail"
    way = WayToPass(measure_on(offer.name)) if estimated else advise(outcome)
    saves_usd = winner.usd - outcome.usd if winner and outcome.verdict != "pass" else np.nan
    by_name: dict[str, Any] = {
        gate: check.verdict for gate, check in outcome.checks.items() if gate in (*GATES, "errors")
    }
    by_name |= {f"{measure}_p{percent}": ms for (measure, percent), ms in outcome.latency_ms.items()}
    return CostRow(
        candidate=candidate.name,
        variant=candidate.variant or "",
        machine=measured.machine if measured else "",
        offer="" if candidate.build and candidate.name == candidate.variant else offer.name,
        replicas=outcome.replicas,
        utilization=traffic.mean_rps / (fleet.mean_machines * fleet.machine_rps) if fleet else np.nan,
        usd_per_month=outcome.usd,
        usd_per_month_low=outcome.usd_range.low,
        usd_per_month_high=outcome.usd_range.high,
        usd_per_1k_requests=1000 * usd_per_request,
        evidence=candidate.evidence or "",
        verdict=outcome.verdict,
        failed_gate=outcome.gate or "",
        reason=_reason(outcome, winner),
        label=_label(outcome, winner),
        cure=way.cure,
        settings=way.settings,
        command=candidate.command if estimated else "",
        assumed=" ".join(outcome.assumed),
        hardware_mismatch=candidate.mismatch.sentence if candidate.mismatch else NOTHING,
        flags=joined(caveats(outcome)),
        replicas_low=low,
        replicas_high=high,
        machines=fleet.machines if fleet else np.nan,
        capacity_rps=outcome.capacity_rps,
        peak_utilization=traffic.peak_rps / outcome.capacity_rps,
        capacity_after_failure=(fleet.machines - 1) * fleet.machine_rps / traffic.peak_rps
        if fleet
        else np.nan,
        billed_hours=pricing.billed_machines(fleet, traffic).value * MONTH_S / 3600 if fleet else np.nan,
        job_s=outcome.job_s,
        error_rate=error_rate if candidate.build or error_rate else np.nan,
        success_share=np.nan_to_num(successful),
        usd_per_mtok=1e6 * usd_per_request / tokens,
        usd_per_1k_requests_at_full=1000 * at_full,
        usd_per_mtok_at_full=1e6 * at_full / tokens,
        memory_bytes=memory.needed_bytes if memory else np.nan,
        offer_memory_bytes=memory.available_bytes if memory else np.nan,
        cold_start_s=candidate.cold_start_s.value,
        recovery_s=candidate.recovery_s.value,
        requests_lost=measured.figure("failover", "requests_lost").value if measured else np.nan,
        too_long_share=1 - traffic.lengths.served(candidate.context).share,
        price_basis=pricing.basis or "",
        price_source=offer.source or "",
        price_date=offer.date.isoformat() if offer.date else "",
        gpus_per_replica=candidate.gpus_per_replica if offer.has_gpu else np.nan,
        saves_usd_per_month=saves_usd if saves_usd > 0 else np.nan,
        **by_name,
    )


def cost_rows(outcomes: list[Outcome]) -> list[CostRow]:
    """Passing candidates, then measured losers, then the other offers; each group in the decision's order."""
    winner = next(iter(passing(outcomes)), None)

    def place(outcome: Outcome) -> tuple[bool, bool, bool, bool, tuple[float, ...]]:
        lost = outcome.verdict != "pass"
        return (
            lost,
            lost and not outcome.measured,
            outcome.verdict == "fail",
            not outcome.hopeful,
            outcome.rank,
        )

    rows, likeliest = (
        {each: _row(each, winner) for each in sorted(outcomes, key=place)},
        likely_cheapest(outcomes),
    )
    return [row._replace(label=LIKELY_CHEAPEST) if each is likeliest else row for each, row in rows.items()]
