"""Real run folders of every released format. They are never made again: a later version has to read them."""

import shutil
from pathlib import Path

import pytest

import evalkit
from evalkit.run import FORMAT_VERSION, TABLES, Run
from evalkit.stages.cost import run_stage, what_if
from evalkit.study import stored_study
from evalkit.workflows.compare import compare_runs
from evalkit.workflows.merge import merge

STORED = Path(__file__).with_name("stored")


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    return evalkit.open_run(shutil.copytree(STORED / f"v{request.param}", tmp_path / "run"))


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
