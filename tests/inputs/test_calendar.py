"""From a log to a month: stray times, and the nights and weekends that a log leaves out."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from evalkit.core.errors import InputError
from evalkit.inputs.logs import read_log
from evalkit.inputs.traffic import summarize, without_strays

HOUR, DAY, YEAR = 3600, 86_400, 365 * 86_400
MONDAY = datetime(2024, 3, 4, tzinfo=UTC)
WEEKDAYS, TWO_WEEKS = range(5), [*range(5), *range(7, 12)]


def during(first_hour, last_hour, count, seed=0):
    return np.sort(np.random.default_rng(seed).uniform(first_hour * HOUR, last_hour * HOUR, count))


def office(days, opens=9, hours=8, daily=1000):
    return np.concatenate([day * DAY + during(opens, opens + hours, daily, day) for day in days])


def round_the_clock(first_hour, last_hour):
    """1,000 requests a day, nine times as busy at 15:00 as at 03:00."""
    clock_s = np.arange(first_hour * HOUR, last_hour * HOUR, 1.0)
    arrived = np.cumsum(1 + 0.8 * np.cos(2 * np.pi * (clock_s - 15 * HOUR) / DAY)) * 1000 // DAY
    return clock_s[np.flatnonzero(np.diff(arrived))]


def log_of(*pieces, dated=True):
    """Times count from a Monday's midnight."""
    clock_s = np.sort(np.concatenate(pieces))
    requests = pd.DataFrame({"time_s": clock_s - clock_s[0], "input_tokens": 1.0, "output_tokens": 1.0})
    return requests, MONDAY + timedelta(seconds=float(clock_s[0])) if dated else None


def written(*pieces):
    return "time\n" + "".join(f"{MONDAY + timedelta(seconds=int(s))}\n" for s in np.concatenate(pieces))


@pytest.mark.parametrize(
    ("times", "dated", "a_week", "assumed"),
    [
        (during(10, 11, 1000), True, 168_000, "taken to hold day and night"),
        (during(22, 30, 1000), True, 21_000, "taken to hold day and night"),
        (office([1]), True, 7000, "a whole day's requests"),
        (np.append(office([1]), DAY + 3 * HOUR), True, 7000, "a whole day's requests"),
        (office([1]), False, 21_000, "taken to hold day and night"),
        (office([1, 2]), True, 7000, "seven days a week"),
        (office(WEEKDAYS), True, 5000, "Monday to Friday"),
        (office(WEEKDAYS)[500:-500], True, 5000, "Monday to Friday"),
        (office(WEEKDAYS, opens=17), True, 5000, "Monday to Friday"),
        (office(WEEKDAYS, opens=-1), True, 5000, "Monday to Friday"),
        (np.append(office(WEEKDAYS), 5 * DAY + 10 * HOUR), True, 5000, "Monday to Friday"),
        (office(WEEKDAYS), False, 7000, "has no dates"),
        (office([4, 7]), True, 5000, "weekday and weekend day"),
        (office([2, 3, 4, 7, 8]), True, 5000, "weekday and weekend day"),
        (office(range(6)), True, 7000, "weekday and weekend day"),
        (office(range(7)), True, 7000, "weekday and weekend day"),
        (office(TWO_WEEKS), True, 5000, "average week"),
        (office(TWO_WEEKS), False, 5000, "average week"),
        (office([*WEEKDAYS, 7]), True, 5000, "average week"),
        (office([0, 1], opens=2, hours=0.2), True, 7000, "seven days a week"),
        (round_the_clock(0, 120), True, 7000, "seven days a week"),
        (round_the_clock(9, 45), True, 7000, "seven days a week"),
        (round_the_clock(9, 45), False, 7000, "seven days a week"),
        (round_the_clock(96, 126), True, 7000, "seven days a week"),
    ],
    ids=[
        "an hour", "a night", "office day", "office day and a night owl", "undated day", "two office days",
        "office week", "noon to noon", "west of UTC", "east of UTC", "one on Saturday", "undated week",
        "Friday to Monday", "Wednesday to Tuesday", "six days", "seven days", "two weeks", "undated weeks",
        "Monday to Monday", "nightly job", "five whole days", "36 hours", "undated 36 hours", "into Saturday",
    ],
)  # fmt: skip
def test_a_month_is_made_of_whole_days_or_weeks(times, dated, a_week, assumed):
    requests, start, notes = without_strays(*log_of(times, dated=dated))
    summary = summarize(requests, start)
    assert not notes
    assert summary.requests_per_month == pytest.approx(a_week * 730 / 168, rel=0.015)
    assert summary.requests_per_month == pytest.approx(len(times) / summary.period_s * 730 * HOUR)
    assert summary.mean_rps == len(times) / summary.duration_s
    assert assumed in summary.assumed


@pytest.mark.parametrize("dated", [True, False])
@pytest.mark.parametrize(
    ("times", "strays"),
    [
        (during(0, 24, 2000), [-3 * YEAR]),
        (during(0, 24, 2000), [-3 * YEAR, -YEAR, -9 * DAY, 2 * YEAR]),
        (during(0, 24, 2000), [-54 * YEAR] * 30),
        (during(0, 24, 5000), np.linspace(-5 * YEAR, -YEAR, 60)),
        (during(0, 24, 2000), [30 * HOUR]),
        (during(10, 11, 2000), [9.5 * HOUR]),
        (during(10, 11, 2000), [-YEAR, 17 * HOUR]),
        (during(10, 10.1, 20), [3 * DAY]),
        (office([1]), [-2 * DAY]),
        (office(WEEKDAYS), [-5 * DAY]),
        (office(TWO_WEEKS), [-5 * DAY]),
    ],
)
def test_stray_times_are_dropped_and_counted_once(times, strays, dated):
    requests, start, [note] = without_strays(*log_of(times, strays, dated=dated))
    clean, first = log_of(times, dated=dated)
    pd.testing.assert_frame_equal(requests, clean, atol=1e-5)
    assert start == first or abs(start - first) < timedelta(milliseconds=1)
    assert note.startswith(f"Dropped {len(strays)} row")
    again = without_strays(requests, start)
    assert again[0].equals(requests) and again[1:] == (start, [])


@pytest.mark.parametrize("mean_gap_s", [1, 4 * HOUR, 3 * DAY])
@pytest.mark.parametrize("count", [3, 12, 40, 300])
def test_a_sparse_log_keeps_all_its_rows(count, mean_gap_s):
    for seed in range(50):
        requests, start = log_of(np.random.default_rng(seed).exponential(mean_gap_s, count).cumsum())
        assert len(without_strays(requests, start)[0]) == count
        assert "stretches" not in summarize(requests, start).assumed


def test_light_traffic_around_a_burst_and_jobs_that_recur_are_no_strays(save):
    burst, trickle = during(12, 12.2, 3000), during(0, 48, 20)
    assert len(read_log(save(written(burst, trickle))).requests) == 3020
    weekly = read_log(save(written(office([0, 7, 14, 21], hours=1, daily=100))))
    assert summarize(weekly.requests, weekly.start).period_s == pytest.approx(28 * DAY, rel=0.02)


@pytest.mark.parametrize("stray", ["1970-01-01T00:00:00Z", "0001-01-01T00:00:00Z", "9999-12-31T23:59:59Z"])
def test_a_placeholder_for_a_time_leaves_the_log_its_own_clock_and_rows(save, stray):
    rows = [f"2024-03-04T09:{minute:02}:00+09:00,{minute}" for minute in range(30)]
    log = read_log(save("\n".join(["time,input_tokens", *rows[:9], f"{stray},999", *rows[9:], ""])))
    assert log.start.isoformat() == "2024-03-04T09:00:00+09:00"
    assert log.requests["input_tokens"].tolist() == list(range(30))
    assert "Dropped 1 row with a stray time" in log.notes[0] and "years" in log.notes[0]


@pytest.mark.parametrize(
    "pieces",
    [
        (office([0]), office([90])),
        (office([0]), office([400]), office([800])),
        (office([0]), [-54 * YEAR] * 100),
        ([0, 20, 50], [-3 * YEAR]),
    ],
    ids=["two days", "three days", "too many to drop", "too few to tell"],
)
def test_stretches_far_apart_are_refused(save, pieces):
    with pytest.raises(InputError, match=r"has no request for .* keep one unbroken stretch"):
        read_log(save(written(*pieces)))


def test_stretches_far_apart_in_a_run_folder_are_not_spread_over_the_time_between():
    summary = summarize(*without_strays(*log_of(office([0]), office([90])))[:2])
    assert summary.period_s == 2 * DAY and "2 stretches with 90 days between" in summary.assumed


def test_a_shorter_gap_counts_as_idle_and_says_so(save):
    log = read_log(save(written(during(0, 1, 300), during(4, 5, 300))))
    assert len(log.requests) == 600 and "One gap of 3 h is 60% of the log, and counts as idle" in log.notes[0]
