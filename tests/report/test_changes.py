"""Every answer that changed can be reached from the report."""

import pandas as pd
import pytest
from bs4 import BeautifulSoup

from evalkit.report import Report
from evalkit.report.export import export_sections
from evalkit.study import stored_study
from tests.report.pages import words
from tests.report.runs import ANSWER, PROMPT

pytestmark = pytest.mark.slow


def page_with(run, overrides=None):
    report = Report(stored_study(run, overrides or {}), run)
    return BeautifulSoup(export_sections([report.changed_answers()], run).read_text("utf-8"), "html.parser")


def with_changes(run, count, prompt):
    first = run.records("items").drop_duplicates("variant").assign(prompt=prompt)
    items = first.drop(columns="item").merge(pd.DataFrame({"item": map(str, range(count))}), how="cross")
    run.write_records("items", items)
    return run


def test_a_few_changes_are_all_in_the_report(run_of, page_of):
    assert len(page_of("usual").select(".ek-change")) == 3 * 4
    assert not page_of("usual").select("#changed_answers a")
    assert [file.name for file in run_of("usual").path.glob("*.html")] == ["report.html"]


@pytest.mark.parametrize(("count", "prompt"), [(700, PROMPT), (1, PROMPT * 20)], ids=["many", "long"])
def test_what_does_not_fit_is_whole_behind_a_link(copy_of, count, prompt):
    run = with_changes(copy_of("usual"), count, prompt)
    page = page_with(run)
    assert len(page.select(".ek-change")) == min(3 * count, 300)
    assert run.report.stat().st_size < 300_000
    assert words(page.h3).startswith("q8_0 on triage")
    rest = BeautifulSoup((run.path / page.select_one("section a")["href"]).read_text("utf-8"), "html.parser")
    assert [each.get_text() for each in rest.find_all(class_="ek-prompt")] == [prompt] * 3 * count
    assert ANSWER in rest.find(class_="ek-change").get_text()
    assert not rest.find_all(["script", "img"])


def test_a_report_without_texts_takes_the_earlier_page_of_changes_away(copy_of):
    run = with_changes(copy_of("usual"), 1, PROMPT * 20)
    page_with(run)
    assert len(list(run.path.glob("*.html"))) == 2
    page_with(run, {"report.texts": False})
    assert [file.name for file in run.path.glob("*.html") if "SECRET" in file.read_text("utf-8")] == []
