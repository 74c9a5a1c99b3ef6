import numpy as np
import pandas as pd
import pytest

from evalkit.inputs.demand import resolve_demand
from evalkit.inputs.logs import RequestLog
from evalkit.runtimes.runtime import Build, runtime_named
from evalkit.stages.speed.planning import plan_for
from evalkit.study import build_study

BUILD = Build(runtime_named("llama.cpp"), "", "q8_0", "generate", 8192)


def planned(time_s, input_tokens, texts=(), sets=(), **workload):
    study = build_study({"model": "any/model", "sets": list(sets), "workload": {"log": "x.csv", **workload}})
    log = pd.DataFrame({"time_s": time_s, "input_tokens": input_tokens, "output_tokens": 32.0})
    counted = pd.DataFrame({"input_tokens": [len(text) for text in texts], "counted_by": "tokenizer"})
    demand = resolve_demand(study, log=RequestLog(log, None, [], ""), counted=counted)
    return plan_for(study, BUILD, demand, texts, counted)


@pytest.mark.parametrize(
    ("count", "long_ones", "tokens", "context"),
    [
        (1000, 1, 7000, 256),
        (5000, 5, 7000, 256),
        (1000, 2, 7000, 7168),  # too many to reject
        (50, 1, 7000, 7168),
        (1000, 1, 400, 512),  # too near the others
        (1000, 100, 9000, 256),  # the model rejects them anyway
    ],
)
def test_a_slot_has_room_for_every_request_but_rare_giants(count, long_ones, tokens, context):
    inputs = np.where(np.arange(count) < long_ones, tokens, 128.0)
    assert planned(np.arange(float(count)), inputs).engine.context == context


@pytest.mark.parametrize(("lengths", "context", "tokens"), [(None, 1280, 1000), ("prompts", 256, 40)])
def test_the_lengths_that_are_priced_are_those_that_are_timed_and_replayed(lengths, context, tokens):
    sets = [{"name": "own", "kind": "choice", "path": "builtin:support-triage"}]
    plan = planned(np.arange(10.0), 1000.0, ["x" * 40], sets, prompts="own", lengths=lengths)
    assert (plan.engine.context, set(plan.profile.sizes[:, 0])) == (context, {tokens})
    assert (plan.profile.prompts.rows is None) == (lengths is None)


def test_any_short_run_of_requests_has_the_workloads_share_of_long_ones():
    profile = planned(np.arange(1000.0), np.where(np.arange(1000) % 10, 20.0, 200.0)).profile
    for seed in range(20):
        assert 1 <= (profile.sizes[profile.spread_rows(20, np.random.default_rng(seed)), 0] == 200).sum() <= 3


@pytest.mark.parametrize("scale", [0.5, 1, 10])
def test_a_scaled_log_is_replayed_at_the_peak_rate_that_is_reported(scale):
    time_s = np.sort(np.concatenate([np.arange(0, 3600, 10.0), np.linspace(1000, 1059, 114)]))
    profile = planned(time_s, 128.0, scale=scale).profile
    replayed_s = profile.replays["peak"].time_s
    assert len(replayed_s) / np.ptp(replayed_s) == pytest.approx(profile.rates_rps["peak"], rel=0.03)
    assert np.ptp(replayed_s) > 58
