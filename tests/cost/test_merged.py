"""Runs of one study on several machines, joined into one folder."""

import numpy as np
import pandas as pd
import pytest

from evalkit.stages import cost
from tests.cost.runs import ALL, SERVED, decided, study_of, write_endpoint, write_run

pytestmark = pytest.mark.slow

BIG = {"name": "big", "price": "50/month"}
BUSY = {"workload": {"rate": "4/s", "peak": "10/s"}, "slo": {"latency_p95": "5s"}}


def join(run, other):
    for name in ("variants", "quality", "gates", "speed"):
        run.write_table(name, pd.concat([run.table(name), other.table(name)]))
    for name in ("engines", "steps", "requests"):
        run.write_records(name, pd.concat([run.records(name), other.records(name)]))
    run.update_manifest(hardware=run.manifest["hardware"] | other.manifest["hardware"])
    return run


@pytest.fixture
def big(tmp_path):
    """Ten times as fast. Its build passes q4_k_m and q4_0, which the first does not, and fails q8_0."""
    slowness = {"f16": 0.2, "q8_0": 0.1, "q4_k_m": 0.08, "q4_0": 0.05}
    return write_run(tmp_path / "big", slowness, {"q8_0": "fail"}, machine="big")


def test_each_machine_has_its_own_speed_quality_and_price(run, big):
    decision = cost.run_stage(study_of(ALL, offers=[BIG], **BUSY), join(run, big))
    table, summary = decision.table, decision.summary
    rows = table.set_index(["machine", "variant"])
    assert len(rows) == 8 and set(rows["evidence"]) == {"simulated"}
    assert list(rows.loc["local"].loc[list(ALL), "quality"]) == ["pass", "pass", "inconclusive", "fail"]
    assert list(rows.loc["big"].loc[list(ALL), "quality"]) == ["pass", "fail", "pass", "pass"]
    each_rps = (rows["capacity_rps"] / rows["replicas"]).unstack("machine")
    assert list(each_rps["big"] / each_rps["local"]) == pytest.approx([10] * 4, rel=0.01)
    assert (summary["recommended"], table["usd_per_month"][0]) == ("q4_0@big", 50)
    for name in ("predicted_against_measured", "latency_against_load"):
        assert set(run.records(name)["machine"]) == {"local", "big"}


def test_a_pass_on_one_machine_does_not_cover_the_other(run, big):
    big.write_table("gates", big.table("gates").query("variant != 'q8_0'"))
    row = decided(join(run, big), ALL, offers=[BIG])[0]["q8_0@big"]
    assert row.verdict == "inconclusive" and "passed on local, but was not scored on big" in row.reason


def test_the_best_quality_is_that_of_the_machine(run, big):
    big.write_table("quality", big.table("quality").assign(value=[30, 20, 18, 22]))
    _, summary = decided(
        join(run, big), ALL, offers=[BIG | {"price": "20/month"}], workload={"rate": "1/min"}
    )
    assert summary["best_quality"] == "q4_k_m@big"


def test_measurements_replace_what_an_offer_declared_or_was_estimated_to_do(run, big):
    plain = decided(join(run, big), ALL, offers=[BIG], **BUSY)[0]["f16@big"]
    for said in ({"capacity": "1/s"}, {"vcpus": 64}, {"gpu": "a card that no list has"}):
        row = decided(run, ALL, offers=[BIG | said], **BUSY)[0]["f16@big"]
        assert (row.evidence, row.capacity_rps, row.verdict) == ("simulated", plain.capacity_rps, "pass")
        assert ("It was timed on the CPU" in str(row["flags"])) == ("gpu" in said)


def test_a_measured_machine_with_several_gpus_has_a_replica_on_each(run, big):
    big.write_records("engines", big.records("engines").assign(device="cuda"))
    big.update_manifest(hardware={"big": {"gpu": "NVIDIA L4", "gpu_memory_bytes": 24 * 10**9}})
    row = decided(join(run, big), ALL, offers=[BIG | {"gpus": 4}], workload={"rate": "20/s"})[0]["f16@big"]
    assert (row.machines, row.replicas, row.usd_per_month, row.offer_memory_bytes) == (1, 4, 50, 24e9)


def test_a_variant_that_failed_on_one_machine_still_counts_on_the_other(run, big):
    big.write_table("variants", big.table("variants").assign(status="failed", error="no driver"))
    rows, summary = decided(join(run, big), ["f16", "q8_0"], offers=[BIG])
    assert summary["recommended"] == "q8_0@local" and "no driver" in rows["f16@big"].reason
    assert "Did not run, and might have won: f16@big, q8_0@big." in summary["warnings"]


def test_an_endpoint_on_each_machine_is_priced_only_by_an_offer_that_names_it(empty):
    write_endpoint(empty)
    for name in ("variants", "speed"):
        empty.write_table(name, pd.concat([empty.table(name), empty.table(name).assign(machine="big")]))
    requests = empty.records("requests")
    empty.write_records("requests", pd.concat([requests, requests.assign(machine="big")]))
    rows, _ = decided(empty, [SERVED], offers=[BIG])
    assert {name: row.machine for name, row in rows.items()} == {"served": "local", "served@big": "big"}
    assert np.isnan(rows["served@big"].usd_per_month)
    rows, _ = decided(empty, [SERVED], offers=[BIG | {"variant": "served"}])
    assert rows["served@big"].usd_per_month == 50 and np.isnan(rows["served"].usd_per_month)
