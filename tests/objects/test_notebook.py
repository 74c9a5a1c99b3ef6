"""notebooks/own_data.ipynb, on the tiny model."""

import linecache

import nbformat

from evalkit.core.files import bundled
from tests.steps import figure


def test_its_cells_take_each_kind_of_object_to_a_report(tiny_gguf, tmp_path, no_kernel, no_pictures, capsys):
    names = {"__name__": "__main__"}
    for cell in nbformat.read(bundled("notebooks") / "own_data.ipynb", 4).cells:
        if cell.cell_type == "code":
            file = f"<{cell.id}>"  # a kernel keeps a cell's source in the same way
            linecache.cache[file] = (len(cell.source), None, cell.source.splitlines(keepends=True), file)
            exec(compile(cell.source, file, "exec"), names)
        if "parameters" in cell.metadata.get("tags", ()):
            names |= {"model": str(tiny_gguf), "budget": "1s", "run_dir": str(tmp_path / "run")}

    run = names["run"]
    counts = {"python:mentions_answer": 8, "python:extra_words:lower:0..20": 8, "accuracy": 6}
    assert {name: figure(run.table("quality"), "n", variant="q8_0", metric=name) for name in counts} == counts
    assert run.records("traffic")["time_s"].max() < 360 and run.report.is_file()
    assert f"evalkit run {run.resolved_study}" in capsys.readouterr().out
