"""A run's check against its baseline, as its folder keeps it."""

import json
from collections.abc import Callable, Collection
from pathlib import Path

from evalkit.core.files import write_json
from evalkit.run import Note, Run
from evalkit.workflows.compare.changes import Comparison
from evalkit.workflows.compare.runs import compare_runs, has_results

FILE = "comparison.json"


def check_against(
    baseline: Run, run: Run, stages: Collection[str], repeat: Callable[[set[str]], None]
) -> Comparison | None:
    """`repeat` runs some of `stages` again, where a suspect calls for it. The second measurement stays.

    Every variant is timed again, not only the suspect: they take turns so that a slow spell favours none.
    """
    if not has_results(run):
        return None
    comparison = compare_runs(baseline, run, as_run=True)
    if (again := comparison.stages_to_repeat) and again <= set(stages):
        for stage in again:
            run.forget_work(stage)
        repeat(again)
        comparison = compare_runs(baseline, run, first=comparison, as_run=True)
    write_json(run.path / FILE, comparison.dump())
    found = comparison.regressions
    headline = f"Against the baseline {Path(comparison.old).name}: {comparison.headline}"
    text = " ".join([headline, *(change.text for change in found[:1]), *comparison.notes])
    run.set_notes("baseline", [Note(text, warning=bool(found) or comparison.is_empty)])
    return comparison


def stored_comparison(run: Run) -> Comparison | None:
    file = run.path / FILE
    return Comparison.restore(json.loads(file.read_bytes())) if file.is_file() else None


def forget_comparison(run: Run) -> None:
    """It spoke of results that are about to be replaced."""
    if "baseline" in run.manifest.get("notes", {}):
        (run.path / FILE).unlink(missing_ok=True)
        run.set_notes("baseline", [])
