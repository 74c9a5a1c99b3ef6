"""The quality stage on tiny models."""

import csv
import json

import numpy as np
import pytest
from scipy.special import log_softmax

import evalkit
from evalkit.runtimes.runtime import Build, runtime_named
from evalkit.study import build_study
from evalkit.tasks.divergence import ReferenceStates, measure
from tests import tiny
from tests.mock_server import MockServer
from tests.steps import DOCS, figure, notes, take

pytestmark = pytest.mark.slow

TRIAGE = {"name": "triage", "kind": "choice", "path": "builtin:support-triage"}


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    file = tmp_path_factory.mktemp("sets") / "prompts.jsonl"
    file.write_text("".join(json.dumps({"prompt": f"What does statement {n} do?"}) + "\n" for n in range(12)))
    return {
        "name": "prompts",
        "kind": "generate",
        "path": str(file),
        "max_tokens": 8,
        "metrics": ["exact_match"],
    }


@pytest.fixture(scope="module")
def run(tiny_model, prompts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    labelled = folder.parent / "labelled.csv"
    with labelled.open("w", newline="") as file:
        csv.writer(file).writerows(
            [("text", "label"), *((f"Review {n}", ("good", "bad")[n % 2]) for n in range(10))]
        )
    variants = [
        "f16",
        "q4_0",
        {"name": "small-kv", "precision": "f16", "kv_cache": "q4_0"},
        "bf16",
        "int8",
        "nf4",
    ]
    sets = [DOCS, TRIAGE, prompts, {"name": "reviews", "kind": "classify", "path": str(labelled)}]
    return take(folder, "quality", model=str(tiny_model), variants=variants, sets=sets)


def test_every_precision_is_measured_and_the_coarser_ones_diverge_more(run):
    variants, quality = run.table("variants").set_index("variant"), run.table("quality")
    assert set(variants["status"]) == {"ok"}
    kl = quality[quality["metric"] == "kl_divergence"].set_index("variant")["value"]
    assert 0 == kl["fp32"] < kl["f16"] < kl["bf16"] < kl["nf4"] and kl["f16"] < kl["int8"] < kl["nf4"]
    assert kl["q4_0"] > 100 * kl["f16"] and kl["small-kv"] > 100 * kl["f16"]
    sizes = variants["size_bytes"]
    assert sizes["nf4"] < sizes["int8"] < sizes["fp32"] == 2 * sizes["bf16"]


def test_without_labels_the_references_answers_serve(run):
    quality = run.table("quality")
    matches = {name: figure(quality, variant=name, metric="exact_match") for name in ("fp32", "f16", "q4_0")}
    assert 1 == matches["fp32"] >= matches["f16"] > matches["q4_0"]


def test_every_item_is_kept_and_each_set_gets_a_default_gate(run):
    counts = run.records("items").groupby(["set", "variant"]).size().groupby("set").unique()
    assert {name: list(sizes) for name, sizes in counts.items()} == {
        "docs": [6],
        "triage": [40],
        "prompts": [12],
        "reviews": [10],
    }
    gates = run.table("gates").query("variant == 'f16'")
    assert list(gates["metric"]) == ["perplexity", "accuracy", "exact_match", "accuracy"]
    assert figure(gates, "cause", set="triage") == "weak_reference"  # an untrained model only guesses
    totals = run.table("quality").groupby("set")["total"].max()
    assert totals["prompts"] == 12 and totals["triage"] == 40 and totals["docs"] > 100


def test_divergence_is_exact_over_the_whole_vocabulary():
    ours, theirs = np.random.default_rng(0).normal(0, 4, (2, 9, 50_000)).astype(np.float32)
    p, q = log_softmax(theirs.astype(float), axis=1), log_softmax(ours.astype(float), axis=1)
    result = measure(ours.copy(), np.arange(9), theirs.copy())
    assert result.kl == pytest.approx((np.exp(p) * (p - q)).sum(axis=1), rel=1e-4)
    assert result.nll == pytest.approx(-q.diagonal(), rel=1e-5)


def test_a_token_that_both_rule_out_leaves_the_divergence_as_it_was():
    ours, theirs = np.random.default_rng(0).normal(0, 4, (2, 3, 50)).astype(np.float32)
    without = measure(ours[:, 1:].copy(), np.zeros(3, int), theirs[:, 1:].copy()).kl
    ours[:, 0] = theirs[:, 0] = -np.inf
    ours[2, 5] = np.nan
    kl = measure(ours, np.ones(3, int), theirs).kl
    assert kl[:2] == pytest.approx(without[:2], rel=1e-5) and np.isnan(kl[2])


@pytest.mark.parametrize(("cap", "kept"), [(None, np.float32), (2.0, np.float16)])
def test_hidden_states_stand_for_the_logits_only_where_they_give_them_back(tiny_model, tmp_path, cap, kept):
    model = Build(runtime_named("transformers"), str(tiny_model), "fp32", "generate", 512).load(1)
    [block] = model.logits(list(range(5, 45)), 20, hidden=True)
    if cap:
        block = block._replace(values=cap * np.tanh(block.values / cap))
    states = ReferenceStates(tmp_path)
    with states.writing("window", 20, tiny_model) as add:
        add(block)
    assert np.load(tmp_path / "window.npy").dtype == kept
    assert measure(states.logits("window", slice(None)), np.zeros(20, int), block.values).kl.max() < 1e-5


def test_raising_the_limit_scores_only_the_new_items_and_damage_is_scored_again(
    tiny_gguf, tmp_path, empty_cache
):
    def computed(limit):
        sets = [DOCS | {"window": 96, "limit": limit}]
        stage = evalkit.open_stage(
            "quality", build_study({"model": str(tiny_gguf), "variants": ["q8_0"], "sets": sets}), tmp_path
        )
        return [
            int(step()["computed"].sum()) for step in (stage.score_reference, stage.score_variants)
        ], stage.compare()

    assert computed(3)[0] == [3, 3]
    counts, sound = computed(5)
    assert counts == [2, 2] and computed(5)[0] == [0, 0]
    for area, pattern in (("scores", "*/*.parquet"), ("states", "*/*.npy")):
        newest = max((empty_cache / area).glob(pattern), key=lambda file: file.stat().st_mtime_ns)
        content = newest.read_bytes()
        newest.write_bytes(content[:200] + bytes(50) + content[250:])
    counts, again = computed(5)
    assert counts == [1, 1] and again.equals(sound)


def test_across_tokenizers_only_bits_per_byte_and_labelled_tasks_are_compared(tiny_gguf, prompts, tmp_path):
    other = tiny.make_language_model(tmp_path / "other", seed=1, vocabulary=500)
    variants = [{"name": "other", "model": str(other), "precision": "fp32"}]
    run = take(
        tmp_path / "run", "quality", model=str(tiny_gguf), variants=variants, sets=[DOCS, TRIAGE, prompts]
    )
    deltas = run.table("quality").query("variant == 'other'").set_index("metric")["delta"].dropna()
    assert {"bits_per_byte", "accuracy"} <= set(deltas.index)
    assert not {"perplexity", "kl_divergence", "exact_match"} & set(deltas.index)
    assert run.table("gates")["metric"][0] == "bits_per_byte"


def test_an_endpoint_without_log_probabilities_has_those_metrics_unavailable(prompts, tmp_path):
    with MockServer(prompt_logprobs="none") as mock:
        variants = [{"name": name, "endpoint": mock.url, "model": "mock"} for name in ("first", "second")]
        study = {"variants": variants, "sets": [TRIAGE, prompts]}
        run = take(tmp_path / "one", "quality", **study)
        answered = sum("statement" in str(body) for body in mock.received)
        take(tmp_path / "one", "quality", **study)
        assert sum("statement" in str(body) for body in mock.received) == answered
        take(tmp_path / "two", "quality", **study)
        assert sum("statement" in str(body) for body in mock.received) == 2 * answered
    quality, gates = run.table("quality"), run.table("gates")
    assert np.isnan(figure(quality, variant="second", metric="accuracy")) and "log-probabilities" in notes(
        run
    )
    assert figure(quality, variant="second", metric="exact_match") == 1
    assert list(gates.query("set == 'triage'")["verdict"]) == ["pass", "inconclusive"]
