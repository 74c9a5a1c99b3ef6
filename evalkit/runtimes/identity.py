"""Which build of a runtime is installed, found without loading it. Quality belongs to a build."""

import importlib.metadata
import importlib.util
import platform
from functools import cache
from pathlib import Path

from evalkit.core import host
from evalkit.core.files import digest, file_sha256

_PACKAGES = (
    "inference-evalkit",
    "llama-cpp-python",
    "torch",
    "transformers",
    "torchao",
    "bitsandbytes",
    "numpy",
)
EXTRA_FOR = {"int8": "torchao", "nf4": "bitsandbytes"}


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        if installed := list(importlib.metadata.distributions(name=package)):
            found[package] = installed[0].version
    return found


@cache
def runtime_key(runtime: str, device: str, precision: str = "") -> str:
    hardware = host.cpu() if device == "cpu" else host.cpu() | host.gpu()
    if runtime == "transformers":
        packages = ("torch", "transformers", EXTRA_FOR.get(precision, ""))
        return digest([versions().get(package) for package in packages], device, hardware)
    spec = importlib.util.find_spec("llama_cpp")
    libraries = sorted((Path(str(spec and spec.origin)).parent / "lib").glob("lib*"))
    return digest(sorted({file_sha256(library.resolve()) for library in libraries}), device, hardware)
