"""A whole kind of set in one file, with a metric of its own: which of two sentences is the right one?

monkeypatch.setitem(TASKS, "minimal_pairs", "tests.toy_task:TASK")
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from evalkit.inputs.columns import Layout
from evalkit.inputs.sets import Item, read_table_set
from evalkit.models.kinds import GENERATOR
from evalkit.tasks.methods import ScoreChoices
from evalkit.tasks.metric import Mean, Metric, paired_means
from evalkit.tasks.task import Scored, SetPlan, Task, Work


@dataclass(frozen=True)
class MinimalPair(Item):
    right: str
    wrong: str
    labelled = True


def read_pairs(columns):
    return list(map(MinimalPair, *columns.identities(), columns.texts("right"), columns.texts("wrong")))


class Preferences(Scored):
    @cached_property
    def fooled(self):
        return np.array([wrong >= right for right, wrong in self.items["logprobs"]])

    def shown(self, reference):
        pairs = self.data.items
        return {
            "prompt": [f"{pair.right} / {pair.wrong}" for pair in pairs],
            "answer": np.where(self.fooled, [pair.wrong for pair in pairs], [pair.right for pair in pairs]),
            "expected": [pair.right for pair in pairs],
        }


FOOLED_RATE = Metric(
    "fooled_rate",
    "lower",
    lambda own, reference: Mean(own.fooled, own.groups),
    label="share of pairs that fool it",
    meaning="A pair fools a model that finds the wrong sentence likelier.",
    paired=paired_means,
)


class MinimalPairs(Task):
    needs = (GENERATOR,)
    metrics = (FOOLED_RATE,)

    def read(self, spec):
        return read_table_set(spec, Layout({"right": ("good",), "wrong": ("bad",)}), read_pairs)

    def plan(self, data, model):
        questions = [("Note:", [f" {pair.right}", f" {pair.wrong}"]) for pair in data.items]
        return SetPlan([Work(ScoreChoices(), questions, 64)], partial(Preferences.of, data))


TASK = MinimalPairs()
