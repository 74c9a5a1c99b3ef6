"""Loading a checkpoint at a precision, on a device."""

import contextlib
import ctypes
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from evalkit.core.errors import StageError
from evalkit.runtimes.build import Build

_CLASSES = {
    "generate": "AutoModelForCausalLM",
    "embed": "AutoModel",
    "classify": "AutoModelForSequenceClassification",
}
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load_model(build: Build, threads: int) -> Any:
    device = {"cpu": "cpu", "cuda": "cuda:0", "metal": "mps"}[build.device]
    if not {"cpu": True, "cuda": torch.cuda.is_available(), "metal": torch.backends.mps.is_available()}[
        build.device
    ]:
        raise StageError(
            f"device: {build.device} was asked for, but torch {torch.__version__} finds none. "
            "Install a build of torch for it, or use device: cpu."
        )
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    dtype = _DTYPES.get(build.precision) or _fastest_dtype(build.device)
    with _returning_memory() if build.precision not in _DTYPES else contextlib.nullcontext():
        model, report = getattr(transformers, _CLASSES[build.task]).from_pretrained(
            build.path,
            dtype=dtype,
            device_map={"": device},
            trust_remote_code=build.trust_remote_code,
            output_loading_info=True,
            **_quantization(build.precision, dtype),
        )
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise StageError(
            f"The checkpoint lacks {len(missing)} weights, such as {missing[0]}; they would be random."
        )
    if build.device != "cpu":
        torch.accelerator.synchronize()  # or the end of loading would be timed as part of the first request
    return model.eval()


def _fastest_dtype(device: str) -> Any:
    """For what lies between quantized layers. Cards before Ampere, such as the T4, only emulate bf16."""
    if device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.float32 if device == "cpu" else torch.bfloat16


@contextlib.contextmanager
def _returning_memory() -> Iterator[None]:
    """Quantizing frees a full-precision copy of each layer, which glibc's heap would keep for good."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
    trim_threshold, mmap_threshold = -1, -3
    mallopt(mmap_threshold, 2**18)
    try:
        yield
    finally:  # the values that it would have grown to by itself
        mallopt(mmap_threshold, 2**25)
        mallopt(trim_threshold, 2**26)


def _quantization(precision: str, dtype: Any) -> dict[str, Any]:
    if precision == "int8":
        from torchao.quantization import Int8WeightOnlyConfig

        return {"quantization_config": transformers.TorchAoConfig(Int8WeightOnlyConfig())}
    if precision == "nf4":
        settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
        return {"quantization_config": transformers.BitsAndBytesConfig(**settings)}
    return {}


def facts(model: Any) -> dict[str, Any]:
    devices = {parameter.device.type for parameter in model.parameters()}
    placement = "CPU" if devices == {"cpu"} else "CPU and GPU" if "cpu" in devices else "GPU"
    return {"placement": placement, "build_features": [torch.backends.cpu.get_cpu_capability()]}


def weigh(build: Build) -> tuple[int, dict[str, float]]:
    """A worker's task: the bytes that the weights take once loaded, and the share of them in each type."""
    size_bytes, counts = 0, Counter[str]()
    for parameter in load_model(build, torch.get_num_threads()).parameters():
        kind, count, parts = str(parameter.dtype).removeprefix("torch."), parameter.numel(), [parameter]
        if state := getattr(parameter, "quant_state", None):
            kind, count, parts = "nf4", state.shape.numel(), [parameter.data, state.absmax]
        elif hasattr(parameter, "__tensor_flatten__"):
            kind, parts = "int8", [getattr(parameter, name) for name in parameter.__tensor_flatten__()[0]]
        size_bytes += sum(part.numel() * part.element_size() for part in parts)
        counts[kind] += count
    if build.precision not in counts:
        raise StageError(f"No layer of this model can be quantized to {build.precision}.")
    return size_bytes, {kind: count / counts.total() for kind, count in counts.most_common()}


def left_padded(inputs: Any, device: Any) -> tuple[Any, Any]:
    """Token ids and their attention mask."""
    longest = max(map(len, inputs))
    ids = [[tokens[0]] * (longest - len(tokens)) + list(tokens) for tokens in inputs]
    mask = [[0] * (longest - len(tokens)) + [1] * len(tokens) for tokens in inputs]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)
