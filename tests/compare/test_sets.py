"""A real drop is compared whatever else changed about its set, and groups are taken as the quality stage takes them."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from evalkit.core.stats.interval import student_t
from evalkit.study.sets import metric_of
from evalkit.workflows.compare import compare_runs
from evalkit.workflows.compare.quality import shared_items
from tests.compare.folders import steady, write_run
from tests.steps import figure

pytestmark = pytest.mark.slow

QUIZ = {"name": "quiz", "kind": "choice", "path": "/quiz.csv", "limit": 60}
GROUPED = QUIZ | {"limit": 600, "columns": {"group": "passage"}}
BAD = {"template": "A confusing {question}"}
SERVED = ["f16", {"name": "s", "endpoint": "http://127.0.0.1:1/v1", "model": "q8_0"}]


@pytest.fixture
def make(tmp_path):
    return lambda name, spec, **keys: write_run(tmp_path / name, **{"sets": [spec], "gates": []} | keys)


def raised(old, new):
    return "\n".join(each.text for each in compare_runs(old, new).regressions)


def without_groups(run):
    run.write_records("items", run.records("items").drop(columns="group"))
    return run


@pytest.mark.parametrize(
    "other",
    [
        {},
        {"system": "Be brief."},
        {"few_shot": 2},
        {"chat": True},
        {"columns": {"question": "q"}},
        {"name": "renamed"},
        {"limit": 90},
    ],
    ids=lambda other: next(iter(other), "template"),
)
def test_the_same_items_under_another_prompt_are_compared(make, other):
    old = make("old", QUIZ)
    assert "f16: accuracy on" in raised(old, make("worse", QUIZ | BAD | other))
    harmless = compare_runs(old, make("same", QUIZ | {"template": "Q: {question}"} | other))
    assert {each.verdict for each in harmless.changes if each.area == "quality"} == {"same"}


def test_a_prompt_that_costs_the_recommendation_or_half_the_speed_is_a_regression_there_too(make):
    keys = {"gates": [{"set": "quiz", "metric": "accuracy", "at_least": 0.4}]}
    keys["workload"] = {"rate": "1/s", "prompts": "quiz"}
    found = compare_runs(make("old", QUIZ, **keys), make("new", QUIZ | BAD, paces=steady(0.5), **keys))
    assert found.headline == "Regression in quality, speed and cost."


def test_an_edited_file_is_compared_on_the_items_that_stayed(make):
    old, new = make("old", QUIZ), make("new", QUIZ | BAD, data="e" * 64)
    items = new.records("items")
    new.write_records(
        "items", items.assign(item=(items["item"].astype(int) + 7).astype(str))
    )  # rows put before
    assert "on 60 shared items; the set differs in content, template" in raised(old, new)
    new.write_records("items", items.assign(prompt="other " + items["prompt"], expected="c"))
    found = [each for each in compare_runs(old, new).changes if each.area == "quality"]
    assert [(each.verdict, "share no item" in each.text) for each in found] == [("not compared", True)]


def test_prompts_that_were_reworded_in_the_file_are_known_by_their_ids_and_answers():
    old = pd.DataFrame({"item": list("1234"), "prompt": list("abcd"), "expected": list("xyyx")})
    reworded = old.assign(prompt="Please: " + old["prompt"])
    assert len(shared_items(old, reworded, same_file=False)[0]) == 4
    assert shared_items(old, reworded.assign(expected=list("xyxy")), same_file=False)[0].empty


def test_two_samples_of_one_file_are_compared_though_they_hardly_overlap(make):
    old, new = make("old", QUIZ), make("new", QUIZ | BAD)
    items = new.records("items")
    new.write_records("items", items.assign(item=(items["item"].astype(int) + 59).astype(str)))
    assert "f16: accuracy on quiz" in raised(old, new) and "unpaired" in raised(old, new)


def test_a_gate_is_put_to_both_runs_whatever_became_of_its_bound_or_its_sample(make):
    def gated(name, spec, bound):
        return make(name, spec, gates=[{"set": "quiz", "metric": "accuracy", "at_least": bound}])

    old = gated("old", QUIZ, 0.4)
    assert "at least 0.4) went from pass to fail" in raised(
        old, gated("more", QUIZ | BAD | {"limit": 90}, 0.4)
    )
    assert "at least 0.3) went from pass to fail" in raised(old, gated("edited", QUIZ | BAD, 0.3))
    assert not raised(old, gated("tightened", QUIZ, 0.99))


def test_a_figure_that_the_new_run_lacks_is_said_not_to_be_compared(make):
    old, new = make("old", QUIZ), make("new", QUIZ)
    new.write_table("quality", new.table("quality").query("metric != 'accuracy'"))
    assert "quiz, f16: the new run has no accuracy." in [each.text for each in compare_runs(old, new).changes]


@pytest.mark.parametrize("metric", ["accuracy", "macro_f1"])
def test_a_change_has_the_interval_that_the_quality_stage_gives_it(make, metric):
    run = make("run", GROUPED | {"kind": "classify"}, variants=["f16", "q2_k"])
    reference, variant = (own for _, own in run.records("items").groupby("variant"))
    shift = metric_of(metric).paired(metric, shared_items(reference, variant, same_file=True))
    high = figure(run.table("quality"), "delta_high", variant="q2_k", metric=metric)
    assert shift.new < shift.old
    assert shift.new - shift.old + shift.error * student_t(shift.freedom) == pytest.approx(high)


@pytest.mark.parametrize("stored", [lambda run: run, without_groups], ids=["named", "unnamed"])
def test_grouped_items_raise_no_false_alarm_and_hide_no_collapse(make, stored):
    runs = [stored(make(str(n), GROUPED, variants=SERVED, random=np.random.default_rng(n))) for n in range(8)]
    assert sum(bool(raised(*pair)) for pair in combinations(runs, 2)) == 0
    assert "s: accuracy" in raised(runs[0], stored(make("worse", GROUPED | BAD, variants=SERVED)))


def test_records_without_groups_are_still_paired_where_that_is_sound(make):
    old, new = without_groups(make("old", GROUPED)), make("new", GROUPED | BAD)
    assert "600 shared items" in raised(old, new)
    assert "60 shared items" in raised(without_groups(make("a", QUIZ)), without_groups(make("b", QUIZ | BAD)))
