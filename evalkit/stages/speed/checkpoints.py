"""A variant's finished rounds on disk, so that a run resumes between them. They are data, and never code."""

import json
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from evalkit.core.files import atomic
from evalkit.stages.speed.measurement import Course, Measurement, Plan


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else vars(value)


def save(file: Path, measurement: Measurement) -> None:
    with atomic(file) as partial:
        partial.write_text(json.dumps(measurement, default=_plain), encoding="utf-8")


def load(file: Path) -> Measurement:
    return TypeAdapter(Measurement).validate_python(json.loads(file.read_bytes()))


def resume(file: Path, plan: Plan, budget_s: float) -> Measurement:
    """What is missing or damaged is timed again."""
    try:
        return load(file).resumed(plan, budget_s)
    except (OSError, ValueError):
        return Measurement(Course(budget_s))
