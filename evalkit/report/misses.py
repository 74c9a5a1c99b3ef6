"""What to say where nothing that was measured passes: who missed what, and what would make one pass."""

from typing import Any

from evalkit.report.facts import Facts
from evalkit.report.wording import listed, sentences, text_of
from evalkit.stages.cost.decision.table import GATES

_TARGETS = {
    "quality": "the quality gate",
    "memory": "the memory limit",
    "latency": "the latency target",
    "availability": "the availability target",
    "errors": "the limit on failed requests",
    "capacity": "the capacity that the job needs",
    "self_hosted_only": "the rule against hosted APIs",
}


def measured_losers(facts: Facts) -> list[Any]:
    """Every candidate that was run on its own machine, if none of them passes."""
    rows = facts.labelled(facts.cost.dropna(subset="machine"))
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


def who_missed_what(facts: Facts, losers: list[Any]) -> str:
    """All that `all_missed` leaves out."""
    told, fates = _missed_by_all(losers), dict[str, list[str]]()
    lost = facts.variants[facts.variants["status"] != "ok"]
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


def closest_measured(facts: Facts, losers: list[Any]) -> Any:
    """An older folder names none. There it is the closest of all, or else the cheapest that missed the least."""

    def distance(each: Any) -> tuple[Any, ...]:
        return each.candidate != facts.subject.candidate, len(_missed(each)) or len(_TARGETS), each.Index

    return facts.candidate(facts.decision.get("closest_measured")) or min(losers, key=distance, default=None)


def trial_command(facts: Facts, candidate: Any) -> str:
    """What follows the candidate's advice, where no new measurement is needed for that."""
    settings = text_of(getattr(candidate, "settings", ""))
    return settings and facts.command(f"evalkit decide RUN {settings}")
