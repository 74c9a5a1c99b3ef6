"""The commands that would measure an estimated candidate."""

import json
import re
import shlex
from itertools import pairwise
from pathlib import PurePath

from evalkit.run import Manifest
from evalkit.stages.cost.capacity.traffic import Traffic
from evalkit.stages.cost.capacity.vllm import BITS, VllmReplica
from evalkit.stages.cost.decision.candidates import Candidate
from evalkit.stages.cost.pricing.listings import offer_key
from evalkit.study import Machine, Study

_REQUESTS_EACH = 8  # for each client of a benchmark


def measuring_command(study: Study, candidate: Candidate, traffic: Traffic, manifest: Manifest) -> str:
    assert candidate.estimate
    if replica := candidate.estimate.replica:
        return _vllm_commands(study, candidate, replica, traffic)
    return _run_there(study, candidate, manifest)


def _flags(settings: list[str]) -> list[str]:
    return [word for each in settings for word in ("--set", each)]


def _run_there(study: Study, candidate: Candidate, manifest: Manifest) -> str:
    """The command that repeats the run, changed for the offer's hardware.

    Offers that name an endpoint stay, since their token prices are what caps its spending.
    """
    offer, estimate, build = candidate.offer, candidate.estimate, candidate.build
    assert estimate and build
    listed = (entry for entry in (*study.offers, study.machine) if entry.name == offer.name)
    given = next((entry for entry in listed if offer_key(study, entry.name)), offer).dump()
    machine = {key: value for key, value in given.items() if key in Machine.study_keys()}
    endpoints = {variant.name for variant in study.variants if variant.remote}
    device = "cuda" if offer.has_gpu else "cpu"
    there = {
        "machine": json.dumps(machine | ({"gpus_per_replica": estimate.gpus} if estimate.gpus > 1 else {})),
        "offers": json.dumps([entry.dump() for entry in study.offers if entry.variant in endpoints]),
        "device": device,
    }
    if estimate.gpus and build.context.generates and not study.speed_of(build.variant).slots:
        there["speed.slots"] = str(estimate.memory.slots)
    file, *options = shlex.split(manifest.command or "evalkit run STUDY")[2:]
    given_before = (value for option, value in pairwise(options) if option == "--set")  # so without --ray
    earlier = [setting for setting in given_before if re.split("[.=]", setting)[0] not in there]
    if build.variant not in study.variants:
        there["variants"] = json.dumps(
            [{"precision": build.variant.precision, "runtime": build.variant.runtime}]
        )
    elif file not in ("STUDY", manifest.request and manifest.request.study_file):
        # The run's own copy of the study, in which every variant has its device.
        local = (place for place, variant in enumerate(study.variants) if not variant.remote)
        there |= {f"variants.{place}.device": device for place in local}
    settings = [*earlier, *(f"{key}={value}" for key, value in there.items())]
    return shlex.join(["evalkit", "run", file, *_flags(settings)])


def _servable(model: str | None) -> str:
    """A folder on this machine may hold only the config, and is not there on the other."""
    return "MODEL_WITH_ITS_WEIGHTS" if not model or PurePath(model).is_absolute() else model


def _vllm_commands(study: Study, candidate: Candidate, replica: VllmReplica, traffic: Traffic) -> str:
    """A line each: the server, its benchmark from one client to a full batch, and the decision with that."""
    assert candidate.memory
    served, slots, offer = traffic.lengths.served(candidate.context), candidate.memory.slots, candidate.offer
    model, precision = _servable(study.model), replica.precision
    serve = {"--tensor-parallel-size": replica.gpus, "--max-num-seqs": slots}
    serve["--max-model-len"] = min(max(2 * served.longest_tokens, 1024), int(candidate.memory.most_context))
    words = [str(word) for option in serve.items() for word in option]
    words += ["--kv-cache-dtype", "fp8"] * (replica.kv_bits == 8) + ["--dtype", "float16"] * (
        precision == "fp16"
    )
    if precision != candidate.published_precision and BITS[precision] < 16:
        words += ["--quantization", "fp8"] * (precision == "fp8")
        model = model if precision == "fp8" else f"ITS_{precision.upper()}_CHECKPOINT"
    lines = [shlex.join(["vllm", "serve", model, *words])]
    if not candidate.context.generates:
        return f"{lines[0]}\n# Then measure it as an endpoint variant."
    file = f"{re.sub(r'[^A-Za-z0-9]+', '-', offer.name).strip('-') or 'vllm'}.json"
    shared = min(round(traffic.demand.mean_shared), round(served.input_tokens) - 1)
    bench = ["vllm", "bench", "serve", "--model", model, "--dataset-name", "random", "--ignore-eos"]
    bench += ["--random-input-len", f"{served.input_tokens - shared:.0f}"]
    bench += ["--random-prefix-len", str(shared)] * bool(shared)
    bench += ["--random-output-len", f"{served.output_tokens:.0f}"]
    bench += ["--save-result", "--append-result", "--result-filename", file]
    levels = " ".join(map(str, sorted({*(4**power for power in range(5) if 4**power < slots), slots})))
    each = f"--max-concurrency $n --num-prompts $((n * {_REQUESTS_EACH} + 60)) --seed $n"
    lines.append(f"for n in {levels}; do {shlex.join(bench)} {each}; done")
    own = {"vllm_bench": file, "precision": precision, "gpus_per_replica": replica.gpus}
    if (key := offer_key(study, offer.name)) and key != "machine":
        settings = [f"{key}.{name}={value}" for name, value in own.items()]
    else:
        settings = [f"offers={json.dumps([offer.dump() | own | {'name': f'{offer.name}-measured'[-100:]}])}"]
    return "\n".join([*lines, shlex.join(["evalkit", "decide", "RUN", *_flags(settings)])])
