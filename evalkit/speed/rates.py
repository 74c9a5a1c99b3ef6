"""Rates of one trial."""

import math
from collections.abc import Sequence

from evalkit.runtimes.protocols import Trial


def capacity_rps(trial: Trial) -> float:
    return sum(timing.status == "ok" for timing in trial.timings) / max(trial.duration_s, 1e-9)


def none_ended(trial: Trial) -> bool:
    return all(timing.status == "unfinished" for timing in trial.timings)


def closed_rps(trial: Trial) -> float:
    """Where the time budget cut a closed loop off, the work since its last answer has nothing to show."""
    if none_ended(trial):
        return math.nan
    ends_s = [timing.arrival_s + timing.latency_ms / 1e3 for timing in trial.timings if timing.status == "ok"]
    if ends_s and any(timing.status == "unfinished" for timing in trial.timings):
        return len(ends_s) / max(ends_s)
    return capacity_rps(trial)


def token_rates(steps: Sequence[dict[str, float]]) -> tuple[float, float]:
    """Prefill and decode tokens a second, each over the steps that did nothing else."""
    rates = []
    for own, other in (("prefill_tokens", "decode_seqs"), ("decode_seqs", "prefill_tokens")):
        pure = [step for step in steps if step[own] and not step[other]]
        rates.append(
            sum(step[own] for step in pure) / sum(step["duration_s"] for step in pure) if pure else math.nan
        )
    return rates[0], rates[1]
