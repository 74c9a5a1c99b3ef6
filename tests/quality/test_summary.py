import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import f1_score, ndcg_score

from evalkit.core.errors import StageError
from evalkit.inputs.sets import ReferenceSet
from evalkit.run import Run
from evalkit.stages.quality.summary import ITEM_COLUMNS
from evalkit.study import SetSpec
from evalkit.tasks import retrieval
from evalkit.tasks.choice import ChoiceItem
from evalkit.tasks.classify import ClassifyItem
from evalkit.tasks.generate import GenerateItem
from evalkit.tasks.retrieval import QueryItem
from evalkit.tasks.similarity import PairItem
from evalkit.tasks.text import TextItem
from tests.quality.made_up import Raw, summarize


def make_set(kind, items, **more):
    return ReferenceSet(
        SetSpec(name="s", kind=kind, path="builtin:python-docs"), "", len(items), items, **more
    )


def scored(count, vectors=None, tokenizer="t", model="m", **columns):
    items = pd.DataFrame({"item": [str(index) for index in range(count)], **columns})
    return Raw(items, vectors or {}, tokenizer, model)


def figures(summary, variant="q"):
    return summary.table[summary.table["variant"] == variant].set_index("metric")


def each(count):
    return [(str(index), str(index)) for index in range(count)]


def windows(nll, tokens, **more):
    return scored(len(nll), nll=nll, tokens=tokens, bytes=[4 * count for count in tokens], **more)


def test_perplexity_is_weighted_by_tokens():
    results = {"ref": windows([10.0, 300.0], [10, 100]), "q": windows([11.0, 305.0], [10, 100])}
    table = figures(summarize(make_set("text", []), [], results, "ref"))
    assert table.value["perplexity"] == pytest.approx(np.exp(316 / 110))
    assert table.delta["perplexity"] == pytest.approx(np.exp(316 / 110) - np.exp(310 / 110))
    assert table.value["bits_per_byte"] == pytest.approx(316 / np.log(2) / 440)
    assert np.isnan(table.value["kl_divergence"])
    assert "not compared" in table.note["kl_divergence"]


def test_pairing_makes_the_difference_far_sharper_than_either_value(tmp_path):
    rng = np.random.default_rng(0)
    nll = rng.normal(2.95, 0.3, 8) * 255
    kl = list(rng.exponential(0.004, (8, 255)).astype(np.float32))
    worse = windows(nll + rng.normal(0.007, 0.005, 8) * 255, [255] * 8, kl=kl, same_top=[246] * 8)
    summary = summarize(make_set("text", []), [], {"ref": windows(nll, [255] * 8), "q": worse}, "ref")
    table, exact = figures(summary), figures(summary, "ref")
    row = table.loc["perplexity"]
    assert row.delta_high - row.delta_low < (row.high - row.low) / 20
    assert table.value["kl_divergence"] == table.delta["kl_divergence"] == pytest.approx(np.mean(kl))
    assert table.value["kl_divergence_p99"] == pytest.approx(np.quantile(kl, 0.99))
    assert table.low["top1_agreement"] < 246 / 255 < table.high["top1_agreement"]
    assert exact.loc["kl_divergence", ["value", "low", "high", "delta"]].tolist() == [0, 0, 0, 0]
    assert exact.low["top1_agreement"] == 1
    Run(tmp_path).write_records("s", summary.items)
    stored = Run(tmp_path).records("s")
    assert list(stored)[:7] == ITEM_COLUMNS
    assert stored.change[8:].mean() == pytest.approx(-np.log(row.value / exact.value["perplexity"]))


def test_other_tokenizers_are_compared_by_bits_per_byte_only():
    other = windows(
        [280.0, 350.0, 300.0], [100] * 3, tokenizer="other", kl=[np.ones(100)] * 3, same_top=[1] * 3
    )
    results = {"ref": windows([290.0, 310.0, 330.0, 270.0], [100] * 4), "q": other}
    summary = summarize(make_set("text", []), [], results, "ref")
    table = figures(summary)
    assert table.delta.dropna().index.tolist() == ["bits_per_byte"]
    assert (
        table.delta_high["bits_per_byte"] - table.delta["bits_per_byte"] > (table.high - table.value).iloc[1]
    )
    assert np.isnan(table.value["kl_divergence"])
    assert "bits_per_byte" in table.note["perplexity"]
    assert summary.items.query("variant == 'q'").change.isna().all()


def choices(answers):
    return make_set(
        "choice",
        [
            ChoiceItem(*ids, "Q?", "", ("a", "bbbb", "c"), n)
            for ids, n in zip(each(len(answers)), answers, strict=True)
        ],
    )


def picking(picks, **more):
    return scored(len(picks), logprobs=[np.where(np.arange(3) == pick, -1.0, -2.0) for pick in picks], **more)


def test_flips_are_changes_between_right_and_wrong():
    results = {"ref": picking([0, 0, 0, 2, 2]), "q": picking([0, 2, 1, 0, 1])}
    summary = summarize(choices([0, 0, 0, 0, 0]), [], results, "ref")
    assert figures(summary).value.to_dict() == pytest.approx(
        {
            "accuracy": 0.4,
            "accuracy_norm": 0,  # per character, the long choice always wins
            "flip_rate": 0.6,
            "flips_to_wrong": 0.4,
            "flips_to_right": 0.2,
            "top1_agreement": 0.2,
        }
    )
    worse = summary.items[summary.items["change"] < 0]
    assert worse[["answer", "reference_answer", "expected"]].to_numpy().tolist() == [
        ["c", "a", "a"],
        ["bbbb", "a", "a"],
    ]


def test_agreement_on_twenty_items_leaves_room_for_doubt():
    table = figures(
        summarize(choices([0] * 20), [], {"ref": picking([0] * 20), "q": picking([0] * 20)}, "ref")
    )
    assert table.delta_low["accuracy"] == pytest.approx(-0.168, abs=0.003)
    assert (table.delta_high - table.delta_low > 0.15).all()


def test_unlabelled_choices_give_agreement_and_only_within_one_model():
    results = {"ref": picking([0, 1]), "q": picking([0, 2]), "big": picking([0, 1], model="other")}
    summary = summarize(choices([None, None]), [], results, "ref")
    assert figures(summary).value.to_dict() == {"flip_rate": 0.5, "top1_agreement": 0.5}
    assert figures(summary, "big").value.isna().all()
    assert figures(summary, "big").note.str.contains("labels").all()


@pytest.mark.parametrize("reference", [{}, {"ref": scored(2, logprobs=[np.full(3, np.nan)] * 2)}])
def test_without_a_usable_reference_values_have_no_deltas(reference):
    summary = summarize(choices([0, 1]), [], {**reference, "q": picking([0, 2])}, "ref")
    assert figures(summary).value["accuracy"] == 0.5
    assert summary.table["delta"].isna().all()
    assert figures(summary).note.str.contains("reference").all()


def test_an_overflow_is_unknown_and_not_the_first_choice():
    results = {"ref": picking([0, 0]), "q": scored(2, logprobs=[np.array([np.nan, -1, -2])] * 2)}
    summary = summarize(choices([0, 0]), [], results, "ref")
    assert figures(summary).value.isna().all()
    assert "not finite" in figures(summary).note["accuracy"]
    assert "not finite" in summary.notes[0]


def test_results_out_of_order_are_refused():
    shuffled = Raw(picking([0, 1]).items[::-1])
    with pytest.raises(StageError, match="in order"):
        summarize(choices([0, 1]), [], {"ref": picking([0, 1]), "q": shuffled}, "ref")


def test_no_results_give_empty_tables():
    summary = summarize(choices([0]), [], {}, "ref")
    assert summary.table.empty
    assert list(summary.items) == ITEM_COLUMNS


def test_macro_f1_is_that_of_scikit_learn_and_truncation_is_counted():
    rng = np.random.default_rng(1)
    truth, picks = rng.choice(list("abc"), 60), rng.choice(list("abcd"), 60)
    data = make_set(
        "classify", [ClassifyItem(*ids, "", "", y) for ids, y in zip(each(60), truth, strict=True)]
    )
    results = {
        "ref": scored(60, prediction=truth),
        "q": scored(60, prediction=picks, truncated=np.arange(60) < 7),
    }
    summary = summarize(data, [], results, "ref")
    assert figures(summary).value["macro_f1"] == pytest.approx(f1_score(truth, picks, average="macro"))
    assert summary.notes == ["s, q: 7 of 60 inputs were truncated."]


def test_questions_on_one_passage_count_as_less_evidence():
    def width(group):
        items = [ClassifyItem(str(index), group(index), "", "", "a") for index in range(200)]
        results = {"ref": scored(200, prediction="a"), "q": scored(200, prediction=["a"] * 160 + ["b"] * 40)}
        row = figures(summarize(make_set("classify", items), [], results, "ref")).loc["accuracy"]
        return row.delta_high - row.delta_low

    assert width(lambda index: str(index // 10)) > 3 * width(str)


def test_a_text_serves_encoders_and_classifiers_too():
    data = make_set("text", [TextItem(*ids, "text") for ids in each(200)])
    rng = np.random.default_rng(2)
    vectors = rng.normal(size=(200, 64))
    results = {
        "ref": scored(200, {"texts": vectors}),
        "q": scored(200, {"texts": 3 * (vectors + rng.normal(0, 0.014, vectors.shape))}),
        "big": scored(200, {"texts": vectors}, model="other"),
        "head": scored(200, prediction="a"),
    }
    summary = summarize(data, [], results, "ref")
    row = figures(summary).loc["cosine_to_reference"]
    assert row.value == pytest.approx(0.9999, abs=2e-5)
    assert -0.003 < row.delta_low < row.delta
    assert "different models" in figures(summary, "big").note["cosine_to_reference"]
    assert figures(summary, "head").value.isna().all()


def test_spearman_is_that_of_scipy_with_ties():
    rng = np.random.default_rng(3)
    first, second, truth = rng.normal(size=(50, 8)), rng.normal(size=(50, 8)), rng.integers(0, 5, 50)
    data = make_set(
        "similarity", [PairItem(*ids, "x", "y", s) for ids, s in zip(each(50), truth, strict=True)]
    )
    same = {"text1": first, "text2": second}
    flat = {"text1": np.ones((50, 8)), "text2": np.ones((50, 8))}
    summary = summarize(
        data, [], {"ref": scored(50, same), "q": scored(50, same), "flat": scored(50, flat)}, "ref"
    )
    cosines = (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
    assert figures(summary).value["spearman"] == pytest.approx(spearmanr(cosines, truth).statistic)
    assert figures(summary).delta_low["spearman"] < -0.05
    assert "not defined" in figures(summary, "flat").note["spearman"]


def test_retrieval_in_blocks_matches_scikit_learn(monkeypatch):
    monkeypatch.setattr(retrieval, "QUERY_BLOCK", 7)
    monkeypatch.setattr(retrieval, "CORPUS_BLOCK", 64)
    rng = np.random.default_rng(4)
    queries, corpus = rng.normal(size=(20, 8)), rng.normal(size=(300, 8)) * rng.uniform(0.1, 9, (300, 1))
    grades = rng.choice([0, 1, 2], (20, 300), p=[0.9, 0.07, 0.03])
    items = [
        QueryItem(*ids, "q", {f"d{doc}": int(row[doc]) for doc in np.flatnonzero(row)})
        for ids, row in zip(each(20), grades, strict=True)
    ]
    data = make_set("retrieval", items, corpus={f"d{doc}": "text" for doc in range(300)})
    rotation = np.linalg.qr(rng.normal(size=(8, 8)))[0]
    rotated = {"queries": queries @ rotation, "corpus": corpus @ rotation}
    results = {"ref": scored(20, {"queries": queries, "corpus": corpus}), "q": scored(20, rotated)}
    table = figures(summarize(data, [], results, "ref"))
    unit = (corpus / np.linalg.norm(corpus, axis=1, keepdims=True)).T
    top = np.take_along_axis(grades, np.argsort(-queries @ unit)[:, :100], 1)
    assert table.value["ndcg_at_10"] == pytest.approx(ndcg_score(grades, queries @ unit, k=10))
    assert table.value["recall_at_100"] == pytest.approx(((top > 0).sum(1) / (grades > 0).sum(1)).mean())
    assert table.delta["ndcg_at_10"] == pytest.approx(0)  # a rotation harms only a mixed index
    mixed = ndcg_score(grades, rotated["queries"] @ unit, k=10)
    assert table.value["ndcg_at_10_reference_index"] == pytest.approx(mixed)
    assert table.n["cosine_to_reference"] == 320


def prompts(references):
    message = ({"role": "user", "content": "Say it."},)
    ids = each(len(references))
    return make_set(
        "generate", [GenerateItem(*one, message, texts) for one, texts in zip(ids, references, strict=True)]
    )


def test_generated_text_is_scored_against_its_best_reference():
    results = {
        "ref": scored(2, output=["Paris", "two"]),
        "q": scored(2, output=["paris.", ""], cut_off=[True, False]),
    }
    summary = summarize(prompts([("Paris",), ("2", "two")]), ["exact_match", "chrf"], results, "ref")
    assert figures(summary).delta["exact_match"] == -0.5
    assert summary.items["change"].tolist() == [0, 0, 0, -1]
    assert summary.notes == [
        "s, q: 1 of 2 outputs were cut off at max_tokens.",
        "s, q: 1 of 2 outputs are empty.",
    ]


def test_without_labels_the_references_outputs_serve():
    results = {
        "ref": scored(2, output=["red fox", "{}"]),
        "q": scored(2, output=["red dog", "{}"]),
        "big": scored(2, output=["red fox", "{}"], model="other"),
    }
    summary = summarize(prompts([(), ()]), ["f1", "valid_json"], results, "ref")
    assert figures(summary).delta.to_dict() == {"f1": -0.25, "valid_json": 0}
    assert figures(summary, "ref").low["f1"] == 1
    assert figures(summary, "big").value.dropna().to_dict() == {"valid_json": 0.5}


def test_matching_a_reference_that_said_nothing_is_no_evidence():
    summary = summarize(
        prompts([(), ()]), ["f1"], {name: scored(2, output="") for name in ("ref", "q")}, "ref"
    )
    assert summary.table["value"].isna().all()
