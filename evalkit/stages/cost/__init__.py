"""Stage 4: from measurements, traffic and prices to a decision. It loads no model.

It reads the builds and the traffic, pairs variants with offers into candidates, assesses each, and decides.
"""

from evalkit.stages.cost.capacity.builds import read_builds
from evalkit.stages.cost.decision.evidence import memory_fit, predicted_against_measured
from evalkit.stages.cost.decision.preview import first_look
from evalkit.stages.cost.decision.summary import Decision
from evalkit.stages.cost.stage import (
    check_offers,
    list_candidates,
    read_traffic,
    run_stage,
    traffic_summary,
    what_if,
)

__all__ = [
    "Decision",
    "check_offers",
    "first_look",
    "list_candidates",
    "memory_fit",
    "predicted_against_measured",
    "read_builds",
    "read_traffic",
    "run_stage",
    "traffic_summary",
    "what_if",
]
