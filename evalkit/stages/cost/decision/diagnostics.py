"""The tables that let a reader check the simulation: against real runs, against load, and memory."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from evalkit.core.stats import Interval, quantile_interval
from evalkit.stages.cost.capacity.builds import MeasuredBuild
from evalkit.stages.cost.capacity.engines import (
    MEASURES,
    PERCENTILES,
    Engine,
    Service,
    StepEngine,
    latencies_ms,
    percentiles,
)
from evalkit.stages.cost.capacity.load_tests import LOAD_TESTS, replay_trials
from evalkit.stages.cost.capacity.memory import fitting_together
from evalkit.stages.cost.capacity.sizing import SIMULATED_REQUESTS, saturated_rps
from evalkit.stages.cost.capacity.traffic import APART_S, Traffic
from evalkit.stages.cost.decision.candidates import Candidate

_LOADS = (0.02, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_COMPARED = (
    "variant machine scenario offered_rps metric measured low high predicted predicted_low predicted_high "
    "error n held_out"
)


def _compared(build: MeasuredBuild, service: Service, scenario: str) -> Iterator[tuple[object, ...]]:
    requests = build.requests[build.requests["scenario"] == scenario]
    answered, held_out = requests[requests["status"] == "ok"], scenario in LOAD_TESTS
    if answered.empty:
        return
    if not held_out:  # one client's requests never overlap, however slow the simulation takes them to be
        requests = answered.assign(trial=0, arrival_s=APART_S * np.arange(len(answered)))
    where = (
        build.variant.name,
        build.machine,
        scenario,
        requests["offered_rps"].mean() if held_out else np.nan,
    )
    replays = [replay_trials(engine, requests) for engine in service.engines]
    for measure in MEASURES if build.context.generates else ("latency_ms",):
        values, simulated = answered[measure].to_numpy(float), [replay[measure] for replay in replays]
        if np.isnan(values).all() or np.isnan(simulated[0]).all():
            continue
        figures = {
            f"p{percent}": (measured, np.nanpercentile(simulated, percent, axis=1))
            for percent in PERCENTILES
            if np.isfinite((measured := quantile_interval(values, percent / 100)).value)
        }
        # Too few requests for a median can still be compared, since both sides had the very same ones.
        mean = Interval(np.nanmean(values), np.nan, np.nan), np.nanmean(simulated, axis=1)
        for name, (measured, predicted) in (figures or {"mean": mean}).items():
            error = predicted[0] / measured.value - 1 if measured.value else np.nan
            ends = predicted.min(), predicted.max()
            yield *where, f"{measure}_{name}", *measured, predicted[0], *ends, error, len(answered), held_out


def predicted_against_measured(builds: list[MeasuredBuild]) -> pd.DataFrame:
    """The load tests, which the fit never saw, beside the simulation of the same arrivals.

    Where they are missing, as for a bulk job, `single` stands in, with `held_out` false.
    """
    rows: list[tuple[object, ...]] = []
    for build in builds:
        if service := build.timed_service:
            tests = [row for scenario in LOAD_TESTS for row in _compared(build, service, scenario)]
            rows += tests or _compared(build, service, "single")
    return pd.DataFrame(rows, columns=_COMPARED.split())


def latency_against_load(builds: list[MeasuredBuild], traffic: Traffic) -> pd.DataFrame:
    """One replica of each measured variant, on random arrivals of the workload's sizes."""
    rows = []
    for build in builds:
        own = traffic.of(build.variant.name)
        if not build.service or np.isnan(capacity := saturated_rps(build.service.likely, own)):
            continue
        for load in _LOADS:
            steady = Traffic(load * capacity, load * capacity, 1.0, own.lengths, seed=traffic.seed)
            stream = steady.streams(1, SIMULATED_REQUESTS["simulated"])["peak"]
            found = percentiles(latencies_ms(build.service.likely, stream))
            figures = {f"{measure}_p{percent}": value for (measure, percent), value in found.items()}
            where = {"variant": build.variant.name, "machine": build.machine}
            rows.append(where | {"load": load, "offered_rps": load * capacity} | figures)
    return pd.DataFrame(rows)


def memory_fit(candidates: list[Candidate]) -> pd.DataFrame:
    """A row for each candidate of known size. `together` marks the most that one machine holds at once."""
    rows = []
    for candidate in candidates:
        if not (fit := candidate.memory):
            continue
        offer = candidate.offer.name
        fixed = (each for each in candidates if each.offer.name == offer and not each.offer.autoscale)
        alongside = {each.name: each.memory for each in fixed if each.memory}
        known = np.isfinite(fit.available_bytes)
        rows.append(
            {"candidate": candidate.name, "variant": candidate.variant, "offer": offer}
            | fit._asdict()
            | {
                "fits": bool(fit.needed_bytes <= fit.available_bytes) if known else None,
                "together": candidate.name in fitting_together(alongside) if known else None,
            }
        )
    return pd.DataFrame(rows)


def _closed_loop_ms(
    engine: Engine, inputs: float, outputs: float, clients: int
) -> tuple[float, float, float]:
    """Time to first token, time per token and requests a second, once the clients are out of step."""
    assert isinstance(engine, StepEngine)
    others, depth, later = clients - 1, inputs + outputs / 2, max(outputs - 1, 0)
    chunks = np.ceil(inputs / engine.step_tokens)
    make_ups = [
        [clients, clients * depth, 0, 0, 0],
        [others, others * depth, 1, inputs / chunks, inputs**2 / 2 / chunks],
        [others, others * depth, 0, 0, 0],
    ]
    step_s, chunk_s, beside_s = engine.step_s(np.array(make_ups))
    if not later:  # a batch of prompts alone
        whole_s = (
            chunks
            * engine.step_s(
                np.array([[0, 0, clients, clients * inputs / chunks, clients * inputs**2 / 2 / chunks]])
            )[0]
        )
        return 1000 * whole_s, np.nan, clients / whole_s
    token_s = step_s + others * chunks * (chunk_s - beside_s) / later
    first_s = chunks * chunk_s + bool(others) * token_s / 2
    return 1000 * first_s, 1000 * token_s, clients / (first_s + later * token_s)


def estimates(candidates: list[Candidate], traffic: Traffic) -> pd.DataFrame:
    """estimates.csv: one replica of each, with so many requests of the mean size always under way."""
    rows = []
    for candidate in (each for each in candidates if not each.offer.autoscale):
        if not ((estimate := candidate.estimate) and (service := estimate.widest)):
            continue
        served, memory = traffic.of(candidate.variant).lengths.served(candidate.context), estimate.memory
        for clients in (2**power for power in range(service.likely.slots.bit_length()) if served.share):
            likely, slow, fast = (
                _closed_loop_ms(engine, served.input_tokens, served.output_tokens, clients)
                for engine in service.engines
            )
            rows.append(
                {
                    "candidate": candidate.name,
                    "offer": candidate.offer.name,
                    "gpus_per_replica": estimate.gpus,
                    "concurrency": clients,
                    "ttft_ms": likely[0],
                    "tpot_ms": likely[1],
                    "tpot_ms_low": fast[1],
                    "tpot_ms_high": slow[1],
                    "memory_bytes": round(
                        memory.needed_bytes + (clients - memory.slots) * estimate.slot_bytes
                    ),
                    "requests_per_s": likely[2],
                }
            )
    return pd.DataFrame(rows)
