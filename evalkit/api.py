"""Opening a stage, to take its steps one by one, and opening a run, to read it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from evalkit.core import host
from evalkit.core.errors import InputError, suggest
from evalkit.inputs.sets import load_set
from evalkit.models.source import describe
from evalkit.run import Folder, Run
from evalkit.runtimes.runtime import versions
from evalkit.stages.cost import Costing
from evalkit.stages.cost import run_stage as run_cost
from evalkit.stages.prepare.defaults import resolve
from evalkit.stages.prepare.stage import Preparation
from evalkit.stages.quality.stage import Scoring, apply_gates
from evalkit.stages.speed import own_prompts
from evalkit.stages.speed.stage import Benchmark
from evalkit.study import Overrides, Study, parse_overrides, stored_study
from evalkit.workflows.check import token_prices, validate
from evalkit.workflows.notebook_parameters import refuse_unknown_parameters
from evalkit.workflows.run_setup import (
    STAGES,
    amend,
    check_folder,
    is_current,
    settle,
    take_over,
    withdraw_answer,
)
from evalkit.workflows.study_request import StudyLike, StudyRequest, make_request
from evalkit.workflows.trust import is_own, named_code, refuse_code, refuse_links, seal

if TYPE_CHECKING:
    from evalkit.report import Report, Results


def open_run(path: Folder) -> "Results":
    """A run's tables as DataFrames, its charts as matplotlib figures, and its decision."""
    from evalkit.report import Results

    stored_study(Run(path))
    return Results(path)


@overload
def open_stage(name: Literal["quantize"], *args: Any, **keys: Any) -> Preparation: ...
@overload
def open_stage(name: Literal["quality"], *args: Any, **keys: Any) -> Scoring: ...
@overload
def open_stage(name: Literal["speed"], *args: Any, **keys: Any) -> Benchmark: ...
@overload
def open_stage(name: Literal["cost"], *args: Any, **keys: Any) -> Costing: ...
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

    With no `study` and no `model`, the study is the one in `run_dir`, or else the quickstart. With no
    `run_dir`, every stage of a study meets in outputs/<study>/lab. What a folder from elsewhere names is
    run only with `trust`.
    """
    if name not in STAGES:
        raise InputError(f"There is no stage '{name}'. {suggest(name, STAGES)}")
    refuse_unknown_parameters()
    changes = parse_overrides(overrides)
    if model:
        changes["model"] = str(Path(model).absolute()) if Path(model).exists() else model
    if variants:
        changes["variants"] = variants
    run = _settled_run(name, study, run_dir, changes, trust)
    resolved = stored_study(run)
    withdraw_answer(run, resolved, keep_decision=name == "report")
    if name in ("cost", "report"):
        return _deciding_stage(name, resolved, run)
    return _measuring_stage(name, resolved, run)


def _settled_run(stage: str, study: StudyLike, run_dir: Folder, changes: dict[str, Any], trust: bool) -> Run:
    deciding = stage in ("cost", "report")
    if run_dir and Run(run_dir).under_pipeline:
        return Run(run_dir)  # also where the study's file is edited while the run goes on
    if not study and "model" not in changes and run_dir and (run := Run(run_dir)).info.study:
        _admit(run, trust)
        if deciding:
            if changes:
                amend(run, changes)
            return run
        request = _request_in(run, trust).amended(changes)
    else:
        request = make_request(study or (None if "model" in changes else "quickstart"), changes)
        run = Run(run_dir or Path("outputs", request.study.folder_name, "lab"))
        if not (trust or deciding):
            request.refuse_received_code()
        _admit(run, trust)
    check_folder(run)
    if not (deciding and is_current(run, request)):
        settle(run, request, validate(request.study, measuring=not deciding), measuring=not deciding)
    return run


def _admit(run: Run, trust: bool) -> None:
    if not trust:
        refuse_links(run)
    elif run.info.study:
        seal(run)


def _request_in(run: Run, trust: bool) -> StudyRequest:
    """A study from elsewhere is measured only if it names no code, and without its author's notebooks."""
    request = StudyRequest.of_run(run)
    if trust or is_own(run):
        return request
    refuse_code(run, named_code(request.study))
    return replace(request, study_file=None, folder=str(Path.cwd()))


def _measuring_stage(name: str, study: Study, run: Run) -> Preparation | Scoring | Benchmark:
    if not is_own(run):
        take_over(run)
    outdated = name != "quantize" and _is_outdated(study, run)
    if study.variants:
        machine = study.machine.name
        if (then := run.info.hardware.get(machine)) and host.differences(then.dump()):
            run.discard("speed")  # the machine was resized, or the folder was moved to another
            outdated = True
        run.update_manifest(hardware={machine: host.hardware()}, versions={machine: versions()})
    if name == "quantize":
        return _preparation(study, run)
    if outdated or run.table("variants").empty:  # this stage is run by itself
        preparation = _preparation(study, run)
        for step in (preparation.fetch, preparation.convert, preparation.build):
            step()
    if name == "quality":
        return Scoring(study, run, [load_set(spec, study.seed) for spec in study.sets])
    prompts = (load_set(spec, study.seed) for spec in study.sets if spec.name == own_prompts.set_for(study))
    return Benchmark(study, run, next(prompts, None))


def _is_outdated(study: Study, run: Run) -> bool:
    """Whether a local model or a runtime has changed, so that new results would be cached under old keys."""
    info = run.info
    if run.table("variants").empty:
        return False
    if info.versions.get(study.machine.name, versions()) != versions():
        return True
    return any(
        describe(model, study.trust_remote_code).sha256() != entry.sha256
        for model, entry in info.models.items()
        if entry.sha256 and Path(model).is_absolute() and Path(model).exists()
    )


def _preparation(study: Study, run: Run) -> Preparation:
    return Preparation(resolve(study), run, token_prices(study))


def _deciding_stage(name: str, study: Study, run: Run) -> "Costing | Report":
    if name == "cost" or not run.decision:
        apply_gates(study, run)
    if name == "cost":
        return Costing(study, run)
    from evalkit.report import Report

    if not run.decision:
        run_cost(study, run)
    return Report(study, run)
