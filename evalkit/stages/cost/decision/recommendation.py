"""decision.json: the winner, how sure that is, and what to do next."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from evalkit.core.findings import NOTHING, Finding, as_finding, headed, joined
from evalkit.run.decision import CostRow, Decision, OpenQuestion, PricedTraffic, WorthMeasuring
from evalkit.stages.cost.capacity.engines import ContextLimit, Engine, StepEngine
from evalkit.stages.cost.capacity.sizing import cached_share
from evalkit.stages.cost.capacity.traffic import Traffic
from evalkit.stages.cost.decision.confirmation import confirmation
from evalkit.stages.cost.decision.cost_rows import cost_rows, likely_cheapest
from evalkit.stages.cost.decision.outcomes import Outcome, passing
from evalkit.stages.cost.wording import decision as say
from evalkit.stages.cost.wording import estimates
from evalkit.study.sets import metric_of

_DAY_S = 86400


def priced_traffic(traffic: Traffic, engine: Engine | None = None) -> PricedTraffic:
    sizes, log = traffic.lengths.served(ContextLimit()), traffic.demand.arrivals.log
    sources, sharing = traffic.demand.sources, dict[str, Any]()
    if "shared_prefix" in sources:
        sharing["shared_prefix_mean"] = traffic.demand.mean_shared
    if isinstance(engine, StepEngine) and engine.prompt_cache:
        sharing["cached_share"] = cached_share(engine, traffic)
    return PricedTraffic(
        kind="bulk" if traffic.bulk else "log" if log else "rate",
        mean_rps=traffic.mean_rps,
        peak_rps=traffic.peak_rps,
        requests_per_month=traffic.requests_per_month,
        input_tokens_mean=sizes.input_tokens if traffic.demand.counts_tokens else None,
        output_tokens_mean=sizes.output_tokens if traffic.demand.counts_tokens else None,
        scale=traffic.scale,
        sources=sources,
        assumed=[log.assumed, *filter(None, [traffic.demand.bursts])] if log else [],
        log=asdict(log) if log else None,
        **sharing,
    )


def _cost(outcome: Outcome) -> Finding:
    return say.monthly_cost(outcome.usd_range, outcome.exact and outcome.candidate.evidence != "estimated")


def _why_it_wins(winner: Outcome) -> Finding:
    declared = winner.fleet and winner.candidate.evidence == "declared"
    name, on_trust = winner.candidate.name, winner.assumed + (["capacity"] if declared else [])
    if np.isnan(winner.usd):
        return say.wins_unpriced(name, on_trust, winner.replicas)
    job = say.job_takes(winner.job_s) if np.isfinite(winner.job_s) else NOTHING
    if winner.fleet and winner.fleet.scaling:
        return say.wins_autoscaled(name, on_trust, winner.replicas, _cost(winner))
    shared = [winner.fleet.machines] if winner.fleet and winner.fleet.machines < winner.replicas else []
    return joined([say.wins(name, on_trust, winner.replicas, _cost(winner), *shared), job])


def _how_near(row: CostRow, of_the_measured: bool) -> list[Finding]:
    return [say.comes_closest(row.candidate, of_the_measured), row.reason, row.cure]


def _best_quality(equals: list[Outcome], quality: pd.DataFrame) -> str | None:
    """By the first gate's metric. The reference has no distance from itself, so there it is the best."""
    study = equals[0].study
    if not study.gates:
        return None
    gate = study.gates[0]
    rows = quality[(quality["set"] == gate.set) & (quality["metric"] == gate.metric)].dropna(subset="value")
    # After an early stop, the variants' own values are of different items.
    figure = "delta" if study.early_stop and rows["delta"].notna().all() else "value"
    losses = rows.set_index(["variant", "machine"])[figure] * -metric_of(gate.metric).sign
    known = {}
    for outcome in equals:
        if build := outcome.candidate.build:
            unscored = -np.inf if build.variant.name == study.reference else np.inf
            known[outcome.candidate.name] = losses.get((build.variant.name, build.machine), unscored)
    return min((name for name in known if known[name] < np.inf), key=known.__getitem__, default=None)


def _closest(outcomes: list[Outcome]) -> Outcome:
    def distance(outcome: Outcome) -> tuple[bool, bool, int, float, int, tuple[float, ...]]:
        failures = [check.miss for check in outcome.checks.values() if check.verdict == "fail"]
        unsettled = sum(check.verdict == "inconclusive" for check in outcome.checks.values())
        return (
            outcome.gate in ("self_hosted_only", "mode"),
            not outcome.measured,
            len(failures),
            max(failures, default=0),
            unsettled,
            outcome.rank,
        )

    return min(outcomes, key=distance)


def _warnings(subject: Outcome, ranked: list[Outcome], outcomes: list[Outcome], tie: bool) -> Iterator[str]:
    """Those on the workload, and then those on the candidates beside the winner."""
    demand, study = subject.traffic.demand, subject.study
    yield from demand.warnings
    if (log := demand.arrivals.log) and log.duration_s < 0.95 * _DAY_S:
        yield log.assumed
    if tie and ranked[1].rank[1] != subject.rank[1]:
        yield say.tied([each.candidate.name for each in ranked[:2]], [_cost(each) for each in ranked[:2]])
    unpriced = [each.candidate.name for each in ranked[1:] if np.isnan(each.usd)]
    if unpriced and np.isfinite(subject.usd):
        yield say.not_compared(unpriced)
    measured = (each.candidate for each in outcomes if each.candidate.measured_here)
    if broken := [candidate.name for candidate in measured if candidate.build and candidate.build.error]:
        yield say.might_have_won(broken)
    if study.speed.failover and not any(variant.launch for variant in study.variants):
        yield say.NO_DRILL


def decide(outcomes: list[Outcome], quality: pd.DataFrame) -> Decision:
    """`quality` is quality.csv, to name the best quality at the winner's cost."""
    rows, ranked = cost_rows(outcomes), passing(outcomes)
    row_of = {row.candidate: row for row in rows}
    winner, runner_up = (*ranked, None, None)[:2]
    tie = bool(winner and runner_up and runner_up.usd_range.low <= winner.usd_range.high * (1 + 1e-9))
    likeliest = likely_cheapest(outcomes)
    subject = winner or likeliest or _closest(outcomes)
    name, relax = subject.candidate.name, NOTHING
    measured = [outcome for outcome in outcomes if outcome.measured]
    lost = _closest(measured).candidate.name if measured and not passing(measured) else None
    settled = all(each.verdict == "fail" for each in (measured if winner else outcomes))
    if winner and lost:
        reason = [say.none_passes(True, settled), _why_it_wins(winner), *_how_near(row_of[lost], True)]
    elif winner:
        reason = [_why_it_wins(winner)]
    elif likeliest:
        reason = [estimates.likely_cheapest(name, _cost(likeliest))]
    else:
        reason = [say.none_passes(False, settled), *_how_near(row_of[name], False)]
        failed = [outcome for outcome in outcomes if outcome.verdict == "fail"]
        if failed and (nearest := row_of[_closest(failed).candidate.name]).cure:
            relax = say.to_relax(nearest.candidate, nearest.cure)
    equals = [outcome for outcome in ranked if outcome.rank[:2] == subject.rank[:2]]
    doubts = [headed(name, caveat) for caveat in row_of[name].flags.parts] if winner else []
    unsettled = [row for row in rows if row.verdict == "inconclusive" and row.evidence != "estimated"]
    served = confirmation(winner, outcomes) if winner else None
    return Decision(
        rows=rows,
        status="recommended" if winner else "none_passes" if settled else "inconclusive",
        recommended=name if winner else None,
        reason=joined(reason),
        confirmed=served.confirmed if served else None,
        confirmation=served,
        best_quality=_best_quality(equals, quality) if winner else None,
        closest=None if winner else name,
        closest_measured=lost,
        relax=relax,
        runner_up=runner_up.candidate.name if runner_up else None,
        tie=tie,
        compared=bool(winner and np.isfinite(winner.usd)),
        warnings=[*doubts, *map(as_finding, _warnings(subject, ranked, outcomes, tie))],
        to_settle=[
            OpenQuestion.of(row) for row in unsettled if not winner or row.label == "cheaper if confirmed"
        ],
        worth_measuring=[WorthMeasuring.of(row) for row in rows if row.command and row.label],
        traffic=priced_traffic(
            subject.traffic, service.likely if (service := subject.candidate.service) else None
        ),
        **({"likely_cheapest": name} if likeliest else {}),
    )
