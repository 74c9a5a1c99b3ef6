"""Run folders whose step costs are known, made by stepping the scheduler as the real engine does."""

from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from evalkit.core import scheduler
from evalkit.models.shape import Shape
from evalkit.run import Run
from evalkit.stages.cost import what_if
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


def timed(rounds, generates=True):
    """Steps and requests of a speed stage whose rounds run at these multiples of `step_cost_s`."""
    rng = np.random.default_rng(0)
    plans = {
        "single": (np.arange(4) * 100.0, [16, 64, 128, 400], [12] * 4),
        "bulk": (np.zeros(8), rng.integers(20, 300, 8), rng.integers(4, 24, 8)),
        "peak": (np.cumsum(rng.exponential(0.7, 30)), [128] * 30, [8] * 30),
    }
    steps, requests = [], []
    for number, slower in enumerate(rounds, 1):
        for scenario, (arrival_s, inputs, outputs) in plans.items():
            outputs = np.array(outputs) * generates
            first_s, done_s, taken = serve(
                arrival_s, inputs, outputs, lambda *make_up, slower=slower: slower * step_cost_s(*make_up)
            )
            where = {"scenario": scenario, "round": number, "trial": len(steps), "threads": 2}
            steps.append(taken.assign(**where))
            columns = {
                "offered_rps": 1 / 0.7 if scenario == "peak" else np.nan,
                "arrival_s": arrival_s,
                "input_tokens": inputs,
                "output_tokens": outputs,
                "status": "ok",
                "ttft_ms": 1000 * (first_s - arrival_s),
                "tpot_ms": 1000 * (done_s - first_s) / np.maximum(outputs - 1, 1),
                "latency_ms": 1000 * (done_s - arrival_s),
            }
            requests.append(pd.DataFrame(columns | where))
    return pd.concat(steps), pd.concat(requests)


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
    run = Run(folder)
    steps, requests = timed(rounds, shape.task == "generate")
    hardware = {"cpu": "test", "cores": 2, "ram_bytes": 8 * 10**9, "gpu": None, "gpu_memory_bytes": None}
    run.update_manifest(models={"owner/model": {"shape": asdict(shape)}}, hardware={machine: hardware})
    tables = {name: [] for name in ("variants", "gates", "quality", "speed", "engines", "steps", "requests")}
    for place, (name, slower) in enumerate(slowness.items()):
        figures = [
            ("cold_start", 2, "cold_start_s", 2.0),
            ("bulk", 2, "peak_memory_bytes", SIZES[name] + 1e8),
            *(("thread_sweep", n, "prefill_tokens_per_s", 240 * n / slower) for n in (1, 2)),
            *(("thread_sweep", n, "decode_tokens_per_s", 60 * n / slower) for n in (1, 2)),
        ]
        speed = pd.DataFrame(figures, columns=["scenario", "threads", "metric", "value"])
        gate = {"set": "text", "metric": "perplexity"}
        verdict = (verdicts or {}).get(name, "pass")
        engine = {"task": shape.task, "device": "cpu", "policy": "continuous", "slots": 4, "context": 512}
        engine |= {"max_context": shape.context, "step_tokens": 256, "batch_wait_s": 0.0, "threads": 2}
        own = {
            "variants": [{"model": "owner/model", "size_bytes": SIZES[name], "status": "ok"}],
            "gates": [gate | {"verdict": verdict, "reason": f"{name} is 3% worse."} | UNMET.get(verdict, {})],
            "quality": [gate | {"value": 19 + place}],
            "speed": speed.assign(low=speed["value"] * 0.9, high=speed["value"] * 1.1),
            "engines": [engine],
            "steps": steps.assign(duration_s=steps["duration_s"] * slower),
            "requests": requests.assign(arrival_s=requests["arrival_s"] * slower).assign(
                **{column: requests[column] * slower for column in ("ttft_ms", "tpot_ms", "latency_ms")}
            ),
        }
        for table, rows in own.items():
            tables[table].append(pd.DataFrame(rows).assign(variant=name, machine=machine))
    for table, parts in tables.items():
        write = run.write_records if table in ("engines", "steps", "requests") else run.write_table
        write(table, pd.concat(parts, ignore_index=True))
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
        "latency_ms": 1000,
    }
    requests = [request | {"scenario": name} for name in ("single", "concurrency_sweep") * 3]
    requests += [
        request | {"scenario": "natural", "input_tokens": 140, "output_tokens": n} for n in (150, 250)
    ]
    requests += [request | {"scenario": "single", "status": "failed"}] * failures
    run.write_records("requests", pd.DataFrame(requests))
