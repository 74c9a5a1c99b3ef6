"""Sets on which a model picks one of a few answers: a choice, or a class."""

import numpy as np

from evalkit.core.stats import Jackknife
from evalkit.inputs.items import ReferenceSet
from evalkit.stages.quality.measures import (
    NEEDS_LABELS,
    NO_REFERENCE,
    Assessment,
    Mean,
    Pooled,
    Unavailable,
    groups_of,
    share_like,
)
from evalkit.stages.quality.scored import Scored

FEW_OF_A_CLASS = 5


def assess_choices(data: ReferenceSet, own: Scored, reference: Scored | None) -> Assessment:
    picks = np.array([np.argmax(row) for row in own.items["logprobs"]])
    result = Assessment({}, {"prompt": [item.question for item in data.items]}, None)
    result.columns["answer"] = [item.choices[pick] for item, pick in zip(data.items, picks, strict=True)]
    result.columns["logprobs"] = [np.asarray(row, dtype=float) for row in own.items["logprobs"]]
    truth = None
    if data.labelled:
        truth = np.array([item.answer for item in data.items])
        per_character = [
            np.argmax(row / np.array([max(len(choice), 1) for choice in item.choices]))
            for row, item in zip(result.columns["logprobs"], data.items, strict=True)
        ]
        result.columns["expected"] = [item.choices[item.answer] for item in data.items]
        _add_accuracy(result, "accuracy", picks == truth, data)
        _add_accuracy(result, "accuracy_norm", np.array(per_character) == truth, data)
    before = np.array([np.argmax(row) for row in reference.items["logprobs"]]) if reference else None
    _add_changes(result, data, picks, before, truth, reference is None or own.model == reference.model)
    return result


def assess_classes(data: ReferenceSet, own: Scored, reference: Scored | None) -> Assessment:
    picks = own.items["prediction"].to_numpy(dtype=str)
    result = Assessment({}, {"prompt": [item.text for item in data.items], "answer": picks}, None)
    truth = None
    if data.labelled:
        truth = result.columns["expected"] = np.array([item.label for item in data.items])
        _add_accuracy(result, "accuracy", picks == truth, data)
        result.measures["macro_f1"] = macro_f1(picks, truth, groups_of(data.items))
        labels = [*data.labels] or np.unique(truth)
        if own is reference and (rare := sum((truth == label).sum() < FEW_OF_A_CLASS for label in labels)):
            result.notes.append(
                f"{rare} of {len(labels)} classes have fewer than {FEW_OF_A_CLASS} items here, so macro_f1 "
                "may differ on a larger set by more than its interval."
            )
    before = reference.items["prediction"].to_numpy(dtype=str) if reference else None
    _add_changes(result, data, picks, before, truth, reference is None or own.model == reference.model)
    return result


def macro_f1(picks: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> Pooled:
    """Over the classes that are expected or predicted, as scikit-learn has it, but quick to repeat."""
    classes, codes = np.unique([picks, truth], return_inverse=True)
    picked, expected = codes.reshape(2, -1)

    def statistic(keep: np.ndarray) -> float:
        hits = np.bincount(expected[keep & (picked == expected)], minlength=classes.size)
        uses = np.bincount(np.concatenate([picked[keep], expected[keep]]), minlength=classes.size)
        return float((2 * hits[uses > 0] / uses[uses > 0]).mean())

    return Pooled(Jackknife.of(statistic, groups), 0, 1)


def _add_accuracy(result: Assessment, metric: str, correct: np.ndarray, data: ReferenceSet) -> None:
    result.columns[metric] = correct.astype(float)
    result.measures[metric] = Mean(result.columns[metric], groups_of(data.items))


def _add_changes(
    result: Assessment,
    data: ReferenceSet,
    picks: np.ndarray,
    before: np.ndarray | None,
    truth: np.ndarray | None,
    same_model: bool,
) -> None:
    """With labels a flip is a change between right and wrong; without, any change of answer."""
    result.main = result.columns.get("accuracy")
    if before is None or (truth is None and not same_model):
        directed = () if truth is None else ("flips_to_wrong", "flips_to_right")
        missing = Unavailable(NO_REFERENCE if before is None else NEEDS_LABELS)
        result.measures |= dict.fromkeys(("flip_rate", *directed, "top1_agreement"), missing)
        return
    agrees = picks == before
    if truth is None:
        result.main = agrees.astype(float)
        flips = {"flip_rate": ~agrees}
    else:
        lost, gained = ~agrees & (before == truth), ~agrees & (picks == truth)
        flips = {"flip_rate": lost | gained, "flips_to_wrong": lost, "flips_to_right": gained}
    groups = groups_of(data.items)
    result.measures |= {metric: share_like(flipped, groups, 0) for metric, flipped in flips.items()}
    result.measures["top1_agreement"] = share_like(agrees, groups, 1)
