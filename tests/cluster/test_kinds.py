"""Which node may do what, with stand-ins for nodes that one machine cannot be."""

import socket
from types import SimpleNamespace

import pandas as pd
import pytest

from evalkit.core.errors import InputError, StageError
from evalkit.run import Run
from evalkit.stages.prepare.defaults import resolve
from evalkit.study import build_study
from evalkit.workflows.check import validate
from evalkit.workflows.cluster import check_address
from evalkit.workflows.cluster import pool as pools
from evalkit.workflows.cluster.agent import Agent, Unfit
from evalkit.workflows.cluster.kinds import KindOfNode, kind_studies, survey
from evalkit.workflows.cluster.pool import Lost, NodeJob, Pool
from evalkit.workflows.cluster.transfers import pack, unpacked
from evalkit.workflows.run_setup import amend, check_folder, settle
from evalkit.workflows.study_request import make_request

pytest.importorskip("ray")


class FakeNode:
    def __init__(self, name, *resources, build="native", cores=4):
        self.id = self.name = name
        self.resources, self.keys = dict.fromkeys(resources, 1), {"cpu": [build]}
        self.facts = {"hardware": {"cpu": "Some CPU", "cores": cores, "gpu": None}, "versions": {}}


class FixedPool(Pool):
    def __init__(self, *nodes):
        self.said = []
        super().__init__(SimpleNamespace(say=self.said.append))
        self.nodes = {node.id: node for node in nodes}

    def refresh(self):
        pass

    def drop(self, node, why):
        del self.nodes[node.id]


def study_of(**keys):
    variants = [{"precision": name, "device": "cpu"} for name in ("f16", "q8_0")]
    return build_study({"model": "owner/model", "reference": "f16", "variants": variants} | keys)


@pytest.fixture
def kind(tmp_path):
    return KindOfNode(study_of(machine={"name": "cpu"}), Run(tmp_path), "small")


def test_quality_goes_to_nodes_of_the_same_build_and_timing_to_those_of_the_kind(kind):
    nodes = [FakeNode("odd", "small", build="blas"), FakeNode("a", "small"), FakeNode("b", "small")]
    pool = FixedPool(*nodes, FakeNode("big", cores=64), FakeNode("other", build="blas"))
    survey(pool, [kind])
    assert [node.id for node in pool.ready if kind.scores_on(node)] == ["a", "b", "big"]
    assert [node.id for node in pool.ready if kind.is_timed_on(node)] == ["a", "b"]
    assert pool.said == ["Warning: node odd has another build of a runtime, so it is left out."]


def test_a_resumed_run_drops_what_other_hardware_or_builds_measured(kind):
    def tables_after(node):
        for name in ("quality", "speed"):
            kind.run.write_table(name, pd.DataFrame({"variant": ["f16"]}))
        survey(FixedPool(node), [kind])
        return [name for name in ("quality", "speed") if len(kind.run.table(name))]

    tables_after(FakeNode("a", "small"))
    assert tables_after(FakeNode("b", "small")) == ["quality", "speed"]
    assert tables_after(FakeNode("c", "small", cores=8)) == ["quality"]
    assert tables_after(FakeNode("d", "small", cores=8, build="blas")) == []


def test_a_kind_needs_nodes_and_they_must_be_alike(kind):
    with pytest.raises(InputError, match=r"no node has the Ray resource 'small'\. Did you mean 'smal'"):
        survey(FixedPool(FakeNode("a", "smal")), [kind])
    with pytest.raises(InputError, match="Some CPU, 4 cores and Some CPU, 8 cores"):
        survey(FixedPool(FakeNode("a", "small"), FakeNode("b", "small", cores=8)), [kind])


def test_variants_follow_the_kinds_device_unless_they_have_their_own():
    variants = [{"precision": "f16", "device": "cpu"}, {"precision": "nf4", "device": "cuda"}]
    variants.append({"name": "api", "endpoint": "http://127.0.0.1:1/v1"})
    nodes = [{"name": "small", "price": "5/month"}, {"name": "t4", "resource": "GPU", "device": "cuda"}]
    study = study_of(variants=variants, nodes=nodes, offers=[{"name": "t4", "price": "0.5/hour"}])
    assert [
        (each.machine.name, each.machine.price, resource, {v.name: v.device for v in each.variants})
        for each, resource in kind_studies(study)
    ] == [
        ("small", "5/month", "small", {"f16": "cpu", "api": None}),
        ("t4", "0.5/hour", "GPU", {"f16": "cuda", "nf4": "cuda"}),
    ]
    with pytest.raises(InputError, match="none has the device of 'nf4', cuda"):
        kind_studies(study_of(variants=variants, nodes=nodes[:1]))
    with pytest.raises(InputError, match="nodes: two are named 'small'"):
        study_of(nodes=[nodes[0], nodes[0]])


def test_a_job_moves_on_from_a_lost_or_unfit_node_until_none_is_left(monkeypatch):
    tried, reasons = [], []

    def work(node):
        tried.append(node.id)
        if trouble := {"lost": Lost, "unfit": Unfit}.get(node.id):
            raise trouble("Other weights.")

    FixedPool(*map(FakeNode, ["lost", "unfit", "sound"])).run([NodeJob("it", bool, work)])
    assert tried == ["lost", "unfit", "sound"]
    FixedPool(FakeNode("unfit")).run([NodeJob("it", bool, work, give_up=reasons.append)])
    assert reasons == ["Other weights."]
    monkeypatch.setattr(pools, "PATIENCE_S", 0)
    with pytest.raises(StageError, match="No node is left for timing"):
        FixedPool(FakeNode("lost")).run([NodeJob("timing", bool, work)])


def test_a_node_gets_files_in_pieces_and_reads_only_its_own_copies(tiny_model, tmp_path, monkeypatch):
    text = tmp_path / "novel.txt"
    text.write_text("It was a dark night.")
    resolved = resolve(
        build_study({"model": str(tiny_model), "variants": [{"precision": "q4_0", "calibration": str(text)}]})
    )
    uploads = pack(resolved)
    monkeypatch.setenv("EVALKIT_CACHE", str(tmp_path / "node"))
    monkeypatch.setenv("EVALKIT_PROGRESS_FILE", "")  # the agent sets it
    monkeypatch.setattr(pools, "_PIECE_BYTES", 50_000)
    agent, node = Agent(), object.__new__(pools.RayNode)
    node._supplied = False
    node.call = lambda method, *given: None if method == "begin" else getattr(agent, method)(*given)

    list(node.work("nothing", uploads))

    there = unpacked(resolved.study, uploads)
    assert str(tiny_model) not in str(there.dump()) and str(text) not in str(there.dump())
    assert resolve(there).sources["q4_0"].sha256() == resolved.sources["q4_0"].sha256()
    assert not any(map(agent.lacks, uploads.values()))
    uploads[str(text)].place.write_text("damaged")
    assert agent.lacks(uploads[str(text)]) == ["novel.txt"]


def test_a_wrong_address_is_refused_at_once():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="nothing answers there"):
            check_address(f"127.0.0.1:{deaf.getsockname()[1]}")
    for address in ("local", "127.0.0.1:port", "ray://127.0.0.1:1"):
        with pytest.raises(InputError, match="HOST:PORT"):
            check_address(address)


def test_a_clusters_run_resumes_only_on_a_cluster_and_can_be_timed_afresh(tmp_path):
    run = Run(tmp_path)
    run.update_manifest(cluster="auto", hardware={"a": {}, "b": {}})
    check_folder(run, on_cluster=True)
    with pytest.raises(InputError, match="Add --ray"):
        check_folder(run)
    for name in ("speed", "scores"):
        (run.work / "nodes" / "a" / ".work" / name).mkdir(parents=True)
    run.forget_work("speed")
    assert [folder.name for folder in run.work.glob("nodes/a/.work/*")] == ["scores"]


def test_deciding_again_keeps_the_cluster_in_the_repeat_command(tmp_path):
    file, run = tmp_path / "study.yaml", Run(tmp_path / "run")
    file.write_text("{workload: {rate: 1/s}, offers: [{name: a, price: 1/hour, capacity: 2/s}]}")
    request = make_request(file)
    settle(run, request, validate(request.study, measuring=False))
    run.update_manifest(cluster="head:6379")
    amend(run, ["workload.rate=2/s"])
    assert run.manifest["command"].endswith("study.yaml --set workload.rate=2/s --ray head:6379")


def test_a_launched_server_cannot_be_given_a_file_that_only_a_node_has():
    server = {"name": "served", "endpoint": "http://127.0.0.1:8080/v1", "launch": "llama-server -m {f16}"}
    with pytest.raises(InputError, match="is built on a node"):
        kind_studies(study_of(variants=["f16", server]))
