"""Whether a candidate was timed on requests like the workload's. Timings count only near the lengths timed."""

from typing import NamedTuple

import numpy as np

from evalkit.inputs.sizes import long_request
from evalkit.stages.cost.capacity.engines import Ints, Percentiles, Service
from evalkit.stages.cost.capacity.load_tests import NEAR
from evalkit.stages.cost.capacity.traffic import Lengths
from evalkit.stages.cost.decision.candidates import Candidate

MODELLED = 2.0  # how far a model of time by length is trusted beyond what it was fitted to
_SIDES = ("Inputs", "Answers")
_SLACK = (16, 2)  # tokens: a chat template, and an answer's end


class Gap(NamedTuple):
    reason: str
    longer: bool  # the workload's requests are the longer ones, so the timings flatter it


def length_gap(candidate: Candidate, lengths: Lengths, targets: Percentiles) -> Gap | None:
    sample = lengths.sample(candidate.context)
    if not len(sample[0]):
        return None
    if candidate.offer.by_the_token:
        return _from_timings(candidate, sample, targets) if candidate.measured_here else None
    service = candidate.service
    if service is None or service.evidence == "estimated":
        return None
    return _from_model(service, sample, max([95, *(percent for _, percent in targets)]))


def _from_model(service: Service, sample: tuple[Ints, Ints], percent: int) -> Gap | None:
    if not (swept := service.swept):
        long = long_request(np.add(*sample), percent)
        if long <= MODELLED * service.longest_tokens + sum(_SLACK):
            return None
        return Gap(
            f"Requests run to {long:,} tokens, and the longest that was timed had {service.longest_tokens:,.0f}.",
            True,
        )
    for side, tokens, longest, slack in zip(_SIDES, sample, swept.longest, _SLACK, strict=True):
        if (long := long_request(tokens, percent)) > MODELLED * longest + slack:
            return Gap(
                f"{side} run to {long:,} tokens, and the longest that was timed had {longest:,.0f}.", True
            )
    # Prompts and answers gain differently from batching, so a sweep holds only for a like mix of the two.
    for side, tokens, mean, slack in zip(_SIDES, sample, swept.mean or (), _SLACK, strict=False):
        if max(tokens.mean(), mean) > MODELLED * min(tokens.mean(), mean) + slack:
            reason = f"{side} have {tokens.mean():,.0f} tokens on average, and it was put under load with {mean:,.0f}."
            return Gap(reason, True)
    return None


def _from_timings(candidate: Candidate, sample: tuple[Ints, Ints], targets: Percentiles) -> Gap | None:
    """A hosted API has no model, so its percentiles must come from a like mix of lengths."""
    assert candidate.build
    timed = [test.sizes for test in candidate.build.tests.values() if test.scenario != "natural"]
    sizes = np.concatenate([np.empty((0, 2)), *timed])
    gaps = []
    for measure, percent in (targets or {("latency_ms", 95): 0}) if len(sizes) else ():
        spare = min(percent, 100 - percent) / 2  # a few requests give a percentile of length only roughly
        for side in range(1 if measure == "ttft_ms" else 2):
            ours = float(np.percentile(sample[side], percent, method="inverted_cdf"))
            low, high = np.percentile(
                sizes[:, side], [percent - spare, percent + spare], method="inverted_cdf"
            )
            longer = ours > NEAR * high + _SLACK[side]
            if longer or low > NEAR * ours + _SLACK[side]:
                timed_at = high if longer else low
                reason = f"{_SIDES[side]} run to {ours:,.0f} tokens, and it was timed at {timed_at:,.0f}."
                gaps.append(Gap(reason, bool(longer)))
    return max(gaps, key=lambda gap: gap.longer, default=None)
