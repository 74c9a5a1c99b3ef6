"""The sizes of a workload's requests, and which of them fit a model's context."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from evalkit.inputs.demand import Demand
from evalkit.stages.cost.capacity.engines import Context, Ints

_SAMPLE = 8000


class Served(NamedTuple):
    """The part of the traffic that fits a model's context."""

    share: float
    truncated_share: float
    input_tokens: float  # means, as the model sees them
    output_tokens: float
    longest_tokens: int
    p95_tokens: int


@dataclass(frozen=True, eq=False)
class Lengths:
    """Request sizes in tokens: one row for each request of a log, else a population to draw from."""

    demand: Demand
    input_factor: float = 1.0
    output_factor: float = 1.0
    memo: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)  # whatever depends on no rate

    @property
    def inputs(self) -> Ints:
        return self.demand.sizes[:, 0]

    @property
    def outputs(self) -> Ints:
        return self.demand.sizes[:, 1]

    def take(self, rows: Ints | slice) -> tuple[Ints, Ints]:
        inputs = np.maximum(np.rint(self.inputs[rows] * self.input_factor), 1)
        return inputs.astype(np.int64), np.rint(self.outputs[rows] * self.output_factor).astype(np.int64)

    def draw(self, count: int) -> tuple[Ints, Ints]:
        """Rows spread evenly over the population, in a fixed shuffled order."""
        return self.take(np.random.default_rng(0).permutation(count) * len(self.inputs) // count)

    def sample(self, context: Context) -> tuple[Ints, Ints]:
        """Enough of the requests that fit the context for a percentile, as the model sees them."""
        if ("sample", context) not in self.memo:
            inputs, outputs = self.draw(min(len(self.inputs), _SAMPLE))
            fits = context.serves(inputs, outputs)
            self.memo["sample", context] = (
                np.minimum(inputs[fits], context.tokens),
                outputs[fits] * context.generates,
            )
        return self.memo["sample", context]

    def served(self, context: Context) -> Served:
        if context not in self.memo:
            inputs, outputs = self.take(slice(None))
            fits = context.serves(inputs, outputs)
            truncated = 0.0 if context.generates else float((inputs > context.tokens).mean())
            inputs, outputs = np.minimum(inputs[fits], context.tokens), outputs[fits] * context.generates
            means = (float(inputs.mean()), float(outputs.mean())) if fits.any() else (np.nan, np.nan)
            longest, p95 = (
                np.percentile(inputs + outputs, [100, 95], method="higher") if fits.any() else (0, 0)
            )
            self.memo[context] = Served(float(fits.mean()), truncated, *means, int(longest), int(p95))
        return self.memo[context]
