"""A variant that is ready to load, and the one place that loads it."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalkit.models.checkpoint import EncoderSettings

if TYPE_CHECKING:
    from evalkit.runtimes.encoder import Encoder
    from evalkit.runtimes.language import LanguageModel
    from evalkit.runtimes.tokens import Tokenizer


@dataclass(frozen=True)
class Build:
    runtime: str
    path: str  # a GGUF file, or a checkpoint's folder
    precision: str
    task: str
    context: int  # the model's own limit
    key: str = ""  # changes with the weights, their settings, the runtime's build and the device
    device: str = "cpu"
    gpu_layers: int | None = None
    kv_cache: str = "f16"
    trust_remote_code: bool = False
    encoder: EncoderSettings | None = None

    def dump(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def restore(cls, dumped: dict[str, Any]) -> "Build":
        encoder = dumped["encoder"]
        return cls(**{**dumped, "encoder": EncoderSettings(**encoder) if encoder else None})


def load(build: Build, threads: int) -> "LanguageModel | Encoder":
    """Only in a worker."""
    return runtime_class(build)(build, threads)


def runtime_class(build: Build) -> "Callable[[Build, int], LanguageModel | Encoder]":
    """Apart from `load`, so that importing a runtime can be timed apart from loading a model."""
    # By default CUDA counts from the fastest card, and NVML would then name and meter another one.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    if build.runtime == "llama.cpp":
        from evalkit.runtimes.llamacpp.encoder import LlamaEncoder
        from evalkit.runtimes.llamacpp.language import LlamaLanguageModel

        return LlamaLanguageModel if build.task == "generate" else LlamaEncoder
    from evalkit.runtimes.torch.encoder import TorchEncoder
    from evalkit.runtimes.torch.language import TorchLanguageModel

    return TorchLanguageModel if build.task == "generate" else TorchEncoder


def load_tokenizer(path: Path, trust_remote_code: bool) -> "Tokenizer":
    """Only in a worker. No weights are read."""
    if path.is_file():
        from evalkit.runtimes.llamacpp.native import load_vocabulary
        from evalkit.runtimes.llamacpp.tokenizer import LlamaTokenizer

        return LlamaTokenizer(load_vocabulary(path))
    from evalkit.runtimes.torch.tokenizer import TorchTokenizer

    return TorchTokenizer(path, trust_remote_code)
