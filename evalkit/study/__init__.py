"""The study file as typed settings."""

from evalkit.study.loading import Overrides, build_study, load_study, parse_overrides, stored_study
from evalkit.study.offers import Machine, Offer
from evalkit.study.sets import Gate, SetSpec
from evalkit.study.settings import Study
from evalkit.study.variants import Variant
from evalkit.study.workload import Slo, Speed, Workload

__all__ = [
    "Gate",
    "Machine",
    "Offer",
    "Overrides",
    "SetSpec",
    "Slo",
    "Speed",
    "Study",
    "Variant",
    "Workload",
    "build_study",
    "load_study",
    "parse_overrides",
    "stored_study",
]
