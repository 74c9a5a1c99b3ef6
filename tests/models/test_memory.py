"""An encoder's estimate and its measured peak describe the same settings."""

import shutil
import time
from dataclasses import replace

import evalkit
from evalkit.inputs.demand import resolve_demand
from evalkit.models.checkpoint import EncoderSettings
from evalkit.runtimes.runtime import Build, runtime_named
from evalkit.stages.speed import scenarios, telemetry
from evalkit.stages.speed.measurement import Result, RoundState
from evalkit.stages.speed.planning import plan_for
from evalkit.study import build_study


def test_an_encoder_is_estimated_for_the_workloads_inputs_up_to_its_limit(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "modules.json").write_text("[]")

    def workspace_bytes(tokens):
        study = build_study({"model": str(model), "variants": ["fp32"], "workload": {"input_tokens": tokens}})
        return evalkit.open_stage("speed", study, tmp_path / str(tokens)).plan()["workspace_bytes"][0]

    assert workspace_bytes(48) < workspace_bytes(512) == workspace_bytes(2000)


def test_its_peak_leaves_out_the_sweep_to_larger_batches(tiny_gguf, monkeypatch):
    build = Build(
        runtime_named("llama.cpp"), str(tiny_gguf), "f16", "embed", 512, encoder=EncoderSettings(64)
    )
    workload = {"rate": "1/s", "input_tokens": 8, "output_tokens": 0}
    study = build_study({"model": str(tiny_gguf), "workload": workload, "speed": {"threads": 1}})
    plan = replace(plan_for(study, build, resolve_demand(study)), max_requests=64)
    batches = []
    monkeypatch.setattr(telemetry, "peak_memory_bytes", lambda _: max(batches))  # a byte for each input
    for message in scenarios.measure(build, plan, RoundState(30), time.perf_counter()):
        if isinstance(message, Result):
            batches.append(message.settings["batch_size"])
    assert message.figures["peak_memory_bytes"] == plan.engine.slots < max(batches)
