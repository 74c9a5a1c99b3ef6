"""The stage's time goes to the variants that can still win."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from evalkit.stages.speed.measurement import Measurement, capacity_rps
from evalkit.study import Study, Variant

BRIEF_SHARE = 1 / 3
SHORTEST_BRIEF_S = 10.0  # enough for a decision, should its gate be relaxed later
MOST_SHARE = 3.0
_FAR_AHEAD = 1.5  # more than a machine drifts between two turns


class Budget(NamedTuple):
    seconds: float
    brief: bool = False


def saves_time(study: Study) -> bool:
    """A budget that the study states is spent in full, and a baseline is compared on every variant's speed."""
    return "budget_s" not in study.speed.model_fields_set and not study.baseline


def allot(study: Study, verdicts: pd.DataFrame, variants: Sequence[Variant]) -> dict[str, Budget]:
    """By variant. `verdicts` is gates.csv. A server that someone else runs never gets more load for it."""
    each_s, failed = study.speed.budget_s, set(verdicts.loc[verdicts["verdict"] == "fail", "variant"])
    names = [variant.name for variant in variants]
    brief_s = max(BRIEF_SHARE * each_s, SHORTEST_BRIEF_S)
    budgets = dict.fromkeys(names, Budget(each_s))
    if brief_s >= each_s or failed.issuperset(names):
        return budgets
    losers = failed.intersection(names)
    heirs = [each.name for each in variants if each.name not in failed and (each.launch or not each.remote)]
    longer_s = min(each_s + (each_s - brief_s) * len(losers) / max(len(heirs), 1), MOST_SHARE * each_s)
    longer_s = each_s if saves_time(study) else longer_s
    return budgets | dict.fromkeys(heirs, Budget(longer_s)) | dict.fromkeys(losers, Budget(brief_s, True))


def _lone_rps(measurement: Measurement) -> list[float]:
    return [capacity_rps(each.trial) for each in measurement.results if each.scenario == "single"]


def far_ahead(rival: Measurement, own: Measurement) -> bool:
    """Whether the rival's worst round is far quicker than its best, both for a lone request and at full load."""
    if not (rival.rounds and own.rounds) or rival.state.hopeless:
        return False
    pairs = (_lone_rps(rival), _lone_rps(own)), (rival.state.capacities_rps, own.state.capacities_rps)
    return all(min(theirs) > _FAR_AHEAD * max(ours) > 0 for theirs, ours in pairs)
