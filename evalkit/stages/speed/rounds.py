"""A worker's task: one round of one variant's scenarios, within a share of its time budget."""

import math
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from evalkit.runtimes.protocols import Timing, Trial
from evalkit.stages.speed import sweeps, telemetry
from evalkit.stages.speed.bench import Bench
from evalkit.stages.speed.load_profile import Stretch
from evalkit.stages.speed.measurement import MOST_ROUNDS, Course, Ending, Plan, Result
from evalkit.stages.speed.rates import capacity_rps, none_ended

if TYPE_CHECKING:
    from evalkit.runtimes.targets import Target

LOAD_TEST_SHARE = 0.4  # of the measuring time; the last round spends it on `expected` and `peak`


def measure(target: "Target", plan: Plan, course: Course, spawned_at: float) -> Iterator[Result | Ending]:
    """`spawned_at` is the wall clock when the process, or the server, was started."""
    bench = Bench(target, plan, course, spawned_at)
    bench.warm_up()
    if course.round == 0:
        overhead_s = time.time() - spawned_at
        course.rounds = int(np.clip(0.4 * course.left_s // overhead_s, 1, MOST_ROUNDS))
        bench.choose_answers()
    remaining = course.rounds - course.round
    spare_s = bench.left_s() - (remaining - 1) * (time.time() - spawned_at)
    # Every round gets the same share, and the load tests theirs on top.
    load_share = LOAD_TEST_SHARE if plan.profile.rates_rps else 0.0
    each = (1 - load_share) / course.rounds
    seconds = max(spare_s, 0.1) * each / (each * remaining + load_share)
    sweeping = plan.sweeps and not plan.metered
    if sweeping and bench.local and course.round == 0 and len(plan.thread_counts) > 1:
        started = time.time()
        yield from sweeps.thread_sweep(bench, 0.3 * seconds)
        seconds = max(seconds - (time.time() - started), seconds / 2)
    course.threads = bench.threads
    share = 0.6 if sweeping else 1.0
    single = bench.closed("single", 1, (1.0 if plan.metered else 0.45) * share * seconds)
    yield single
    course.capacities_rps.append(capacity_rps(single.trial))
    course.hopeless = _missed_target(bench, single.trial)
    if bench.local:
        yield from sweeps.probes(bench, single.trial)
    yield from sweeps.length_probes(bench, single.trial)
    if not plan.metered:
        bulk = bench.closed("bulk", plan.engine.slots, 0 if course.hopeless else 0.4 * share * seconds)
        course.capacities_rps[-1] = max(capacity_rps(bulk.trial), course.capacities_rps[-1])
        yield bulk
    # An encoder's sweep goes on to larger batches than it is served with, and their memory is never given back.
    peaks = _peaks(bench) if sweeping and bench.local and bench.encodes else {}
    if course.hopeless:
        course.rounds, course.given_up_under = course.round + 1, plan.targets
    else:
        if sweeping:
            yield from sweeps.concurrency_sweep(bench, single.trial, 0.4 * seconds)
        if remaining == 1:
            yield from _load_tests(bench)
            course.tested_load = plan.load
    course.round += 1
    facts = bench.model.facts() if bench.local else {"notes": bench.model.notes}
    if bench.local:
        facts |= {"policy": bench.server.stepper.policy, "step_tokens": bench.server.settings.step_tokens}  # type: ignore[attr-defined]
        bench.figures |= peaks or _peaks(bench)
    yield Ending(course, bench.figures, facts)


def _peaks(bench: Bench) -> dict[str, float]:
    on_gpu = {"peak_gpu_memory_bytes": telemetry.gpu_memory_bytes()} if bench.gpu else {}
    return {"peak_memory_bytes": telemetry.peak_memory_bytes(os.getpid()), **on_gpu}


def _missed_target(bench: Bench, single: Trial) -> str:
    for (measure, percentile), target_ms in bench.plan.targets_ms.items():
        name = "latency_ms" if bench.encodes and measure == "ttft_ms" else measure
        served = [timing for timing in single.timings if timing.status == "ok"]
        values = [getattr(timing, name) for timing in served]
        usual = any(
            _share_as_long(bench.plan.profile.population, one) > 1 - percentile / 100 for one in served
        )
        enough = len(served) >= 6 or not bench.plan.metered  # a hosted API is judged on these requests alone
        if usual and enough and min(values) > 1.2 * target_ms:  # by more than noise
            what = f"{measure.removesuffix('_ms')}_p{percentile}"
            took = f"one request on an idle replica took {min(values):,.0f} ms"
            return f"{what} is to be {target_ms:,.0f} ms, and {took}"
    return ""


def _share_as_long(sizes: np.ndarray, timing: Timing) -> float:
    """Of the workload. A rare long request may miss a percentile's target. Servers count a few more tokens."""
    return float((1.1 * sizes + 8 >= (timing.input_tokens, timing.output_tokens)).all(axis=1).mean())


def _load_tests(bench: Bench) -> Iterator[Result]:
    plan, profile, course = bench.plan, bench.plan.profile, bench.course
    capacity = course.capacity_rps
    if not capacity:
        return
    if profile.rates_rps and not plan.metered:
        course.replicas = math.ceil(profile.rates_rps["peak"] / (capacity * plan.max_utilization))
    for index, (scenario, rate) in enumerate(profile.rates_rps.items()):
        seconds = bench.left_s() / (len(profile.rates_rps) - index)
        grace_s = min(0.5 * seconds, max(0.1 * seconds, 3 / capacity))
        most = plan.max_requests if plan.metered else bench.most(seconds)
        arrivals = profile.arrivals(scenario, course.replicas, most, bench.random)
        if isinstance(arrivals, Stretch):
            requests = bench.of_rows(arrivals.rows, arrivals.time_s)
        else:
            requests = bench.drawn(len(arrivals), arrivals)
        # The time for stragglers is mostly not needed, so they may also take some of the next trial's.
        result = bench.trial(
            scenario, requests, None, seconds - grace_s, 2 * grace_s, offered_rps=rate / course.replicas
        )
        # A test that the budget ended before a full batch could have been answered shows no overload.
        if not none_ended(result.trial) or result.trial.duration_s > 2 * plan.engine.slots / capacity:
            yield result
