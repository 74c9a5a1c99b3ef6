import json
from dataclasses import replace

import pytest
from huggingface_hub import snapshot_download

from evalkit.core.errors import InputError
from evalkit.models.shape import Shape
from evalkit.study import build_study
from evalkit.workflows.check import validate
from evalkit.workflows.check.plan import describe
from tests.steps import DOCS, take

TRIAGE = {"name": "triage", "kind": "choice", "path": "builtin:support-triage"}


@pytest.fixture
def check(tiny_gguf):
    return lambda **keys: validate(build_study({"model": str(tiny_gguf), "sets": [DOCS], **keys}))


def test_a_model_alone_is_a_study_and_its_defaults_are_listed(tiny_gguf):
    checked = validate(build_study({"model": str(tiny_gguf)}))
    assert [variant.name for variant in checked.study.variants] == ["f16", "q8_0", "q4_k_m"]
    assert "gates: perplexity on text within 2%" in checked.defaults and "reference: f16" in checked.defaults


def test_the_plan_counts_each_set_and_shows_its_first_item(check):
    plan = json.loads(
        json.dumps(describe(check(sets=[DOCS, TRIAGE | {"order": "file", "limit": 7}])), allow_nan=False)
    )
    assert [(entry["items"], entry["unit"]) for entry in plan["sets"]] == [(6, "windows"), (7, "items")]
    assert "charged twice" in plan["sets"][1]["first_item"]["question"]
    assert plan["downloads"] == [] and plan["disk_bytes"] > 0 and plan["memory_bytes"] > 0
    assert any("takes at least 183 items" in warning for warning in plan["warnings"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sets": [DOCS | {"window": 4096}]}, "Lower 'window'"),
        ({"sets": [{"kind": "choice", "path": "nowhere.csv"}]}, "nowhere.csv"),
        ({"variants": ["iq2_xs"]}, "needs an importance matrix"),
        ({"variants": ["fp32"]}, "needs the original checkpoint"),
        ({"variants": [{"precision": "q8_0", "gpu_layers": 3}]}, "its device is cpu"),
        ({"variants": [{"precision": "q8_0", "gpus_per_replica": 2}]}, "needs device: cuda"),
        ({"variants": [{"endpoint": "http://127.0.0.1:9/v1", "api_key_env": "UNSET_KEY"}]}, "UNSET_KEY"),
        ({"gates": [{"set": "docs", "metric": "accuracy", "within": 0.1}]}, "has no metric 'accuracy'"),
        ({"offers": [{"name": "x", "variant": "q9"}]}, "no variant 'q9'"),
        ({"workload": {"log": "nowhere.log"}}, "nowhere.log"),
    ],
)
def test_what_could_not_run_is_refused_beforehand(check, keys, message):
    with pytest.raises(InputError, match=message):
        check(**keys)


def test_a_text_shorter_than_a_window_and_a_set_for_another_kind_of_model_are_refused(check, tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    with pytest.raises(InputError, match="shorter than one window"):
        check(sets=[{"kind": "text", "path": str(tmp_path / "short.txt")}])
    (tmp_path / "pairs.csv").write_text("text1,text2,score\na,b,1\nc,d,2\n")
    with pytest.raises(InputError, match="is a language model"):
        check(sets=[{"kind": "similarity", "path": str(tmp_path / "pairs.csv")}])


def test_a_key_that_is_spelt_out_in_the_study_is_refused(check, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-very-secret")
    served = {
        "endpoint": "http://127.0.0.1:9/v1",
        "api_key_env": "MY_KEY",
        "launch": "server --key sk-very-secret",
    }
    with pytest.raises(InputError, match="spells out its API key") as raised:
        check(variants=[served])
    assert "sk-very" not in str(raised.value)


def test_calibrating_on_a_reference_set_is_warned_of(check):
    checked = check(variants=[{"precision": "q4_0", "calibration": "builtin:python-docs"}])
    assert "overlaps the set 'docs'" in checked.caveats[0]


def test_the_plan_says_what_a_hosted_endpoint_will_be_sent(tmp_path):
    (tmp_path / "qa.csv").write_text("prompt,reference\n" + "".join(f"{n:x<400},b\n" for n in range(10)))
    study = {
        "variants": [{"name": "hosted", "endpoint": "http://127.0.0.1:9/v1", "max_spend": 3}],
        "sets": [{"kind": "generate", "path": str(tmp_path / "qa.csv"), "max_tokens": 50}],
        "offers": [{"name": "api", "variant": "hosted", "input_price": "1/Mtok", "output_price": "4/Mtok"}],
    }
    sent = describe(validate(build_study(study)))["variants"][0]["sent"]
    assert (sent["texts"], sent["input_tokens"], sent["max_spend_usd"]) == (10, 1000, 3)
    assert sent["quality_usd"] == pytest.approx((1000 * 1 + 500 * 4) / 1e6)


def test_a_wide_absolute_margin_and_rows_dropped_from_a_price_list_are_warned_of(check, tmp_path):
    (file := tmp_path / "ours.csv").write_text("id,price\n,USD\na,1/hour\n")
    checked = check(gates=[{"set": "docs", "metric": "perplexity", "within": 2}], price_lists=[str(file)])
    assert checked.warnings[-2].endswith("write within: 2%.")
    assert checked.warnings[-1] == "ours.csv: Dropped 1 row with no id (line 2)."


def test_memory_is_for_the_studys_slots_and_context(tiny_gguf, monkeypatch):
    """The shape is SmolLM2-1.7B's, whose cache at 16 x 8,192 tokens takes 25.8 GB."""
    shape = Shape("generate", 1_711_376_384, 24, 2048, 32, 32, 64, 8192, 49152, 8192)
    keys = {"model": str(tiny_gguf), "variants": ["q8_0"], "sets": [DOCS], "offers": ["aws/g4dn.xlarge"]}
    checked = validate(build_study(keys | {"speed": {"slots": 16, "context": 8192}}))
    for name, source in checked.resolved.sources.items():
        checked.resolved.sources[name] = replace(source, shape=shape)
    monkeypatch.setattr("evalkit.core.host.memory_bytes", lambda: 24 * 10**9)
    plan = describe(checked)
    assert plan["variants"][1]["memory_bytes"] > 25.8e9 and not plan["variants"][1]["fits"]
    assert [row["fits"] for row in plan["first_look"]] == [False] * 4


def test_the_first_look_knows_the_latency_target(check):
    def rented(**slo):
        rows = describe(check(offers=["aws/g4dn.xlarge"], variants=["f16"], slo=slo))["first_look"]
        return rows[1]["misses"]

    assert (rented(latency_p95="1min"), rented(latency_p95="0.1ms")) == ([], ["latency"])


def test_prompts_are_counted_as_the_run_counts_them(check, tmp_path):
    keys = {
        "variants": ["f16"],
        "sets": [TRIAGE | {"limit": 5}],
        "workload": {"prompts": "triage", "output_tokens": 2},
    }
    checked = check(**keys, speed={"budget": "1s", "sweeps": False})
    workload = describe(checked)["workload"]
    run = take(tmp_path, "speed cost", checked.study)
    assert workload["input_tokens_mean"] == run.decision["traffic"]["input_tokens_mean"] != 128
    timed = run.records("requests").query("scenario == 'single'")
    assert set(timed["input_tokens"]) <= set(checked.demand.sizes[:, 0])
    assert workload["sources"]["input_tokens"] == "counted in the prompts of the set triage"


@pytest.mark.parametrize(
    ("load", "tokens"), [({"bulk": {"items": "1M", "deadline": "8h"}}, 100), ({"rate": "1/s"}, 2)]
)
def test_a_bulk_job_on_a_retrieval_set_embeds_its_documents(tmp_path, load, tokens):
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\nq\td\t1\n")
    (tmp_path / "queries.jsonl").write_text(json.dumps({"_id": "q", "text": "x" * 8}))
    (tmp_path / "corpus.jsonl").write_text(json.dumps({"_id": "d", "text": "y" * 400}))
    study = {
        "variants": [{"endpoint": "http://127.0.0.1:9/v1"}],
        "sets": [{"name": "r", "kind": "retrieval", "path": str(tmp_path)}],
        "workload": load | {"prompts": "r"},
    }
    assert describe(validate(build_study(study)))["workload"]["input_tokens_mean"] == tokens


def test_lengths_from_a_source_that_has_none_are_refused(check, tmp_path):
    (tmp_path / "log.csv").write_text("time_s\n0\n1\n2\n")
    with pytest.raises(InputError, match="has no token counts"):
        check(workload={"log": str(tmp_path / "log.csv"), "lengths": "log"})
    with pytest.raises(InputError, match="needs 'prompts'"):
        check(workload={"lengths": "prompts"})


def test_rounded_times_and_a_price_that_prices_nothing_reach_the_report_as_warnings(tmp_path):
    hours = [f"2026-03-02T{hour:02}:00:00Z" for hour in range(24) for _ in range(5)]
    (tmp_path / "log.csv").write_text("\n".join(["timestamp", *hours]))
    study = {
        "variants": [{"name": "served", "endpoint": "http://127.0.0.1:9/v1"}],
        "machine": {"price": "9/month"},
    }
    checked = validate(build_study(study | {"workload": {"log": str(tmp_path / "log.csv")}}), measuring=False)
    assert [caveat[:21] for caveat in checked.caveats] == ["machine.price prices "]
    assert [warning.code for warning in checked.demand.warnings] == ["bursts_unknown"]


@pytest.mark.real_model
def test_an_encoders_prompts_are_counted_with_both_of_its_special_tokens(tmp_path):
    model = snapshot_download(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        allow_patterns=["*.json", "*.txt", "*.safetensors"],
        ignore_patterns=["onnx/*"],
    )
    (tmp_path / "reviews.csv").write_text("text,label\ngood film,POSITIVE\nbad film,NEGATIVE\n")
    sets = [{"name": "reviews", "kind": "classify", "path": str(tmp_path / "reviews.csv")}]
    study = {"model": model, "variants": ["fp32"], "sets": sets, "workload": {"prompts": "reviews"}}
    assert list(validate(build_study(study)).demand.counted["input_tokens"]) == [4, 4]
