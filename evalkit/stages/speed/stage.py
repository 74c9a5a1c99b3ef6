"""The steps of the speed stage."""

from contextlib import AbstractContextManager, ExitStack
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
from evalkit.inputs.sets import ReferenceSet
from evalkit.models.shape import Shape
from evalkit.run import Note, Run, failures
from evalkit.runtimes import worker
from evalkit.runtimes.neighbours import neighbours
from evalkit.runtimes.protocols import Prompt
from evalkit.runtimes.runtime import Build, MemoryEstimate, room_bytes
from evalkit.runtimes.targets import (
    Remote,
    Target,
    prefixes_of,
    ready_variants,
    running,
    target_of,
    tokenizer_of,
    twin_of,
)
from evalkit.stages.speed import budgets, caveats, own_prompts, servers, tables, telemetry
from evalkit.stages.speed.measurement import Ending, Measurement, Plan, Result, RoundState
from evalkit.stages.speed.planning import max_context, plan_for, steps_only
from evalkit.stages.steps import Stage, step
from evalkit.study import Study, Variant


@dataclass
class _TimedVariant:
    variant: Variant
    target: Target
    plan: Plan
    memory: MemoryEstimate | None
    file: Path
    measurement: Measurement
    budget_s: float


class Benchmark(Stage):
    """Take the steps in order: `plan`, `measure`, `summarize`."""

    kept = "The rounds that were finished are kept"

    def __init__(
        self, study: Study, run: Run, prompts: ReferenceSet | None = None, *, quick: bool = False
    ) -> None:
        """`prompts` is the set that `own_prompts.set_for` names. `quick` times only what the simulator needs."""
        super().__init__(study, run)
        self._prompts, self._quick = prompts, quick
        self._timed: list[_TimedVariant] = []
        self._demand: Demand | None = None  # until it is planned

    @step
    def plan(self) -> pd.DataFrame:
        """Each variant's engine settings and memory estimate. One that will not fit is skipped."""
        study, run = self.study, self.run
        targets = [(variant, target_of(variant, run)) for variant in ready_variants(study, run, "speed")]
        generates = not targets or any(target.kind.decodes for _, target in targets)
        texts = self._texts(targets[0][1]) if targets else []
        counted = self._counted(texts, targets)
        demand = stored_demand(study, run, generates, counted)
        self._timed, self._demand, rows = [], None, []
        allotted = budgets.allot(study, run.table("gates"), [variant for variant, _ in targets])
        for variant, target in targets:
            own = self._texts(target, variant) if study.workload.prompts or variant.remote else []
            tokens = counted
            if own and own != texts:
                added = round(demand.mean_added(variant.name))
                tokens = counted.assign(input_tokens=(counted["input_tokens"] + added).clip(lower=1))
            plan = plan_for(study, target, demand.of(variant.name), own, tokens, variant)
            plan = steps_only(plan) if self._quick else plan
            memory = self._estimate(variant, target, plan) if isinstance(target, Build) else None
            parts = memory._asdict() if memory else {}
            rows.append(
                {"variant": variant.name, "slots": plan.engine.slots, "context": plan.engine.context, **parts}
            )
            if memory and (why := _too_large(variant, memory) or _too_many(variant)):
                failures.give_up(run, variant.name, "speed", why, "skipped")
                continue
            # Rates and targets are left out, since most rounds hold under others: see Measurement.resumed.
            requests = plan.profile.key, plan.engine, plan.natural
            limits = plan.metered, variant.timeout_s, variant.max_spend_usd  # they decide which requests fail
            settings = study.speed.dump() | variant.model_dump(
                include={"threads", "processes"}, exclude_defaults=True
            )
            key = digest(variant.name, target.key, settings, requests, limits, host.timing_hardware())
            file = run.work / "speed" / f"{key}.json"
            budget = allotted[variant.name]
            measurement = _resume(file, plan, budget)
            self._timed.append(
                _TimedVariant(variant, target, plan, memory, file, measurement, budget.seconds)
            )
        self._demand = demand
        return pd.DataFrame(rows)

    @step
    def measure(self) -> pd.DataFrame:
        """The variants take turns, a short round each, so that a slow spell is shared among them."""
        if not self._demand:
            self.plan()
        with host.cpu_turn(alone=True), progress("Timing") as report:
            while waiting := self._waiting():
                self._take_turn(min(waiting, key=lambda timed: timed.measurement.state.progress), report)
        return pd.DataFrame(
            {
                "variant": timed.variant.name,
                "rounds": timed.measurement.state.rounds,
                "seconds": timed.budget_s - timed.measurement.state.left_s,
                "requests": sum(len(result.trial.timings) for result in timed.measurement.results),
            }
            for timed in self._timed
        )

    @step
    def summarize(self) -> pd.DataFrame:
        """Write speed.csv, and the records of every request and step."""
        if not self._demand or self._waiting():
            self.measure()
        machine, run = self.study.machine.name, self.run
        found: dict[str, list[dict[str, Any]]] = {"speed": [], "requests": [], "steps": [], "engines": []}
        notes: list[Note] = []
        for timed in self._timed:
            variant, measurement = timed.variant, timed.measurement
            own = {
                "speed": tables.speed_rows(
                    self.study, measurement, timed.target.kind.counts_tokens, variant.processes
                )
                + self._http_overhead(timed, notes),
                "engines": [self._engine(timed)],
                **tables.records(measurement),
            }
            for name, rows in own.items():
                found[name] += [{"variant": variant.name, "machine": machine, **row} for row in rows]
            if not measurement.done:
                notes.append(Note(caveats.left_behind(variant.name, str(self._far_ahead_of(timed)))))
            if variant.processes > 1:
                notes.append(Note(caveats.one_of_several(variant.name, variant.processes)))
            notes += caveats.on_variant(
                variant.name, timed.target.runtime, measurement.results, measurement.endings
            )
        for name in ("requests", "steps", "engines"):
            run.write_records(name, pd.DataFrame(found[name]))
        if self._demand and self._demand.origins["input_tokens"] == "prompts":
            billed = {name for name, own in self._demand.answers.items() if own.input_tokens is not None}
            measurements = [] if billed else [timed.measurement for timed in self._timed]
            run.write_records("lengths", tables.prompt_lengths(self._demand.counted, measurements))
        run.write_table("speed", pd.DataFrame(found["speed"]))
        for timed in self._timed:
            failures.succeed(run, timed.variant.name, "speed")
        table = run.table("speed")
        run.set_notes("speed", [*notes, *caveats.ties(table)])
        return table

    @step
    def overview(self) -> pd.DataFrame:
        """The main figures of speed.csv, a column for each variant."""
        table = self.run.table("speed") if self.run.has_measured("speed") else self.summarize()
        main = table["scenario"].isin(["single", "expected", "peak", "bulk", "cold_start"])
        return table[main].pivot_table("value", ["scenario", "metric"], "variant", sort=False)

    def _waiting(self) -> list[_TimedVariant]:
        return [timed for timed in self._timed if not (timed.measurement.done or self._far_ahead_of(timed))]

    def _far_ahead_of(self, own: _TimedVariant) -> str | None:
        """A variant that passes on quality, and that `own` could beat neither in speed nor in memory."""
        if not (budgets.saves_time(self.study) and own.memory):
            return None
        passes = self.run.table("gates").groupby("variant")["verdict"].agg(lambda each: set(each) == {"pass"})
        for rival in (each for each in self._timed if passes.get(each.variant.name)):
            alike = len({(each.variant.device, each.variant.processes) for each in (own, rival)}) == 1
            smaller = rival.memory and rival.memory.total_bytes <= own.memory.total_bytes
            if alike and smaller and budgets.far_ahead(rival.measurement, own.measurement):
                return rival.variant.name
        return None

    def _estimate(self, variant: Variant, build: Build, plan: Plan) -> MemoryEstimate:
        sizes = self.run.table("variants").set_index("variant")["size_bytes"]
        return build.runtime.memory(
            Shape(**self.run.info.models[str(variant.model)].shape).served(variant.prompt_cache),
            precision=build.precision,
            context=_memory_context(build, plan),
            slots=plan.engine.slots,
            kv_cache=build.kv_cache,
            weights_bytes=int(sizes.fillna(0)[variant.name]),
        )

    def _texts(self, target: Target, variant: Variant | None = None) -> list[Prompt]:
        """Without a variant, as the set has them."""
        data = self._prompts.of(variant) if self._prompts and variant else self._prompts
        return own_prompts.texts_of(data, self.study, target.kind, prefixes_of(target)) if data else []

    def _counted(self, texts: list[Prompt], targets: list[tuple[Variant, Target]]) -> pd.DataFrame:
        """As they were counted when the study was checked, unless no tokenizer was at hand then."""
        stored = self.run.records("prompts") if self.study.workload.prompts else pd.DataFrame()
        if len(stored) == len(texts) > 0 and stored["counted_by"].iloc[0] == "tokenizer":
            return stored
        for variant, target in targets:
            if isinstance(target, Build) and target.kind.counts_tokens:
                return own_prompts.count(texts, tokenizer_of(variant, self.run), target.kind.decodes)
        return own_prompts.count(texts, None)

    def _take_turn(self, timed: _TimedVariant, report: Report) -> None:
        measurement, target, results = timed.measurement, timed.target, []
        left_s = sum(each.measurement.state.left_s for each in self._waiting())
        clock = target.runtime.clock
        whole_s = max(sum(each.budget_s for each in self._timed), left_s)
        try:
            with ExitStack() as stack:
                stack.enter_context(_others_at_work(timed))
                cold = isinstance(target, Build) and telemetry.evict_from_file_cache(Path(target.path))
                started = clock.now_s()
                server = stack.enter_context(running(target, self.run))
                task = {
                    "target": target,
                    "plan": timed.plan,
                    "state": measurement.state,
                    "spawned_at": started,
                }
                for message in worker.stream(
                    "evalkit.stages.speed.scenarios:measure", threads=max(timed.plan.thread_counts), **task
                ):
                    results.append(message)
                    report(round(1 - (left_s - (clock.now_s() - started)) / whole_s, 3))
                ending: Ending = results.pop()
                clock.sleep(ending.ended_s - clock.now_s())  # a simulated one has run only in the worker
                if server and isinstance(target, Remote):
                    ending = ending._replace(figures=servers.start_figures(server, ending))
                    if self.study.speed.failover and ending.state.round >= ending.state.rounds:
                        ending.figures.update(servers.drill(server, target, timed.plan, ending.state))
                elif isinstance(target, Remote):
                    ending = ending._replace(figures={})  # a server that was already up has no start to time
            _require_an_answer(results)
        except (StageError, OSError) as error:
            failures.give_up(self.run, timed.variant.name, "speed", error)
            self._timed.remove(timed)
            return
        ending.facts["cold_file_cache"] = cold
        measurement.state = replace(ending.state, left_s=ending.state.left_s - (clock.now_s() - started))
        measurement.rounds.append(results)
        measurement.endings.append(ending._replace(state=measurement.state))
        measurement.save(timed.file)

    def _engine(self, timed: _TimedVariant) -> dict[str, Any]:
        target, plan, sizes = timed.target, timed.plan, {}
        if isinstance(target, Build) and timed.memory:
            sizes = {
                "max_context": max_context(self.study, target),
                "memory_context": _memory_context(target, plan),
                "estimated_memory_bytes": timed.memory.peak_bytes,
            }
        return tables.engine_row(timed.variant, target.kind, plan.engine, timed.measurement, **sizes)

    def _http_overhead(self, timed: _TimedVariant, notes: list[Note]) -> list[dict[str, Any]]:
        if not timed.variant.launch:
            return []
        twin = twin_of(timed.variant, self.run.info.variants)
        inside = next((other.measurement for other in self._timed if other.variant.name == twin), None)
        rows = list(servers.http_overhead(timed.measurement, inside)) if inside else []
        if not rows:
            why = (
                "the two gave answers of different lengths"
                if inside
                else "no variant was timed beside it on the same file"
            )
            notes.append(Note(f"{timed.variant.name}: what HTTP adds is unknown, since {why}."))
        return rows


def _others_at_work(timed: _TimedVariant) -> AbstractContextManager[None]:
    count = timed.variant.processes - 1 if timed.target.runtime.clock.real else 0
    task = {"target": timed.target, "plan": timed.plan, "threads": max(timed.plan.thread_counts)}
    return neighbours(count, "evalkit.stages.speed.scenarios:keep_busy", **task)


def _resume(file: Path, plan: Plan, budget: budgets.Budget) -> Measurement:
    """What is missing or damaged is timed again."""
    try:
        return Measurement.load(file).resumed(plan, *budget)
    except (OSError, ValueError):
        return Measurement(RoundState(budget.seconds, brief=budget.brief))


def _memory_context(build: Build, plan: Plan) -> int:
    """An encoder sets nothing aside for its context, so its memory follows the workload's longest input."""
    limit = plan.engine.context
    return min(limit, int(plan.profile.population[:, 0].max())) if build.encoder else limit


def _too_large(variant: Variant, memory: MemoryEstimate) -> str | None:
    if (
        memory.total_bytes
        <= (room := room_bytes(variant.device, variant.gpus_per_replica) / variant.processes)
        or variant.gpu_layers
    ):
        return None
    weights, kv_cache, workspace = map(show_bytes, memory[:3])
    each = f" for each of its {variant.processes} processes" if variant.processes > 1 else ""
    return (
        f"It needs {show_bytes(memory.total_bytes)} (weights {weights}, kv cache {kv_cache}, workspace {workspace}), "
        f"and {show_bytes(room)} is usable{each}. Lower speed.context or {'its ' if variant.slots else 'speed.'}slots."
    )


def _too_many(variant: Variant) -> str | None:
    if variant.processes <= (cores := host.cores()):
        return None
    return f"Its {variant.processes} processes need a core each, and there are {cores}. Lower 'processes'."


def _require_an_answer(results: list[Result]) -> None:
    own = (result for result in results if result.scenario not in ("probe", "concurrency_sweep"))
    timings = [timing for result in own for timing in result.trial.timings]
    failed = [timing for timing in timings if timing.status == "failed"]
    if failed and not any(timing.status == "ok" for timing in timings):
        raise StageError(f"Every timed request failed. The last: {failed[-1].error}")
