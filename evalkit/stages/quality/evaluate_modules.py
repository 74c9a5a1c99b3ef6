"""The built-in generation metrics as `evaluate` modules, which need no network.

Importing `evaluate` takes seconds, so import this only where it is needed.
"""

import sys
from collections.abc import Callable
from math import nan
from types import SimpleNamespace
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from evalkit.stages.quality import matching

# For its evaluators, which run models, `evaluate` imports transformers if it can, and so torch and torchao.
_hidden = sys.modules.setdefault("transformers", None) is None  # type: ignore[arg-type]
try:
    import datasets
    import evaluate
finally:
    if _hidden:
        del sys.modules["transformers"]


class _TextMetric(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        features = datasets.Features({"predictions": text, "references": datasets.Sequence(text)})
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=features)


class BestMatch(_TextMetric):
    """Scores each prediction against the reference that suits it best."""

    def __init__(self, match: Callable[[str, str], float]) -> None:
        super().__init__(keep_in_memory=True)
        self.match = match

    def _compute(self, predictions: list[str], references: list[list[str]]) -> dict[str, Any]:
        pairs = zip(predictions, references, strict=True)
        scores = np.array([max(self.match(output, one) for one in wanted) for output, wanted in pairs])
        return {"score": scores.mean(), "scores": scores}


class Corpus(_TextMetric):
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

    def score(self, counts: np.ndarray) -> float:
        """NaN where there was no text to match."""
        if not counts.any():
            return nan
        return min(self.scorer._compute_score_from_stats(counts.tolist()).score / 100, 1.0)


def _rouge_l(output: str, expected: str) -> float:
    from rouge_score.rouge_scorer import RougeScorer  # brings nltk, which takes seconds

    scorer = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=matching.words))
    return float(scorer.score(expected, output)["rougeL"].fmeasure)


def built_in(name: str) -> BestMatch | Corpus:
    if name in ("bleu", "chrf"):
        return Corpus(BLEU(effective_order=True) if name == "bleu" else CHRF())
    matches: dict[str, Callable[[str, str], float]] = {
        "exact_match": matching.exact_match,
        "f1": matching.token_f1,
        "final_number": matching.same_final_number,
        "rouge_l": _rouge_l,
        "valid_json": lambda output, _: float(matching.is_json(output)),
    }
    return BestMatch(matches[name])
