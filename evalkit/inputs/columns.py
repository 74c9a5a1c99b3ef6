"""Which column of a set's table is the question, which the answer, and so on."""

import ast
import json
import re
import warnings
from collections import Counter
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from evalkit.core.errors import InputError, suggest
from evalkit.inputs.cells import as_text
from evalkit.inputs.table import Table

# For each kind, our name for a column and the others that it goes by, the likeliest first.
NAMES: dict[str, dict[str, tuple[str, ...]]] = {
    "text": {
        "text": (
            "content", "document", "article", "passage", "paragraph", "body", "sentence", "context", "prompt",
        ),
    },
    "choice": {
        "question": (
            "question.stem", "question_stem", "query", "prompt", "stem", "ctx", "goal", "input", "text",
            "sentence", "message",
        ),
        "choices": ("question.choices", "options", "endings", "alternatives", "candidates"),
        "answer": (
            "answer_key", "label", "gold", "correct", "correct_answer", "answer_index", "answer_idx",
            "target", "solution",
        ),
        "context": ("passage",),
    },
    "generate": {
        "prompt": (
            "messages", "conversations", "instruction", "question", "input", "inputs", "query", "problem",
            "source", "article", "document", "dialogue", "text",
        ),
        "reference": (
            "references", "ideal", "answer", "answers", "target", "targets", "expected", "expected_output",
            "expected_answer", "reference_answer", "ground_truth", "gold", "output", "completion", "response",
            "summary", "highlights", "solution", "label",
        ),
        "context": ("passage", "input"),
    },
    "classify": {
        "text": (
            "sentence", "content", "message", "review", "utterance", "comment", "tweet", "body", "document",
            "input", "query", "question", "prompt",
        ),
        "label": (
            "category", "class", "intent", "sentiment", "target", "labels", "gold", "gold_label", "topic",
            "answer",
        ),
    },
    "similarity": {
        "text1": ("sentence1", "sentence_a", "text_a", "question1", "sent1", "s1"),
        "text2": ("sentence2", "sentence_b", "text_b", "question2", "sent2", "s2"),
        "score": ("similarity", "similarity_score", "relatedness_score", "label", "is_duplicate", "gold"),
    },
}  # fmt: skip
LABEL = {"choice": "answer", "generate": "reference", "classify": "label", "similarity": "score"}
# What numpy prints unlike Python: no comma between texts or mappings, and array(..., dtype=...) around a list.
_NUMPY_PRINTS = re.compile(
    r"""(?s)(?<!\\)('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(\s+(?=['"{]))?|array\(|(?<=\])(?:,\s*dtype=[^)]{1,20})?\)"""
)
_ID_NAMES = ("id", "idx", "uid", "qid", "question_id", "item_id")


@dataclass
class Columns:
    """A set's table, seen through our names."""

    table: Table
    found: dict[str, str]  # our name -> the table's
    spread: list[str]  # a choice set's columns, where each choice has its own

    def cells(self, ours: str) -> list[Any]:
        return (
            self.table.frame[self.found[ours]].tolist()
            if ours in self.found
            else [None] * len(self.table.frame)
        )

    def texts(self, ours: str) -> list[str]:
        return [clean(cell) for cell in self.cells(ours)]

    def where(self, row: int, ours: str) -> str:
        return self.table.where(row, self.found.get(ours))

    @property
    def unused(self) -> list[str]:
        used = {*self.spread, *self.found.values(), *(name.split(".")[0] for name in self.found.values())}
        return [name for name in self.table.frame.columns if name not in used]


def clean(cell: Any) -> str:
    """A cell as text. Spaces around one line are stray; in several lines they may be indentation."""
    if isinstance(cell, list) and all(isinstance(sentence, str) for sentence in cell):
        return " ".join(sentence.strip() for sentence in cell)
    text = as_text(cell)
    return text if "\n" in text and not text.isspace() else text.strip()


def _python_value(text: str) -> Any:
    """Python would join the texts in ['a' 'b'], which is how pandas saves a list that came from Parquet."""
    return ast.literal_eval(
        _NUMPY_PRINTS.sub(lambda found: (found[1] or "") + ("," if found[2] else ""), text)
    )


def decoded(cell: Any) -> Any:
    """The list or mapping in a CSV cell, as JSON or as pandas writes it; any other cell as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _python_value):
            try:
                with warnings.catch_warnings(action="ignore"):
                    return parse(cell.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return cell


def expected_names(kind: str, mapping: dict[str, str]) -> list[str]:
    given = [name for theirs in mapping.values() for name in theirs.split(",") if len(name.strip()) > 1]
    usual = [name for ours, others in NAMES[kind].items() for name in (ours, *others)]
    return [*usual, *(name for name in given if not name.strip().isdigit())]


def _spread_choices(table: Table) -> list[str]:
    """A, B, C ... or choice1, choice2 ... or option_a, option_b ..., as far as they run."""
    for stem in ("", "choice", "option", "answer", "ending", "sol", "alternative"):
        for marks in ("abcdefghijklmnopqrstuvwxyz", map(str, range(27)), map(str, range(1, 27))):
            names = []
            for mark in marks:
                if not (name := table.column(stem + mark)):
                    break
                names.append(name)
            if len(names) > 1:
                return names
    return []


def _by_position(table: Table, kind: str) -> Columns:
    names, wanted = list(table.frame.columns), [ours for ours in NAMES[kind] if ours != "context"]
    if kind == "choice" and len(names) > 3:
        table.notes.append("The file has no header. Its columns were taken as question, choices, answer.")
        return Columns(table, {"question": names[0], "answer": names[-1]}, names[1:-1])
    columns = Columns(table, dict(zip(wanted, names, strict=False)), [])
    fits = len(names) == len(wanted) or (kind in LABEL and len(names) == len(wanted) - 1)
    if fits and len(names) == 2 and kind in ("classify", "generate"):
        first, second = (columns.texts(ours) for ours in wanted)
        label_first = kind == "classify" and len(set(second)) > len(set(first))
        fits = not label_first and not all(map(str.isdigit, first))
    if not fits:
        example = ", ".join(f"{ours}: {place}" for place, ours in enumerate(wanted, 1))
        raise InputError(
            f"{table.path}: has no header that evalkit knows, and its columns are not plainly "
            f"{', '.join(wanted)}. Add a header, or give their positions, as in columns: {{{example}}}."
        )
    table.notes.append(f"The file has no header. Its columns were taken as {', '.join(columns.found)}.")
    return columns


def find_columns(table: Table, kind: str, mapping: dict[str, str], templated: bool = False) -> Columns:
    """With a template, the prompt may be made of other columns, so none is required for it."""
    if not table.named and not mapping:
        return _by_position(table, kind)
    usual = {ours: (ours, *others) for ours, others in NAMES[kind].items()} | {
        "id": _ID_NAMES,
        "group": ("group",),
    }
    columns = Columns(table, {}, [])
    for ours, theirs in mapping.items():
        if ours not in usual:
            raise InputError(
                f"{table.path}: a {kind} set has no column '{ours}' to map. {suggest(ours, usual)}"
            )
        if ours == "choices" and "," in theirs:
            columns.spread = [table.mapped(ours, name) for name in theirs.split(",")]
        else:
            columns.found[ours] = table.mapped(ours, theirs)
    if kind == "choice" and "question" not in mapping and (stem := table.column("question.stem")):
        columns.found["question"] = stem
    for ours, names in usual.items():
        taken = {*columns.found.values(), *columns.spread}
        free = (column for name in names if (column := table.column(name)) and column not in taken)
        if ours not in columns.found and ours not in mapping and (column := next(free, None)):
            columns.found[ours] = column
    if kind == "choice" and "choices" not in columns.found and not columns.spread and table.named:
        columns.spread = _spread_choices(table)
    optional = {"context", LABEL.get(kind), *(("prompt", "question", "text") if templated else ())}
    for ours in NAMES[kind]:
        if ours not in optional and ours not in columns.found and not (ours == "choices" and columns.spread):
            raise InputError(
                f"{table.path}: a {kind} set needs a column '{ours}', but has "
                f"{', '.join(name[:30] for name in table.frame.columns[:20])}. "
                f"Rename one, or map it, as in columns: {{{ours}: NAME}}."
            )
    return columns


def check_unlabelled(columns: Columns, kind: str, in_template: set[str]) -> str:
    """A set with no labels is allowed, but must not come from a label column that was overlooked."""
    ours = LABEL[kind]
    unused = [name for name in columns.unused if name not in in_template]
    names = [ours, *NAMES[kind][ours]]
    for name in unused:
        if ours not in columns.found and (
            get_close_matches(name, names, 1, 0.8) or ours in re.split(r"[\W_]", name)
        ):
            raise InputError(
                f"{columns.table.path}: has no column '{ours}'. If '{name}' is it, add "
                f"columns: {{{ours}: {name}}}; if not, rename it."
            )
    hint = f" If one of the unused columns ({', '.join(unused[:20])}) is the {ours}, map it with 'columns'."
    return "The set has no labels, so variants are only compared with the reference." + (
        hint if unused else ""
    )


def identities(columns: Columns) -> tuple[list[str], list[str]]:
    """Each row's id and group. Rows on one passage are a group."""
    ids = columns.texts("id")
    if "" in ids or len(set(ids)) < len(ids):
        if "id" in columns.found:
            problem = "empty" if "" in ids else f"repeated ('{Counter(ids).most_common(1)[0][0]}')"
            columns.table.notes.append(f"Items go by row number, since some of their ids are {problem}.")
        ids = [str(row) for row in range(1, len(ids) + 1)]
    first_of: dict[str, str] = {}
    shared = columns.texts("group" if "group" in columns.found else "context")
    groups = [
        first_of.setdefault(value, id_) if value else id_ for id_, value in zip(ids, shared, strict=True)
    ]
    if "group" in columns.found:
        columns.table.notes.append(
            f"Items form {len(set(groups)):,} groups, by the column '{columns.found['group']}'."
        )
    return ids, groups
