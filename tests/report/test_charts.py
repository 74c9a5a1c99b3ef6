import warnings
from itertools import combinations, product

import matplotlib
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.text import Text

from evalkit.core.errors import InputError
from evalkit.report import Results
from evalkit.report.data import ReportData
from evalkit.report.drawing import NARROW, WIDE, draw, shortened, width
from evalkit.report.page import CHARTS
from evalkit.report.palette import colour, marker
from evalkit.report.sections.overview import pareto_front
from evalkit.stages.cost import what_if
from evalkit.study import stored_study
from tests.report.runs import HOSTILE

pytestmark = pytest.mark.slow


def chart_of(run, name):
    return CHARTS[name](ReportData(run.study, run))


def text_boxes(figure):
    renderer = FigureCanvasAgg(figure).get_renderer()
    with warnings.catch_warnings(action="ignore"):  # glyphs that only a browser has
        figure.draw_without_rendering()
        texts = [text for text in figure.findobj(Text) if text.get_visible() and text.get_text().strip()]
        return [(text.get_text(), text.get_window_extent(renderer)) for text in texts]


@pytest.mark.parametrize("case", ["twelve hostile names", "log", "bulk embeddings"])
def test_labels_neither_overlap_nor_leave_the_figure_and_axes_have_units(run_of, case):
    run = run_of(case)
    data = ReportData(run.study, run)
    charts = {name: CHARTS[name](data) for name in run.figures}
    assert len(charts) >= 12
    for (name, chart), room in product(charts.items(), (WIDE, NARROW)):
        figure = draw(chart, room)
        boxes = text_boxes(figure)
        clashes = [(one, other) for (one, a), (other, b) in combinations(boxes, 2) if a.overlaps(b)]
        frame = figure.bbox.padded(1)
        outside = [text for text, box in boxes if not (frame.contains(*box.p0) and frame.contains(*box.p1))]
        assert (name, room, clashes, outside) == (name, room, [], [])
        for axes in figure.axes:
            assert len(axes.get_xticks()) >= 2, name
            for label in filter(None, (axes.get_xlabel(), axes.get_ylabel())):
                assert "(" in label or "a second" in label


@pytest.mark.parametrize(
    ("name", "verdicts"),
    [("quality", ["pass", "fail", "fail"]), ("five_years", ["recommended", "on trust", "fail", "fail"])],
)
def test_a_phone_chart_keeps_its_verdicts(run_of, name, verdicts):
    texts = [text for text, _ in text_boxes(draw(chart_of(run_of("usual"), name), NARROW))]
    drawn = [line for text in texts for line in text.splitlines() if line in verdicts]
    assert sorted(drawn) == sorted(verdicts)


def test_a_variant_has_one_colour_in_every_chart(run_of):
    run = run_of("failures")
    bar = run.figure("sizes").axes[0].patches[1].get_facecolor()
    _today, *lines = run.figure("cost_against_traffic").axes[0].lines
    dots = [line for line in run.figure("quality").axes[0].lines if line.get_marker() == marker(1)]
    assert run.decision["recommended"] == "q8_0@vps"
    assert {to_hex(bar), to_hex(lines[0].get_color()), to_hex(dots[0].get_color())} == {colour(1)}
    assert len({colour(hue) for hue in range(12)}) == len({marker(hue) for hue in range(12)}) == 12


def test_an_estimate_looks_different_and_is_never_on_the_front(run_of):
    run = run_of("usual")
    overview = chart_of(run, "overview")
    points = {series.tag: series.marker for series in overview.panels[0].series if series.tag}
    assert (points["q8_0@vps"], points["q8_0@t4"]) == ("filled", "hollow")
    assert "The Pareto front is q4_0@vps, q8_0@vps and f16@vps:" in overview.sentence
    lines = {series.label: series.line for series in chart_of(run, "cost_against_traffic").panels[0].series}
    assert (lines["q8_0@vps"], lines["q8_0@t4"], lines["q4_0@vps"]) == ("solid", "dashed", "dotted")


def test_another_machines_quality_is_hollow_off_the_front_and_said_to_be(run_of):
    run = run_of("usual")
    t4 = {"name": "t4", "variant": "q8_0", "price": "5/month", "capacity": "20/s", "assume": ["quality"]}
    study = stored_study(run, {"offers": [t4]})
    overview = CHARTS["overview"](ReportData(study, run, what_if(study, run)))
    assert "The Pareto front is q4_0@vps, q8_0@vps and f16@vps:" in overview.sentence
    assert "The quality drawn for q8_0@t4 was scored on another machine." in overview.sentence
    assert [series.marker for series in overview.panels[0].series if series.tag == "q8_0@t4"] == ["hollow"]


def test_each_machines_load_curve_ends_in_its_own_marker(run_of):
    chart = chart_of(run_of("two machines"), "latency_against_load")
    ends = {(each.hue, each.shape): each.x[0] for each in chart.panels[0].series if each.marker == "hollow"}
    end_rps = {each.label: ends[each.hue, each.shape] for each in chart.key if each.hue is not None}
    assert end_rps["q8_0@big"] == pytest.approx(end_rps["q8_0@vps"] / 0.3, rel=0.01)


def test_the_front_holds_the_points_that_nothing_beats():
    assert pareto_front([(3, 1), (1, 5), (2, 5), (2, 2), (2, 2), (4, 1), (1, 6)]) == [1, 3, 4, 0]


def test_quality_is_drawn_in_the_terms_of_its_gate(run_of):
    panel = chart_of(run_of("usual"), "quality").panels[0]
    assert [row.value for row in panel.rows] == pytest.approx([0, 0.7, 5.1, 24])
    assert (panel.axis.limit.value, panel.axis.limit.ceiling) == (2, True)
    floor = chart_of(run_of("bulk embeddings"), "quality").panels[0].axis.limit
    assert (floor.value, floor.ceiling) == (0.99, False)


def test_todays_traffic_and_the_break_even_points_are_marked(run_of):
    run = run_of("usual")
    plot = chart_of(run, "cost_against_traffic").panels[0]
    marked = [series.x[0] for series in plot.series if series.label == "break-even"]
    assert plot.today == pytest.approx(2)
    # The API costs $0.0000384 a request, so it meets one $20 machine at this rate.
    assert marked[0] == pytest.approx(20 / 0.0000384 / (730 * 3600), rel=0.01)


def test_shortened_names_fit_and_stay_apart():
    short = shortened(HOSTILE, 118)
    assert len(set(short.values())) == len(HOSTILE)
    assert max(map(width, short.values())) <= 118
    assert "-c-" in short[HOSTILE[-2]]


def test_a_figure_shows_in_a_cell_without_pyplot_and_whatever_the_users_settings(run_of):
    import matplotlib.pyplot as plt

    with matplotlib.rc_context({"text.usetex": True, "font.size": 40}):
        picture, _ = run_of("twelve hostile names").figure("sizes")._repr_png_()
    assert picture.startswith(b"\x89PNG")
    assert plt.get_fignums() == []


def test_a_partial_run_has_the_charts_of_its_stages_and_says_why_not_the_others(copy_of):
    run = copy_of("failures")
    for name in ("decision.json", "cost.csv", "speed.csv"):
        (run.path / name).unlink()
    assert run.figures == ["quality", "sizes"]
    assert repr(run.chart("overview")) == "There is no overview chart. The cost stage has not run."
    assert "<img" in run.chart("quality").html
    assert "There is no decision yet" in run._repr_html_()
    assert "It needs 9 GB" in run._repr_html_()
    with pytest.raises(InputError, match="Nothing has been timed"):
        run.figure("throughput")
    with pytest.raises(InputError, match="Did you mean 'memory'"):
        run.chart("memroy")
    for name in ("variants.csv", "quality.csv", "gates.csv"):
        (run.path / name).unlink()
    assert run.figures == []
    assert "holds no run yet" in Results(run.path / "elsewhere")._repr_html_()
