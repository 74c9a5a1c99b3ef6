"""The first screen: the decision in plain words, what it gives up, and how sure it is."""

import re
from datetime import datetime
from typing import NamedTuple

from evalkit.core.findings import Finding, headed, joined
from evalkit.report.data import ReportData, is_hosted, monthly, passes_on_trust, price_of
from evalkit.report.sections import search
from evalkit.report.sections.confirmation import confirmation
from evalkit.report.sections.estimates import deployed_today
from evalkit.report.sections.key_figures import KeyFigure, key_figures, shown_gate, task_scores
from evalkit.report.sections.latency import compared_latencies
from evalkit.report.sections.traffic import sensitivities
from evalkit.report.sections.warnings import rank_warnings
from evalkit.report.sections.workload import describe_workload
from evalkit.report.wording import capital, counted, known, listed, percent, sentences, when
from evalkit.run.decision import GATES, CostRow
from evalkit.run.manifest import Manifest
from evalkit.stages.cost.pricing.machines import Autoscaled
from evalkit.study import Study
from evalkit.study.variants import Variant

_TARGETS = {
    "quality": "the quality gate",
    "memory": "the memory limit",
    "latency": "the latency target",
    "availability": "the availability target",
    "errors": "the limit on failed requests",
    "capacity": "the capacity that the job needs",
    "self_hosted_only": "the rule against hosted APIs",
    "mode": "the kind of work",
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
    choice: str
    price: str  # ends the headline, and is set apart in it
    lead: str
    tiles: list[KeyFigure]
    terms: list[Term]
    warnings: list[str]
    glossary: str = ""

    @property
    def headline(self) -> str:
        return self.choice + self.price


def measured_losers(data: ReportData) -> list[CostRow]:
    """Every candidate that was run on its own machine, if none of them passes."""
    rows = sorted((row for row in data.candidates if row.machine), key=data.hue_of)
    return [] if any(row.verdict == "pass" for row in rows) else rows


def _missed(candidate: CostRow) -> list[str]:
    return [_TARGETS.get(gate, gate) for gate in candidate.failed_gates]


def _missed_by_all(losers: list[CostRow]) -> list[str]:
    return [target for target in _missed(losers[0]) if all(target in _missed(each) for each in losers)]


def all_missed(losers: list[CostRow]) -> str:
    """As a headline."""
    if any(each.verdict != "fail" for each in losers):
        return "No measured variant is known to pass"
    count = len({each.variant for each in losers})
    who = {1: "The only measured variant", 2: "Both measured variants"}.get(count)
    return f"{who or f'All {count} measured variants'} missed {listed(_missed_by_all(losers)) or 'a target'}"


def who_missed_what(data: ReportData, losers: list[CostRow]) -> str:
    """All that `all_missed` leaves out."""
    told, fates = _missed_by_all(losers), dict[str, list[str]]()
    lost = data.variants[data.variants["status"] != "ok"]
    absent = set(zip(lost["variant"], lost["machine"], strict=True))
    for each in losers:
        own = [f"{'also ' if told else ''}missed {aim}" for aim in _missed(each) if aim not in told]
        if (each.variant, each.machine) in absent:
            own = ["did not run"]
        elif each.verdict != "fail":
            own = [f"could not be judged on {each.failed_gate}"]
        for fate in own:
            fates.setdefault(fate, []).append(data.label(each.variant, each.machine))
    return sentences(*(f"{listed(names)} {fate}." for fate, names in fates.items()))


def closest_measured(data: ReportData, losers: list[CostRow]) -> CostRow | None:
    """An older folder names none. There it is the closest of all, or else the cheapest that missed the least."""

    def distance(each: CostRow) -> tuple[bool, int, int]:
        return each is not data.subject, len(_missed(each)) or len(_TARGETS), data.candidates.index(each)

    return data.decision.row(data.decision.closest_measured) or min(losers, key=distance, default=None)


def trial_command(data: ReportData, candidate: CostRow) -> str:
    """What follows the candidate's advice, where no new measurement is needed for that."""
    return candidate.settings and data.command(f"evalkit decide RUN {candidate.settings}")


def _advice(data: ReportData, winner: CostRow) -> tuple[str, str]:
    """What to do, and the price that ends the sentence."""
    price = when(known(winner.usd_per_month), f"for {price_of(winner).value} a month")
    comma = when(price, ", ")
    if is_hosted(winner):
        return f"use the hosted API {winner.offer}{comma}", price
    fleet = when(winner.price_basis == Autoscaled.label, "up to ") + counted(winner.replicas, "replica")
    what = filter(
        None, [when(known(winner.replicas), fleet), winner.variant or winner.candidate.rpartition("@")[0]]
    )
    unnamed = winner.offer == "local" and "name" not in data.study.machine.model_fields_set
    where = " on the measured machine" if unnamed else when(winner.offer, f" on {winner.offer}")
    if winner.machines < winner.replicas:
        where = f", {winner.replicas / winner.machines:,.0f} to a machine,{where}"
    where += when(winner.price_basis == Autoscaled.label, ", autoscaled")
    return f"run {' of '.join(what)}{where}{comma}", price


def _trust(candidate: CostRow) -> str:
    gates = candidate.on_trust
    return when(gates, f"Its {listed(gates, 5)} {'is' if len(gates) == 1 else 'are'} taken on trust.")


def _claim(data: ReportData, winner: CostRow) -> str:
    gates = listed(gate for gate in GATES if gate in winner.gates and gate not in winner.on_trust)
    passes, count = f"passes on {gates}" if gates else "carries the traffic", len(data.candidates)
    if winner.on_trust:
        passes = "passes if the study's assumptions hold"
    if not data.decision.compared:
        claim = f"It {passes}, but has no price, so its cost was not compared."
    elif count == 1:
        claim = f"It is the only candidate, and {passes}."
    else:
        claim = f"Of {count} candidates, it is the cheapest that {passes}."
    return sentences(claim, _trust(winner))


def _opening(data: ReportData, subject: CostRow, losers: list[CostRow]) -> tuple[str, str, str]:
    """The headline, its price and the lead. That nothing measured passes comes before any win on trust."""
    settled = losers and all(each.verdict == "fail" for each in losers)
    fates = sentences(f"{all_missed(losers)}." if settled else "", losers and who_missed_what(data, losers))
    if data.decision.likely_cheapest:
        advice, price = _advice(data, subject)
        lead = f"Of {counted(len(data.candidates), 'candidate')}, it costs the least by its likely figure."
        unmeasured = "Nothing was measured, neither speed nor quality, so nothing is recommended."
        return (
            f"Likely cheapest: {advice}",
            price,
            sentences(when(len(data.candidates) > 1, lead), unmeasured),
        )
    if not (winner := data.winner):
        unsettled = data.decision.status == "inconclusive"
        closest = f"{subject.candidate} comes closest, and these are its figures."
        headline = "No candidate is known to pass yet" if unsettled else "No candidate passes"
        return headline, "", sentences(when(len(losers) > 1, fates), closest)
    advice, price = _advice(data, winner)
    if losers and winner.on_trust:
        fallback = f"The fallback, shown below, is to {advice}{price}."
        return all_missed(losers), "", sentences(who_missed_what(data, losers), fallback, _trust(winner))
    headline = f"On trust: {advice}" if winner.on_trust else capital(advice)
    return headline, price, sentences(fates, _claim(data, winner))


def _glossary(data: ReportData, subject: CostRow) -> str:
    """Only the words that this screen uses."""
    named = subject if subject.variant else closest_measured(data, measured_losers(data))
    named = named or _cheapest_measured(data) or subject
    variant = next((each for each in data.study.variants if each.name == named.variant), None)
    built = data.variants.loc[data.variants["variant"] == named.variant, "precision"].dropna()
    gate = shown_gate(data, subject) if subject.variant != data.study.reference else None
    return sentences(
        explain_precision(variant, next(iter(built), "")),
        when(known(subject.replicas) or known(named.replicas), REPLICA),
        gate and gate[0].metric.meaning,
    )


def _on_the_task(data: ReportData, subject: CostRow) -> Term:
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


def _workload_term(data: ReportData, subject: CostRow) -> Term:
    variant = next((each for each in data.study.variants if each.name == subject.variant), None)
    model = (variant.model or (data.study.model if variant.takes_model else None)) if variant else None
    model = model or (data.study.model if subject.evidence == "estimated" else None)
    return Term("The job", describe_workload(data, model, data.decision.warnings))


def _certainty(data: ReportData, winner: CostRow) -> str:
    compared = compared_latencies(data)
    own = compared[(compared["variant"] == winner.variant) & (compared["machine"] == winner.machine)]
    tests = own[own["held_out"].astype(bool)]
    if winner.evidence == "simulated":
        source = "was measured" if winner.machine else "is from the benchmark results in the study"
        check = "which no load test checked"
        if data.decision.confirmed:
            check = "which the server bore out"
        elif len(tests):
            off, requests = tests["error"].abs().max(), tests.drop_duplicates("scenario")["n"].sum()
            check = f"whose latencies were off by up to {percent(off)} in load tests of {counted(requests, 'request')}"
        timed = winner.hardware_mismatch or f"Its speed {source}."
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
    basis = sentences(when(winner.evidence != "simulated", winner.hardware_mismatch), basis)
    return sentences(basis, *sensitivities(data)[:1])


def _runner_up(data: ReportData, winner: CostRow) -> str:
    if not (second := data.decision.row(data.decision.runner_up)):
        return "No other candidate passes." if len(data.candidates) > 1 else ""
    more = second.usd_per_month - winner.usd_per_month
    if not known(more):
        fleet = f", with {counted(second.replicas, 'replica')}" if known(second.replicas) else ""
        return sentences(f"{second.candidate} passes too{fleet}. It has no price.", _trust(second))
    best = data.decision.best_quality
    if more > 1e-9 * winner.usd_per_month:
        return sentences(f"{second.candidate}, at {monthly(second)}.", _trust(second))
    finest = (
        f"The best quality at this cost is that of {best}." if best not in (None, winner.candidate) else ""
    )
    return sentences(f"{second.candidate}, at the same cost, with no more headroom.", _trust(second), finest)


def _cheapest_measured(data: ReportData) -> CostRow | None:
    proven = (row for row in data.candidates if row.machine and row.verdict == "pass" and not row.on_trust)
    return next(proven, None)


def _beside_a_winner(data: ReportData, winner: CostRow) -> list[Term]:
    terms = [Term("Served for real", confirmation(data, winner)), Term("How sure", _certainty(data, winner))]
    if winner.on_trust and (proven := _cheapest_measured(data)):
        terms.append(Term("Cheapest measured", f"{proven.candidate} passes, at {monthly(proven)}."))
        if proven.candidate == data.decision.runner_up:
            return terms
    elif measured_losers(data) and not data.decision.runner_up:
        return terms
    return [*terms, Term("Runner-up", _runner_up(data, winner))]


def _open_question(data: ReportData) -> str:
    first = next(iter(data.decision.to_settle), None)
    return sentences(f"{first.candidate}: {first.reason}", first.cure) if first else ""


def _without_a_winner(data: ReportData, closest: CostRow) -> list[Term]:
    unsettled = closest.verdict == "inconclusive"
    name = "What would settle it" if unsettled else "What to relax"
    return [
        Term("Why not", closest.reason),
        Term(name, closest.cure, trial_command(data, closest)),
        Term("Or relax a gate", when(unsettled, data.decision.relax)),
        Term("How sure", closest.hardware_mismatch),
        Term("Not settled", when(not unsettled, _open_question(data))),
    ]


def _beside_an_estimate(data: ReportData, subject: CostRow) -> list[Term]:
    others = [
        each
        for each in data.candidates
        if each is not subject and each.verdict != "fail" and known(each.usd_per_month)
    ]
    own = next((each for each in (subject, *others) if each.command), None)
    near = [each.candidate for each in others if each.usd_per_month_low <= subject.usd_per_month_high]
    second = f"{others[0].candidate}, at {monthly(others[0])}." if others else ""
    return [
        Term(
            "How sure",
            sentences(subject.reason, when(near, f"By their ranges, {listed(near)} could cost no more.")),
        ),
        Term("Runner-up", second),
        Term(
            "To measure it",
            f"The commands for {own.candidate} are under “Worth measuring”, below." if own else "",
        ),
    ]


def _nearest_miss(data: ReportData, losers: list[CostRow]) -> list[Term]:
    if not (nearest := closest_measured(data, losers)) or nearest is data.subject:
        return []
    text = sentences(f"{nearest.candidate}: {nearest.reason}", nearest.cure, nearest.hardware_mismatch)
    return [Term("Closest measured", text, trial_command(data, nearest))]


def _leads(data: ReportData) -> list[Term]:
    """The cheapest of the candidates that lack only evidence."""

    def term(name: str, text: str, others: int) -> Term:
        more = f"{counted(others, 'other')} {'is' if others == 1 else 'are'} listed below."
        return Term(name, sentences(text, when(others, more)))

    terms = [
        Term("With a prompt cache", saving.sentence)
        for saving in data.decision.savings
        if saving.evidence and (not data.winner or saving.saves_usd_per_month > 1e-9)
    ]
    if data.winner and (unsettled := data.decision.to_settle):
        first = data.candidate(unsettled[0].candidate)
        text = f"{first.candidate}, at {monthly(first)}. Its {first.failed_gate} is not settled."
        terms.append(term("Cheaper if confirmed", sentences(text, first.cure), len(unsettled) - 1))
    if (estimated := data.decision.worth_measuring) and not data.decision.likely_cheapest:
        first = data.candidate(estimated[0].candidate)
        text = f"{first.candidate} is estimated at {monthly(first)}. An estimate is never recommended."
        terms.append(term("Worth measuring", text, len(estimated) - 1))
    return terms


def eyebrow(study: Study, info: Manifest) -> str:
    day = datetime.fromisoformat(info.created) if info.created else None
    kind = "evalkit estimate" if info.estimated else "evalkit report"
    return " · ".join(filter(None, [kind, study.name, f"{day.day} {day:%B %Y}" if day else ""]))


def _undecided(data: ReportData, warnings: list[str]) -> FirstScreen:
    tables = {"quantize": data.variants, "quality": data.quality, "speed": data.speed}
    done = listed(stage for stage, table in tables.items() if len(table))
    lost = data.variants[data.variants["status"] != "ok"]
    lead = sentences(
        f"Stages with results: {done}." if done else "", "The cost stage decides, and has not run."
    )
    terms = [
        Term(row.variant, f"{capital(row.status)}. {data.worded(row.error, on_data=False)}")
        for row in lost.itertuples()
    ]
    return FirstScreen(
        "undecided", eyebrow(data.study, data.info), "There is no decision yet", "", lead, [], terms, warnings
    )


def _unsaid(data: ReportData, subject: CostRow, warning: Finding) -> str:
    """Less what this screen says elsewhere. A gate on trust keeps its warning where that has more to say."""

    def is_said(caveat: Finding) -> bool:
        reason = caveat.values.get("reason") if data.winner and caveat.code == "taken_on_trust" else None
        unmeasured = isinstance(reason, Finding) and reason.parts[-1].code == "not_measured"
        return unmeasured or caveat == subject.hardware_mismatch

    said = warning.values.get("said")
    if not (isinstance(said, Finding) and warning.names == [subject.candidate]):
        return warning
    rest = joined(caveat for caveat in said.parts if not is_said(caveat))
    return rest and headed(subject.candidate, rest)


def first_screen(data: ReportData) -> FirstScreen:
    warnings = rank_warnings(data.decision, data.notes())
    if not (subject := data.subject):
        return _undecided(data, [*warnings])
    losers = measured_losers(data)
    if data.winner:
        terms = [*_nearest_miss(data, losers), *_beside_a_winner(data, subject)]
    elif data.decision.likely_cheapest:
        terms = _beside_an_estimate(data, subject)
    else:
        terms = [*_without_a_winner(data, subject), *_nearest_miss(data, losers)]
    terms = [_on_the_task(data, subject), *terms, Term("The search", search.outcome(data))]
    terms += [
        *_leads(data),
        Term("Deployed today", deployed_today(data, subject)),
        _workload_term(data, subject),
    ]
    return FirstScreen(
        "on_trust" if passes_on_trust(subject) else data.decision.status,
        eyebrow(data.study, data.info),
        *_opening(data, subject, losers),
        key_figures(data, subject),
        [term for term in terms if term.text],
        [text for warning in warnings if (text := _unsaid(data, subject, warning))],
        _glossary(data, subject),
    )
