"""What can be measured only of a server that evalkit starts: its start, a crash, and the cost of HTTP."""

import math
from collections.abc import Iterator

import numpy as np

from evalkit.core.stats.interval import Interval, student_t
from evalkit.runtimes.endpoint.launch import Launched, failover_drill
from evalkit.runtimes.protocols import Request
from evalkit.runtimes.targets import Remote
from evalkit.stages.speed import tables, telemetry
from evalkit.stages.speed.load_profile import Prompts
from evalkit.stages.speed.measurement import Ending, Measurement, Plan, RoundState

_DRILL_LOAD = 0.5  # of the server's capacity
_KILL_AT_S = 2.0


def start_figures(server: Launched, ending: Ending) -> dict[str, float]:
    return {
        "load_s": server.ready_s,
        "cold_start_s": server.ready_s + ending.figures["first_request_s"],
        "peak_memory_bytes": telemetry.peak_memory_bytes(server.pid) if server.pid else math.nan,
    }


def drill(server: Launched, target: Remote, plan: Plan, state: RoundState) -> dict[str, float]:
    """Kill the server under an even load, and start it again."""
    if not (capacity_rps := max(state.capacities_rps)):
        return {}
    limit_s = _KILL_AT_S + 3 * server.ready_s + 8 / capacity_rps + 2
    gap_s = max(1 / (_DRILL_LOAD * capacity_rps), limit_s / plan.max_requests)
    tokens, outputs = map(int, np.median(plan.profile.population, axis=0))
    prompts = Prompts(lambda _: 0, cached_elsewhere=True)
    requests = [
        Request(prompts.synthetic(tokens), tokens, outputs, at) for at in np.arange(0, limit_s, gap_s)
    ]
    with target.load() as endpoint:
        outcome = failover_drill(server, endpoint, requests, kill_at_s=_KILL_AT_S, limit_s=limit_s)
    return {"recovery_s": outcome.recovery_s, "requests_lost": outcome.requests_lost}


def http_overhead(served: Measurement, inside: Measurement) -> Iterator[tables.Row]:
    """One request's mean latency through the server, less that in-process. Both were sent the same sizes."""
    rounds, lengths = [], set()
    for pair in zip(served.rounds, inside.rounds, strict=False):
        singles = [
            next(result.trial.timings for result in results if result.scenario == "single")
            for results in pair
        ]
        both = [(a, b) for a, b in zip(*singles, strict=False) if a.status == b.status == "ok"]
        lengths |= {a.output_tokens - b.output_tokens for a, b in both}
        if both:
            rounds.append([a.latency_ms - b.latency_ms for a, b in both])
    if lengths == {0}:
        # Rounds are the repeats where there are enough, since requests within one share its noise.
        added_ms = np.array([np.mean(each) for each in rounds]) if len(rounds) > 2 else np.concatenate(rounds)
        mean, count = float(added_ms.mean()), len(added_ms)
        reach = student_t(count - 1) * added_ms.std(ddof=1) / math.sqrt(count) if count > 1 else math.nan
        yield tables.row(
            "http_overhead_ms", Interval(mean, mean - reach, mean + reach), count, scenario="single"
        )
