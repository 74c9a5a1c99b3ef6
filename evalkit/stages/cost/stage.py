"""The steps that read and write the run folder."""

from dataclasses import asdict, replace
from typing import Any

import pandas as pd

from evalkit.core.progress import progress
from evalkit.inputs.demand import stored_demand
from evalkit.run import Note, Run
from evalkit.stages.cost.capacity.builds import MeasuredBuild, generates, read_builds
from evalkit.stages.cost.capacity.engines import ContextLimit
from evalkit.stages.cost.capacity.traffic import Traffic, build_traffic
from evalkit.stages.cost.decision import evidence, sensitivity
from evalkit.stages.cost.decision.candidates import Candidate
from evalkit.stages.cost.decision.outcomes import Outcome, assess
from evalkit.stages.cost.decision.pairing import measuring_command, pair_up
from evalkit.stages.cost.decision.summary import Decision, decide, plain
from evalkit.stages.cost.pricing.listings import resolve_offers
from evalkit.study import Study

_DOUBTFUL_ERROR = 0.25  # a simulation this much faster than a real run is worth a warning


def check_offers(study: Study, run: Run | None = None) -> None:
    """Raise InputError for a bad catalog id, price list, llama-bench file or variant name.

    With a `run`, files that are gone may be replaced by what that run took from them.
    """
    resolve_offers(study, run)


def read_traffic(study: Study, run: Run, builds: list[MeasuredBuild]) -> Traffic:
    demand = stored_demand(study, run, generates(builds))
    return build_traffic(demand, {build.variant.name: build.demand(demand) for build in reversed(builds)})


def list_candidates(study: Study, run: Run, builds: list[MeasuredBuild], traffic: Traffic) -> list[Candidate]:
    manifest = run.manifest
    return [
        replace(each, command=measuring_command(study, each.offer, manifest))
        if each.evidence == "estimated"
        else each
        for each in pair_up(study, resolve_offers(study, run), builds, traffic)
    ]


def assess_run(
    study: Study, run: Run, builds: list[MeasuredBuild], verdicts: pd.DataFrame | None = None
) -> list[Outcome]:
    """`verdicts` replaces gates.csv, for changed margins."""
    traffic = read_traffic(study, run, builds)
    candidates = list_candidates(study, run, builds, traffic)
    return assess(study, candidates, traffic, run.table("gates") if verdicts is None else verdicts)


def what_if(study: Study, run: Run, verdicts: pd.DataFrame | None = None) -> Decision:
    """The decision for a changed study, in memory."""
    return decide(assess_run(study, run, read_builds(study, run), verdicts), run.table("quality"))


def traffic_summary(traffic: Traffic) -> dict[str, Any]:
    sizes, log = traffic.lengths.served(ContextLimit()), traffic.demand.arrivals.log
    return {
        "kind": "bulk" if traffic.bulk else "log" if log else "rate",
        "mean_rps": traffic.mean_rps,
        "peak_rps": traffic.peak_rps,
        "requests_per_month": traffic.requests_per_month,
        "input_tokens_mean": sizes.input_tokens,
        "output_tokens_mean": sizes.output_tokens,
        "scale": traffic.scale,
        "sources": traffic.demand.sources,
        "assumed": [log.assumed] if log else [],
        "log": asdict(log) if log else None,
    }


def _doubts(compared: pd.DataFrame, winner: pd.DataFrame) -> list[str]:
    """A warning if the winner's real load test was slower than its simulation, beyond the test's interval."""
    own = (
        compared.merge(winner[["candidate", "variant", "machine"]].astype(str)) if len(compared) else compared
    )
    off = own[(own["error"] < -_DOUBTFUL_ERROR) & (own["predicted"] < own["low"])]
    return [
        f"{row.candidate}: at the {row.scenario} load, the simulation was {-row.error:.0%} quicker "
        "than the real test. It may need more replicas."
        for row in off.sort_values("error").head(1).itertuples()
    ]


def save(study: Study, run: Run, builds: list[MeasuredBuild], outcomes: list[Outcome]) -> Decision:
    """Work out all that the report shows, and write it. docs/cost.md lists the files."""
    traffic = outcomes[0].workload
    table, summary = decide(outcomes, run.table("quality"))
    subject = next(
        each for each in outcomes if each.candidate.name == (summary["recommended"] or summary["closest"])
    )
    with progress("Other traffic levels and assumptions") as report:
        curves, changes = sensitivity.break_even(outcomes)
        report(0.6)
        five_years, tipping_points = sensitivity.five_years(outcomes), sensitivity.sensitivity(outcomes)
        report(0.9)
        records = {
            "break_even": curves,
            "five_years": five_years,
            "predicted_against_measured": evidence.predicted_against_measured(builds),
            "latency_against_load": evidence.latency_against_load(builds, traffic),
            "memory_fit": evidence.memory_fit([outcome.candidate for outcome in outcomes]),
        }
        summary |= {
            "break_even": plain(changes),
            "sensitivity": plain(tipping_points),
            "savings": plain(sensitivity.savings(outcomes)),
            "traffic": traffic_summary(subject.traffic),
        }
    winner = table[table["label"] == "recommended"]
    summary["warnings"][:0] = _doubts(records["predicted_against_measured"], winner)
    totals = five_years[five_years["year"] == sensitivity.YEARS].set_index("candidate")
    for end in ("", "_low", "_high"):
        table[f"usd_five_years{end}"] = table["candidate"].map(totals[f"usd{end}"])

    offers = resolve_offers(study, run)
    run.update_manifest(listings=offers.taken)
    run.set_notes("cost", (Note(text, warning=True) for text in offers.notes))
    for name, rows in records.items():
        run.write_records(name, rows)
    run.write_table("cost", table)
    run.write_decision(summary)
    return Decision(table, summary)


def run_stage(study: Study, run: Run) -> Decision:
    builds = read_builds(study, run)
    return save(study, run, builds, assess_run(study, run, builds))
