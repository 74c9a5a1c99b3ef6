"""On a real cluster. The tests share it, and the later ones kill its nodes."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from evalkit.run import Run
from evalkit.stages.speed.measurement import Measurement
from tests.cluster.loopback import Cluster
from tests.commands import EVALKIT, until, write_study
from tests.measured import SMALL
from tests.steps import take, unused_port

pytestmark = pytest.mark.slow

pytest.importorskip("ray")

KINDS = [{"name": "head", "price": "20/month"}, {"name": "cheap", "resource": "second", "price": "5/month"}]


@pytest.fixture(scope="module")
def cluster():
    with contextlib.closing(Cluster()) as cluster:
        cluster.start("head")
        cluster.start("second")
        yield cluster


@pytest.fixture(scope="module")
def study(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    rows = [
        {
            "question": f"What follows {number}?",
            "choices": [str(number + 1), "a class", "none"],
            "answer": "A",
        }
        for number in range(150)
    ]
    (folder / "own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sets = [
        {"name": "docs", "kind": "text", "path": "builtin:python-docs", "limit": 12, "window": 64},
        {"name": "own", "kind": "choice", "path": "own.jsonl"},
    ]
    return write_study(folder, tiny_model, **SMALL | {"sets": sets})


@pytest.fixture(scope="module")
def local(study):
    return take(study.with_name("local"), "quantize quality", study)


@contextlib.contextmanager
def driver(cluster, study, out, *options):
    """`evalkit run --ray`, with a cache of its own beside `out`."""
    cache = out.with_name("cache")
    if not cache.exists():
        for area in ("converter", "tokens"):
            shutil.copytree(Path(os.environ["EVALKIT_CACHE"], area), cache / area)
    command = [*EVALKIT, "run", study, "--out", out, "--ray", cluster.address, *options]
    environment = os.environ | cluster.environment | {"EVALKIT_CACHE": str(cache)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process, status=0):
    said = process.communicate(timeout=600)[1]
    assert process.returncode == status, said
    return said


def saved(folder, pattern):
    return {file: file.stat().st_mtime_ns for file in folder.glob(pattern)}


def assert_same_quality(run, machine, local):
    for read, name in (("table", "quality"), ("table", "gates"), ("records", "items")):
        rows, expected = getattr(run, read)(name), getattr(local, read)(name)
        rows = rows[rows["machine"] == machine].reset_index(drop=True).assign(machine="box")
        pd.testing.assert_frame_equal(rows, expected, check_exact=True)
    assert local.table("quality").query("metric == 'kl_divergence'")["value"].max() > 0


def test_each_kind_is_timed_and_priced_and_quality_equals_the_local_runs(cluster, study, local, tmp_path):
    run = Run(tmp_path / "run")
    with driver(cluster, study, run.path, "--set", f"nodes={json.dumps(KINDS)}") as process:
        finish(process)

    for machine in ("head", "cheap"):
        assert_same_quality(run, machine, local)
    cost = run.table("cost").set_index("candidate")
    assert cost["usd_per_month"].to_dict() == {
        "f16@head": 20,
        "q8_0@head": 20,
        "f16@cheap": 5,
        "q8_0@cheap": 5,
    }
    assert set(cost["evidence"]) <= {"measured", "simulated"}
    assert run.decision["recommended"].endswith("@cheap") and run.report.exists()
    assert list(run.manifest["models"]) == list(local.manifest["models"])
    assert not list(tmp_path.glob("cache/gguf/*"))  # the driver built nothing
    for node, machine in (("head", "head"), ("second", "cheap")):
        cache = cluster.cache(node)
        assert run.manifest["merged"][machine]["variants"]["q8_0"]["build"]["path"].startswith(str(cache))
        assert list(cache.glob("received/*/tiny/model.safetensors")) and list(cache.glob("states/*/*.npy"))


def test_an_endpoint_is_measured_from_the_driver_and_a_failed_variant_costs_only_itself(
    cluster, study, local, tmp_path
):
    port = unused_port()
    launch = [sys.executable, str(Path(__file__).parents[1] / "mock_server.py"), "--port", str(port)]
    variants = [
        "f16",
        {"name": "served", "endpoint": f"http://127.0.0.1:{port}/v1", "launch": launch},
        {"name": "no-device", "precision": "f16", "device": "cuda" if sys.platform == "darwin" else "metal"},
    ]
    sets = [{"name": "own", "kind": "generate", "path": str(tmp_path / "own.jsonl"), "max_tokens": 4}]
    (tmp_path / "own.jsonl").write_text(
        '{"prompt": "One?", "reference": "1"}\n{"prompt": "Two?", "reference": "2"}'
    )
    keys = {"variants": variants, "sets": sets, "gates": [], "workload.prompts": "own"}
    run, settings = Run(tmp_path / "run"), [f"--set={key}={json.dumps(value)}" for key, value in keys.items()]
    with driver(cluster, study, run.path, "--only", "quality,speed", *settings) as process:
        assert re.search("no-device failed: device: .* was asked for", finish(process, 1))
    assert list(run.table("variants")["status"]) == ["ok", "ok", "failed"]
    for rows in (run.table("quality"), run.table("speed"), run.records("requests")):
        assert set(rows["variant"]) == {"f16", "served"}
    assert len(run.records("lengths")) == 2


def test_killing_a_node_and_then_the_driver_loses_nothing(cluster, study, local, tmp_path):
    run, scores, rounds = (
        Run(tmp_path / "run"),
        "cache/scores/*/*.parquet",
        "run/.work/nodes/*/.work/speed/*.json",
    )
    with driver(cluster, study, run.path, "--only", "quality,speed") as process:
        until(lambda: saved(tmp_path, scores) and cluster.is_computing("second"), 600, process)
        cluster.kill("second")
        kept = saved(tmp_path, scores)
        until(lambda: saved(tmp_path, rounds), 600, process)
        process.kill()
        assert "Lost node" in process.communicate()[1]
    scored, first = saved(tmp_path, scores), Measurement.load(next(tmp_path.glob(rounds)))
    assert kept.items() < scored.items()

    with driver(cluster, study, run.path, "--only", "quality,speed") as process:
        finish(process)
    assert_same_quality(run, "box", local)
    assert saved(tmp_path, scores) == scored
    timed_s = {step["duration_s"] for result in first.results for step in result.trial.steps}
    assert timed_s and timed_s <= set(run.records("steps")["duration_s"])
    assert set(run.records("engines")["variant"]) == {"f16", "q8_0"}
