"""What this machine really offers, inside whatever container or quota the process runs in."""

import contextlib
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from evalkit.core.files import cache_dir, locked
from evalkit.core.progress import progress

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
INSTRUCTION_SETS = ("avx", "avx2", "fma", "f16c", "avx_vnni", "avx512f", "avx512_vnni", "amx_int8", "asimddp",
                    "i8mm", "sve")  # fmt: skip


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""


def _cgroups(controller: str) -> Iterator[Path]:
    """The process's own control group and those above it, since each may set a limit."""
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            own = Path(path.lstrip("/"))
            yield from (root / folder for folder in (own, *own.parents))


def cores() -> int:
    """The threads worth starting: no more than the affinity mask and the CPU quota allow."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        quota = _read(group / "cpu.max").split() or [
            _read(group / f"cpu.cfs_{part}_us") for part in ("quota", "period")
        ]
        if quota[0].isdigit():
            limits.append(max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return min(limits)


def default_threads() -> int:
    """One for each physical core, as llama.cpp has it; on a small machine the second thread still pays."""
    return min(cores(), max(psutil.cpu_count(logical=False) or cores(), 4))


def memory_bytes() -> int:
    limits = [
        _read(group / name)
        for group in _cgroups("memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def cpu() -> dict[str, Any]:
    pairs = (line.partition(":") for line in _read(Path("/proc/cpuinfo")).splitlines())
    info = {key.strip(): value.strip() for key, _, value in pairs}
    flags = (info.get("flags") or info.get("Features") or "").split()
    return {
        "cpu": info.get("model name") or platform.processor() or platform.machine(),
        "instruction_sets": [name for name in INSTRUCTION_SETS if name in flags],
    }


@contextlib.contextmanager
def nvidia() -> Iterator[tuple[Any, list[Any]]]:
    """NVML and its handles for the GPUs that this process may use; none where there is no driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield pynvml, []
        return
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            handles = [
                handle
                for wanted in filter(None, visible.split(","))
                for index, handle in enumerate(handles)
                if wanted == str(index) or pynvml.nvmlDeviceGetUUID(handle).startswith(wanted)
            ]
        yield pynvml, handles
    finally:
        pynvml.nvmlShutdown()


def gpu() -> dict[str, Any]:
    """The first GPU, which is the one that variants run on."""
    with nvidia() as (nvml, handles):
        if not handles:
            return {"gpu": None, "gpu_memory_bytes": None, "gpu_driver": None}
        return {
            "gpu": nvml.nvmlDeviceGetName(handles[0]),
            "gpu_memory_bytes": nvml.nvmlDeviceGetMemoryInfo(handles[0]).total,
            "gpu_driver": nvml.nvmlSystemGetDriverVersion(),
        }


def hardware() -> dict[str, Any]:
    return {**cpu(), "cores": cores(), "ram_bytes": memory_bytes(), **gpu(), "system": platform.platform()}


def timing_hardware() -> dict[str, Any]:
    """Of `hardware`, what a timing depends on."""
    return {key: value for key, value in hardware().items() if key in ("cpu", "cores", "gpu")}


def differences(then: dict[str, Any]) -> list[str]:
    """Why timings from the hardware `then` do not hold for this machine."""
    now = timing_hardware()
    return [f"{key} {then.get(key)} then, {now[key]} now" for key in now if then.get(key) != now[key]]


@contextlib.contextmanager
def cpu_turn(*, alone: bool) -> Iterator[None]:
    """Runs on one machine may compute side by side, but one that is timing has the machine to itself."""
    with contextlib.ExitStack() as waiting:

        def say_so() -> None:
            waiting.enter_context(progress("Waiting for another evalkit run on this machine"))

        with locked(cache_dir("locks") / "machine", shared=not alone, on_wait=say_so):
            waiting.close()
            yield
