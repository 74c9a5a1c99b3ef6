"""A run made from objects: its figures, and what can be done with its folder once the objects are gone."""

import os
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

import evalkit
from evalkit import InputError
from evalkit.run import Run
from evalkit.study.variants import RUNTIMES
from evalkit.workflows import cache
from evalkit.workflows.compare import compare_runs
from evalkit.workflows.merge import merge
from evalkit.workflows.run_setup import is_current
from evalkit.workflows.study_request import StudyRequest, make_request
from tests import in_process
from tests.steps import STEPS, figure

pytestmark = pytest.mark.slow

OPENINGS = [f"{number} {word}" for number in range(8) for word in ("is", "of", "for", "in", "and")]
QA = pd.DataFrame({"prompt": OPENINGS, "reference": [text[2:] * (1 + int(text[0])) for text in OPENINGS]})
LOG = pd.DataFrame(
    {"input_tokens": 12, "output_tokens": 4},
    pd.date_range("2025-01-06 09:00", periods=200, freq="2s", tz="UTC"),
)
LONGEST = 40
MARK = "FUNCTION_RAN_AT"  # a file that the function makes, where this variable names one


def gap(output, reference):
    if MARK in os.environ:
        Path(os.environ[MARK]).touch()
    return min(abs(len(output) - len(reference)), LONGEST)


def short(output, reference):
    return len(output) <= len(reference)


def study(function=short, **keys):
    metrics = [{"function": gap, "better": "lower", "bounds": [0, LONGEST]}, function]
    return {
        "reference": "toy16",
        "variants": ["toy16", "toy4"],
        "sets": [{"name": "qa", "kind": "generate", "data": QA, "metrics": metrics, "max_tokens": 3}],
        "gates": [
            {"set": "qa", "metric": "gap", "at_most": 30},
            {"set": "qa", "metric": function, "within": 0.5},
        ],
        "workload": {"log": LOG},
        "speed": {"budget": "5s", "sweeps": False, "threads": 1},
        "machine": {"name": "box", "price": "0.1/hour"},
    } | keys


def take(given, folder, stages="quality", **keys):
    for name in stages.split():
        stage = evalkit.open_stage(name, given, folder, **keys)
        for step in STEPS[name].split():
            getattr(stage, step)()
    return Run(folder)


@pytest.fixture(scope="module", autouse=True)
def toys():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(RUNTIMES, "toy", "tests.toy_runtime:TOY")
        patch.setattr("evalkit.workflows.kernel.execute", in_process.execute)
        patch.setattr("evalkit.report.drawing.svg_address", lambda *_: "data:,")
        yield


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objects") / "run"
    return evalkit.run_study(study(workload={}), folder, overrides={"workload.log": LOG})


@pytest.fixture
def received(run, tmp_path):
    """A copy in another place, where the cache has none of its files."""
    shutil.rmtree(cache.root() / "inputs", ignore_errors=True)
    return Run(shutil.copytree(run.path, tmp_path / "received"))


def test_the_function_is_measured_gated_and_reported(run):
    name, items = "python:gap:lower:0..40", run.records("items")
    by_hand = pd.Series(map(gap, items["answer"], items["expected"])).groupby(items["variant"]).mean()
    row = run.table("quality").set_index(["variant", "metric"]).loc["toy4", name]
    assert row["value"] == pytest.approx(by_hand["toy4"]) and 1 < row["low"] < row["value"] < row["high"]
    assert row["delta_low"] < row["delta"] == pytest.approx(by_hand["toy4"] - by_hand["toy16"])
    assert figure(run.table("gates"), "verdict", variant="toy4", metric=name) == "pass"
    assert "Gap on qa at most 30" in run.report.read_text() and len(run.records("traffic")) == len(LOG)


def test_a_reference_that_a_constant_answer_beats_is_no_yardstick(run):
    assert figure(run.table("quality"), "trivial", variant="toy16", metric="python:short") == 1
    assert figure(run.table("gates"), "cause", variant="toy4", metric="python:short") == "weak_reference"
    assert 0 < figure(run.table("quality"), "trivial", variant="toy16", metric="python:gap:lower:0..40") < 10


def test_giving_the_same_objects_again_changes_nothing(run):
    assert is_current(run, make_request(study()))
    assert {entry.area for entry in cache.entries()} >= {"inputs"}


def test_its_command_repeats_it_without_the_objects_and_the_cache(run, tmp_path):
    shutil.rmtree(cache.root() / "inputs")
    _, *command = shlex.split(run.info.command)
    assert command == ["run", str(run.resolved_study)]
    assert in_process.command(*command, "--only", "quality", "--out", tmp_path / "again").returncode == 0
    pd.testing.assert_frame_equal(Run(tmp_path / "again").table("quality"), run.table("quality"))
    assert is_current(run, StudyRequest.of_run(run).amended({}))


def test_a_table_in_an_override_is_repeated_from_the_runs_own_copy(run, tmp_path):
    (file := tmp_path / "study.yaml").write_text("model: a/b")
    assert str(file) in make_request(file, {"seed": 1}).command(run)
    assert str(run.resolved_study) in make_request(file, {"workload.log": LOG}).command(run)


def test_a_received_folder_is_read_and_decided_without_running_its_code(run, received, tmp_path, monkeypatch):
    monkeypatch.setenv(MARK, str(ran := tmp_path / "ran"))
    received.write_table("quality", received.table("quality").drop(columns=["total", "trivial"]))
    decided = evalkit.decide(received.path, {"workload.log": LOG[:50], "gates.0.at_most": 1})
    assert len(decided.records("traffic")) == 50 and "fail" in set(decided.table("gates")["verdict"])
    assert len(list(received.path.glob("inputs/*.parquet"))) == 3  # the run's own log stays
    assert any("gap" in change.text for change in compare_runs(run, received).changes)
    for given, folder in ((received.resolved_study, tmp_path / "new"), ("", received.path)):
        with pytest.raises(InputError, match="names the function gap"):
            take(given, folder)
    assert not ran.exists()


def test_a_received_folder_is_measured_on_trust_with_another_cache(run, received, tmp_path, monkeypatch):
    monkeypatch.setenv("EVALKIT_CACHE", str(tmp_path / "cache"))
    request = StudyRequest.of_run(received)
    assert request.overrides["workload.log"] == request.study.workload.log
    again = take("", received.path, trust=True)
    pd.testing.assert_frame_equal(again.table("quality"), run.table("quality"))


def test_nothing_is_written_through_a_link_in_place_of_its_inputs(received, tmp_path):
    (received.path / "inputs").rename(tmp_path / "outside")
    (received.path / "inputs").symlink_to(tmp_path / "outside")
    with pytest.raises(InputError, match="inputs is a link"):
        evalkit.decide(received.path)


def test_an_edited_function_is_scored_anew_and_not_set_against_the_old(run, tmp_path):
    def short(output, reference):
        return 0.25

    edited = Run(shutil.copytree(run.path, tmp_path / "edited"))
    assert not is_current(edited, make_request(study(short)))
    take(study(short), edited.path)
    assert figure(edited.table("quality"), variant="toy4", metric="python:short") == 0.25
    assert len(list(edited.path.glob("inputs/short-*.py"))) == 1
    about = [change for change in compare_runs(run, edited).changes if change.area == "quality"]
    assert [change.text for change in about if "short" in change.text] == [
        "qa, python:short: the function was edited, so its scores do not compare."
    ]
    with pytest.raises(InputError, match="'short' of set 'qa'"):
        merge([str(run.path), f"other={edited.path}"], tmp_path / "merged")


def test_a_score_beyond_its_scale_on_a_real_output_stops_the_stage(tmp_path):
    def short(output, reference):
        return 1 if output.startswith(("is", "of", "for", "in", "and")) else 7

    stage = evalkit.open_stage("quality", study(short), tmp_path)
    with pytest.raises(InputError, match=r"short returned 7 for item \d+, outside 0 to 1"):
        stage.compare()
    assert Run(tmp_path).table("quality").empty
