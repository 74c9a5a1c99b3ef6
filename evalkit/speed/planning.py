"""From the study's workload to what each variant is asked to do."""

from dataclasses import replace

import numpy as np
import pandas as pd

from evalkit import host
from evalkit.inputs.items import ReferenceSet
from evalkit.inputs.sizes import context_for, logged_sizes, without_outliers
from evalkit.inputs.traffic import summarize
from evalkit.messages import plain_text
from evalkit.runtimes import worker
from evalkit.runtimes.build import Build
from evalkit.runtimes.engine import EngineSettings
from evalkit.runtimes.protocols import Prompt
from evalkit.runtimes.targets import Target
from evalkit.speed.course import Plan
from evalkit.speed.demand import Demand, log_replays
from evalkit.study import Study

SLOTS = {"generate": 4, "embed": 16, "classify": 16}  # llama-server's default, and a usual encoder batch
_MOST_SIZES = 20_000
_MOST_PROMPTS = 500
_MOST_REPLAYED = 100_000
_CHARACTERS_PER_TOKEN = 4


def demand_of(study: Study, log: pd.DataFrame, own: ReferenceSet | None, counter: Build | None) -> Demand:
    """`own` is the set that `workload.prompts` names, and `counter` a build to count its tokens with."""
    workload = study.workload
    demand = Demand(
        np.array([[workload.input_tokens, workload.output_tokens]]), {}, study.routing == "round_robin"
    )
    if workload.rate_rps:
        rates = {"expected": workload.rate_rps, "peak": workload.peak_rps or workload.rate_rps}
        demand = replace(demand, rates_rps={name: rate * workload.scale for name, rate in rates.items()})
    if not log.empty:
        sizes, summary = logged_sizes(log, workload), summarize(log, None)
        drawn = np.random.default_rng(study.seed).permutation(len(sizes))[:_MOST_SIZES]
        demand = replace(
            demand,
            sizes=sizes[drawn],
            rates_rps={
                "expected": summary.mean_rps * workload.scale,
                "peak": summary.peak_rps * workload.scale,
            },
            replays=log_replays(log["time_s"].to_numpy(), sizes, workload.scale, _MOST_REPLAYED),
            logged_lengths=np.unique(without_outliers(sizes.sum(axis=1))).tolist(),
        )
    if own:
        prompts = [_prompt(item) for item in own.items[:_MOST_PROMPTS]]
        if counter:
            counts = worker.call("evalkit.speed.prompts:count_tokens", build=counter, prompts=prompts)
        else:
            texts = (prompt if isinstance(prompt, str) else plain_text(prompt) for prompt in prompts)
            counts = [max(round(len(text) / _CHARACTERS_PER_TOKEN), 1) for text in texts]
        sizes = np.column_stack([counts, np.resize(demand.sizes[:, 1], len(counts))])
        demand = replace(demand, sizes=sizes, prompts=prompts, tokenized=counter is not None)
    return demand


def _prompt(item: object) -> Prompt:
    if messages := getattr(item, "messages", None):
        return list(messages)
    return next(
        text for name in ("text", "text1", "prompt") if (text := getattr(item, name, None)) is not None
    )


def max_context(study: Study, build: Build) -> int:
    if build.encoder:
        return build.encoder.max_tokens
    return min(study.speed.context or build.context, build.context)


def plan_for(study: Study, target: Target, demand: Demand) -> Plan:
    speed = study.speed
    context = max(demand.lengths)
    if isinstance(target, Build):
        limit = max_context(study, target)
        needed = context_for(max((tokens for tokens in demand.lengths if tokens <= limit), default=limit))
        context = limit if target.encoder or speed.context else min(limit, needed)
    most = speed.threads or host.default_threads()
    counts = {most} if speed.threads else {*(2**power for power in range(most.bit_length())), host.cores()}
    return Plan(
        demand=demand,
        engine=EngineSettings(
            speed.slots or SLOTS[target.task], max(context, 64), speed.step_tokens, speed.batch_wait_s
        ),
        thread_counts=[*sorted(count for count in counts - {most} if count >= most / 8), most],
        sweeps=speed.sweeps,
        metered=not isinstance(target, Build) and target.spending is not None,
        max_requests=speed.max_requests,
        max_utilization=study.max_utilization,
        targets_ms=study.slo.targets_ms,
        seed=study.seed,
    )
