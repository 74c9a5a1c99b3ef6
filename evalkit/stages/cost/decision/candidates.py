"""Each variant on each offer, with all that is known of it whatever the traffic's rate."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from evalkit.core.stats import UNKNOWN, Interval
from evalkit.core.units import show_number
from evalkit.inputs.demand import Demand
from evalkit.inputs.llama_bench import LlamaBench
from evalkit.stages.cost.capacity.builds import MeasuredBuild
from evalkit.stages.cost.capacity.engines import MEASURES, PERCENTILES, ContextLimit, Service, StepEngine
from evalkit.stages.cost.capacity.fitting import fit_llama_bench
from evalkit.stages.cost.capacity.hardware import Mismatch, gpu_of, mismatch
from evalkit.stages.cost.capacity.memory import MemoryFit, fit_memory
from evalkit.stages.cost.capacity.projection import project_cpu, project_gpu
from evalkit.stages.cost.capacity.traffic import Traffic
from evalkit.stages.cost.pricing.listings import Offers, price_note
from evalkit.study import Offer

_UNMEASURED = "Its speed has not been measured."


class Usage(NamedTuple):
    """A hosted endpoint's own token counts on answers of natural length."""

    input_tokens: np.ndarray | None  # None where the workload's are not those of the prompts
    output_tokens: np.ndarray


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    offer: Offer
    build: MeasuredBuild | None  # None for an offer of a model that the study does not have
    measured_here: bool  # whether the build's measurements are of this very offer
    context: ContextLimit
    memory: MemoryFit | None = None
    service: Service | None = field(default=None, repr=False)
    no_service: str = ""  # why not, as a sentence
    replicas_per_machine: int = 1
    usable: float = 1.0  # of the service's capacity: less on a burstable plan or a share of a machine
    cold_start_s: Interval = UNKNOWN
    recovery_s: Interval = UNKNOWN
    timed_ms: dict[tuple[str, int], Interval] = field(default_factory=dict)  # of a hosted endpoint
    usage: Usage | None = field(default=None, repr=False)
    mismatch: Mismatch | None = None  # between the machine that was measured and its listing
    notes: tuple[str, ...] = ()
    command: str | None = None  # that would measure an estimated one

    @property
    def variant(self) -> str | None:
        return self.build.variant.name if self.build else self.offer.variant

    @property
    def evidence(self) -> str | None:
        if self.offer.by_the_token:
            return "measured" if self.usage else "declared"
        return "declared" if self.offer.capacity_rps else self.service.evidence if self.service else None


def _hosted(candidate: Candidate, build: MeasuredBuild, demand: Demand) -> Candidate:
    """No replica can be added to a hosted API, so its latency is the worst that was measured."""
    timed_ms = {}
    for key in ((measure, percent) for measure in MEASURES for percent in PERCENTILES):
        measure = key[0] if build.context.generates else key[0].replace("ttft", "latency")
        figures = [build.figure(name, f"{measure}_p{key[1]}") for name in ("single", "expected", "peak")]
        if known := [figure for figure in figures if np.isfinite(figure.value)]:
            timed_ms[key] = Interval(*map(float, np.max(known, axis=0)))
    usage = None
    if (answers := demand.own_answers) and demand.variant == build.variant.name:
        own_inputs = answers.input_tokens if demand.origins["input_tokens"] == "prompts" else None
        usage = Usage(own_inputs, answers.output_tokens)
    return replace(candidate, service=None, timed_ms=timed_ms, usage=usage)


def _projected(build: MeasuredBuild, offer: Offer, memory: MemoryFit | None) -> Service | str:
    """The variant's speed on hardware that it was not run on, or why there is no estimate."""
    if not (build.shape and build.weights_bytes and memory):
        return "The model's size is unknown, so no speed is projected."
    if memory.most_slots == 0:
        return "It does not fit on one device, so no speed is projected."
    if offer.has_gpu:
        if not (gpu := gpu_of(offer)):
            return f"The speed of {offer.gpu or 'its GPU'} is unknown. Give 'memory_bandwidth' and 'tflops'."
        if build.variant.runtime != "llama.cpp":
            return "Only llama.cpp's speed is projected onto GPUs."
        return project_gpu(gpu, build.shape, build.weights_bytes, build.context, int(memory.most_slots))
    if build.service and isinstance(engine := build.service.likely, StepEngine) and not build.on_gpu:
        sweep = build.speed[build.speed["scenario"] == "thread_sweep"]
        if service := project_cpu(offer, engine, sweep, build.threads, build.weights_bytes, memory.slots):
            return service._replace(longest_tokens=build.service.longest_tokens)
    return "An estimate for another CPU needs the thread sweep of a run on a CPU (speed.sweeps)."


def _benched(bench: LlamaBench, build: MeasuredBuild | None, context: ContextLimit) -> Service | str:
    if build and build.shape and not 0.8 < bench.parameters / build.shape.parameters < 1.25:
        theirs, ours = (show_number(count / 1e6) for count in (bench.parameters, build.shape.parameters))
        return f"llama-bench timed a model of {theirs}M parameters, and this one has {ours}M."
    return fit_llama_bench(bench, context)


def _service(candidate: Candidate, offers: Offers) -> Service | str:
    offer, build = candidate.offer, candidate.build
    if offer.llama_bench:
        return _benched(offers.benches[offer.name], build, candidate.context)
    if build and candidate.measured_here:
        return build.did_not_run if build.error else build.service or _UNMEASURED
    if build and not offer.capacity_rps and (offer.has_gpu or offer.vcpus):
        return _projected(build, offer, candidate.memory)
    return _UNMEASURED


def _usable(candidate: Candidate) -> float:
    """A share of a machine allows all the measured speed only if the threads keep within that share."""
    offer, build = candidate.offer, candidate.build
    share = offer.share or 1.0
    if offer.share and build and candidate.measured_here and not build.on_gpu and all(build.threads):
        share = min(1.0, share * build.cores / max(build.threads))
    return share * (offer.cpu_baseline or 1.0)


def make_candidate(
    offer: Offer, build: MeasuredBuild | None, here: bool, offers: Offers, traffic: Traffic
) -> Candidate:
    """`here` says that the build was measured on this very offer."""
    notes = list(filter(None, [price_note(offer)]))
    ran = bool(build and here and not build.variant.endpoint)
    if build and ran and build.service and (offer.capacity_rps or offer.llama_bench):
        offer = offer.model_copy(update={"capacity_rps": None, "llama_bench": None})
        notes.append(f"It was measured on {offer.name}, so the speed that the offer gives is not used.")
    variant = build.variant.name if build else offer.variant
    name = f"{variant}@{offer.name}" if variant else offer.name
    traffic, context = traffic.of(variant), build.context if build else ContextLimit()
    if build and build.uncut_context and offer.by_the_token:  # a hosted API has no slots to size
        context = build.uncut_context
    candidate = Candidate(name, offer, build, here, context, notes=tuple(notes))
    if build and not offer.by_the_token:
        longest = traffic.lengths.served(context).longest_tokens
        memory = fit_memory(build, offer, traffic.demand.study.speed, longest, here)
        candidate = replace(candidate, memory=memory, mismatch=mismatch(build, offer) if here else None)

    service = _service(candidate, offers)
    engine = None if isinstance(service, str) else service.likely
    if engine and not engine.writes_answers and traffic.lengths.served(context).output_tokens > 1:
        service = "No answer of more than one token was timed. Measure it again with this workload."
    if isinstance(service, str):
        candidate = replace(candidate, no_service=service)
    else:
        candidate = replace(candidate, service=service)
        if not offer.capacity_rps:
            one_gpu_each = service.evidence == "estimated" or (build and ran and build.on_gpu)
            per_machine = offer.gpus if one_gpu_each else 1
            candidate = replace(candidate, replicas_per_machine=per_machine, usable=_usable(candidate))

    cold_start = build.figure("cold_start", "cold_start_s") if build and here else UNKNOWN
    if offer.cold_start_s is not None:  # the machine's own start, which no run can time
        cold_start = Interval(*[offer.cold_start_s] * 3)
    recovery = cold_start
    if build and here and build.drilled:  # also if it did not recover: no cold start makes up for that
        recovery = build.figure("failover", "recovery_s")
    candidate = replace(candidate, cold_start_s=cold_start, recovery_s=recovery)
    hosted = build and build.variant.endpoint and offer.by_the_token
    return _hosted(candidate, build, traffic.demand) if build and hosted else candidate
