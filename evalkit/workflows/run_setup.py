"""Putting a study into a run folder, and clearing out what no longer belongs to it."""

import contextlib
import json
import shlex
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml

from evalkit.core.errors import InputError
from evalkit.core.files import atomic, digest, file_sha256, locked
from evalkit.inputs.demand import require_counts
from evalkit.inputs.logs import READ_OPTIONS, RequestLog, read_workload_log
from evalkit.run import Note, Run, failures
from evalkit.run.findings import store_findings
from evalkit.run.manifest import LogEntry
from evalkit.run.search import SearchLog, store_search, stored_search
from evalkit.run.services import service_run
from evalkit.runtimes.runtime import runtime_of
from evalkit.stages.cost import check_offers
from evalkit.study import Overrides, Study, Variant, stored_study
from evalkit.study.stored import kept
from evalkit.study.variants import HELD_OUT, PREFIX_KEYS
from evalkit.workflows.as_run import forget_result, keep_result
from evalkit.workflows.check import Checked
from evalkit.workflows.study_request import StudyRequest, as_flags, changes_to
from evalkit.workflows.trust import is_own, seal

STAGES = ("quantize", "quality", "speed", "cost", "report")
DECIDING = ("cost", "report")
CONFIRM = "confirm"  # between those two, where there is something to serve
SEARCH = "search"  # before quality, where the study asks
_OWN_NAMES = ("*.csv", "manifest.json", "decision.json", "report.html", "records", "notebooks")
# What the measurements were made under, so that `decide` cannot change it.
_MEASURED_KEYS = ("model", "variants", "reference", "device", "sets", "seed", "speed", "nodes", "early_stop",
                  "search", *PREFIX_KEYS)  # fmt: skip


@contextlib.contextmanager
def holding(run: Run) -> Iterator[None]:
    def refuse() -> None:
        raise InputError(f"Another evalkit run is using {run.path}. Wait for it, or choose another folder.")

    with locked(run.work / "lock", on_wait=refuse):
        yield


def refuse_services(study: Study, run: Run) -> None:
    """For what works on one model's run."""
    if study.services:
        folder = service_run(run, next(iter(study.services))).path
        raise InputError(
            "A study of several services is for evalkit check, estimate, run and decide. Each service has an ordinary "
            f"run folder for all else, such as {folder}."
        )


def check_folder(run: Run, *, on_cluster: bool = False) -> None:
    if run.path.exists() and not run.path.is_dir():
        raise InputError(f"{run.path} is a file. Give a folder for the run.")
    info = run.info
    if info.format_version is None and any(any(run.path.glob(name)) for name in _OWN_NAMES):
        raise InputError(f"{run.path} holds other files, which a run could overwrite. Give an empty folder.")
    if info.cluster is not None:
        if not on_cluster:
            raise InputError(f"{run.path} was measured on a cluster. Add --ray, or run into another folder.")
    elif len(info.hardware) > 1:
        raise InputError(
            f"{run.path} is a merged run. Use 'evalkit decide' on it, or run into another folder."
        )


def settle(run: Run, request: StudyRequest, checked: Checked, *, measuring: bool = True) -> None:
    """Store the study with its defaults filled in. Without `measuring`, a dated run is only decided again."""
    if (run.info.study or {}).get("services"):
        raise InputError(
            f"{run.path} holds a run of several services, which would be lost. Give another folder."
        )
    if run.info.estimated:
        run.withdraw_answer()
        run.update_manifest(estimated=False, models={}, created=None)
    info = run.info
    if measuring or not info.dated:
        forget_result(run)
    else:
        keep_result(run)
    _forget_foreign_notebook(run)
    own = is_own(run) or not info.variants  # another's builds stay theirs: see `take_over`
    created = info.created or datetime.now(UTC).isoformat(timespec="seconds")
    store_study(
        run, request, _with_found(run, checked), checked.log, created=created, defaults=checked.defaults
    )
    if own:
        seal(run)
    if checked.study.workload.prompts:
        run.write_records("prompts", checked.demand.counted)
    if len(checked.demand.prompted) or len(run.records("own_prompts")):
        run.write_records("own_prompts", checked.demand.prompted)
    run.set_notes("check", (Note(text, warning=True) for text in checked.caveats))
    failures.remember(run)
    for stage in stale_stages(run, checked):
        run.discard(stage)
    run.update_manifest(stages=_fingerprints(checked))


def _with_found(run: Run, checked: Checked) -> Study:
    """What a search has added stays, for as long as the variants and sets that it started from do."""
    study, log = checked.study, stored_search(run)
    if not (log and study.search and is_own(run)) or "quality" in stale_stages(run, checked):
        if log and log.found:
            _discard_measurements(run)
        store_search(run, None)
        return study
    return _joined(study, [each for each in stored_study(run).variants if each.name in log.found])


def _joined(study: Study, variants: list[Variant]) -> Study:
    names = {variant.name for variant in study.variants}
    return study.model_copy(
        update={"variants": [*study.variants, *(v for v in variants if v.name not in names)]}
    )


def _discard_measurements(run: Run) -> None:
    failures.remember(run)
    for stage in STAGES[: -len(DECIDING)]:
        run.discard(stage)


def replace_found(run: Run, log: SearchLog, found: list[Variant]) -> None:
    """The variants of a search, in place of those that it had added before."""
    before = stored_study(run)
    listed = [variant for variant in before.variants if variant.name not in log.found]
    after = _joined(before.model_copy(update={"variants": listed}), found)
    names = [variant.name for variant in found]
    # Should it break off, no variant of the study is taken for a listed one.
    store_search(run, log.model_copy(update={"found": [*log.found, *names]}))
    if after.dump() != before.dump():
        _discard_measurements(run)
        store_study(run, StudyRequest.of_run(run), after, None, command=run.info.command)
        seal(run)
    log.found = names
    store_search(run, log)


def take_over(run: Run) -> None:
    """For measuring this user's study in a folder from elsewhere, whose builds name files to load.

    The variants are then built again. Results stay where the builds come out the same.
    """
    _forget_foreign_notebook(run)
    failures.remember(run)
    run.discard("quantize")
    seal(run)


def _forget_foreign_notebook(run: Run) -> None:
    """Before the folder gets this user's seal, under which that notebook would be run."""
    if run.info.own_notebook and not is_own(run):
        run.update_manifest(own_notebook=None)


def check_changes(run: Run, overrides: Overrides) -> tuple[dict[str, Any], Study, RequestLog | None]:
    """Refuse what needs a new measurement. Returns the changes, the changed study, and its log if that is new."""
    before = stored_study(run)
    changes = changes_to(before, overrides)
    after = stored_study(run, changes)
    fixed = {key: (getattr(before, key), getattr(after, key)) for key in _MEASURED_KEYS}
    fixed["machine.name"] = before.machine.name, after.machine.name
    fixed["workload.prompts"] = before.workload.prompts, after.workload.prompts or before.workload.prompts
    if run.info.estimated:
        fixed = {key: fixed[key] for key in ("model", "variants", "sets", "workload.prompts")}
    if key := next((key for key, (old, new) in fixed.items() if old != new), None):
        if run.info.estimated:
            raise InputError(f"--set {key}: the estimate is of another. Use 'evalkit estimate' for this one.")
        raise InputError(
            f"--set {key}: the run was measured with another. Use 'evalkit run' to measure this one."
        )
    if after.services:
        raise InputError("--set services: the run is of one model. Use 'evalkit run' for several.")
    if before.gates and not after.gates:
        raise InputError("--set gates: quality is always gated. Give at least one gate, however loose.")
    workload = after.workload
    if not (workload.rate_rps or workload.log or workload.bulk):
        raise InputError("--set workload: give a 'rate', a 'log' or a 'bulk' job.")
    check_offers(after, run)
    read_as = {"log", *READ_OPTIONS}
    same_log = before.workload.model_dump(include=read_as) == workload.model_dump(include=read_as)
    log = None if same_log else read_workload_log(workload)
    if workload.lengths == "log":
        require_counts(workload, log.requests if log else run.records("traffic"))
    return changes, after, log


def amend(run: Run, overrides: Overrides) -> None:
    """Change what needs no new measurement. Nothing is written unless the changed study is sound."""
    before, info = stored_study(run), run.info
    changes, after, log = check_changes(run, overrides)
    request = StudyRequest.of_run(run)
    try:
        request = request.amended(changes)
    except InputError:  # the change is to a default, which the study as it was written does not have
        request = StudyRequest(after, None, request.folder, {})
    changed = {key.split(".")[0] for key in changes if "." not in key or key.startswith(("gates", "slo"))}
    defaults = [
        text
        for text in info.defaults
        if (key := text.partition(":")[0]) not in changes and key.split(".")[0] not in changed
    ]
    entries: dict[str, Any] = {"defaults": defaults}
    if info.merged is not None:  # no one study gives several machines' terms: the change is a step of its own
        step = [shlex.join(["evalkit", "decide", "RUN", *as_flags(changes)])] if changes else []
        entries |= {"command": info.command, "afterwards": info.afterwards + step}
    if run.decision or after != before:
        keep_result(run)
    own = is_own(run)
    store_study(run, request, after, log, **entries)
    if own:
        seal(run)


def store_study(
    run: Run, request: StudyRequest, study: Study, log: RequestLog | None, **entries: Any
) -> None:
    if study.dump() != run.info.study or (log and log.sha256 != run.info.traffic.sha256):
        withdraw_answer(run, study)
    run.update_manifest(
        request=request.dump(), study=study.dump(), **{"command": request.command(run)} | entries
    )
    if log:
        run.write_records("traffic", log.requests)
        start = log.start.isoformat() if log.start else None
        store_findings(run, "log", log.notes)
        run.update_manifest(traffic=LogEntry(start=start, notes=log.notes, sha256=log.sha256))
    elif not study.workload.log:
        run.update_manifest(traffic=LogEntry())
    with atomic(run.resolved_study) as partial:
        partial.write_text(
            yaml.safe_dump(kept(study.dump(), run.path), sort_keys=False, allow_unicode=True),
            encoding="utf-8",
        )


def is_current(run: Run, request: StudyRequest) -> bool:
    """Whether the folder already holds this very study, and its log as the file is now."""
    info, log = run.info, request.study.workload.log
    if info.request.study != request.study.dump():
        return False
    return not (log and Path(log).is_file()) or file_sha256(Path(log)) == info.traffic.sha256


def withdraw_answer(run: Run, study: Study) -> None:
    """So that an old answer cannot pass for the new one, should the run break off."""
    run.withdraw_answer()
    if not study.report.texts:  # an earlier report may hold them, and so may the notebook that made it
        for file in (run.previous_report, run.changed_answers):
            file.unlink(missing_ok=True)
        if _is_output(run.report_notebook):
            run.report_notebook.unlink()


def _is_output(notebook: Path) -> bool:
    """Whether papermill wrote it, so that it is not the user's own source."""
    try:
        return bool(json.loads(notebook.read_bytes())["metadata"]["papermill"]["output_path"])
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _fingerprints(checked: Checked) -> dict[str, str]:
    study, dumped = checked.study, checked.study.dump()
    variants = [dumped.get("variants"), study.reference, study.machine.name, study.allow_conversion_faults]
    if any(runtime_of(variant).prefixed or variant.calibration == HELD_OUT for variant in study.variants):
        # Batch-mates, and items to calibrate on.
        variants += [study.speed.slots, [(data.sha256, study.seed) for data in checked.sets if data.held_out]]
    prompts = [spec.dump() for spec in study.sets if spec.name == study.workload.prompts]
    prompts += [spec.dump() for spec in map(study.prompted_set, study.variants) if spec]
    prompts += [{"schema": spec.answer_schema} for spec in study.sets if spec.answer_schema]
    return {
        "quantize": digest(variants),
        "quality": digest(variants, dumped.get("sets"), [data.sha256 for data in checked.sets], study.seed),
        "speed": digest(variants, study.speed.dump(), *prompts),
    }


def stale_stages(run: Run, checked: Checked) -> list[str]:
    """Those for which the folder was set up with other settings or data, whether or not they have run."""
    stored = run.info.stages
    return [
        stage for stage, fingerprint in _fingerprints(checked).items() if stored.get(stage) != fingerprint
    ]
