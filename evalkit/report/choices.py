"""The candidates side by side, today and at other traffic."""

import re
from math import isclose
from typing import Any

from markupsafe import Markup

from evalkit.core.units import show_duration, show_number
from evalkit.report.answer import monthly, sensitivities
from evalkit.report.charts.costs import lasting_changes, side_of, volume, where_it_changes
from evalkit.report.facts import Facts, passes_on_trust, price_of
from evalkit.report.margins import margins
from evalkit.report.markup import NOTHING, Cell, Cells, Line, bullets, folded, paragraph, part, table, titled
from evalkit.report.tiles import unit_price
from evalkit.report.wording import (
    capital,
    compact,
    counted,
    duration,
    known,
    listed,
    metric_name,
    percent,
    price,
    sentences,
    text_of,
    time_name,
    when,
)

FIRST_CANDIDATES = 12
_FIRST_COMMANDS = 3


def name_cell(facts: Facts, candidate: Any, small: str = "") -> Cell:
    return Cell(candidate.candidate, small, facts.hue_of(candidate))


def _verdict(candidate: Any) -> Cell:
    gate = text_of(candidate.failed_gate).replace("_", " ")
    label = text_of(candidate.label)
    if passes_on_trust(candidate):
        return Cell("on trust", label, badge="trust")
    if label == "recommended":
        return Cell(label, badge=label)
    return Cell(candidate.verdict, label or when(gate, f"on {gate}"), badge=candidate.verdict)


def candidates(facts: Facts) -> Markup:
    margin, lines = next(iter(margins(facts)), None), []
    for each in facts.cost.itertuples():
        row = margin.row_for(each) if margin else None
        quality = Cell(*margin.show(row)) if margin and row else Cell("unknown" if margin else "")
        if margin and row and margin.difference and each.variant == facts.study.reference:
            quality = Cell("reference")
        if row and not known(each.machine):
            quality = quality._replace(small=f"on {row.machine}")
        wait_ms = 1000 * each.job_s if facts.bulk else getattr(each, facts.time_metric)
        fleet = (
            Cell(f"{each.replicas:,.0f}", when(not facts.bulk, f"{percent(each.utilization)} busy"))
            if known(each.replicas)
            else Cell("")
        )
        cells: Cells = [
            name_cell(facts, each, text_of(each.evidence)),
            _verdict(each),
            Cell(*price_of(each)),
            unit_price(each, "usd_per_1k_requests"),
            fleet,
            quality,
            duration(wait_ms) if known(wait_ms) else "",
        ]
        lines.append(
            Line(
                cells,
                sentences(each.reason, when(each.verdict == "inconclusive", each.cure), each.flags),
                each.label == "recommended",
                passes_on_trust(each),
            )
        )
    headings = ["Candidate", "Verdict", "A month", "Per 1,000 requests", "Replicas"]
    headings += [capital(metric_name(margin.metric)) + when(margin.difference, " change") if margin else ""]
    headings += ["Time for the job" if facts.bulk else capital(time_name(facts.time_metric))]
    rest = lines[FIRST_CANDIDATES:]
    return table(headings, lines[:FIRST_CANDIDATES], 2) + folded(
        counted(len(rest), "more candidate"), table(headings, rest, 2)
    )


def unit_costs(facts: Facts) -> Markup:
    columns = ("usd_per_1k_requests", "usd_per_1k_requests_at_full", "usd_per_mtok", "usd_per_mtok_at_full")
    lines: list[Cells] = [
        [name_cell(facts, each), *(unit_price(each, column) or "unknown" for column in columns)]
        for each in facts.cost.dropna(subset="usd_per_month").itertuples()
    ]
    headings = ["Candidate", "Per 1,000 requests", "If never idle", "Per million tokens", "If never idle"]
    return folded("Cost per request and per token, as used and if never idle", table(headings, lines))


def worth_measuring(facts: Facts) -> Markup:
    by_command: dict[str, Any] = {}
    for entry in facts.decision.get("worth_measuring", []):
        by_command.setdefault(entry["command"], facts.candidate(entry["candidate"]))
    blocks = [
        paragraph(f"{each.candidate} is estimated at {monthly(each)}. On that hardware, run:")
        + part("command", facts.command(command))
        for command, each in by_command.items()
    ]
    if not blocks:
        return NOTHING
    rest = blocks[_FIRST_COMMANDS:]
    closing = paragraph("Then join that run and this one with evalkit merge.", quiet=True)
    return titled("Worth measuring", *blocks[:_FIRST_COMMANDS], folded(f"{len(rest)} more", *rest), closing)


def _levels(facts: Facts) -> list[tuple[float, str, Any]]:
    """Each level of traffic, in words too, with its winner's row or None."""
    curves = facts.records("break_even")
    if facts.cost.empty or curves.empty:
        return []
    winners = {row.level: row for row in curves[curves["winner"]].itertuples()}
    return [
        (row.level, volume(facts, row.mean_rps, row.requests_per_month), winners.get(row.level))
        for row in curves.drop_duplicates("level").sort_values("level").itertuples()
    ]


def _times(level: float) -> str:
    return "today's traffic" if level == 1 else f"{show_number(level, 2)} × today"


def _price(facts: Facts, winner: Any) -> str:
    """At a level of traffic. Today's is as on the first screen; the others have no range, and so no cents."""
    if not known(winner.usd_per_month):
        return ""
    today = facts.candidate(winner.candidate)
    if isclose(winner.usd_per_month, today.usd_per_month):
        return price_of(today).value
    return price(winner.usd_per_month, exact=False).value


def slider(facts: Facts) -> Markup:
    """Every stop is worked out beforehand. Without JavaScript, the table under it says the same."""
    levels, stops = _levels(facts), []
    for level, traffic, winner in levels:
        choice = detail = ""
        trusted = facts.trusted_at(winner) if winner else []
        if winner:
            choice = winner.candidate + ((usd := _price(facts, winner)) and f", for {usd} a month")
            fleet = f"{counted(winner.replicas, 'replica')} for " if known(winner.replicas) else "For "
            detail = f"{fleet}{compact(winner.requests_per_month, 3)} {'items' if facts.bulk else 'requests'} a month."
        if trusted:
            choice, detail = f"On trust: {choice}", f"{detail} Not measured: its {listed(trusted, 5)}."
        stops.append(
            [
                f"At {when(not facts.bulk, 'a mean of ')}{traffic} ({_times(level)})",
                choice or "No candidate passes",
                detail,
                "on_trust" if trusted else "recommended" if winner else "none_passes",
            ]
        )
    return (
        part("slider", stops, [level for level, *_ in levels].index(1))
        if any(w for *_, w in levels)
        else NOTHING
    )


def other_traffic(facts: Facts) -> Markup:
    levels, lines = _levels(facts), []
    if not any(winner for *_, winner in levels):
        return NOTHING
    for level, traffic, winner in levels[::8]:
        cells: Cells = [Cell(re.sub(" requests?", "", traffic), _times(level)), "No candidate passes", ""]
        trusted = bool(winner and facts.trusted_at(winner))
        if winner:
            fleet = counted(winner.replicas, "replica") if known(winner.replicas) else ""
            fleet = ", ".join(filter(None, [fleet, when(trusted, "on trust")]))
            cells[1:] = [name_cell(facts, facts.candidate(winner.candidate), fleet), _price(facts, winner)]
        lines.append(Line(cells, chosen=level == 1 and bool(winner), trusted=trusted))
    changes = [
        f"At {where_it_changes(facts, change)}: from {side_of(facts, change, 'below') or 'nothing'} "
        f"to {side_of(facts, change, 'above') or 'nothing'}."
        for change in lasting_changes(facts)
    ]
    every = folded("Every break-even point", bullets(changes)) if len(changes) > 1 else NOTHING
    return (
        table(["Volume" if facts.bulk else "Requests", "Cheapest that passes", "A month"], lines, 2) + every
    )


def what_would_change_it(facts: Facts) -> Markup:
    if not facts.winner or "sensitivity" not in facts.decision:
        return NOTHING
    changes = bullets(sensitivities(facts))
    steady = paragraph("No single assumption changes it, up to four times more or less of it.")
    savings = facts.decision.get("savings", [])
    saved = bullets(entry["sentence"] for entry in savings if entry["saves_usd_per_month"] > 1e-9)
    idle = paragraph(
        "Neither a cache that answers half of the requests nor inputs of half the length would lower the bill."
    )
    examples = (
        saved + paragraph("These shares are examples, not measurements.", quiet=True) if saved else idle
    )
    return titled("What would change the answer", changes or steady) + titled(
        "Before buying hardware", examples if savings else NOTHING
    )


def prices(facts: Facts) -> Markup:
    lines = []
    for each in facts.cost.dropna(subset="price_basis").drop_duplicates("offer").itertuples():
        stated = text_of(each.price_source) or "the study"
        lines.append([Cell(each.offer), each.price_basis, stated, text_of(each.price_date) or "undated"])
    return table(["Offer", "Basis", "Source of the price", "Date"], lines, words=4)


def availability(facts: Facts) -> Markup:
    winner = facts.winner
    if not winner or facts.bulk or not known(winner.capacity_after_failure):
        return NOTHING
    left = winner.capacity_after_failure
    carried = (
        "nothing is served"
        if not left
        else f"the rest are {percent(1 / left)} busy at the peak"
        if left >= 1
        else f"the rest carry {percent(left)} of the peak"
    )
    start = ""
    if known(winner.cold_start_s):
        took, timed = show_duration(winner.cold_start_s), facts.timed("cold_start", "cold_start_s")
        measured = any(isclose(value, winner.cold_start_s) for value in timed["value"])
        start = (
            f"On a machine that is already up, a new replica answers after about {took}."
            if measured
            else f"By the study, a new one takes {took} to start."
        )
    return paragraph(sentences(f"If one machine of {winner.candidate} fails, {carried}.", start))
