"""What a reader should know before trusting a candidate's figures. The winner's stand beside the answer."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from evalkit.core.units import show_bytes, show_duration, show_share
from evalkit.inputs.sizes import context_for
from evalkit.stages.cost.capacity import sizing
from evalkit.stages.cost.decision.outcomes import Outcome
from evalkit.stages.cost.wording.capacity import show_rate

# A shared machine's speed moves by this much from hour to hour, which the rounds of one run cannot show.
_DRIFT = 1.2


def _own_answers(outcome: Outcome) -> Iterator[str]:
    """Where what the variant really says is not what it is priced on."""
    candidate, demand = outcome.candidate, outcome.traffic.demand
    build, priced = candidate.build, float(demand.sizes[:, 1].mean())
    if not (build and demand.generates):
        return
    natural = build.natural_answers
    if build.settings.reasons and demand.natural:
        yield f"It reasons before it answers, so it is priced on its own answers: {priced:,.0f} tokens on average."
    elif natural and not demand.own_answers and natural.output_tokens.mean() > 1.25 * priced:
        own = natural.output_tokens.mean()
        yield f"Its own answers had {own:,.0f} tokens on average, and it is priced on {priced:,.0f}."
    elif candidate.offer.by_the_token and demand.origins["output_tokens"] == "typed":
        yield "It is priced on the workload's token counts. For its own, name a set as workload.prompts."
    if (answers := demand.own_answers) and answers.cut_off > 0.05 * len(answers.output_tokens):
        yield (
            f"{answers.cut_off:,} of {len(answers.output_tokens):,} answers stopped at the set's max_tokens, "
            "so it is priced as if requests had that limit too."
        )


def _untested_load(outcome: Outcome) -> list[str]:
    """Where a latency verdict rests on a higher load than was really run."""
    candidate, traffic, fleet = outcome.candidate, outcome.traffic, outcome.fleet
    build, hosted = candidate.build, candidate.offer.by_the_token
    if not (build and candidate.measured_here and (hosted or (fleet and not traffic.bulk))):
        return []
    peak_rps = traffic.peak_rps / (fleet.serving if fleet else 1)
    if peak_rps > 1.25 * build.tested_rps:
        tested, peak = show_rate(build.tested_rps), show_rate(peak_rps)
        whose = "the" if hosted else "one replica's"
        return [f"It was load-tested at up to {tested}, and {whose} peak is {peak}."]
    if (
        np.isnan(build.tested_rps)
        and "latency" in outcome.checks
        and outcome.checks["latency"].verdict == "pass"
    ):
        return ["No load test was run to an answer, so its latency under load is unchecked."]
    return []


def _context(outcome: Outcome) -> Iterator[str]:
    """What is too long for it, and where a few long requests set its memory."""
    candidate, lengths = outcome.candidate, outcome.traffic.lengths
    context, served = candidate.context, lengths.served(candidate.context)
    limit = f"its context of {context.tokens:,} tokens"
    if served.share < 1:
        yield f"{show_share(1 - served.share)} of requests are longer than {limit}, and are rejected."
    if served.truncated_share:
        yield f"{show_share(served.truncated_share)} of inputs are cut to {limit}."
    uncut = candidate.build and candidate.build.uncut_context
    if uncut and (longest := lengths.served(uncut).longest_tokens) > context.tokens:
        yield (
            "That context leaves out the log's rare outliers, since every slot would need memory for them. "
            f"To serve them, run with speed.context={min(context_for(longest), uncut.tokens)}."
        )
    sized_by_traffic = candidate.memory and context.generates and not outcome.study.speed.context
    if sized_by_traffic and served.longest_tokens > 4 * context_for(served.p95_tokens):
        yield (
            f"Every slot has memory for {served.longest_tokens:,} tokens, though 95% of requests fit in "
            f"{served.p95_tokens:,}. A lower speed.context needs less, and rejects the longest."
        )


def _thin_margins(outcome: Outcome) -> Iterator[str]:
    """Where the fleet meets the latency target only at the speed that was timed, or only by taking turns."""
    candidate, traffic, fleet = outcome.candidate, outcome.traffic, outcome.fleet
    service, check = candidate.service, outcome.checks.get("latency")
    if not (service and fleet and check and check.verdict == "pass" and fleet.meets_target):
        return
    if traffic.bulk or service.evidence != "simulated":
        return
    replicas = sizing.whole(fleet.demand) * candidate.replicas_per_machine
    slower = sizing.saturated_rps(service.likely, traffic) / sizing.saturated_rps(service.slow, traffic)
    why = "as its measurements allow" if slower > _DRIFT else "as shared machines do at times"
    slower = max(slower, _DRIFT)
    when = f"It misses the latency target if it runs {slower - 1:.0%} slower than it was timed, {why}."
    cases = {when: (service.likely.slowed(slower), traffic)}
    if traffic.routing == "round_robin" and replicas > 1:
        when = "It meets the latency target only if requests go to the replicas in turn, and not at random."
        cases[when] = service.likely, replace(traffic, routing="random")
    targets, size = outcome.study.slo.targets_ms, sizing.SIMULATED_REQUESTS[service.evidence]
    for when, case in cases.items():
        enough = sizing.fewest_replicas(*case, targets, replicas, size)
        if enough is None:
            yield f"{when} No number of replicas makes up for that."
        elif more := enough - replicas:
            yield f"{when} {more:,} more replica{'s' if more > 1 else ''} would make up for that."


def flags(outcome: Outcome) -> list[str]:
    candidate, traffic, offer = outcome.candidate, outcome.traffic, outcome.candidate.offer
    served, memory, service = traffic.lengths.served(candidate.context), candidate.memory, candidate.service
    found = [
        f"Its {gate} is taken on trust. {check.reason}"
        for gate, check in outcome.checks.items()
        if check.assumed
    ]
    found += _context(outcome)
    if candidate.mismatch:
        found.append(candidate.mismatch.sentence)
    if (failures := outcome.failures).failed:
        found.append(f"{show_share(failures.share)} of the timed requests failed.")
    found += _own_answers(outcome)
    if service:
        if served.longest_tokens > 1.25 * service.longest_tokens:
            found.append(
                f"Requests run to {served.longest_tokens:,} tokens, and the longest that was timed had "
                f"{service.longest_tokens:,.0f}."
            )
        found += service.notes
    found += _untested_load(outcome)
    found += _thin_margins(outcome)
    if offer.by_the_token and served.share and np.isnan(outcome.usd):
        found.append("Its cost is unknown: give both 'input_price' and 'output_price'.")
    if (
        offer.has_gpu
        and candidate.build
        and candidate.build.settings.device == "cpu"
        and candidate.measured_here
    ):
        found.append("It was timed on the CPU, though the machine has a GPU.")
    if candidate.usable < 1:
        found.append(
            f"It may use {show_share(candidate.usable)} of the machine's time, and is sized for that."
        )
    if memory and 0.9 < memory.needed_bytes / memory.available_bytes <= 1:
        found.append(
            f"It leaves only {show_bytes(memory.available_bytes - memory.needed_bytes)} of memory free."
        )
    if offer.owned and offer.owned.watts is None:
        found.append("Power is left out. Give 'watts' and 'energy_price'.")
    if offer.spot and traffic.bulk:
        found.append("Work that is lost when a spot machine is taken away is not priced.")
    if outcome.cold and outcome.cold.share:
        start_s = candidate.cold_start_s.value
        length = show_duration(start_s) if np.isfinite(start_s) else "unknown length, which is not priced"
        found.append(f"{show_share(outcome.cold.share)} of requests wait for a cold start of {length}.")
    return [*found, *candidate.notes]
