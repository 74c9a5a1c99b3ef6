"""Steps that are repeated or taken out of order, and runs that resume after something has changed."""

import shutil

import pytest

import evalkit
from evalkit.run import Run
from evalkit.study import build_study
from tests.mock_server import MockServer
from tests.steps import DOCS, figure, notes, take

pytestmark = pytest.mark.slow

WORKLOAD = {"rate": "20/s", "input_tokens": 24, "output_tokens": 6}


def test_a_variant_given_up_under_one_target_is_timed_anew_under_another(tmp_path):
    with MockServer(ttft_ms=60) as mock:
        study = {"variants": [{"endpoint": mock.url}], "workload": WORKLOAD}
        study["speed"] = {"budget": "3s", "sweeps": False}
        assert "not tested under load" in notes(take(tmp_path, "speed", **study, slo={"ttft_p95": "20ms"}))
        evalkit.open_stage("speed", build_study(study | {"slo": {"ttft_p95": "9s"}}), tmp_path).summarize()
    assert "not tested under load" not in notes(Run(tmp_path))
    assert "peak" in set(Run(tmp_path).table("speed")["scenario"])


def test_a_variant_that_fails_once_is_whole_again_when_its_cell_is_run_again(tmp_path):
    with MockServer(key="wanted") as mock:
        study = build_study({"variants": [{"name": "api", "endpoint": mock.url}], "sets": [DOCS]})
        stage = evalkit.open_stage("quality", study, tmp_path)
        stage.score_reference()
        assert figure(Run(tmp_path).table("variants"), "status") == "failed"
        mock.behaviour.key = ""
        stage.score_reference()
    assert figure(Run(tmp_path).table("variants"), "status") == "ok"


def test_comparing_scores_first_and_a_reference_that_overflows_does_not_pass(tmp_path, monkeypatch):
    monkeypatch.setattr("evalkit.tasks.text.ScoredWindows.is_finite", lambda _: False)
    with MockServer() as mock:
        study = build_study({"variants": [{"name": "api", "endpoint": mock.url}], "sets": [DOCS]})
        stage = evalkit.open_stage("quality", study, tmp_path)
        assert "perplexity" in set(stage.compare()["metric"])
    assert set(stage.judge()["verdict"]) == {"fail"}
    assert "not finite" in figure(Run(tmp_path).table("variants"), "error")


def test_a_stage_by_itself_notices_that_the_checkpoint_was_saved_again(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    study, run = (
        build_study({"model": str(model), "variants": ["fp32"], "sets": [DOCS]}),
        Run(tmp_path / "run"),
    )
    evalkit.open_stage("quantize", study, run.path).build()
    before = run.manifest["variants"]["fp32"]["build"]["key"]
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    evalkit.open_stage("quality", study, run.path)
    assert run.manifest["variants"]["fp32"]["build"]["key"] != before
