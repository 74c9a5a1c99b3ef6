"""The decision under other assumptions: more or less traffic, other prices and sizes, five years on."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from evalkit.core.units import show_usd
from evalkit.stages.cost.capacity.traffic import Traffic
from evalkit.stages.cost.decision.outcomes import Outcome, contenders, passing
from evalkit.stages.cost.pricing import billing
from evalkit.stages.cost.wording.capacity import show_rate

LEVELS = 10 ** (np.arange(-16, 17) / 8)  # times today's traffic, which is the middle one
_FACTORS = (1.05, 1.1, 1.2, 1.35, 1.5, 2, 3, 4)
YEARS = 5


class BreakEven(NamedTuple):
    curves: pd.DataFrame  # every candidate at every level
    changes: pd.DataFrame  # where the winner changes


def _at(outcomes: list[Outcome], traffic: Traffic) -> list[Outcome]:
    return [outcome.at(traffic) for outcome in outcomes]


def _winner(outcomes: list[Outcome]) -> Outcome | None:
    return next(iter(passing(outcomes)), None)


def _name(outcome: Outcome | None) -> str | None:
    return outcome.candidate.name if outcome else None


def _displaced(name: str | None, outcomes: list[Outcome]) -> bool:
    """Whether the choice has become a wrong one. Another winner at the very same cost does not make it so."""
    ranked = passing(outcomes)
    return (
        bool(ranked)
        if name is None
        else name not in (_name(o) for o in ranked if o.rank[:2] == ranked[0].rank[:2])
    )


def break_even(outcomes: list[Outcome]) -> BreakEven:
    """Every candidate from 1/100 to 100 times the traffic, and the rates at which the winner changes."""
    traffic, able = outcomes[0].workload, contenders(outcomes)
    rows, winners = [], []
    for level in LEVELS:
        there = _at(outcomes, traffic.scaled(level))
        winner = _winner(there)
        winners.append(_name(winner))
        rows += [
            {
                "level": level,
                "mean_rps": outcome.traffic.mean_rps,
                "requests_per_month": outcome.traffic.requests_per_month,
                "candidate": outcome.candidate.name,
                "replicas": outcome.replicas,
                "usd_per_month": outcome.usd,
                "evidence": outcome.candidate.evidence,
                "verdict": outcome.verdict,
                "assumed": " ".join(outcome.assumed),
                "winner": outcome is winner,
            }
            for outcome in there
        ]

    def winner_at(level: float) -> str | None:
        return _name(_winner(_at(able, traffic.scaled(level))))

    changes = []
    for low, top, below, last in zip(LEVELS, LEVELS[1:], winners, winners[1:], strict=False):
        while below != last and low < top:  # a third may win between two levels
            high, above = top, last
            for _ in range(8):
                middle = np.sqrt(low * high)
                if (found := winner_at(middle)) == below:
                    low = middle
                else:
                    high, above = middle, found
            level = np.sqrt(low * high)
            rate = traffic.mean_rps * level
            sentence = (
                f"Above {show_rate(rate)}, {above or 'no candidate'} takes over from {below or 'none'}."
            )
            changes.append((level, rate, traffic.requests_per_month * level, below, above, sentence))
            low, below = high, above
    columns = ["level", "mean_rps", "requests_per_month", "below", "above", "sentence"]
    return BreakEven(pd.DataFrame(rows), pd.DataFrame(changes, columns=columns))


def _with_speed(outcome: Outcome, factor: float) -> Outcome:
    candidate, offer = outcome.candidate, outcome.candidate.offer
    if offer.capacity_rps:
        faster = offer.model_copy(update={"capacity_rps": offer.capacity_rps * factor})
        candidate = replace(candidate, offer=faster)
    if service := candidate.service:
        ends = {end: getattr(service, end).slowed(1 / factor) for end in ("likely", "slow", "fast")}
        candidate = replace(candidate, service=service._replace(**ends))
    return replace(outcome, candidate=candidate)


def _assumptions(able: list[Outcome], winner: Outcome) -> dict[str, Callable[[float], list[Outcome]]]:
    study, traffic = winner.study, winner.workload

    def with_targets(factor: float) -> list[Outcome]:
        targets = {name: target * factor for name, target in study.slo if target and name.endswith("_s")}
        slo = study.slo.model_copy(update=targets)
        return [outcome.at(study=study.model_copy(update={"slo": slo})) for outcome in able]

    return {
        "traffic": lambda factor: _at(able, traffic.scaled(factor)),
        "input length": lambda factor: _at(able, traffic.resized(input_factor=factor)),
        "output length": lambda factor: _at(able, traffic.resized(output_factor=factor)),
        "the latency target": with_targets,
        f"the speed of {winner.candidate.name}": lambda factor: [
            _with_speed(outcome, factor) if outcome is winner else outcome for outcome in able
        ],
    }


def sensitivity(outcomes: list[Outcome]) -> pd.DataFrame:
    """For each assumption, the smallest change that displaces the winner; the soonest first.

    An assumption is left out if four times more or less of it changes nothing.
    """
    able, ranked = contenders(outcomes), passing(outcomes)
    found: list[tuple[str, float, str | None]] = []
    untimed: set[str] = set()  # assumptions under which the winner's timings no longer count
    if ranked:
        winner = ranked[0]
        for assumption, changed in _assumptions(able, winner).items():
            for factor in (tried for step in _FACTORS for tried in (step, 1 / step)):
                if _displaced(winner.candidate.name, there := changed(factor)):
                    found.append((assumption, factor, _name(_winner(there))))
                    if any(each.candidate is winner.candidate and each.untimed for each in there):
                        untimed.add(assumption)
                    break
        rivals = (each for each in ranked if each.candidate.offer.name != winner.candidate.offer.name)
        if (rival := next(rivals, None)) and winner.usd > 0 and rival.usd / winner.usd <= _FACTORS[-1]:
            found.append(
                (f"the price of {winner.candidate.offer.name}", rival.usd / winner.usd, _name(rival))
            )

    def sentence(assumption: str, factor: float, name: str | None) -> str:
        size = f"{abs(factor - 1):.0%}" if abs(factor - 1) >= 0.01 else "slightly"
        change = f"{size} {'higher' if factor >= 1 else 'lower'}"
        if assumption in untimed:
            return f"With {assumption} {change}, {_name(ranked[0])} would have to be timed again."
        return f"With {assumption} {change}, {f'{name} wins' if name else 'no candidate passes'}."

    found.sort(key=lambda entry: abs(np.log(entry[1])))
    rows = [(*entry, sentence(*entry)) for entry in found]
    return pd.DataFrame(rows, columns=["assumption", "factor", "winner", "sentence"])


def savings(outcomes: list[Outcome]) -> pd.DataFrame:
    """What a response cache or shorter inputs would save. The hit rates are examples, not measurements."""
    able, traffic, today = contenders(outcomes), outcomes[0].workload, _winner(outcomes)
    changes = {
        f"A cache that answers {hits:.0%} of requests": traffic.scaled(1 - hits) for hits in (0.2, 0.5)
    }
    changes |= {f"Cutting inputs by {cut:.0%}": traffic.resized(input_factor=1 - cut) for cut in (0.25, 0.5)}
    rows = []
    for change, changed in changes.items():
        if today and (winner := _winner(_at(able, changed))) and np.isfinite(saved := today.usd - winner.usd):
            saving = f"about {show_usd(saved)} a month" if saved > 1e-9 * today.usd else "nothing"
            rows.append(
                (change, winner.candidate.name, winner.usd, max(saved, 0), f"{change} saves {saving}.")
            )
    return pd.DataFrame(
        rows, columns=["change", "winner", "usd_per_month", "saves_usd_per_month", "sentence"]
    )


def _yearly_usd(years: list[Outcome], end: float, replaced: bool = True) -> Any:
    """Each year's spending. An owned machine is paid for when the fleet first needs it, and when replaced."""
    if not (owned := years[0].candidate.offer.owned):
        return np.array([12 * (year.usd if end == 0.5 else year.usd_range[1 + int(end)]) for year in years])
    fleets = [year.fleet if end == 0.5 else year.fleet_range[int(end)] for year in years]
    machines = np.maximum.accumulate([fleet.machines if fleet else np.nan for fleet in fleets])
    usd = 12 * machines * billing.running_usd_per_month(owned, end)
    for first, added in enumerate(np.diff(machines, prepend=0)):
        bought = [
            billing.purchases(owned, 12 * held) if replaced else 1 for held in range(1, YEARS - first + 1)
        ]
        usd[first:] += added * owned.purchase_usd * np.diff(bought, prepend=0)
    return usd * (years[0].candidate.offer.share or 1) + 12 * owned.engineering_usd_per_month


def five_years(outcomes: list[Outcome]) -> pd.DataFrame:
    """Spending up to the end of each year, at today's prices. The range joins growth, energy and speed."""
    traffic, (least, most) = outcomes[0].workload, outcomes[0].study.growth
    growths = {0.5: (least + most) / 2, 0.0: least, 1.0: most}
    grown = {rate: [traffic.scaled((1 + rate) ** year) for year in range(YEARS)] for rate in growths.values()}
    tables = []
    for outcome in outcomes:
        years = {end: [outcome.at(later) for later in grown[rate]] for end, rate in growths.items()}
        columns = {
            "candidate": outcome.candidate.name,
            "year": np.arange(1, YEARS + 1),
            "replicas": [year.replicas for year in years[0.5]],
            "usd": _yearly_usd(years[0.5], 0.5).cumsum(),
            "usd_low": _yearly_usd(years[0], 0).cumsum(),
            "usd_high": _yearly_usd(years[1], 1).cumsum(),
            "usd_without_replacement": _yearly_usd(years[0.5], 0.5, replaced=False).cumsum(),
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)
