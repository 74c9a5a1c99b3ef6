"""Which variants go with which offers."""

import json
import re
import shlex
from dataclasses import replace
from itertools import pairwise
from typing import Any

from evalkit.stages.cost.capacity.builds import MeasuredBuild
from evalkit.stages.cost.capacity.traffic import Traffic
from evalkit.stages.cost.decision.candidates import Candidate, make_candidate
from evalkit.stages.cost.pricing.listings import Offers
from evalkit.study import Offer, Study


def _machines(offers: Offers, builds: list[MeasuredBuild]) -> dict[str, Offer]:
    """The offer of each machine that was run on. A merged run lists all but the first among its offers."""
    names = list(dict.fromkeys(build.machine for build in builds))
    listed = {offer.name: offer for offer in (offers.machine, *offers.others)}
    if offers.machine.name not in names:  # renamed since it was measured
        listed |= dict.fromkeys([name for name in names if name not in listed][:1], offers.machine)
    return {name: listed.get(name) or Offer(name=name) for name in names}


def pair_up(study: Study, offers: Offers, builds: list[MeasuredBuild], traffic: Traffic) -> list[Candidate]:
    """Each measured machine with the variants that ran on it, the other offers, then unpriced endpoints."""
    machines = _machines(offers, builds)
    pairs: list[tuple[Offer, MeasuredBuild | None, bool]] = []
    for build in builds:
        offer = machines[build.machine]
        if offer.variant == build.variant.name or not (offer.variant or build.variant.endpoint):
            pairs.append((offer, build, True))

    # Of a variant's builds, the one that stands for it elsewhere: timed if any was, and on a CPU if any was.
    sources = {
        variant.name: min(
            (build for build in builds if build.variant is variant),
            key=lambda build: (
                not build.service,
                build.on_gpu,
                machines[build.machine] is not offers.machine,
            ),
        )
        for variant in study.variants
    }
    local = [build for build in sources.values() if not build.variant.endpoint]
    for offer in (offer for offer in offers.others if offer.name not in machines):
        if offer.variant in sources:
            source = sources[offer.variant]
            pairs.append((offer, source, bool(source.variant.endpoint)))
        elif local and _is_hardware(offer):
            pairs += [(offer, build, False) for build in local]
        else:
            pairs.append((offer, None, False))

    candidates = [make_candidate(*pair, offers, traffic) for pair in pairs]
    priced = {build for _, build, _ in pairs}
    for build in builds:
        if build.variant.endpoint and build not in priced:
            unpriced = make_candidate(Offer(name=build.machine), build, True, offers, traffic)
            if machines[build.machine] is offers.machine:
                unpriced = replace(unpriced, name=build.variant.name, offer=Offer(name=build.variant.name))
            candidates.append(unpriced)
    return candidates


def _is_hardware(offer: Offer) -> bool:
    """Whether it describes a machine that any variant could be put on."""
    sized = offer.has_gpu or offer.vcpus or offer.ram_bytes
    return bool(sized) and not (offer.capacity_rps or offer.by_the_token)


def measuring_command(study: Study, offer: Offer, manifest: dict[str, Any]) -> str:
    """The command that repeats the run, changed for the offer's hardware.

    Offers that name an endpoint stay, since their token prices are what caps its spending.
    """
    given = next(entry for entry in study.offers if entry.name == offer.name).dump()
    endpoints = {variant.name for variant in study.variants if variant.endpoint}
    device = "cuda" if offer.has_gpu else "cpu"
    there = {
        "machine": json.dumps({key: value for key, value in given.items() if key != "variant"}),
        "offers": json.dumps([entry.dump() for entry in study.offers if entry.variant in endpoints]),
        "device": device,
    }
    file, *options = shlex.split(manifest.get("command") or "evalkit run STUDY")[2:]
    given_before = (value for option, value in pairwise(options) if option == "--set")  # so without --ray
    earlier = [setting for setting in given_before if re.split("[.=]", setting)[0] not in there]
    if file not in ("STUDY", manifest.get("request", {}).get("study_file")):
        # The run's own copy of the study, in which every variant has its device.
        local = (place for place, variant in enumerate(study.variants) if not variant.endpoint)
        there |= {f"variants.{place}.device": device for place in local}
    settings = [*earlier, *(f"{key}={value}" for key, value in there.items())]
    return shlex.join(["evalkit", "run", file, *(word for each in settings for word in ("--set", each))])
