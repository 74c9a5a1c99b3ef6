"""From a row to what the model reads: templates, and conversations given in the file."""

from collections.abc import Mapping
from string import Formatter
from typing import Any

from evalkit.core.errors import InputError, suggest
from evalkit.inputs.cells import fold
from evalkit.inputs.columns import Columns, clean, decoded
from evalkit.inputs.items import Message

CHOICE = "Question: {question}\nAnswer:"
CLASSIFY = "Text: {text}\nLabel:"
PASSAGE = "{context}\n\nAnswer with a few words from the passage.\nQuestion: {prompt}\nAnswer:"
_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}


def template_parts(template: str) -> list[tuple[str, str | None]]:
    """Literal text, each with the placeholder after it. Unlike str.format, a name is only ever a column."""
    try:
        parts = list(Formatter().parse(template))
    except ValueError:
        raise InputError(
            "template: a brace is not matched. Write a literal brace twice, as {{ or }}."
        ) from None
    return [
        (literal, None if name is None else fold(name + (f":{form}" if form else "")))
        for literal, name, form, _ in parts
    ]


def render(template: str, columns: Columns, extra: Mapping[str, list[str]]) -> list[str]:
    """The template filled in for every row; empty for a row that has nothing to fill it with."""
    table, parts = columns.table, template_parts(template)
    values = {}
    for name in (name for _, name in parts if name is not None):
        if name in extra:
            values[name] = extra[name]
        elif column := columns.found.get(name) or table.column(name):
            values[name] = [clean(cell) for cell in table.frame[column]]
        else:
            known = dict.fromkeys([*columns.found, *extra, *table.frame.columns])
            raise InputError(
                f"{table.path}: the template uses {{{name}}}, but there is no such column. "
                f"{suggest(name, known)} Write a literal brace twice, as {{{{ or }}}}."
            )
    if not values:
        raise InputError(
            f"{table.path}: the template uses no column, so all prompts would be alike. Add {{NAME}}."
        )
    return [
        "".join(literal + (values[name][row] if name is not None else "") for literal, name in parts)
        if any(cells[row] for cells in values.values())
        else ""
        for row in range(len(table.frame))
    ]


def conversation(cell: Any, where: str) -> list[Message] | None:
    """The messages in a cell, or None if it holds anything else."""
    turns = decoded(cell)
    if not (
        isinstance(turns, list)
        and turns
        and isinstance(turns[0], dict)
        and {"role", "from"} & turns[0].keys()
    ):
        return None
    messages = []
    for turn in turns:
        turn = turn if isinstance(turn, dict) else {}
        role, content = (
            str(turn.get("role", turn.get("from"))).lower(),
            turn.get("content", turn.get("value")),
        )
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content):
            content = "\n".join(str(part["text"]) for part in content)
        role = _ROLES.get(role, role)
        if role not in ("system", "user", "assistant") or not isinstance(content, str):
            raise InputError(
                f"{where}: each message needs a 'role' (system, user or assistant) and text as its 'content'."
            )
        messages.append({"role": role, "content": content})
    return messages
