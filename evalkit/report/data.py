"""A run folder, read once, in the terms that the report's sections share."""

import re
import shlex
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, TypeVar

import pandas as pd

from evalkit.core.findings import LEFT_OUT, Finding
from evalkit.models.kinds import ModelKind, model_kind
from evalkit.report.wording import Rounded, known, price, rate
from evalkit.run import Note, Run
from evalkit.run.decision import CostRow, Decision, stored_decision
from evalkit.run.findings import StoredFindings
from evalkit.stages.cost.pricing import hosted_basis
from evalkit.study import Study

_HOLDS_TEXT = re.compile(r"\b(template|system|stop|labels|columns|extra_body)\b")  # keys of a study
_Row = TypeVar("_Row", bound=NamedTuple)


def typed_rows(kind: type[_Row], table: pd.DataFrame) -> list[_Row]:
    """The columns that `kind` names. Its defaults stand for empty cells, and for columns that a folder lacks."""
    cells = table.reindex(columns=kind._fields).astype(object).fillna(kind._field_defaults)
    return list(map(kind._make, cells.itertuples(index=False)))


def passes_on_trust(candidate: CostRow) -> bool:
    return candidate.verdict == "pass" and bool(candidate.on_trust)


def is_hosted(candidate: CostRow) -> bool:
    return hosted_basis(candidate.price_basis)


def is_exact(candidate: CostRow) -> bool:
    """A hosted API's bill follows lengths that vary, and an estimate is only that."""
    return not is_hosted(candidate) and candidate.evidence != "estimated"


def price_of(candidate: CostRow) -> Rounded:
    """For a month."""
    ends = candidate.usd_per_month, candidate.usd_per_month_low, candidate.usd_per_month_high
    return price(*ends, is_exact(candidate))


def monthly(candidate: CostRow) -> str:
    shown = price_of(candidate)
    text = f"{shown.value} a month{shown.range and f' ({shown.range})'}"
    return text if known(candidate.usd_per_month) else "no price"


class ReportData:
    """`decision` and `verdicts` stand in for the folder's own, for a study that was changed in memory."""

    def __init__(
        self, study: Study, run: Run, decision: Decision | None = None, verdicts: pd.DataFrame | None = None
    ) -> None:
        self.study, self.run, self.info = study, run, run.info
        self._findings = StoredFindings(run)
        self.replaced_notes: dict[str, list[Note]] = {}  # by stage, for such a study
        self.known_records: dict[str, pd.DataFrame] = {}
        self.variants, self.quality, self.speed = map(run.table, ("variants", "quality", "speed"))
        self.gates = run.table("gates") if verdicts is None else verdicts
        decision = decision or stored_decision(run) or Decision()
        self.decision = decision if study.report.texts else decision.shareable()
        self.candidates, self.winner = self.decision.rows, self.decision.winner
        self.subject = self.decision.subject  # what the report is about
        self._by_name = {row.candidate: row for row in self.candidates}

    def worded(self, text: object, on_data: bool = True) -> Finding:
        """A note or a cell, without the user's own texts if those are private."""
        found = self._findings.of(text, on_data)
        return found if self.study.report.texts else found.shareable()

    def command(self, command: str) -> str:
        """Without the settings that hold a template, a system prompt or labels, if those are private."""
        if self.study.report.texts:
            return command
        words = shlex.split(command)
        kept = [
            f"{word.partition('=')[0]}={LEFT_OUT}" if before == "--set" and _HOLDS_TEXT.search(word) else word
            for before, word in pairwise(["", *words])
        ]
        return command if kept == words else shlex.join(kept)

    def notes(self, *stages: str) -> list[Note]:
        replaced = self.replaced_notes
        found = (
            note
            for stage in stages or self.info.notes | replaced
            for note in (replaced[stage] if stage in replaced else self.run.notes(stage))
        )
        return [note._replace(text=self.worded(note.text)) for note in found]

    def records(self, name: str) -> pd.DataFrame:
        if name not in self.known_records:
            self.known_records[name] = self.run.records(name)
        return self.known_records[name]

    @cached_property
    def several_machines(self) -> bool:
        return bool(self.variants["machine"].nunique() > 1)

    def label(self, variant: str, machine: str) -> str:
        return f"{variant}@{machine}" if self.several_machines else variant

    def labelled(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Rows that have a variant and a machine, with a `label`, in the study's order."""
        labels = [self.label(*key) for key in zip(rows["variant"], rows["machine"], strict=True)]
        return rows.assign(label=labels).sort_values(
            "variant", key=lambda names: names.map(self.hue), kind="stable"
        )

    def timed(self, scenario: str, metric: str) -> pd.DataFrame:
        rows = self.speed[(self.speed["scenario"] == scenario) & (self.speed["metric"] == metric)]
        return self.labelled(rows.dropna(subset="value"))

    @cached_property
    def _hues(self) -> dict[str, int]:
        offers = (offer.variant or offer.name for offer in self.study.offers)
        alone = {each.variant or each.offer for each in self.candidates}
        names = [
            *(variant.name for variant in self.study.variants),
            *(name for name in offers if name in alone),
            *(each.variant or each.offer for each in self.candidates),
        ]
        return {name: index for index, name in enumerate(dict.fromkeys(names))}

    def hue(self, variant: str) -> int:
        """A variant's place in the palette, the same in every chart. Offers without one come after."""
        return self._hues.get(variant, len(self._hues))

    def hue_of(self, candidate: CostRow) -> int:
        return self.hue(candidate.variant or candidate.offer)

    def candidate(self, name: str) -> CostRow:
        return self._by_name[name]

    def verdicts(self, variant: str, machine: str) -> pd.DataFrame:
        """Its rows of gates.csv: those of every machine, for an offer that was not run on."""
        rows = self.gates[self.gates["variant"] == variant]
        return rows[rows["machine"] == machine] if machine else rows

    @property
    def bulk(self) -> bool:
        return self.study.workload.bulk is not None

    @cached_property
    def _kinds(self) -> set[ModelKind]:
        if self.info.estimated:
            return {model_kind(model.shape["task"]) for model in self.info.models.values()}
        return set(map(model_kind, self.variants.reindex(columns=["task"])["task"].dropna()))

    @property
    def generates(self) -> bool:
        return not self._kinds or any(kind.decodes for kind in self._kinds)

    @property
    def counts_tokens(self) -> bool:
        return self.study.workload.lengths != "none"

    @property
    def noun(self) -> str:
        """What one request is: an image, a row, or just a request."""
        return min({kind.unit for kind in self._kinds} - {"token", "request"}, default="request")

    def rate(self, rps: float) -> str:
        return rate(rps).replace("request", self.noun)

    @cached_property
    def targets_ms(self) -> dict[str, float]:
        """By metric, the one on whole requests first. A model that writes nothing has no first token."""
        targets: dict[str, float] = {}
        for (measure, percentile), target in sorted(self.study.slo.targets_ms.items()):
            if self.generates or measure != "tpot_ms":
                metric = f"{measure if self.generates else 'latency_ms'}_p{percentile}"
                targets[metric] = min(target, targets.get(metric, target))
        return dict(
            sorted(
                targets.items(), key=lambda entry: ("tpot" in entry[0], "ttft" in entry[0], "p50" in entry[0])
            )
        )

    @property
    def time_metric(self) -> str:
        """The one that stands for speed where there is room for only one."""
        return next(iter(self.targets_ms), "latency_ms_p95")
