"""What is exported: which candidate, with which files, prompts and server."""

import contextlib
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from evalkit.core.errors import InputError, suggest
from evalkit.models.kinds import model_kind
from evalkit.report.data import ReportData, is_hosted
from evalkit.run import Run
from evalkit.run.decision import CostRow
from evalkit.run.manifest import BuildEntry
from evalkit.runtimes.headroom import Room, room_for
from evalkit.study import Variant, stored_study
from evalkit.workflows.export.model_files import MODEL, Files, model_files
from evalkit.workflows.run_setup import refuse_services
from evalkit.workflows.serve.choice import Chosen, Say, choose, takes_prompt
from evalkit.workflows.serve.prompt import EvaluatedPrompt, evaluated_prompt, prompted_sets
from evalkit.workflows.trust import refuse_code


@dataclass
class Plan:
    data: ReportData
    row: CostRow
    variant: Variant | None  # none for an offer that names none
    files: Files = field(default_factory=dict)
    prompts: dict[str, EvaluatedPrompt] = field(default_factory=dict)  # by set
    applied: str | None = None  # the set whose prompt the server adds
    chosen: Chosen | None = None  # where evalkit can serve it. Its paths count from the folder.
    engine: dict[str, Any] = field(default_factory=dict)  # its row of records/engines, as it is deployed
    room: Room | None = None
    command: list[str] = field(default_factory=list)  # of its runtime's own server, or the study's `launch`
    cautions: list[str] = field(default_factory=list)

    @property
    def slug(self) -> str:
        """For files, units and services, none of which may hold a user's text as it is."""
        return f"evalkit-{slug(self.row.variant or self.row.offer)}"

    @property
    def prompt_files(self) -> dict[str, str]:
        slugs = [*map(slug, self.prompts)]
        return {
            name: f"prompts/{own}{f'_{at + 1}' if slugs.count(own) > 1 else ''}.json"
            for at, (name, own) in enumerate(zip(self.prompts, slugs, strict=True))
        }

    @property
    def replicas(self) -> int:
        return int(self.row.replicas) if self.row.replicas >= 1 else 1


def slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-") or "model"


def _candidate(data: ReportData, name: str | None) -> CostRow:
    """Of a variant's candidates, the recommended one, or else the cheapest of the best that were measured."""
    path, rows = data.run.path, data.candidates
    if not rows:
        raise InputError(f"{path} has no decision, so there is nothing to deploy. Run its cost stage.")
    names = list(dict.fromkeys(row.variant or row.candidate for row in rows))
    if not name:
        if not data.winner:
            cure = f"To export one all the same, name it with --variant: {', '.join(names)}."
            raise InputError(f"{path} recommends nothing. {data.decision.reason} {cure}")
        return data.winner
    if not (named := [row for row in rows if name in (row.candidate, row.variant)]):
        raise InputError(f"--variant: the run has no variant '{name}'. {suggest(name, names)}")
    return min(
        named,
        key=lambda row: (row is not data.winner, not row.machine, row.verdict != "pass", row.usd_per_month),
    )


def plan_for(
    run: Run,
    name: str | None,
    prompt: str | None,
    context: int | None,
    include: list[Path],
    say: Say,
    trust: bool,
) -> Plan:
    refuse_services(study := stored_study(run), run)
    data = ReportData(study, run)
    row = _candidate(data, name)
    plan = Plan(data, row, next((each for each in data.study.variants if each.name == row.variant), None))
    variant = plan.variant
    local = variant and not variant.remote and not is_hosted(row)
    if not local and (flag := "--prompt" if prompt else "--context" if context is not None else ""):
        raise InputError(f"{flag}: evalkit does not serve {row.candidate}, so it cannot set that.")
    if include and not (variant and variant.python):
        raise InputError(f"--include: {row.candidate} is not a function, so its files are known.")
    if local:
        _served_here(plan, prompt, context, include, say, trust)
    elif variant and variant.launch:
        _launched(plan, variant, say, trust)
    _read_prompts(plan)
    return plan


def _served_here(
    plan: Plan, prompt: str | None, context: int | None, include: list[Path], say: Say, trust: bool
) -> None:
    run, row = plan.data.run, plan.row
    name = f"{row.variant}@{row.machine}" if row.machine else row.variant
    (chosen,) = choose(run, [name], say, trust=trust, prompt=prompt, served_here=False)
    engine = next(
        each
        for each in run.records("engines").to_dict("records")
        if (each["variant"], each["machine"]) == (chosen.name, chosen.machine)
    )
    room = plan.room = room_for(run, engine, row.candidate, context)
    chosen = (
        chosen.with_context(room.context) if context is not None or room.context != room.measured else chosen
    )
    if context and room.needed_bytes > room.available_bytes:
        raise InputError(
            f"--context: {context:,} tokens in each slot do not fit in the memory of {row.offer}."
        )
    build, plan.files = model_files(run, chosen, include)
    plan.chosen, plan.applied = replace(chosen, build=build), prompt
    plan.engine = engine | {"context": chosen.engine.context}
    # llama-server adds no prompt, and would leave out these steps of an embedding model.
    if not (prompt or (build.encoder and (build.encoder.dense or build.encoder.lower_case))):
        with contextlib.suppress(InputError):
            plan.command = build.runtime.server_command(chosen.name, BuildEntry(**build.dump()), plan.engine)
    if not row.machine:
        plan.cautions.append(
            f"It was never run on {row.offer}: the plan's speed there is {row.evidence}. The commands have the "
            f"settings that were measured on {chosen.machine} ({build.device}), so they may not reach that speed. "
            f"Run the study on {row.offer}, and export that run."
        )


def _launched(plan: Plan, variant: Variant, say: Say, trust: bool) -> None:
    """The user's own command, with a copy of each variant's file that it names."""
    run, words = plan.data.run, variant.launch or []
    if not trust:
        refuse_code(run, [f"the command that starts {variant.name}"])
    for at, (name, entry) in enumerate(run.info.variants.items()):
        marks = [f"{{{name}}}", entry.build.path] if entry.build else []
        if any(mark in word for mark in marks for word in words):
            (chosen,) = choose(run, [name], say, trust=trust, served_here=False)
            build, files = model_files(run, chosen, [], f"{MODEL}-{at}" if plan.files else MODEL)
            plan.files |= files
            words = [
                re.sub("|".join(map(re.escape, marks)), build.path.replace("\\", r"\\"), w) for w in words
            ]
    plan.command = words
    plan.cautions.append(
        "start.sh runs the study's own launch command, at that command's address. Its program, and any file that "
        "is no variant's model, are not in this folder. There is no Compose file, since its image is unknown."
    )


def _read_prompts(plan: Plan) -> None:
    if not (variant := plan.variant):
        return
    run, study = plan.data.run, plan.data.study
    kind = plan.chosen.build.kind if plan.chosen else model_kind(variant.task)
    for spec in (each for each in prompted_sets(study) if takes_prompt(kind, each)):
        try:
            plan.prompts[spec.name] = evaluated_prompt(run, study, variant, spec.name)
        except InputError as error:
            plan.cautions.append(f"The prompt of {spec.name} is not in this folder. {error}")
