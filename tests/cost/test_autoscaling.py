import numpy as np
from pytest import approx

from tests.cost.runs import decided, write_log

DAY_S = 86_400


def fixed_and_scaled(run, rate_rps, cold_start="2min", **keys):
    """`rate_rps` is by the second of a day."""
    rng, seconds = np.random.default_rng(0), np.arange(DAY_S)
    times_s = np.repeat(seconds, rng.poisson(rate_rps(seconds)))
    workload = write_log(run, times_s + rng.random(len(times_s)))
    machine = {"price": "20/month", "autoscale": True, "cold_start": cold_start}
    rows, decision = decided(run, ["q8_0"], workload=workload, machine=machine, **keys)
    return rows["q8_0@local"], rows["q8_0@local+autoscale"], decision


def test_a_fleet_that_follows_a_daily_wave_costs_about_its_mean_and_keeps_the_target(run):
    def wave(second):
        return 6.5 - 6 * np.cos(2 * np.pi * second / DAY_S)

    fixed, scaled, decision = fixed_and_scaled(run, wave, slo={"latency_p95": "3s"})
    assert 6.5 / 12.5 * 0.85 < scaled.usd_per_month / fixed.usd_per_month < 0.75
    assert fixed.latency_ms_p95 <= scaled.latency_ms_p95 <= 3000
    assert decision["recommended"] == scaled.candidate and scaled.utilization > fixed.utilization


def test_a_jump_that_comes_before_the_machines_saves_nothing_under_a_target(run):
    def jump(second):
        return np.where((second // 3600) == 12, 12, 0.3)

    fixed, scaled, _ = fixed_and_scaled(run, jump, "5min", slo={"latency_p95": "3s"})
    assert scaled.usd_per_month > 0.7 * fixed.usd_per_month and scaled.latency_ms_p95 <= 3000
    fixed, scaled, _ = fixed_and_scaled(run, jump, "5min")
    assert scaled.usd_per_month < 0.2 * fixed.usd_per_month and scaled.latency_ms_p95 > 5 * 60_000


def test_a_typed_rate_has_only_the_fixed_fleet_and_says_why(run):
    rows, _ = decided(run, ["q8_0"], machine={"price": "20/month", "autoscale": True, "cold_start": "1min"})
    assert list(rows) == ["q8_0@local"] and "log" in rows["q8_0@local"]["flags"]
    assert rows["q8_0@local"].usd_per_month == approx(20)
