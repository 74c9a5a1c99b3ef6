"""A first look from the models' configs alone: no weights, no measurements, and no simulation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from evalkit import host
from evalkit.cost import billing
from evalkit.cost.builds import Build, context_of, cut_context, generates, outlier_limit
from evalkit.cost.candidates import Candidate
from evalkit.cost.engines import Engine, StepEngine
from evalkit.cost.listings import resolve_offers
from evalkit.cost.outcomes import size_fleet
from evalkit.cost.pairing import pair_up
from evalkit.cost.traffic import Traffic, build_traffic
from evalkit.inputs.logs import read_workload_log
from evalkit.models.shape import Shape
from evalkit.study import Study, Variant


def _rough(engine: Engine, candidate: Candidate, traffic: Traffic) -> tuple[float, float, float]:
    """Prefill and decode tokens a second for one mean request, and requests a second at full slots."""
    assert isinstance(engine, StepEngine)
    served = traffic.lengths.served(candidate.context)
    tokens, later, slots = served.input_tokens, max(served.output_tokens - 1, 0), engine.slots
    depth = tokens + later / 2
    make_ups = [[0, 0, 1, tokens, tokens**2 / 2], [1, depth, 0, 0, 0], [slots, slots * depth, 0, 0, 0]]
    prompt_s, alone_s, full_s = engine.step_s(np.array(make_ups))
    decode_rate = 1 / alone_s if candidate.context.generates and alone_s else np.nan
    return tokens / prompt_s, decode_rate, 1 / (prompt_s + later * full_s / slots) / served.share


def _row(study: Study, candidate: Candidate, traffic: Traffic) -> dict[str, Any]:
    memory, service, offer = candidate.memory, candidate.service, candidate.offer
    row: dict[str, Any] = {
        "candidate": candidate.name,
        "fits": bool(memory.most_slots) if memory and np.isfinite(memory.available_bytes) else None,
        "memory_bytes": memory.needed_bytes if memory else np.nan,
        "offer_memory_bytes": memory.available_bytes if memory else np.nan,
        "evidence": candidate.evidence,
    }
    slow = fast = (np.nan, np.nan, offer.capacity_rps or np.nan)
    if service and traffic.lengths.served(candidate.context).share:
        slow, fast = (_rough(engine, candidate, traffic) for engine in (service.slow, service.fast))
    for place, figure in enumerate(("prefill_tokens_per_s", "decode_tokens_per_s", "requests_per_s")):
        row |= {f"{figure}_low": slow[place], f"{figure}_high": fast[place]}
    for end, (name, speeds) in enumerate({"low": fast, "high": slow}.items()):
        fleet = size_fleet(study, candidate, traffic, speeds[2] * candidate.usable, None)
        usd = billing.fleet_usd(candidate, traffic, fleet, end) if fleet else np.nan
        row[f"replicas_{name}"] = fleet.machines * candidate.replicas_per_machine if fleet else np.nan
        row[f"usd_per_month_{name}"] = (
            billing.token_usd(candidate, traffic).value if offer.by_the_token else usd
        )
    notes = [*candidate.notes] if candidate.evidence else [candidate.no_service, *candidate.notes]
    return row | {"note": " ".join(notes)}


def _unbuilt(study: Study, variant: Variant, shape: Shape | None, limit: int | None) -> Build:
    """A config that lacks a dimension says nothing of size or speed."""
    if variant.endpoint or not (shape and shape.parameters > 0 and shape.layers > 0 and shape.context > 0):
        shape = None
    uncut = context_of(study, variant, shape)
    context = cut_context(variant, uncut, limit)
    return Build(
        variant,
        study.machine.name,
        context,
        shape,
        hardware=host.hardware(),
        uncut_context=None if context == uncut else uncut,
    )


def first_look(
    study: Study, shapes: Mapping[str, Shape | None], log: pd.DataFrame | None = None
) -> pd.DataFrame:
    """A row for each candidate: whether it fits, and ranges of speed and cost where they can be projected.

    `shapes` is by variant name; a variant without one gets empty figures. `log` saves reading the workload's
    log again. Fleets are sized for the load alone, so a latency target may need more.
    """
    if log is None:
        log = read.requests if (read := read_workload_log(study.workload)) else pd.DataFrame()
    limit = outlier_limit(study, log)
    builds = [_unbuilt(study, variant, shapes.get(variant.name), limit) for variant in study.variants]
    traffic = build_traffic(study, log, pd.DataFrame(), generates(builds))
    candidates = pair_up(study, resolve_offers(study), builds, traffic)
    return pd.DataFrame([_row(study, candidate, traffic) for candidate in candidates])
