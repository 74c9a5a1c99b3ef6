"""Widgets for explore.ipynb: the decision under other assumptions, and the answers that changed."""

import os
import shlex
from pathlib import Path
from typing import Any

from markupsafe import Markup

from evalkit.core.errors import InputError
from evalkit.core.units import show_number
from evalkit.report import Results
from evalkit.report.data import ReportData
from evalkit.report.markup import Shown, paragraph, part, titled
from evalkit.report.sections.candidates import candidates
from evalkit.report.sections.changed_answers import answered_items, change_cards
from evalkit.report.sections.first_screen import first_screen
from evalkit.report.wording import capital, counted, time_name
from evalkit.stages.cost import what_if
from evalkit.stages.cost.pricing import pricing_of
from evalkit.stages.cost.pricing.listings import resolve_offers
from evalkit.stages.quality.gates import verdicts_of
from evalkit.study import Study, stored_study
from evalkit.study.sets import metric_of

try:
    import ipywidgets as widgets
except ModuleNotFoundError as error:
    raise InputError("Exploring a run needs ipywidgets: pip install 'inference-evalkit[lab]'") from error

PAGE = 10
_LOOK = {"style": {"description_width": "210px"}, "layout": {"width": "430px", "max_width": "98%"}}


def newest_run() -> Path:
    decided = [
        file
        for root in (Path("outputs"), Path("../outputs"))
        for pattern in ("decision.json", "*/decision.json", "*/*/decision.json")
        for file in root.glob(pattern)
    ]
    if not decided:
        raise InputError("There is no finished run under outputs/ or ../outputs/. Give one as run_dir.")
    return max(decided, key=lambda file: file.stat().st_mtime).parent.resolve()


def _prices(study: Study, run: Results) -> dict[str, tuple[str, str]]:
    offers, fields = resolve_offers(study, run), {}
    places = {  # a name with a dot in it cannot be part of a dotted key
        f"offers.{index if set(offer.name) & set('.=') else offer.name}": offer
        for index, offer in enumerate(offers.others)
    }
    if any(not variant.remote for variant in study.variants):
        places = {"machine": offers.machine, **places}
    for place, offer in places.items():
        for key, (label, value) in pricing_of(offer).fields().items():
            fields[f"{place}.{key}"] = f"{offer.name}: {label}", value
    return fields


def _fields(study: Study, run: Results) -> dict[str, tuple[str, str]]:
    """By dotted key: a label, and the value as a study file has it."""
    fields = {}
    for index, gate in enumerate(study.gates):
        bound = next(name for name in ("within", "at_least", "at_most") if getattr(gate, name) is not None)
        label = f"{capital(metric_of(gate.metric).label)} on {gate.set}, {bound.replace('_', ' ')}"
        fields[f"gates.{index}.{bound}"] = label, str(getattr(gate, bound))
    for (measure, percentile), ms in (study.slo.targets_ms or {("latency_ms", 95): 0}).items():
        label = capital(time_name(f"{measure}_p{percentile}")) + ", within"
        fields[f"slo.{measure.removesuffix('_ms')}_p{percentile}"] = label, f"{ms / 1000:g}s" if ms else ""
    if study.variants:
        fields["slo.error_rate"] = "Failed requests, at most", f"{100 * study.slo.error_rate:g}%"
    return fields | _prices(study, run)


class Explorer:
    """Nothing here loads a model or changes the run folder."""

    def __init__(self, run_dir: str | os.PathLike[str] = "") -> None:
        self.run = Results(run_dir or newest_run())
        self.study = self.run.study
        if not self.run.decision:
            raise InputError(f"{self.run.path} has no decision yet. Run 'evalkit decide' on it first.")
        self._given = _fields(self.study, self.run)
        self.traffic = widgets.FloatLogSlider(
            1, min=-2, max=2, step=0.05, description="Traffic, times today's", continuous_update=False,
            readout_format=".2g", **_LOOK,
        )  # fmt: skip
        self.fields = {
            key: widgets.Text(value, description=label, placeholder="none", continuous_update=False, **_LOOK)
            for key, (label, value) in self._given.items()
        }
        self.outcome = widgets.HTML()
        for control in (self.traffic, *self.fields.values()):
            control.observe(self._show, "value")

    @property
    def overrides(self) -> dict[str, Any]:
        """What the widgets have changed, as `evalkit decide --set` takes it."""
        changes: dict[str, Any] = {
            key: field.value.strip() or None
            for key, field in self.fields.items()
            if field.value.strip() != self._given[key][1]
        }
        if (times := float(f"{self.traffic.value:.2g}")) != 1:
            changes["workload.scale"] = show_number(times * self.study.workload.scale, 6).replace(",", "")
        return changes

    def _decided(self) -> Markup:
        changes, run = self.overrides, self.run
        study = stored_study(run, changes)
        verdicts = verdicts_of(study, run)
        data = ReportData(study, run, what_if(study, run, verdicts), verdicts)
        found = part("answer", first_screen(data)._replace(eyebrow="")) + titled(
            "The candidates", candidates(data)
        )
        if not changes:
            return found
        settings = [word for key, value in changes.items() for word in ("--set", f"{key}={value or 'null'}")]
        command = shlex.join(["evalkit", "decide", str(run.path), *settings])
        return found + titled("To keep this, with a new report", part("command", command))

    def _show(self, _: object = None) -> None:
        try:
            self.outcome.value = Shown(self._decided()).html
        except InputError as error:
            self.outcome.value = Shown(part("problem", str(error).replace(f"{self.run.path}: ", ""))).html

    def what_if(self) -> widgets.Widget:
        """A field takes what a study file does, such as 30/month, 500ms or 5%. Enter applies it."""
        self._show()
        controls = widgets.Box([self.traffic, *self.fields.values()], layout={"flex_flow": "row wrap"})
        controls.add_class("mathjax_ignore")
        return widgets.VBox([controls, self.outcome])

    def changed_answers(self) -> widgets.Widget | Shown:
        # The texts are the user's own, on their screen.
        shown = self.study.report.model_copy(update={"texts": True})
        data = ReportData(self.study.model_copy(update={"report": shown}), self.run)
        items = answered_items(data)
        items = items[items["changed"]]
        if items.empty:
            text = "No answer differs from the reference's, or this run has no set with answers."
            return Shown(paragraph(text), text)
        groups = {
            f"{label} on {name}": own for (label, name), own in items.groupby(["label", "set"], sort=False)
        }
        group = widgets.Dropdown(options=list(groups), description="Variant and set", **_LOOK)
        way = widgets.Dropdown(options=["any", "worse", "better"], description="Change", **_LOOK)
        words = widgets.Text(description="Containing", **_LOOK)
        page, cards = widgets.BoundedIntText(1, min=1, description="Page", **_LOOK), widgets.HTML()

        def show(_: object = None) -> None:
            own = groups[group.value]
            if way.value != "any":
                own = own[own["change"] < 0 if way.value == "worse" else own["change"] > 0]
            texts = own["prompt"] + "\n" + own["answer"] + "\n" + own["reference_answer"]
            own = own[texts.str.contains(words.value, case=False, regex=False)]
            page.max = max(1, -(-len(own) // PAGE))
            count = paragraph(f"{counted(len(own), 'change')}. Page {page.value} of {page.max}.", quiet=True)
            cards.value = Shown(count + change_cards(data, own[(page.value - 1) * PAGE :][:PAGE], None)).html

        for control in (group, way, words, page):
            control.observe(show, "value")
        show()
        return widgets.VBox([widgets.Box([group, way, words, page], layout={"flex_flow": "row wrap"}), cards])
