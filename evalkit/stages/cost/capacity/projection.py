"""llama.cpp's speed on hardware that was not run on. Whatever comes from here is labelled `estimated`."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from evalkit.core import scheduler
from evalkit.models.shape import Shape
from evalkit.runtimes.llamacpp.server import MICRO_BATCH
from evalkit.stages.cost.capacity.calibration import calibration
from evalkit.stages.cost.capacity.engines import ContextLimit, Floats, Service, StepEngine
from evalkit.stages.cost.capacity.gpus import Gpu
from evalkit.stages.cost.capacity.step_costs import StepCosts, attention_flops, unusual_model, widening
from evalkit.stages.cost.wording import capacity as say
from evalkit.stages.cost.wording import estimates
from evalkit.study import Offer

_STEP_TOKENS = 2048  # llama-server's default
# Judgements.
_WIDER_IN_A_BATCH = 2.0  # for what each further answer adds to a step
_OTHER_CPU = 1.5  # how much faster or slower another model of core may be
_UNTIMED_CPU = 2.5  # the same, where none was timed
_VCPU_BYTES_PER_S, _VCPU_FLOPS = 8e9, 70e9  # what one vCPU reaches, by docs/benchmarks.md
_CORES_SCALE = 0.85  # the power of their number
_USABLE_BANDWIDTH = 0.6


def decode_terms(gpu: Gpu, weights_bytes: float, layers: int, gpus: int = 1) -> Floats:
    """Split by layers, the GPUs take turns."""
    return np.array([weights_bytes / (gpu.bandwidth_gb_per_s * 1e9), layers, gpus - 1])


def prefill_terms(gpu: Gpu, parameters: float, layers: int) -> Floats:
    """For a token of a 512-token prompt."""
    return np.array([2 * parameters / (gpu.tflops * 1e12), layers])


def _engine(costs: StepCosts, context: ContextLimit, slots: int) -> StepEngine:
    policy = scheduler.CONTINUOUS if context.generates else scheduler.PACKED
    return costs.engine(context, slots, _STEP_TOKENS, policy)


def project_gpu(
    gpu: Gpu, shape: Shape, weights_bytes: int, context: ContextLimit, slots: int, gpus: int = 1
) -> Service:
    decode, prefill = calibration("llama.cpp decode"), calibration("llama.cpp prefill")

    def step_s(tokens: float) -> float:
        read_bytes = weights_bytes * shape.parameters_read(tokens) / shape.parameters
        return float(decode_terms(gpu, read_bytes, shape.layers, gpus) @ decode.weights)

    token_s = float(prefill_terms(gpu, shape.parameters_read(1), shape.layers) @ prefill.weights)
    experts_s = (step_s(MICRO_BATCH) - step_s(1)) / MICRO_BATCH  # each micro-batch reads them all again
    depth_s = float(prefill_terms(gpu, attention_flops(shape) / 2, 0) @ prefill.weights)
    cache_s = float(decode_terms(gpu, shape.kv_cache_bytes(1, 16), 0) @ decode.weights)
    costs, unusual = StepCosts(step_s, token_s + experts_s, token_s, depth_s, cache_s), unusual_model(shape)
    engines, wider = [], widening(unusual)
    ends = decode.factors(gpu.name, wider), prefill.factors(gpu.name, wider)
    for answers, prompts, batch in zip(*ends, (1, _WIDER_IN_A_BATCH, 1 / _WIDER_IN_A_BATCH), strict=True):
        own = costs.slowed(answers, prompts)
        engines.append(_engine(own._replace(answer_token=own.answer_token * batch), context, slots))
    reasons = [*unusual, *[estimates.ONE_STREAM] * (slots > 1)]
    notes = (estimates.outside(reasons),) * bool(reasons)
    return Service(engines[0], engines[1], engines[2], "estimated", notes=notes)


def guess_cpu(offer: Offer, shape: Shape, weights_bytes: int, context: ContextLimit, slots: int) -> Service:
    """Where there are no timings to scale: each step reads the weights, and each token multiplies by them."""
    stated = offer.bandwidth_bytes_per_s
    vcpus = offer.vcpus or round((stated or 0) / _VCPU_BYTES_PER_S) or 1
    cores = vcpus**_CORES_SCALE
    bytes_per_s = min(_USABLE_BANDWIDTH * stated, 2 * _VCPU_BYTES_PER_S * vcpus) if stated else 0
    bytes_per_s, flops = bytes_per_s or _VCPU_BYTES_PER_S * cores, _VCPU_FLOPS * cores
    token_s = 2 * shape.parameters_read(1) / flops
    costs = StepCosts(
        lambda tokens: max(
            weights_bytes * shape.parameters_read(tokens) / shape.parameters / bytes_per_s - token_s, 0
        ),
        token_s,
        token_s,
        3 * attention_flops(shape) / flops,
        shape.kv_cache_bytes(1, 16) / bytes_per_s + 3 * attention_flops(shape) / flops,
    )
    engine, note = (
        _engine(costs, context, slots),
        estimates.from_bandwidth(vcpus, stated or bytes_per_s, bool(stated)),
    )
    return Service(
        engine, engine.slowed(_UNTIMED_CPU), engine.slowed(1 / _UNTIMED_CPU), "estimated", notes=(note,)
    )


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
