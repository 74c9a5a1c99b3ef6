"""A chart as a matplotlib figure of a given width. Sizes are in points."""

import base64
import io
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import product, takewhile
from math import cos, pi, sin
from typing import Any, Literal, NamedTuple

import matplotlib.style
import numpy as np
import seaborn
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.path import Path
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator
from matplotlib.transforms import Affine2D, Bbox

from evalkit.report.charts import MOST_TAGS, Axis, Chart, Plot, Row, Rows, Series
from evalkit.report.palette import BAD, INK, MUTED, RULE, TRUST, colour, marker

SIZE = 11.5
LINE = 16
FONT = "DejaVu Sans"  # it comes with matplotlib, and is wider than the fonts that a browser puts in its place


def literal(text: str) -> str:
    """For matplotlib, which would read the text between two dollar signs as a formula."""
    return "".join(each if each.isprintable() or each == "\n" else " " for each in text).replace("$", r"\$")


@cache
def _advance(character: str) -> float:
    if unicodedata.east_asian_width(character) in "WF":
        return 1.2 * SIZE
    font = FontProperties(family=[FONT], size=SIZE)
    pair, between = (
        text_to_path.get_text_width_height_descent(text, font, False)[0] for text in ("||", f"|{character}|")
    )
    return float(between - pair)


def width(text: str) -> float:
    return 1.04 * sum(_advance(each if each.isprintable() else " ") for each in text)


def _cut(name: str, room: float) -> str:
    text, kept = name, len(name)
    while width(text) > room and kept > 2:
        kept -= 1
        text = f"{name[: kept // 2]}…{name[kept // 2 - kept :]}"
    return " ".join(text.split())


def _shared_start(names: list[str]) -> int:
    return len(list(takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))))


def shortened(names: Iterable[str], room: float) -> dict[str, str]:
    """Long names lose their middle. Those that would then read alike start just before they differ."""
    short = {name: _cut(name, room) for name in names}
    for text in set(short.values()):
        alike = [name for name in short if short[name] == text]
        if len(alike) > 1 and (shared := _shared_start(alike)) > 6:
            rests = shortened([f"…{name[shared - 4 :]}" for name in alike], room)
            short |= dict(zip(alike, rests.values(), strict=True))
    return short


def wrapped(text: str, room: float) -> list[str]:
    lines: list[str] = []
    for word in (_cut(word, room) for word in text.split()):
        if lines and width(f"{lines[-1]} {word}") <= room:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


class _Place(NamedTuple):
    box: Bbox
    offset: np.ndarray  # from the point
    side: str
    reach: float


class Placer:
    """Writes beside points, in the nearest free place. What finds none is left to the legend."""

    def __init__(self, axes: Axes) -> None:
        self._axes = axes
        self._to_points = axes.transData + Affine2D().scale(72 / axes.figure.dpi)
        self._area = Bbox(axes.bbox.get_points() * 72 / axes.figure.dpi)
        self._taken: list[Bbox] = []
        self._divide = -np.inf
        self._marks: list[np.ndarray] = []
        self._lines: list[Path] = []

    def avoid(self, point: Sequence[float], radius: float) -> None:
        self._marks.append(at := self._to_points.transform(point))
        self._taken.append(Bbox([at, at]).padded(radius))

    def divide_at(self, y: float) -> None:
        """Text stays on the same side of this level as its point."""
        self._divide = self._to_points.transform((self._axes.get_xlim()[0], y))[1]

    def avoid_line(self, points: Sequence[Sequence[float]]) -> None:
        if np.isfinite(points).all():
            self._lines.append(Path(self._to_points.transform(points)))

    def _places(self, at: np.ndarray, size: float, reaches: Sequence[float]) -> Iterator[_Place]:
        for reach, turn in product(reaches, (0, 4, 1, 7, 3, 5, 2, 6)):
            across, up = round(cos(turn * pi / 4), 2), round(sin(turn * pi / 4), 2)
            offset = np.array([reach * across, (reach + (4 if not across else 3)) * up])
            side = "left" if across > 0 else "right" if across < 0 else "center"
            corner = at + offset - ({"left": 0, "center": size / 2, "right": size}[side], 7)
            box = Bbox.from_bounds(corner[0], corner[1], size, 14)
            inside = self._area.contains(*box.p0) and self._area.contains(*box.p1)
            beside = box.y0 > self._divide if at[1] > self._divide else box.y1 < self._divide
            if inside and beside and not box.count_overlaps(self._taken):
                yield _Place(box, offset, side, reach)

    def write(self, text: str, point: Sequence[float], reaches: Sequence[float] = (11, 24, 38, 56)) -> None:
        at = self._to_points.transform(point)

        def drawback(place: _Place) -> float:
            """Best is near its own mark and far from others, with no line through it and a clear leader."""
            leader = Path([at + place.offset * 10 / place.reach, at + place.offset])
            crossed = sum(line.intersects_bbox(place.box, filled=False) for line in self._lines)
            blocked = sum(leader.intersects_bbox(box) for box in self._taken if not box.contains(*at))
            nearer = (np.hypot(*(at + place.offset - mark)) < place.reach - 1 for mark in self._marks)
            misread = place.reach == reaches[0] and any(nearer)
            crowded = sum(place.box.padded(20).contains(*mark) for mark in self._marks if (mark != at).any())
            return place.reach + 32 * crossed + 60 * blocked + 30 * misread + 5 * crowded

        if not (place := min(self._places(at, width(text) + 2, reaches), key=drawback, default=None)):
            return
        self._taken.append(place.box)
        position: dict[str, Any] = {
            "xytext": tuple(place.offset),
            "textcoords": "offset points",
            "ha": place.side,
        }
        self._axes.annotate(literal(text), (point[0], point[1]), va="center", zorder=6, **position)
        if place.reach > reaches[0]:
            ends = [at + place.offset * share for share in (7 / place.reach, 1 - 3 / place.reach)]
            self._lines.append(Path(ends))
            self._axes.plot(*self._to_points.inverted().transform(ends).T, color=MUTED, linewidth=0.6)


_WIDE_SPAN = 12  # from the least value to the greatest, beyond which a plain scale hides the small ones


def _round_numbers(low: float, high: float, least: float) -> list[float]:
    """Powers of ten first, so that they are the last to be dropped."""
    powers = 10.0 ** np.arange(np.floor(np.log10(least)), np.ceil(np.log10(max(abs(low), abs(high)))) + 1)
    steps = (1,) if len(powers) > 5 else (1, 3) if len(powers) > 4 else (1, 2, 5)
    numbers = [sign * step * power for step in steps for power in powers for sign in (1, -1)]
    return [0.0, *(number for number in numbers if abs(number) >= least)]


def set_scale(
    axes: Axes,
    which: Literal["x", "y"],
    axis: Axis,
    values: Iterable[float],
    pad: float = 0.06,
    spare: float = 0,
) -> None:
    """`spare` is a share of the axis that stays free at its far end."""
    own = axes.xaxis if which == "x" else axes.yaxis
    held = np.array([*values, *([axis.limit.value] if axis.limit else [])], dtype=float)
    held = held[np.isfinite(held)] if np.isfinite(held).any() else np.array([0.0, 1.0])
    low, high, least = held.min(), held.max(), 0.0
    set_kind = axes.set_xscale if which == "x" else axes.set_yscale
    small = (
        abs(axis.limit.value)
        if axis.limit and axis.limit.value
        else np.abs(held[held != 0]).min(initial=np.inf)
    )
    if axis.stretch and low > 0 and high > _WIDE_SPAN * low:
        set_kind("log")
        least = low / 2
    elif axis.stretch and low <= 0 and max(high, -low) > _WIDE_SPAN / 2 * small:
        set_kind("asinh", linear_width=small)  # logarithmic far from zero, which it can still show
        least = small / 2
    elif axis.zero:
        low, high = min(low, 0), max(high, 0)
    transform = own.get_transform()
    start, end = transform.transform(np.array([low, high]))
    span = end - start or abs(end) or 1
    far, near = (max(pad, 0.14) if axis.limit and axis.limit.value == edge else pad for edge in (high, low))
    start, end = start - near * span * (low != 0 or pad > 0.05), end + far * span
    ends = transform.inverted().transform(np.array([start, end, end + (end - start) * spare / (1 - spare)]))
    (axes.set_xlim if which == "x" else axes.set_ylim)(ends[0], ends[2])

    length = (axes.bbox.width if which == "x" else axes.bbox.height) * 72 / axes.figure.dpi * (1 - spare)
    even = MaxNLocator(int(np.clip(length // (60 if which == "x" else 36), 2, 7)), steps=[1, 2, 5, 10])
    wanted = axis.ticks or (_round_numbers(ends[0], ends[1], least) if least else even.tick_values(*ends[:2]))
    if least and axis.limit:  # a stretched scale is hard to read between ticks, so the gate gets one
        wanted = [float(f"{axis.limit.value:.3g}"), *wanted]
    kept: dict[float, float] = {}
    for tick in (float(f"{tick:.12g}") for tick in wanted if ends[0] <= tick <= ends[1]):
        at = (transform.transform(np.array([tick]))[0] - start) / (end - start) * length
        rooms = (
            (width(axis.tick(tick) + axis.tick(other)) / 2 + 10 if which == "x" else LINE + 4)
            for other in kept
        )
        if all(abs(at - place) >= room for place, room in zip(kept.values(), rooms, strict=True)):
            kept[tick] = at
    own.set_major_locator(FixedLocator(sorted(kept)))
    own.set_minor_locator(NullLocator())
    own.set_major_formatter(FuncFormatter(lambda tick, _: literal(axis.tick(tick))))

    if axis.limit:
        shade, line = (axes.axvspan, axes.axvline) if which == "x" else (axes.axhspan, axes.axhline)
        shade(
            axis.limit.value, ends[1] if axis.limit.ceiling else ends[0], color=BAD, alpha=0.06, linewidth=0
        )
        line(axis.limit.value, color=BAD, linewidth=1, alpha=0.7)


_EVEN_WEIGHT = {"o": 1.05, "s": 0.95, "D": 0.88}  # so that all markers look alike in size
_MOST_REACH = 2.5  # times the greatest value
_UNKNOWN_BAND = 0.19  # of a plot's height
_RINGS = {"ring": ("o", INK), "trust_ring": ("s", TRUST)}
_LINES: dict[str, dict[str, Any]] = {
    "solid": {"linewidth": 1.8},
    "dashed": {"linewidth": 1.6, "linestyle": (0, (4, 2))},
    "dotted": {"linewidth": 1.3, "linestyle": (0, (1, 2))},
    "front": {"linewidth": 1.2, "color": "#8b96a5", "zorder": 2},
    "band": {"linewidth": 10, "color": "#d3ebe0", "zorder": 1.8},
    "trust_band": {"linewidth": 10, "color": "#fbe7b5", "zorder": 1.8},
    "none": {"linestyle": "none"},
}


def look(series: Series) -> dict[str, Any]:
    """The same for the plot and for its legend."""
    tone = MUTED if series.hue is None else colour(series.hue)
    style: dict[str, Any] = {"color": tone, "zorder": 3} | _LINES[series.line]
    if series.marker in _RINGS:
        shape, edge = _RINGS[series.marker]
        return style | {
            "marker": shape,
            "markersize": 15,
            "markerfacecolor": "none",
            "markeredgecolor": edge,
            "zorder": 5,
        }
    if series.marker != "none":
        hollow = series.marker == "hollow"
        style |= {
            "marker": (shape := marker((series.hue or 0) if series.shape is None else series.shape)),
            "markersize": (8.5 if series.line == "none" else 6.5) * _EVEN_WEIGHT.get(shape, 1.2) - hollow,
            "markerfacecolor": "white" if hollow else tone,
            "markeredgecolor": tone if hollow else "white",
            "markeredgewidth": 1.4 if hollow else 0.6,
            "zorder": 3.5 if hollow else 4,
        }
    return style


def _held(values: list[float], ends: list[float], capped: bool) -> list[float]:
    """What an axis must hold. With `capped`, a huge interval runs off the edge, and does not flatten the rest."""
    most = _MOST_REACH * max(filter(np.isfinite, values), default=0)
    return [*values, *(min(end, most) if capped and most > 0 else end for end in ends)]


def draw_rows(axes: Axes, panel: Rows, labels: list[str], texts: list[str]) -> None:
    ends = [end for row in panel.rows for end in (row.low, row.high)]
    held = _held([row.value for row in panel.rows], ends, capped=panel.bars)
    set_scale(axes, "x", panel.axis, held, pad=0.03 if panel.bars else 0.06)
    axes.set_ylim(len(panel.rows) - 0.4, -0.6)
    axes.set_yticks(range(len(labels)), [literal(label) for label in labels], color=INK)
    axes.grid(False, axis="y")
    if panel.axis.zero:
        axes.axvline(0, color="#8b96a5", linewidth=0.9)
    for place, (row, text) in enumerate(zip(panel.rows, texts, strict=True)):
        tone = colour(row.hue)
        if panel.bars and np.isfinite(row.value):
            fill: dict[str, Any] = (
                {"facecolor": "white", "hatch": "////"} if row.estimated else {"facecolor": tone}
            )
            axes.barh(
                place,
                row.value,
                height=0.58,
                edgecolor=tone,
                linewidth=0.8,
                alpha=0.35 if row.faint else 1,
                zorder=2,
                **fill,
            )
        if row.high > row.low:
            whisker: dict[str, Any] = {"color": INK, "linewidth": 1, "marker": "|", "markersize": 5}
            axes.plot(
                [row.low, row.high],
                [place] * 2,
                zorder=3,
                **whisker if panel.bars else {"color": tone, "linewidth": 2.2},
            )
        if not panel.bars:
            axes.plot(
                [row.value],
                [place],
                **look(Series("", row.hue, (), (), "none", "hollow" if row.estimated else "filled")),
            )
        beside = {"xycoords": axes.get_yaxis_transform(), "textcoords": "offset points"}
        axes.annotate(literal(text), (1, place), (8, 0), va="center", color=INK, **beside)  # type: ignore[arg-type]


def draw_plot(axes: Axes, panel: Plot, tag_room: float) -> None:
    xs = [x for series in panel.series for values in (series.x, *(series.x_range or ())) for x in values]
    ends = [y for series in panel.series for values in series.y_range or () for y in values]
    ys = _held(
        [y for series in panel.series for y in series.y], ends, capped=not (panel.y.limit or panel.diagonal)
    )
    if panel.diagonal:
        xs = ys = xs + ys
    lost = [len(series.y) == 1 and not np.isfinite(series.y[0]) for series in panel.series]
    tagged = any(series.tag and series.hue is not None for series in panel.series)
    set_scale(axes, "x", panel.x, xs, pad=0.12 if tagged else 0.04)
    set_scale(axes, "y", panel.y, ys, pad=0.09 if tagged else 0.05, spare=_UNKNOWN_BAND * any(lost))
    top = [
        (axes.transAxes + axes.transData.inverted()).transform((0, 1 - share * _UNKNOWN_BAND))[1]
        for share in (1, 0.5, 0)
    ]
    if any(lost):
        axes.axhspan(top[0], top[2], color="#f0f2f5", linewidth=0, zorder=1.7)
        axes.annotate(
            "unknown",
            (0, top[1]),
            (-4, 0),
            axes.get_yaxis_transform(),
            "offset points",
            ha="right",
            va="center",
            color=MUTED,
            size=10,
        )
    if panel.diagonal:
        axes.plot(axes.get_xlim(), axes.get_xlim(), color="#8b96a5", linewidth=1.2)

    placer, tags = Placer(axes), []
    for index, (series, unknown) in enumerate(zip(panel.series, lost, strict=True)):
        x, y, style = (
            np.asarray(series.x, float),
            np.asarray([top[1]] if unknown else series.y, float),
            look(series),
        )
        if len(x) > 12 and series.line != "none":  # staggered, so that lines that coincide all show
            style["markevery"] = (index % 6, 6)
        axes.plot(x, y, clip_on=False, **style)
        whisker = {"color": style["color"], "linewidth": 1.2, "alpha": 0.45, "zorder": 2.5}
        if series.y_range and not unknown:
            axes.vlines(x, *series.y_range, **whisker)
            placer.avoid_line([(x[0], ends[0]) for ends in series.y_range])
        if series.x_range:
            axes.hlines(y, *series.x_range, **whisker)
            placer.avoid_line([(ends[0], y[0]) for ends in series.x_range])
        if series.line == "none":
            for point in zip(x, y, strict=True):
                placer.avoid(point, 8.5 if series.marker in _RINGS else 5.5)
        elif series.line == "front":
            placer.avoid_line(list(zip(x, y, strict=True)))
        if series.tag:
            tags.append((series.tag, (x[0], y[0])))
    if panel.y.limit:
        placer.avoid_line([(x, panel.y.limit.value) for x in axes.get_xlim()])
    if any(lost):
        placer.divide_at(top[0])
    if panel.today is not None:
        axes.axvline(panel.today, color=INK, linewidth=0.9)
        near_top = (axes.transAxes + axes.transData.inverted()).transform((0, 0.95))[1]
        placer.write("today", (panel.today, near_top), reaches=(5,))
    short = shortened((tag for tag, _ in tags), tag_room)
    for tag, point in tags[:MOST_TAGS]:
        placer.write(short[tag], point)


WIDE, NARROW = 780, 350
_GAP, _ROW, _TALL_ROW, _TICKS = 26, 25, 35, 24
_BROWSER_FONTS = "-apple-system, 'Segoe UI', Inter, Roboto, 'Helvetica Neue', Arial, sans-serif"
_STYLE = {
    "font.family": FONT, "font.size": SIZE, "svg.fonttype": "none", "svg.hashsalt": "evalkit",
    "grid.color": RULE, "grid.linewidth": 0.8, "axes.edgecolor": "#c5ccd5", "axes.labelcolor": MUTED,
    "axes.spines.left": False, "axes.spines.right": False, "axes.spines.top": False,
    "xtick.color": MUTED, "ytick.color": MUTED, "xtick.major.pad": 2, "text.color": INK,
    "lines.solid_capstyle": "butt", "hatch.linewidth": 0.8,
}  # fmt: skip


@contextmanager
def _styled() -> Iterator[None]:
    """Whatever the user's own settings. A browser finds a font for the letters that matplotlib's lacks."""
    with (
        matplotlib.style.context(["default", seaborn.axes_style("whitegrid"), _STYLE]),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


class ShownFigure(Figure):
    """It shows in a notebook without pyplot, which would keep every figure alive."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        buffer = io.BytesIO()
        with _styled():
            self.savefig(buffer, format="png")
        return buffer.getvalue(), {"width": round(self.get_figwidth() * 72)}


class _Frame(NamedTuple):
    """One panel's text, and the room around its axes."""

    above: list[str]
    below: list[str]
    left: float
    right: float
    height: float
    labels: list[str]
    texts: list[str]


def _row_text(row: Row, roomy: bool) -> str:
    """Where room is short the interval goes, and the verdict gets a line of its own."""
    parts = (row.text, row.more, row.verdict) if roomy else (row.text, row.verdict)
    return ("  " if roomy else "\n").join(filter(None, parts))


def _row_frames(panels: Sequence[Rows], room: float, columns: int) -> list[_Frame]:
    short = shortened((row.label for panel in panels for row in panel.rows), 190 if room > NARROW else 130)
    frames = []
    for index, panel in enumerate(panels):
        labels = [short[row.label] if index % columns == 0 else "" for row in panel.rows]
        texts = [_row_text(row, roomy=room > NARROW and columns == 1) for row in panel.rows]
        lines = [line for text in texts for line in text.split("\n")]
        left, right = (max(map(width, column)) + 12 for column in (labels, lines))
        pitch = _ROW if len(lines) == len(texts) else _TALL_ROW
        frames.append(_Frame([], [], left, max(right, 24), pitch * (len(labels) + 0.2), labels, texts))
    if columns == 1:
        left, right = max(frame.left for frame in frames), max(frame.right for frame in frames)
        frames = [frame._replace(left=left, right=right) for frame in frames]
    return frames


def _frames(chart: Chart, room: float, columns: int) -> tuple[list[_Frame], float]:
    """Also the width of the axes, which is the same in every panel."""
    rows = [panel for panel in chart.panels if isinstance(panel, Rows)]
    height = 230 if room <= NARROW else 250
    frames = (
        _row_frames(rows, room, columns)
        if rows
        else [_Frame([], [], 56, 16, height, [], [])] * len(chart.panels)
    )
    inner = (
        room - _GAP * (columns - 1) - sum(frame.left + frame.right for frame in frames[:columns])
    ) / columns
    worded = []
    for frame, panel in zip(frames, chart.panels, strict=True):
        above, below = (
            (panel.title, panel.axis.label) if isinstance(panel, Rows) else (panel.y.label, panel.x.label)
        )
        whole = frame.left + inner + frame.right
        under = inner + 2 * min(frame.left, frame.right)
        worded.append(frame._replace(above=wrapped(above, whole / 1.15), below=wrapped(below, under)))
    return worded, inner


def _legend(chart: Chart, room: float) -> list[tuple[str, Any]]:
    own = [series for panel in chart.panels if isinstance(panel, Plot) for series in panel.series]
    entries: dict[str, Any] = {}
    for series in (series for series in (*own, *chart.key) if series.label):
        entries.setdefault(series.label, Line2D([], [], **look(series)))
    for panel in chart.panels:
        if isinstance(panel, Rows) and panel.bars and any(row.estimated for row in panel.rows):
            entries["not measured"] = Patch(facecolor="white", edgecolor=MUTED, hatch="////")
        if limit := (panel.axis if isinstance(panel, Rows) else panel.y).limit:
            entries[limit.label] = Patch(facecolor=f"{BAD}14", edgecolor=f"{BAD}b3")
    short = shortened(entries, min(room - 44, 340))
    return [(short[label], handle) for label, handle in entries.items()]


def _flow(entries: list[tuple[str, Any]], room: float) -> list[list[tuple[str, Any]]]:
    lines: list[list[tuple[str, Any]]] = []
    for entry in entries:
        if lines and sum(width(label) + 42 for label, _ in (*lines[-1], entry)) <= room + 10:
            lines[-1].append(entry)
        else:
            lines.append([entry])
    return lines


def _letter(axes: Axes, frame: _Frame, inner: float, is_plot: bool) -> None:
    axes.set_xlabel(literal("\n".join(frame.below)))
    axes.xaxis.set_label_coords(0.5, -_TICKS / frame.height)
    above, at = literal("\n".join(frame.above)), ((1 - frame.left) / inner, 1 + 9 / frame.height)
    font: dict[str, Any] = {"ha": "left", "va": "bottom", "color": INK, "weight": "bold"}
    if is_plot:  # level and on top, where it is easier to read than along the axis
        axes.set_ylabel(above, rotation=0, **font)
        axes.yaxis.set_label_coords(*at)
    else:
        axes.text(*at, above, transform=axes.transAxes, **font)


def draw(chart: Chart, room: float = WIDE) -> ShownFigure:
    with _styled():
        columns = 2 if room > NARROW and chart.side_by_side and len(chart.panels) > 1 else 1
        frames, inner = _frames(chart, room, columns)
        places, top = [], 0.0
        for start in range(0, len(frames), columns):
            band, left = frames[start : start + columns], 0.0
            top += max(LINE * len(frame.above) + 10 * bool(frame.above) for frame in band) + 2
            for frame in band:
                places.append((left + frame.left, top))
                left += frame.left + inner + frame.right + _GAP
            top += max(frame.height + _TICKS + LINE * len(frame.below) for frame in band) + 14
        legend = _flow(_legend(chart, room), room)
        height = top + 21 * len(legend) - 10 * (not legend)

        figure = ShownFigure(figsize=(room / 72, height / 72), dpi=144)
        for panel, frame, (left, above) in zip(chart.panels, frames, places, strict=True):
            axes = figure.add_axes(
                (left / room, 1 - (above + frame.height) / height, inner / room, frame.height / height)
            )
            if isinstance(panel, Rows):
                draw_rows(axes, panel, frame.labels, frame.texts)
            else:
                draw_plot(axes, panel, 150)
            _letter(axes, frame, inner, isinstance(panel, Plot))
        for index, line in enumerate(legend):
            figure.legend(
                [handle for _, handle in line], [literal(label) for label, _ in line], ncols=len(line),
                loc="center left", bbox_to_anchor=(3 / room, 1 - (top + 21 * index + 9) / height), frameon=False,
                borderpad=0, borderaxespad=0, handlelength=1.9, handletextpad=0.55, columnspacing=0.9, labelcolor=MUTED,
            )  # fmt: skip
    return figure


def svg_address(chart: Chart, room: float) -> str:
    """The picture as a data: address. Its text stays text, so it is sharp at any size, and small."""
    buffer = io.StringIO()
    figure = draw(chart, room)
    with _styled():
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = re.sub(r"\s*\n\s*", " ", buffer.getvalue()[buffer.getvalue().index("<svg") :])
    svg = re.sub(r'style="[^"]*"', lambda style: style[0].replace(f"'{FONT}'", _BROWSER_FONTS), svg)
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
