"""What a fleet or a hosted API costs. Each kind of offer is a `Pricing`, named in `study.offers.PRICINGS`."""

import pkgutil
from math import nan

from evalkit.core.errors import InputError
from evalkit.stages.cost.capacity.engines import ContextLimit
from evalkit.stages.cost.pricing.base import BilledTokens, Pricing
from evalkit.study.offers import PRICINGS, Offer

__all__ = ["BilledTokens", "Pricing", "hosted_basis", "price_keys", "pricing_of"]


def _kinds() -> dict[str, type[Pricing]]:
    return {key: pkgutil.resolve_name(kind) for key, kind in PRICINGS.items()}


def pricing_of(
    offer: Offer,
    cold_start_s: float = nan,
    context: ContextLimit = ContextLimit(),  # noqa: B008
    usage: BilledTokens | None = None,
) -> Pricing:
    """A key that only another kind of offer reads is refused, since the bill would leave it out in silence."""
    given, kinds = offer.given_keys, _kinds()
    chosen = next((key for key in reversed(kinds) if key in given), next(iter(kinds)))
    priced = {*kinds, *(key for kind in kinds.values() for key in kind.keys)}
    if unread := (given & priced) - {chosen, *kinds[chosen].keys}:
        raise InputError(f"{offer.name}: '{min(unread)}' does not apply beside '{chosen}'. Remove one.")
    return kinds[chosen](offer, cold_start_s, context, usage)


def price_keys() -> set[str]:
    """The keys by which an offer states a price of its own."""
    return {key for kind in _kinds().values() for key in kind.price_keys}


def hosted_basis(basis: str | None) -> bool:
    """Whether a stored `price_basis` is that of a hosted API."""
    return any(kind.hosted and kind.label == basis for kind in _kinds().values())
