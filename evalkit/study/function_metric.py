"""How a study names a Python function as a metric.

The name carries the direction and the scale, so that gates, the report and `compare` never need the code.
"""

import re
from typing import Annotated, Literal, NamedTuple

from pydantic import model_validator

from evalkit.study.fields import Folded, Settings

PYTHON_PREFIX = "python:"
_NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?"
_WRITTEN = re.compile(
    rf"{PYTHON_PREFIX}(?:(?P<file>.+\.py):)?(?P<function>[^\W\d]\w*)"
    rf"(?::(?P<better>higher|lower)(?::(?P<low>{_NUMBER})\.\.(?P<high>{_NUMBER}))?)?"
)
DECLARED_SCHEMA = {
    "type": "object",
    "properties": {
        "function": {"type": "string", "description": "Its file and name, as in scores.py:my_score."},
        "better": {"enum": ["higher", "lower"], "description": "Which way its scores improve."},
        "bounds": {
            "type": "array",
            "description": "The least and the most that it returns. By default, [0, 1].",
        },
    },
    "required": ["function", "better"],
    "additionalProperties": False,
}


class FunctionMetric(NamedTuple):
    """As a text, python:FILE:FUNCTION[:BETTER[:LOW..HIGH]]."""

    file: str  # empty in a gate and in the tables
    function: str
    better: str = ""  # empty where it was not declared
    bounds: tuple[float, float] = (0, 1)

    @classmethod
    def parse(cls, text: str) -> "FunctionMetric | None":
        if not (found := _WRITTEN.fullmatch(text)):
            return None
        low, high = float(found["low"] or 0), float(found["high"] or 1)
        parsed = cls(found["file"] or "", found["function"], found["better"] or "", (low, high))
        return parsed if low < high else None

    def __str__(self) -> str:
        scale = "" if self.bounds == (0, 1) else "{:.15g}..{:.15g}".format(*self.bounds)
        return PYTHON_PREFIX + ":".join(filter(None, [self.file, self.function, self.better, scale]))

    @property
    def name(self) -> str:
        """In gates and tables. It has no file, so that it is the same in every run."""
        return str(self._replace(file=""))

    @property
    def source_hash(self) -> str:
        """In a run's study, where the file is named for its content."""
        return self.file.removesuffix(".py").rpartition("-")[2]


class Declared(Settings):
    """A function that is not a score from 0 to 1 where higher is better."""

    function: str
    better: Annotated[Literal["higher", "lower"], Folded]
    bounds: tuple[float, float] = (0, 1)

    @model_validator(mode="after")
    def _low_first(self) -> "Declared":
        if self.bounds[0] >= self.bounds[1]:
            raise ValueError("'bounds' are the least and the most that it can return, as in [0, 10].")
        return self

    def written(self) -> str:
        function = self.function.removeprefix(PYTHON_PREFIX)
        return str(FunctionMetric("", function, self.better, self.bounds))
