"""From an endpoint's timed requests to a model of it: a lone request's time by its lengths, and how requests
share the server."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from evalkit.stages.cost.capacity.engines import Context, Floats, Service, SweepEngine, Swept
from evalkit.stages.cost.capacity.fitting import fit_costs, spread

_SIDES = ["input_tokens", "output_tokens"]
_VARIED = 1.5  # the longest over the shortest, for a fixed time to be told from a time for each token


def refused_from(requests: pd.DataFrame) -> int:
    """The shortest request that the server called too long, among those longer than all that it served."""
    tokens = requests[_SIDES].sum(axis=1)
    longest = np.nan_to_num(tokens[requests["status"] == "ok"].max(), nan=np.inf)
    refused = tokens[(requests["status"] == "rejected") & (tokens > longest)]
    return int(refused.min()) if len(refused) else Context().tokens + 1


def _alone(requests: pd.DataFrame, context: Context) -> SweepEngine:
    inputs, outputs = requests[_SIDES].fillna(0).to_numpy(float).T
    whole_s, later = requests["latency_ms"].to_numpy(float) / 1e3, np.maximum(outputs - 1, 0)
    first_s = np.fmin(requests["ttft_ms"].to_numpy(float) / 1e3, whole_s)
    token_s = float((whole_s - first_s).sum() / later.sum()) if later.any() else 0.0
    in_one_piece = later.any() and (whole_s - first_s).sum() < 0.02 * whole_s.sum()
    varied = inputs.max() >= _VARIED * inputs.min(), in_one_piece and later.max() >= _VARIED * later.min()
    used = np.array([varied[0], True, varied[1]])
    costs = np.zeros(3)
    costs[used] = fit_costs(np.column_stack([np.ones(len(inputs)), inputs, later])[:, used], first_s)
    if in_one_piece:  # so that it still counts as one that writes answers
        token_s = max(token_s, 1e-9)
    return SweepEngine(np.array([0.0, 1.0]), costs, token_s, context, float(inputs.min()))


def _work_s(engine: SweepEngine, requests: pd.DataFrame) -> Floats:
    return np.add(*engine.alone_s(*requests[_SIDES].fillna(0).to_numpy(np.int64).T))


def _most_streaming(sweep: pd.DataFrame) -> int:
    """How many answers were ever under way at once. Those that wait for a slot have no first token yet."""
    most = 0
    for _, trial in sweep.dropna(subset="ttft_ms").groupby("trial"):
        first_s, last_s = (
            np.sort(trial["arrival_s"] + trial[end] / 1e3) for end in ("ttft_ms", "latency_ms")
        )
        under_way = np.arange(1, len(first_s) + 1) - np.searchsorted(last_s, first_s, side="right")
        most = max(most, int(under_way.max()))
    return most


def _pace(paces: dict[int, float], streaming: int) -> Floats:
    """Past the slots, more clients only queue. Where answers do not show them, they are at the rate's knee."""
    enough = 0.95 * max(paces.values())
    slots = min(level for level, pace in paces.items() if pace >= enough)
    if streaming > 1:
        slots = min(max(streaming, math.ceil(enough)), max(paces))
    full = min(paces[min(level for level in paces if level >= slots)], slots)
    points = {0: 0.0} | {level: paces[level] for level in sorted(paces) if level < slots} | {slots: full}
    return np.interp(np.arange(slots + 1), list(points), list(points.values()))


def _at_an_end(engine: SweepEngine, alone: float, together: float) -> SweepEngine:
    """Slower by these factors, for a lone request and for a full server."""
    crowd = together / alone if (together - alone) * (together - 1) > 0 else 1.0
    pace = np.clip(engine.pace / crowd, np.minimum(engine.pace, 1), np.arange(engine.slots + 1))
    return replace(engine.slowed(alone), pace=pace)


def fit_server(speed: pd.DataFrame, requests: pd.DataFrame, context: Context) -> Service | None:
    """From its rows of speed.csv and its timed requests."""
    columns = requests.columns.union(["concurrency", "trial", "arrival_s", "ttft_ms"])
    answered = requests.reindex(columns=columns)[requests["status"] == "ok"]
    if not (answered["scenario"] == "single").any():
        return None
    alone = answered[answered["scenario"].isin(["single", "probe"])]
    swept = answered[answered["scenario"] == "concurrency_sweep"]
    engine = _alone(alone, context)

    rates = speed[(speed["scenario"] == "concurrency_sweep") & (speed["metric"] == "requests_per_s")]
    rates = rates[(rates["value"] > 0) & (len(swept) > 0)]
    paces = {1: 1.0}
    if len(rates):
        work_s = pd.Series(_work_s(engine, swept), swept.index)
        by_level = work_s.groupby(swept["concurrency"]).mean()
        for level, rate in zip(rates["concurrency"].astype(int), rates["value"], strict=True):
            paces.setdefault(level, min(rate * by_level.get(level, work_s.mean()), level))
    engine = replace(engine, pace=_pace(paces, _most_streaming(swept)))

    single = alone[alone["scenario"] == "single"]
    times = pd.DataFrame({"real": single["latency_ms"] / 1e3, "fitted": _work_s(engine, single)})
    if single["round"].nunique() > 1:
        times = times.groupby(single["round"]).sum()
    fast, slow = crowded = spread(times["real"] / times["fitted"])
    if len(full := rates[(rates["concurrency"] >= engine.slots) & (rates["low"] > 0)]):
        rate = full.loc[full["concurrency"].idxmin()]
        crowded = rate["value"] / rate["high"], rate["value"] / rate["low"]
    notes = []
    if rates.empty:
        notes.append("With no concurrency sweep, it is sized for one request at a time. Set speed.sweeps.")
    elif engine.slots == max(paces):
        notes.append(
            f"No more than {engine.slots} requests were tried at once; more are taken to add nothing."
        )
    return Service(
        engine,
        _at_an_end(engine, slow, crowded[1]),
        _at_an_end(engine, fast, crowded[0]),
        "simulated",
        answered[_SIDES].sum(axis=1).max(),
        tuple(notes),
        Swept(tuple(alone[_SIDES].max()), tuple(swept[_SIDES].mean()) if len(rates) else None),
    )
