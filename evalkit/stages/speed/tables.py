"""One variant's measurement as rows: of speed.csv, and of the records."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from evalkit.core import scheduler
from evalkit.runtimes.engine import EngineSettings
from evalkit.stages.speed import figures
from evalkit.stages.speed.measurement import Measurement
from evalkit.stages.speed.prompts import NONCE_WORDS
from evalkit.study import Study

SETTINGS = ("threads", "concurrency", "batch_size", "batch_wait_ms", "offered_rps")
_COLD_START = ("process_start_s", "load_s", "first_request_s", "warm_up_s", "cold_start_s")


def speed_rows(study: Study, measurement: Measurement) -> list[dict[str, Any]]:
    endings = measurement.endings
    rows = figures.trial_rows(measurement.results, study.slo.targets_ms, study.speed.watts)
    note = None if endings[-1].facts["cold_file_cache"] else "the file cache may have been warm"
    for metric in _COLD_START:
        values = [ending.figures[metric] for ending in endings if metric in ending.figures]
        rows += figures.repeated(metric, values, scenario="cold_start", note=note)
    for metric in ("peak_memory_bytes", "peak_gpu_memory_bytes"):
        if peaks := [peak for ending in endings if (peak := ending.figures.get(metric, 0)) > 0]:
            rows.append(figures.row(metric, max(peaks), len(peaks), scenario="bulk"))
    for metric in ("recovery_s", "requests_lost"):
        if metric in endings[-1].figures:
            rows.append(figures.row(metric, endings[-1].figures[metric], 1, scenario="failover"))
    return rows


def engine_settings(engine: EngineSettings, measurement: Measurement) -> dict[str, Any]:
    """What an in-process variant really ran with."""
    facts, threads = measurement.endings[-1].facts, measurement.course.threads
    assert threads is not None
    return engine._asdict() | {
        "policy": next(name for name, policy in scheduler.POLICIES.items() if policy == facts["policy"]),
        "step_tokens": facts["step_tokens"],
        "threads": threads[1],
        "prefill_threads": threads[0],
        "placement": facts["placement"],
        "build_features": " ".join(facts["build_features"]),
    }


def records(measurement: Measurement) -> dict[str, list[dict[str, Any]]]:
    requests, steps = [], []
    numbered = [(index, result) for index, results in enumerate(measurement.rounds) for result in results]
    for trial, (index, result) in enumerate(numbered):
        place = {"scenario": result.scenario, "round": index, "trial": trial}
        settings = {name: result.settings.get(name, float("nan")) for name in SETTINGS}
        requests += [place | settings | asdict(timing) for timing in result.trial.timings]
        steps += [place | {"threads": settings["threads"]} | step for step in result.trial.steps]
    return {"requests": requests, "steps": steps}


def prompt_lengths(counted: pd.DataFrame, measurements: list[Measurement]) -> pd.DataFrame:
    """Of the user's own prompts. A guess is scaled to the counts of the first server that gave any."""
    for measurement in () if counted["counted_by"].iloc[0] == "tokenizer" else measurements:
        pairs = [
            (planned, timing.input_tokens - NONCE_WORDS)
            for result in measurement.results
            if result.scenario == "single"
            for planned, timing in zip(result.planned_tokens, result.trial.timings, strict=True)
            if timing.status == "ok" and not timing.counts_estimated
        ]
        if pairs:
            guessed, found = np.sum(pairs, axis=0)
            tokens = np.maximum(np.rint(counted["input_tokens"] * found / guessed), 1).astype(int)
            return counted.assign(input_tokens=tokens, counted_by="server")
    return counted
