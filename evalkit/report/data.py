"""A run folder, read once, in the terms that the report's sections share."""

import re
import shlex
from functools import cached_property
from itertools import pairwise
from typing import Any

import pandas as pd

from evalkit.report.wording import (
    Rounded,
    known,
    price,
    text_of,
)
from evalkit.run import Note, Run
from evalkit.run.decision import Decision
from evalkit.study import Study
from evalkit.study.sets import EVALUATE_PREFIX

LEFT_OUT = "(left out)"
_HOLDS_TEXT = re.compile(r"\b(template|system|stop|labels|columns|extra_body)\b")
_QUOTED = re.compile(r"(?<!\w)'.*?'(?!\w)", re.S)


def variant_entry(manifest: dict[str, Any], variant: str, machine: str) -> dict[str, Any]:
    """Its build and hash. In a merged run, each machine has its own."""
    origin = manifest.get("merged", {}).get(machine, manifest)
    return dict((origin.get("variants") or {}).get(variant, {}))


def on_trust(candidate: Any) -> list[str]:
    """What its pass takes from the study and not from a measurement: assumed gates, and a declared capacity."""
    gates = text_of(candidate.assumed).split()
    unmeasured = known(candidate.replicas) or not (gates or known(candidate.machine))
    return [*gates, "capacity"] if candidate.evidence == "declared" and unmeasured else gates


def passes_on_trust(candidate: Any) -> bool:
    return bool(candidate.verdict == "pass" and on_trust(candidate))


def is_exact(candidate: Any) -> bool:
    """A bill by the token follows lengths that vary, and an estimate is only that."""
    return bool(candidate.price_basis != "by the token" and candidate.evidence != "estimated")


def price_of(candidate: Any) -> Rounded:
    """For a month."""
    ends = candidate.usd_per_month, candidate.usd_per_month_low, candidate.usd_per_month_high
    return price(*ends, is_exact(candidate))


class ReportData:
    """`decision` and `verdicts` stand in for the folder's own, for a study that was changed in memory."""

    def __init__(
        self, study: Study, run: Run, decision: Decision | None = None, verdicts: pd.DataFrame | None = None
    ) -> None:
        self.study, self.run, self.manifest = study, run, run.manifest
        self._records: dict[str, pd.DataFrame] = {}
        variants, quality = run.table("variants"), run.table("quality")
        # A server's or a metric's error may quote what it was sent.
        quoting = variants[variants.reindex(columns=["failed_in"])["failed_in"] != "quantize"]
        failures = quoting.loc[quoting["status"] == "failed", "error"].dropna()
        modules = quality[quality["metric"].str.startswith(EVALUATE_PREFIX) & quality["value"].isna()]
        errors = [*failures, *filter(known, modules.get("note", ()))]
        self._secrets = [] if study.report.texts else [str(error).rstrip(".") for error in errors]
        self.variants = self._table(variants)
        self.quality, self.speed = self._table(quality), self._table(run.table("speed"))
        self.gates = self._table(run.table("gates") if verdicts is None else verdicts)
        self.cost = self._table(decision.table if decision else run.table("cost"))
        self.decision: dict[str, Any] = self._shareable(decision.summary if decision else run.decision)

    def _table(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.map(self._shareable) if self._secrets else table

    def _shareable(self, content: Any) -> Any:
        if isinstance(content, dict):
            return {key: self._shareable(value) for key, value in content.items()}
        if isinstance(content, list):
            return [self._shareable(value) for value in content]
        for secret in self._secrets if isinstance(content, str) else ():
            content = content.replace(secret, f"an error {LEFT_OUT}")
        return content

    def unquoted(self, text: str) -> str:
        """A remark on the user's data, without the column names or labels that it quotes if those are private."""
        return text if self.study.report.texts else _QUOTED.sub(LEFT_OUT, self._shareable(text))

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
        found = (note for stage in stages or (None,) for note in self.run.notes(stage))
        return [note._replace(text=self.unquoted(note.text)) for note in found]

    def records(self, name: str) -> pd.DataFrame:
        if name not in self._records:
            self._records[name] = self.run.records(name)
        return self._records[name]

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
        alone = set(self.cost["variant"].fillna(self.cost["offer"])) if len(self.cost) else set()
        names = [
            *(variant.name for variant in self.study.variants),
            *(name for name in offers if name in alone),
        ]
        return {name: index for index, name in enumerate(dict.fromkeys(names))}

    def hue(self, variant: str) -> int:
        """A variant's place in the palette, the same in every chart. Offers without one come after."""
        return self._hues.get(variant, len(self._hues))

    def hue_of(self, candidate: Any) -> int:
        return self.hue(candidate.variant if known(candidate.variant) else candidate.offer)

    @cached_property
    def _candidates(self) -> dict[Any, Any]:
        return {row.candidate: row for row in self.cost.itertuples()}

    def candidate(self, name: str | None) -> Any:
        """A row of cost.csv, or None."""
        return self._candidates.get(name)

    def verdicts(self, variant: str, machine: str) -> pd.DataFrame:
        """Its rows of gates.csv: those of every machine, for an offer that was not run on."""
        rows = self.gates[self.gates["variant"] == variant]
        return rows[rows["machine"] == machine] if known(machine) else rows

    def trusted_at(self, level: Any) -> list[str]:
        """`on_trust` for a row of records/break_even. An older folder has only today's assumed gates."""
        today = self.candidate(level.candidate)
        return on_trust(today._replace(assumed=getattr(level, "assumed", today.assumed)))

    @property
    def winner(self) -> Any:
        return self.candidate(self.decision.get("recommended"))

    @property
    def subject(self) -> Any:
        """The candidate that the report is about: the winner, or else the one that came closest."""
        return self.winner or self.candidate(self.decision.get("closest"))

    @property
    def bulk(self) -> bool:
        return self.study.workload.bulk is not None

    @cached_property
    def generates(self) -> bool:
        tasks = set(self.variants.reindex(columns=["task"])["task"].dropna())
        return "generate" in tasks or not tasks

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


def monthly(candidate: Any) -> str:
    shown = price_of(candidate)
    return (
        f"{shown.value} a month{shown.range and f' ({shown.range})'}"
        if known(candidate.usd_per_month)
        else "no price"
    )
