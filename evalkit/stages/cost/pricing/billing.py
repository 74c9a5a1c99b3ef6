"""What a fleet or a hosted API costs. A cost that cannot be known is NaN.

`end` is 0 for the low end of a range, 1 for the high end, and 0.5 for the likely figure.
"""

import numpy as np

from evalkit.core.stats import Interval, repeat_interval
from evalkit.core.units import MONTH_S
from evalkit.stages.cost.capacity.sizing import Fleet, whole
from evalkit.stages.cost.capacity.traffic import Traffic
from evalkit.stages.cost.decision.candidates import Candidate
from evalkit.stages.cost.pricing.machines import Rented
from evalkit.stages.cost.pricing.scale_to_zero import wakings
from evalkit.study.offers import Owned

HORIZON_MONTHS = 60
_DAY_S = 86_400


def purchases(owned: Owned, months: float = HORIZON_MONTHS) -> int:
    return whole(months * MONTH_S / owned.replace_after_s)


def running_usd_per_month(owned: Owned, end: float) -> float:
    """For one machine that is always on."""
    low, high = owned.usd_per_kwh or (0.0, 0.0)
    kwh = (owned.watts or 0) / 1000 * (1 + owned.cooling) * MONTH_S / 3600
    return kwh * (low + (high - low) * end) + owned.support_usd_per_month + owned.software_usd_per_month


def always_on_usd(candidate: Candidate, machines: float, end: float = 0.5) -> float:
    offer = candidate.offer
    if owned := offer.owned:
        each = owned.purchase_usd * purchases(owned) / HORIZON_MONTHS + running_usd_per_month(owned, end)
        return machines * each * (offer.share or 1) + owned.engineering_usd_per_month
    return np.nan if offer.usd_per_month is None else machines * offer.usd_per_month * (offer.share or 1)


def job_s(candidate: Candidate, traffic: Traffic, fleet: Fleet) -> float:
    """How long a bulk job takes, from the start of its machines."""
    assert traffic.bulk
    working_s = traffic.bulk.items * traffic.scale / (fleet.machines * fleet.machine_rps)
    return working_s + np.nan_to_num(candidate.cold_start_s.value)


def awake_s(candidate: Candidate, fleet: Fleet) -> float:
    """How long a request keeps a scale-to-zero replica up."""
    assert candidate.offer.scale_to_zero
    return candidate.offer.scale_to_zero.idle_s + 1 / fleet.machine_rps


def _scaled_to_zero(candidate: Candidate, traffic: Traffic, fleet: Fleet, end: float) -> float:
    """The mean number of machines that are up: the first while it is awake, others as the load needs them."""
    # Not `billed_in_s`: an offer that stops billing when idle does so in whatever unit its price is written.
    stay_s, step_s = awake_s(candidate, fleet), candidate.offer.billing_step_s or 1.0
    up_s = wakings(traffic, stay_s, np.nan_to_num(candidate.cold_start_s.value)).up_s
    span_s = np.ptp(traffic.fleet_arrivals_s if traffic.time_s is None else traffic.time_s)
    first = min(np.ceil(up_s / step_s * (1 - 1e-9)).sum() * step_s / span_s, 1)
    allowed_rps = traffic.peak_rps / fleet.demand  # on one machine
    if traffic.time_s is None:  # a peak's length is not known, so only the high end pays for it throughout
        machines = whole(fleet.demand if end == 1 else traffic.rate_rps * traffic.scale / allowed_rps)
        return first * machines * traffic.active_share

    window_s = max(stay_s, 60.0)
    if ("counts", window_s) not in traffic.lengths.memo:
        traffic.lengths.memo["counts", window_s] = np.bincount((traffic.time_s // window_s).astype(int))
    needed = np.ceil(traffic.lengths.memo["counts", window_s] * traffic.scale / window_s / allowed_rps)
    up = first + float(np.clip(needed - 1, 0, whole(fleet.demand) - 1).mean())
    around_the_clock = span_s >= _DAY_S and first > 0.9  # so the month has no idle time that the log lacks
    return min(up * (1 if around_the_clock else traffic.active_share), whole(fleet.demand))


def billed_machines(candidate: Candidate, traffic: Traffic, fleet: Fleet, end: float = 0.5) -> float:
    """Machine-months on the bill for a month."""
    offer = candidate.offer
    if offer.owned or offer.share:
        return fleet.machines
    if bulk := traffic.bulk:
        up_s, step_s = (
            job_s(candidate, traffic, fleet),
            Rented(offer, 0, candidate.context, None).billing_step_s,
        )
        if offer.scale_to_zero:
            up_s, step_s = up_s + offer.scale_to_zero.idle_s, offer.billing_step_s or 1.0
        return fleet.machines * min(whole(up_s / step_s) * step_s / bulk.every_s, 1)
    if offer.scale_to_zero:  # spares stay up
        return _scaled_to_zero(candidate, traffic, fleet, end) + fleet.machines - whole(fleet.demand)
    return fleet.machines


def fleet_usd(candidate: Candidate, traffic: Traffic, fleet: Fleet, end: float = 0.5) -> float:
    return always_on_usd(candidate, billed_machines(candidate, traffic, fleet, end), end)


def tokens_per_request(candidate: Candidate, traffic: Traffic) -> tuple[np.ndarray, np.ndarray]:
    """Input and output tokens: a hosted endpoint's own counts if there are any, else the traffic's mean."""
    lengths, served = traffic.lengths, traffic.lengths.served(candidate.context)
    inputs, outputs = np.array([served.input_tokens]), np.array([served.output_tokens])
    if usage := candidate.usage:
        outputs = usage.output_tokens * lengths.output_factor
        inputs = inputs if usage.input_tokens is None else usage.input_tokens * lengths.input_factor
    return inputs, outputs


def token_usd(candidate: Candidate, traffic: Traffic) -> Interval:
    offer = candidate.offer
    served = traffic.requests_per_month * traffic.lengths.served(candidate.context).share
    prices = (offer.input_usd_per_mtok, offer.output_usd_per_mtok)
    usd = sum(
        np.where(tokens > 0, tokens * (np.nan if price is None else price), tokens)
        for tokens, price in zip(tokens_per_request(candidate, traffic), prices, strict=True)
    ) * (served / 1e6)
    mean, low, high = repeat_interval(usd)
    return Interval(mean, low, high) if np.isfinite(high) else Interval(mean, mean, mean)
