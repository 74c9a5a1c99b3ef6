"""papermill only warns of a parameter that a notebook does not have, and the run goes on with the default."""

import ast

from evalkit.core.errors import InputError, suggest
from evalkit.core.jupyter import kernel_shell, running_cell

PARAMETERS = ("study", "run_dir", "overrides", "model", "variants")
_INJECTED = "# Parameters\n"  # how papermill's own cell starts


def _names(cell: str, use: type[ast.expr_context]) -> list[str]:
    try:
        nodes = ast.walk(ast.parse(cell))
    except SyntaxError:
        return []
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, use)]


def refuse_unknown_parameters() -> None:
    """A parameter that users add to their own copy of a notebook is known by its default, or by being used.

    Nothing is checked while a person runs the cells, since papermill has then put nothing in.
    """
    shell = kernel_shell()
    cells = shell.history_manager.input_hist_raw if shell and not running_cell() else ()
    known = {*PARAMETERS, *(name for cell in cells for name in _names(cell, ast.Load))}
    defaults_seen = False  # papermill's cell follows them, so a first cell of that title is the user's own
    for cell in cells:
        assigned = _names(cell, ast.Store)
        for name in assigned if defaults_seen and cell.startswith(_INJECTED) else ():
            if name not in known and not name.startswith("PAPERMILL_"):
                raise InputError(
                    f"This notebook has no parameter '{name}'. {suggest(name, PARAMETERS)} "
                    "A study's keys go in 'overrides', as in -p overrides workload.rate=2/s."
                )
        known.update(assigned)
        defaults_seen |= not set(assigned).isdisjoint(PARAMETERS)
