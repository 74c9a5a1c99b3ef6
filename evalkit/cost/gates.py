"""The gates. Each gives None where it does not apply."""

from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from evalkit.cost.candidates import Candidate
from evalkit.cost.engines import Percentiles
from evalkit.cost.sizing import SIMULATED_REQUESTS, idle_latency, misses
from evalkit.cost.traffic import Traffic
from evalkit.study import Study
from evalkit.units import show_bytes, show_duration

Verdict = Literal["pass", "fail", "inconclusive"]

_ESTIMATED = "Its speed is only estimated."
_AS_ENDPOINT = "Measure it as an endpoint variant."
_RUN_THERE = "Run the study there."
_TIME_IT = "Run the speed stage."
_MEND = "Mend that and run it again."
_WORDS = {"ttft_ms": "time to first token", "tpot_ms": "time per token", "latency_ms": "latency"}


class Check(NamedTuple):
    verdict: Verdict
    reason: str = ""
    cure: str = ""  # what would settle an inconclusive gate, or what to relax for a failed one
    miss: float = np.inf  # of a failed gate: the figure over its limit
    unmeasured: bool = False  # so `assume` is a fair way to settle it
    assumed: bool = False


PASS = Check("pass")


def _unmeasured(reason: str, cure: str) -> Check:
    return Check("inconclusive", reason, cure, unmeasured=True)


def quality(study: Study, candidate: Candidate, verdicts: pd.DataFrame) -> Check | None:
    """A failure follows its variant everywhere. A pass belongs to the build and machine that earned it."""
    if not (study.model or study.variants):
        return None
    if not (build := candidate.build):
        return _unmeasured("The quality of its model has not been measured.", _AS_ENDPOINT)
    name = build.variant.name
    rows = verdicts[verdicts["variant"] == name].reindex(columns=verdicts.columns.union(["reason"]))
    if candidate.measured_here and (rows["machine"] == build.machine).any():
        rows = rows[rows["machine"] == build.machine]
    asked = {
        (gate.set, gate.metric) for gate in study.gates if name != study.reference or gate.within is None
    }
    if name == study.reference:
        if not asked:
            return PASS
        rows = (
            rows[[key in asked for key in zip(rows["set"], rows["metric"], strict=True)]]
            if len(rows)
            else rows
        )

    def told(row: pd.Series) -> str:
        return (
            row["reason"]
            if isinstance(row["reason"], str)
            else f"{row['metric']} on {row['set']}: {row['verdict']}."
        )

    if len(failed := rows[rows["verdict"] == "fail"]):
        row = failed.iloc[0]
        return Check("fail", told(row), f"Relax the gate on {row['metric']} for {row['set']}.")
    if build.error and candidate.measured_here:
        return Check("inconclusive", candidate.no_service, _MEND)
    if len(unsettled := rows[rows["verdict"] != "pass"]):
        row = unsettled.iloc[0]
        more = f"about {row['items_needed']:,.0f} more items" if row["items_needed"] > 1 else "more items"
        return Check("inconclusive", told(row), f"Score it on {more} of {row['set']}.")
    if rows.empty or asked - set(zip(rows["set"], rows["metric"], strict=True)):
        return Check(
            "inconclusive", f"The quality of {name} has not been measured.", "Run the quality stage."
        )
    if not candidate.measured_here or build.machine not in set(rows["machine"]):
        reason = f"{name} passed on {rows['machine'].iloc[0]}, but was not scored on {candidate.offer.name}."
        return _unmeasured(reason, _RUN_THERE)
    return PASS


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
        return Check("inconclusive", f"{needs} by estimate, and has {available}.")
    cure = f"Use a machine with {show_bytes(fit.needed_bytes)}"
    cure += f", or set speed.slots to {fit.most_slots}." if fit.most_slots else "."
    if candidate.context.generates and fit.context > 256 and fit.most_context >= 256:
        cure += " A lower speed.context needs less too, and rejects the longest requests."
    return Check("fail", f"{needs}, and has {available}.", cure, fit.needed_bytes / fit.available_bytes)


def _against(key: tuple[str, int], figure_ms: float, targets: Percentiles) -> str:
    figure, target = show_duration(figure_ms / 1000), show_duration(targets[key] / 1000)
    return f"p{key[1]} {_WORDS[key[0]]} is {figure}, against a target of {target}"


def too_slow(when: str, found: Percentiles, targets: Percentiles) -> Check | None:
    """A failure for the figure that is furthest over its target, if any is."""
    for key, figure_ms in misses(found, targets).items():
        cure = f"Raise slo.{key[0].removesuffix('_ms')}_p{key[1]} to over {show_duration(figure_ms / 1000)}."
        return Check("fail", f"{when}, {_against(key, figure_ms, targets)}.", cure, figure_ms / targets[key])
    return None


def _timed_latency(candidate: Candidate, targets: Percentiles) -> Check:
    timed = candidate.timed_ms
    if misses({key: figure.low for key, figure in timed.items()}, targets):
        return too_slow("As measured", {key: figure.value for key, figure in timed.items()}, targets) or PASS
    for key, target in targets.items():
        if key[0] == "tpot_ms" and not candidate.context.generates:
            continue
        if key not in timed or not timed[key].high <= target:
            reason = f"Too few requests were timed for p{key[1]} {_WORDS[key[0]]}."
            if key in timed:
                reason = f"Its {_against(key, timed[key].value, targets)}: too close to tell."
            return Check("inconclusive", reason, "Time more requests, with a larger speed.budget.")
    return PASS


def latency(study: Study, candidate: Candidate, traffic: Traffic) -> Check | None:
    """Replicas can remove all queueing, so the question is whether an idle one is fast enough."""
    if not (targets := study.slo.targets_ms):
        return None
    if candidate.offer.by_the_token and candidate.measured_here:
        return _timed_latency(candidate, targets)
    if not (service := candidate.service):
        reason = "Its latency has not been measured." if candidate.evidence else candidate.no_service
        if candidate.measured_here:
            return Check(
                "inconclusive", reason, _MEND if candidate.build and candidate.build.error else _TIME_IT
            )
        return _unmeasured(reason, _RUN_THERE if candidate.build else _AS_ENDPOINT)
    size = SIMULATED_REQUESTS[service.evidence]
    likely, slow, fast = (idle_latency(engine, traffic, size) for engine in service.engines)
    if misses(fast, targets):
        when = "Even on an idle replica" + (", by estimate" if service.evidence == "estimated" else "")
        return too_slow(when, likely, targets) or too_slow(when, fast, targets)
    for key in misses(slow, targets):
        ends = " to ".join(show_duration(end[key] / 1000) for end in (fast, slow))
        reason = f"On an idle replica, {_against(key, likely[key], targets)}, but it may be {ends}."
        return Check("inconclusive", reason, "Time it for longer, with a larger speed.budget.")
    return PASS if service.evidence == "simulated" else Check("inconclusive", _ESTIMATED)


def availability(study: Study, candidate: Candidate, traffic: Traffic) -> Check | None:
    """Capacity after a failure is bought by adding a machine, so only recovery can fail."""
    offer, wanted = candidate.offer, study.availability
    if offer.spot and not traffic.bulk:
        reason = "A spot machine can be taken away at any time, so it serves only bulk jobs."
        return Check("fail", reason, f"Remove 'spot' from {offer.name}.")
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
        cure = f"Raise availability.recovery to over {show_duration(value)}."
        return Check("fail", f"{reason}.", cure, value / wanted.recovery_s)
    if np.fmax(high, value) > wanted.recovery_s:
        return Check(
            "inconclusive", f"{reason}: too close to tell.", "Time it again, with a larger speed.budget."
        )
    return PASS


def capacity(candidate: Candidate, traffic: Traffic, sized: bool) -> Check | None:
    """Not a gate of the study, and never assumed: a fleet of unknown or estimated size is not recommended."""
    served = traffic.lengths.served(candidate.context)
    if not served.share:
        reason = f"No request fits its context of {candidate.context.tokens:,} tokens."
        return Check("fail", reason, "Shorten the requests, or use a model with a longer context.")
    if not candidate.success_share:
        return Check("fail", "Every timed request to it failed.", "Mend the endpoint and run it again.")
    if candidate.measured_here and candidate.build and candidate.build.error:
        return Check("inconclusive", candidate.no_service, _MEND)
    if candidate.evidence is None:
        return Check(
            "inconclusive",
            candidate.no_service,
            _TIME_IT if candidate.measured_here else "Measure it, or give the offer a 'capacity'.",
        )
    if candidate.evidence == "estimated":
        return Check("inconclusive", _ESTIMATED, "Measure it there.")
    if traffic.bulk and (start_s := candidate.cold_start_s.value) >= traffic.bulk.deadline_s:
        reason = f"It takes {show_duration(start_s)} to start, which leaves no time before the deadline."
        return Check("fail", reason, "Move the deadline.", start_s / traffic.bulk.deadline_s)
    if not (sized or candidate.offer.by_the_token):
        return Check("inconclusive", "Too few requests fit its context to size it.", "Shorten the requests.")
    return None


def self_hosted(study: Study, candidate: Candidate) -> Check | None:
    if study.self_hosted_only and candidate.offer.by_the_token:
        return Check("fail", "It is a hosted API, and the study is self_hosted_only.", "Allow hosted APIs.")
    return None
