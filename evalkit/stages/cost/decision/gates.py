"""The gates. Each gives None where it does not apply, and a pass only on evidence."""

from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from evalkit.core.units import show_bytes, show_duration, show_share
from evalkit.inputs.sizes import context_for
from evalkit.stages.cost.capacity.engines import Percentiles
from evalkit.stages.cost.capacity.load_tests import NEAR, Failures, LoadTestResult, Miss
from evalkit.stages.cost.capacity.sizing import SIMULATED_REQUESTS, idle_latency, misses
from evalkit.stages.cost.capacity.traffic import Traffic
from evalkit.stages.cost.decision.candidates import Candidate
from evalkit.stages.cost.decision.timed_lengths import Gap
from evalkit.stages.cost.wording.capacity import show_rate
from evalkit.study import Study

Verdict = Literal["pass", "fail", "inconclusive"]

_ESTIMATED = "Its speed is only estimated."
_AS_ENDPOINT = "Measure it as an endpoint variant."
_RUN_THERE = "Run the study there."
_TIME_IT = "Run the speed stage."
_TIME_LONGER = "Time it for longer, with a larger speed.budget."
_MEND = "Mend that and run it again."
_FAULTS = ("weak_reference", "not_finite")  # of the reference, which no margin concerns
_WORDS = {"ttft_ms": "time to first token", "tpot_ms": "time per token", "latency_ms": "latency"}


class Check(NamedTuple):
    verdict: Verdict
    reason: str = ""
    cure: str = ""  # what the user would have to do. A setting that would do instead is found by `advice`.
    miss: float = np.inf  # of a failed gate: the figure over its limit
    unmeasured: bool = False  # nothing was measured that speaks against it, so `assume` may stand in
    assumed: bool = False


PASS = Check("pass")


def _unmeasured(reason: str, cure: str) -> Check:
    return Check("inconclusive", reason, cure, unmeasured=True)


def quality_rows(study: Study, candidate: Candidate, verdicts: pd.DataFrame) -> pd.DataFrame:
    """The rows of gates.csv that bear on it: its own machine's if it was scored there, else every machine's."""
    assert candidate.build
    build = candidate.build
    rows = verdicts.reindex(columns=verdicts.columns.union(["reason", "cause", "cure", "relax"]))
    rows = rows[rows["variant"] == build.variant.name]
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
        return _unmeasured("The quality of its model has not been measured.", _AS_ENDPOINT)
    name, rows = build.variant.name, quality_rows(study, candidate, verdicts)
    asked = {
        (gate.set, gate.metric) for gate in study.gates if name != study.reference or gate.within is None
    }
    scored = list(zip(rows["set"], rows["metric"], strict=True))
    if name == study.reference:
        rows = rows[np.array([key in asked for key in scored], bool) | rows["cause"].isin(_FAULTS)]

    def told(rows: pd.DataFrame) -> tuple[str, str]:
        row = rows.iloc[0]
        plain = f"{row['metric']} on {row['set']}: {row['verdict']}."
        return row["reason"] if pd.notna(row["reason"]) else plain, " ".join(rows["cure"].dropna().unique())

    if len(failed := rows[rows["verdict"] == "fail"]):
        hopeless = failed[failed["relax"].isna()]  # no other margin would pass it
        return Check("fail", told(failed)[0], told(hopeless)[1] if len(hopeless) else "")
    if build.broken:
        return Check("inconclusive", build.did_not_run, _MEND)
    unsettled = rows[rows["verdict"] != "pass"]
    if len(doubted := unsettled[unsettled["cause"] != "unmeasured"]):
        return Check("inconclusive", *told(doubted))
    if len(unsettled):
        return _unmeasured(*told(unsettled))
    if asked - set(scored) or (rows.empty and name != study.reference):
        return _unmeasured(f"The quality of {name} has not been measured.", "Run the quality stage.")
    scored_here = candidate.measured_here and build.machine in set(rows["machine"])
    if not scored_here and (asked or name != study.reference):
        reason = f"{name} passed on {rows['machine'].iloc[0]}, but was not scored on {candidate.offer.name}."
        return _unmeasured(reason, _RUN_THERE)
    return PASS


def error_share(candidate: Candidate, traffic: Traffic, failed_share: float) -> float:
    """Of the workload: what is too long for the context, and what fails of the rest."""
    return 1 - traffic.lengths.served(candidate.context).share * (1 - failed_share)


def errors(study: Study, candidate: Candidate, traffic: Traffic, failures: Failures) -> Check | None:
    """A short test with no failure passes, so one that is within the limit does too."""
    if not candidate.build:
        return None
    limit = study.slo.error_rate
    too_long, least, likely = (
        round(error_share(candidate, traffic, share), 12)
        for share in (0, failures.least_share, failures.share)
    )
    if likely <= limit:
        return PASS
    reasons, cures = [], []
    if too_long:
        reasons.append(
            f"{show_share(too_long)} of requests are longer than its context of {candidate.context.tokens:,} tokens"
        )
        cures.append(_longer_context(study, candidate, traffic))
    if failures.failed:
        reasons.append(f"{failures.failed:,} of {failures.sent:,} timed requests failed")
        cures.append(
            "Find out why requests fail, from the errors in records/requests.parquet, and run it again."
        )
    reason = f"{' and '.join(reasons)}, and slo.error_rate allows {show_share(limit)}"
    if least > limit:
        return Check("fail", f"{reason}.", " ".join(cures), likely / limit if limit else np.inf)
    return Check("inconclusive", f"{reason}: too few to tell.", _TIME_LONGER)


def _longer_context(study: Study, candidate: Candidate, traffic: Traffic) -> str:
    assert candidate.build
    shape, needed = candidate.build.shape, int(np.add(*traffic.lengths.take(slice(None))).max())
    if shape and needed <= shape.context:
        return f"Run it with speed.context={min(context_for(needed), shape.context)}."
    return "Shorten the requests, or use a model or a server with a longer context."


def memory(candidate: Candidate) -> Check | None:
    fit, offer = candidate.memory, candidate.offer
    if fit is None or np.isnan(fit.available_bytes):
        return None
    if fit.needed_bytes <= fit.available_bytes:
        return PASS
    needs = f"It needs {show_bytes(fit.needed_bytes)} for {fit.slots} x {fit.context:,} tokens"
    available = show_bytes(fit.available_bytes)
    if fit.needed_bytes <= fit.available_bytes * offer.gpus:
        reason = f"{needs}, so it would span GPUs of {available} each. That is not projected."
        return _unmeasured(reason, _AS_ENDPOINT)
    if fit.evidence != "measured" and "memory" in offer.assume:
        return _unmeasured(f"{needs} by estimate, and has {available}.", "")
    cure = f"It would fit in a run with speed.slots={fit.most_slots}." if fit.most_slots else ""
    if cure and candidate.context.generates and fit.context > 256:
        cure += " A lower speed.context needs less too, and rejects the longest requests."
    return Check("fail", f"{needs}, and has {available}.", cure, fit.needed_bytes / fit.available_bytes)


def _against(key: tuple[str, int], figure_ms: float, targets: Percentiles) -> str:
    figure, target = show_duration(figure_ms / 1000), show_duration(targets[key] / 1000)
    return f"p{key[1]} {_WORDS[key[0]]} is {figure}, against a target of {target}"


def too_slow(when: str, found: Percentiles, targets: Percentiles) -> Check | None:
    """A failure that names every figure over its target, the one that is furthest over first."""
    if not (over := misses(found, targets)):
        return None
    reason = "; ".join(_against(key, figure_ms, targets) for key, figure_ms in over.items())
    return Check("fail", f"{when}, {reason}.", "", max(over[key] / targets[key] for key in over))


def _missed(miss: Miss, targets: Percentiles) -> str:
    load = f"At {show_rate(miss.test.offered_rps)}" if miss.test.offered_rps else "One at a time"
    target = f"the {show_duration(targets[miss.key] / 1000)} target for p{miss.key[1]} {_WORDS[miss.key[0]]}"
    return f"{load}, {miss.over:,} of {miss.of:,} real requests missed {target}"


def retime(candidate: Candidate) -> str:
    if candidate.offer.llama_bench:
        return "Run llama-bench at these lengths."
    cure = "Run the speed stage at these lengths, with a speed.budget that has time for them."
    served = candidate.build and candidate.build.variant.endpoint
    return f"{cure} If the server ends its answers early, name a set as workload.prompts." if served else cure


def _timed_latency(candidate: Candidate, targets: Percentiles, tests: list[LoadTestResult]) -> Check:
    timed = candidate.timed_ms
    if misses({key: figure.low for key, figure in timed.items()}, targets):
        return too_slow("As measured", {key: figure.value for key, figure in timed.items()}, targets) or PASS
    if miss := next(filter(None, (test.miss(targets) for test in tests)), None):
        return Check("fail", f"{_missed(miss, targets)}.")
    for key, target in targets.items():
        if key[0] == "tpot_ms" and not candidate.context.generates:
            continue
        if key not in timed:
            reason = f"Too few requests were timed for p{key[1]} {_WORDS[key[0]]}."
            spotless = not any(test.over(key, target) for test in tests)
            return Check("inconclusive", reason, _TIME_LONGER, unmeasured=spotless)
        if not timed[key].high <= target:
            reason = f"Its {_against(key, timed[key].value, targets)}: too close to tell."
            return Check("inconclusive", reason, _TIME_LONGER)
    return PASS


def _simulated_latency(candidate: Candidate, traffic: Traffic, targets: Percentiles) -> Check:
    """Replicas can remove all queueing, so the question is whether an idle one is fast enough."""
    if not (service := candidate.service):
        reason = "Its latency has not been measured." if candidate.evidence else candidate.no_service
        if candidate.measured_here:
            return _unmeasured(reason, _MEND if candidate.build and candidate.build.error else _TIME_IT)
        return _unmeasured(reason, _RUN_THERE if candidate.build else _AS_ENDPOINT)
    size, estimated = SIMULATED_REQUESTS[service.evidence], service.evidence == "estimated"
    likely, slow, fast = (idle_latency(engine, traffic, size) for engine in service.engines)
    if misses(fast, targets):
        when = "Even on an idle replica" + (", by estimate" if estimated else "")
        return too_slow(when, likely, targets) or too_slow(when, fast, targets) or PASS
    for key in misses(slow, targets):
        ends = " to ".join(show_duration(end[key] / 1000) for end in (fast, slow))
        reason = f"On an idle replica, {_against(key, likely[key], targets)}, but it may be {ends}."
        return Check("inconclusive", reason, _RUN_THERE if estimated else _TIME_LONGER, unmeasured=estimated)
    return _unmeasured(_ESTIMATED, "") if estimated else PASS


def latency(
    study: Study, candidate: Candidate, traffic: Traffic, tests: list[LoadTestResult], gap: Gap | None
) -> Check | None:
    """Timings of shorter requests than the workload's can fail it, and those of longer ones can pass it."""
    if not (targets := study.slo.targets_ms):
        return None
    if candidate.offer.by_the_token and candidate.measured_here:
        check = _timed_latency(candidate, targets, tests)
    else:
        check = _simulated_latency(candidate, traffic, targets)
    if not gap or check.verdict == ("fail" if gap.longer else "pass"):
        return check
    unopposed = check.verdict == "pass" or check.unmeasured
    return Check("inconclusive", gap.reason, retime(candidate), unmeasured=unopposed)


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
            reason = f"{_missed(miss, targets)}, which the simulation did not foresee."
            return Check(
                "inconclusive", reason, "Time it again on an idle machine, or with a lower max_utilization."
            )
    return None


def availability(study: Study, candidate: Candidate, traffic: Traffic) -> Check | None:
    """Capacity after a failure is bought by adding a machine, so only recovery can fail."""
    offer, wanted = candidate.offer, study.availability
    if offer.spot and not traffic.bulk:
        return Check("fail", "A spot machine can be taken away at any time, so it serves only bulk jobs.")
    if not (wanted.recovery_s or wanted.after_failure):
        return None
    if offer.by_the_token:
        return _unmeasured("A hosted API's availability has not been measured.", "Read its service terms.")
    if not wanted.recovery_s:
        return PASS
    value, low, high = candidate.recovery_s
    if np.isnan(value) and candidate.measured_here and candidate.build and candidate.build.drilled:
        reason = "It gave no answer between its crash and the end of the failover drill."
        return Check("inconclusive", reason, "Read its log under logs/, and run the drill again.")
    if np.isnan(value):
        return _unmeasured("Its cold start has not been measured.", "Give its 'cold_start'.")
    reason = (
        f"It takes {show_duration(value)} to recover, against a target of {show_duration(wanted.recovery_s)}"
    )
    if np.fmin(low, value) > wanted.recovery_s:
        return Check("fail", f"{reason}.", "", value / wanted.recovery_s)
    if np.fmax(high, value) > wanted.recovery_s:
        return Check("inconclusive", f"{reason}: too close to tell.", _TIME_LONGER)
    return PASS


def capacity(
    candidate: Candidate, traffic: Traffic, sized: bool, gap: Gap | None, overload: LoadTestResult | None
) -> Check | None:
    """Not a gate of the study, and never assumed: a fleet of unknown or estimated size is not recommended."""
    build, offer = candidate.build, candidate.offer
    if build and (build.broken or (build.error and candidate.measured_here)):
        return Check("inconclusive", build.did_not_run, _MEND)
    if candidate.evidence is None:
        cure = _TIME_IT if candidate.measured_here else "Measure it, or give the offer a 'capacity'."
        return Check("inconclusive", candidate.no_service, cure)
    if candidate.evidence == "estimated":
        return Check("inconclusive", _ESTIMATED, "Measure it there.")
    if traffic.bulk and (start_s := candidate.cold_start_s.value) >= traffic.bulk.deadline_s:
        reason = f"It takes {show_duration(start_s)} to start, which leaves no time before the deadline."
        return Check("fail", reason, "", start_s / traffic.bulk.deadline_s)
    if not (sized or offer.by_the_token):
        return Check("inconclusive", "Too few requests fit its context to size it.", "Shorten the requests.")
    if candidate.evidence == "simulated" and candidate.mismatch and candidate.mismatch.cure:
        return Check("inconclusive", *candidate.mismatch)
    if candidate.evidence == "simulated" and gap:
        return Check("inconclusive", gap.reason, retime(candidate))
    if overload:
        left = f"{overload.unfinished:,} of {len(overload.requests):,} real requests"
        reason = f"At {show_rate(overload.offered_rps)}, it left {left} unanswered."
        lower = "" if offer.by_the_token else ", or with a lower max_utilization"
        return Check("inconclusive", reason, f"Time it again, with a larger speed.budget{lower}.")
    return None


def self_hosted(study: Study, candidate: Candidate) -> Check | None:
    if study.self_hosted_only and candidate.offer.by_the_token:
        return Check("fail", "It is a hosted API, and the study is self_hosted_only.")
    return None
