"""The machines in Terraform, priced from the price lists, and as offers."""

from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from evalkit.core.units import MONTH_S, parse_usd_per_month
from evalkit.inputs.prices import Listing
from evalkit.inputs.skypilot import with_gpus
from evalkit.inputs.terraform import Machines
from evalkit.run.decision import Deployed


class Priced(NamedTuple):
    deployed: Deployed
    catalog: str | None  # the id that prices it


def picked(machines: list[Machines], patterns: list[str]) -> list[Machines]:
    """A pattern is an address, the start of one, or has * in it."""

    def fits(address: str, pattern: str) -> bool:
        return any(fnmatchcase(address, pattern.replace("[", "[[]") + end) for end in ("", ".*", "[[]*"))

    return [each for each in machines if not patterns or any(fits(each.address, one) for one in patterns)]


def _ids(machines: Machines, listings: dict[str, Listing]) -> list[str]:
    """The likeliest first. A GPU that is attached has a price of its own, unless the type comes with it."""
    kind = str(machines.instance_type)
    plain = listings.get(f"{machines.cloud}/{kind}") or listings.get(kind) or {}
    if machines.gpu and not plain.get("gpu"):
        kind = with_gpus(kind, machines.gpu, machines.gpus)
    names = [f"{kind}@{machines.region}", kind] if machines.region else [kind]
    return [each for name in names for each in (f"{machines.cloud}/{name}", name)]


def priced(machines: Machines, listings: dict[str, Listing]) -> Priced:
    ids, key = _ids(machines, listings), "spot_price" if machines.spot else "price"
    name = next((each for each in ids if machines.instance_type and listings.get(each, {}).get(key)), None)
    notes, usd = [machines.note], None
    if name:
        usd, source = parse_usd_per_month(listings[name][key]), str(listings[name].get("source"))
        notes.append("It is at the spot price." * machines.spot)
        if machines.region and machines.region not in source and "@" not in name:
            notes.append(f"It runs in {machines.region}, and this price is not known to be of that region.")
    elif machines.instance_type:
        notes.append(
            f"No price list has {'a spot price for ' * machines.spot}{ids[-1]}. Add a row with that id and its "
            f"{key} to a file under price_lists, or list SkyPilot's catalog of {machines.cloud} there."
        )
    elif not machines.note:
        notes.append("Its type is not known before it is applied. Its state has it: 'terraform show -json'.")
    if machines.count is None and machines.instance_type:
        notes.append("Its count is not known before it is applied.")
    if machines.most and machines.least != machines.most:
        notes.append(f"It may scale from {machines.least or 0} to {machines.most}.")
    deployed = Deployed(
        address=machines.address,
        instance_type=machines.instance_type,
        count=machines.count,
        usd_per_hour=None if usd is None else round(usd * 3600 / MONTH_S, 9),
        usd_per_month=0 if machines.count == 0 else usd and machines.count and round(usd * machines.count, 6),
        note=" ".join(filter(None, notes)),
        **({"gpu": machines.gpu, "gpus": machines.gpus} if machines.gpu else {}),
    )
    return Priced(deployed, name)


def as_offers(entry: dict[str, Any], found: list[tuple[Machines, Priced]]) -> list[dict[str, Any]]:
    """As a study would write them: one for each kind of machine, named by the first that has it.

    One that scales is also priced so, if the entry says how long a machine takes to start.
    """
    common = {key: value for key, value in entry.items() if key not in ("terraform", "resources")}
    offers: dict[tuple[str, bool], dict[str, Any]] = {}
    for machines, (_, catalog) in found:
        if catalog:
            own = {"name": machines.address[-100:], "catalog": catalog} | (
                {"spot": True} if machines.spot else {}
            )
            offer = offers.setdefault((catalog, machines.spot), common | own)
            if "cold_start" in entry and (machines.most or 0) > (machines.least or 0):
                offer.setdefault("autoscale", {"min": machines.least or 1})
    return list(offers.values())
