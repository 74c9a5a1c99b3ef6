"""The cost stage's time and memory on large inputs, with step costs made up to resemble a small model's.

python -m benchmarks.cost [--requests 3000000] [--days 7] [--offers 10] [--tight]

For a long price list and a month's log: python -m benchmarks.cost --offers 200 --days 30
"""

import argparse
import resource
import sys
import tempfile
import time
from itertools import cycle, islice

import numpy as np
import pandas as pd

from evalkit.stages import cost
from evalkit.stages.cost.capacity.engines import Engine, RequestStream
from evalkit.stages.cost.capacity.gpus import GPUS
from tests.cost.runs import study_of, write_run

VARIANTS = {"f16": 1.6, "q8_0": 1.0, "q4_k_m": 0.9, "q4_0": 0.7}
DECLARED = {"variant": "q8_0", "price": "0.6/hour", "capacity": "20/s"}
OFFERS = [
    *("c7i.large", "c7i.xlarge", "lightsail/16gb", "g4dn.xlarge", "g6.xlarge", "g6e.xlarge", "p5.4xlarge"),
    DECLARED | {"name": "declared"},
    DECLARED | {"name": "sleeping", "scale_to_zero": {"idle": "5min"}, "cold_start": "20s"},
    "openai/gpt-4o-mini",
]
SLO = {"ttft_p95": "4s", "latency_p95": "12s"}
TIGHT_SLO = {"ttft_p95": "300ms", "latency_p95": "1s"}
VCPUS = (2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192)


def offers(count: int) -> list[object]:
    """OFFERS, and then a made-up price list: of ten rows, five are CPUs and two GPUs. No two prices are alike."""
    rng, vcpus, gpus = np.random.default_rng(2), cycle(VCPUS), cycle(GPUS)

    def row(kind: str) -> dict[str, object]:
        dearer = rng.uniform(0.8, 2)
        if kind == "cpu":
            cores = next(vcpus)
            ram_gib = cores * rng.choice([2, 4, 8])
            return {"vcpus": cores, "ram": f"{ram_gib}GiB", "price": f"{0.04 * cores * dearer:.4f}/hour"}
        if kind == "gpu":
            return {"gpu": next(gpus), "gpus": int(rng.choice([1, 4, 8])), "price": f"{2 * dearer:.4f}/hour"}
        if kind == "hosted":
            prices = {"input_price": f"{dearer:.4f}/Mtok", "output_price": f"{4 * dearer:.4f}/Mtok"}
            return prices | {"assume": ["quality", "latency"]}
        own = {
            "price": f"{dearer:.4f}/hour",
            "capacity": f"{rng.uniform(5, 50):.1f}/s",
            "assume": ["latency"],
        }
        sleeps = {"scale_to_zero": {"idle": "5min"}, "cold_start": f"{20 * dearer:.0f}s"}
        return DECLARED | own | (sleeps if kind == "sleeping" else {})

    kinds = cycle(["cpu"] * 5 + ["gpu"] * 2 + ["hosted", "declared", "sleeping"])
    more = islice(kinds, max(count - len(OFFERS), 0))
    return [*OFFERS[:count], *({"name": f"{kind}-{place}", **row(kind)} for place, kind in enumerate(more))]


def traffic(count: int, days: int) -> pd.DataFrame:
    """Days four times as busy as nights, and chat-like sizes."""
    rng = np.random.default_rng(0)
    minutes = np.arange(days * 1440)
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


def main(requests: int, days: int, offer_count: int, tight: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run, log = write_run(folder, VARIANTS), traffic(requests, days)
        run.write_records("traffic", log)
        slo = TIGHT_SLO if tight else SLO
        study = study_of(
            VARIANTS, workload={"log": "log.csv"}, slo=slo, offers=offers(offer_count), growth=["0%", "40%"]
        )
        log = log[:1_000_000].copy()
        seconds = simulation_s(cost.read_builds(study, run)[1].service.likely, log)
        print(f"one simulation of {len(log):,} requests: {seconds:.1f} s")

        del log
        started, started_cpu_s = time.perf_counter(), time.process_time()
        stage = cost.Costing(study, run)
        stage.price()  # all that `save` needs before it writes the decision
        first_s, first_cpu_s = time.perf_counter() - started, time.process_time() - started_cpu_s
        decision = stage.save()
        table, summary = decision.table, decision.summary
        seconds, cpu_s = time.perf_counter() - started, time.process_time() - started_cpu_s
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(f"the stage on {requests:,} requests in {days} days, 4 variants and {offer_count} offers:")
    print(f"  the decision among {len(table)} candidates after {first_s:.0f} s ({first_cpu_s:.0f} s of CPU)")
    print(
        f"  all tables after {seconds:.0f} s ({cpu_s:.0f} s of CPU), {peak_bytes / 1e9:.2f} GB at this script's peak"
    )
    print(f"  {summary['reason']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=3_000_000)
    parser.add_argument("--days", type=int, default=7)
    parser.add_argument("--offers", type=int, default=10)
    parser.add_argument(
        "--tight", action="store_true", help="many candidates then fail, and each gets advice"
    )
    given = parser.parse_args()
    main(given.requests, given.days, given.offers, given.tight)
