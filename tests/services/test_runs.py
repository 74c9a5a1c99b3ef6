import json
import shutil

import pytest
import yaml
from pytest import approx

import evalkit
from evalkit.core.errors import InputError
from tests.commands import command
from tests.estimate.conftest import CONFIGS, h100
from tests.mock_server import MockServer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """Two mock servers, of which one is a study file, run by the command."""
    folder = tmp_path_factory.mktemp("chain")
    with MockServer(slots=1, ttft_ms=30) as search, MockServer(slots=2, ttft_ms=50, tpot_ms=10) as answer:

        def service(mock, task, price):
            variant = {"name": "mock", "endpoint": mock.url, "task": task}
            return {"variants": [variant], "offers": [{"name": "box", "variant": "mock", "price": price}]}

        (folder / "answer.yaml").write_text(yaml.safe_dump(service(answer, "generate", "20/month")))
        study = {
            "services": {"search": service(search, "embed", "5/month"), "answer": "answer.yaml"},
            "chain": ["search", "answer"],
            "workload": {"rate": "2/s", "input_tokens": 20, "output_tokens": 11},
            "speed": {"budget": "6s"},
        }
        (folder / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
        done = command("run", folder / "study.yaml", "--out", folder / "run")
    assert done.returncode == 0, done.stderr
    (folder / "answer.yaml").unlink()
    return folder / "run"


@pytest.fixture
def run(measured, tmp_path, no_kernel, no_pictures):
    return evalkit.open_run(shutil.copytree(measured, tmp_path / "run"))


def test_one_total_stands_above_ordinary_runs(run):
    rows = run.table("services")
    assert list(rows.columns[:4]) == ["service", "candidate", "replicas", "usd_per_month"]
    assert run.decision["usd_per_month"] == rows["usd_per_month"].sum() == 25
    assert run.decision["latency_ms"]["latency_ms_p50"] >= 30 + 50 + 10 * 10
    for name, own in run.services.items():
        assert own.report.exists() and f'href="services/{name}/report.html"' in run.report.read_text()


def test_decide_reaches_every_service_and_can_be_undone(run):
    evalkit.decide(run.path, {"workload.scale": 30, "services.answer.offers.box.price": "40/month"})
    rows = run.table("services").set_index("service")
    assert rows.at["answer", "replicas"] >= 60 * 0.15 / 2 and rows.at["search", "replicas"] >= 2
    assert run.decision["usd_per_month"] == approx(rows["replicas"] @ [5, 40])
    assert evalkit.decide(run.path, {"workload.scale": 1}).decision["usd_per_month"] == 45


def test_a_change_that_needs_a_measurement_leaves_the_answer_alone(run):
    before = run.decision
    with pytest.raises(InputError, match=r"services\.answer"):
        evalkit.decide(
            run.path, {"workload.scale": 2, "services.answer.variants.0.endpoint": "http://127.0.0.1:1/v1"}
        )
    assert run.decision == before and run.services["search"].study.workload.scale == 1


@pytest.mark.parametrize("words", [["confirm"], ["serve"], ["export", "--out", "deploy"]])
def test_a_command_for_one_model_points_to_the_services(measured, words):
    done = command(words[0], measured, *words[1:])
    assert done.returncode == 2 and "services/search" in done.stderr


def test_services_can_be_estimated(tmp_path, no_pictures):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["8b"]))
    services = {
        name: {"model": str(tmp_path), "workload": {"input_tokens": 500, "output_tokens": tokens}}
        for name, tokens in (("rewrite", 20), ("answer", 200))
    }
    study = {"services": services, "chain": list(services), "workload": {"rate": "1/s"}, "offers": [h100()]}
    decision = evalkit.estimate(study, tmp_path / "estimate").decision
    assert (decision["recommended"], decision["usd_per_month"]) == (None, 2 * 3 * 730)
