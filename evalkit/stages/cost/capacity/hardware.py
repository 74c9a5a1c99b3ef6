"""Whether the machine that was measured is the one that it is priced as."""

import re
from typing import NamedTuple

from evalkit.core.units import show_bytes
from evalkit.stages.cost.capacity.builds import Build
from evalkit.study import Offer

_SAME_MEMORY = 1.15  # the system keeps a part of it, and GB are not GiB


class Mismatch(NamedTuple):
    sentence: str
    cure: str = ""  # given where the timings used what the listing lacks, and so say nothing of it


def _same_gpu(listed: str, measured: str) -> bool:
    """By model number, since `T4` is listed and `Tesla T4` is reported."""
    numbers = [re.findall(r"\b[a-z]*\d+[a-z]*\b", name.lower())[:1] for name in (listed, measured)]
    return numbers[0] == numbers[1]


def mismatch(build: Build, offer: Offer) -> Mismatch | None:
    """None for a server that runs somewhere else, and for an offer that does not describe its hardware."""
    real = build.hardware
    if not real or (build.variant.endpoint and not build.variant.launch):
        return None
    pairs, cure = [], ""
    if offer.vcpus and offer.vcpus != real["cores"]:
        pairs.append((f"{real['cores']} cores", f"{offer.vcpus:g} vCPUs"))
        if not build.on_gpu and (max(build.threads) or real["cores"]) > max(offer.vcpus, 1):
            cure = f"Run the study on {offer.name} itself"
            cure += "." if build.variant.endpoint else f", or with speed.threads={max(int(offer.vcpus), 1)}."
    if offer.ram_bytes and not 1 / _SAME_MEMORY < offer.ram_bytes / real["ram_bytes"] < _SAME_MEMORY:
        pairs.append((f"{show_bytes(real['ram_bytes'])} of memory", show_bytes(offer.ram_bytes)))
    gpu = real.get("gpu")
    other_gpu = offer.gpu and not (gpu and _same_gpu(offer.gpu, gpu))
    if other_gpu or (build.on_gpu and offer.catalog and not offer.has_gpu):
        pairs.append(
            (f"the GPU {gpu}" if gpu else "no GPU", f"the GPU {offer.gpu}" if offer.gpu else "no GPU")
        )
        cure = f"Run the study on {offer.name} itself." if build.on_gpu else cure
    if not pairs:
        return None
    measured, listed = (" and ".join(side) for side in zip(*pairs, strict=True))
    listing = offer.catalog or offer.name
    return Mismatch(
        f"It was measured on a machine with {measured}, but is priced as {listing}, which has {listed}.", cure
    )
