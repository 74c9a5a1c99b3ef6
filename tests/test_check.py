import json

import pytest

from evalkit.check import validate
from evalkit.check.plan import describe
from evalkit.errors import InputError
from evalkit.study import build_study
from tests.steps import DOCS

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
