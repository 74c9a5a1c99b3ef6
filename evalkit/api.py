"""Opening a stage, to take its steps one by one, and opening a run, to read it."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from evalkit.core import host
from evalkit.core.errors import InputError, suggest
from evalkit.core.jupyter import kernel_shell
from evalkit.core.project import locate
from evalkit.inputs.sets import load_set
from evalkit.run import Folder, Run, failures
from evalkit.runtimes.runtime import versions
from evalkit.stages.cost import Costing, is_finished
from evalkit.stages.cost import run_stage as run_cost
from evalkit.stages.prepare.defaults import resolve
from evalkit.stages.prepare.stage import Preparation
from evalkit.stages.quality.stage import Scoring, apply_gates
from evalkit.stages.speed import own_prompts
from evalkit.stages.speed.stage import Benchmark
from evalkit.study import Overrides, Study, parse_overrides, stored_study
from evalkit.workflows.check import token_prices
from evalkit.workflows.last_opened import remember
from evalkit.workflows.notebook_folder import is_outdated, on_other_hardware
from evalkit.workflows.notebook_parameters import refuse_unknown_parameters
from evalkit.workflows.notebook_study import Opened, Parameters, open_study
from evalkit.workflows.run_setup import CONFIRM, DECIDING, SEARCH, STAGES, refuse_services, take_over
from evalkit.workflows.study_request import StudyLike
from evalkit.workflows.trust import is_own, seal

if TYPE_CHECKING:
    from evalkit.report import Report, Results
    from evalkit.workflows.confirm import Confirming
    from evalkit.workflows.search import Searching


def open_run(path: Folder) -> "Results":
    """A run's tables as DataFrames, its charts as matplotlib figures, and its decision."""
    from evalkit.report import Results

    stored_study(run := Results(locate(path)))
    return run


@overload
def open_stage(name: Literal["quantize"], *args: Any, **keys: Any) -> Preparation: ...
@overload
def open_stage(name: Literal["search"], *args: Any, **keys: Any) -> "Searching": ...
@overload
def open_stage(name: Literal["quality"], *args: Any, **keys: Any) -> Scoring: ...
@overload
def open_stage(name: Literal["speed"], *args: Any, **keys: Any) -> Benchmark: ...
@overload
def open_stage(name: Literal["cost"], *args: Any, **keys: Any) -> Costing: ...
@overload
def open_stage(name: Literal["confirm"], *args: Any, **keys: Any) -> "Confirming": ...
@overload
def open_stage(name: Literal["report"], *args: Any, **keys: Any) -> "Report": ...
def open_stage(
    name: str,
    study: StudyLike = "",
    run_dir: Folder = "",
    overrides: Overrides = None,
    model: str = "",
    variants: str | Sequence[Any] = "",
    *,
    trust: bool = False,
) -> Any:
    """Check the study, and return the stage, whose methods are its steps.

    With no `study` and no `model`, the study is the one in `run_dir`, or the one that was last opened in this
    project, or the project's study.yaml, or else the quickstart. With no `run_dir`, every stage of a study
    meets in outputs/<study>/lab. What a folder from elsewhere names is run only with `trust`.
    """
    if name not in (*STAGES, CONFIRM, SEARCH):
        raise InputError(f"There is no stage '{name}'. {suggest(name, [*STAGES, CONFIRM, SEARCH])}")
    refuse_unknown_parameters()
    changes = parse_overrides(overrides)
    if model:
        changes["model"] = str(locate(model)) if locate(model).exists() else model
    if variants:
        changes["variants"] = variants
    if run_dir and (run := Run(run_dir)).under_pipeline:  # also where the study's file is edited meanwhile
        opened = None
    else:
        opened = open_study(Parameters(name, study, run_dir, changes, trust))
        run = opened.run
        remember(opened.last)
    refuse_services(resolved := stored_study(run), run)
    stage = (_deciding_stage if name in (*DECIDING, CONFIRM) else _measuring_stage)(name, resolved, run)
    _show_card(resolved, run, opened)
    return stage


def _show_card(study: Study, run: Run, opened: Opened | None) -> None:
    """A script is told only what it may not expect."""
    origin, remarks = (opened.origin, opened.remarks) if opened else ("", ())
    if kernel_shell() or origin or remarks:
        from evalkit.report.study_card import study_card

        card = study_card(study, run, origin, remarks)
        if kernel_shell():
            card._ipython_display_()
        else:
            print(card, file=sys.stderr)


def _measuring_stage(name: str, study: Study, run: Run) -> "Preparation | Searching | Scoring | Benchmark":
    if not is_own(run):
        take_over(run)
    if moved := on_other_hardware(study, run):
        run.discard("speed")
    if moved or is_outdated(study, run):
        failures.remember(run)
        run.discard("quantize")
    if study.variants:
        machine = study.machine.name
        run.update_manifest(hardware={machine: host.hardware()}, versions={machine: versions()})
    if name == "quantize":
        return _preparation(study, run)
    if not run.has_measured("quantize"):  # this stage is run by itself
        preparation = _preparation(study, run)
        for step in (preparation.fetch, preparation.convert, preparation.build):
            step()
    if name == SEARCH:
        from evalkit.workflows.search import Searching

        return Searching(study, run)
    if name == "quality":
        return Scoring(study, run, [load_set(spec, study.seed) for spec in study.sets])
    prompts = (load_set(spec, study.seed) for spec in study.sets if spec.name == own_prompts.set_for(study))
    return Benchmark(study, run, next(prompts, None))


def _preparation(study: Study, run: Run) -> Preparation:
    return Preparation(resolve(study), run, token_prices(study))


def _deciding_stage(name: str, study: Study, run: Run) -> "Costing | Confirming | Report":
    if name == "cost" or not is_finished(run):
        apply_gates(study, run)
    if name == "cost":
        return Costing(study, run)
    if name == CONFIRM:
        from evalkit.workflows.confirm import Confirming

        return Confirming(study, run)
    from evalkit.report import Report

    if not is_finished(run):
        run_cost(study, run)
    return Report(study, run, partial(_adopt, run))


def _adopt(run: Run, notebook: Path) -> None:
    """As the one that `evalkit decide` makes this run's report with."""
    if is_own(run) and notebook != run.report_notebook:
        run.update_manifest(own_notebook=str(notebook))
        seal(run)
