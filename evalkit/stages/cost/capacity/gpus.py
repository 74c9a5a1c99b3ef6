"""The GPUs that are known by name."""

import re
from math import isfinite, nan
from typing import NamedTuple

from evalkit.study import Offer

PCIE_3, PCIE_4, PCIE_5 = 16, 32, 64  # GB a second, each way


class Gpu(NamedTuple):
    name: str
    memory_gib: float
    bandwidth_gb_per_s: float
    tflops: float  # dense fp16 on tensor cores
    capability: float = 8.9  # CUDA's compute capability
    link_gb_per_s: float = PCIE_4  # to the others of its machine

    @property
    def has_nvlink(self) -> bool:
        return self.link_gb_per_s > PCIE_5

    @property
    def is_geforce(self) -> bool:
        """Those have half their `tflops` where sums are kept in fp32."""
        return bool(re.match(r"RTX \d0[5-9]0", self.name))


# From ShyHotaru/LLM_Sim_Bench@9f472e2b9346, web/data/presets.json; the GB200 from ai-dynamo/aiconfigurator; the A10G,
# A40, L40, GH200, capabilities and links from NVIDIA's data sheets. As in SkyPilot's catalogs, a bare A100 has 40 GB
# and a bare V100 16; a bare H100 is taken to be the slower PCIe card.
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("T4", 16, 320, 65, 7.5, PCIE_3),
        Gpu("V100", 16, 900, 125, 7.0, 150),
        Gpu("V100-32GB", 32, 900, 125, 7.0, 150),
        Gpu("L4", 24, 300, 121),
        Gpu("A10", 24, 600, 125, 8.6),
        Gpu("A10G", 24, 600, 70, 8.6),
        Gpu("A40", 48, 696, 150, 8.6),
        Gpu("L40", 48, 864, 181),
        Gpu("L40S", 48, 864, 362),
        Gpu("A100", 40, 1555, 312, 8.0, 300),
        Gpu("A100-80GB", 80, 1935, 312, 8.0),
        Gpu("A100-80GB SXM", 80, 2039, 312, 8.0, 300),
        Gpu("H100", 80, 2000, 756, 9.0, PCIE_5),
        Gpu("H100 SXM", 80, 3350, 990, 9.0, 450),
        Gpu("GH200", 96, 4000, 990, 9.0, 450),
        Gpu("H200", 141, 4800, 990, 9.0, 450),
        Gpu("B200", 180, 8000, 2250, 10.0, 900),
        Gpu("GB200", 185, 8000, 2500, 10.0, 900),
        Gpu("RTX 3070", 8, 448, 81, 8.6),
        Gpu("RTX 3080", 10, 760, 119, 8.6),
        Gpu("RTX 3090", 24, 936, 142, 8.6),
        Gpu("RTX 4060 Ti", 8, 288, 88),
        Gpu("RTX 4080", 16, 717, 195),
        Gpu("RTX 4090", 24, 1008, 330),
        Gpu("RTX 5090", 32, 1792, 419, 12.0, PCIE_5),
        Gpu("RTX A6000", 48, 768, 155, 8.6),
        Gpu("RTX 4000 Ada", 20, 360, 82),
        Gpu("RTX 6000 Ada", 48, 960, 364),
    )
}


def _key(name: str) -> str:
    """The same in whatever order a seller writes the model, its memory and its form."""
    name = re.sub(r"nvidia|geforce|tesla|rtx|pcie", " ", name.lower())
    name, sockets = re.subn(r"sxm\d?|hbm3e?", " ", name)
    return re.sub("[^a-z0-9]", "", name) + "sxm" * bool(sockets)


_BY_KEY = {
    _key(f"{name} {more}"): gpu
    for name, gpu in GPUS.items()
    for size in ("", f"{gpu.memory_gib:g}GB")
    for more in (size, f"{size} SXM" * gpu.has_nvlink)
}


def find_gpu(name: str) -> Gpu | None:
    return _BY_KEY.get(_key(name))


def gpu_of(offer: Offer) -> Gpu | None:
    """The offer's GPU by its name, with the offer's own figures first."""
    known = find_gpu(offer.gpu or "") or Gpu(offer.gpu or "its GPU", nan, nan, nan)
    gpu = known._replace(
        memory_gib=offer.gpu_memory_bytes / 2**30 if offer.gpu_memory_bytes else known.memory_gib,
        bandwidth_gb_per_s=(offer.bandwidth_bytes_per_s or 0) / 1e9 or known.bandwidth_gb_per_s,
        tflops=offer.tflops or known.tflops,
    )
    return gpu if isfinite(gpu.memory_gib * gpu.bandwidth_gb_per_s * gpu.tflops) else None
