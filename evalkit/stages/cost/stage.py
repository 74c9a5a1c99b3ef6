"""The steps that read and write the run folder."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd

from evalkit.core.errors import InputError
from evalkit.core.findings import Finding, headed
from evalkit.core.progress import announce, progress
from evalkit.inputs.demand import stored_demand
from evalkit.run import Note, Run
from evalkit.run.decision import CostRow, Decision, store_decision
from evalkit.run.findings import StoredFindings
from evalkit.stages.cost.capacity.builds import MeasuredBuild, generates, read_builds
from evalkit.stages.cost.capacity.traffic import Traffic, build_traffic
from evalkit.stages.cost.decision import diagnostics, gates, prompt_cache, sensitivity
from evalkit.stages.cost.decision.candidates import Candidate
from evalkit.stages.cost.decision.commands import measuring_command
from evalkit.stages.cost.decision.layouts import candidates_of
from evalkit.stages.cost.decision.outcomes import Outcome, passing
from evalkit.stages.cost.decision.recommendation import decide
from evalkit.stages.cost.pricing.listings import Offers, resolve_offers
from evalkit.stages.cost.wording.caveats import simulation_too_quick
from evalkit.stages.steps import DecidingStage, step
from evalkit.study import Study

_DOUBTFUL_ERROR = 0.25  # a simulation this much faster than a real run is worth a warning
_WAKING_MS = 2.0  # an idle core may take this long to wake, which no further replica would cure
_MANY_CANDIDATES = 20  # with more, the tables that follow the decision keep a person waiting
_RECORDS = ("break_even", "five_years", "predicted_against_measured", "latency_against_load", "memory_fit")
_FURTHER_KEYS = ("break_even", "sensitivity", "savings")  # of decision.json, which come with those tables


def check_offers(study: Study, run: Run | None = None) -> None:
    """Raise InputError for a bad catalog id, price list, llama-bench file or variant name.

    With a `run`, files that are gone may be replaced by what that run took from them.
    """
    resolve_offers(study, run)


def cost_notes(offers: Offers) -> list[Note]:
    return [Note(text, warning=True) for text in offers.notes]


def read_traffic(study: Study, run: Run, builds: list[MeasuredBuild]) -> Traffic:
    demand = stored_demand(study, run, generates(builds))
    return build_traffic(demand, {build.variant.name: build.demand(demand) for build in reversed(builds)})


def list_candidates(study: Study, run: Run, builds: list[MeasuredBuild], traffic: Traffic) -> list[Candidate]:
    manifest = run.info
    return [
        replace(each, command=measuring_command(study, each, traffic, manifest))
        if each.evidence == "estimated"
        else each
        for each in candidates_of(study, resolve_offers(study, run), builds, traffic)
    ]


def _assess(study: Study, run: Run, builds: list[MeasuredBuild], verdicts: pd.DataFrame) -> list[Outcome]:
    traffic, verdicts = read_traffic(study, run, builds), gates.with_findings(verdicts, StoredFindings(run))
    return [
        Outcome(study, each, traffic, verdicts, gates.quality(study, each, verdicts))
        for each in list_candidates(study, run, builds, traffic)
    ]


def sized(study: Study, run: Run, builds: list[MeasuredBuild]) -> list[Outcome]:
    """Their fleets and bills, with quality left aside."""
    traffic, names = read_traffic(study, run, builds), {build.variant.name for build in builds}
    study = study.model_copy(update={"variants": [each for each in study.variants if each.name in names]})
    candidates = candidates_of(study, resolve_offers(study, run), builds, traffic)
    return [
        Outcome(study, each, traffic, pd.DataFrame(), None)
        for each in candidates
        if each.build and each.build.machine and not each.offer.autoscale
    ]


def outcomes_of(study: Study, run: Run) -> list[Outcome]:
    return _assess(study, run, read_builds(study, run), run.table("gates"))


def current_winner(study: Study, run: Run) -> Outcome | None:
    return next(iter(passing(outcomes_of(study, run))), None)


def what_if(study: Study, run: Run, verdicts: pd.DataFrame | None = None) -> Decision:
    """The decision for a changed study, in memory. `verdicts` replaces gates.csv, for changed margins."""
    verdicts = run.table("gates") if verdicts is None else verdicts
    outcomes, compared = _weighed(study, run, verdicts)
    return _decided(outcomes, run, compared)


def preview(study: Study, run: Run, verdicts: pd.DataFrame) -> tuple[Decision, pd.DataFrame]:
    """`what_if`, with all else that the report's first screen rests on: the tipping points, and the load tests."""
    outcomes, compared = _weighed(study, run, verdicts)
    further = {"sensitivity": sensitivity.tipping_points(outcomes)}
    return _decided(outcomes, run, compared).model_copy(update=further), compared


def _weighed(study: Study, run: Run, verdicts: pd.DataFrame) -> tuple[list[Outcome], pd.DataFrame]:
    builds = read_builds(study, run)
    return _assess(study, run, builds, verdicts), diagnostics.predicted_against_measured(builds)


def _decided(outcomes: list[Outcome], run: Run, compared: pd.DataFrame) -> Decision:
    decision = decide(outcomes, run.table("quality"))
    doubts = [] if decision.confirmed else _doubts(compared, decision.winner)
    study = outcomes[0].study
    deployed = (
        {"deployed": resolve_offers(study, run).deployed} if any(o.terraform for o in study.offers) else {}
    )
    return decision.model_copy(update={"warnings": [*doubts, *decision.warnings], **deployed})


def _doubts(compared: pd.DataFrame, winner: CostRow | None) -> list[Finding]:
    """A warning if the winner's real load test was slower than its simulation, beyond the test's interval."""
    if not winner:
        return []
    own = compared[(compared["variant"] == winner.variant) & (compared["machine"] == winner.machine)]
    off = own[(own["error"] < -_DOUBTFUL_ERROR) & (own["predicted"] + _WAKING_MS < own["low"])]
    worst = off.sort_values("error").head(1).itertuples()
    return [headed(winner.candidate, simulation_too_quick(row.scenario, row.error)) for row in worst]


def _with_five_years(rows: list[CostRow], spending: pd.DataFrame) -> list[CostRow]:
    totals = {each.candidate: each for each in spending[spending["year"] == sensitivity.YEARS].itertuples()}
    return [
        row._replace(usd_five_years=own.usd, usd_five_years_low=own.usd_low, usd_five_years_high=own.usd_high)
        for row in rows
        for own in [totals[row.candidate]]
    ]


def _verdict(summary: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in summary.items() if key not in _FURTHER_KEYS}


def is_finished(run: Run) -> bool:
    """Whether the folder has a decision, and the tables that follow it."""
    return bool(run.decision) and run.decision.get("sensitivity", ()) is not None


class Costing(DecidingStage):
    """The stage, as steps that a notebook takes. Only `decide` writes; the others show what it rests on."""

    def __init__(self, study: Study, run: Run) -> None:
        super().__init__(study, run)
        self._builds = read_builds(study, run)
        self._outcomes = _assess(study, run, self._builds, run.table("gates"))
        if not self._outcomes:
            raise InputError("offers: there is none to price. Give one, such as aws/g6.xlarge.")

    @cached_property
    def _compared(self) -> pd.DataFrame:
        return diagnostics.predicted_against_measured(self._builds)

    @cached_property
    def _decision(self) -> Decision:
        return _decided(self._outcomes, self.run, self._compared)

    @step
    def traffic(self) -> pd.DataFrame:
        traffic = self._outcomes[0].workload
        figures = traffic.mean_rps, traffic.peak_rps, traffic.requests_per_month
        return pd.DataFrame([figures], columns=["mean_rps", "peak_rps", "requests_per_month"])

    @step
    def predicted_against_measured(self) -> pd.DataFrame:
        return self._compared.copy()

    @step
    def memory_fit(self) -> pd.DataFrame:
        return diagnostics.memory_fit([outcome.candidate for outcome in self._outcomes])

    @step
    def price(self) -> pd.DataFrame:
        """Each candidate's replicas, cost and verdict."""
        shown = ["candidate", "replicas", "utilization", "usd_per_month", "usd_per_1k_requests", "evidence"]
        return self._decision.table[[*shown, "verdict", "assumed", "reason"]]

    @step
    def decide(self) -> str:
        """Write cost.csv and decision.json, and return the decision in a sentence."""
        return str(self.save().reason)

    @step
    def save(self) -> Decision:
        """Work out all that the report shows, and write it. docs/cost.md lists the files."""
        run, outcomes, decision = self.run, self._outcomes, self._decision
        self._store_first(decision)
        if len(outcomes) > _MANY_CANDIDATES:
            announce(str(decision.reason))
        with progress("Other traffic levels and assumptions") as report:
            curves, changes = sensitivity.break_even(outcomes)
            report(0.6)
            spending, tipping_points = sensitivity.five_years(outcomes), sensitivity.tipping_points(outcomes)
            report(0.9)
            records = {
                "break_even": curves,
                "five_years": spending,
                "predicted_against_measured": self._compared,
                "latency_against_load": diagnostics.latency_against_load(self._builds, outcomes[0].workload),
                "memory_fit": self.memory_fit(),
            }
            further = {
                "rows": _with_five_years(decision.rows, spending),
                "break_even": changes,
                "sensitivity": tipping_points,
                "savings": [*prompt_cache.savings(outcomes), *sensitivity.savings(outcomes)],
            }
        decision = decision.model_copy(update=further)
        self.require_unchanged()
        for name, rows in records.items():
            run.write_records(name, rows)
        if len(
            estimates := diagnostics.estimates([each.candidate for each in outcomes], outcomes[0].workload)
        ):
            run.write_table("estimates", estimates)
        else:
            (run.path / "estimates.csv").unlink(missing_ok=True)
        store_decision(run, decision)
        return decision

    def _store_first(self, decision: Decision) -> None:
        """Before the slower tables. Where the folder has this decision already, its report stays too."""
        run = self.run
        if _verdict(run.decision) != _verdict(decision.summary):
            self.kept = "The earlier decision is withdrawn"
            run.withdraw_answer()
            for name in _RECORDS:
                (run.path / "records" / f"{name}.parquet").unlink(missing_ok=True)
        offers = resolve_offers(self.study, run)
        run.update_manifest(listings=offers.taken)
        run.set_notes("cost", cost_notes(offers))
        if not run.decision:
            store_decision(run, decision.model_copy(update={"sensitivity": None}))
        self.kept = "The decision is kept"


def run_stage(study: Study, run: Run) -> Decision:
    return Costing(study, run).save()
