"""The decision for a study of several services: one total, and one end-to-end latency."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from evalkit.core.findings import NOTHING, Finding, headed, joined
from evalkit.core.stats import Interval
from evalkit.run.services import Budget, ServiceRow
from evalkit.stages.cost.capacity.sizing import misses
from evalkit.stages.cost.chain.planning import Combination, Plan, chain_targets, cheapest_plan, combinations
from evalkit.stages.cost.chain.simulation import FAST, LIKELY, SLOW, timed_s
from evalkit.stages.cost.decision.caveats import caveats
from evalkit.stages.cost.decision.gates import too_few_for
from evalkit.stages.cost.decision.outcomes import Outcome, passing
from evalkit.stages.cost.wording import services as say
from evalkit.stages.cost.wording.decision import monthly_cost
from evalkit.study import Study
from evalkit.study.services import calls_of

Outcomes = Mapping[str, Sequence[Outcome]]


def _untimed(outcome: Outcome) -> bool:
    return not (len(timed_s(outcome)) if outcome.candidate.hosted else outcome.candidate.service)


def _doubt(study: Study, outcome: Outcome) -> Finding:
    """Why it is not known to pass, as a link of this chain."""
    candidate, targets = outcome.candidate, chain_targets(study)
    if outcome.gate:
        return outcome.checks["capacity" if candidate.evidence == "estimated" else outcome.gate].reason
    if not targets or "latency" in candidate.offer.assume:
        return NOTHING
    if _untimed(outcome):
        return say.UNTIMED
    if outcome.gap:
        return outcome.gap.reason
    if outcome.cold and outcome.cold.share and np.isnan(candidate.cold_start_s.value):
        return say.COLD_START_UNKNOWN
    timed = candidate.service.timed_requests if candidate.service else len(timed_s(outcome))
    return say.TOO_FEW_TIMED if too_few_for(max(percent for _, percent in targets), timed) else NOTHING


def _options(study: Study, outcomes: Sequence[Outcome], sure: bool) -> list[Outcome]:
    """An autoscaled fleet is planned for a service's own target, and knows nothing of the chain's."""
    able = (each for each in outcomes if each.hopeful and (each.fleet or each.candidate.hosted))
    able = (each for each in able if not (each.candidate.offer.autoscale and chain_targets(study)))
    found = [each for each in able if not (sure and _doubt(study, each))]
    timed = [each for each in found if sure or not (chain_targets(study) and _untimed(each))]
    return timed or found


def _search(study: Study, outcomes: Outcomes) -> tuple[Plan | None, list[Combination], bool]:
    """The plan, the combinations that it was chosen from, and whether it is known to pass."""
    for sure, end in ((True, SLOW), (True, LIKELY), (False, LIKELY)):
        options = {name: _options(study, own, sure) for name, own in outcomes.items()}
        found = combinations(study, options) if all(options.values()) else []
        if plan := cheapest_plan(found, study.share_machines, end):
            return plan, found, end == SLOW
    return None, found, False


def _row(name: str, outcome: Outcome, doubt: Finding, **figures: Any) -> ServiceRow:
    verdict = "inconclusive" if doubt and outcome.verdict == "pass" else outcome.verdict
    known = {"candidate": outcome.candidate.name, "evidence": outcome.candidate.evidence, "verdict": verdict}
    return ServiceRow(service=name, note=doubt, **known, **figures)


def _chained_rows(study: Study, plan: Plan, outcomes: Outcomes) -> Iterator[ServiceRow]:
    for group in plan.groups:
        host, machines = group.members[0], plan.machines(group)
        for name in group.members:
            outcome = plan.combination.choice[name]
            latency = {} if study.workload.bulk or _untimed(outcome) else plan.latency_of(name)
            row = _row(
                name,
                outcome,
                _doubt(study, outcome),
                replicas=machines * outcome.candidate.replicas_per_machine,
                usd_per_month=plan.bill(group).value if name == host else 0,
                machines=machines if name == host else 0,
                shares_with=None if name == host else host,
                calls=calls_of(study, name),
                **{f"latency_ms_p{percent}": latency.get(("latency_ms", percent)) for percent in (50, 95)},
            )
            own = next(iter(passing(list(outcomes[name]))), None)
            if own and name == host and (own is not outcome or own.replicas < row.replicas):
                row = row.model_copy(
                    update={"note": joined([row.note, say.by_itself(own.candidate.name, own.replicas)])}
                )
            yield row


def _by_itself(outcomes: Sequence[Outcome]) -> Outcome:
    def merit(each: Outcome) -> tuple[object, ...]:
        return each.verdict != "pass", not each.hopeful, each.rank

    return min(outcomes, key=merit)


def _lone_row(name: str, outcome: Outcome, calls: float) -> ServiceRow:
    return _row(
        name,
        outcome,
        outcome.checks[outcome.gate].reason if outcome.gate else NOTHING,
        replicas=outcome.replicas,
        usd_per_month=outcome.usd,
        machines=outcome.fleet.machines if outcome.fleet else None,
        calls=calls or None,
        **{f"latency_ms_p{percent}": outcome.latency_ms.get(("latency_ms", percent)) for percent in (50, 95)},
    )


def _usd(plan: Plan | None, place: int = 0) -> float:
    """`place` is that in an Interval."""
    return sum(plan.bill(group)[place] for group in plan.groups) if plan else np.nan


def _range(plan: Plan) -> Interval:
    """The same layout, sized again at both ends of the speeds."""
    parts, targets, own = (
        [group.members for group in plan.groups],
        chain_targets(plan.combination.study),
        plan.combination,
    )
    least, most = (
        None if targets and misses(own.alone_ms(end), targets) else own.plan(parts, end).sized()
        for end in (FAST, SLOW)
    )
    usd = _usd(plan)
    return Interval(usd, float(np.fmin(_usd(least, 1), usd)), float(np.maximum(_usd(most, 2), usd)))


def _why_not(study: Study, found: list[Combination]) -> tuple[Finding, Combination | None, bool]:
    """With the combination that comes closest, and whether that is settled."""
    if not found:
        return NOTHING, None, False
    targets = chain_targets(study)
    if not (able := [each for each in found if each.error_rate <= study.slo.error_rate]):
        best = min(found, key=lambda each: each.error_rate)
        return say.too_many_errors(best.error_rate, study.slo.error_rate), best, True
    key = next(iter(targets), ("latency_ms", 95))
    best = min(able, key=lambda each: each.alone_ms(LIKELY)[key])
    if not (over := misses(best.alone_ms(LIKELY), targets)):
        return say.NO_SENSIBLE_FLEETS, best, True
    key = next(iter(over))
    return say.too_slow_alone(key, over[key], targets[key]), best, bool(misses(best.alone_ms(FAST), targets))


def decide(study: Study, outcomes: Outcomes, warnings: Mapping[str, Sequence[str]]) -> Budget:
    """`outcomes` are each service's own, at its share of the traffic, and so are the `warnings`."""
    chained = {name: outcomes[name] for name in dict.fromkeys(link.service for link in study.chain)}
    plan, found, sure = _search(study, chained) if chained else (None, [], True)
    why_not, closest, settled = (NOTHING, None, False) if plan else _why_not(study, found)
    chosen = {name: _by_itself(own) for name, own in outcomes.items()}
    chosen |= plan.combination.choice if plan else closest.choice if closest else {}
    rows = {name: _lone_row(name, each, calls_of(study, name)) for name, each in chosen.items()}
    rows |= {row.service: row for row in _chained_rows(study, plan, outcomes)} if plan else {}

    parts = [each.usd_range for name, each in chosen.items() if not (plan and name in chained)]
    usd = Interval(*map(float, np.sum([*parts, *([_range(plan)] if plan else [])], axis=0)))
    failing = [name for name, each in chosen.items() if not each.hopeful]
    unsettled = [name for name, row in rows.items() if row.verdict != "pass"]
    untimed = [name for name in chained if _untimed(chosen[name])]
    shown = (
        (plan.latency_ms if plan else closest.alone_ms(LIKELY) if closest else {})
        if not study.workload.bulk
        else {}
    )
    latency = (
        {} if untimed else {f"{key[0]}_p{key[1]}": ms for key, ms in shown.items() if key[0] != "tpot_ms"}
    )
    unpriced = [name for name, row in rows.items() if np.isnan(row.usd_per_month)]
    exact = all(each.exact and not each.candidate.estimate for each in chosen.values())
    cost = monthly_cost(usd, exact) if np.isfinite(usd.value) else say.unpriced(unpriced)
    trusted = [name for name, each in chosen.items() if each.assumed or each.candidate.evidence == "declared"]

    if failing or (chained and not plan):
        status = (
            "none_passes"
            if settled or any(chosen[name].verdict == "fail" for name in failing)
            else "inconclusive"
        )
        blamed = [headed(name, rows[name].note) for name in failing or ([] if why_not else unsettled)]
        reason, usd = (
            joined([say.no_plan(status == "none_passes"), *blamed, why_not]),
            Interval(*[np.nan] * 3),
        )
    elif unsettled or not sure:
        status = "inconclusive"
        reason = joined(
            [say.likely_total(cost), *([headed(n, rows[n].note) for n in unsettled] or [say.TOO_CLOSE])]
        )
    else:
        key = next(iter(chain_targets(study)), ("latency_ms", 95))
        status, reason = (
            "recommended",
            say.total(len(rows), cost, key, shown[key] if latency else np.nan, trusted),
        )

    shares = bool(plan and len(plan.groups) < len(chained))
    apart = (
        _usd(cheapest_plan(found, False, SLOW if sure else LIKELY)) + usd.value - _usd(plan)
        if shares
        else np.nan
    )
    doubts = [say.SHARING_IS_SIMULATED] * shares + (
        [say.latency_left_out(untimed, shown.get(("latency_ms", 95), np.nan))] if untimed else []
    )
    for name, each in chosen.items():
        doubts += [headed(name, caveat) for caveat in (*caveats(each), *warnings.get(name, ()))]
    return Budget(
        status=status,
        recommended="; ".join(f"{name}: {row.candidate}" for name, row in rows.items())
        if status == "recommended"
        else None,
        reason=reason,
        usd_per_month=usd.value,
        usd_per_month_low=usd.low,
        usd_per_month_high=usd.high,
        usd_per_month_apart=apart,
        latency_ms=latency,
        on_trust=bool(trusted),
        services=list(rows.values()),
        warnings=[each if study.report.texts else each.shareable() for each in dict.fromkeys(doubts)],
    )
