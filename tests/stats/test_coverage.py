"""A quick, seeded part of benchmarks/interval_coverage.py."""

import numpy as np
import pytest

from benchmarks.interval_coverage import CASES, SIZES, TOKENS, queue_case, simulate, truth_of
from evalkit.core.stats import proportion_interval, repeat_interval
from evalkit.tasks.text import Perplexity

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_intervals_cover_and_a_variant_at_the_margin_seldom_passes(case):
    truth = truth_of(case, 50_000)
    slow = case.trials < 1000
    for n in SIZES[:2] if slow else SIZES:
        outcome = simulate(case, truth, n, 120 if slow else 400)
        assert outcome.covered >= 0.93
        assert outcome.passed <= 0.05


@pytest.mark.parametrize("load", [0.3, 0.8])
def test_percentiles_of_a_queue_are_covered(load):
    case = queue_case(load, 0.95)
    assert simulate(case, case.truth, 400, 300).covered >= 0.93


def test_three_repeats_and_rare_errors_are_covered():
    rng = np.random.default_rng(0)
    repeats = [repeat_interval(row) for row in rng.lognormal(-0.02, 0.2, (2000, 3))]
    shares = [proportion_interval(count, 50) for count in rng.binomial(50, 0.01, 2000)]
    assert np.mean([low <= 1 <= high for _, low, high in repeats]) >= 0.93
    assert np.mean([low <= 0.01 <= high for _, low, high in shares]) >= 0.93


@pytest.mark.parametrize(("ratio", "kl", "verdict"), [(1.007, 0.00374, "pass"), (1.24, 0.2147, "fail")])
def test_eight_windows_normally_settle_a_clear_case(ratio, kl, verdict):
    """A token's log-probability moves with a variance of about twice the KL divergence."""
    tokens = np.full(8, TOKENS)
    reference = Perplexity(2.95 * tokens, tokens)
    margin = 0.02 * reference.value.value
    losses = np.random.default_rng(0).normal(np.log(ratio), np.sqrt(2 * kl / TOKENS), (300, 8))
    deltas = [Perplexity((2.95 + loss) * tokens, tokens).minus(reference) for loss in losses]
    assert np.mean([high <= margin if verdict == "pass" else low > margin for _, low, high in deltas]) > 0.95
