from math import inf, nan

import pytest

from evalkit.report.wording import compact, cost, in_unit, listed, price, rate, rounded, time_unit


@pytest.mark.parametrize(
    ("figures", "shown"),
    [
        ((19.11234, 19.1, 19.125), "19.112 (19.100 to 19.125)"),
        ((19.11234, 15.2, 23.9), "19 (15 to 24)"),
        ((1234.5, 1150, 1330), "1,230 (1,150 to 1,330)"),
        ((0.99493, 0.99441, 0.99544), "0.9949 (0.9944 to 0.9954)"),
        ((11.93, 9.91, 144.9), "12 (9.9 to 140)"),
        ((-0.0004, -0.06, 0.06), "0.00 (−0.06 to 0.06)"),
        ((7.8412, nan, nan), "7.8"),
        ((7.8412, 6.1, inf), "7.8 (at least 6.1)"),
        ((1, 1, 1), "1"),
        ((nan, nan, nan), "unknown"),
    ],
)
def test_digits_go_no_further_than_the_interval_supports(figures, shown):
    assert str(rounded(*figures)) == shown


def test_a_batch_that_ends_at_once_gives_no_time_to_the_microsecond():
    assert str(in_unit(time_unit(2856.71), 2856.71, 2856.70, 2856.73)) == "2.86 s"


def test_a_difference_has_its_sign_and_unit():
    assert str(rounded(0.312, -0.21, 0.84, "%", plus=True)) == "+0.3% (−0.2 to +0.8%)"


def test_an_end_that_decides_a_gate_is_not_rounded_onto_it():
    assert rounded(3.2, 1.99, 4.48, "%", plus=True, gate=2).range == "+1.99 to +4.48%"
    assert rounded(3.2, 1.99, 4.48, "%", plus=True, gate=5).range == "+2.0 to +4.5%"


@pytest.mark.parametrize(
    ("figures", "shown"),
    [
        ((65.7, 65.7, 65.7), "$65.70"),
        ((50.903, 47.24, 54.84), "$51 ($47 to $55)"),
        ((1314, 1248.3, 1379.7), "$1,310 ($1,250 to $1,380)"),
        ((131.4, 131.4, 197.1), "$131 ($131 to $197)"),
        ((40, 20, nan), "$40 ($20 or more)"),
        ((0, 0, 0), "$0"),
        ((nan, nan, nan), "unknown"),
    ],
)
def test_only_an_exact_sum_keeps_its_cents(figures, shown):
    assert str(cost(*figures)) == shown


@pytest.mark.parametrize(
    ("figures", "shown"),
    [
        ((65.7, 65.7, 65.7), "$65.70"),
        ((1200, 1200, 1200), "$1,200"),
        ((383.98, 383.98, 383.98), "about $384"),
        ((60, 40, 100), "about $60 ($40 to $100)"),
        ((0.00761,), "about $0.0076"),
        ((20.18, 20.18, 20.18, False), "about $20"),
        ((nan, nan, nan, False), "unknown"),
    ],
)
def test_a_cost_says_about_unless_it_is_exact(figures, shown):
    assert str(price(*figures)) == shown


def test_lists_counts_and_rates_read_as_english():
    assert [listed(names) for names in ("a", "ab", "abc", "abcdef")] == [
        "a",
        "a and b",
        "a, b and c",
        "a, b, c and 3 others",
    ]
    assert [compact(number) for number in (0.9995, 2500, 3e6)] == ["0.9995", "2.5k", "3M"]
    assert [rate(1), rate(11)] == ["1 request a second", "11 requests a second"]
