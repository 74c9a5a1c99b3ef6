"""cost.csv: a row for each candidate, with the sentences that explain it."""

from typing import Any

import numpy as np
import pandas as pd

from evalkit.core.units import MONTH_S, show_usd
from evalkit.stages.cost.capacity.engines import MEASURES, PERCENTILES
from evalkit.stages.cost.decision import gates
from evalkit.stages.cost.decision.advice import Advice, advise
from evalkit.stages.cost.decision.flags import flags
from evalkit.stages.cost.decision.outcomes import Outcome, passing
from evalkit.stages.cost.pricing import billing

GATES = ("quality", "memory", "latency", "availability")


def label(outcome: Outcome, winner: Outcome | None) -> str | None:
    if outcome is winner:
        return "recommended"
    if outcome.verdict == "pass" and np.isnan(outcome.usd):
        return "not compared"
    if outcome.verdict != "inconclusive":
        return None
    to_beat = np.inf if winner is None or np.isnan(winner.usd) else winner.usd * (1 - 1e-9)
    if outcome.candidate.evidence == "estimated":
        return "worth measuring" if outcome.usd_range.low < to_beat else None
    return "cheaper if confirmed" if winner and outcome.usd < to_beat and np.isfinite(winner.usd) else None


def _reason(outcome: Outcome, winner: Outcome | None) -> str:
    if outcome.gate and outcome.verdict == "inconclusive" and outcome.candidate.evidence == "estimated":
        return " ".join(
            dict.fromkeys([outcome.checks["capacity"].reason, outcome.checks[outcome.gate].reason])
        )
    if outcome.gate:
        return outcome.checks[outcome.gate].reason
    if np.isnan(outcome.usd):
        return "It passes, but it has no price, so its cost was not compared."
    if winner is None or outcome is winner:
        return "It is the cheapest that passes."
    if outcome.rank[1] > winner.rank[1]:
        more = show_usd(outcome.usd - winner.usd)
        about = "" if outcome.exact and winner.exact else "about "
        return f"It passes, but costs {about}{more} a month more than {winner.candidate.name}."
    less = "less headroom" if outcome.rank[2] > winner.rank[2] else "no more headroom and no less memory"
    return f"It passes at the same cost as {winner.candidate.name}, with {less}."


def price_basis(outcome: Outcome) -> str | None:
    offer = outcome.candidate.offer
    if offer.by_the_token:
        return "by the token"
    if offer.owned:
        return f"purchase spread over 5 years, bought {billing.purchases(offer.owned)} x"
    kinds = {"spot rental": offer.spot, "share": offer.share, "rental, scaled to zero": offer.scale_to_zero}
    return None if offer.price is None else next((kind for kind, given in kinds.items() if given), "rental")


def _row(outcome: Outcome, winner: Outcome | None) -> dict[str, Any]:
    candidate, traffic, fleet = outcome.candidate, outcome.traffic, outcome.fleet
    offer, memory = candidate.offer, candidate.memory
    error_rate = gates.error_share(candidate, traffic, outcome.failures.share)
    successful = 1 - error_rate or np.nan
    tokens = sum(float(side.mean()) for side in billing.tokens_per_request(candidate, traffic))
    usd_per_request = at_full = outcome.usd / (traffic.requests_per_month * successful)
    if fleet:
        at_full = billing.always_on_usd(candidate, fleet.machines) / (
            outcome.capacity_rps * MONTH_S * successful
        )
    low, high = (
        end.machines * candidate.replicas_per_machine if end else None for end in outcome.fleet_range
    )
    measured = candidate.build if candidate.measured_here else None
    estimated = candidate.evidence == "estimated" and outcome.verdict != "fail"
    advice = Advice(f"Measure it on {offer.name}.") if estimated else advise(outcome)
    row = {
        "candidate": candidate.name,
        "variant": candidate.variant,
        "machine": measured.machine if measured else None,
        "offer": None if candidate.build and candidate.name == candidate.variant else offer.name,
        "replicas": outcome.replicas,
        "utilization": traffic.mean_rps / outcome.capacity_rps,
        "usd_per_month": outcome.usd,
        "usd_per_month_low": outcome.usd_range.low,
        "usd_per_month_high": outcome.usd_range.high,
        "usd_per_1k_requests": 1000 * usd_per_request,
        "evidence": candidate.evidence,
        "verdict": outcome.verdict,
        "failed_gate": outcome.gate,
        "reason": _reason(outcome, winner),
        "label": label(outcome, winner),
        "cure": advice.text,
        "settings": advice.settings,
        "command": candidate.command if estimated else None,
        **{
            gate: outcome.checks[gate].verdict if gate in outcome.checks else None
            for gate in (*GATES, "errors")
        },
        "assumed": " ".join(outcome.assumed),
        "hardware_mismatch": candidate.mismatch.sentence if candidate.mismatch else None,
        "flags": " ".join(flags(outcome)),
        "replicas_low": low,
        "replicas_high": high,
        "machines": fleet.machines if fleet else None,
        "capacity_rps": outcome.capacity_rps,
        "peak_utilization": traffic.peak_rps / outcome.capacity_rps,
        "capacity_after_failure": (fleet.machines - 1) * fleet.machine_rps / traffic.peak_rps
        if fleet
        else None,
        "billed_hours": billing.billed_machines(candidate, traffic, fleet) * MONTH_S / 3600
        if fleet
        else None,
        "job_s": billing.job_s(candidate, traffic, fleet) if fleet and traffic.bulk else None,
        "error_rate": error_rate if candidate.build else None,
        "success_share": np.nan_to_num(successful),
        "usd_per_mtok": 1e6 * usd_per_request / tokens if tokens else None,
        "usd_per_1k_requests_at_full": 1000 * at_full,
        "usd_per_mtok_at_full": 1e6 * at_full / tokens if tokens else None,
        **{f"{name}_p{at}": outcome.latency_ms.get((name, at)) for name in MEASURES for at in PERCENTILES},
        "memory_bytes": memory.needed_bytes if memory else None,
        "offer_memory_bytes": memory.available_bytes if memory else None,
        "cold_start_s": candidate.cold_start_s.value,
        "recovery_s": candidate.recovery_s.value,
        "requests_lost": measured.figure("failover", "requests_lost").value if measured else None,
        "too_long_share": 1 - traffic.lengths.served(candidate.context).share,
        "price_basis": price_basis(outcome),
        "price_source": offer.source,
        "price_date": offer.date and offer.date.isoformat(),
    }
    return {column: np.nan if value in (None, "") else value for column, value in row.items()}


def cost_table(outcomes: list[Outcome]) -> pd.DataFrame:
    """Passing candidates, then measured losers, then the other offers; each group in the decision's order."""
    winner = next(iter(passing(outcomes)), None)

    def place(outcome: Outcome) -> tuple[Any, ...]:
        lost = outcome.verdict != "pass"
        return lost, lost and not outcome.measured, outcome.verdict == "fail", outcome.rank

    ordered = sorted(outcomes, key=place)
    return pd.DataFrame([_row(outcome, winner) for outcome in ordered])
