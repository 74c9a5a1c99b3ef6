"""Which variants go with which offers, and all that is known of each pair whatever the traffic's rate."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath

import numpy as np

from evalkit.core.findings import NOTHING, Finding
from evalkit.core.stats import UNKNOWN, Interval
from evalkit.inputs.demand import Demand
from evalkit.inputs.llama_bench import LlamaBench
from evalkit.inputs.vllm_bench import BenchResult
from evalkit.models.shape import Shape
from evalkit.stages.cost.capacity.benched import fit_vllm_bench
from evalkit.stages.cost.capacity.builds import DEFAULT_PRECISION, MeasuredBuild, on_llama_cpp
from evalkit.stages.cost.capacity.engines import MEASURES, PERCENTILES, ContextLimit, Service
from evalkit.stages.cost.capacity.estimates import Estimate, of_a_variant, under_vllm, vllm_precision
from evalkit.stages.cost.capacity.fitting import fit_llama_bench
from evalkit.stages.cost.capacity.gpus import gpu_of
from evalkit.stages.cost.capacity.hardware import Mismatch, mismatch
from evalkit.stages.cost.capacity.memory import MemoryFit, fit_memory
from evalkit.stages.cost.capacity.served import Served
from evalkit.stages.cost.capacity.traffic import Traffic
from evalkit.stages.cost.capacity.vllm import VllmReplica
from evalkit.stages.cost.decision.modes import wrong_mode
from evalkit.stages.cost.pricing import BilledTokens, Pricing, pricing_of
from evalkit.stages.cost.pricing.listings import Offers, price_note
from evalkit.stages.cost.wording import estimates
from evalkit.stages.cost.wording import gates as say
from evalkit.stages.cost.wording.caveats import declared_speed_unused
from evalkit.study import Offer, Study
from evalkit.study.offers import LLAMA_CPP, VLLM, VLLM_PRECISIONS


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    offer: Offer
    build: MeasuredBuild | None  # None for an offer of a model that the study does not have
    measured_here: bool  # whether the build's measurements are of this very offer
    context: ContextLimit
    memory: MemoryFit | None = None
    service: Service | None = field(default=None, repr=False)
    no_service: Finding = NOTHING  # why not
    replicas_per_machine: int = 1
    usable: float = 1.0  # of the service's capacity: less on a burstable plan or a share of a machine
    cold_start_s: Interval = UNKNOWN
    recovery_s: Interval = UNKNOWN
    timed_ms: dict[tuple[str, int], Interval] = field(default_factory=dict)  # of a hosted endpoint
    usage: BilledTokens | None = field(default=None, repr=False)
    mismatch: Mismatch | None = None  # between the machine that was measured and its listing
    notes: tuple[Finding, ...] = ()
    wrong_mode: Finding = NOTHING  # why a hosted API cannot do this kind of work
    command: str = ""  # that would measure an estimated one
    estimate: Estimate | None = field(default=None, repr=False)
    published_precision: str = ""  # of the study's model, where that is quantized already

    @property
    def gpus_per_replica(self) -> int:
        if self.estimate:
            return max(self.estimate.gpus, 1)
        if self.build and self.measured_here and not self.build.variant.remote:
            return self.build.variant.gpus_per_replica
        return self.offer.gpus_per_replica or (self.offer.gpus if self.offer.vllm_bench else 1)

    @property
    def variant(self) -> str | None:
        return self.build.variant.name if self.build else self.offer.variant

    @property
    def served(self) -> tuple[Served, ...]:
        """The times that its variant was served for real on this very offer."""
        return self.build.served if self.build and self.measured_here else ()

    @cached_property
    def pricing(self) -> Pricing:
        return pricing_of(self.offer, self.cold_start_s.value, self.context, self.usage)

    @property
    def hosted(self) -> bool:
        return self.pricing.hosted

    @property
    def evidence(self) -> str | None:
        if self.hosted:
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
        usage = BilledTokens(own_inputs, answers.output_tokens)
    return replace(candidate, service=None, timed_ms=timed_ms, usage=usage)


def _benched(bench: LlamaBench, build: MeasuredBuild | None, context: ContextLimit) -> Service | Finding:
    if build and build.shape and not 0.8 < bench.parameters / build.shape.parameters < 1.25:
        return say.benched_another_model(bench.parameters, build.shape.parameters)
    return fit_llama_bench(bench, context)


def _cannot_be_its_own(offer: Offer, benched: str, shape: Shape) -> Finding:
    """Where the size in the benchmark's model name, or the offer's memory, rules out that it is of this model."""
    sizes = [float(each) * 1e9 for each in re.findall(r"(?i)(?<![a-z\d.])(\d+(?:\.\d+)?)b(?![a-z])", benched)]
    if sizes and not any(0.75 < size / shape.parameters < 1.33 for size in sizes):
        return estimates.benched_another_size(benched, shape.parameters)
    if gpu := gpu_of(offer):
        replica = VllmReplica(shape, offer.precision or "int4", gpu, offer.gpus_per_replica or offer.gpus)
        if replica.weights_bytes > replica.room_bytes:
            return estimates.benched_elsewhere(replica.weights_bytes, replica.room_bytes)
    return NOTHING


def _vllm_benched(
    candidate: Candidate, results: list[BenchResult], study: Study, shape: Shape | None
) -> Service | Finding:
    failed, done = sum(each.failed for each in results), sum(each.completed for each in results)
    if failed > study.slo.error_rate * (failed + done):
        return say.failed_in_bench(failed, failed + done)
    theirs, ours = (PurePosixPath(name or "").name for name in (results[0].model_id, study.model))
    if shape and (why := _cannot_be_its_own(candidate.offer, theirs, shape)):
        return why
    service = fit_vllm_bench(results, candidate.context)
    if theirs and ours and ours.lower() not in theirs.lower():
        return service._replace(notes=(estimates.benched_another_name(theirs, ours), *service.notes))
    return service


def _service(
    candidate: Candidate, offers: Offers, study: Study, model: MeasuredBuild | None
) -> Service | Finding:
    """Where it is not estimated."""
    offer, build = candidate.offer, candidate.build
    if offer.llama_bench:
        return _benched(offers.benches[offer.name], build, candidate.context)
    if build and candidate.measured_here:
        return say.did_not_run(build.error) if build.error else build.service or say.SPEED_UNMEASURED
    if offer.vllm_bench:
        return _vllm_benched(
            candidate, offers.vllm_benches[offer.name], study, model.shape if model else None
        )
    return say.SPEED_UNMEASURED


def _estimates(
    candidate: Candidate, model: MeasuredBuild | None, traffic: Traffic
) -> list[Estimate] | Finding | None:
    """None where its speed is known in another way, or its hardware is not."""
    offer, build = candidate.offer, candidate.build
    described = offer.has_gpu or offer.vcpus or offer.bandwidth_bytes_per_s
    if candidate.measured_here or offer.has_a_speed or not described:
        return None
    if build:
        return of_a_variant(build, offer, traffic)
    if offer.served_by != VLLM:
        return None
    return (
        under_vllm(offer, model.shape, candidate.context, traffic)
        if model and model.shape
        else say.SIZE_UNKNOWN
    )


def _usable(candidate: Candidate) -> float:
    """A share of a machine allows all the measured speed only if the threads keep within that share."""
    offer, build = candidate.offer, candidate.build
    share = offer.share or 1.0
    if offer.share and build and candidate.measured_here and not build.on_gpu and all(build.threads):
        share = min(1.0, share * build.cores / max(build.threads) / build.variant.processes)
    return share * (offer.cpu_baseline or 1.0)


def _options(
    offer: Offer,
    build: MeasuredBuild | None,
    here: bool,
    model: MeasuredBuild | None,
    offers: Offers,
    traffic: Traffic,
) -> list[Candidate]:
    """One, or one for each split that could serve. `here` says that the build was measured on this very offer."""
    notes, study = list(filter(None, [price_note(offer)])), traffic.demand.study
    if build and here and not build.variant.remote and build.service and offer.has_a_speed:
        offer = offer.model_copy(update={"capacity_rps": None, "llama_bench": None, "vllm_bench": None})
        notes.append(declared_speed_unused(offer.name))
    variant = build.variant.name if build else offer.variant
    label = variant or offer.precision
    traffic, context = traffic.of(variant), build.context if build else ContextLimit()
    hosted = pricing_of(offer).hosted
    if build and build.uncut_context and hosted:  # a hosted API has no slots to size
        context = build.uncut_context
    elif not build and model and offer.served_by == VLLM:  # nor has a paged cache
        context = model.uncut_context or model.context
    context = context._replace(
        input_tokens=offer.max_input_tokens or context.input_tokens,
        output_tokens=offer.max_output_tokens or context.output_tokens,
    )
    name = f"{label}@{offer.name}" if label else offer.name
    published = model.published_precision if model else ""
    candidate = Candidate(
        name, offer, build, here, context, notes=tuple(notes), published_precision=published
    )
    if build and not hosted:
        longest = traffic.lengths.served(context).longest_tokens
        memory = fit_memory(
            build, offer, study.speed_of(build.variant), longest, here, candidate.gpus_per_replica
        )
        candidate = replace(candidate, memory=memory, mismatch=mismatch(build, offer) if here else None)
    if isinstance(found := _estimates(candidate, model, traffic), list):
        return [
            _with_speed(replace(candidate, memory=each.memory, estimate=each), each.service, traffic)
            for each in found
        ]
    return [_with_speed(candidate, found or _service(candidate, offers, study, model), traffic)]


def _replicas_per_machine(candidate: Candidate) -> int:
    offer, build = candidate.offer, candidate.build
    ran = build and candidate.measured_here and not build.variant.remote
    if candidate.estimate or offer.vllm_bench or (build and ran and build.on_gpu) or offer.gpus_per_replica:
        return max(offer.gpus // candidate.gpus_per_replica, 1)
    return build.variant.processes if build and ran else 1


def _with_speed(candidate: Candidate, service: Service | Finding, traffic: Traffic) -> Candidate:
    offer, build, here = candidate.offer, candidate.build, candidate.measured_here
    engine = None if isinstance(service, Finding) else service.likely
    if engine and not engine.writes_answers and traffic.lengths.served(candidate.context).output_tokens > 1:
        service = say.NO_ANSWERS_TIMED
    if isinstance(service, Finding):
        candidate = replace(candidate, no_service=service)
    else:
        cached = build and build.variant.prompt_cache  # also where its speed is projected
        candidate = replace(candidate, service=service.with_prompt_cache() if cached else service)
        if not offer.capacity_rps:
            per_machine, usable = _replicas_per_machine(candidate), _usable(candidate)
            candidate = replace(candidate, replicas_per_machine=per_machine, usable=usable)

    cold_start = build.figure("cold_start", "cold_start_s") if build and here else UNKNOWN
    if offer.cold_start_s is not None:  # the machine's own start, which no run can time
        cold_start = Interval(*[offer.cold_start_s] * 3)
    recovery = cold_start
    if build and here and build.drilled:  # also if it did not recover: no cold start makes up for that
        recovery = build.figure("failover", "recovery_s")
    candidate = replace(candidate, cold_start_s=cold_start, recovery_s=recovery)
    if build and build.variant.remote and candidate.hosted:
        return _hosted(candidate, build, traffic.demand)
    return candidate


def _machines(offers: Offers, builds: list[MeasuredBuild]) -> dict[str, Offer]:
    """The offer of each machine that was run on. A merged run lists all but the first among its offers."""
    names = list(dict.fromkeys(build.machine for build in builds if build.machine))
    listed = {offer.name: offer for offer in (offers.machine, *offers.others)}
    if offers.machine.name not in names:  # renamed since it was measured
        listed |= dict.fromkeys([name for name in names if name not in listed][:1], offers.machine)
    return {name: listed.get(name) or Offer(name=name) for name in names}


def _served_on(
    study: Study, offer: Offer, local: list[MeasuredBuild], model: MeasuredBuild
) -> list[tuple[Offer, MeasuredBuild | None]]:
    """What a machine that was not run on would serve. Where the study lists no variant, a GPU runs vLLM."""
    if offer.served_by == VLLM or (
        offer.has_gpu and not (study.variants or offer.served_by or model.size_bytes)
    ):
        known = model.published_precision if model.published_precision in VLLM_PRECISIONS else ""
        return [(offer.model_copy(update={"engine": VLLM, "precision": vllm_precision(offer, known)}), None)]
    if offer.served_by:
        local = [each for each in local if each.variant.runtime == LLAMA_CPP]
        local = [each for each in local if offer.precision in (None, each.variant.precision)]
    variant = on_llama_cpp(offer.precision or DEFAULT_PRECISION, study.model)
    own = MeasuredBuild(variant, "", model.context, model.shape, uncut_context=model.uncut_context)
    return [(offer, build) for build in local or [own]]


def pair_up(
    study: Study, offers: Offers, builds: list[MeasuredBuild], traffic: Traffic
) -> list[list[Candidate]]:
    """Each measured machine with the variants that ran on it, the other offers, then unpriced endpoints.

    A pair has several candidates where its offer leaves it open how many GPUs a replica has.
    """
    machines = _machines(offers, builds)
    pairs: list[tuple[Offer, MeasuredBuild | None, bool]] = []
    offered = {offer.variant for offer in offers.others}  # a launched server may only be a proxy for one
    for build in (each for each in builds if each.machine):
        offer, name = machines[build.machine], build.variant.name
        ran_on_it = not build.variant.remote or (build.launched and name not in offered)
        if offer.variant == name or (ran_on_it and not offer.variant):
            pairs.append((offer, build, True))

    # Of a variant's builds, the one that stands for it elsewhere: timed if any was, and on a CPU if any was.
    sources = {
        name: min(
            (build for build in builds if build.variant.name == name),
            key=lambda build: (
                not build.service,
                build.on_gpu,
                machines.get(build.machine) is not offers.machine,
            ),
        )
        for name in dict.fromkeys(build.variant.name for build in builds)
    }
    local = [build for build in sources.values() if not build.variant.remote]
    model = min(local, key=lambda each: (not each.shape, each.variant.model != study.model), default=None)
    unrun = [offers.machine] if model and not machines and _is_hardware(offers.machine) else []
    for offer in (offer for offer in (*unrun, *offers.others) if offer.name not in machines):
        if offer.variant in sources:
            source = sources[offer.variant]
            pairs.append((offer, source, source.variant.remote))
        elif model and _is_hardware(offer):
            pairs += [(own, build, False) for own, build in _served_on(study, offer, local, model)]
        else:
            pairs.append((offer, None, False))

    found = []
    for offer, own, here in pairs:
        mode = wrong_mode(offer, [own] if own else builds, offers.others, traffic.demand)
        found.append(
            [replace(each, wrong_mode=mode) for each in _options(offer, own, here, model, offers, traffic)]
        )
    priced = {build for _, build, _ in pairs}
    for build in builds:
        if build.variant.remote and build.machine and build not in priced:
            (unpriced,) = _options(Offer(name=build.machine), build, True, model, offers, traffic)
            if machines[build.machine] is offers.machine:
                unpriced = replace(unpriced, name=build.variant.name, offer=Offer(name=build.variant.name))
            found.append([unpriced])
    return found


def _is_hardware(offer: Offer) -> bool:
    """Whether it describes a machine that any variant could be put on."""
    sized = offer.has_gpu or offer.vcpus or offer.ram_bytes or offer.bandwidth_bytes_per_s
    return bool(sized) and not (offer.capacity_rps or offer.vllm_bench or pricing_of(offer).hosted)
