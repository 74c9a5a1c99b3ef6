"""papermill only warns of a parameter that a notebook does not have, and the run goes on with the default."""

import ast
import sys

from evalkit.core.errors import InputError, suggest

PARAMETERS = ("study", "run_dir", "overrides", "model", "variants")
_INJECTED = "# Parameters\n"  # how papermill's own cell starts


def _assigned(cell: str) -> list[str]:
    try:
        nodes = ast.walk(ast.parse(cell))
    except SyntaxError:
        return []
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def refuse_unknown_parameters() -> None:
    """A parameter that users add to their own copy of a notebook is known by its default, in an earlier cell."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    known = list(PARAMETERS)
    for cell in shell.history_manager.input_hist_raw if shell else ():
        for name in _assigned(cell):
            if cell.startswith(_INJECTED) and name not in known and not name.startswith("PAPERMILL_"):
                raise InputError(
                    f"This notebook has no parameter '{name}'. {suggest(name, PARAMETERS)} "
                    "A study's keys go in 'overrides', as in -p overrides workload.rate=2/s."
                )
            known.append(name)
