"""records/findings.json: the findings behind the sentences in a run folder's other files.

Those files hold only words. A reader looks a whole sentence up here, to learn its code and values, and how
it reads without the user's texts.
"""

import json
import math
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from evalkit.core.files import write_json
from evalkit.core.findings import LEFT_OUT, NOTHING, Finding, private_error

if TYPE_CHECKING:
    from evalkit.run.folder import Note, Run

_QUOTED = re.compile(r"(?<!\w)'.*?'(?!\w)", re.S)


def _file(run: "Run") -> Path:
    return run.path / "records" / "findings.json"


def _dumped(value: object) -> object:
    """A value that JSON has no form for is null."""
    if isinstance(value, Finding):
        values = _dumped(value.values)
        return {"code": value.code, "text": value, "values": values, "redacted": value.redacted}
    if isinstance(value, list | tuple):
        return [_dumped(each) for each in value]
    if isinstance(value, dict):
        return {name: _dumped(each) for name, each in value.items()}
    value = value.item() if isinstance(value, np.generic) else value
    plain = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return value if plain else None


def _read(run: "Run") -> dict[str, list[Finding]]:
    """By source. Without the file, or with a damaged one, every sentence is taken as an older folder's."""
    try:
        stored = dict(json.loads(_file(run).read_bytes(), object_hook=_finding))
        return {source: [each for each in stored[source] if isinstance(each, Finding)] for source in stored}
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _finding(entry: dict[str, Any]) -> Finding | dict[str, Any]:
    if entry.keys() != {"code", "text", "values", "redacted"}:
        return entry
    return Finding(entry["code"], entry["text"], dict(entry["values"]), entry["redacted"])


def store_findings(run: "Run", source: str, texts: Iterable[object]) -> None:
    """Replace what `source` stored before with those of `texts` that are findings."""
    before = _read(run)
    found = list(dict.fromkeys(text for text in texts if isinstance(text, Finding) and text.code))
    if found or before.get(source):
        write_json(_file(run), _dumped(before | {source: found}))


class StoredFindings:
    def __init__(self, run: "Run") -> None:
        self._run = run

    def of(self, text: object, on_data: bool = False) -> Finding:
        """The finding behind a note or a cell; NOTHING for an empty one.

        `on_data` says that it may be a remark on the user's data, as a note is.
        """
        if not (isinstance(text, str) and text):
            return NOTHING
        if isinstance(text, Finding) and text.code:
            return text
        return self._known.get(text) or self._unmarked(text, on_data)

    def notes(self, stage: str | None = None) -> list["Note"]:
        return [note._replace(text=self.of(note.text, on_data=True)) for note in self._run.notes(stage)]

    @cached_property
    def _known(self) -> dict[str, Finding]:
        stored = (each for source in _read(self._run).values() for each in source)
        return {each: each for each in (*stored, *self._errors)}

    @cached_property
    def _errors(self) -> list[Finding]:
        """Of variants that failed on the user's items, and of metrics from outside, whose names have a colon."""
        variants = self._run.table("variants").reindex(columns=["status", "error", "failed_in"])
        quality = self._run.table("quality").reindex(columns=["metric", "value", "note"])
        failed = variants[(variants["status"] == "failed") & (variants["failed_in"] != "quantize")]
        ungraded = quality[quality["metric"].astype(str).str.contains(":") & quality["value"].isna()]
        return [private_error(error) for error in (*failed["error"].dropna(), *ungraded["note"].dropna())]

    @cached_property
    def _names(self) -> str:
        """As a pattern. The longest first, so that a name counts whole."""
        names = self._run.table("cost")[["candidate", "variant", "offer", "machine"]].stack().dropna()
        return "|".join(map(re.escape, sorted(set(names), key=len, reverse=True))) or "(?!)"

    def _unmarked(self, text: str, on_data: bool) -> Finding:
        """An older folder has only the words, and so has a note that nobody marked. Here alone words are searched.

        Whatever stands in quotes is then taken for the user's own.
        """
        redacted = str(text)
        for error in self._errors:
            redacted = redacted.replace(error.rstrip("."), error.redacted.rstrip("."))
        if text.startswith("The reference"):  # every verdict on quality rests on it
            names = []
        elif heading := re.match(f"(?:On )?({self._names}):", text):
            names = [heading[1]]
        else:
            names = re.findall(rf"(?<![\w@-])(?:{self._names})(?![\w@-])", text)
        return Finding("", text, {"names": names}, _QUOTED.sub(LEFT_OUT, redacted) if on_data else redacted)
