"""Real models through the real stages, against figures from llama-perplexity, lm-eval and the models' authors."""

from dataclasses import replace
from pydoc_data.topics import topics

import numpy as np
import pytest

from evalkit.runtimes.runtime import Build
from tests.steps import figure, notes, take

pytestmark = pytest.mark.real_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.fixture(scope="module")
def wiki(shared_data, tmp_path_factory):
    text = {"name": "wiki", "kind": "text", "path": str(shared_data / "sets/wiki.test.raw")}
    guided = {
        "name": "guided",
        "precision": "q4_0",
        "calibration": "builtin:python-docs",
        "calibration_windows": 4,
    }
    return take(
        tmp_path_factory.mktemp("wiki"),
        "quality",
        model=SMOL,
        reference="f16",
        variants=["fp32", "q8_0", "q4_k_m", "q4_0", guided],
        sets=[text | {"limit": 8, "order": "file"}],
    )


@pytest.mark.parametrize(
    ("variant", "bits", "perplexity", "tolerance"),
    [
        ("fp32", 32, 19.112, 0.001),
        ("f16", 16, 19.112, 0.001),
        ("q8_0", 8.51, 19.246, 0.01),
        ("q4_k_m", 6.17, 20.094, 0.01),
        ("q4_0", 5.35, 23.720, 0.01),
    ],
)
def test_size_and_perplexity(wiki, variant, bits, perplexity, tolerance):
    assert figure(wiki.table("variants"), "bits_per_weight", variant=variant) == pytest.approx(
        bits, abs=0.011
    )
    measured = figure(wiki.table("quality"), variant=variant, metric="perplexity")
    assert measured == pytest.approx(perplexity, rel=tolerance)


@pytest.mark.parametrize(
    ("variant", "divergence", "same_top"),
    [("q8_0", 0.00374, 0.964), ("q4_k_m", 0.0526, 0.853), ("q4_0", 0.2147, 0.746)],
)
def test_divergence_from_f16(wiki, variant, divergence, same_top):
    quality = wiki.table("quality")
    assert figure(quality, variant=variant, metric="kl_divergence") == pytest.approx(divergence, rel=0.2)
    assert figure(quality, variant=variant, metric="top1_agreement") == pytest.approx(same_top, abs=0.02)


def test_the_conversion_is_sound_and_the_default_gate_tells_the_precisions_apart(wiki):
    assert set(wiki.records("conversion")["result"]) == {"same"}
    verdicts = wiki.table("gates").set_index("variant")["verdict"]
    assert list(verdicts[["f16", "fp32", "q8_0", "q4_0"]]) == ["pass", "pass", "pass", "fail"]


def test_an_importance_matrix_from_unrelated_text_lowers_the_divergence(wiki):
    quality = wiki.table("quality")
    guided = figure(quality, "high", variant="guided", metric="kl_divergence")
    assert guided < figure(quality, "low", variant="q4_0", metric="kl_divergence")
    assert "overlaps" not in notes(wiki)


def test_accuracy_on_arc_easy(shared_data, tmp_path):
    arc = {"name": "arc", "kind": "choice", "path": str(shared_data / "sets/arc_easy_test.jsonl")}
    variants = ["fp32", "q8_0", "q4_k_m", "q4_0"]
    run = take(
        tmp_path, "quality", model=SMOL, variants=variants, sets=[arc | {"limit": 200, "order": "file"}]
    )
    quality = run.table("quality")
    assert figure(quality, variant="fp32", metric="accuracy") == pytest.approx(0.485)
    assert figure(quality, variant="fp32", metric="accuracy_norm") == pytest.approx(0.435)
    for variant, accuracy, flips in [("q8_0", 0.495, 0.03), ("q4_k_m", 0.455, 0.09), ("q4_0", 0.445, 0.13)]:
        assert figure(quality, variant=variant, metric="accuracy") == pytest.approx(accuracy, abs=0.03)
        assert figure(quality, variant=variant, metric="flip_rate") == pytest.approx(flips, abs=0.04)


@pytest.fixture(scope="module")
def stsb(shared_data, tmp_path_factory):
    pairs = {"name": "stsb", "kind": "similarity", "path": str(shared_data / "sets/stsb-en-test.csv")}
    return take(
        tmp_path_factory.mktemp("stsb"), "quality", model=MINILM, variants=["f16", "q8_0"], sets=[pairs]
    )


@pytest.mark.parametrize(("variant", "spearman"), [("fp32", 0.8203), ("f16", 0.8204), ("q8_0", 0.8201)])
def test_spearman_on_sts_b(stsb, variant, spearman):
    assert figure(stsb.table("quality"), variant=variant, metric="spearman") == pytest.approx(
        spearman, abs=5e-4
    )


@pytest.mark.parametrize("pooling", ["mean", "cls"])
@pytest.mark.parametrize("variant", ["fp32", "f16"])
def test_vectors_match_the_original_at_any_length_and_truncation_is_counted(stsb, variant, pooling):
    import torch
    from transformers import AutoModel, AutoTokenizer

    builds = {name: entry["build"] for name, entry in stsb.manifest["variants"].items()}
    words = topics["execmodel"].split()
    texts = [" ".join(words[:count]) for count in (550, 3, 230, 60)]
    batch = AutoTokenizer.from_pretrained(builds["fp32"]["path"])(
        texts, padding=True, truncation=True, max_length=256, return_tensors="pt"
    )
    with torch.no_grad():
        states = AutoModel.from_pretrained(builds["fp32"]["path"])(**batch).last_hidden_state
    wanted = (
        states[:, 0] if pooling == "cls" else (states * batch["attention_mask"][..., None]).sum(1)
    ).numpy()

    build = Build.restore(stsb.info.variants[variant].build)
    encoded = replace(build, encoder=replace(build.encoder, pooling=pooling)).load(2).embed(texts, "text")
    lengths = np.linalg.norm(wanted, axis=1) * np.linalg.norm(encoded.values, axis=1)
    assert ((wanted * encoded.values).sum(axis=1) / lengths).min() > 0.9999
    assert list(encoded.truncated) == [True, False, True, False]


def test_an_embedding_model_is_timed_with_its_batch_sweeps(stsb, tmp_path):
    workload = {"rate": "20/s", "input_tokens": 16}
    run = take(tmp_path, "speed cost", model=MINILM, reference="q8_0", variants=["q8_0"], workload=workload,
               speed={"budget": "6s"})  # fmt: skip
    speed = run.table("speed")
    assert {"single", "bulk", "batch_sweep", "wait_sweep", "peak"} <= set(speed["scenario"])
    assert not speed["metric"].str.contains("ttft|tpot|decode").any()
    assert run.decision["recommended"] == "q8_0@local"


def test_accuracy_on_sst_2(shared_data, tmp_path):
    rows = {"name": "sst2", "kind": "classify", "path": str(shared_data / "sets/sst2_dev.tsv")}
    quality = take(tmp_path, "quality", model=DISTILBERT, variants=["f16"], sets=[rows]).table("quality")
    assert figure(quality, variant="fp32", metric="accuracy") == pytest.approx(794 / 872)
    assert figure(quality, variant="f16", metric="accuracy") == pytest.approx(794 / 872, abs=1.1 / 872)
