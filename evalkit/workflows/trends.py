"""The index page of a study's runs: how each ended, and how quality, speed and cost move from run to run."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import pandas as pd

from evalkit.core.errors import InputError
from evalkit.core.files import atomic
from evalkit.core.units import show_usd
from evalkit.report import palette
from evalkit.run import Run
from evalkit.workflows.as_run import changed_since, own_result
from evalkit.workflows.compare import stored_comparison
from evalkit.workflows.compare.compared_run import ComparedRun
from evalkit.workflows.compare.cost import question_differences

CHARTED_RUNS = 60
_SIGNATURE = '<meta name="generator" content="evalkit">'
_COST = "Dollars a month, as recommended"
_WHY_NONE = {"none_passes": "no candidate passes", "inconclusive": "no candidate is known to pass"}
_SPEEDS = {
    ("single", "decode_tokens_per_s"): "Decode tokens/s, one client",
    ("bulk", "requests_per_s"): "Requests/s at full load",
}


class Listed(NamedTuple):
    folder: Path
    state: str  # complete, running or unfinished
    marks: list[str]  # such as latest and pinned


class Point(NamedTuple):
    run: int
    stretch: int  # points are joined only within one, since between two the data differ
    value: float
    low: float
    high: float


def write_index(page: Path, runs: list[Listed]) -> None:
    """`runs` come oldest first. A page that evalkit did not write is left as it is."""
    if page.exists() and _SIGNATURE.encode() not in page.read_bytes():
        return
    rows = [_row(listed) for listed in runs]
    charted = [listed.folder for listed, row in zip(runs, rows, strict=True) if row["state"] == "complete"]
    sides = [side for folder in charted[-CHARTED_RUNS:] if (side := _side(folder))]
    hues: dict[str, int] = {}
    days = [f"{_started(side.run.path):%m-%d%n%H:%M}" for side in sides]
    drawn = trends(sides) if len(sides) > 1 else {}
    charts = {
        title: _chart(lines, days, hues, from_zero=title in (_COST, *_SPEEDS.values()))
        for title, lines in drawn.items()
    }
    template = Path(__file__).with_name("trends.html.j2").read_text(encoding="utf-8")
    html = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        study=page.parent.name, rows=rows[::-1], charts=charts, charted=len(sides)
    )
    with atomic(page) as partial:
        partial.write_text(html, encoding="utf-8")


def _started(folder: Path) -> datetime:
    return datetime.strptime(folder.name.partition("Z")[0], "%Y-%m-%dT%H%M%S")


def _side(folder: Path) -> ComparedRun | None:
    try:
        return ComparedRun(Run(folder), as_run=True)
    except (InputError, OSError, ValueError, KeyError):  # one damaged run is no reason to lose the page
        return None


def _row(listed: Listed) -> dict[str, Any]:
    run = Run(listed.folder)
    row = {"name": listed.folder.name, "started": str(_started(listed.folder)), **listed._asdict()}
    if listed.state != "complete":
        return row
    try:
        own = own_result(run)
        decision, cost, variants = own.decision, own.table("cost"), run.table("variants")
        usd = cost.loc[cost["candidate"] == decision.get("recommended"), "usd_per_month"].dropna()
        return row | {
            "answer": decision.get("recommended"),
            "why_none": _WHY_NONE.get(decision.get("status", ""), "it was not priced"),
            "what_if": changed_since(run),
            "cost": show_usd(usd.iloc[0]) if len(usd) else "",
            "failed": variants.loc[variants["status"] == "failed", "variant"].tolist(),
            "comparison": stored_comparison(own),
        }
    except (InputError, OSError, ValueError, KeyError):
        return row | {"state": "damaged"}


def trends(sides: list[ComparedRun]) -> dict[str, dict[str, list[Point]]]:
    """By the chart's title and the line's name."""
    found: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    bases: dict[str, list[Any]] = defaultdict(list)
    question = breaks = 0
    for index, side in enumerate(sides):
        question += bool(index and question_differences(sides[index - 1], side))
        if not side.winner:
            breaks += 1  # so that no line is drawn across a run without a recommendation
        for title, line, basis, figures in _figures(side, (question, breaks)):
            if basis not in bases[title][-1:]:
                bases[title].append(basis)
            if pd.notna(figures[0]):
                found[title][line].append(Point(index, len(bases[title]), *figures))
    return found


def _figures(side: ComparedRun, question: tuple[int, int]) -> Iterator[tuple[str, str, Any, list[float]]]:
    if winner := side.winner:
        usd = [winner[f"usd_per_month{end}"] for end in ("", "_low", "_high")]
        yield _COST, "", question, usd
    gated = {(gate.set, gate.metric) for gate in side.study.gates}
    for row in side.tables["quality"].itertuples():
        if (row.set, row.metric) in gated:
            # Without its interval: that is for the choice of items, which is the same in every run.
            basis = side.material(row.set), side.sample(row.set)
            yield f"{row.metric} on {row.set}", row.variant, basis, [row.value] * 3
    for row in side.tables["speed"].itertuples():
        if title := _SPEEDS.get((row.scenario, row.metric)):
            yield title, row.variant, side.request_sizes, [row.value, row.low, row.high]


def _chart(lines: dict[str, list[Point]], days: list[str], hues: dict[str, int], from_zero: bool) -> str:
    """An SVG, in base64. Quality is not drawn `from_zero`, where a drift of 2% would not show."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 2.9), layout="constrained")
    axes, handles = figure.subplots(), {}
    for name, points in lines.items():
        hue = hues.setdefault(name, len(hues)) if name else 0
        colour = palette.colour(hue) if name else palette.INK
        for _, own in pd.DataFrame(points).groupby("stretch"):
            (line,) = axes.plot(
                own["run"], own["value"], color=colour, marker=palette.marker(hue), markersize=4
            )
            axes.vlines(own["run"], own["low"], own["high"], color=colour, alpha=0.3)
            handles[name] = line
    values = [point.value for points in lines.values() for point in points]
    if from_zero and max(values) > 0:  # one wide interval must not flatten the lines
        axes.set_ylim(0, 1.15 * max(values))
    axes.ticklabel_format(axis="y", useOffset=False)
    ticks = range(len(days) - 1, -1, -(1 + (len(days) - 1) // 6))
    axes.set_xticks(ticks, [days[tick] for tick in ticks])
    axes.set_xlim(-0.5, len(days) - 0.5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color=palette.RULE)
    if any(handles):
        names = [name[:30].replace("$", r"\$") for name in handles]
        figure.legend(
            list(handles.values()), names, loc="outside upper left", ncols=3, frameon=False, fontsize=9
        )
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return base64.b64encode(svg.getvalue()).decode()
