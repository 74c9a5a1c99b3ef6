"""Ways to pay for machines: rented, rented only while they are awake, or bought."""

import re
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from evalkit.core.findings import Finding
from evalkit.core.stats import UNKNOWN, Interval
from evalkit.core.units import MONTH_S, parse_usd_per_month
from evalkit.stages.cost.capacity.autoscaling import Terms
from evalkit.stages.cost.capacity.engines import Floats, Ints
from evalkit.stages.cost.capacity.sizing import ColdStarts, Fleet, whole
from evalkit.stages.cost.capacity.traffic import Traffic
from evalkit.stages.cost.pricing.base import Pricing
from evalkit.stages.cost.wording import capacity as say
from evalkit.study.offers import Owned

HORIZON_MONTHS = 60
_DAY_S = 86_400


class Rented(Pricing):
    """Paid all month, but for a bulk job only while it runs."""

    label = "rental"
    keys: ClassVar[tuple[str, ...]] = ("price", "billing_step", "spot", "share")
    price_keys: ClassVar[tuple[str, ...]] = ("price",)

    @property
    def basis(self) -> str | None:
        if self.offer.price is None:
            return None
        return "spot rental" if self.offer.spot else "share" if self.offer.share else self.label

    @property
    def interruptible(self) -> bool:
        return self.offer.spot

    @property
    def billing_step_s(self) -> float:
        """A price by the day or longer is billed in whole such units, and any other by the second."""
        _, *unit = re.split("/| per ", (self.offer.price or "").lower())
        unit_s = MONTH_S / parse_usd_per_month(f"1/{unit[0]}") if unit else 1.0
        return self.offer.billing_step_s or (unit_s if unit_s > 2 * 3600 else 1.0)

    @property
    def idle_s(self) -> float:
        """How long a machine is billed after its last request."""
        return 0.0

    def monthly(self, fleet: Fleet | None, traffic: Traffic) -> Interval:
        if not fleet:
            return UNKNOWN
        return Interval(*(self.always_on_usd(count).value for count in self.billed_machines(fleet, traffic)))

    def always_on_usd(self, machines: float) -> Interval:
        if (each := self.offer.usd_per_month) is None:
            return UNKNOWN
        return Interval(*[machines * each * (self.offer.share or 1)] * 3)

    def billed_machines(self, fleet: Fleet, traffic: Traffic) -> Interval:
        if self.offer.share or not traffic.bulk:
            return super().billed_machines(fleet, traffic)
        up_s, step_s = fleet.job_s(traffic, self.cold_start_s) + self.idle_s, self.billing_step_s
        return Interval(*[fleet.machines * min(whole(up_s / step_s) * step_s / traffic.bulk.every_s, 1)] * 3)

    def caveats(self, fleet: Fleet | None, traffic: Traffic) -> list[Finding]:
        return [say.LOST_WORK_UNPRICED] if self.interruptible and traffic.bulk else []

    def fields(self) -> dict[str, tuple[str, str]]:
        return {"price": ("price", self.offer.price or "")}


class Autoscaled(Rented):
    """Machines are started as the load rises, and paid for from then until they stop."""

    label = "rental, autoscaled"
    keys = ("price", "billing_step", "spot", "autoscale")

    @property
    def scales(self) -> Terms:
        assert self.offer.autoscale
        idle_s = max(self.offer.autoscale.idle_s, self.offer.billing_step_s or 0)
        return Terms(self.offer.autoscale.least, self.cold_start_s, idle_s)

    def billed_machines(self, fleet: Fleet, traffic: Traffic) -> Interval:
        return Interval(*[fleet.mean_machines] * 3)

    def caveats(self, fleet: Fleet | None, traffic: Traffic) -> list[Finding]:
        if not (fleet and (scaling := fleet.scaling)):
            return []
        if scaling.least >= (most := whole(fleet.demand)):
            return [say.cannot_scale(self.cold_start_s, most > self.scales.least)]
        return [
            say.follows_the_log(scaling.least, most, scaling.machines, scaling.aim_rps, self.cold_start_s)
        ]


class Wakings(NamedTuple):
    first: Ints  # the request that starts each, by its place among `Traffic.fleet_arrivals_s`
    up_s: Floats  # from that request until the replica stops


class Serverless(Rented):
    """It scales to zero: nothing is billed while it sleeps, and the requests that wake it wait."""

    label = "rental, scaled to zero"
    keys = ("price", "billing_step", "spot", "scale_to_zero")

    @property
    def billing_step_s(self) -> float:
        """It stops billing when idle, in whatever unit its price is written."""
        return self.offer.billing_step_s or 1.0

    @property
    def idle_s(self) -> float:
        assert self.offer.scale_to_zero
        return self.offer.scale_to_zero.idle_s

    def billed_machines(self, fleet: Fleet, traffic: Traffic) -> Interval:
        if traffic.bulk:
            return super().billed_machines(fleet, traffic)
        likely, most = (up + fleet.machines - whole(fleet.demand) for up in self._up(fleet, traffic))
        return Interval(likely, likely, most)  # spares stay up

    def _up(self, fleet: Fleet, traffic: Traffic) -> tuple[float, float]:
        """The mean number of machines that are up, likely and at most.

        The first is up while it is awake, and the others as the load needs them.
        """
        stay_s, step_s = self._awake_s(fleet), self.billing_step_s
        up_s = _wakings(traffic, stay_s, np.nan_to_num(self.cold_start_s)).up_s
        span_s = traffic.logged_s or traffic.fleet_arrivals_s[-1] - traffic.fleet_arrivals_s[0]
        first = min(np.ceil(up_s / step_s * (1 - 1e-9)).sum() * step_s / span_s, 1)
        allowed_rps, at_peak = traffic.peak_rps / fleet.demand, whole(fleet.demand)
        if not traffic.logged_s:  # a peak's length is unknown, so only the high end pays for it throughout
            usual = whole(traffic.rate_rps * traffic.scale / allowed_rps)
            return first * usual * traffic.active_share, first * at_peak * traffic.active_share

        needed = np.ceil(traffic.window_rps(max(stay_s, 60.0)) / allowed_rps)
        up = first + float(np.clip(needed - 1, 0, at_peak - 1).mean())
        around_the_clock = span_s >= _DAY_S and first > 0.9  # so the month is no more idle than the log
        up = min(up * (1 if around_the_clock else traffic.active_share), at_peak)
        return up, up

    def _awake_s(self, fleet: Fleet) -> float:
        """How long a request keeps a replica up."""
        return self.idle_s + 1 / fleet.machine_rps

    def cold_starts(self, fleet: Fleet | None, traffic: Traffic) -> ColdStarts | None:
        """All that come while a replica starts queue behind the request that woke it.

        With an unknown cold start, only the share means anything.
        """
        if not fleet or traffic.bulk:
            return None
        key = ("cold starts", self.idle_s, float(np.nan_to_num(self.cold_start_s)), fleet.machine_rps)
        if key not in traffic.memo:
            traffic.memo[key] = self._cold_starts(fleet, traffic)
        return traffic.memo[key]

    def _cold_starts(self, fleet: Fleet, traffic: Traffic) -> ColdStarts:
        arrival_s, start_s = traffic.fleet_arrivals_s, max(np.nan_to_num(self.cold_start_s), 1e-6)
        first = _wakings(traffic, self._awake_s(fleet), start_s).first
        if len(first) == 1 < len(arrival_s):  # a stream that never sleeps was awake before it began
            return ColdStarts(0.0, np.zeros(1))
        rows = np.arange(len(arrival_s))
        waker = np.repeat(first, np.diff(first, append=len(rows)))
        turn_s = arrival_s[waker] + start_s + (rows - waker) / fleet.machine_rps
        caught_up = np.maximum.accumulate(np.where(turn_s <= arrival_s, rows, -1)) >= waker
        delays_ms = 1000 * np.where(caught_up, 0, turn_s - arrival_s)
        places, weights = (np.arange(1000) + 0.5) / 1000, traffic.arrival_weights
        if weights is None:
            return ColdStarts(float((delays_ms > 0).mean()), np.quantile(delays_ms, places))
        sample_ms = np.quantile(delays_ms, places, method="inverted_cdf", weights=weights)
        return ColdStarts(float(np.average(delays_ms > 0, None, weights)), sample_ms)

    def caveats(self, fleet: Fleet | None, traffic: Traffic) -> list[Finding]:
        found, cold = super().caveats(fleet, traffic), self.cold_starts(fleet, traffic)
        if cold and cold.share:
            found.append(say.waits_for_cold_start(cold.share, self.cold_start_s))
        return found


def _wakings(traffic: Traffic, awake_s: float, cold_start_s: float) -> Wakings:
    """A replica stops `awake_s` after its last request, or after it became ready if that is later."""
    key = ("wakings", awake_s, cold_start_s)
    if key not in traffic.memo:
        arrival_s = traffic.fleet_arrivals_s
        after_silence = traffic.after_silence(awake_s)
        start_s = arrival_s[after_silence]
        following = np.searchsorted(start_s, start_s + cold_start_s + awake_s, side="right").tolist()
        woken = [0]
        while following[woken[-1]] < len(start_s):
            woken.append(following[woken[-1]])
        first = after_silence[woken]
        last_s = arrival_s[np.append(first[1:], 0) - 1]
        traffic.memo[key] = Wakings(first, np.maximum(last_s - arrival_s[first], cold_start_s) + awake_s)
    return traffic.memo[key]


class Purchased(Pricing):
    """An owned machine: its purchases over five years, spread evenly, and what running it costs."""

    label = "purchase"
    keys = ("owned", "share")
    price_keys = ("owned",)

    @property
    def _owned(self) -> Owned:
        assert self.offer.owned
        return self.offer.owned

    @property
    def basis(self) -> str:
        return f"{self.label} spread over 5 years, bought {self._purchases(HORIZON_MONTHS)} x"

    def _purchases(self, months: float) -> int:
        return whole(months * MONTH_S / self._owned.replace_after_s)

    def _running_usd_per_month(self, end: float) -> float:
        """For one machine that is always on."""
        owned = self._owned
        low, high = owned.usd_per_kwh or (0.0, 0.0)
        kwh = (owned.watts or 0) / 1000 * (1 + owned.cooling) * MONTH_S / 3600
        return kwh * (low + (high - low) * end) + owned.support_usd_per_month + owned.software_usd_per_month

    def monthly(self, fleet: Fleet | None, traffic: Traffic) -> Interval:
        return self.always_on_usd(fleet.machines) if fleet else UNKNOWN

    def always_on_usd(self, machines: float) -> Interval:
        owned, share = self._owned, self.offer.share or 1
        bought = owned.purchase_usd * self._purchases(HORIZON_MONTHS) / HORIZON_MONTHS
        each = (bought + self._running_usd_per_month(end) for end in (0.5, 0, 1))
        return Interval(*(machines * usd * share + owned.engineering_usd_per_month for usd in each))

    def yearly_usd(
        self, monthly_usd: Sequence[float], fleets: Sequence[Fleet | None], end: float, replaced: bool = True
    ) -> Floats:
        """A machine is paid for when the fleet first needs it, and when it is replaced."""
        machines = np.maximum.accumulate([fleet.machines if fleet else np.nan for fleet in fleets])
        usd = 12 * machines * self._running_usd_per_month(end)
        for first, added in enumerate(np.diff(machines, prepend=0)):
            years_held = range(1, len(fleets) - first + 1)
            bought = [self._purchases(12 * held) if replaced else 1 for held in years_held]
            usd[first:] += added * self._owned.purchase_usd * np.diff(bought, prepend=0)
        return usd * (self.offer.share or 1) + 12 * self._owned.engineering_usd_per_month

    def caveats(self, fleet: Fleet | None, traffic: Traffic) -> list[Finding]:
        return [say.POWER_LEFT_OUT] if self._owned.watts is None else []

    def fields(self) -> dict[str, tuple[str, str]]:
        return {"owned.purchase": ("purchase", f"{self._owned.purchase_usd:.10g}")}
