"""Made-up measurements, written as the files of format 1.

This uses no code of evalkit, on purpose: the records would move with whatever made their input.
"""

import json
from functools import cache

import numpy as np
import pandas as pd

GENERATOR = {"task": "generate", "parameters": 134_515_008, "layers": 30, "hidden": 576, "heads": 9}
GENERATOR |= {"kv_heads": 3, "head_dim": 64, "feed_forward": 1536, "vocabulary": 49152, "context": 8192}
ENCODER = GENERATOR | {"task": "embed", "parameters": 22_000_000, "layers": 6, "context": 256}
# By precision, or by the model of an endpoint: a multiple of the step times, the size, and the loss in quality.
FORMS = {
    "fp32": (3.0, 540e6, 0),
    "f16": (2.0, 270e6, 0),
    "q8_0": (1.0, 145e6, 0.007),
    "q5_k_m": (0.6, 112e6, 0.018),
    "q4_0": (0.5, 92e6, 0.24),
}
COLUMNS = {
    "variants": "variant machine model runtime precision size_bytes bits_per_weight status error",
    "quality": "variant machine set metric value low high n delta delta_low delta_high",
    "speed": "variant machine scenario threads concurrency batch_size offered_rps metric value low high n evidence",
}
ROUNDS, SLOTS = (0.97, 1.0, 1.03), 4


def scattered(count, step=0.6180339887):
    """Shares from 0 to 1 in no order, which owe nothing to a random generator."""
    return np.arange(1, count + 1) * step % 1


def _served(arrival_s, inputs, outputs, pace):
    """The requests and steps of an engine that batches continuously."""
    first_s, done_s, made, steps = {}, {}, {}, []
    waiting, now_s = list(range(len(inputs))), 0.0
    while waiting or made:
        now_s = now_s if made else max(now_s, arrival_s[waiting[0]])
        new = [each for each in waiting[: SLOTS - len(made)] if arrival_s[each] <= now_s]
        step = {
            "decode_seqs": len(made),
            "decode_depth": sum(inputs[each] + count for each, count in made.items()),
            "prefill_seqs": len(new),
            "prefill_tokens": sum(inputs[each] for each in new),
            "prefill_depth": sum(inputs[each] ** 2 // 2 for each in new),
        }
        seconds = pace * (0.005 + np.dot(list(step.values()), [3e-3, 2e-6, 1e-3, 1.5e-3, 4e-7]))
        steps.append({"start_s": now_s, "duration_s": seconds, **step})
        now_s += seconds
        first_s |= dict.fromkeys(new, now_s)
        made, waiting = {each: made.get(each, 0) + 1 for each in [*made, *new]}, waiting[len(new) :]
        done_s |= dict.fromkeys(made, now_s)
        made = {each: count for each, count in made.items() if count < outputs[each]}
    first, done = (np.array([times[each] for each in range(len(inputs))]) for times in (first_s, done_s))
    requests = {"arrival_s": arrival_s, "input_tokens": inputs, "output_tokens": outputs, "status": "ok"}
    # Without a part that the pace does not scale, variants would tie, and the CPU's last bit would rank them.
    requests |= {"ttft_ms": 1e3 * (first - arrival_s) + 1, "latency_ms": 1e3 * (done - arrival_s) + 1}
    requests["tpot_ms"] = 1e3 * (done - first) / np.maximum(outputs - 1, 1) if outputs.any() else np.nan
    return pd.DataFrame(requests), pd.DataFrame(steps)


@cache
def _timed(pace, generates):
    gaps_s = -0.7 * pace * np.log(scattered(24))
    trials = [
        ("single", 1, np.arange(4) * 100.0, [32, 64, 128, 240], [32] * 4),
        ("bulk", SLOTS, np.zeros(8), 20 + 220 * scattered(8), 8 + 32 * scattered(8, 0.4142)),
        ("peak", np.nan, gaps_s.cumsum(), [128] * 24, [32] * 24),
        *(
            ("concurrency_sweep", count, np.zeros(count), [128] * count, [32] * count)
            for count in (1, 2, 4, 8)
        ),
    ]
    requests, steps = [], []
    for number, drift in enumerate(ROUNDS):
        for scenario, clients, arrival_s, inputs, outputs in trials:
            sizes = np.array(inputs, int), np.array(outputs, int) * generates
            own, taken = _served(arrival_s, *sizes, pace * drift)
            place = {"scenario": scenario, "round": number, "trial": len(steps), "threads": 2}
            offered = 1 / (0.7 * pace) if scenario == "peak" else np.nan
            requests.append(own.assign(**place, concurrency=clients, offered_rps=offered))
            steps.append(taken.assign(**place))
    return pd.concat(requests, ignore_index=True), pd.concat(steps, ignore_index=True)


def _speed(requests, pace, size_bytes, generates):
    def row(scenario, metric, value, **settings):
        ends = {"value": value, "low": 0.93 * value, "high": 1.08 * value}
        return {"scenario": scenario, "metric": metric, **ends, "n": 3, "threads": 2, **settings}

    rows = [row("cold_start", "cold_start_s", 1 + size_bytes / 2e8)]
    rows += [row("bulk", "peak_memory_bytes", size_bytes + 1e8)] if size_bytes else []
    for phase, rate in {"prefill": 600, "decode": 110 * generates}.items():
        metric = f"{phase}_tokens_per_s"
        rows += [row("single", metric, rate / pace)] if rate else []
        for threads in (1, 2) if rate and size_bytes else ():
            rows.append(row("thread_sweep", metric, rate / pace * (threads / 2) ** 0.8, threads=threads))
    for (scenario, clients), own in requests.groupby(["scenario", "concurrency"], dropna=False):
        settings = {"concurrency": clients, "offered_rps": own["offered_rps"].max(), "n": len(own)}
        for metric in ("latency_ms_p50", "latency_ms_p95", "ttft_ms_p50", "ttft_ms_p95"):
            rows.append(row(scenario, metric, own[metric[:-4]].quantile(int(metric[-2:]) / 100), **settings))
        if scenario in ("bulk", "concurrency_sweep"):
            rate = 1e3 * len(own) / len(ROUNDS) / own["latency_ms"].max()
            rows.append(row(scenario, "requests_per_s", rate, **settings))
    return pd.DataFrame(rows).assign(evidence="measured")


def _quality(spec, loss, generates):
    """A metric's value, how far its interval reaches, its count, and the same for its change."""
    if not generates:
        figures = {"cosine_to_reference": (1 - loss / 10, loss / 100, 200, -loss / 10, loss / 100)}
    elif spec["kind"] == "text":
        reach = 19.1 * (0.003 + loss / 8) * bool(loss)
        figures = {"perplexity": (19.1 * (1 + loss), 3.8, 8, 19.1 * loss, reach)}
    else:
        value = 0.27 if spec["name"] == "hard" else 0.8
        figures = {"accuracy": (value - loss / 2, 0.12, 40, -loss / 2, 0.06 * bool(loss))}
    return [
        {"set": spec["name"], "metric": metric, "value": value, "low": value - reach, "high": value + reach}
        | {"n": n, "delta": delta, "delta_low": delta - paired, "delta_high": delta + paired}
        | {"unseen": 0, "note": None, "total": 5 * n, "trivial": 0.25 if metric == "accuracy" else None}
        for metric, (value, reach, n, delta, paired) in figures.items()
    ]


def _items(spec, loss):
    changed = [index < (1 + 5 * loss) * bool(loss) for index in range(40)]
    return [
        {"set": spec["name"], "item": str(index), "prompt": f"Private question {index}?"}
        | {"answer": "refund" if wrong else "billing", "reference_answer": "billing", "expected": "billing"}
        | {"change": -float(wrong)}
        for index, wrong in enumerate(changed)
    ]


def _measure(study, variant, pace, shape, lost, failing):
    """One variant's rows of each table, and its entry in the manifest."""
    generates, served = shape["task"] == "generate", "endpoint" in variant
    slower, size_bytes, loss = FORMS[variant.get("precision") or variant["model"]]
    runtime = "endpoint" if served else "transformers" if variant["precision"] == "fp32" else "llama.cpp"
    listed = {"model": variant["model"], "runtime": runtime, "precision": variant.get("precision")}
    listed |= {"status": "ok", "device": None if served else "cpu", "task": shape["task"], "failed_in": None}
    if lost:
        return {"variants": [listed | dict(zip(("status", "failed_in", "error"), lost, strict=True))]}, {}
    requests, steps = _timed(slower * pace, generates)
    engine = {"runtime": runtime, "task": shape["task"], "device": listed["device"], "policy": "continuous"}
    engine |= {
        "slots": SLOTS,
        "context": min(512, shape["context"]),
        "step_tokens": 2048,
        "batch_wait_s": 0.0,
    }
    engine |= {"max_context": shape["context"], "threads": 2, "prefill_threads": 2}
    failed = (requests["scenario"] == "peak") & (scattered(len(requests)) < failing)
    tables = {
        "variants": [listed],
        "quality": [row for spec in study["sets"] for row in _quality(spec, loss, generates)],
        "items": [row for spec in study["sets"] if spec["kind"] == "choice" for row in _items(spec, loss)],
        "speed": _speed(requests, slower * pace, 0 if served else size_bytes, generates),
        "requests": requests.assign(status=np.where(failed, "failed", "ok")),
    }
    if served:
        engine = dict.fromkeys(engine) | {"runtime": runtime, "task": shape["task"]}
        return tables | {"engines": [engine]}, {"model": variant["model"], "usd_per_mtok": []}
    listed |= {
        "size_bytes": int(size_bytes),
        "bits_per_weight": round(8 * size_bytes / shape["parameters"], 3),
    }
    build = {"runtime": runtime, "path": f"/models/{variant['name']}", "precision": variant["precision"]}
    build |= {"task": shape["task"], "context": shape["context"], "key": variant["name"], "device": "cpu"}
    build |= {"gpu_layers": None, "kv_cache": "f16", "trust_remote_code": False}
    build["encoder"] = None if generates else {"pooling": "mean"}
    entry = {"build": build, "sha256": "ab" * 32, "model": "cd" * 32}
    return tables | {"engines": [engine], "steps": steps}, entry


def write(folder, study, pace=1.0, encoder=False, lost=(), failing=(), untimed=(), notes=()):
    """A run that was measured, and not yet decided.

    `pace` is this machine's multiple of the step times. By variant, `lost` has a status, a stage and an error, and
    `failing` the share of its load test that failed. Those in `untimed` were only scored.
    """
    shape, machine = ENCODER if encoder else GENERATOR, study.get("machine", {}).get("name", "local")
    manifest = {"format_version": 1, "study": study, "created": "2026-03-04T05:06:07+00:00"}
    manifest["request"] = {"study": study, "study_file": None, "folder": "/studies", "overrides": {}}
    manifest["command"] = "evalkit run study.yaml --set 'sets.triage.system=Private orders' --set seed=0"
    manifest |= {"defaults": ["max_utilization: 0.7"], "traffic": {}, "notes": dict(notes)}
    tables, entries = {}, {}
    for variant in study.get("variants", ()):
        name = variant["name"]
        own, entries[name] = _measure(
            study, variant, pace, shape, dict(lost).get(name), dict(failing).get(name, 0)
        )
        for table, rows in own.items():
            if len(rows) and (name not in untimed or table in ("variants", "quality", "items")):
                tables.setdefault(table, []).append(pd.DataFrame(rows).assign(variant=name, machine=machine))
    (folder / "records").mkdir(parents=True)
    for name, parts in tables.items():
        table = pd.concat(parts, ignore_index=True)
        if name in COLUMNS:
            columns = list(dict.fromkeys([*COLUMNS[name].split(), *table]))
            table.reindex(columns=columns).to_csv(folder / f"{name}.csv", index=False)
        else:
            table.to_parquet(folder / "records" / f"{name}.parquet")
    if entries:
        hardware = {"cpu": "Some CPU", "instruction_sets": ["avx2"], "cores": 2, "ram_bytes": 8 * 10**9}
        hardware |= {"gpu": None, "gpu_memory_bytes": None, "gpu_driver": None, "system": "Linux"}
        model = {"sha256": "cd" * 32, "shape": shape, "commit": None}
        manifest |= {
            "variants": entries,
            "models": {study["model"]: model} if "model" in study else {},
            "hardware": {machine: hardware},
            "versions": {machine: {"llama-cpp-python": "0.3.38"}},
            "data": {
                spec["name"]: {"kind": spec["kind"], "sha256": "ef" * 32, "labelled": spec["kind"] != "text"}
                for spec in study["sets"]
            },
        }
    (folder / "manifest.json").write_text(json.dumps(manifest))


def write_log(file):
    """A day of requests that is busiest in the afternoon, with a few that are too long for the model."""
    shares = np.sort(scattered(3000))
    time_s = 86_400 * (shares + np.sin(2 * np.pi * shares) / 8)
    inputs = np.where(np.arange(3000) % 500 == 7, 9000, 40 + 160 * scattered(3000, 0.4142))
    rows = {"time": pd.Timestamp("2026-03-02") + pd.to_timedelta(time_s.round(), "s")}
    rows |= {
        "input_tokens": inputs.astype(int),
        "output_tokens": (8 + 32 * scattered(3000, 0.7321)).astype(int),
    }
    pd.DataFrame(rows).to_csv(file, index=False)


def write_llama_bench(file):
    run = {"model_filename": "small-Q8_0.gguf", "model_type": "llama Q8_0", "model_n_params": 134_515_008}
    run |= {"cpu_info": "Their CPU", "n_threads": 4}
    tests = [{"n_prompt": 512, "n_gen": 0}, {"n_prompt": 0, "n_gen": 128}]
    file.write_text(json.dumps([run | test | {"samples_ns": [5.0e8, 5.2e8, 5.1e8]} for test in tests]))
