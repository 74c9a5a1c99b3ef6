"""The marks inside one pair of axes. What was measured is filled or solid, and an estimate is not."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from evalkit.report.charts.lettering import Placer, literal, shortened
from evalkit.report.charts.scales import set_scale
from evalkit.report.charts.spec import MOST_TAGS, Plot, Rows, Series
from evalkit.report.palette import INK, MUTED, TRUST, colour, marker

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
