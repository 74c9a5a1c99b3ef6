"""The requests of a load test: their sizes, and when they arrive at one replica."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from evalkit.runtimes.protocols import Prompt

WINDOW_S = 60.0


@dataclass(frozen=True)
class Stretch:
    """Consecutive requests of a log."""

    time_s: NDArray[np.float64]
    sizes: NDArray[np.int64]


@dataclass(frozen=True)
class Demand:
    sizes: NDArray[np.int64]  # rows of input and output tokens, to draw from
    rates_rps: dict[str, float]  # expected and peak, for all replicas together; none for a bulk job
    round_robin: bool = True
    replays: dict[str, Stretch] = field(default_factory=dict)  # by scenario, where there is a log
    prompts: list[Prompt] = field(default_factory=list)  # the user's own, a row of `sizes` each
    tokenized: bool = True  # if not, their lengths are guessed from their characters
    logged_lengths: list[int] = field(default_factory=list)  # prompt and answer together, without outliers

    @property
    def lengths(self) -> list[int]:
        """Of the requests that a slot should have room for."""
        stated = self.sizes.sum(axis=1).tolist() if self.prompts or not self.logged_lengths else []
        return [*stated, *self.logged_lengths]

    def arrivals(
        self, scenario: str, replicas: int, most: int, random: np.random.Generator
    ) -> Stretch | NDArray[np.float64]:
        """What one of the replicas gets: a stretch of the log, or else only the times."""
        if replay := self.replays.get(scenario):
            count = len(replay.time_s)
            own = (
                np.arange(0, count, replicas)
                if self.round_robin
                else np.flatnonzero(random.random(count) < 1 / replicas)
            )
            own = own[:most] if len(own) else np.array([0])
            return Stretch(replay.time_s[own] - replay.time_s[own[0]], replay.sizes[own])
        # Every nth arrival of a Poisson stream comes after n exponential gaps.
        gaps = replicas if self.round_robin else 1
        gaps_s = random.gamma(gaps, replicas / gaps / self.rates_rps[scenario], most - 1)
        return np.concatenate([[0.0], gaps_s.cumsum()])


def log_replays(
    time_s: NDArray[np.float64], sizes: NDArray[np.int64], scale: float, most: int
) -> dict[str, Stretch]:
    """The log from the minute whose rate is nearest the mean, and its busiest minute, at `scale` times the pace.

    The busiest minute is repeated until it lasts a minute again.
    """
    counts = np.searchsorted(time_s, time_s + WINDOW_S) - np.arange(len(time_s))
    busiest = int(counts.argmax())
    mean_count = len(time_s) * min(WINDOW_S / (time_s[-1] - time_s[0]), 1)
    whole = time_s <= max(time_s[-1] - WINDOW_S, time_s[0])
    typical = int(np.where(whole, np.abs(counts - mean_count), np.inf).argmin())
    peak = np.arange(busiest, busiest + counts[busiest])
    lap, place = np.divmod(np.arange(min(len(peak) * math.ceil(scale), most)), len(peak))
    peak_s = time_s[peak[place]] + lap * min(WINDOW_S, time_s[-1] - time_s[0])
    return {
        "expected": Stretch(time_s[typical : typical + most] / scale, sizes[typical : typical + most]),
        "peak": Stretch(peak_s / scale, sizes[peak[place]]),
    }
