import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from evalkit.cli import app
from evalkit.core.errors import InputError
from evalkit.run import Run
from evalkit.study import build_study, stored_study
from evalkit.tasks.metric import NOT_FINITE
from evalkit.workflows.compare import (
    RunChange,
    check_against,
    compare_runs,
    forget_comparison,
    stored_comparison,
)
from evalkit.workflows.compare.changes import Difference, judge
from tests.compare.folders import STUDY, TEXT, steady, write_run, write_speed
from tests.steps import edit_table

pytestmark = pytest.mark.slow

QUIZ = {"name": "quiz", "kind": "choice", "path": "/quiz.csv", "limit": 600}


def prod(precision):
    return ["f16", {"name": "prod", "precision": precision}]


@pytest.fixture
def compared(tmp_path):
    def compare(old, new, **both):
        return compare_runs(
            write_run(tmp_path / "old", **both | old), write_run(tmp_path / "new", **both | new)
        )

    return compare


def raised(comparison, area=None):
    return {(each.variant, each.metric) for each in comparison.regressions if area in (None, each.area)}


def texts(comparison, verdict=None, area=None):
    own = (
        each for each in comparison.changes if verdict in (None, each.verdict) and area in (None, each.area)
    )
    return "\n".join(each.text for each in own)


def test_the_same_results_change_nothing(compared):
    found = compared({}, {})
    assert {(each.area, each.verdict) for each in found.changes} == {
        (area, "same") for area in ("quality", "speed", "cost")
    }
    assert found.headline == "No regression."


def test_a_swap_under_the_same_name_is_a_regression_and_its_cause_is_named(compared):
    found = compared({"variants": prod("q8_0")}, {"variants": prod("q4_0")})
    assert {("prod", "perplexity"), ("prod", "kl_divergence")} <= raised(found, "quality")
    assert "variant prod precision: q8_0 -> q4_0" in texts(found, area="materials")
    assert not found.stages_to_repeat


def test_the_swap_back_is_better(compared):
    found = compared({"variants": prod("q4_0")}, {"variants": prod("q8_0")})
    assert not found.regressions
    assert "prod: perplexity" in texts(found, "better")


def test_a_swap_in_the_list_is_a_regression_though_the_reference_wins_at_the_same_cost(compared):
    found = compared({}, {"variants": ["f16", "q4_0"]})
    assert "q4_0 (in place of q8_0): perplexity" in texts(found, "regression")
    assert not raised(found, "cost")


@pytest.mark.parametrize(
    ("answer", "said"),
    [({"replicas": {"f16": 2}}, "to f16@local at $40"), ({"too_slow": ["f16"]}, "to nothing")],
)
def test_a_list_without_the_winner_is_a_regression_if_the_answer_is_dearer_or_gone(compared, answer, said):
    found = compared({}, {"variants": ["f16", "q4_0", "q2_k"]}, answer=answer)
    assert said in texts(found, "regression", "cost")


def test_a_new_winner_of_lower_quality_is_a_regression_though_it_passes_a_loose_gate(compared):
    loose = [{"set": "text", "metric": "perplexity", "within": "60%"}]
    found = compared({}, {"variants": ["f16", "q2_k", "q4_0"]}, gates=loose)
    assert ("q4_0", "perplexity") in raised(found)


def test_trying_other_variants_beside_the_winner_is_no_regression(compared):
    assert not compared({}, {"variants": ["f16", "q8_0", "q4_0"]}).regressions
    assert not compared(
        {"variants": ["f16", "q8_0", "q4_0"]}, {"variants": ["f16", "q8_0", "q2_k"]}
    ).regressions


def test_a_loss_too_small_to_matter_counts_only_under_a_tighter_gate(compared):
    swap = {"variants": prod("q8_0"), "sets": [TEXT | {"limit": 60}]}, {"variants": prod("q6_k")}
    assert not compared(swap[0], swap[0] | swap[1]).regressions
    tight = [{"set": "text", "metric": "perplexity", "within": "0.2%"}]
    assert raised(compared(swap[0], swap[0] | swap[1], gates=tight)) == {("prod", "perplexity")}


@pytest.mark.parametrize(
    ("kind", "metric"), [("choice", "accuracy"), ("classify", "macro_f1"), ("similarity", "spearman")]
)
def test_pairing_by_item_shows_a_loss_in_the_tables_own_figures(compared, tmp_path, kind, metric):
    found = compared(
        {"variants": prod("q8_0")}, {"variants": prod("q4_0")}, sets=[QUIZ | {"kind": kind}], gates=[]
    )
    (change,) = (each for each in found.regressions if each.metric == metric)
    tables = [
        Run(tmp_path / name).table("quality").set_index(["variant", "metric"]) for name in ("old", "new")
    ]
    assert [change.old, change.new] == pytest.approx(
        [each.at[("prod", metric), "value"] for each in tables], abs=1e-4
    )
    assert "600 shared items" in change.text


def test_a_few_flipped_answers_prove_nothing(compared):
    found = compared(
        {"variants": prod("q8_0")}, {"variants": prod("q2_k")}, sets=[QUIZ | {"limit": 12}], gates=[]
    )
    assert not found.regressions
    assert "Chance could explain it" in texts(found, "changed", "quality")


def test_without_records_the_tables_are_compared_unpaired(tmp_path):
    old, new = (write_run(tmp_path / name, variants=prod(name)) for name in ("q8_0", "q4_0"))
    (old.path / "records" / "items.parquet").unlink()
    assert "(unpaired)" in texts(compare_runs(old, new), "regression")


def test_a_raised_limit_is_compared_on_the_shared_items(compared):
    found = compared({}, {"sets": [TEXT | {"limit": 30}]})
    figures = [each for each in found.changes if each.area == "quality"]
    assert len(figures) == 6 and all("8 shared windows" in each.text for each in figures)
    assert [each.new for each in figures] == pytest.approx([each.old for each in figures])
    assert "gated data" in texts(found, "not compared", "cost")


@pytest.mark.parametrize(
    ("other", "why"), [({"data": "e" * 64}, "content"), ({"sets": [TEXT | {"window": 128}]}, "window")]
)
def test_other_data_is_not_compared(compared, other, why):
    found = compared({"variants": prod("q8_0")}, {"variants": prod("q4_0"), **other})
    assert not found.regressions
    assert texts(found, area="quality") == f"text: the runs differ in its {why}."
    assert found.headline == "No regression. Not everything could be compared: see cost and quality."


def test_windows_of_another_tokenizer_are_not_paired(tmp_path):
    old, new = write_run(tmp_path / "old"), write_run(tmp_path / "new")
    new.write_records("items", new.records("items").assign(bytes=900, nll=2000.0))
    found = compare_runs(old, new)
    assert {each.metric for each in found.changes if each.area == "quality"} == {"", "bits_per_byte"}
    assert not found.regressions


def test_likeness_to_another_reference_is_not_compared(compared):
    found = compared({}, {"reference": "q4_0"}, variants=["f16", "q8_0", "q4_0"])
    assert "kl_divergence" not in {each.metric for each in found.changes}
    assert "the reference is another" in texts(found, "not compared")


def test_requests_of_other_lengths_are_not_compared(compared):
    found = compared({}, {"paces": steady(0.3), "workload": {"rate": "1/s", "input_tokens": 900}})
    assert not found.regressions
    assert "different requests" in texts(found, "not compared", "speed")


@pytest.mark.parametrize(("pace", "alarm"), [(0.8, False), (0.7, True), (0.5, True), (2, False)])
def test_speed_must_fall_by_a_quarter(compared, pace, alarm):
    assert bool(compared({}, {"paces": steady(pace)}).regressions) == alarm


@pytest.mark.parametrize(
    ("rounds", "alarm"), [([0.15, 0.2, 1], False), ([0.2, 0.4, 0.55], True), ([0.5], True), ([0.7], False)]
)
def test_uneven_or_single_rounds_are_judged_by_the_fastest(compared, rounds, alarm):
    assert bool(compared({}, {"paces": lambda _: np.tile(rounds, (4, 1))}).regressions) == alarm


@pytest.mark.parametrize(
    ("worse", "metric"),
    [({"memory_bytes": 4.5e8}, "bulk peak_memory_bytes"), ({"errors": 20}, "bulk error_rate")],
)
def test_memory_and_errors_are_watched(tmp_path, worse, metric):
    old, new = write_run(tmp_path / "old"), write_run(tmp_path / "new")
    write_speed(new, stored_study(new), steady(), **worse)
    assert raised(compare_runs(old, new)) == {("f16", metric), ("q8_0", metric)}


def test_one_figure_among_many_must_be_surer_than_one_alone():
    change = RunChange("quality", "same", "")
    suspect, wobble, still = (Difference(change, loss, 1, np.inf, 0) for loss in (2.5, 0.1, 0))
    assert judge([suspect, *[still] * 20])[0].verdict == "regression"
    assert judge([suspect, *[wobble] * 20])[0].verdict == "changed"


@pytest.mark.parametrize("answer", [{"replicas": {"f16": 2, "q8_0": 2}}, {"too_slow": ["f16", "q8_0"]}])
def test_an_answer_that_noise_tipped_over_an_edge_is_no_regression(compared, answer):
    found = compared({}, {"paces": steady(0.95), "answer": answer})
    assert not found.regressions
    assert "near the edge" in texts(found, "changed", "cost")
    assert raised(compared({}, {"paces": steady(0.5), "answer": answer}), "cost")


def test_renaming_the_winner_and_the_machine_is_no_cause(compared):
    renamed = {"variants": prod("q8_0"), "machine": {"name": "other"}}
    found = compared({}, renamed | {"answer": {"replicas": {"f16": 2, "prod": 2}}})
    assert not found.regressions
    assert "prod (in place of q8_0): decode" in texts(found, "same")


@pytest.mark.parametrize(("price", "alarm"), [(22, False), (30, True)])
def test_a_price_must_rise_by_a_quarter(compared, price, alarm):
    found = compared({}, {"answer": {"price": price}})
    assert bool(found.regressions) == alarm
    assert f"${price} a month" in texts(found, area="cost")


def test_more_traffic_costs_more_and_is_no_regression(compared):
    found = compared({}, {"workload": {"rate": "9/s"}, "answer": {"price": 90}})
    assert not found.regressions
    assert "workload rate: 1.0/s -> 9.0/s" in texts(found, area="materials")


def test_a_variant_that_no_longer_runs_is_a_regression(tmp_path):
    old, new = write_run(tmp_path / "old"), write_run(tmp_path / "new")
    new.write_table(
        "variants", new.table("variants").assign(status=["ok", "skipped"], error=[None, "Too big."])
    )
    assert texts(compare_runs(old, new), "regression") == "q8_0 no longer runs. Too big."


@pytest.mark.parametrize(("note", "verdict"), [(NOT_FINITE, "regression"), ("No echo.", "not compared")])
def test_a_variant_that_runs_but_lost_its_figures_is_not_passed_over(tmp_path, note, verdict):
    old, new = write_run(tmp_path / "old"), write_run(tmp_path / "new")
    table = new.table("quality").assign(note=note)
    edit_table(new, "quality", table.assign(value=table["value"].mask(table["variant"] == "q8_0")))
    (change,) = (each for each in compare_runs(old, new).changes if each.verdict == verdict)
    assert "q8_0" in change.text and note in change.text


def answers(folder, metric, value, **gate):
    """A run whose q8_0 has this figure on a set of generated answers. Each item alone scores 1."""
    spec = {"name": "text", "kind": "generate", "path": "/qa.csv", "metrics": [metric]}
    run = write_run(folder)
    gates = [{"set": "text", "metric": metric, **gate}]
    run.update_manifest(study=build_study(STUDY | {"sets": [spec], "gates": gates}).dump())
    place = {"variant": "q8_0", "machine": "local", "set": "text"}
    figure = {"metric": metric, "value": value, "low": value - 0.01, "high": value + 0.01, "n": 2}
    run.write_table("quality", pd.DataFrame([place | figure]))
    run.write_records("items", pd.DataFrame({**place, "item": ["a", "b"], "bleu": 1.0}))
    return run


@pytest.mark.parametrize(
    ("metric", "gate", "good", "bad"),
    [
        ("evaluate:wer", {"at_most": 0.5}, 0.1, 0.3),
        ("evaluate:meteor", {"at_least": 0.05}, 0.3, 0.1),
        ("bleu", {"within": 0.02}, 0.3, 0.1),
    ],
)
def test_a_figure_of_the_whole_set_is_compared_as_tabled_and_in_its_own_direction(
    tmp_path, metric, gate, good, bad
):
    better, worse = (answers(tmp_path / str(value), metric, value, **gate) for value in (good, bad))
    assert [(each.old, each.new) for each in compare_runs(better, worse).regressions] == [(good, bad)]
    assert not compare_runs(worse, better).regressions


def test_merged_runs_are_compared_machine_by_machine(tmp_path):
    def merged(name, pace):
        run = write_run(tmp_path / name)
        other = write_run(tmp_path / "part", steady(pace), machine={"name": "gpu"})
        for table in ("variants", "quality", "gates", "speed"):
            run.write_table(table, pd.concat([run.table(table), other.table(table)]))
        return run

    found = compare_runs(merged("old", 10), merged("new", 5))
    assert {each.text.partition(":")[0] for each in found.regressions} == {"f16 on gpu", "q8_0 on gpu"}


@pytest.mark.parametrize(("second", "verdict"), [(1.0, "not confirmed"), (0.5, "regression")])
def test_a_suspect_is_timed_again_from_scratch(tmp_path, second, verdict):
    old, new = write_run(tmp_path / "old"), write_run(tmp_path / "new", steady(0.5))
    saved = new.work / "speed" / "rounds.pickle"
    saved.parent.mkdir(parents=True)
    saved.touch()

    def repeat(stages):
        assert stages == {"speed"} and not saved.exists()
        write_speed(new, stored_study(new), steady(second))

    found = check_against(old, new, ["speed"], repeat)
    assert "q8_0: decode tokens/s went from 100 to 50 (-50%)" in texts(found, verdict)
    assert [note.warning for note in new.notes()] == [bool(found.regressions)] == [verdict == "regression"]
    assert stored_comparison(new) == found
    forget_comparison(new)
    assert (stored_comparison(new), new.notes()) == (None, [])


def crowd(run, steal=0.0, crowding=0.0):
    timed = run.table("variants")[["variant", "machine"]]
    run.write_records("engines", timed.assign(steal=steal, crowding=crowding))


@pytest.mark.parametrize(
    ("baseline", "first", "second", "keys", "alarm"),
    [
        ({}, {"crowding": 0.5}, {"steal": 0.3}, {}, False),
        ({}, {"crowding": 0.5}, {}, {}, True),
        ({}, {}, {"crowding": 0.5}, {}, True),
        ({"crowding": 0.45}, {"crowding": 0.5}, {"crowding": 0.5}, {}, True),
        ({}, {"crowding": 0.5}, {"crowding": 0.5}, {"speed": {"threads": 64}}, True),
    ],
)
def test_a_slowdown_is_excused_only_if_others_took_the_cores_both_times(
    tmp_path, baseline, first, second, keys, alarm
):
    old, new = write_run(tmp_path / "old"), write_run(tmp_path / "new", steady(0.4), **keys)
    crowd(old, **baseline)
    crowd(new, **first)
    found = check_against(old, new, ["speed"], lambda _: crowd(new, **second))
    assert found.headline == (
        "Regression in speed." if alarm else "No regression. Not everything could be compared: see speed."
    )
    assert "measured twice" in texts(found, area="speed")


def test_two_slow_spells_on_different_variants_confirm_nothing(tmp_path):
    def slow(name):
        return lambda variant: steady(0.5 if variant.name == name else 1)(variant)

    old, new = write_run(tmp_path / "old"), write_run(tmp_path / "new", slow("f16"))
    found = check_against(old, new, ["speed"], lambda _: write_speed(new, stored_study(new), slow("q8_0")))
    assert not found.regressions
    assert {each.variant for each in found.changes if each.verdict == "not confirmed"} == {"f16", "q8_0"}


def test_the_command_exits_with_3_on_a_regression_only(tmp_path):
    old, new = (
        str(write_run(tmp_path / name, steady(pace)).path) for name, pace in [("old", 1), ("new", 0.5)]
    )
    slower, faster = (
        CliRunner().invoke(app, ["compare", *each]) for each in ([old, new], [new, old, "--json"])
    )
    assert (slower.exit_code, faster.exit_code) == (3, 0)
    assert "Regression in speed." in slower.output
    assert json.loads(faster.output)["regression"] is False


def test_a_folder_without_results_is_refused(tmp_path):
    run, begun = write_run(tmp_path / "run"), Run(tmp_path / "begun")
    with pytest.raises(InputError, match="not a run folder"):
        compare_runs(begun, run)
    begun.update_manifest(study=run.manifest["study"])
    with pytest.raises(InputError, match="no results"):
        compare_runs(run, begun)
