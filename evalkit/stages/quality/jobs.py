"""What a variant has to compute for a set, and how its raw results become a `Scored`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from evalkit.core.errors import StageError
from evalkit.core.files import digest
from evalkit.inputs.items import ReferenceSet
from evalkit.inputs.labels import match_labels
from evalkit.runtimes.protocols import Prompt
from evalkit.stages.quality.scored import Scored
from evalkit.stages.quality.texts import Windows, character_spans, span_count

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Job:
    method: str  # as the worker knows it
    inputs: list[Any]
    batch_size: int  # what is lost at most, when a run is interrupted
    options: dict[str, Any] = field(default_factory=dict)


class Recipe(NamedTuple):
    jobs: list[Job]
    assemble: Callable[..., Scored]  # takes each job's rows


def _frame(data: ReferenceSet, rows: Rows) -> pd.DataFrame:
    return pd.DataFrame([{"item": item.id, **row} for item, row in zip(data.items, rows, strict=True)])


def window_recipe(windows: Windows, states: Path | None, is_reference: bool) -> Recipe:
    tokens = windows.tokens[windows.numbers].tolist()
    options = {"states": states, "is_reference": is_reference}

    def assemble(rows: Rows) -> Scored:
        frame = pd.DataFrame(rows).assign(bytes=windows.bytes[windows.numbers])
        frame.insert(0, "item", [str(number) for number in windows.numbers])
        return Scored(frame, tokenizer=digest(tokens), windows=len(windows.tokens))

    return Recipe([Job("windows", [(window, digest(window)) for window in tokens], 1, options)], assemble)


def span_recipe(data: ReferenceSet, seed: int) -> Recipe:
    spans = character_spans(data, seed)

    def assemble(rows: Rows) -> Scored:
        frame = pd.DataFrame(rows).assign(bytes=[len(text.encode()) for _, text in spans.values()])
        frame.insert(0, "item", [f"span {number}" for number in spans])
        return Scored(frame, tokenizer=digest("spans", frame["tokens"].tolist()), windows=span_count(data))

    return Recipe([Job("spans", list(spans.values()), 1)], assemble)


def _prompt(data: ReferenceSet, text: str) -> Prompt:
    system = [{"role": "system", "content": data.spec.system}] if data.spec.system else []
    return [*system, {"role": "user", "content": text}] if data.spec.chat else text


def language_recipe(data: ReferenceSet) -> Recipe:
    spec = data.spec
    if spec.kind == "generate":
        prompts = [item.prompt if spec.chat is False else list(item.messages) for item in data.items]
        job = Job("answers", prompts, 16, {"max_tokens": spec.max_tokens, "stop": spec.stop})
        return Recipe([job], lambda rows: Scored(_frame(data, rows)))
    questions = [
        (_prompt(data, item.prompt), [f" {text}" for text in getattr(item, "choices", data.labels.values())])
        for item in data.items
    ]

    def assemble(rows: Rows) -> Scored:
        frame = _frame(data, rows)
        if spec.kind == "classify":
            frame["prediction"] = _most_likely(frame.pop("logprobs"), list(data.labels))
        return Scored(frame)

    return Recipe([Job("choices", questions, 64 if spec.kind == "choice" else 16)], assemble)


def _most_likely(scores: pd.Series, labels: list[str]) -> list[str]:
    values = np.stack(scores.tolist())
    if not np.isfinite(values.max(axis=1)).all():
        raise StageError("It gave scores that are not finite, as a precision does when it overflows.")
    return [labels[index] for index in values.argmax(axis=1)]


def classifier_recipe(data: ReferenceSet, classes: list[str]) -> Recipe:
    labels = match_labels(data, classes)

    def assemble(rows: Rows) -> Scored:
        frame = _frame(data, rows)
        frame["prediction"] = _most_likely(frame.pop("vector"), labels)
        return Scored(frame)

    return Recipe([Job("vectors", [item.text for item in data.items], 256, {"role": "text"})], assemble)


def embedding_recipe(data: ReferenceSet) -> Recipe:
    def texts(attribute: str) -> list[str]:
        return [getattr(item, attribute) for item in data.items]

    if data.spec.kind == "retrieval":
        parts = {"queries": ("query", texts("text")), "corpus": ("document", list(data.corpus.values()))}
    elif data.spec.kind == "similarity":
        parts = {name: ("text", texts(name)) for name in ("text1", "text2")}
    else:
        parts = {"texts": ("text", texts("text"))}

    def assemble(*results: Rows) -> Scored:
        named = dict(zip(parts, results, strict=True))
        cut = np.any(
            [[row["truncated"] for row in rows] for name, rows in named.items() if name != "corpus"], axis=0
        )
        vectors = {name: np.stack([row["vector"] for row in rows]) for name, rows in named.items()}
        documents_cut = sum(row["truncated"] for row in named.get("corpus", ()))
        notes = [f"{documents_cut} of {len(data.corpus)} documents were truncated."] if documents_cut else []
        return Scored(_frame(data, [{"truncated": bool(one)} for one in cut]), vectors, notes=notes)

    return Recipe([Job("vectors", inputs, 256, {"role": role}) for role, inputs in parts.values()], assemble)
