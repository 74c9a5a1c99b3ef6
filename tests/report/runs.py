"""Run folders for the report: made-up measurements, under the real gates and the real cost stage."""

from dataclasses import asdict
from itertools import product

import numpy as np
import pandas as pd

from evalkit.run import Note, Run
from evalkit.stages.cost import run_stage
from evalkit.stages.prepare.stage import variant_row
from evalkit.stages.quality.gates import verdicts_of
from evalkit.study import build_study
from tests.cost.runs import ENCODER, SMALL, stage_rows, swept, timed, write_rows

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


def _sweeps(slower, embeds):
    phases = {"prefill_tokens_per_s": 240 / slower} | ({} if embeds else {"decode_tokens_per_s": 60 / slower})
    for count in (1, 2, 4, 8):
        gain = count**0.5
        yield from (
            swept("thread_sweep", metric, rate * gain, threads=count) for metric, rate in phases.items()
        )
        for scenario, setting in [("concurrency_sweep", "concurrency"), ("batch_sweep", "batch_size")][
            : 1 + embeds
        ]:
            yield swept(scenario, "requests_per_s", gain / slower, **{setting: count})
            yield swept(scenario, "latency_ms_p50", 1000 * slower * gain, **{setting: count})
        if embeds:
            yield swept("wait_sweep", "latency_ms_p50", 90 * slower + count, batch_wait_ms=5 * (count - 1))


def _rows(study, variant, shape, slower, size_bytes, loss):
    embeds = not shape.kind.decodes
    measurement = timed((0.97, 1.0, 1.03), not embeds, slower, size_bytes, cold_start_s=1 + size_bytes / 2e8)
    measurement.state.threads = (3, 2)
    for ending in measurement.endings:
        ending.facts["step_tokens"] = 1024
    own = stage_rows(study, variant, shape, size_bytes or None, measurement)
    own["variants"][0]["bits_per_weight"] = 8 * size_bytes / shape.parameters or None
    own["speed"] += _sweeps(slower, embeds) if study.speed.sweeps else ()
    columns = ["set", "metric", "value", "low", "high", "n", "delta", "delta_low", "delta_high"]
    quality = [dict(zip(columns, figures, strict=False)) for figures in _quality(loss, embeds)]
    return own | {"quality": quality, "items": _items(loss)}


def _measure(run, study, measured, machines, shape, lost):
    rows, entries = {}, {}
    for (machine, pace), given in product(machines.items(), study.variants):
        variant = given.model_copy(update={"model": given.model or study.model, "device": "cpu"})
        if variant.name in lost:
            failure = dict(zip(("status", "error"), lost[variant.name], strict=True))
            rows[variant.name, machine] = {"variants": [variant_row(variant, machine, shape.kind) | failure]}
            continue
        slower, size_bytes, loss = measured[variant.name]
        rows[variant.name, machine] = _rows(study, variant, shape, slower * pace, size_bytes, loss)
        if not variant.remote:
            build = {
                "runtime": variant.runtime,
                "path": f"/models/my {variant.precision}.gguf",
                "task": shape.task,
            }
            build |= {"kv_cache": "f16", "gpu_layers": None}
            build["encoder"] = None if shape.kind.decodes else {"pooling": "lasttoken"}
            entries[variant.name] = {"build": build, "sha256": "ab" * 32}
    write_rows(run, rows)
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
