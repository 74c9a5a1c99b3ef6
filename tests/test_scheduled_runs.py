"""Scheduled runs from end to end, on the tiny model."""

import json
from pathlib import Path

import nbformat
import pytest
from typer.testing import CliRunner

from evalkit.cli import app
from evalkit.run import Run
from evalkit.workflows.scaffold import init

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = {
        "name": "nightly",
        "model": str(tiny_gguf),
        "reference": "f16",
        "variants": [{"name": "prod", "precision": "q8_0"}],
        "sets": [{"name": "docs", "kind": "text", "path": "builtin:python-docs", "window": 64, "limit": 8}],
        "workload": {"rate": "1/s", "input_tokens": 32, "output_tokens": 8},
        "speed": {"budget": "1s", "sweeps": False, "threads": 1},
    }
    Path("study.yaml").write_text(json.dumps(study))

    def invoke(*words):
        return CliRunner().invoke(app, ["run", "study.yaml", *words], catch_exceptions=False)

    return invoke


def test_a_swap_of_q8_0_for_q4_0_exits_with_3_and_keep_spares_the_baseline(run):
    init(Path())
    own = nbformat.read("notebooks/02_quality.ipynb", 4)
    own.cells.append(nbformat.v4.new_code_cell("print('my own' + ' cell')"))
    nbformat.write(own, "notebooks/02_quality.ipynb")
    assert run("--only", "quality", "--baseline", "outputs/nightly/latest").exit_code == 0
    (first,) = Path("outputs/nightly").glob("2*")
    assert "my own cell" in (first / "notebooks/02_quality.ipynb").read_text()

    swap = ["--set", "variants.prod.precision=q4_0", "--set", "keep=1"]
    swapped = run("--only", "quality", "--baseline", str(first), *swap)
    assert swapped.exit_code == 3
    assert "regression: prod: kl_divergence on docs" in swapped.output
    assert "variant prod precision: q8_0 -> q4_0" in swapped.output
    assert (first / "quality.csv").exists()


def test_a_slow_run_is_timed_again_before_its_report_raises_the_alarm(run):
    assert run("--only", "speed", "--out", "fast").exit_code == 0
    fast = Run("fast")
    speed = fast.table("speed")
    speed.loc[speed["metric"].str.endswith("_per_s"), ["value", "low", "high"]] *= 1000
    fast.write_table("speed", speed)
    fast.update_manifest(hardware={"local": {"cores": 1000}})  # so that other tests' load is no excuse

    slow = run("--only", "speed,report", "--baseline", "fast")
    assert slow.exit_code == 3
    assert slow.output.count("] speed") == 2 and "It was measured twice." in slow.output
    assert "Regression in speed" in Path("outputs/nightly/latest/report.html").read_text()
    assert "Regression in speed" in Path("outputs/nightly/index.html").read_text()
