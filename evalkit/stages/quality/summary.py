"""From every variant's raw results on one set to its metrics, their intervals, and each item's result."""

from dataclasses import replace
from math import isnan, nan
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from evalkit.core.errors import StageError
from evalkit.core.stats import UNKNOWN, Interval
from evalkit.inputs.items import ReferenceSet
from evalkit.run import TABLES
from evalkit.stages.quality.decisions import assess_choices, assess_classes
from evalkit.stages.quality.embeddings import assess_pairs, assess_retrieval, assess_texts
from evalkit.stages.quality.measures import (
    NO_REFERENCE,
    NOT_FINITE,
    UNDEFINED,
    Assessment,
    Likeness,
    Unavailable,
)
from evalkit.stages.quality.outputs import assess_outputs
from evalkit.stages.quality.scored import Scored
from evalkit.stages.quality.trivial import trivial_figures
from evalkit.stages.quality.windows import assess_windows
from evalkit.study.sets import METRICS

COLUMNS = [
    *(name for name in TABLES["quality"].split() if name != "machine"),
    "unseen",
    "note",
    "total",
    "trivial",
    "flaw",
]
ITEM_COLUMNS = ["variant", "item", "prompt", "answer", "reference_answer", "expected", "change"]
_FLAGS = {"truncated": "inputs were truncated", "cut_off": "outputs were cut off at max_tokens"}


class SetSummary(NamedTuple):
    table: pd.DataFrame  # COLUMNS, a row per variant and metric
    items: pd.DataFrame  # ITEM_COLUMNS, then raw results, scores and `group`; a row per variant and item
    notes: list[str]  # on the results; those on the file are the set's own


def summarize(
    data: ReferenceSet, metrics: list[str], scored: dict[str, Scored], reference: str
) -> SetSummary:
    """`metrics` are those of a `generate` set. `scored` may lack the reference; then nothing has a delta."""
    if reference in scored and not _is_finite(scored[reference]):
        # A divergence from it is not finite either, through no fault of the variant's.
        scored = {
            variant: replace(own, items=own.items.drop(columns="kl", errors="ignore"))
            for variant, own in scored.items()
        } | {reference: scored[reference]}
    usable = {variant: own for variant, own in scored.items() if _is_finite(own)}
    base = usable.get(reference)
    assessed = {}
    for variant, own in usable.items():
        comparable = base if base and _family(base) == _family(own) else None
        _check_order(data, variant, own, comparable)
        assessed[variant] = _assess(data, metrics, own, comparable)
    names = metrics if data.spec.kind == "generate" else METRICS[data.spec.kind]
    measured = [name for name in names if any(name in one.measures for one in assessed.values())]
    failure = Assessment(dict.fromkeys(measured or names, Unavailable(NOT_FINITE)), {}, None)

    rows, frames, notes = [], [], []
    for variant, own in scored.items():
        result = assessed.get(variant, failure)
        before = assessed[reference] if base and _family(base) == _family(own) else None
        place = {"variant": variant, "set": data.spec.name, "total": own.windows or data.total}
        rows += [place | _row(metric, len(own.items), result, before) for metric in result.measures]
        frames.append(_items(variant, own, result, before).assign(group=_groups(data, own)))
        flagged = {text: int(own.items[flag].sum()) for flag, text in _FLAGS.items() if flag in own.items}
        found = [f"{count} of {len(own.items)} {text}." for text, count in flagged.items() if count]
        found += result.notes if variant in assessed else ["its results are not finite, and were not used."]
        notes += [f"{data.spec.name}, {variant}: {note}" for note in found]
    items = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=ITEM_COLUMNS)
    table = pd.DataFrame(rows, columns=COLUMNS).astype({"flaw": object})
    if base:
        figures, records = (frame[frame["variant"] == reference] for frame in (table, items))
        table.update(trivial_figures(figures, records, data.spec.kind, data))
    return SetSummary(table, items, notes)


def _family(scored: Scored) -> str:
    """What was made of the set. A text set is read by language models, encoders and classifiers alike."""
    return next((name for name in ("nll", "prediction") if name in scored.items), "other")


def _assess(data: ReferenceSet, metrics: list[str], own: Scored, reference: Scored | None) -> Assessment:
    if _family(own) == "nll":
        return assess_windows(own, reference)
    if data.spec.kind == "generate":
        return assess_outputs(data, metrics, own, reference)
    assess = {
        "text": assess_classes if _family(own) == "prediction" else assess_texts,
        "choice": assess_choices,
        "classify": assess_classes,
        "similarity": assess_pairs,
        "retrieval": assess_retrieval,
    }[data.spec.kind]
    return assess(data, own, reference)


def _is_finite(scored: Scored) -> bool:
    """An argmax over NaN picks the first answer, which would pass for a result."""
    arrays = [*scored.vectors.values(), *scored.items.get("kl", ())]
    arrays += [scored.items.get("nll", 0), [np.max(row) for row in scored.items.get("logprobs", ())]]
    return all(np.isfinite(np.asarray(array).sum(dtype=float)) for array in arrays)


def _check_order(data: ReferenceSet, variant: str, own: Scored, reference: Scored | None) -> None:
    """Results are paired by position, so any slip would be a silent wrong number."""
    ids = own.items["item"].tolist()
    if _family(own) != "nll":
        wanted = [item.id for item in data.items]
    else:
        wanted = (
            reference.items["item"].tolist() if reference and reference.tokenizer == own.tokenizer else ids
        )
    if ids != wanted or not ids:
        raise StageError(f"{data.spec.name}: the results of {variant} are not for the set's items, in order.")


def _row(metric: str, count: int, own: Assessment, reference: Assessment | None) -> dict[str, Any]:
    measure = own.measures[metric]
    value, delta, note = measure.value, UNKNOWN, ""
    if isinstance(measure, Unavailable):
        note = measure.reason
    elif isnan(value.value):
        note = UNDEFINED
    elif own is reference:
        delta = Interval(0, 0, 0)
        if isinstance(measure, Likeness):
            value = Interval(measure.perfect, measure.perfect, measure.perfect)
    elif reference is None or isnan(reference.measures[metric].value.value):
        note = NO_REFERENCE
    elif not (note := own.unpaired.get(metric, "")):
        delta = measure.minus(reference.measures[metric])
    if isnan(value.low) and not note:
        note = "There are too few items for an interval."
    return {
        "metric": metric,
        **{name: float(end) for name, end in zip(("value", "low", "high"), value, strict=True)},
        "n": nan if isnan(value.value) else own.counts.get(metric, count),
        **{name: float(end) for name, end in zip(("delta", "delta_low", "delta_high"), delta, strict=True)},
        "unseen": float(measure.unseen),
        "note": note,
    }


def _groups(data: ReferenceSet, own: Scored) -> list[str]:
    """Kept so that two runs can be compared by the same intervals. Each window is a group of its own."""
    return own.items["item"].tolist() if _family(own) == "nll" else [item.group for item in data.items]


def _items(variant: str, own: Scored, result: Assessment, reference: Assessment | None) -> pd.DataFrame:
    frame = own.items.assign(
        variant=variant, prompt="", answer="", reference_answer="", expected="", change=nan
    )
    frame = frame.assign(**result.columns)
    if reference and not result.unpaired:
        frame["reference_answer"] = reference.columns.get("answer", "")
        if result.main is not None and reference.main is not None:
            frame["change"] = result.main - reference.main
    return frame[ITEM_COLUMNS + [name for name in frame if name not in ITEM_COLUMNS]]
