"""`device: cuda` on both runtimes. They skip without an NVIDIA GPU and a build for it."""

import subprocess
import sys
from functools import cache

import pytest

from evalkit.core import host
from tests.measured import measure

RUNTIMES = {"transformers": "fp32", "llama.cpp": "f16"}
_PROBES = {
    "transformers": "import torch; assert torch.cuda.is_available()",
    "llama.cpp": "import llama_cpp; assert llama_cpp.llama_supports_gpu_offload()",
}


@cache
def has_gpu(runtime):
    probe = [sys.executable, "-c", _PROBES[runtime]]
    return bool(host.gpu()["gpu"]) and subprocess.run(probe, capture_output=True).returncode == 0


def measured_on_gpu(runtime, model, folder, **settings):
    if not has_gpu(runtime):
        pytest.skip(f"needs an NVIDIA GPU, and a CUDA build of {runtime}")
    precision = RUNTIMES[runtime]
    variants = [precision, {"name": "gpu", "precision": precision, "device": "cuda", **settings}]
    speed = {"budget": "15s", "sweeps": False}  # NVML's energy counter moves only a few times a second
    run = measure(folder, model, reference=precision, variants=variants, speed=speed)
    assert list(run.table("variants")["status"]) == ["ok", "ok"], list(run.table("variants")["error"])
    return run


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_gpu_gives_the_cpus_quality_and_its_own_energy_and_memory(runtime, tiny_model, tmp_path):
    run = measured_on_gpu(runtime, tiny_model, tmp_path)
    assert list(run.records("engines")["placement"]) == ["CPU", "GPU"]
    perplexity = run.table("quality").query("metric == 'perplexity'").set_index("variant")["value"]
    assert perplexity["gpu"] == pytest.approx(perplexity[RUNTIMES[runtime]], rel=0.01)
    figures = run.table("speed").query("variant == 'gpu'").groupby("metric")["value"].max()
    assert figures["energy_j_per_request"] > 0
    if "peak_gpu_memory_bytes" not in figures:
        pytest.skip("NVML does not know this process, as happens in a container")
    assert 0 < figures["peak_gpu_memory_bytes"] <= run.manifest["hardware"]["box"]["gpu_memory_bytes"]


def test_some_layers_on_the_gpu_are_reported_as_such(tiny_model, tmp_path):
    run = measured_on_gpu("llama.cpp", tiny_model, tmp_path, gpu_layers=1)
    assert run.records("engines")["placement"].iloc[1] == "1 of 3 layers on the GPU"
