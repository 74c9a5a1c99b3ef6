"""A chart as a matplotlib figure of a given width. It is laid out by measuring, in points, from the top."""

import base64
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib.style
import seaborn
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from evalkit.report.charts.lettering import FONT, LINE, SIZE, literal, shortened, width, wrapped
from evalkit.report.charts.panels import draw_plot, draw_rows, look
from evalkit.report.charts.spec import Chart, Plot, Row, Rows
from evalkit.report.palette import BAD, INK, MUTED, RULE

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
