"""What the earlier stages left in the run folder about each variant on each machine."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from evalkit.core.findings import Finding
from evalkit.core.stats import UNKNOWN, Interval
from evalkit.inputs.demand import Answers, Demand, stored_demand
from evalkit.models.kinds import model_kind
from evalkit.models.shape import Shape
from evalkit.run import TABLES, Run
from evalkit.run.attempts import stored_attempts
from evalkit.run.findings import StoredFindings
from evalkit.run.manifest import Hardware, ModelEntry
from evalkit.runtimes.runtime import runtime_of
from evalkit.stages.cost.capacity.engines import ContextLimit, Service, TimedSettings
from evalkit.stages.cost.capacity.fitting import fit_server, fit_steps, refused_from
from evalkit.stages.cost.capacity.load_tests import LOAD_TESTS, LoadTestResult, load_tests
from evalkit.stages.cost.capacity.served import Served, corrected, served_by, timings_key
from evalkit.study import Study, Variant

DEFAULT_PRECISION = "q8_0"  # under llama.cpp, where neither a variant nor an offer names one
_REQUEST_COLUMNS = ["scenario", "round", "threads", "status", "input_tokens", "output_tokens", "latency_ms"]


def _empty(columns: list[str]) -> Any:
    return field(default_factory=lambda: pd.DataFrame(columns=columns), repr=False)


@dataclass(frozen=True, eq=False)
class MeasuredBuild:
    """A variant on one machine. Whatever has not been measured is None or empty."""

    variant: Variant
    machine: str
    context: ContextLimit
    shape: Shape | None = None
    size_bytes: int | None = None
    error: Finding | None = None
    service: Service | None = field(default=None, repr=False)
    settings: TimedSettings = field(default_factory=TimedSettings, repr=False)
    hardware: Hardware | None = field(default=None, repr=False)
    speed: pd.DataFrame = _empty(TABLES["speed"].split())  # noqa: RUF009
    requests: pd.DataFrame = _empty(_REQUEST_COLUMNS)  # noqa: RUF009
    uncut_context: ContextLimit | None = None  # the model's own, where `context` leaves out a log's outliers
    skipped: bool = False  # its `error` is only that it did not fit on this machine
    launched: bool = False  # a server that evalkit started on this very machine
    served: tuple[Served, ...] = field(default=(), repr=False)  # `service` has their correction
    timed_service: Service | None = field(default=None, repr=False)  # without it
    published_precision: str = ""  # of a checkpoint that is quantized already

    @property
    def broken(self) -> bool:
        return bool(self.error) and not self.skipped

    @cached_property
    def tests(self) -> dict[str, LoadTestResult]:
        """By scenario."""
        return load_tests(self.requests, self.context, self.variant.remote)

    @property
    def answered(self) -> int:
        """How many requests of those tests were."""
        return sum(len(test.sizes) for test in self.tests.values())

    @cached_property
    def thread_sweep(self) -> tuple[pd.Series, pd.Series]:
        """Tokens a second by the number of threads, for prefill and for decode. Without tokens, requests."""
        swept = self.speed[(self.speed["scenario"] == "thread_sweep") & (self.speed["value"] > 0)]
        prefill, decode = (
            swept[swept["metric"].isin(metrics)].groupby("threads")["value"].mean()
            for metrics in (["prefill_tokens_per_s", "requests_per_s"], ["decode_tokens_per_s"])
        )
        return prefill, decode

    @property
    def natural_answers(self) -> Answers | None:
        """Those of its timed answers that were left to end by themselves."""
        scenarios = ("single", "bulk", *LOAD_TESTS) if self.settings.natural else ("natural",)
        rows = self.requests[self.requests["scenario"].isin(scenarios) & (self.requests["status"] == "ok")]
        if rows.empty:
            return None
        return Answers(rows["output_tokens"].to_numpy(np.int64), rows["input_tokens"].to_numpy(np.int64))

    def demand(self, shared: Demand) -> Demand:
        """The workload as this variant meets it. Reasoning is work and is billed, whatever length was asked for."""
        own, natural = shared.of(self.variant.name), self.natural_answers
        if natural is None:
            return own
        if own.wants("output_tokens") == "prompts":
            scored = own.answers.get(self.variant.name)
            return own if scored and not scored.cut_off else own.with_answers(self.variant.name, natural)
        longer = self.settings.reasons and natural.output_tokens.mean() > own.mean_tokens("output_tokens")
        return (
            own.with_answers(self.variant.name, natural) if longer and not own.study.workload.lengths else own
        )

    @property
    def weights_bytes(self) -> int | None:
        if not self.size_bytes and self.shape and self.variant.precision:
            return runtime_of(self.variant).weights_bytes(self.shape, self.variant.precision)
        return self.size_bytes

    @property
    def on_gpu(self) -> bool:
        return (self.settings.device or self.variant.device) in ("cuda", "metal")

    @property
    def cores(self) -> int:
        return self.hardware.cores if self.hardware else 1

    @property
    def threads(self) -> tuple[int, int]:
        """For prefill and for decode; 0 where they are unknown."""
        return self.settings.prefill_threads or self.settings.threads, self.settings.threads

    @property
    def tested_rps(self) -> float:
        """The highest rate at which a load test got an answer; NaN without one."""
        tests = self.requests[self.requests["scenario"].isin(LOAD_TESTS) & (self.requests["status"] == "ok")]
        return float(tests["offered_rps"].max()) if len(tests) else np.nan

    @property
    def drilled(self) -> bool:
        return bool((self.speed["scenario"] == "failover").any())

    def figure(self, scenario: str, metric: str) -> Interval:
        rows = self.speed[(self.speed["scenario"] == scenario) & (self.speed["metric"] == metric)]
        return Interval(*map(float, rows.iloc[0][["value", "low", "high"]])) if len(rows) else UNKNOWN


def context_of(study: Study, variant: Variant, shape: Shape | None) -> ContextLimit:
    limits = [study.speed.context, shape.context if shape else None, ContextLimit().tokens]
    kind = shape.kind if shape else model_kind(variant.task)
    return ContextLimit(min(filter(None, limits)), kind.decodes)


def cut_context(
    variant: Variant, context: ContextLimit, limit: int | None, timed_tokens: int = 0
) -> ContextLimit:
    """Only a generator that evalkit serves has slots to size, and they may have been timed with more room."""
    if limit is None or variant.remote or not context.generates:
        return context
    return context._replace(tokens=min(context.tokens, max(limit, timed_tokens)))


def unbuilt(
    study: Study, variant: Variant, shape: Shape | None, size_bytes: int | None, limit: int | None
) -> MeasuredBuild:
    """On no machine. A config that lacks a dimension says nothing of size or speed."""
    if variant.remote or not (shape and shape.parameters > 0 and shape.layers > 0 and shape.context > 0):
        shape = None
    uncut = context_of(study, variant, shape)
    context = cut_context(variant, uncut, limit)
    return MeasuredBuild(
        variant, "", context, shape, size_bytes, uncut_context=None if context == uncut else uncut
    )


def on_llama_cpp(precision: str, model: str | None) -> Variant:
    return Variant.model_validate({"precision": precision, "runtime": "llama.cpp"}).model_copy(
        update={"model": model}
    )


def _of_configs(study: Study, run: Run) -> list[MeasuredBuild]:
    """Those of `evalkit estimate`."""
    limit, builds = stored_demand(study, run, True).outlier_limit, []
    for variant in study.variants or ([on_llama_cpp(DEFAULT_PRECISION, study.model)] if study.model else []):
        model = run.info.models.get(variant.model or study.model or "") or ModelEntry()
        shape = Shape(**model.shape) if model.shape else None
        size_bytes = model.size_bytes if variant.precision in (None, model.precision) else None
        build = unbuilt(study, variant, shape, size_bytes, limit)
        builds.append(replace(build, published_precision=model.precision))
    return builds


def generates(builds: list[MeasuredBuild]) -> bool:
    """Whether requests have answers. A variant whose model could not be read has no say."""
    known = [build for build in builds if build.shape or build.settings.task or build.variant.remote]
    return not known or any(build.context.generates for build in known)


def _rows(table: pd.DataFrame, variant: str, machine: str) -> pd.DataFrame:
    return table[(table["variant"] == variant) & (table["machine"] == machine)] if len(table) else table


def _cells(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Each row without its empty cells."""
    return [{key: cell for key, cell in row.items() if pd.notna(cell)} for row in table.to_dict("records")]


def read_builds(study: Study, run: Run) -> list[MeasuredBuild]:
    """Each variant on each machine, with a model of its speed fitted to the timed steps."""
    if run.info.estimated:
        return _of_configs(study, run)
    info, findings, variants, speed = run.info, StoredFindings(run), run.table("variants"), run.table("speed")
    engines, steps, requests = map(run.records, ("engines", "steps", "requests"))
    requests = requests if len(requests) else pd.DataFrame(columns=_REQUEST_COLUMNS)
    limit = stored_demand(study, run, True).outlier_limit if study.workload.log and study.variants else None
    attempts, served_requests, builds = stored_attempts(run), run.records("served_requests"), []
    for variant in study.variants:
        for row in _cells(variants[variants["variant"] == variant.name]) or [{"machine": study.machine.name}]:
            key, status = (variant.name, row["machine"]), row.get("status", "ok")
            model = info.models.get(row.get("model", ""))
            shape = Shape(**model.shape) if model and model.shape and not variant.remote else None
            context, service = context_of(study, variant, shape), None
            timed, figures = _rows(requests, *key), _rows(speed, *key)
            settings = TimedSettings(**next(iter(_cells(_rows(engines, *key))), {}))
            if settings.task:  # in a merged run, the study's `speed.context` is only the first machine's
                context = ContextLimit(
                    settings.max_context or context.tokens, model_kind(settings.task).decodes
                )
            uncut, context = context, cut_context(variant, context, limit, settings.context)
            if variant.remote and status == "ok":
                uncut = context = context._replace(tokens=min(context.tokens, refused_from(timed) - 1))
                service = fit_server(figures, timed, context)
            elif settings.task and status == "ok":
                service = fit_steps(settings, _rows(steps, *key), timed, context, shape)
            served = served_by(attempts, served_requests, *key, timings_key(timed)) if attempts else ()
            build = MeasuredBuild(
                variant,
                row["machine"],
                context,
                shape,
                size_bytes=int(row.get("size_bytes", 0)) or None,
                error=None if status == "ok" else findings.of(row.get("error") or status),
                service=service and corrected(service, served),
                settings=settings,
                hardware=info.hardware.get(row["machine"]),
                speed=figures,
                requests=timed,
                uncut_context=None if context == uncut else uncut,
                skipped=status == "skipped",
                launched=bool(variant.launch) and info.cluster is None,  # there it runs on the driver
                served=served,
                timed_service=service,
            )
            builds.append(build)
    return builds
