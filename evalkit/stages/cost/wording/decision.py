"""Who wins and why, what casts doubt on that, and what would change it."""

import math

from evalkit.core.findings import Finding, wording
from evalkit.core.stats import Interval
from evalkit.core.units import show_duration, show_usd
from evalkit.stages.cost.wording.capacity import show_rate

CHEAPEST = Finding("cheapest", "It is the cheapest that passes.")
UNPRICED = Finding("unpriced", "It passes, but it has no price, so its cost was not compared.")
NO_DRILL = Finding("no_drill", "No failover drill was run: speed.failover needs a variant with 'launch'.")


@wording
def monthly_cost(usd: Interval, exact: bool) -> str:
    ranged = math.isfinite(usd.high) and show_usd(usd.low) != show_usd(usd.high)
    ends = f" ({show_usd(usd.low)} to {show_usd(usd.high)})" if ranged else ""
    return f"{'' if exact else 'about '}{show_usd(usd.value)} a month{ends}"


@wording
def dearer(winner: str, more_usd: float, exact: bool) -> str:
    return f"It passes, but costs {'' if exact else 'about '}{show_usd(more_usd)} a month more than {winner}."


@wording
def same_cost(winner: str, less_headroom: bool) -> str:
    why = "less headroom" if less_headroom else "no more headroom and no less memory"
    return f"It passes at the same cost as {winner}, with {why}."


def _passes(on_trust: list[str]) -> str:
    return f"passes on trust ({' and '.join(on_trust)} not measured)" if on_trust else "passes"


@wording
def wins(
    candidate: str, on_trust: list[str], replicas: float, cost: Finding, machines: float = math.nan
) -> str:
    shared = f" on {machines:,} machine{'s' * (machines > 1)}" if machines < replicas else ""
    fleet = f"{replicas:,} replica{'s' * (replicas > 1)}{shared} for " if math.isfinite(replicas) else ""
    return f"{candidate} is the cheapest that {_passes(on_trust)}: {fleet}{cost}."


@wording
def wins_autoscaled(candidate: str, on_trust: list[str], replicas: float, cost: Finding) -> str:
    return f"{candidate} is the cheapest that {_passes(on_trust)}: up to {replicas:,} replicas for {cost}."


@wording
def wins_unpriced(candidate: str, on_trust: list[str], replicas: float) -> str:
    fewest = f" with the fewest replicas, {replicas:,}" if math.isfinite(replicas) else ""
    return f"{candidate} {_passes(on_trust)}{fewest}. It has no price, so its cost was not compared."


@wording
def job_takes(job_s: float) -> str:
    return f"A job takes {show_duration(job_s)}."


@wording
def none_passes(of_the_measured: bool, settled: bool) -> str:
    return f"No {'measured variant' if of_the_measured else 'candidate'} {'passes' if settled else 'is known to pass'}."


@wording
def comes_closest(candidate: str, of_the_measured: bool) -> str:
    return f"{'Of the measured, ' * of_the_measured}{candidate} comes closest."


@wording
def to_relax(candidate: str, cure: Finding) -> str:
    return f"For {candidate}: {cure}"


@wording
def tied(names: list[str], costs: list[Finding]) -> str:
    return f"{names[0]} at {costs[0]} and {names[1]} at {costs[1]} cannot be told apart."


@wording
def not_compared(names: list[str]) -> str:
    return f"Not compared, for want of a price: {', '.join(names)}."


@wording
def might_have_won(names: list[str]) -> str:
    return f"Did not run, and might have won: {', '.join(names)}."


# Under other assumptions

ASSUMPTIONS = {  # as decision.json names them
    "traffic": "traffic",
    "inputs": "input length",
    "outputs": "output length",
    "targets": "the latency target",
    "speed": "the speed of {candidate}",
    "price": "the price of {offer}",
}


@wording
def caching(hits: float) -> str:
    return f"A cache that answers {hits:.0%} of requests"


PROMPT_CACHE = "Turning prompt_cache on"


@wording
def with_prompt_cache(
    candidate: str, share: float, gain: float, replicas: float, usd: float, saved_usd: float, open_gate: str
) -> str:
    """The sums of money may be NaN."""
    fleet = f"{replicas:,.0f} replica{'s' * (replicas > 1)}"
    fleet += f" for {show_usd(usd)} a month" if math.isfinite(usd) else ""
    if math.isfinite(saved_usd):
        lower = saved_usd > 1e-9
        fleet += (
            f", which saves about {show_usd(saved_usd)} a month"
            if lower
            else ", which does not lower the bill"
        )
    then = f"needs {fleet}, but its {open_gate} gate is not settled" if open_gate else f"passes with {fleet}"
    return (
        f"With prompt_cache: true, {candidate} would take {share:.0%} of its input tokens from the cache, and sustain "
        f"{gain:.1f} times the requests. It then {then}. This is simulated from timings without the cache: add such "
        "a variant to measure it."
    )


@wording
def cutting_inputs(share: float) -> str:
    return f"Cutting inputs by {share:.0%}"


@wording
def takes_over(rps: float, below: str | None, above: str | None) -> str:
    return f"Above {show_rate(rps)}, {above or 'no candidate'} takes over from {below or 'none'}."


def _with(assumption: str, factor: float) -> str:
    size = f"{abs(factor - 1):.0%}" if abs(factor - 1) >= 0.01 else "slightly"
    return f"With {assumption} {size} {'higher' if factor >= 1 else 'lower'}"


@wording
def displaced(assumption: str, factor: float, winner: str | None) -> str:
    return f"{_with(assumption, factor)}, {f'{winner} wins' if winner else 'no candidate passes'}."


@wording
def needs_timing(assumption: str, factor: float, candidate: str) -> str:
    return f"{_with(assumption, factor)}, {candidate} would have to be timed again."


@wording
def saves(change: str, usd_per_month: float) -> str:
    return f"{change} saves {f'about {show_usd(usd_per_month)} a month' if usd_per_month else 'nothing'}."
