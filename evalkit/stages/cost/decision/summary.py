"""decision.json: the winner, how sure that is, and what to do next."""

import json
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from evalkit.core.units import show_duration, show_usd
from evalkit.stages.cost.decision.flags import flags
from evalkit.stages.cost.decision.outcomes import Outcome, passing
from evalkit.stages.cost.decision.table import cost_table
from evalkit.stages.cost.pricing.billing import job_s
from evalkit.study.sets import LOWER_IS_BETTER

_DAY_S = 86400


class Decision(NamedTuple):
    table: pd.DataFrame  # cost.csv
    summary: dict[str, Any]  # decision.json


def plain(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Rows for JSON, where what is unknown is null."""
    return list(json.loads(table.to_json(orient="records", double_precision=15)))


def _cost(outcome: Outcome) -> str:
    value, low, high = outcome.usd_range
    ends = (
        f" ({show_usd(low)} to {show_usd(high)})"
        if np.isfinite(high) and show_usd(low) != show_usd(high)
        else ""
    )
    about = "" if outcome.exact else "about "
    return f"{about}{show_usd(value)} a month{ends}"


def _recommendation(winner: Outcome) -> str:
    name, count = winner.candidate.name, winner.replicas
    fleet = f"{count:,} replica{'s' if count > 1 else ''}" if winner.fleet else ""
    unmeasured = [
        *winner.assumed,
        *["capacity"] * (winner.fleet is not None and winner.candidate.evidence == "declared"),
    ]
    passes = f"passes on trust ({' and '.join(unmeasured)} not measured)" if unmeasured else "passes"
    if np.isnan(winner.usd):
        fewest = f" with the fewest replicas, {count:,}" if fleet else ""
        return f"{name} {passes}{fewest}. It has no price, so its cost was not compared."
    sentence = f"{name} is the cheapest that {passes}: {fleet and f'{fleet} for '}{_cost(winner)}."
    if winner.fleet and winner.traffic.bulk:
        sentence += f" A job takes {show_duration(job_s(winner.candidate, winner.traffic, winner.fleet))}."
    return sentence


def _best_quality(equals: list[Outcome], quality: pd.DataFrame) -> str | None:
    """By the first gate's metric. The reference has no distance from itself, so there it is the best."""
    study = equals[0].study
    if not study.gates:
        return None
    gate = study.gates[0]
    rows = quality[(quality["set"] == gate.set) & (quality["metric"] == gate.metric)].dropna(subset="value")
    losses = rows.set_index(["variant", "machine"])["value"] * (1 if gate.metric in LOWER_IS_BETTER else -1)
    known = {}
    for outcome in equals:
        if build := outcome.candidate.build:
            unscored = -np.inf if build.variant.name == study.reference else np.inf
            known[outcome.candidate.name] = losses.get((build.variant.name, build.machine), unscored)
    return min((name for name in known if known[name] < np.inf), key=known.__getitem__, default=None)


def _closest(outcomes: list[Outcome]) -> Outcome:
    def distance(outcome: Outcome) -> tuple[Any, ...]:
        failures = [check.miss for check in outcome.checks.values() if check.verdict == "fail"]
        unsettled = sum(check.verdict == "inconclusive" for check in outcome.checks.values())
        return (
            outcome.gate == "self_hosted_only",
            not outcome.measured,
            len(failures),
            max(failures, default=0),
            unsettled,
            outcome.rank,
        )

    return min(outcomes, key=distance)


def _warnings(subject: Outcome, ranked: list[Outcome], outcomes: list[Outcome], tie: bool) -> list[str]:
    """Those on the winner come first, then those on the workload, and those on other candidates last."""
    found = [f"{subject.candidate.name}: {flag}" for flag in flags(subject)] if ranked else []
    demand = subject.traffic.demand
    found += demand.warnings
    if (log := demand.arrivals.log) and log.duration_s < 0.95 * _DAY_S:
        found.append(log.assumed)
    if ranked:
        winner = ranked[0]
        if tie and ranked[1].rank[1] != winner.rank[1]:
            found.append(
                f"{winner.candidate.name} at {_cost(winner)} and {ranked[1].candidate.name} at "
                f"{_cost(ranked[1])} cannot be told apart."
            )
        if unpriced := [
            each.candidate.name for each in ranked[1:] if np.isnan(each.usd) and np.isfinite(winner.usd)
        ]:
            found.append(f"Not compared, for want of a price: {', '.join(unpriced)}.")
    measured = (each.candidate for each in outcomes if each.candidate.measured_here)
    broken = [candidate.name for candidate in measured if candidate.build and candidate.build.error]
    if broken:
        found.append(f"Did not run, and might have won: {', '.join(broken)}.")
    study = outcomes[0].study
    if study.speed.failover and not any(variant.launch for variant in study.variants):
        found.append("No failover drill was run: speed.failover needs a variant with 'launch'.")
    return found


def decide(outcomes: list[Outcome], quality: pd.DataFrame) -> Decision:
    """`quality` is quality.csv, to name the best quality at the winner's cost."""
    table, ranked = cost_table(outcomes), passing(outcomes)
    winner, runner_up = (*ranked, None, None)[:2]
    tie = bool(winner and runner_up and runner_up.usd_range.low <= winner.usd_range.high * (1 + 1e-9))
    rows = table.set_index("candidate", drop=False)
    summary: dict[str, Any] = dict.fromkeys(
        ("status", "recommended", "reason", "best_quality", "closest", "closest_measured", "relax")
    )
    subject = winner or _closest(outcomes)

    def how(outcome: Outcome) -> str:
        cells = rows.loc[outcome.candidate.name, ["reason", "cure"]].dropna()
        return " ".join([f"{outcome.candidate.name} comes closest.", *cells])

    measured = [outcome for outcome in outcomes if outcome.measured]
    lost = _closest(measured) if measured and not passing(measured) else None
    summary["closest_measured"] = lost and lost.candidate.name
    if winner:
        equals = [outcome for outcome in ranked if outcome.rank[:2] == winner.rank[:2]]
        reason = _recommendation(winner)
        if lost:
            missed = "passes" if all(each.verdict == "fail" for each in measured) else "is known to pass"
            reason = f"No measured variant {missed}. {reason} Of the measured, {how(lost)}"
        summary |= {
            "status": "recommended",
            "recommended": winner.candidate.name,
            "reason": reason,
            "best_quality": _best_quality(equals, quality),
        }
    else:
        unsettled = any(outcome.verdict == "inconclusive" for outcome in outcomes)
        summary |= {
            "status": "inconclusive" if unsettled else "none_passes",
            "reason": f"No candidate {'is known to pass' if unsettled else 'passes'}. {how(subject)}",
            "closest": subject.candidate.name,
        }
        if failed := [outcome for outcome in outcomes if outcome.verdict == "fail"]:
            name = _closest(failed).candidate.name
            summary["relax"] = (
                f"For {name}: {rows.at[name, 'cure']}" if pd.notna(rows.at[name, "cure"]) else None
            )

    saves = (winner.usd if winner else np.nan) - table["usd_per_month"]
    table["saves_usd_per_month"] = saves.where((saves > 0) & (table["verdict"] != "pass"))
    leads = ["candidate", "usd_per_month", "usd_per_month_low", "usd_per_month_high", "saves_usd_per_month"]
    open_questions = table[(table["verdict"] == "inconclusive") & (table["evidence"] != "estimated")]
    if winner:
        open_questions = open_questions[open_questions["label"] == "cheaper if confirmed"]
    summary |= {
        "runner_up": runner_up and runner_up.candidate.name,
        "tie": tie,
        "compared": bool(winner and np.isfinite(winner.usd)),
        "warnings": _warnings(subject, ranked, outcomes, tie),
        "to_settle": plain(open_questions[[*leads, "failed_gate", "reason", "cure"]]),
        "worth_measuring": plain(table.loc[table["label"] == "worth measuring", [*leads, "command"]]),
    }
    return Decision(table, summary)
