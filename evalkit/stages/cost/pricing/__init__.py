"""What a fleet or a hosted API costs. Each kind of offer is a `Pricing`."""

from math import nan

from evalkit.core.errors import InputError
from evalkit.stages.cost.capacity.engines import ContextLimit
from evalkit.stages.cost.pricing.base import BilledTokens, Pricing
from evalkit.stages.cost.pricing.machines import Purchased, Rented, Serverless
from evalkit.stages.cost.pricing.per_token import PerToken
from evalkit.study import Offer

__all__ = ["PRICINGS", "BilledTokens", "Pricing", "hosted_basis", "price_keys", "pricing_of"]

# Where an offer's keys select several, the last wins. So a special case comes after the kind that it refines.
PRICINGS: dict[str, type[Pricing]] = {
    "rented": Rented,
    "serverless": Serverless,
    "owned": Purchased,
    "per_token": PerToken,
}


def pricing_of(
    offer: Offer,
    cold_start_s: float = nan,
    context: ContextLimit = ContextLimit(),  # noqa: B008
    usage: BilledTokens | None = None,
) -> Pricing:
    """A key that only another kind of offer reads is refused, since the bill would leave it out in silence."""
    given = offer.given_keys
    name, kind = next(
        (name, kind)
        for name, kind in reversed(PRICINGS.items())
        if not kind.selected_by or given.intersection(kind.selected_by)
    )
    unread = given.intersection(key for other in PRICINGS.values() for key in other.keys) - set(kind.keys)
    if unread:
        raise InputError(
            f"{offer.name}: '{min(unread)}' does not apply to an offer that is {name}. Remove it."
        )
    return kind(offer, cold_start_s, context, usage)


def price_keys() -> set[str]:
    """The keys by which an offer states a price of its own."""
    return {key for kind in PRICINGS.values() for key in kind.price_keys}


def hosted_basis(basis: str | None) -> bool:
    """Whether a stored `price_basis` is that of a hosted API."""
    return any(kind.hosted and kind.label == basis for kind in PRICINGS.values())
