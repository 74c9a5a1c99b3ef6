"""A quality metric's change between two runs, from the items that both scored."""

from math import inf, log, nan, sqrt
from typing import NamedTuple

import numpy as np
import pandas as pd

from evalkit.quality.decisions import macro_f1
from evalkit.quality.embeddings import spearman
from evalkit.quality.measures import Pooled

_PER_WINDOW = ("perplexity", "bits_per_byte", "kl_divergence", "top1_agreement")
_OF_THE_CORPUS = ("bleu", "chrf")  # the mean of the items' own scores is another figure


class Shift(NamedTuple):
    old: float
    new: float
    error: float  # the standard error of the difference
    freedom: float


def shared_items(old: pd.DataFrame, new: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Row for row, without the columns that only other sets or variants fill."""
    if old.empty or new.empty:
        return pd.DataFrame(), pd.DataFrame()
    old, new = (side.dropna(axis=1, how="all").set_index("item") for side in (old, new))
    shared, columns = old.index.intersection(new.index), old.columns.intersection(new.columns)
    return old.loc[shared, columns], new.loc[shared, columns]


def paired_shift(metric: str, old: pd.DataFrame, new: pd.DataFrame) -> Shift | None:
    """None where the records do not hold the metric item by item."""
    if old.empty or metric in _OF_THE_CORPUS:
        return None
    if "nll" in old:
        return _over_windows(metric, old, new)
    if metric in ("macro_f1", "spearman"):
        return _pooled(*(_statistic(metric, side) for side in (old, new)))
    if metric == "top1_agreement":
        return _mean(*((side["answer"] == side["reference_answer"]).to_numpy(float) for side in (old, new)))
    return _mean(old[metric].to_numpy(float), new[metric].to_numpy(float)) if metric in old else None


def _mean(old: np.ndarray, new: np.ndarray) -> Shift:
    """The error is taken about zero, as in McNemar's test: a few items that all flip one way prove little."""
    return Shift(old.mean(), new.mean(), sqrt(((new - old) ** 2).sum()) / old.size, inf)


def _over_windows(metric: str, old: pd.DataFrame, new: pd.DataFrame) -> Shift | None:
    column = {"kl_divergence": "kl_divergence", "top1_agreement": "same_top"}.get(metric, "nll")
    if metric not in _PER_WINDOW or column not in old:
        return None
    sizes = old["bytes" if metric == "bits_per_byte" else "tokens"].to_numpy(float)
    scale = {"kl_divergence": sizes, "bits_per_byte": 1 / log(2)}.get(metric, 1.0)
    before, after = (side[column].to_numpy(float) * scale for side in (old, new))
    means = np.array([before.sum(), after.sum()]) / sizes.sum()
    residuals = (after - before - (means[1] - means[0]) * sizes) / sizes.mean()
    error = residuals.std(ddof=1) / sqrt(sizes.size) if sizes.size > 1 else nan
    if metric == "perplexity":
        means = np.exp(means)
        error *= means.mean()
    return Shift(means[0], means[1], error, sizes.size - 1)


def _statistic(metric: str, items: pd.DataFrame) -> Pooled:
    apart = np.arange(len(items))
    if metric == "spearman":
        return spearman(items["similarity"].to_numpy(float), items["expected"].to_numpy(float), apart)
    return macro_f1(items["answer"].to_numpy(str), items["expected"].to_numpy(str), apart)


def _pooled(old: Pooled, new: Pooled) -> Shift:
    blocks = (new.jackknife - old.jackknife).partial
    error = sqrt((blocks.size - 1) * blocks.var()) if blocks.size else nan
    return Shift(old.jackknife.whole, new.jackknife.whole, error, blocks.size - 1)
