"""Accuracy and flips, for sets on which a model picks one of a few answers: a choice, or a class."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from evalkit.inputs.sets import ReferenceSet
from evalkit.models.kinds import GENERATOR, ModelKind
from evalkit.runtimes.protocols import Prompt
from evalkit.tasks.metric import (
    NEEDS_LABELS,
    NO_REFERENCE,
    Likeness,
    Mean,
    Measure,
    Metric,
    ReferenceRecords,
    SharedItems,
    Shift,
    Trivial,
    Unavailable,
    paired_means,
)
from evalkit.tasks.task import Scored, Task, has_one_answer, is_stuck

GUESSING = "guessing or always giving the commonest answer"


class Picks(Scored):
    @cached_property
    @abstractmethod
    def picks(self) -> np.ndarray: ...

    @cached_property
    @abstractmethod
    def truth(self) -> np.ndarray | None:
        """None without labels."""

    def obstacle(self, reference: "Picks | None") -> str:
        """Why these answers cannot be set against the reference's."""
        if reference is None:
            return NO_REFERENCE
        return NEEDS_LABELS if self.truth is None and self.model != reference.model else ""

    def merit(self, reference: "Picks | None") -> np.ndarray | None:
        if self.truth is not None or reference is None or self.obstacle(reference):
            return None
        return (self.picks == reference.picks).astype(float)


def chance(items: pd.DataFrame) -> float:
    """Of a guess at random. A model is not shown a choice's position."""
    if "logprobs" in items and items["logprobs"].notna().all():
        return float(np.mean([1 / len(row) for row in items["logprobs"]]))
    return 1 / max(len({*items["expected"], *items["answer"]}), 2)


def _guessed_accuracy(reference: ReferenceRecords) -> float:
    items = reference.items
    commonest = 0 if has_one_answer(items) else items["expected"].value_counts().iloc[0] / len(items)
    return max(chance(items), float(commonest))


def _accuracy(own: Picks, _: object) -> Measure | None:
    return None if own.truth is None else Mean(own.picks == own.truth, own.groups)


def _share(
    hits: Callable[[Picks, Picks], np.ndarray], perfect: float, own: Picks, reference: Picks | None
) -> Measure:
    if (obstacle := own.obstacle(reference)) or reference is None:
        return Unavailable(obstacle)
    mean = Mean(hits(own, reference), own.groups)
    return Likeness(mean.value, perfect, mean.unseen)


def _flipped(own: Picks, reference: Picks) -> np.ndarray:
    """With labels a flip is a change between right and wrong; without, any change of answer."""
    if own.truth is None:
        return own.picks != reference.picks
    return (own.picks == own.truth) != (reference.picks == own.truth)


def _flips_to(right: bool, own: Picks, reference: Picks | None) -> Measure | None:
    if own.truth is None:
        return None
    return _share(lambda *both: _flipped(*both) & ((own.picks == own.truth) == right), 0, own, reference)


def paired_agreement(name: str, items: SharedItems) -> Shift | None:
    agreeing = (side.assign(**{name: side["answer"] == side["reference_answer"]}) for side in items)
    return paired_means(name, SharedItems(*agreeing))


ACCURACY = Metric(
    "accuracy", "higher", _accuracy, trivial=Trivial(GUESSING, _guessed_accuracy), paired=paired_means
)
FLIP_RATE = Metric(
    "flip_rate",
    "lower",
    partial(_share, _flipped, 0),
    meaning="The flip rate is how often an answer turns from right to wrong, or back.",
    of_reference=0,
    watched=False,
)
TOP1_AGREEMENT = Metric(
    "top1_agreement",
    "higher",
    partial(_share, lambda own, reference: own.picks == reference.picks, 1),
    label="top-1 agreement",
    meaning="Top-1 agreement is how often its first choice is the reference's: 1 is always.",
    least_change=0.03,
    of_reference=1,
    paired=paired_agreement,
)
CHANGES = (
    FLIP_RATE,
    Metric("flips_to_wrong", "lower", partial(_flips_to, False), of_reference=0, watched=False),
    Metric("flips_to_right", "higher", partial(_flips_to, True), of_reference=0, watched=False),
    TOP1_AGREEMENT,
)


class PickingTask(Task):
    """A language model scores each option as what follows an item's `prompt`, after one space."""

    @abstractmethod
    def options(self, item: Any, data: ReferenceSet) -> Iterable[str]: ...

    @abstractmethod
    def right_option(self, item: Any, data: ReferenceSet) -> str: ...

    def questions(self, data: ReferenceSet) -> Sequence[tuple[Prompt, list[str]]]:
        return [
            (self.request(item, data, GENERATOR), [f" {text}" for text in self.options(item, data)])
            for item in data.items
        ]

    def with_examples(self, item: Any, examples: list[Any], data: ReferenceSet) -> Any:
        # With `chat`, the system text is a message of its own, which only the model's template can write.
        parts = [data.spec.system] if data.spec.system and not data.spec.chat else []
        parts += [f"{example.prompt} {self.right_option(example, data)}" for example in examples]
        return replace(item, prompt="\n\n".join([*parts, item.prompt]))

    def flaw(self, reference: ReferenceRecords) -> str:
        return "constant" if is_stuck(reference.items) else ""

    def request(self, item: Any, data: ReferenceSet, model: ModelKind) -> Prompt:
        if not model.decodes:
            return super().request(item, data, model)
        system = [{"role": "system", "content": data.spec.system}] if data.spec.system else []
        return [*system, {"role": "user", "content": item.prompt}] if data.spec.chat else item.prompt

    def sent(self, data: ReferenceSet, model: ModelKind) -> list[str]:
        return [item.prompt + text for item in data.items for text in ("", *self.options(item, data))]
