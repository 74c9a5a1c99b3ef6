"""The report notebook as it stands in JupyterLab.

A kernel cannot read the page in the browser, and the notebook's file lags behind it. So the order, the text
cells and the tags come from the file, and each code cell's outputs from what this kernel has sent.
"""

import os
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from evalkit.core.jupyter import NOT_IN_REPORT, kernel_shell, running_cell
from evalkit.report.export import section_output
from evalkit.report.markup import Shown

_SECTION_CALL = re.compile(r"\w+\.(\w+)\(\)")


class Recorder:
    """The cells that were run, in the order of their first run, with their last outputs."""

    def __init__(self, shell: Any) -> None:
        self.cells: dict[str, Any] = {}
        self.deleted: set[str] = set()
        self._shell, self._subject = shell, object()
        self._by_request: dict[str, Any] = {}
        session, send = shell.kernel.session, shell.kernel.session.send
        session.send = lambda *args, **keys: self._keep(send(*args, **keys))
        shell.events.register("pre_run_cell", self._begin)

    def follow(self, subject: object) -> None:
        """What was shown of another run, or of another decision, must not get into this one's report."""
        if subject != self._subject:
            self.cells, self._by_request, self._subject = {}, {}, subject

    def _begin(self, info: Any) -> None:
        from nbformat import v4

        request = self._shell.get_parent()
        self.deleted |= set(request.get("metadata", {}).get("deletedCells", ()))
        if info.cell_id:
            self.deleted.discard(info.cell_id)
            cell = self.cells[info.cell_id] = v4.new_code_cell(info.raw_cell) | {"id": info.cell_id}
            self._by_request[request["header"]["msg_id"]] = cell

    def _keep(self, message: Any) -> Any:
        if message and (cell := self._by_request.get(message["parent_header"].get("msg_id"))):
            from nbformat import v4

            if message["msg_type"] == "clear_output":
                cell["outputs"].clear()
            elif message["msg_type"] in ("stream", "display_data", "execute_result"):
                cell["outputs"].append(v4.output_from_msg(message))
        return message


@cache
def recorder() -> Recorder:
    return Recorder(kernel_shell())


class LiveNotebook(NamedTuple):
    file: Path
    content: Any
    not_run: int  # cells of the user's own, whose outputs may be of another run and so are left out


def read_notebook(file: Path) -> Any:
    import nbformat  # slow to import, and `evalkit run` has no use for it in a kernel

    try:
        return nbformat.read(file, as_version=4)
    except (OSError, ValueError):
        return None


def _section_of(cell: Any) -> str:
    call = _SECTION_CALL.fullmatch(cell["source"].strip()) if cell["cell_type"] == "code" else None
    return call[1] if call else ""


def live_notebook(sections: dict[str, Callable[[], Shown]], earlier: Any) -> LiveNotebook | None:
    """None unless a person is running a notebook that has the report's sections.

    `earlier` is the notebook behind the report that is being replaced, if that is still the run's answer.
    """
    if not running_cell():
        return None
    names = kernel_shell().user_ns
    file = Path(
        names.get("__session__") or names.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME", "")
    )
    notebook = read_notebook(file)
    if not (notebook and any(_section_of(cell) in sections for cell in notebook.cells)):
        return None
    sys.stdout.flush()
    notebook.cells = _with_unsaved(notebook.cells, recorder())
    before = {cell.source: cell.get("outputs") for cell in earlier.cells} if earlier else {}
    not_run = 0
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        if ran := recorder().cells.get(cell.get("id")):
            cell.source, cell.outputs = ran["source"], list(ran["outputs"])
        elif _section_of(cell) not in sections:
            had, cell.outputs = cell.outputs, before.get(cell.source) or []
            not_run += bool(had and not cell.outputs and NOT_IN_REPORT not in cell.metadata.get("tags", ()))
    return LiveNotebook(file.absolute(), with_sections(notebook, sections), not_run)


def with_sections(notebook: Any, sections: dict[str, Callable[[], Shown]]) -> Any:
    """The report's own cells show the run as it is now, whether or not they were run."""
    for cell in notebook.cells:
        if show := sections.get(_section_of(cell)):
            cell.outputs = [section_output(shown)] if (shown := show()).body else []
    return notebook


def _with_unsaved(saved: list[Any], record: Recorder) -> list[Any]:
    """A new cell goes below the one that was run before it."""
    import nbformat

    cells, place = [cell for cell in saved if cell.get("id") not in record.deleted], None
    for key, ran in record.cells.items():
        if key in record.deleted:
            continue
        for cell in cells:  # a file of an old format has no ids
            if not cell.get("id") and cell.source == ran["source"]:
                cell.id = key
                break
        if key not in (keys := [cell.get("id") for cell in cells]):
            cells.insert(len(cells) if place is None else place + 1, nbformat.from_dict(ran))
            keys = [cell.get("id") for cell in cells]
        place = keys.index(key)
    return cells
