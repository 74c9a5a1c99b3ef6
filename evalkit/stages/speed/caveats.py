"""What a reader should know before trusting the timings."""

from collections.abc import Iterator
from itertools import combinations

import pandas as pd

from evalkit.core.units import show_number
from evalkit.run import Note
from evalkit.runtimes.runtime import Runtime
from evalkit.stages.speed.measurement import Ending, Result, none_ended, token_rates
from evalkit.stages.speed.tables import overload, time_lost

NOTABLE_STEAL = 0.05
NOTABLE_CROWDING = 0.1
NOTABLE_DRIFT = 0.2


def on_variant(name: str, runtime: Runtime, results: list[Result], endings: list[Ending]) -> Iterator[Note]:
    state, facts = endings[-1].state, endings[-1].facts
    if state.hopeless:
        yield Note(f"{name}: {state.hopeless}. It was not tested under load.")
    timings = [timing for result in results if result.scenario == "single" for timing in result.trial.timings]
    if not state.natural and any(timing.reasoned for timing in timings):
        cure = "For its natural answers, name a generate set as workload.prompts, and leave workload.lengths out."
        yield Note(f"{name} reasons, and that was counted within the workload's output tokens. {cure}", True)
    if state.replicas > 1:
        capacity = show_number(state.capacity_rps, 2)
        yield Note(
            f"{name}: one replica sustains {capacity}/s, so the load tests sent it 1/{state.replicas} of the traffic."
        )
    for result in results:
        if result.scenario in ("expected", "peak") and (verdict := overload(result)):
            yield Note(f"{name} {verdict}, at the {result.scenario} load.", warning=True)
    if not any(timing.status == "ok" for timing in timings):
        yield Note(
            f"{name}: no request of the workload's size was served. Check its context, or raise speed.budget.",
            True,
        )
    elif (bulk := [each.trial for each in results if each.scenario == "bulk"]) and all(map(none_ended, bulk)):
        yield Note(
            f"{name}: no request at full load ended in time, so its rate is unknown. Raise speed.budget.",
            True,
        )
    yield from (Note(f"{name}: {note}") for ending in endings for note in ending.facts.get("notes", ()))
    if facts.get("placement", "CPU") not in ("CPU", "GPU"):
        yield Note(f"{name} ran with {facts['placement']}.", warning=True)
    yield from (Note(text, warning=True) for text in runtime.timing_warnings(facts))
    steal, crowding = time_lost(results, runtime.remote)
    if steal > NOTABLE_STEAL:
        yield Note(f"{name}: the host took {steal:.0%} of the CPU time while it was timed.", warning=True)
    if crowding > NOTABLE_CROWDING:
        cure = "It is probably faster than shown; measure again on an idle machine."
        yield Note(f"{name} waited for a core {crowding:.0%} of the time. {cure}", warning=True)
    rates = [token_rates(result.trial.steps)[0] for result in results if result.scenario == "single"]
    if len(rates) > 1 and (drift := max(rates) / min(rates) - 1) > NOTABLE_DRIFT:
        yield Note(f"{name}: its speed drifted by {drift:.0%} between rounds, which widens its intervals.")


def ties(table: pd.DataFrame) -> Iterator[Note]:
    bulk = table[(table["scenario"] == "bulk") & (table["metric"] == "requests_per_s")].dropna(subset="low")
    tied = [
        f"{one.variant} and {other.variant}"
        for one, other in combinations(bulk.itertuples(), 2)
        if one.low <= other.high and other.low <= one.high
    ]
    if tied:
        yield Note(f"Tied in throughput, since their intervals overlap: {'; '.join(tied)}.")
