from itertools import product

import numpy as np
import pytest
from pytest import approx

from evalkit.core.errors import InputError
from evalkit.stages.cost.chain import budget
from evalkit.stages.cost.chain.planning import Group, Plan
from evalkit.study import build_study


def test_a_chain_of_one_is_that_service_by_itself(planned):
    decided, rows = planned(["answer"], "5/s")
    assert (decided.status, rows["answer"].candidate, rows["answer"].note) == (
        "recommended",
        "q8_0@local",
        "",
    )
    assert decided.usd_per_month == 20 * rows["answer"].replicas
    assert decided.latency_ms["latency_ms_p95"] == approx(rows["answer"].latency_ms_p95)


def test_the_chains_percentile_is_not_the_sum_of_its_parts(planned):
    decided, rows = planned(["rewrite", "answer"], "1.2/s", share_machines=False, max_utilization=0.9)
    each = [row.latency_ms_p95 for row in rows.values()]
    assert max(each) < decided.latency_ms["latency_ms_p95"] < 0.97 * sum(each)


def test_the_plan_is_the_cheapest_of_all_fleets_that_meet_the_target(planned, monkeypatch):
    plans, search = [], budget.cheapest_plan
    monkeypatch.setattr(budget, "cheapest_plan", lambda *given: plans.append(search(*given)) or plans[-1])
    keys = {"share_machines": False, "own": {"rewrite": {"machine": {"price": "7/month"}}}}
    loose, _ = planned(["rewrite", "answer"], "6/s", **keys)
    decided, _ = planned(["rewrite", "answer"], "6/s", slo={"latency_p95": "1.05s"}, **keys)
    every = (
        Plan(plans[-1].combination, (Group(("rewrite",), first), Group(("answer",), second)), 0)
        for first, second in product(range(3, 10), range(5, 14))
    )
    cheapest = next(each for each in sorted(every, key=lambda each: each.rank) if each.meets)
    assert loose.usd_per_month < decided.usd_per_month <= 1.05 * cheapest.rank[1]
    assert decided.latency_ms["latency_ms_p95"] <= 1050 < loose.latency_ms["latency_ms_p95"]


def test_an_encoder_that_is_hardly_busy_needs_no_machine_and_slows_its_host(planned):
    shared, rows = planned(["query", "answer"], "0.8/s")
    apart, _ = planned(["query", "answer"], "0.8/s", share_machines=False)
    assert (rows["query"].shares_with, rows["query"].usd_per_month) == ("answer", 0)
    assert (shared.usd_per_month, shared.usd_per_month_apart, apart.usd_per_month) == (20, 40, 40)
    assert shared.latency_ms["latency_ms_p95"] > apart.latency_ms["latency_ms_p95"]
    assert any("Sharing a machine is simulated" in each for each in shared.warnings)


@pytest.mark.parametrize(
    "machine", [{"price": "20/month", "ram": "500MB"}, None], ids=["memory", "another kind"]
)
def test_no_machine_is_shared_that_cannot_hold_both(planned, machine):
    own = {
        "query": {"machine": machine or {"price": "5/month"}},
        "answer": {"machine": machine} if machine else {},
    }
    _, rows = planned(["query", "answer"], "0.8/s", own)
    assert [row.shares_with for row in rows.values()] == [None, None]


def test_calls_multiply_the_load_and_in_turn_the_time(planned):
    def called(**link):
        return planned([{"service": "rewrite"} | link], "3/s")[0]

    once, in_turn, at_once = called(), called(calls=4), called(calls=4, parallel=True)
    assert 3 * once.usd_per_month <= in_turn.usd_per_month == at_once.usd_per_month <= 4 * once.usd_per_month
    assert in_turn.latency_ms["latency_ms_p50"] > 2 * at_once.latency_ms["latency_ms_p50"]


def test_a_target_that_an_idle_chain_misses_has_no_total(planned):
    decided, _ = planned(["rewrite", "answer"], "1/s", slo={"latency_p95": "600ms"})
    assert (decided.status, decided.recommended) == ("none_passes", None) and np.isnan(decided.usd_per_month)
    assert "against a target of 600 ms" in decided.reason


def test_a_service_outside_the_chain_keeps_its_own_traffic(planned):
    own = {"rewrite": {"workload": {"rate": "20/s", "input_tokens": 64, "output_tokens": 16}}}
    decided, rows = planned(["answer"], "0.5/s", own)
    assert rows["answer"].replicas == 1 and rows["rewrite"].replicas > 4
    assert decided.usd_per_month == sum(row.usd_per_month for row in rows.values())


def test_a_service_without_a_price_leaves_the_total_unknown(planned):
    decided, _ = planned(["query", "answer"], "0.5/s", {"query": {"machine": {}}})
    assert np.isnan(decided.usd_per_month) and "price for query" in decided.reason


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"chain": ["anser"]}, "Did you mean 'answer'"),
        ({"workload": {}}, "needs a 'workload'"),
        ({"chain": []}, "that of the 'chain'"),
        ({"model": "org/model"}, "belongs in one of the 'services'"),
        ({"services": {"../up": {"model": "org/model"}}}, "names a folder"),
        ({"services": {"answer": {"model": "org/model", "varaints": []}}}, "services.answer.*varaints"),
        ({"services": {"answer": "missing.yaml"}}, "missing.yaml"),
    ],
)
def test_a_bad_study_is_named(keys, message):
    study = {"services": {"answer": {"model": "org/model"}}, "chain": ["answer"], "workload": {"rate": "1/s"}}
    with pytest.raises(InputError, match=message):
        build_study(study | keys)
