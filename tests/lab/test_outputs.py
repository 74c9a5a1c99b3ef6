import pandas as pd
import pytest
from bs4 import BeautifulSoup

from evalkit.core.tables import Table
from evalkit.run import Note, Run


def cells(shown):
    rows = BeautifulSoup(shown._repr_html_(), "html.parser").select("tbody tr")
    return [[cell.get_text().replace("\xa0", " ") for cell in row.select("td")] for row in rows]


@pytest.mark.parametrize(
    ("column", "value", "shown"),
    [
        ("size_bytes", 144_811_000, "145 MB"),
        ("ttft_ms_p50", 77.0148, "77 ms"),
        ("latency_ms_p95", 3081.2, "3.08 s"),
        ("cold_start_s", 1.234, "1.23 s"),
        ("decode_tokens_per_s", 1234.5, "1,230/s"),
        ("usd_per_month", 80.0, "$80"),
        ("utilization", 0.634, "63%"),
        ("perplexity", 19.1123, "19.11"),
        ("requests_per_month", 1314000.0, "1,314,000"),
    ],
)
def test_a_figure_takes_its_unit_from_its_column_or_its_metric(column, value, shown):
    assert cells(Table({column: [value]})) == [[shown]]
    long = Table({"variant": ["a"], "metric": [column], "value": [value], "n": [3]})
    assert cells(long) == [["a", column, shown, "3"]]
    assert cells(Table(long.pivot_table("value", "metric", "variant"))) == [[shown]]


def test_texts_are_whole_and_stay_text():
    text = "<b>costs</b> $5 or $6\n" + "word " * 60 + "end"
    assert cells(Table({"answer": [text, None]})) == [[text], [""]]


def test_a_selection_keeps_its_units_and_a_computation_does_not_claim_them():
    table = Table({"variant": ["a", "b"], "size_bytes": [2e8, 1e8]})
    assert cells(table[table["variant"] == "b"][["size_bytes"]]) == [["100 MB"]]
    assert table["size_bytes"].sum() == 3e8
    assert {type(table[["size_bytes"]] / 1e6), type(table.describe())} == {pd.DataFrame}


def test_a_long_table_says_that_it_is_cut():
    assert "The first 60 of 100 rows." in Table({"n": range(100)})._repr_html_()


def test_notes_read_as_sentences(tmp_path):
    run = Run(tmp_path)
    run.set_notes("speed", [Note("It <was> busy.", warning=True), Note("They tie.")])
    assert repr(run.notes()) == "Warning. It <was> busy.\nThey tie."
    assert "It &lt;was&gt; busy." in run.notes()._repr_html_() and run.notes()[0].warning
