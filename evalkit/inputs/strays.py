"""Times that do not belong with the rest of a log, and would spread its requests over time that it never saw."""

from datetime import datetime, timedelta
from math import isclose

import numpy as np
import pandas as pd

from evalkit.inputs.period import DAY_S, LONG_WEEKEND_S, period_of, show_span

_LEAST_GAP_S = 900.0  # any service may have a shorter lull
_UNUSUAL = 50  # times the mean gap, which random arrivals never reach
_MATTERS = 0.05  # of the month's requests
_TRICKLE = 6  # so many lone requests within days of each other are light traffic, not slips


def without_strays(
    requests: pd.DataFrame, start: datetime | None
) -> tuple[pd.DataFrame, datetime | None, list[str]]:
    """The log less the few rows that lie far before or after it, counted again from its first request.

    `requests` is sorted by time. A second call changes nothing.
    """
    time_s = requests["time_s"].to_numpy(dtype=float)
    first, stop = 0, len(time_s)
    while kept := _without_far_ends(time_s[first:stop], start):
        first, stop = first + kept.start, first + kept.stop
    if stop - first == len(time_s):
        return requests, start, []
    sides = [
        f"{count:,} up to {show_span(distance_s)} {side}{f' ({moment(start, at_s)})' if start else ''}"
        for count, distance_s, side, at_s in (
            (first, time_s[first] - time_s[0], "before it", time_s[0]),
            (len(time_s) - stop, time_s[-1] - time_s[stop - 1], "after it", time_s[-1]),
        )
        if count
    ]
    dropped = len(time_s) - (stop - first)
    note = (
        f"Dropped {dropped:,} {'row' if dropped == 1 else 'rows'} with a stray time, far from the rest of "
        f"the log: {' and '.join(sides)}."
    )
    rest = requests.iloc[first:stop].assign(time_s=(time_s[first:stop] - time_s[first]).round(6))
    return rest.reset_index(drop=True), start and start + timedelta(seconds=time_s[first]), [note]


def moment(start: datetime | None, time_s: float) -> str:
    if start is None:
        return f"{time_s:,.0f} s"
    at = np.datetime64(start.replace(tzinfo=None)) + np.timedelta64(
        int(time_s), "s"
    )  # it may pass the year 9999
    return str(at.astype("datetime64[m]")).replace("T", " ")


def _without_far_ends(time_s: np.ndarray, start: datetime | None) -> slice | None:
    """Strays are few, lie beyond a gap unlike any within the log, and change what its month comes to."""
    count = len(time_s)
    few = min(max(3, count // 50), count // 10)
    gaps_s = np.diff(time_s)
    inner_s = gaps_s[few : len(gaps_s) - few]
    if not few or not inner_s.any():
        return None
    # The longest gap of a large log is its night or its weekend. That of a small one is chance.
    margin = 10 if count < 100 else 3 if count < 1000 else 1.25
    unlike_s = max(_LEAST_GAP_S, _UNUSUAL * inner_s.mean(), margin * inner_s.max())
    far_s = max(unlike_s, LONG_WEEKEND_S)
    trickle = np.count_nonzero((gaps_s > unlike_s) & (gaps_s < 2 * DAY_S)) >= _TRICKLE
    for least_s in (far_s,) if trickle else (far_s, unlike_s):
        after = np.flatnonzero(gaps_s > least_s) + 1
        kept = slice(int(after[after <= few].max(initial=0)), int(after[after > few].min(initial=count)))
        if len(after) and not isclose(
            period_of(time_s, start).seconds, period_of(time_s[kept], start).seconds, rel_tol=_MATTERS
        ):
            return kept
    return None


def breaks(time_s: np.ndarray) -> np.ndarray:
    """The rows that begin a new stretch, in a log that is mostly gaps too long to be lulls in its traffic.

    Gaps that come again and again, as between weekly or monthly jobs, are the traffic's own.
    """
    gaps_s = np.diff(time_s)
    long = gaps_s > (LONG_WEEKEND_S if len(time_s) >= 100 else 60 * DAY_S)  # a few requests may be one visit
    if not long.any() or not gaps_s[~long].any():
        return np.empty(0, int)
    long &= gaps_s > _UNUSUAL * gaps_s[~long].mean()
    recurring = long.sum() >= 3 and gaps_s.max() < 32 * DAY_S
    if recurring or gaps_s[long].sum() <= gaps_s[~long].sum():
        return np.empty(0, int)
    return np.flatnonzero(long) + 1
