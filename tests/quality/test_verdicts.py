"""From made-up answers, through a run folder, to verdicts with their causes and cures."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from evalkit.inputs.sets import ReferenceSet
from evalkit.run import Run
from evalkit.stages.quality.gates import verdicts_of
from evalkit.stages.quality.stage import apply_gates
from evalkit.study import SetSpec, build_study, stored_study
from evalkit.tasks.choice import ChoiceItem
from evalkit.tasks.classify import ClassifyItem
from evalkit.tasks.generate import GenerateItem
from evalkit.tasks.metric import NOT_FINITE
from evalkit.tasks.retrieval import QueryItem
from evalkit.tasks.similarity import PairItem
from tests.quality.made_up import Raw, summarize

NUMBERS = [str(number) for number in range(200)]
METRICS = ["exact_match", "f1", "valid_json"]


def made(kind, items, limit=None, total=None, name="s", **more):
    spec = SetSpec(name=name, kind=kind, path="/set.csv", limit=limit)
    return ReferenceSet(spec, "", total or len(items), items, **more)


def results(count, vectors=None, **columns):
    return Raw(pd.DataFrame({"item": NUMBERS[:count], **columns}), vectors or {})


def questions(expected):
    asked = [({"role": "user", "content": f"Question {n}"},) for n in NUMBERS]
    items = [
        GenerateItem(n, n, asked[int(n)], (text,) if text else ())
        for n, text in zip(NUMBERS, expected, strict=False)
    ]
    return made("generate", items)


def outputs(texts, cut_off=False):
    return results(len(texts), output=texts, cut_off=cut_off)


def classes(labels, **more):
    items = [ClassifyItem(n, n, f"Text {n}", "", label) for n, label in zip(NUMBERS, labels, strict=False)]
    return made("classify", items, **more)


def predictions(labels):
    return results(len(labels), prediction=list(labels))


def quiz(count):
    return made("choice", [ChoiceItem(n, n, n, "", tuple(n + c for c in "abcd"), 0) for n in NUMBERS[:count]])


def right_on(right, count):
    return results(count, logprobs=[np.eye(4)[int(n >= right)] for n in range(count)])


def pairs():
    return made("similarity", [PairItem(n, n, "a", "b", float(n)) for n in NUMBERS])


def angles(radians):
    turned = np.column_stack([np.cos(radians), np.sin(radians)])
    return results(200, {"text1": np.tile([1.0, 0.0], (200, 1)), "text2": turned})


def search(documents):
    corpus = {str(number): "text" for number in range(documents)}
    return made("retrieval", [QueryItem(n, n, n, {n: 1}) for n in NUMBERS[:80]], corpus=corpus)


def embedded(documents, sound):
    corpus, noise = np.random.default_rng(0).normal(size=(2, documents, 16))
    return results(80, {"queries": (corpus if sound else noise)[:80], "corpus": corpus})


def windows(nll, **more):
    scored = results(8, nll=nll, tokens=100, bytes=400, **more)
    scored.windows = 500
    return scored


@pytest.fixture
def judged(tmp_path):
    """`older` leaves out what the first release did not write."""

    def judge(sets, *gates, older=False, errors=None):
        run, found = Run(tmp_path), [(data, summarize(data, METRICS, scored, "ref")) for data, scored in sets]
        quality = pd.concat([summary.table for _, summary in found]).assign(machine="box")
        run.write_table("quality", quality.drop(columns=["total", "trivial", "flaw"] if older else []))
        items = pd.concat([summary.items.assign(set=data.spec.name) for data, summary in found])
        run.write_records("items", items.assign(machine="box"))
        variants = pd.DataFrame({"variant": ["ref", "q"], "machine": "box", "error": errors})
        run.write_table(
            "variants", variants.assign(status=np.where(variants["error"].isna(), "ok", "failed"))
        )
        study = {
            "model": "/model",
            "reference": "ref",
            "variants": [{"name": "ref", "precision": "f16"}, {"name": "q", "precision": "q8_0"}],
            "sets": [data.spec.dump() for data, _ in sets],
            "gates": [{"set": "s", **gate} for gate in gates],
        }
        run.update_manifest(study=build_study(study).dump())
        return apply_gates(stored_study(run), run)

    return judge


LOPSIDED = "a" * 180 + "b" * 20
FINDS_THE_RARE = "a" * 160 + "b" * 40
TRUTHS = [f"answer {n}" for n in NUMBERS[:16]]
WEAK = {
    "all cut off": (questions(TRUTHS), outputs([f"Let me see{n}" for n in range(16)], True), "f1", "cut off"),
    "right but cut off": (questions(TRUTHS), outputs([f"{t} as" for t in TRUTHS], True), "f1", "cut off"),
    "none right": (questions(TRUTHS), outputs([f"no {n}x" for n in range(16)]), "exact_match", "no better"),
    "stock words": (questions(TRUTHS), outputs([f"answer {n}x" for n in range(16)]), "f1", "constant answer"),
    "no JSON": (questions(TRUTHS), outputs(TRUTHS), "valid_json", "Gate s on exact_match"),
    "unlabelled, empty": (questions([""] * 16), outputs([" "] * 16), "f1", "are empty"),
    "unlabelled, alike": (questions([""] * 16), outputs(["No."] * 16), "f1", "same answer"),
    "unlabelled, cut off": (questions([""] * 16), outputs(TRUTHS, True), "f1", "max_tokens"),
    "chance": (quiz(200), right_on(50, 200), "accuracy", "no better than the 0.25"),
    "lucky": (quiz(200), right_on(58, 200), "accuracy", "200 items cannot tell from the 0.25"),
    "flips of a guesser": (quiz(200), right_on(50, 200), "flip_rate", "accuracy on s is 0.25"),
    "majority": (classes(LOPSIDED), predictions("b" + "a" * 199), "macro_f1", "commonest answer"),
    "wrong metric": (classes(LOPSIDED), predictions(FINDS_THE_RARE), "accuracy", "Gate s on macro_f1"),
    "one class": (classes([None] * 50), predictions("a" * 50), "top1_agreement", "same answer"),
    "uncorrelated": (pairs(), angles(np.random.default_rng(0).uniform(0, 3, 200)), "spearman", "chance"),
    "collapsed": (pairs(), angles(np.zeros(200)), "spearman", "not defined"),
    "random ranking": (search(300), embedded(300, False), "ndcg_at_10", "random ranking"),
    "all is recalled": (search(90), embedded(90, True), "recall_at_100", "Gate s on ndcg_at_10"),
}
SOUND = {
    "few, but right": (questions(TRUTHS[:2]), outputs(TRUTHS[:2]), "exact_match"),
    "ends at the limit": (questions(TRUTHS), outputs(TRUTHS, True), "exact_match"),
    "some cut off": (questions([""] * 16), outputs(TRUTHS, [True, False] * 8), "f1"),
    "one right answer": (questions(["Refused."] * 16), outputs(["Refused."] * 16), "exact_match"),
    "never word for word": (questions(NUMBERS), outputs([f"It is {n}" for n in NUMBERS]), "f1"),
    "a hard quiz": (quiz(200), right_on(70, 200), "accuracy"),
    "rare class": (classes(LOPSIDED), predictions(FINDS_THE_RARE), "macro_f1"),
    "correlated": (pairs(), angles(np.linspace(3, 0, 200)), "spearman"),
    "ranks well": (search(300), embedded(300, True), "ndcg_at_10"),
    "untrained, on a text": (made("text", []), windows([700.0] * 8), "perplexity"),
}


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("case", WEAK)
def test_matching_a_weak_reference_passes_no_within_gate(judged, case, older):
    data, same, metric, why = WEAK[case]
    rows = judged([(data, {"ref": same, "q": same})], {"metric": metric, "within": 0.5}, older=older)
    assert set(zip(rows["verdict"], rows["cause"], strict=True)) == {("inconclusive", "weak_reference")}
    assert (rows["reason"] + rows["cure"]).str.contains(why).all()
    assert rows[["relax", "items_needed"]].isna().all(axis=None)


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("case", SOUND)
def test_a_reference_that_does_the_task_passes(judged, case, older):
    data, same, metric = SOUND[case]
    rows = judged([(data, {"ref": same, "q": same})], {"metric": metric, "within": 0.9}, older=older)
    assert list(rows["verdict"]) == ["pass", "pass"]
    assert rows[["cause", "cure", "relax"]].isna().all(axis=None)


def test_beside_a_weak_reference_a_clear_loss_fails_and_the_users_own_bound_stands(judged):
    sets = [(quiz(200), {"ref": right_on(50, 200), "q": right_on(10, 200)})]
    rows = judged(sets, {"metric": "accuracy", "within": 0.02}, {"metric": "accuracy", "at_least": 0.15})
    assert list(rows["gate"]) == [0, 1, 0, 1]
    assert list(rows["cause"].fillna("")) == ["weak_reference", "", "beyond", "beyond"]
    assert list(rows["relax"].fillna("")) == ["", "", "", "gates.1.at_least=0.024"]


def test_a_reference_that_was_never_scored_passes_and_leaves_the_others_unmeasured(judged):
    rows = judged([(quiz(200), {"q": right_on(50, 200)})], {"metric": "accuracy", "within": 0.02})
    assert list(rows["verdict"]) == ["pass", "inconclusive"] and rows["cause"][1] == "unmeasured"


@pytest.mark.parametrize("older", [False, True])
def test_an_overflow_on_a_set_with_no_gate_fails_every_gate(judged, older):
    text = made("text", [], name="docs"), {"ref": windows([300.0] * 8), "q": windows([np.nan] * 8)}
    sets = [(quiz(200), {"ref": right_on(190, 200), "q": right_on(190, 200)}), text]
    gates = {"metric": "accuracy", "within": 0.1}, {"metric": "accuracy", "at_least": 0.5}
    rows = judged(sets, *gates, older=older)
    assert list(rows["verdict"]) == ["pass", "pass", "fail", "fail"]
    assert list(rows["cause"][2:]) == ["not_finite"] * 2 and "on docs" in rows["reason"][2]


def test_a_classifier_that_was_given_up_for_an_overflow_fails(judged):
    sets = [(classes("ab" * 100), {"ref": predictions("ab" * 100)})]
    errors = [None, "It gave scores that are not finite, as a precision does when it overflows."]
    assert judged(sets, {"metric": "accuracy", "within": 0.1}, errors=errors)["cause"][1] == "not_finite"


def test_a_variant_is_not_blamed_for_the_references_overflow(judged, tmp_path):
    sound = windows([300.0] * 8, kl=[np.full(100, np.nan)] * 8, same_top=0)
    sets = [(made("text", []), {"ref": windows([np.nan] * 8), "q": sound})]
    assert list(judged(sets, {"metric": "perplexity", "at_most": 30})["verdict"]) == ["fail", "pass"]
    run = Run(tmp_path)  # as the first release wrote it, with both blamed
    run.write_table("quality", run.table("quality").assign(value=np.nan, total=np.nan, note=NOT_FINITE))
    assert list(verdicts_of(stored_study(run), run)["cause"]) == ["not_finite", "unmeasured"]


@pytest.mark.parametrize(
    ("limit", "total", "older", "reason", "cure"),
    [
        (40, 900, False, "; the set has 900 items.", "set 'limit' to 190 for s and run it again."),
        (40, 60, False, ", but the set has only 60 items in all.", "add about 130 more items"),
        (40, 900, True, ", if the set has that many.", "set 'limit' to 190 for s and run it again, if"),
        (None, 40, True, ", but the set has only 40 items in all.", "add about 150 more items"),
    ],
)
def test_more_items_are_advised_with_whether_the_set_has_them(judged, limit, total, older, reason, cure):
    same = predictions("ab" * 20)
    sets = [(classes("ab" * 20, limit=limit, total=total), {"ref": same, "q": same})]
    row = judged(sets, {"metric": "accuracy", "within": 0.02}, older=older).iloc[1]
    assert row["reason"].endswith(
        f"It leans to a pass, and about 150 more items would probably settle it{reason}"
    )
    assert row["cause"] == "too_close" and cure in row["cure"]


def test_a_text_is_counted_in_windows(judged):
    sets = [(made("text", [], limit=8), {"ref": windows([300.0] * 8), "q": windows([301.0, 305.0] * 4)})]
    reason = judged(sets, {"metric": "perplexity", "within": "2%"})["reason"][1]
    assert "leans to a fail" in reason and "more windows" in reason and "the set has 500 windows" in reason


@pytest.mark.parametrize(
    ("gate", "relax"),
    [
        ({"metric": "kl_divergence", "at_most": 0.005}, "gates.0.at_most=0.19"),
        ({"metric": "kl_divergence", "within": "2%"}, "gates.0.within=0.19"),
        ({"metric": "perplexity", "within": "2%"}, "gates.0.within=10%"),
        ({"metric": "perplexity", "at_most": 1000}, "gates.0.at_most=1300"),
        ({"metric": "top1_agreement", "at_least": 0.9}, "gates.0.at_least=0.34"),
    ],
)
def test_the_relaxed_gate_passes_when_it_is_set_as_written(tmp_path, gate, relax):
    run = Run(shutil.copytree(Path(__file__).parents[1] / "stored/v1", tmp_path / "run"))
    gates = {"gates": [{"set": "docs", **gate}]}
    assert verdicts_of(stored_study(run, gates), run)["relax"][2] == relax
    key, value = relax.split("=")
    assert verdicts_of(stored_study(run, gates | {key: value}), run)["verdict"][2] == "pass"


def test_the_stored_folders_untrained_reference_is_found_from_its_records():
    run = Run(Path(__file__).parents[1] / "stored/v1")
    study = stored_study(run, {"gates": [{"set": "triage", "metric": "accuracy", "within": 0.5}]})
    assert set(verdicts_of(study, run)["cause"]) == {"weak_reference"}
