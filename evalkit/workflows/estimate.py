"""A run folder and its report from the models' configs alone."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import pandas as pd

from evalkit.core.errors import InputError
from evalkit.inputs.logs import read_workload_log
from evalkit.inputs.sets import load_set
from evalkit.models.kinds import CLASSIFIER, ModelKind, model_kind
from evalkit.models.source import describe, describe_config, gguf_choices, gguf_named
from evalkit.run import Folder, Run
from evalkit.run.manifest import ModelEntry
from evalkit.stages import cost
from evalkit.stages.prepare.defaults import workload_defaults
from evalkit.stages.speed import own_prompts
from evalkit.study import Overrides, Study, build_study
from evalkit.study.variants import reader_of
from evalkit.workflows import history
from evalkit.workflows.as_run import forget_result
from evalkit.workflows.run_setup import check_folder, holding, store_study
from evalkit.workflows.study_request import StudyLike, StudyRequest, make_request
from evalkit.workflows.trust import refuse_links, seal

if TYPE_CHECKING:
    from evalkit.report import Results

_QUANTIZED_BY = {"fp8": "fp8", "fbgemm_fp8": "fp8", "awq": "int4", "gptq": "int4", "mxfp4": "fp4"}


def estimate(study: StudyLike, out: Folder | None = None, *, overrides: Overrides = None) -> "Results":
    """Price the study's offers with no weights and no measurement. By default `out` is outputs/<study>/estimate."""
    request = make_request(study, overrides)
    run = Run(out or history.home_of(request.study) / "estimate")
    if request.study.services:
        from evalkit.workflows import services

        return services.estimate(request, run)
    return estimate_request(request, run)


def check_estimate_folder(run: Run) -> None:
    check_folder(run)
    if run.info.study and not run.info.estimated:
        raise InputError(f"{run.path} holds a run, which would be lost. Give another folder as --out.")
    refuse_links(run)


def estimate_request(request: StudyRequest, run: Run) -> "Results":
    from evalkit.report import Report, Results

    check_estimate_folder(run)
    given = request.study
    cost.check_offers(given)
    log, content = read_workload_log(given.workload), given.dump()
    models = _models(given, content)
    kind = _kind(models)
    if kind and not kind.decodes:
        content["workload"] = {**content.get("workload", {}), "output_tokens": 0}
    defaults = workload_defaults(given, content)
    study = build_study({key: value for key, value in content.items() if key != "search"})
    counted = _counted_prompts(study, kind)
    with holding(run):
        forget_result(run)
        created = datetime.now(UTC).isoformat(timespec="seconds")
        run.update_manifest(estimated=True, models=models, created=created)
        store_study(run, request, study, log, defaults=defaults)
        run.write_records("prompts", counted)
        seal(run)
        run.withdraw_answer()
        cost.run_stage(study, run)
        Report(study, run).save()
    return Results(run.path)


def _models(study: Study, content: dict[str, Any]) -> dict[str, ModelEntry]:
    """By name. `content` gets the file that each variant takes from a repository of GGUF files."""
    if study.model and not study.variants and reader_of(study.model):
        content["variants"] = [{"model": study.model}]
    elif study.model and not study.variants and gguf_choices(study.model):
        raise InputError(
            f"model: {study.model} holds GGUF files. List the 'variants' to take, such as q4_k_m."
        )
    names = [] if content.get("variants") else [study.model]
    for variant, entry in zip(build_study(content).variants, content.get("variants", ()), strict=True):
        if variant.takes_model:
            model = str(variant.model or study.model)
            files = [] if reader_of(model) else gguf_choices(model)
            entry["model"] = gguf_named(model, files, variant.precision or "", "variants") if files else model
            names.append(entry["model"])
    return {name: _described(name) for name in dict.fromkeys(names) if name}


def _described(model: str) -> ModelEntry:
    if reader := reader_of(model):
        if ".gguf" not in reader.suffixes:
            raise InputError(
                f"model: an estimate needs a config.json or a GGUF file, and {model} is neither."
            )
        header, shape = (source := describe(model)).header, source.shape
        assert header
        return ModelEntry(shape=asdict(shape), precision=header.precision, size_bytes=header.weights_bytes)
    shape, config = describe_config(model)
    if shape.encoder_layers or (shape.kind == CLASSIFIER and len(config.get("id2label") or "no") < 2):
        what = "an encoder-decoder" if shape.encoder_layers else "a reranker"
        raise InputError(f"model: {model} is {what}, which is not estimated. Measure it with 'evalkit run'.")
    return ModelEntry(shape=asdict(shape), precision=_published_precision(model, config))


def _published_precision(model: str, config: dict[str, Any]) -> str:
    if not (quantized := config.get("quantization_config")):
        return ""
    groups = (quantized.get("config_groups") or {}).values()
    weights = next((group.get("weights") or {} for group in groups), {})
    bits = weights.get("num_bits") or quantized.get("bits") or 4 * quantized.get("load_in_4bit", 0)
    by_bits = {8: "fp8", 4: "fp4" if weights.get("type") == "float" else "int4"}.get(bits)
    if precision := by_bits or _QUANTIZED_BY.get(str(quantized.get("quant_method"))):
        return precision
    raise InputError(f"model: {model} is quantized in a way that is not estimated. Give its original.")


def _kind(models: dict[str, ModelEntry]) -> ModelKind | None:
    if len(tasks := sorted({each.shape["task"] for each in models.values()})) > 1:
        raise InputError(f"variants: they do different jobs ({', '.join(tasks)}). Study each apart.")
    return model_kind(tasks[0]) if tasks else None


def _counted_prompts(study: Study, kind: ModelKind | None) -> pd.DataFrame:
    """By their characters, since a config brings no tokenizer."""
    spec = next((each for each in study.sets if each.name == study.workload.prompts), None)
    if not (spec and kind):
        return pd.DataFrame()
    return own_prompts.count(own_prompts.texts_of(load_set(spec, study.seed), study, kind, {}), None)
