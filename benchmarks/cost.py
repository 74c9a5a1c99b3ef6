"""The cost stage's time and memory on large inputs, with step costs made up to resemble a small model's.

python -m benchmarks.cost [--requests 3000000]
"""

import argparse
import resource
import sys
import tempfile
import time

import numpy as np
import pandas as pd

from evalkit.stages import cost
from evalkit.stages.cost.capacity.engines import Engine, RequestStream
from tests.cost.runs import study_of, write_run

VARIANTS = {"f16": 1.6, "q8_0": 1.0, "q4_k_m": 0.9, "q4_0": 0.7}
DECLARED = {"variant": "q8_0", "price": "0.6/hour", "capacity": "20/s"}
OFFERS = [
    *("c7i.large", "c7i.xlarge", "lightsail/16gb", "g4dn.xlarge", "g6.xlarge", "g6e.xlarge", "p5.4xlarge"),
    DECLARED | {"name": "declared"},
    DECLARED | {"name": "sleeping", "scale_to_zero": {"idle": "5min"}, "cold_start": "20s"},
    "openai/gpt-4o-mini",
]


def week_of_traffic(count: int) -> pd.DataFrame:
    """Days four times as busy as nights, and chat-like sizes."""
    rng = np.random.default_rng(0)
    minutes = np.arange(7 * 1440)
    busy = (1 + 0.6 * np.sin(2 * np.pi * minutes / 1440)) * rng.gamma(30, size=len(minutes))
    time_s = np.sort(60.0 * (rng.choice(minutes, count, p=busy / busy.sum()) + rng.random(count)))
    inputs, outputs = (np.ceil(rng.lognormal(np.log(median), 0.7, count)) for median in (200, 100))
    return pd.DataFrame({"time_s": time_s - time_s[0], "input_tokens": inputs, "output_tokens": outputs})


def simulation_s(engine: Engine, log: pd.DataFrame) -> float:
    """One replica at 70% load, once numba has compiled it."""
    sizes = (log[name].to_numpy(np.int64, copy=True) for name in ("input_tokens", "output_tokens"))
    stream = RequestStream(np.zeros(len(log)), *sizes, np.ones(len(log), bool))
    capacity_rps = 1000 / engine.replay(stream.where(np.arange(len(log)) < 1000))[1].max()
    arrival_s = np.cumsum(np.random.default_rng(1).exponential(1 / (0.7 * capacity_rps), len(log)))
    started = time.perf_counter()
    engine.replay(stream._replace(arrival_s=arrival_s))
    return time.perf_counter() - started


def main(requests: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run, log = write_run(folder, VARIANTS), week_of_traffic(requests)
        run.write_records("traffic", log)
        slo = {"ttft_p95": "4s", "latency_p95": "12s"}
        study = study_of(VARIANTS, workload={"log": "week.csv"}, slo=slo, offers=OFFERS, growth=["0%", "40%"])
        log = log[:1_000_000].copy()
        seconds = simulation_s(cost.read_builds(study, run)[1].service.likely, log)
        print(f"one simulation of {len(log):,} requests: {seconds:.1f} s")

        del log
        started = time.perf_counter()
        decision = cost.run_stage(study, run)
        table, summary = decision.table, decision.summary
        seconds = time.perf_counter() - started
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(f"the stage on {requests:,} requests, 4 variants and 10 offers ({len(table)} candidates):")
    print(f"  {seconds:.0f} s, {peak_bytes / 1e9:.2f} GB at this script's peak")
    print(f"  {summary['reason']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=3_000_000)
    main(parser.parse_args().requests)
