"""A fleet that follows a log's load a minute late, and whose new machines take time to start."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from evalkit.stages.cost.capacity.engines import Engine, Floats, Percentiles, latencies_ms, percentiles
from evalkit.stages.cost.capacity.sizing import Fleet, Scaling, misses, whole, worst
from evalkit.stages.cost.capacity.traffic import BUSY_REQUESTS, BUSY_S, Traffic

INTERVAL_S = 60.0  # between two decisions, each on the load since the one before
_AIMS = (1.0, 0.8, 0.6, 0.4)  # of what a machine of the fixed fleet carries at the peak
_FLOORS = (0.0, 0.25, 0.5, 0.75)  # of the fixed fleet
_LONGEST_LEAD_IN = 60  # intervals


class Terms(NamedTuple):
    least: int  # machines
    start_s: float
    idle_s: float


class _Course(NamedTuple):
    scaling: Scaling
    ready: Floats  # machines, in each interval


def can_follow(traffic: Traffic) -> bool:
    """Totals over longer periods hide the very rises that a late machine misses."""
    if traffic.periods:
        return traffic.periods.usual_s <= BUSY_S and not traffic.demand.study.workload.peak_rps
    return traffic.time_s is not None


def _course(traffic: Traffic, fleet: Fleet, terms: Terms, aim_rps: float, least: int) -> _Course:
    """Outside the hours that its log covers, it is at its least, and it starts from there."""
    load = traffic.work_rps(INTERVAL_S)
    seen = np.concatenate([[load[0] if traffic.active_share == 1 else 0], load[:-1]])
    wanted = pd.Series(np.clip(np.ceil(seen / aim_rps * (1 - 1e-9)), least, whole(fleet.demand)))
    starting = math.ceil(terms.start_s / INTERVAL_S)
    up = wanted.rolling(1 + max(math.ceil(terms.idle_s / INTERVAL_S), starting), min_periods=1).max()
    mean = traffic.active_share * up.mean() + (1 - traffic.active_share) * least
    return _Course(
        Scaling(mean, least, aim_rps, {}), up.rolling(1 + starting, min_periods=1).min().to_numpy()
    )


def _waits_s(traffic: Traffic, fleet: Fleet, ready: Floats) -> Floats:
    """To work off what has piled up by the end of each interval."""
    piled = np.cumsum((traffic.work_rps(INTERVAL_S) - ready * fleet.machine_rps) * INTERVAL_S)
    return (piled - np.minimum.accumulate(np.minimum(piled, 0))) / (ready * fleet.machine_rps)


def _latency_ms(
    traffic: Traffic, fleet: Fleet, engine: Engine, ready: Floats, per_machine: int
) -> Percentiles:
    """On a replica that is always up, in the five minutes around the times that the fleet is furthest behind."""
    waits_s, busy = _waits_s(traffic, fleet, ready), traffic.work_rps(INTERVAL_S) / ready
    span, arrived = round(BUSY_S / INTERVAL_S), traffic.window_rps(INTERVAL_S, exactly=True) * INTERVAL_S
    lasting = np.convolve(busy, np.ones(min(span, len(busy))), "same")
    found = []
    for middle in {int(each.argmax()) for each in (waits_s, busy, lasting) if each.any()}:
        first, last = max(middle - span // 2, 0), min(middle + span // 2 + 1, len(ready))
        while arrived[first:last].sum() < BUSY_REQUESTS and last - first < len(ready):
            first, last = max(first - (last - first) // 2, 0), min(last + (last - first) // 2, len(ready))
        calm = np.flatnonzero(waits_s[:first] <= 1e-9)
        start = max(calm[-1] if len(calm) else 0, first - _LONGEST_LEAD_IN)
        stream = traffic.share_of_one(start * INTERVAL_S, INTERVAL_S, ready[start:last] * per_machine)
        found.append(
            percentiles(latencies_ms(engine, stream._replace(counted=stream.arrival_s >= first * INTERVAL_S)))
        )
    return worst(found)


def follow(
    traffic: Traffic,
    fleet: Fleet,
    engine: Engine | None,
    targets: Percentiles,
    terms: Terms,
    per_machine: int,
) -> Scaling:
    """The cheapest aim and floor that meet the targets. The last resort is the fixed `fleet`."""
    most, peak_rps = whole(fleet.demand), traffic.peak_rps / fleet.demand
    floors = {max(terms.least, math.ceil(share * most)) for share in _FLOORS}
    courses = [
        _course(traffic, fleet, terms, aim * peak_rps, least)
        for aim, least in product(_AIMS if targets else _AIMS[:1], sorted(floors))
        if least < most
    ]
    for scaling, ready in sorted(courses, key=lambda course: course.scaling.machines):
        if not engine:  # only its capacity is known
            if not (targets and (_waits_s(traffic, fleet, ready) > 1e-9).any()):
                return scaling
        elif not misses(found := _latency_ms(traffic, fleet, engine, ready, per_machine), targets):
            return scaling._replace(latency_ms=found)
    return Scaling(max(most, terms.least), max(most, terms.least), peak_rps, {})
