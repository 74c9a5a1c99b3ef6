"""Metrics of generated text, through `evaluate`: the built-in ones, and any module that a study names."""

from collections.abc import Iterable, Sequence
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from evalkit.core.errors import InputError, StageError, suggest
from evalkit.core.stats import Jackknife
from evalkit.stages.quality.measures import Mean, Pooled
from evalkit.study.sets import EVALUATE_PREFIX, METRICS

OUTSIDE_BLOCKS = 20  # an outside module may be slow, and it runs once more for each block
_PROBE = "The ferry leaves the harbour at nine."


class Graded(NamedTuple):
    measure: Mean | Pooled
    scores: np.ndarray | None  # per item; an outside module gives none


def check_metrics(names: Iterable[str]) -> None:
    """Try each outside module on one sentence, so that a bad one fails before any model loads."""
    for name in names:
        if name.startswith(EVALUATE_PREFIX):
            try:
                _outside_score(name, [_PROBE], [[_PROBE]])
            except StageError as error:
                raise InputError(f"{error} Name a module that compares texts with texts.") from None
        elif name not in METRICS["generate"]:
            raise InputError(f"metrics: unknown metric '{name}'. {suggest(name, METRICS['generate'])}")


def grade(name: str, outputs: list[str], references: Sequence[Sequence[str]], groups: np.ndarray) -> Graded:
    """Raises StageError where an outside module cannot score these texts."""
    wanted = [list(texts) for texts in references]
    if name.startswith(EVALUATE_PREFIX):

        def statistic(keep: np.ndarray) -> float:
            rows = np.flatnonzero(keep)
            return _outside_score(name, [outputs[row] for row in rows], [wanted[row] for row in rows])

        return Graded(Pooled(Jackknife.of(statistic, groups, OUTSIDE_BLOCKS)), None)

    from evalkit.stages.quality.evaluate_modules import Corpus, built_in

    module = built_in(name)
    result = module.compute(predictions=outputs, references=wanted)
    if not isinstance(module, Corpus):
        return Graded(Mean(result["scores"], groups), result["scores"])
    jackknife = Jackknife.of(lambda keep: module.score(result["counts"][keep].sum(axis=0)), groups)
    return Graded(Pooled(jackknife, 0, 1), result["scores"])


@cache
def _load(path: str) -> Any:
    from evalkit.stages.quality.evaluate_modules import evaluate

    try:
        return evaluate.load(path, keep_in_memory=True)
    except Exception as error:  # it runs the module's own code, which may raise anything
        raise InputError(
            f"metrics: {EVALUATE_PREFIX}{path} cannot be loaded ({_brief(error)}). Check the name, install "
            "what the module needs, or give the path of a local copy."
        ) from None


def _outside_score(name: str, outputs: list[str], references: list[list[str]]) -> float:
    path, _, key = name.removeprefix(EVALUATE_PREFIX).partition(":")
    module = _load(path)
    forms = module.features if isinstance(module.features, list) else [module.features]
    takes_lists = any(hasattr(form.get("references"), "feature") for form in forms)
    if not takes_lists and any(len(texts) > 1 for texts in references):
        raise StageError(f"metrics: {name} takes one reference an item, and this set has several.")
    try:
        result = module.compute(
            predictions=outputs, references=references if takes_lists else [texts[0] for texts in references]
        )
    except Exception as error:  # as above
        _load.cache_clear()  # a module that failed keeps the texts, and would add them to the next ones
        raise StageError(f"metrics: {name} failed ({_brief(error)}).") from None
    return _figure(result if isinstance(result, dict) else {"score": result}, path, key)


def _figure(result: dict[str, Any], path: str, key: str) -> float:
    """A list of numbers, such as a score for each item, counts as its mean."""
    figures = {
        name: float(np.mean(value))
        for name, value in result.items()
        if np.ndim(value) <= 1 and np.size(value) and all(isinstance(one, Real) for one in np.ravel(value))
    }
    if not key and len(figures) == 1:
        return next(iter(figures.values()))
    if key not in figures:
        problem = f"has no figure '{key}'" if key else f"gives {len(figures)} figures"
        raise InputError(
            f"metrics: {EVALUATE_PREFIX}{path} {problem}. Name one as {EVALUATE_PREFIX}{path}:KEY. "
            f"{suggest(key, figures)}"
        )
    return figures[key]


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
