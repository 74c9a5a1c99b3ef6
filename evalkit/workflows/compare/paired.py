"""A quality metric's change between two runs, from the items that both scored.

The intervals are the quality stage's own: the old run stands where the reference stands there.
"""

from math import inf, log
from typing import NamedTuple

import numpy as np
import pandas as pd

from evalkit.core.stats import Interval, bounded_mean, ratio_mean
from evalkit.core.stats.interval import student_t
from evalkit.stages.quality.decisions import macro_f1
from evalkit.stages.quality.embeddings import LEAST_UNSEEN_DISTANCE, spearman
from evalkit.stages.quality.measures import Mean, Pooled
from evalkit.stages.quality.windows import BitsPerByte, Perplexity

_OF_THE_CORPUS = ("bleu", "chrf")  # the mean of the items' own scores is another figure


class Shift(NamedTuple):
    old: float
    new: float
    error: float  # the standard error of the difference
    freedom: float


def shared_items(old: pd.DataFrame, new: pd.DataFrame, same_file: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Row for row, without the columns that only other sets or variants fill.

    In an edited file, an item is known by its text and its answer. Where every id still has the same answer,
    only the wording has changed, and the ids hold.
    """
    if old.empty or new.empty:
        return pd.DataFrame(), pd.DataFrame()
    old, new = (side.dropna(axis=1, how="all") for side in (old, new))
    by_id = _aligned(old, new, ["item"])
    if same_file:
        return by_id
    by_text = _aligned(old, new, ["prompt", "expected"])
    before, after = (side["expected"] for side in by_id)
    reworded = before.equals(after) and before.nunique() > 1 and len(before) > max(len(old), len(new)) / 2
    return by_id if reworded and len(before) > len(by_text[0]) else by_text


def _aligned(old: pd.DataFrame, new: pd.DataFrame, keys: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    old, new = (
        side.set_index([*(side[key] for key in keys), side.groupby(keys).cumcount()]) for side in (old, new)
    )
    shared, columns = new.index.intersection(old.index), old.columns.intersection(new.columns)
    # A run from before groups were kept takes the other's.
    known = next((side for side in (new, old) if "group" in side), None)
    groups = {} if known is None else {"group": known.loc[shared, "group"]}
    before, after = (side.loc[shared, columns].assign(**groups).reset_index(drop=True) for side in (old, new))
    return before, after


def paired_shift(metric: str, old: pd.DataFrame, new: pd.DataFrame) -> Shift | None:
    """None where the records do not hold the metric item by item. Without `group`, items are independent."""
    if old.empty or metric in _OF_THE_CORPUS:
        return None
    if "nll" in old:
        return _over_windows(metric, old, new)
    groups = pd.factorize(new["group"])[0] if "group" in new else np.arange(len(new))
    if metric in ("macro_f1", "spearman"):
        first, second = (_statistic(metric, side, groups) for side in (old, new))
        freedom = first.jackknife.partial.size - 1
        return _shift(first.jackknife.whole, second.jackknife.whole, second.minus(first), freedom)
    if metric == "top1_agreement":
        before, after = ((side["answer"] == side["reference_answer"]).to_numpy(float) for side in (old, new))
    elif metric in old:
        before, after = (side[metric].to_numpy(float) for side in (old, new))
    else:
        return None
    if metric == "cosine_to_reference":  # an item that was not drawn lies as far off as in `closeness`
        farthest = min(max(3 * (1 - min(before.min(), after.min())), LEAST_UNSEEN_DISTANCE), 2)
        difference = bounded_mean(after - before, groups, -farthest, farthest)
    else:
        difference = Mean(after, groups).minus(Mean(before, groups))
    return _shift(before.mean(), after.mean(), difference, inf)


def _shift(old: float, new: float, difference: Interval, freedom: float) -> Shift:
    """The error is read off the end that faces zero, so alone a change is sure where its interval excludes zero."""
    reach = difference.high - difference.value if new < old else difference.value - difference.low
    return Shift(old, new, reach / student_t(freedom), freedom)


def _over_windows(metric: str, old: pd.DataFrame, new: pd.DataFrame) -> Shift | None:
    tokens, freedom = old["tokens"].to_numpy(float), len(old) - 1
    nll = [side["nll"].to_numpy(float) for side in (old, new)]
    if metric == "perplexity":
        first, second = (Perplexity(each, tokens) for each in nll)
        return _shift(first.value.value, second.value.value, second.minus(first), freedom)
    if metric == "bits_per_byte":
        then, now = (BitsPerByte(each / log(2), old["bytes"].to_numpy(float), "") for each in nll)
        return _shift(then.value.value, now.value.value, now.minus(then), freedom)
    column = {"kl_divergence": "kl_divergence", "top1_agreement": "same_top"}.get(metric)
    if column not in old:
        return None
    before, after = (
        side[column].to_numpy(float) * (tokens if column == metric else 1) for side in (old, new)
    )
    return _shift(
        before.sum() / tokens.sum(), after.sum() / tokens.sum(), ratio_mean(after - before, tokens), freedom
    )


def _statistic(metric: str, items: pd.DataFrame, groups: np.ndarray) -> Pooled:
    if metric == "spearman":
        return spearman(items["similarity"].to_numpy(float), items["expected"].to_numpy(float), groups)
    return macro_f1(items["answer"].to_numpy(str), items["expected"].to_numpy(str), groups)
