"""What benchmarks/gpu_projection.py has fitted to published results. A test fits it again."""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

FILE = Path(__file__).with_suffix(".json")


class Calibration(NamedTuple):
    """A time is `weights` on its terms. The true one is mostly within `ends`, which are multiples of that."""

    weights: list[float]
    ends: list[float]
    # Where a GPU has results of its own: how much slower than the fit it is, and the narrower ends around that.
    by_gpu: dict[str, float]
    own_ends: list[float]

    def factors(self, gpu: str, wider: float = 1.0) -> tuple[float, float, float]:
        """Likely, slow and fast."""
        own, (fast, slow) = (self.by_gpu[gpu], self.own_ends) if gpu in self.by_gpu else (1.0, self.ends)
        return own, own * slow * wider, own * fast / wider


@cache
def calibration(name: str) -> Calibration:
    return Calibration(**json.loads(FILE.read_bytes())[name])
