"""A kind of set that evalkit has never heard of, on such a runtime: one file and one line each give a report."""

import subprocess
import sys
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

import evalkit
from evalkit.core.errors import InputError
from evalkit.inputs.sets import load_set
from evalkit.models.kinds import GENERATOR
from evalkit.runtimes.runtime import Build
from evalkit.stages.quality.scoring import VariantScoring
from evalkit.study import SetSpec
from evalkit.study.sets import TASKS, all_metrics, metric_of
from evalkit.study.variants import RUNTIMES
from evalkit.tasks.methods import score
from evalkit.tasks.metric import Metric
from evalkit.tasks.task import ModelInfo
from evalkit.workflows.compare import compare_runs
from tests import toy_task
from tests.report.pages import words
from tests.steps import figure, take
from tests.toy_runtime import TEXT

pytestmark = pytest.mark.slow

PAIRS, MISLABELLED = 200, 40
STUDY = {
    "reference": "toy16",
    "variants": ["toy16", "toy4"],
    "workload": {"rate": "100/s", "prompts": "pairs", "output_tokens": 10},
    "speed": {"budget": "10s", "sweeps": False, "threads": 1},
    "machine": {"name": "box", "price": "0.1/hour"},
}


@pytest.fixture(scope="module", autouse=True)
def toys():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(RUNTIMES, "toy", "tests.toy_runtime:TOY")
        patch.setitem(TASKS, "minimal_pairs", "tests.toy_task:TASK")
        yield


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Lines that the toy model was trained on, against themselves backwards. In the first few, those are swapped."""
    lines = [
        *dict.fromkeys(line.strip() for line in TEXT.splitlines() if line.count(" the ") and line.isascii())
    ]
    rows = [(line, line[::-1])[:: -1 if at < MISLABELLED else 1] for at, line in enumerate(lines[:PAIRS])]
    path = tmp_path_factory.mktemp("toy") / "pairs.csv"
    pd.DataFrame(rows, columns=["good", "bad"]).to_csv(path, index=False)
    return {"name": "pairs", "kind": "minimal_pairs", "path": str(path)}


@pytest.fixture(scope="module")
def run(pairs, tmp_path_factory):
    return take(tmp_path_factory.mktemp("toy") / "run", "quantize quality speed cost", sets=[pairs], **STUDY)


def test_its_metric_is_measured_and_gated_by_default(run):
    assert figure(run.table("quality"), variant="toy4", metric="fooled_rate") == MISLABELLED / PAIRS
    assert figure(run.table("gates"), "rule", variant="toy4", metric="fooled_rate") == "within 0.02"
    assert run.records("items").groupby("variant")["fooled_rate"].sum().tolist() == [MISLABELLED] * 2


def test_the_report_speaks_of_it_in_its_own_words(run):
    assert run.decision["recommended"] == "toy4@box"
    page = words(
        BeautifulSoup(evalkit.open_stage("report", run_dir=run.path).save().read_text(), "html.parser")
    )
    assert f"{toy_task.FOOLED_RATE.label} on pairs" in page
    assert toy_task.FOOLED_RATE.meaning in page


def test_a_rise_in_it_is_a_regression_since_lower_is_better(run, pairs, tmp_path):
    better = take(tmp_path, "quantize quality", sets=[pairs], **STUDY)
    items = better.records("items")
    better.write_records("items", items.assign(fooled_rate=0.0))
    for old, new, verdict in ((better, run, "regression"), (run, better, "better")):
        assert {each.verdict for each in compare_runs(old, new).changes if each.metric == "fooled_rate"} == {
            verdict
        }


def test_scoring_needs_no_run_folder_and_can_stop_after_any_batch(run, pairs, tmp_path):
    build, sets = Build.restore(run.info.variants["toy4"].build), [load_set(SetSpec(**pairs), 0)]

    def scored(batches):
        scoring = VariantScoring(ModelInfo(GENERATOR, key=build.key), sets, tmp_path)
        kept = scoring.keep(score(build, [entry.batch for entry in scoring.pending]))
        return scoring, [len(computed.rows) for _, computed in islice(kept, batches)]

    assert scored(1)[1] == [64]
    scoring, sizes = scored(None)
    assert sizes == [64, 64, 8]
    assert np.sum(scoring.results()["pairs"].fooled) == MISLABELLED


def test_a_metric_has_to_say_which_way_is_better():
    with pytest.raises(TypeError, match="better"):
        Metric("score", measure=None)
    with pytest.raises(ValueError, match="higher or lower"):
        Metric("score", "up", None)
    with pytest.raises(InputError, match="no metric 'score'"):
        metric_of("score")


def test_two_tasks_cannot_mean_different_things_by_one_name(monkeypatch):
    monkeypatch.setattr(toy_task.TASK, "metrics", (replace(toy_task.FOOLED_RATE, name="accuracy"),))
    with pytest.raises(TypeError, match="'accuracy' differently"):
        all_metrics()


def test_asking_the_tasks_for_their_metrics_imports_nothing_heavy():
    asks = "from evalkit.study.sets import all_metrics; import sys; all_metrics(); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", asks], capture_output=True, text=True, check=True).stdout
    assert "evalkit.tasks.generate" in imported.split()
    assert not {"torch", "transformers", "llama_cpp", "aiohttp", "evaluate", "sacrebleu"} & set(
        imported.split()
    )
