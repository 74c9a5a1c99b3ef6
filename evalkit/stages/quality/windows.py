"""A language model on a text. Windows are the clusters, and every token weighs the same."""

from dataclasses import dataclass
from math import log

import numpy as np

from evalkit.core.stats import (
    Interval,
    clustered_quantile,
    clustered_share,
    positive_mean,
    ratio_mean,
    unpaired_difference,
)
from evalkit.stages.quality.measures import NO_REFERENCE, Assessment, Likeness, Measure, Unavailable
from evalkit.stages.quality.scored import Scored

OTHER_TOKENIZER = "Its tokens are not the reference's, so only bits_per_byte compares the two."
NO_DISTRIBUTION = "Its token probabilities were not compared with the reference's."


@dataclass
class Perplexity:
    nll: np.ndarray
    tokens: np.ndarray
    unseen: float = 0

    @property
    def value(self) -> Interval:
        return Interval(*np.exp(ratio_mean(self.nll, self.tokens)))

    def minus(self, reference: "Perplexity") -> Interval:
        """The interval of the ratio, in units of the reference's perplexity on this very text."""
        log_ratio = ratio_mean(self.nll - reference.nll, self.tokens)
        return Interval(*(reference.value.value * np.expm1(log_ratio)))


@dataclass
class BitsPerByte:
    bits: np.ndarray
    size_bytes: np.ndarray
    tokenizer: str
    unseen: float = 0

    @property
    def value(self) -> Interval:
        value, low, high = ratio_mean(self.bits, self.size_bytes)
        return Interval(value, np.maximum(low, 0), high)

    def minus(self, reference: "BitsPerByte") -> Interval:
        if self.tokenizer != reference.tokenizer:
            return unpaired_difference(self.value, reference.value)
        # Two runtimes may count the bytes of the same tokens a little differently.
        rescaled = reference.bits * self.size_bytes.sum() / reference.size_bytes.sum()
        return ratio_mean(self.bits - rescaled, self.size_bytes)


def assess_windows(own: Scored, reference: Scored | None) -> Assessment:
    nll, tokens, size_bytes = (own.items[name].to_numpy(dtype=float) for name in ("nll", "tokens", "bytes"))
    perplexities = np.exp(nll / tokens)
    result = Assessment(
        measures={
            "perplexity": Perplexity(nll, tokens),
            "bits_per_byte": BitsPerByte(nll / log(2), size_bytes, own.tokenizer),
        },
        columns={
            "prompt": [f"window {item}" for item in own.items["item"]],
            "answer": [f"perplexity {value:.4g}" for value in perplexities],
            "perplexity": perplexities,
        },
        main=-nll / tokens,
    )
    reason = NO_DISTRIBUTION if reference else NO_REFERENCE
    if reference and reference.tokenizer != own.tokenizer:
        reason = result.unpaired["perplexity"] = OTHER_TOKENIZER
        result.notes.append("its windows are not the reference's, so bits_per_byte is compared unpaired.")

    likeness: tuple[Measure, ...] = (Unavailable(reason),) * 3
    if own is reference:
        likeness = tuple(Likeness(Interval(exact, exact, exact), exact) for exact in (0, 0, 1))
    elif reason == NO_DISTRIBUTION and "kl" in own.items:
        divergences = [np.asarray(row, dtype=float) for row in own.items["kl"]]
        totals = np.array([row.sum() for row in divergences])
        likeness = (
            Likeness(positive_mean(totals, tokens), 0),
            Likeness(clustered_quantile(divergences, 0.99), 0),
            Likeness(clustered_share(own.items["same_top"], tokens), 1),
        )
        result.columns |= {"kl": divergences, "kl_divergence": totals / tokens}
    result.measures |= zip(("kl_divergence", "kl_divergence_p99", "top1_agreement"), likeness, strict=True)
    return result
