import os

import pytest

from evalkit.core import host
from evalkit.inputs.demand import resolve_demand
from evalkit.runtimes.runtime import Build, runtime_named
from evalkit.stages.speed.planning import plan_for
from evalkit.study import build_study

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
