"""The first screen: the decision in plain words, what it gives up, and how sure it is."""

from datetime import datetime
from typing import Any, NamedTuple

from evalkit.report import glossary
from evalkit.report.charts.loads import compared_latencies
from evalkit.report.doubts import rank_warnings
from evalkit.report.facts import Facts, on_trust, passes_on_trust, price_of
from evalkit.report.job import job
from evalkit.report.misses import (
    all_missed,
    closest_measured,
    measured_losers,
    trial_command,
    who_missed_what,
)
from evalkit.report.scores import task_scores
from evalkit.report.tiles import Tile, shown_gate, tiles
from evalkit.report.wording import capital, counted, known, listed, percent, sentences, text_of, when
from evalkit.stages.cost.decision.table import GATES


class Term(NamedTuple):
    name: str
    text: str
    command: str = ""


class Answer(NamedTuple):
    status: str  # the decision's, or "on_trust" or "undecided"
    eyebrow: str
    headline: str
    lead: str
    tiles: list[Tile]
    terms: list[Term]
    warnings: list[str]
    glossary: str = ""


def monthly(candidate: Any) -> str:
    shown = price_of(candidate)
    return (
        f"{shown.value} a month{shown.range and f' ({shown.range})'}"
        if known(candidate.usd_per_month)
        else "no price"
    )


def _advice(facts: Facts, winner: Any) -> str:
    ending = when(known(winner.usd_per_month), f", for {price_of(winner).value} a month")
    if winner.price_basis == "by the token":
        return f"use the hosted API {winner.offer}{ending}"
    what = [counted(winner.replicas, "replica")] if known(winner.replicas) else []
    what += [winner.variant] if known(winner.variant) else []
    unnamed = winner.offer == "local" and "name" not in facts.study.machine.model_fields_set
    where = (
        "" if not known(winner.offer) else " on the measured machine" if unnamed else f" on {winner.offer}"
    )
    return f"run {' of '.join(what)}{where}{ending}"


def _trust(candidate: Any) -> str:
    gates = on_trust(candidate)
    return when(gates, f"Its {listed(gates, 5)} {'is' if len(gates) == 1 else 'are'} taken on trust.")


def _claim(facts: Facts, winner: Any) -> str:
    gates = listed(gate for gate in GATES if known(getattr(winner, gate)) and gate not in on_trust(winner))
    passes, count = f"passes on {gates}" if gates else "carries the traffic", len(facts.cost)
    if on_trust(winner):
        passes = "passes if the study's assumptions hold"
    if not facts.decision.get("compared"):
        claim = f"It {passes}, but has no price, so its cost was not compared."
    elif count == 1:
        claim = f"It is the only candidate, and {passes}."
    else:
        claim = f"Of {count} candidates, it is the cheapest that {passes}."
    return sentences(claim, _trust(winner))


def _opening(facts: Facts, losers: list[Any]) -> tuple[str, str]:
    """The headline and the lead. That nothing measured passes comes before any win on trust."""
    settled = losers and all(each.verdict == "fail" for each in losers)
    fates = sentences(f"{all_missed(losers)}." if settled else "", losers and who_missed_what(facts, losers))
    if not (winner := facts.winner):
        unsettled = facts.decision["status"] == "inconclusive"
        closest = f"{facts.subject.candidate} comes closest, and these are its figures."
        headline = "No candidate is known to pass yet" if unsettled else "No candidate passes"
        return headline, sentences(when(len(losers) > 1, fates), closest)
    advice = _advice(facts, winner)
    if losers and on_trust(winner):
        fallback = f"The fallback, shown below, is to {advice}."
        return all_missed(losers), sentences(who_missed_what(facts, losers), fallback, _trust(winner))
    headline = f"On trust: {advice}" if on_trust(winner) else capital(advice)
    return headline, sentences(fates, _claim(facts, winner))


def _glossary(facts: Facts, subject: Any) -> str:
    """Only the words that this screen uses."""
    named = subject if known(subject.variant) else closest_measured(facts, measured_losers(facts))
    named = named or _cheapest_measured(facts) or subject
    variant = next((each for each in facts.study.variants if each.name == named.variant), None)
    built = facts.variants.loc[facts.variants["variant"] == named.variant, "precision"].dropna()
    gate = shown_gate(facts, subject) if subject.variant != facts.study.reference else None
    return sentences(
        glossary.precision(variant, next(iter(built), "")),
        when(known(subject.replicas) or known(named.replicas), glossary.REPLICA),
        gate and glossary.METRICS.get(gate[0].metric),
    )


def _on_the_task(facts: Facts, subject: Any) -> Term:
    """The scores that have no tile, or else that there is none."""
    if not (scores := task_scores(facts, subject)):
        unscored = "No set with right answers was scored, so how well it does your task is unknown."
        return Term("On your task", when(shown_gate(facts, subject), unscored))
    texts = [
        f"{each.name} is {each.show(each.row.value)}"
        + when(not each.labelled, f", against {facts.study.reference}'s own answers")
        + when(
            each.labelled and known(each.reference),
            f" ({facts.study.reference}: {each.show(each.reference)})",
        )
        + "."
        for each in scores[1:]
    ]
    return Term("Other scores", sentences(*texts))


def _job(facts: Facts, subject: Any) -> Term:
    variant = next((each for each in facts.study.variants if each.name == subject.variant), None)
    model = (variant.model or (None if variant.endpoint else facts.study.model)) if variant else None
    return Term("The job", job(facts, model, facts.decision.get("warnings", [])))


def _mismatch(candidate: Any) -> str:
    return text_of(getattr(candidate, "hardware_mismatch", ""))


def sensitivities(facts: Facts) -> list[str]:
    """What would change the answer, the soonest first."""
    texts = []
    for entry in facts.decision.get("sensitivity", []):
        heir, text = facts.candidate(entry.get("winner")), entry["sentence"]
        texts.append(f"{text.removesuffix('.')}, on trust." if heir and on_trust(heir) else text)
    return texts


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
        timed = _mismatch(winner) or f"Its speed {source}."
        basis = f"{timed} The replicas come from a simulation, {check}."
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
    basis = sentences(when(winner.evidence != "simulated", _mismatch(winner)), basis)
    return sentences(basis, *sensitivities(facts)[:1])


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


def _cheapest_measured(facts: Facts) -> Any:
    rows = facts.cost.dropna(subset="machine").itertuples()
    return next((row for row in rows if row.verdict == "pass" and not on_trust(row)), None)


def _beside_a_winner(facts: Facts, winner: Any) -> list[Term]:
    terms = [Term("How sure", _certainty(facts, winner))]
    if on_trust(winner) and (proven := _cheapest_measured(facts)):
        terms.append(Term("Cheapest measured", f"{proven.candidate} passes, at {monthly(proven)}."))
        if proven.candidate == facts.decision.get("runner_up"):
            return terms
    elif measured_losers(facts) and not facts.decision.get("runner_up"):
        return terms
    return [*terms, Term("Runner-up", _runner_up(facts, winner))]


def _open_question(facts: Facts) -> str:
    first = next(iter(facts.decision.get("to_settle", [])), None)
    return sentences(f"{first['candidate']}: {first['reason']}", first["cure"]) if first else ""


def _without_a_winner(facts: Facts, closest: Any) -> list[Term]:
    unsettled = closest.verdict == "inconclusive"
    name = "What would settle it" if unsettled else "What to relax"
    return [
        Term("Why not", closest.reason),
        Term(name, text_of(closest.cure), trial_command(facts, closest)),
        Term("Or relax a gate", when(unsettled, facts.decision.get("relax") or "")),
        Term("How sure", _mismatch(closest)),
        Term("Not settled", when(not unsettled, _open_question(facts))),
    ]


def _nearest_miss(facts: Facts, losers: list[Any]) -> list[Term]:
    if not (nearest := closest_measured(facts, losers)) or nearest.candidate == facts.subject.candidate:
        return []
    text = sentences(f"{nearest.candidate}: {nearest.reason}", nearest.cure, _mismatch(nearest))
    return [Term("Closest measured", text, trial_command(facts, nearest))]


def _leads(facts: Facts) -> list[Term]:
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
            terms.append(Term(name, sentences(text, more)))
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
    terms = [Term(row.variant, f"{capital(row.status)}. {text_of(row.error)}") for row in lost.itertuples()]
    return Answer("undecided", _eyebrow(facts), "There is no decision yet", lead, [], terms, warnings)


def _unsaid(facts: Facts, warning: str) -> str:
    """Less what this screen says elsewhere. A gate on trust keeps its warning where that has more to say."""
    subject = facts.subject
    name, text = f"{subject.candidate}: ", warning.removeprefix(f"{subject.candidate}: ")
    trusted = tuple(f"Its {gate} is taken on trust." for gate in on_trust(subject))
    if facts.winner and text.startswith(trusted) and text.endswith("has not been measured."):
        return ""
    if warning.startswith(name) and _mismatch(subject):
        text = text.replace(_mismatch(subject), "").strip()
        return when(text, name + text)
    return warning


def answer(facts: Facts) -> Answer:
    warnings = rank_warnings(facts.decision, facts.cost, facts.notes())
    if not (subject := facts.subject):
        return _undecided(facts, warnings)
    losers = measured_losers(facts)
    if facts.winner:
        terms = [*_nearest_miss(facts, losers), *_beside_a_winner(facts, subject)]
    else:
        terms = [*_without_a_winner(facts, subject), *_nearest_miss(facts, losers)]
    terms = [_on_the_task(facts, subject), *terms, *_leads(facts), _job(facts, subject)]
    return Answer(
        "on_trust" if passes_on_trust(subject) else facts.decision["status"],
        _eyebrow(facts),
        *_opening(facts, losers),
        tiles(facts, subject),
        [term for term in terms if term.text],
        [text for warning in warnings if (text := _unsaid(facts, warning))],
        _glossary(facts, subject),
    )
