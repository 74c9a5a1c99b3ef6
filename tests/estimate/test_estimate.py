import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import evalkit
from benchmarks import gpu_projection
from evalkit.core.errors import InputError
from evalkit.stages.cost.capacity.calibration import calibration
from tests.commands import command
from tests.estimate.conftest import CHAT, SPARK, h100

PARAMS = Path(__file__).parents[2] / "params"


def speeds(run, offer):
    rows = run.table("estimates")
    return rows[rows["offer"] == offer].set_index("concurrency")


@pytest.mark.slow
def test_the_ready_study_gives_a_report_and_no_recommendation(tmp_path):
    done = command("estimate", PARAMS / "gpu-70b.yaml", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    run = evalkit.open_run(tmp_path)
    rows, likeliest = run.table("cost").set_index("candidate"), run.decision["likely_cheapest"]
    assert run.decision["recommended"] is None and "recommended" not in set(rows["label"])
    assert rows.at[likeliest, "label"] == "likely cheapest" and likeliest in done.stdout
    assert "Likely cheapest" in run.report.read_text()
    assert {"fp8@h100x4", "q4_k_m@cpu", "hosted"} <= set(rows.index)
    assert rows.at["hosted", "usd_per_month"] == approx(4 * 730 * 3600 * 1450 * 0.88e-6)


def test_the_shipped_fit_is_that_of_the_published_results(shared_data):
    for name, (rows, by_gpu) in gpu_projection.tables(shared_data / "benchmarks").items():
        fitted, shipped = gpu_projection.calibrate(rows, by_gpu), calibration(name)
        for part in shipped._fields:
            assert getattr(shipped, part) == approx(getattr(fitted, part), rel=0.002), (name, part)


def test_the_kv_cache_bounds_the_batch(estimated):
    run, _ = estimated("8b", h100(), workload=CHAT | {"input_tokens": 7800})
    rows, per_request = speeds(run, "h100"), 8000 * 2 * 32 * 8 * 128 * 2
    assert list(rows.index) == [1, 2, 4, 8, 16, 32]  # 77 GB less 16 of weights hold 55 of them
    assert rows.at[32, "memory_bytes"] - rows.at[16, "memory_bytes"] == approx(16 * per_request)
    assert rows["tpot_ms"].is_monotonic_increasing and rows["requests_per_s"].is_monotonic_increasing
    assert (rows["tpot_ms_low"] < rows["tpot_ms"]).all() and (rows["tpot_ms"] < rows["tpot_ms_high"]).all()
    assert rows.at[1, "tpot_ms"] > 1000 * 16e9 / 3350e9


def test_a_tighter_target_and_more_traffic_each_take_more_machines(estimated):
    run, rows = estimated("8b", h100(), workload=CHAT | {"rate": "100/s"})
    loose = rows["h100"].machines
    tight = evalkit.decide(run.path, {"slo.tpot_p95": "12ms"}).table("cost").at[0, "machines"]
    more = evalkit.decide(run.path, {"workload.scale": 3}).table("cost").at[0, "machines"]
    assert 1 < loose < tight < more and run.decision["recommended"] is None


def test_tensor_parallel_is_quicker_but_not_in_proportion_and_a_split_by_layers_is_not(estimated):
    ways = {"vllm": "bf16", "gguf": "q8_0"}
    offers = [h100(f"{way}{n}", 4, gpus_per_replica=n, precision=ways[way]) for way in ways for n in (1, 4)]
    run, rows = estimated("8b", *offers)
    token_ms = {name: speeds(run, name).at[1, "tpot_ms"] for name in rows}
    assert token_ms["vllm1"] / 4 < token_ms["vllm4"] < token_ms["vllm1"]
    assert token_ms["gguf1"] <= token_ms["gguf4"] < 1.5 * token_ms["gguf1"]
    assert (rows["vllm1"].replicas, rows["vllm4"].replicas) == (4, 1)


def test_an_open_offer_is_split_as_far_as_memory_or_latency_asks(estimated):
    _, large = estimated("70b", h100(gpus=8))
    _, small = estimated("8b", h100(gpus=8), workload=CHAT | {"rate": "300/s"})
    _, hurried = estimated("8b", h100(gpus=8), slo={"tpot_p95": "6ms"})
    assert large["h100"].gpus_per_replica >= 2 and large["h100"].memory == "pass"
    assert small["h100"].gpus_per_replica == 1 < hurried["h100"].gpus_per_replica


def test_a_model_that_does_not_fit_is_told_how_it_would(estimated):
    _, rows = estimated("70b", h100(), h100("split", 4, gpus_per_replica=1))
    assert {row.failed_gate for row in rows.values()} == {"memory"}
    assert "precision: " in rows["h100"].cure and "gpus_per_replica: 2" in rows["split"].cure


def test_a_mixture_of_experts_reads_only_those_that_a_step_uses(estimated):
    run, _ = estimated("30b-a3b", SPARK | {"precision": "q8_0"})
    rows = speeds(run, "spark")
    assert rows.at[1, "tpot_ms_low"] < 1000 / 61 < rows.at[1, "tpot_ms_high"]  # as llama.cpp publishes
    assert rows.at[1, "tpot_ms"] == approx(1000 / 61, rel=0.2)
    assert rows.at[1, "memory_bytes"] > 32e9 and rows.at[16, "tpot_ms"] > 3 * rows.at[1, "tpot_ms"]


def test_a_case_outside_the_published_results_says_so_and_is_wider(estimated):
    run, rows = estimated("8b", h100(), {"name": "l4", "gpu": "L4", "price": "1/hour", "precision": "int4"})
    width = {name: speeds(run, name).eval("tpot_ms_high / tpot_ms_low")[1] for name in rows}
    assert "none is of L4" in rows["l4"].flags and "outside" not in str(rows["h100"].flags)
    assert width["l4"] > 1.2 * width["h100"]


def test_cpu_gpu_and_api_stand_in_one_table(estimated):
    cpu = {"name": "cpu", "vcpus": 32, "ram": "64GB", "memory_bandwidth": "100GB/s", "price": "1/hour"}
    _, rows = estimated("8b", h100(), cpu, {"name": "api", "input_price": "1/Mtok", "output_price": "1/Mtok"})
    assert all(row.usd_per_month > 0 for row in rows.values())
    assert rows["cpu"].usd_per_month_high > 3 * rows["cpu"].usd_per_month_low
    assert rows["h100"].label == "likely cheapest"


def test_no_assumption_makes_an_estimate_win(estimated):
    run, rows = estimated("8b", h100(assume=["quality", "memory", "latency", "availability"]))
    assert (run.decision["recommended"], rows["h100"].label) == (None, "likely cheapest")


def test_an_estimate_does_not_replace_a_run(estimated, tmp_path):
    run, _ = estimated("8b", h100())
    run.update_manifest(estimated=False)
    with pytest.raises(InputError, match="would be lost"):
        estimated("8b", h100())


@pytest.mark.parametrize(
    ("offer", "message"),
    [
        (h100(gpus_per_replica=2), "'gpus' is 1"),
        (h100(engine="vllm", precision="q4_k_m"), "does not run q4_k_m"),
        (h100(precision="fp9"), "unknown precision"),
        ({"name": "cpu", "vcpus": 4, "engine": "vllm"}, "only on GPUs"),
        (h100(autoscale=True), "needs 'cold_start'"),
    ],
)
def test_a_bad_offer_is_named(estimated, offer, message):
    with pytest.raises(InputError, match=message):
        estimated("8b", offer)


def bench_result(clients, **changes):
    """Of a server that takes 50 ms to the first token and 10 ms for each later one, for up to 16 at once."""
    count = 8 * clients + 60
    totals = {"total_input_tokens": 1000 * count, "total_output_tokens": 200 * count}
    return (
        {"model_id": "8b", "num_prompts": count, "completed": count, "duration": count * 2.04 / clients}
        | {"mean_ttft_ms": 50, "mean_tpot_ms": 10, "request_rate": "inf", "max_concurrency": clients}
        | {"generated_texts": ["a private answer"]}
        | totals
        | changes
    )


def benched(folder, *results):
    (file := folder / "h100.json").write_text("\n".join(map(json.dumps, results)))
    return file


def test_the_commands_of_an_estimate_lead_to_a_measurement_that_outlives_its_file(
    estimated, tmp_path, monkeypatch
):
    run, rows = estimated("8b", h100(assume=["quality"]), workload=CHAT | {"rate": "20/s"})
    serve, bench, decide = rows["h100"].command.splitlines()
    assert serve.startswith("vllm serve") and "--random-input-len 1000" in bench and "h100.json" in bench
    file = benched(tmp_path, *map(bench_result, (1, 4, 16)))
    monkeypatch.chdir(tmp_path)
    row = evalkit.decide(run.path, shlex.split(decide)[4::2]).table("cost").iloc[0]
    assert (row.evidence, row.label) == ("simulated", "recommended")
    assert row.machines == np.ceil(20 / (0.7 * 16 / 2.04)) and row.latency_ms_p50 == approx(2040, rel=0.05)
    file.unlink()
    assert evalkit.decide(run.path, {"workload.rate": "5/s"}).table("cost").at[0, "machines"] == 1
    assert "private answer" not in (run.path / "manifest.json").read_text()


@pytest.mark.parametrize(
    ("results", "keys"),
    [
        ([bench_result(1), bench_result(16, num_prompts=400)], {}),
        ([bench_result(1), bench_result(16)], {"workload": CHAT | {"input_tokens": 9000}}),
    ],
    ids=["it dropped requests", "other lengths"],
)
def test_a_benchmark_of_other_work_earns_no_pass(estimated, tmp_path, results, keys):
    offer = h100(assume=["quality"], vllm_bench=str(benched(tmp_path, *results)))
    assert estimated("8b", offer, **keys)[0].decision["recommended"] is None


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([{"hello": 1}], "not a result of vllm bench serve"),
        ([bench_result(1, duration=0)], "duration"),
        ([bench_result(1), bench_result(4, model_id="other")], "several models"),
        ([bench_result(1), bench_result(4, total_input_tokens=9200)], "from 100 to 1,000 input tokens"),
    ],
)
def test_a_bad_benchmark_is_named(estimated, tmp_path, results, message):
    with pytest.raises(InputError, match=message):
        estimated("8b", h100(vllm_bench=str(benched(tmp_path, *results))))


@pytest.mark.parametrize(
    ("named", "gpu", "reason"),
    [("meta-llama/Llama-3.1-8B", "H200", "has 71B parameters"), ("mine", "L4", "cannot be of this model")],
)
def test_a_benchmark_that_cannot_be_of_this_model_is_not_used(estimated, tmp_path, named, gpu, reason):
    file = benched(tmp_path, bench_result(1, model_id=named), bench_result(16, model_id=named))
    run, rows = estimated("70b", h100(gpu=gpu, assume=["quality"], vllm_bench=str(file)))
    assert run.decision["recommended"] is None and reason in rows["h100"].reason


def test_the_queue_of_an_overloaded_benchmark_is_not_the_time_of_every_request(estimated, tmp_path):
    overloaded = bench_result(256, duration=2108 / 8.5, mean_ttft_ms=28_000)
    file = benched(tmp_path, bench_result(1), bench_result(16), overloaded)
    _, rows = estimated("8b", h100(assume=["quality"], vllm_bench=str(file)), slo={"ttft_p95": "500ms"})
    assert rows["h100"].label == "recommended" and rows["h100"].capacity_rps == approx(8.5, rel=0.05)


def test_the_target_that_is_advised_for_an_estimate_is_one_that_it_is_likely_to_meet(estimated):
    cpu = {"name": "cpu", "vcpus": 32, "ram": "64GB", "price": "1/hour"}
    run, rows = estimated("8b", cpu, slo={"ttft_p95": "2s"})
    assert rows["cpu"].failed_gate == "latency"
    advised = re.search(r"slo.ttft_p95 to (\d+ s)", rows["cpu"].cure)[1]
    assert evalkit.decide(run.path, {"slo.ttft_p95": advised}).decision["likely_cheapest"]
