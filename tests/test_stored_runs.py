"""Real run folders of every released format, and the notebooks that users hold copies of.

They are never made again: a later version has to read the folders, and to run the notebooks.
"""

import shutil
from pathlib import Path

import nbformat
import pytest

import evalkit
from evalkit.run import FORMAT_VERSION, TABLES, Run
from evalkit.stages.cost import run_stage, what_if
from evalkit.study import stored_study
from evalkit.workflows.compare import compare_runs
from evalkit.workflows.merge import merge
from tests.commands import write_study

pytestmark = pytest.mark.slow

STORED = Path(__file__).with_name("stored")


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def version(request):
    return f"v{request.param}"


@pytest.fixture
def stored(version, tmp_path):
    return evalkit.open_run(shutil.copytree(STORED / version, tmp_path / "run"))


@pytest.fixture
def held(version, tmp_path, no_kernel, no_pictures):
    """A user's folder with the notebooks of that release, each of which ends in a cell of the user's own."""
    (tmp_path / "mine" / "notebooks").mkdir(parents=True)
    for file in (STORED / f"{version}_notebooks").iterdir():
        notebook = nbformat.read(file, 4)
        notebook.cells.append(nbformat.v4.new_code_cell("'my own' + ' cell'"))
        nbformat.write(notebook, tmp_path / "mine" / "notebooks" / file.name)
    return tmp_path / "mine"


def ran_to_the_users_cell(run):
    return sorted(
        file.stem for file in run.path.glob("notebooks/*") if "my own cell" in file.read_text("utf-8")
    )


def test_it_opens_whole(stored):
    assert all(len(stored.table(name)) for name in TABLES)
    assert all(len(stored.records(name)) for name in ("items", "requests", "steps", "engines", "traffic"))
    assert [variant.name for variant in stored.study.variants] == ["f16", "q8_0", "q4_0"]
    assert stored.decision["status"] == "recommended" and stored.figure("overview").axes


def test_it_is_repriced_and_compared_with_none_of_its_files_at_hand(stored, tmp_path):
    old = Run(shutil.copytree(stored.path, tmp_path / "old"))
    assert not compare_runs(old, stored).regressions
    new = evalkit.decide(stored.path, {"machine.price": "50/month"})
    before, after = (run.table("cost").set_index("candidate").sort_index() for run in (old, new))
    assert after["verdict"].equals(before["verdict"]) and new.report.exists()
    assert after.at["q8_0@box", "usd_per_month"] == 2.5 * before.at["q8_0@box", "usd_per_month"]
    assert [change.area for change in compare_runs(old, new).regressions] == ["cost"]


@pytest.mark.parametrize("order", [1, -1])
def test_it_merges_with_a_run_that_this_version_priced(stored, tmp_path, order):
    new = Run(shutil.copytree(stored.path, tmp_path / "new"))
    run_stage(stored.study, new)
    both = merge([str(stored.path), f"other={new.path}"][::order], tmp_path / "both")
    assert {"q8_0@box", "q8_0@other"} <= set(what_if(stored_study(both), both).table["candidate"])


def test_the_notebooks_of_its_release_decide_it_again(stored, held):
    stored.update_manifest(request=stored.manifest["request"] | {"folder": str(held)})
    new = evalkit.decide(stored.path, {"machine.price": "50/month"}, trust=True)
    assert ran_to_the_users_cell(new) == ["04_cost", "05_report"]
    assert "for $50 a month" in new.decision["reason"] and "for $50 a month" in new.report.read_text("utf-8")


def test_the_notebooks_of_its_release_take_a_study_from_the_model_to_the_report(held, tiny_gguf, tmp_path):
    run = evalkit.run_study(write_study(held, tiny_gguf), tmp_path / "run")
    assert ran_to_the_users_cell(run) == ["01_quantize", "02_quality", "03_speed", "04_cost", "05_report"]
    assert all(set(run.table(name)["variant"]) == {"f16", "q8_0"} for name in TABLES)
    assert run.decision["recommended"] in run.report.read_text("utf-8")
