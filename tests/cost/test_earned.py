"""A pass needs evidence for this candidate on this workload, and advice works when it is followed."""

import shlex
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest

from evalkit.run import Run
from evalkit.stages import cost
from evalkit.stages.quality.gates import verdicts_of
from evalkit.study import build_study
from evalkit.tasks.metric import NOT_FINITE
from tests.cost.runs import ALL, SERVED, SMALL, decided, study_of, write_endpoint, write_log, write_run

pytestmark = pytest.mark.slow

GATES = ["quality", "memory", "latency", "availability"]
T4 = {"name": "t4", "variant": "q8_0", "price": "1/month", "capacity": "20/s", "assume": GATES}
API = {"name": "api", "input_price": "0.15/Mtok", "output_price": "0.60/Mtok"}
LOSSES = {"f16": (0, 0, 0), "q8_0": (0.1, 0.05, 0.15), "q4_k_m": (0.3, 0.1, 0.5), "q4_0": (3, 2.5, 3.5)}


def write_quality(run, losses=LOSSES, not_finite=()):
    """The reference's perplexity is 20, so the gate of 2% allows 0.4."""
    rows = [
        {"variant": name, "value": 20 + delta, "low": 19, "high": 24, "n": 16, "total": 400}
        | {"delta": delta, "delta_low": low, "delta_high": high}
        for name, (delta, low, high) in losses.items()
        if name not in not_finite
    ]
    rows += [{"variant": name, "note": NOT_FINITE} for name in not_finite]
    run.write_table("quality", pd.DataFrame(rows).assign(machine="local", set="text", metric="perplexity"))


def set_status(run, name, status, stage="quantize"):
    variants = (
        run.table("variants").reindex(columns=[*run.table("variants"), "failed_in"][:10]).astype(object)
    )
    variants.loc[variants["variant"] == name, ["status", "error", "failed_in"]] = (
        status,
        "Out of luck.",
        stage,
    )
    run.write_table("variants", variants)


def judged(run, study):
    decision = cost.what_if(study, run, verdicts_of(study, run))
    table, summary = decision.table, decision.summary
    return {row["candidate"]: row for _, row in table.iterrows()}, summary


@pytest.mark.parametrize("name", ["f16", "q8_0"])
@pytest.mark.parametrize("fault", ["quantize", "quality", "speed", "not finite"])
def test_a_broken_variant_wins_nowhere(run, name, fault):
    write_quality(run, not_finite=[name] * (fault == "not finite"))
    if fault != "not finite":
        set_status(run, name, "failed", fault)
    rows, _ = judged(run, study_of(ALL, offers=[T4 | {"variant": name}]))
    assert rows[f"{name}@t4"].verdict != "pass" and rows[f"{name}@local"].verdict != "pass"
    assert pd.isna(rows[f"{name}@t4"].settings) and "assume" not in rows[f"{name}@t4"].cure


def test_a_variant_that_was_too_large_for_this_machine_can_be_taken_on_trust_elsewhere(run):
    write_quality(run, {"f16": LOSSES["f16"]})
    set_status(run, "q8_0", "skipped")
    assert judged(run, study_of(ALL, offers=[T4]))[1]["recommended"] == "q8_0@t4"


def test_a_doubt_that_was_measured_is_not_assumed_away(run):
    write_quality(run)
    rows, _ = judged(run, study_of(ALL, offers=[T4 | {"variant": "q4_k_m"}], machine={"assume": GATES}))
    assert rows["q4_k_m@t4"].verdict == rows["q4_k_m@local"].verdict == "inconclusive"


@pytest.mark.parametrize(
    ("failed", "sent", "limit", "verdict"),
    [(0, 5, "1%", "pass"), (1, 300, "1%", "pass"), (1, 30, "1%", "inconclusive"), (9, 30, "1%", "fail"),
     (9, 30, "30%", "pass"), (1, 300, 0, "fail")],
)  # fmt: skip
def test_the_share_that_may_fail(empty, failed, sent, limit, verdict):
    write_endpoint(empty)
    one = empty.records("requests")[:1]
    statuses = ["failed"] * failed + ["ok"] * (sent - failed)
    empty.write_records("requests", one.loc[[0] * sent].assign(status=statuses))
    row = decided(empty, [SERVED], slo={"error_rate": limit})[0]["served"]
    assert row.errors == row.verdict == verdict


def test_a_log_that_mostly_exceeds_the_context_fails_everywhere(run):
    workload = write_log(run, np.arange(1000.0), np.where(np.arange(1000) % 10, 9000.0, 100.0))
    rows, summary = decided(run, ["q8_0"], workload=workload, offers=[T4])
    assert summary["status"] == "none_passes" and {row.failed_gate for row in rows.values()} == {"errors"}


def test_a_logs_outliers_are_served_where_the_error_rate_has_no_room_for_them(run):
    workload = write_log(run, np.arange(1000.0), np.where(np.arange(1000) == 7, 7000.0, 100.0))
    row = decided(run, ["q8_0"], workload=workload, slo={"error_rate": 0})[0]["q8_0@local"]
    assert (row.verdict, row.too_long_share) == ("pass", 0)


@pytest.mark.parametrize(("tokens", "verdict"), [(600, "pass"), (2000, "inconclusive")])
def test_a_fit_counts_only_near_the_lengths_that_were_timed(run, tokens, verdict):
    row = decided(run, ["q8_0"], workload={"rate": "1/min", "input_tokens": tokens})[0]["q8_0@local"]
    assert row.verdict == verdict


def test_a_real_load_test_overrules_a_simulation_that_it_refutes(run):
    keys = {"workload": {"rate": "1.2/s"}, "slo": {"latency_p95": "3s"}}
    assert decided(run, ["q8_0"], **keys)[1]["status"] == "recommended"
    requests = run.records("requests")
    requests.loc[requests["scenario"] == "peak", "latency_ms"] *= 12
    run.write_records("requests", requests)
    row = decided(run, ["q8_0"], **keys)[0]["q8_0@local"]
    assert (row.verdict, row.failed_gate) == ("inconclusive", "latency") and "real requests" in row.reason
    assert decided(run, ["q8_0"], **keys | {"workload": {"rate": "1/min"}})[1]["status"] == "recommended"


def test_a_heavier_test_that_got_next_to_nothing_done_counts_against_a_lighter_load(run):
    keys = {"workload": {"rate": "0.5/s"}}
    assert decided(run, ["q8_0"], **keys)[1]["status"] == "recommended"
    requests = run.records("requests")
    requests.loc[(requests["scenario"] == "peak") & (requests.index % 10 > 0), "status"] = "unfinished"
    run.write_records("requests", requests)
    row = decided(run, ["q8_0"], **keys)[0]["q8_0@local"]
    assert (row.verdict, row.failed_gate) == ("inconclusive", "capacity") and "unanswered" in row.reason


def test_a_variant_that_finished_no_request_is_told_to_time_it_and_nothing_else(run):
    run.write_records("requests", run.records("requests").assign(status="unfinished"))
    row = decided(run, ["q8_0"], workload={"rate": "1/min"}, slo={"latency_p95": "3s"})[0]["q8_0@local"]
    assert row.verdict == "inconclusive" and "nan" not in row.reason and "Or " not in row.cure


@pytest.mark.parametrize(
    ("machine", "words", "verdict"),
    [
        ({"catalog": "aws/c7i.large"}, "8 GB of memory, but is priced as aws/c7i.large, which has 4.29", "pass"),
        ({"catalog": "aws/g4dn.xlarge"}, "and no GPU, but is priced as aws/g4dn.xlarge", "pass"),
        ({"price": "5/month", "vcpus": 1}, "with 2 cores, but is priced as local, which has 1 vCPUs", "inconclusive"),
    ],
)  # fmt: skip
def test_a_machine_that_is_priced_as_another_says_so_and_earns_nothing_with_cores_that_it_lacks(
    run, machine, words, verdict
):
    row = decided(run, ["q8_0"], machine=machine)[0]["q8_0@local"]
    assert words in row.hardware_mismatch and row.verdict == verdict
    assert pd.isna(
        decided(run, ["q8_0"], machine={"vcpus": 2, "ram": "8GiB"})[0]["q8_0@local"].hardware_mismatch
    )


def test_the_console_says_first_that_the_measured_variants_missed_and_they_stand_before_unknown_offers(run):
    offers = [API | {"assume": ["quality", "latency"]}, API | {"name": "unknown"}]
    rows, summary = decided(run, ["f16", "q8_0"], offers=offers, slo={"latency_p95": "50ms"})
    assert list(rows) == ["api", "q8_0@local", "f16@local", "unknown"]
    assert summary["reason"].startswith(
        "No measured variant passes. api is the cheapest that passes on trust"
    )
    assert summary["closest_measured"] == "q8_0@local"


def followed(run, study, row):
    """The row of the same candidate, after `evalkit decide` with its settings."""
    return judged(run, build_study(study.dump(), shlex.split(row.settings)[1::2]))[0][row.candidate]


ADVISED = {
    "one target": {"slo": {"latency_p95": "100ms"}},
    "every target": {"slo": {"latency_p95": "100ms", "ttft_p99": "10ms", "tpot_p50": "1ms", "ttft_p50": "9s"}},
    "busy": {"slo": {"latency_p50": "50ms"}, "workload": {"rate": "40/s"}, "routing": "random"},
    "memory": {"machine": {"price": "20/month", "ram": "150MB"}},
    "recovery": {"availability": {"recovery": "1s"}, "machine": {"price": "1/hour", "spot": True}},
    "cold": {"machine": {"price": "1/hour", "scale_to_zero": {"idle": "1s"}}, "slo": {"ttft_p95": "1s"}},
    "deadline": {"workload": {"bulk": {"items": 9, "deadline": "1min"}}, "machine": {"cold_start": "5min"}},
    "trust": {"offers": [T4 | {"assume": [], "name": "t.4"}, API], "self_hosted_only": True, "slo": {"ttft_p95": "9s"}},
}  # fmt: skip


@pytest.mark.parametrize("case", ADVISED)
def test_following_the_advice_leads_to_a_pass(run, case):
    write_quality(run)
    study = study_of(ALL, **ADVISED[case])
    losers = [row for row in judged(run, study)[0].values() if row.verdict != "pass"]
    assert len(losers) >= 4
    for row in losers:
        after = followed(run, study, row)
        assert after.verdict == "pass", row.cure
        for setting in shlex.split(row.settings)[1::2]:
            assert setting.partition("=")[2].replace(" ", "") in row.cure.replace(
                " ", ""
            ) or setting.endswith("spot=false")
        assert (
            "a month" not in row.cure
            or f"for ${after.usd_per_month:,.0f} a month" in row.cure
            or case in ("cold", "trust")
        )


def test_advice_names_every_missed_target_and_no_other(run):
    row = decided(run, ["q8_0"], **ADVISED["every target"])[0]["q8_0@local"]
    keys = [setting.partition("=")[0] for setting in shlex.split(row.settings)[1::2]]
    assert sorted(keys) == ["slo.latency_p95", "slo.tpot_p50", "slo.ttft_p99"]
    assert all(words in row.reason for words in ("p95 latency", "p99 time to first", "p50 time per token"))


def made_up(rng, template, folder):
    """A run with parts failed, skipped, stale or unmeasured, a study, and the truth about each variant."""
    run = Run(folder)
    run.update_manifest(**template.manifest)
    fates = {name: rng.choice(["sound", "failed", "skipped", "nan", "unscored", "untimed", "flaky"],
                              p=[0.52, *[0.08] * 6]) for name in ALL}  # fmt: skip
    run.write_table("variants", template.table("variants"))
    for name, fate in fates.items():
        if fate in ("failed", "skipped"):
            set_status(run, name, fate, rng.choice(["quantize", "quality", "speed"]))
    losses = {name: LOSSES[name if name == "f16" else rng.choice(ALL[1:], p=[0.6, 0.2, 0.2])] for name in ALL}
    # A failed variant keeps the results of an earlier try, which must not count.
    scored = {name: loss for name, loss in losses.items() if fates[name] not in ("unscored", "skipped")}
    write_quality(run, scored, [name for name in ALL if fates[name] == "nan"])
    timed = [name for name in ALL if fates[name] not in ("untimed", "skipped")]
    run.write_table("speed", template.table("speed").query(f"variant in {timed}"))
    for record in ("engines", "steps", "requests"):
        rows = template.records(record).query(f"variant in {timed}")
        if record == "requests":
            flaky = rows["variant"].map(fates).eq("flaky") & (rng.random(len(rows)) < 0.3)
            rows = rows.assign(status=rows["status"].mask(flaky, "failed"))
        run.write_records(record, rows)
    offers = [
        {"name": f"box{index}", "variant": str(rng.choice(ALL)), "price": f"{rng.integers(1, 60)}/month"}
        | [{"capacity": "5/s"}, {"capacity": "5/s", "ram": "100MB"}, {"gpu": "T4"}, {}][rng.integers(4)]
        | {"assume": [gate for gate in GATES if rng.random() < 0.7]}
        for index in range(3)
    ]
    tokens = int(rng.choice([99, 99, 99, 3000, 9000]))
    keys = {
        "workload": {"rate": f"{10 ** rng.uniform(-2, 0.7):.2g}/s", "input_tokens": tokens},
        "slo": [{}, {"latency_p95": "30s"}, {"latency_p95": "500ms"}][rng.integers(3)],
        "machine": {"price": "20/month", "assume": [gate for gate in GATES if rng.random() < 0.3]},
    }  # fmt: skip
    return run, study_of(ALL, offers=offers, **keys), fates, losses


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("sound"), {"f16": 2.0, "q8_0": 1.0, "q4_k_m": 0.8, "q4_0": 0.5})


@pytest.mark.parametrize("seeds", [range(start, start + 20) for start in (0, 20, 40)])
def test_no_pass_without_evidence_and_no_advice_that_fails(template, tmp_path, seeds):
    passes = advised = 0
    for seed in seeds:
        run, study, fates, losses = made_up(np.random.default_rng(seed), template, tmp_path / str(seed))
        rows, summary = judged(run, study)
        assert summary["recommended"] == next((name for name in rows if rows[name].verdict == "pass"), None)
        for row in (row for row in rows.values() if row.verdict == "pass"):
            passes, fate, here = passes + 1, fates[row.variant], row.offer == "local"
            offer = next(each for each in (study.machine, *study.offers) if each.name == row.offer)
            tokens, case = study.workload.input_tokens, (seed, row.candidate, fates)
            assert fate not in ("failed", "nan") and tokens < asdict(SMALL)["context"], case
            if row.variant != "f16":
                unknown = fate in ("unscored", "skipped")
                assert unknown or losses[row.variant][2] <= 0.4, case
                assert "quality" in offer.assume or (here and not unknown), case
            if here:
                assert fate not in ("skipped", "untimed", "flaky") and tokens < 1000, case
                assert (
                    not study.slo.targets_ms or row.latency_ms_p95 <= study.slo.targets_ms["latency_ms", 95]
                )
            else:
                assert offer.capacity_rps and (not offer.ram_bytes or "memory" in offer.assume), case
                assert not study.slo.targets_ms or "latency" in offer.assume, case
        for row in [row for row in rows.values() if pd.notna(row.settings)][:1]:
            advised += 1
            assert followed(run, study, row).verdict == "pass", (seed, row.candidate, row.cure)
    assert passes > 10 and advised > 5
