"""Prices against sums worked by hand. At 1 a second, a month has 2,628,000 requests."""

import math
from datetime import datetime, timedelta

import numpy as np
import pytest
from pytest import approx

from evalkit.stages import cost
from tests.cost.runs import decided, study_of, write_log

BOX = {"name": "box", "price": "1/hour", "capacity": "10/s"}


def box(run, offer=None, **keys):
    return decided(run, offers=[BOX | (offer or {})], **keys)[0]["box"]


def test_rented_replicas_carry_the_peak_and_are_paid_all_month(empty):
    row = box(empty, workload={"rate": "3/s", "peak": "15/s"})
    assert (row.replicas, row.usd_per_month, row.utilization) == (3, 2190, approx(0.1))
    assert row.usd_per_1k_requests == approx(2190 / 7884) and row.usd_per_mtok == approx(2190 / 7.884 / 160)
    assert row.usd_per_1k_requests_at_full == approx(1 / 36)


def test_a_peak_that_exactly_fills_the_replicas_needs_no_other(empty):
    assert box(empty, {"capacity": "1/s"}, workload={"rate": "2.1/s"}).replicas == 3


def test_business_hours_cut_the_requests_but_not_the_rent(empty):
    api = {"name": "api", "input_price": "1/Mtok", "output_price": "4/Mtok"}
    rows, _ = decided(empty, offers=[BOX, api], workload={"rate": "1/s", "hours_per_week": 42})
    assert (rows["box"].usd_per_month, rows["api"].usd_per_month) == (730, approx(2.628 / 4 * 256))


def test_a_missing_token_price_is_unknown_and_not_zero(empty):
    offers = [{"name": "api", "input_price": "1/Mtok"}]
    assert np.isnan(decided(empty, offers=offers)[0]["api"].usd_per_month)
    rows, _ = decided(empty, offers=offers, workload={"rate": "1/s", "output_tokens": 0})
    assert rows["api"].usd_per_month == approx(2.628 * 128)


@pytest.mark.parametrize(
    ("offer", "replicas", "usd"),
    [
        ({}, 3, 730 / 24 * 10),
        ({"spot": True, "cold_start": "1h"}, 4, 730 / 24 * 14),
        ({"billing_step": "1h"}, 3, 730 / 24 * 12),
        ({"price": "100/month"}, 3, 300),
        ({"price": "730/month", "scale_to_zero": {"idle": "20min"}}, 3, 730 / 24 * 11),
    ],
)
def test_a_bulk_job_pays_for_the_time_that_it_is_billed(empty, offer, replicas, usd):
    row = box(empty, offer, workload={"bulk": {"items": "360k", "deadline": "4h", "every": "1 day"}})
    assert (row.verdict, row.replicas, row.usd_per_month) == ("pass", replicas, approx(usd))
    assert row.job_s <= 4 * 3600


def test_spot_serves_only_bulk_jobs(empty):
    assert box(empty, {"spot": True, "assume": ["availability"]}).failed_gate == "availability"


SLEEPY = {"scale_to_zero": {"idle": "59.9s"}, "cold_start": "20s"}


@pytest.mark.parametrize("price", ["1/hour", "24/day", "730/month"])
def test_scale_to_zero_bills_idle_time_and_cold_starts_on_a_log(empty, price):
    row = box(empty, SLEEPY | {"price": price}, workload=write_log(empty, np.arange(1000) * 800.0))
    assert row.usd_per_month == approx(730 * 80 / 800, rel=0.002)


def test_scale_to_zero_on_random_arrivals_agrees_with_a_log_of_them(empty):
    workload = write_log(empty, np.cumsum(np.random.default_rng(0).exponential(300, 20_000)))
    row = box(empty, SLEEPY, workload={"rate": "12/hour"})
    assert row.usd_per_month == approx(box(empty, SLEEPY, workload=workload).usd_per_month, rel=0.02)
    # A waking lasts the cold start and (e^(rate x stay) - 1) / rate, and a sleep 1 / rate.
    waking_s = 20 + 300 * math.expm1(0.2)
    assert row.usd_per_month == approx(730 * waking_s / (waking_s + 300), rel=0.005)
    instant = box(empty, SLEEPY | {"cold_start": "0s"}, workload={"rate": "12/hour"})
    assert instant.usd_per_month == approx(730 * (1 - math.exp(-0.2)), rel=0.005)


def test_a_request_during_a_long_cold_start_wakes_nothing_more(empty):
    pairs_s = np.add.outer(np.arange(500) * 1000.0, [0, 100]).ravel()
    row = box(empty, SLEEPY | {"cold_start": "200s"}, workload=write_log(empty, pairs_s))
    assert row.usd_per_month == approx(730 * 260 / 1000, rel=0.003)
    assert "100% of requests wait" in row["flags"]


def test_each_waking_is_billed_in_whole_steps(empty):
    row = box(empty, SLEEPY | {"billing_step": "5min"}, workload=write_log(empty, np.arange(1000) * 800.0))
    assert row.usd_per_month == approx(730 * 300 / 800, rel=0.002)


def test_cold_starts_count_in_the_latency_and_cannot_be_assumed_away(empty, run):
    keys = {"slo": {"latency_p95": "5s"}}
    offer = SLEEPY | {"assume": ["latency"]}
    assert box(empty, offer, workload={"rate": "1/min"}, **keys).failed_gate == "latency"
    assert box(empty, offer, workload={"rate": "1/s"}, **keys).verdict == "pass"
    machine = {"price": "1/hour", "scale_to_zero": {"idle": "1min"}}
    row = decided(run, ["q8_0"], machine=machine, workload={"rate": "1/hour"}, **keys)[0]["q8_0@local"]
    assert row.latency_ms_p50 == approx(2000 + 520, rel=0.02)


@pytest.mark.parametrize(
    ("target", "verdict"),
    [("2.4s", "fail"), ("2.5s", "inconclusive"), ("2.55s", "inconclusive"), ("2.6s", "pass")],
)
def test_a_measured_cold_start_brings_its_interval_to_the_latency(run, target, verdict):
    """It takes 1.95 to 2.05 s, and the request 0.52 s."""
    keys = {"machine": {"price": "1/hour", "scale_to_zero": {"idle": "1min"}}, "workload": {"rate": "1/hour"}}
    assert decided(run, ["q8_0"], slo={"latency_p95": target}, **keys)[0]["q8_0@local"].latency == verdict


def test_a_days_count_is_not_cut_by_office_hours(empty):
    api = {"name": "api", "input_price": "1/Mtok", "output_price": "1/Mtok"}
    usd = [
        decided(empty, offers=[api], workload={"rate": "10k/day"} | hours)[0]["api"].usd_per_month
        for hours in ({}, {"hours_per_week": 40})
    ]
    assert usd == approx([10_000 * 730 / 24 * 160 / 1e6] * 2)


def test_a_share_pays_its_part_and_gets_its_part(run):
    def local(**machine):
        return decided(run, ["q8_0"], machine={"price": "100/month", **machine})[0]["q8_0@local"]

    assert (local().replicas, local().usd_per_month) == (1, 100)
    assert (local(share="25%").replicas, local(share="25%").usd_per_month) == (3, 75)


def test_spares_and_failures_add_machines(empty):
    workload = {"rate": "14/s"}
    row = box(empty, workload=workload, availability={"spares": 2})
    assert (row.replicas, row.capacity_after_failure) == (4, approx(30 / 14))
    assert box(empty, workload=workload, availability={"after_failure": "100%"}).replicas == 3
    assert box(empty, workload=workload, availability={"after_failure": "50%"}).replicas == 2


def test_a_bulk_job_can_be_made_to_meet_its_deadline_with_a_machine_down(empty):
    workload = {"bulk": {"items": "360k", "deadline": "4h", "every": "1 day"}}
    row = box(empty, workload=workload, availability={"after_failure": "100%"})
    assert (row.replicas, row.job_s, row.usd_per_month) == (4, 9000, approx(730 / 24 * 10))


@pytest.mark.parametrize(("target", "verdict"), [("1s", "fail"), ("2.02s", "inconclusive"), ("3s", "pass")])
def test_the_measured_cold_start_is_held_to_the_recovery_target(run, target, verdict):
    offers = [BOX | {"variant": "q8_0"}]
    rows, _ = decided(run, ["q8_0"], availability={"recovery": target}, offers=offers)
    assert (rows["q8_0@local"].availability, rows["q8_0@box"].availability) == (verdict, "inconclusive")


OWNED = {"purchase": 6000, "watts": 500, "energy_price": [0.1, 0.3], "cooling": "50%", "support": "120/year"}
OWNED |= {"software": "5/month", "engineering": "100/month"}
RUNNING = 547.5 * np.array([0.2, 0.1, 0.3]) + 15  # 0.75 kW for 730 h


def test_an_owned_machine_is_bought_twice_in_five_years(empty):
    table = cost.run_stage(study_of(offers=[BOX | {"price": None, "owned": OWNED}]), empty).table
    monthly = 12000 / 60 + RUNNING + 100
    assert list(table.filter(regex="^usd_per_month").iloc[0]) == approx(monthly)
    assert list(table.filter(regex="^usd_five_years").iloc[0]) == approx(60 * monthly)
    assert empty.records("five_years")["usd_without_replacement"].iloc[-1] == approx(60 * monthly[0] - 6000)


def test_growth_buys_machines_in_the_year_that_needs_them(empty):
    offers = [BOX | {"price": None, "owned": OWNED}, BOX | {"name": "rented"}]
    cost.run_stage(study_of(offers=offers, workload={"rate": "2/s"}, growth=["0%", "100%"]), empty)
    totals = empty.records("five_years").query("year == 5").set_index("candidate")
    # Doubling, 2 to 32 a second take 1, 1, 2, 3 and 5 machines. Only the first lives to be replaced.
    assert totals.loc["box", "usd_high"] == approx(6 * 6000 + 12 * 12 * RUNNING[2] + 6000)
    assert list(totals.loc["rented", ["usd_low", "usd_high"]]) == approx([5 * 8760, 12 * 8760])


def office_log(run, days, stray_s=None):
    """A request every 10 s from nine to five, from a Monday on."""
    time_s = np.concatenate([day * 86_400 + np.arange(0, 8 * 3600, 10.0) for day in range(days)])
    start = datetime(2026, 3, 2, 9) - timedelta(seconds=stray_s or 0)
    run.update_manifest(traffic={"start": start.isoformat()})
    return write_log(run, np.append(time_s, [-stray_s] if stray_s else []))


@pytest.mark.parametrize(("days", "stray_s", "days_a_week"), [(5, None, 5), (1, None, 7), (1, 1e8, 7)])
def test_a_log_is_priced_by_whole_days_or_weeks_without_its_stray_times(empty, days, stray_s, days_a_week):
    api = {"name": "api", "input_price": "1/Mtok", "output_price": "1/Mtok"}
    sleeper = {"name": "box", "price": "1/hour", "capacity": "9/s", "scale_to_zero": {"idle": "1min"}}
    rows, _ = decided(empty, offers=[api, sleeper], workload=office_log(empty, days, stray_s))
    hours = 8 * days_a_week * 730 / 168
    assert rows["api"].usd_per_month == pytest.approx(hours * 360 * 160 / 1e6, rel=0.01)
    assert rows["box"].usd_per_month == pytest.approx(hours, rel=0.01)
