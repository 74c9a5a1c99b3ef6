"""A first look from the models' configs alone: no weights and no measurements."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from evalkit.core import host
from evalkit.inputs.demand import Demand, resolve_demand
from evalkit.inputs.logs import read_workload_log
from evalkit.models.shape import Shape
from evalkit.run.manifest import Hardware
from evalkit.stages.cost.capacity.builds import unbuilt
from evalkit.stages.cost.capacity.engines import Engine, StepEngine
from evalkit.stages.cost.capacity.sizing import saturated_rps
from evalkit.stages.cost.capacity.traffic import Traffic, build_traffic
from evalkit.stages.cost.decision.candidates import Candidate
from evalkit.stages.cost.decision.layouts import candidates_of
from evalkit.stages.cost.decision.outcomes import Outcome
from evalkit.stages.cost.pricing.listings import resolve_offers
from evalkit.study import Study


def _rough(engine: Engine, candidate: Candidate, traffic: Traffic) -> tuple[float, float, float]:
    """Prefill and decode tokens a second for one mean request, and requests a second at full slots."""
    served = traffic.lengths.served(candidate.context)
    if not isinstance(engine, StepEngine):
        return np.nan, 1 / engine.token_s if engine.token_s else np.nan, saturated_rps(engine, traffic)
    tokens, later, slots = served.input_tokens, max(served.output_tokens - 1, 0), engine.slots
    depth = tokens + later / 2
    make_ups = [[0, 0, 1, tokens, tokens**2 / 2], [1, depth, 0, 0, 0], [slots, slots * depth, 0, 0, 0]]
    prompt_s, alone_s, full_s = engine.step_s(np.array(make_ups))
    decode_rate = 1 / alone_s if candidate.context.generates and alone_s else np.nan
    return tokens / prompt_s, decode_rate, 1 / (prompt_s + later * full_s / slots) / served.share


def _row(outcome: Outcome) -> dict[str, object]:
    candidate, traffic = outcome.candidate, outcome.traffic
    memory, service, offer = candidate.memory, candidate.service, candidate.offer
    known = memory and np.isfinite(memory.available_bytes)
    row: dict[str, object] = {
        "candidate": candidate.name,
        "fits": bool(memory.needed_bytes <= memory.available_bytes) if memory and known else None,
        "memory_bytes": memory.needed_bytes if memory else np.nan,
        "offer_memory_bytes": memory.available_bytes if memory else np.nan,
        "slots": memory.slots if memory else None,
        "context": memory.context if memory else None,
        "evidence": candidate.evidence,
    }
    slow = fast = (np.nan, np.nan, offer.capacity_rps or np.nan)
    if service and traffic.lengths.served(candidate.context).share:
        slow, fast = (_rough(engine, candidate, traffic) for engine in (service.slow, service.fast))
    for place, figure in enumerate(("prefill_tokens_per_s", "decode_tokens_per_s", "requests_per_s")):
        row |= {f"{figure}_low": slow[place], f"{figure}_high": fast[place]}
    for name, fleet, usd in zip(("low", "high"), outcome.fleet_range, outcome.usd_range[1:], strict=True):
        row[f"replicas_{name}"] = fleet.machines * candidate.replicas_per_machine if fleet else np.nan
        row[f"usd_per_month_{name}"] = usd
    missed = {gate: check.reason for gate, check in outcome.checks.items() if check.verdict == "fail"}
    notes = [*missed.values(), *([] if candidate.evidence else [candidate.no_service]), *candidate.notes]
    return row | {"misses": list(missed), "note": " ".join(notes)}


def first_look(
    study: Study,
    shapes: Mapping[str, Shape | None],
    demand: Demand | None = None,
    sizes_bytes: Mapping[str, int] | None = None,
) -> pd.DataFrame:
    """A row for each candidate: whether it fits, ranges of speed and cost where they can be projected, and the
    gates that it already `misses`. They are worked out as the cost stage does it.

    `shapes` and `sizes_bytes` are by variant name; a variant without a shape gets empty figures.
    """
    if demand is None:
        log = read_workload_log(study.workload)
        kinds = [shape.kind for shape in shapes.values() if shape]
        generates = not kinds or any(kind.decodes for kind in kinds)
        demand = resolve_demand(study, generates=generates, log=log)
    own = {variant.name: demand.of(variant.name) for variant in study.variants}
    traffic, limits = build_traffic(demand, own), {name: each.outlier_limit for name, each in own.items()}
    builds = [
        unbuilt(study, each, shapes.get(each.name), (sizes_bytes or {}).get(each.name), limits[each.name])
        for each in study.variants
    ]
    hardware = Hardware(**host.hardware())
    builds = [replace(each, machine=study.machine.name, hardware=hardware) for each in builds]
    candidates = candidates_of(study, resolve_offers(study), builds, traffic)
    return pd.DataFrame([_row(Outcome(study, each, traffic, pd.DataFrame(), None)) for each in candidates])
