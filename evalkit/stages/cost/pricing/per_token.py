"""A hosted API that is paid by the token."""

import numpy as np

from evalkit.core.findings import Finding
from evalkit.core.stats import Interval, repeat_interval
from evalkit.stages.cost.capacity.sizing import Fleet
from evalkit.stages.cost.capacity.traffic import Traffic
from evalkit.stages.cost.pricing.base import Pricing
from evalkit.stages.cost.wording import capacity as say


class PerToken(Pricing):
    label = "by the token"
    keys = price_keys = ("input_price", "output_price")
    hosted = True

    @property
    def usd_per_mtok(self) -> tuple[float | None, float | None]:
        return self.offer.input_usd_per_mtok, self.offer.output_usd_per_mtok

    def monthly(self, fleet: Fleet | None, traffic: Traffic) -> Interval:
        served = traffic.requests_per_month * traffic.lengths.served(self.context).share
        usd = sum(
            np.where(tokens > 0, tokens * (np.nan if price is None else price), tokens)
            for tokens, price in zip(self.tokens_per_request(traffic), self.usd_per_mtok, strict=True)
        ) * (served / 1e6)
        mean, low, high = repeat_interval(usd)
        return Interval(mean, low, high) if np.isfinite(high) else Interval(mean, mean, mean)

    def caveats(self, fleet: Fleet | None, traffic: Traffic) -> list[Finding]:
        serves = traffic.lengths.served(self.context).share
        return [say.TOKEN_PRICE_MISSING] if serves and np.isnan(self.monthly(fleet, traffic).value) else []

    def fields(self) -> dict[str, tuple[str, str]]:
        return {
            f"{side}_price": (f"{side} price", "" if usd is None else f"{usd:g}/Mtok")
            for side, usd in zip(("input", "output"), self.usd_per_mtok, strict=True)
        }
