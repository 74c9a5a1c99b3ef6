"""Run folders whose step costs are known, made by stepping the scheduler as the real engine does."""

from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from evalkit.core import scheduler
from evalkit.core.stats import Interval
from evalkit.models.shape import Shape
from evalkit.run import TABLES, Run
from evalkit.runtimes.engine import EngineSettings
from evalkit.runtimes.protocols import Timing, Trial
from evalkit.stages.cost import what_if
from evalkit.stages.prepare.stage import variant_row
from evalkit.stages.speed import tables
from evalkit.stages.speed.measurement import Ending, Measurement, Result, RoundState
from evalkit.stages.speed.telemetry import UNDISTURBED
from evalkit.study import build_study

SMALL = Shape("generate", 134_515_008, 30, 576, 9, 3, 64, 1536, 49152, 8192)
ENCODER = replace(SMALL, task="embed", parameters=22_000_000, layers=6, context=256)
ALL = ("f16", "q8_0", "q4_k_m", "q4_0")
SIZES = {"fp32": 540e6, "f16": 270e6, "q8_0": 145e6, "q4_k_m": 105e6, "q4_0": 92e6}
UNMET = {
    "fail": {"cause": "beyond", "cure": "Use another.", "relax": "gates.0.within=3.5%"},
    "inconclusive": {"cause": "too_close", "cure": "Score 40 more items.", "relax": "gates.0.within=3.5%"},
}


def step_cost_s(decode_seqs, decode_depth, prefill_seqs, prefill_tokens, prefill_depth):
    """Like llama.cpp on a CPU: four answers cost less than three, and a prompt far less than its tokens."""
    if prefill_seqs:
        seconds = 0.004 + 0.002 * (prefill_tokens + decode_seqs) + 4e-7 * prefill_depth
    else:
        seconds = (0.008, 0.013, 0.018, 0.016)[decode_seqs - 1] if decode_seqs <= 4 else 0.004 * decode_seqs
    return seconds + 2e-6 * decode_depth


def serve(arrival_s, inputs, outputs, cost_s, slots=4, policy=0, step_tokens=256, wait_s=0.0):
    """The engine's loop, a step at a time. Returns times of first and last tokens, and the steps."""
    table, count = scheduler.new_slots(slots), len(arrival_s)
    first_s, done_s, steps = np.zeros(count), np.zeros(count), []
    now_s, waiting, seated = 0.0, 0, 0

    def seat():
        nonlocal waiting, seated
        while waiting < count and arrival_s[waiting] <= now_s:
            if scheduler.admit(table, policy, waiting, inputs[waiting], outputs[waiting]) == scheduler.FREE:
                break
            waiting, seated = waiting + 1, seated + 1

    while waiting < count or seated:
        if not seated:
            oldest_s = arrival_s[waiting]
            now_s = max(now_s, oldest_s)
            seat()
            while (start_s := scheduler.batch_start_s(now_s, oldest_s, seated, slots, wait_s)) > now_s:
                now_s = min([start_s, *arrival_s[waiting : waiting + 1]])
                seat()
        seat()
        make_up = scheduler.plan_step(table, policy, step_tokens)
        steps.append((now_s, cost_s(*make_up), *make_up))
        now_s += steps[-1][1]
        for slot in range(slots):
            request, first, last = scheduler.advance(table, slot)
            if first:
                first_s[request] = now_s
            if last:
                done_s[request], seated = now_s, seated - 1
    return first_s, done_s, pd.DataFrame(steps, columns=["start_s", "duration_s", *scheduler.MAKE_UP])


def timed(rounds, generates=True, slower=1.0, size_bytes=0.0, cold_start_s=2.0):
    """What the speed stage would bring back, had its rounds run at these multiples of `slower * step_cost_s`."""
    rng = np.random.default_rng(0)
    plans = {
        "single": (np.arange(4) * 100.0, [16, 64, 128, 400], [12] * 4),
        "bulk": (np.zeros(8), rng.integers(20, 300, 8), rng.integers(4, 24, 8)),
        "peak": (np.cumsum(rng.exponential(0.7, 30)), [128] * 30, [8] * 30),
    }
    measurement = Measurement(RoundState(0, len(rounds), len(rounds), threads=(2, 2)))
    facts = {"policy": scheduler.CONTINUOUS, "step_tokens": 256, "placement": "CPU", "build_features": []}
    for pace in rounds:
        results = []
        for scenario, (arrival_s, inputs, outputs) in plans.items():
            settings = {"threads": 2} | ({"offered_rps": 1 / (0.7 * slower)} if scenario == "peak" else {})
            trial = _trial(slower * arrival_s, inputs, np.array(outputs) * generates, slower * pace)
            results.append(Result(scenario, settings, trial, UNDISTURBED))
        figures = {"cold_start_s": cold_start_s * pace, "peak_memory_bytes": size_bytes + 1e8}
        measurement.rounds.append(results)
        measurement.endings.append(Ending(measurement.state, figures, facts | {"cold_file_cache": True}))
    return measurement


def _trial(arrival_s, inputs, outputs, pace):
    first_s, done_s, steps = serve(arrival_s, inputs, outputs, lambda *make_up: pace * step_cost_s(*make_up))
    times_ms = (
        1000 * np.c_[first_s - arrival_s, (done_s - first_s) / np.maximum(outputs - 1, 1), done_s - arrival_s]
    )
    timings = [
        Timing(*request, "ok", *own)
        for *request, own in zip(arrival_s, inputs, outputs, times_ms, strict=True)
    ]
    return Trial(timings, steps.to_dict("records"), done_s.max())


def stage_rows(study, variant, shape, size_bytes, measurement):
    """A variant's rows of each table, as the quantize and speed stages write them."""
    engine = EngineSettings(slots=4, context=512)
    return {
        "variants": [variant_row(variant, "", shape.kind) | {"size_bytes": size_bytes}],
        "speed": tables.speed_rows(study, measurement),
        "engines": [tables.engine_row(variant, shape.kind, engine, measurement, max_context=shape.context)],
        **tables.records(measurement),
    }


def write_rows(run, rows):
    """`rows` has each table's, by variant and machine."""
    for name in {name for own in rows.values() for name in own}:
        parts = [
            pd.DataFrame(own[name]).assign(variant=variant, machine=machine)
            for (variant, machine), own in rows.items()
            if name in own
        ]
        write = run.write_table if name in TABLES else run.write_records
        write(name, pd.concat(parts, ignore_index=True))


def swept(scenario, metric, value, **settings):
    """A row of speed.csv for a sweep, which `timed` does not take."""
    figure = Interval(value, 0.9 * value, 1.1 * value)
    return tables.row(metric, figure, 3, scenario=scenario, **{"threads": 2} | settings)


def study_of(variants=(), **keys):
    """A resolved study. `variants` are names, of which the first is the reference."""
    content = {"workload": {"rate": "1/s"}}
    if variants:
        content |= {
            "model": "owner/model",
            "variants": list(variants),
            "reference": first if isinstance(first := next(iter(variants)), str) else first["name"],
            "sets": [{"name": "text", "kind": "text", "path": "builtin:python-docs"}],
            "gates": [{"set": "text", "metric": "perplexity", "within": "2%"}],
            "machine": {"price": "20/month"},
        }
    return build_study(content | keys)


def write_run(folder, slowness, verdicts=None, rounds=(0.99, 1.0, 1.01), shape=SMALL, machine="local"):
    """`slowness` gives each variant's multiple of `step_cost_s`. Quality passes unless `verdicts` differ."""
    run, study, rows = Run(folder), study_of(slowness), {}
    hardware = {"cpu": "test", "cores": 2, "ram_bytes": 8 * 10**9, "gpu": None, "gpu_memory_bytes": None}
    run.update_manifest(models={"owner/model": {"shape": asdict(shape)}}, hardware={machine: hardware})
    for place, (name, slower) in enumerate(slowness.items()):
        variant = study.variant(name).model_copy(update={"model": "owner/model", "device": "cpu"})
        own = stage_rows(
            study, variant, shape, SIZES[name], timed(rounds, shape.kind.decodes, slower, SIZES[name])
        )
        own["speed"] += [
            swept("thread_sweep", f"{phase}_tokens_per_s", rate * threads / slower, threads=threads)
            for phase, rate in (("prefill", 240), ("decode", 60))
            for threads in (1, 2)
        ]
        gate, verdict = {"set": "text", "metric": "perplexity"}, (verdicts or {}).get(name, "pass")
        rows[name, machine] = own | {
            "gates": [gate | {"verdict": verdict, "reason": f"{name} is 3% worse."} | UNMET.get(verdict, {})],
            "quality": [gate | {"value": 19 + place}],
        }
    write_rows(run, rows)
    return run


def decided(run, variants=(), **keys):
    """The rows of cost.csv by candidate, and decision.json."""
    decision = what_if(study_of(variants, **keys), run)
    table, summary = decision.table, decision.summary
    return {row["candidate"]: row for _, row in table.iterrows()}, summary


def write_log(run, time_s, input_tokens=128.0, output_tokens=32.0):
    columns = {
        "time_s": np.sort(time_s) - min(time_s),
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
    }
    run.write_records("traffic", pd.DataFrame(columns))
    return {"log": "gone.csv"}


SERVED = {"name": "served", "endpoint": "http://127.0.0.1:1/v1"}


def write_endpoint(run, failures=0):
    """Four workers that each take 1 s, and natural answers of 150 and 250 tokens."""
    where = {"variant": "served", "machine": "local"}
    run.write_table("variants", pd.DataFrame([where | {"status": "ok"}]))
    figures = [("concurrency_sweep", n, "requests_per_s", min(n, 4)) for n in (1, 2, 4, 8)]
    speed = pd.DataFrame(
        [*figures, ("peak", None, "latency_ms_p95", 1000)],
        columns=["scenario", "concurrency", "metric", "value"],
    )
    run.write_table(
        "speed", speed.assign(low=speed["value"] * 0.9, high=speed["value"] * 1.1, offered_rps=1, **where)
    )
    request = where | {
        "round": 1,
        "offered_rps": np.nan,
        "status": "ok",
        "input_tokens": 128,
        "output_tokens": 32,
        "ttft_ms": 200,
        "tpot_ms": 800 / 31,
        "latency_ms": 1000,
    }
    requests = [request | {"scenario": name} for name in ("single", "concurrency_sweep") * 3]
    requests += [
        request | {"scenario": "natural", "input_tokens": 140, "output_tokens": n} for n in (150, 250)
    ]
    requests += [request | {"scenario": "single", "status": "failed"}] * failures
    run.write_records("requests", pd.DataFrame(requests))
