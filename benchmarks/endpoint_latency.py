"""Predicted against true p95 latency, on mock servers whose timings are known and whose answers vary in length.

    python benchmarks/endpoint_latency.py [--seeds 10] [--budget 20s]

The truth is the same log through a first-come, first-served queue with the mock's own delays.
"""

import argparse
import heapq
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.mock_server import MockServer
from tests.steps import take

LOG_S = 280  # under five minutes, so that the whole log is also its busiest period
TARGET = 0.15


class Case(NamedTuple):
    slots: int
    ttft_ms: float
    tpot_ms: float
    long_share: float
    long_tokens: int
    rate_rps: float


CASES = [Case(4, 100, 20, 0.1, 150, 2.5), Case(3, 200, 10, 0.3, 120, 4.0)]


def true_p95_s(case: Case, log: pd.DataFrame, replicas: int) -> float:
    free_s, latencies_s = [[0.0] * case.slots for _ in range(replicas)], []
    for turn, (arrival_s, tokens) in enumerate(zip(log["time_s"], log["output_tokens"], strict=True)):
        slots = free_s[turn % replicas]
        done_s = max(heapq.heappop(slots), arrival_s) + (case.ttft_ms + case.tpot_ms * (tokens - 1)) / 1e3
        heapq.heappush(slots, done_s)
        latencies_s.append(done_s - arrival_s)
    return float(np.percentile(latencies_s, 95, method="inverted_cdf"))


def trial(case: Case, seed: int, budget: str, folder: Path) -> float:
    rng, count = np.random.default_rng(seed), int(case.rate_rps * LOG_S)
    outputs = np.where(rng.random(count) < case.long_share, case.long_tokens, 8)
    log = pd.DataFrame(
        {"time_s": np.sort(rng.uniform(0, LOG_S, count)), "input_tokens": 40, "output_tokens": outputs}
    )
    log.to_csv(folder / "log.csv", index=False)
    with MockServer(slots=case.slots, ttft_ms=case.ttft_ms, tpot_ms=case.tpot_ms) as mock:
        study = {
            "variants": [{"endpoint": mock.url}],
            "workload": {"log": str(folder / "log.csv")},
            "seed": seed,
        }
        run = take(
            folder / "run", "speed cost", **study, speed={"budget": budget}, slo={"latency_p95": "30s"}
        )
    (row,) = run.table("cost").itertuples()
    truth_s = true_p95_s(case, log, int(row.replicas))
    error = row.latency_ms_p95 / 1e3 / truth_s - 1
    print(
        f"  seed {seed}: {row.verdict}, {row.replicas} replicas, true p95 {truth_s:.2f} s, predicted {error:+.1%}"
    )
    return float(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--budget", default="20s")
    options = parser.parse_args()
    for case in CASES:
        print(case)
        errors = []
        for seed in range(options.seeds):
            with tempfile.TemporaryDirectory() as folder:
                errors.append(abs(trial(case, seed, options.budget, Path(folder))))
        print(f"  median error {np.median(errors):.1%}, largest {max(errors):.1%} (target {TARGET:.0%})")


if __name__ == "__main__":
    main()
