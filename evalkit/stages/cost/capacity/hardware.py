"""An offer's hardware: the GPUs that are known by name, and whether the machine that was measured is like it."""

import re
from typing import NamedTuple

import numpy as np

from evalkit.core.findings import NOTHING, Finding
from evalkit.stages.cost.capacity.builds import MeasuredBuild
from evalkit.stages.cost.wording import capacity as say
from evalkit.study import Offer

_SAME_MEMORY = 1.15  # the system keeps a part of it, and GB are not GiB


class Gpu(NamedTuple):
    memory_gib: float
    bandwidth_gb_per_s: float
    tflops: float  # dense fp16 on tensor cores


# From ShyHotaru/LLM_Sim_Bench@9f472e2b9346, web/data/presets.json. As in SkyPilot's catalogs, a bare A100 has
# 40 GB; a bare H100 is taken to be the slower PCIe card.
GPUS = {
    "T4": Gpu(16, 320, 65),
    "L4": Gpu(24, 300, 121),
    "A10": Gpu(24, 600, 125),
    "L40S": Gpu(48, 864, 362),
    "A100": Gpu(40, 1555, 312),
    "A100-80GB": Gpu(80, 1935, 312),
    "A100-80GB SXM": Gpu(80, 2039, 312),
    "H100": Gpu(80, 2000, 756),
    "H100 SXM": Gpu(80, 3350, 990),
    "H200": Gpu(141, 4800, 990),
    "RTX 3070": Gpu(8, 448, 81),
    "RTX 3080": Gpu(10, 760, 119),
    "RTX 3090": Gpu(24, 936, 142),
    "RTX 4060 Ti": Gpu(8, 288, 88),
    "RTX 4080": Gpu(16, 717, 195),
    "RTX 4090": Gpu(24, 1008, 330),
    "RTX 5090": Gpu(32, 1792, 419),
    "RTX A6000": Gpu(48, 768, 155),
    "RTX 4000 Ada": Gpu(20, 360, 82),
    "RTX 6000 Ada": Gpu(48, 960, 364),
}


def find_gpu(name: str) -> Gpu | None:
    def key(text: str) -> str:
        return re.sub(r"nvidia|geforce|tesla|rtx|pcie|[^a-z0-9]", "", text.lower())

    return next((gpu for known, gpu in GPUS.items() if key(known) == key(name)), None)


def gpu_of(offer: Offer) -> Gpu | None:
    """The offer's GPU by its name, with the offer's own figures first."""
    known = find_gpu(offer.gpu or "") or Gpu(np.nan, np.nan, np.nan)
    gpu = Gpu(
        offer.gpu_memory_bytes / 2**30 if offer.gpu_memory_bytes else known.memory_gib,
        offer.bandwidth_bytes_per_s / 1e9 if offer.bandwidth_bytes_per_s else known.bandwidth_gb_per_s,
        offer.tflops or known.tflops,
    )
    return gpu if np.isfinite(gpu).all() else None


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
