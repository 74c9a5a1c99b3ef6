"""The settings that would make a candidate pass. A remedy has no capital and no full stop until it is advised."""

import math
import re

from evalkit.core.findings import Finding, wording
from evalkit.core.units import show_usd

ALLOW_HOSTED = Finding("allow_hosted", "set self_hosted_only to false")


def _spaced(quantity: str) -> str:
    """As the report writes it. A study reads it the same with the space and without."""
    return re.sub(r"(?<=\d)(?=[A-Za-z]+$)", " ", quantity)


def _to(settings: dict[str, str]) -> str:
    return " and ".join(f"{key} to {_spaced(value)}" for key, value in settings.items())


@wording
def raise_limits(settings: dict[str, str]) -> str:
    return f"raise {_to(settings)}"


@wording
def loosen_gates(settings: dict[str, str]) -> str:
    return f"loosen {_to(settings)}"


@wording
def more_memory(size: str, on_gpu: bool) -> str:
    return f"use a {'GPU' if on_gpu else 'machine'} with {_spaced(size)} of memory"


@wording
def no_spot(offer: str) -> str:
    return f"remove 'spot' from {offer}"


@wording
def advised(remedy: Finding, instead: bool) -> str:
    return f"Or {remedy}." if instead else f"{remedy[0].upper()}{remedy[1:]}."


@wording
def then_passes(replicas: float, usd_per_month: float) -> str:
    """Either may be NaN."""
    fleet = f"with {replicas:,.0f} replica{'s' * (replicas > 1)}" if math.isfinite(replicas) else ""
    price = f"for {show_usd(usd_per_month)} a month" if math.isfinite(usd_per_month) else ""
    terms = f"{fleet} {price}".strip()
    return f"It then passes{terms and f', {terms}'}."


@wording
def assume(gates: str, offer: str) -> str:
    return f"Or take it on trust, with 'assume: {gates}' on {offer}."


@wording
def measure_on(offer: str) -> str:
    return f"Measure it on {offer}."
