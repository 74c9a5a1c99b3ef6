"""Generated texts, against the set's references or else against the reference variant's own outputs."""

import numpy as np

from evalkit.core.errors import StageError
from evalkit.inputs.items import ReferenceSet
from evalkit.stages.quality.measures import (
    NEEDS_LABELS,
    NO_REFERENCE,
    Assessment,
    Likeness,
    Unavailable,
    groups_of,
)
from evalkit.stages.quality.metrics import grade
from evalkit.stages.quality.scored import Scored
from evalkit.study.sets import EVALUATE_PREFIX


def assess_outputs(
    data: ReferenceSet, metrics: list[str], own: Scored, reference: Scored | None
) -> Assessment:
    outputs, groups = own.items["output"].tolist(), groups_of(data.items)
    columns = {"prompt": [item.messages[-1]["content"] for item in data.items], "answer": outputs}
    result = Assessment({}, columns, None)
    if empty := sum(not output.strip() for output in outputs):
        result.notes.append(f"{empty} of {len(outputs)} outputs are empty.")

    references: list[tuple[str, ...]] = []
    if data.labelled:
        references = [item.references for item in data.items]
        result.columns["expected"] = [" | ".join(texts) for texts in references]
    elif reference and reference.model == own.model:
        references = [(output,) for output in reference.items["output"]]
    obstacle = _obstacle(references, reference)

    for metric in metrics:
        standalone = metric == "valid_json"
        if obstacle and not standalone:
            result.measures[metric] = Unavailable(obstacle)
            continue
        try:
            measure, scores = grade(metric, outputs, references or [("",)] * len(outputs), groups)
        except StageError as error:
            result.measures[metric] = Unavailable(str(error))
            continue
        relative = not (data.labelled or standalone or metric.startswith(EVALUATE_PREFIX))
        result.measures[metric] = Likeness(measure.value, 1, measure.unseen) if relative else measure
        if scores is not None:
            result.columns[metric] = scores
    result.main = _main_scores(result, metrics)
    return result


def _obstacle(references: list[tuple[str, ...]], reference: Scored | None) -> str:
    if not references:
        return NEEDS_LABELS if reference else NO_REFERENCE
    if not any(text.strip() for texts in references for text in texts):
        return "All of the texts to compare with are empty, so matching them would show nothing."
    return ""


def _main_scores(result: Assessment, metrics: list[str]) -> np.ndarray | None:
    """The same metric for every variant: the first that scores single items."""
    first = next((metric for metric in metrics if not metric.startswith(EVALUATE_PREFIX)), "")
    return result.columns.get(first)
