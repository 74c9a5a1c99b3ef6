"""What a study will download, need and send, as plain values."""

import json
import shutil
from dataclasses import asdict, replace
from typing import Any

from evalkit.core import host
from evalkit.core.files import cache_dir
from evalkit.core.units import show_bytes, show_duration
from evalkit.inputs.sets import ReferenceSet
from evalkit.models.shape import Shape
from evalkit.models.source import Source
from evalkit.runtimes.runtime import room_bytes, runtime_of
from evalkit.stages.cost import first_look, priced_traffic
from evalkit.stages.cost.capacity.traffic import build_traffic
from evalkit.stages.prepare.resolved import scoring_bytes
from evalkit.stages.speed import own_prompts
from evalkit.study import Variant
from evalkit.tasks.text import CHARACTERS_PER_TOKEN
from evalkit.workflows.check import forecast
from evalkit.workflows.check.validation import Checked, token_prices

_ASKED = ("messages", "prompt")
_LONG_S = 3600


def describe(checked: Checked) -> dict[str, Any]:
    study, sources, log = checked.study, checked.resolved.sources, checked.log
    shapes = {name: _served_shape(source) for name, source in sources.items()}
    sizes = {
        each.name: runtime_of(each).size_bytes(each, sources[each.name])
        for each in study.variants
        if not each.remote
    }
    look = first_look(study, shapes, checked.demand, sizes)
    candidates = json.loads(look.to_json(orient="records", double_precision=15))
    served = {row["candidate"]: row for row in candidates}
    variants = [
        _variant(each, checked, served.get(f"{each.name}@{study.machine.name}", {}))
        for each in study.variants
    ]
    downloads = {what: size for what, size in checked.resolved.downloads().items() if size != 0}
    disk_bytes = sum(filter(None, downloads.values())) + checked.resolved.built_bytes()
    warnings = [*checked.warnings, *checked.demand.warnings]
    warnings += [
        f"{entry['name']} needs about {show_bytes(entry['memory_bytes'])} of memory, and will be skipped here."
        for entry in variants
        if entry.get("fits") is False
    ]
    warnings += [
        f"{each.name} asks for {wanted} threads in all, and this machine has {host.cores()} cores. It will be "
        f"{'skipped' if each.processes > host.cores() else 'far slower than it could be'} here."
        for each in study.variants
        if (wanted := each.processes * (each.threads or 1)) > host.cores()
    ]
    if disk_bytes > (free_bytes := shutil.disk_usage(cache_dir("gguf")).free):
        warnings.append(
            f"The cache's disk has {show_bytes(free_bytes)} free. Set EVALKIT_CACHE to a larger one."
        )
    sets = [_set(data, checked) for data in checked.sets]
    warnings += [
        f"{entry['name']} has no limit, so scoring it may take {show_duration(entry['scoring_s_low'])} to "
        f"{show_duration(entry['scoring_s_high'])}. Give it a 'limit', or set early_stop: true."
        for entry, spec in zip(sets, study.sets, strict=True)
        if not (spec.limit or study.early_stop) and (entry["scoring_s_high"] or 0) > _LONG_S
    ]
    summary = checked.demand.arrivals.log
    return {
        "name": study.name,
        "reference": study.reference,
        "variants": variants,
        "sets": sets,
        "early_stop": study.early_stop,
        "gates": [gate.dump() for gate in study.gates],
        "traffic": {**asdict(summary), "notes": log.notes} if log and summary else None,
        "workload": {
            key: value
            for key, value in priced_traffic(build_traffic(checked.demand)).dump().items()
            if key != "log"
        },
        "downloads": [{"what": what, "size_bytes": size} for what, size in downloads.items()],
        "disk_bytes": disk_bytes,
        "memory_bytes": max((entry.get("memory_bytes", 0) for entry in variants), default=0) or None,
        "machine_memory_bytes": host.memory_bytes(),
        "speed_budget_s": study.speed.budget_s * len(variants),
        "search_budget_s": study.search.budget_s if study.search else None,
        "first_look": candidates,
        "defaults": checked.defaults,
        "warnings": warnings,
    }


def _served_shape(source: Source) -> Shape:
    """An encoder may be set to read less than its architecture could."""
    cuts = source.encoder and not source.shape.kind.own_requests
    return (
        replace(source.shape, context=source.encoder.max_tokens) if source.encoder and cuts else source.shape
    )


def _variant(variant: Variant, checked: Checked, served: dict[str, Any]) -> dict[str, Any]:
    """`served` is its row of the first look, on this machine."""
    entry = {key: getattr(variant, key) for key in ("name", "model", "runtime", "precision", "device")}
    if prompts := _own_prompts(variant, checked):
        entry |= {"own_prompts": prompts, "added_tokens": checked.demand.mean_added(variant.name)}
    if variant.remote:
        return entry | {"endpoint": variant.endpoint, "sent": _sent(variant, checked)}
    source = checked.resolved.sources[variant.name]
    memory_bytes = round(max(scoring_bytes(variant, source), served.get("memory_bytes") or 0))
    return entry | {
        "size_bytes": runtime_of(variant).size_bytes(variant, source),
        "memory_bytes": memory_bytes,
        "slots": served.get("slots"),
        "context": served.get("context"),
        "fits": memory_bytes * variant.processes <= room_bytes(variant.device, variant.gpus_per_replica)
        or bool(variant.gpu_layers),
    }


def _own_prompts(variant: Variant, checked: Checked) -> dict[str, Any]:
    """By set: its first item, as the variant is asked it."""
    own = (data.of(variant) for data in checked.sets if variant.prompting(data.spec))
    return {
        data.spec.name: {
            "first_item": {key: value for key, value in asdict(data.items[0]).items() if key in _ASKED},
            "notes": data.notes,
        }
        for data in own
    }


def _sent(variant: Variant, checked: Checked) -> dict[str, Any]:
    """Token counts are by length, since the server's tokenizer is not at hand."""
    study, requests, characters, answer_tokens = checked.study, 0, 0, 0
    for data in checked.sets:
        texts = data.spec.task.sent(data.of(variant), checked.resolved.kind(variant))
        requests, characters = requests + len(texts), characters + sum(map(len, texts))
        query, document = (
            len(checked.resolved.prefixes(variant).get(role, "")) for role in ("query", "document")
        )
        characters += document * len(data.corpus) + query * (len(texts) - len(data.corpus))
        answer_tokens += len(texts) * (data.spec.max_tokens if data.spec.task.writes else 0)
    input_tokens, prices = characters // CHARACTERS_PER_TOKEN, token_prices(study).get(variant.name)
    return {
        "sets": [data.spec.name for data in checked.sets],
        "texts": requests,
        "input_tokens": input_tokens,
        "output_tokens_at_most": answer_tokens,
        "load_test_s": study.speed.budget_s,
        "load_test_prompts": study.workload.prompts,
        "reasoning_prompts": own_prompts.set_for(study),
        "quality_usd": (input_tokens * prices[0] + answer_tokens * prices[1]) / 1e6 if prices else None,
        "max_spend_usd": variant.max_spend_usd if prices else None,
    }


def _set(data: ReferenceSet, checked: Checked) -> dict[str, Any]:
    spec, preview = data.spec, checked.previews[data.spec.name]
    likely_s = forecast.scoring_s(data, checked)
    return {
        "name": spec.name,
        "kind": spec.kind,
        "path": spec.path,
        "unit": preview.unit,
        "items": preview.size,
        "total": preview.total,
        "scoring_s_low": likely_s and likely_s / forecast.SPREAD,
        "scoring_s_high": likely_s and likely_s * forecast.SPREAD,
        "labelled": data.labelled,
        "first_item": preview.first_item,
        "notes": data.notes,
    }
