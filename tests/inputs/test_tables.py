import csv
import gzip
import io
import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from evalkit.core import text_files
from evalkit.core.errors import InputError
from evalkit.inputs.table import read_table

EXPECTED = ("text", "unit_price")
TEXTS = ["Café, “large”", "NA", "007", "no", 'say "None"', "two\nlines"]
PRICES = [1.5, 0.25, 1200.0, 3.0, 4.75, 6.0]
FRAME = pd.DataFrame({"text": TEXTS, "unit_price": PRICES})
CSV = FRAME.to_csv(index=False)


def workbook(**sheets):
    book, out = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(out)
    return out.getvalue()


SAVED_AS = {
    "csv": CSV,
    "bom": CSV.encode("utf-8-sig"),
    "utf-16": FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "windows-1252": CSV.encode("cp1252"),
    "crlf": CSV.replace("\n", "\r\n"),
    "gzip": gzip.compress(CSV.encode()),
    "all quoted": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "excel's hint": "sep=|\n" + FRAME.to_csv(index=False, sep="|"),
    "title": "Price list\nExported:,2024-01-05\n\n" + CSV,
    "empty rows": "\n" + CSV.replace("NA,", ",\n \nNA,") + ",\n\n",
    "untidy header": CSV.replace("text,unit_price", " TEXT , Unit Price "),
    "two files joined": CSV.replace("007", "text,unit_price\n007"),
    "fenced": f"```csv\n{CSV}```\n",
    "json lines": FRAME.to_json(orient="records", lines=True),
    "json array": FRAME.to_json(orient="records", indent=2),
    "json wrapper": json.dumps({"version": 1, "data": FRAME.to_dict("records")}),
    "json columns": json.dumps(FRAME.to_dict("list")),
    "json by pandas": FRAME.to_json(),
    "json split": FRAME.to_json(orient="split"),
    "parquet": FRAME.to_parquet(),
    "gzipped parquet": gzip.compress(FRAME.astype({"text": "category"}).to_parquet()),
    "xlsx": workbook(
        About=[["Read me"]], Data=[["Prices"], [], ["Text", "Unit price"], *FRAME.to_numpy().tolist()]
    ),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_every_way_of_saving_gives_the_same_table(save, way):
    table = read_table(save(SAVED_AS[way]), expected=EXPECTED)
    assert list(table.frame.columns) == ["text", "unit_price"]
    assert table.frame["text"].tolist() == TEXTS
    assert table.numbers("unit_price").tolist() == PRICES


@pytest.mark.parametrize(
    ("way", "note"),
    [
        ("windows-1252", "read as cp1252"),
        ("title", "Dropped 2 rows above the table (lines 1, 2)"),
        ("two files joined", "Dropped 1 row repeating the header (line 4)"),
        ("xlsx", "not 'About'"),
    ],
)
def test_what_was_left_out_or_assumed_is_noted(save, way, note):
    assert note in " ".join(read_table(save(SAVED_AS[way]), expected=EXPECTED).notes)


def test_a_message_names_the_line_in_the_file(save):
    table = read_table(save('Title\n\ntext,unit_price\n"a\nb",1\n\nc,much\n'), expected=EXPECTED)
    with pytest.raises(InputError, match="line 7, column 'unit_price': 'much' is not a number"):
        table.numbers("unit_price")


@pytest.mark.parametrize("texts", [['"Hello," she said', "plain"], ['"opens', "between", 'closes"']])
def test_quotes_in_an_unquoted_tsv_are_text(save, texts):
    table = read_table(
        save("text\tunit_price\n" + "".join(f"{text}\t1\n" for text in texts)), expected=EXPECTED
    )
    assert table.frame["text"].tolist() == texts


def test_the_rule_under_a_markdown_header_is_no_row(save):
    table = read_table(save("| text | unit_price |\n|---|--:|\n| a | 1 |\n"), expected=EXPECTED)
    assert table.numbers("unit_price").tolist() == [1]


def test_commas_in_a_file_of_one_column_are_text(save):
    table = read_table(save("text\nWell, yes\nNo, no\nSo, then\n"), expected=EXPECTED)
    assert table.frame["text"].tolist() == ["Well, yes", "No, no", "So, then"]


@pytest.mark.parametrize("cut", ["text,unit_price\na,1\nb,2\nc", '{"text": "a"}\n{"text": "b"}\n\n{"te'])
def test_a_last_line_cut_short_is_dropped_and_counted(save, cut):
    table = read_table(save(cut), expected=EXPECTED)
    assert table.frame["text"].tolist() == ["a", "b"]
    assert table.notes == ["Dropped line 4, the last, which is cut short."]


@pytest.mark.parametrize(
    ("cells", "delimiter", "whole", "numbers"),
    [
        (["1.234", "5"], ",", False, [1.234, 5]),
        (["1,234", "5"], ";", False, [1.234, 5]),
        (["1,234", "5"], "\t", True, [1234, 5]),
        (["1.234", "5"], ";", True, [1234, 5]),
        (["374.000", "12.000"], ",", True, [374, 12]),
        (["1.234", "2,5"], ";", False, [1234, 2.5]),
        (["1,234.5", "$0.15"], "\t", False, [1234.5, 0.15]),
        (["1 234,5", "−2e3"], ";", False, [1234.5, -2000]),
        (["n/a", "", "7"], ",", False, [np.nan, np.nan, 7]),
    ],
)
def test_numbers_are_read_as_written(save, cells, delimiter, whole, numbers):
    rows = [EXPECTED, *(("a", cell) for cell in cells)]
    table = read_table(save("".join(delimiter.join(row) + "\n" for row in rows)), expected=EXPECTED)
    np.testing.assert_array_equal(table.numbers("unit_price", whole=whole), numbers)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("text\tunit_price\na\t1,234\n", "line 2.*decimals or thousands"),
        ("text;unit_price\na;1.234\n", "line 2.*decimals or thousands"),
        ("text;unit_price\na;1.5\nb;2.5\nc;2,5\n", "line 4.*another decimal mark"),
        ("text,unit_price\na,1e999\n", "line 2.*infinite"),
        ("text,unit_price\na,1\nb, and c,2\n", "line 3: has 3 cells"),
        ('text,unit_price\na,1\n"b,2\nc,3\n', "line 3: a quoted cell"),
        ("text,unit_price,Text\na,1,b\n", "two columns are named 'text'"),
        ('{"text": "a"}\n{"text": \n{"text": "c"}\n', "not valid JSON.*starts on line 2"),
        ('{"text": "a", "text": "b"}\n', "'text' is given twice"),
        ('{"text": "\\ud83d"}\n', "half a character"),
        ('{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "several tables"),
        ('{"text": ' + "[" * 150 + "]" * 150 + "}", "nested more than 100 deep"),
        ("[" * 100_000, "nested more than 100 deep"),
        ("," * 3000 + "a\n", "more than 2,000 columns"),
        ("text,unit_price\n", "no rows"),
        ("", "empty"),
        (b"\x89PNG\0\0", "not text"),
        (SAVED_AS["gzip"][:-9], "gzip data is damaged"),
        (SAVED_AS["parquet"][:-9], "Parquet data is damaged"),
        (SAVED_AS["xlsx"][:-30], "no readable xlsx"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_what_cannot_be_read_for_certain_is_refused(save, saved, cause):
    with pytest.raises(InputError, match=cause):
        read_table(save(saved), expected=EXPECTED).numbers("unit_price")


def test_a_gzip_bomb_is_refused_before_its_end(save):
    bomb = gzip.compress(b"0" * 10**7) * 10 + b"damage that is never reached"
    with pytest.raises(InputError, match="200 times its size"):
        read_table(save(bomb))


def test_a_workbook_bomb_is_refused_unopened(save):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", b" " * 51 * 10**6)
    with pytest.raises(InputError, match="200 times its size"):
        read_table(save(packed.getvalue()))


@pytest.mark.parametrize("way", ["csv", "json lines", "parquet", "xlsx"])
def test_the_row_limit_holds_for_every_format(save, monkeypatch, way):
    monkeypatch.setattr(text_files, "MAX_ROWS", 5)
    with pytest.raises(InputError, match="more than 5 rows"):
        read_table(save(SAVED_AS[way]))


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(InputError, match=r"gone\.csv: no such file"):
        read_table(tmp_path / "gone.csv")
    with pytest.raises(InputError, match="is a folder"):
        read_table(tmp_path)


@pytest.mark.parametrize("byte", [b"\xff", b"\x81"])
def test_a_damaged_byte_is_never_read_in_silence(save, byte):
    table = read_table(save("text,unit_price\ncafé,1\nthé".encode() + byte + b",2\n"), expected=EXPECTED)
    assert list(table.frame["unit_price"]) == ["1", "2"]
    assert "not UTF-8" in table.notes[0] or "Damaged characters" in table.notes[0]


@pytest.mark.parametrize("last", [{}, {"Unit Price": 0.5}, {"extra": "x"}, {"text": ["a"]}])
def test_long_json_lines_read_as_an_array_does(save, last):
    rows = [{"text": "2024-01-01T00:00:00+01:00", "Unit Price": at} for at in range(20_001)]
    rows += [{"text": "007"} | last]
    lines, array = read_table(save(rows)), read_table(save(json.dumps(rows)))
    pd.testing.assert_frame_equal(lines.frame, array.frame, check_dtype=False)
    assert lines.lines[-1] == len(rows)


def test_full_width_digits_are_read_and_those_of_other_scripts_are_named(save):
    assert list(
        read_table(save("text,unit_price\na,１２．５\n"), expected=EXPECTED).numbers("unit_price")
    ) == [12.5]
    with pytest.raises(InputError, match="'१२' is not a number"):
        read_table(save("text,unit_price\na,१२\n"), expected=EXPECTED).numbers("unit_price")
