"""One attempt: start the winner, send it its share of the peak, fill it up, and time the bare engine again."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from evalkit.core.stats.interval import TAIL
from evalkit.report.sections.deployment import deployed_context
from evalkit.run import Run
from evalkit.run.attempts import Attempt
from evalkit.runtimes import worker
from evalkit.runtimes.neighbours import neighbours
from evalkit.runtimes.protocols import Timing
from evalkit.runtimes.runtime import Build
from evalkit.runtimes.targets import target_of
from evalkit.stages.cost.capacity.engines import MEASURES, Percentiles
from evalkit.stages.cost.capacity.load_tests import replay_trials
from evalkit.stages.cost.capacity.served import Served, correction, load_key, timings_key
from evalkit.stages.cost.capacity.sizing import saturated_rps
from evalkit.stages.cost.decision.outcomes import Outcome
from evalkit.stages.speed import telemetry
from evalkit.workflows.confirm import diagnosis, in_process, load
from evalkit.workflows.confirm.client import Client
from evalkit.workflows.confirm.servers import deployed
from evalkit.workflows.serve.choice import choose

MOST_REQUESTS = 8000
_AMPLE = 4  # times the fewest requests that bound a percentile
_FULL_LOAD_SHARE = 0.08  # of an attempt's time, and half as much for the bare engine
_ANY_TARGET = {("latency_ms", 95): 1.0}
_MEASURE, _KEEP_BUSY = (f"{in_process.__name__}:{task}" for task in ("measure", "keep_busy"))


def fewest_requests(targets: Percentiles) -> int:
    """That can bound the highest percentile with a target."""
    return math.ceil(math.log(TAIL) / math.log(max([95, *(percent for _, percent in targets)]) / 100))


def _count(sending_s: np.ndarray, fewest: int, seconds: float, most_s: float) -> int:
    """Those that take `seconds`, unless a quarter of that is ample, or a percentile needs more."""
    early, planned, last = np.searchsorted(sending_s, [seconds / 4, seconds, most_s], side="right")
    return int(min(max(min(planned, max(early, _AMPLE * fewest)), 1.1 * fewest), last, MOST_REQUESTS))


def _is_lost(timings: list[Timing], targets: Percentiles, count: int) -> bool:
    """Whether so many are over a target that no rest of the `count` could mend it."""
    return any(
        sum(getattr(each, measure) > target_ms for each in timings) > max(count * (1 - percent / 100), 8)
        for (measure, percent), target_ms in targets.items()
    )


def serve_once(
    run: Run, winner: Outcome, number: int, seconds: float, most_s: float, report: Callable[[float], object]
) -> Served:
    """It sends for about `seconds`, and never for more than `most_s`. `report` is told the share that is sent."""
    study, build, fleet, traffic = winner.study, winner.candidate.build, winner.fleet, winner.traffic
    assert build and build.service and build.timed_service and fleet
    variant, engine, targets = build.variant, build.service.likely, study.slo.targets_ms
    target, steady = target_of(variant, run), replace(build.timed_service.likely, unevenness=None)
    period = load.hardest_period(engine, traffic, fleet.serving, targets or _ANY_TARGET, study.seed + number)
    capacity_rps, full_s = saturated_rps(engine, traffic), _FULL_LOAD_SHARE * seconds
    # With many slots and long answers, filling the server twice over takes far more than its share.
    most_s = max(most_s - max(2 * engine.slots / capacity_rps - full_s, 0), most_s / 2)
    count = _count(load.sending_s(engine, period), fewest_requests(targets), seconds, most_s)
    stream = load.typical_stretch(engine, period, count, targets or _ANY_TARGET)
    queue = period.where(np.arange(-int(np.clip(capacity_rps * full_s, 2 * engine.slots, 2000)), 0))
    grace_s = 2 * max([*targets.values(), winner.latency_ms["latency_ms", 99], 1000]) / 1e3
    warming = engine.slots if load.caches(engine) else 2  # requests at once, before any is timed
    context = deployed_context(run, variant.name, build.machine) if isinstance(target, Build) else None
    items = load.scored_items(study, variant, target, context or build.settings.context)

    def enough(timings: list[Timing]) -> bool:
        if len(timings) % max(count // 50, 1):
            return False
        report(len(timings) / count)
        return _is_lost(timings, targets, count)

    name = f"{variant.name}@{build.machine}"
    with ExitStack() as others:
        with (
            deployed(run, variant, build.machine) as server,
            Client(
                server.endpoint, target.kind, ours=not variant.remote, caches=load.caches(engine)
            ) as client,
        ):
            prompts = load.prompts_for(study, variant, target, traffic, period.prefixes, client.count_tokens)
            answers = [client.answer(item, in_process.ANSWER_TOKENS) for item in items]
            if variant.processes > 1:
                task = _as_measured(run, name) | {"requests": load.requests_of(queue, prompts)}
                others.enter_context(neighbours(variant.processes - 1, _KEEP_BUSY, **task))
            client.flat_out(load.requests_of(queue, prompts)[:warming], warming, server.endpoint.timeout_s)
            before = telemetry.read(gpus=0)
            trial = client.on_schedule(load.requests_of(stream, prompts), 1.1 * most_s, grace_s, enough)
            steal = telemetry.since(before, gpus=0).steal
            waiting = load.requests_of(queue, prompts)
            full = client.flat_out(waiting, 2 * engine.slots, 4 * len(waiting) / capacity_rps + grace_s)
        bare = in_process.Baseline([], [])
        if isinstance(target, Build):
            bare = worker.call(
                _MEASURE, **_as_measured(run, name), requests=waiting, seconds=full_s / 2, items=items
            )

    requests = diagnosis.as_table(trial, stream)
    attempt = Attempt(
        number,
        winner.candidate.name,
        variant.name,
        build.machine,
        int(winner.replicas),
        fleet.serving,
        server.name,
        winner.replica_rps,
        timings_key(build.requests),
        load_key(traffic),
        latency_ratio=diagnosis.latency_ratio(steady, requests),
        full_load_ratio=diagnosis.full_load_ratio(steady, diagnosis.as_table(full, queue)),
        step_ratio=diagnosis.step_ratio(steady, bare.steps),
        steal=steal,
        answers_checked=len(items),
        answers_same=sum(map(in_process.same_answer, answers, bare.answers)),
    )
    counted = requests["status"].isin(["ok", "unfinished"])
    predicted = replay_trials(engine, requests, ("ok", "unfinished")) if counted.any() else {}
    for measure in MEASURES:
        requests[f"predicted_{measure}"] = pd.Series(predicted.get(measure), requests.index[counted], float)
    requests = requests.assign(attempt=number, variant=variant.name, machine=build.machine)
    return Served(
        diagnosis.diagnosed(Served(attempt, requests), study.slo, correction(build.served)), requests
    )


def _as_measured(run: Run, name: str) -> dict[str, Any]:
    """For a worker's task in `in_process`."""
    (chosen,) = choose(run, [name], lambda _: None)
    threads = chosen.threads
    return {"build": chosen.build, "settings": chosen.engine, "split": threads, "threads": max(threads)}
