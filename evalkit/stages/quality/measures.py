"""One variant's evidence on one metric, kept in a form that can be set against the reference's."""

from dataclasses import dataclass, field
from math import inf
from typing import Any, Protocol

import numpy as np
import pandas as pd

from evalkit.core.stats import UNKNOWN, Interval, Jackknife, bounded_mean, unseen_share

NO_REFERENCE = "The reference has no usable result on this set."
NOT_FINITE = "It gave numbers that are not finite, as a precision does when it overflows."
UNDEFINED = "It is not defined on these results, such as where all scores are equal."
NEEDS_LABELS = "Different models can be compared only on a set with labels."


class Measure(Protocol):
    @property
    def value(self) -> Interval: ...

    @property
    def unseen(self) -> float:
        """The part of an interval's reach that stands for items not drawn, and shrinks as 1/n."""

    def minus(self, reference: Any) -> Interval:
        """The difference from the reference's measure of the same metric."""


@dataclass
class Mean:
    """Scores from 0 to 1, one an item."""

    scores: np.ndarray
    groups: np.ndarray

    @property
    def value(self) -> Interval:
        return bounded_mean(self.scores, self.groups)

    @property
    def unseen(self) -> float:
        return unseen_share(self.groups)

    def minus(self, reference: "Mean") -> Interval:
        return bounded_mean(self.scores.astype(float) - reference.scores, self.groups, -1, 1)


@dataclass
class Pooled:
    """A statistic of all items together, such as BLEU or a rank correlation."""

    jackknife: Jackknife
    least: float = -inf
    most: float = inf

    @property
    def value(self) -> Interval:
        return self.jackknife.interval(self.least, self.most)

    @property
    def unseen(self) -> float:
        return self.jackknife.unseen

    def minus(self, reference: "Pooled") -> Interval:
        span = self.most - self.least
        return (self.jackknife - reference.jackknife).interval(-span, span)


@dataclass
class Likeness:
    """How close a variant comes to the reference, whose own value is therefore exactly `perfect`."""

    value: Interval
    perfect: float
    unseen: float = 0

    def minus(self, reference: object) -> Interval:
        return Interval(*(end - self.perfect for end in self.value))


@dataclass
class Unavailable:
    reason: str
    value: Interval = UNKNOWN
    unseen: float = 0

    def minus(self, reference: object) -> Interval:
        return UNKNOWN


@dataclass
class Assessment:
    """A variant on a set. The reference is assessed against itself."""

    measures: dict[str, Measure]
    columns: dict[str, Any]  # per item: prompt, answer, expected, and the scores
    main: np.ndarray | None  # per item, higher is better; None where there is nothing to score against
    counts: dict[str, int] = field(default_factory=dict)  # for metrics that do not count the items
    unpaired: dict[str, str] = field(default_factory=dict)  # metric -> why it gets no delta
    notes: list[str] = field(default_factory=list)


def share_like(hits: np.ndarray, groups: np.ndarray, perfect: float) -> Likeness:
    mean = Mean(hits, groups)
    return Likeness(mean.value, perfect, mean.unseen)


def groups_of(items: list[Any]) -> np.ndarray:
    return pd.factorize(np.array([item.group for item in items], dtype=object))[0]
