from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from evalkit.runtimes.build import Build
from evalkit.speed.planning import demand_of, plan_for
from evalkit.study import build_study

BUILD = Build("llama.cpp", "", "q8_0", "generate", 8192)


def planned(time_s, input_tokens, own=None, **workload):
    study = build_study({"model": "any/model", "workload": {"log": "x.csv", **workload}})
    log = pd.DataFrame({"time_s": time_s, "input_tokens": input_tokens, "output_tokens": 32.0})
    return plan_for(study, BUILD, demand_of(study, log, own, None))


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


def test_own_prompts_leave_room_for_the_logged_requests_that_are_replayed():
    own = SimpleNamespace(items=[SimpleNamespace(messages=[{"role": "user", "content": "x" * 40}])])
    plan = planned(np.arange(10.0), 1000.0, own)
    assert (plan.engine.context, plan.demand.sizes.tolist()) == (1280, [[10, 32]])


@pytest.mark.parametrize("scale", [0.5, 1, 10])
def test_a_scaled_log_is_replayed_at_the_peak_rate_that_is_reported(scale):
    time_s = np.sort(np.concatenate([np.arange(0, 3600, 10.0), np.linspace(1000, 1059, 114)]))
    demand = planned(time_s, 128.0, scale=scale).demand
    replayed_s = demand.replays["peak"].time_s
    assert len(replayed_s) / np.ptp(replayed_s) == pytest.approx(demand.rates_rps["peak"], rel=0.03)
    assert np.ptp(replayed_s) > 58
