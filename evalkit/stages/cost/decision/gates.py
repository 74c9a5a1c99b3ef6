"""The gates. Each gives None where it does not apply, and a pass only on evidence."""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from evalkit.core.findings import NOTHING, Finding, joined
from evalkit.inputs.sizes import context_for, long_request
from evalkit.run.attempts import ERRORS
from evalkit.run.findings import StoredFindings
from evalkit.stages.cost.capacity.engines import ContextLimit, Ints, Percentiles, Service
from evalkit.stages.cost.capacity.load_tests import NEAR, Failures, LoadTestResult, Miss
from evalkit.stages.cost.capacity.sizing import (
    SIMULATED_REQUESTS,
    Fleet,
    idle_latency,
    misses,
    with_cold_starts,
)
from evalkit.stages.cost.capacity.traffic import Lengths, Traffic
from evalkit.stages.cost.decision.candidates import Candidate
from evalkit.stages.cost.wording import confirmation
from evalkit.stages.cost.wording import gates as say
from evalkit.stages.cost.wording.estimates import BENCH_LIGHTER_LOADS
from evalkit.study import Study

Verdict = Literal["pass", "fail", "inconclusive"]

_FAULTS = ("weak_reference", "not_finite", "refused")  # of the reference, which no margin concerns
_MODELLED = 2.0  # how far a model of time by length is trusted beyond what it was fitted to
_SIDES = ("input", "output")
_MISSED_BY_CHANCE = 0.05
_SLACK = (16, 2)  # tokens: a chat template, and an answer's end


class Check(NamedTuple):
    verdict: Verdict
    reason: Finding = NOTHING
    cure: Finding = NOTHING  # what the user would have to do; `advice` finds a setting that would do instead
    miss: float = np.inf  # of a failed gate: the figure over its limit
    unmeasured: bool = False  # nothing was measured that speaks against it, so `assume` may stand in
    assumed: bool = False


PASS = Check("pass")


class LengthGap(NamedTuple):
    """Timings count only near the lengths that were timed, and the workload's are not."""

    reason: Finding
    longer: bool  # the workload's requests are the longer ones, so the timings flatter it


def _unmeasured(reason: Finding, cure: Finding = NOTHING) -> Check:
    return Check("inconclusive", reason, cure, unmeasured=True)


def with_findings(verdicts: pd.DataFrame, findings: StoredFindings) -> pd.DataFrame:
    """gates.csv as the quality gate reads it: with the columns that an older one lacks, and sentences as findings."""
    rows = verdicts.reindex(columns=verdicts.columns.union(["reason", "cause", "cure", "relax"]))
    for column in ("reason", "cure"):
        rows[column] = pd.Series([findings.of(cell) for cell in rows[column]], rows.index, dtype=object)
    return rows


def _told(rows: pd.DataFrame) -> tuple[Finding, Finding]:
    """The first row's reason, and every cure."""
    first = next(rows.itertuples())
    reason = first.reason or say.bare_verdict(first.metric, first.set, first.verdict)
    return reason, joined(dict.fromkeys(rows["cure"]))


def quality_rows(candidate: Candidate, verdicts: pd.DataFrame) -> pd.DataFrame:
    """The rows of gates.csv that bear on it: its own machine's if it was scored there, else every machine's."""
    assert candidate.build
    build = candidate.build
    rows = verdicts[verdicts["variant"] == build.variant.name]
    if candidate.measured_here and (rows["machine"] == build.machine).any():
        return rows[rows["machine"] == build.machine]
    elsewhere = rows.groupby("machine")["cause"].transform(lambda causes: (causes != "unmeasured").any())
    return rows[elsewhere.astype(bool)] if elsewhere.any() else rows


def quality(study: Study, candidate: Candidate, verdicts: pd.DataFrame) -> Check | None:
    """A failure follows its variant everywhere. A pass belongs to the build and machine that earned it.

    The reference loses nothing against itself, so it needs no score for a `within` gate.
    """
    if not (study.model or study.variants):
        return None
    if not (build := candidate.build):
        return _unmeasured(say.MODEL_UNSCORED, say.AS_ENDPOINT)
    if not build.machine:
        return _unmeasured(say.unscored(build.variant.name), say.RUN_THERE)
    name, rows = build.variant.name, quality_rows(candidate, verdicts)
    asked = {
        (gate.set, gate.metric) for gate in study.gates if name != study.reference or gate.within is None
    }
    scored = list(zip(rows["set"], rows["metric"], strict=True))
    if name == study.reference:
        rows = rows[np.array([key in asked for key in scored], bool) | rows["cause"].isin(_FAULTS)]
    if len(failed := rows[rows["verdict"] == "fail"]):
        hopeless = failed[failed["relax"].isna()]  # no other margin would pass it
        return Check("fail", _told(failed)[0], joined(dict.fromkeys(hopeless["cure"])))
    if build.error and build.broken:
        return Check("inconclusive", say.did_not_run(build.error), say.MEND)
    unsettled = rows[rows["verdict"] != "pass"]
    if len(doubted := unsettled[unsettled["cause"] != "unmeasured"]):
        return Check("inconclusive", *_told(doubted))
    if len(unsettled):
        return _unmeasured(*_told(unsettled))
    if asked - set(scored) or (rows.empty and name != study.reference):
        return _unmeasured(say.unscored(name), say.SCORE_IT)
    scored_here = candidate.measured_here and build.machine in set(rows["machine"])
    if not scored_here and (asked or name != study.reference):
        reason = say.scored_elsewhere(name, rows["machine"].iloc[0], candidate.offer.name)
        return _unmeasured(reason, say.RUN_THERE)
    return PASS


def error_share(candidate: Candidate, traffic: Traffic, failed_share: float) -> float:
    """Of the workload: what is too long for the context, and what fails of the rest."""
    return 1 - traffic.lengths.served(candidate.context).share * (1 - failed_share)


def passed_limits(candidate: Candidate, traffic: Traffic) -> Finding:
    """Those of a hosted API that some request is over."""
    context, served = candidate.context, traffic.lengths.served
    alone = {
        "input": (context.input_tokens, ContextLimit(input_tokens=context.input_tokens)),
        "output": (context.output_tokens, ContextLimit(output_tokens=context.output_tokens)),
    }
    passed = {side: most for side, (most, limit) in alone.items() if served(limit).share < 1}
    return say.api_limits(passed) if passed else NOTHING


def errors(study: Study, candidate: Candidate, traffic: Traffic, failures: Failures) -> Check | None:
    """A short test with no failure passes, so one that is within the limit does too."""
    if not candidate.build and traffic.lengths.served(candidate.context).share == 1:
        return None
    limit = study.slo.error_rate
    too_long, least, likely = (
        round(error_share(candidate, traffic, share), 12)
        for share in (0, failures.least_share, failures.share)
    )
    if likely <= limit:
        return PASS
    settled = least > limit
    api_limits = passed_limits(candidate, traffic)
    reason = say.too_many_errors(too_long, candidate.context.tokens, *failures, limit, settled, api_limits)
    if not settled:
        return Check("inconclusive", reason, say.TIME_LONGER)
    cures = [_longer_context(candidate, traffic)] if too_long else []
    cures += [say.FIND_ERRORS] if failures.failed else []
    return Check("fail", reason, joined(cures), likely / limit if limit else np.inf)


def _longer_context(candidate: Candidate, traffic: Traffic) -> Finding:
    if not candidate.build or passed_limits(candidate, traffic):
        return say.SHORTEN_OR_REPLACE
    shape, needed = candidate.build.shape, traffic.lengths.served(ContextLimit()).longest_tokens
    if shape and needed <= shape.context:
        return say.longer_context(min(context_for(needed), shape.context))
    return say.SHORTEN_OR_REPLACE


def memory(candidate: Candidate) -> Check | None:
    fit, offer, estimate = candidate.memory, candidate.offer, candidate.estimate
    if fit is None or np.isnan(fit.available_bytes):
        return None
    if fit.needed_bytes <= fit.available_bytes:
        return PASS
    sizes = fit.needed_bytes, fit.slots, fit.context, fit.available_bytes
    if estimate and (estimate.way_to_fit or estimate.replica) and "memory" not in offer.assume:
        return Check(
            "fail", say.too_large(*sizes, True), estimate.way_to_fit, fit.needed_bytes / fit.available_bytes
        )
    if not (estimate or offer.gpus_per_replica) and fit.needed_bytes <= fit.available_bytes * offer.gpus:
        return _unmeasured(say.spans_gpus(*sizes), say.AS_ENDPOINT)
    if fit.evidence != "measured" and "memory" in offer.assume:
        return _unmeasured(say.too_large(*sizes, estimated=True))
    shrinks = candidate.context.generates and fit.context > 256
    cure = say.fewer_slots(fit.most_slots, shrinks) if fit.most_slots else NOTHING
    return Check("fail", say.too_large(*sizes, estimated=False), cure, fit.needed_bytes / fit.available_bytes)


def length_gap(candidate: Candidate, lengths: Lengths, targets: Percentiles) -> LengthGap | None:
    sample = lengths.sample(candidate.context)
    if not len(sample[0]):
        return None
    if candidate.hosted:
        return _gap_to_timings(candidate, sample, targets) if candidate.measured_here else None
    service = candidate.service
    if service is None or service.evidence == "estimated":
        return None
    return _gap_to_model(service, sample, max([95, *(percent for _, percent in targets)]))


def _gap_to_model(service: Service, sample: tuple[Ints, Ints], percent: int) -> LengthGap | None:
    if np.isnan(service.longest_tokens):
        return LengthGap(say.NONE_FINISHED, True)
    if not (swept := service.swept):
        long = long_request(np.add(*sample), percent)
        if long <= _MODELLED * service.longest_tokens + sum(_SLACK):
            return None
        return LengthGap(say.longer_than_timed("both", long, service.longest_tokens), True)
    for side, tokens, longest, slack in zip(_SIDES, sample, swept.longest, _SLACK, strict=True):
        if (long := long_request(tokens, percent)) > _MODELLED * longest + slack:
            return LengthGap(say.longer_than_timed(side, long, longest), True)
    # Prompts and answers gain differently from batching, so a sweep holds only for a like mix of the two.
    for side, tokens, mean, slack in zip(_SIDES, sample, swept.mean or (), _SLACK, strict=False):
        if max(tokens.mean(), mean) > _MODELLED * min(tokens.mean(), mean) + slack:
            return LengthGap(say.swept_at_other_lengths(side, tokens.mean(), mean), True)
    return None


def _gap_to_timings(
    candidate: Candidate, sample: tuple[Ints, Ints], targets: Percentiles
) -> LengthGap | None:
    """A hosted API has no model, so its percentiles must come from a like mix of lengths."""
    assert candidate.build
    timed = [test.sizes for test in candidate.build.tests.values() if test.scenario != "natural"]
    sizes = np.concatenate([np.empty((0, 2)), *timed])
    gaps = []
    for measure, percent in (targets or {("latency_ms", 95): 0}) if len(sizes) else ():
        spare = min(percent, 100 - percent) / 2  # a few requests give a percentile of length only roughly
        for side in range(1 if measure == "ttft_ms" else 2):
            ours = float(np.percentile(sample[side], percent, method="inverted_cdf"))
            low, high = np.percentile(
                sizes[:, side], [percent - spare, percent + spare], method="inverted_cdf"
            )
            longer = ours > NEAR * high + _SLACK[side]
            if longer or low > NEAR * ours + _SLACK[side]:
                reason = say.timed_at_other_lengths(_SIDES[side], ours, high if longer else low)
                gaps.append(LengthGap(reason, bool(longer)))
    return max(gaps, key=lambda gap: gap.longer, default=None)


def _too_slow(when: Finding, found: Percentiles, targets: Percentiles) -> Check | None:
    """A failure that names every figure over its target, the one that is furthest over first."""
    if not (over := misses(found, targets)):
        return None
    reason = say.too_slow(when, [(key, time_ms, targets[key]) for key, time_ms in over.items()])
    return Check("fail", reason, miss=max(over[key] / targets[key] for key in over))


def _missed(miss: Miss, targets: Percentiles, unforeseen: bool) -> Finding:
    rps, target_ms = miss.test.offered_rps, targets[miss.key]
    return say.missed_in_test(rps, miss.over, miss.of, miss.key, target_ms, unforeseen)


def _retime(candidate: Candidate) -> Finding:
    if candidate.offer.llama_bench:
        return say.BENCH_AGAIN
    if candidate.offer.vllm_bench:
        return say.VLLM_BENCH_AGAIN
    return say.time_at_these_lengths(bool(candidate.build and candidate.build.variant.remote))


def _timed_latency(candidate: Candidate, targets: Percentiles, tests: list[LoadTestResult]) -> Check:
    timed = candidate.timed_ms
    if misses({key: figure.low for key, figure in timed.items()}, targets):
        likely = {key: figure.value for key, figure in timed.items()}
        return _too_slow(say.AS_MEASURED, likely, targets) or PASS
    if miss := next(filter(None, (test.miss(targets) for test in tests)), None):
        return Check("fail", _missed(miss, targets, unforeseen=False))
    for key, target in targets.items():
        if key[0] == "tpot_ms" and not candidate.context.generates:
            continue
        if key not in timed:
            spotless = not any(test.over(key, target) for test in tests)
            return Check("inconclusive", say.too_few_timed(key), say.TIME_LONGER, unmeasured=spotless)
        if not timed[key].high <= target:
            return Check("inconclusive", say.timed_too_close(key, timed[key].value, target), say.TIME_LONGER)
    return PASS


def too_few_for(percent: int, requests: float) -> bool:
    """Whether so few could all have missed a slow share that breaks a target at this percentile."""
    return bool((percent / 100) ** requests > _MISSED_BY_CHANCE)


def _simulated_latency(candidate: Candidate, traffic: Traffic, targets: Percentiles) -> Check:
    """Replicas can remove all queueing, so the question is whether an idle one is fast enough."""
    if not (service := candidate.service):
        reason = say.LATENCY_UNMEASURED if candidate.evidence else candidate.no_service
        if candidate.measured_here:
            return _unmeasured(reason, say.MEND if candidate.build and candidate.build.error else say.TIME_IT)
        return _unmeasured(reason, say.RUN_THERE if candidate.build else say.AS_ENDPOINT)
    size, estimated = SIMULATED_REQUESTS[service.evidence], service.evidence == "estimated"
    likely, slow, fast = (idle_latency(engine, traffic, size) for engine in service.engines)
    if misses(fast, targets):
        when = say.when_idle(estimated)
        return _too_slow(when, likely, targets) or _too_slow(when, fast, targets) or PASS
    for key in misses(slow, targets):
        reason = say.idle_too_close(key, likely[key], targets[key], fast[key], slow[key])
        cure = BENCH_LIGHTER_LOADS if candidate.offer.vllm_bench else say.TIME_LONGER
        return Check("inconclusive", reason, say.RUN_THERE if estimated else cure, unmeasured=estimated)
    for key in targets:
        if too_few_for(key[1], service.timed_requests):
            return Check("inconclusive", say.too_few_timed(key), say.TIME_LONGER, unmeasured=True)
    return _unmeasured(say.ESTIMATED) if estimated else PASS


def latency(
    study: Study, candidate: Candidate, traffic: Traffic, tests: list[LoadTestResult], gap: LengthGap | None
) -> Check | None:
    """Timings of shorter requests than the workload's can fail it, and those of longer ones can pass it."""
    if not (targets := study.slo.targets_ms):
        return None
    if candidate.hosted and candidate.measured_here:
        check = _timed_latency(candidate, targets, tests)
    else:
        check = _simulated_latency(candidate, traffic, targets)
    if not gap or check.verdict == ("fail" if gap.longer else "pass"):
        return check
    unopposed = check.verdict == "pass" or check.unmeasured
    return Check("inconclusive", gap.reason, _retime(candidate), unmeasured=unopposed)


def under_load(
    study: Study, candidate: Candidate, tests: list[LoadTestResult], replica_rps: float
) -> Check | None:
    """A real test that the simulation got wrong, at a load that each replica would have to carry."""
    assert candidate.service
    targets = study.slo.targets_ms
    for test in tests:
        if 0 < test.offered_rps <= NEAR * replica_rps and (
            miss := test.miss(targets, candidate.service.likely)
        ):
            return Check("inconclusive", _missed(miss, targets, unforeseen=True), say.TIME_WHEN_IDLE)
    return None


def stalling(study: Study, candidate: Candidate) -> Check | None:
    """The model of a server gives like requests like times, so only the real ones can show that some stall."""
    assert candidate.service
    if not (candidate.measured_here and candidate.build and candidate.build.variant.remote):
        return None
    tests, answered = candidate.build.tests.values(), candidate.build.answered
    for key, target_ms in study.slo.targets_ms.items():
        stalls = sum(test.stalls(candidate.service.likely, key, target_ms) for test in tests)
        if stalls * 100 > answered * (100 - key[1]):
            return Check("inconclusive", say.stalled(stalls, answered, key, target_ms), say.FIND_STALLS)
    return None


def from_cold(
    study: Study, candidate: Candidate, traffic: Traffic, fleet: Fleet, share: float
) -> Check | None:
    """None if the waits of this `share` of requests keep within the targets, also after the longest start."""
    targets, (start_s, *ends_s) = study.slo.targets_ms, candidate.cold_start_s
    if np.isnan(start_s):
        return _unmeasured(say.cold_start_unknown(share), say.give_cold_start(candidate.offer.name))

    def latency_ms(cold_start_s: float) -> Percentiles:
        cold = replace(candidate.pricing, cold_start_s=cold_start_s).cold_starts(fleet, traffic)
        assert cold
        return with_cold_starts(candidate.service, traffic, fleet.serving, cold)

    likely, short, long = map(latency_ms, np.nan_to_num([start_s, *ends_s], nan=start_s))
    if misses(short, targets) and (failure := _too_slow(say.when_cold(share), likely, targets)):
        return failure._replace(cure=say.STAY_UP)
    return Check("inconclusive", say.cold_too_close(share), say.STAY_UP) if misses(long, targets) else None


def availability(study: Study, candidate: Candidate, traffic: Traffic) -> Check | None:
    """Capacity after a failure is bought by adding a machine, so only recovery can fail."""
    target_s = study.availability.recovery_s
    if candidate.pricing.interruptible and not traffic.bulk:
        return Check("fail", say.SPOT)
    if not (target_s or study.availability.after_failure):
        return None
    if candidate.hosted:
        return _unmeasured(say.API_UNMEASURED, say.READ_TERMS)
    if not target_s:
        return PASS
    value, low, high = candidate.recovery_s
    if np.isnan(value) and candidate.measured_here and candidate.build and candidate.build.drilled:
        return Check("inconclusive", say.NEVER_RECOVERED, say.DRILL_AGAIN)
    if np.isnan(value):
        return _unmeasured(say.COLD_START_UNMEASURED, say.GIVE_ITS_COLD_START)
    if np.fmin(low, value) > target_s:
        return Check("fail", say.slow_recovery(value, target_s, settled=True), miss=value / target_s)
    if np.fmax(high, value) > target_s:
        return Check("inconclusive", say.slow_recovery(value, target_s, settled=False), say.TIME_LONGER)
    return PASS


def capacity(
    candidate: Candidate,
    traffic: Traffic,
    sized: bool,
    gap: LengthGap | None,
    overload: LoadTestResult | None,
) -> Check | None:
    """Not a gate of the study, and never assumed: a fleet of unknown or estimated size is not recommended."""
    build = candidate.build
    if build and build.error and (build.broken or candidate.measured_here):
        return Check("inconclusive", say.did_not_run(build.error), say.MEND)
    if candidate.evidence is None:
        cure = say.TIME_IT if candidate.measured_here else say.MEASURE_OR_DECLARE
        return Check("inconclusive", candidate.no_service, cure)
    if candidate.evidence == "estimated":
        return Check("inconclusive", say.ESTIMATED, say.MEASURE_THERE)
    if traffic.bulk and (start_s := candidate.cold_start_s.value) >= traffic.bulk.deadline_s:
        return Check("fail", say.starts_too_late(start_s), miss=start_s / traffic.bulk.deadline_s)
    if not (sized or candidate.hosted):
        return Check("inconclusive", say.TOO_FEW_FIT, say.SHORTEN)
    if candidate.evidence == "simulated" and candidate.mismatch and candidate.mismatch.cure:
        return Check("inconclusive", *candidate.mismatch)
    if candidate.evidence == "simulated" and gap:
        return Check("inconclusive", gap.reason, _retime(candidate))
    if overload:
        reason = say.overloaded(overload.offered_rps, overload.unfinished, len(overload.requests))
        return Check("inconclusive", reason, say.time_with_more_room(not candidate.hosted))
    return None


def when_served(study: Study, candidate: Candidate) -> dict[str, Check]:
    """By gate: what went wrong with its real server, that more replicas would not cure."""
    found = {}
    for each in candidate.served:
        attempt = each.attempt
        if each.answers_differ:
            reason = confirmation.other_answers(attempt.server, attempt.answers_same, attempt.answers_checked)
            found["quality"] = Check("inconclusive", reason, confirmation.SEE_THE_LOG)
        if attempt.cause == ERRORS and each.failures.least_share > study.slo.error_rate:
            reason = confirmation.failed_when_served(attempt.server, *each.failures)
            found["errors"] = Check("inconclusive", reason, confirmation.SEE_THE_LOG)
    return found


def mode(candidate: Candidate) -> Check | None:
    return Check("fail", candidate.wrong_mode) if candidate.wrong_mode else None


def self_hosted(study: Study, candidate: Candidate) -> Check | None:
    return Check("fail", say.SELF_HOSTED_ONLY) if study.self_hosted_only and candidate.hosted else None
