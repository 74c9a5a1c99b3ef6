"""A replica that scales to zero: when it is up, and who waits for it to start."""

from typing import NamedTuple

import numpy as np

from evalkit.stages.cost.capacity.engines import Floats, Ints, Percentiles, Service, latencies_ms, percentiles
from evalkit.stages.cost.capacity.sizing import SIMULATED_REQUESTS
from evalkit.stages.cost.capacity.traffic import Traffic


class Wakings(NamedTuple):
    first: Ints  # the request that starts each, by its place among `Traffic.fleet_arrivals_s`
    up_s: Floats  # from that request until the replica stops


class ColdStarts(NamedTuple):
    share: float  # of requests that wait for one
    delays_ms: Floats  # for a sample of requests; 0 for those that find a replica running


def wakings(traffic: Traffic, awake_s: float, cold_start_s: float) -> Wakings:
    """A replica stops `awake_s` after its last request, or after it became ready if that is later."""
    key = ("wakings", awake_s, cold_start_s)
    if key not in traffic.memo:
        arrival_s = traffic.fleet_arrivals_s
        after_silence = np.flatnonzero(np.diff(arrival_s, prepend=-np.inf) > awake_s)
        start_s = arrival_s[after_silence]
        following = np.searchsorted(start_s, start_s + cold_start_s + awake_s, side="right").tolist()
        woken = [0]
        while following[woken[-1]] < len(start_s):
            woken.append(following[woken[-1]])
        first = after_silence[woken]
        last_s = arrival_s[np.append(first[1:], 0) - 1]
        traffic.memo[key] = Wakings(first, np.maximum(last_s - arrival_s[first], cold_start_s) + awake_s)
    return traffic.memo[key]


def cold_starts(traffic: Traffic, awake_s: float, cold_start_s: float, fleet_rps: float) -> ColdStarts:
    """All that come while a replica starts queue behind the request that woke it."""
    arrival_s, first = traffic.fleet_arrivals_s, wakings(traffic, awake_s, cold_start_s).first
    if len(first) == 1 < len(arrival_s):  # a stream that never sleeps was awake before it began
        return ColdStarts(0.0, np.zeros(1))
    rows = np.arange(len(arrival_s))
    waker = np.repeat(first, np.diff(first, append=len(rows)))
    turn_s = arrival_s[waker] + cold_start_s + (rows - waker) / fleet_rps
    caught_up = np.maximum.accumulate(np.where(turn_s <= arrival_s, rows, -1)) >= waker
    delays_ms = 1000 * np.where(caught_up, 0, turn_s - arrival_s)
    return ColdStarts(float((delays_ms > 0).mean()), np.quantile(delays_ms, (np.arange(1000) + 0.5) / 1000))


def with_cold_starts(
    service: Service | None, traffic: Traffic, replicas: int, cold: ColdStarts
) -> Percentiles:
    """Typical latency with the waits added. Without a `service` it is the waits alone, so a floor."""
    if service is None:
        return percentiles({"ttft_ms": cold.delays_ms, "latency_ms": cold.delays_ms})
    stream = traffic.streams(replicas, SIMULATED_REQUESTS[service.evidence])["typical"]
    warm = latencies_ms(service.likely, stream)
    count = len(warm["latency_ms"])
    dealt = np.random.default_rng(0).permutation(count) * len(cold.delays_ms) // max(count, 1)
    waited = {measure: warm[measure] + cold.delays_ms[dealt] for measure in ("ttft_ms", "latency_ms")}
    return percentiles(warm | waited)
