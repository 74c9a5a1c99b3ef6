import shutil
import threading

import pytest
from bs4 import BeautifulSoup

from evalkit.core.errors import InputError, StageError
from evalkit.run import Run
from evalkit.study import build_study
from evalkit.workflows import history
from evalkit.workflows.compare import check_against
from evalkit.workflows.compare.compared_run import ComparedRun
from evalkit.workflows.trends import trends
from tests.compare.folders import STUDY, steady, write_run


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "outputs" / "study"


def night(keep=None, baseline=None, fails=False, out=None):
    """A run with no more in it than its history needs."""
    study = build_study(STUDY, {"baseline": baseline and str(baseline)})
    with history.baseline_of(study, out), history.recording(study, out, keep) as run:
        run.update_manifest(study=study.dump())
        if not fails:
            run.write_decision({"status": "none_passes", "recommended": None})
            run.report.write_text("report")
    return run.path


@pytest.fixture
def no_charts(monkeypatch):
    monkeypatch.setattr("evalkit.workflows.trends._side", lambda folder: None)


pytestmark = pytest.mark.usefixtures("no_charts")


def page(home):
    return BeautifulSoup((home / "index.html").read_text(), "html.parser")


def test_every_run_stays_by_default_and_latest_is_the_newest_complete_one(home):
    runs = [night() for _ in range(11)]
    with pytest.raises(StageError), history.recording(build_study(STUDY), None) as broken:
        raise StageError
    assert history.dated_runs(home) == [*runs, broken.path]
    assert (home / "latest").resolve() == runs[-1]
    states = [" ".join(row.select("td")[1].text.split()) for row in page(home).select("tr")[1:4]]
    assert states == ["unfinished", "complete latest", "complete"]


def test_latest_survives_a_move_of_the_whole_history(home, tmp_path):
    night()
    assert (home.rename(tmp_path / "moved") / "latest" / "report.html").read_text() == "report"


def test_keep_removes_the_oldest_but_never_the_last_good_one(home):
    runs = [night(keep=2) for _ in range(4)]
    assert history.dated_runs(home) == runs[2:]
    failures = [night(keep=2, fails=True) for _ in range(3)]
    assert history.dated_runs(home) == [runs[3], *failures[1:]]


def test_keep_never_removes_a_run_that_was_once_a_baseline(home):
    first = night()
    night(keep=1, baseline=first)
    last = night(keep=1)
    assert history.dated_runs(home) == [first, last]


def test_keep_never_removes_a_run_that_a_link_beside_it_names(home):
    first = night()
    (home / "approved").symlink_to(first.name)
    last = [night(keep=1) for _ in range(2)][-1]
    assert history.dated_runs(home) == [first, last]


def test_latest_as_the_baseline_stays_only_while_it_is_one(home):
    runs = [night(keep=1, baseline=home / "latest") for _ in range(4)]
    assert history.dated_runs(home) == runs[2:]


def test_a_run_in_progress_is_neither_removed_nor_the_latest(home):
    first = night()
    with history.recording(build_study(STUDY), None, keep=1) as slow:
        slow.report.write_text("not final")
        history.tidy(home, None)
        assert (home / "latest").resolve() == first
        last = night(keep=1)
        assert "running" in page(home).text
    assert history.dated_runs(home) == [slow.path, last]
    assert (home / "latest").resolve() == last


def test_keep_leaves_alone_whatever_it_did_not_make_as_a_dated_run(home, tmp_path):
    first = night()
    copy = shutil.copytree(first, home / "2001-01-01T000000Z")
    named = night(out=home / "2002-01-01T000000Z")
    (stranger := home / "2003-01-01T000000Z").mkdir()
    (stranger / "manifest.json").write_text("not JSON")
    (link := home / "2004-01-01T000000Z").symlink_to(tmp_path)
    night(keep=1)
    assert not first.exists()
    assert all(path.exists() for path in (copy, named, stranger, link))


def test_a_folder_named_latest_and_a_users_own_index_are_left_alone(home):
    night(out=home / "latest")
    (home / "index.html").write_text("mine")
    night()
    assert not (home / "latest").is_symlink()
    assert (home / "index.html").read_text() == "mine"


def test_runs_that_start_together_get_a_folder_each(home):
    threads = [threading.Thread(target=night) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(history.dated_runs(home)) == len(page(home).select("tr")) - 1 == 6


def test_a_bad_baseline_is_refused_before_a_folder_is_made(home, tmp_path):
    with pytest.raises(InputError, match=r"baseline: .* is not a run folder"):
        night(baseline=tmp_path / "typo")
    assert not home.exists() and not (tmp_path / "typo").exists()
    first, broken = night(), night(fails=True)
    with pytest.raises(InputError, match="own folder"):
        night(baseline=home / "latest", out=first)
    with pytest.raises(InputError, match="no results"):
        night(baseline=broken)
    assert not (broken / "pinned").exists()


def test_the_index_shows_trends_and_regressions_with_names_as_text(home, monkeypatch):
    monkeypatch.setattr("evalkit.workflows.trends._side", lambda folder: ComparedRun(Run(folder)))
    name, runs = r"<script>$\x$", []
    for pace in (1, 0.5):
        with history.recording(build_study(STUDY), None) as run:
            runs.append(
                write_run(run.path, steady(pace), variants=["f16", {"name": name, "precision": "q8_0"}])
            )
            check_against(runs[0], run, [], None)
            run.report.write_text("report")
    index = page(home)
    assert not index.select("script")
    assert f"{name}: decode tokens/s went from 100 to 50" in index.select_one("details").text
    assert "perplexity on text" in [each.text for each in index.select("figcaption")]
    assert all((home / link["href"]).is_file() for link in index.select("a"))


def test_a_damaged_run_does_not_take_the_index_with_it(home):
    (night() / "decision.json").write_text("{")
    night()
    assert "damaged" in page(home).text


def test_a_trend_line_breaks_where_the_data_changed(tmp_path):
    sides = [ComparedRun(write_run(tmp_path / str(n), data=data)) for n, data in enumerate("aab")]
    lines = trends(sides)
    assert [point.stretch for point in lines["perplexity on text"]["q8_0"]] == [1, 1, 2]
    assert [point.stretch for point in lines["Requests/s at full load"]["q8_0"]] == [1, 1, 1]
