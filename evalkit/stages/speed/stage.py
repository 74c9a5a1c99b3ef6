"""The steps of the speed stage."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from evalkit.core import host
from evalkit.core.errors import StageError
from evalkit.core.files import digest
from evalkit.core.progress import Report, progress
from evalkit.core.units import show_bytes
from evalkit.inputs.demand import Demand, stored_demand
from evalkit.inputs.items import ReferenceSet
from evalkit.models.defaults import room_bytes
from evalkit.models.memory import MemoryEstimate, estimate_memory
from evalkit.models.shape import Shape
from evalkit.run import Note, Run, failures
from evalkit.runtimes import worker
from evalkit.runtimes.build import Build
from evalkit.runtimes.protocols import Prompt
from evalkit.runtimes.targets import Remote, Target, ready_variants, running, target_of, twin_of
from evalkit.stages.speed import caveats, checkpoints, own_prompts, servers, tables, telemetry
from evalkit.stages.speed.measurement import MOST_ROUNDS, Ending, Measurement, Plan, Result
from evalkit.stages.speed.planning import max_context, plan_for
from evalkit.study import Study, Variant


@dataclass
class _Entrant:
    variant: Variant
    target: Target
    plan: Plan
    memory: MemoryEstimate | None
    file: Path
    measurement: Measurement


class Benchmark:
    """Take the steps in order: `plan`, `measure`, `summarize`."""

    def __init__(self, study: Study, run: Run, prompts: ReferenceSet | None = None) -> None:
        """`prompts` is the set that `own_prompts.set_for` names."""
        self.study, self.run, self._prompts = study, run, prompts
        self._entrants: list[_Entrant] = []
        self._demand: Demand | None = None  # until it is planned

    def plan(self) -> pd.DataFrame:
        """Each variant's engine settings and memory estimate. One that will not fit is skipped."""
        study, run = self.study, self.run
        targets = [(variant, target_of(variant, run)) for variant in ready_variants(study, run, "speed")]
        generates = all(target.task == "generate" for _, target in targets)
        texts = own_prompts.texts_of(self._prompts, study, generates) if self._prompts else []
        counted = self._counted(texts, [target for _, target in targets])
        demand = stored_demand(study, run, generates, counted)
        self._entrants, self._demand, rows = [], demand, []
        for variant, target in targets:
            own = texts if study.workload.prompts or variant.endpoint else []
            plan = plan_for(study, target, demand.of(variant.name), own, counted)
            memory = self._estimate(variant, target, plan) if isinstance(target, Build) else None
            parts = memory._asdict() if memory else {}
            rows.append(
                {"variant": variant.name, "slots": plan.engine.slots, "context": plan.engine.context, **parts}
            )
            if (
                memory
                and memory.total_bytes > (room := room_bytes(variant.device))
                and not variant.gpu_layers
            ):
                sizes = ", ".join(
                    f"{name[:-6].replace('_', ' ')} {show_bytes(size)}"
                    for name, size in list(parts.items())[:3]
                )
                why = (
                    f"It needs {show_bytes(memory.total_bytes)} ({sizes}), and {show_bytes(room)} is usable."
                )
                failures.give_up(
                    run, variant.name, "speed", f"{why} Lower speed.context or speed.slots.", "skipped"
                )
                continue
            # Rates and targets are left out, since most rounds hold under others: see Measurement.resumed.
            requests = plan.profile.key, plan.engine, plan.natural
            limits = plan.metered, variant.timeout_s, variant.max_spend_usd  # they decide which requests fail
            key = digest(
                variant.name, target.key, study.speed.dump(), requests, limits, host.timing_hardware()
            )
            file = run.work / "speed" / f"{key}.json"
            measurement = checkpoints.resume(file, plan, study.speed.budget_s)
            self._entrants.append(_Entrant(variant, target, plan, memory, file, measurement))
        return pd.DataFrame(rows)

    def measure(self) -> pd.DataFrame:
        """Each variant's first round, then each one's second, so that a slow spell is shared among them."""
        if not self._demand:
            self.plan()
        budget_s = self.study.speed.budget_s
        with host.cpu_turn(alone=True), progress("Timing") as report:
            for index in range(MOST_ROUNDS):
                for entrant in list(self._entrants):
                    if not entrant.measurement.done and entrant.measurement.course.round == index:
                        self._take_turn(entrant, report)
        return pd.DataFrame(
            {
                "variant": entrant.variant.name,
                "rounds": entrant.measurement.course.rounds,
                "seconds": budget_s - entrant.measurement.course.left_s,
                "requests": sum(len(result.trial.timings) for result in entrant.measurement.results),
            }
            for entrant in self._entrants
        )

    def summarize(self) -> pd.DataFrame:
        """Write speed.csv, and the records of every request and step."""
        if not self._demand or not all(entrant.measurement.done for entrant in self._entrants):
            self.measure()
        machine, run = self.study.machine.name, self.run
        found: dict[str, list[dict[str, Any]]] = {"speed": [], "requests": [], "steps": [], "engines": []}
        notes: list[Note] = []
        for entrant in self._entrants:
            variant, measurement = entrant.variant, entrant.measurement
            own = {
                "speed": tables.speed_rows(self.study, measurement) + self._http_overhead(entrant, notes),
                "engines": [self._engine(entrant)],
                **tables.records(measurement),
            }
            for name, rows in own.items():
                found[name] += [{"variant": variant.name, "machine": machine, **row} for row in rows]
            notes += caveats.on_variant(
                variant.name, variant.runtime, measurement.results, measurement.endings
            )
        for name in ("requests", "steps", "engines"):
            run.write_records(name, pd.DataFrame(found[name]))
        if self._demand and self._demand.origins["input_tokens"] == "prompts":
            billed = {name for name, own in self._demand.answers.items() if own.input_tokens is not None}
            measurements = [] if billed else [entrant.measurement for entrant in self._entrants]
            run.write_records("lengths", tables.prompt_lengths(self._demand.counted, measurements))
        run.write_table("speed", pd.DataFrame(found["speed"]))
        for entrant in self._entrants:
            failures.succeed(run, entrant.variant.name, "speed")
        table = run.table("speed")
        run.set_notes("speed", [*notes, *caveats.ties(table)])
        return table

    def overview(self) -> pd.DataFrame:
        """The main figures of speed.csv, a column for each variant."""
        table = self.run.table("speed")
        main = table["scenario"].isin(["single", "expected", "peak", "bulk", "cold_start"])
        return table[main].pivot_table("value", ["scenario", "metric"], "variant", sort=False)

    def _estimate(self, variant: Variant, build: Build, plan: Plan) -> MemoryEstimate:
        sizes = self.run.table("variants").set_index("variant")["size_bytes"]
        return estimate_memory(
            Shape(**self.run.manifest["models"][variant.model]["shape"]),
            runtime=build.runtime,
            precision=build.precision,
            context=_memory_context(build, plan),
            slots=plan.engine.slots,
            kv_cache=build.kv_cache,
            weights_bytes=int(sizes[variant.name]),
        )

    def _counted(self, texts: list[Prompt], targets: list[Target]) -> pd.DataFrame:
        """As they were counted when the study was checked, unless no tokenizer was at hand then."""
        stored = self.run.records("prompts") if self.study.workload.prompts else pd.DataFrame()
        if len(stored) == len(texts) > 0 and stored["counted_by"].iloc[0] == "tokenizer":
            return stored
        build = next((target for target in targets if isinstance(target, Build)), None)
        tokenizer = (
            own_prompts.Tokenizer(Path(build.path), build.key, build.trust_remote_code) if build else None
        )
        return own_prompts.count(texts, tokenizer)

    def _take_turn(self, entrant: _Entrant, report: Report) -> None:
        measurement, target, results = entrant.measurement, entrant.target, []
        left_s = sum(each.measurement.course.left_s for each in self._entrants if not each.measurement.done)
        whole_s = self.study.speed.budget_s * len(self._entrants)
        try:
            cold = isinstance(target, Build) and telemetry.evict_from_file_cache(Path(target.path))
            started = time.time()
            with running(target, self.run) as server:
                task = {
                    "target": target,
                    "plan": entrant.plan,
                    "course": measurement.course,
                    "spawned_at": started,
                }
                for message in worker.stream(
                    "evalkit.stages.speed.rounds:measure", threads=max(entrant.plan.thread_counts), **task
                ):
                    results.append(message)
                    report(min(1 - (left_s - (time.time() - started)) / whole_s, 0.99))
                ending: Ending = results.pop()
                if server and isinstance(target, Remote):
                    ending = ending._replace(figures=servers.start_figures(server, ending))
                    if self.study.speed.failover and ending.course.round >= ending.course.rounds:
                        ending.figures.update(servers.drill(server, target, entrant.plan, ending.course))
                elif isinstance(target, Remote):
                    ending = ending._replace(figures={})  # a server that was already up has no start to time
            _require_an_answer(results)
        except (StageError, OSError) as error:
            failures.give_up(self.run, entrant.variant.name, "speed", error)
            self._entrants.remove(entrant)
            return
        ending.facts["cold_file_cache"] = cold
        measurement.course = replace(ending.course, left_s=ending.course.left_s - (time.time() - started))
        measurement.rounds.append(results)
        measurement.endings.append(ending._replace(course=measurement.course))
        checkpoints.save(entrant.file, measurement)

    def _engine(self, entrant: _Entrant) -> dict[str, Any]:
        target, variant, engine = entrant.target, entrant.variant, entrant.plan.engine
        row: dict[str, Any] = {"runtime": variant.runtime, "task": target.task, "device": variant.device}
        row |= dict.fromkeys(("policy", *engine._fields, "max_context", "threads"))
        if isinstance(target, Build) and entrant.memory:
            row |= tables.engine_settings(engine, entrant.measurement)
            row["max_context"] = max_context(self.study, target)
            row["memory_context"] = _memory_context(target, entrant.plan)
            row["estimated_memory_bytes"] = entrant.memory.peak_bytes
        row["steal"], row["crowding"] = caveats.time_lost(entrant.measurement.results, variant.runtime)
        course = entrant.measurement.course
        return row | {
            "tested_replicas": course.replicas,
            "natural": course.natural,
            "reasons": course.reasons,
        }

    def _http_overhead(self, entrant: _Entrant, notes: list[Note]) -> list[dict[str, Any]]:
        if not entrant.variant.launch:
            return []
        twin = twin_of(entrant.variant, self.run.manifest["variants"])
        inside = next((other.measurement for other in self._entrants if other.variant.name == twin), None)
        rows = list(servers.http_overhead(entrant.measurement, inside)) if inside else []
        if not rows:
            why = (
                "the two gave answers of different lengths"
                if inside
                else "no variant was timed beside it on the same file"
            )
            notes.append(Note(f"{entrant.variant.name}: what HTTP adds is unknown, since {why}."))
        return rows


def _memory_context(build: Build, plan: Plan) -> int:
    """An encoder sets nothing aside for its context, so its memory follows the workload's longest input."""
    limit = plan.engine.context
    return min(limit, int(plan.profile.population[:, 0].max())) if build.encoder else limit


def _require_an_answer(results: list[Result]) -> None:
    own = (result for result in results if result.scenario not in ("probe", "concurrency_sweep"))
    timings = [timing for result in own for timing in result.trial.timings]
    failed = [timing for timing in timings if timing.status == "failed"]
    if failed and not any(timing.status == "ok" for timing in timings):
        raise StageError(f"Every timed request failed. The last: {failed[-1].error}")
