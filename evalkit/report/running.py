"""Finding, from inside its kernel, the notebook that papermill is writing.

papermill saves it before each cell, so it holds all that came before. The kernel is not told its name.
"""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from evalkit.report.markup import KERNEL_MARK


class Executing(NamedTuple):
    path: Path
    cells_to_come: int  # of code


def _named_files(shell_names: dict[str, object]) -> list[Path]:
    """What --inject-output-path gives, and the notebooks on the command line that started this kernel."""
    files = [Path(str(given))] if (given := shell_names.get("PAPERMILL_OUTPUT_PATH")) else []
    with suppress(psutil.Error):
        if parent := psutil.Process().parent():
            files += [Path(parent.cwd(), word) for word in parent.cmdline() if word.endswith(".ipynb")]
    return files


def executing_notebook() -> Executing | None:
    """Only a file with this very kernel's outputs in it is taken, so a wrong name does no harm."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    for file in _named_files(shell.user_ns) if shell else ():
        with suppress(OSError, ValueError, KeyError):
            cells = [cell for cell in json.loads(file.read_bytes())["cells"] if cell["cell_type"] == "code"]
            states = [cell["metadata"]["papermill"]["status"] for cell in cells if cell["source"]]
            marks = (output.get("metadata", {}) for cell in cells for output in cell["outputs"])
            if "running" in states and any(KERNEL_MARK.items() <= mark.items() for mark in marks):
                return Executing(file, states.count("pending"))
    return None
