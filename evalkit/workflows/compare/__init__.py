"""What changed between two runs, and whether any of it is a regression. It needs only their folders."""

from evalkit.workflows.compare.changes import Comparison, RunChange
from evalkit.workflows.compare.runs import (
    check_against,
    compare_runs,
    forget_comparison,
    has_results,
    require_results,
    stored_comparison,
)

__all__ = [
    "Comparison",
    "RunChange",
    "check_against",
    "compare_runs",
    "forget_comparison",
    "has_results",
    "require_results",
    "stored_comparison",
]
