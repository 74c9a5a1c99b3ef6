"""Bad luck: each fault gives a clear message, leaves no process behind, and loses no finished work."""

import errno
import os
import signal
from pathlib import Path

import pytest

from evalkit.run import Run
from evalkit.stages.quality.scoring import Store
from tests.commands import Started, command, until, write_study
from tests.steps import DOCS, take

pytestmark = pytest.mark.slow

SETS = [DOCS | {"limit": 150}]
NOTEBOOKS = ["01_quantize", "02_quality", "03_speed", "04_cost", "05_report"]


def busy_with(notebook, started, run):
    """A measuring stage once it has a worker, and the others once their kernel is up."""
    if not (run.path / "notebooks" / f"{notebook}.ipynb").exists():
        return []
    return started.alive("ipykernel" if notebook >= "04" else "runtimes.worker")


@pytest.fixture(scope="module")
def undisturbed(tiny_gguf, tmp_path_factory):
    return take(tmp_path_factory.mktemp("calm"), "quality", model=str(tiny_gguf), variants=["q8_0"], sets=SETS,
                machine={"name": "box"})  # fmt: skip


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL], ids=lambda sent: sent.name)
def test_a_run_that_is_stopped_in_each_stage_in_turn_resumes_to_the_same_figures(
    tiny_gguf, tmp_path, undisturbed, sent
):
    run, cache = Run(tmp_path / "run"), {"EVALKIT_CACHE": str(tmp_path / "cache")}
    words = ["run", write_study(tmp_path, tiny_gguf, sets=SETS), "--out", run.path]
    stages = [notebook[3:] for notebook in NOTEBOOKS]
    for index, notebook in enumerate(NOTEBOOKS):
        # Stages before the one that was last stopped are done, and running them again would only add time.
        with Started(*words, "--only", ",".join(stages[max(index - 1, 0) :]), **cache) as started:
            until(lambda: busy_with(notebook, started, run))  # noqa: B023
            if notebook == "02_quality":
                until(lambda: list((tmp_path / "cache").glob("scores/*/*.parquet")))
                scored = {
                    file: file.stat().st_mtime_ns for file in (tmp_path / "cache").glob("scores/*/*.parquet")
                }
            started.process.send_signal(sent)
            status, output = started.finish()
        assert status != 0 and "Traceback" not in output and not run.report.exists()
        assert sent == signal.SIGKILL or "resumes" in output
    speed = run.table("speed")
    assert command(*words, env=os.environ | cache).returncode == 0
    assert run.table("quality").equals(undisturbed.table("quality")) and run.report.exists()
    assert run.table("speed").equals(speed) and scored == {file: file.stat().st_mtime_ns for file in scored}


def test_an_abort_costs_one_variant_and_a_dead_kernel_withdraws_the_old_report(tiny_gguf, tmp_path):
    run = Run(tmp_path / "run")
    words = ["run", write_study(tmp_path, tiny_gguf), "--out", run.path]
    with Started(*words) as started:
        until(lambda: busy_with("03_speed", started, run))[0].send_signal(signal.SIGABRT)
        status, output = started.finish()
    assert status == 1 and "f16 failed: The worker was killed by SIGABRT" in output
    assert list(run.table("variants")["status"]) == ["failed", "ok"]
    assert "SIGABRT" in run.report.read_text() and run.decision["recommended"] == "q8_0@box"

    (run.path / "notebooks" / "03_speed.ipynb").unlink()
    with Started(*words, "--only", "speed,cost,report") as started:
        until(lambda: busy_with("03_speed", started, run))
        started.alive("ipykernel")[0].kill()
        status, output = started.finish()
    assert status == 1 and "The kernel of 03_speed.ipynb died" in output
    assert not run.report.exists() and not run.decision


def test_a_full_disk_is_named_and_the_finished_work_is_kept(tiny_gguf, tmp_path, monkeypatch, undisturbed):
    monkeypatch.setenv("EVALKIT_CACHE", str(tmp_path / "cache"))
    add, added = Store.add, []

    def add_until_full(store, keys, rows):
        if len(added) == 200:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        added.append(add(store, keys, rows))

    study = {"model": str(tiny_gguf), "variants": ["q8_0"], "sets": SETS, "machine": {"name": "box"}}
    monkeypatch.setattr(Store, "add", add_until_full)
    assert "No space left" in take(tmp_path / "run", "quality", **study).table("variants")["error"][1]
    added.clear()
    assert take(tmp_path / "run", "quality", **study).table("quality").equals(undisturbed.table("quality"))
    assert len(added) == 100


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_the_run_folder_gets_its_cure(tiny_gguf, tmp_path):
    study, run = write_study(tmp_path, tiny_gguf), Run(tmp_path / "run")
    run.update_manifest()
    (run.path / "notebooks").mkdir()
    (run.path / "notebooks" / "01_quantize.ipynb").symlink_to("/dev/full")
    output = command("run", study, "--out", run.path, "--trust")
    assert output.returncode == 1 and "Free some space" in output.stderr and "Traceback" not in output.stderr
