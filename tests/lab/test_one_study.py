"""A study is named once, and opening a stage costs nothing that was measured."""

import contextlib
import shutil

import pytest
import yaml

import evalkit
from evalkit.core.errors import InputError, Interrupted
from evalkit.run import Run
from evalkit.study.variants import RUNTIMES
from tests.runtimes.test_toy_runtime import STUDY
from tests.steps import STEPS, figure

pytestmark = pytest.mark.slow
STAGES = ("quantize", "quality", "speed", "cost", "report")
RESULTS = ("variants.csv", "quality.csv", "speed.csv", "cost.csv", "decision.json", "report.html")
FEWER = {"sets.docs.limit": 3}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """A project whose `toy.yaml` was named in the first notebook only, and taken to its report."""
    project = tmp_path_factory.mktemp("measured")
    (project / "notebooks").mkdir()
    (project / "toy.yaml").write_text(yaml.safe_dump(STUDY))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(RUNTIMES, "toy", "tests.toy_runtime:TOY")
        patch.setattr("evalkit.report.drawing.svg_address", lambda *_: "data:,")
        with contextlib.chdir(project / "notebooks"):
            for name, steps in (STEPS | {"report": "save"}).items():
                stage = evalkit.open_stage(name, "toy.yaml" if name == "quantize" else "")
                for step in steps.split():
                    getattr(stage, step)()
        yield project, shutil.copytree(project, tmp_path_factory.mktemp("spare") / "project")


@pytest.fixture
def lab(measured, monkeypatch):
    """That project's run, as the five notebooks left it."""
    project, spare = measured
    shutil.rmtree(project)
    shutil.copytree(spare, project)
    monkeypatch.chdir(project / "notebooks")
    return Run(project / "outputs" / "toy" / "lab")


def edit(run, **keys):
    (run.path.parents[2] / "toy.yaml").write_text(yaml.safe_dump(STUDY | keys))


def test_the_later_notebooks_go_on_with_the_study_of_the_first(lab, capsys):
    assert lab.decision["recommended"] == "toy4@box" and lab.report.exists()
    assert evalkit.open_stage("speed").run.path == lab.path
    card = capsys.readouterr().err
    assert "toy.yaml, the study that was last opened" in card and "toy16 (the reference), toy4" in card
    assert "Run folder: outputs/toy/lab" in card and "Done: quantize, quality, speed, cost, report" in card


def test_before_any_was_opened_it_is_the_projects_study(lab):
    project = lab.path.parents[2]
    shutil.rmtree(project / "outputs")
    (project / "toy.yaml").rename(project / "study.yaml")
    assert evalkit.open_stage("cost").run.path == project / "outputs" / "study" / "lab"


@pytest.mark.real_model
def test_with_nothing_else_it_is_the_quickstart_and_every_notebook_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("quantize", "cost"):
        assert evalkit.open_stage(name).study.name == "quickstart"
        assert "This is the quickstart" in capsys.readouterr().err


@pytest.mark.parametrize("study", ["", "toy.yaml"])
@pytest.mark.parametrize("stage", ["cost", "report"])
def test_a_mistyped_folder_is_an_error_and_is_not_made(lab, stage, study):
    with pytest.raises(InputError, match=r"no run in .*labb.*Beside it: outputs/toy/lab\."):
        evalkit.open_stage(stage, study, "outputs/toy/labb")
    assert [folder.name for folder in lab.path.parent.iterdir()] == ["lab"]


@pytest.mark.parametrize("given", [{}, {"study": "toy.yaml"}, {"run_dir": "outputs/toy/lab"}], ids=str)
def test_opening_a_stage_again_changes_no_result(lab, given):
    before = lab.contents(*RESULTS)
    for name in STAGES:
        assert evalkit.open_stage(name, **given).run.path == lab.path
    assert all(before) and lab.contents(*RESULTS) == before


def test_taking_the_steps_again_with_the_same_results_keeps_the_report(lab):
    for name, steps in STEPS.items():
        getattr(evalkit.open_stage(name), steps.split()[-1])()
    assert lab.report.exists()


def test_other_measured_settings_get_a_folder_of_their_own_and_the_first_is_found_again(lab, capsys):
    before = lab.contents(*RESULTS)
    other = evalkit.open_stage("quality", overrides=FEWER).run
    assert (
        other.path.name == "lab-2"
        and "outputs/toy/lab was measured with other sets" in capsys.readouterr().err
    )
    assert other.has_measured("speed") and not (other.has_measured("quality") or other.decision)
    assert evalkit.open_stage("speed").run.path == other.path
    assert evalkit.open_stage("quality").run.path == lab.path
    assert lab.contents(*RESULTS) == before


def test_a_named_folder_keeps_its_earlier_results_inside_it(lab):
    before = lab.contents(*RESULTS[:-1])
    evalkit.open_stage("quantize", "toy.yaml", lab.path, variants="toy16")
    assert not lab.has_measured("quality") and not lab.decision
    assert evalkit.open_run(lab.path / "earlier" / "run").contents(*RESULTS[:-1]) == before


@pytest.mark.parametrize("stage", ["cost", "report"])
def test_a_deciding_stage_refuses_what_was_not_measured(lab, stage):
    before = lab.contents(*RESULTS)
    with pytest.raises(InputError, match="was measured with other sets"):
        evalkit.open_stage(stage, overrides=FEWER)
    assert lab.contents(*RESULTS) == before


@pytest.mark.parametrize("study", ["", "toy.yaml"])
def test_a_price_holds_in_the_other_notebooks_until_its_own_drops_it(lab, study):
    def price(stage):
        return evalkit.open_stage(stage, study).study.machine.price

    evalkit.open_stage("cost", study, overrides="machine.price=9/month").decide()
    assert [price(stage) for stage in ("report", "quantize", "report")] == ["9/month"] * 3
    assert figure(lab.table("cost"), "usd_per_month", variant="toy4") % 9 == 0
    assert [price(stage) for stage in ("cost", "report")] == ["0.1/hour"] * 2


def test_an_edit_to_the_study_file_reaches_a_notebook_that_does_not_name_it(lab):
    edit(lab, machine={"name": "box", "price": "7/month"})
    evalkit.open_stage("report")
    assert figure(lab.table("cost"), "usd_per_month", variant="toy4") % 7 == 0 and not lab.report.exists()


def test_a_gate_that_was_only_a_default_can_be_changed(lab):
    edit(lab, gates=None)
    evalkit.open_stage("cost").decide()
    evalkit.open_stage("cost", overrides="gates.0.within=40%").decide()
    assert evalkit.open_stage("report").study.gates[0].within == "40%"


def test_a_stage_that_another_notebook_has_overtaken_writes_nothing(lab):
    cost, report, quality = map(evalkit.open_stage, ("cost", "report", "quality"))
    evalkit.open_stage("quality", "toy.yaml", lab.path, FEWER)
    for step in (cost.decide, report.save, quality.compare):
        with pytest.raises(InputError, match="has changed since this stage was opened"):
            step()
    assert not (lab.decision or lab.report.exists() or lab.has_measured("quality"))


@pytest.mark.parametrize(
    ("name", "breaks", "first", "then"),
    [
        ("quality", "stages.quality.stage.Scoring._score", "score_variants", "compare"),
        ("speed", "stages.speed.stage.Benchmark._estimate", "plan", "summarize"),
    ],
)
def test_the_step_after_an_interrupted_one_finishes_it(lab, monkeypatch, name, breaks, first, then):
    def interrupt(*_):
        raise KeyboardInterrupt

    before, stage = lab.table(name), evalkit.open_stage(name)
    if name == "quality":
        stage.score_reference()
    with monkeypatch.context() as patch, pytest.raises(Interrupted) as stop:
        patch.setattr(f"evalkit.{breaks}", interrupt)
        getattr(stage, first)()
    (line,) = stop.value._render_traceback_()
    assert "are kept; run the cell again" in line
    assert getattr(stage, then)().equals(before)


def test_a_notebook_that_a_received_folder_names_is_never_adopted(lab, tmp_path):
    lab.update_manifest(own_notebook=str(tmp_path / "theirs.ipynb"))
    evalkit.open_stage("quantize", "toy.yaml", lab.path)
    assert lab.info.own_notebook is None


def test_looking_at_the_folder_by_its_name_does_not_cut_the_notebooks_off_from_the_file(lab):
    evalkit.open_stage("cost", run_dir=lab.path)
    edit(lab, machine={"name": "box", "price": "7/month"})
    assert evalkit.open_stage("cost").study.machine.price == "7/month"


def test_an_edit_wins_over_an_earlier_override_of_that_key_only(lab, capsys):
    changes = {"gates.0.within": "50%", "machine.price": "9/month", "slo.latency_p95": "9s"}
    evalkit.open_stage("cost", overrides=changes)
    first = {"set": "docs", "metric": "kl_divergence", "at_most": 0.5}
    edit(lab, gates=[first, *STUDY["gates"]], machine={"name": "box", "price": "7/month"})
    study = evalkit.open_stage("report").study
    assert [gate.rule for gate in study.gates] == ["at most 0.5", "within 20%"]
    assert (study.machine.price, study.slo.latency_p95_s) == ("7/month", 9)
    assert "override of machine.price is dropped" in capsys.readouterr().err


def test_a_renamed_study_is_decided_from_what_was_measured(lab):
    edit(lab, name="other")
    assert evalkit.open_stage("report").run.decision["recommended"] == "toy4@box"


def test_scores_on_a_file_that_was_edited_since_are_not_reported_as_current(lab):
    text = lab.path.parents[2] / "own.txt"
    text.write_text("the list is sorted in place and the tuple is not " * 200)
    edit(lab, sets=[STUDY["sets"][0] | {"path": "own.txt"}])
    scored = evalkit.open_stage("quality")
    scored.compare()
    text.write_text("a class has a method and a module has a name " * 200)
    with pytest.raises(InputError, match="before their files were edited"):
        evalkit.open_stage("report")
    assert evalkit.open_stage("report", run_dir=scored.run.path).run.has_measured("quality")
