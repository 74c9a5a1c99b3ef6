"""What a chart says, apart from how it is drawn, so that one chart can be laid out for a desk or a phone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import nan
from typing import Literal, NamedTuple

from markupsafe import Markup

from evalkit.report.markup import part
from evalkit.report.wording import compact, usd

LineKind = Literal["solid", "dashed", "dotted", "front", "band", "trust_band", "none"]
MarkerKind = Literal["filled", "hollow", "ring", "trust_ring", "none"]
MOST_TAGS = 6  # names written inside a plot; the rest are left to its legend


class NoChart(Exception):
    """This run has nothing for the chart. The message says why."""


class Limit(NamedTuple):
    """A gate. The side of it that fails is shaded."""

    value: float
    label: str
    ceiling: bool = True


class Axis(NamedTuple):
    label: str  # with its unit
    tick: Callable[[float], str] = compact
    stretch: bool = False  # logarithmic if the values span too much for a plain scale
    zero: bool = True  # a plain scale includes it
    limit: Limit | None = None
    ticks: Sequence[float] = ()  # where only certain values make sense


class Row(NamedTuple):
    label: str
    hue: int
    value: float
    low: float = nan
    high: float = nan
    text: str = ""  # the figure in words, at the end of the row
    more: str = ""  # after it, where there is room
    estimated: bool = False  # or otherwise not measured
    faint: bool = False  # it does not pass
    verdict: str = ""  # last of all, and never left out


@dataclass(frozen=True)
class Rows:
    """A bar or a dot for each name."""

    axis: Axis
    rows: list[Row]
    title: str = ""
    bars: bool = True


class Series(NamedTuple):
    label: str  # in the legend; none if empty
    hue: int | None  # None for what belongs to no variant
    x: Sequence[float]
    y: Sequence[float]  # a single point whose y is unknown goes in a band of its own
    line: LineKind = "solid"
    marker: MarkerKind = "filled"
    y_range: tuple[Sequence[float], Sequence[float]] | None = None
    x_range: tuple[Sequence[float], Sequence[float]] | None = None
    tag: str = ""  # written beside the first point, if there is room
    shape: int | None = None  # where the hue's own marker would not tell two series apart


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    series: list[Series]
    today: float | None = None  # marked on the x axis
    diagonal: bool = False  # both axes are alike, with a line where they are equal


@dataclass(frozen=True)
class Chart:
    title: str
    sentence: str  # what it shows for this run
    panels: Sequence[Rows | Plot]
    key: Sequence[Series] = ()  # legend entries besides those of the series
    side_by_side: bool = True


def dollars(label: str, stretch: bool = False) -> Axis:
    return Axis(label, lambda tick: usd(tick) if 0 < tick < 10 else f"${compact(tick)}", stretch=stretch)


def key(label: str, line: LineKind = "none", marker: MarkerKind = "none", hue: int | None = None) -> Series:
    """An entry of the legend that has no points of its own."""
    return Series(label, hue, (), (), line, marker)


def chart_html(name: str, chart: Chart) -> Markup:
    """Its sentence and its picture, with a second picture that is laid out for a phone."""
    from evalkit.report.drawing import NARROW, WIDE, svg_address  # matplotlib is slow to import

    return part(
        "chart", name, chart.title, chart.sentence, svg_address(chart, WIDE), svg_address(chart, NARROW)
    )
