"""cost.csv and decision.json, typed: the one definition by which they are written and read.

An unknown number is NaN, and an unknown text is empty. So is what an older folder lacks.
"""

import json
from collections.abc import Callable, Iterator
from math import isnan, nan
from typing import Annotated, Any, Literal, NamedTuple, Self

import pandas as pd
from pydantic import BeforeValidator, ConfigDict, Field, InstanceOf, PlainSerializer, PlainValidator

from evalkit.core.findings import NOTHING, Finding, as_finding
from evalkit.run.findings import StoredFindings, store_findings
from evalkit.run.folder import Run, _whole
from evalkit.run.manifest import Entry, Json

# Those that a study asks for, and an offer may assume.
GATES = ("quality", "memory", "latency", "availability")
LIKELY_CHEAPEST = "likely cheapest"


class CostRow(NamedTuple):
    """A candidate. The fields are the columns of cost.csv, in their order."""

    candidate: str
    variant: str = ""
    machine: str = ""  # only where it was measured on this very offer
    offer: str = ""
    replicas: float = nan
    utilization: float = nan
    usd_per_month: float = nan
    usd_per_month_low: float = nan
    usd_per_month_high: float = nan
    usd_per_1k_requests: float = nan
    evidence: str = ""  # measured, simulated, declared or estimated
    verdict: str = ""  # pass, fail or inconclusive
    failed_gate: str = ""  # the first that failed, else the first that is unsettled
    reason: Finding = NOTHING
    label: str = ""  # recommended, not compared, likely cheapest, worth measuring or cheaper if confirmed
    cure: Finding = NOTHING
    settings: str = ""  # `--set` words with which it passes
    command: str = ""  # that would measure an estimated one
    quality: str = ""  # each gate's verdict, where it applies
    memory: str = ""
    latency: str = ""
    availability: str = ""
    errors: str = ""
    assumed: str = ""  # the names of gates, set apart by spaces
    hardware_mismatch: Finding = NOTHING
    flags: Finding = NOTHING  # its `parts` are the caveats
    replicas_low: float = nan
    replicas_high: float = nan
    machines: float = nan
    capacity_rps: float = nan
    peak_utilization: float = nan
    capacity_after_failure: float = nan  # as a share of the peak
    billed_hours: float = nan
    job_s: float = nan
    error_rate: float = nan
    success_share: float = nan
    usd_per_mtok: float = nan
    usd_per_1k_requests_at_full: float = nan
    usd_per_mtok_at_full: float = nan
    ttft_ms_p50: float = nan
    ttft_ms_p95: float = nan
    ttft_ms_p99: float = nan
    tpot_ms_p50: float = nan
    tpot_ms_p95: float = nan
    tpot_ms_p99: float = nan
    latency_ms_p50: float = nan
    latency_ms_p95: float = nan
    latency_ms_p99: float = nan
    memory_bytes: float = nan
    offer_memory_bytes: float = nan
    cold_start_s: float = nan
    recovery_s: float = nan
    requests_lost: float = nan
    too_long_share: float = nan
    price_basis: str = ""
    price_source: str = ""
    price_date: str = ""
    saves_usd_per_month: float = nan  # against the winner, were it to pass
    usd_five_years: float = nan
    usd_five_years_low: float = nan
    usd_five_years_high: float = nan
    gpus_per_replica: float = nan

    @property
    def gates(self) -> dict[str, str]:
        """The verdicts of those that apply, and have a column."""
        verdicts = self.quality, self.memory, self.latency, self.availability, self.errors
        return {gate: verdict for gate, verdict in zip((*GATES, "errors"), verdicts, strict=True) if verdict}

    @property
    def failed_gates(self) -> list[str]:
        failed = [gate for gate, verdict in self.gates.items() if verdict == "fail"]
        return list(dict.fromkeys([*failed, self.failed_gate])) if self.verdict == "fail" else []

    @property
    def on_trust(self) -> list[str]:
        """What a pass takes from the study and not from a measurement: assumed gates, and a declared capacity."""
        gates = self.assumed.split()
        unmeasured = not isnan(self.replicas) or not (gates or self.machine)
        return [*gates, "capacity"] if self.evidence == "declared" and unmeasured else gates

    def time_ms(self, metric: str) -> float:
        """By its name in speed.csv, such as latency_ms_p95."""
        return float(self._asdict()[metric])


def _as_written(figure: float) -> float | None:
    """To 15 decimals, and null if it is unknown."""
    return json.loads(pd.Series([figure]).to_json(orient="values", double_precision=15))[0]


Sentence = Annotated[Finding, PlainValidator(as_finding), PlainSerializer(lambda text: str(text) or None)]
Figure = Annotated[
    float, BeforeValidator(lambda figure: nan if figure is None else figure), PlainSerializer(_as_written)
]


class Lead(Entry):
    """A candidate that lacks only evidence."""

    candidate: str
    usd_per_month: Figure
    usd_per_month_low: Figure
    usd_per_month_high: Figure
    saves_usd_per_month: Figure

    @classmethod
    def of(cls, row: CostRow) -> Self:
        return cls(**{name: cell for name, cell in row._asdict().items() if name in cls.model_fields})


class OpenQuestion(Lead):
    failed_gate: str
    reason: Sentence
    cure: Sentence


class WorthMeasuring(Lead):
    command: str


class BreakEven(Entry):
    """A rate at which the winner changes."""

    level: Figure  # times today's traffic
    mean_rps: Figure
    requests_per_month: Figure
    below: str | None
    above: str | None
    sentence: Sentence


class TippingPoint(Entry):
    """The smallest change of one assumption that displaces the winner."""

    assumption: str
    factor: Figure
    winner: str | None
    sentence: Sentence


class Saving(Entry):
    change: str
    winner: str
    usd_per_month: Figure
    saves_usd_per_month: Figure
    sentence: Sentence
    evidence: Literal["simulated"] | None = None  # none for an example


class PricedTraffic(Entry):
    kind: Literal["rate", "log", "bulk"]
    mean_rps: float
    peak_rps: float
    requests_per_month: float
    input_tokens_mean: float | None
    output_tokens_mean: float | None
    shared_prefix_mean: float = 0.0  # of the input tokens
    cached_share: float | None = None  # of them, which a replica's prompt cache serves in the simulation
    scale: float
    sources: dict[str, str] = Field(default_factory=dict)  # where each figure came from
    assumed: list[str] = Field(default_factory=list)  # how a log was made into a month
    log: Json | None = None  # the fields of inputs.traffic.TrafficSummary


class Confirmation(Entry):
    """What serving the winner showed. Without `confirmed`, only other plans were served."""

    confirmed: bool | None = None
    sentence: Sentence = NOTHING
    server: str = ""
    requests: int = 0
    metric: str = ""  # the one that decided
    value_ms: Figure = nan
    rides_out_s: Figure = nan  # at half speed, by simulation


class Deployed(Entry):
    """Machines that Terraform describes."""

    address: str
    instance_type: str | None
    count: int | None
    usd_per_hour: float | None  # of one
    usd_per_month: float | None  # of them all
    note: str = ""
    gpu: str | None = None  # attached, and not a part of its type
    gpus: int = 0

    @property
    def kind(self) -> str | None:
        return (
            f"{self.instance_type} + {self.gpus or '?'} {self.gpu}"
            if self.instance_type and self.gpu
            else self.instance_type
        )


class Decision(Entry):
    """decision.json, with cost.csv as its `rows`."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    rows: list[InstanceOf[CostRow]] = Field(default_factory=list, exclude=True, repr=False)
    status: Literal["recommended", "inconclusive", "none_passes"] = "inconclusive"
    recommended: str | None = None
    reason: Sentence = NOTHING
    confirmed: bool | None = None  # by serving it; none if this very plan was not
    confirmation: Confirmation | None = None
    best_quality: str | None = None  # at the winner's cost
    closest: str | None = None  # if nothing passes
    likely_cheapest: str | None = None  # if, besides, nothing was measured
    deployed: list[Deployed] = Field(default_factory=list)
    closest_measured: str | None = None  # if no measured variant passes
    relax: Sentence = NOTHING
    runner_up: str | None = None
    tie: bool = False
    compared: bool = False  # whether the winner has a price
    warnings: list[Sentence] = Field(default_factory=list)
    to_settle: list[OpenQuestion] = Field(default_factory=list)
    worth_measuring: list[WorthMeasuring] = Field(default_factory=list)
    break_even: list[BreakEven] = Field(default_factory=list)
    sensitivity: list[TippingPoint] | None = None  # none in a what-if, which does not work it out
    savings: list[Saving] = Field(default_factory=list)
    traffic: PricedTraffic | None = None

    def row(self, candidate: str | None) -> CostRow | None:
        return next((row for row in self.rows if row.candidate == candidate), None)

    @property
    def winner(self) -> CostRow | None:
        return self.row(self.recommended)

    @property
    def subject(self) -> CostRow | None:
        """The winner, or else the candidate that came closest."""
        return self.winner or self.row(self.closest)

    @property
    def table(self) -> pd.DataFrame:
        """As cost.csv has it."""
        return cost_table(self.rows)

    @property
    def summary(self) -> Json:
        """As decision.json has it."""
        return self.dump()

    def shareable(self) -> "Decision":
        """Without the user's own texts."""
        return _reworded(self, Finding.shareable)


def cost_table(rows: list[CostRow]) -> pd.DataFrame:
    cells = [[(str(cell) or nan) if isinstance(cell, str) else cell for cell in row] for row in rows]
    return pd.DataFrame(cells, columns=CostRow._fields)


def _reworded(value: Any, change: Callable[[Finding], Finding]) -> Any:
    if isinstance(value, Entry):
        given = {name: _reworded(part, change) for name, part in value if name in value.model_fields_set}
        return value.model_copy(update=given)
    if isinstance(value, CostRow | list):
        parts = [_reworded(part, change) for part in value]
        return CostRow(*parts) if isinstance(value, CostRow) else parts
    return change(value) if isinstance(value, Finding) else value


def _findings(value: object) -> Iterator[Finding]:
    if isinstance(value, Finding):
        yield value
    elif isinstance(value, Entry | tuple | list):  # an entry gives pairs of a name and a value
        for part in value:
            yield from _findings(part)


def store_decision(run: Run, decision: Decision) -> None:
    store_findings(run, "decision", _findings(decision))
    before = run.contents("cost.csv", "decision.json")
    run.write_table("cost", decision.table)
    run.write_decision(decision.summary)
    if run.contents("cost.csv", "decision.json") != before:
        run.withdraw_report()


def _row(cells: dict[str, Any]) -> CostRow:
    def typed(column: str) -> Any:
        unknown, cell = CostRow._field_defaults.get(column, ""), cells[column]
        return as_finding(str(cell)) if unknown is NOTHING else type(unknown)(cell)

    return CostRow(**{name: typed(name) for name in CostRow._fields if pd.notna(cells.get(name))})


def stored_decision(run: Run) -> Decision | None:
    """None until the cost stage has run."""
    if not (summary := run.decision):
        return None
    with _whole(run.path / "decision.json"):
        decision = Decision.model_validate(summary)
    with _whole(run.path / "cost.csv"):
        rows = [_row(cells) for cells in run.table("cost").to_dict("records")]
    return _reworded(decision.model_copy(update={"rows": rows}), StoredFindings(run).of)
