"""Whether a point or a comma marks the decimals. `1.200` is judged here, for study files and tables alike."""

import re
from collections.abc import Iterable

NUMBER_WITH = {  # by its decimal mark; the other mark may part thousands
    ".": r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)",
    ",": r"(?:(?:[1-9]\d{0,2}(?:\.\d{3})+|\d+)(?:,\d+)?|,\d+)",
}
CELL_WITH = {mark: rf"[+-]?{form}(?:[eE][+-]?\d+)?" for mark, form in NUMBER_WITH.items()}
OTHER_MARK = {".": ",", ",": "."}
# A typed quantity is read as in English, except where the other reading is as likely: a comma in what is quoted
# to three decimals, and a point in the rest, or one padded with a zero.
COMMA, POINT, PADDED_POINT = ",", r"\.", r"\.\d\d0"


def is_ambiguous(number: str) -> bool:
    """1.200 and 1,200 are each over a thousand somewhere, and a little over one elsewhere."""
    return not number.isdigit() and all(re.fullmatch(form, number) for form in NUMBER_WITH.values())


def beyond_doubt(number: str) -> str:
    """A number whose mark is for decimals, so written that none takes it for thousands: 1.2 or 1.1250."""
    if not is_ambiguous(number):
        return number
    number = number.replace(",", ".")
    return number.rstrip("0").rstrip(".") if number.endswith("0") else f"{number}0"


def _doubt(written: object, mark: str, cure: str) -> ValueError:
    return ValueError(f"in '{written}', '{mark}' may mark decimals or thousands. {cure}")


def refuse_ambiguous(quantity: object, doubtful: str) -> None:
    """A plain float was never written with a mark, and `1.250k` has no other reading."""
    found = re.match(r"(?i)[^\d.,]*(\d+([.,])\d+)(?![\d.,]|e[+-]?\d|\s*[kmb]\b)", str(quantity))
    if found and type(quantity) is not float and is_ambiguous(found[1]) and re.search(doubtful, found[1]):
        number, mark = found.groups()
        raise _doubt(quantity, mark, f"Write it like {beyond_doubt(number)} or {number.replace(mark, '')}.")


def _marks_shown(cells: Iterable[str]) -> set[str]:
    """The decimal marks that these cells prove to be in use."""
    fits = ([mark for mark, form in CELL_WITH.items() if re.fullmatch(form, cell)] for cell in cells)
    return {marks[0] for marks in fits if len(marks) == 1}


def commas_likely(cells: Iterable[str], delimiter: str) -> bool:
    return delimiter == ";" or "," in _marks_shown(cells)


def column_mark(cell: str, column: Iterable[str], table: Iterable[str], delimiter: str, whole: bool) -> str:
    """The decimal mark of a `column` whose cells fit both, as its `cell` does.

    `whole` numbers have no decimals but zeros. Semicolons come from places where 1.234 is a thousand. Else the
    other cells of the `table` may tell.
    """
    seen = "." if "." in cell else ","
    if whole and not all(other.endswith(f"{seen}000") for other in column if other):
        return OTHER_MARK[seen]
    if seen == "." and delimiter != ";":
        return "."
    if len(shown := _marks_shown(table)) == 1:
        return shown.pop()
    if seen == "," and delimiter == ";":
        return ","
    raise _doubt(cell, seen, "Remove the thousands marks, or add a 0 after the decimals.")
