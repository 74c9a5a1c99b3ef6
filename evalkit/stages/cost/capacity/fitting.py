"""From timings to a model of one replica: from the engine's steps, from llama-bench, or from an endpoint's requests."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from evalkit.core import scheduler
from evalkit.core.stats import repeat_interval
from evalkit.inputs.llama_bench import LlamaBench
from evalkit.models.kinds import model_kind
from evalkit.models.shape import Shape
from evalkit.stages.cost.capacity.engines import (
    PREFILL_TERMS,
    ContextLimit,
    Floats,
    Service,
    StepEngine,
    SweepEngine,
    Swept,
    TimedSettings,
    prefill_rows,
)
from evalkit.stages.cost.capacity.request_times import fit_request_times
from evalkit.stages.cost.capacity.unevenness import measured_unevenness
from evalkit.stages.cost.wording import capacity as say

FITTED_SCENARIOS = ("single", "probe", "bulk", "concurrency_sweep", "batch_sweep")
_DECODE_KNOTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_ATTENTION_SLOWNESS = 3  # for each operation, against the weights': about so on llama.cpp on a CPU
_UNKNOWN_SPREAD = 1.25  # stands in for an interval where nothing was repeated
_SIDES = ["input_tokens", "output_tokens"]
_VARIED = 1.5  # the longest over the shortest, for a fixed time to be told from a time for each token


def fit_costs(terms: Floats, seconds: Floats) -> Floats:
    """Non-negative costs for the terms.

    Each step is weighted by the inverse of its fitted cost. Short steps then count beside long ones, and
    the fitted total equals the measured total, which is what capacity rests on.
    """
    from scipy.optimize import nnls

    sizes = np.maximum(terms.max(axis=0), 1e-12)
    fitted = np.full(len(seconds), 1.0)
    for _ in range(4):
        weights = 1 / np.sqrt(np.maximum(fitted, 1e-7))
        costs = nnls(terms / sizes * weights[:, None], seconds * weights, maxiter=1000)[0] / sizes
        fitted = terms @ costs
    return costs


def _depth_share(shape: Shape | None, depths: pd.Series, least_spread: int) -> float | None:
    """What a token of context adds to a token's cost, from the model's shape; None if the steps can tell.

    Timed at one length, a cost for each token and one for tokens times depth fit equally well, and noise
    would choose between them: twice the length might then be predicted to cost four times as much.
    """
    if shape is None or shape.kind.own_requests or depths.max() - depths.min() >= least_spread:
        return None
    return _ATTENTION_SLOWNESS * 2 * shape.layers * shape.heads * shape.head_dim / shape.parameters


def _fit_with_depth(terms: Floats, seconds: Floats, token: int, share: float | None) -> Floats:
    """The last term is depth. With a `share`, its cost is that share of the cost of the term at `token`."""
    if share is None:
        return fit_costs(terms, seconds)
    tied = terms[:, :-1].copy()
    tied[:, token] += share * terms[:, -1]
    costs = fit_costs(tied, seconds)
    return np.append(costs, share * costs[token])


def _fit_decode(steps: pd.DataFrame, slots: int, shape: Shape | None) -> tuple[Floats, float]:
    """A cost for each number of answers, straight between knots, since kernels differ from 1 to 4 rows."""
    if steps.empty:
        return np.zeros(slots + 1), 0.0
    answers = steps["decode_seqs"].to_numpy(float)
    knots = np.union1d(np.intersect1d(answers, _DECODE_KNOTS), [answers.min(), answers.max()])
    tents = [np.interp(answers, knots, height) for height in np.eye(len(knots))]
    terms, seconds = np.column_stack([*tents, steps["decode_depth"]]), steps["duration_s"].to_numpy(float)
    costs = _fit_with_depth(terms, seconds, 0, _depth_share(shape, steps["decode_depth"] / answers, 256))
    every = np.arange(slots + 1)
    unmeasured = np.maximum(every / knots[-1], 1)  # a larger batch is not trusted to gain anything
    return np.interp(every, knots, costs[:-1]) * unmeasured, float(costs[-1])


def spread(values: ArrayLike) -> tuple[float, float]:
    """The ends of the interval for the mean of `values`, as multiples of that mean."""
    mean, low, high = repeat_interval(np.asarray(values, float))
    return (low / mean, high / mean) if np.isfinite(high) else (1 / _UNKNOWN_SPREAD, _UNKNOWN_SPREAD)


def _spread_of_rounds(ratios: pd.Series) -> tuple[float, float]:
    """At least the range of single rounds. More of them do not make the machine's next minute any surer."""
    (fast, slow), factor = spread(ratios), math.exp(1.96 * np.log(ratios).std())
    return min(fast, 1 / factor), max(slow, factor)


def fit_steps(
    settings: TimedSettings,
    steps: pd.DataFrame,
    requests: pd.DataFrame,
    context: ContextLimit,
    shape: Shape | None,
) -> Service | None:
    """The tables are those of one variant and machine."""
    if steps.empty:
        return None
    steps = steps[steps["scenario"].isin(FITTED_SCENARIOS)]
    if settings.threads:
        steps = steps[steps["threads"] == settings.threads]
        requests = requests[requests["threads"] == settings.threads]
    prompts, answers = steps[steps["prefill_seqs"] > 0], steps[steps["prefill_seqs"] == 0]
    if prompts.empty:
        return None
    decode_s, decode_depth_s = _fit_decode(answers, settings.slots, shape)
    make_up = prompts[list(scheduler.MAKE_UP)].to_numpy(float)
    prompt_s = np.maximum(
        (prompts["duration_s"] - decode_depth_s * prompts["decode_depth"]).to_numpy(float), 0
    )
    long = prompts[prompts["prefill_tokens"] >= scheduler.SMALL_STEP]  # shorter steps are mostly overhead
    share = _depth_share(shape, long["prefill_depth"] / long["prefill_tokens"], 128)
    engine = StepEngine(
        decode_s,
        decode_depth_s,
        _fit_with_depth(prefill_rows(make_up), prompt_s, PREFILL_TERMS.index("token"), share),
        context,
        scheduler.POLICIES[settings.policy],
        settings.step_tokens,
        settings.batch_wait_s,
        prompt_cache=settings.prompt_cache,
    )
    if not (counts_tokens := model_kind(settings.task).counts_tokens):
        engine = _by_request_count(engine, prompts)

    steps = steps.assign(fitted_s=engine.step_s(steps[list(scheduler.MAKE_UP)].to_numpy(float)))
    repeated = steps["round"].nunique() > 1
    totals = steps.groupby("round" if repeated else "trial")[["duration_s", "fitted_s"]].sum()
    fast, slow = (_spread_of_rounds if repeated else spread)(totals["duration_s"] / totals["fitted_s"])
    notes = [] if repeated else [say.ONE_ROUND]
    if 0 < (most := int(steps["decode_seqs"].max())) < engine.slots:
        notes.append(say.slots_untimed(most, engine.slots))
    if not counts_tokens:
        return fit_request_times(engine, prompts, (fast, slow))._replace(notes=tuple(notes))
    timed = requests[requests["scenario"].isin(FITTED_SCENARIOS) & (requests["status"] == "ok")]
    longest = (timed["input_tokens"] + timed["output_tokens"]).max()
    # The fast end is a steady machine, so that a slow spell while it was timed cannot fail a variant.
    uneven = replace(engine, unevenness=measured_unevenness(steps["duration_s"], steps["fitted_s"]))
    return Service(uneven, uneven.slowed(slow), engine.slowed(fast), "simulated", longest, tuple(notes))


def _by_request_count(engine: StepEngine, steps: pd.DataFrame) -> StepEngine:
    """A cost for the step, and one for each request in it."""
    counts, seconds = steps["prefill_seqs"].to_numpy(float), steps["duration_s"].to_numpy(float)
    costs = 0.0, float(seconds.sum() / counts.sum())
    if np.ptp(counts):
        costs = tuple(fit_costs(np.column_stack([np.ones_like(counts), counts]), seconds))
    by_term = dict(zip(("step", "prompt"), costs, strict=True))
    return replace(engine, prefill_s=np.array([by_term.get(term, 0.0) for term in PREFILL_TERMS]))


def one_stream(context: ContextLimit, token_s: float, prompt_token_s: float) -> StepEngine:
    """An engine that serves one request at a time, at a fixed cost for each token."""
    prefill_s = np.array([prompt_token_s if term == "token" else 0.0 for term in PREFILL_TERMS])
    return StepEngine(np.array([0.0, token_s]), 0.0, prefill_s, context)


def fit_llama_bench(bench: LlamaBench, context: ContextLimit) -> Service:
    """llama-bench times one stream, so this is a floor for a server that batches."""
    prompts = [test for test in bench.tests if test.input_tokens]
    answers = [test for test in bench.tests if test.output_tokens]
    tokens, depth = np.array([(test.input_tokens, test.depth) for test in prompts], float).T
    prompt_s, prompt_depth_s = _rate_and_depth(
        tokens, depth, [float(np.mean(test.seconds)) for test in prompts]
    )
    token_s = depth_s = 0.0
    if answers:
        tokens, depth = np.array([(test.output_tokens, test.depth) for test in answers], float).T
        token_s, depth_s = _rate_and_depth(tokens, depth, [float(np.mean(test.seconds)) for test in answers])
    engine = replace(one_stream(context, token_s, prompt_s), decode_depth_s=depth_s)
    engine.prefill_s[PREFILL_TERMS.index("depth")] = prompt_depth_s
    fast, slow = zip(*(spread(test.seconds) for test in bench.tests), strict=True)
    longest = max(test.depth + test.input_tokens + test.output_tokens for test in bench.tests)
    note = say.timed_by_llama_bench(bench.hardware)
    return Service(engine, engine.slowed(max(slow)), engine.slowed(min(fast)), "simulated", longest, (note,))


def _rate_and_depth(tokens: Floats, depth: Floats, seconds: list[float]) -> tuple[float, float]:
    """Seconds for a token, and for each token that it attends to, where the tests tell the two apart."""
    attended = depth + tokens / 2
    if len(set(attended)) == 1:
        return sum(seconds) / tokens.sum(), 0.0
    token_s, depth_s = fit_costs(np.column_stack([tokens, tokens * attended]), np.array(seconds))
    return token_s, depth_s


def refused_from(requests: pd.DataFrame) -> int:
    """The shortest request that the server called too long, among those longer than all that it served."""
    tokens = requests[_SIDES].sum(axis=1)
    longest = np.nan_to_num(tokens[requests["status"] == "ok"].max(), nan=np.inf)
    refused = tokens[(requests["status"] == "rejected") & (tokens > longest)]
    return int(refused.min()) if len(refused) else ContextLimit().tokens + 1


def _alone(requests: pd.DataFrame, context: ContextLimit) -> SweepEngine:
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


def fit_server(speed: pd.DataFrame, requests: pd.DataFrame, context: ContextLimit) -> Service | None:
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
        notes.append(say.NO_CONCURRENCY_SWEEP)
    elif engine.slots == max(paces):
        notes.append(say.concurrency_untimed(engine.slots))
    return Service(
        engine,
        _at_an_end(engine, slow, crowded[1]),
        _at_an_end(engine, fast, crowded[0]),
        "simulated",
        answered[_SIDES].sum(axis=1).max(),
        tuple(notes),
        Swept(tuple(alone[_SIDES].max()), tuple(swept[_SIDES].mean()) if len(rates) else None),
    )
