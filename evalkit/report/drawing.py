"""A chart as a matplotlib figure of a given width. Sizes are in points."""

import base64
import io
import json
import re
import textwrap
import warnings
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from itertools import accumulate, takewhile
from pathlib import Path
from types import FunctionType
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
import textalloc
from matplotlib.axes import Axes
from matplotlib.axis import XAxis, YAxis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.textpath import text_to_path
from matplotlib.ticker import LogLocator, MaxNLocator

from evalkit.core.files import cached_json, digest
from evalkit.report.charts import MOST_TAGS, Axis, Chart, Plot, Row, Rows, Series
from evalkit.report.palette import BAD, INK, MUTED, RULE, TRUST, colour, marker

WIDE, NARROW = 780, 350
SIZE, LINE = 11.5, 16
FONT = "DejaVu Sans"  # it comes with matplotlib, and is wider than the fonts that a browser puts in its place
_DPI = 144
_WIDE_SPAN = 12  # from the least value to the greatest, beyond which a plain scale hides the small ones
_GREY = "#8b96a5"
_EVEN_WEIGHT = {"o": 1.05, "s": 0.95, "D": 0.88}  # so that all markers look alike in size
_MOST_REACH = 2.5  # times the greatest value
_UNKNOWN_BAND = 0.19  # of a plot's height
_RINGS = {"ring": ("o", INK), "trust_ring": ("s", TRUST)}
_LINES: dict[str, dict[str, Any]] = {
    "solid": {"linewidth": 1.8},
    "dashed": {"linewidth": 1.6, "linestyle": (0, (4, 2))},
    "dotted": {"linewidth": 1.3, "linestyle": (0, (1, 2))},
    "front": {"linewidth": 1.2, "color": _GREY, "zorder": 2},
    "band": {"linewidth": 10, "color": "#d3ebe0", "zorder": 1.8},
    "trust_band": {"linewidth": 10, "color": "#fbe7b5", "zorder": 1.8},
    "none": {"linestyle": "none"},
}
_BROWSER_FONTS = "-apple-system, 'Segoe UI', Inter, Roboto, 'Helvetica Neue', Arial, sans-serif"
_STYLE = {
    "font.family": FONT, "font.size": SIZE, "svg.fonttype": "none", "svg.hashsalt": "evalkit",
    "grid.color": RULE, "grid.linewidth": 0.8, "axes.edgecolor": "#c5ccd5", "axes.labelcolor": MUTED,
    "axes.spines.left": False, "axes.spines.right": False, "axes.spines.top": False,
    "xtick.color": MUTED, "ytick.color": MUTED, "xtick.major.pad": 2, "text.color": INK,
    "lines.solid_capstyle": "butt", "hatch.linewidth": 0.8,
    "axes.titlelocation": "left", "axes.titlesize": SIZE, "axes.titleweight": "bold", "axes.titlepad": 10,
    "axes.titley": 1, "legend.frameon": False, "legend.labelcolor": MUTED, "legend.borderpad": 0,
    "legend.borderaxespad": 0.3, "legend.handlelength": 1.9, "legend.handletextpad": 0.55, "legend.columnspacing": 0.9,
}  # fmt: skip


@cache
def _white_grid() -> dict[str, Any]:
    """Kept in the cache, since importing seaborn takes longer than drawing a report's charts."""

    def style() -> dict[str, Any]:
        import seaborn

        return seaborn.axes_style("whitegrid", {"image.cmap": "viridis"})  # its own needs the import

    try:
        return cached_json("charts", digest("whitegrid", metadata.version("seaborn")), style)
    except OSError:
        return style()


@contextmanager
def _styled() -> Iterator[None]:
    """Whatever the user's own settings. A browser finds a font for the letters that matplotlib's lacks."""
    with (
        matplotlib.style.context(["default", _white_grid(), _STYLE]),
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


def literal(text: str) -> str:
    """For matplotlib, which would read the text between two dollar signs as a formula."""
    return "".join(each if each.isprintable() or each == "\n" else " " for each in text).replace("$", r"\$")


@cache
def width(text: str) -> float:
    font = FontProperties(family=[FONT], size=SIZE)
    with warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        return text_to_path.get_text_width_height_descent(" ".join(text.split()), font, ismath=False)[0]


def _cut(name: str, room: float) -> str:
    def ends(kept: int) -> str:
        return f"{name[: kept // 2]}…{name[kept // 2 - kept :]}"

    if width(name) > room:
        name = ends(bisect(range(len(name)), room, lo=3, key=lambda kept: width(ends(kept))) - 1)
    return " ".join(name.split())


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


def _set_scale(own: XAxis | YAxis, axis: Axis, values: Iterable[float], pad: float, spare: float = 0) -> None:
    """`spare` is a share of the axis that stays free at its far end."""
    axes, which, limit = own.axes, own.axis_name, axis.limit
    held = np.array([*values, *([limit.value] if limit else [])], dtype=float)
    held = held[np.isfinite(held)] if np.isfinite(held).any() else np.array([0.0, 1.0])
    low, high, least = held.min(), held.max(), 0.0
    set_kind = axes.set_xscale if which == "x" else axes.set_yscale
    small = abs(limit.value) if limit and limit.value else np.abs(held[held != 0]).min(initial=np.inf)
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
    far, near = (max(pad, 0.14) if limit and limit.value == edge else pad for edge in (high, low))
    start, end = start - near * span * (low != 0 or pad > 0.05), end + far * span
    low, high, edge = transform.inverted().transform(
        np.array([start, end, start + (end - start) / (1 - spare)])
    )

    ticks = list(axis.ticks or MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low, high))
    if least and not axis.ticks:
        most = max(-low, high)
        subs = (1,) if most > 1e4 * least else (1, 3) if most > 1e3 * least else (1, 2, 5)
        sizes = [
            size for sub in subs for size in LogLocator(subs=[sub], numticks=99).tick_values(least, most)
        ]
        gate = [float(f"{limit.value:.3g}")] if limit else []  # such a scale is hard to read between ticks
        ticks = [*gate, 0, *(sign * size for size in sizes if size >= least for sign in (1, -1))]
    ticks = [tick for tick in dict.fromkeys(float(f"{tick:.12g}") for tick in ticks) if low <= tick <= high]
    own.set_ticks(ticks)
    own.set_ticks([], minor=True)
    own.set_major_formatter(lambda tick, _: literal(axis.tick(tick)))
    axes.set(**{f"{which}lim": (low, edge)})

    if limit:
        shade, line = (axes.axvspan, axes.axvline) if which == "x" else (axes.axhspan, axes.axhline)
        shade(limit.value, high if limit.ceiling else low, color=BAD, alpha=0.06, linewidth=0)
        line(limit.value, color=BAD, linewidth=1, alpha=0.7)


def _thin_ticks(own: XAxis | YAxis) -> None:
    """No locator knows the size of its labels. Of two that crowd each other, the one that is listed first stays."""
    kept: dict[float, Any] = {}
    for tick, label in zip(own.get_ticklocs(), own.get_ticklabels(), strict=True):
        if not (box := label.get_window_extent().padded(8, 5)).count_overlaps(list(kept.values())):
            kept[tick] = box
    own.set_ticks(sorted(kept))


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


def _row_text(row: Row, roomy: bool) -> str:
    """Where room is short the interval goes, and the verdict gets a line of its own."""
    parts = (row.text, row.more, row.verdict) if roomy else (row.text, row.verdict)
    return ("  " if roomy else "\n").join(filter(None, parts))


def _draw_rows(axes: Axes, panel: Rows, labels: list[str], roomy: bool) -> None:
    ends = [end for row in panel.rows for end in (row.low, row.high)]
    held = _held([row.value for row in panel.rows], ends, capped=panel.bars)
    _set_scale(axes.xaxis, panel.axis, held, pad=0.03 if panel.bars else 0.06)
    axes.set_yticks(range(len(labels)), [literal(label) for label in labels], color=INK)
    axes.set_ylim(len(panel.rows) - 0.4, -0.6)
    axes.grid(False, axis="y")
    if panel.axis.zero:
        axes.axvline(0, color=_GREY, linewidth=0.9)
    for place, row in enumerate(panel.rows):
        tone = colour(row.hue)
        fill: dict[str, Any] = (
            {"facecolor": "white", "hatch": "////"} if row.estimated else {"facecolor": tone}
        )
        whisker: dict[str, Any] = {"color": INK, "linewidth": 1, "marker": "|", "markersize": 5}
        if not panel.bars:
            whisker = {"color": tone, "linewidth": 2.2}
            dot = Series("", row.hue, (), (), "none", "hollow" if row.estimated else "filled")
            axes.plot([row.value], [place], **look(dot))
        elif np.isfinite(row.value):
            alpha = 0.35 if row.faint else 1
            axes.barh(place, row.value, 0.58, edgecolor=tone, linewidth=0.8, alpha=alpha, zorder=2, **fill)
        if row.high > row.low:
            axes.plot([row.low, row.high], [place] * 2, zorder=3, **whisker)
        text = literal(_row_text(row, roomy))
        axes.annotate(text, (1, place), (8, 0), axes.get_yaxis_transform(), "offset points", va="center")


def _is_unknown(series: Series) -> bool:
    return len(series.y) == 1 and not np.isfinite(series.y[0])


def _level(axes: Axes, share: float) -> float:
    """The y at that share of the plot's height."""
    return float((axes.transAxes + axes.transData.inverted()).transform((0, share))[1])


def _heights(axes: Axes, series: Series) -> Sequence[float]:
    return [_level(axes, 1 - _UNKNOWN_BAND / 2)] if _is_unknown(series) else series.y


def _draw_plot(axes: Axes, panel: Plot) -> None:
    xs = [x for series in panel.series for values in (series.x, *(series.x_range or ())) for x in values]
    ends = [y for series in panel.series for values in series.y_range or () for y in values]
    ys = [y for series in panel.series for y in series.y]
    ys = _held(ys, ends, capped=not (panel.y.limit or panel.diagonal))
    if panel.diagonal:
        xs = ys = xs + ys
    band = _UNKNOWN_BAND * any(map(_is_unknown, panel.series))
    tagged = any(series.tag for series in panel.series)
    _set_scale(axes.xaxis, panel.x, xs, pad=0.12 if tagged else 0.04)
    _set_scale(axes.yaxis, panel.y, ys, pad=0.09 if tagged else 0.05, spare=band)
    if band:
        axes.axhspan(_level(axes, 1 - band), _level(axes, 1), color="#f0f2f5", linewidth=0, zorder=1.7)
        words: dict[str, Any] = {"ha": "right", "va": "center", "color": MUTED, "size": 10}
        axes.annotate("unknown", (0, 1 - band / 2), (-4, 0), "axes fraction", "offset points", **words)
    if panel.diagonal:
        axes.plot(axes.get_xlim(), axes.get_xlim(), color=_GREY, linewidth=1.2)
    if panel.today is not None:
        axes.axvline(panel.today, color=INK, linewidth=0.9)
        axes.annotate("today", (panel.today, 0.93), (5, 0), axes.get_xaxis_transform(), "offset points")
    for index, series in enumerate(panel.series):
        y, style = _heights(axes, series), look(series)
        if len(y) > 12 and series.line != "none":  # staggered, so that lines that coincide all show
            style["markevery"] = (index % 6, 6)
        axes.plot(series.x, y, clip_on=False, in_layout=False, **style)
        whisker = {"color": style["color"], "linewidth": 1.2, "alpha": 0.45, "zorder": 2.5}
        if series.y_range and not _is_unknown(series):
            axes.vlines(series.x, *series.y_range, **whisker)
        if series.x_range:
            axes.hlines(y, *series.x_range, **whisker)


def _write_tags(axes: Axes, panel: Plot) -> None:
    """Each beside its point and on its side of the band of unknowns, clear of the marks and the lines."""
    tagged = [series for series in panel.series if series.tag]
    short = shortened((series.tag for series in tagged), 150)
    marks = [series for series in panel.series if series.line == "none" and len(series.x)]
    lines = [(series.x, series.y) for series in panel.series if series.line != "none" and len(series.x)]
    lines += [(axes.get_xlim(), [panel.y.limit.value] * 2)] if panel.y.limit else []
    divide = 1 - _UNKNOWN_BAND * any(map(_is_unknown, panel.series))
    for unknown, bottom, top in ((False, 0, divide), (True, divide, 1)):
        if own := [series for series in tagged[:MOST_TAGS] if _is_unknown(series) == unknown]:
            textalloc.allocate(
                axes,
                [series.x[0] for series in own],
                [_heights(axes, series)[0] for series in own],
                [literal(short[series.tag]) for series in own],
                x_scatter=[series.x[0] for series in marks],
                y_scatter=[_heights(axes, series)[0] for series in marks],
                scatter_sizes=[look(series)["markersize"] / 2 * _DPI / 72 for series in marks],
                x_lines=[list(x) for x, _ in lines] or None,  # type: ignore[arg-type]
                y_lines=[list(y) for _, y in lines] or None,  # type: ignore[arg-type]
                ylims=(_level(axes, bottom), _level(axes, top)),
                min_distance=0.035, max_distance=0.25, margin=0.004, direction=["east", "west"],
                avoid_label_lines_overlap=True, avoid_crossing_label_lines=True,
                textsize=SIZE, textcolor=INK, linecolor=MUTED, linewidth=0.6, plot_kwargs={"zorder": 2.5},
                va="center", zorder=6,
            )  # fmt: skip


def _add_legend(figure: Figure, chart: Chart, room: float) -> float:
    """In as many columns as fit. Returns its height."""
    own = [series for panel in chart.panels if isinstance(panel, Plot) for series in panel.series]
    entries: dict[str, Line2D | Patch] = {}
    for series in (series for series in (*own, *chart.key) if series.label):
        entries.setdefault(series.label, Line2D([], [], **look(series)))
    for panel in chart.panels:
        if isinstance(panel, Rows) and panel.bars and any(row.estimated for row in panel.rows):
            entries["not measured"] = Patch(facecolor="white", edgecolor=MUTED, hatch="////")
        if limit := (panel.axis if isinstance(panel, Rows) else panel.y).limit:
            entries[limit.label] = Patch(facecolor=f"{BAD}14", edgecolor=f"{BAD}b3")
    if not entries:
        return 0
    labels = shortened(entries, min(room - 44, 340)).values()
    needed = accumulate(sorted((width(label) + 40 for label in labels), reverse=True))
    legend = figure.legend(
        entries.values(),
        map(literal, labels),
        loc="outside lower left",
        ncols=max(1, bisect(list(needed), room)),
    )
    return legend.get_window_extent().height * 72 / _DPI + 8


def _wrapped_title(panel: Rows | Plot, room: float) -> str:
    """A plot's is the label of its y axis, which is easier to read level and on top."""
    text = panel.title if isinstance(panel, Rows) else panel.y.label
    return textwrap.fill(text, int(len(text) * room / (1.3 * width(text)))) if text else ""


def _height(panel: Rows | Plot, room: float, roomy: bool) -> float:
    """Of its axes alone."""
    if isinstance(panel, Plot):
        return 250 if room > NARROW else 230
    two_lines = any("\n" in _row_text(row, roomy) for row in panel.rows)
    return (35 if two_lines else 25) * (len(panel.rows) + 0.2)


def draw(chart: Chart, room: float = WIDE) -> ShownFigure:
    columns = 2 if room > NARROW and chart.side_by_side and len(chart.panels) > 1 else 1
    roomy = room > NARROW and columns == 1
    names = (row.label for panel in chart.panels if isinstance(panel, Rows) for row in panel.rows)
    short = shortened(names, 190 if room > NARROW else 130)
    heights = [_height(panel, room, roomy) for panel in chart.panels[::columns]]
    with _styled():
        figure = ShownFigure(dpi=_DPI)
        grid, titles = figure.add_gridspec(len(heights), columns, height_ratios=heights), []
        height = sum(heights) + _add_legend(figure, chart, room)
        for index, panel in enumerate(chart.panels):
            axes = figure.add_subplot(grid[index])
            if isinstance(panel, Rows):
                labels = ["" if index % columns else short[row.label] for row in panel.rows]
                _draw_rows(axes, panel, labels, roomy)
            else:
                _draw_plot(axes, panel)
            below = (panel.axis if isinstance(panel, Rows) else panel.x).label
            axes.set_xlabel(literal(below), wrap=True)
            titles.append(axes.set_title(literal(above := _wrapped_title(panel, room / columns))))
            if index % columns == 0:
                height += 54 + LINE * (len(above.splitlines()) + (width(below) > 0.7 * room))
        figure.set_size_inches(room / 72, height / 72)
        # Laid out once, since tags and ticks are fitted to the result.
        ConstrainedLayoutEngine(h_pad=0.06, hspace=0.03, wspace=0.04).execute(figure)
        for index, (axes, panel, title) in enumerate(zip(figure.axes, chart.panels, titles, strict=True)):
            left = (axes.get_tightbbox() or axes.bbox).x0 if index % columns else 4
            title.set_x((left - axes.bbox.x0) / axes.bbox.width)
            _thin_ticks(axes.xaxis)
            if isinstance(panel, Plot):
                _thin_ticks(axes.yaxis)
                _write_tags(axes, panel)
    return figure


def _svg(chart: Chart, room: float) -> str:
    """Its text stays text, so it is sharp at any size, and small."""
    buffer = io.StringIO()
    figure = draw(chart, room)
    with _styled():
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = re.sub(r"\s*\n\s*", " ", buffer.getvalue()[buffer.getvalue().index("<svg") :])
    return re.sub(r'style="[^"]*"', lambda style: style[0].replace(f"'{FONT}'", _BROWSER_FONTS), svg)


@cache
def _code_key() -> str:
    """All that a picture depends on besides its chart."""
    sources = [file.read_text(encoding="utf-8") for file in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return digest(
        sources, [metadata.version(name) for name in ("matplotlib", "numpy", "seaborn", "textalloc")]
    )


def _content(value: Any) -> Any:
    """For json, which writes the rest of a chart itself. Raises TypeError for what it cannot tell apart."""
    if isinstance(value, Chart | Plot | Rows):
        return {type(value).__name__: vars(value)}
    if isinstance(value, np.ndarray | np.generic | pd.Series | pd.Index):
        return value.tolist()
    if isinstance(value, range):
        return list(value)
    if isinstance(value, FunctionType) and value.__module__.startswith("evalkit.") and not value.__closure__:
        return value.__module__, list(value.__code__.co_positions()), value.__defaults__
    raise TypeError(value)


def svg_address(chart: Chart, room: float) -> str:
    """The picture as a data: address. It is kept in the user's cache, by all that it shows and the code."""
    try:
        key = digest(json.dumps(chart, default=_content), room, _code_key())
        svg = cached_json("charts", key, lambda: _svg(chart, room))
    except (TypeError, OSError):  # a chart that has no key, or a cache that cannot be written
        svg = _svg(chart, room)
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
