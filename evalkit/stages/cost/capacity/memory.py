"""Which variants fit which offers: alone, at what context and slots, and together."""

from bisect import bisect_right
from typing import Literal, NamedTuple

import numpy as np

from evalkit.inputs.sizes import slot_context
from evalkit.run.manifest import Hardware
from evalkit.runtimes.runtime import runtime_of
from evalkit.stages.cost.capacity.builds import MeasuredBuild
from evalkit.stages.cost.capacity.hardware import find_gpu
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


def _available_bytes(offer: Offer, build: MeasuredBuild, on_gpu: bool, measured_here: bool) -> float:
    hardware = (build.hardware if measured_here else None) or Hardware()
    if on_gpu:
        named = find_gpu(offer.gpu or "")
        listed = offer.gpu_memory_bytes or hardware.gpu_memory_bytes or (named and named.memory_gib * 2**30)
        return listed or np.nan
    return offer.ram_bytes or hardware.ram_bytes or np.nan


def fit_memory(
    build: MeasuredBuild, offer: Offer, speed: Speed, longest_tokens: int, measured_here: bool
) -> MemoryFit | None:
    """Room for the longest request in every slot. None where the model's size is unknown.

    The slots are those that were measured, or would be. Elsewhere, unless the study sets them, they are as
    many of those as fit.
    """
    shape, variant, settings = build.shape, build.variant, build.settings
    if shape is None or not build.weights_bytes:
        return None
    on_gpu = build.on_gpu if measured_here else offer.has_gpu
    available = _available_bytes(offer, build, on_gpu, measured_here)

    def estimate(context: int, slots: int) -> int:
        return (
            runtime_of(variant)
            .memory(
                shape,
                precision=variant.precision or "f16",
                context=context,
                slots=slots,
                kv_cache=variant.kv_cache,
                weights_bytes=build.size_bytes,
            )
            .total_bytes
        )

    slots = settings.slots or speed.slots or shape.kind.slots
    planned = build.context.tokens if speed.context else slot_context([longest_tokens], build.context.tokens)
    timed_context = settings.memory_context or settings.context or (planned if build.context.generates else 1)
    peak = np.nan
    if settings.task and on_gpu == build.on_gpu:
        peak = build.figure("bulk", "peak_gpu_memory_bytes" if on_gpu else "peak_memory_bytes").value
    correction = np.nan_to_num(peak - estimate(timed_context, slots))

    def needed(context: int, slots: int) -> float:
        return max(estimate(context, slots) + correction, build.weights_bytes or 0)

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
