"""What changed between two runs, and whether any of it is a regression. It needs only their folders."""

from evalkit.workflows.compare.baseline import check_against, forget_comparison, stored_comparison
from evalkit.workflows.compare.changes import Change, Comparison
from evalkit.workflows.compare.runs import compare_runs, has_results, require_results

__all__ = [
    "Change",
    "Comparison",
    "check_against",
    "compare_runs",
    "forget_comparison",
    "has_results",
    "require_results",
    "stored_comparison",
]
