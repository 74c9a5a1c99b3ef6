"""What an estimate rests on, and where it lies outside the published results."""

from evalkit.core.findings import Finding, wording
from evalkit.core.units import show_bytes, show_number


def _at_once(slots: int) -> str:
    return f"up to {slots} requests at once" if slots > 1 else "one request at a time"


@wording
def under_vllm(precision: str, gpus: int, slots: int, kv_bits: int) -> str:
    where = f"{gpus} GPUs in tensor parallel" if gpus > 1 else "one GPU"
    cache = " and an fp8 KV cache" if kv_bits == 8 else ""
    return f"A replica is vLLM at {precision} on {where}, with {_at_once(slots)}{cache}."


@wording
def under_llama_cpp(gpus: int, slots: int) -> str:
    where = f"{gpus} GPUs, split by layers, which adds memory and no speed" if gpus > 1 else "one GPU"
    return f"A replica is llama.cpp with {_at_once(slots)} on {where}."


@wording
def from_bandwidth(vcpus: float, bytes_per_s: float, stated: bool) -> str:
    source = "its" if stated else "an assumed"
    return (
        f"Its speed is a rough one, from {vcpus:g} vCPUs and {source} memory bandwidth of "
        f"{show_bytes(bytes_per_s)} a second. No published results calibrate it."
    )


@wording
def outside(reasons: list[Finding]) -> str:
    return f"Its range is wider, since it lies outside the published results: {'; '.join(reasons)}."


ONE_STREAM = Finding("one_stream", "those of llama.cpp serve one request at a time")
AN_ENCODER = Finding("an_encoder", "they have no encoder")
EXPERTS = Finding("experts", "they have next to no mixtures of experts")
RECURRENT = Finding("recurrent", "they have no recurrent layers")


@wording
def other_size(parameters: float) -> str:
    return f"they are for 7B to 72B parameters, and this model has {show_number(parameters / 1e9, 2)}B"


@wording
def other_gpu(gpu: str) -> str:
    return f"none is of {gpu}"


@wording
def widened(precision: str) -> str:
    return f"none computes {precision} weights in 16 bits, as this GPU would"


@wording
def no_nvlink(gpu: str) -> str:
    other = " (for the card with it, write gpu: H100 SXM)" if gpu == "H100" else ""
    return f"none splits a model over GPUs without NVLink{other}"


@wording
def other_length(tokens: int) -> str:
    return f"none has requests of {tokens:,} tokens"


@wording
def gpu_too_old(precision: str, gpu: str) -> str:
    return f"vLLM does not run {precision} on {gpu}. Give the offer precision: fp16."


@wording
def heads_not_divided(heads: int, gpus: int) -> str:
    return (
        f"vLLM cannot divide the model's {heads} attention heads among {gpus} GPUs. Change gpus_per_replica."
    )


@wording
def would_fit_at(precision: str) -> str:
    return f"It would fit with precision: {precision}."


@wording
def would_fit_on(gpus: int) -> str:
    return f"It would fit with gpus_per_replica: {gpus}."


@wording
def likely_cheapest(candidate: str, cost: Finding) -> str:
    return f"{candidate} is likely cheapest, at {cost}. It has not been measured, so nothing is recommended."


@wording
def timed_by_vllm_bench(model: str, results: int, most: float) -> str:
    return (
        f"Timed by vllm bench serve on {model or 'a model that it does not name'}, in {results} "
        f"result{'s' * (results > 1)}. More than {most:.0f} at once are taken to add nothing."
    )


NO_LONE_RESULT = Finding(
    "no_lone_result", "To show its latency at a light load, add a result with --max-concurrency 1."
)


@wording
def benched_another_name(benched: str, model: str) -> str:
    return f"vllm bench serve timed {benched}, and the study's model is {model}."


@wording
def benched_another_size(benched: str, parameters: float) -> str:
    billions = show_number(parameters / 1e9, 2)
    return f"vllm bench serve timed {benched}, and the study's model has {billions}B parameters."


@wording
def benched_elsewhere(weights_bytes: float, room_bytes: float) -> str:
    return (
        f"Its vllm_bench cannot be of this model on this machine: the weights take {show_bytes(weights_bytes)}, "
        f"and vLLM has {show_bytes(room_bytes)} there. Check its precision and gpus."
    )


BENCH_LIGHTER_LOADS = Finding(
    "bench_lighter_loads", "Give vllm_bench only the results up to the concurrency that you would run."
)
