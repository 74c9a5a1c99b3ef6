"""What a reader should know before trusting the timings."""

from collections.abc import Iterator
from itertools import combinations

import pandas as pd

from evalkit.core.findings import wording
from evalkit.core.units import show_number
from evalkit.run import Note
from evalkit.runtimes.runtime import Runtime
from evalkit.stages.speed.measurement import Ending, Result, none_ended, token_rates
from evalkit.stages.speed.tables import overload, time_lost

NOTABLE_STEAL = 0.05
NOTABLE_CROWDING = 0.1
NOTABLE_DRIFT = 0.2


@wording
def hopeless(variant: str, why: str) -> str:
    return f"{variant}: {why}. It was not tested under load."


@wording
def reasoning_cut_short(variant: str) -> str:
    return (
        f"{variant} reasons, and that was counted within the workload's output tokens. "
        "For its natural answers, name a generate set as workload.prompts, and leave workload.lengths out."
    )


@wording
def share_of_load(variant: str, capacity_rps: float, replicas: int) -> str:
    return (
        f"{variant}: one replica sustains {show_number(capacity_rps, 2)}/s, "
        f"so the load tests sent it 1/{replicas} of the traffic."
    )


@wording
def overloaded(variant: str, how: str, scenario: str) -> str:
    return f"{variant} {how}, at the {scenario} load."


@wording
def none_served(variant: str) -> str:
    return (
        f"{variant}: no request of the workload's size was served. Check its context, or raise speed.budget."
    )


@wording
def rate_unknown(variant: str) -> str:
    return f"{variant}: no request at full load ended in time, so its rate is unknown. Raise speed.budget."


@wording
def split_placement(variant: str, placement: str) -> str:
    return f"{variant} ran with {placement}."


@wording
def stolen_time(variant: str, share: float) -> str:
    return f"{variant}: the host took {share:.0%} of the CPU time while it was timed."


@wording
def crowded(variant: str, share: float) -> str:
    return (
        f"{variant} waited for a core {share:.0%} of the time. "
        "It is probably faster than shown; measure again on an idle machine, in a new run folder."
    )


@wording
def drifted(variant: str, share: float) -> str:
    return f"{variant}: its speed drifted by {share:.0%} between rounds, which widens its intervals."


@wording
def timed_briefly(variant: str) -> str:
    return f"{variant} had failed a quality gate, so it was timed only briefly."


@wording
def left_behind(variant: str, rival: str) -> str:
    return (
        f"{variant} was timed only briefly, since {rival} passes on quality and is far quicker. "
        "Set speed.budget to time it in full."
    )


@wording
def one_of_several(variant: str, processes: int) -> str:
    return (
        f"{variant} has {processes} processes on a machine. Its figures are those of one, while the others were at "
        f"full load, so a machine serves {processes} times its rate."
    )


def on_variant(name: str, runtime: Runtime, results: list[Result], endings: list[Ending]) -> Iterator[Note]:
    state, facts = endings[-1].state, endings[-1].facts
    if state.brief:
        yield Note(timed_briefly(name))
    if state.hopeless:
        yield Note(hopeless(name, state.hopeless))
    timings = [timing for result in results if result.scenario == "single" for timing in result.trial.timings]
    if not state.natural and any(timing.reasoned for timing in timings):
        yield Note(reasoning_cut_short(name), warning=True)
    if state.replicas > 1:
        yield Note(share_of_load(name, state.capacity_rps, state.replicas))
    for result in results:
        if result.scenario in ("expected", "peak") and (verdict := overload(result)):
            yield Note(overloaded(name, verdict, result.scenario), warning=True)
    if not any(timing.status == "ok" for timing in timings):
        yield Note(none_served(name), warning=True)
    elif (bulk := [each.trial for each in results if each.scenario == "bulk"]) and all(map(none_ended, bulk)):
        yield Note(rate_unknown(name), warning=True)
    yield from (Note(f"{name}: {note}") for ending in endings for note in ending.facts.get("notes", ()))
    if facts.get("placement", "CPU") not in ("CPU", "GPU"):
        yield Note(split_placement(name, facts["placement"]), warning=True)
    yield from (Note(text, warning=True) for text in runtime.timing_warnings(facts))
    steal, crowding = time_lost(results, runtime.remote)
    if steal > NOTABLE_STEAL:
        yield Note(stolen_time(name, steal), warning=True)
    if crowding > NOTABLE_CROWDING:
        yield Note(crowded(name, crowding), warning=True)
    rates = [token_rates(result.trial.steps)[0] for result in results if result.scenario == "single"]
    if len(rates) > 1 and (drift := max(rates) / min(rates) - 1) > NOTABLE_DRIFT:
        yield Note(drifted(name, drift))


def ties(table: pd.DataFrame) -> Iterator[Note]:
    bulk = table[(table["scenario"] == "bulk") & (table["metric"] == "requests_per_s")].dropna(subset="low")
    tied = [
        f"{one.variant} and {other.variant}"
        for one, other in combinations(bulk.itertuples(), 2)
        if one.low <= other.high and other.low <= one.high
    ]
    if tied:
        yield Note(f"Tied in throughput, since their intervals overlap: {'; '.join(tied)}.")
