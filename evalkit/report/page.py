"""The report, a section at a time."""

import os
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from urllib.parse import quote

from markupsafe import Markup

from evalkit.core.files import write_json
from evalkit.core.jupyter import kernel_shell, running_cell
from evalkit.core.project import from_project
from evalkit.report.charts import Chart, NoChart, chart_html
from evalkit.report.data import ReportData
from evalkit.report.export import executing_notebook, export, export_sections, write_page
from evalkit.report.live_notebook import LiveNotebook, live_notebook, read_notebook, recorder, with_sections
from evalkit.report.markup import NOTHING, Shown, folded, paragraph, part, section, titled
from evalkit.report.sections import (
    appendix,
    candidates,
    cold_start,
    confirmation,
    estimates,
    five_years,
    latency,
    memory,
    overview,
    quality,
    search,
    throughput,
    traffic,
    workload,
)
from evalkit.report.sections.changed_answers import changed_answers
from evalkit.report.sections.deployment import how_to_serve
from evalkit.report.sections.first_screen import first_screen
from evalkit.report.wording import counted, sentences, when
from evalkit.run import Run
from evalkit.stages.steps import DecidingStage, step
from evalkit.study import Study

CHARTS: dict[str, Callable[[ReportData], Chart]] = {
    "overview": overview.overview,
    "search_path": search.search_path,
    "cost_against_traffic": traffic.cost_against_traffic,
    "daily_traffic": workload.daily_traffic,
    "quality": quality.quality,
    "latency_against_load": latency.latency_against_load,
    "throughput": throughput.throughput,
    "token_rates": throughput.token_rates,
    "memory": memory.memory,
    "sizes": memory.sizes,
    "threads": throughput.threads,
    "concurrency": throughput.concurrency,
    "batch_size": throughput.batch_size,
    "batch_wait": throughput.batch_wait,
    "cold_start": cold_start.cold_start,
    "five_years": five_years.five_years,
    "predicted_against_measured": latency.predicted_against_measured,
}
_SAVE_FIRST = (
    "Text cells and tags come from the notebook's file. After editing them, save it and run this cell again."
)
SECTIONS: list[str] = []  # the methods of Report, in the order of the page


def _section(title: str) -> Callable[[Callable[["Report"], list[Markup]]], Callable[["Report"], Shown]]:
    """Puts the title over the content if there is any, and keeps the result, since `save` needs it again."""

    def register(content: Callable[["Report"], list[Markup]]) -> Callable[["Report"], Shown]:
        name = content.__name__
        SECTIONS.append(name)

        @wraps(content)
        def shown(self: "Report") -> Shown:
            if name not in self._shown:
                self._shown[name] = Shown(section(name, title, *content(self)), title)
            return self._shown[name]

        return shown

    return register


class Report(DecidingStage):
    """Each method is a section, for a notebook cell to end with. One that has nothing to say shows nothing."""

    def __init__(self, study: Study, run: Run, adopt: Callable[[Path], None] = lambda _: None) -> None:
        """`adopt` is told of a notebook of the user's own that has saved the report."""
        super().__init__(study, run)
        self._adopt = adopt
        if running_cell():
            recorder().follow((run.path, self._opened_on))
        self._data = ReportData(study, run)
        self._shown: dict[str, Shown] = {}

    def _rests_on(self) -> object:
        return super()._rests_on(), self.run.contents("cost.csv", "decision.json")

    def _chart(self, name: str) -> Markup:
        try:
            return chart_html(name, CHARTS[name](self._data))
        except NoChart:
            return NOTHING

    def answer(self) -> Shown:
        found = first_screen(self._data)
        return Shown(part("answer", found), found.headline)

    @_section("Quality, speed and cost")
    def overview(self) -> list[Markup]:
        chart, drawn = self._chart("overview"), quality.main_metrics(self._data)[:1]
        meaning = sentences(*(main.metric.meaning for main in drawn))
        unexplained = chart and meaning not in first_screen(self._data).glossary
        return [chart, paragraph(when(unexplained, meaning), quiet=True)]

    @_section("The candidates")
    def candidates(self) -> list[Markup]:
        data = self._data
        return [
            candidates.candidates(data),
            candidates.unit_costs(data),
            estimates.estimated_speeds(data),
            estimates.deployed_table(data.decision.deployed, estimates.deployed_today(data, data.subject)),
            candidates.worth_measuring(data),
        ]

    @_section("The search")
    def search(self) -> list[Markup]:
        data = self._data
        way = self._chart("search_path") or paragraph(search.outcome(data))
        return [way, search.found_variants(data), search.all_tried(data)]

    @_section("At other traffic")
    def traffic(self) -> list[Markup]:
        data = self._data
        return [
            self._chart("cost_against_traffic"),
            traffic.slider(data),
            traffic.other_traffic(data),
            traffic.what_would_change_it(data),
            titled("The request log", workload.request_log(data), self._chart("daily_traffic")),
        ]

    @_section("Quality")
    def quality(self) -> list[Markup]:
        data = self._data
        if data.quality.empty:
            return []
        return [
            self._chart("quality"),
            appendix.stage_notes(data, "quality"),
            quality.quality_figures(data),
            quality.unsettled(data),
        ]

    @_section("Answers that changed")
    def changed_answers(self) -> list[Markup]:
        return [changed_answers(self._data)]

    @_section("Latency against load")
    def latency(self) -> list[Markup]:
        chart, timed = self._chart("latency_against_load"), latency.timed_latencies(self._data)
        return [
            chart,
            folded("The latencies that were measured", timed) if chart else timed,
            latency.http_overhead(self._data),
        ]

    @_section("Throughput")
    def throughput(self) -> list[Markup]:
        notes = appendix.stage_notes(self._data, "speed") if len(self._data.speed) else NOTHING
        return [
            self._chart("throughput"),
            self._chart("token_rates"),
            throughput.preparation(self._data),
            notes,
        ]

    @_section("Memory")
    def memory(self) -> list[Markup]:
        return [self._chart("memory"), self._chart("sizes"), memory.memory_fit(self._data)]

    @_section("Threads and batches")
    def sweeps(self) -> list[Markup]:
        titles = {
            "threads": "Threads",
            "concurrency": "Clients at once",
            "batch_size": "Batch size",
            "batch_wait": "Waiting for a fuller batch",
        }
        return [titled(title, self._chart(name)) for name, title in titles.items()]

    @_section("Cold start and failure")
    def cold_start(self) -> list[Markup]:
        return [
            self._chart("cold_start"),
            cold_start.availability(self._data),
            cold_start.failover(self._data),
        ]

    @_section("Five years")
    def five_years(self) -> list[Markup]:
        return [self._chart("five_years")]

    @_section("Predicted against measured")
    def predicted_against_measured(self) -> list[Markup]:
        return [
            titled("Served over HTTP", confirmation.attempts(self._data)),
            self._chart("predicted_against_measured"),
            latency.predictions(self._data),
        ]

    @_section("Putting it in service")
    def deployment(self) -> list[Markup]:
        return [how_to_serve(self._data)]

    @_section("Method")
    def method(self) -> list[Markup]:
        return [appendix.method(self._data)]

    @_section("Assumptions")
    def assumptions(self) -> list[Markup]:
        return [appendix.assumptions(self._data)]

    @_section("Bill of materials")
    def materials(self) -> list[Markup]:
        return [appendix.materials(self._data)]

    @_section("Repeat this study")
    def repeat(self) -> list[Markup]:
        return [appendix.repeat(self._data), appendix.stage_notes(self._data, "baseline")]

    @step
    def save(self) -> Path:
        """Write report.html, with the cells that the user has added to the notebook.

        Under `evalkit run`, that is left to the export of the finished notebook.
        """
        run = self.run
        if run.under_pipeline:
            return run.report
        sections = {name: getattr(self, name) for name in ("answer", *SECTIONS)}
        earlier = read_notebook(run.report_notebook) if run.report.exists() else None
        remark = ""
        if executing := executing_notebook():
            if executing.cells_to_come:
                print("The code cells below this one are not in the report. Move them up.", file=sys.stderr)
            export(executing.path, run)
        elif live := live_notebook(sections, earlier):
            self._keep(live)
            write_page(live.content, live.file.parent, run)
            left_out = f"Left out, since not run on this decision: {counted(live.not_run, 'cell')} of yours."
            remark = sentences(when(live.not_run, left_out), _SAVE_FIRST)
        elif earlier:
            source = Path(run.info.own_notebook or run.report_notebook)
            write_page(with_sections(earlier, sections), source.parent, run)
        else:
            export_sections((show() for show in sections.values()), run)
        if kernel_shell():
            link = part("saved", quote(os.path.relpath(run.report)), from_project(run.report))
            Shown(link + paragraph(remark, quiet=True), str(run.report), in_report=False)._ipython_display_()
        return run.report

    def _keep(self, live: LiveNotebook) -> None:
        """So that a later save, or `evalkit decide`, has the user's cells too."""
        live.content.metadata.papermill = {"output_path": str(self.run.report_notebook)}
        write_json(self.run.report_notebook, live.content)
        if any("parameters" in cell.metadata.get("tags", ()) for cell in live.content.cells):
            self._adopt(live.file)
