"""Run folders for the report: made-up measurements, under the real gates and the real cost stage."""

from dataclasses import asdict

import numpy as np
import pandas as pd

from evalkit.core.stats import quantile_interval
from evalkit.run import Note, Run
from evalkit.stages.cost import run_stage
from evalkit.stages.quality.gates import verdicts_of
from evalkit.study import build_study
from tests.cost.runs import ENCODER, SMALL, timed

PROMPT = "SECRET-PROMPT <script>window.hacked = 1</script> costs $5 or $6, *now* | later"
ANSWER = "SECRET-ANSWER <img src=x onerror='window.hacked = 1'>"
HOSTILE = [
    "<script>window.hacked=1</script>",
    "$x$",
    r"$\frac{$",
    "*a*",
    "a|b",
    "_under",
    "=1+1",
    "日本語のモデル",
]
HOSTILE += [
    f"a-very-long-name-that-someone-chose-{middle}-for-a-variant-of-a-model-in-a-study" for middle in "abcd"
]
# Each variant's time as a multiple of the known step costs, its size, and its perplexity over the reference's.
USUAL = {
    "f16": (2.0, 270e6, 0),
    "q8_0": (1.0, 145e6, 0.007),
    "q4_k_m": (0.9, 105e6, 0.051),
    "q4_0": (0.5, 92e6, 0.24),
}
SETS = [
    {"name": "text", "kind": "text", "path": "builtin:python-docs"},
    {"name": "triage", "kind": "choice", "path": "/data/triage.csv"},
]
OFFERS = [
    {"name": "t4", "catalog": "aws/g4dn.xlarge", "variant": "q8_0", "price": "0.04/hour"},
    {
        "name": "api",
        "input_price": "0.15/Mtok",
        "output_price": "0.60/Mtok",
        "assume": ["quality", "latency"],
    },
]


def _quality(loss, embeds):
    if embeds:
        cosine = 1 - loss / 10
        return [
            ("text", "cosine_to_reference", cosine, cosine - loss / 100, cosine + loss / 100, 200, -loss / 10)
        ]
    value, delta, reach = 19.1 * (1 + loss), 19.1 * loss, 19.1 * (0.003 + loss / 8) * bool(loss)
    flips = 0.06 * bool(loss)
    return [
        ("text", "perplexity", value, 0.8 * value, 1.25 * value, 8, delta, delta - reach, delta + reach),
        (
            "triage",
            "accuracy",
            0.5 - loss / 4,
            0.33,
            0.66,
            40,
            -loss / 4,
            -loss / 4 - flips,
            flips - loss / 4,
        ),
    ]


def _items(loss):
    answers = [ANSWER if index < 4 and loss else "billing" for index in range(40)]
    return pd.DataFrame({"item": map(str, range(40)), "answer": answers}).assign(
        set="triage", prompt=PROMPT, reference_answer="billing", expected="billing",
        change=[-float(answer == ANSWER) for answer in answers],
    )  # fmt: skip


def _speed(slower, size_bytes, requests, embeds, sweeps):
    def row(scenario, metric, value, **settings):
        ends = {"value": value, "low": 0.93 * value, "high": 1.08 * value}
        return {"scenario": scenario, "metric": metric, **ends, "n": 3, "threads": 2, **settings}

    phases = {"prefill_tokens_per_s": 240 / slower} | ({} if embeds else {"decode_tokens_per_s": 60 / slower})
    rows = [
        row("cold_start", "cold_start_s", 1 + size_bytes / 2e8),
        row("bulk", "peak_memory_bytes", size_bytes + 1e8),
        row("bulk", "requests_per_s", 2.4 / slower),
        *(row("single", metric, 2 * rate) for metric, rate in phases.items()),
    ]
    for scenario, own in requests.groupby("scenario"):
        for metric in ("latency_ms_p50", "latency_ms_p95", "ttft_ms_p50"):
            figure = quantile_interval(own[metric[:-4]].to_numpy(), int(metric[-2:]) / 100)._asdict()
            rows.append(
                row(scenario, metric, 0, offered_rps=own["offered_rps"].mean()) | figure | {"n": len(own)}
            )
    for count in (1, 2, 4, 8) if sweeps else ():
        gain = count**0.5
        rows += [row("thread_sweep", metric, rate * gain, threads=count) for metric, rate in phases.items()]
        for scenario, setting in [("concurrency_sweep", "concurrency"), ("batch_sweep", "batch_size")][
            : 1 + embeds
        ]:
            rows.append(row(scenario, "requests_per_s", gain / slower, **{setting: count}))
            rows.append(row(scenario, "latency_ms_p50", 1000 * slower * gain, **{setting: count}))
        if embeds:
            rows.append(
                row("wait_sweep", "latency_ms_p50", 90 * slower + count, batch_wait_ms=5 * (count - 1))
            )
    return pd.DataFrame(rows).assign(evidence="measured")


def _measure(run, study, measured, machines, shape, lost):
    embeds, tables, entries = shape.task == "embed", {}, {}
    steps, requests = timed((0.97, 1.0, 1.03), not embeds)
    for machine, pace in machines.items():
        for variant in study.variants:
            slower, size_bytes, loss = measured[variant.name]
            slower *= pace
            status, error = lost.get(variant.name, ("ok", None))
            row = {
                "model": variant.model or study.model,
                "runtime": variant.runtime,
                "precision": variant.precision,
            }
            row |= {"status": status, "error": error, "task": shape.task, "device": "cpu"}
            own = {"variants": [row]}
            if not error:
                times = ("arrival_s", "ttft_ms", "tpot_ms", "latency_ms")
                slowed = requests.assign(**{name: requests[name] * slower for name in times})
                slowed["offered_rps"] /= slower
                engine = {
                    "task": shape.task,
                    "device": "cpu",
                    "policy": "continuous",
                    "slots": 4,
                    "context": 512,
                }
                engine |= {"max_context": shape.context, "step_tokens": 1024, "batch_wait_s": 0.0}
                columns = ["set", "metric", "value", "low", "high", "n", "delta", "delta_low", "delta_high"]
                own |= {
                    "quality": [
                        dict(zip(columns, figures, strict=False)) for figures in _quality(loss, embeds)
                    ],
                    "items": _items(loss),
                    "speed": _speed(slower, size_bytes, slowed, embeds, study.speed.sweeps),
                    "requests": slowed,
                    "steps": steps.assign(duration_s=steps["duration_s"] * slower),
                    "engines": [engine | {"threads": 2, "prefill_threads": 3}],
                }
            if not (error or variant.endpoint):
                row |= {"size_bytes": size_bytes, "bits_per_weight": 8 * size_bytes / shape.parameters}
                build = {
                    "runtime": variant.runtime,
                    "path": f"/models/my {variant.precision}.gguf",
                    "task": shape.task,
                }
                build |= {
                    "kv_cache": "f16",
                    "gpu_layers": None,
                    "encoder": {"pooling": "lasttoken"} if embeds else None,
                }
                entries[variant.name] = {"build": build, "sha256": "ab" * 32}
            for name, rows in own.items():
                tables.setdefault(name, []).append(
                    pd.DataFrame(rows).assign(variant=variant.name, machine=machine)
                )
    for name, parts in tables.items():
        write = run.write_table if name in ("variants", "quality", "speed") else run.write_records
        write(name, pd.concat(parts, ignore_index=True))
    hardware = {"cpu": "Test CPU", "cores": 2, "ram_bytes": 8 * 10**9, "gpu": None, "gpu_memory_bytes": None}
    run.update_manifest(
        variants=entries,
        models={study.model: {"shape": asdict(shape), "sha256": "cd" * 32}} if study.model else {},
        hardware=dict.fromkeys(machines, hardware),
        versions={machine: {"llama-cpp-python": "0.3.38"} for machine in machines},
        data={spec.name: {"sha256": "ef" * 32} for spec in study.sets},
    )
    run.write_table("gates", verdicts_of(study, run))


def write_run(folder, measured=USUAL, machines=None, shape=SMALL, lost=None, log=None, **keys):
    """A decided run. `machines` gives each one's time as a multiple, and `lost` a variant's status and error."""
    content = {"name": "support bot", "workload": {"rate": "1/s", "peak": "3/s"}}
    if measured:
        content |= {
            "model": "owner/Small-135M",
            "variants": [{"name": name, "precision": name if name in USUAL else "q8_0"} for name in measured],
            "reference": next(iter(measured)),
            "sets": SETS,
            "gates": [{"set": "text", "metric": "perplexity", "within": "2%"}],
            "slo": {"latency_p95": "4s", "ttft_p95": "2s"},
            "machine": {"name": "vps", "price": "20/month"},
            "speed": {"sweeps": False},
        }
    run, study = Run(folder), build_study(content | keys)
    request = {"study": study.dump(), "study_file": None, "folder": str(folder), "overrides": {}}
    command = "evalkit run study.yaml --set 'sets.triage.system=SECRET-SYSTEM' --set workload.rate=1/s"
    run.update_manifest(
        study=study.dump(), request=request, command=command, created="2026-03-04T05:06:07+00:00"
    )
    if measured:
        _measure(run, study, measured, machines or {study.machine.name: 1}, shape, lost or {})
        grouped = Note("triage: Items form 4 groups, by the column 'SECRET-COLUMN'.")
        run.set_notes("quality", [grouped, Note("triage, q8_0: 3 of 40 inputs were truncated.")])
    if log is not None:
        run.write_records(
            "traffic", pd.DataFrame({"time_s": log, "input_tokens": 100.0, "output_tokens": 20.0})
        )
        run.update_manifest(
            traffic={"start": "2026-03-01T00:00:00", "notes": ["Dropped 1 row."], "sha256": "12" * 32}
        )
    run_stage(study, run)
    return run


def _day_of_requests():
    time_s = np.sort(np.random.default_rng(0).triangular(0, 50_000, 86_400, 3000))
    return time_s - time_s[0]


_EMBEDDING = {
    "shape": ENCODER,
    "sets": SETS[:1],
    "gates": [{"set": "text", "metric": "cosine_to_reference", "at_least": 0.99}],
}
_PAIR = {name: USUAL[name] for name in ("f16", "q8_0")}
CASES = {
    "usual": {"offers": OFFERS, "workload": {"rate": "2/s", "peak": "3/s"}},
    "offers only": {
        "measured": None,
        "offers": [{"name": "box", "price": "0.5/hour", "capacity": "20/s"}, {**OFFERS[1], "assume": []}],
    },
    "endpoints only": {
        "measured": {"ours": (1, 0, 0), "theirs": (0.5, 0, 0.007)},
        "model": None,
        "variants": [{"name": name, "endpoint": "http://127.0.0.1:1/v1"} for name in ("ours", "theirs")],
        "speed": {},
        "workload": {"rate": "1/s", "peak": "3/s", "output_tokens": 12},
        "offers": [{"name": "box", "variant": "ours", "price": "50/month"}],
    },
    "bulk embeddings": _EMBEDDING
    | {
        "workload": {"bulk": {"items": "2M", "deadline": "8h", "every": "1 week"}, "output_tokens": 0},
        "machine": {"name": "vps", "price": "0.09/hour"},
        "slo": {},
        "speed": {},
    },
    "log": {"measured": _PAIR, "log": _day_of_requests(), "workload": {"log": "/logs/day.csv"}},
    "failures": {
        "lost": {
            "q4_k_m": ("failed", "HTTP 400: SECRET-ECHO is too long."),
            "q4_0": ("skipped", "It needs 9 GB."),
        }
    },
    "nothing passes": {"measured": _PAIR, "slo": {"latency_p95": "50ms"}},
    "only trust passes": {"offers": OFFERS[1:], "slo": {"latency_p95": "50ms"}},
    "no prices": {"measured": _PAIR, "machine": {}},
    "twelve hostile names": {
        "measured": {
            name: (2 / (1 + place / 3), 3e8 / (1 + place), place**2 / 600)
            for place, name in enumerate(HOSTILE)
        },
        "name": "<b>$study$</b>",
        "speed": {},
    },
    "two machines": {
        "measured": _PAIR,
        "machines": {"vps": 1, "big": 0.3},
        "offers": [{"name": "big", "price": "45/month"}],
    },
}
