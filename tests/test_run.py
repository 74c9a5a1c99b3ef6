import json

import pandas as pd
import pytest

from evalkit.core.errors import InputError
from evalkit.core.files import atomic, cached_file
from evalkit.run import Run


def test_names_stay_text_in_a_spreadsheet_and_read_back_as_they_were(tmp_path):
    names = ["=1+1", "@sum", "-x", "'=quoted", "007", "NA"]
    Run(tmp_path).write_table("quality", pd.DataFrame({"variant": names, "delta": -0.5}))
    cells = [line.split(",")[0] for line in (tmp_path / "quality.csv").read_text().splitlines()[1:]]
    assert not any(cell.startswith(("=", "@", "-")) for cell in cells)
    table = Run(tmp_path).table("quality")
    assert list(table["variant"]) == names and set(table["delta"]) == {-0.5} and table["value"].isna().all()


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade evalkit"):
        _ = Run(tmp_path).manifest


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(tmp_path / "file") as partial:
        partial.write_text("ha")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "old")]


def test_a_cache_entry_is_made_once_and_again_when_damaged():
    made = []

    def make(file):
        made.append(file.write_text("whole"))

    entry = cached_file("gguf", "test-entry", make)
    assert cached_file("gguf", "test-entry", make) == entry and len(made) == 1
    entry.write_text("whol3")
    assert cached_file("gguf", "test-entry", make).read_text() == "whole"


@pytest.mark.parametrize(
    ("name", "content", "read"),
    [
        ("manifest.json", b'{"format_ver', lambda run: run.manifest),
        ("cost.csv", b"", lambda run: run.table("cost")),
        ("cost.csv", b"candidate;variant\nq8_0@box;q8_0\n", lambda run: run.table("cost")),
        ("records/items.parquet", b"PAR1 and no more", lambda run: run.records("items")),
    ],
)
def test_a_file_that_was_cut_short_or_saved_by_a_spreadsheet_is_named(tmp_path, name, content, read):
    (tmp_path / "records").mkdir()
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        read(Run(tmp_path))
