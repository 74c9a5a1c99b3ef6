"""Which variants of a run to serve, with which file and settings, and whether they fit."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import psutil

from evalkit.core import host
from evalkit.core.errors import InputError, StageError, suggest
from evalkit.core.units import show_bytes
from evalkit.models.kinds import FUNCTION, ModelKind
from evalkit.models.shape import Shape
from evalkit.models.source import describe
from evalkit.run import Run
from evalkit.run.manifest import BuildEntry
from evalkit.runtimes.engine import EngineSettings
from evalkit.runtimes.headroom import added_bytes, shape_of
from evalkit.runtimes.runtime import Build
from evalkit.stages.prepare.stage import build_variant
from evalkit.study import SetSpec, Study, build_study, stored_study
from evalkit.workflows.run_setup import refuse_services
from evalkit.workflows.serve.prompt import EvaluatedPrompt, evaluated_prompt
from evalkit.workflows.trust import named_code, pickled, refuse_code

SPARE_BYTES = 10**9
_LEAST_CONTEXT = 64

Say = Callable[[str], object]
Vet = Callable[[Iterable[str]], None]  # is told what code the next step would run, and may refuse


@dataclass(frozen=True)
class Chosen:
    name: str
    machine: str  # that it was measured on
    build: Build
    engine: EngineSettings
    threads: tuple[int, int]  # prefill, decode
    needs_bytes: dict[str, float]  # by kind of memory
    shape: Shape | None = None
    prompt: EvaluatedPrompt | None = None  # that is put around each request

    @property
    def vocabulary(self) -> int:
        return self.shape.vocabulary if self.shape else 0

    def with_prompt(self, prompt: EvaluatedPrompt) -> "Chosen":
        return replace(self, prompt=prompt, engine=self.engine._replace(schema=prompt.schema))

    def with_context(self, tokens: int) -> "Chosen":
        """And with the memory that this takes."""
        build, needs = self.build, dict(self.needs_bytes)
        if not (build.kind.decodes and self.shape):
            raise InputError(f"--context: '{self.name}' is {build.kind.called}, which has none to set.")
        if not _LEAST_CONTEXT <= tokens <= build.context:
            raise InputError(f"--context: '{self.name}' takes {_LEAST_CONTEXT} to {build.context:,} tokens.")
        added = added_bytes(self.shape, BuildEntry(**build.dump()), self.engine._asdict(), tokens)
        for kind in needs if build.gpu_layers else list(needs)[-1:]:  # the GPU's, where it has one
            needs[kind] += added
        return replace(self, engine=self.engine._replace(context=tokens), needs_bytes=needs)

    @property
    def summary(self) -> str:
        settings = f"threads {self.threads[1]}, slots {self.engine.slots}"
        settings += "" if self.build.kind.own_requests else f", context {self.engine.context}"
        settings += ", prompt cache" if self.engine.prompt_cache else ""
        settings += f", the prompt of '{self.prompt.set_name}'" if self.prompt else ""
        return f"{self.name} as measured on {self.machine}: {self.build.device}, {settings}"


def choose(
    run: Run,
    names: Sequence[str],
    say: Say,
    *,
    trust: bool = False,
    prompt: str | None = None,
    served_here: bool = True,
) -> list[Chosen]:
    """A name is a variant's, or `variant@machine` where several machines measured it. `prompt` names a set."""
    study, chosen = stored_study(run), {}
    refuse_services(study, run)
    winner = run.table("cost").query(
        "candidate == @name", local_dict={"name": run.decision.get("recommended")}
    )

    def vet(code: Iterable[str]) -> None:
        if not trust:
            refuse_code(run, code)

    for name in names or [_recommended(run, study, winner)]:
        row = _engine_row(run, study, name, set(winner["machine"]))
        if row["variant"] not in chosen:
            chosen[row["variant"]] = _as_measured(run, study, row, vet)
            if served_here and (differences := _differences(run, row["machine"])):
                say(other_hardware(row["variant"], differences))
    return [with_prompt(run, study, each, prompt) if prompt else each for each in chosen.values()]


def with_prompt(run: Run, study: Study, chosen: Chosen, set_name: str) -> Chosen:
    prompt, kind = evaluated_prompt(run, study, study.variant(chosen.name), set_name), chosen.build.kind
    if not takes_prompt(kind, next(spec for spec in study.sets if spec.name == set_name)):
        raise InputError(
            f"--prompt: '{chosen.name}' is {kind.called}, and was given no prompt on '{set_name}'."
        )
    return chosen.with_prompt(prompt)


def takes_prompt(kind: ModelKind, spec: SetSpec) -> bool:
    return kind.decodes or (kind == FUNCTION and spec.task.writes)


def _recommended(run: Run, study: Study, winner: pd.DataFrame) -> str:
    local = [variant.name for variant in study.variants if not variant.remote]
    if not local:
        raise InputError(f"{run.path} has no variant that evalkit can load, so there is nothing to serve.")
    cure = f"Name one with --variant: {', '.join(local)}."
    if winner.empty:
        raise InputError(
            f"{run.path} recommends nothing. {run.decision.get('reason', 'It has no decision yet.')} {cure}"
        )
    if (row := winner.iloc[0])["variant"] not in local:
        raise InputError(f"{run.path} recommends {row['candidate']}, which is served elsewhere. {cure}")
    return str(row["variant"])


def other_hardware(name: str, differences: list[str]) -> str:
    return f"Warning: {name} was measured on other hardware ({'; '.join(differences)}), so it will differ."


def _differences(run: Run, machine: str) -> list[str]:
    return host.differences(run.info.hardware[machine].dump())


def _engine_row(run: Run, study: Study, name: str, recommended_on: set[str]) -> dict[str, Any]:
    """Of the machines that timed the variant, the one most like this."""
    known = [variant.name for variant in study.variants]
    variant, _, machine = (name, "", "") if name in known or "@" not in name else name.rpartition("@")
    if variant not in known:
        raise InputError(f"--variant: the run has no variant '{variant}'. {suggest(variant, known)}")
    if study.variant(variant).remote:
        raise InputError(f"--variant: '{variant}' is an endpoint, so it is served already.")
    rows = [row for row in run.records("engines").to_dict("records") if row["variant"] == variant]
    if not rows:
        raise InputError(f"'{variant}' has not been timed, so it has no settings. Run the speed stage on it.")
    if machine and machine not in (machines := [row["machine"] for row in rows]):
        raise InputError(f"--variant: '{variant}' was not timed on '{machine}'. {suggest(machine, machines)}")
    return min(
        (row for row in rows if machine in ("", row["machine"])),
        key=lambda row: (len(_differences(run, row["machine"])), row["machine"] not in recommended_on),
    )


def _as_measured(run: Run, study: Study, row: dict[str, Any], vet: Vet) -> Chosen:
    name, machine = row["variant"], row["machine"]
    entry = run.info.variant(name, machine)
    assert entry.build, "it was timed in-process"
    build = Build.restore(entry.build)
    if build.trust_remote_code or study.trust_remote_code:
        vet(["a model's own code (trust_remote_code)"])
    if not build.runtime.takes_model:
        vet([f"the function {Path(build.path).name}:{build.entry}"])
    speed = run.table("speed")
    own = speed[(speed["variant"] == name) & (speed["machine"] == machine)]
    peaks = own.groupby("metric")["value"].max().dropna()
    estimate_bytes = row["estimated_memory_bytes"]
    needs_bytes = {"memory": max(peaks.get("peak_memory_bytes", 0), estimate_bytes)}
    if build.device == "cuda":
        needs_bytes = {"memory": peaks.get("peak_memory_bytes", estimate_bytes)}
        if "peak_gpu_memory_bytes" in peaks or not build.gpu_layers:  # a part of the layers has no estimate
            needs_bytes["GPU memory"] = (
                peaks.get("peak_gpu_memory_bytes", estimate_bytes) / build.gpus_per_replica
            )
    schema = row["schema"] if isinstance(row.get("schema"), str) else ""
    return Chosen(
        name,
        machine,
        _same_weights(study, name, build, str(entry.sha256), vet),
        EngineSettings(
            int(row["slots"]),
            int(row["context"]),
            int(row["step_tokens"]),
            batch_wait_s=float(row["batch_wait_s"]),
            schema=schema,
            prompt_cache=bool(row.get("prompt_cache") == 1),  # the cell is empty in an older run
        ),
        (int(row["prefill_threads"]), int(row["threads"])),
        needs_bytes,
        shape_of(run, name, machine),
    )


def _same_weights(study: Study, name: str, build: Build, sha256: str, vet: Vet) -> Build:
    """With the paths that the measured weights have on this machine. They are built again if need be."""
    path, found = Path(build.path), None
    with contextlib.suppress(InputError, OSError):
        trust = study.trust_remote_code
        found = describe(build.path, trust).sha256() if path.is_dir() else build.runtime.sha256(path)
    if found and found == sha256 and (Path(build.folder).is_dir() or not build.runtime.prefixed):
        vet(pickled([build.path] if path.is_dir() else []))
        return build
    alone = {"variants": [study.variant(name).dump() | {"device": build.device}], "reference": name}
    try:
        rebuilt = build_study(study.dump() | alone | {"sets": [], "gates": [], "workload": {}})
        vet(named_code(rebuilt))
        here, found = build_variant(rebuilt, name)
    except InputError as error:
        raise InputError(f"The weights of '{name}' are not on this machine. {error}") from None
    if found != sha256:
        raise InputError(
            f"The weights of '{name}' are not those that were measured: their hash starts with "
            f"{found[:12]}, and the run's with {sha256[:12]}. Run the study again."
        )
    return replace(build, path=here.path, folder=here.folder)


def free_bytes() -> dict[str, float]:
    within_limit = host.memory_bytes() - psutil.Process().memory_info().rss
    free: dict[str, float] = {"memory": min(psutil.virtual_memory().available, within_limit)}
    return free | {"GPU memory": host.free_gpu_bytes(free["memory"])}


def fitting(wanted: Sequence[Chosen], say: Say) -> list[Chosen]:
    """In the order given, each that leaves SPARE_BYTES free."""
    free, kept = free_bytes(), []
    for each in wanted:
        needs = each.needs_bytes
        if short := next((kind for kind in needs if needs[kind] + SPARE_BYTES > free[kind]), None):
            say(
                f"Skipped {each.name}: it needs {show_bytes(needs[short])} of {short} and "
                f"{show_bytes(SPARE_BYTES)} to spare, and {show_bytes(free[short])} is free."
            )
        else:
            free = {kind: size - needs.get(kind, 0) for kind, size in free.items()}
            kept.append(each)
    if not kept:
        raise StageError("No variant fits in memory. Free some, or name a smaller one with --variant.")
    return kept
