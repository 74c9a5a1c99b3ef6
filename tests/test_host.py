import os
from types import SimpleNamespace

import pynvml
import pytest

from evalkit.core import host
from evalkit.core.errors import InputError
from evalkit.core.files import cache_dir
from evalkit.inputs.demand import resolve_demand
from evalkit.report import drawing
from evalkit.runtimes.runtime import Build, room_bytes, runtime_named
from evalkit.stages.speed import telemetry
from evalkit.stages.speed.planning import plan_for
from evalkit.study import build_study
from evalkit.workflows.serve.choice import free_bytes

LIMITS = {
    "0::/job": {"job/cpu.max": "max 100000", "cpu.max": "200000 100000", "job/memory.max": "1000000"},
    "2:cpu,cpuacct:/job\n1:memory:/job": {
        "cpu/job/cpu.cfs_quota_us": "250000",
        "cpu/job/cpu.cfs_period_us": "100000",
        "memory/job/memory.limit_in_bytes": "1000000",
    },
}


@pytest.mark.parametrize("groups", LIMITS)
def test_threads_and_memory_follow_a_containers_limits(groups, tmp_path, monkeypatch):
    for name, content in {"own": groups, **LIMITS[groups]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: 64)
    assert (host.cores(), host.default_threads(), host.memory_bytes()) == (2, 2, 1_000_000)

    study = build_study({"model": "any/model", "workload": {"rate": "1/s"}})
    demand = resolve_demand(study)
    assert plan_for(
        study, Build(runtime_named("llama.cpp"), "", "q8_0", "generate", 512), demand
    ).thread_counts == [1, 2]


def driver(monkeypatch, cards):
    """Each card is its answers, by query. NVML does not support any other."""

    def answer(card, query):
        if query not in card:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return card[query]

    for name in (name for name in dir(pynvml) if name.startswith("nvmlDeviceGet")):
        query = name.removeprefix("nvmlDeviceGet")
        monkeypatch.setattr(pynvml, name, lambda card, query=query: answer(card, query))
    for name, function in {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetDriverVersion": lambda: "580",
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": cards.__getitem__,
        "DeviceGetMigDeviceHandleByIndex": answer,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def card(name, uuid, gigabytes, **answers):
    memory = SimpleNamespace(total=gigabytes * 10**9, free=gigabytes * 10**9)
    return {"Name": name, "UUID": uuid, "MemoryInfo": memory, **answers}


@pytest.mark.parametrize("answers", [{"Name": "NVIDIA GB10"}, {}])
def test_what_nvml_does_not_support_stays_unknown(answers, monkeypatch):
    driver(monkeypatch, [answers])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    found = host.hardware()
    assert (found["gpu"], found["gpu_memory_bytes"]) == (answers.get("Name", "NVIDIA GPU"), None)
    assert room_bytes("cuda") == room_bytes("cpu")
    assert len(set(free_bytes().values())) == 1
    assert [str(telemetry.read(gpus=1).gpu_joules), str(telemetry.gpu_memory_bytes())] == ["nan"] * 2


@pytest.mark.parametrize(
    ("visible", "gigabytes"),
    [(None, 5), ("MIG-bbb", 20), ("MIG-GPU-aaa/2/0", 20), ("0", 5), ("GPU-ccc, 0", 16), ("1", 16)],
)
def test_a_mig_instance_has_its_own_memory(visible, gigabytes, monkeypatch):
    small = card("A100 MIG 1g.5gb", "MIG-ddd", 5, GpuInstanceId=1, ComputeInstanceId=0)
    large = card("A100 MIG 3g.20gb", "MIG-bbb", 20, GpuInstanceId=2, ComputeInstanceId=0)
    split = card("A100", "GPU-aaa", 40, MaxMigDeviceCount=7) | {0: small, 3: large}
    driver(monkeypatch, [split, card("T4", "GPU-ccc", 16)])
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert room_bytes("cuda") == 0.9 * gigabytes * 10**9


def test_a_mac_has_its_chips_name_and_no_threads_on_efficiency_cores(monkeypatch):
    answers = {"machdep.cpu.brand_string": "Apple M3 Pro", "hw.nperflevels": "2"}
    answers |= {"hw.perflevel0.name": "Performance", "hw.perflevel0.logicalcpu": "5"}
    answers |= {"hw.perflevel1.name": "Efficiency", "hw.perflevel1.logicalcpu": "6"}
    monkeypatch.setattr(host, "_sysctl", host._sysctl.__wrapped__)
    monkeypatch.setattr(
        host.subprocess, "run", lambda words, **_: SimpleNamespace(stdout=f"{answers[words[-1]]}\n")
    )
    monkeypatch.setattr(host.platform, "system", lambda: "Darwin")
    monkeypatch.setattr(host, "_read", lambda _: "")
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 11)
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: 11)
    assert (host.cpu()["cpu"], host.cores(), host.default_threads()) == ("Apple M3 Pro", 5, 5)


def test_a_cache_that_cannot_be_written_names_its_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EVALKIT_CACHE", str(tmp_path / "file"))
    with pytest.raises(InputError, match=r"file/gguf: not a directory\. Set EVALKIT_CACHE"):
        cache_dir("gguf")
    assert drawing._white_grid.__wrapped__()["axes.grid"], "a report does without the cache"
    monkeypatch.setenv("EVALKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    with pytest.raises(InputError, match=r"read-only.*EVALKIT_CACHE"):
        cache_dir("gguf")
