"""One way to put a model on hardware that was not run on: its memory, its batch and its speed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evalkit.core.findings import NOTHING, Finding
from evalkit.models.shape import Shape
from evalkit.runtimes.runtime import runtime_of
from evalkit.stages.cost.capacity import vllm
from evalkit.stages.cost.capacity.builds import MeasuredBuild
from evalkit.stages.cost.capacity.engines import ContextLimit, Service, StepEngine
from evalkit.stages.cost.capacity.gpus import gpu_of
from evalkit.stages.cost.capacity.memory import MOST_SLOTS, MemoryFit, fit_memory
from evalkit.stages.cost.capacity.projection import guess_cpu, project_cpu, project_gpu
from evalkit.stages.cost.capacity.traffic import Traffic
from evalkit.stages.cost.wording import estimates as say
from evalkit.stages.cost.wording import gates
from evalkit.study import Offer
from evalkit.study.variants import MOST_GPUS

_FILLED = 0.9  # of the slots that fit
_MOST_SEQUENCES = 256  # llama.cpp's own limit


class Estimate(NamedTuple):
    gpus: int  # for a replica; 0 on a CPU
    memory: MemoryFit
    service: Service | Finding  # or why it has none
    widest: Service | None = None  # with all the slots that fit
    slot_bytes: float = 0.0
    replica: vllm.VllmReplica | None = None
    way_to_fit: Finding = NOTHING

    @property
    def description(self) -> Finding:
        if self.replica:
            return say.under_vllm(self.replica.precision, self.gpus, self.memory.slots, self.replica.kv_bits)
        return say.under_llama_cpp(self.gpus, self.memory.slots) if self.gpus else NOTHING


def _splits(offer: Offer, open_too: bool = False) -> list[int]:
    counts = range(1, min(offer.gpus, MOST_GPUS) + 1)
    every = [count for count in counts if offer.gpus % count == 0 or count.bit_count() == 1]
    return every if open_too or not offer.gpus_per_replica else [offer.gpus_per_replica]


def _fitting(options: list[Estimate]) -> list[Estimate]:
    """Where none fits, the one with the most memory."""
    return [each for each in options if isinstance(each.service, Service)] or options[-1:]


def vllm_precision(offer: Offer, published: str) -> str:
    """`published` is that of a checkpoint which is quantized already."""
    gpu = gpu_of(offer)
    return offer.precision or published or ("fp16" if gpu and gpu.capability < 8 else "bf16")


def under_vllm(
    offer: Offer, shape: Shape, context: ContextLimit, traffic: Traffic
) -> list[Estimate] | Finding:
    """One for each split that could serve. The offer has its `precision`."""
    if not (gpu := gpu_of(offer)):
        return gates.gpu_unknown(offer.gpu)
    whole = vllm.VllmReplica(shape, str(offer.precision), gpu, 1)
    if not whole.runs:
        return say.gpu_too_old(whole.precision, gpu.name)
    if not (splits := [count for count in _splits(offer) if shape.heads % count == 0]):
        return say.heads_not_divided(shape.heads, offer.gpus_per_replica or 1)

    def estimate(**changes: object) -> Estimate:
        return _vllm_estimate(replace(whole, **changes), context, traffic)  # type: ignore[arg-type]

    def ways_to_fit(gpus: int) -> Iterator[Finding]:
        for count in (each for each in _splits(offer, open_too=True) if shape.heads % each == 0):
            if estimate(gpus=count).widest:
                yield say.would_fit_on(count)
        for precision in (each for each in ("fp8", "int4") if replace(whole, precision=each).runs):
            if estimate(gpus=gpus, precision=precision).widest:
                yield say.would_fit_at(precision)

    options = _fitting([estimate(gpus=count) for count in splits])
    if options[0].widest:
        return options
    return [options[0]._replace(way_to_fit=next(ways_to_fit(splits[-1]), NOTHING))]


def _vllm_estimate(replica: vllm.VllmReplica, context: ContextLimit, traffic: Traffic) -> Estimate:
    """Its cache is paged, so a request holds only its own length, for as long as its answer takes."""
    speed, longest = traffic.demand.study.speed, max(traffic.lengths.served(context).longest_tokens, 1)
    inputs, outputs = traffic.lengths.sample(context)
    tokens = round(np.average(inputs + outputs, None, outputs + 1)) if len(inputs) else 1
    fixed, room, slot_bytes = replica.fixed_bytes, replica.room_bytes, replica.cache_bytes(tokens)
    least = fixed + replica.cache_bytes(longest)
    if least > room:
        memory = MemoryFit(least, room, longest, 1, 0, 0, "estimated")
        return Estimate(replica.gpus, memory, gates.FITS_NO_DEVICE, replica=replica)
    most = int(min((room - fixed) // max(slot_bytes, 1), vllm.TABULATED_SLOTS))
    slots = min(speed.slots or vllm.MOST_SLOTS, most)
    most_context = min((room - fixed) * longest // max(replica.cache_bytes(longest), 1), context.tokens)
    memory = MemoryFit(
        max(fixed + slots * slot_bytes, least), room, tokens, slots, most, most_context, "estimated"
    )
    step_tokens = speed.step_tokens if "step_tokens" in speed.model_fields_set else None
    service, widest = (replica.service(context, count, tokens, step_tokens) for count in (slots, most))
    cached = service.with_prompt_cache() if traffic.demand.mean_shared else service  # vLLM's default
    return Estimate(replica.gpus, memory, cached, widest, slot_bytes, replica)


def of_a_variant(build: MeasuredBuild, offer: Offer, traffic: Traffic) -> list[Estimate] | Finding:
    if not (build.shape and build.weights_bytes):
        return gates.SIZE_UNKNOWN
    if not offer.has_gpu:
        return [_variant_estimate(build, offer, traffic, 0)]
    options = _fitting([_variant_estimate(build, offer, traffic, count) for count in _splits(offer)])
    if options[0].memory.most_slots == 0:
        more = (_variant_estimate(build, offer, traffic, count) for count in _splits(offer, open_too=True))
        fits = (say.would_fit_on(each.gpus) for each in more if each.memory.most_slots)
        return [options[0]._replace(way_to_fit=next(fits, NOTHING))]
    return options[:2]  # a wider split adds only memory


def _variant_estimate(build: MeasuredBuild, offer: Offer, traffic: Traffic, gpus: int) -> Estimate:
    shape, size, context = build.shape, build.weights_bytes, build.context
    assert shape and size
    speed, longest = (
        traffic.demand.study.speed_of(build.variant),
        traffic.lengths.served(context).longest_tokens,
    )

    def fit(slots: int | None = None) -> MemoryFit:
        found = fit_memory(build, offer, speed, longest, False, max(gpus, 1), slots)
        assert found
        return found

    memory, runtime = fit(), runtime_of(build.variant)
    slot_bytes = (fit(MOST_SLOTS).needed_bytes - fit(1).needed_bytes) / (MOST_SLOTS - 1)
    nothing = Estimate(gpus, memory, gates.NOT_PROJECTED)
    if memory.most_slots == 0:
        return nothing._replace(service=gates.FITS_NO_DEVICE)
    if not gpus and (scaled := _scaled_to(offer, build, memory.slots)):
        return nothing._replace(service=scaled, widest=scaled, slot_bytes=slot_bytes)
    if not runtime.projects_to_gpus:
        return nothing if gpus else nothing._replace(service=gates.NO_THREAD_SWEEP)
    if gpus and not gpu_of(offer):
        return nothing._replace(service=gates.gpu_unknown(offer.gpu))

    def service(slots: int) -> Service:
        if gpus and (gpu := gpu_of(offer)):
            return project_gpu(gpu, shape, size, context, slots, gpus)
        return guess_cpu(offer, shape, size, context, slots)

    if gpus and context.generates:
        most = int(memory.most_slots)
        memory = fit(speed.slots or (most if most == MOST_SLOTS else max(int(_FILLED * most), 1)))
    more = np.nan_to_num((memory.available_bytes - memory.needed_bytes) // max(slot_bytes, 1))
    widest = service(int(np.clip(memory.slots + more, 1, _MOST_SEQUENCES)))
    return Estimate(gpus, memory, service(memory.slots), widest, slot_bytes)


def _scaled_to(offer: Offer, build: MeasuredBuild, slots: int) -> Service | None:
    """From its timings on another CPU."""
    if not (build.service and isinstance(engine := build.service.likely, StepEngine)) or build.on_gpu:
        return None
    service = project_cpu(offer, engine, build.thread_sweep, build.threads, build.weights_bytes or 0, slots)
    return service and service._replace(longest_tokens=build.service.longest_tokens)
