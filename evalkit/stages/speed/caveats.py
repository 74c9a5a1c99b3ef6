"""What a reader should know before trusting the timings."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
import pandas as pd

from evalkit.core import host
from evalkit.core.units import show_number
from evalkit.run import Note
from evalkit.stages.speed.figures import overload
from evalkit.stages.speed.measurement import Ending, Result
from evalkit.stages.speed.rates import none_ended, token_rates

NOTABLE_STEAL = 0.05
NOTABLE_CROWDING = 0.1
NOTABLE_DRIFT = 0.2
# The CPU's flags that matter most for speed, and llama.cpp's names for them.
_BUILD_NAMES = {
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx512f": "AVX512",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}


def unused_instruction_sets(cpu_has: list[str], build_has: list[str]) -> list[str]:
    return [name for flag, name in _BUILD_NAMES.items() if flag in cpu_has and name not in build_has]


def time_lost(results: list[Result], runtime: str) -> tuple[float, float]:
    """Steal and crowding. An endpoint's crowding is unknown: only its client's threads are seen."""
    weights = [result.trial.duration_s + 1e-9 for result in results]
    steal, crowding = np.average([result.usage[1:] for result in results], axis=0, weights=weights)
    return float(steal), np.nan if runtime == "endpoint" else float(crowding)


def on_variant(name: str, runtime: str, results: list[Result], endings: list[Ending]) -> Iterator[Note]:
    course, facts = endings[-1].course, endings[-1].facts
    if course.hopeless:
        yield Note(f"{name}: {course.hopeless}. It was not tested under load.")
    timings = [timing for result in results if result.scenario == "single" for timing in result.trial.timings]
    if not course.natural and any(timing.reasoned for timing in timings):
        cure = "For its natural answers, name a generate set as workload.prompts, and leave workload.lengths out."
        yield Note(f"{name} reasons, and that was counted within the workload's output tokens. {cure}", True)
    if course.replicas > 1:
        capacity = show_number(course.capacity_rps, 2)
        yield Note(
            f"{name}: one replica sustains {capacity}/s, so the load tests sent it 1/{course.replicas} of the traffic."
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
    if runtime == "llama.cpp" and (
        unused := unused_instruction_sets(host.cpu()["instruction_sets"], facts["build_features"])
    ):
        cure = "Reinstall llama-cpp-python from source on this machine."
        yield Note(
            f"This llama.cpp was built without the CPU's {', '.join(unused)}, and may be far slower. {cure}",
            True,
        )
    steal, crowding = time_lost(results, runtime)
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
