"""Setting one run against another, or against its baseline, which its folder then keeps."""

import json
from collections.abc import Callable, Collection
from pathlib import Path

from evalkit.core.errors import InputError
from evalkit.core.files import write_json
from evalkit.run import Note, Run
from evalkit.study import stored_study
from evalkit.workflows.as_run import changed_since
from evalkit.workflows.compare.changes import Area, Comparison, RunChange, confirmed
from evalkit.workflows.compare.compared_run import ComparedRun, Pair, pair_up
from evalkit.workflows.compare.cost import compare_cost, question_differences
from evalkit.workflows.compare.materials import compare_materials
from evalkit.workflows.compare.quality import compare_quality
from evalkit.workflows.compare.speed import compare_speed
from evalkit.workflows.run_setup import refuse_services

FILE = "comparison.json"


def has_results(run: Run) -> bool:
    """Or a failure to show for them."""
    failed = (run.table("variants")["status"] != "ok").any()
    return bool(failed or run.decision or len(run.table("quality")) or len(run.table("speed")))


def require_results(run: Run) -> None:
    refuse_services(stored_study(run), run)
    if not has_results(run):
        raise InputError(f"{run.path} has no results to compare. Give a run that has finished.")


def compare_runs(old: Run, new: Run, first: Comparison | None = None, *, as_run: bool = False) -> Comparison:
    """`first` is what was found before the suspects in `new` were measured again.

    With `as_run`, the old run counts with its own result, whatever `decide` has made of it since.
    """
    for run in (old, new):
        require_results(run)
    before, after = ComparedRun(old, as_run=as_run), ComparedRun(new)
    pairs = pair_up(before, after, same_question=not question_differences(before, after))
    measured = [
        *_losses(before, after, pairs),
        *confirmed(compare_quality(before, after, pairs), first, "quality"),
        *confirmed(compare_speed(before, after, pairs), first, "speed"),
    ]
    cost = confirmed(compare_cost(before, after, measured), first, "cost")
    changes = [*measured, *cost, *compare_materials(before, after)]
    notes = [*_what_if("old", old, as_run), *_what_if("new", new, False)]
    return Comparison(str(old.path), str(new.path), changes, notes)


def _what_if(which: str, run: Run, as_run: bool) -> list[str]:
    if not (keys := changed_since(run)):
        return []
    used = (
        "Its own result was compared, not that what-if."
        if as_run
        else "That what-if was compared, not its own result."
    )
    return [f"The {which} run was decided again, with a change to {', '.join(keys)}. {used}"]


def _losses(old: ComparedRun, new: ComparedRun, pairs: list[Pair]) -> list[RunChange]:
    changes = []
    for pair in pairs:
        before, after = old.variants[pair.old], new.variants[pair.new]
        area: Area = "speed" if "speed" in (before.get("failed_in"), after.get("failed_in")) else "quality"
        if before["status"] != "ok":
            text = f"{pair.label} did not run in the old run."
            changes.append(RunChange(area, "not compared", text, pair.new.variant))
        elif after["status"] != "ok":
            text = f"{pair.label} no longer runs. {after['error']}"
            changes.append(RunChange(area, "regression", text, pair.new.variant))
    if not pairs and old.variants and new.variants:
        changes.append(RunChange("quality", "not compared", "The runs share no variant on any machine."))
    return changes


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
    if "baseline" in run.info.notes:
        (run.path / FILE).unlink(missing_ok=True)
        run.set_notes("baseline", [])
