import os
import shlex
import shutil
import time
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import expect

import evalkit
from evalkit.core.errors import InputError
from evalkit.study import stored_study
from evalkit.workflows.explore import Explorer, newest_run
from tests.lab.jupyterlab import PATIENCE_S, jupyterlab
from tests.report.runs import PROMPT

pytestmark = pytest.mark.slow

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "explore.ipynb"


def found(widget, selector):
    return [each.get_text() for each in BeautifulSoup(widget.value, "html.parser").select(selector)]


def test_each_control_changes_the_decision_and_the_folder_stays_as_it_was(run_of):
    run = run_of("usual")
    before = {file: file.stat().st_mtime_ns for file in run.path.rglob("*")}
    explorer = Explorer(run.path)
    explorer.what_if()

    def headline():
        return found(explorer.outcome, "h1")[0]

    def lead():
        return found(explorer.outcome, ".ek-lead")[0]

    assert headline() == "Run 2 replicas of q8_0 on vps, for $40 a month"
    explorer.fields["machine.price"].value = "30/month"
    assert headline() == "Run 2 replicas of q8_0 on vps, for $60 a month"
    explorer.fields["gates.0.within"].value = "30%"
    assert headline() == "Run 1 replica of q4_0 on vps, for $30 a month"
    explorer.fields["slo.latency_p95"].value = "50ms"
    assert headline() == "All 4 measured variants missed the latency target"
    assert "use the hosted API api, for about $202 a month" in lead()
    explorer.traffic.value = 0.1
    assert "for about $20 a month" in lead()
    assert "0.2 requests a second (0.3 at the peak)" in found(explorer.outcome, ".ek-terms")[0]
    explorer.fields["offers.api.output_price"].value = "0"
    explorer.fields["slo.error_rate"].value = "5%"
    assert "for about $10 a month" in lead()

    settings = shlex.split(found(explorer.outcome, "pre")[0])[4::2]
    assert stored_study(run, settings) == stored_study(run, explorer.overrides)
    assert {file: file.stat().st_mtime_ns for file in run.path.rglob("*")} == before


def test_it_shows_what_its_command_gives_also_after_that_was_run(copy_of, no_kernel, no_pictures):
    run = copy_of("usual")
    explorer = Explorer(run.path)
    explorer.what_if()

    def first_screen(html):
        answer = BeautifulSoup(html, "html.parser").find(id="answer")
        return [each.get_text() for each in answer.select("h1, .ek-lead, dl, aside")]

    def keep():
        shown = first_screen(explorer.outcome.value)
        evalkit.decide(run.path, shlex.split(found(explorer.outcome, "pre")[0])[4::2])
        assert first_screen(run.report.read_text("utf-8")) == shown
        return shown[0]

    explorer.traffic.value = 10
    explorer.fields["machine.price"].value = "30/month"
    tenfold = keep()
    explorer.fields["machine.price"].value = "20/month"
    assert explorer.overrides == {"machine.price": "20/month"}
    assert keep() != tenfold and run.study.workload.scale == 10
    explorer.traffic.value = 1
    assert keep() == "Run 2 replicas of q8_0 on vps, for $40 a month"


def test_it_follows_a_change_that_a_notebook_made_and_has_not_decided(copy_of):
    run = copy_of("usual")
    explorer = Explorer(run.path)
    evalkit.open_stage("cost", run_dir=run.path, overrides="machine.price=25/month")
    explorer.fields["slo.error_rate"].value = "2%"
    assert not run.decision and explorer.fields["machine.price"].value == "25/month"
    assert found(explorer.outcome, "h1") == ["Run 2 replicas of q8_0 on vps, for $50 a month"]


def test_a_fault_of_any_kind_replaces_the_answer(run_of, monkeypatch):
    explorer = Explorer(run_of("offers only").path)
    explorer.what_if()
    monkeypatch.setattr("evalkit.workflows.explore.preview", lambda *_: 1 / 0)
    explorer.traffic.value = 2
    assert (
        found(explorer.outcome, "h1") == []
        and "ZeroDivisionError" in found(explorer.outcome, "[role=alert]")[0]
    )


def test_a_bad_value_replaces_the_answer_with_its_cure(run_of):
    explorer = Explorer(run_of("offers only").path)
    explorer.fields["offers.box.price"].value = "cheap"
    assert found(explorer.outcome, "h1") == []
    assert "Write it like 0.526/hour" in found(explorer.outcome, "[role=alert]")[0]


def test_changed_answers_can_be_filtered(run_of):
    controls, cards = Explorer(run_of("usual").path).changed_answers().children
    group, way, words, _ = controls.children
    assert group.options == ("q8_0 on triage", "q4_k_m on triage", "q4_0 on triage")
    assert found(cards, ".ek-prompt") == [PROMPT] * 4
    way.value = "better"
    assert found(cards, ".ek-prompt") == []
    way.value, words.value = "worse", "*NOW*"
    assert len(found(cards, ".ek-prompt")) == 4
    words.value = "(absent"
    assert found(cards, ".ek-prompt") == []
    assert "No answer differs" in repr(Explorer(run_of("offers only").path).changed_answers())


def test_without_a_folder_the_newest_finished_run_is_taken(tmp_path, monkeypatch):
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    with pytest.raises(InputError, match="no finished run"):
        Explorer()
    for name, age_s in (("a/old", 30), ("b/new", 10), ("flat", 20)):
        (folder := tmp_path / "outputs" / name).mkdir(parents=True)
        (folder / "decision.json").touch()
        os.utime(folder / "decision.json", (time.time() - age_s,) * 2)
    (tmp_path / "outputs" / "b" / "unfinished").mkdir()
    assert newest_run() == (tmp_path / "outputs" / "b" / "new").resolve()


def test_the_notebook_runs_in_jupyterlab_and_its_widgets_answer(browser, run_of, tmp_path):
    shutil.copytree(run_of("usual").path, tmp_path / "outputs" / "study" / "run")
    shutil.copy(NOTEBOOK, tmp_path)
    with jupyterlab(tmp_path, browser) as lab:
        page = lab.open("explore.ipynb")
        lab.run_all()
        answers_as_it_is_asked(page)


def answers_as_it_is_asked(page):
    patiently, headline = {"timeout": PATIENCE_S * 1000}, page.locator(".evalkit h1")
    expect(headline).to_have_text("Run 2 replicas of q8_0 on vps, for $40 a month", **patiently)
    price = page.get_by_label("vps: price")
    price.fill("30/month")
    price.press("Enter")
    expect(headline).to_have_text("Run 2 replicas of q8_0 on vps, for $60 a month", **patiently)
    expect(page.locator(".ek-prompt").first).to_have_text(PROMPT, **patiently)
    assert page.locator(".evalkit mjx-container, .jp-mod-error").count() == 0
    assert page.evaluate("window.hacked") is None
