"""The pieces of HTML that the report is made of. The templates escape every text that they are given."""

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from evalkit.core.jupyter import NOT_IN_REPORT
from evalkit.report.palette import colour

TEMPLATES = Path(__file__).with_name("templates")
NOTHING = Markup()
CLOSING = "</div>"
KERNEL_MARK = {"evalkit_kernel": uuid.uuid4().hex}  # on every output, to know this process's notebook by
_PHONE_LETTERS = 46  # a table that is wider is shown on a phone as a block for each row


class Cell(NamedTuple):
    text: str
    small: str = ""  # a second line, such as the interval
    hue: int | None = None  # for a variant's swatch
    badge: str = ""  # pass, fail, inconclusive, recommended or trust: the text is set as a verdict


Cells = list[Cell | str]


class Line(NamedTuple):
    cells: Sequence[Cell | str]
    note: str = ""  # runs under the whole row
    chosen: bool = False
    trusted: bool = False  # it passes only on trust


@cache
def asset(name: str) -> str:
    return (TEMPLATES / name).read_text(encoding="utf-8")


@cache
def _macros() -> Any:
    loader = jinja2.FileSystemLoader(TEMPLATES)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template("parts.html.j2", globals={"colour": colour, "asset": asset}).module


def part(name: str, *arguments: object, **options: object) -> Markup:
    """A macro of parts.html.j2."""
    return Markup(getattr(_macros(), name)(*arguments, **options))


def paragraph(text: str, quiet: bool = False) -> Markup:
    return part("paragraph", text, quiet) if text else NOTHING


def bullets(texts: Iterable[str], quiet: bool = False) -> Markup:
    distinct = list(dict.fromkeys(filter(None, texts)))
    return part("bullets", distinct, quiet) if distinct else NOTHING


def table(headings: Sequence[str], lines: Iterable[Line | Sequence[Cell | str]], words: int = 1) -> Markup:
    """The first `words` columns are text, and the rest figures. A column with nothing in it is left out."""
    rows = [line if isinstance(line, Line) else Line(line) for line in lines]
    cells = [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row.cells] for row in rows]
    kept = [index for index in range(len(headings)) if any(row[index].text for row in cells)]
    rows = [row._replace(cells=[own[index] for index in kept]) for row, own in zip(rows, cells, strict=True)]
    if not rows:
        return NOTHING
    texts = [
        [*headings[i].split(), *(text for own in cells for text in (own[i].text, own[i].small))] for i in kept
    ]
    letters = sum(max(map(len, column)) + 2 for column in texts)
    stacks = len(kept) > 3 and letters > _PHONE_LETTERS
    return part("table", [headings[index] for index in kept], rows, sum(i < words for i in kept), stacks)


def folded(summary: str, *content: Markup) -> Markup:
    return part("folded", summary, NOTHING.join(content)) if any(content) else NOTHING


def titled(title: str, *content: Markup) -> Markup:
    return part("titled", title, NOTHING.join(content)) if any(content) else NOTHING


def section(key: str, title: str, *content: Markup) -> Markup:
    return part("section", key, title, NOTHING.join(content)) if any(content) else NOTHING


def opening() -> str:
    """Each output in a notebook carries the style, which the exported page has only once.

    The last two classes keep MathJax from reading the text between two prices as a formula.
    """
    return f'<style>{asset("parts.css")}</style><div class="evalkit mathjax_ignore tex2jax_ignore">'


@dataclass(frozen=True)
class Shown:
    """Something for a notebook cell to end with. If it is empty, the cell shows nothing at all."""

    body: Markup
    text: str = ""  # for a terminal
    in_report: bool = True

    @property
    def html(self) -> str:
        return f"{opening()}{self.body}{CLOSING}"

    def __repr__(self) -> str:
        return self.text

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if self.body:
            marks = KERNEL_MARK | ({} if self.in_report else {NOT_IN_REPORT: "true"})
            display({"text/html": self.html, "text/plain": self.text}, raw=True, metadata=marks)
