"""What the machine did during a trial: energy where it can be read, and CPU time lost to others."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from evalkit.core import host

RAPL = Path("/sys/class/powercap")


class Reading(NamedTuple):
    cpu_joules: list[tuple[float, float]]  # each package's counter, and where it wraps
    gpu_joules: float
    steal_s: float
    total_s: float
    ran_s: float  # this process's threads
    queued_s: float


class MachineUse(NamedTuple):
    joules: float
    steal: float  # the share of CPU time that the host gave to other guests
    crowding: float  # the share of their time that our threads waited for a core


UNDISTURBED = MachineUse(np.nan, 0.0, 0.0)


def read(gpus: int) -> Reading:
    """Of the first so many GPUs."""
    packages = []
    with contextlib.suppress(OSError):  # most systems let only root read them
        for zone in sorted(RAPL.glob("intel-rapl:*")):
            if (zone / "name").read_text().startswith("package"):
                counter, limit = (
                    int((zone / name).read_text()) / 1e6 for name in ("energy_uj", "max_energy_range_uj")
                )
                packages.append((counter, limit))
    gpu_joules = np.nan
    if gpus:
        with host.nvidia() as (nvml, handles), contextlib.suppress(nvml.NVMLError, IndexError):
            gpu_joules = (
                sum(nvml.nvmlDeviceGetTotalEnergyConsumption(handles[at]) for at in range(gpus)) / 1e3
            )
    times = psutil.cpu_times()
    return Reading(packages, gpu_joules, getattr(times, "steal", 0.0), sum(times), *_scheduling())


def _scheduling() -> tuple[float, float]:
    ran_ns = queued_ns = 0
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):
            ran, queued, _ = map(int, file.read_text().split())
            ran_ns, queued_ns = ran_ns + ran, queued_ns + queued
    return ran_ns / 1e9, queued_ns / 1e9


def since(before: Reading, gpus: int) -> MachineUse:
    """On a GPU, the energy is the GPU's alone. On a CPU it is the packages', whoever used them."""
    after = read(gpus)
    pairs = zip(before.cpu_joules, after.cpu_joules, strict=False)
    cpu_joules = (
        sum((end - start) % limit for (start, limit), (end, _) in pairs) if after.cpu_joules else np.nan
    )
    steal = (after.steal_s - before.steal_s) / max(after.total_s - before.total_s, 1e-9)
    ran_s, queued_s = max(after.ran_s - before.ran_s, 1e-9), max(after.queued_s - before.queued_s, 0)
    joules = after.gpu_joules - before.gpu_joules if gpus else cpu_joules
    return MachineUse(joules, steal, queued_s / (ran_s + queued_s))


def peak_memory_bytes(pid: int) -> int:
    """Of a process and its children. Linux keeps each one's peak; elsewhere it is their size now."""
    total, parent = 0, psutil.Process(pid)
    for process in (parent, *parent.children(recursive=True)):
        with contextlib.suppress(OSError, psutil.Error, IndexError):
            status = Path(f"/proc/{process.pid}/status")
            if status.exists():
                total += int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
            else:
                total += process.memory_info().rss
    return total


def gpu_memory_bytes(gpus: int = 1) -> float:
    """This process's. Runtimes keep what they have taken, so the last reading is the peak."""
    with host.nvidia() as (nvml, handles), contextlib.suppress(nvml.NVMLError, IndexError):
        running = (
            each for at in range(gpus) for each in nvml.nvmlDeviceGetComputeRunningProcesses(handles[at])
        )
        if used := sum(each.usedGpuMemory or 0 for each in running if each.pid == os.getpid()):
            return float(used)
    return np.nan  # in a container, NVML knows the process by another id


def evict_from_file_cache(model: Path) -> bool:
    """So that loading reads the disk, as after a reboot. False where the system has no such call."""
    if not hasattr(os, "posix_fadvise"):
        return False
    files = (
        model.iterdir() if model.is_dir() else model.parent.glob(f"{model.name.partition('-00001-of-')[0]}*")
    )
    for file in filter(Path.is_file, files):
        with file.open("rb") as handle:
            os.fsync(handle.fileno())  # pages not yet written would stay
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return True
