"""Speed on hardware that was not run on. Whatever comes from here is labelled `estimated`."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from evalkit.models.shape import Shape
from evalkit.stages.cost.capacity.engines import ContextLimit, Floats, Service, StepEngine
from evalkit.stages.cost.capacity.fitting import one_stream
from evalkit.stages.cost.capacity.hardware import Gpu
from evalkit.stages.cost.wording import capacity as say
from evalkit.study import Offer

_WIDER_PER_DECADE = 1.5  # of model size outside the calibration; a judgement, as are the next two
_WIDER_FOR_ENCODERS = 1.5
_OTHER_CPU = 1.5  # how much faster or slower another model of core may be


class Calibration(NamedTuple):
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
DECODE = Calibration((1.123, 6.075e-5), 0.735, 1.644)
PREFILL = Calibration((1.740, 1.111e-6), 0.674, 2.347)
CALIBRATED_PARAMETERS = (6.7e9, 70.6e9)


def project_gpu(gpu: Gpu, shape: Shape, weights_bytes: int, context: ContextLimit, slots: int) -> Service:
    """From one slow stream to ideal batching over `slots`. The likely figure is for one stream."""
    token_s = float(decode_terms(gpu, weights_bytes, shape.layers) @ DECODE.weights)
    prompt_token_s = float(prefill_terms(gpu, shape.parameters, shape.layers) @ PREFILL.weights)
    least, most = CALIBRATED_PARAMETERS
    decades = max(math.log10(least / shape.parameters), math.log10(shape.parameters / most), 0)
    wider = _WIDER_PER_DECADE**decades * (1 if context.generates else _WIDER_FOR_ENCODERS)
    cache_bytes = 4 * shape.layers * shape.kv_heads * shape.head_dim  # for a token: keys and values in f16

    def engine(decode: float, prefill: float) -> StepEngine:
        # However short a prompt is, it takes a pass over the weights, as one token of an answer does.
        stream = one_stream(context, token_s * decode, prompt_token_s * prefill, token_s * decode)
        return replace(stream, decode_depth_s=decode * cache_bytes / (gpu.bandwidth_gb_per_s * 1e9))

    fast = engine(DECODE.fast / wider, PREFILL.fast / wider)
    compute_s = np.arange(slots + 1) * prompt_token_s * PREFILL.fast / wider
    batched = replace(fast, decode_s=np.maximum(fast.decode_s[1], compute_s))
    notes = [say.projected_to_gpu(slots)]
    if decades:
        notes.append(say.outside_calibration(shape.parameters))
    slow = engine(DECODE.slow * wider, PREFILL.slow * wider)
    return Service(engine(1, 1), slow, batched, "estimated", notes=tuple(notes))


def _time_ratio(rates: pd.Series, threads: float, cores: float) -> float:
    """Time on `cores` over time on `threads`, by Amdahl's law fitted to tokens a second by thread count."""
    from scipy.optimize import nnls

    if len(rates) < 2:
        return threads / cores if cores < threads else 1.0
    terms = np.column_stack([np.ones(len(rates)), 1 / rates.index.to_numpy(float)])
    serial, parallel = nnls(terms * rates.to_numpy()[:, None], np.ones(len(rates)))[0]
    return (serial + parallel / cores) / (serial + parallel / threads)


def project_cpu(
    offer: Offer,
    measured: StepEngine,
    sweep: tuple[pd.Series, pd.Series],
    threads: tuple[int, int],
    weights_bytes: int,
    slots: int,
) -> Service | None:
    """Scale the measured step costs along the thread sweep. None where more cores were never tried.

    `threads` are those that prefill and decode were measured with.
    """
    prefill, decode = sweep
    vcpus = offer.vcpus or max(threads)
    if len(prefill) < 2 and vcpus > max(threads):
        return None

    def engine(cores: float, slower: float) -> StepEngine:
        token_s = measured.decode_s[1] * _time_ratio(decode, threads[1], cores) * slower
        # Each token reads all the weights. Unless the offer says, bandwidth grows as the root of the cores.
        if offer.bandwidth_bytes_per_s:
            token_s = max(token_s, weights_bytes / offer.bandwidth_bytes_per_s)
        elif cores > threads[1]:
            token_s = max(token_s, measured.decode_s[1] * slower / math.sqrt(cores / threads[1]))
        scaled = measured.slowed(_time_ratio(prefill, threads[0], cores) * slower)
        return replace(scaled, decode_s=np.maximum(scaled.decode_s[: slots + 1], token_s))

    note = say.projected_to_cpu(vcpus)
    ends = engine(vcpus / 2 if vcpus >= 2 else vcpus, _OTHER_CPU), engine(vcpus, 1 / _OTHER_CPU)
    return Service(engine(vcpus, 1), *ends, "estimated", notes=(note,))
