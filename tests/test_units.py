import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalkit.core import units


@pytest.mark.parametrize(
    ("parse", "written", "expected"),
    [
        (units.parse_usd_per_month, "$30/mo", 30),
        (units.parse_usd_per_month, "0.526 per hour", 0.526 * 730),
        (units.parse_usd_per_month, "1,200 USD/year", 100),
        (units.parse_duration_s, "500 ms", 0.5),
        (units.parse_duration_s, "2 minutes", 120),
        (units.parse_rate_rps, "10k/day", 10_000 / 86_400),
        (units.parse_rate_rps, "30 req/min", 0.5),
        (units.parse_usd_per_mtok, "$0.002/1k tokens", 2),
        (units.parse_bytes, "16GiB", 16 * 2**30),
        (units.parse_count, "3M", 3_000_000),
        (units.parse_fraction, "70 %", 0.7),
        (units.parse_increase, "150%", 1.5),
        (units.parse_bytes_per_s, "2,039 GB/s", 2.039e12),
        (units.parse_bytes, "7.625GiB", 7.625 * 2**30),
        (units.parse_usd_per_month, "1.204/hour", 1.204 * 730),
        (units.parse_usd_per_month, "1.500/hour", 1.5 * 730),
        (units.parse_usd_per_month, "$1,200/mo", 1200),
        (units.parse_usd_per_month, "1,204.00/hour", 1204 * 730),
        (units.parse_usd_per_mtok, "1.250/Mtok", 1.25),
        (units.parse_usd, "$3,500", 3500),
        (units.parse_rate_rps, "10,000/day", 10_000 / 86_400),
        (units.parse_rate_rps, "1,500/s", 1500),
        (units.parse_rate_rps, "1.125/s", 1.125),
        (units.parse_duration_s, "1,500 ms", 1.5),
        (units.parse_duration_s, "1.500 s", 1.5),
        (units.parse_count, "1.250M", 1_250_000),
    ],
)
def test_quantities_are_read_as_people_write_them(parse, written, expected):
    assert parse(written) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("parse", "written"),
    [
        (units.parse_usd_per_month, "30"),
        (units.parse_usd_per_month, "30/m"),
        (units.parse_usd_per_month, "0,526/hour"),
        (units.parse_usd_per_month, "€30/month"),
        (units.parse_duration_s, 2),
        (units.parse_rate_rps, "-1/s"),
        (units.parse_rate_rps, "1e999/s"),
        (units.parse_count, "1.5"),
    ],
)
def test_an_ambiguous_quantity_is_refused_with_an_example(parse, written):
    with pytest.raises(ValueError, match="Write it like"):
        parse(written)


@pytest.mark.parametrize(
    ("parse", "form", "number", "small", "large"),
    [
        (units.parse_usd_per_month, "${}/hour", "1,204", "1.2040", "1204"),
        (units.parse_usd_per_month, "{} per month", "1.200", "1.2", "1200"),
        (units.parse_usd_per_mtok, "{}/Mtok", "1,250", "1.25", "1250"),
        (units.parse_usd, "{}", "3.499", "3.4990", "3499"),
        (units.parse_rate_rps, "{}/day", "12.345", "12.3450", "12345"),
        (units.parse_rate_rps, "{}/s", "1.500", "1.5", "1500"),
        (units.parse_duration_s, "{} ms", "1.500", "1.5", "1500"),
        (units.parse_duration_s, "{}s", "1,500", "1.5", "1500"),
        (units.parse_bytes, "{}MiB", "16.384", "16.3840", "16384"),
        (units.parse_count, "{}", "10.000", "10", "10000"),
    ],
)
def test_a_mark_that_may_be_for_decimals_or_thousands_is_refused_with_both_cures(
    parse, form, number, small, large
):
    with pytest.raises(ValueError, match=f"decimals or thousands. Write it like {small} or {large}"):
        parse(form.format(number))
    assert parse(form.format(large)) == pytest.approx(1000 * parse(form.format(small)))


@settings(derandomize=True)
@given(st.floats(1e-9, 1e9))
def test_one_rate_in_any_unit_reads_the_same(rps):
    for unit, seconds in {"s": 1, "min": 60, "hour": 3600, "day": 86_400, "month": 730 * 3600}.items():
        for form in (".18f", ",.18f", ".12e"):
            assert units.parse_rate_rps(f"{rps * seconds:{form}}/{unit}") == pytest.approx(rps)


@settings(derandomize=True)
@given(st.text("0123456789.,e+-/$% kmsdhoB", max_size=12))
def test_any_text_gives_a_sound_number_or_a_refusal(text):
    for name in filter(lambda name: name.startswith("parse_"), dir(units)):
        try:
            value = getattr(units, name)(text)
        except ValueError as error:
            assert "Write it like" in str(error)
        else:
            assert value >= 0
