"""Whether the machine that was measured is like the one that an offer lists."""

import re
from typing import NamedTuple

from evalkit.core.findings import NOTHING, Finding
from evalkit.stages.cost.capacity.builds import MeasuredBuild
from evalkit.stages.cost.wording import capacity as say
from evalkit.study import Offer

_SAME_MEMORY = 1.15  # the system keeps a part of it, and GB are not GiB


class Mismatch(NamedTuple):
    sentence: Finding
    cure: Finding = NOTHING  # given where the timings used what the listing lacks, and so say nothing of it


def _same_gpu(listed: str, measured: str) -> bool:
    """By model number, since `T4` is listed and `Tesla T4` is reported."""
    numbers = [re.findall(r"\b[a-z]*\d+[a-z]*\b", name.lower())[:1] for name in (listed, measured)]
    return numbers[0] == numbers[1]


def mismatch(build: MeasuredBuild, offer: Offer) -> Mismatch | None:
    """None for a server that runs somewhere else, and for an offer that does not describe its hardware."""
    real = build.hardware
    if not real or (build.variant.remote and not build.variant.launch):
        return None
    cores = ram_bytes = gpu = None
    cure = NOTHING
    if offer.vcpus and offer.vcpus != real.cores:
        cores = real.cores, offer.vcpus
        if not build.on_gpu and (max(build.threads) or real.cores) > max(offer.vcpus, 1):
            cure = say.run_on_the_offer(
                offer.name, None if build.variant.remote else max(int(offer.vcpus), 1)
            )
    if (
        offer.ram_bytes
        and real.ram_bytes
        and not 1 / _SAME_MEMORY < offer.ram_bytes / real.ram_bytes < _SAME_MEMORY
    ):
        ram_bytes = real.ram_bytes, offer.ram_bytes
    other_gpu = offer.gpu and not (real.gpu and _same_gpu(offer.gpu, real.gpu))
    if other_gpu or (build.on_gpu and offer.catalog and not offer.has_gpu):
        gpu = real.gpu, offer.gpu
        cure = say.run_on_the_offer(offer.name) if build.on_gpu else cure
    if not (cores or ram_bytes or gpu):
        return None
    return Mismatch(say.hardware_mismatch(offer.catalog or offer.name, cores, ram_bytes, gpu), cure)
