"""Which variants fit which offers: alone, at what context and slots, and together."""

from bisect import bisect_right
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from evalkit.inputs.sizes import slot_context
from evalkit.models.shape import Shape
from evalkit.run.manifest import Hardware
from evalkit.runtimes.runtime import runtime_of
from evalkit.stages.cost.capacity.builds import MeasuredBuild
from evalkit.stages.cost.capacity.gpus import find_gpu
from evalkit.study import Offer
from evalkit.study.workload import Speed

HEADROOM = 0.2  # of an offer's memory, kept free where variants share it
MOST_SLOTS = 64


class MemoryFit(NamedTuple):
    needed_bytes: float
    available_bytes: float  # NaN where the offer does not say
    context: int
    slots: int
    most_slots: float  # that fit at `context`, up to MOST_SLOTS
    most_context: float  # that fits with one slot
    evidence: Literal["measured", "estimated"]


class _Share(NamedTuple):
    """What one memory holds of a model."""

    weights: float = 1.0
    kv_cache: float = 1.0


def _available_bytes(offer: Offer, build: MeasuredBuild, on_gpu: bool, measured_here: bool) -> float:
    hardware = (build.hardware if measured_here else None) or Hardware()
    if on_gpu:
        named = find_gpu(offer.gpu or "")
        listed = offer.gpu_memory_bytes or hardware.gpu_memory_bytes or (named and named.memory_gib * 2**30)
        return listed or np.nan
    processes = build.variant.processes if measured_here else 1
    return (offer.ram_bytes or hardware.ram_bytes or np.nan) // processes


def _offloaded(shape: Shape, gpu_layers: int) -> _Share:
    """llama.cpp gives the GPU the output layer first, and then the last layers with their cache."""
    layers = min(gpu_layers - 1, shape.layers) / shape.layers
    output = min(shape.vocabulary * shape.hidden / shape.parameters, 1)
    return _Share(output + (1 - output) * layers, layers)


def fit_memory(
    build: MeasuredBuild,
    offer: Offer,
    speed: Speed,
    longest_tokens: int,
    measured_here: bool,
    gpus: int = 1,
    slots: int | None = None,
) -> MemoryFit | None:
    """Room for the longest request in every slot. None where the model's size is unknown.

    Unless given, the slots are those that were measured, or would be. Elsewhere, unless the study sets them, they
    are as many of those as fit. With `gpu_layers`, it is the GPU's or the host's part, whichever is tighter.
    """
    if build.shape is None or not build.weights_bytes:
        return None
    on_gpu, layers = build.on_gpu if measured_here else offer.has_gpu, build.variant.gpu_layers
    fit = partial(_fit, build, build.shape, offer, speed, longest_tokens, measured_here, gpus, slots)
    # A projection to another GPU is of the whole model, and Metal has one memory for both parts.
    as_it_is = measured_here or offer.capacity_rps or offer.llama_bench
    if not (layers and on_gpu and as_it_is) or (build.settings.device or build.variant.device) == "metal":
        return fit(on_gpu, _Share())
    share = _offloaded(build.shape, layers)
    card, rest = fit(True, share), fit(False, _Share(1 - share.weights, 1 - share.kv_cache))
    fullness = [each.needed_bytes / each.available_bytes for each in (card, rest)]
    tighter = rest if fullness[1] > np.nan_to_num(fullness[0], nan=1) else card
    known = [each for each in (card, rest) if np.isfinite(each.available_bytes)]
    return tighter._replace(
        most_slots=min((each.most_slots for each in known), default=np.nan),
        most_context=min((each.most_context for each in known), default=np.nan),
    )


def _fit(
    build: MeasuredBuild,
    shape: Shape,
    offer: Offer,
    speed: Speed,
    longest_tokens: int,
    measured_here: bool,
    gpus: int,
    wanted_slots: int | None,
    on_gpu: bool,
    share: _Share,
) -> MemoryFit:
    variant, settings = build.variant, build.settings
    available = _available_bytes(offer, build, on_gpu, measured_here) * (gpus if on_gpu else 1)

    def estimate(context: int, slots: int, prompt_cache: bool = variant.prompt_cache) -> int:
        weights, kv_cache, workspace, _ = runtime_of(variant).memory(
            shape.served(prompt_cache),
            precision=variant.precision or "f16",
            context=context,
            slots=slots,
            kv_cache=variant.kv_cache,
            weights_bytes=build.size_bytes,
        )
        return round(share.weights * weights + share.kv_cache * kv_cache + gpus * workspace)

    slots = settings.slots or speed.slots or shape.kind.slots
    planned = build.context.tokens if speed.context else slot_context([longest_tokens], build.context.tokens)
    timed_context = settings.memory_context or settings.context or (planned if build.context.generates else 1)
    peak = np.nan
    whole = on_gpu == build.on_gpu and (variant.gpu_layers or np.inf) > shape.layers
    if settings.task and (whole if share == _Share() else build.on_gpu):  # the peak was of the same layers
        peak = build.figure("bulk", "peak_gpu_memory_bytes" if on_gpu else "peak_memory_bytes").value
    correction = np.nan_to_num(peak - estimate(timed_context, slots, settings.prompt_cache))

    def needed(context: int, slots: int) -> float:
        return max(estimate(context, slots) + correction, round(share.weights * (build.weights_bytes or 0)))

    context = max(longest_tokens, timed_context)
    most_slots = most_context = np.nan
    if np.isfinite(available):
        most_slots = bisect_right(
            range(1, MOST_SLOTS + 1), available, key=lambda count: needed(context, count)
        )
        contexts = range(1, min(shape.context, build.context.tokens) + 1)
        most_context = bisect_right(contexts, available, key=lambda tokens: needed(tokens, 1))
        if not (measured_here or speed.slots):
            slots = max(1, min(slots, most_slots))
    slots = wanted_slots or slots
    measured = measured_here and np.isfinite(peak) and context == timed_context
    return MemoryFit(
        needed(context, slots),
        available,
        context,
        slots,
        most_slots,
        most_context,
        "measured" if measured else "estimated",
    )


def fitting_together(fits: dict[str, MemoryFit]) -> list[str]:
    """The most variants that one machine holds at once with headroom: the smallest first."""
    together, used = [], 0.0
    for name, fit in sorted(fits.items(), key=lambda entry: entry[1].needed_bytes):
        used += fit.needed_bytes
        if used <= fit.available_bytes * (1 - HEADROOM):
            together.append(name)
    return together
