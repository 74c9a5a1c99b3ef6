import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from evalkit.core.errors import InputError
from evalkit.inputs.prices import CATALOG, read_price_list
from evalkit.models.shape import Shape
from evalkit.stages import cost
from evalkit.stages.cost.capacity.gpus import gpu_of
from evalkit.stages.cost.pricing.listings import resolve_offers
from evalkit.study import build_study, load_study
from tests.cost.runs import ALL, SMALL, decided, study_of

ROOT = Path(__file__).parents[2]
LLAMA_8B = Shape("generate", 8_030_000_000, 32, 4096, 32, 8, 128, 14336, 128256, 8192)
LLAMA_70B = replace(LLAMA_8B, parameters=70_600_000_000, layers=80, hidden=8192)
SKYPILOT = """InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,Price,Region,GpuInfo,SpotPrice
g4dn.xlarge,T4,1.0,4.0,16.0,0.7,far,"{'Gpus': [{'MemoryInfo': {'SizeInMiB': 16384}}]}",0.3
g4dn.xlarge,T4,1.0,4.0,16.0,0.5,near,"{'Gpus': [{'MemoryInfo': {'SizeInMiB': 16384}}]}",
g4dn.xlarge,T4,1.0,4.0,16.0,,sold-out,,
"""


def resolved(*offers, **keys):
    return resolve_offers(study_of(offers=list(offers), **keys)).others


def test_every_catalog_entry_has_a_price_a_source_and_a_known_gpu():
    for offer in resolved(*read_price_list(CATALOG).listings):
        assert offer.source and (offer.usd_per_month or offer.input_usd_per_mtok)
        assert bool(gpu_of(offer)) == offer.has_gpu
    catalog = pd.read_csv(CATALOG)
    assert list(catalog["basis"]) == list(np.where(catalog["price"].isna(), "tokens", "rental"))


def test_the_catalog_agrees_with_its_sources(shared_data):
    catalog = read_price_list(CATALOG).listings
    machines = pd.read_csv(shared_data / "prices/hardware_prices.csv")
    machines.index = machines["provider"] + "/" + machines["instance"]
    apis = read_price_list(shared_data / "prices/litellm_model_prices.json").listings
    for name, listing in catalog.items():
        if "input_price" in listing:
            terms = {key: str(value) for key, value in apis[name].items() if key != "source"}
            assert {key: listing[key] for key in listing.keys() - {"source", "date"}} == terms
        elif not name.startswith("lightsail/"):
            row, (offer,) = machines.loc[name], resolved(name)
            assert listing["price"] == f"{row.on_demand_usd_h}/hour"
            assert listing.get("spot_price", "nan/hour") == f"{row.spot_median_usd_h}/hour"
            assert (offer.vcpus, offer.ram_bytes, offer.gpus) == (
                row.vcpus,
                row.ram_gib * 2**30,
                row.gpu_count or 1,
            )
            assert listing.get("date", "unknown") == row.as_of
            assert listing["source"] == re.sub(r"(@\w{12})\w+", r"\1", row.source) + f" ({row.region})"


def test_litellm_prices_are_by_the_token_and_a_price_of_zero_is_not_taken_for_free(shared_data):
    file = shared_data / "prices/litellm_model_prices.json"
    (mini,) = resolved("gpt-4o-mini", price_lists=[str(file)])
    assert (mini.input_usd_per_mtok, mini.output_usd_per_mtok, mini.source) == (0.15, 0.6, file.name)
    models = {name: model for name, model in json.loads(file.read_text()).items() if isinstance(model, dict)}
    free = {name for name, model in models.items() if model.get("input_cost_per_token") == 0}
    fees = {"input_cost_per_query", "input_cost_per_request"}
    free -= {name for name in free if any(models[name].get(fee) for fee in fees)}
    listings = read_price_list(file).listings
    assert free and all(
        listings[name] == {"source": file.name, "price": None} for name in free - {"sample_spec"}
    )


def test_a_listed_purchase_is_spread_over_the_years(empty, tmp_path):
    (file := tmp_path / "ours.csv").write_text("id,basis,price\nserver,purchase,$3000\n")
    rows, _ = decided(empty, offers=[{"catalog": "server", "capacity": "9/s"}], price_lists=[str(file)])
    assert rows["server"].usd_per_month == 100 and rows["server"].price_basis.startswith("purchase")


def test_a_skypilot_catalog_overrides_the_built_in_one(tmp_path):
    (tmp_path / "aws").mkdir()
    (file := tmp_path / "aws/vms.csv").write_text(SKYPILOT)
    spot = {"name": "spot", "catalog": "g4dn.xlarge@far", "spot": True}
    offers = resolved("aws/g4dn.xlarge", "g4dn.xlarge@far", spot, price_lists=[str(file)])
    assert [offer.usd_per_month for offer in offers] == approx([365, 511, 219])
    assert offers[0].gpu_memory_bytes == 2**34


def test_stale_and_undated_prices_are_flagged_unless_the_user_gives_the_price(empty):
    offers = [{"name": "undated"}, {"name": "old", "date": "2020-01-01"}, {"name": "own", "price": "1/hour"}]
    rows, _ = decided(empty, offers=[{"catalog": "c7i.large", "capacity": "9/s"} | offer for offer in offers])
    assert "has no date" in rows["undated"]["flags"] and "2020-01-01" in rows["old"]["flags"]
    assert (
        rows["old"].verdict == "pass" and pd.isna(rows["own"]["flags"]) and rows["own"].usd_per_month == 730
    )


@pytest.mark.parametrize(
    ("offer", "message"),
    [
        ("aws/g4dn.xlarg", "Did you mean 'aws/g4dn.xlarge'"),
        ({"name": "a", "variant": "q8"}, "no variant 'q8'"),
        ({"name": "a", "gpu": "T5000"}, "unknown GPU"),
        ({"catalog": "lightsail/4gb", "spot": True}, "no spot price"),
        ({"catalog": "gpt-4o-mini", "capacity": "1/s"}, "priced by the token"),
        ({"name": "a", "llama_bench": "x.json"}, "needs 'variant'"),
        ({"name": "a", "variant": "q8_0", "llama_bench": "missing.json"}, "missing.json"),
        ({"name": "a", "price": "1/hour", "owned": {"purchase": 5}}, "is 'owned'"),
        ({"name": "a", "price": "12"}, "offers.0.price: cannot read"),
    ],
)
def test_a_bad_offer_is_named(offer, message):
    with pytest.raises(InputError, match=message):
        cost.check_offers(study_of(ALL, offers=[offer]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.json", "[1]", "not LiteLLM's"),
        ("p.json", "{", "as JSON"),
        ("p.csv", "name,price\nx,1/hour\n", "column 'id'"),
        ("p.csv", "id,price\nx,1/hour\nx,2/hour\n", "two rows"),
        ("p.csv", "id,basis,price\nx,rentl,1/hour\n", "Did you mean 'rental'"),
        ("p.csv", "id,price\nx,cheap\n", "'x' in p.csv: price: cannot read"),
    ],
)
def test_a_bad_price_list_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        resolved("x", price_lists=[str(tmp_path / name)])


@pytest.mark.slow
def test_llama_bench_is_a_measurement_that_outlives_its_file(run, tmp_path, shared_data):
    bench = Path(shutil.copy(shared_data / "benchmarks/llama_bench_cpu.json", tmp_path))
    (prices := tmp_path / "prices.csv").write_text("id,price,ram\nmine,9/month,4GB\n")
    offer = {"catalog": "mine", "variant": "q4_0", "llama_bench": str(bench)}
    study = study_of(["q4_0"], offers=[offer], price_lists=[str(prices)], slo={"latency_p95": "5s"})
    before = cost.run_stage(study, run).table.set_index("candidate").loc["q4_0@mine"]
    assert (before.label, before.evidence, before.usd_per_month) == ("recommended", "simulated", 9)
    assert before.capacity_rps == approx(1 / (0.295 + 31 / 116), rel=0.05)

    with pytest.raises(InputError, match="has q4_0, not q8_0"):
        cost.check_offers(study_of(ALL, offers=[{**offer, "catalog": None, "name": "a", "variant": "q8_0"}]))
    assert "135M parameters" in cost.first_look(study, {"q4_0": LLAMA_8B})["note"][1]

    bench.unlink()
    prices.unlink()
    reread = build_study(json.loads(json.dumps(study.dump())))
    assert cost.run_stage(reread, run).table.set_index("candidate").loc["q4_0@mine"].equals(before)


def look(shape, *offers, **keys):
    study = study_of(["q4_k_m"], offers=list(offers), **keys)
    return cost.first_look(study, {"q4_k_m": shape}).iloc[1]


def test_a_first_look_brackets_a_published_speed_and_is_wider_for_a_small_model():
    large, small = (look(shape, "g6e.xlarge") for shape in (LLAMA_8B, SMALL))
    assert large.fits and large.decode_tokens_per_s_low < 115.55 < large.decode_tokens_per_s_high
    widths = [row.decode_tokens_per_s_high / row.decode_tokens_per_s_low for row in (large, small)]
    assert widths[1] > 2 * widths[0]
    assert large.usd_per_month_low == approx(1.861 * 730)


def test_each_gpu_is_a_replica_and_whole_machines_are_paid_for():
    row = look(LLAMA_8B, "p4d.24xlarge", workload={"rate": "5/s"})
    assert (row.replicas_high, row.usd_per_month_high) == (8, approx(21.957642 * 730))


def test_a_model_too_large_for_one_gpu_is_split(run):
    run.update_manifest(models={"owner/model": {"shape": vars(LLAMA_70B)}})
    run.write_table("variants", run.table("variants").assign(size_bytes=140e9))
    rows, _ = decided(run, ["f16"], offers=["p4d.24xlarge", "g6.xlarge"])
    assert (rows["f16@p4d.24xlarge"].gpus_per_replica, rows["f16@p4d.24xlarge"].memory) == (4, "pass")
    assert list(rows["f16@g6.xlarge"][["verdict", "failed_gate"]]) == ["fail", "memory"]


def test_an_estimate_never_wins_and_comes_with_a_command_that_works(run):
    offer = {"name": "my gpu", "gpu": "NVIDIA L4", "price": "1/month", "assume": ["quality", "latency"]}
    study = study_of(["q8_0"], offers=[offer], slo={"latency_p95": "5s"})
    summary = cost.what_if(study, run).summary
    (lead,) = summary["worth_measuring"]
    assert (summary["recommended"], lead["candidate"]) == ("q8_0@local", "q8_0@my gpu")
    there = build_study(study.dump(), shlex.split(lead["command"])[4::2])
    assert (there.machine.name, there.machine.usd_per_month, there.device) == ("my gpu", 1, "cuda")


def test_the_measuring_command_keeps_the_overrides_and_what_caps_spending(run):
    command = "evalkit run '/my studies/a.yaml' --set workload.rate=3/s --set machine.price=9/month"
    run.update_manifest(command=f"{command} --ray auto", request={"study_file": "/my studies/a.yaml"})
    served = {"name": "served", "endpoint": "http://127.0.0.1:1/v1"}
    offers = ["g6.xlarge", {"name": "api", "variant": "served", "input_price": "1/Mtok"}]
    study = study_of(["q8_0", served], offers=offers)
    words = shlex.split(cost.what_if(study, run).table["command"].dropna().item())
    there = build_study(study.dump(), words[4::2])
    assert (words[2], there.workload.rate_rps, there.machine.price) == ("/my studies/a.yaml", 3, None)
    assert [offer.name for offer in there.offers] == ["api"]


def test_the_measuring_command_moves_variants_whose_device_was_filled_in(run):
    run.update_manifest(command="evalkit run out/resolved.yaml", request={"study_file": None})
    study = study_of([{"name": "q8_0", "precision": "q8_0", "device": "cpu"}], offers=["g6.xlarge"])
    words = shlex.split(cost.what_if(study, run).table["command"].dropna().item())
    assert build_study(study.dump(), words[4::2]).variant("q8_0").device == "cuda"


def test_a_cpu_estimate_starts_from_the_threads_that_each_phase_had(run):
    run.write_records("engines", run.records("engines").assign(threads=1, prefill_threads=2))
    for name in ("steps", "requests"):
        run.write_records(name, run.records(name).assign(threads=1))
    offers = [{"name": "same", "vcpus": 2, "price": "9/month"}]
    rows, _ = decided(run, ["q8_0"], offers=offers, workload={"rate": "1/hour"})
    assert rows["q8_0@same"].ttft_ms_p50 == approx(rows["q8_0@local"].ttft_ms_p50)


def test_an_offer_that_gives_only_its_memory_gets_a_fit_and_no_speed(run):
    rows, _ = decided(run, ["f16", "q4_k_m"], offers=[{"name": "plan", "ram": "300MB", "price": "1/month"}])
    assert (rows["f16@plan"].memory, rows["q4_k_m@plan"].memory) == ("fail", "pass")
    assert np.isnan(rows["q4_k_m@plan"].usd_per_month)


def test_a_cpu_estimate_follows_the_thread_sweep_under_a_bandwidth_ceiling(run):
    sizes = {"same": {"vcpus": 2}, "half": {"vcpus": 1}, "big": {"vcpus": 32}}
    sizes["starved"] = {"vcpus": 32, "memory_bandwidth": "1.45GB"}
    offers = [{"name": name, "ram": "4GB", "price": "9/month", **size} for name, size in sizes.items()]
    rows, _ = decided(run, ["q8_0"], offers=offers, workload={"rate": "1/hour"})
    token_ms = {name.partition("@")[2]: row.tpot_ms_p50 for name, row in rows.items()}
    assert (token_ms["same"], token_ms["half"]) == approx((token_ms["local"], 2 * token_ms["local"]))
    assert (token_ms["big"], token_ms["starved"]) == approx((token_ms["local"] / 4, 100), rel=0.05)
    assert (rows["q8_0@same"].evidence, rows["q8_0@same"].verdict) == ("estimated", "inconclusive")


def test_memory_fit_gives_slots_and_what_fits_together(run):
    study = study_of(ALL, offers=[{"name": "tiny", "vcpus": 2, "ram": "520MB"}])
    builds = cost.read_builds(study, run)
    fits = cost.memory_fit(cost.list_candidates(study, run, builds, cost.read_traffic(study, run, builds)))
    fits = fits[fits["offer"] == "tiny"].set_index("variant")
    assert list(fits.index[fits["together"]]) == ["q4_k_m", "q4_0"] and fits["fits"].all()
    assert 4 < fits.loc["f16", "most_slots"] < fits.loc["q4_0", "most_slots"]


@pytest.mark.parametrize("name", ["vps-plans", "cpu-vs-gpu", "search-indexing", "search-queries"])
def test_the_ready_studies_are_valid(name):
    study = load_study(ROOT / f"params/{name}.yaml")
    assert build_study(json.loads(json.dumps(study.dump()))) == study
    table = cost.first_look(study, {variant.name: SMALL for variant in study.variants})
    assert {offer.name for offer in study.offers} <= {name.rpartition("@")[2] for name in table["candidate"]}


@pytest.mark.parametrize("shape", [None, replace(SMALL, parameters=0), replace(SMALL, layers=0, context=0)])
def test_a_bad_variant_leaves_only_its_own_first_look_empty(shape):
    variants = ["q8_0", "q4_0", "nf4", "odd.gguf", {"name": "served", "endpoint": "http://127.0.0.1:1/v1"}]
    study = study_of(variants, offers=["g6.xlarge", "c7i.large", "openai/gpt-4o-mini"])
    rows = cost.first_look(study, {"q8_0": SMALL, "q4_0": shape, "nf4": SMALL, "odd.gguf": SMALL})
    rows = rows.set_index("candidate")
    assert rows.at["q8_0@g6.xlarge", "fits"] and rows.at["q8_0@g6.xlarge", "usd_per_month_low"] > 0
    assert rows.loc["q4_0@g6.xlarge"].drop(["note", "misses"]).isna().all()
    assert "size is unknown" in rows.at["q4_0@g6.xlarge", "note"]


def test_a_first_look_at_requests_that_nothing_can_serve_is_empty():
    row = look(SMALL, "g6.xlarge", workload={"rate": "1/s", "input_tokens": 9000})
    assert np.isnan(row.usd_per_month_low)


@pytest.mark.slow
def test_a_first_look_that_projects_no_speed_does_not_import_numba():
    script = (
        "import sys; from tests.cost.runs import SMALL, study_of; from evalkit.stages.cost import first_look;"
        "first_look(study_of(['q8_0'], offers=['gpt-4o-mini']), {'q8_0': SMALL}); print('numba' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "False\n"
