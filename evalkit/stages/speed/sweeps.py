"""Trials that vary one setting: threads, the make-up of a step, concurrency, batch size and batching wait."""

import time
from collections.abc import Iterator

import numpy as np

from evalkit.inputs.sizes import long_request
from evalkit.runtimes.protocols import Timing, Trial
from evalkit.stages.speed.bench import Bench
from evalkit.stages.speed.measurement import Result
from evalkit.stages.speed.rates import steady_rps, token_rates

_FAR = 1.5  # times the longest that was timed
_CLEARLY_FASTER = 1.05  # what fewer threads must gain to be chosen, so that noise does not choose them


def thread_sweep(bench: Bench, seconds: float) -> Iterator[Result]:
    counts, until = bench.plan.thread_counts, time.time() + seconds
    rates: dict[int, list[tuple[float, float]]] = {count: [] for count in counts}
    size = bench.short(int(min(np.median(bench.plan.profile.population[:, 0]), 128)), 9)
    for repeat in range(5):
        if repeat and time.time() > until:
            break
        for count in reversed(counts):
            bench.threads = (count, count)
            bench.model.set_threads(count, count)
            result = bench.trial("thread_sweep", bench.sized([size]), 1, 1)
            rates[count].append(token_rates(result.trial.steps))
            yield result
    best = np.array([np.median(rates[count], axis=0) for count in counts])
    best[-1] *= _CLEARLY_FASTER
    if bench.encodes or bench.model.build.runtime == "transformers":  # one setting serves both phases
        request_s = np.nansum(bench.plan.profile.population.mean(axis=0) / best, axis=1)
        bench.threads = (counts[int(np.where(request_s > 0, request_s, np.inf).argmin())],) * 2
    else:
        prefill, decode = np.nan_to_num(best).argmax(axis=0)
        bench.threads = (counts[prefill], counts[decode])
    bench.model.set_threads(*bench.threads)


def joining(single: Trial, slots: int) -> tuple[list[float], int]:
    """Arrival times and an answer length with which each prompt is read beside the answers before it.

    Such a step costs up to a quarter more than its tokens suggest, and clients in lockstep never take one.
    """
    ttft_s = [timing.ttft_ms / 1e3 for timing in single.timings if timing.status == "ok"]
    count = min(slots, 4) if ttft_s else 0
    return [1.1 * index * float(np.median(ttft_s)) for index in range(count)], 3 * count


def probes(bench: Bench, single: Trial) -> Iterator[Result]:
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
        mixes = bench.model.build.runtime == "llama.cpp" and len(arrivals_s) > 1
        if mixes and arrivals_s[-1] < 0.15 * bench.left_s():
            size = min(typical, bench.plan.engine.context - outputs), outputs
            yield bench.trial(
                "probe", bench.sized([size] * len(arrivals_s), arrivals_s), None, arrivals_s[-1] + 1
            )


def length_probes(bench: Bench, single: Trial) -> Iterator[Result]:
    """Timings count only near the lengths that were timed, and a short trial seldom draws a long request."""
    served = [timing for timing in single.timings if timing.status == "ok"]
    if bench.course.round or not served:
        return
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
    known = max(served, key=lambda timing: timing.input_tokens)
    prompt_ms = np.fmin(known.ttft_ms, known.latency_ms) * max(inputs / known.input_tokens, 1)
    token_ms = np.nan_to_num(known.tpot_ms, nan=known.latency_ms / max(known.output_tokens, 1))
    return float(prompt_ms + token_ms * outputs * bool(known.output_tokens)) / 1e3


def concurrency_sweep(bench: Bench, single: Trial, seconds: float) -> Iterator[Result]:
    """Doubling until past the slots; an endpoint's are unknown, so there until the rate stops rising.

    Every request has the workload's mean size. Otherwise a level's rate would show which lengths it drew.
    """
    slots, size = bench.plan.engine.slots, _mean_size(bench, single)
    if bench.encodes and bench.local:
        yield from _batch_sweep(bench, seconds / 2)
        seconds /= 2
    levels = [2**power for power in range(9) if 2**power <= 2 * slots or not bench.local]
    best_rps, flat = 0.0, 0
    for level in levels:
        if level > 1 and level / max(bench.course.capacities_rps[-1], 1e-9) > max(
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
        bench.course.capacities_rps[-1] = max(bench.course.capacities_rps[-1], 0 if bench.local else rate)
        if flat == 2 and not bench.local:
            break


def _mean_size(bench: Bench, single: Trial) -> tuple[int, int]:
    sizes, context = bench.plan.profile.population, bench.plan.engine.context
    fitting = np.minimum(sizes, context) if bench.encodes else sizes[sizes.sum(axis=1) <= context]
    inputs, outputs = (fitting if len(fitting) else sizes).mean(axis=0)
    natural = [
        timing.output_tokens for timing in single.timings if timing.status == "ok" and bench.course.natural
    ]
    return max(int(inputs), 1), round(np.mean(natural or outputs))


def _batch_sweep(bench: Bench, seconds: float) -> Iterator[Result]:
    """Batch size under full load, then batching wait at half of it."""
    engine, chosen = bench.plan.engine, bench.server
    sizes = [size for size in (1, 4, 16, 64) if size <= 4 * engine.slots]
    rows = bench.plan.profile.spread_rows(bench.plan.max_requests, bench.random)  # the same at every size
    for size in sizes:
        bench.server = bench.model.engine(engine._replace(slots=size, batch_wait_s=0.0))
        yield bench.closed(
            "batch_sweep",
            size,
            seconds / 2 / len(sizes),
            lambda count: bench.of_rows(rows[:count]),
            batch_size=size,
        )
    rate = bench.course.capacities_rps[0] / 2
    for wait_ms in (0, 5, 20) if rate else ():
        bench.server = bench.model.engine(engine._replace(batch_wait_s=wait_ms / 1000))
        arrivals_s = bench.random.exponential(1 / rate, bench.most(seconds / 6)).cumsum()
        requests = bench.drawn(len(arrivals_s), arrivals_s)
        yield bench.trial("wait_sweep", requests, None, seconds / 6, batch_wait_ms=wait_ms, offered_rps=rate)
    bench.server = chosen
