"""Predicted against measured latency at 30%, 60% and 80% load, on real runs that the fit never saw.

    python -m benchmarks.latency_prediction RUN [--variant q4_0] [--seconds 240]

RUN is a finished run folder from this machine, whose model files are still in the cache; it is only read.
Each load is run twice on the same arrivals. Between these runs come short closed-loop rounds like the speed
stage's, and `error` is that of a fit to those alone. `stored_error` is that of RUN's own fit, so it also holds
any change in the machine's speed since then, which `drift` shows.
Exits with 1 if `error` at 30% or 60% load is over 15%.
"""

import argparse
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from evalkit.core import host, scheduler
from evalkit.run import Run
from evalkit.runtimes import worker
from evalkit.runtimes.engine import EngineSettings
from evalkit.runtimes.protocols import Request, Trial
from evalkit.runtimes.runtime import Build
from evalkit.runtimes.targets import target_of
from evalkit.stages import cost
from evalkit.stages.cost.capacity.engines import RequestStream, TimedSettings, latencies_ms
from evalkit.stages.cost.capacity.fitting import fit_steps
from evalkit.stages.cost.capacity.sizing import saturated_rps
from evalkit.stages.speed.load_profile import Prompts
from evalkit.stages.speed.scenarios import joining
from evalkit.study import stored_study

LOADS = (0.3, 0.6, 0.8)
_BUSY_SHARE = 0.72  # requests served in a second of these trials, over capacity; the engine skips long idling


def serve(
    build: Build, settings: TimedSettings, split: tuple[int, int], streams: list[RequestStream]
) -> Iterator[tuple[str, Trial]]:
    """A worker's task: the engine as the speed stage set it up. `split` is prefill and decode threads."""
    model = build.load(split[1])
    model.set_threads(*split)
    sizes = settings.slots, settings.context, settings.step_tokens
    engine = model.engine(EngineSettings(*sizes, settings.batch_wait_s))
    prompts = Prompts(lambda text: len(model.tokenize(text)), cached_elsewhere=False)
    slots = engine.settings.slots

    def trial(stream: RequestStream, count: int | None = None, concurrency: int | None = None) -> Trial:
        rows = list(zip(*(column.tolist() for column in stream[:3]), strict=True))[:count]
        requests = [
            Request(prompts.synthetic(inputs), inputs, outputs, at_s) for at_s, inputs, outputs in rows
        ]
        return engine.serve(requests, concurrency=concurrency, send_s=math.inf, limit_s=math.inf)

    def fitting_round() -> Iterator[tuple[str, Trial]]:
        staggered = [Request(prompts.synthetic(8), 8, 4 + 3 * index) for index in range(slots)]
        yield "single", (single := trial(streams[0], 6, 1))
        (arrivals_s, outputs), size = joining(single, slots), int(np.median(streams[0].input_tokens))
        mixed = [Request(prompts.synthetic(size), size, outputs, at_s) for at_s in arrivals_s]
        yield "probe", engine.serve(mixed, concurrency=None, send_s=math.inf, limit_s=math.inf)
        yield "probe", engine.serve(staggered, concurrency=slots, send_s=math.inf, limit_s=math.inf)
        yield "bulk", trial(streams[0], 2 * slots, slots)

    trial(streams[0], 2, 1)  # to warm up
    for stream in streams:
        yield from fitting_round()
        yield "held out", trial(stream)
    yield from fitting_round()


def fit_to(build: Any, timed: list[tuple[str, Trial]]) -> Any:
    def table(rows_of: Any) -> pd.DataFrame:
        place = {"threads": build.settings.threads, "round": 0}
        return pd.concat(
            pd.DataFrame(rows_of(trial)).assign(scenario=scenario, trial=number, **place)
            for number, (scenario, trial) in enumerate(timed)
        ).reset_index(drop=True)

    steps, requests = table(lambda trial: trial.steps), table(lambda trial: trial.timings)
    return fit_steps(build.settings, steps, requests, build.context, build.shape).likely


def main(run: Run, variant: str, seconds: float) -> bool:
    study = stored_study(run)
    builds = cost.read_builds(study, run)
    timed = {build.variant.name: build for build in builds if build.service and not build.variant.endpoint}
    if variant not in timed:
        sys.exit(f"{run.path} has no timed variant '{variant}'. Give --variant: {', '.join(timed)}.")
    build, traffic = timed[variant], cost.read_traffic(study, run, builds)
    engine, random = build.service.likely, np.random.default_rng(0)
    capacity_rps = saturated_rps(engine, traffic)
    count = max(3, round(_BUSY_SHARE * capacity_rps * seconds / (2 * len(LOADS))))
    streams = []
    for load in LOADS:
        arrival_s = np.cumsum(random.exponential(size=count))
        arrival_s *= count / (load * capacity_rps) / arrival_s[-1]
        stream = RequestStream(arrival_s, *traffic.lengths.draw(count), np.ones(count, bool))
        streams.append(engine.context.served(stream))

    task = {"build": target_of(build.variant, run), "settings": build.settings, "split": build.threads}
    with host.cpu_turn(alone=True):
        name = "benchmarks.latency_prediction:serve"
        results = list(worker.stream(name, threads=max(build.threads), streams=streams * 2, **task))
    trials = [trial for scenario, trial in results if scenario == "held out"]
    fresh = fit_to(build, [result for result in results if result[0] != "held out"])

    rows = []
    for place, (load, stream) in enumerate(zip(LOADS, streams, strict=True)):
        pair = trials[place :: len(LOADS)]
        steps = pd.DataFrame([step for trial in pair for step in trial.steps])
        drift = steps["duration_s"].sum() / engine.step_s(steps[list(scheduler.MAKE_UP)].to_numpy()).sum() - 1
        for percent in (50, 95):
            real = [np.percentile([timing.latency_ms for timing in trial.timings], percent) for trial in pair]
            predicted, stored = (
                np.percentile(latencies_ms(fit, stream)["latency_ms"], percent) for fit in (fresh, engine)
            )
            errors = np.array([predicted, stored]) / np.mean(real) - 1
            rows.append((load, f"p{percent}", predicted, *real, np.ptp(real) / np.mean(real), *errors, drift))
    shares = ["spread", "error", "stored_error", "drift"]
    table = pd.DataFrame(rows, columns=["load", "latency", "predicted_ms", "run_1_ms", "run_2_ms", *shares])
    formats = {"load": "{:.0%}"} | dict.fromkeys(shares, "{:+.1%}")
    print(f"Capacity by the fit between the runs: {saturated_rps(fresh, traffic):.2f} requests a second")
    print(f"{variant}: capacity {capacity_rps:.2f} requests a second, {count} requests a run")
    formatters = {column: text.format for column, text in formats.items()}
    print(table.to_string(index=False, formatters=formatters, float_format="{:.0f}".format))
    return bool((table.loc[table["load"] < 0.7, "error"].abs() <= 0.15).all())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Run)
    parser.add_argument("--variant", default="q4_0")
    parser.add_argument("--seconds", type=float, default=240, help="for all the real runs together")
    sys.exit(0 if main(**vars(parser.parse_args())) else 1)
