"""Refusing a study that could not run, and warning of one that could not answer its question."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from evalkit.core.errors import InputError, StageError
from evalkit.core.units import show_share
from evalkit.inputs.demand import Demand, resolve_demand
from evalkit.inputs.items import ReferenceSet
from evalkit.inputs.labels import match_labels
from evalkit.inputs.logs import RequestLog, read_workload_log
from evalkit.inputs.overlap import shared_passages
from evalkit.inputs.sets import load_set, read_corpus
from evalkit.runtimes.runtime import runtime_of
from evalkit.stages.cost.pricing import pricing_of
from evalkit.stages.cost.pricing.listings import resolve_offers
from evalkit.stages.prepare.lineup import Lineup, main_metric, resolve
from evalkit.stages.quality.gates import size_warning
from evalkit.stages.quality.metrics import check_metrics
from evalkit.stages.quality.texts import Windows, character_spans, token_windows
from evalkit.stages.speed import own_prompts
from evalkit.study import Gate, Study, Variant, build_study
from evalkit.study.sets import EVALUATE_PREFIX

_KINDS_FOR = {
    "generate": ("text", "choice", "generate", "classify"),
    "embed": ("text", "similarity", "retrieval"),
    "classify": ("text", "classify"),
}


@dataclass(frozen=True)
class Checked:
    study: Study  # with every default filled in
    lineup: Lineup
    defaults: list[str]
    sets: list[ReferenceSet]
    windows: dict[str, dict[str, Windows]]  # by text set and variant, where its tokenizer is at hand
    log: RequestLog | None
    demand: Demand  # without the answers, which only the quality stage can give
    advice: list[str]  # what the results will show for themselves
    caveats: list[str]  # what they will not, so the report has to say it

    @property
    def warnings(self) -> list[str]:
        return [*self.advice, *self.caveats]


def validate(given: Study, measuring: bool = True) -> Checked:
    """Raises InputError. What only a measurement needs, such as an API key, is checked if `measuring`."""
    # The user's own files first, since they need no network.
    own_sets = [load_set(spec, given.seed) for spec in given.sets]
    log = read_workload_log(given.workload)
    lineup = resolve(given)
    study = lineup.study
    sets = own_sets or [load_set(spec, study.seed) for spec in study.sets]
    price_notes = resolve_offers(study).notes
    token_prices(study)
    for variant in study.variants:
        for data in sets:
            _check_set(data, variant, lineup)
        if measuring:
            runtime_of(variant).check(variant, lineup.sources.get(variant.name), study)
    for spec in study.sets if measuring else ():
        _check_metrics(study.metrics_of(spec) if spec.kind == "generate" else [], study)
    windows = {data.spec.name: _windows(data, lineup) for data in sets if _in_windows(data, lineup)}
    defaults = list(lineup.defaults)
    if sets and not study.gates:
        gates = [_default_gate(data, lineup, windows.get(data.spec.name, {})) for data in sets]
        study = build_study({**study.dump(), "gates": [gate.dump() for gate in gates]})
        defaults.append("gates: " + "; ".join(f"{gate.metric} on {gate.set} {gate.rule}" for gate in gates))
    demand = _demand(study, lineup, sets, log)
    advice = [
        *_small_sets(study, sets, windows),
        *_long_requests(lineup, demand),
        *_wide_margins(study),
        *price_notes,
    ]
    return Checked(study, lineup, defaults, sets, windows, log, demand, advice, [*_overlaps(study, sets)])


def token_prices(study: Study) -> dict[str, tuple[float, float]]:
    """By endpoint variant: dollars a million tokens, in and out. The highest, where several offers price one."""
    prices: dict[str, tuple[float, float]] = {}
    for offer in resolve_offers(study).others:
        if offer.variant and (given := pricing_of(offer).usd_per_mtok):
            answers = study.variants and study.variant(offer.variant).task == "generate"
            if answers and None in given:
                raise InputError(
                    f"offers.{offer.name}: give both 'input_price' and 'output_price', even if one is 0. "
                    f"They bound what measuring '{offer.variant}' may spend."
                )
            own = (given[0] or 0.0, given[1] or 0.0)
            known = prices.get(offer.variant, own)
            prices[offer.variant] = max(own[0], known[0]), max(own[1], known[1])
    return prices


def _check_set(data: ReferenceSet, variant: Variant, lineup: Lineup) -> None:
    spec, task, source = data.spec, lineup.kind(variant).name, lineup.sources.get(variant.name)
    if spec.kind not in _KINDS_FOR[task]:
        raise InputError(
            f"sets: '{spec.name}' is a {spec.kind} set, and '{variant.name}' is {lineup.kind(variant).called}. "
            f"It takes sets of these kinds: {', '.join(_KINDS_FOR[task])}."
        )
    if source and source.encoder and spec.kind == "classify":
        match_labels(data, source.encoder.labels)
    if source and _in_windows(data, lineup) and spec.window > source.shape.context:
        raise InputError(
            f"sets: '{spec.name}' has windows of {spec.window} tokens, and {source.name} reads "
            f"{source.shape.context} at most. Lower 'window'."
        )


def _check_metrics(names: list[str], study: Study) -> None:
    for name in names:
        module = name.removeprefix(EVALUATE_PREFIX).partition(":")[0]
        if "/" in module and not Path(module).exists() and not study.trust_remote_code:
            raise InputError(
                f"metrics: {module} runs its owner's code. Read it, then set trust_remote_code: true."
            )
    check_metrics(names)


def _in_windows(data: ReferenceSet, lineup: Lineup) -> bool:
    return data.spec.kind == "text" and lineup.kind(lineup.study.variants[0]).decodes


def _windows(data: ReferenceSet, lineup: Lineup) -> dict[str, Windows]:
    study, found = lineup.study, {}
    if len(lineup.sources) < len(study.variants):
        character_spans(data, study.seed)
    for name, source in lineup.sources.items():
        if source.at_hand:
            tokenizer = lineup.tokenizer(study.variant(name))
            with contextlib.suppress(StageError):  # the stage reports it, for this variant alone
                found[name] = token_windows(data, study.seed, tokenizer)
    return found


def _default_gate(data: ReferenceSet, lineup: Lineup, windows: dict[str, Windows]) -> Gate:
    variants = lineup.study.variants
    metric = main_metric(data.spec, lineup.kind(variants[0]).name, data.labelled)
    if metric != "perplexity":
        return Gate(set=data.spec.name, metric=metric, within=0.02)
    vocabularies = {source.shape.vocabulary for source in lineup.sources.values()}
    cuts = {each.tokens.tobytes() for each in windows.values()}
    one_tokenizer = len(lineup.sources) == len(variants) and len(vocabularies) == 1 and len(cuts) <= 1
    return Gate(set=data.spec.name, metric=metric if one_tokenizer else "bits_per_byte", within="2%")


def item_count(data: ReferenceSet, seed: int, windows: dict[str, Windows] | None) -> int:
    """Of a text that a language model reads, its windows: by length alone where no tokenizer is at hand."""
    if windows is None:
        return len(data.items)
    return len(next(iter(windows.values())).numbers if windows else character_spans(data, seed))


def _small_sets(
    study: Study, sets: list[ReferenceSet], windows: dict[str, dict[str, Windows]]
) -> Iterator[str]:
    counts = {data.spec.name: item_count(data, study.seed, windows.get(data.spec.name)) for data in sets}
    for gate in study.gates if len(study.variants) > 1 else ():
        if warning := size_warning(gate, counts[gate.set], windows=gate.set in windows):
            yield warning


def _wide_margins(study: Study) -> Iterator[str]:
    for gate in study.gates:
        if (
            isinstance(gate.within, float)
            and gate.within >= 1
            and not gate.metric.startswith(EVALUATE_PREFIX)
        ):
            yield (
                f"The gate on {gate.set} lets {gate.metric} rise by {gate.within:g} in its own unit. "
                f"For {gate.within:g}% of the reference's, write within: {gate.within:g}%."
            )


def _overlaps(study: Study, sets: list[ReferenceSet]) -> Iterator[str]:
    for location in dict.fromkeys(variant.calibration for variant in study.variants if variant.calibration):
        text = read_corpus(location)
        for data in sets:
            if shared_passages(text, data):
                yield (
                    f"The calibration text {Path(location).name} overlaps the set '{data.spec.name}', which "
                    "flatters the variants calibrated on it. Calibrate on unrelated text."
                )


def _long_requests(lineup: Lineup, demand: Demand) -> Iterator[str]:
    study, tokens = lineup.study, demand.sizes.sum(axis=1)
    for source in {source.name: source for source in lineup.sources.values()}.values():
        context = min(source.shape.context, study.speed.context or source.shape.context)
        if not source.encoder and (share := float((tokens > context).mean())) > study.slo.error_rate:
            many = "Every request exceeds" if share == 1 else f"{show_share(share)} of requests exceed"
            yield (
                f"{many} the context of {source.name}, {context:,} {source.shape.kind.unit}s, and will be "
                f"rejected. slo.error_rate allows {show_share(study.slo.error_rate)}."
            )


def _demand(study: Study, lineup: Lineup, sets: list[ReferenceSet], log: RequestLog | None) -> Demand:
    generates, counted = all(lineup.kind(variant).decodes for variant in study.variants), None
    if data := next((data for data in sets if data.spec.name == study.workload.prompts), None):
        texts, source = (
            own_prompts.texts_of(data, study, generates),
            next(iter(lineup.sources.values()), None),
        )
        counted = own_prompts.count(texts, None)
        if source and source.at_hand:
            with contextlib.suppress(StageError):  # the stages report it, for that variant alone
                counted = own_prompts.count(
                    texts, lineup.tokenizer(study.variant(next(iter(lineup.sources))))
                )
    return resolve_demand(study, generates=generates, log=log, counted=counted)
