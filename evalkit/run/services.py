"""decision.json and services.csv, for a study of several services."""

from math import nan
from typing import Literal

import pandas as pd
from pydantic import Field

from evalkit.core.findings import NOTHING
from evalkit.run.decision import Deployed, Figure, Sentence
from evalkit.run.folder import Run, _whole
from evalkit.run.manifest import Entry

FOLDER = "services"


class ServiceRow(Entry):
    service: str
    candidate: str | None = None
    replicas: Figure = nan
    usd_per_month: Figure = nan  # 0 on another's machines
    machines: Figure = nan  # that it pays for
    shares_with: str | None = None  # the service whose machines it runs on
    calls: Figure = nan  # for each user request; unknown outside the chain
    latency_ms_p50: Figure = nan  # of one call, at the peak
    latency_ms_p95: Figure = nan
    evidence: str | None = None
    verdict: str = "fail"  # on its own gates
    note: Sentence = NOTHING


class Budget(Entry):
    status: Literal["recommended", "inconclusive", "none_passes"]
    recommended: str | None
    reason: Sentence
    usd_per_month: Figure
    usd_per_month_low: Figure
    usd_per_month_high: Figure
    usd_per_month_apart: Figure = nan  # with no machine shared
    latency_ms: dict[str, Figure] = Field(default_factory=dict)  # end to end, by its name in speed.csv
    on_trust: bool = False
    confirmed: None = None
    services: list[ServiceRow]
    warnings: list[Sentence]
    deployed: list[Deployed] = Field(default_factory=list)


def service_run(run: Run, name: str) -> Run:
    return Run(run.path / FOLDER / name)


def store_budget(run: Run, budget: Budget) -> None:
    run.write_table("services", pd.DataFrame([row.model_dump(mode="json") for row in budget.services]))
    run.write_decision(budget.model_dump(mode="json"))


def stored_budget(run: Run) -> Budget | None:
    with _whole(run.path / "decision.json"):
        return Budget.model_validate(run.decision) if run.decision else None
