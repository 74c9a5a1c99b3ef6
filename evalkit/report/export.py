"""report.html: a notebook's text and outputs, through our own nbconvert template."""

import json
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from evalkit.core.errors import InputError
from evalkit.core.files import atomic
from evalkit.core.jupyter import NOT_IN_REPORT
from evalkit.report.markup import CLOSING, KERNEL_MARK, TEMPLATES, Shown, asset, opening
from evalkit.run import Run

_SHOWN_TYPES = ["text/html", "text/markdown", "image/svg+xml", "image/png", "image/jpeg", "text/plain"]
_HEADING = re.compile(r'<section id="([\w-]+)"><h2>([^<]*)</h2>')


def export(executed_notebook: Path, run: Run) -> Path:
    """Write the run's report from an executed report notebook, with any cells that the user added."""
    import nbformat

    try:
        notebook = nbformat.read(executed_notebook, as_version=4)
    except (OSError, ValueError) as error:
        raise InputError(f"{executed_notebook}: {error}. Give a report notebook that has been run.") from None
    return write_page(notebook, Path(executed_notebook).parent, run)


def section_output(shown: Shown) -> Any:
    from nbformat import v4

    return v4.new_output("display_data", {"text/html": shown.html})


def export_sections(sections: Iterable[Shown], run: Run) -> Path:
    """The same page where there is no notebook to read, as in a script."""
    from nbformat import v4

    outputs = [section_output(shown) for shown in sections if shown.body]
    return write_page(v4.new_notebook(cells=[v4.new_code_cell(outputs=outputs)]), run.path, run)


def write_page(notebook: Any, folder: Path, run: Run) -> Path:
    """The pictures in its text cells are looked for from `folder`."""
    from nbconvert import HTMLExporter

    notebook.cells = [cell for cell in notebook.cells if NOT_IN_REPORT not in cell.metadata.get("tags", ())]
    for cell in (cell for cell in notebook.cells if "outputs" in cell):
        cell.outputs = [output for output in cell.outputs if NOT_IN_REPORT not in output.get("metadata", ())]
    contents = [("answer", "The answer")]
    for output in (output for cell in notebook.cells for output in cell.get("outputs", ())):
        if (html := output.get("data", {}).get("text/html", "")).startswith(opening()):
            output.data["text/html"] = html.removeprefix(opening()).removesuffix(CLOSING)
            output.metadata["evalkit"] = True
            contents += _HEADING.findall(html)
    exporter = HTMLExporter(
        template_name="page", extra_template_basedirs=[str(TEMPLATES)], exclude_input=True, embed_images=True
    )
    exporter.config.NbConvertBase.display_data_priority = _SHOWN_TYPES
    resources = {
        "metadata": {"path": str(folder)},
        "title": f"{(run.info.study or {}).get('name', 'study')}: evalkit report",
        "style": asset("parts.css") + asset("page.css"),
        "contents": contents,
    }
    page, _ = exporter.from_notebook_node(notebook, resources)
    if f'href="{run.changed_answers.name}"' not in page:
        # An earlier report's may hold texts that this one leaves out.
        run.changed_answers.unlink(missing_ok=True)
    with atomic(run.report) as partial:
        partial.write_text(page, encoding="utf-8")
    return run.report


class ExecutingNotebook(NamedTuple):
    path: Path
    cells_to_come: int  # of code


def _named_files(shell_names: dict[str, object]) -> list[Path]:
    """What --inject-output-path gives, and the notebooks on the command line that started this kernel."""
    files = [Path(str(given))] if (given := shell_names.get("PAPERMILL_OUTPUT_PATH")) else []
    with suppress(psutil.Error):
        if parent := psutil.Process().parent():
            files += [Path(parent.cwd(), word) for word in parent.cmdline() if word.endswith(".ipynb")]
    return files


def executing_notebook() -> ExecutingNotebook | None:
    """The one that papermill is writing. It is saved before each cell, so it holds all that came before.

    The kernel is not told its name. Only a file with this very kernel's outputs in it is taken.
    """
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    for file in _named_files(shell.user_ns) if shell else ():
        with suppress(OSError, ValueError, KeyError):
            cells = [cell for cell in json.loads(file.read_bytes())["cells"] if cell["cell_type"] == "code"]
            states = [cell["metadata"]["papermill"]["status"] for cell in cells if cell["source"]]
            marks = (output.get("metadata", {}) for cell in cells for output in cell["outputs"])
            if "running" in states and any(KERNEL_MARK.items() <= mark.items() for mark in marks):
                return ExecutingNotebook(file, states.count("pending"))
    return None
