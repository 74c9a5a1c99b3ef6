"""report.html: a notebook's text and outputs, through our own nbconvert template."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from evalkit.core.errors import InputError
from evalkit.core.files import atomic
from evalkit.report.changes import EVERY_CHANGE
from evalkit.report.markup import CLOSING, TEMPLATES, Shown, asset, opening
from evalkit.run import Run

HIDDEN_TAG = "not-in-report"
_SHOWN_TYPES = ["text/html", "text/markdown", "image/svg+xml", "image/png", "image/jpeg", "text/plain"]
_HEADING = re.compile(r'<section id="([\w-]+)"><h2>([^<]*)</h2>')


def export(executed_notebook: Path, run: Run) -> Path:
    """Write the run's report from an executed report notebook, with any cells that the user added."""
    import nbformat

    try:
        notebook = nbformat.read(executed_notebook, as_version=4)
    except (OSError, ValueError) as error:
        raise InputError(f"{executed_notebook}: {error}. Give a report notebook that has been run.") from None
    return _write(notebook, Path(executed_notebook).parent, run)


def export_sections(sections: Iterable[Shown], run: Run) -> Path:
    """The same page where there is no notebook to read, as in JupyterLab or a script."""
    from nbformat import v4

    outputs = [v4.new_output("display_data", {"text/html": shown.html}) for shown in sections if shown.body]
    return _write(v4.new_notebook(cells=[v4.new_code_cell(outputs=outputs)]), run.path, run)


def _write(notebook: Any, folder: Path, run: Run) -> Path:
    from nbconvert import HTMLExporter

    notebook.cells = [cell for cell in notebook.cells if HIDDEN_TAG not in cell.metadata.get("tags", ())]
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
        "title": f"{run.manifest.get('study', {}).get('name', 'study')}: evalkit report",
        "style": asset("parts.css") + asset("page.css"),
        "contents": contents,
    }
    page, _ = exporter.from_notebook_node(notebook, resources)
    if f'href="{EVERY_CHANGE}"' not in page:  # an earlier report's, with texts that this one may leave out
        (run.path / EVERY_CHANGE).unlink(missing_ok=True)
    with atomic(run.report) as partial:
        partial.write_text(page, encoding="utf-8")
    return run.report
