"""A run as its user meets it in Python."""

from typing import TYPE_CHECKING

from evalkit.core.errors import InputError, suggest
from evalkit.report import services
from evalkit.report.charts import Chart, NoChart, chart_html
from evalkit.report.data import ReportData
from evalkit.report.markup import Shown, paragraph, part
from evalkit.report.page import CHARTS
from evalkit.report.sections.first_screen import first_screen
from evalkit.run import Run
from evalkit.run.services import service_run, stored_budget
from evalkit.study import Study, stored_study

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Results(Run):
    """A run's tables, charts and decision. Each call reads the folder anew, so it follows a run in progress."""

    @property
    def study(self) -> Study:
        return stored_study(self)

    @property
    def services(self) -> dict[str, "Results"]:
        """Each service's own run, in a study of several."""
        names = (self.info.study or {}).get("services", ())
        return {name: Results(service_run(self, name).path) for name in names}

    @property
    def figures(self) -> list[str]:
        """The names of the charts that this run has."""
        data, names = ReportData(self.study, self), []
        for name, build in CHARTS.items():
            try:
                build(data)
            except NoChart:
                continue
            names.append(name)
        return names

    def _chart(self, name: str) -> Chart:
        if name not in CHARTS:
            raise InputError(f"There is no chart '{name}'. {suggest(name, CHARTS)}")
        return CHARTS[name](ReportData(self.study, self))

    def figure(self, name: str) -> "Figure":
        """One of `figures`. pyplot does not know it: show it as a cell's last value, or use its `savefig`."""
        from evalkit.report.drawing import draw

        try:
            return draw(self._chart(name))
        except NoChart as reason:
            raise InputError(f"{self.path} has no chart '{name}'. {reason}") from None

    def chart(self, name: str) -> Shown:
        """The figure with the sentence that says what it shows, or a line on why this run has none."""
        try:
            chart = self._chart(name)
        except NoChart as reason:
            text = f"There is no {name.replace('_', ' ')} chart. {reason}"
            return Shown(paragraph(text, quiet=True), text)
        return Shown(chart_html(name, chart), chart.sentence)

    def _repr_html_(self) -> str:
        if self.info.study is None:
            return Shown(paragraph(f"{self.path} holds no run yet.", quiet=True)).html
        where = paragraph(str(self.report if self.report.exists() else self.path), quiet=True)
        if self.services and (budget := stored_budget(self)):
            return Shown(part("answer", services.first_screen(self.study, self, budget)) + where).html
        return Shown(part("answer", first_screen(ReportData(self.study, self))) + where).html
