"""Running a study's notebooks in order."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalkit.core.errors import InputError, suggest
from evalkit.core.files import bundled
from evalkit.core.progress import FILE_VARIABLE
from evalkit.core.project import locate
from evalkit.core.units import parse_duration_s
from evalkit.run import SETTLED_VARIABLE, Folder, Run
from evalkit.stages.cost import current_winner
from evalkit.study import Overrides, stored_study
from evalkit.study.fields import LONGEST_CONFIRM_S
from evalkit.workflows import cache, history, kernel
from evalkit.workflows.check import validate
from evalkit.workflows.compare import check_against, forget_comparison
from evalkit.workflows.console import Display
from evalkit.workflows.run_setup import (
    CONFIRM,
    DECIDING,
    SEARCH,
    STAGES,
    amend,
    check_folder,
    refuse_services,
    settle,
    take_over,
    withdraw_answer,
)
from evalkit.workflows.study_request import StudyLike, StudyRequest, make_request, own_notebooks
from evalkit.workflows.trust import CURE, is_own, refuse_links, seal

if TYPE_CHECKING:
    from evalkit.report import Results


def run_study(
    study: StudyLike,
    out: Folder | None = None,
    *,
    only: Sequence[str] | str = STAGES,
    overrides: Overrides = None,
    ray: str | None = None,
    trust: bool = False,
) -> "Results":
    """Run the stages named in `only`. The same `out` resumes; without one, the run gets a dated folder.

    A variant that fails does not raise: see `status` in the table `variants`. Nor does a regression
    against the study's `baseline`: see comparison.json. With `ray`, an address, that cluster measures.
    `trust` vouches for `out`, and for a run folder that holds the study file.
    """
    stages = stages_in(only)
    return run_request(make_request(study, overrides), out, stages, ray=ray, trust=trust)


def run_request(
    request: StudyRequest, out: Folder | None, stages: list[str], *, ray: str | None, trust: bool
) -> "Results":
    """`run_study`, for a study that has been read."""
    from evalkit.workflows import cluster  # slow to import, and `decide` has no use for it

    if request.study.services:
        from evalkit.workflows.services import run_services

        return run_services(request, out, stages, ray=ray, trust=trust)
    if out:
        check_folder(Run(out), on_cluster=bool(ray))
    if not trust:
        request.refuse_received_code()
        if out:
            refuse_links(Run(out))
    if ray and request.study.search:
        raise InputError(
            "search: it runs on one machine. Search there first, and list what it finds for --ray."
        )
    if ray:
        cluster.check_address(ray)
    measuring = not set(stages) <= set(DECIDING)
    if not (measuring or out) and (request.study.model or request.study.variants):
        raise InputError(f"--only {','.join(stages)} needs measurements. Name their run folder with --out.")
    checked = validate(request.study, measuring)
    with (
        cache.in_use(),
        history.baseline_of(checked.study, out) as baseline,
        history.recording(checked.study, out, checked.study.keep) as run,
    ):
        nodes = list(map(Run, run.work.glob("nodes/*")))  # a cluster keeps a run for each kind of node
        for each in (run, *nodes) if trust else ():
            seal(each)
        for each in nodes if measuring else ():
            if not is_own(each):
                take_over(each)
        settle(run, request, checked, measuring=measuring)
        withdraw_answer(run, checked.study)
        forget_comparison(run)
        notebooks = own_notebooks(request.folder)
        parameters = {"study": request.study_file or "", "overrides": request.overrides}
        with Display(run.work / "progress.jsonl") as display, kernel.Kernel() as shared:
            for warning in checked.warnings:
                display.say(f"Warning: {warning}")
            if checked.study.baseline and not baseline:
                display.say("There is no complete run yet to compare this one with.")
            # A study of offers alone has nothing to build or measure.
            wanted = [stage for stage in stages if checked.study.variants or stage in DECIDING]

            def execute(names: Collection[str]) -> None:
                due = [stage for stage in wanted if stage in names]
                if ray and "cost" in names:
                    cluster.measure(ray, run, request, checked, due, display)
                for stage in due:
                    if stage == "quality" and checked.study.search and "speed" in due:
                        _execute(SEARCH, run, notebooks, parameters, display, None)
                    if not ray or stage in DECIDING:
                        # With a baseline, more may be measured between cost and report.
                        _execute(stage, run, notebooks, parameters, display, None if baseline else shared)
                if {"speed", "cost"} <= set(due) and not ray and _awaits_confirming(run):
                    _execute(CONFIRM, run, notebooks, parameters, display, None if baseline else shared)

            def repeat(names: set[str]) -> None:
                display.say("This may be a regression. Measuring again, to rule out noise.")
                execute({*names, "cost"})

            execute(STAGES[:-1])
            if baseline:
                check_against(baseline, run, wanted, repeat)
            execute(["report"])
    return _results(run)


def decide(run_dir: Folder, overrides: Overrides = None, *, trust: bool = False) -> "Results":
    """Redo gates, cost and report from the run folder alone.

    The notebooks beside its study are used only if this user made the run, or with `trust`.
    """
    return _decide_again(run_dir, overrides, trust)


def confirm(run_dir: Folder, duration: str | None = None, *, trust: bool = False) -> "Results":
    """Serve the recommendation on this machine, correct the decision by what that shows, and redo the report.

    `duration`, such as "5min", replaces the study's `confirm` for this once.
    """
    try:
        seconds = parse_duration_s(duration) if duration else 0.0
    except ValueError as error:
        raise InputError(f"--for: {error}") from None
    if duration and not 1 <= seconds <= LONGEST_CONFIRM_S:
        raise InputError("--for: give a time from 1s to 24h.")
    return _decide_again(run_dir, None, trust, {"seconds": seconds})


def _refusal_to_confirm(run: Run) -> str:
    from evalkit.workflows.confirm import why_not

    study = stored_study(run)
    return why_not(study, run, current_winner(study, run))


def _awaits_confirming(run: Run) -> bool:
    study = stored_study(run)
    wanted = study.confirm_s and (study.slo.targets_ms or "confirm_s" in study.model_fields_set)
    return bool(wanted and not run.decision.get("confirmed") and not _refusal_to_confirm(run))


def _decide_again(
    run_dir: Folder, overrides: Overrides, trust: bool, confirming: dict[str, Any] | None = None
) -> "Results":
    """`confirming` are the parameters of that notebook, where it is to run first."""
    run_dir = locate(run_dir)
    study = stored_study(Run(run_dir))
    if not trust:
        refuse_links(Run(run_dir))
    if study.services and confirming is None:
        from evalkit.workflows import services

        return services.decide(Run(Path(run_dir).resolve()), overrides, trust)
    refuse_services(study, Run(run_dir))
    with history.recording(study, run_dir) as run:
        if trust:
            seal(run)
        if confirming is None:
            amend(run, overrides)
            withdraw_answer(run, stored_study(run))
        elif refusal := _refusal_to_confirm(run):
            raise InputError(refusal)
        forget_comparison(run)
        with Display(run.work / "progress.jsonl") as display, kernel.Kernel() as shared:
            notebooks = own_notebooks(run.info.request.folder)
            if notebooks and not (trust or is_own(run)):
                display.say(
                    f"This is not known as a run that you made here, so the notebooks in {notebooks} are not "
                    f"used. {CURE}"
                )
                notebooks = None
            if confirming is None:
                _execute("cost", run, notebooks, {}, display, shared)
            else:
                with cache.in_use():
                    _execute(CONFIRM, run, notebooks, confirming, display, shared)
            _execute("report", run, notebooks, {}, display, shared)
    return _results(run)


def stages_in(only: Sequence[str] | str) -> list[str]:
    names = [name.strip().lower() for name in (only.split(",") if isinstance(only, str) else only)]
    for name in names:
        if name not in STAGES:
            raise InputError(f"--only: there is no stage '{name}'. {suggest(name, STAGES)}")
    return [stage for stage in STAGES if stage in names]


def _execute(
    stage: str,
    run: Run,
    notebooks: Path | None,
    parameters: dict[str, Any],
    display: Display,
    shared: kernel.Kernel | None,
) -> None:
    """Those that load no model run in the `shared` kernel, unless the user has changed their notebook."""
    number = STAGES.index({SEARCH: "quantize", CONFIRM: "cost"}.get(stage, stage)) + 1
    name = f"{number:02d}_{stage}.ipynb" if stage in STAGES else f"{stage}.ipynb"
    display.say(f"[{number}/{len(STAGES)}] {stage}")
    executed = run.path / "notebooks" / name
    adopted = run.info.own_notebook if stage == "report" and is_own(run) else None
    ours = bundled("notebooks") / name
    choices = adopted and Path(adopted), notebooks and notebooks / name, ours
    notebook = next(file for file in choices if file and file.is_file())
    may_share = stage in (*DECIDING, CONFIRM) and notebook.read_bytes() == ours.read_bytes()
    kernel.execute(
        notebook,
        executed,
        {**parameters, "run_dir": str(run.path)},
        {SETTLED_VARIABLE: str(run.path), FILE_VARIABLE: str(display.events)},
        run.path / "logs" / "kernel.log",
        display.update,
        shared if may_share else None,
    )
    if stage == "report":
        from evalkit.report import export

        export(executed, run)


def _results(run: Run) -> "Results":
    from evalkit.report import Results

    return Results(run.path)
