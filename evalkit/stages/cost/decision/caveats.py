"""What a reader should know before trusting a candidate's figures. The winner's stand beside the answer."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from evalkit.core.findings import Finding
from evalkit.core.stats import proportion_interval
from evalkit.inputs.sizes import context_for
from evalkit.stages.cost.capacity import sizing
from evalkit.stages.cost.decision.confirmation import tried
from evalkit.stages.cost.decision.gates import passed_limits, too_few_for
from evalkit.stages.cost.decision.outcomes import Outcome
from evalkit.stages.cost.wording import caveats as say
from evalkit.stages.cost.wording.gates import longer_than_timed

# A shared machine's speed moves by this much from hour to hour, which the rounds of one run cannot show.
_DRIFT = 1.2


def _own_answers(outcome: Outcome) -> Iterator[Finding]:
    """Where what the variant really says is not what it is priced on."""
    candidate, demand = outcome.candidate, outcome.traffic.demand
    build, priced = candidate.build, demand.mean_tokens("output_tokens")
    if not (build and demand.generates):
        return
    natural = build.natural_answers
    if build.settings.reasons and demand.natural:
        yield say.priced_on_reasoning(priced)
    elif natural and not demand.own_answers and natural.output_tokens.mean() > 1.25 * priced:
        yield say.answers_longer_than_priced(natural.output_tokens.mean(), priced)
    elif candidate.hosted and demand.origins["output_tokens"] == "typed":
        yield say.PRICED_ON_TYPED
    if (answers := demand.own_answers) and answers.cut_off > 0.05 * len(answers.output_tokens):
        yield say.answers_cut_off(answers.cut_off, len(answers.output_tokens))


def _untested_load(outcome: Outcome) -> Iterator[Finding]:
    """Where a latency verdict rests on a higher load than was really run."""
    candidate, build, check = outcome.candidate, outcome.candidate.build, outcome.checks.get("latency")
    under_load = candidate.hosted or (outcome.fleet and not outcome.traffic.bulk)
    if not (build and candidate.measured_here and under_load) or tried(outcome):
        return
    if outcome.replica_rps > 1.25 * build.tested_rps:
        yield say.load_untested(build.tested_rps, outcome.replica_rps, candidate.hosted)
    elif np.isnan(build.tested_rps) and check and check.verdict == "pass":
        yield say.NO_LOAD_TEST


def _unseen_stalls(outcome: Outcome) -> Iterator[Finding]:
    """Where a server's percentile is simulated from fewer real requests than would show a slow tail."""
    build, check = outcome.candidate.build, outcome.checks.get("latency")
    if build and build.variant.remote and outcome.fleet and check and check.verdict == "pass":
        answered = build.answered
        percent = max(percent for _, percent in outcome.study.slo.targets_ms)
        if answered and too_few_for(percent, answered):
            yield say.too_few_to_stall(answered, percent)


def _context(outcome: Outcome) -> Iterator[Finding]:
    """What is too long for it, and where a few long requests set its memory."""
    candidate, lengths = outcome.candidate, outcome.traffic.lengths
    context, served = candidate.context, lengths.served(candidate.context)
    if served.share < 1:
        yield say.rejected(1 - served.share, context.tokens, passed_limits(candidate, outcome.traffic))
    if served.truncated_share:
        yield say.truncated(served.truncated_share, context.tokens)
    uncut = candidate.build and candidate.build.uncut_context
    if uncut and (longest := lengths.served(uncut).longest_tokens) > context.tokens:
        yield say.outliers_left_out(min(context_for(longest), uncut.tokens))
    sized_by_traffic = (
        candidate.build and candidate.memory and context.generates and not outcome.study.speed.context
    )
    if sized_by_traffic and served.longest_tokens > 4 * context_for(served.p95_tokens):
        yield say.slots_mostly_empty(served.longest_tokens, served.p95_tokens)


def _thin_margins(outcome: Outcome) -> Iterator[Finding]:
    """Where the fleet meets the latency target only at the speed that was timed, or only by taking turns."""
    candidate, traffic, fleet = outcome.candidate, outcome.traffic, outcome.fleet
    service, check = candidate.service, outcome.checks.get("latency")
    if not (service and fleet and check and check.verdict == "pass" and fleet.meets_target):
        return
    if traffic.bulk or service.evidence != "simulated":
        return
    replicas = sizing.whole(fleet.demand) * candidate.replicas_per_machine
    slower = sizing.saturated_rps(service.likely, traffic) / sizing.saturated_rps(service.slow, traffic)
    measured, slower = bool(slower > _DRIFT), max(slower, _DRIFT)
    cases = {say.misses_if_slower(slower, measured): (service.likely.slowed(slower), traffic)}
    if traffic.routing == "round_robin" and replicas > 1:
        cases[say.ONLY_IN_TURN] = service.likely, replace(traffic, routing="random")
    targets, size = outcome.study.slo.targets_ms, sizing.SIMULATED_REQUESTS[service.evidence]
    for when, case in cases.items():
        enough = sizing.fewest_replicas(*case, targets, replicas, size)
        if enough != replicas:
            yield say.thin_margin(when, enough and enough - replicas)


def caveats(outcome: Outcome) -> Iterator[Finding]:
    candidate, traffic, build = outcome.candidate, outcome.traffic, outcome.candidate.build
    served, memory, service = traffic.lengths.served(candidate.context), candidate.memory, candidate.service
    yield from (say.taken_on_trust(gate, outcome.checks[gate].reason) for gate in outcome.assumed)
    yield from _context(outcome)
    if candidate.mismatch:
        yield candidate.mismatch.sentence
    if outcome.failures.failed:
        yield say.requests_failed(outcome.failures.share)
    elif build and build.variant.remote and "error_rate" in outcome.study.slo.model_fields_set:
        sent = outcome.failures.sent
        if sent and (most := proportion_interval(0, sent).high) > outcome.study.slo.error_rate:
            yield say.too_few_to_fail(sent, most)
    yield from _own_answers(outcome)
    if service:
        if served.longest_tokens > 1.25 * service.longest_tokens:
            yield longer_than_timed("both", served.longest_tokens, service.longest_tokens)
        yield from service.notes
    yield from _untested_load(outcome)
    yield from _unseen_stalls(outcome)
    yield from _thin_margins(outcome)
    if candidate.offer.has_gpu and build and build.settings.device == "cpu" and candidate.measured_here:
        yield say.GPU_UNUSED
    if candidate.usable < 1:
        yield say.part_of_machine(candidate.usable)
    if (
        memory
        and candidate.evidence != "estimated"
        and 0.9 < memory.needed_bytes / memory.available_bytes <= 1
    ):
        yield say.little_memory_free(memory.available_bytes - memory.needed_bytes)
    yield from candidate.pricing.caveats(outcome.fleet, traffic)
    yield from candidate.notes
