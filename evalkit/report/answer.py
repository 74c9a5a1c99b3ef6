"""The first screen: the decision in plain words, what it gives up, and how sure it is."""

from datetime import datetime
from typing import Any, NamedTuple

from evalkit.cost.table import GATES
from evalkit.report.charts.loads import compared_latencies
from evalkit.report.facts import Facts, on_trust
from evalkit.report.tiles import Tile, tiles
from evalkit.report.wording import (
    capital,
    compact,
    cost,
    counted,
    known,
    listed,
    percent,
    rate,
    sentences,
    text_of,
    when,
)
from evalkit.units import show_duration


class Answer(NamedTuple):
    status: str
    eyebrow: str
    headline: str
    lead: str
    tiles: list[Tile]
    terms: list[tuple[str, str]]
    warnings: list[str]


def monthly(candidate: Any) -> str:
    shown = cost(candidate.usd_per_month, candidate.usd_per_month_low, candidate.usd_per_month_high)
    return (
        f"{shown.value} a month{shown.range and f' ({shown.range})'}"
        if known(candidate.usd_per_month)
        else "no price"
    )


def _headline(facts: Facts, winner: Any) -> str:
    price = cost(winner.usd_per_month, winner.usd_per_month_low, winner.usd_per_month_high)
    hosted = winner.price_basis == "by the token"
    ending = (
        f", for {when(price.range or hosted, 'about ')}{price.value} a month"
        if known(winner.usd_per_month)
        else ""
    )
    if hosted:
        return f"Use the hosted API {winner.offer}{ending}"
    what = [counted(winner.replicas, "replica")] if known(winner.replicas) else []
    what += [winner.variant] if known(winner.variant) else []
    unnamed = winner.offer == "local" and "name" not in facts.study.machine.model_fields_set
    where = (
        "" if not known(winner.offer) else " on the measured machine" if unnamed else f" on {winner.offer}"
    )
    return f"Run {' of '.join(what)}{where}{ending}"


def workload(facts: Facts) -> str:
    traffic, bulk = facts.decision.get("traffic"), facts.study.workload.bulk
    if not traffic:
        return ""
    if bulk:
        every = "month" if 700 <= bulk.every_s / 3600 <= 750 else _period(bulk.every_s)
        load = f"{compact(bulk.items * traffic['scale'], 3)} items within {_period(bulk.deadline_s, 1)}, every {every}"
    else:
        hours = facts.study.workload.hours_per_week
        usual_rps = traffic["mean_rps"] * 168 / hours
        load = rate(usual_rps)
        if traffic["peak_rps"] > 1.005 * usual_rps:
            peak = rate(traffic["peak_rps"])
            peak = peak.split()[0] if peak.split()[-1] == load.split()[-1] else peak
            load += f" ({peak} at the peak)"
        load += when(hours < 168, f" for {hours:g} hours a week")
    if not known(traffic["input_tokens_mean"]):
        return load
    sizes = f"{traffic['input_tokens_mean']:,.0f} tokens in"
    if traffic["output_tokens_mean"]:
        sizes += f" and {traffic['output_tokens_mean']:,.0f} out"
    varied = traffic["kind"] == "log" or facts.study.workload.prompts
    return f"{load}, with {sizes}{when(varied, ' on average')}"


def _period(seconds: float, least: int = 2) -> str:
    """`least` is the smallest count that is written out: every week, but within 1 week."""
    for name, size in (("week", 604_800), ("day", 86_400), ("hour", 3600)):
        if seconds % size == 0:
            return counted(seconds // size, name) if seconds // size >= least else name
    return show_duration(seconds)


def _trust(candidate: Any) -> str:
    gates = on_trust(candidate)
    return when(gates, f"Its {listed(gates)} {'is' if len(gates) == 1 else 'are'} taken on trust.")


def _lead(facts: Facts) -> str:
    subject, count = facts.subject, len(facts.cost)
    variant = next((each for each in facts.study.variants if each.name == subject.variant), None)
    model = variant and (variant.model or (None if variant.endpoint else facts.study.model))
    served = f"{model.rstrip('/').rpartition('/')[2]} at {workload(facts)}" if model else workload(facts)
    if not facts.winner:
        return f"{subject.candidate} comes closest to serving {served}. These are its figures."
    gates = listed(gate for gate in GATES if known(getattr(subject, gate)))
    passes = f"passes on {gates}" if gates else "carries the traffic"
    if not facts.decision.get("compared"):
        claim = f"It {passes}, but has no price, so its cost was not compared."
    elif count == 1:
        claim = f"It is the only candidate, and {passes}."
    else:
        claim = f"Of {count} candidates, it is the cheapest that {passes}."
    return sentences(claim, _trust(subject), f"The job is to serve {served}.")


def _certainty(facts: Facts, winner: Any) -> str:
    compared = compared_latencies(facts)
    own = compared[(compared["variant"] == winner.variant) & (compared["machine"] == winner.machine)]
    tests = own[own["held_out"].astype(bool)]
    if winner.evidence == "simulated":
        source = "was measured" if known(winner.machine) else "is from the llama-bench results in the study"
        check = "which no load test checked"
        if len(tests):
            off, requests = tests["error"].abs().max(), tests.drop_duplicates("scenario")["n"].sum()
            check = f"whose latencies were off by up to {percent(off)} in load tests of {counted(requests, 'request')}"
        basis = f"Its speed {source}. The replicas come from a simulation, {check}."
        if not known(winner.replicas_high):
            basis += " At the slow end of the measurements, no number of replicas meets the target."
        elif winner.replicas_low < winner.replicas_high:
            basis += (
                f" The measurements allow {winner.replicas_low:,.0f} to {winner.replicas_high:,.0f} replicas."
            )
        else:
            basis += " The count is the same at both ends of the measured range."
    elif winner.evidence == "measured":
        basis = "Its cost rests on the token counts that the API itself reported."
    else:
        given = "capacity" if known(winner.replicas) else "prices and token counts"
        basis = f"This rests on the {given} given in the study, and not on a measurement."
    return sentences(basis, *(entry["sentence"] for entry in facts.decision.get("sensitivity", [])[:1]))


def _runner_up(facts: Facts, winner: Any) -> str:
    if not (second := facts.candidate(facts.decision.get("runner_up"))):
        return "No other candidate passes." if len(facts.cost) > 1 else ""
    more = second.usd_per_month - winner.usd_per_month
    if not known(more):
        fleet = f", with {counted(second.replicas, 'replica')}" if known(second.replicas) else ""
        return sentences(f"{second.candidate} passes too{fleet}. It has no price.", _trust(second))
    best = facts.decision.get("best_quality")
    if more > 1e-9 * winner.usd_per_month:
        return sentences(f"{second.candidate}, at {monthly(second)}.", _trust(second))
    finest = (
        f"The best quality at this cost is that of {best}." if best not in (None, winner.candidate) else ""
    )
    return sentences(f"{second.candidate}, at the same cost, with no more headroom.", _trust(second), finest)


def _leads(facts: Facts) -> list[tuple[str, str]]:
    """The cheapest of the candidates that lack only evidence."""
    terms = []
    for name, field in (("Cheaper if confirmed", "to_settle"), ("Worth measuring", "worth_measuring")):
        found = [facts.candidate(entry["candidate"]) for entry in facts.decision.get(field, [])]
        if found and (facts.winner or field == "worth_measuring"):
            first, *others = found
            more = (
                f"{capital(counted(len(others), 'other'))} {'is' if len(others) == 1 else 'are'} listed below."
                if others
                else ""
            )
            if field == "to_settle":
                text = sentences(
                    f"{first.candidate}, at {monthly(first)}. Its {first.failed_gate} is not settled.",
                    first.cure,
                )
            else:
                text = (
                    f"{first.candidate} is estimated at {monthly(first)}. An estimate is never recommended."
                )
            terms.append((name, sentences(text, more)))
    return terms


def _eyebrow(facts: Facts) -> str:
    created = facts.manifest.get("created")
    day = datetime.fromisoformat(created) if created else None
    return " · ".join(
        filter(None, ["evalkit report", facts.study.name, f"{day.day} {day:%B %Y}" if day else ""])
    )


def _undecided(facts: Facts, warnings: list[str]) -> Answer:
    tables = {"quantize": facts.variants, "quality": facts.quality, "speed": facts.speed}
    done = listed(stage for stage, table in tables.items() if len(table))
    lost = facts.variants[facts.variants["status"] != "ok"]
    lead = sentences(
        f"Stages with results: {done}." if done else "", "The cost stage decides, and has not run."
    )
    terms = [(row.variant, f"{capital(row.status)}. {text_of(row.error)}") for row in lost.itertuples()]
    return Answer("undecided", _eyebrow(facts), "There is no decision yet", lead, [], terms, warnings)


def answer(facts: Facts) -> Answer:
    noted = [note.text for note in facts.notes() if note.warning]
    warnings = list(dict.fromkeys([*facts.decision.get("warnings", []), *noted]))
    if not (subject := facts.subject):
        return _undecided(facts, warnings)
    status = facts.decision["status"]
    if winner := facts.winner:
        headline = _headline(facts, winner)
        terms = [("How sure", _certainty(facts, winner)), ("Runner-up", _runner_up(facts, winner))]
    else:
        unsettled = status == "inconclusive"
        headline = "No candidate is known to pass yet" if unsettled else "No candidate passes"
        terms = [
            ("Why not", subject.reason),
            ("What would settle it" if unsettled else "What to relax", text_of(subject.cure)),
        ]
        terms.append(("Or relax a gate", when(unsettled, facts.decision.get("relax") or "")))
        if known(subject.flags):  # a winner's are among the decision's warnings
            warnings.insert(0, f"{subject.candidate}: {subject.flags}")
    terms = [(name, text) for name, text in (*terms, *_leads(facts)) if text]
    return Answer(status, _eyebrow(facts), headline, _lead(facts), tiles(facts, subject), terms, warnings)
