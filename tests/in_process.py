"""Running evalkit's commands and notebooks in the test's own process, without the seconds that a kernel takes."""

import ast
import contextlib
import io
import os
import signal
import sys
from subprocess import CompletedProcess
from unittest import mock

import nbformat
from nbformat import v4

from evalkit.cli import main


def command(*words):
    """Its exit status and output, as `tests.commands.command` gives them."""
    out, err, handler = io.StringIO(), io.StringIO(), signal.getsignal(signal.SIGTERM)
    with (
        mock.patch.object(sys, "argv", ["evalkit", *map(str, words)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            return CompletedProcess(words, stop.code, out.getvalue(), err.getvalue())
        finally:
            signal.signal(signal.SIGTERM, handler)


def execute(notebook, executed, parameters, environment, log_file, tick, shared=None):
    """In place of `kernel.execute`: the notebook's own cells, with what each shows kept as its output."""
    content, names = nbformat.read(notebook, 4), {}
    with mock.patch.dict(os.environ, environment):
        for cell in content.cells:
            if cell.cell_type == "code":
                cell.outputs = _outputs(cell.source, names)
            if "parameters" in cell.metadata.get("tags", ()):
                names |= parameters
    content.metadata.papermill = {"output_path": str(executed)}
    executed.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(content, executed)
    tick()


def _outputs(source, names):
    outputs, tree = [], ast.parse(source)
    last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)

    def display(data, raw=True, metadata=None):
        outputs.append(v4.new_output("display_data", data, metadata=metadata or {}))

    with mock.patch("IPython.display.display", display), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(tree, "<cell>", "exec"), names)
        value = eval(compile(ast.fix_missing_locations(ast.Expression(last)), "<cell>", "eval"), names)
        if hasattr(value, "_ipython_display_"):
            value._ipython_display_()
        elif value is not None:
            display({"text/plain": repr(value)})
    return outputs + ([v4.new_output("stream", text=printed.getvalue())] if printed.getvalue() else [])
