"""The notebook kernel that this process is, if it is one."""

import sys
from typing import Any

NOT_IN_REPORT = "not-in-report"  # a cell's tag, or a key in an output's metadata


def kernel_shell() -> Any:
    """None in a script or a terminal."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def running_cell() -> str | None:
    """The id of the cell that a person is running. JupyterLab sends one, and papermill does not."""
    shell = kernel_shell()
    return shell.get_parent().get("metadata", {}).get("cellId") if shell else None
