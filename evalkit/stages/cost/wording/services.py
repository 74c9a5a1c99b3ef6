"""The total of several services, and what stands in its way."""

import math

from evalkit.core.findings import Finding, wording
from evalkit.core.units import show_share
from evalkit.stages.cost.wording.gates import MEASURE_NAMES, Target, show_ms

UNTIMED = Finding("untimed", "Its latency has not been measured, and the chain's target rests on it.")
TOO_FEW_TIMED = Finding(
    "too_few_timed_for_chain", "Too few of its requests were timed for the chain's target."
)
COLD_START_UNKNOWN = Finding("chain_cold_start", "Requests wait for it to start, and it has no 'cold_start'.")
TOO_CLOSE = Finding(
    "chain_too_close",
    "At the slow end of the timings, even an idle chain misses the target. Time it for longer, or raise the target.",
)
NO_SENSIBLE_FLEETS = Finding(
    "no_sensible_fleets", "An idle chain only just meets the target, and no fleets of a sensible size do."
)
SHARING_IS_SIMULATED = Finding(
    "sharing_is_simulated",
    "Sharing a machine is simulated from each service's timings alone, and was not run. "
    "To rule it out, set share_machines: false.",
)


@wording
def total(services: int, cost: Finding, target: Target, time_ms: float, on_trust: list[str]) -> str:
    timed = (
        f", with a p{target[1]} {MEASURE_NAMES[target[0]]} of {show_ms(time_ms)} end to end"
        if math.isfinite(time_ms)
        else ""
    )
    trust = f" That takes {' and '.join(on_trust)} on trust." if on_trust else ""
    return f"The {f'{services} services cost' if services > 1 else 'service costs'} {cost}{timed}.{trust}"


@wording
def unpriced(names: list[str]) -> str:
    return f"an unknown sum, for want of a price for {' and '.join(names)}"


@wording
def likely_total(cost: Finding) -> str:
    return f"The likely cheapest plan costs {cost}, and is not known to pass."


@wording
def no_plan(settled: bool) -> str:
    return f"No plan {'passes' if settled else 'is known to pass'}."


@wording
def too_slow_alone(target: Target, time_ms: float, target_ms: float) -> str:
    return (
        f"Even with its quickest candidates idle, the chain's p{target[1]} {MEASURE_NAMES[target[0]]} is "
        f"{show_ms(time_ms)}, against a target of {show_ms(target_ms)}."
    )


@wording
def too_many_errors(share: float, limit: float) -> str:
    return (
        f"{show_share(share)} of requests fail somewhere in the chain, "
        f"and slo.error_rate allows {show_share(limit)}."
    )


@wording
def by_itself(candidate: str, replicas: float) -> str:
    fleet = f" with {replicas:,.0f} replica{'s' * (replicas > 1)}" if math.isfinite(replicas) else ""
    return f"Its own report, which knows nothing of the other services, recommends {candidate}{fleet}."


@wording
def latency_left_out(names: list[str], rest_ms: float) -> str:
    rest = f" Any target is held against the rest, whose p95 is {show_ms(rest_ms)}." if rest_ms > 0 else ""
    return f"The end-to-end latency is unknown, since that of {' and '.join(names)} was not measured.{rest}"
