"""A server seen from outside, through the results of `vllm bench serve`."""

import math
from statistics import fmean
from typing import NamedTuple

import numpy as np

from evalkit.inputs.vllm_bench import BenchResult
from evalkit.stages.cost.capacity.engines import ContextLimit, Service, SweepEngine, Swept
from evalkit.stages.cost.wording import estimates as say

_UNREPEATED = 1.25  # stands in for an interval
_NEARLY_FULL = 0.75  # of the highest rate: from here on, a first token may wait in a queue
_OTHERS_PROMPTS = 3  # the most that they slow a first token by, beyond what they slow the later ones
_ALONE = 2  # requests at once, up to which a result shows a lone one's times


class _Level(NamedTuple):
    at_once: float  # by Little's law, without those in a queue
    rps: float
    ttft_s: float
    slow_ttft_s: float
    token_s: float


def _level(result: BenchResult) -> _Level:
    """Where all were sent together, the first token's time is mostly a wait. No prompt takes longer than the gap."""
    ttft_s, token_s = result.mean_ttft_ms / 1e3, result.mean_tpot_ms / 1e3
    flooded = not result.paced and (result.max_concurrency or math.inf) >= result.completed > 1
    ttft_s = min(ttft_s, 1 / result.rps + token_s) if flooded else ttft_s
    slow_s = result.p99_ttft_ms / 1e3 * result.paced  # otherwise it is that of the clients' common start
    return _Level(max(result.rps * (ttft_s + result.answer_s), 1), result.rps, ttft_s, slow_s, token_s)


def _without_queue(level: _Level, lightest: _Level, highest_rps: float) -> _Level:
    """The simulation has a queue of its own, so that wait must not count as a part of every request."""
    if level.rps < _NEARLY_FULL * highest_rps or not lightest.token_s:
        return level
    most = _OTHERS_PROMPTS * max(level.token_s / lightest.token_s, 1)
    ttft_s = min(level.ttft_s, most * lightest.ttft_s)
    return level._replace(
        at_once=max(level.at_once - level.rps * (level.ttft_s - ttft_s), 1),
        ttft_s=ttft_s,
        slow_ttft_s=min(level.slow_ttft_s, most * max(lightest.slow_ttft_s, lightest.ttft_s)),
    )


def fit_vllm_bench(results: list[BenchResult], context: ContextLimit) -> Service:
    inputs, outputs = (fmean(side) for side in zip(*(each.tokens for each in results), strict=True))
    levels: list[_Level] = []
    for level in sorted(map(_level, results)):  # past the highest rate, more requests only queue
        levels += [level] if not levels or level.rps > 1.02 * levels[-1].rps else []
    levels = sorted(_without_queue(each, levels[0], levels[-1].rps) for each in levels)
    lightest, later = levels[0], max(outputs - 1, 0)
    token_s = min(each.token_s for each in levels)

    def engine(ttft_s: float, token_s: float, slower: float) -> SweepEngine:
        work_s, points = ttft_s + later * token_s, {0.0: 0.0, 1.0: 1.0}
        for level in levels:
            points[level.at_once] = max(min(level.rps * work_s / slower, level.at_once), *points.values())
        slots = math.ceil(levels[-1].at_once - 0.05)
        pace = np.interp(np.arange(slots + 1), *np.transpose(sorted(points.items())))
        return SweepEngine(pace, np.array([0, ttft_s / inputs, 0]), token_s, context, inputs)

    def alone_s(slow: bool) -> float:
        """The simulation slows a first token as it does the later ones. This covers every level at that."""
        times_s = ((max(each.ttft_s, each.slow_ttft_s * slow), each.token_s or 1) for each in levels)
        return max(ttft_s * (token_s or 1) / own_s for ttft_s, own_s in times_s)

    quicker = _UNREPEATED * (lightest.at_once if lightest.at_once > _ALONE else 1)
    notes = [say.timed_by_vllm_bench(results[0].model_id, len(results), levels[-1].at_once)]
    notes += [say.NO_LONE_RESULT] if lightest.at_once > _ALONE else []
    longest = np.max([*(each.longest for each in results), (inputs, outputs)], axis=0)
    return Service(
        engine(alone_s(False), token_s, 1),
        engine(alone_s(True) * _UNREPEATED, token_s * _UNREPEATED, _UNREPEATED),
        engine(min(each.ttft_s for each in levels) / quicker, token_s / quicker, 1 / _UNREPEATED),
        "simulated",
        float(longest.sum()),
        tuple(notes),
        Swept((longest[0], longest[1]), (inputs, outputs)),
        sum(each.completed for each in results),
    )
