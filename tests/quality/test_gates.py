import numpy as np
import pandas as pd
import pytest

from evalkit.core.stats import bounded_mean
from evalkit.run import Run
from evalkit.stages.quality.gates import judge
from evalkit.stages.quality.sample_size import size_warning
from evalkit.study import Gate
from evalkit.tasks.metric import Mean

VARIANTS = pd.DataFrame({"variant": ["ref", "q"], "machine": "box", "status": "ok", "error": np.nan})
FIGURES = ["value", "low", "high", "delta", "delta_low", "delta_high"]


def row(metric, *figures, variant="q", **more):
    known = dict(zip(FIGURES, [*figures, *[np.nan] * 6], strict=False))
    return {"variant": variant, "machine": "box", "set": "s", "metric": metric, "n": 200, **known, **more}


def verdict(figures, **bound):
    gate = Gate(set="s", metric=figures["metric"], **bound)
    return (
        judge(pd.DataFrame([figures]), [gate], VARIANTS, "ref").set_index("variant").loc[figures["variant"]]
    )


@pytest.mark.parametrize(
    ("figures", "bound", "expected"),
    [
        (row("accuracy", 0.5, 0.4, 0.6, 0, -0.019, 0.3), {"within": 0.02}, "pass"),
        (row("accuracy", 0.5, 0.4, 0.6, 0, -0.019, 0.3), {"within": "2%"}, "inconclusive"),
        (row("accuracy", 0.5, 0.4, 0.6, -0.1, -0.2, -0.021), {"within": 0.02}, "fail"),
        (row("perplexity", 20.2, 15, 25, 0.2, -3, 0.39), {"within": "2%"}, "pass"),
        (row("perplexity", 20.2, 15, 25, 0.2, -3, 0.402), {"within": "2%"}, "inconclusive"),
        (row("perplexity", 21, 15, 25, 1, 0.41, 2), {"within": "2%"}, "fail"),
        (row("kl_divergence", 0.04, 0.03, 0.049), {"at_most": 0.05}, "pass"),
        (row("kl_divergence", 0.04, 0.03, 0.051), {"at_most": 0.05}, "inconclusive"),
        (row("kl_divergence", 0.06, 0.051, 0.07), {"at_most": 0.05}, "fail"),
        (row("accuracy", 0.9, 0.81, 0.95), {"at_least": 0.8}, "pass"),
        (row("accuracy", 0.7, 0.6, 0.79, 0, 0, 0, variant="ref"), {"at_least": 0.8}, "fail"),
        (row("accuracy", 0.7, variant="ref"), {"within": 0.02}, "pass"),
        (row("accuracy", variant="ref"), {"within": 0.02}, "pass"),
        (row("accuracy", variant="ref"), {"at_least": 0.2}, "inconclusive"),
        (row("accuracy", 0.9, 0.8, 1), {"within": 0.02}, "inconclusive"),
        (row("accuracy", 0.9), {"at_least": 0.1}, "inconclusive"),
    ],
)
def test_a_gate_is_settled_only_by_the_whole_interval(figures, bound, expected):
    assert verdict(figures, **bound).verdict == expected


def test_no_evidence_is_inconclusive_and_another_machines_is_none(tmp_path):
    run = Run(tmp_path)
    run.write_table("quality", pd.DataFrame([row("accuracy", 0.5, 0.4, 0.6, 0, -0.01, 0.01, note="")]))
    variants = pd.DataFrame(
        {"variant": ["q", "q", "ref"], "machine": ["box", "gpu", "box"], "error": ["", "", "it aborted."]}
    )
    gates = [Gate(set="s", metric=metric, within=0.02) for metric in ("accuracy", "macro_f1")]
    table = judge(run.table("quality"), gates, variants, "ref")
    assert table.verdict.tolist() == ["pass", *["inconclusive"] * 5]
    assert table.items_needed.isna().all()
    assert table.reason[1] == "s gave no macro_f1, only accuracy."
    assert "it aborted" in table.reason[4]
    assert set(judge(Run(tmp_path / "new").table("quality"), gates, variants, "ref").verdict) == {
        "inconclusive"
    }


def test_the_reason_gives_the_numbers_or_the_obstacle():
    assert verdict(row("perplexity", 20.2, 15, 25, 0.2, -0.1, 0.3), within="2%").reason == (
        "perplexity on s differs from the reference's by +1% (-0.5% to +1.5%); the gate is within 2%."
    )
    assert "Other tokens." in verdict(row("perplexity", 20, 15, 25, note="Other tokens."), within="2%").reason


def accuracy_verdict(count, lost, gained):
    share = (np.arange(count) + 0.5) / count
    own, reference = (
        Mean((hits).astype(float), np.arange(count)) for hits in (share > lost, share < 1 - gained)
    )
    figures = row("accuracy", *own.value, *own.minus(reference), n=count, unseen=own.unseen)
    return verdict(figures, within=0.02)


@pytest.mark.parametrize(
    ("count", "lost", "gained", "lean"),
    [(20, 0, 0, "pass"), (200, 0.02, 0.02, "pass"), (200, 0.01, 0.02, "pass"), (200, 0.085, 0.045, "fail")],
)
def test_the_items_needed_settle_the_gate_most_of_the_time_and_as_it_leans(count, lost, gained, lean):
    advised, rng = accuracy_verdict(count, lost, gained), np.random.default_rng(0)
    assert f"It leans to a {lean}" in advised.reason and f"It leans to a {lean}" in advised.cure
    changes = np.repeat([-1, 1, 0], np.rint(np.array([lost, gained, 1 - lost - gained]) * count).astype(int))

    def settled(more):
        drawn = (np.append(changes, rng.choice(changes, int(more))) for _ in range(200))
        found = [bounded_mean(each, np.arange(len(each)), -1, 1) for each in drawn]
        return np.mean([each.low >= -0.02 if lean == "pass" else each.high < -0.02 for each in found])

    assert settled(advised.items_needed) >= 0.7
    assert settled(max((count + advised.items_needed) / 2 - count, 0)) < 0.7


def test_an_estimate_at_the_bound_says_that_settling_may_take_far_more():
    result = accuracy_verdict(200, 0.04, 0.02)
    assert result.items_needed == 20_000
    assert "far more" in result.reason


def test_check_warns_where_even_a_perfect_variant_could_not_pass():
    gate = Gate(set="s", metric="accuracy", within=0.02)
    assert "183 items" in size_warning(gate, 170)
    assert accuracy_verdict(170, 0, 0).verdict == "inconclusive"
    assert size_warning(gate, 183) is None
    assert accuracy_verdict(183, 0, 0).verdict == "pass"
    assert "no number of items" in size_warning(Gate(set="s", metric="valid_json", at_least=1), 10**6)
    assert size_warning(Gate(set="s", metric="cosine_to_reference", within=0.02), 20) is None
    assert "no number" in size_warning(Gate(set="s", metric="kl_divergence", within="2%"), 99, "windows")
    agreement = Gate(set="s", metric="top1_agreement", at_least=0.9)
    assert size_warning(agreement, 8)
    assert size_warning(agreement, 8, "windows") is None
    assert "2 windows" in size_warning(Gate(set="s", metric="perplexity", within="2%"), 1, "windows")


@pytest.mark.parametrize(
    ("figures", "bound", "relax"),
    [
        (row("accuracy", 0.8, 0.7, 0.9, -0.01, -0.0255, 0.01), {"within": "2%"}, "gates.0.within=3.2%"),
        (row("accuracy", 0.8, 0.719, 0.9), {"at_least": 0.9}, "gates.0.at_least=0.71"),
        (row("cosine_to_reference", 0.9988, 0.99871, 0.9989), {"at_least": 0.999}, "gates.0.at_least=0.9987"),
        (row("kl_divergence", 2e-5, 1e-5, 3.01e-5), {"at_most": 0}, "gates.0.at_most=0.000031"),
        (row("flip_rate", 0.98, 0.9, 0.9941), {"at_most": 0.1}, "gates.0.at_most=0.995"),
        (row("flip_rate", 1, 0.9, 1), {"at_most": 0.1}, None),
        (row("spearman", 0.1, -0.1, 0.3), {"at_least": 0.5}, None),
        (row("accuracy", 0.9), {"at_least": 0.1}, None),
    ],
)
def test_a_looser_gate_is_offered_only_where_a_study_takes_it_and_it_passes(figures, bound, relax):
    offered = verdict(figures, **bound).relax
    assert offered == relax if relax else pd.isna(offered)
