"""Which precision of a model, on which hardware, is cheapest at your quality, latency and traffic."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalkit.api import open_run, open_stage
    from evalkit.core.errors import InputError, StageError
    from evalkit.study import Study, load_study
    from evalkit.workflows.estimate import estimate
    from evalkit.workflows.export import export
    from evalkit.workflows.pipeline import confirm, decide, run_study

__all__ = [
    "InputError",
    "StageError",
    "Study",
    "confirm",
    "decide",
    "estimate",
    "export",
    "load_study",
    "open_run",
    "open_stage",
    "run_study",
]

# Imported on first use: every worker imports this package, and its memory and start-up are measured.
_HOMES = {
    "InputError": "core.errors",
    "StageError": "core.errors",
    "Study": "study",
    "load_study": "study",
    "open_run": "api",
    "open_stage": "api",
    "confirm": "workflows.pipeline",
    "decide": "workflows.pipeline",
    "estimate": "workflows.estimate",
    "export": "workflows.export",
    "run_study": "workflows.pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'evalkit' has no attribute '{name}'")
    return getattr(importlib.import_module(f"evalkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
