"""The kinds of node: each one's own study and run folder, and which nodes are of it."""

import time
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from evalkit.core.errors import InputError, StageError, suggest
from evalkit.core.files import digest
from evalkit.run import Run
from evalkit.run.manifest import NodeEntry
from evalkit.stages.cost import check_offers
from evalkit.study import Study, build_study
from evalkit.study.nodes import NodeKind
from evalkit.workflows.check import Checked
from evalkit.workflows.cluster import pool as pools
from evalkit.workflows.cluster.pool import Pool, RayNode
from evalkit.workflows.merge import priced
from evalkit.workflows.run_setup import settle
from evalkit.workflows.study_request import StudyRequest

_GREETING_S = 30.0  # how long a kind that has a node waits for its others


def _hardware(node: RayNode) -> str:
    hardware = node.facts["hardware"]
    return ", ".join(filter(None, [hardware["cpu"], f"{hardware['cores']} cores", hardware["gpu"]]))


@dataclass(eq=False)
class KindOfNode:
    study: Study  # with this kind as its machine
    run: Run
    resource: str | None  # None: any node
    keys: list[str] = field(default_factory=list)  # of its runtimes' builds, on its device
    hardware: str = ""

    @property
    def name(self) -> str:
        return self.study.machine.name

    def claims(self, node: RayNode) -> bool:
        return self.resource is None or self.resource in node.resources

    def scores_on(self, node: RayNode) -> bool:
        """Quality belongs to a build and a device, so any node that has the same ones will do."""
        return node.keys[self.name] == self.keys

    def is_timed_on(self, node: RayNode) -> bool:
        return self.claims(node) and self.scores_on(node) and _hardware(node) == self.hardware


def _variants_on(study: Study, kind: NodeKind, first: bool) -> list[dict[str, Any]]:
    """A variant follows the kind's device unless it has one of its own. Endpoints go with the first kind."""
    device, entries = kind.device or study.device, []
    for variant in study.variants:
        if variant.remote:
            entries += [variant.dump()] * first
        elif variant.device in (study.device, device) or variant.name == study.reference:
            if variant.gpus_per_replica > 1:
                raise InputError(
                    "gpus_per_replica: a Ray worker has one GPU. Run it on that machine, and merge."
                )
            layers = None if device == "cpu" else variant.gpu_layers
            entries.append(variant.dump() | {"device": device, "gpu_layers": layers})
    return entries


def kind_studies(study: Study) -> list[tuple[Study, str | None]]:
    """Each kind's study, and its Ray resource. Without `nodes`, every node is the study's `machine`."""
    if all(variant.remote for variant in study.variants):
        raise InputError("--ray: the study loads no model, so there is nothing to spread. Leave it out.")
    if len(study.nodes) > 1 and study.variant(str(study.reference)).remote:
        raise InputError("nodes: each kind scores the reference for itself, so it cannot be an endpoint.")
    for server, inside in product(study.variants, repeat=2):
        if f"{{{inside.name}}}" in " ".join(server.launch or ()):
            raise InputError(
                f"variants.{server.name}: with --ray its server starts here, and {{{inside.name}}} is built on a "
                "node. Give 'launch' the path of a file on this machine."
            )
    studies: list[tuple[Study, str | None]] = []
    for kind in study.nodes:
        variants = _variants_on(study, kind, first=not studies)
        names = {None, *(variant["name"] for variant in variants)}
        offers = [each.dump() for each in study.offers if each.name != kind.name and each.variant in names]
        content = {"machine": priced(kind.machine(), study), "variants": variants, "offers": offers}
        content["device"] = kind.device or study.device
        studies.append((build_study(study.dump() | content, where="nodes"), kind.resource or kind.name))
        check_offers(studies[-1][0])
    placed = {variant.name for each, _ in studies for variant in each.variants}
    if studies and (left := [variant for variant in study.variants if variant.name not in placed]):
        raise InputError(f"nodes: none has the device of '{left[0].name}', {left[0].device}. Add one.")
    return studies or [(study, None)]


def open_kinds(run: Run, request: StudyRequest, checked: Checked) -> list[KindOfNode]:
    kinds = [
        KindOfNode(study, Run(run.work / "nodes" / digest(study.machine.name, length=12)), resource)
        for study, resource in kind_studies(checked.study)
    ]
    for kind in kinds:
        settle(kind.run, request, replace(checked, study=kind.study))
    return kinds


def survey(pool: Pool, kinds: list[KindOfNode]) -> None:
    """Settle each kind's hardware and builds from its nodes."""
    for kind in kinds:
        local = (variant for variant in kind.study.variants if not variant.remote)
        pool.builds[kind.name] = [(each.runtime, str(each.device), each.precision or "") for each in local]
    pool.refresh()
    offered = {name for node in pool.nodes.values() for name in node.resources}
    for kind in kinds:
        if kind.resource and kind.resource not in offered:
            raise InputError(
                f"nodes.{kind.name}: no node has the Ray resource '{kind.resource}'. "
                f"{suggest(kind.resource, sorted(offered))} "
                f"""To give a node one: ray start --resources '{{"{kind.resource}": 1}}'"""
            )
    _await_greetings(pool, kinds)
    for kind in kinds:
        _identify(kind, pool)


def _await_greetings(pool: Pool, kinds: list[KindOfNode]) -> None:
    started = time.monotonic()
    while True:
        waited_s, answered = time.monotonic() - started, len(pool.ready) == len(pool.nodes)
        bare = next((kind for kind in kinds if not any(map(kind.claims, pool.ready))), None)
        if not bare and (answered or waited_s > _GREETING_S):
            return
        if bare and (answered or waited_s > pools.PATIENCE_S):
            raise StageError(
                f"No node of the kind '{bare.name}' could be had. evalkit needs one with all its CPUs and "
                "GPUs free, and with the same version of evalkit installed."
            )
        time.sleep(0.25)
        pool.refresh()


def _identify(kind: KindOfNode, pool: Pool) -> None:
    nodes, run = list(filter(kind.claims, pool.ready)), kind.run
    if len(found := sorted(set(map(_hardware, nodes)))) > 1:
        raise InputError(
            f"nodes: '{kind.name}' has one price, but its nodes differ: {' and '.join(found)}. "
            "List each kind under 'nodes', with a Ray resource that only its nodes have."
        )
    builds = Counter(tuple(node.keys[kind.name]) for node in nodes)
    earlier = run.info.node or NodeEntry(keys=[], hardware="")
    kind.hardware = found[0]
    kind.keys = list(max(builds, key=lambda keys: (list(keys) == earlier.keys, builds[keys], keys)))
    for node in nodes:
        if not kind.scores_on(node):
            pool.display.say(f"Warning: node {node.name} has another build of a runtime, so it is left out.")
    if earlier.keys != kind.keys:
        for stage in ("quantize", "quality", "speed"):
            run.discard(stage)
    if earlier.hardware != kind.hardware:
        run.discard("speed")
    facts = next(filter(kind.is_timed_on, nodes)).facts
    run.update_manifest(
        node={"keys": kind.keys, "hardware": kind.hardware},
        hardware={kind.name: facts["hardware"]},
        versions={kind.name: facts["versions"]},
    )
