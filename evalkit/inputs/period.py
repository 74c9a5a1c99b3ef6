"""The stretch of calendar time that a log's requests stand for.

A log runs from its first request to its last, so it lacks the idle night or weekend that follows, and may
hold one time of day more often than another. Each request is therefore weighed by how often the log covers
its time of the day or of the week.
"""

from datetime import datetime
from typing import NamedTuple

import numpy as np

from evalkit.core.units import show_duration, show_number

HOUR_S, DAY_S, WEEK_S = 3600.0, 86_400.0, 604_800.0
LONG_WEEKEND_S = 5 * DAY_S
_NIGHT_HOURS = 10
_IDLE_SHARE = 0.05  # of the requests: a night or a weekend with less is idle
_LEAST_FOR_A_PATTERN = 25  # requests


class Period(NamedTuple):
    seconds: float
    assumed: str


def show_span(seconds: float) -> str:
    if seconds >= 730 * DAY_S:
        return f"{show_number(seconds / DAY_S / 365, 2)} years"
    return f"{show_number(seconds / DAY_S, 2)} days" if seconds >= 2 * DAY_S else show_duration(seconds)


def period_of(time_s: np.ndarray, start: datetime | None) -> Period:
    """`time_s` is sorted, and counts from `start`."""
    span_s = float(time_s[-1] - time_s[0])
    clock_s = time_s + _since_monday_s(start) if start else time_s
    if span_s >= WEEK_S:
        return Period(
            _folded_s(time_s, WEEK_S),
            f"The log covers {show_span(span_s)}, and its average week is taken to repeat all month.",
        )
    if span_s >= DAY_S and start:
        return _part_of_a_week(clock_s)
    if span_s >= DAY_S:
        return Period(
            _folded_s(time_s, DAY_S),
            f"The log covers {show_span(span_s)} and has no dates, so its average day is taken to repeat "
            "seven days a week. Log a whole week to count its weekend.",
        )
    if start and _is_working_day(clock_s):
        return Period(
            DAY_S,
            f"The log's {show_span(span_s)} of daytime are taken as a whole day's requests, with an idle "
            "night, seven days a week. Log a whole week to count its nights and its weekend.",
        )
    return Period(
        span_s,
        f"The log covers only {show_span(span_s)}, and its rate is taken to hold day and night, all month. "
        "Log a whole week to count its nights and its weekend.",
    )


def _since_monday_s(start: datetime) -> float:
    midnight = start.replace(hour=0, minute=0, second=0, microsecond=0)
    return start.weekday() * DAY_S + (start - midnight).total_seconds()


def _shares(time_s: np.ndarray, cycle_s: float) -> np.ndarray:
    """Each request's part in an average cycle: one over the times that the log passes its place in it."""
    whole, rest_s = divmod(time_s[-1] - time_s[0], cycle_s)
    return 1 / (whole + ((time_s - time_s[0]) % cycle_s <= rest_s))


def _folded_s(time_s: np.ndarray, cycle_s: float) -> float:
    return float(cycle_s * len(time_s) / _shares(time_s, cycle_s).sum())


def _is_working_day(clock_s: np.ndarray) -> bool:
    """From a morning to the same afternoon or evening, but for a few early and late requests."""
    few = len(clock_s) // 100
    first_s, last_s = clock_s[few], clock_s[-1 - few]
    morning = 5 * HOUR_S <= first_s % DAY_S <= 11 * HOUR_S
    return bool(morning and last_s - first_s >= 6 * HOUR_S and first_s // DAY_S == last_s // DAY_S)


def _noon_s(clock_s: np.ndarray) -> float | None:
    """The middle of the busy hours, where the nights are idle. A log's clock may be UTC, far from its users."""
    hours = (clock_s % DAY_S // HOUR_S).astype(int)
    hourly = np.bincount(hours, _shares(clock_s, DAY_S), minlength=24)
    quietest = min(np.roll(hourly, -hour)[:_NIGHT_HOURS].sum() for hour in range(24))
    if len(clock_s) < _LEAST_FOR_A_PATTERN or quietest > _IDLE_SHARE * hourly.sum():
        return None
    turn = np.angle(hourly @ np.exp(2j * np.pi * (np.arange(24) + 0.5) / 24)) / (2 * np.pi)
    return float(turn % 1 * DAY_S)


def _part_of_a_week(clock_s: np.ndarray) -> Period:
    """Weekdays stand for weekdays and weekends for weekends; one for the other only where that was not seen."""
    noon_s = _noon_s(clock_s)
    clock_s = clock_s if noon_s is None else clock_s + (DAY_S / 2 - noon_s)
    days = range(int(clock_s[0] // DAY_S), int(clock_s[-1] // DAY_S) + 1)
    of_day_s, on_weekend = clock_s % DAY_S, clock_s // DAY_S % 7 >= 5
    passes = np.zeros((2, len(clock_s)), np.int8)  # of each request's time of day: on weekdays, on weekends
    for day in days:
        passes[int(day % 7 >= 5)] += (of_day_s >= clock_s[0] - day * DAY_S) & (
            of_day_s <= clock_s[-1] - day * DAY_S
        )
    own, other = np.where(on_weekend, passes[::-1], passes)
    stands_for = np.where(on_weekend, 2, 5)
    monday_to_friday = any(day % 7 == 0 and day + 4 in days for day in days)
    covers = f"The log covers {show_span(clock_s[-1] - clock_s[0])}"
    if noon_s is not None and monday_to_friday and on_weekend.mean() < _IDLE_SHARE:
        assumed = (
            "The log runs from Monday to Friday with idle nights, so it is taken as a whole week with an "
            "idle weekend, and that week as repeating all month."
        )
    else:
        stands_for = np.where(other == 0, 7, stands_for)
        if np.mean(other == 0) < 0.5:
            assumed = f"{covers}, and its average weekday and weekend day are taken to repeat all month."
        else:
            assumed = (
                f"{covers}, and its average day is taken to repeat seven days a week. "
                "Log a whole week to tell weekdays from weekends."
            )
    return Period(float(WEEK_S * len(clock_s) / (stands_for / np.maximum(own, 1)).sum()), assumed)
