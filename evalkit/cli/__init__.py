"""The commands. Each imports what it needs when it runs, so that `--help` and a typo answer at once."""

import errno
import gc
import io
import signal
import sys

import typer

from evalkit.cli import deployment, studies, upkeep
from evalkit.core.errors import InputError, StageError

app = typer.Typer(
    help="Find the cheapest precision and hardware for a model at your quality, latency and traffic.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    studies.run,
    studies.decide,
    studies.check,
    studies.estimate,
    studies.traffic,
    studies.prices,
    deployment.merge,
    deployment.confirm,
    deployment.serve,
    deployment.export,
):
    app.command()(command)
for upkeep_command in (upkeep.init, upkeep.schema, upkeep.compare, upkeep.cache):
    app.command()(upkeep_command)


def _start_sooner() -> None:
    """For a process that is evalkit's alone, so never in the library."""
    # With JupyterLab installed, jsonschema spends seconds on a grammar of IRIs, which no notebook has.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    gc.set_threshold(50_000)  # imports make many objects, and little garbage


def main() -> None:
    _start_sooner()
    if isinstance(sys.stdout, io.TextIOWrapper):  # cron's locale may have no é
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that clean-ups run
    try:
        app(prog_name="evalkit")
    except (InputError, StageError, OSError) as error:
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        cure = ". Free some space; the same command then resumes." if full else ""
        print(f"evalkit: {error}{cure}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
