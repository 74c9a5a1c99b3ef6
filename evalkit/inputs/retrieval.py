"""A retrieval set in the BEIR layout: corpus, queries, and judgements under qrels/."""

import hashlib
from pathlib import Path

import numpy as np

from evalkit.core.errors import InputError, suggest
from evalkit.core.files import file_sha256
from evalkit.inputs.columns import clean
from evalkit.inputs.items import QueryItem, ReferenceSet
from evalkit.inputs.table import Table, read_table
from evalkit.study import SetSpec

_NAMES = {
    "id": ("_id", "id", "doc_id", "query_id", "qid"),
    "text": ("text", "content", "contents", "body", "passage", "query", "question"),
    "query_id": ("query_id", "qid", "query"),
    "corpus_id": ("corpus_id", "doc_id", "document_id", "pid"),
    "score": ("score", "relevance", "grade", "label"),
}
_EXPECTED = [name for names in _NAMES.values() for name in names]


def _file(folder: Path, *stems: str) -> Path | None:
    for stem in stems:
        found = sorted(folder.glob(f"{stem}.*"))
        if len(found) > 1:
            raise InputError(f"{folder}: has both {found[0].name} and {found[1].name}. Keep one.")
        if found:
            return found[0]
    return None


def _column(table: Table, ours: str, mapping: dict[str, str]) -> str:
    if not table.named:
        order = list(_NAMES)[:2] if ours in ("id", "text") else list(_NAMES)[2:]
        if table.frame.shape[1] == len(order):
            return table.frame.columns[order.index(ours)]
    if column := table.column(*filter(None, [mapping.get(ours)]), *_NAMES[ours]):
        return column
    raise InputError(
        f"{table.path}: needs a column '{_NAMES[ours][0]}'. Add a header, or map '{ours}' in 'columns'."
    )


def _texts(table: Table, mapping: dict[str, str]) -> dict[str, str]:
    ids, bodies = (table.frame[_column(table, ours, mapping)].map(clean) for ours in ("id", "text"))
    titles = table.frame["title"].map(clean) if "title" in table.frame else [""] * len(ids)
    texts: dict[str, str] = {}
    empty = []
    for row, (id_, title, body) in enumerate(zip(ids, titles, bodies, strict=True)):
        text = f"{title} {body}".strip()
        if not (id_ and text):
            empty.append(row)
        elif texts.setdefault(id_, text) != text:
            raise InputError(
                f"{table.where(row)}: the id '{id_}' belongs to another text already. Make ids unique."
            )
    if empty:
        table.notes.append(table.dropped(empty, "with no id or no text"))
    if not texts:
        raise InputError(f"{table.path}: no row has both an id and a text.")
    return texts


def _grades(table: Table, mapping: dict[str, str]) -> dict[str, dict[str, int]]:
    queries, documents = (
        table.frame[_column(table, ours, mapping)].map(clean) for ours in ("query_id", "corpus_id")
    )
    grades = table.numbers(column := _column(table, "score", mapping))
    if (wrong := grades != np.round(grades)).any():
        raise InputError(
            f"{table.where(int(wrong.argmax()), column)}: a grade is a whole number; 0 is not relevant."
        )
    relevant: dict[str, dict[str, int]] = {}
    for query, document, grade in zip(queries, documents, grades, strict=True):
        if grade > 0:
            relevant.setdefault(query, {})[document] = int(grade)
    return relevant


def read_retrieval(folder: Path, spec: SetSpec) -> ReferenceSet:
    """All of the queries, in the file's order."""
    for ours in spec.columns:
        if ours not in _NAMES:
            raise InputError(
                f"{folder}: a retrieval set has no column '{ours}' to map. {suggest(ours, _NAMES)}"
            )
    corpus_file, queries_file = _file(folder, "corpus"), _file(folder, "queries")
    if not (corpus_file and queries_file):
        raise InputError(
            f"{folder}: a retrieval set is a folder with corpus.jsonl, queries.jsonl and qrels/test.tsv."
        )
    qrels_file = _file(folder, "qrels/test", "qrels/dev", "qrels", "qrels/*")
    files = [corpus_file, queries_file, *filter(None, [qrels_file])]
    tables = [read_table(file, expected=[*_EXPECTED, *spec.columns.values()]) for file in files]
    for ours, theirs in spec.columns.items():  # one name serves all three files, so any may have it
        if not any(table.column(theirs) for table in tables):
            tables[0 if ours in ("id", "text") else -1].mapped(ours, theirs)
    corpus, queries = _texts(tables[0], spec.columns), _texts(tables[1], spec.columns)
    relevant = _grades(tables[2], spec.columns) if qrels_file else {}
    notes = [f"{table.path.name}: {note}" for table in tables for note in table.notes]
    if not qrels_file:
        notes.append("There is no qrels/test.tsv, so variants are only compared with the reference.")
    elif qrels_file.parent != folder and not qrels_file.name.startswith("test."):
        notes.append(f"The judgements are those in qrels/{qrels_file.name}.")
    judged = [document for query in queries for document in relevant.get(query, ())]
    absent = sum(document not in corpus for document in judged)
    if qrels_file and absent == len(judged):
        raise InputError(
            f"{qrels_file}: no query has a relevant document in the corpus. Check that the ids match."
        )
    items = [QueryItem(id_, id_, text, relevant.get(id_, {})) for id_, text in queries.items()]
    items = [item for item in items if item.relevant or not qrels_file]
    counts = {
        "Queries dropped for having no relevant document": len(queries) - len(items),
        "Judged queries that are not in the queries file": len(relevant.keys() - queries.keys()),
        "Relevant documents that are not in the corpus, and count as missed": absent,
    }
    notes += [f"{what}: {count:,}." for what, count in counts.items() if count]
    sha256 = hashlib.sha256("".join(map(file_sha256, files)).encode()).hexdigest()
    return ReferenceSet(spec, sha256, len(items), items, corpus=corpus, notes=notes)
