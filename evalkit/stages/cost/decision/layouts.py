"""How each pair is laid out where its offer leaves that open: split or replicated, and fixed or autoscaled."""

from dataclasses import replace

import numpy as np
import pandas as pd

from evalkit.stages.cost.capacity import sizing
from evalkit.stages.cost.capacity.autoscaling import can_follow
from evalkit.stages.cost.capacity.builds import MeasuredBuild
from evalkit.stages.cost.capacity.traffic import Traffic
from evalkit.stages.cost.decision.candidates import Candidate, pair_up
from evalkit.stages.cost.decision.outcomes import Outcome
from evalkit.stages.cost.pricing.listings import Offers
from evalkit.stages.cost.wording.capacity import AUTOSCALING_NEEDS_A_LOG
from evalkit.study import Study


def _merit(outcome: Outcome) -> tuple[float, ...]:
    """At one cost, a split that meets the targets at its slow end too goes before one with more headroom."""
    service, fleet, targets = outcome.candidate.service, outcome.fleet, outcome.study.slo.targets_ms
    if not (service and fleet) or outcome.checks["memory"].verdict == "fail":
        return (np.inf,)
    size = sizing.SIMULATED_REQUESTS[service.evidence]
    slow = sizing.idle_latency(service.slow, outcome.traffic, size) if targets else {}
    over = max((slow[key] / targets[key] for key in sizing.misses(slow, targets)), default=0)
    return not fleet.meets_target, fleet.machines if fleet.meets_target else 0, over, -outcome.capacity_rps


def _with_autoscaling(candidate: Candidate, traffic: Traffic) -> list[Candidate]:
    """The fixed fleet, and beside it the one that follows the load."""
    if not candidate.offer.autoscale:
        return [candidate]
    fixed = replace(candidate, offer=candidate.offer.model_copy(update={"autoscale": None}))
    if not can_follow(traffic):
        return [replace(fixed, notes=(*fixed.notes, AUTOSCALING_NEEDS_A_LOG))]
    return [fixed, replace(candidate, name=f"{candidate.name}+autoscale")] if fixed.evidence else [fixed]


def candidates_of(
    study: Study, offers: Offers, builds: list[MeasuredBuild], traffic: Traffic
) -> list[Candidate]:
    def merit(option: Candidate) -> tuple[float, ...]:
        return _merit(Outcome(study, _with_autoscaling(option, traffic)[0], traffic, pd.DataFrame(), None))

    chosen = []
    for options in pair_up(study, offers, builds, traffic):
        chosen += _with_autoscaling(min(options, key=merit) if len(options) > 1 else options[0], traffic)
    return chosen
