"""A column of times, in any of the ways that logs write them."""

import re
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evalkit.core.errors import InputError
from evalkit.core.findings import quoted
from evalkit.inputs import wording as say
from evalkit.inputs.cells import as_texts
from evalkit.inputs.table import Table

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_UNIT_IN_NAME = {
    "s": "s|secs?|seconds?", "ms": "ms|msecs?|millis|milliseconds?", "us": "us|µs|micros|microseconds?",
    "ns": "ns|nanos|nanoseconds?",
}  # fmt: skip
_EPOCH_RANGE_S = (946_684_800, 4_102_444_800)  # the years 2000 to 2099
_PARTS = (
    r"(?i)^\[?(?P<day>.+?)[T\s:,_\x{a0}]+(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r"(?:[\s\x{a0}\x{202f}]*(?P<half>[ap])\.?m\b\.?)?(?P<zone>.*?)(?: (?P<year>\d{4}))?\]?$"
)
_ZONE = re.compile(r"(?:Z|UTC|GMT)?\s*(?:([+-])(\d{1,2}):?(\d\d)?(?: \(?[A-Z ]+\)?)?)?", re.IGNORECASE)
_NAMED_MONTHS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d", "%d %b %y")
_EXAMPLE = "Write times like 2024-03-31T14:05:09Z"


class Times(NamedTuple):
    elapsed_s: np.ndarray  # since the earliest; NaN where the cell is empty
    start: datetime | None  # the earliest, on the log's own clock
    zone_of: Callable[[int], tzinfo | None] | None = None  # a row's, where the rows each state one


def unit_in_name(column: str) -> str | None:
    ending = re.split(r"[\W_]+", column.strip(")]"))[-1]
    return next((unit for unit, words in _UNIT_IN_NAME.items() if re.fullmatch(words, ending)), None)


def parse_times(table: Table, column: str, date_order: str | None, time_unit: str | None) -> Times:
    cells = table.frame[column]
    if pd.api.types.is_timedelta64_dtype(cells):
        return Times((cells - cells.min()).dt.total_seconds().to_numpy(), None)
    if pd.api.types.is_datetime64_any_dtype(cells) and cells.notna().any():
        return _from_instants(cells)
    if pd.api.types.is_numeric_dtype(cells) and cells.notna().any():
        return _from_numbers(table, column, time_unit)
    texts = as_texts(cells)
    given = (texts != "").to_numpy()
    if not given.any():
        raise InputError(f"{table.path}: the column '{column}' holds no times. Map another with 'columns'.")
    first = texts.iloc[given.argmax()]
    if re.fullmatch(r"20\d{6}(T\d{6}Z?|\d{6})", first):
        texts = texts.str.replace(r"^(\d{4})(\d\d)(\d\d)T?(\d\d)(\d\d)", r"\1-\2-\3 \4:\5:", regex=True)
    elif re.fullmatch(r"[+-]?[\d.,' \u00a0\u202f]+([eE][+-]?\d+)?", first) and not _date_fields(first):
        if (rounded := texts.str.fullmatch(r"\d[.,]\d{1,7}[eE]\+?(09|9|1\d)").to_numpy())[given].all():
            raise InputError(
                f"{table.where(int(rounded.argmax()), column)}: '{first}' was rounded, as spreadsheets do, "
                "and the time is lost. Export the column with all its digits."
            )
        return _from_numbers(table, column, time_unit)
    bare = given & ~texts.str.contains(":", regex=False).to_numpy()
    if 0 < bare.sum() < given.sum() / 2:  # some programs leave the time out at midnight
        texts = texts.mask(bare, texts + " 00:00")
        table.notes.append(
            f"Dates with no time of day, taken as midnight: {bare.sum():,}, "
            f"the first on {table.unit} {table.lines[bare.argmax()]}."
        )
    if bare.sum() < given.sum() / 2 and (times := _from_iso(texts if given.all() else texts.mask(~given))):
        return times
    return _from_parts(table, column, texts, date_order)


def _from_instants(instants: pd.Series) -> Times:
    start = instants.min()
    return Times((instants - start).dt.total_seconds().to_numpy(), start.to_pydatetime(warn=False))


def _from_iso(texts: pd.Series) -> Times | None:
    """The fast way, for a column that is ISO 8601 throughout, either all with a zone or all without."""
    first = texts.loc[texts.first_valid_index()]
    zoned = re.search(r":.*[Z+-]", first) is not None
    try:
        instants = pa.array(texts).cast(pa.timestamp("ns", "UTC" if zoned else None)).to_pandas()
    except pa.ArrowInvalid:
        return None
    start = pd.Timestamp(texts.iloc[instants.argmin()]).to_pydatetime(warn=False)
    return Times(_from_instants(instants).elapsed_s, start, lambda row: pd.Timestamp(texts.iloc[row]).tzinfo)


def _from_numbers(table: Table, column: str, time_unit: str | None) -> Times:
    """The size of an epoch time tells its unit. Nothing tells that of times counted from the start."""
    values = table.numbers(column)
    low, high = _EPOCH_RANGE_S
    earliest, middle = np.nanmin(values), np.nanmedian(values)
    epoch_unit = next((unit for unit, scale in _PER_SECOND.items() if low <= middle / scale < high), None)
    stated = time_unit or unit_in_name(column)
    if epoch_unit and stated in (None, epoch_unit):
        scale = _PER_SECOND[epoch_unit]
        if (stray := (values < low * scale) | (values >= high * scale)).any():
            raise InputError(
                f"{table.where(int(stray.argmax()), column)}: {values[stray.argmax()]:.0f} is not an epoch "
                f"time in {epoch_unit}, as most rows are. Correct it; or, if times count from the log's "
                "start, give 'time_unit'."
            )
        return Times((values - earliest) / scale, datetime.fromtimestamp(earliest / scale, UTC))
    if stated is None:
        raise InputError(
            f"{table.path}: the times in '{column}' ({earliest:g} to {np.nanmax(values):g}) are not epoch "
            "times, so their unit is unknown. Give 'time_unit' (s, ms, us or ns), or name the column "
            "time_s or time_ms. If they are a spreadsheet's dates, format them as dates."
        )
    if epoch_unit and earliest > middle / 2:
        raise InputError(
            f"{table.path}: the times in '{column}' are epoch times in {epoch_unit}, not in {stated}. "
            "Correct 'time_unit' or the column's name."
        )
    if len(values) > 20 and 1 / 3 < (np.diff(values) < 0).mean() < 2 / 3:
        table.notes.append(say.unordered_times(quoted(column)))
    return Times((values - earliest) / _PER_SECOND[stated], None)


def _date_fields(text: str) -> tuple[str, ...] | None:
    found = re.fullmatch(r"(\d{4}|\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4}|\d\d?)\.?", text)
    return found.groups() if found else None


def _date(text: str, order: str) -> date | None:
    text = re.sub(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +|,? at$|(?<=\d)(st|nd|rd|th)\b", "", text)
    forms: tuple[str, ...] = _NAMED_MONTHS
    if fields := _date_fields(text):
        day_month = "%d %m" if order == "day_first" else "%m %d"
        forms = ("%Y %m %d",) if len(fields[0]) == 4 else (f"{day_month} %Y", f"{day_month} %y")
    for form in forms:
        try:
            return datetime.strptime(" ".join(re.findall(r"\w+", text)), form).date()
        except ValueError:
            continue
    return None


def parse_days(table: Table, column: str, written: pd.Series, date_order: str | None) -> np.ndarray:
    """Days since 1970. A log has few different dates, so each is read once."""
    codes, texts = pd.factorize(written)

    def place(at: int) -> str:
        return f"{table.where(written.index[(codes == at).argmax()], column)}: '{texts[at][:40]}'"

    orders = [date_order] if date_order else ["day_first", "month_first"]
    readings = sorted(
        ([_date(text, order) for text in texts] for order in orders), key=lambda r: r.count(None)
    )
    if None in readings[0]:
        order = f" in the order {date_order}" if date_order else ", or not in the order of the other rows"
        raise InputError(f"{place(readings[0].index(None))} is not a date{order}. {_EXAMPLE}.")
    short = [fields for text in texts if (fields := _date_fields(text)) and max(map(len, fields)) == 2]
    if len({fields[2] for fields in short}) > len({fields[0] for fields in short}):
        raise InputError(f"{place(0)} seems to start with a two-digit year. {_EXAMPLE}.")
    if None not in readings[-1] and readings[0] != readings[-1]:
        at = next(at for at, day in enumerate(readings[0]) if day != readings[1][at])
        raise InputError(
            f"{place(at)} may be {readings[0][at]} or {readings[1][at]}, and no row settles which. "
            "Give 'date_order': day_first or month_first."
        )
    return np.array(readings[0], "datetime64[D]").astype(np.int64)[codes]


def _offsets_s(table: Table, column: str, written: pd.Series) -> np.ndarray | None:
    """Each row's offset from UTC; None for a log on one clock whose offset is not stated."""
    codes, zones = pd.factorize(written)
    if len(zones) == 1 and re.fullmatch("(?!Z|UTC|GMT)[A-Z]{0,5}", zones[0]):
        return None
    offsets = []
    for at, zone in enumerate(zones):
        if not (found := zone and _ZONE.fullmatch(zone)) or int(found[2] or 0) > 14:
            problem = f"the zone '{zone[:40]}' is unknown" if zone else "this time has no zone, but others do"
            raise InputError(
                f"{table.where(written.index[(codes == at).argmax()], column)}: {problem}. "
                "Give every time an offset such as +01:00, or none."
            )
        offsets.append((-60 if found[1] == "-" else 60) * (int(found[2] or 0) * 60 + int(found[3] or 0)))
    return np.array(offsets)[codes]


def _from_parts(table: Table, column: str, texts: pd.Series, date_order: str | None) -> Times:
    codes, _ = pd.factorize(texts.mask(texts == ""))
    distinct = texts[(texts != "") & ~pd.Series(codes).duplicated()]  # indexed by the first row of each
    found = pc.extract_regex(pa.array(distinct), _PARTS)

    def refuse(wrong: np.ndarray) -> None:
        if wrong.any():
            row = distinct.index[wrong.argmax()]
            raise InputError(
                f"{table.where(row, column)}: '{texts[row][:40]}' is not a date with a time of day. "
                f"{_EXAMPLE}."
            )

    def part(name: str) -> pd.Series:
        return pc.struct_field(found, name).to_pandas().set_axis(distinct.index)

    refuse(found.is_null().to_numpy(zero_copy_only=False))
    hour, minute, second = (
        ("0" + part(name)).str.replace(",", ".").astype("float64[pyarrow]").to_numpy(dtype=float)
        for name in ("hour", "minute", "second")
    )
    half = part("half").str.lower()
    twelve = (half != "").to_numpy()
    refuse((hour > np.where(twelve, 12, 23)) | (minute > 59) | (second >= 61))
    hour = np.where(twelve, hour % 12 + 12 * (half == "p").to_numpy(), hour)
    days = parse_days(table, column, (part("day") + " " + part("year")).str.strip(), date_order)
    offsets_s = _offsets_s(table, column, part("zone").str.strip())
    wall_s = (days - days.min()) * 86_400 + hour * 3600 + minute * 60 + second
    instants_s = wall_s if offsets_s is None else wall_s - offsets_s
    first = instants_s.argmin()

    def zone(at: int) -> tzinfo | None:
        return None if offsets_s is None else timezone(timedelta(seconds=int(offsets_s[at])))

    start = datetime(1970, 1, 1, tzinfo=zone(first)) + timedelta(int(days.min()), float(wall_s[first]))
    elapsed_s = np.where(codes < 0, np.nan, (instants_s - instants_s[first])[codes])
    return Times(elapsed_s, start, lambda row: zone(codes[row]))
