import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from bs4 import BeautifulSoup
from nbformat import v4

from evalkit.core.errors import InputError
from evalkit.report import Report, export
from evalkit.report.export import executing_notebook
from evalkit.report.markup import KERNEL_MARK
from evalkit.report.page import SECTIONS
from evalkit.run import SETTLED_VARIABLE

pytestmark = pytest.mark.slow

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "05_report.ipynb"
OWN_CODE = """import sys
print("own <output>")
print("own-" + "stderr", file=sys.stderr)
display(report.run.table("cost")[["candidate"]])
evalkit.open_run(report.run.path).figure("overview")"""


def test_the_notebook_has_a_cell_for_each_section_in_order():
    calls = [cell.source for cell in nbformat.read(NOTEBOOK, 4).cells if cell.source.startswith("report.")]
    assert calls == [f"report.{name}()" for name in ("answer", *SECTIONS, "save")]


def test_under_plain_papermill_the_users_cells_are_in_the_report(copy_of, tmp_path):
    run, notebook = copy_of("offers only"), nbformat.read(NOTEBOOK, 4)
    saved = BeautifulSoup(Report(run.study, run).save().read_text(encoding="utf-8"), "html.parser")
    run.report.unlink()
    notebook.cells[-2:-2] = [v4.new_markdown_cell("## Our own *view*"), v4.new_code_cell(OWN_CODE)]
    notebook.cells.append(v4.new_code_cell("late = 1"))
    nbformat.write(notebook, tmp_path / "own.ipynb")
    command = [sys.executable, "-m", "papermill", "own.ipynb", "out.ipynb", "-p", "run_dir", run.path]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    outputs = {cell.source: cell.get("outputs") for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells}
    assert outputs["report.quality()"] == []
    assert "cells below this one are not in the report" in outputs["report.save()"][0].text

    written = run.report.read_text(encoding="utf-8")
    assert export(tmp_path / "out.ipynb", run).read_text(encoding="utf-8") == written
    page = BeautifulSoup(written, "html.parser")
    assert page.select("header, section") == saved.select("header, section")
    heading, printed, frame, figure = page.select(".ek-own")
    assert heading.h2.em.get_text() == "view"
    assert printed.get_text() == "own <output>\n"
    assert [cell.get_text() for cell in frame.select("td")] == ["api", "box"]
    assert figure.img["src"].startswith("data:image/png")
    assert len(page.head.select("style")) == 1
    for absent in ("own-stderr", "import sys", "run_dir", "report.answer", "5. Report", "PosixPath"):
        assert absent not in str(page)


def test_a_notebook_that_another_kernel_left_running_is_not_taken(tmp_path, monkeypatch):
    file = tmp_path / "out.ipynb"
    shell = SimpleNamespace(user_ns={"PAPERMILL_OUTPUT_PATH": str(file)})
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    for mark, found in ((KERNEL_MARK, (file, 0)), (dict.fromkeys(KERNEL_MARK, "another"), None)):
        cell = v4.new_code_cell("report.save()", outputs=[v4.new_output("display_data", metadata=mark)])
        cell.metadata.papermill = {"status": "running"}
        nbformat.write(v4.new_notebook(cells=[cell]), file)
        assert executing_notebook() == found


def test_under_the_pipeline_only_the_export_writes_the_report(copy_of, monkeypatch):
    run = copy_of("offers only")
    run.report.unlink(missing_ok=True)
    monkeypatch.setenv(SETTLED_VARIABLE, str(run.path))
    assert not Report(run.study, run).save().exists()


def test_an_unreadable_notebook_leaves_the_old_report(copy_of, tmp_path):
    run = copy_of("offers only")
    run.report.write_text("old")
    (tmp_path / "cut.ipynb").write_text('{"cells": [')
    with pytest.raises(InputError, match=r"cut\.ipynb"):
        export(tmp_path / "cut.ipynb", run)
    assert run.report.read_text() == "old"
