"""Cost at other traffic, and over the years."""

from math import nan
from typing import Any

import pandas as pd

from evalkit.report.charts.spec import Axis, Chart, LineKind, NoChart, Plot, Row, Rows, Series, dollars, key
from evalkit.report.facts import Facts, is_exact, passes_on_trust
from evalkit.report.wording import (
    about,
    compact,
    counted,
    known,
    listed,
    percent,
    price,
    rate,
    sentences,
    usd,
    when,
)

MOST_LINES = 7
MOST_BARS = 12


def lasting_changes(facts: Facts) -> list[dict]:
    """The break-even points, less those where two priced winners cost the same on both sides of it."""
    curves, changes = facts.records("break_even"), []
    for change in facts.decision.get("break_even", []):
        levels = curves["level"]
        around = levels.isin(
            [levels[levels <= change["level"]].max(), levels[levels >= change["level"]].min()]
        )
        below, above = (
            curves.loc[around & (curves["candidate"] == change[side]), "usd_per_month"].tolist()
            for side in ("below", "above")
        )
        if below != above:
            changes.append(change)
    return changes


def volume(facts: Facts, mean_rps: float, requests_per_month: float) -> str:
    return f"{compact(requests_per_month, 3)} items a month" if facts.bulk else rate(mean_rps)


def where_it_changes(facts: Facts, change: dict) -> str:
    return f"about {volume(facts, about(change['mean_rps']), about(change['requests_per_month']))}"


def _named(facts: Facts, level: Any) -> str:
    return f"{level.candidate}{when(facts.trusted_at(level), ' (on trust)')}"


def side_of(facts: Facts, change: dict, side: str) -> str:
    """The winner "below" or "above" a break-even point, if there is one."""
    curves = facts.records("break_even")
    own = curves[curves["candidate"] == change[side]]
    near = (
        own[own["level"] <= change["level"]].tail(1)
        if side == "below"
        else own[own["level"] >= change["level"]]
    )
    return next((_named(facts, level) for level in near.itertuples()), change[side] or "")


def _course(facts: Facts, changes: list[dict]) -> str:
    winner = facts.decision.get("recommended")
    curves = facts.records("break_even").set_index("level")
    cheapest, own = curves[curves["winner"]], curves[curves["candidate"] == winner]
    if cheapest.empty:
        return "No candidate passes at any traffic from a hundredth of today's to 100 times it."
    if winner and not facts.decision["compared"]:
        return f"At today's traffic {winner} passes, but it has no price, and so no line."
    winner = winner and f"{winner}{when(passes_on_trust(facts.winner), ' (on trust)')}"
    undercut = (cheapest["usd_per_month"] - own["usd_per_month"] < -1e-9).any()
    if winner and not (changes or undercut):
        return f"Nothing that passes costs less than {winner}, from a hundredth of today's traffic to 100 times it."
    lower = [change for change in changes if change["level"] < 1][-1:]
    higher = [change for change in changes if change["level"] >= 1][:1]
    parts = [
        f"At today's traffic {f'{winner} is the cheapest that passes' if winner else 'no candidate passes'}."
    ]
    for side, found in (("below", lower), ("above", higher)):
        for change in found:
            outcome = f"{side_of(facts, change, side)} takes over" if change[side] else "no candidate passes"
            parts.append(f"{side.title()} {where_it_changes(facts, change)}, {outcome}.")
    further = len(changes) - len(lower) - len(higher)
    return sentences(
        *parts, when(further, f"Further out, the choice changes {counted(further, 'more time')}.")
    )


def _envelopes(facts: Facts, best: pd.DataFrame, along: str) -> list[Series]:
    """The winners' costs as a band, which is green only where the win was measured."""
    trusted = pd.Series([bool(facts.trusted_at(row)) for row in best.itertuples()], best.index, bool)
    levels = sorted(set(facts.records("break_even")[along]))
    bands: dict[LineKind, tuple[str, pd.DataFrame]] = {
        "band": ("cheapest that passes", best[~trusted]),
        "trust_band": ("cheapest, on trust", best[trusted]),
    }
    return [
        Series(
            label, None, levels, own.set_index(along)["usd_per_month"].reindex(levels).tolist(), band, "none"
        )
        for band, (label, own) in bands.items()
        if len(own)
    ]


def cost_against_traffic(facts: Facts) -> Chart:
    curves = facts.records("break_even")
    if facts.cost.empty or curves.empty:
        raise NoChart("The cost stage has not run.")
    priced = curves.dropna(subset="usd_per_month")
    if priced.empty:
        raise NoChart("No candidate has a price. Give 'machine' or an offer a 'price'.")
    along = "requests_per_month" if facts.bulk else "mean_rps"
    best, changes = priced[priced["winner"]], lasting_changes(facts)
    order = dict.fromkeys([facts.decision["recommended"], *best["candidate"], *facts.cost["candidate"]])
    names = [name for name in order if name in set(priced["candidate"])]
    series, hues = [], list[int]()
    for name in names[:MOST_LINES]:
        own, candidate = priced[priced["candidate"] == name], facts.candidate(name)
        hue, estimated, passes = (
            facts.hue_of(candidate),
            candidate.evidence == "estimated",
            (own["verdict"] == "pass").any(),
        )
        line = Series(
            name, hue, own[along].tolist(), own["usd_per_month"].tolist(), shape=hue + 5 * hues.count(hue)
        )
        if estimated or passes_on_trust(candidate):
            line = line._replace(line="dashed", marker="hollow")
        series.append(line if passes or estimated else line._replace(line="dotted"))
        hues.append(hue)
    styles: dict[LineKind, str] = {"dashed": "estimated, or on trust", "dotted": "fails, or is not settled"}
    legend = [key(words, line) for line, words in styles.items() if any(each.line == line for each in series)]
    series += _envelopes(facts, best, along)
    for change in changes:
        near = best.iloc[(best["level"] - change["level"]).abs().argsort()[:2]].sort_values("level")
        if len(near) == 2:
            share = (change["level"] - near["level"].iloc[0]) / near["level"].diff().iloc[1]
            there = (
                near["usd_per_month"].iloc[0] + min(max(share, 0), 1) * near["usd_per_month"].diff().iloc[1]
            )
            series.append(Series("break-even", None, [change[along]], [there], "none", "ring"))
    today = curves.loc[(curves["level"] - 1).abs().idxmin(), along]
    x = Axis("Volume (items a month)" if facts.bulk else "Mean traffic (requests a second)", stretch=True)
    sentence = sentences(
        _course(facts, changes), f"Not drawn: {listed(names[MOST_LINES:])}." if names[MOST_LINES:] else ""
    )
    plot = Plot(x, dollars("Cost (dollars a month)", stretch=True), series, today)
    return Chart("Monthly cost against traffic", sentence, [plot], legend)


def cost_row(facts: Facts, candidate: Any, value: float, low: float, high: float) -> Row:
    trusted = passes_on_trust(candidate)
    verdict = "recommended" if candidate.label == "recommended" else candidate.verdict
    return Row(
        candidate.candidate,
        facts.hue_of(candidate),
        value,
        low,
        high,
        price(value, low, high, is_exact(candidate)).value,
        estimated=trusted or candidate.evidence == "estimated",
        faint=candidate.verdict == "fail",
        verdict="on trust" if trusted else verdict,
    )


def five_years(facts: Facts) -> Chart:
    years = facts.records("five_years")
    if facts.cost.empty or years.empty or years["usd"].isna().all():
        raise NoChart("No candidate has a price." if len(facts.cost) else "The cost stage has not run.")
    totals = years[years["year"] == years["year"].max()].dropna(subset="usd").set_index("candidate")
    shown = [name for name in facts.cost["candidate"] if name in totals.index]
    rows, totals = [], totals.loc[shown]
    for name, total in totals.head(MOST_BARS).sort_values("usd", kind="stable").iterrows():
        rows.append(cost_row(facts, facts.candidate(name), total["usd"], total["usd_low"], total["usd_high"]))
    least, most = facts.study.growth
    growth = "steady traffic"
    if most:
        growth = f"traffic growing {percent(least) + ' to ' if least != most else ''}{percent(most)} a year"
    passing = totals[totals.index.isin(facts.cost.loc[facts.cost["verdict"] == "pass", "candidate"])]
    lead = next((passing if len(passing) else totals).sort_values("usd", kind="stable").itertuples())
    kind = (
        "costs the least of those that pass" if len(passing) else "costs the least, but is not known to pass"
    )
    leader = facts.candidate(lead.Index)
    kind += when(passes_on_trust(leader), ", but only on trust")
    replaced = totals[totals["usd"] > totals["usd_without_replacement"]]
    sentence = sentences(
        f"Over five years, at today's prices and with {growth}, {lead.Index} {kind}:",
        f"{price(lead.usd, lead.usd_low, lead.usd_high, is_exact(leader))}.",
        *(
            f"{name} includes a replacement, and would be about {usd(about(less))} without one."
            for name, less in replaced["usd_without_replacement"].head(1).items()
        ),
        when(any(row.faint for row in rows), "Pale bars fail a gate."),
        when(shown[MOST_BARS:], f"Not drawn: {listed(shown[MOST_BARS:])}."),
    )
    return Chart("Cost over five years", sentence, [Rows(dollars("Cost over five years (dollars)"), rows)])


def daily_traffic(facts: Facts) -> Chart:
    log = facts.decision.get("traffic", {}).get("log")
    hours = {hour: rps for hour, rps in enumerate(log["hourly_rps"]) if known(rps)} if log else {}
    if len(hours) < 3:
        raise NoChart("The workload is not a log that covers several hours.")
    busiest, quietest = max(hours, key=hours.__getitem__), min(hours, key=hours.__getitem__)
    clock = "Hour of the day (on the log's clock)" if log["start"] else "Time from the first request (hours)"
    sentence = (
        f"The log of {counted(log['requests'], 'request')} is busiest in hour {busiest}, at {rate(hours[busiest])}, "
        f"and quietest in hour {quietest}, at {rate(hours[quietest])}."
    )
    line = Series("", None, list(range(24)), [hours.get(hour, nan) for hour in range(24)], marker="none")
    plot = Plot(Axis(clock, ticks=range(0, 24, 3)), Axis("Traffic (requests a second)"), [line])
    return Chart("Traffic by the hour", sentence, [plot])
