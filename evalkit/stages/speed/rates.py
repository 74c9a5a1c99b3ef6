"""Rates of one trial."""

import math
from collections.abc import Sequence

import numpy as np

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


def steady_rps(trial: Trial) -> float:
    """A closed loop's rate while every client still had a request, for requests of one size.

    The last wave seldom fills the server, which would lower the rate of a short trial by up to half. Requests
    that are under way at that moment count with the share of their time that they have had.
    """
    served = [timing for timing in trial.timings if timing.status == "ok"]
    last_sent_s = max((timing.arrival_s for timing in trial.timings), default=0)
    ends_s = np.array([timing.arrival_s + timing.latency_ms / 1e3 for timing in served])
    if len(served) < len(trial.timings) or not (ends_s > last_sent_s).any():
        return closed_rps(trial)
    until_s, quickest = ends_s[ends_s > last_sent_s].min(), min(served, key=lambda timing: timing.latency_ms)
    waits_s = [
        max(np.fmin(t.ttft_ms, t.latency_ms) - np.fmin(quickest.ttft_ms, quickest.latency_ms), 0)
        for t in served
    ]
    starts_s = np.array([timing.arrival_s for timing in served]) + np.array(waits_s) / 1e3
    return float(np.clip((until_s - starts_s) / (ends_s - starts_s), 0, 1).sum() / until_s)


def token_rates(steps: Sequence[dict[str, float]]) -> tuple[float, float]:
    """Prefill and decode tokens a second, each over the steps that did nothing else."""
    rates = []
    for own, other in (("prefill_tokens", "decode_seqs"), ("decode_seqs", "prefill_tokens")):
        pure = [step for step in steps if step[own] and not step[other]]
        rates.append(
            sum(step[own] for step in pure) / sum(step["duration_s"] for step in pure) if pure else math.nan
        )
    return rates[0], rates[1]
