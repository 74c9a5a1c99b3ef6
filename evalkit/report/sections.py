"""The report, a section at a time."""

import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path

from markupsafe import Markup

from evalkit.report import appendix, choices, evidence, glossary
from evalkit.report.answer import answer
from evalkit.report.changes import changed_answers
from evalkit.report.charts import chart_or_nothing
from evalkit.report.deployment import how_to_serve
from evalkit.report.facts import Facts
from evalkit.report.margins import margins
from evalkit.report.markup import NOTHING, Shown, folded, paragraph, part, section, titled
from evalkit.report.page import export, export_sections
from evalkit.report.running import executing_notebook
from evalkit.report.wording import sentences, when
from evalkit.run import Run
from evalkit.study import Study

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


class Report:
    """Each method is a section, for a notebook cell to end with. One that has nothing to say shows nothing."""

    def __init__(self, study: Study, run: Run) -> None:
        self.study, self.run = study, run
        self._facts = Facts(study, run)
        self._shown: dict[str, Shown] = {}

    def _chart(self, name: str) -> Markup:
        return chart_or_nothing(self._facts, name)

    def answer(self) -> Shown:
        found = answer(self._facts)
        return Shown(part("answer", found), found.headline)

    @_section("Quality, speed and cost")
    def overview(self) -> list[Markup]:
        chart, drawn = self._chart("overview"), margins(self._facts)[:1]
        meaning = sentences(*(glossary.METRICS.get(margin.metric) for margin in drawn))
        unexplained = chart and meaning not in answer(self._facts).glossary
        return [chart, paragraph(when(unexplained, meaning), quiet=True)]

    @_section("The candidates")
    def candidates(self) -> list[Markup]:
        facts = self._facts
        return [choices.candidates(facts), choices.unit_costs(facts), choices.worth_measuring(facts)]

    @_section("At other traffic")
    def traffic(self) -> list[Markup]:
        facts = self._facts
        return [
            self._chart("cost_against_traffic"),
            choices.slider(facts),
            choices.other_traffic(facts),
            choices.what_would_change_it(facts),
            titled("The request log", evidence.request_log(facts), self._chart("daily_traffic")),
        ]

    @_section("Quality")
    def quality(self) -> list[Markup]:
        facts = self._facts
        if facts.quality.empty:
            return []
        return [
            self._chart("quality"),
            evidence.remarks(facts, "quality"),
            evidence.quality_figures(facts),
            evidence.unsettled(facts),
        ]

    @_section("Answers that changed")
    def changed_answers(self) -> list[Markup]:
        return [changed_answers(self._facts)]

    @_section("Latency against load")
    def latency(self) -> list[Markup]:
        chart, timed = self._chart("latency_against_load"), evidence.timed_latencies(self._facts)
        return [
            chart,
            folded("The latencies that were measured", timed) if chart else timed,
            evidence.http_overhead(self._facts),
        ]

    @_section("Throughput")
    def throughput(self) -> list[Markup]:
        remarks = evidence.remarks(self._facts, "speed") if len(self._facts.speed) else NOTHING
        return [self._chart("throughput"), self._chart("token_rates"), remarks]

    @_section("Memory")
    def memory(self) -> list[Markup]:
        return [self._chart("memory"), self._chart("sizes"), evidence.memory_fit(self._facts)]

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
        return [self._chart("cold_start"), choices.availability(self._facts), evidence.failover(self._facts)]

    @_section("Five years")
    def five_years(self) -> list[Markup]:
        return [self._chart("five_years")]

    @_section("Predicted against measured")
    def predicted_against_measured(self) -> list[Markup]:
        return [self._chart("predicted_against_measured"), evidence.predictions(self._facts)]

    @_section("Putting it in service")
    def deployment(self) -> list[Markup]:
        return [how_to_serve(self._facts)]

    @_section("Method")
    def method(self) -> list[Markup]:
        return [appendix.method(self._facts)]

    @_section("Assumptions")
    def assumptions(self) -> list[Markup]:
        return [appendix.assumptions(self._facts)]

    @_section("Bill of materials")
    def materials(self) -> list[Markup]:
        return [appendix.materials(self._facts)]

    @_section("Repeat this study")
    def repeat(self) -> list[Markup]:
        return [appendix.repeat(self._facts), evidence.remarks(self._facts, "baseline")]

    def save(self) -> Path:
        """Write report.html: under papermill the notebook up to here, and else the standard sections.

        Under `evalkit run`, that is left to the export of the finished notebook.
        """
        if self.run.under_pipeline:
            return self.run.report
        if notebook := executing_notebook():
            if notebook.cells_to_come:
                print("The code cells below this one are not in the report. Move them up.", file=sys.stderr)
            return export(notebook.path, self.run)
        return export_sections([self.answer(), *(getattr(self, name)() for name in SECTIONS)], self.run)
