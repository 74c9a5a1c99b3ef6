"""Filling in what a study leaves open, which takes a look at its models and at this machine."""

from typing import Any

from evalkit.core.errors import InputError
from evalkit.inputs.locations import SUPPORT_TRIAGE
from evalkit.models.kinds import EMBEDDER, FUNCTION, GENERATOR, RERANKER, ModelKind, model_kind
from evalkit.models.source import Source
from evalkit.runtimes.runtime import runtime_of
from evalkit.stages.prepare.own_requests import hold_out, time_on_own_requests, with_fitted_columns
from evalkit.stages.prepare.resolved import ResolvedStudy
from evalkit.stages.prepare.variants import VariantResolver
from evalkit.study import Study, Variant, build_study
from evalkit.study.sets import DEFAULT_SET, TASKS, task_of
from evalkit.study.variants import PREFIX_KEYS

DEFAULT_RATE = "0.1/s"


def resolve(study: Study) -> ResolvedStudy:
    """Everything but the default gates, which depend on what the sets hold."""
    resolver, content = VariantResolver(study), study.dump()
    defaults, sources = resolver.defaults, {}
    if study.model or study.variants:
        variants, content["reference"] = resolver.variants()
        sources = {variant.name: resolver.source(variant) for variant in variants if not variant.remote}
        kind = _job(study, variants, sources)
        sources = with_fitted_columns(sources) if kind.tabular else sources
        served = {"task": (EMBEDDER if kind == EMBEDDER else GENERATOR).name}
        prefixes = {key: content[key] for key in PREFIX_KEYS if key in content}
        if kind != EMBEDDER and (prefixes or any(variant.prefixes for variant in variants)):
            raise InputError(
                f"query_prefix and document_prefix are for an embedding model, and this is {kind.called}. "
                "Remove them. A set's 'template' or 'system' changes a prompt."
            )
        content["variants"] = [prefixes | each.dump() | (served if each.remote else {}) for each in variants]
        if not study.sets:
            chosen, words = _default_set(kind, list(sources.values()))
            content["sets"] = [chosen]
            defaults.append(f"sets: {words}")
            # A baseline is compared on the windows that both runs have scored.
            if "window" in chosen and "early_stop" not in content and not study.baseline:
                content["early_stop"] = True
                defaults.append("early_stop: true, on the built-in text")
        if study.workload.lengths == "none" and kind.counts_tokens:
            raise InputError(
                f"workload.lengths: none is for requests without tokens, and this is {kind.called}."
            )
        if any(source.shape.kind.own_requests for source in sources.values()):
            defaults += time_on_own_requests(content, study, kind)
        unsupplied = (each for each in variants if not (each.remote or each.calibration_file))
        if any(runtime_of(each).calibrates(each, sources[each.name]) for each in unsupplied):
            defaults += hold_out(content)
        if not kind.decodes:
            content["workload"] = {**content.get("workload", {}), "output_tokens": 0}
    defaults += workload_defaults(study, content)
    return ResolvedStudy(build_study(content), sources, defaults)


def workload_defaults(study: Study, content: dict[str, Any]) -> list[str]:
    """In words. `content` gets a rate, if it has no traffic."""
    workload, defaults = study.workload, []
    if not (workload.rate_rps or workload.log or workload.bulk):
        content["workload"] = {**content.get("workload", {}), "rate": DEFAULT_RATE}
        defaults.append(f"workload.rate: {DEFAULT_RATE}")
    return defaults + _plain_defaults(study, content)


def _job(study: Study, variants: list[Variant], sources: dict[str, Source]) -> ModelKind:
    """What the variants all do. A function does whatever the others do."""
    tasks = {source.shape.task for source in sources.values()} | {v.task for v in variants if v.task}
    tasks -= {FUNCTION.name}
    if len(tasks) > 1:
        raise InputError(f"variants: they do different jobs ({', '.join(sorted(tasks))}). Study each apart.")
    if RERANKER.name not in tasks and any(spec.task.needs[0] == EMBEDDER for spec in study.sets):
        return EMBEDDER
    if not tasks and not any(variant.remote for variant in variants):
        return FUNCTION
    return model_kind(next(iter(tasks), None))


def _default_set(kind: ModelKind, sources: list[Source]) -> tuple[dict[str, Any], str]:
    if kind.own_requests:
        suited = " or ".join(name for name in TASKS if kind in task_of(name).needs and name != "text")
        raise InputError(
            f"sets: {kind.called} is scored and timed on your own items. Give a set of kind {suited}."
        )
    if any(source.shape.encoder_layers for source in sources):
        triage = {"name": "triage", "kind": "choice", "path": SUPPORT_TRIAGE}
        return triage, "a few built-in support messages to sort, which may be unlike your task"
    window = min([512, *(source.shape.context for source in sources)])
    size = {"limit": 16, "window": window} if kind.decodes else {"limit": 400}
    return {**DEFAULT_SET, **size}, "English text from Python's documentation, which may be unlike yours"


def _plain_defaults(study: Study, content: dict[str, Any]) -> list[str]:
    workload, given = study.workload, content.get("workload", {})
    counted = workload.log or given.get("prompts")
    candidates = {
        "workload.peak: the same as the rate": "rate" in given and "peak" not in given,
        f"workload.input_tokens: {workload.input_tokens}": "input_tokens" not in given and not counted,
        f"workload.output_tokens: {workload.output_tokens}": "output_tokens" not in given and not counted,
        "slo: none, so latency is not gated": not study.slo.targets_ms,
        f"max_utilization: {study.max_utilization:g}": "max_utilization" not in content,
        f"routing: {study.routing}": "routing" not in content,
    }
    return [text for text, applies in candidates.items() if applies]
