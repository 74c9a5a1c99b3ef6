"""A study of several services: an ordinary run for each, and one decision and report above them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from evalkit.core.errors import InputError
from evalkit.run import Folder, Run
from evalkit.run.findings import StoredFindings
from evalkit.run.services import service_run, store_budget
from evalkit.stages.cost.chain import budget
from evalkit.stages.cost.pricing.listings import resolve_offers
from evalkit.stages.cost.stage import outcomes_of
from evalkit.stages.prepare.defaults import resolve
from evalkit.study import Overrides, Study, Workload, build_study, parse_overrides, stored_study
from evalkit.study.services import ARRIVALS, INHERITED, calls_of, service_content
from evalkit.workflows import history, pipeline
from evalkit.workflows.check import Checked, validate
from evalkit.workflows.estimate import check_estimate_folder, estimate_request
from evalkit.workflows.run_setup import DECIDING, check_changes, check_folder, holding, store_study
from evalkit.workflows.study_request import StudyRequest, make_request
from evalkit.workflows.trust import is_own, refuse_links, seal

if TYPE_CHECKING:
    from evalkit.report import Results


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"services.{name}: {str(error).removeprefix('study: ')}") from None


def _request(whole: StudyRequest, name: str, *, resolving: bool = True) -> StudyRequest:
    """Only its model tells whether a log's token counts could be its own."""
    content = service_content(whole.study, name)
    if resolving and whole.study.workload.log and calls_of(whole.study, name):
        plain = {key: value for key, value in content["workload"].items() if key != "lengths"}
        resolved = resolve(build_study(content | {"workload": plain})).study.workload
        content = service_content(whole.study, name, resolved)
    return replace(make_request(content), folder=whole.folder)


def checked_services(whole: StudyRequest, measuring: bool = True) -> dict[str, Checked]:
    checked = {}
    for name in whole.study.services:
        with _naming(name):
            checked[name] = validate(_request(whole, name).study, measuring)
    return checked


def _settle(run: Run, request: StudyRequest, estimated: bool) -> None:
    if run.info.study and not run.info.study.get("services"):
        raise InputError(f"{run.path} holds the run of one model, which would be lost. Give another folder.")
    run.withdraw_answer()
    created = run.info.created or datetime.now(UTC).isoformat(timespec="seconds")
    run.update_manifest(estimated=estimated, created=created)
    store_study(run, request, request.study, None)
    seal(run)


def _announce(study: Study, name: str) -> None:
    print(f"Service {list(study.services).index(name) + 1} of {len(study.services)}: {name}", file=sys.stderr)


def run_services(
    request: StudyRequest, out: Folder | None, stages: list[str], *, ray: str | None, trust: bool
) -> "Results":
    """Every service is checked before the first is measured."""
    study = request.study
    if out:
        check_folder(Run(out))
    elif set(stages) <= set(DECIDING):
        raise InputError(f"--only {','.join(stages)} needs measurements. Name their run folder with --out.")
    if not trust:
        request.refuse_received_code()
        if out:
            refuse_links(Run(out))
    checked_services(request, not set(stages) <= set(DECIDING))
    with history.recording(study, out, study.keep) as run:
        _settle(run, request, False)
        for name in study.services:
            _announce(study, name)
            with _naming(name):
                pipeline.run_request(
                    _request(request, name), service_run(run, name).path, stages, ray=ray, trust=trust
                )
        return _composed(study, run) if set(stages) & set(DECIDING) else _results(run)


def estimate(request: StudyRequest, run: Run) -> "Results":
    check_estimate_folder(run)
    with holding(run):
        _settle(run, request, True)
        for name in request.study.services:
            with _naming(name):
                estimate_request(_request(request, name, resolving=False), service_run(run, name))
        return _composed(request.study, run)


def _changes(before: Study, after: Study, name: str, measured: Workload) -> dict[str, Any]:
    """For a service's own run. Its traffic follows the chain, whatever `decide` has done to that run since."""
    old, new = (service_content(each, name, measured) for each in (before, after))
    if calls_of(after, name):
        own = {key: value for key, value in old.get("workload", {}).items() if key not in ARRIVALS}
        old["workload"] = own | {key: value for key, value in measured.dump().items() if key in ARRIVALS}

    def flat(content: dict[str, Any]) -> dict[str, Any]:
        inner = {
            f"{part}.{key}": value
            for part in ("workload", "slo")
            for key, value in content.get(part, {}).items()
        }
        return {key: value for key, value in content.items() if key not in ("workload", "slo")} | inner

    old, new = flat(old), flat(new)
    return {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}


def _with_default_gates(run: Run, study: Study, overrides: dict[str, Any]) -> dict[str, Any]:
    """A service's advice may name a gate that only its own run has."""
    names = (name for name, own in study.services.items() if "gates" not in own)
    wanted = (name for name in names if any(key.startswith(f"services.{name}.gates.") for key in overrides))
    return {
        f"services.{name}.gates": stored_study(service_run(run, name)).dump().get("gates") for name in wanted
    } | overrides


def decide(run: Run, overrides: Overrides, trust: bool) -> "Results":
    """Nothing is written unless every service can take its changes."""
    before = stored_study(run)
    given = _with_default_gates(run, before, parse_overrides(overrides))
    request = StudyRequest.of_run(run).amended(given)
    after, changes = request.study, {}
    if set(after.services) != set(before.services):
        raise InputError("--set services: the run has others. Use 'evalkit run' to measure these.")
    for key in {key.partition(".")[0] for key in given} & set(INHERITED):
        if all(key in own for own in after.services.values()):
            raise InputError(f"--set {key}: every service has its own. Set services.NAME.{key} instead.")
    for name in after.services:
        with _naming(name):
            own = service_run(run, name)
            changes[name] = _changes(before, after, name, stored_study(own).workload)
            check_changes(own, changes[name])
    with history.recording(before, run.path) as run:
        was_own = trust or is_own(run)
        run.withdraw_answer()
        for name, own_changes in changes.items():
            if own_changes or not service_run(run, name).report.exists():
                _announce(after, name)
                pipeline.decide(service_run(run, name).path, own_changes, trust=trust)
        store_study(run, request, after, None)
        if was_own:
            seal(run)
        return _composed(after, run)


def _composed(study: Study, run: Run) -> "Results":
    from evalkit.report.services import write_report

    runs = {name: service_run(run, name) for name in study.services}
    studies = {name: stored_study(own) for name, own in runs.items()}
    outcomes = {name: outcomes_of(studies[name], own) for name, own in runs.items()}
    warnings = {
        name: [
            *(note.text for note in StoredFindings(own).notes() if note.warning),
            *outcomes[name][0].workload.demand.warnings,
        ]
        for name, own in runs.items()
    }
    deployed = {
        each.address: each
        for name, own in runs.items()
        if any(offer.terraform for offer in studies[name].offers)
        for each in resolve_offers(studies[name], own).deployed
    }
    decided = budget.decide(study, outcomes, warnings).model_copy(
        update={"deployed": list(deployed.values())}
    )
    store_budget(run, decided)
    write_report(study, run, decided)
    return _results(run)


def _results(run: Run) -> "Results":
    from evalkit.report import Results

    return Results(run.path)
