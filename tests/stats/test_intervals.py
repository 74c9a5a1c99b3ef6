import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from evalkit.core.stats import (
    Interval,
    Jackknife,
    bounded_mean,
    clustered_quantile,
    clustered_share,
    positive_mean,
    proportion_interval,
    quantile_interval,
    ratio_mean,
    repeat_interval,
    unpaired_difference,
)

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@pytest.mark.parametrize(("count", "total"), [(0, 20), (1, 20), (10, 20), (20, 20), (97, 200), (794, 872)])
def test_a_share_has_the_exact_binomial_interval(count, total):
    exact = binomtest(count, total).proportion_ci()
    assert proportion_interval(count, total)[1:] == pytest.approx(exact)
    assert bounded_mean(np.arange(total) < count, np.arange(total))[1:] == pytest.approx(exact, abs=0.005)


@seeded
@given(st.lists(st.tuples(st.floats(-1, 1), st.integers(0, 30)), min_size=1, max_size=60))
def test_a_bounded_mean_has_width_stays_in_range_and_mirrors(items):
    scores, groups = np.transpose(items)
    value, low, high = bounded_mean(scores, groups, -1, 1)
    assert -1 <= low <= value <= high <= 1
    assert high - low > 0.05
    assert bounded_mean(-scores[::-1], groups[::-1], -1, 1) == pytest.approx((-value, -high, -low), abs=1e-6)


def test_copies_within_a_cluster_add_no_evidence():
    scores = np.random.default_rng(0).random(30)
    assert bounded_mean(np.tile(scores, 5), np.tile(np.arange(30), 5)) == pytest.approx(
        bounded_mean(scores, np.arange(30))
    )


@seeded
@given(st.lists(st.integers(0, 255), min_size=2, max_size=40))
def test_intervals_over_windows_have_width_and_hold_their_estimate(counts):
    for interval in (ratio_mean, positive_mean, clustered_share):
        value, low, high = interval(counts, [255] * len(counts))
        assert low <= value <= high
        assert low < high


@seeded
@given(st.lists(st.tuples(st.floats(0, 9), st.integers(1, 500)), min_size=2, max_size=30), st.floats(-9, 9))
def test_a_ratio_weighs_by_size_and_moves_with_its_values_in_any_order(clusters, shift):
    rates, sizes = np.transpose(clusters)
    interval = ratio_mean(rates * sizes, sizes)
    assert interval.value == pytest.approx(np.average(rates, weights=sizes))
    moved = ratio_mean(((rates + shift) * sizes)[::-1], sizes[::-1])
    assert moved == pytest.approx(np.add(interval, shift), abs=1e-6)


@seeded
@given(st.integers(0, 500), st.integers(1, 500))
def test_a_share_rises_with_a_success_and_narrows_with_more_of_the_same(hits, misses):
    few, better, many = (
        proportion_interval(count, total)
        for count, total in (
            (hits, hits + misses),
            (hits + 1, hits + misses),
            (4 * hits, 4 * (hits + misses)),
        )
    )
    assert few.low < better.low and few.high < better.high
    assert few.low <= many.low <= few.value < many.high < few.high


@seeded
@given(st.lists(st.floats(0, 1), min_size=2, max_size=40))
def test_the_jackknife_of_a_mean_is_the_means_interval_with_room_for_unseen_items(scores):
    scores = np.array(scores)
    jackknife = Jackknife.of(lambda keep: scores[keep].mean(), np.arange(scores.size))
    mean, low, high = ratio_mean(scores, np.ones(scores.size))
    below, above = np.hypot([mean - low, high - mean], jackknife.unseen)
    assert jackknife.interval() == pytest.approx((mean, mean - below, mean + above), abs=1e-6)
    assert (jackknife - jackknife).interval().high == pytest.approx(jackknife.unseen, abs=1e-5)


@seeded
@given(st.lists(st.integers(1, 10**4), min_size=6, max_size=60), st.sampled_from([2**-10, 2**10]))
def test_timings_have_the_same_interval_in_any_unit(samples, unit):
    for interval in (repeat_interval, lambda values: quantile_interval(values, 0.5)):
        assert interval(np.multiply(samples, unit)) == pytest.approx(np.multiply(interval(samples), unit))


def test_one_cluster_gives_a_value_but_no_bounds():
    lone = [
        ratio_mean([5], [10]),
        positive_mean([5], [10]),
        clustered_share([5], [10]),
        repeat_interval([0.5]),
    ]
    lone += [clustered_quantile([np.full(999, 0.5)], 0.99), Jackknife.of(lambda keep: 0.5, [7, 7]).interval()]
    np.testing.assert_array_equal(lone, [(0.5, np.nan, np.nan)] * 6)


def test_no_data_is_unknown():
    assert np.isnan([repeat_interval([np.nan]), proportion_interval(0, 0), quantile_interval([], 0.5)]).all()


def test_repeats_that_differ_widely_keep_a_positive_low():
    assert 0 < repeat_interval([1, 9]).low < 1


@pytest.mark.parametrize(("q", "least"), [(0.5, 6), (0.95, 72), (0.99, 368)])
def test_a_percentile_needs_enough_samples(q, least):
    samples = np.random.default_rng(0).exponential(size=least)
    assert np.isnan(quantile_interval(samples[1:], q)).all()
    value, low, high = quantile_interval(samples, q)
    assert low < value < high


def test_latencies_that_come_in_spells_give_a_wider_interval():
    rng = np.random.default_rng(0)
    spells = np.repeat(rng.exponential(size=50), 20)
    dependent, shuffled = quantile_interval(spells, 0.95), quantile_interval(rng.permutation(spells), 0.95)
    assert dependent.value == shuffled.value
    assert dependent.high - dependent.low > 2 * (shuffled.high - shuffled.low)


@seeded
@given(st.lists(st.floats(0, 1e6), min_size=6, max_size=80), st.booleans())
def test_a_percentile_is_finite_even_while_the_queue_grows(samples, growing):
    value, low, high = quantile_interval(sorted(samples) if growing else samples, 0.5)
    assert 0 <= low <= value <= high < np.inf


def test_unpaired_errors_add_in_quadrature():
    assert unpaired_difference(Interval(10, 7, 16), Interval(5, -3, 9)) == (5, 0, 15)
