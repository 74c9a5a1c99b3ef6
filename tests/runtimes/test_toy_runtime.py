"""A runtime that evalkit has never heard of is one file and one line, and gets through every stage."""

import json
import subprocess
import sys

import pytest
from bs4 import BeautifulSoup

import evalkit
from evalkit.study.variants import RUNTIMES
from tests.report.pages import words
from tests.steps import DOCS, figure, take
from tests.toy_runtime import LOAD_S, step_s

STUDY = {
    "reference": "toy16",
    "variants": ["toy16", "toy4"],
    "sets": [DOCS],
    "gates": [{"set": "docs", "metric": "perplexity", "within": "20%"}],
    "workload": {"rate": "100/s", "input_tokens": 50, "output_tokens": 10},
    "speed": {"budget": "10s", "sweeps": False, "threads": 1},
    "machine": {"name": "box", "price": "0.1/hour"},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(RUNTIMES, "toy", "tests.toy_runtime:TOY")
        yield take(tmp_path_factory.mktemp("toy") / "run", "quantize quality speed cost", **STUDY)


def test_its_variants_are_built_and_scored(run):
    assert run.table("variants")[["runtime", "status"]].values.tolist() == [["toy", "ok"]] * 2
    assert 0 < figure(run.table("quality"), variant="toy4", metric="kl_divergence") < 0.1
    assert figure(run.table("gates"), "verdict", variant="toy4") == "pass"


@pytest.mark.parametrize("variant", ["toy16", "toy4"])
def test_its_timings_are_those_of_its_clock(run, variant):
    def measured(scenario, metric):
        return figure(run.table("speed"), variant=variant, scenario=scenario, metric=metric)

    assert measured("single", "ttft_ms_p50") == pytest.approx(1e3 * step_s(variant, 50), rel=0.02)
    assert measured("single", "tpot_ms_p50") == pytest.approx(1e3 * step_s(variant, 1), rel=0.02)
    assert measured("cold_start", "load_s") == pytest.approx(LOAD_S, rel=0.02)


def test_the_faster_variant_wins_and_the_report_says_so(run):
    assert run.decision["recommended"] == "toy4@box"
    page = evalkit.open_stage("report", run_dir=run.path).save().read_text()
    assert "toy4" in words(BeautifulSoup(page, "html.parser").find(id="answer"))


def test_resuming_reads_the_timings_back_as_data(run):
    saved = sorted((run.work / "speed").iterdir())
    assert [len(json.loads(file.read_bytes())["rounds"]) for file in saved] == [3, 3]
    before, written = run.table("speed"), [file.stat().st_mtime_ns for file in saved]
    assert take(run.path, "speed cost", **STUDY).table("speed").equals(before)
    assert [file.stat().st_mtime_ns for file in saved] == written


def test_asking_the_runtimes_what_they_can_do_imports_nothing_heavy():
    asks = "from evalkit.runtimes.runtime import versions; import sys; versions(); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", asks], capture_output=True, text=True, check=True).stdout
    assert "evalkit.runtimes.llamacpp" in imported.split()
    assert not {"torch", "transformers", "llama_cpp", "aiohttp"} & set(imported.split())
