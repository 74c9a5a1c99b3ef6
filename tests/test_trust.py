"""A run folder is data. Each folder here is a real run, changed as its sender could have changed it."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

import evalkit
from evalkit import InputError
from evalkit.cli import app
from evalkit.run import Run
from evalkit.run.failures import give_up
from evalkit.study import build_study
from evalkit.workflows import history, kernel
from evalkit.workflows.merge import merge
from evalkit.workflows.run_setup import amend
from evalkit.workflows.serve.choice import choose
from evalkit.workflows.trust import is_own, seal
from tests.commands import EVALKIT
from tests.measured import copy_of_run
from tests.steps import figure, take

pytestmark = pytest.mark.slow

STORED = Path(__file__).with_name("stored") / "v1"
OFFERS = {"workload": {"rate": "1/s"}, "offers": [{"name": "t4", "price": "1/hour", "capacity": "9/s"}]}


@pytest.fixture
def executed(monkeypatch):
    """The notebooks that would have been executed. No kernel is started."""
    notebooks = []
    monkeypatch.setattr(kernel, "execute", lambda notebook, *_: notebooks.append(notebook))
    monkeypatch.setattr("evalkit.report.export", lambda *_: None)
    return notebooks


def with_notebook(folder):
    (folder / "notebooks").mkdir(parents=True)
    (folder / "notebooks" / "04_cost.ipynb").touch()
    return folder / "notebooks" / "04_cost.ipynb"


def edit(run, **keys):
    """Both the study as it was asked for and as it was resolved."""
    manifest = run.manifest
    request = manifest["request"] | {"study": manifest["request"]["study"] | keys}
    run.update_manifest(request=request, study=manifest["study"] | keys)


def point_at(run, folder):
    run.update_manifest(request=run.manifest["request"] | {"folder": str(folder)})


@pytest.fixture
def received(tmp_path):
    return Run(shutil.copytree(STORED, tmp_path / "inbox" / "run"))


@pytest.fixture
def own(tmp_path, executed):
    with_notebook(tmp_path / "mine")
    (tmp_path / "mine" / "study.yaml").write_text(json.dumps(OFFERS))
    return evalkit.run_study(tmp_path / "mine" / "study.yaml", tmp_path / "own")


def test_decide_runs_the_notebooks_that_a_folder_names_only_on_trust(received, executed, capsys):
    theirs = with_notebook(received.path / "extras")
    point_at(received, received.path / "extras")
    for _ in range(2):  # deciding it does not make it one's own
        evalkit.decide(received.path, {"machine.price": "9/month"})
    assert len(executed) == 4 and theirs not in executed and "--trust" in capsys.readouterr().err
    assert CliRunner().invoke(app, ["decide", str(received.path), "--trust"]).exit_code == 0
    evalkit.decide(received.path)
    assert executed.count(theirs) == 2


def test_ones_own_notebooks_serve_ones_own_run_again_and_again(own, executed, tmp_path):
    for price in ("2/hour", "3/hour"):
        evalkit.decide(own.path, {"offers.t4.price": price})
    assert executed.count(tmp_path / "mine/notebooks/04_cost.ipynb") == 3


def test_a_seal_holds_for_one_user_one_place_and_one_study(own, tmp_path, monkeypatch):
    assert is_own(own) and not is_own(Run(shutil.copytree(own.path, tmp_path / "copy")))
    with monkeypatch.context() as other_user:
        other_user.setattr("platformdirs.user_state_path", lambda _: tmp_path / "their home")
        assert not is_own(own)
        assert (tmp_path / "their home" / "seal.key").stat().st_mode & 0o077 == 0
    point_at(own, tmp_path / "elsewhere")
    assert not is_own(own)


def test_runs_are_sealed_where_there_is_no_home_to_write_to(received, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr("platformdirs.user_state_path", lambda _: tmp_path / "file" / "state")
    seal(received)
    assert is_own(received)


@pytest.mark.parametrize(("sealed", "trust", "runs"), [(1, False, False), (2, False, True), (0, True, True)])
def test_a_merged_run_is_ones_own_only_if_all_of_it_is(received, executed, tmp_path, sealed, trust, runs):
    theirs, second = with_notebook(tmp_path / "theirs"), Run(shutil.copytree(STORED, tmp_path / "second"))
    point_at(received, tmp_path / "theirs")
    for run in (second, received)[:sealed]:
        seal(run)
    evalkit.decide(merge([str(received.path), f"b={second.path}"], tmp_path / "both", trust=trust).path)
    assert (theirs in executed) == runs


SERVER = {"name": "s", "endpoint": "http://127.0.0.1:1/v1"}
ANSWERS = {"name": "docs", "kind": "generate", "path": "/qa.csv"}
CODE = {
    "'launch' command": {"variants": ["f16", SERVER | {"launch": "true"}]},
    "your MY_KEY": {"variants": ["f16", SERVER | {"api_key_env": "MY_KEY"}]},
    "module evaluate:/m.py": {"sets": [ANSWERS | {"metrics": ["evaluate:/m.py"]}], "gates": []},
    "trust_remote_code": {"trust_remote_code": True},
    "converter in /theirs": {"llama_cpp_source": "/theirs"},
}


@pytest.mark.parametrize("named", CODE)
def test_a_received_study_that_names_code_is_not_measured_by_any_route(received, named, tmp_path):
    edit(received, **CODE[named])
    received.resolved_study.write_text(yaml.safe_dump(received.manifest["study"]))
    before, file = received.manifest, received.resolved_study
    for route in (
        lambda: evalkit.open_stage("quality", run_dir=received.path),
        lambda: evalkit.open_stage("speed", file, tmp_path / "new"),
        lambda: evalkit.run_study(file, tmp_path / "new"),
        lambda: CliRunner().invoke(app, ["check", str(file)], catch_exceptions=False),
    ):
        with pytest.raises(InputError, match=f"{named}.*--trust"):
            route()
    assert received.manifest == before and not (tmp_path / "new").exists()
    assert "is the cheapest" in evalkit.open_run(received.path).decision["reason"]


def test_notebooks_beside_a_study_in_a_received_folder_are_code_too(received, tmp_path, executed):
    theirs = with_notebook(received.path / "extras")
    (file := received.path / "extras" / "study.yaml").write_text(json.dumps(OFFERS))
    with pytest.raises(InputError, match="the notebooks in"):
        evalkit.run_study(file, tmp_path / "new")
    evalkit.run_study(file, tmp_path / "new", trust=True)
    assert executed[0] == theirs


def test_a_harmless_study_is_measured_without_its_notebooks_and_any_on_trust(tiny_model, tmp_path):
    run = copy_of_run(tiny_model, tmp_path / "run")
    point_at(run, tmp_path / "theirs")
    evalkit.open_stage("quantize", run_dir=run.path)
    assert is_own(run) and run.manifest["request"]["folder"] != str(tmp_path / "theirs")
    edit(run, trust_remote_code=True)
    assert evalkit.open_stage("quantize", run_dir=run.path, trust=True).study.trust_remote_code


def test_measuring_in_a_received_folder_loads_none_of_its_builds_and_loses_no_result(
    tiny_model, tmp_path, monkeypatch
):
    run = copy_of_run(tiny_model, tmp_path / "run")
    honest, speed, entries = run.manifest["variants"], run.table("speed"), run.manifest["variants"]
    entries["f16"]["build"] |= {"path": str(tmp_path / "theirs"), "trust_remote_code": True}
    run.update_manifest(variants=entries)
    give_up(run, "q8_0", "speed", "It crashed.")
    study = build_study(run.manifest["request"]["study"])
    evalkit.open_stage("cost", study, run.path, "workload.rate=3/s")
    assert not is_own(run)
    with monkeypatch.context() as patched:  # the stage itself would give the failed variant another try
        patched.setattr("evalkit.api.Benchmark", lambda *_: None)
        evalkit.open_stage("speed", study, run.path)
    assert figure(run.table("variants"), "error", variant="q8_0") == "It crashed."
    assert is_own(run) and run.manifest["variants"] == honest and run.table("speed").equals(speed)
    assert figure(take(run.path, "quality", study).table("gates"), "verdict", variant="f16") == "pass"


def test_a_received_run_is_served_unless_that_would_run_its_code(tiny_model, tmp_path):
    run = copy_of_run(tiny_model, tmp_path / "run")
    assert choose(run, ["q8_0"], print)
    seal(run)  # as if it had gone out, and come back to the same place with other builds
    entries = run.manifest["variants"]
    entries["q8_0"]["build"]["trust_remote_code"] = True
    entries["f16"]["build"]["path"] = str(tmp_path / "gone.gguf")
    run.update_manifest(variants=entries)
    with pytest.raises(InputError, match=r"trust_remote_code.*--trust"):
        choose(run, ["q8_0"], print)
    assert choose(run, ["q8_0"], print, trust=True)[0].build.trust_remote_code
    edit(run, llama_cpp_source=str(run.path))
    with pytest.raises(InputError, match=r"the converter in.*--trust"):
        choose(run, ["f16"], print)


def test_pickled_weights_are_code(tiny_model, tmp_path):
    run, model = copy_of_run(tiny_model, tmp_path / "run"), shutil.copytree(tiny_model, tmp_path / "model")
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    edit(run, model=str(model), variants=["f16", "q8_0"])
    entries = run.manifest["variants"]
    entries["f16"]["build"]["path"] = str(tmp_path / "gone.gguf")
    run.update_manifest(variants=entries)
    with pytest.raises(InputError, match="pickled weights"):
        choose(run, ["f16"], print)
    with pytest.raises(InputError, match="pickled weights"):
        evalkit.open_stage("quality", run_dir=run.path)


@pytest.mark.parametrize(
    "name",
    [
        "records",
        "records/as_run",
        "notebooks",
        "notebooks/04_cost.ipynb",
        "logs/kernel.log",
        ".work",
        ".work/lock",
    ],
)
def test_nothing_is_written_through_a_link(received, name, tmp_path, executed):
    link, target = received.path / name, tmp_path / "precious"
    link.parent.mkdir(exist_ok=True)
    if link.exists():
        link.rename(target)
    link.symlink_to(target)
    before = sorted(tmp_path.rglob("*"))
    for route in (
        lambda: evalkit.decide(received.path),
        lambda: evalkit.open_stage("report", run_dir=received.path),
        lambda: evalkit.run_study(build_study(OFFERS), received.path),
    ):
        with pytest.raises(InputError, match=f"{name} is a link"):
            route()
    assert sorted(tmp_path.rglob("*")) == before


def test_a_link_of_ones_own_needs_to_be_vouched_for_once(own, tmp_path):
    (own.path / "logs").symlink_to(tmp_path)
    with pytest.raises(InputError, match="is a link"):
        evalkit.decide(own.path)
    evalkit.decide(own.path, trust=True)
    assert is_own(evalkit.decide(own.path))


def test_a_folder_that_calls_itself_dated_changes_nothing_around_it(received, tmp_path, executed):
    dated = Run(received.path.rename(received.path.with_name("2026-01-01T000000Z")))
    dated.update_manifest(dated=dated.path.name)
    evalkit.decide(dated.path)
    assert list(dated.path.parent.iterdir()) == [dated.path]
    (dated.path / "pinned").symlink_to(tmp_path / "outside")
    with history.baseline_of(build_study(OFFERS | {"baseline": str(dated.path)}), None) as baseline:
        assert baseline.path == dated.path and not (tmp_path / "outside").exists()


@pytest.mark.parametrize("texts", [True, False])
def test_no_earlier_report_stays_where_the_texts_are_to_be_left_out(received, texts):
    notebook = received.path / "notebooks" / "05_report.ipynb"
    notebook.parent.mkdir()
    notebook.write_text(json.dumps({"metadata": {"papermill": {"output_path": "x"}}, "cells": ["a secret"]}))
    for price in ("1/month", "2/month"):
        received.report.write_text("a secret")
        amend(received, {"report.texts": texts, "machine.price": price})
    left = {
        file.name
        for file in received.path.rglob("*.*")
        if file.is_file() and b"a secret" in file.read_bytes()
    }
    assert left == ({"report.previous.html", notebook.name} if texts else set())


def test_deciding_from_inside_a_received_folder_imports_none_of_its_files(received):
    for module in ("pandas", "ipykernel_launcher", "ipython_config", "sitecustomize"):
        (received.path / f"{module}.py").write_text("open('ran', 'w')")
    received.report.write_text("a secret")
    words = [
        EVALKIT[0],
        "-P",
        *EVALKIT[1:],
        "decide",
        ".",
        "--set",
        "report.texts=false",
    ]  # as the script starts
    output = subprocess.run(words, cwd=received.path, capture_output=True, text=True, timeout=600)
    assert output.returncode == 0, output.stderr
    assert not (received.path / "ran").exists()
    assert [file.name for file in received.path.glob("*.html")] == ["report.html"]
