"""Intervals for timings: a few repeats of one measurement, and percentiles of a queue's latencies."""

from math import ceil, exp, floor, log, nan, sqrt

import numpy as np
from numpy.typing import ArrayLike

from evalkit.core.stats.interval import TAIL, UNKNOWN, Interval, proportion_interval, student_t

# A run that happens to hold no long busy spell has both low latencies and little correlation, so it
# looks surest when it is most wrong. The top end therefore assumes more correlation than the run shows,
# the more so the fewer spells it spans. The weight was set on simulated queues at 30% to 80% load.
UNSEEN_CORRELATION = 15
SMALLEST_TAIL = 1e-9  # keeps the top end finite


def repeat_interval(values: ArrayLike) -> Interval:
    """The mean of independent repeats of a positive quantity, with bounds taken on the log scale."""
    repeats = _known(values)
    if not repeats.size:
        return UNKNOWN
    mean = float(repeats.mean())
    if repeats.size < 2 or mean <= 0:
        return Interval(mean, nan, nan)
    error = repeats.std(ddof=1) / mean / sqrt(repeats.size)
    factor = exp(student_t(repeats.size - 1) * error)
    return Interval(mean, mean / factor, mean * factor)


def quantile_interval(samples_in_time_order: ArrayLike, q: float) -> Interval:
    """The median or a higher quantile of latencies, where neighbours wait in the same queue.

    It is wholly unknown under 6 samples for p50, 72 for p95 and 368 for p99: with fewer, not even the
    slowest of independent samples bounds it.
    """
    samples = _known(samples_in_time_order)
    count = samples.size
    if q**count > TAIL:
        return UNKNOWN
    ordered = np.sort(samples)
    value, median, quartile = np.quantile(ordered, [q, 0.5, 0.75])
    spell = max(_correlation_time(series) for series in (samples, samples > value, samples > median))
    long_spell = 1 + (spell - 1) * (1 + UNSEEN_CORRELATION * sqrt(spell / count))
    below = proportion_interval(q * count / spell, count / spell).low
    above = proportion_interval((1 - q) * count / long_spell, count / long_spell).low

    # The top end may lie beyond the slowest request seen. Waiting times have an exponential tail.
    scale = (ordered[ordered >= quartile] - quartile).mean()
    extrapolated = value + scale * log((1 - q) / max(above, SMALLEST_TAIL))
    low, high = ordered[floor(below * (count - 1))], ordered[ceil((1 - above) * (count - 1))]
    return Interval(float(value), float(low), float(max(high, extrapolated)))


def _known(values: ArrayLike) -> np.ndarray:
    array = np.asarray(values, dtype=float)
    return array[~np.isnan(array)]


def _correlation_time(series: np.ndarray) -> float:
    """How many neighbours are worth one independent sample, by Geyer's initial positive sequence."""
    if series.min() == series.max():
        return 1.0
    spectrum = np.abs(np.fft.rfft(series - series.mean(), 2 * series.size)) ** 2
    covariances = np.fft.irfft(spectrum)[: series.size]
    pairs = covariances[:-1:2] + covariances[1::2]
    positive = pairs[np.logical_and.accumulate(pairs > 0)]
    return max(1.0, float(2 * positive.sum() / covariances[0] - 1))
