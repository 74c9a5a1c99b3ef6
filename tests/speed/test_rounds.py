"""How the stage spends its time, and what the simulation keeps of an uneven machine."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from evalkit.stages.cost.capacity.engines import ContextLimit, RequestStream, latencies_ms
from evalkit.stages.cost.capacity.fitting import one_stream
from evalkit.stages.cost.capacity.unevenness import measured_unevenness
from evalkit.stages.speed import budgets
from evalkit.study import build_study
from evalkit.study.variants import RUNTIMES
from tests.steps import DOCS, notes, take


def test_a_variant_that_failed_on_quality_leaves_its_time_to_the_contender(tmp_path, monkeypatch):
    monkeypatch.setitem(RUNTIMES, "toy", "tests.toy_runtime:TOY")
    study = {
        "variants": ["toy16", "toy4"],
        "reference": "toy16",
        "sets": [DOCS],
        "workload": {"rate": "5/s", "input_tokens": 24, "output_tokens": 6},
        "speed": {"budget": "30s", "sweeps": False},
    }

    def timed(at_most):
        gates = [{"set": "docs", "metric": "kl_divergence", "at_most": at_most}]
        run = take(tmp_path, "quality speed", **study, gates=gates)
        steps = run.records("steps").groupby("variant")
        return run, steps["duration_s"].sum(), steps["round"].nunique()

    run, seconds, rounds = timed(1e-5)
    assert seconds["toy16"] > 4 * seconds["toy4"] and rounds["toy16"] == 10 > rounds["toy4"] >= 3
    assert "toy4 had failed a quality gate" in notes(run)
    run, relaxed, _ = timed(10)
    assert relaxed["toy4"] > 2 * seconds["toy4"] and "had failed" not in notes(run)


def test_a_server_that_someone_else_runs_gets_no_more_load_for_that():
    content = {"model": "a/b", "variants": ["q8_0", "q4_0", {"name": "api", "endpoint": "http://a/v1"}]}
    verdicts, study = pd.DataFrame({"variant": ["q4_0"], "verdict": "fail"}), build_study(content)
    stated = build_study(content, {"speed.budget": "120s"})
    found = budgets.allot(stated, verdicts, study.variants)
    assert found == {"q8_0": (200, False), "q4_0": (40, True), "api": (120, False)}
    assert budgets.allot(study, verdicts, study.variants) == found | {"q8_0": (120, False)}


def test_a_variant_far_behind_one_that_passes_is_timed_on_only_once_it_could_win(tmp_path, monkeypatch):
    monkeypatch.setitem(RUNTIMES, "toy", "tests.toy_runtime:TOY")
    study = {"variants": ["toy16", "toy4"], "reference": "toy16", "sets": [DOCS], "speed": {"sweeps": False}}
    study["workload"] = {"rate": "1/s", "input_tokens": 400, "output_tokens": 60}

    def timed(at_most):
        gates = [{"set": "docs", "metric": "kl_divergence", "at_most": at_most}]
        run = take(tmp_path, "quality speed cost", **study, gates=gates)
        return run, run.records("steps").groupby("variant")["round"].nunique()

    run, rounds = timed(10)
    assert rounds["toy16"] == 1 < rounds["toy4"] and "since toy4 passes on quality" in notes(run)
    assert run.table("cost")["verdict"].tolist() == ["pass", "pass"]
    run, rounds = timed(1e-5)
    assert rounds["toy16"] >= 3 and "far quicker" not in notes(run)


def test_a_machine_that_is_slow_at_times_has_a_longer_tail_at_the_same_mean_speed():
    real_s = np.tile(np.repeat([0.1, 0.3], [900, 100]), 2)
    uneven = measured_unevenness(real_s, np.full(2000, real_s.mean()))
    steady = one_stream(ContextLimit(), 0.012, 0)
    arrival_s = np.sort(np.random.default_rng(0).uniform(0, 1e7, 4000))
    stream = RequestStream(arrival_s, np.ones(4000, int), np.full(4000, 11), np.ones(4000, bool))
    assert np.percentile(latencies_ms(steady, stream)["latency_ms"], [50, 95]) == pytest.approx(120)
    found = latencies_ms(replace(steady, unevenness=uneven), stream)["latency_ms"]
    assert np.percentile(found, [50, 95]) == pytest.approx([100, 300], rel=0.3)
    assert measured_unevenness(np.full(2000, 0.1), np.full(2000, 0.1)) is None
