"""Seeded searches for a file that is misread, or that fails with anything but a message."""

import csv
import io
import json
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from evalkit.core.errors import InputError
from evalkit.core.text_files import Text, decode
from evalkit.inputs.logs import read_log
from evalkit.inputs.table import parse_table
from evalkit.inputs.traffic import summarize

pytestmark = pytest.mark.slow

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=80, suppress_health_check=list(HealthCheck)
)
cells = st.text('ab7 ,;|\t"\né€', min_size=1, max_size=8).filter(lambda cell: cell == cell.strip())
WORDS = [
    "",
    "a",
    "A",
    "0",
    "1",
    "2",
    "-1",
    "1,5",
    "x|y",
    "[1]",
    "user",
    "10:00",
    "2024-03-13 10:00",
    "1710000000",
]
KEYS = [
    "question",
    "choices",
    "answer",
    "text",
    "label",
    "role",
    "content",
    "text1",
    "text2",
    "score",
    "time",
    "id",
]
scalars = st.sampled_from([*WORDS, None, True, 0, 1, 0.5, 10**30, float("nan")])
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=5,
)
records = st.lists(st.fixed_dictionaries({}, optional=dict.fromkeys(KEYS, values)), max_size=3)
junk = st.lists(st.sampled_from([*WORDS, *KEYS, *',,;\t\n\n"{}[]: ']), max_size=25).map("".join)


@seeded
@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
@example([("a", "if b:\n\tb")], "\t", "utf-8", "\n", csv.QUOTE_MINIMAL)
@example([("a", "b\na\tb")], "\t", "utf-8", "\n", csv.QUOTE_MINIMAL)
def test_what_a_csv_writer_saves_is_read_back(rows, delimiter, encoding, line_end, quoting):
    saved = io.StringIO()
    csv.writer(saved, delimiter=delimiter, lineterminator=line_end, quoting=quoting).writerows(
        [("text", "label"), *rows]
    )
    table = parse_table(Path("t"), decode(Path("t"), saved.getvalue().encode(encoding)), ["text", "label"])
    lines = filter(None, saved.getvalue().splitlines())
    spanning = [cell for row in rows for cell in row if "\n" in cell]
    both_fit = delimiter == "\t" and spanning and all(line.count("\t") == 1 for line in lines)
    if both_fit and not any("\n\t" in cell for cell in spanning):  # as a TSV file with no quoting would be
        assert "was read as text" in " ".join(table.notes)
    else:
        assert list(table.frame.itertuples(index=False, name=None)) == rows


@seeded
@given(
    st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=6),
    st.sampled_from([",.", ".,", " ,", "'."]),
)
def test_amounts_read_the_same_in_every_locale(cents, marks):
    written = [f"{amount / 100:,.2f}".translate(str.maketrans(",.", marks)) for amount in cents]
    table = parse_table(
        Path("t"), Text("".join(f"a;{cell}\n" for cell in ["price", *written]), []), ["a", "price"]
    )
    assert table.numbers("price").tolist() == [amount / 100 for amount in cents]


@seeded
@given(
    st.dates(datetime(2020, 1, 1).date(), datetime(2030, 1, 1).date()),
    st.lists(st.integers(0, 20 * 86_400), min_size=2, max_size=6, unique=True),
    st.sampled_from(["%d/%m/%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%Y-%m-%dT%H:%M:%S"]),
)
def test_dates_are_read_rightly_or_not_at_all(save, day, offsets_s, form):
    instants = [datetime(day.year, day.month, day.day) + timedelta(seconds=offset) for offset in offsets_s]
    path = save("time\n" + "".join(f"{at:{form}}\n" for at in instants))
    if "/" in form and all(at.day <= 12 for at in instants) and any(at.day != at.month for at in instants):
        with pytest.raises(InputError, match="date_order"):
            read_log(path)
    else:
        log = read_log(path)
        assert [log.start + timedelta(seconds=s) for s in log.requests["time_s"]] == sorted(instants)


@seeded
@given(st.lists(st.integers(0, 3000), max_size=40))
def test_the_peak_is_the_busiest_of_all_windows(tenths):
    ticks = np.sort([0, 3000, *tenths])
    busiest = max(((ticks >= start) & (ticks < start + 600)).sum() for start in ticks)
    requests = pd.DataFrame({"time_s": ticks / 10, "input_tokens": 1.0, "output_tokens": 1.0})
    assert summarize(requests, None).peak_rps == busiest / 60


@seeded
@given(records | junk | values.map(json.dumps) | st.binary(max_size=30))
def test_any_file_gives_sound_items_or_a_message(load, save, saved):
    for kind in ("text", "choice", "generate", "classify", "similarity"):
        with suppress(InputError):
            loaded = load(kind, saved)
            assert len({item.id for item in loaded.items}) == loaded.total > 0
    with suppress(InputError):
        assert read_log(save(saved)).requests["time_s"].is_monotonic_increasing
