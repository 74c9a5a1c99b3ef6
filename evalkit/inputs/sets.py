"""A reference set, from its place in the study to the items that are scored."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from evalkit.core.errors import InputError
from evalkit.core.files import file_sha256
from evalkit.core.text_files import Text
from evalkit.inputs import locations, rows
from evalkit.inputs.cells import as_text
from evalkit.inputs.columns import clean, expected_names, find_columns
from evalkit.inputs.items import ChoiceItem, GenerateItem, Message, ReferenceSet, TextItem
from evalkit.inputs.retrieval import read_retrieval
from evalkit.inputs.table import parse_table, read_content, read_table
from evalkit.study import SetSpec

_TABLE_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl"}
_JSON_OBJECTS = re.compile(r'\s*\[?\s*\{\s*"')
_TEXT_HEADER = re.compile(r"(?i)([\w \"]*[,;\t])* *\"?text\"? *([,;\t][\w \"]*)*")


def _whole_order(total: int, spec: SetSpec, seed: int) -> list[int]:
    if spec.order == "file":
        return list(range(total))
    # RandomState's shuffle is frozen, so an upgrade of numpy does not change which items are scored.
    return np.random.RandomState(np.random.PCG64(seed)).permutation(total).tolist()


def scoring_order(total: int, spec: SetSpec, seed: int) -> list[int]:
    """The first `limit` of one seeded shuffle, so that raising the limit keeps what is already scored."""
    return _whole_order(total, spec, seed)[: spec.limit]


def _read_text(path: Path, mapping: dict[str, str]) -> tuple[Text, list[str]]:
    """The text and its paragraphs: a table's rows, or else what blank lines set apart, or else its lines."""
    content = read_content(path)
    if isinstance(content, Text) and not (mapping or _TABLE_SUFFIXES & set(map(str.lower, path.suffixes))):
        text, notes = content
        first_line = text[:200].partition("\n")[0]
        if not (
            _JSON_OBJECTS.match(text)
            or (_TEXT_HEADER.fullmatch(first_line) and re.search("[,;\t]", first_line))
        ):
            text = text.removesuffix("\n")  # as llama-perplexity does
            by_blank_lines = "\n\n" in text.strip()
            return Text(text, notes), re.split(r"\n\s*\n" if by_blank_lines else "\n", text)
    table = parse_table(path, content, expected_names("text", mapping))
    cells = find_columns(table, "text", mapping).cells("text")
    written = [as_text(cell) for cell in cells]
    if all(cell.endswith("\n") for cell in written if cell.strip()):
        # Lines of a raw file. The Hub's WikiText has an empty row where the file has a line of one space.
        return Text("".join(cell or " \n" for cell in written).removesuffix("\n"), table.notes), written
    paragraphs = [clean(cell) for cell in cells]
    if empty := [row for row, paragraph in enumerate(paragraphs) if not paragraph]:
        table.notes.append(table.dropped(empty, "with no text"))
    return Text("\n\n".join(filter(None, paragraphs)), table.notes), paragraphs


def _text_set(spec: SetSpec) -> ReferenceSet:
    if spec.path == locations.PYTHON_DOCS:
        content = Text(locations.python_docs(), [])
        paragraphs, sha256 = content.text.split("\n\n"), hashlib.sha256(content.text.encode()).hexdigest()
    else:
        path = locations.locate(spec.path)
        (content, paragraphs), sha256 = _read_text(path, spec.columns), file_sha256(path)
    texts = filter(None, map(str.strip, paragraphs))
    items = [TextItem(str(number), str(number), text) for number, text in enumerate(texts, 1)]
    if not items:
        raise InputError(f"{spec.path}: holds no text.")
    return ReferenceSet(spec, sha256, len(items), items, text=content.text, notes=content.notes)


def _table_set(spec: SetSpec) -> ReferenceSet:
    path = locations.locate(spec.path)
    table = read_table(path, expected=expected_names(spec.kind, spec.columns))
    columns = find_columns(table, spec.kind, spec.columns, templated=bool(spec.template))
    readers: dict[str, Any] = {
        "choice": rows.choice_items,
        "generate": rows.generate_items,
        "classify": rows.classify_items,
        "similarity": rows.pair_items,
    }
    items = readers[spec.kind](columns, spec)
    if repeats := len(items) - len({repr(replace(item, id="", group="")) for item in items}):
        table.notes.append(f"Items that repeat an earlier one, and were kept: {repeats:,}.")
    if spec.path == locations.SUPPORT_TRIAGE:
        table.notes.append(locations.SUPPORT_TRIAGE_NOTE)
    labels = rows.label_words(columns, spec) if spec.kind == "classify" else {}
    return ReferenceSet(spec, file_sha256(path), len(items), items, labels=labels, notes=table.notes)


def _after_system(messages: tuple[Message, ...]) -> int:
    return int(len(messages) > 1 and messages[0]["role"] == "system")


def _with_examples(item: Any, examples: list[Any], whole: ReferenceSet) -> Any:
    if isinstance(item, GenerateItem):
        turns: list[Message] = []
        for example in examples:
            answer = {"role": "assistant", "content": example.references[0]}
            turns += [*example.messages[_after_system(example.messages) :], answer]
        at = _after_system(item.messages)
        return replace(item, messages=(*item.messages[:at], *turns, *item.messages[at:]))
    # With `chat`, the system text is a message of its own, which only the model's template can write.
    parts = [whole.spec.system] if whole.spec.system and not whole.spec.chat else []
    for example in examples:
        right = (
            example.choices[example.answer] if isinstance(item, ChoiceItem) else whole.labels[example.label]
        )
        parts.append(f"{example.prompt} {right}")
    return replace(item, prompt="\n\n".join([*parts, item.prompt]))


def _set_aside_examples(whole: ReferenceSet, ordered: list[Any]) -> tuple[list[Any], list[Any]]:
    """Examples come from the far end of the order, so they stay the same whatever the limit."""
    spec = whole.spec
    if not whole.labelled:
        raise InputError(f"{spec.path}: 'few_shot' needs labels to show, and the set has none.")
    examples = ordered[::-1][: spec.few_shot]
    shown = {example.prompt for example in examples}
    rest = [item for item in ordered if item.prompt not in shown]
    if not rest:
        raise InputError(
            f"{spec.path}: 'few_shot' leaves none of the {len(ordered)} items to score. Lower it."
        )
    whole.notes.append(f"Items shown as examples, and so not scored: {len(ordered) - len(rest):,}.")
    return examples, rest


def load_set(spec: SetSpec, seed: int) -> ReferenceSet:
    """The whole file is checked, whatever the limit: raising it should bring no surprise."""
    if spec.path.startswith("builtin:"):
        locations.check_builtin(spec.path, spec.kind)
    if spec.kind == "retrieval":
        if spec.path.startswith("hf://"):
            raise InputError(
                f"{spec.path}: a retrieval set is a local folder. Download it, and give its path."
            )
        whole = read_retrieval(Path(spec.path), spec)
    else:
        whole = _text_set(spec) if spec.kind == "text" else _table_set(spec)
    ordered = [whole.items[at] for at in _whole_order(whole.total, spec, seed)]
    examples, ordered = _set_aside_examples(whole, ordered) if spec.few_shot else ([], ordered)
    items = ordered[: spec.limit]
    if examples or spec.system:
        items = [_with_examples(item, examples, whole) for item in items]
    return replace(whole, total=len(ordered), items=items)


def read_corpus(location: str) -> str:
    """A calibration text, from any location that a text set takes."""
    return load_set(SetSpec(name="calibration", kind="text", path=location, order="file"), 0).text
