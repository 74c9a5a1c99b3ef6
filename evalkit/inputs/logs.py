"""A request log, from a table or a web server's access log, as arrival times and token counts."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evalkit.core.errors import InputError, suggest
from evalkit.core.files import file_sha256
from evalkit.core.text_files import Text, check_shape
from evalkit.inputs import wording as say
from evalkit.inputs.cells import as_texts
from evalkit.inputs.table import Table, parse_table, read_content
from evalkit.inputs.times import parse_times, unit_in_name
from evalkit.inputs.traffic import PEAK_WINDOW_S, breaks, show_moment, show_span, without_strays
from evalkit.study.workload import MAX_RATE_RPS, MAX_TOKENS, Workload

READ_OPTIONS = ("columns", "date_order", "time_unit")  # keys of a workload
MAX_YEARS = 100
_TIME_NAMES = (
    "timestamp", "arrival_time", "arrival", "arrived_at", "start_time", "started_at", "received_at",
    "created_at", "datetime", "time", "ts", "created", "time_iso8601", "time_local", "event_time", "epoch",
    "unix_time", "date", "t",
)  # fmt: skip
_NAMES = {
    "time": tuple(name + unit for name in _TIME_NAMES for unit in ("", "_utc", "_s", "_ms", "_us", "_ns")),
    "input_tokens": (
        "input_tokens", "prompt_tokens", "context_tokens", "input_length", "input_len", "prompt_length",
        "prompt_len", "request_tokens", "tokens_in", "in_tokens", "num_prefill_tokens", "num_input_tokens",
        "num_prompt_tokens", "input_token_count", "prompt_token_count", "usage.prompt_tokens",
        "usage.input_tokens", "response.usage.prompt_tokens",
    ),
    "output_tokens": (
        "output_tokens", "completion_tokens", "generated_tokens", "output_length", "output_len",
        "completion_length", "response_tokens", "tokens_out", "out_tokens", "num_decode_tokens",
        "num_output_tokens", "output_token_count", "usage.completion_tokens", "usage.output_tokens",
        "response.usage.completion_tokens",
    ),
}  # fmt: skip
_COUNT_NAMES = (
    "requests", "count", "request_count", "num_requests", "n_requests", "hits", "rps", "rpm", "qps",
)  # fmt: skip
_ACCESS_LINE = r'^[^\[{\n]*\[(?P<time>\d\d?/\w{3}/\d{4}[: ][^\]]+)\] +"(?P<method>[^ "]*)'


@dataclass
class RequestLog:
    requests: pd.DataFrame  # by time: time_s from the first request; input_tokens, output_tokens or NaN
    start: datetime | None  # the first request on the log's own clock, if it has dates
    notes: list[str]
    sha256: str


def _access_table(path: Path, text: str) -> Table:
    """The Common and Combined formats of Apache and nginx."""
    check_shape(path, text.count("\n"), 0)
    lines = pc.split_pattern(pa.scalar(text, pa.large_string()), "\n").values
    lines_at = np.flatnonzero(pc.match_substring_regex(lines, r"\S").to_numpy(zero_copy_only=False))
    found = pc.extract_regex(lines, _ACCESS_LINE).take(lines_at)
    table = Table(path, pa.table({"time": pc.struct_field(found, "time")}).to_pandas(), lines_at + 1)
    if others := pc.sum(pc.not_equal(pc.struct_field(found, "method"), "POST")).as_py():
        table.notes.append(
            f"Not POST requests, but counted: {others:,}. Filter out pages and health checks beforehand."
        )
    return table


def _read(path: Path, columns: Mapping[str, str]) -> Table:
    content = read_content(path)
    if isinstance(content, Text) and re.search(_ACCESS_LINE, content.text[:20_000], re.M):
        return _access_table(path, content.text)
    given = [name for name in columns.values() if not name.isdigit()]
    return parse_table(path, content, [*given, *(name for names in _NAMES.values() for name in names)])


def _looks_like(table: Table, column: str, pattern: str) -> bool:
    return bool(as_texts(table.frame[column].head(50)).str.match(pattern).any())


def _time_column(table: Table) -> str | None:
    """A `time` or `time_ms` of small numbers is more likely a latency, where there are dates beside it."""
    named = [column for name in _NAMES["time"] if (column := table.column(name))]
    if clocks := [column for column in named if _looks_like(table, column, r".*\d:\d\d|\d{8}|\d[.,]\d+[eE]")]:
        return clocks[0]
    for column in table.frame.columns if named else ():
        if _looks_like(table, column, r"\d+[-/.]\w+[-/.]\d+[T :]\d+:\d\d"):
            raise InputError(
                f"{table.path}: a request's time may be in '{column}' or in '{named[0]}'. "
                f"Say which, as in columns: {{time: {column}}}."
            )
    return next(iter(named), None)


def _find_columns(table: Table, columns: Mapping[str, str]) -> dict[str, str]:
    found = {ours: table.mapped(ours, theirs) for ours, theirs in columns.items()}
    if not table.named and not found:
        if table.frame.shape[1] not in (1, 3):
            raise InputError(
                f"{table.path}: has no header that evalkit knows. Add one (time, input_tokens, "
                "output_tokens), or give positions, as in columns: {time: 1, input_tokens: 2}."
            )
        found = dict(zip(_NAMES, table.frame.columns, strict=False))
        table.notes.append(f"The file has no header. Its columns were taken as {', '.join(found)}.")
    if "time" not in found and (column := _time_column(table)):
        found["time"] = column
    for ours, names in _NAMES.items():
        if ours not in found and (column := table.column(*names)) and column not in found.values():
            found[ours] = column
    if "time" not in found:
        raise InputError(
            f"{table.path}: no column of times among {', '.join(table.frame.columns[:20])}. "
            "Name one 'timestamp', or map it, as in columns: {time: NAME}."
        )
    counts = None if "time" in columns else table.column(*_COUNT_NAMES)
    if counts and (as_texts(table.frame[counts]) != "1").any():
        raise InputError(
            f"{table.path}: the column '{counts}' suggests that a row sums up many requests, but a log "
            "has a row for each. Give 'rate' and 'peak' instead; or, if a row is one request, say so "
            f"with columns: {{time: {found['time']}}}."
        )
    return found


def _join_date(table: Table, column: str) -> None:
    """Where the date and the time of day have a column each, put them together."""
    day = table.column("date", "day")
    if day and day != column and _looks_like(table, column, r"\d\d?:\d\d"):
        days = as_texts(table.frame[day]).str.removesuffix(" 00:00:00")
        clock = as_texts(table.frame[column])
        table.frame[column] = (days + " " + clock).mask((days == "") | (clock == ""), "")


def _tokens(table: Table, column: str | None) -> np.ndarray:
    if column is None:
        return np.full(len(table.frame), np.nan)
    tokens = table.numbers(column, whole=True)
    if (wrong := (tokens < 0) | (tokens > MAX_TOKENS)).any():
        raise InputError(
            f"{table.where(int(wrong.argmax()), column)}: {tokens[wrong.argmax()]:g} is not a count of "
            f"tokens (0 to {MAX_TOKENS:,}). Leave the cell empty if the count is unknown."
        )
    return tokens


def _token_notes(table: Table, found: dict[str, str], requests: pd.DataFrame) -> list[str]:
    notes: list[str] = []
    unused = [name for name in table.frame.columns if name not in found.values()]
    for ours in ("input_tokens", "output_tokens"):
        if ours not in found:
            notes.append(say.no_token_counts(ours, say.listed(unused)))
        elif unknown := int(requests[ours].isna().sum()):
            notes.append(f"{ours} is unknown for {unknown:,} of {len(requests):,} requests.")
    return notes


def _time_notes(time_s: np.ndarray) -> list[str]:
    notes, gaps_s = [], np.diff(time_s)
    if time_s[-1] < PEAK_WINDOW_S:
        notes.append(f"The log covers only {time_s[-1]:.3g} s, so its peak is taken to be its mean rate.")
    if (gaps_s == 0).any() and len(time_s) > 10 and not (time_s % 60).any():
        unit = "minute" if (time_s % 3600).any() else "hour" if (time_s % 86_400).any() else "day"
        notes.append(say.rounded_times(unit))
    if len(time_s) > 10 and gaps_s.max() > max(600, time_s[-1] / 5, 3 * np.partition(gaps_s, -2)[-2]):
        notes.append(
            f"One gap of {show_span(gaps_s.max())} is {gaps_s.max() / time_s[-1]:.0%} of the log, and counts "
            "as idle time. If nothing was logged then, or a date is wrong, give one unbroken stretch."
        )
    return notes


def _check_times(file: Path, time_s: np.ndarray, start: datetime | None) -> None:
    if not (span_s := time_s[-1]):
        raise InputError(f"{file}: a rate needs at least two requests at different times. Give a longer log.")
    if span_s > MAX_YEARS * 365 * 86_400:
        raise InputError(f"{file}: covers over {MAX_YEARS} years. Check its times, and their unit.")
    if len(time_s) / span_s > MAX_RATE_RPS:
        raise InputError(
            f"{file}: has over {MAX_RATE_RPS:,.0f} requests a second. Check the unit of its times."
        )
    if len(firsts := breaks(time_s)):
        row = firsts[np.argmax(time_s[firsts] - time_s[firsts - 1])]
        raise InputError(
            f"{file}: has no request for {show_span(time_s[row] - time_s[row - 1])}, from "
            f"{show_moment(start, time_s[row - 1])} to {show_moment(start, time_s[row])}, with {row:,} before and "
            f"{len(time_s) - row:,} after. That may be idle time, time that was not logged or wrong dates. "
            "Correct the dates, or keep one unbroken stretch. If it was idle, give 'rate' or 'bulk' instead."
        )


def read_log(
    path: str | os.PathLike[str],
    *,
    columns: Mapping[str, str] | None = None,
    date_order: str | None = None,
    time_unit: str | None = None,
) -> RequestLog:
    """The log has at least two requests at different times, so it always has a rate."""
    file, columns = Path(path), columns or {}
    for ours in columns:
        if ours not in _NAMES:
            raise InputError(f"{file}: 'columns' has the unknown key '{ours}'. {suggest(ours, _NAMES)}")
    table = _read(file, columns)
    found = _find_columns(table, columns)
    _join_date(table, found["time"])
    if table.column("hash_ids") and not (time_unit or unit_in_name(found["time"])):
        time_unit = "ms"
        table.notes.append("The log has the layout of the Mooncake traces, so its times were read as ms.")
    elapsed_s, start, zone_of = parse_times(table, found["time"], date_order, time_unit)
    if len(untimed := np.flatnonzero(np.isnan(elapsed_s))):
        table.notes.append(table.dropped(untimed, "with no time of a request"))
    order = np.argsort(elapsed_s, kind="stable")[: len(elapsed_s) - len(untimed)]
    timed = pd.DataFrame({"time_s": elapsed_s[order], "row": order})
    requests, start, strays = without_strays(timed, start)
    rows, time_s = requests.pop("row").to_numpy(), requests["time_s"].to_numpy()
    if strays and start and zone_of and (zone := zone_of(rows[0])):
        start = start.astimezone(zone)  # a stray's clock need not be the log's
    _check_times(file, time_s, start)
    requests["time_s"] = time_s = time_s.round(6)
    for ours in ("input_tokens", "output_tokens"):
        requests[ours] = _tokens(table, found.get(ours))[rows]
    notes = [*table.notes, *strays, *_time_notes(time_s), *_token_notes(table, found, requests)]
    return RequestLog(requests, start, notes, file_sha256(file))


def read_workload_log(workload: Workload) -> RequestLog | None:
    if not workload.log:
        return None
    log = read_log(
        workload.log, columns=workload.columns, date_order=workload.date_order, time_unit=workload.time_unit
    )
    workload.check_logged_rate(len(log.requests) / log.requests["time_s"].iloc[-1])
    return log
