"""Stage 4: from measurements, traffic and prices to a decision. It loads no model.

It reads the builds and the traffic, pairs variants with offers into candidates, assesses each, and decides.
"""

from evalkit.cost.builds import read_builds
from evalkit.cost.decision import Decision
from evalkit.cost.evidence import memory_fit, predicted_against_measured
from evalkit.cost.preview import first_look
from evalkit.cost.stage import (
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
