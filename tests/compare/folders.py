"""Synthetic run folders whose truth is known. Raw results are made up; their summaries are the stages' own."""

import numpy as np
import pandas as pd

from evalkit.core.stats import proportion_interval
from evalkit.inputs.sets import ReferenceSet
from evalkit.run import Run
from evalkit.stages.quality.stage import apply_gates
from evalkit.stages.speed.tables import repeated, row
from evalkit.study import build_study
from evalkit.tasks.choice import ChoiceItem
from evalkit.tasks.classify import ClassifyItem
from evalkit.tasks.similarity import PairItem
from tests.quality.made_up import Raw, summarize

# Loss in nats a token, about as on SmolLM2-135M; and how far each moves an answer's scores.
LOSS = {"f16": 0.0, "q8_0": 0.004, "q6_k": 0.008, "q4_k_m": 0.05, "q4_0": 0.21, "q2_k": 0.5}
TEXT = {"name": "text", "kind": "text", "path": "/text.txt", "limit": 8}
STUDY = {
    "model": "owner/model",
    "reference": "f16",
    "variants": ["f16", "q8_0"],
    "sets": [TEXT],
    "gates": [{"set": "text", "metric": "perplexity", "within": "2%"}],
    "workload": {"rate": "1/s"},
}
RATES = {
    ("single", "prefill_tokens_per_s"): 400,
    ("single", "decode_tokens_per_s"): 100,
    ("single", "requests_per_s"): 2,
    ("bulk", "requests_per_s"): 4,
}


def _windows(spec, loss, noise, _):
    count = spec.limit
    hardness = np.random.default_rng(0).normal(2.9, 0.5, count)
    harm = loss * noise().normal(1, 0.3, count)
    columns = {"item": map(str, range(count)), "tokens": 255, "bytes": 1100, "nll": 255 * (hardness + harm)}
    columns |= {
        "kl": [np.full(255, abs(each)) for each in harm],
        "same_top": round(255 * (1 - loss**0.5 / 2)),
    }
    return [], Raw(pd.DataFrame(columns), tokenizer="same")


def _margins(spec, loss, noise, sampled):
    """How far the right answer is ahead on each item."""
    size = _group_size(spec)
    count = spec.limit // size
    ease = np.random.default_rng(0).normal(0.5, 1, count) - 2 * (
        "confusing" in f"{spec.template} {spec.system}"
    )
    return np.repeat(ease - loss + loss**0.5 * noise().normal(size=count) / 2 + sampled(count), size)


def _group_size(spec):
    """Items of a group, like questions on one passage, are right or wrong together."""
    return 20 if "group" in spec.columns else 1


def _choices(spec, *how):
    items = [
        ChoiceItem(str(n), str(n // _group_size(spec)), f"q{n}", f"q{n}", ("a", "b"), 0)
        for n in range(spec.limit)
    ]
    logprobs = [np.array([margin - 9, -9]) for margin in _margins(spec, *how)]
    return items, Raw(pd.DataFrame({"item": [item.id for item in items], "logprobs": logprobs}))


def _classes(spec, *how):
    items = [
        ClassifyItem(str(n), str(n // _group_size(spec)), f"t{n}", f"t{n}", "ab"[n % 2])
        for n in range(spec.limit)
    ]
    picks = ["ab"[(n + (margin < 0)) % 2] for n, margin in enumerate(_margins(spec, *how))]
    return items, Raw(pd.DataFrame({"item": [item.id for item in items], "prediction": picks}))


def _pairs(spec, loss, noise, _):
    truth, error = np.random.default_rng(0).random((spec.limit, 2)).T
    items = [PairItem(str(n), str(n), "a", "b", score) for n, score in enumerate(truth)]
    angles = 2 - truth + error / 2 + loss * noise().normal(size=spec.limit)
    vectors = {"text1": np.tile([1.0, 0], (spec.limit, 1)), "text2": np.c_[np.cos(angles), np.sin(angles)]}
    return items, Raw(pd.DataFrame({"item": [item.id for item in items]}), vectors)


def _precision(variant):
    return variant.precision or variant.model  # an endpoint's model is named for what it serves


def write_quality(run, study, random=None, seed=0):
    """With `random`, an endpoint answers differently each time. `seed` draws another model's rounding errors."""
    tables, records = [], []
    for spec in study.sets:
        make = {"text": _windows, "choice": _choices, "classify": _classes, "similarity": _pairs}[spec.kind]
        scored = {}
        for variant in study.variants:
            loss, varies = LOSS[_precision(variant)], random and variant.endpoint
            items, scored[variant.name] = make(
                spec,
                loss,
                lambda loss=loss: np.random.default_rng([seed, int(1000 * loss)]),
                lambda count, varies=varies: random.normal(0, 0.3, count) if varies else 0,
            )
        summary = summarize(ReferenceSet(spec, "", spec.limit, items), [], scored, study.reference)
        tables.append(summary.table)
        records.append(summary.items.assign(set=spec.name))
    run.write_table("quality", pd.concat(tables).assign(machine=study.machine.name))
    run.write_records("items", pd.concat(records).assign(machine=study.machine.name))
    apply_gates(study, run)


def steady(pace=1.0):
    return lambda variant: pace * np.tile([0.99, 1.0, 1.01], (len(RATES), 1))


def noisy(random, pace=1.0, whole_run=0.06, rounds=0.08, spells=0.12):
    """A shared machine: a whole run is a little off, and now and then a neighbour takes most of a round."""
    level = pace * random.lognormal(0, whole_run)

    def paces(variant):
        spoilt = np.where(random.random(3) < spells, random.uniform(0.3, 0.7, 3), 1)
        return level * spoilt * random.lognormal(0, rounds, 3) * random.lognormal(0, 0.04, (len(RATES), 3))

    return paces


def write_speed(run, study, paces, memory_bytes=3e8, errors=0):
    """`paces` gives a variant's multiples of RATES, a column for each round."""
    rows, requests = [], []
    for variant in study.variants:
        place = {"variant": variant.name, "machine": study.machine.name}
        for ((scenario, metric), rate), own in zip(RATES.items(), paces(variant), strict=True):
            (figure,) = repeated(metric, rate * own, scenario=scenario, **place)
            if metric == "requests_per_s":
                figure["n"] = 60
                timed = {"scenario": scenario, "status": "ok", **place}
                requests += [timed | {"round": n, "latency_ms": 500 / pace} for n, pace in enumerate(own)]
            rows.append(figure)
        rows.append(row("peak_memory_bytes", memory_bytes, 3, scenario="bulk", **place))
        rows.append(row("error_rate", proportion_interval(errors, 60), 60, scenario="bulk", **place))
    run.write_table("speed", pd.DataFrame(rows))
    run.write_records("requests", pd.DataFrame(requests))


def write_answer(run, study, replicas=None, too_slow=(), price=20.0):
    """The cheapest that passes wins, and of equals the last."""
    verdicts, rows = run.table("gates").set_index("variant")["verdict"], []
    machine = study.machine.name
    for name in [variant.name for variant in study.variants][::-1]:
        quality, count = verdicts.get(name, "pass"), (replicas or {}).get(name, 1)
        gate = "quality" if quality != "pass" else "latency" if name in too_slow else None
        rows.append(
            {"candidate": f"{name}@{machine}", "variant": name, "machine": machine, "offer": machine}
            | {"replicas": count, "usd_per_month": price * count, "billed_hours": 730 * count}
            | {"verdict": "fail" if gate == "latency" else quality, "failed_gate": gate, "reason": "Why."}
        )
    passing = sorted((each for each in rows if not each["failed_gate"]), key=lambda each: each["replicas"])
    run.write_table("cost", pd.DataFrame(rows))
    winner = passing[0]["candidate"] if passing else None
    run.write_decision(
        {"status": "recommended" if winner else "none_passes", "recommended": winner, "reason": ""}
    )


def write_run(folder, paces=None, answer=None, data="d" * 64, random=None, seed=0, **keys):
    run, study = Run(folder), build_study(STUDY | keys)
    machine = study.machine.name
    run.update_manifest(
        study=study.dump(),
        hardware={machine: {"cpu": "test", "cores": 2}},
        versions={machine: {"llama-cpp-python": "0.3.38"}},
        variants={each.name: {"sha256": f"hash-{_precision(each)}"} for each in study.variants},
        data={spec.name: {"kind": spec.kind, "sha256": data, "labelled": True} for spec in study.sets},
    )
    listed = [{"variant": each.name, "machine": machine, "status": "ok"} for each in study.variants]
    run.write_table("variants", pd.DataFrame(listed))
    write_quality(run, study, random, seed)
    write_speed(run, study, paces or steady())
    write_answer(run, study, **answer or {})
    return run
