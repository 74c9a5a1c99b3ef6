"""Refusing a study that could not run, and warning of one that could not answer its question."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

from evalkit.core.errors import InputError, StageError
from evalkit.core.findings import as_finding
from evalkit.core.units import show_share
from evalkit.inputs.demand import Demand, resolve_demand
from evalkit.inputs.logs import RequestLog, read_workload_log
from evalkit.inputs.sets import ReferenceSet, load_set, read_corpus, shared_passages
from evalkit.inputs.wording import LOG_DOUBTS
from evalkit.run.manifest import TokenPrices
from evalkit.runtimes.protocols import Prompt
from evalkit.runtimes.runtime import runtime_of
from evalkit.stages.cost.pricing import pricing_of
from evalkit.stages.cost.pricing.listings import resolve_offers
from evalkit.stages.cost.pricing.per_token import highest_prices
from evalkit.stages.prepare.defaults import resolve
from evalkit.stages.prepare.resolved import ResolvedStudy
from evalkit.stages.quality.sample_size import size_warning
from evalkit.stages.speed import own_prompts
from evalkit.study import Gate, Offer, Study, Variant, build_study
from evalkit.study.sets import TASKS, metric_of, task_of
from evalkit.tasks.metric import Metric
from evalkit.tasks.task import ModelInfo, SetPreview
from evalkit.workflows.check import split
from evalkit.workflows.check.prompting import check_prompting, unmeasured_thinking


@dataclass(frozen=True)
class Checked:
    study: Study  # with every default filled in
    resolved: ResolvedStudy
    defaults: list[str]
    sets: list[ReferenceSet]
    previews: dict[str, SetPreview]  # by set
    log: RequestLog | None
    demand: Demand  # without the answers, which only the quality stage can give
    advice: list[str]  # what the results will show for themselves
    caveats: list[str]  # what they will not, so the report has to say it

    @property
    def warnings(self) -> list[str]:
        return [*self.advice, *self.caveats]


def validate(given: Study, measuring: bool = True) -> Checked:
    """Raises InputError. What only a measurement needs, such as an API key, is checked if `measuring`."""
    if given.services:
        raise InputError(
            "services: a notebook works on one model. Use evalkit run, and open a service's own folder."
        )
    # The user's own files first, since they need no network.
    own_sets = [load_set(spec, given.seed) for spec in given.sets]
    log = read_workload_log(given.workload)
    resolved = resolve(given)
    study = resolved.study
    loaded = {
        data.spec.name: data for data in own_sets if data.spec in study.sets
    }  # else a default changed it
    sets = [loaded.get(spec.name) or load_set(spec, study.seed) for spec in study.sets]
    price_notes = resolve_offers(study).notes
    token_prices(study)
    models = {variant.name: _model_info(variant, resolved) for variant in study.variants}
    for variant in study.variants:
        for data in sets:
            _check_set(data, variant.name, models[variant.name])
        check_prompting(variant, models[variant.name].kind, sets)
        if measuring:
            runtime_of(variant).require_installed(f"variants: '{variant.name}'")
            runtime_of(variant).check(variant, resolved.sources.get(variant.name), study)
    for spec in study.sets if measuring else ():
        spec.task.check_metrics(study.metrics_of(spec), study.trust_remote_code)
    for data in sets if measuring else ():
        data.spec.task.check_functions(data)
    previews = {data.spec.name: data.spec.task.preview(data, list(models.values())) for data in sets}
    defaults = list(resolved.defaults)
    if sets and not study.gates:
        gates = [_default_gate(name, preview.metric) for name, preview in previews.items()]
        study = build_study({**study.dump(), "gates": [gate.dump() for gate in gates]})
        defaults.append("gates: " + "; ".join(f"{gate.metric} on {gate.set} {gate.rule}" for gate in gates))
    unsplit = ""
    if study.search and (held := _held_out_for_search(given, study, sets, previews)):
        specs = [
            spec.dump() | ({"hold_out": held[spec.name]} if spec.name in held else {}) for spec in study.sets
        ]
        study = build_study({**study.dump(), "sets": specs})
        resolved, sets = replace(resolved, study=study), [load_set(spec, study.seed) for spec in study.sets]
        previews = {data.spec.name: data.spec.task.preview(data, list(models.values())) for data in sets}
        defaults = [text for text in defaults if ".hold_out:" not in text]
        defaults += [f"sets.{name}.hold_out: {count}, to search on" for name, count in held.items()]
    if study.search:
        gated = (data for data in sets if any(gate.set == data.spec.name for gate in study.gates))
        unsplit = next((d.spec.name for d in gated if not split.is_split(d, previews[d.spec.name].unit)), "")
    demand = _demand(study, resolved, sets, log)
    advice = [
        *_small_sets(study, previews),
        *_long_requests(resolved, demand),
        *_wide_margins(study),
        *price_notes,
    ]
    caveats = [*_overlaps(study, sets), *_unused_price(study), *unmeasured_thinking(study)]
    caveats += [note for note in (log.notes if log else ()) if as_finding(note).code in LOG_DOUBTS]
    caveats += [split.too_small_to_split(unsplit)] if unsplit else []
    return Checked(study, resolved, defaults, sets, previews, log, demand, advice, caveats)


def _held_out_for_search(
    given: Study, study: Study, sets: list[ReferenceSet], previews: dict[str, SetPreview]
) -> dict[str, int]:
    """By gated set, where the study does not say. Unless all can spare some, none gives up any."""
    if all(variant.remote for variant in study.variants):
        raise InputError(
            "search: it tries the models that evalkit loads, and this study has none. Give a 'model'."
        )
    stated = {spec.name for spec in given.sets if "hold_out" in spec.model_fields_set}
    names = {gate.set for gate in study.gates} - stated
    counts = {
        data.spec.name: split.to_hold_out(study, data, previews[data.spec.name])
        for data in sets
        if data.spec.name in names
    }
    return counts if all(counts.values()) else {}


def _unused_price(study: Study) -> Iterator[str]:
    remote = [variant.name for variant in study.variants if variant.remote and not variant.launch]
    unpriced = [name for name in remote if all(offer.variant != name for offer in study.offers)]
    if study.machine.price and unpriced and len(remote) == len(study.variants):
        yield (
            "machine.price prices nothing, since an endpoint may run anywhere. Give the price in an offer, as in "
            f"{{name: my-server, variant: {unpriced[0]}, price: {study.machine.price}}}."
        )


def token_prices(study: Study) -> dict[str, TokenPrices]:
    """By endpoint variant. The highest, where several offers price one."""
    offers: dict[str, list[Offer]] = {}
    for offer in resolve_offers(study).others:
        if offer.variant and (given := pricing_of(offer).usd_per_mtok):
            answers = study.variants and study.variant(offer.variant).task == "generate"
            if answers and None in given:
                raise InputError(
                    f"offers.{offer.name}: give both 'input_price' and 'output_price', even if one is 0. "
                    f"They bound what measuring '{offer.variant}' may spend."
                )
            offers.setdefault(offer.variant, []).append(offer)
    return {variant: highest_prices(own) for variant, own in offers.items()}


def _model_info(variant: Variant, resolved: ResolvedStudy) -> ModelInfo:
    kind, source = resolved.kind(variant), resolved.sources.get(variant.name)
    if source is None:
        return ModelInfo(kind, in_process=False)
    return ModelInfo(
        kind,
        original=source.name,
        classes=source.encoder.labels if source.encoder and kind.classifies else None,
        features=source.encoder.features if source.encoder else (),
        context=source.shape.context,
        vocabulary=source.shape.vocabulary,
        encoder_decoder=bool(source.shape.encoder_layers),
        tokenizer=partial(resolved.tokenizer, variant) if source.at_hand else None,
    )


def _check_set(data: ReferenceSet, variant: str, model: ModelInfo) -> None:
    spec = data.spec
    if model.kind not in spec.task.needs:
        suited = [kind for kind in TASKS if model.kind in task_of(kind).needs]
        raise InputError(
            f"sets: '{spec.name}' is a {spec.kind} set, and '{variant}' is {model.kind.called}. "
            f"It takes sets of these kinds: {', '.join(suited)}."
        )
    spec.task.check(data, model)


def _default_gate(name: str, metric: Metric) -> Gate:
    return Gate(set=name, metric=metric.name, within="2%" if metric.relative else 0.02)


def _small_sets(study: Study, previews: dict[str, SetPreview]) -> Iterator[str]:
    for gate in study.gates if len(study.variants) > 1 else ():
        if warning := size_warning(gate, previews[gate.set].size, previews[gate.set].unit):
            yield warning


def _wide_margins(study: Study) -> Iterator[str]:
    for gate in study.gates:
        if isinstance(gate.within, float) and gate.within >= 1 and not metric_of(gate.metric).outside:
            yield (
                f"The gate on {gate.set} lets {gate.metric} rise by {gate.within:g} in its own unit. "
                f"For {gate.within:g}% of the reference's, write within: {gate.within:g}%."
            )


def _refuse_scored_items(location: str, sets: list[ReferenceSet]) -> None:
    spec = sets[0].spec.model_copy(update={"path": location, "limit": None, "hold_out": 0})
    used = {item.content for item in load_set(spec, 0).items}
    for data in sets:
        if shared := sum(item.content in used for item in data.items):
            raise InputError(
                f"calibration: {location} holds {shared:,} of the items that '{data.spec.name}' scores, which would "
                "flatter the variant. Give other items, or remove 'calibration' so that some are held out."
            )


def _overlaps(study: Study, sets: list[ReferenceSet]) -> Iterator[str]:
    for location in dict.fromkeys(filter(None, (variant.calibration_file for variant in study.variants))):
        if sets[0].spec.task.needs[0].own_requests:
            _refuse_scored_items(location, sets)
            continue
        text = read_corpus(location)
        for data in sets:
            if shared_passages(text, data):
                yield (
                    f"The calibration text {Path(location).name} overlaps the set '{data.spec.name}', which "
                    "flatters the variants calibrated on it. Calibrate on unrelated text."
                )


def _long_requests(resolved: ResolvedStudy, demand: Demand) -> Iterator[str]:
    study, mix = resolved.study, demand.mix
    for source in {source.name: source for source in resolved.sources.values()}.values():
        context = min(source.shape.context, study.speed.context or source.shape.context)
        if not source.encoder and (share := mix.mean(mix.tokens > context)) > study.slo.error_rate:
            many = "Every request exceeds" if share == 1 else f"{show_share(share)} of requests exceed"
            yield (
                f"{many} the context of {source.name}, {context:,} {source.shape.kind.unit}s, and will be "
                f"rejected. slo.error_rate allows {show_share(study.slo.error_rate)}."
            )


def _demand(
    study: Study, resolved: ResolvedStudy, sets: list[ReferenceSet], log: RequestLog | None
) -> Demand:
    kinds = [resolved.kind(variant) for variant in study.variants]
    generates, counted = not kinds or any(kind.decodes for kind in kinds), None

    def count(variant: Variant | None, texts: list[Prompt]) -> pd.DataFrame:
        """A server's tokenizer is not at hand, so the first model's stands in."""
        able = [name for name, source in resolved.sources.items() if source.shape.kind.counts_tokens]
        name = variant.name if variant and variant.name in able else next(iter(able), None)
        if name and resolved.sources[name].at_hand:
            with contextlib.suppress(StageError):  # the stages report it, for that variant alone
                return own_prompts.count(texts, resolved.tokenizer(study.variant(name)), generates)
        return own_prompts.count(texts, None)

    if data := next((data for data in sets if data.spec.name == study.workload.prompts), None):
        first = study.variants[0]
        counted = count(
            None, own_prompts.texts_of(data, study, resolved.kind(first), resolved.prefixes(first))
        )
    prompted = own_prompts.differences(study, sets, count, resolved.prefixes)
    return resolve_demand(study, generates=generates, log=log, counted=counted, prompted=prompted)
