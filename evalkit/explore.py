"""Where users' copies of explore.ipynb look for its widgets."""

from evalkit.workflows.explore import Explorer

__all__ = ["Explorer"]
