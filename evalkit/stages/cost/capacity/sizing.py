"""How many replicas a workload needs, and the latency that they give."""

import math
from typing import NamedTuple

import numpy as np

from evalkit.stages.cost.capacity.engines import (
    Engine,
    Floats,
    Percentiles,
    RequestStream,
    Service,
    StepEngine,
    latencies_ms,
    percentiles,
)
from evalkit.stages.cost.capacity.traffic import Traffic

# Requests in one simulation. An estimate's own error dwarfs the noise of a short one.
SIMULATED_REQUESTS = {"simulated": 8000, "estimated": 1000}
_FEW_SLOTS = 64
_MOST_EXTRA = 256  # times the replicas that the load alone needs: past this, a target is out of reach


class Scaling(NamedTuple):
    """How a fleet follows its load. Spares are not counted."""

    machines: float  # billed, on average
    least: int
    aim_rps: float  # for each machine: at more, another is started
    latency_ms: Percentiles  # where it is furthest behind


class Fleet(NamedTuple):
    machines: int  # paid for, spares included
    serving: int  # replicas that the traffic needs
    demand: float  # machines that the peak needs, before rounding up
    machine_rps: float  # what one machine sustains
    meets_target: bool
    scaling: Scaling | None = None

    @property
    def mean_machines(self) -> float:
        """That are up, spares included."""
        return self.machines + (self.scaling.machines - whole(self.demand) if self.scaling else 0)

    def job_s(self, traffic: Traffic, cold_start_s: float) -> float:
        """How long a bulk job takes, from the start of its machines."""
        assert traffic.bulk
        working_s = traffic.bulk.items * traffic.scale / (self.machines * self.machine_rps)
        return working_s + np.nan_to_num(cold_start_s)


class ColdStarts(NamedTuple):
    share: float  # of requests that wait for one
    delays_ms: Floats  # for a sample of requests; 0 for those that find a replica running


def whole(count: float) -> int:
    """Round up, but not for the last bit of a float: 2.1 / 0.7 is 3."""
    return max(1, math.ceil(count * (1 - 1e-9)))


def worst(periods: list[Percentiles]) -> Percentiles:
    return {key: float(np.fmax.reduce([period[key] for period in periods])) for key in periods[0]}


def misses(found: Percentiles, targets: Percentiles) -> Percentiles:
    """The figures that are over their targets, the one that is furthest over first."""
    over = [key for key, target in targets.items() if found.get(key, np.nan) > target * (1 + 1e-6)]
    return {key: found[key] for key in sorted(over, key=lambda key: targets[key] / found[key])}


def saturated_rps(engine: Engine, traffic: Traffic) -> float:
    """Requests a second that one replica takes off an endless queue. Those that it rejects take no time."""
    memo = traffic.lengths.memo
    if ("saturated", engine) not in memo:
        stream = _endless_queue(engine, traffic)
        done_s = engine.replay(engine.context.served(stream))[1]
        memo["saturated", engine] = len(stream.arrival_s) / _time_for_all_s(done_s, engine.slots)
    return memo["saturated", engine]


def _time_for_all_s(done_s: Floats, slots: int) -> float:
    """Where there are few waves of a full batch, the first and the last would count for too much."""
    if not done_s.any():
        return np.nan
    if slots <= _FEW_SLOTS or len(done_s) < 6 * slots:
        return float(done_s.max())
    steady_s = np.sort(done_s)[slots - 1 : -slots]
    return float(np.ptp(steady_s) * len(done_s) / (len(steady_s) - 1))


def _endless_queue(engine: Engine, traffic: Traffic) -> RequestStream:
    """In a shuffled order, as for one of many replicas: its cache gains only by what many requests share."""
    count = max(2000, (100 if engine.slots <= _FEW_SLOTS else 16) * engine.slots)
    stream = traffic.lengths.stream(np.zeros(count), traffic.lengths.spread_rows(count))
    if engine.slots > _FEW_SLOTS or (isinstance(engine, StepEngine) and engine.prompt_cache):
        # Answers of one length that start together would end together, and give each request its pick of the slots.
        first = stream.output_tokens[: engine.slots]
        first -= first * np.arange(engine.slots) // engine.slots
    return stream


def cached_share(engine: Engine, traffic: Traffic) -> float:
    """Of the input tokens, those that a replica's prompt cache serves at `saturated_rps`."""
    if not (isinstance(engine, StepEngine) and engine.prompt_cache):
        return 0.0
    stream = engine.context.served(_endless_queue(engine, traffic))
    return float(engine.cached_tokens(stream).sum() / max(stream.input_tokens.sum(), 1))


def idle_latency(engine: Engine, traffic: Traffic, size: int) -> Percentiles:
    memo = traffic.lengths.memo
    if ("idle", engine, size) not in memo:
        streams = traffic.idle_streams(size)
        memo["idle", engine, size] = worst([percentiles(latencies_ms(engine, stream)) for stream in streams])
    return memo["idle", engine, size]


def period_latency(engine: Engine, traffic: Traffic, replicas: int, size: int, period: str) -> Percentiles:
    key = (engine, replicas, size, period)
    if key not in traffic.memo:
        traffic.memo[key] = percentiles(latencies_ms(engine, traffic.streams(replicas, size)[period]))
    return traffic.memo[key]


def worst_latency(engine: Engine, traffic: Traffic, replicas: int, size: int) -> Percentiles:
    periods = traffic.streams(replicas, size)
    return worst([period_latency(engine, traffic, replicas, size, period) for period in periods])


def _meets(engine: Engine, traffic: Traffic, targets: Percentiles, replicas: int, size: int) -> bool:
    return not any(
        misses(period_latency(engine, traffic, replicas, size, period), targets)
        for period in traffic.streams(replicas, size)
    )


def highest_load_rps(
    engine: Engine, traffic: Traffic, targets: Percentiles, allowed_rps: float, size: int
) -> float | None:
    """On one replica of the fleet that this traffic needs, to within a tenth; None if no fleet meets the targets."""
    if not (
        replicas := fewest_replicas(engine, traffic, targets, whole(traffic.peak_rps / allowed_rps), size)
    ):
        return None
    today_rps = low = traffic.peak_rps / replicas
    tried = high = min(allowed_rps, traffic.peak_rps / (replicas - 1 + 1e-6))
    while high > 1.1 * low:
        meets = not targets or _meets(engine, traffic.scaled(tried / today_rps), targets, replicas, size)
        low, high = (tried, high) if meets else (low, tried)
        tried = math.sqrt(low * high)
    return low


def fewest_replicas(
    engine: Engine, traffic: Traffic, targets: Percentiles, least: int, size: int
) -> int | None:
    """The fewest, from `least` up, that meet the targets in every period; None if no number does."""

    def meets(replicas: int) -> bool:
        return _meets(engine, traffic, targets, replicas, size)

    if not targets:
        return least
    if misses(idle_latency(engine, traffic, size), targets):
        return None
    too_few, enough = least - 1, least
    while not meets(enough):
        if enough > least * _MOST_EXTRA:
            return None
        too_few, enough = enough, max(enough + 1, round(enough * 1.5))
    while enough - too_few > max(1, enough // 100):  # the simulation cannot tell fleets within 1% apart
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if meets(middle) else (middle, enough)
    return enough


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
    if isinstance(service.likely, StepEngine) and service.likely.prompt_cache:  # it starts with an empty one
        uncached, waits = (
            latencies_ms(service.likely, stream._replace(prefixes=None)),
            cold.delays_ms[dealt] > 0,
        )
        warm = {measure: np.where(waits, uncached[measure], warm[measure]) for measure in warm}
    waited = {measure: warm[measure] + cold.delays_ms[dealt] for measure in ("ttft_ms", "latency_ms")}
    return percentiles(warm | waited)
