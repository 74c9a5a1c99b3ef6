"""What changed in the bill of materials: the likely causes of whatever else did."""

from collections.abc import Iterator
from typing import Any

from evalkit.core.units import show_bytes
from evalkit.study.variants import PROMPT_KEYS
from evalkit.workflows.compare.changes import RunChange
from evalkit.workflows.compare.compared_run import ComparedRun

_SETTINGS = ("speed", "machine", "workload", "slo", "availability")
_PLAIN_SETTINGS = ("reference", "seed", "max_utilization", "routing", "self_hosted_only")


def compare_materials(old: ComparedRun, new: ComparedRun) -> list[RunChange]:
    return [RunChange("materials", "changed", text) for text in _differences(_bill(old), _bill(new), ())]


def _bill(side: ComparedRun) -> dict[str, Any]:
    info, study = side.info, side.study.dump()
    bill = {f"variant {variant.name}": _variant(side, variant.name) for variant in side.study.variants}
    for name, model in info.models.items():
        bill[f"model {name}"] = {"sha256": _short(model.sha256), "commit": _short(model.commit)}
    for spec in side.study.sets:
        content = info.data[spec.name].sha256 if spec.name in info.data else None
        bill[f"set {spec.name}"] = spec.model_dump(exclude={"name", "path"}) | {"sha256": _short(content)}
    hardware = {machine: each.dump() for machine, each in info.hardware.items()}
    for part, machines in (("hardware", hardware), ("versions", info.versions)):
        for machine, entries in machines.items():
            bill[part if len(machines) == 1 else f"{part} of {machine}"] = entries
    settings = {key: study.get(key, {}) for key in _SETTINGS}
    settings |= {key: getattr(side.study, key) for key in _PLAIN_SETTINGS}
    settings["offers"] = {offer.name: offer.dump() for offer in side.study.offers}
    settings["gates"] = "; ".join(f"{gate.metric} on {gate.set} {gate.rule}" for gate in side.study.gates)
    settings["workload"] = {**settings["workload"], "log": _short(info.traffic.sha256)}
    return bill | settings


def _variant(side: ComparedRun, name: str) -> dict[str, Any]:
    entry, variant = side.entry(name), side.study.variant(name)
    keys = {
        "precision",
        "runtime",
        "device",
        "kv_cache",
        "prompt_cache",
        "gpu_layers",
        "gpus_per_replica",
        "endpoint",
        "model",
        "launch",
        "query_prefix",
        "document_prefix",
        "extra_body",
        "thinking",
        *PROMPT_KEYS,
    }
    build = (
        _short(entry.build.key) if entry.build else None
    )  # it follows the runtime's libraries and the CPU too
    return variant.model_dump(include=keys) | {"sha256": _short(entry.sha256), "build": build}


def _short(sha256: str | None) -> str | None:
    return sha256 and sha256[:12]


def _differences(old: dict[str, Any], new: dict[str, Any], path: tuple[str, ...]) -> Iterator[str]:
    for key in {**old, **new}:
        before, after, name = old.get(key), new.get(key), " ".join((*path, key))
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _differences(before, after, (*path, key))
        elif before == after:
            continue
        elif isinstance(before, dict) or isinstance(after, dict):
            yield f"{name}: {'added' if before is None else 'removed'}"
        else:
            yield f"{name}: {_show(key, before)} -> {_show(key, after)}"


def _show(key: str, value: Any) -> str:
    if value is None:
        return "not set"
    return show_bytes(value) if key.endswith("_bytes") else str(value)
