"""A table's rows as the items of a choice, generate, classify or similarity set."""

import math
import re
import unicodedata
from string import ascii_uppercase
from typing import Any

from evalkit.core.errors import InputError, suggest
from evalkit.inputs import prompts
from evalkit.inputs.choices import read_answers, read_options
from evalkit.inputs.columns import LABEL, Columns, check_unlabelled, clean, decoded, identities
from evalkit.inputs.items import ChoiceItem, ClassifyItem, GenerateItem, Message, PairItem
from evalkit.study import SetSpec

_NEEDS_INSTRUCTION = ("source", "article", "document", "dialogue")


def _in_template(columns: Columns, spec: SetSpec) -> set[str]:
    names = [name for _, name in prompts.template_parts(spec.template or "") if name]
    return {columns.found.get(name) or columns.table.column(name) or name for name in names}


def _kept(columns: Columns, spec: SetSpec, complete: list[bool], labelled: list[bool]) -> list[int]:
    """The rows that can be scored. A set has labels throughout or not at all; what is left out is noted."""
    table, label = columns.table, LABEL[spec.kind]
    rows = [row for row, whole in enumerate(complete) if whole]
    if not rows:
        needed = ", ".join(name for ours, name in columns.found.items() if ours not in (label, "id", "group"))
        raise InputError(f"{table.path}: every row has an empty cell among {needed}. Check 'columns'.")
    if len(rows) < len(complete):
        empty = [row for row, whole in enumerate(complete) if not whole]
        table.notes.append(table.dropped(empty, "with a needed cell empty"))
    bare = [row for row in rows if not labelled[row]]
    if len(bare) == len(rows):
        table.notes.append(check_unlabelled(columns, spec.kind, _in_template(columns, spec)))
        return rows
    if bare:
        table.notes.append(table.dropped(bare, f"with no {label}"))
    if columns.found.get(label) in _in_template(columns, spec):
        table.notes.append(f"The template shows the model the {label}, so scores may be too high.")
    return [row for row in rows if labelled[row]]


def _labels(columns: Columns, ours: str) -> list[str]:
    """The Hub's test splits withhold labels as -1, and pandas writes 1.0 for 1 in a column with gaps."""
    for row, cell in enumerate(columns.cells(ours)):
        if isinstance(cell, dict) or (isinstance(cell, list) and len(cell) > 1):
            raise InputError(f"{columns.where(row, ours)}: holds several values. Give one {ours} for a row.")
    labels = [
        clean(cell[0] if isinstance(cell, list) and cell else cell).strip() for cell in columns.cells(ours)
    ]
    if ours == "label" and all(re.fullmatch(r"(-?\d+\.0)?", label) for label in labels):
        labels = [label.removesuffix(".0") for label in labels]
    if ours == "label":
        labels = [unicodedata.normalize("NFC", label) for label in labels]  # é is one character or two
    return [""] * len(labels) if set(labels) == {"-1"} else labels


def choice_items(columns: Columns, spec: SetSpec) -> list[ChoiceItem]:
    options, answers = read_options(columns), _labels(columns, "answer")
    listed = ["\n".join(map("{}. {}".format, ascii_uppercase, one.texts)) for one in options]
    rendered = prompts.render(spec.template or prompts.CHOICE, columns, {"choices": listed})
    questions = columns.texts("question") if "question" in columns.found else rendered
    complete = [all(cells) for cells in zip(questions, rendered, listed, strict=True)]
    rows = _kept(columns, spec, complete, list(map(bool, answers)))
    given = {row: (answers[row], options[row]) for row in rows if answers[row]}
    right = read_answers(columns, given, spec.answer_base) if given else {}
    if "context" in columns.found and columns.found["context"] not in _in_template(columns, spec):
        columns.table.notes.append(
            "The prompts leave out the passage. To show it, put {context} in a 'template'."
        )
    ids, groups = identities(columns)
    return [
        ChoiceItem(ids[row], groups[row], questions[row], rendered[row], options[row].texts, right.get(row))
        for row in rows
    ]


def _references(cell: Any, several: bool) -> tuple[str, ...]:
    """A list is several references. Any other JSON value is one, as a model should write it."""
    listed = decoded(cell) if several else cell
    if isinstance(listed, dict) and isinstance(listed.get("text"), list):  # the Hub's layout of SQuAD
        listed = listed["text"]
    values = listed if isinstance(listed, list) else [cell]
    texts = (
        clean(value.get("text", value) if several and isinstance(value, dict) else value) for value in values
    )
    return tuple(dict.fromkeys(text.strip() for text in texts if text))


def _generate_template(columns: Columns, spec: SetSpec) -> str:
    column = columns.found.get("prompt")
    if spec.template:
        return spec.template
    if "context" in columns.found:
        return prompts.PASSAGE if column == "question" else "{prompt}\n\n{context}"
    if column in _NEEDS_INSTRUCTION and not spec.system:
        columns.table.notes.append(
            f"The prompts are the column '{column}' with no instruction. "
            "Add one with a 'template', such as \"Summarize in one sentence:\\n{prompt}\"."
        )
    return "{prompt}"


def generate_items(columns: Columns, spec: SetSpec) -> list[GenerateItem]:
    several = columns.found.get("reference", "").endswith("s")
    references = [_references(cell, several) for cell in columns.cells("reference")]
    if all(len(texts) == 1 and re.fullmatch(r"(?s)\[['\"].*\]", texts[0]) for texts in references):
        columns.table.notes.append(
            "Each reference looks like a list, and was taken as one text. "
            "If it is several references, name the column 'references'."
        )
    chats: list[list[Message] | None] = []
    asked = columns.texts("prompt")
    for row, cell in enumerate(columns.cells("prompt")):
        chats.append(chat := prompts.conversation(cell, columns.where(row, "prompt")))
        if chat is None:
            continue
        if chat[-1]["role"] == "assistant":
            references[row] = references[row] or _references(chat[-1]["content"], several=False)
            chat.pop()
        asked[row] = chat[-1]["content"] if chat else ""
    extra = {"prompt": asked, columns.found["prompt"]: asked} if "prompt" in columns.found else {}
    rendered = prompts.render(_generate_template(columns, spec), columns, extra)
    if not spec.template:
        contexts = columns.texts("context")
        rendered = [
            full if context else bare for full, bare, context in zip(rendered, asked, contexts, strict=True)
        ]
    complete = [bool(text and (bare or not extra)) for text, bare in zip(rendered, asked, strict=True)]
    ids, groups = identities(columns)
    items = []
    for row in _kept(columns, spec, complete, list(map(bool, references))):
        *earlier, last = chats[row] or [{"role": "user"}]
        messages = [*earlier, {**last, "content": rendered[row]}]
        if spec.system:
            others = earlier[1:] if earlier and earlier[0]["role"] == "system" else earlier
            messages = [{"role": "system", "content": spec.system}, *others, messages[-1]]
        items.append(GenerateItem(ids[row], groups[row], tuple(messages), references[row]))
    return items


def label_words(columns: Columns, spec: SetSpec) -> dict[str, str]:
    """Every label, with the words that a language model scores for it."""
    path, in_file = columns.table.path, sorted(set(_labels(columns, "label")) - {""})
    unworded = [label for label in in_file if label not in spec.labels]
    if unworded and (stray := [label for label in spec.labels if label not in in_file]):
        raise InputError(
            f"{path}: 'labels' has '{stray[0]}', but no row does. {suggest(stray[0], unworded[:20])}"
        )
    words = {
        label: spec.labels.get(label, label.replace("_", " ")) for label in sorted({*in_file, *spec.labels})
    }
    first_read_as: dict[str, str] = {}
    for label, word in words.items():
        read_as = " ".join(unicodedata.normalize("NFKC", word).casefold().split()).removesuffix(".")
        if (first := first_read_as.setdefault(read_as, label)) != label:
            raise InputError(
                f"{path}: the labels '{first}' and '{label}' read the same. "
                "Spell them alike if they are one class, or tell them apart with 'labels'."
            )
    return words


def classify_items(columns: Columns, spec: SetSpec) -> list[ClassifyItem]:
    labels = _labels(columns, "label")
    listed = [", ".join(label_words(columns, spec).values())] * len(labels)
    rendered = prompts.render(spec.template or prompts.CLASSIFY, columns, {"labels": listed})
    texts = columns.texts("text") if "text" in columns.found else rendered
    rows = _kept(
        columns, spec, [all(cells) for cells in zip(texts, rendered, strict=True)], list(map(bool, labels))
    )
    ids, groups = identities(columns)
    return [
        ClassifyItem(ids[row], groups[row], texts[row], rendered[row], labels[row] or None) for row in rows
    ]


def pair_items(columns: Columns, spec: SetSpec) -> list[PairItem]:
    pairs = list(zip(columns.texts("text1"), columns.texts("text2"), strict=True))
    scores: list[float | None] = [None] * len(pairs)
    if "score" in columns.found:
        scores = [
            None if math.isnan(score) else float(score)
            for score in columns.table.numbers(columns.found["score"])
        ]
    rows = _kept(columns, spec, list(map(all, pairs)), [score is not None for score in scores])
    ids, groups = identities(columns)
    return [PairItem(ids[row], groups[row], *pairs[row], scores[row]) for row in rows]
