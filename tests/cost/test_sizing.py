import numpy as np
import pytest

from evalkit.inputs.demand import stored_demand
from evalkit.inputs.logs import read_log
from evalkit.stages import cost
from evalkit.stages.cost.capacity import sizing
from tests.cost.runs import ENCODER, SMALL, decided, serve, step_cost_s, study_of, write_log, write_run

pytestmark = pytest.mark.slow

ONE = ["q8_0"]
ALONE_S = serve([0.0], [128], [32], step_cost_s)[1][0]


def row_of(run, **keys):
    return decided(run, ONE, **keys)[0]["q8_0@local"]


def test_without_a_target_replicas_carry_the_peak_at_the_allowed_utilization(run):
    capacity = 40 / serve(np.zeros(40), [128] * 40, [32] * 40, step_cost_s)[1].max()
    row = row_of(run, workload={"rate": "2/s", "peak": "20/s"})
    assert row.replicas == np.ceil(20 / (0.7 * capacity))
    assert row.utilization == pytest.approx(2 / (row.replicas * capacity), rel=0.02)
    assert (row.usd_per_month, row.evidence) == (20 * row.replicas, "simulated")


def test_the_fewest_replicas_that_meet_the_target_are_found(run):
    study = study_of(ONE, workload={"rate": "2/s", "peak": "20/s"}, slo={"latency_p95": f"{1.2 * ALONE_S}s"})
    row = cost.what_if(study, run).table.iloc[0]
    builds = cost.read_builds(study, run)
    fewer = sizing.worst_latency(
        builds[0].service.likely, cost.read_traffic(study, run, builds), row.replicas - 1, 8000
    )
    assert row.latency_ms_p95 <= 1200 * ALONE_S < fewer["latency_ms", 95]
    assert row.peak_utilization < 0.6


def test_random_routing_needs_more_replicas_than_taking_turns(run):
    keys = {"workload": {"rate": "10/s"}, "slo": {"latency_p95": "1s"}}
    assert row_of(run, routing="random", **keys).replicas > 1.5 * row_of(run, **keys).replicas


@pytest.mark.parametrize(
    ("target", "verdict"), [(0.7, "fail"), (0.95, "inconclusive"), (1.05, "inconclusive"), (1.5, "pass")]
)
def test_the_idle_replica_decides_the_verdict(tmp_path, target, verdict):
    run = write_run(tmp_path, {"q8_0": 1}, rounds=(0.95, 1, 1.05))
    row = row_of(run, slo={"latency_p95": f"{target * ALONE_S}s"})
    assert (row.verdict, row.latency) == (verdict, verdict)
    assert np.isnan(row.usd_per_month_high) == (verdict == "inconclusive")


def test_noisy_rounds_give_a_range_and_a_tie(tmp_path):
    run = write_run(tmp_path, {"f16": 1.1, "q8_0": 1}, rounds=(0.9, 1, 1.1))
    rows, summary = decided(run, ["f16", "q8_0"], workload={"rate": "50/s"})
    row = rows["q8_0@local"]
    assert row.replicas_low < row.replicas < row.replicas_high
    assert (row.usd_per_month_low, row.usd_per_month_high) == (20 * row.replicas_low, 20 * row.replicas_high)
    assert summary["tie"] and "cannot be told apart" in summary["warnings"][0]


def day_with_a_burst():
    rng = np.random.default_rng(0)
    return np.concatenate([rng.uniform(0, 86400, 20_000), rng.uniform(40_000, 40_010, 100)])


def test_a_burst_that_the_whole_log_hides_still_sets_the_fleet(run):
    workload = write_log(run, day_with_a_burst())
    relaxed, strict = (
        row_of(run, workload=workload),
        row_of(run, workload=workload, slo={"latency_p95": "2s"}),
    )
    assert relaxed.replicas == 2
    assert 4 <= strict.replicas <= 7  # 10 a second against 2.6 for each


@pytest.mark.parametrize("scale", [10, 100])
def test_growth_keeps_the_length_of_a_burst(run, scale):
    workload = write_log(run, day_with_a_burst()) | {"scale": scale}
    assert 3 * scale <= row_of(run, workload=workload, slo={"latency_p95": "2s"}).replicas <= 6 * scale


def test_a_log_of_random_arrivals_agrees_with_its_rate(run):
    workload = write_log(run, np.random.default_rng(0).uniform(0, 3000, 60_000))
    keys = {"slo": {"latency_p95": "0.7s"}}
    logged, stated = row_of(run, workload=workload, **keys), row_of(run, workload={"rate": "21/s"}, **keys)
    assert logged.replicas == pytest.approx(stated.replicas, abs=2)


@pytest.mark.parametrize("scale", [0.001, 1, 1000])
def test_a_log_of_three_requests_can_be_sized(run, scale):
    workload = write_log(run, [0, 1, 30], np.nan, np.nan) | {"scale": scale}
    rows, summary = decided(run, ONE, workload=workload, slo={"latency_p95": "3s"})
    assert rows["q8_0@local"].verdict == "pass" and rows["q8_0@local"].utilization <= 0.7
    assert "The log covers only 30 s" in summary["warnings"][-1]


def test_requests_beyond_the_context_are_shown_and_not_counted_as_served(run):
    workload = write_log(run, np.arange(1000.0), np.where(np.arange(1000) % 4, 2000.0, 9000.0))
    row = row_of(run, workload=workload)
    assert (row.verdict, row.failed_gate) == ("fail", "errors")
    assert "25% of requests are longer than its context of 8,192" in row.reason
    assert row.too_long_share == 0.25
    assert row.usd_per_1k_requests == pytest.approx(row.usd_per_month / (0.75 * 2628), rel=0.01)
    assert row_of(run, workload={"rate": "1/s", "input_tokens": 9000}).verdict == "fail"


def test_an_encoder_truncates_and_its_first_token_is_its_latency(tmp_path):
    run = write_run(tmp_path, {"q8_0": 1}, shape=ENCODER)
    row = row_of(
        run, workload={"rate": "1/min", "input_tokens": 900}, slo={"ttft_p95": "1s", "tpot_p95": "1ms"}
    )
    assert row.verdict == "pass" and "100% of inputs are cut" in row["flags"]
    assert (
        row.ttft_ms_p50
        == row.latency_ms_p50
        == pytest.approx(1000 * step_cost_s(0, 0, 1, 256, 256**2 / 2), 0.01)
    )


def test_a_real_trace_is_priced_by_its_own_tokens(run, shared_data):
    run.write_records("traffic", read_log(shared_data / "traffic/AzureLLMInferenceTrace_conv.csv").requests)
    api = {"name": "api", "input_price": "1/Mtok", "output_price": "2/Mtok"}
    rows, _ = decided(run, ONE, workload={"log": "gone.csv"}, slo={"latency_p95": "60s"}, offers=[api])
    assert rows["api"].usd_per_month == pytest.approx(
        19366 / 3501.7 * 2.628 * (1154.7 + 2 * 211.1), rel=0.001
    )
    assert rows["q8_0@local"].latency_ms_p95 <= 60_000


def log_with_long_ones(run, count, long_ones, tokens=7000.0):
    return write_log(run, np.arange(float(count)), np.where(np.arange(count) < long_ones, tokens, 128.0))


def test_one_giant_in_a_log_does_not_set_the_memory_of_every_slot(run):
    api = {"name": "api", "variant": "q8_0", "input_price": "1/Mtok", "output_price": "1/Mtok"}
    keys = {"machine": {"price": "20/month", "ram": "400MB"}, "offers": [api]}
    usual = row_of(run, workload=log_with_long_ones(run, 1000, 0), **keys)
    workload = log_with_long_ones(run, 1000, 1)
    rows, summary = decided(run, ONE, workload=workload, **keys)
    row = rows["q8_0@local"]
    assert (row.verdict, row.memory_bytes) == ("pass", usual.memory_bytes)
    assert (row.too_long_share, rows["q8_0@api"].too_long_share) == (pytest.approx(0.001), 0)
    assert "0.1% of requests are longer than its context of 512 tokens" in summary["warnings"][0]
    assert "To serve them, run with speed.context=7168" in summary["warnings"][1]
    served = row_of(run, workload=workload, speed={"context": 7168}, **keys)
    assert (served.failed_gate, served.too_long_share) == ("memory", 0) and "speed.context" in served.cure
    study = study_of(ONE, workload=workload, **keys)
    look = cost.first_look(study, {"q8_0": SMALL}, stored_demand(study, run, generates=True))
    assert look["memory_bytes"][0] < 260e6


@pytest.mark.parametrize(("count", "long_ones"), [(1000, 2), (50, 1)])
def test_long_requests_too_common_to_reject_are_named_as_what_sets_the_memory(run, count, long_ones):
    row = row_of(run, workload=log_with_long_ones(run, count, long_ones))
    assert row.too_long_share == 0
    assert "memory for 7,032 tokens, though 95% of requests fit in 160" in row["flags"]


def test_a_fleet_that_meets_the_target_only_by_taking_turns_says_what_chance_would_take(run):
    keys = {"workload": {"rate": "10/s"}, "slo": {"latency_p95": "1s"}}
    turns, chance = row_of(run, **keys), row_of(run, routing="random", **keys)
    assert f"not at random. {chance.replicas - turns.replicas} more replicas" in turns["flags"]
    assert "in turn" not in chance["flags"]
    assert "in turn" not in str(row_of(run, workload={"rate": "10/s"}, slo={"latency_p95": "60s"})["flags"])


def test_a_fleet_that_meets_the_target_only_at_the_timed_speed_says_what_a_slower_one_takes(run, tmp_path):
    keys = {"workload": {"rate": "10/s"}, "slo": {"latency_p95": "1s"}}
    row, slower = row_of(run, **keys), row_of(write_run(tmp_path / "slower", {"q8_0": 1.2}), **keys)
    assert "if it runs 20% slower than it was timed" in row["flags"]
    assert f"at times. {slower.replicas - row.replicas} more replica" in row["flags"]
    noisy = row_of(write_run(tmp_path / "noisy", {"q8_0": 1}, rounds=(0.85, 1, 1.15)), **keys)
    assert f"as its measurements allow. {noisy.replicas_high - noisy.replicas} more" in noisy["flags"]
    assert "No number of replicas" in row_of(run, slo={"latency_p95": f"{1.1 * ALONE_S}s"})["flags"]
    assert "slower" not in str(row_of(run, slo={"latency_p95": "60s"})["flags"])
