"""What evalkit has to tell its user, as data: a code and its values, with the words that they make.

    @wording
    def grouped(count: int, column: str) -> str:
        return f"Items form {count:,} groups, by the column {column}."

    found = grouped(4, quoted("customer"))

Code asks for `found.code` and `found.values`, and never looks into the words.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import ParamSpec

LEFT_OUT = "(left out)"
_NAMING = ("candidate", "variant", "offer", "machine", "names")
_Values = ParamSpec("_Values")


class Finding(str):
    """It is its own sentence, so it can be shown and stored as it is. What is cut from it is a plain text."""

    code: str  # empty for a text of which nothing but the words is known
    values: Mapping[str, object]
    redacted: str  # without the user's own texts, for a report that leaves the team

    def __new__(
        cls, code: str, text: str, values: Mapping[str, object] | None = None, redacted: str | None = None
    ) -> "Finding":
        self = super().__new__(cls, text)
        self.code, self.values = code, values or {}
        self.redacted = str(text if redacted is None else redacted)
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return Finding, (self.code, str(self), self.values, self.redacted)

    @property
    def names(self) -> list[str]:
        """The candidates, variants, offers and machines that it is about: its values that are named so."""
        found = (self.values.get(key) for key in _NAMING)
        return [str(name) for each in found for name in (each if isinstance(each, list) else [each]) if name]

    @property
    def parts(self) -> list["Finding"]:
        """What it was `joined` from, or else itself."""
        parts = self.values.get("parts")
        return parts if isinstance(parts, list) else [self] if self else []

    def shareable(self) -> "Finding":
        """The same, with every private value left out."""
        values = {name: _shareable(value) for name, value in self.values.items()}
        return Finding(self.code, self.redacted, values)


NOTHING = Finding("", "")


def as_finding(text: str | None) -> Finding:
    return text if isinstance(text, Finding) else Finding("", text or "")


def _shareable(value: object) -> object:
    if isinstance(value, list):
        return [_shareable(each) for each in value]
    return value.shareable() if isinstance(value, Finding) else value


def _is_private(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_is_private, value))
    return isinstance(value, Finding) and value.redacted != value


def wording(words: Callable[_Values, str]) -> Callable[_Values, Finding]:
    """Makes a kind of finding from the function that words it. Its name is the code, and its arguments the values."""
    names = list(inspect.signature(words).parameters)
    by_name: Callable[..., str] = words

    @wraps(words)
    def find(*args: _Values.args, **keys: _Values.kwargs) -> Finding:
        values, redacted = dict(zip(names, args, strict=False), **keys), None
        if any(map(_is_private, values.values())):
            redacted = by_name(**{name: _shareable(value) for name, value in values.items()})
        return Finding(words.__name__, words(*args, **keys), values, redacted)

    return find


def private(text: str, instead: str = LEFT_OUT) -> Finding:
    """Marks a value that comes from the user's data: a column's name, a label, an id."""
    return Finding("private", text, redacted=instead)


def quoted(text: str) -> Finding:
    """A private value in quotes, which go with it."""
    return private(f"'{text}'")


def private_error(error: object) -> Finding:
    """A server's or a metric's error may quote what it was sent."""
    text = str(error)
    return private(text, f"an error {LEFT_OUT}{text[len(text.rstrip('.')) :]}")


def joined(parts: Iterable[Finding]) -> Finding:
    """Sentence after sentence, less the empty ones."""
    kept = [part for part in parts if part]
    if len(kept) < 2:
        return kept[0] if kept else NOTHING
    return Finding("joined", " ".join(kept), {"parts": kept}, " ".join(part.redacted for part in kept))


def headed(heading: str, said: str, *names: str) -> Finding:
    """`heading: said`, about `names`, or else about the heading. It has a code only if `said` has one."""
    found = as_finding(said)
    values = {"names": list(names or [heading]), "said": found}
    return Finding(found.code and "headed", f"{heading}: {found}", values, f"{heading}: {found.redacted}")
