"""What a metric is, and a variant's evidence on one, in a form that can be set against the reference's."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from math import inf
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from evalkit.core.stats import UNKNOWN, Interval, Jackknife, bounded_mean, unseen_share
from evalkit.core.stats.interval import student_t
from evalkit.inputs.sets import ReferenceSet

NO_REFERENCE = "The reference has no usable result on this set."
NOT_FINITE = "It gave numbers that are not finite, as a precision does when it overflows."
UNDEFINED = "It is not defined on these results, such as where all scores are equal."
NEEDS_LABELS = "Different models can be compared only on a set with labels."


class Measure:
    value: Interval
    unseen: float = 0  # the part of the interval's reach that stands for items not drawn, and shrinks as 1/n
    item_scores: np.ndarray | None = None  # kept in the records, under the metric's name
    count: int | None = None  # what it was taken on, if not on the items
    unpaired: str = ""  # why it cannot be set against the reference's

    def minus(self, reference: Any) -> Interval:
        """The difference from the reference's measure of the same metric, which is of the same class."""
        return UNKNOWN


@dataclass
class Mean(Measure):
    """Scores that cannot leave their bounds, one an item."""

    scores: np.ndarray
    groups: np.ndarray
    least: float = 0
    most: float = 1

    def __post_init__(self) -> None:
        self.item_scores = self.scores = self.scores.astype(float)
        slack = 1e-6 * (self.most - self.least)
        if len(
            outside := self.scores[(self.scores < self.least - slack) | (self.scores > self.most + slack)]
        ):
            raise ValueError(
                f"A score of {outside[0]:g} is outside {self.least:g} to {self.most:g}, so its interval would be "
                "wrong. Give Mean its `least` and `most`."
            )
        self.value = bounded_mean(self.scores, self.groups, self.least, self.most)
        self.unseen = unseen_share(self.groups) * (self.most - self.least)

    def minus(self, reference: "Mean") -> Interval:
        span = self.most - self.least
        return bounded_mean(self.scores - reference.scores, self.groups, -span, span)


@dataclass
class Pooled(Measure):
    """A statistic of all items together, such as BLEU or a rank correlation."""

    jackknife: Jackknife
    least: float = -inf
    most: float = inf
    item_scores: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.value, self.unseen = self.jackknife.interval(self.least, self.most), self.jackknife.unseen

    def minus(self, reference: "Pooled") -> Interval:
        span = self.most - self.least
        return (self.jackknife - reference.jackknife).interval(-span, span)


@dataclass
class Likeness(Measure):
    """How close a variant comes to the reference, whose own value is therefore exactly `perfect`."""

    value: Interval
    perfect: float
    unseen: float = 0
    item_scores: np.ndarray | None = None
    count: int | None = None

    def minus(self, reference: object) -> Interval:
        return Interval(*(end - self.perfect for end in self.value))


@dataclass
class Unavailable(Measure):
    reason: str
    value: Interval = UNKNOWN


class Shift(NamedTuple):
    """A metric's change between two runs. The old run stands where the reference stands within one."""

    old: float
    new: float
    error: float  # the standard error of the difference
    freedom: float

    @classmethod
    def of(cls, old: float, new: float, difference: Interval, freedom: float = inf) -> "Shift":
        """The error is read off the end that faces zero, so alone a change is sure where its interval excludes zero."""
        reach = difference.high - difference.value if new < old else difference.value - difference.low
        return cls(old, new, reach / student_t(freedom), freedom)

    @classmethod
    def between(cls, old: Measure, new: Measure, freedom: float = inf) -> "Shift":
        return cls.of(old.value.value, new.value.value, new.minus(old), freedom)


class SharedItems(NamedTuple):
    """The records of two runs, row for row."""

    old: pd.DataFrame
    new: pd.DataFrame

    @property
    def groups(self) -> np.ndarray:
        """Records that name no groups are taken as independent."""
        return pd.factorize(self.new["group"])[0] if "group" in self.new else np.arange(len(self.new))


def paired_means(name: str, items: SharedItems, bounds: tuple[float, float] = (0, 1)) -> Shift | None:
    if name not in items.old:
        return None
    old, new = (Mean(side[name].to_numpy(float), items.groups, *bounds) for side in items)
    return Shift.between(old, new)


def paired_statistics(statistic: Callable[[pd.DataFrame], Pooled], items: SharedItems) -> Shift:
    old, new = map(statistic, items)
    return Shift.of(old.jackknife.whole, new.jackknife.whole, new.minus(old), old.jackknife.partial.size - 1)


class ReferenceRecords(NamedTuple):
    """What a run folder keeps of the reference on one set."""

    items: pd.DataFrame
    figures: pd.DataFrame  # its rows of quality.csv
    data: ReferenceSet | None  # None once the set is no longer at hand

    @property
    def labelled(self) -> bool:
        return bool((self.items["expected"] != "").any())


class Trivial(NamedTuple):
    """What a model scores without doing the task. A reference that is no better is no yardstick."""

    how: str
    score: Callable[[ReferenceRecords], float]


@dataclass(frozen=True)
class Metric:
    """All that gates, the report and a comparison of runs know of a metric."""

    name: str
    better: Literal["higher", "lower"]
    # From a variant's `Scored` and the reference's, if that is usable. None where it does not apply to the set.
    measure: Callable[..., Measure | None] = field(compare=False)
    _: KW_ONLY
    label: str = ""  # by default the name, with spaces
    meaning: str = ""  # for a reader who meets it for the first time
    unit: str = "0 to 1"
    bounds: tuple[float, float] = (0, 1)
    relative: bool = (
        False  # a change is a share of the old value: in a default gate, `least_change` and charts
    )
    least_change: float | None = None  # that matters between runs: above what another CPU or build does
    swing: float = 1  # how far one item that was not drawn may lie from the rest
    swing_varies: bool = False  # with the results; `swing` is then the least
    counted_in: str = "item"
    any_tokenizer: bool = False  # though counted in windows, it compares texts that were cut at other places
    of_reference: float | None = None  # the reference's own value, in a metric of likeness to it
    uses_reference: bool = False  # it is no likeness, and yet depends on what the reference is
    form_only: bool = False  # it needs no labels, and says nothing of whether the task was done
    watched: bool = True  # between runs. One that repeats another would only use up the allowance for chance.
    outside: bool = False  # an `evaluate` module that a study names: its scale and direction are not known
    trivial: Trivial | None = field(default=None, compare=False)
    # Its change between two runs, from its name and the items that both scored. Without, it is taken unpaired.
    paired: Callable[[str, SharedItems], Shift | None] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.better not in ("higher", "lower"):
            raise ValueError(f"{self.name}: 'better' is higher or lower, not {self.better!r}.")
        object.__setattr__(self, "label", self.label or self.name.replace("_", " "))

    @property
    def lower_is_better(self) -> bool:
        return self.better == "lower"

    @property
    def sign(self) -> int:
        """Times a change, it is above zero for a gain."""
        return -1 if self.lower_is_better else 1

    @property
    def is_likeness(self) -> bool:
        """It compares with the reference already, so its difference from the reference's says nothing new."""
        return self.of_reference is not None

    def least_that_matters(self, level: float) -> float:
        if self.least_change is None:
            return 0.02 * max(abs(level), 1)
        return self.least_change * (level if self.relative else 1)
