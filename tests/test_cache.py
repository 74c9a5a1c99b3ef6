import os
import threading
import time

import pytest
from typer.testing import CliRunner

from evalkit.cli import app
from evalkit.core import host
from evalkit.core.errors import InputError
from evalkit.core.files import cache_dir, cached_file, digest
from evalkit.stages.quality.scoring import Store
from evalkit.workflows import cache

DAY_S = 86400


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("EVALKIT_CACHE", str(tmp_path))
    return tmp_path


def model(name):
    return cached_file("gguf", f"{digest(name)}-q8_0.gguf", lambda file: file.write_bytes(b"x" * 5000))


def age(root, days):
    for path in root.rglob("*"):
        os.utime(path, (time.time() - days * DAY_S,) * 2)


def test_pruning_goes_by_last_use_and_takes_an_entry_whole(root):
    folders = {name: cache_dir("scores") / digest(name) for name in ("idle", "used")}
    for name, folder in folders.items():
        model(name)
        Store(folder).add(["key"], [{"value": 1}])
    (root / "gguf" / f".{digest('broken')}-f16.gguf.0123abcd.partial").write_bytes(b"half")
    age(root, 40)
    kept = model("used")
    Store(folders["used"])
    assert len(cache.prune(30 * DAY_S)) == 3
    assert {entry.name for entry in cache.entries()} == {kept.name, digest("used")}
    assert not list(root.rglob(f"{digest('idle')}*"))
    assert model("idle").stat().st_size == 5000


def test_other_peoples_files_and_the_converter_stay(root):
    kept = [cache_dir("gguf") / "my-model.gguf", cache_dir("scratch") / "notes.txt", root / "thesis.tex"]
    for file in (*kept, converter := cache_dir("converter") / "0.3.38.zip"):
        file.write_text("content")
    ours = model("ours")
    cache.prune(0)
    assert all(file.exists() for file in (*kept, converter)) and not ours.exists()


@pytest.mark.parametrize("busy", [cache.in_use, lambda: host.cpu_turn(alone=False)])
def test_pruning_waits_for_a_run_and_spares_what_it_used_meanwhile(root, busy):
    idle, used = model("idle"), model("used")
    age(root, 1)
    pruning = threading.Thread(target=cache.prune, args=[60])
    with busy():
        pruning.start()
        pruning.join(0.3)
        assert pruning.is_alive() and idle.exists()
        model("used")
    pruning.join()
    assert used.exists() and not idle.exists()


def test_the_command_lists_and_removes_nothing_unless_asked(root):
    file = model("one")
    age(root, 40)
    listing = CliRunner().invoke(app, ["cache"]).output
    assert "5.06 kB" in listing and "40 days" in listing
    assert isinstance(CliRunner().invoke(app, ["cache", "--prune", "30"]).exception, InputError)
    assert file.exists()
    assert "Removed 1 entry, 5.06 kB." in CliRunner().invoke(app, ["cache", "--prune", "30d"]).output
    assert not file.exists()
