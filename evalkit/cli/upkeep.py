"""The commands that start a study, and that look after its runs and the cache."""

import json
import shlex
import time
from pathlib import Path
from typing import Annotated

import typer

from evalkit.cli.options import REGRESSION
from evalkit.core.errors import InputError
from evalkit.core.units import parse_duration_s, show_bytes, show_duration


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The run to compare with.")],
    new: Annotated[Path, typer.Argument(metavar="NEW")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every figure.")] = False,
) -> None:
    """Say what changed between two runs. A regression exits with 3."""
    from evalkit.cli.printing import show_comparison
    from evalkit.run import Run
    from evalkit.workflows.compare import compare_runs

    comparison = compare_runs(Run(old.expanduser().resolve()), Run(new.expanduser().resolve()))
    if as_json:
        typer.echo(json.dumps(comparison.dump(), indent=2))
    else:
        show_comparison(comparison)
        if comparison.stages_to_repeat:
            typer.echo("Nothing was measured again. 'evalkit run --baseline' does so, to rule out noise.")
    if comparison.regressions:
        raise typer.Exit(REGRESSION)


def cache(
    prune: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Remove what was not used for this long, such as 30d; 0 for all."),
    ] = None,
) -> None:
    """List what the cache holds, or prune it."""
    from evalkit.cli.printing import show_table
    from evalkit.workflows import cache

    if prune is not None:
        try:
            unused_s = parse_duration_s(prune)
        except ValueError:
            raise InputError(
                f"--prune: cannot read {prune!r} as an age. Write it like 12h, 30d or 0."
            ) from None
        removed = cache.prune(
            unused_s, lambda: typer.echo("Waiting for the runs in progress to end.", err=True)
        )
        freed = show_bytes(sum(entry.size_bytes for entry in removed))
        typer.echo(f"Removed {len(removed):,} {'entry' if len(removed) == 1 else 'entries'}, {freed}.")
    entries, rows = cache.entries(), []
    typer.echo(f"{cache.root()} holds {show_bytes(sum(entry.size_bytes for entry in entries))}.")
    for name, area in cache.AREAS.items():
        if own := [entry for entry in entries if entry.area == name]:
            idle_s = max(time.time() - min(entry.used_at for entry in own), 1)
            idle = f"{idle_s // 86400:.0f} days" if idle_s >= 2 * 86400 else show_duration(idle_s)
            rows.append(
                [name, len(own), show_bytes(sum(entry.size_bytes for entry in own)), idle, area.holds]
            )
    if rows:
        show_table(["folder", "entries", "size", "longest unused", "what"], rows)


def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a study to edit, its schema and copies of the notebooks. Nothing is overwritten."""
    from evalkit.workflows import scaffold

    for file, written in scaffold.init(folder.expanduser()).items():
        typer.echo(f"Wrote {file}" if written else f"Kept {file}, which was there already")
    typer.echo(f"Edit the study, then: cd {shlex.quote(str(folder))} && evalkit run {scaffold.STUDY}")


def schema() -> None:
    """Print the JSON Schema of a study file, for editors."""
    from evalkit.study.schema import study_schema

    typer.echo(json.dumps(study_schema(), indent=2))
