"""An engine whose steps are worked out from a model's shape, and not timed."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from evalkit.core import scheduler
from evalkit.core.findings import Finding
from evalkit.models.shape import Shape
from evalkit.stages.cost.capacity.engines import PREFILL_TERMS, ContextLimit, StepEngine
from evalkit.stages.cost.wording import estimates as say

CALIBRATED_PARAMETERS = (6.7e9, 72.8e9)
# How much wider a range is, either way, outside the published results. All are judgements.
_WIDER_PER_DECADE = 1.5  # of model size
_WIDER_FOR_ENCODERS = 1.5
_WIDER_FOR_EXPERTS = 1.25


class StepCosts(NamedTuple):
    """In seconds."""

    step: Callable[[float], float]  # by its tokens, since more of them reach more experts
    prompt_token: float
    answer_token: float
    prompt_depth: float  # for each token that a prompt's token attends to
    answer_depth: float

    def slowed(self, answers: float, prompts: float) -> "StepCosts":
        return StepCosts(
            lambda tokens: self.step(tokens) * answers,
            self.prompt_token * prompts,
            self.answer_token * prompts,
            self.prompt_depth * prompts,
            self.answer_depth * answers,
        )

    def engine(
        self, context: ContextLimit, slots: int, step_tokens: int, policy: int = scheduler.CONTINUOUS
    ) -> StepEngine:
        decode_s = np.array([0, *(self.step(n) + n * self.answer_token for n in range(1, slots + 1))])
        first, later = (self.step(8) - self.step(0)) / 8, (self.step(step_tokens) - self.step(8)) / 24
        terms = {
            "step": self.step(0),
            "first_8_tokens": first - later,
            "first_32_tokens": later,
            "token": self.prompt_token,
            "answer": max(self.answer_token - self.prompt_token, 0),
            "depth": self.prompt_depth,
        }
        prefill_s, writes = np.array([terms.get(term, 0.0) for term in PREFILL_TERMS]), context.generates
        return StepEngine(
            decode_s * writes, self.answer_depth * writes, prefill_s, context, policy, step_tokens
        )


def attention_flops(shape: Shape) -> int:
    """For one token, and each that it attends to."""
    return 4 * shape.layers * shape.heads * shape.head_dim


def unusual_model(shape: Shape) -> dict[Finding, float]:
    """What sets it apart from the published results, and how much wider each makes its range."""
    least, most = CALIBRATED_PARAMETERS
    decades = max(math.log10(least / shape.parameters), math.log10(shape.parameters / most), 0)
    found = {
        say.other_size(shape.parameters): _WIDER_PER_DECADE**decades if decades > 0.02 else 1,
        say.AN_ENCODER: 1 if shape.kind.decodes else _WIDER_FOR_ENCODERS,
        say.EXPERTS: _WIDER_FOR_EXPERTS if shape.expert_parameters else 1,
        say.RECURRENT: _WIDER_FOR_EXPERTS if shape.state_values else 1,
    }
    return {why: wider for why, wider in found.items() if wider > 1}


def widening(unusual: dict[Finding, float]) -> float:
    """Their errors are independent, so they add up as squares."""
    return math.exp(math.hypot(*map(math.log, unusual.values())))
