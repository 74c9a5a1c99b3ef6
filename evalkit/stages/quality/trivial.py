"""What a model would score on a set without doing its task, and what spoils the reference as a yardstick.

It is taken from the reference's item records, so that a run folder which lacks these figures can be given them.
"""

from collections import Counter
from collections.abc import Sequence
from math import nan

import numpy as np
import pandas as pd

from evalkit.inputs.items import ReferenceSet
from evalkit.stages.quality.decisions import macro_f1
from evalkit.stages.quality.matching import exact_match

_OF_TEXTS = ("exact_match", "f1", "final_number", "rouge_l", "chrf", "bleu")
_MOST_ITEMS = 500  # on which constant texts are tried
_LEAST_ALIKE = 5  # fewer answers may all be the same by chance


def trivial_figures(
    figures: pd.DataFrame, items: pd.DataFrame, kind: str, data: ReferenceSet | None = None
) -> pd.DataFrame:
    """`trivial` and `flaw`, for the reference's rows of quality.csv on one set. `items` are its records.

    A text set gets neither: likeness on a text says something of any model, even an untrained one.
    """
    scores: dict[str, float] = {}
    flaw = ""
    labelled = bool((items["expected"] != "").any())
    if kind == "generate":
        references = [item.references for item in data.items] if data else _references(items, labelled)
        scores = _constant_texts(list(figures["metric"]), references) if labelled else {}
        flaw = _flaw_of_outputs(items, references)
    elif kind in ("choice", "classify"):
        scores = _guesses(items) if labelled else {}
        flaw = "constant" if _is_stuck(items) else ""
    elif kind == "similarity":
        scores = {"spearman": 0.0}
    elif kind == "retrieval":
        scores = _random_ranking(figures, len(items), data)
    trivial = [scores.get(metric, nan) for metric in figures["metric"]]
    return pd.DataFrame({"trivial": trivial, "flaw": flaw}, figures.index)


def _references(items: pd.DataFrame, labelled: bool) -> list[tuple[str, ...]]:
    return [tuple(text.split(" | ")) if labelled else () for text in items["expected"]]


def _has_one_answer(items: pd.DataFrame) -> bool:
    """Where every item expects the same, as in a set of prompts to refuse, giving it is the task."""
    return bool(items["expected"].nunique() == 1 and items["expected"].iloc[0])


def _is_stuck(items: pd.DataFrame) -> bool:
    alike = items["answer"].str.strip().nunique() == 1 and items["prompt"].nunique() >= _LEAST_ALIKE
    return bool(alike) and not _has_one_answer(items)


def _flaw_of_outputs(items: pd.DataFrame, references: Sequence[Sequence[str]]) -> str:
    """An output that is just the expected text lacks nothing, though it be empty or end at the limit."""
    faults = {
        "cut_off": items["cut_off"].isin([True]) if "cut_off" in items else pd.Series(False, items.index),
        "empty": items["answer"].str.strip() == "",
    }
    outputs = items["answer"].tolist()
    for flaw, found in faults.items():
        rows = np.flatnonzero(found).tolist()
        right = sum(any(exact_match(outputs[row], text) for text in references[row]) for row in rows)
        if len(rows) - right > len(items) / 2:
            return flaw
    return "constant" if _is_stuck(items) else ""


def _constant_texts(metrics: list[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """The best that one text scores if it is given every time: none, or one of those most often expected."""
    from evalkit.stages.quality.evaluate_modules import built_in

    common = [text for text, _ in Counter(text for texts in references for text in texts).most_common(3)]
    constants = [""] if len(set(map(tuple, references))) == 1 else ["", *common]
    tried = [list(texts) for texts in references[:: -(-len(references) // _MOST_ITEMS)]]

    def best(metric: str) -> float:
        module = built_in(metric)
        scores = [module.compute(predictions=[text] * len(tried), references=tried) for text in constants]
        return float(np.nan_to_num([each["score"] for each in scores]).max())

    return {metric: best(metric) for metric in metrics if metric in _OF_TEXTS}


def _guesses(items: pd.DataFrame) -> dict[str, float]:
    """The better of a guess at random and the commonest answer. A model is not shown a choice's position."""
    truth = items["expected"].to_numpy(dtype=str)
    counts = items["expected"].value_counts()
    if "logprobs" in items and items["logprobs"].notna().all():
        chance = float(np.mean([1 / len(row) for row in items["logprobs"]]))
    else:
        chance = 1 / max(len({*truth, *items["answer"]}), 2)
    if _has_one_answer(items):
        return dict.fromkeys(("accuracy", "accuracy_norm"), chance)
    shares = counts.to_numpy() / len(items)
    commonest = macro_f1(np.full_like(truth, counts.index[0]), truth, np.zeros(len(truth), int))
    at_random = float((2 * shares * chance / (shares + chance)).sum() * chance)
    accuracy = max(chance, float(shares[0]))
    f1 = max(commonest.value.value, at_random)
    return {"accuracy": accuracy, "accuracy_norm": accuracy, "macro_f1": f1}


def _random_ranking(figures: pd.DataFrame, queries: int, data: ReferenceSet | None) -> dict[str, float]:
    """Without the set, each query is taken to have one relevant document, which gives the least."""
    if data:
        documents, grades = len(data.corpus), [list(item.relevant.values()) for item in data.items]
    else:
        counted = figures.loc[figures["metric"] == "cosine_to_reference", "n"].max()  # queries and documents
        documents, grades = counted - queries, [[1]]
    if not documents > 0:
        return {}
    discounts = 1 / np.log2(np.arange(2, 12))
    ideal = [sorted(each, reverse=True)[:10] @ discounts[: len(each)] for each in grades]
    gain = np.mean([sum(each) / best for each, best in zip(grades, ideal, strict=True)])
    ndcg = min(float(gain / documents * discounts[: int(documents)].sum()), 1)
    recalls = {f"recall_at_{depth}": min(depth / documents, 1) for depth in (10, 100)}
    return {"ndcg_at_10": ndcg, "ndcg_at_10_reference_index": ndcg, **recalls}
