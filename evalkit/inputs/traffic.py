"""What a request log says about load."""

from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pandas as pd

from evalkit.core.errors import InputError
from evalkit.core.units import MONTH_S
from evalkit.inputs.period import Period, period_of, show_span
from evalkit.inputs.strays import breaks, without_strays

__all__ = ["PEAK_WINDOW_S", "TrafficSummary", "summarize", "without_strays"]

PEAK_WINDOW_S = 60


@dataclass(frozen=True)
class TrafficSummary:
    """Plain values, ready for JSON. None is unknown."""

    requests: int
    duration_s: float  # from the first request to the last
    mean_rps: float
    peak_rps: float  # the busiest 60 seconds, wherever they start; the mean, in a shorter log
    peak_start_s: float
    peak_to_mean: float
    burstiness: (
        float | None
    )  # standard deviation over mean of the gaps: 0 if even, 1 if random, more in bursts
    input_tokens_mean: float | None
    input_tokens_p50: float | None
    input_tokens_p95: float | None
    input_tokens_p99: float | None
    input_tokens_max: float | None
    output_tokens_mean: float | None
    output_tokens_p50: float | None
    output_tokens_p95: float | None
    output_tokens_p99: float | None
    output_tokens_max: float | None
    start: str | None  # ISO 8601
    hourly_rps: list[float | None]  # 24 hours of the day; counted from the first request if `start` is None
    requests_per_month: float  # of 730 hours
    period_s: float  # the calendar time that the requests stand for, with its idle nights and weekends
    assumed: str  # how the log was made into a month


def _lengths(tokens: pd.Series) -> dict[str, float | None]:
    known = tokens.dropna().to_numpy()
    names = [f"{tokens.name}_{figure}" for figure in ("mean", "p50", "p95", "p99", "max")]
    if not len(known):
        return dict.fromkeys(names)
    return dict(zip(names, map(float, [known.mean(), *np.percentile(known, [50, 95, 99, 100])]), strict=True))


def _hourly_rps(time_s: np.ndarray, start: datetime | None) -> list[float | None]:
    """Each hour's requests over the time that the log covers of it, so that a part hour is not diluted."""
    first_s = (
        (start - start.replace(hour=0, minute=0, second=0, microsecond=0)).total_seconds() if start else 0
    )
    clock_s = time_s + first_s
    counts = np.bincount((clock_s // 3600 % 24).astype(int), minlength=24)
    days, rest_s = np.divmod(clock_s[[0, -1], None], 86_400)
    until_s = days * 3600 + np.clip(rest_s - np.arange(24) * 3600, 0, 3600)
    return [
        float(count / covered_s) if covered_s >= PEAK_WINDOW_S else None
        for count, covered_s in zip(counts, until_s[1] - until_s[0], strict=True)
    ]


def _period(time_s: np.ndarray, start: datetime | None) -> Period:
    """`read_log` refuses stretches that lie far apart, but a run folder may hold them."""
    if not len(firsts := breaks(time_s)):
        return period_of(time_s, start)
    seconds = sum(period_of(stretch, start).seconds for stretch in np.split(time_s, firsts))
    between = show_span(float((time_s[firsts] - time_s[firsts - 1]).sum()))
    return Period(
        seconds,
        f"The log is {len(firsts) + 1:,} stretches with {between} between them. That time is taken as not "
        "logged, and the stretches as repeating all month.",
    )


def summarize(requests: pd.DataFrame, start: datetime | None) -> TrafficSummary:
    """`requests` is sorted by time, as `read_log` gives it."""
    time_s = requests["time_s"].to_numpy(dtype=float)
    if len(time_s) < 2 or time_s[-1] == time_s[0]:
        raise InputError("A rate needs at least two requests at different times. Give a longer log.")
    time_s = time_s - time_s[0]
    duration_s = float(time_s[-1])
    mean_rps = len(time_s) / duration_s
    # Half a microsecond less, so that rounding never lets a request exactly 60 s later into the window.
    within = np.searchsorted(time_s, time_s + (PEAK_WINDOW_S - 5e-7)) - np.arange(len(time_s))
    peak_rps = float(within.max()) / min(duration_s, PEAK_WINDOW_S)
    gaps_s = np.diff(time_s)
    period = _period(time_s, start)
    return TrafficSummary(
        requests=len(time_s),
        duration_s=duration_s,
        mean_rps=mean_rps,
        peak_rps=peak_rps,
        peak_start_s=float(time_s[within.argmax()]),
        peak_to_mean=peak_rps / mean_rps,
        burstiness=float(gaps_s.std() / gaps_s.mean()) if len(gaps_s) > 1 else None,
        start=start.isoformat() if start else None,
        hourly_rps=_hourly_rps(time_s, start),
        requests_per_month=len(time_s) / period.seconds * MONTH_S,
        period_s=period.seconds,
        assumed=period.assumed,
        **_lengths(requests["input_tokens"]),
        **_lengths(requests["output_tokens"]),
    )
