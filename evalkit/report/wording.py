"""Figures and lists as a reader wants them. What is unknown is said to be, and never shown as a number."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import pandas as pd

from evalkit.core.units import show_duration, show_number, show_usd
from evalkit.stages.cost.wording.capacity import show_rate

UNKNOWN = "unknown"
_MULTIPLES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
TIMES = {"ttft_ms": "time to first token", "tpot_ms": "time per token", "latency_ms": "latency"}


class Unit(NamedTuple):
    name: str
    size: float  # in the table's own unit


PLAIN = Unit("", 1)


class Measured(Protocol):
    """A row of quality.csv or speed.csv."""

    @property
    def value(self) -> float: ...
    @property
    def low(self) -> float: ...
    @property
    def high(self) -> float: ...


class Rounded(NamedTuple):
    value: str
    range: str  # empty where there is no interval, or none that shows at these digits

    def __str__(self) -> str:
        return f"{self.value} ({self.range})" if self.range else self.value


def known(value: object) -> bool:
    return bool(pd.notna(value)) and value not in ("", math.inf, -math.inf)


def text_of(value: object) -> str:
    return str(value) if known(value) else ""


def _decimals(reach: float) -> int:
    """Digits stop at the first that the interval leaves in doubt, or the second where that is a 1 or 2."""
    return -math.floor(math.log10(reach / 3))


def rounded(
    value: float,
    low: float = math.nan,
    high: float = math.nan,
    unit: str = "",
    plus: bool = False,
    gate: float | None = None,
    most_digits: int = 5,
) -> Rounded:
    """The digits that the interval supports, and one more if an end would else seem to lie on the `gate`.

    An amount with a very wide interval, or with none, gets two.
    """
    if not known(value):
        return Rounded(UNKNOWN, "")
    bounded = known(low) and known(high) and low < high
    decimals = _decimals((high - low) / 2) if bounded and (plus or not 0 < 3 * low < high) else None
    if decimals is not None:
        decimals = min(decimals, most_digits - 1 - math.floor(math.log10(max(abs(low), abs(high)))))
        decimals += any(round(end, decimals) == gate != end for end in (low, high))

    def show(number: float) -> str:
        if decimals is None:
            text = show_number(number, min(most_digits, 4) if low == high else 2)
        else:
            text = f"{(number := round(number, decimals) or 0.0):,.{max(decimals, 0)}f}"
        return f"{when(plus and number > 0, '+')}{text}".replace("-", "−")

    if bounded and show(low) != show(high):
        return Rounded(show(value) + unit, f"{show(low)} to {show(high)}{unit}")
    if known(low) != known(high):
        return Rounded(
            show(value) + unit, f"at least {show(low)}{unit}" if known(low) else f"at most {show(high)}{unit}"
        )
    return Rounded(show(value) + unit, "")


def in_unit(unit: Unit, value: float, low: float, high: float) -> Rounded:
    """A time gets three digits at most: the requests of one batch end together, and so seem exact."""
    ends = value / unit.size, low / unit.size, high / unit.size
    return rounded(*ends, f" {unit.name}", most_digits=3) if unit.name else rounded(*ends)


def figure_of(row: Measured, unit: Unit = PLAIN) -> Rounded:
    return in_unit(unit, row.value, row.low, row.high)


def time_unit(longest_ms: float) -> Unit:
    if longest_ms >= 7.2e6:
        return Unit("h", 3.6e6)
    return Unit("s", 1e3) if longest_ms >= 1000 else Unit("ms", 1)


def size_unit(largest_bytes: float) -> Unit:
    return Unit("GB", 1e9) if largest_bytes >= 1e9 else Unit("MB", 1e6)


def duration(ms: float) -> str:
    return show_duration(ms / 1000) if known(ms) else UNKNOWN


def usd(value: float) -> str:
    return show_usd(value) if known(value) else UNKNOWN


def cost(value: float, low: float, high: float) -> Rounded:
    """A sum that is exact keeps its digits, and one with a range only those that the range supports."""
    if not known(value) or not known(low) or usd(low) == usd(high):
        return Rounded(usd(value), "")
    if not known(high):
        return Rounded(usd(value), f"{usd(low)} or more")
    decimals = _decimals(min(abs(end - value) for end in (low, high) if end != value))
    decimals = max(decimals, (2 if value >= 100 else 1) - math.floor(math.log10(value or high)))
    value, low, high = (round(end, decimals) for end in (value, low, high))
    return Rounded(usd(value), f"{usd(low)} to {usd(high)}")


def round_usd(value: float) -> float:
    """For a cost that is not exact, whose cents would only seem to be."""
    return float(f"{value:.{3 if value >= 100 else 2}g}")


def price(value: float, low: float = math.nan, high: float = math.nan, exact: bool = True) -> Rounded:
    """A cost that says "about" if it has a range, lost digits, or is not `exact` to begin with."""
    shown = cost(value, low, high)
    if not known(value):
        return shown
    if not (exact or shown.range):
        shown = Rounded(usd(round_usd(value)), "")
    whole = math.isclose(float(re.sub("[$,]", "", shown.value)), value, rel_tol=1e-6)
    return shown if exact and whole and not shown.range else shown._replace(value=f"about {shown.value}")


def rate(rps: float) -> str:
    return re.sub(r"^1 requests", "1 request", show_rate(rps))


def percent(share: float) -> str:
    if not known(share):
        return UNKNOWN
    return f"{share:,.0%}" if share >= 0.01 else f"{show_number(100 * share, 1)}%"


def compact(number: float, digits: int = 6) -> str:
    """For ticks and large counts, as in 1.3M."""
    size, suffix = next((pair for pair in _MULTIPLES if abs(number) >= pair[0]), (1, ""))
    return f"{show_number(round(number / size, 12), digits)}{suffix}".replace("-", "−")


def about(number: float) -> float:
    return float(f"{number:.2g}")


def when(condition: object, text: str) -> str:
    return text if condition else ""


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[str], most: int = 4) -> str:
    names = list(dict.fromkeys(names))
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} others"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def sentences(*parts: object) -> str:
    return " ".join(part for part in parts if isinstance(part, str) and part)


def capital(words: str) -> str:
    """Only for our own words: a name keeps its case, and so does a term such as p95 or nDCG."""
    return words if re.match(r"p\d|[a-z]+[A-Z]", words) else words[:1].upper() + words[1:]


def time_name(metric: str) -> str:
    """`ttft_ms_p95` is the p95 time to first token."""
    measure, _, percentile = metric.rpartition("_")
    return f"{'median' if percentile == 'p50' else percentile} {TIMES[measure]}"
