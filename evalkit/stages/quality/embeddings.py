"""An embedding model on plain texts, on pairs and on retrieval."""

from math import nan
from typing import NamedTuple

import numpy as np

from evalkit.core.stats import Jackknife, bounded_mean, unseen_share
from evalkit.inputs.items import ReferenceSet
from evalkit.stages.quality.measures import (
    NO_REFERENCE,
    Assessment,
    Likeness,
    Mean,
    Pooled,
    Unavailable,
    groups_of,
)
from evalkit.stages.quality.scored import Scored

OTHER_SPACE = "The vectors of different models cannot be compared with each other."
DEPTH = 100  # of a ranking
QUERY_BLOCK, CORPUS_BLOCK = 256, 8192  # the scores held at once: 8 MB
LEAST_UNSEEN_DISTANCE = 0.1
SPEARMAN_SWING = 2  # its range; a misranked pair costs more than a wrong answer does


class Ranking(NamedTuple):
    """For each query."""

    best: list[str]  # the first document's id
    ndcg_at_10: np.ndarray
    recall_at_10: np.ndarray
    recall_at_100: np.ndarray


def assess_texts(data: ReferenceSet, own: Scored, reference: Scored | None) -> Assessment:
    result = Assessment({}, {"prompt": [item.text for item in data.items]}, None)
    if before := _same_space(result, own, reference, "cosine_to_reference"):
        cosines = _cosines(own.vectors["texts"], before["texts"])
        result.main = result.columns["cosine_to_reference"] = cosines
        result.columns["answer"] = [f"cosine {cosine:.4f}" for cosine in cosines]
        result.measures["cosine_to_reference"] = closeness(cosines, groups_of(data.items))
    return result


def assess_pairs(data: ReferenceSet, own: Scored, reference: Scored | None) -> Assessment:
    groups = groups_of(data.items)
    similarity = _cosines(own.vectors["text1"], own.vectors["text2"])
    columns = {
        "prompt": [f"{item.text1}\n{item.text2}" for item in data.items],
        "answer": [f"{value:.4f}" for value in similarity],
        "similarity": similarity,
    }
    result = Assessment({}, columns, None)
    if data.labelled:
        truth = np.array([item.score for item in data.items])
        result.columns["expected"] = [f"{score:g}" for score in truth]
        result.measures["spearman"] = spearman(similarity, truth, groups)
        result.main = -np.abs(_ranks(similarity) - _ranks(truth)) / truth.size
    if before := _same_space(result, own, reference, "cosine_to_reference"):
        cosines = np.mean([_cosines(own.vectors[side], before[side]) for side in ("text1", "text2")], axis=0)
        result.columns["cosine_to_reference"] = cosines
        result.measures["cosine_to_reference"] = closeness(cosines, groups)
        result.main = cosines if result.main is None else result.main
    return result


def assess_retrieval(data: ReferenceSet, own: Scored, reference: Scored | None) -> Assessment:
    groups = groups_of(data.items)
    ranking = _rank(data, own.vectors["queries"], own.vectors["corpus"])
    scores = {metric: getattr(ranking, metric) for metric in ("ndcg_at_10", "recall_at_10", "recall_at_100")}
    wanted = [max(item.relevant, key=item.relevant.get) for item in data.items]
    columns = {
        "prompt": [item.text for item in data.items],
        "answer": [_glimpse(data, document) for document in ranking.best],
        "expected": [_glimpse(data, document) for document in wanted],
    }
    result = Assessment(
        {name: Mean(scores[name], groups) for name in scores}, columns | scores, ranking.ndcg_at_10
    )
    if before := _same_space(result, own, reference, "ndcg_at_10_reference_index", "cosine_to_reference"):
        mixed = ranking if own is reference else _rank(data, own.vectors["queries"], before["corpus"])
        result.measures["ndcg_at_10_reference_index"] = Mean(mixed.ndcg_at_10, groups)
        queries, corpus = (_cosines(own.vectors[part], before[part]) for part in ("queries", "corpus"))
        everything = np.concatenate([queries, corpus])  # a fault may show only in long inputs
        result.measures["cosine_to_reference"] = closeness(everything, np.arange(everything.size))
        result.counts["cosine_to_reference"] = everything.size
        result.columns |= {"ndcg_at_10_reference_index": mixed.ndcg_at_10, "cosine_to_reference": queries}
    return result


def closeness(cosines: np.ndarray, groups: np.ndarray) -> Likeness:
    """The mean cosine to the reference's vectors.

    Rounding moves every vector a little, so unlike a flipped answer its size shows in any sample. The
    text that was not drawn is therefore put at three times the farthest distance seen, and at 0.1 or
    more, rather than at the far side of the sphere.
    """
    farthest = min(max(3 * float(1 - cosines.min()), LEAST_UNSEEN_DISTANCE), 2)
    interval = bounded_mean(cosines, groups, 1 - farthest, 1)
    return Likeness(interval, 1, farthest * unseen_share(groups))


def spearman(predicted: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> Pooled:
    codes = [np.unique(side, return_inverse=True)[1] for side in (predicted, truth)]

    def statistic(keep: np.ndarray) -> float:
        first, second = (_ranks_of_codes(side[keep]) - (keep.sum() + 1) / 2 for side in codes)
        scale = np.sqrt((first @ first) * (second @ second))
        return float(np.clip(first @ second / scale, -1, 1)) if scale else nan

    return Pooled(Jackknife.of(statistic, groups, swing=SPEARMAN_SWING), -1, 1)


def _ranks(values: np.ndarray) -> np.ndarray:
    return _ranks_of_codes(np.unique(values, return_inverse=True)[1])


def _ranks_of_codes(codes: np.ndarray) -> np.ndarray:
    """Ranks from 1, ties sharing their mean. Codes are sorted once, so a subset needs no new sort."""
    counts = np.bincount(codes)
    return (counts.cumsum() - (counts - 1) / 2)[codes]


def _same_space(
    result: Assessment, own: Scored, reference: Scored | None, *metrics: str
) -> dict[str, np.ndarray]:
    """The reference's vectors. Where they are of no use there are none, and `metrics` say why."""
    if reference and reference.model == own.model and _widths(reference) == _widths(own):
        return reference.vectors
    result.measures |= dict.fromkeys(metrics, Unavailable(OTHER_SPACE if reference else NO_REFERENCE))
    return {}


def _widths(scored: Scored) -> set[int]:
    return {vectors.shape[1] for vectors in scored.vectors.values()}


def _cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row. A zero vector is like nothing."""
    across, left, right = (
        np.einsum("ij,ij->i", a, b, dtype=float)
        for a, b in ((first, second), (first, first), (second, second))
    )
    return np.clip(across / np.maximum(np.sqrt(left * right), np.finfo(float).tiny), -1, 1)


def _nearest(queries: np.ndarray, corpus: np.ndarray) -> np.ndarray:
    """The rows of each query's nearest documents by cosine, best first; ties go to the earlier row."""
    rows, scores = np.empty((len(queries), 0), dtype=int), np.empty((len(queries), 0), dtype=np.float32)
    for start in range(0, len(corpus), CORPUS_BLOCK):
        block = corpus[start : start + CORPUS_BLOCK].astype(np.float32)
        block /= np.maximum(np.linalg.norm(block, axis=1, keepdims=True), np.finfo(np.float32).tiny)
        scores = np.hstack([scores, queries.astype(np.float32) @ block.T])
        rows = np.hstack([rows, np.tile(np.arange(start, start + len(block)), (len(queries), 1))])
        depth = min(DEPTH, scores.shape[1])
        cut = np.partition(scores, -depth, axis=1)[:, -depth]
        order = np.empty((len(queries), depth), dtype=int)
        for query, row in enumerate(scores):
            near = np.flatnonzero(row >= cut[query])
            order[query] = near[np.argsort(-row[near], kind="stable")[:depth]]
        rows, scores = np.take_along_axis(rows, order, 1), np.take_along_axis(scores, order, 1)
    return rows


def _rank(data: ReferenceSet, queries: np.ndarray, corpus: np.ndarray) -> Ranking:
    """As trec_eval: the gain is the grade, and a relevant document counts though the corpus lacks it."""
    ids, discounts = list(data.corpus), 1 / np.log2(np.arange(2, 12))
    best, scores = [], []
    for start in range(0, len(queries), QUERY_BLOCK):
        block = slice(start, start + QUERY_BLOCK)
        for item, rows in zip(data.items[block], _nearest(queries[block], corpus), strict=True):
            gains = np.array([item.relevant.get(ids[row], 0) for row in rows])
            ideal = sorted(item.relevant.values(), reverse=True)[:10]
            ndcg = gains[:10] @ discounts[: gains.size] / (ideal @ discounts[: len(ideal)])
            found = np.array([np.count_nonzero(gains[:10]), np.count_nonzero(gains)])
            best.append(ids[rows[0]])
            scores.append([min(ndcg, 1), *found / len(item.relevant)])
    return Ranking(best, *np.transpose(scores))


def _glimpse(data: ReferenceSet, document: str) -> str:
    return f"{document}: {data.corpus.get(document, '')[:200]}"
