"""A kind of offer that evalkit does not have, whole: machines that are paid ahead for a term."""

from evalkit.core.findings import Finding
from evalkit.core.stats import UNKNOWN, Interval
from evalkit.core.units import MONTH_S
from evalkit.stages.cost.pricing import Pricing
from evalkit.study.fields import Seconds, Settings, Usd


class Reservation(Settings):
    upfront: Usd
    term: Seconds = 12 * MONTH_S


class Reserved(Pricing):
    label = "reservation"
    terms = Reservation
    keys = price_keys = ("reserved",)

    def monthly(self, fleet, traffic):
        paid = self.offer.terms(Reservation)
        return Interval(*[fleet.machines * paid.upfront * MONTH_S / paid.term] * 3) if fleet else UNKNOWN

    def fields(self):
        return {"reserved.upfront": ("upfront", f"{self.offer.terms(Reservation).upfront:g}")}

    def caveats(self, fleet, traffic):
        return [Finding("committed", "It cannot be cancelled.")]
