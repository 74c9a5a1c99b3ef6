"""How often evalkit's intervals hold the truth, by seeded simulation.

    python benchmarks/interval_coverage.py

Exits with 1 if a quality interval covers under 93%, or passes a variant at the margin over 5% of the time.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator, default_rng

from evalkit.core.stats import (
    Interval,
    Jackknife,
    clustered_quantile,
    clustered_share,
    positive_mean,
    quantile_interval,
)
from evalkit.tasks.classify import macro_f1
from evalkit.tasks.embeddings import closeness
from evalkit.tasks.metric import Mean, Pooled
from evalkit.tasks.similarity import spearman
from evalkit.tasks.text import Perplexity

SIZES = (20, 200, 2000)
TOKENS = 255  # scored in a window
POPULATION = 400_000  # items from which a truth with no formula is taken


class Case(NamedTuple):
    name: str
    draw: Callable[[Generator, int], Interval]
    truth: float | None  # None: the estimate from POPULATION items
    trials: int
    higher_is_better: bool = True


class Outcome(NamedTuple):
    covered: float
    passed: float  # a gate whose bound is exactly the truth
    reach: float  # the median distance from the estimate to the end that a pass depends on


def paired(own: np.ndarray, reference: np.ndarray, groups: np.ndarray | None = None) -> Interval:
    groups = np.arange(own.size) if groups is None else groups
    return Mean(own, groups).minus(Mean(reference, groups))


def accuracy(rng: Generator, n: int) -> Interval:
    return Mean(rng.random(n) < 0.9, np.arange(n)).value


def flips(lost: float, gained: float, rng: Generator, n: int) -> Interval:
    luck = rng.random(n)
    return paired(luck > lost, luck < 1 - gained)


def relative_flips(rng: Generator, n: int) -> Interval:
    """As a relative gate reads it: the difference over the reference's measured accuracy."""
    luck = rng.random(n)
    reference = luck < 0.5
    difference = paired((luck > 0.08) & (luck < 0.53), reference)
    return Interval(*(end / max(reference.mean(), 1 / n) for end in difference))


def rare_losses(rng: Generator, n: int) -> Interval:
    reference = rng.beta(4, 1, n)
    return paired(reference * np.where(rng.random(n) < 0.05, rng.random(n), 1), reference)


def passages(rng: Generator, n: int) -> Interval:
    """1 to 9 questions on each; on one passage in ten, half of the answers are lost."""
    groups = np.repeat(np.arange(n), rng.integers(1, 10, n))[:n]
    lost = (rng.random(n) < 0.1)[groups] & (rng.random(n) < 0.5)
    return paired(~lost, np.ones(n), groups)


def perplexity_ratio(sigma: float, rng: Generator, n: int) -> Interval:
    """A loss of 2% that falls unevenly on the windows, beside the noise of their tokens."""
    tokens, reference = np.full(n, TOKENS), rng.normal(2.95, 0.3, n)
    loss = np.log(1.02) * rng.lognormal(-(sigma**2) / 2, sigma, n)
    own = reference + rng.normal(loss, np.sqrt(2 * loss / TOKENS))
    before = Perplexity(reference * tokens, tokens)
    return Interval(*(end / before.value.value for end in Perplexity(own * tokens, tokens).minus(before)))


def divergence(sigma: float, rng: Generator, n: int) -> Interval:
    return positive_mean(0.05 * TOKENS * rng.lognormal(-(sigma**2) / 2, sigma, n), np.full(n, TOKENS))


def divergence_tail(rng: Generator, n: int) -> Interval:
    """Its logarithm is normal, with variance 1 within a window and 0.09 between windows."""
    return clustered_quantile(list(0.01 * rng.lognormal(rng.normal(0, 0.3, (n, 1)), 1, (n, TOKENS))), 0.99)


def same_top_token(rng: Generator, n: int) -> Interval:
    return clustered_share(rng.binomial(TOKENS, rng.beta(96, 4, n)), np.full(n, TOKENS))


def cosines(rng: Generator, n: int) -> Interval:
    return closeness(1 - 0.01 * rng.lognormal(-0.5, 1, n), np.arange(n)).value


def rank_correlation(difference: bool, rng: Generator, n: int) -> Interval:
    """One pair in 40 gets a similarity that is unrelated to its meaning."""
    truth, groups = rng.normal(size=n), np.arange(n)
    reference = truth + rng.normal(0, 0.65, n)
    own = np.where(rng.random(n) < 0.025, rng.normal(0, 1.2, n), reference + rng.normal(0, 0.05, n))
    measure = spearman(own, truth.round(), groups)
    return measure.minus(spearman(reference, truth.round(), groups)) if difference else measure.value


def classes(difference: bool, rng: Generator, n: int) -> Interval:
    truth, groups = rng.choice(5, n, p=[0.4, 0.3, 0.15, 0.1, 0.05]), np.arange(n)
    reference = np.where(rng.random(n) < 0.2, rng.integers(0, 5, n), truth)
    measure = macro_f1(np.where(rng.random(n) < 0.04, rng.integers(0, 5, n), reference), truth, groups)
    return measure.minus(macro_f1(reference, truth, groups)) if difference else measure.value


def bleu(rng: Generator, n: int) -> Interval:
    """From n-gram counts: one output in 20 loses most of its matches."""
    from sacrebleu.metrics import BLEU

    def pooled(matches: np.ndarray) -> Pooled:
        def score(keep: np.ndarray) -> float:
            hits, total = keep @ matches, keep @ totals
            return BLEU.compute_bleu(list(hits), list(total), total[0], total[0], "exp").score / 100

        return Pooled(Jackknife.of(score, np.arange(n)), 0, 1)

    totals = rng.integers(5, 40, (n, 1)) - np.arange(4)
    reference = rng.binomial(totals, rng.beta(6, 3, (n, 1)) ** np.arange(1, 5))
    own = rng.binomial(reference, np.where(rng.random((n, 1)) < 0.05, 0.3, 1))
    return pooled(own.astype(float)).minus(pooled(reference.astype(float)))


CASES = [
    Case("accuracy of 0.9", accuracy, 0.9, 2500),
    Case("accuracy: 2% lost, none gained", partial(flips, 0.02, 0), -0.02, 2500),
    Case("accuracy: 6% lost, 4% gained", partial(flips, 0.06, 0.04), -0.02, 2500),
    Case("accuracy: 10% lower, relative gate", relative_flips, -0.1, 2500),
    Case("score: 95% of differences zero", rare_losses, -0.02, 2500),
    Case("accuracy: losses clustered by passage", passages, -0.05, 2500),
    Case("perplexity ratio", partial(perplexity_ratio, 0.4), 0.02, 2500, False),
    Case("perplexity ratio, very uneven windows", partial(perplexity_ratio, 0.8), 0.02, 2500, False),
    Case("KL divergence", partial(divergence, 0.4), 0.05, 2500, False),
    Case("KL divergence, very uneven windows", partial(divergence, 0.8), 0.05, 2500, False),
    Case("KL divergence, p99", divergence_tail, 0.01 * np.exp(2.326348 * np.sqrt(1.09)), 500, False),
    Case("top-token agreement", same_top_token, 0.96, 2500),
    Case("cosine to the reference", cosines, 0.99, 2500),
    Case("Spearman", partial(rank_correlation, False), None, 500),
    Case("Spearman, difference", partial(rank_correlation, True), None, 500),
    Case("macro F1", partial(classes, False), None, 500),
    Case("macro F1, difference", partial(classes, True), None, 500),
    Case("BLEU, difference", bleu, None, 500),
]


def truth_of(case: Case, population: int = POPULATION) -> float:
    return case.draw(default_rng(1), population).value if case.truth is None else case.truth


def simulate(case: Case, truth: float, n: int, trials: int) -> Outcome:
    """An interval that is unknown covers nothing, and passes nothing."""
    rng = default_rng(n)
    value, low, high = np.transpose([case.draw(rng, n) for _ in range(trials)])
    passed, reach = (low >= truth, value - low) if case.higher_is_better else (high <= truth, high - value)
    return Outcome(np.mean((low <= truth) & (truth <= high)), passed.mean(), np.nanmedian(reach))


def queue_latencies(load: float, rng: Generator, n: int) -> np.ndarray:
    """M/G/1, starting idle as a load test does. Service takes 1 on average, with a spread of 0.5."""
    service = rng.gamma(4, 1 / 4, n)
    backlog = np.concatenate([[0], np.cumsum(service[:-1] - rng.exponential(1 / load, n - 1))])
    return backlog - np.minimum.accumulate(backlog) + service


def queue_case(load: float, q: float) -> Case:
    truth = float(np.quantile(queue_latencies(load, default_rng(1), 5 * POPULATION), q))
    name = f"p{q * 100:.0f} at {load:.0%} load"
    return Case(name, lambda rng, n: quantile_interval(queue_latencies(load, rng, n), q), truth, 600, False)


def table(cases: list[Case], sizes: tuple[int, ...]) -> Iterator[Outcome]:
    print("\n| Case |", " | ".join(f"{n:,} items" for n in sizes), "|\n|---|" + "---|" * len(sizes))
    for case in cases:
        truth = truth_of(case)
        outcomes = [simulate(case, truth, n, case.trials) for n in sizes]
        cells = [f"{covered:.1%}, {passed:.1%}, {reach:.2g}" for covered, passed, reach in outcomes]
        print(f"| {case.name} |", " | ".join(cells), "|", flush=True)
        yield from outcomes


def main() -> int:
    print("Each cell: covered, passed at the margin, reach.")
    quality = list(table(CASES, SIZES))
    latency = list(
        table([queue_case(load, q) for load in (0.3, 0.6, 0.8) for q in (0.5, 0.95)], (100, 400, 2000))
    )
    latency += table([queue_case(load, 0.99) for load in (0.3, 0.6, 0.8)], (400, 2000))
    for name, outcomes in (("Quality", quality), ("Latency", latency)):
        covered, passed = min(one.covered for one in outcomes), max(one.passed for one in outcomes)
        print(f"\n{name}: at least {covered:.1%} covered, at most {passed:.1%} passed at the margin.")
    return int(any(one.covered < 0.93 or one.passed > 0.05 for one in quality))


if __name__ == "__main__":
    raise SystemExit(main())
