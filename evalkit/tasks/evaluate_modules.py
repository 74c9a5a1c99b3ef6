"""Metrics of generated text as `evaluate` modules: our own, which need no network, and any that a study names.

Importing `evaluate` takes seconds, so import this only where it is needed.
"""

import sys
from collections.abc import Callable
from functools import cache
from math import nan
from numbers import Real
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from evalkit.core.errors import InputError, StageError, suggest
from evalkit.core.stats import Jackknife
from evalkit.study.sets import EVALUATE_PREFIX
from evalkit.tasks import matching
from evalkit.tasks.metric import Mean, Measure, Pooled

# For its evaluators, which run models, `evaluate` imports transformers if it can, and so torch and torchao.
_hidden = sys.modules.setdefault("transformers", None) is None  # type: ignore[arg-type]
try:
    import datasets
    import evaluate
finally:
    if _hidden:
        del sys.modules["transformers"]

OUTSIDE_BLOCKS = 20  # an outside module may be slow, and it runs once more for each block
_PROBE = "The ferry leaves the harbour at nine."


class TextModule(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        features = datasets.Features({"predictions": text, "references": datasets.Sequence(text)})
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=features)

    def measure(self, outputs: list[str], wanted: list[list[str]], groups: np.ndarray) -> Measure:
        return Mean(self.compute(predictions=outputs, references=wanted)["scores"], groups)


class BestMatch(TextModule):
    """Scores each prediction against the reference that suits it best."""

    def __init__(self, match: Callable[[str, str], float]) -> None:
        super().__init__(keep_in_memory=True)
        self.match = match

    def _compute(self, predictions: list[str], references: list[list[str]]) -> dict[str, Any]:
        pairs = zip(predictions, references, strict=True)
        scores = np.array([max(self.match(output, one) for one in wanted) for output, wanted in pairs])
        return {"score": scores.mean(), "scores": scores}


class Corpus(TextModule):
    """One of sacrebleu's, as a fraction. It also gives the counts from which any subset is scored."""

    def __init__(self, scorer: BLEU | CHRF) -> None:
        super().__init__(keep_in_memory=True)
        self.scorer = scorer

    def _compute(self, predictions: list[str], references: list[list[str]]) -> dict[str, Any]:
        # Item by item, since their numbers of references may differ.
        counts = np.vstack([
            self.scorer._extract_corpus_statistics(
                [matching.spaced(output)], [[matching.spaced(one)] for one in wanted]
            )
            for output, wanted in zip(predictions, references, strict=True)
        ])  # fmt: skip
        scores = np.array([self.score(row) for row in counts])
        return {"score": self.score(counts.sum(axis=0)), "scores": scores, "counts": counts}

    def measure(self, outputs: list[str], wanted: list[list[str]], groups: np.ndarray) -> Measure:
        result = self.compute(predictions=outputs, references=wanted)
        jackknife = Jackknife.of(lambda keep: self.score(result["counts"][keep].sum(axis=0)), groups)
        return Pooled(jackknife, 0, 1, result["scores"])

    def score(self, counts: np.ndarray) -> float:
        """NaN where there was no text to match."""
        if not counts.any():
            return nan
        return min(self.scorer._compute_score_from_stats(counts.tolist()).score / 100, 1.0)


def chrf() -> Corpus:
    return Corpus(CHRF())


def bleu() -> Corpus:
    return Corpus(BLEU(effective_order=True))


def check_outside(name: str) -> None:
    """Try a module on one sentence, so that a bad one fails before any model loads."""
    try:
        _outside_score(name, [_PROBE], [[_PROBE]])
    except StageError as error:
        raise InputError(f"{error} Name a module that compares texts with texts.") from None


def outside_measure(name: str, outputs: list[str], wanted: list[list[str]], groups: np.ndarray) -> Measure:
    """Raises StageError where the module cannot score these texts."""

    def statistic(keep: np.ndarray) -> float:
        rows = np.flatnonzero(keep)
        return _outside_score(name, [outputs[row] for row in rows], [wanted[row] for row in rows])

    return Pooled(Jackknife.of(statistic, groups, OUTSIDE_BLOCKS))


@cache
def _load(path: str) -> Any:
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
