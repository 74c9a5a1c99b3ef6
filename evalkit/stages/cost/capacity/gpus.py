"""The GPUs that speed can be projected onto, and the fit that projects it."""

import re
from typing import NamedTuple

import numpy as np

from evalkit.stages.cost.capacity.engines import Floats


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


class Fit(NamedTuple):
    """Seconds for a token: `weights` on the terms, times between `fast` and `slow` 95 times in 100."""

    weights: tuple[float, float]
    fast: float
    slow: float


def decode_terms(gpu: Gpu, weights_bytes: float, layers: int) -> Floats:
    return np.array([weights_bytes / (gpu.bandwidth_gb_per_s * 1e9), layers])


def prefill_terms(gpu: Gpu, parameters: float, layers: int) -> Floats:
    """For a token of a 512-token prompt."""
    return np.array([2 * parameters / (gpu.tflops * 1e12), layers])


# Fitted to published llama-bench results for Llama 2 7B and Llama 3 8B and 70B; the ranges are those of the
# errors with each GPU left out in turn. benchmarks/gpu_projection.py refits them, and so does a test.
DECODE = Fit((1.123, 6.075e-5), 0.735, 1.644)
PREFILL = Fit((1.740, 1.111e-6), 0.674, 2.347)
CALIBRATED_PARAMETERS = (6.7e9, 70.6e9)
