"""Which set of one run stands against which of the other's, and what a variant scored on it in both."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from evalkit.core.stats import unseen_share
from evalkit.stages.quality.embeddings import SPEARMAN_SWING
from evalkit.study.sets import EVALUATE_PREFIX
from evalkit.workflows.compare.compared_run import Pair, Side
from evalkit.workflows.compare.paired import shared_items

Row = dict[str, Any]


class SetPair(NamedTuple):
    old: str
    new: str
    differences: list[str]  # in what an item's result depends on, such as the template
    obstacle: str = ""  # why nothing on it compares

    @property
    def same_file(self) -> bool:
        return "content" not in self.differences


def pair_sets(old: Side, new: Side) -> Iterator[SetPair]:
    """By name, and by content if renamed."""
    olds, news = ([spec.name for spec in side.study.sets] for side in (old, new))
    gone = [name for name in olds if name not in news]
    for name in news:
        same = (each for each in gone if old.material(each) and old.material(each) == new.material(name))
        before = name if name in olds else next(same, name)
        gone = [each for each in gone if each != before]
        yield _paired(old, new, before, name)
    yield from (_paired(old, new, name, name) for name in gone)


def _paired(old: Side, new: Side, first: str, second: str) -> SetPair:
    before, after = old.data(first), new.data(second)
    if not (before and after):
        return SetPair(first, second, [], f"it was not scored in the {'new' if before else 'old'} run.")
    keys = [key for key in before if before[key] != after[key]]
    # A window has no text of its own to be known by, and a query's score depends on the whole corpus.
    itemized = after["kind"] != "retrieval" and not (after["kind"] == "text" and new.reads_windows(second))
    if {"kind", "window"} & set(keys) or ("content" in keys and not itemized):
        return SetPair(first, second, keys, f"the runs differ in its {', '.join(keys)}.")
    return SetPair(first, second, keys)


class Scores:
    """One pair of variants on one pair of sets."""

    def __init__(self, old: Side, new: Side, pair: Pair, sets: SetPair) -> None:
        self.old, self.new, self.pair, self.sets = old, new, pair, sets
        sides = ((old, pair.old, sets.old), (new, pair.new, sets.new))
        self.before, self.after = (
            {row["metric"]: row for row in _on(side.rows("quality", place), name).to_dict("records")}
            for side, place, name in sides
        )
        self.records = [_on(side.rows(side.items, place), name) for side, place, name in sides]
        self.items = shared_items(self.records[0], self.records[1], sets.same_file)

    @property
    def has_common_ground(self) -> bool:
        return self.sets.same_file or not self.items[0].empty

    @property
    def same_items(self) -> bool:
        if all(map(len, self.records)):
            return all(len(each) == len(self.items[0]) for each in self.records)
        same_sample = self.old.sample(self.sets.old) == self.new.sample(self.sets.new)
        return same_sample and not {"content", "few_shot", "examples"} & set(self.sets.differences)

    @cached_property
    def is_recut(self) -> bool:
        """Windows go by number, which means the same text only where it was cut at the same places."""
        before, after = self.items
        if "nll" not in before:
            return False
        ours = self.old.entry(self.pair.old.variant).get("tokenizer")
        theirs = self.new.entry(self.pair.new.variant).get("tokenizer")
        if ours and theirs and ours["sha256"] == theirs["sha256"]:
            return False
        return not all((before[size] == after[size]).all() for size in ("tokens", "bytes"))

    @cached_property
    def has_unknown_groups(self) -> bool:
        """Older records do not name groups, but the tabled allowance for unseen items betrays that there are some."""
        rows = (row for side in (self.before, self.after) for row in side.values())
        return "group" not in self.items[0] and any(map(_is_grouped, rows))


def _on(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    return rows[rows["set"] == name] if len(rows) else rows


def _is_grouped(row: Row) -> bool:
    if (
        row["metric"].startswith(EVALUATE_PREFIX)
        or row["metric"] == "cosine_to_reference"
        or not row["n"] > 0
    ):
        return False  # on a scale of its own
    swing = SPEARMAN_SWING if row["metric"] == "spearman" else 1
    return bool(row.get("unseen", 0) > 1.001 * swing * unseen_share(np.arange(int(row["n"]))))
