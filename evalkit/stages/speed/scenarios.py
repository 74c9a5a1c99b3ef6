"""A worker's task: one round of one variant's scenarios, within a share of its time budget.

The sweeps vary one setting each: threads, concurrency, batch size and batching wait.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from evalkit.core import scheduler
from evalkit.inputs.sizes import long_request
from evalkit.runtimes.engine import Engine
from evalkit.runtimes.protocols import Timing, Trial
from evalkit.runtimes.runtime import LoadedModel
from evalkit.stages.speed import telemetry
from evalkit.stages.speed.bench import Bench
from evalkit.stages.speed.load_profile import Stretch
from evalkit.stages.speed.measurement import (
    FULL_ROUNDS,
    MOST_ROUNDS,
    Ending,
    Plan,
    Result,
    RoundState,
    capacity_rps,
    none_ended,
    steady_rps,
    token_rates,
)

if TYPE_CHECKING:
    from evalkit.runtimes.targets import Target

LOAD_TEST_SHARE = 0.4  # of the measuring time; the last round spends it on `expected` and `peak`
_SHORTEST_ROUND_S = 2.0
_WAVES = 3  # of a full batch, in the shortest round
_FAR = 1.5  # times the longest that was timed
_CLEARLY_FASTER = 1.05  # what fewer threads must gain to be chosen, so that noise does not choose them


def measure(target: "Target", plan: Plan, state: RoundState, spawned_at: float) -> Iterator[Result | Ending]:
    """`spawned_at` is the runtime's clock when the process, or the server, was started."""
    bench = Bench(target, plan, state, spawned_at)
    bench.warm_up()
    overhead_s = bench.clock.now_s() - spawned_at
    if state.round == 0:
        state.rounds = state.full_rounds = int(np.clip(0.4 * state.left_s // overhead_s, 1, FULL_ROUNDS))
        if bench.local:
            state.rounds = _affordable_rounds(bench, overhead_s, 0)
        bench.choose_answers()
    seconds, sweep_s = _round_s(bench, overhead_s)
    if sweep_s and bench.model and state.round == 0 and len(plan.thread_counts) > 1:
        started = bench.clock.now_s()
        yield from _thread_sweep(bench, bench.model, 0.75 * sweep_s)
        left = max(1 - (bench.clock.now_s() - started) / (2.5 * sweep_s), 0.5)
        seconds, sweep_s = left * seconds, left * sweep_s
    state.threads = bench.threads
    single = bench.closed("single", 1, (1.0 if plan.metered else 0.45) * seconds)
    yield single
    state.capacities_rps.append(capacity_rps(single.trial))
    # In a later round that would be a slow spell, since the first met the target.
    state.hopeless = "" if state.round and bench.local else _missed_target(bench, single.trial)
    if isinstance(bench.server, Engine):
        yield from _probes(bench, bench.server, single.trial)
        yield from _prefix_probes(bench, bench.server, single.trial)
    yield from _length_probes(bench, single.trial)
    if not plan.metered:
        bulk = bench.closed("bulk", plan.engine.slots, 0 if state.hopeless else 0.4 * seconds)
        state.capacities_rps[-1] = max(capacity_rps(bulk.trial), state.capacities_rps[-1])
        yield bulk
    # An encoder's sweep goes on to larger batches than it is served with, and their memory is never given back.
    peaks = _peaks(bench) if sweep_s and bench.local and bench.encodes else {}
    if state.hopeless:
        state.rounds, state.given_up_under = state.round + 1, plan.targets
    else:
        if bench.local and state.round == 0:
            wave_s = plan.engine.slots / (state.capacities_rps[-1] or 1e-9)
            state.rounds = _affordable_rounds(bench, overhead_s, wave_s)
        if sweep_s:
            yield from _concurrency_sweep(bench, single.trial, sweep_s)
        if state.round + 1 == state.rounds:
            yield from _load_tests(bench)
            state.tested_load = plan.load
    state.round += 1
    if bench.local:
        bench.figures |= peaks or _peaks(bench)
    yield Ending(state, bench.figures, bench.facts(), bench.clock.now_s())


def keep_busy(target: "Target", plan: Plan) -> Iterator[int]:
    """As one of `runtimes.neighbours`."""
    bench = Bench(target, plan, RoundState(math.inf), 0.0)
    requests = bench.drawn(min(8 * plan.engine.slots, plan.max_requests))
    yield os.getpid()
    while True:
        bench.trial("bulk", requests, plan.engine.slots, math.inf)


def _shares(plan: Plan) -> tuple[float, float, float]:
    """Of the measuring time: for `single` and `bulk`, for the sweeps, and for the load tests."""
    load = LOAD_TEST_SHARE if plan.profile.rates_rps else 0.0
    sweeps = 0.4 * (1 - load) if plan.sweeps and not plan.metered else 0.0
    return 1 - load - sweeps, sweeps, load


def _affordable_rounds(bench: Bench, overhead_s: float, wave_s: float) -> int:
    """As many as are each long enough for a fair rate, and for starting the worker to be a small part."""
    round_s = overhead_s + max(2 * overhead_s, _WAVES * wave_s, _SHORTEST_ROUND_S)
    count = _shares(bench.plan)[0] * bench.state.left_s // round_s
    return int(np.clip(count, bench.state.full_rounds, MOST_ROUNDS))


def _round_s(bench: Bench, overhead_s: float) -> tuple[float, float]:
    """This round's time for `single` and `bulk`, and for its sweeps, of what the earlier rounds have left."""
    state, (plain, sweeps, load) = bench.state, _shares(bench.plan)
    remaining, full = state.rounds - state.round, max(state.full_rounds - state.round, 0)
    plain, sweeps = plain / state.rounds, sweeps / state.full_rounds
    spare_s = max(bench.left_s() - (remaining - 1) * overhead_s, 0.1)
    whole_s = spare_s / (plain * remaining + sweeps * full + load)
    return plain * whole_s, sweeps * whole_s * bool(full)


def _peaks(bench: Bench) -> dict[str, float]:
    on_gpu = {"peak_gpu_memory_bytes": telemetry.gpu_memory_bytes(bench.gpus)} if bench.gpus else {}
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
    plan, profile, state = bench.plan, bench.plan.profile, bench.state
    capacity = state.capacity_rps
    if not capacity:
        return
    if profile.rates_rps and not plan.metered:
        state.replicas = math.ceil(profile.rates_rps["peak"] / (capacity * plan.max_utilization))
    for index, (scenario, rate) in enumerate(profile.rates_rps.items()):
        seconds = bench.left_s() / (len(profile.rates_rps) - index)
        grace_s = min(0.5 * seconds, max(0.1 * seconds, 3 / capacity))
        most = plan.max_requests if plan.metered else bench.most(seconds)
        arrivals = profile.arrivals(scenario, state.replicas, most, bench.random)
        if isinstance(arrivals, Stretch):
            requests = bench.of_rows(arrivals.rows, arrivals.time_s)
        else:
            requests = bench.drawn(len(arrivals), arrivals)
        # The time for stragglers is mostly not needed, so they may also take some of the next trial's.
        result = bench.trial(
            scenario, requests, None, seconds - grace_s, 2 * grace_s, offered_rps=rate / state.replicas
        )
        # A test that the budget ended before a full batch could have been answered shows no overload.
        if not none_ended(result.trial) or result.trial.duration_s > 2 * plan.engine.slots / capacity:
            yield result


def _thread_sweep(bench: Bench, model: LoadedModel, seconds: float) -> Iterator[Result]:
    counts, until = bench.plan.thread_counts, bench.clock.now_s() + seconds
    rates: dict[int, list[tuple[float, float]]] = {count: [] for count in counts}
    size = bench.short(int(min(np.median(bench.plan.profile.population[:, 0]), 128)), 9)
    for repeat in range(5):
        if repeat and bench.clock.now_s() > until:
            break
        for count in reversed(counts):
            bench.threads = (count, count)
            model.set_threads(count, count)
            result = bench.trial("thread_sweep", bench.sized([size]), 1, 1)
            rates[count].append(token_rates(result.trial.steps))
            yield result
    best = np.array([np.median(rates[count], axis=0) for count in counts])
    best[-1] *= _CLEARLY_FASTER
    if bench.encodes or not model.build.runtime.threads_by_phase:  # one setting serves both phases
        request_s = np.nansum(bench.plan.profile.population.mean(axis=0) / best, axis=1)
        bench.threads = (counts[int(np.where(request_s > 0, request_s, np.inf).argmin())],) * 2
    else:
        prefill, decode = np.nan_to_num(best).argmax(axis=0)
        bench.threads = (counts[prefill], counts[decode])
    model.set_threads(*bench.threads)


def joining(single: Trial, slots: int) -> tuple[list[float], int]:
    """Arrival times and an answer length with which each prompt is read beside the answers before it.

    Such a step costs up to a quarter more than its tokens suggest, and clients in lockstep never take one.
    """
    ttft_s = [timing.ttft_ms / 1e3 for timing in single.timings if timing.status == "ok"]
    count = min(slots, 4) if ttft_s else 0
    return [1.1 * index * float(np.median(ttft_s)) for index in range(count)], 3 * count


def _probes(bench: Bench, engine: Engine, single: Trial) -> Iterator[Result]:
    """Steps that the other scenarios may never take: every batch size, and mixed ones."""
    slots, sizes = bench.plan.engine.slots, bench.plan.profile.population
    typical = int(np.median(sizes[:, 0]))
    if bench.encodes:
        for count in sorted({min(2, slots), max(slots // 2, 1), slots}):
            yield bench.trial(
                "probe", bench.sized([bench.short(max(typical // 2, 4), 0)] * count), count, 0.01
            )
    else:
        stagger = 3 if slots <= 8 else 1
        staggered = [bench.short(8, 1 + stagger * (index + 1)) for index in range(slots)]
        yield bench.trial("probe", bench.sized(staggered), slots, 0.01)
        arrivals_s, outputs = joining(single, slots)
        mixes = engine.policy == scheduler.CONTINUOUS and len(arrivals_s) > 1
        if mixes and arrivals_s[-1] < 0.15 * bench.left_s():
            size = min(typical, bench.plan.engine.context - outputs), outputs
            yield bench.trial(
                "probe", bench.sized([size] * len(arrivals_s), arrivals_s), None, arrivals_s[-1] + 1
            )


def _prefix_probes(bench: Bench, engine: Engine, single: Trial) -> Iterator[Result]:
    """Where the prompt cache is off: steps like those that it would leave, of few tokens deep in a prompt.

    Whole prompts of one length cannot tell what their last tokens cost. One that is read in small steps does.
    """
    shared, settings, small = bench.plan.profile.cacheable_tokens, engine.settings, scheduler.SMALL_STEP
    served = [timing for timing in single.timings if timing.status == "ok"]
    could_cache = shared >= small and bench.model and bench.model.build.runtime.caches_prompts
    if not (could_cache and served) or bench.state.round >= bench.state.full_rounds:
        return
    typical = min(int(np.median(bench.plan.profile.population[:, 0])), settings.context - 1)
    own = max(typical - shared, 1)
    short = int(np.clip(own, small // 4, small))
    yield (alone := bench.trial("probe", bench.sized([bench.short(short, 1)]), 1, 0.01))
    arrivals_s, outputs = joining(alone.trial, settings.slots)
    if arrivals_s:
        mixed = bench.sized([bench.short(short, outputs)] * len(arrivals_s), arrivals_s)
        yield bench.trial("probe", mixed, None, arrivals_s[-1] + 1)
    # Behind a shorter prefix, noise would hide what depth adds to a larger step.
    for tokens in sorted({short, small} if shared >= 4 * small else {short} - {small}):
        if _expected_s(served, typical, 1) < 0.25 * bench.left_s():
            engine.settings = settings._replace(step_tokens=min(tokens, settings.step_tokens))
            result = bench.trial("probe", bench.sized([(typical, 1)]), 1, 0.01)
            engine.settings = settings
            yield result


def _length_probes(bench: Bench, single: Trial) -> Iterator[Result]:
    """Timings count only near the lengths that were timed, and a short trial seldom draws a long request."""
    served = [timing for timing in single.timings if timing.status == "ok"]
    if bench.state.round or not served:
        return
    if any(timing.cached_tokens > timing.input_tokens / 2 for timing in served):  # what a miss costs
        missed = replace(bench.sized([(served[0].input_tokens, 1)])[0], shared_units=0)
        yield (result := bench.trial("probe", [missed], 1, 0.01))
        served += [timing for timing in result.trial.timings if timing.status == "ok"]
    for percent in (95, 99):
        for size in _long_sizes(bench, served, percent):
            if _expected_s(served, *size) < 0.4 * bench.left_s():
                yield (result := bench.trial("probe", bench.sized([size]), 1, 0.01))
                served += [timing for timing in result.trial.timings if timing.status == "ok"]
    if not (bench.local or bench.plan.metered):  # to tell a request's fixed time from that of its tokens
        shortest = np.min([(timing.input_tokens, timing.output_tokens) for timing in served], axis=0)
        yield bench.trial("probe", bench.sized([np.maximum(shortest // 4, 2)] * 2), 1, bench.left_s())


def _long_sizes(bench: Bench, served: list[Timing], percent: int) -> Iterator[tuple[int, int]]:
    """Those of the workload's long requests that nothing in `served` comes near."""
    sizes, context = bench.plan.profile.population, bench.plan.engine.context
    sizes = np.minimum(sizes, context) if bench.encodes else sizes[sizes.sum(axis=1) <= context]
    if not len(sizes):
        return
    if bench.local:  # the fit is by step, so a prompt shows what depth costs an answer too
        long = long_request(sizes.sum(axis=1), percent)
        if long > _FAR * max(timing.input_tokens + timing.output_tokens for timing in served):
            yield max(long - 4, 1), 4
        return
    for side, name in enumerate(("input_tokens", "output_tokens")):
        long = long_request(sizes[:, side], percent)
        if long > _FAR * max(getattr(timing, name) for timing in served):
            inputs, outputs = sizes[np.argmax(sizes[:, side] == long)]
            yield int(inputs), int(outputs)


def _expected_s(served: list[Timing], inputs: int, outputs: int) -> float:
    """At most, going by the request with the longest prompt so far."""
    known = max(served, key=lambda timing: timing.input_tokens - timing.cached_tokens)
    prompt_ms = np.fmin(known.ttft_ms, known.latency_ms) * max(inputs / known.input_tokens, 1)
    token_ms = np.nan_to_num(known.tpot_ms, nan=known.latency_ms / max(known.output_tokens, 1))
    return float(prompt_ms + token_ms * outputs * bool(known.output_tokens)) / 1e3


def _concurrency_sweep(bench: Bench, single: Trial, seconds: float) -> Iterator[Result]:
    """Doubling until past the slots; an endpoint's are unknown, so there until the rate stops rising.

    Every request has the workload's mean size. Otherwise a level's rate would show which lengths it drew.
    """
    slots, size = bench.plan.engine.slots, _mean_size(bench, single)
    if bench.encodes and bench.model:
        yield from _batch_sweep(bench, bench.model, seconds / 2)
        seconds /= 2
    levels = [2**power for power in range(9) if 2**power <= 2 * slots or not bench.local]
    best_rps, flat = 0.0, 0
    for level in levels:
        if level > 1 and level / max(bench.state.capacities_rps[-1], 1e-9) > max(
            seconds, 0.15 * bench.left_s()
        ):
            break
        result = bench.closed(
            "concurrency_sweep",
            level,
            seconds / min(len(levels), 5),
            lambda count: bench.sized([size] * count),
        )
        yield result
        rate = float(np.nan_to_num(steady_rps(result.trial)))
        flat, best_rps = flat + 1 if rate < 1.1 * best_rps else 0, max(rate, best_rps)
        bench.state.capacities_rps[-1] = max(bench.state.capacities_rps[-1], 0 if bench.local else rate)
        if flat == 2 and not bench.local:
            break


def _mean_size(bench: Bench, single: Trial) -> tuple[int, int]:
    sizes, context = bench.plan.profile.population, bench.plan.engine.context
    fitting = np.minimum(sizes, context) if bench.encodes else sizes[sizes.sum(axis=1) <= context]
    inputs, outputs = (fitting if len(fitting) else sizes).mean(axis=0)
    natural = [
        timing.output_tokens for timing in single.timings if timing.status == "ok" and bench.state.natural
    ]
    return max(int(inputs), 1), round(np.mean(natural or outputs))


def _batch_sweep(bench: Bench, model: LoadedModel, seconds: float) -> Iterator[Result]:
    """Batch size under full load, then batching wait at half of it."""
    engine, chosen = bench.plan.engine, bench.server
    sizes = [size for size in (1, 4, 16, 64) if size <= 4 * engine.slots]
    rows = bench.plan.profile.spread_rows(bench.plan.max_requests, bench.random)  # the same at every size
    for size in sizes:
        bench.server = model.engine(engine._replace(slots=size, batch_wait_s=0.0))
        yield bench.closed(
            "batch_sweep",
            size,
            seconds / 2 / len(sizes),
            lambda count: bench.of_rows(rows[:count]),
            batch_size=size,
        )
    rate = bench.state.capacities_rps[0] / 2
    for wait_ms in (0, 5, 20) if rate else ():
        bench.server = model.engine(engine._replace(batch_wait_s=wait_ms / 1000))
        arrivals_s = bench.random.exponential(1 / rate, bench.most(seconds / 6)).cumsum()
        requests = bench.drawn(len(arrivals_s), arrivals_s)
        yield bench.trial("wait_sweep", requests, None, seconds / 6, batch_wait_ms=wait_ms, offered_rps=rate)
    bench.server = chosen
