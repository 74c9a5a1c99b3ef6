"""Widgets for explore.ipynb: the decision under other assumptions, and the answers that changed."""

import math
import os
import shlex
from pathlib import Path
from typing import Any

from markupsafe import Markup

from evalkit.core.errors import InputError
from evalkit.core.project import locate
from evalkit.core.units import show_number
from evalkit.report import Results
from evalkit.report.data import ReportData
from evalkit.report.markup import Shown, paragraph, part, titled
from evalkit.report.sections.candidates import candidates
from evalkit.report.sections.changed_answers import answered_items, change_cards
from evalkit.report.sections.first_screen import first_screen
from evalkit.report.wording import capital, counted, time_name
from evalkit.stages.cost.pricing import pricing_of
from evalkit.stages.cost.pricing.listings import offer_key, resolve_offers
from evalkit.stages.cost.stage import cost_notes, preview
from evalkit.stages.quality.gates import verdicts_of
from evalkit.study import Study, stored_study
from evalkit.study.sets import metric_of
from evalkit.workflows.run_setup import refuse_services

try:
    import ipywidgets as widgets
except ModuleNotFoundError as error:
    raise InputError("Exploring a run needs ipywidgets: pip install 'inference-evalkit[lab]'") from error

PAGE = 10
_LOOK = {"style": {"description_width": "270px"}, "layout": {"width": "450px", "max_width": "98%"}}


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
    places = {key: offer for offer in offers.others if (key := offer_key(study, offer.name))}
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
    """Nothing here loads a model or changes the run folder.

    Every answer is worked out from the folder as it is then, with what the controls show.
    """

    def __init__(self, run_dir: str | os.PathLike[str] = "") -> None:
        self.run = Results(locate(run_dir) if run_dir else newest_run())
        self.study = self.run.study
        refuse_services(self.study, self.run)
        if self.study.variants and not (self.run.has_measured("quantize") or self.run.info.estimated):
            raise InputError(f"{self.run.path} has no measurements yet. Run its study first.")
        self._first_scale = self.study.workload.scale  # which the slider multiplies
        self._slid = False
        self._typed: set[str] = set()
        self.traffic = widgets.FloatLogSlider(
            1, min=-2, max=2, step=0.05, description="Traffic, times today's", continuous_update=False,
            readout_format=".2g", **_LOOK,
        )  # fmt: skip
        self.traffic.observe(self._show, "value")
        self.fields: dict[str, widgets.Text] = {}
        self._given: dict[str, tuple[str, str]] = {}
        self._controls = widgets.Box(layout={"flex_flow": "row wrap"}).add_class("mathjax_ignore")
        self.outcome = widgets.HTML()
        self._follow_folder()

    def _follow_folder(self) -> None:
        """After `decide` or another notebook has changed it. What the user typed here stays."""
        study = self.run.study
        given, before = _fields(study, self.run), self._given
        if not self._slid:
            self._first_scale = study.workload.scale
        self.study, self._given = study, given
        for key, (label, value) in given.items():
            if key not in self.fields or before.get(key, ("",))[0] != label:
                self.fields[key] = widgets.Text(
                    value, description=label, placeholder="none", continuous_update=False, **_LOOK
                )
            else:
                self.fields[key].unobserve(self._show, "value")
                if key not in self._typed:
                    self.fields[key].value = value
            self.fields[key].observe(self._show, "value")
        self.fields = {key: self.fields[key] for key in given}
        self._controls.children = [self.traffic, *self.fields.values()]

    @property
    def overrides(self) -> dict[str, Any]:
        """Where the controls differ from the folder's study, as `evalkit decide --set` takes it."""
        self._follow_folder()
        changes: dict[str, Any] = {
            key: field.value.strip() or None
            for key, field in self.fields.items()
            if field.value.strip() != self._given[key][1]
        }
        scale = show_number(float(f"{self.traffic.value:.2g}") * self._first_scale, 6).replace(",", "")
        if not math.isclose(float(scale), self.study.workload.scale, rel_tol=1e-5):
            changes["workload.scale"] = scale
        return changes

    def _decided(self) -> Markup:
        changes, run = self.overrides, self.run
        settings = [f"{key}={value or 'null'}" for key, value in changes.items()]
        study = stored_study(run, settings)
        verdicts = verdicts_of(study, run)
        decision, compared = preview(study, run, verdicts)
        data = ReportData(study, run, decision, verdicts)
        data.known_records["predicted_against_measured"] = compared
        data.replaced_notes = {"cost": cost_notes(resolve_offers(study, run)), "baseline": []}
        found = part("answer", first_screen(data)._replace(eyebrow="")) + titled(
            "The candidates", candidates(data)
        )
        if not changes:
            return found
        flags = [word for setting in settings for word in ("--set", setting)]
        command = shlex.join(["evalkit", "decide", str(run.path), *flags])
        return found + titled("To keep this, with a new report", part("command", command))

    def _show(self, change: Any = None) -> None:
        if change:
            self._slid |= change["owner"] is self.traffic
            self._typed |= {key for key, field in self.fields.items() if field is change["owner"]}
        self.outcome.value = Shown(paragraph("Working it out…", quiet=True)).html
        try:
            shown = self._decided()
        except InputError as error:
            shown = part("problem", str(error).replace(f"{self.run.path}: ", ""))
        except Exception as error:  # ipywidgets would only log it, under the last answer
            shown = part(
                "problem", f"There is no answer, since evalkit failed. {type(error).__name__}: {error}"
            )
        self.outcome.value = Shown(shown).html

    def what_if(self) -> widgets.Widget:
        """A field takes what a study file does, such as 30/month, 500ms or 5%. Enter applies it."""
        self._show()
        return widgets.VBox([self._controls, self.outcome])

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
