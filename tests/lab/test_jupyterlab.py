"""The main path, in a real JupyterLab: five notebooks, five kernels, and the model named only in the first."""

import shutil
from pathlib import Path

from bs4 import BeautifulSoup

import evalkit
from tests.lab.jupyterlab import jupyterlab

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
FIRST = """# Parameters
folder = "models"
study, run_dir, variants = "", "", "q8_0"
model = f"{folder}/mine.gguf"
overrides = {
    "sets": [{"name": "notes", "kind": "text", "path": "data/notes.txt", "window": 64, "limit": 4}],
    "workload": {"rate": "5/s", "input_tokens": 24, "output_tokens": 6},
    "speed": {"budget": "2s", "sweeps": False},
}"""
PRICED = 'study = run_dir = model = variants = ""\noverrides = {"machine.price": "37/month"}'
OWN = 'print("ours:", report.run.table("cost")["usd_per_month"].min())'


def own_cells(run):
    page = BeautifulSoup(run.report.read_text("utf-8"), "html.parser")
    return [each.get_text().strip() for each in page.select(".ek-own")]


def test_the_five_notebooks_take_one_study_from_its_model_to_its_report(browser, tiny_gguf, tmp_path):
    shutil.copytree(NOTEBOOKS, tmp_path / "notebooks")
    for folder in ("models", "data"):
        (tmp_path / folder).mkdir()
    shutil.copy(tiny_gguf, tmp_path / "models" / "mine.gguf")
    (tmp_path / "data" / "notes.txt").write_text(" ".join(f"Order {n} left the depot." for n in range(400)))

    with jupyterlab(tmp_path, browser) as lab:
        for name in sorted(file.name for file in NOTEBOOKS.glob("0*.ipynb")):
            page = lab.open(f"notebooks/{name}")
            if parameters := {"01": FIRST, "04": PRICED}.get(name[:2]):
                lab.retype(lab.cell("run_dir"), parameters)
            if name.startswith("05"):
                lab.add_below(lab.cell("report.candidates()"), OWN)  # and the notebook is not saved
            lab.run_all()
            card, shown = lab.cell("open_stage").locator(".evalkit").inner_text(), lab.outputs()
            assert all(part in card for part in ("models/mine.gguf", "data/notes.txt", "outputs/study/lab"))
            assert [raw for raw in ("e+0", "Note(", "NaN", "PosixPath", "quickstart") if raw in shown] == []
        assert "machine.price = 37/month" in card and "cost: done" in card
        page.get_by_role("link", name="outputs/study/lab/report.html").click()
        page.locator(".lm-TabBar-tab", has_text="report.html").wait_for()
        page.locator(".lm-TabBar-tab", has_text="05_report").click()
        page.keyboard.press("Control+s")
        page.get_by_text("Saving completed").wait_for()

    run = evalkit.open_run(tmp_path / "outputs" / "study" / "lab")
    assert set(run.table("cost")["variant"]) == {"f16", "q8_0"}
    assert own_cells(run) == ["ours: 37.0"]
    assert "Run folder" not in run.report.read_text("utf-8")
    evalkit.open_stage("report", run_dir=run.path).save()
    assert own_cells(run) == ["ours: 37.0"]
    evalkit.decide(run.path, {"machine.price": "41/month"})
    assert own_cells(run) == ["ours: 41.0"]
