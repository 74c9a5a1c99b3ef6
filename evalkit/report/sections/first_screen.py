"""The first screen: the decision in plain words, what it gives up, and how sure it is."""

import re
from datetime import datetime
from typing import Any, NamedTuple

from evalkit.report.data import ReportData, monthly, on_trust, passes_on_trust, price_of
from evalkit.report.sections.key_figures import KeyFigure, key_figures, shown_gate, task_scores
from evalkit.report.sections.latency import compared_latencies
from evalkit.report.sections.quality import METRICS
from evalkit.report.sections.traffic import sensitivities
from evalkit.report.sections.warnings import rank_warnings
from evalkit.report.sections.workload import describe_workload
from evalkit.report.wording import capital, counted, known, listed, percent, sentences, text_of, when
from evalkit.stages.cost.decision.table import GATES
from evalkit.study.variants import Variant

_TARGETS = {
    "quality": "the quality gate",
    "memory": "the memory limit",
    "latency": "the latency target",
    "availability": "the availability target",
    "errors": "the limit on failed requests",
    "capacity": "the capacity that the job needs",
    "self_hosted_only": "the rule against hosted APIs",
}
REPLICA = "A replica is one running copy of the model."


def explain_precision(variant: Variant | None, measured: str) -> str:
    """`measured` is the precision in variants.csv, which a ready-made file has too. An endpoint has none."""
    name = measured or (variant and variant.precision) or ""
    if not (variant and (bits := re.search(r"\d+", name))):
        return ""
    kept = f"{'about ' if int(bits[0]) < 16 else ''}{bits[0]} bit{'' if bits[0] == '1' else 's'}"
    what = "is a precision" if variant.name == name else f"has the precision {name}"
    trade = "Fewer bits make it smaller, and less exact."
    return f"{variant.name} {what}: the model's numbers are kept in {kept} each. {trade}"


class Term(NamedTuple):
    name: str
    text: str
    command: str = ""


class FirstScreen(NamedTuple):
    status: str  # the decision's, or "on_trust" or "undecided"
    eyebrow: str
    headline: str
    lead: str
    tiles: list[KeyFigure]
    terms: list[Term]
    warnings: list[str]
    glossary: str = ""


def measured_losers(data: ReportData) -> list[Any]:
    """Every candidate that was run on its own machine, if none of them passes."""
    rows = data.labelled(data.cost.dropna(subset="machine"))
    return [] if (rows["verdict"] == "pass").any() else list(rows.itertuples())


def _missed(candidate: Any) -> list[str]:
    failed = [gate for gate in (*GATES, "errors") if getattr(candidate, gate, None) == "fail"]
    gates = dict.fromkeys([*failed, candidate.failed_gate] if candidate.verdict == "fail" else [])
    return [_TARGETS.get(gate, gate) for gate in gates]


def _missed_by_all(losers: list[Any]) -> list[str]:
    return [target for target in _missed(losers[0]) if all(target in _missed(each) for each in losers)]


def all_missed(losers: list[Any]) -> str:
    """As a headline."""
    if any(each.verdict != "fail" for each in losers):
        return "No measured variant is known to pass"
    count = len({each.variant for each in losers})
    who = {1: "The only measured variant", 2: "Both measured variants"}.get(count)
    return f"{who or f'All {count} measured variants'} missed {listed(_missed_by_all(losers)) or 'a target'}"


def who_missed_what(data: ReportData, losers: list[Any]) -> str:
    """All that `all_missed` leaves out."""
    told, fates = _missed_by_all(losers), dict[str, list[str]]()
    lost = data.variants[data.variants["status"] != "ok"]
    absent = set(zip(lost["variant"], lost["machine"], strict=True))
    for each in losers:
        own = [f"{'also ' if told else ''}missed {aim}" for aim in _missed(each) if aim not in told]
        if (each.variant, each.machine) in absent:
            own = ["did not run"]
        elif each.verdict != "fail":
            own = [f"could not be judged on {text_of(each.failed_gate)}"]
        for fate in own:
            fates.setdefault(fate, []).append(each.label)
    return sentences(*(f"{listed(names)} {fate}." for fate, names in fates.items()))


def closest_measured(data: ReportData, losers: list[Any]) -> Any:
    """An older folder names none. There it is the closest of all, or else the cheapest that missed the least."""

    def distance(each: Any) -> tuple[Any, ...]:
        return each.candidate != data.subject.candidate, len(_missed(each)) or len(_TARGETS), each.Index

    return data.candidate(data.decision.get("closest_measured")) or min(losers, key=distance, default=None)


def trial_command(data: ReportData, candidate: Any) -> str:
    """What follows the candidate's advice, where no new measurement is needed for that."""
    settings = text_of(getattr(candidate, "settings", ""))
    return settings and data.command(f"evalkit decide RUN {settings}")


def _advice(data: ReportData, winner: Any) -> str:
    ending = when(known(winner.usd_per_month), f", for {price_of(winner).value} a month")
    if winner.price_basis == "by the token":
        return f"use the hosted API {winner.offer}{ending}"
    what = [counted(winner.replicas, "replica")] if known(winner.replicas) else []
    what += [winner.variant] if known(winner.variant) else []
    unnamed = winner.offer == "local" and "name" not in data.study.machine.model_fields_set
    where = (
        "" if not known(winner.offer) else " on the measured machine" if unnamed else f" on {winner.offer}"
    )
    return f"run {' of '.join(what)}{where}{ending}"


def _trust(candidate: Any) -> str:
    gates = on_trust(candidate)
    return when(gates, f"Its {listed(gates, 5)} {'is' if len(gates) == 1 else 'are'} taken on trust.")


def _claim(data: ReportData, winner: Any) -> str:
    gates = listed(gate for gate in GATES if known(getattr(winner, gate)) and gate not in on_trust(winner))
    passes, count = f"passes on {gates}" if gates else "carries the traffic", len(data.cost)
    if on_trust(winner):
        passes = "passes if the study's assumptions hold"
    if not data.decision.get("compared"):
        claim = f"It {passes}, but has no price, so its cost was not compared."
    elif count == 1:
        claim = f"It is the only candidate, and {passes}."
    else:
        claim = f"Of {count} candidates, it is the cheapest that {passes}."
    return sentences(claim, _trust(winner))


def _opening(data: ReportData, losers: list[Any]) -> tuple[str, str]:
    """The headline and the lead. That nothing measured passes comes before any win on trust."""
    settled = losers and all(each.verdict == "fail" for each in losers)
    fates = sentences(f"{all_missed(losers)}." if settled else "", losers and who_missed_what(data, losers))
    if not (winner := data.winner):
        unsettled = data.decision["status"] == "inconclusive"
        closest = f"{data.subject.candidate} comes closest, and these are its figures."
        headline = "No candidate is known to pass yet" if unsettled else "No candidate passes"
        return headline, sentences(when(len(losers) > 1, fates), closest)
    advice = _advice(data, winner)
    if losers and on_trust(winner):
        fallback = f"The fallback, shown below, is to {advice}."
        return all_missed(losers), sentences(who_missed_what(data, losers), fallback, _trust(winner))
    headline = f"On trust: {advice}" if on_trust(winner) else capital(advice)
    return headline, sentences(fates, _claim(data, winner))


def _glossary(data: ReportData, subject: Any) -> str:
    """Only the words that this screen uses."""
    named = subject if known(subject.variant) else closest_measured(data, measured_losers(data))
    named = named or _cheapest_measured(data) or subject
    variant = next((each for each in data.study.variants if each.name == named.variant), None)
    built = data.variants.loc[data.variants["variant"] == named.variant, "precision"].dropna()
    gate = shown_gate(data, subject) if subject.variant != data.study.reference else None
    return sentences(
        explain_precision(variant, next(iter(built), "")),
        when(known(subject.replicas) or known(named.replicas), REPLICA),
        gate and METRICS.get(gate[0].metric),
    )


def _on_the_task(data: ReportData, subject: Any) -> Term:
    """The scores that have no tile, or else that there is none."""
    if not (scores := task_scores(data, subject)):
        unscored = "No set with right answers was scored, so how well it does your task is unknown."
        return Term("On your task", when(shown_gate(data, subject), unscored))
    texts = [
        f"{each.name} is {each.show(each.row.value)}"
        + when(not each.labelled, f", against {data.study.reference}'s own answers")
        + when(
            each.labelled and known(each.reference),
            f" ({data.study.reference}: {each.show(each.reference)})",
        )
        + "."
        for each in scores[1:]
    ]
    return Term("Other scores", sentences(*texts))


def _workload_term(data: ReportData, subject: Any) -> Term:
    variant = next((each for each in data.study.variants if each.name == subject.variant), None)
    model = (variant.model or (None if variant.endpoint else data.study.model)) if variant else None
    return Term("The job", describe_workload(data, model, data.decision.get("warnings", [])))


def _mismatch(candidate: Any) -> str:
    return text_of(getattr(candidate, "hardware_mismatch", ""))


def _certainty(data: ReportData, winner: Any) -> str:
    compared = compared_latencies(data)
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
    return sentences(basis, *sensitivities(data)[:1])


def _runner_up(data: ReportData, winner: Any) -> str:
    if not (second := data.candidate(data.decision.get("runner_up"))):
        return "No other candidate passes." if len(data.cost) > 1 else ""
    more = second.usd_per_month - winner.usd_per_month
    if not known(more):
        fleet = f", with {counted(second.replicas, 'replica')}" if known(second.replicas) else ""
        return sentences(f"{second.candidate} passes too{fleet}. It has no price.", _trust(second))
    best = data.decision.get("best_quality")
    if more > 1e-9 * winner.usd_per_month:
        return sentences(f"{second.candidate}, at {monthly(second)}.", _trust(second))
    finest = (
        f"The best quality at this cost is that of {best}." if best not in (None, winner.candidate) else ""
    )
    return sentences(f"{second.candidate}, at the same cost, with no more headroom.", _trust(second), finest)


def _cheapest_measured(data: ReportData) -> Any:
    rows = data.cost.dropna(subset="machine").itertuples()
    return next((row for row in rows if row.verdict == "pass" and not on_trust(row)), None)


def _beside_a_winner(data: ReportData, winner: Any) -> list[Term]:
    terms = [Term("How sure", _certainty(data, winner))]
    if on_trust(winner) and (proven := _cheapest_measured(data)):
        terms.append(Term("Cheapest measured", f"{proven.candidate} passes, at {monthly(proven)}."))
        if proven.candidate == data.decision.get("runner_up"):
            return terms
    elif measured_losers(data) and not data.decision.get("runner_up"):
        return terms
    return [*terms, Term("Runner-up", _runner_up(data, winner))]


def _open_question(data: ReportData) -> str:
    first = next(iter(data.decision.get("to_settle", [])), None)
    return sentences(f"{first['candidate']}: {first['reason']}", first["cure"]) if first else ""


def _without_a_winner(data: ReportData, closest: Any) -> list[Term]:
    unsettled = closest.verdict == "inconclusive"
    name = "What would settle it" if unsettled else "What to relax"
    return [
        Term("Why not", closest.reason),
        Term(name, text_of(closest.cure), trial_command(data, closest)),
        Term("Or relax a gate", when(unsettled, data.decision.get("relax") or "")),
        Term("How sure", _mismatch(closest)),
        Term("Not settled", when(not unsettled, _open_question(data))),
    ]


def _nearest_miss(data: ReportData, losers: list[Any]) -> list[Term]:
    if not (nearest := closest_measured(data, losers)) or nearest.candidate == data.subject.candidate:
        return []
    text = sentences(f"{nearest.candidate}: {nearest.reason}", nearest.cure, _mismatch(nearest))
    return [Term("Closest measured", text, trial_command(data, nearest))]


def _leads(data: ReportData) -> list[Term]:
    """The cheapest of the candidates that lack only evidence."""
    terms = []
    for name, field in (("Cheaper if confirmed", "to_settle"), ("Worth measuring", "worth_measuring")):
        found = [data.candidate(entry["candidate"]) for entry in data.decision.get(field, [])]
        if found and (data.winner or field == "worth_measuring"):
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


def _eyebrow(data: ReportData) -> str:
    created = data.manifest.get("created")
    day = datetime.fromisoformat(created) if created else None
    return " · ".join(
        filter(None, ["evalkit report", data.study.name, f"{day.day} {day:%B %Y}" if day else ""])
    )


def _undecided(data: ReportData, warnings: list[str]) -> FirstScreen:
    tables = {"quantize": data.variants, "quality": data.quality, "speed": data.speed}
    done = listed(stage for stage, table in tables.items() if len(table))
    lost = data.variants[data.variants["status"] != "ok"]
    lead = sentences(
        f"Stages with results: {done}." if done else "", "The cost stage decides, and has not run."
    )
    terms = [Term(row.variant, f"{capital(row.status)}. {text_of(row.error)}") for row in lost.itertuples()]
    return FirstScreen("undecided", _eyebrow(data), "There is no decision yet", lead, [], terms, warnings)


def _unsaid(data: ReportData, warning: str) -> str:
    """Less what this screen says elsewhere. A gate on trust keeps its warning where that has more to say."""
    subject = data.subject
    name, text = f"{subject.candidate}: ", warning.removeprefix(f"{subject.candidate}: ")
    trusted = tuple(f"Its {gate} is taken on trust." for gate in on_trust(subject))
    if data.winner and text.startswith(trusted) and text.endswith("has not been measured."):
        return ""
    if warning.startswith(name) and _mismatch(subject):
        text = text.replace(_mismatch(subject), "").strip()
        return when(text, name + text)
    return warning


def first_screen(data: ReportData) -> FirstScreen:
    warnings = rank_warnings(data.decision, data.cost, data.notes())
    if not (subject := data.subject):
        return _undecided(data, warnings)
    losers = measured_losers(data)
    if data.winner:
        terms = [*_nearest_miss(data, losers), *_beside_a_winner(data, subject)]
    else:
        terms = [*_without_a_winner(data, subject), *_nearest_miss(data, losers)]
    terms = [_on_the_task(data, subject), *terms, *_leads(data), _workload_term(data, subject)]
    return FirstScreen(
        "on_trust" if passes_on_trust(subject) else data.decision["status"],
        _eyebrow(data),
        *_opening(data, losers),
        key_figures(data, subject),
        [term for term in terms if term.text],
        [text for warning in warnings if (text := _unsaid(data, warning))],
        _glossary(data, subject),
    )
