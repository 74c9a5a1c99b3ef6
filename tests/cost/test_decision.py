import json

import numpy as np
import pandas as pd
import pytest

from evalkit.run import TABLES
from evalkit.stages import cost
from tests.cost.runs import ALL, decided, study_of

TRUSTED = {"assume": ["quality", "latency"]}
T4 = {"name": "t4", "variant": "q8_0", "price": "0.526/hour", "capacity": "20/s"}
API = {"name": "api", "input_price": "0.15/Mtok", "output_price": "0.60/Mtok"}
BUSY = {"workload": {"rate": "4/s", "peak": "10/s"}, "slo": {"latency_p95": "5s"}}


def test_the_cheapest_that_passes_wins_and_each_loser_has_its_reason(run):
    rows, summary = decided(run, ALL, **BUSY)
    assert (summary["status"], summary["recommended"]) == ("recommended", "q8_0@local")
    assert summary["runner_up"] == "f16@local" and "a month more" in rows["f16@local"].reason
    assert list(rows["q4_0@local"][["verdict", "failed_gate", "reason"]]) == [
        "fail",
        "quality",
        "q4_0 is 3% worse.",
    ]
    assert list(rows["q4_k_m@local"][["verdict", "label"]]) == ["inconclusive", "cheaper if confirmed"]
    (lead,) = summary["to_settle"]
    assert lead["saves_usd_per_month"] == 20 and "40 more items" in lead["cure"]


def test_equal_cost_goes_to_the_most_headroom_and_the_best_quality_is_named(run):
    _, summary = decided(run, ALL, workload={"rate": "1/min"})
    assert (summary["recommended"], summary["best_quality"]) == ("q8_0@local", "f16@local")


def test_equal_cost_and_headroom_go_to_the_least_memory(run):
    offers = [T4 | TRUSTED | {"name": name, "variant": name, "price": "1/month"} for name in ("f16", "q8_0")]
    assert decided(run, ALL, offers=offers)[1]["recommended"] == "q8_0@q8_0"


def test_a_gate_without_evidence_is_inconclusive_until_it_is_assumed(run):
    cheap = T4 | {"price": "1/month"}
    for assume, gate in (([], "quality"), (["quality"], "latency")):
        rows, summary = decided(run, ALL, offers=[cheap | {"assume": assume}, API], **BUSY)
        assert list(rows["q8_0@t4"][["verdict", "failed_gate", "label"]]) == [
            "inconclusive",
            gate,
            "cheaper if confirmed",
        ]
        assert rows["api"].verdict == "inconclusive" and summary["recommended"] == "q8_0@local"
        assert rows["q8_0@t4"].cure.endswith("'assume: [quality, latency]' on t4.")
    rows, summary = decided(run, ALL, offers=[cheap | TRUSTED], **BUSY)
    assert (summary["recommended"], rows["q8_0@t4"].assumed) == ("q8_0@t4", "quality latency")
    assert "taken on trust" in summary["warnings"][0] and pd.isna(rows["q8_0@t4"].machine)


def test_a_measured_failure_is_never_assumed_away(run):
    keys = {"machine": {"price": "20/month"} | TRUSTED, "slo": {"latency_p95": "0.4s"}}
    rows, _ = decided(run, ALL, offers=[T4 | TRUSTED | {"variant": "q4_0"}], **keys)
    assert [rows[name].failed_gate for name in ("q4_0@t4", "q4_0@local", "q8_0@local")] == [
        "quality",
        "quality",
        "latency",
    ]
    assert {row.verdict for row in rows.values()} == {"fail"}


def test_the_reference_passes_within_gates_anywhere_but_must_earn_a_floor(run):
    offers = [T4 | {"variant": "f16"}]
    assert decided(run, ALL, offers=offers)[0]["f16@t4"].verdict == "pass"
    floor = [{"set": "text", "metric": "bits_per_byte", "at_most": 1}]
    rows, summary = decided(run, ALL, offers=offers, gates=floor)
    assert rows["f16@local"].verdict == rows["q8_0@local"].verdict == summary["status"] == "inconclusive"


def test_when_nothing_passes_the_closest_and_its_cure_are_named(run):
    _, summary = decided(run, ["f16", "q8_0"], slo={"latency_p95": "100ms"})
    assert (summary["status"], summary["recommended"], summary["closest"]) == (
        "none_passes",
        None,
        "q8_0@local",
    )
    assert summary["relax"].startswith("For q8_0@local: Raise slo.latency_p95 to ")


def test_gates_apply_in_order(run):
    keys = {"machine": {"ram": "300MB"}, "slo": {"latency_p95": "450ms"}, "availability": {"recovery": "1s"}}
    gates = pd.DataFrame({"variant": ["q8_0", "q4_k_m", "q4_0"], "verdict": ["pass", "pass", "fail"]})
    study = study_of(ALL, self_hosted_only=True, offers=[API | TRUSTED], **keys)
    table = cost.what_if(
        study, run, gates.assign(machine="local", set="text", metric="perplexity", items_needed=np.nan)
    ).table
    assert dict(zip(table["candidate"], table["failed_gate"], strict=True)) == {
        "api": "self_hosted_only",
        "q4_0@local": "quality",
        "f16@local": "memory",
        "q8_0@local": "latency",
        "q4_k_m@local": "availability",
    }


def test_an_unpriced_candidate_wins_only_when_no_priced_one_passes(run):
    rows, summary = decided(run, ALL, machine={}, **BUSY)
    assert summary["recommended"] == "q8_0@local" and "not compared" in summary["reason"]
    assert rows["q8_0@local"][["usd_per_month", "usd_per_month_low", "usd_per_1k_requests"]].isna().all()
    rows, summary = decided(run, ALL, machine={}, offers=[API | TRUSTED], **BUSY)
    assert (summary["recommended"], rows["q8_0@local"].label) == ("api", "not compared")


def test_a_bulk_recommendation_says_how_long_a_job_takes(empty):
    box = {"name": "box", "price": "1/hour", "capacity": "10/s"}
    _, summary = decided(empty, offers=[box], workload={"bulk": {"items": "360k", "deadline": "6h"}})
    assert summary["reason"].endswith("2 replicas for $10 a month. A job takes 5 h.")


def test_a_study_with_no_model_has_no_quality_gate(empty):
    offers = [
        {"name": "box", "price": "30/month", "capacity": "2/s"},
        API,
        {"name": "vague", "price": "1/month"},
    ]
    rows, summary = decided(empty, offers=offers)
    assert (summary["recommended"], rows["api"].verdict, rows["vague"].verdict) == (
        "box",
        "pass",
        "inconclusive",
    )
    assert np.isnan(rows["vague"].usd_per_month)
    assert decided(empty, offers=offers, slo={"ttft_p95": "1s"})[1]["status"] == "inconclusive"


def test_a_variant_that_did_not_run_is_listed_and_never_wins(run):
    variants = run.table("variants").astype({"error": object})
    variants.loc[variants["variant"] == "q8_0", ["status", "error"]] = "failed", "out of memory"
    run.write_table("variants", variants)
    rows, summary = decided(run, ALL)
    assert summary["recommended"] == "f16@local" and "out of memory" in rows["q8_0@local"].reason
    assert np.isnan(rows["q8_0@local"].usd_per_month) and "q8_0" in summary["warnings"][0]


def test_an_unscored_variant_is_never_good_enough(run):
    gates = run.table("gates")
    run.write_table("gates", gates[gates["variant"] != "q8_0"])
    rows, summary = decided(run, ALL, **BUSY)
    assert (rows["q8_0@local"].verdict, rows["q8_0@local"].failed_gate) == ("inconclusive", "quality")
    assert summary["recommended"] == "f16@local"


def test_a_pass_here_is_not_shown_as_measured_on_other_hardware(run):
    rows, _ = decided(run, ALL, offers=[T4, "g6.xlarge"])
    for name, evidence in (("q8_0@t4", "declared"), ("q8_0@g6.xlarge", "estimated")):
        assert (rows[name].quality, rows[name].evidence) == ("inconclusive", evidence)
        assert pd.isna(rows[name].machine)


def test_a_load_beyond_the_load_tests_is_flagged(run):
    light = decided(run, ["q8_0"], workload={"rate": "1/s"})[1]
    heavy = decided(run, ["q8_0"], workload={"rate": "2.2/s"}, max_utilization=1)[1]
    assert light["warnings"] == []
    assert "up to 1.43 requests a second, and one replica's peak is 2.2" in heavy["warnings"][0]
    timed = run.records("requests")
    unanswered = timed.assign(status=timed["status"].mask(timed["scenario"] == "peak", "unfinished"))
    run.write_records("requests", timed.query("scenario != 'peak'"))
    assert "No load test was run" in decided(run, ["q8_0"], slo={"latency_p95": "5s"})[1]["warnings"][0]
    run.write_records("requests", unanswered)
    summary = decided(run, ["q8_0"], slo={"latency_p95": "5s"})[1]
    assert summary["status"] == "inconclusive" and "90 of 90 real requests unanswered" in summary["reason"]


@pytest.mark.slow
def test_the_stage_writes_what_the_report_needs(run):
    cost.run_stage(study_of(ALL, offers=[T4 | TRUSTED, API | TRUSTED, "aws/g6.xlarge"], **BUSY), run)
    assert list(run.table("cost"))[:14] == TABLES["cost"].split()
    assert run.decision["recommended"] == "q8_0@local" and run.decision["traffic"]["peak_rps"] == 10
    curves = run.records("break_even")
    winners = curves[curves["winner"]].set_index("level")
    assert list(winners.loc[[0.01, 1, 100], "candidate"]) == ["api", "q8_0@local", "q8_0@local"]
    assert winners.loc[1, "usd_per_month"] == run.table("cost")["usd_per_month"][0]
    loads = run.records("latency_against_load").query("variant == 'q8_0'")
    assert loads["latency_ms_p95"].is_monotonic_increasing
    assert run.records("memory_fit").query("offer == 'local'")["together"].all()


def test_break_even_sensitivity_and_savings_match_sums_by_hand(empty):
    box = {"name": "box", "price": "120/month", "capacity": "1000/s"}
    summary = cost.run_stage(study_of(offers=[box, API]), empty).summary
    api_usd = 2.628 * (128 * 0.15 + 32 * 0.6)
    (change,) = summary["break_even"]
    assert (change["below"], change["above"]) == ("api", "box")
    assert change["mean_rps"] == pytest.approx(120 / api_usd, rel=0.002)
    soonest = summary["sensitivity"][0]
    assert (soonest["assumption"], soonest["factor"]) == ("the price of api", pytest.approx(120 / api_usd))
    assert [row["factor"] for row in summary["sensitivity"][1:]] == [1.2, 1.5, 1.5]
    saved = [row["saves_usd_per_month"] / api_usd for row in summary["savings"]]
    assert saved == pytest.approx([0.2, 0.5, 0.125, 0.25])
    assert json.loads(json.dumps(summary)) == empty.decision


def test_a_winner_at_the_same_cost_is_displaced_by_any_rise_in_its_price(empty):
    offers = [{"name": f"x{rps}", "price": "9/month", "capacity": f"{rps}/s"} for rps in (50, 60)]
    soonest = cost.run_stage(study_of(offers=offers), empty).summary["sensitivity"][0]
    assert soonest["sentence"] == "With the price of x60 slightly higher, x50 wins."


def test_a_choice_that_wins_only_between_two_levels_has_its_break_even_points(empty):
    api_usd = 2.628 * (128 * 0.15 + 32 * 0.6)  # at 1 a second
    small = {"name": "small", "price": f"{1.05 * api_usd}/month", "capacity": "1.1/s"}
    large = {"name": "large", "price": f"{1.08 * api_usd}/month", "capacity": "1000/s"}
    summary = cost.run_stage(study_of(offers=[API, small, large], max_utilization=1), empty).summary
    assert [change["above"] for change in summary["break_even"]] == ["small", "large"]
    assert [change["mean_rps"] for change in summary["break_even"]] == pytest.approx([1.05, 1.1], rel=0.002)


def test_a_simulation_that_beat_the_real_run_is_a_warning(run):
    requests = run.records("requests")
    requests.loc[requests["scenario"] == "peak", "latency_ms"] *= 3
    run.write_records("requests", requests)
    assert "quicker than the real test" in cost.run_stage(study_of(["q8_0"]), run).summary["warnings"][0]
