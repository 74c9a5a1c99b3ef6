import re
import shutil
from functools import cache

import pytest
from bs4 import BeautifulSoup

from evalkit.report import Report, Results, drawing
from tests.report.runs import CASES, write_run


@pytest.fixture(scope="session")
def run_of(tmp_path_factory):
    """The finished run of one of CASES, made once. A test that changes it takes `copy_of`."""

    @cache
    def make(case):
        return Results(write_run(tmp_path_factory.mktemp("run"), **CASES[case]).path)

    return make


@pytest.fixture
def copy_of(run_of, tmp_path):
    return lambda case: Results(shutil.copytree(run_of(case).path, tmp_path / "run"))


@pytest.fixture(scope="session")
def pictures():
    return {}


@pytest.fixture(autouse=True)
def drawn_once(pictures, monkeypatch):
    """Many runs have charts that are alike in every figure, and drawing is most of a page's time."""
    real = drawing.svg_address

    def svg_address(chart, room):
        content = re.sub(r" at 0x\w+", "", repr((chart.panels, chart.key, chart.side_by_side, room)))
        if content not in pictures:
            pictures[content] = real(chart, room)
        return pictures[content]

    monkeypatch.setattr(drawing, "svg_address", svg_address)


@pytest.fixture(scope="session")
def report_of(run_of):
    return cache(lambda case: Report(run_of(case).study, run_of(case)).save())


@pytest.fixture(scope="session")
def page_of(report_of):
    return cache(lambda case: BeautifulSoup(report_of(case).read_text(encoding="utf-8"), "html.parser"))
