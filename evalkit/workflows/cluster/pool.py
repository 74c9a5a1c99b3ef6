"""The cluster's nodes, each held whole, and the handing out of jobs to them."""

import contextlib
import importlib.util
import logging
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from evalkit.core.errors import InputError, StageError
from evalkit.runtimes.runtime import versions
from evalkit.workflows.cluster.agent import Agent, Unfit
from evalkit.workflows.cluster.transfers import Uploads
from evalkit.workflows.console import Display

PATIENCE_S = 120.0  # for a node to come back, or to be freed by other work
_ATTEMPTS = 3  # at starting the agent on one node
_PIECE_BYTES = 32 * 2**20
_TICK_S = 1.0  # seldom, since the driver may be on a node that is being timed
_PACKAGE = "inference-evalkit"


class Lost(Exception):
    """The node, or evalkit's process on it, has gone."""


class RayNode:
    def __init__(self, entry: dict[str, Any]) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self.id: str = entry["NodeID"]
        self.name = f"{entry['NodeManagerAddress']} ({self.id[:8]})"
        self.resources: dict[str, float] = entry["Resources"]
        self.facts: dict[str, Any] = {}  # empty until Ray has given the whole node to the agent
        self.keys: dict[str, list[str]] = {}  # by kind: this node's runtime keys for that kind's variants
        self.agent: Any = (
            ray.remote(Agent)
            .options(
                num_cpus=self.resources["CPU"],
                num_gpus=self.resources.get("GPU", 0),
                scheduling_strategy=NodeAffinitySchedulingStrategy(self.id, soft=False),
            )
            .remote()
        )
        self.greeting = self.ask("describe")
        self._supplied = False

    @staticmethod
    def result(reference: Any) -> Any:
        import ray

        try:
            return ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError | StageError | OSError | Unfit):
                raise error.cause from None
            raise
        except ray.exceptions.RayError as error:
            raise Lost(str(error).strip().splitlines()[-1].strip()) from None

    def ask(self, method: str, *arguments: Any) -> Any:
        return getattr(self.agent, method).remote(*arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return self.result(self.ask(method, *arguments))

    def work(self, name: str, uploads: Uploads, **arguments: Any) -> Iterator[Any]:
        """What the agent's generator of that name yields. The node first gets the files that it lacks."""
        for upload in () if self._supplied else uploads.values():
            for file in self.call("lacks", upload):
                with (upload.origin.parent / file).open("rb") as source:
                    while piece := source.read(_PIECE_BYTES):
                        self.call("receive", upload, file, source.tell() - len(piece), piece)
                    self.call("receive", upload, file, source.tell(), b"")
        self._supplied = True
        self.call("begin", name, arguments | {"uploads": uploads})
        while (result := self.call("draw")) is not None:
            yield result


def _stop(reason: str) -> None:
    raise StageError(reason)


@dataclass(eq=False)
class NodeJob:
    what: str
    suits: Callable[[RayNode], bool]
    work: Callable[[RayNode], object]  # called again, on another node, if its node is lost
    home: str | None = None  # the node that would have least to do for it
    give_up: Callable[[str], object] = _stop  # when every node that suits it has turned out unfit
    unfit: dict[str, str] = field(default_factory=dict)  # by node: why


class Pool:
    def __init__(self, display: Display) -> None:
        self.display, self.uploads = display, Uploads()
        self.nodes: dict[str, RayNode] = {}
        self.builds: dict[str, list[tuple[str, str, str]]] = {}  # by kind: runtime, device and precision
        self._starts = Counter[str]()

    @property
    def ready(self) -> list[RayNode]:
        return [node for node in self.nodes.values() if node.facts]

    def refresh(self) -> None:
        """Nodes may join and leave at any time."""
        import ray

        self.display.update()
        alive = {
            each["NodeID"]: each for each in ray.nodes() if each["Alive"] and each["Resources"].get("CPU")
        }
        for node in list(self.nodes.values()):
            if node.id not in alive:
                self.drop(node, "it left the cluster.")
            elif not node.facts and ray.wait([node.greeting], timeout=0)[0]:
                self._welcome(node)
        for name, entry in alive.items():
            if name not in self.nodes and self._starts[name] < _ATTEMPTS:
                self._starts[name] += 1
                self.nodes[name] = RayNode(entry)

    def _welcome(self, node: RayNode) -> None:
        try:
            facts = node.result(node.greeting)
            if (theirs := facts["versions"].get(_PACKAGE)) != (ours := versions().get(_PACKAGE)):
                self._starts[node.id] = _ATTEMPTS
                raise Lost(f"it has evalkit {theirs}, and this machine has {ours}.")
            node.keys = {kind: node.call("runtime_keys", builds) for kind, builds in self.builds.items()}
            node.facts = facts
        except Lost as error:
            self.drop(node, str(error))

    def drop(self, node: RayNode, why: str) -> None:
        import ray

        if self.nodes.get(node.id) is node:
            ray.kill(self.nodes.pop(node.id).agent)
            self.display.say(f"  Lost node {node.name}, so another does its work: {why}")

    def run(self, jobs: Sequence[NodeJob], tick: Callable[[], object] = lambda: None) -> None:
        """Each node takes one job at a time, since one worker uses all its cores."""
        import ray

        waiting, running = list(jobs), dict[Future[object], tuple[NodeJob, RayNode]]()
        with ThreadPoolExecutor(1024) as threads:
            try:
                active_at = time.monotonic()
                while waiting or running:
                    self.refresh()
                    busy = {node for _, node in running.values()}
                    for node in self.ready:
                        if node not in busy and (job := self._next_job(node, waiting)):
                            waiting.remove(job)
                            running[threads.submit(job.work, node)] = job, node
                    if running:
                        for future in wait(running, _TICK_S, FIRST_COMPLETED).done:
                            self._settle(future, *running.pop(future), waiting)
                        active_at = time.monotonic()
                    else:
                        self._wait_for_node(waiting, time.monotonic() - active_at)
                    tick()
            finally:
                for _, node in running.values():  # so that their threads end
                    ray.kill(node.agent)

    @staticmethod
    def _next_job(node: RayNode, waiting: list[NodeJob]) -> NodeJob | None:
        possible = (job for job in waiting if job.suits(node) and node.id not in job.unfit)
        return min(possible, key=lambda job: (job.home != node.id, job.home is not None), default=None)

    def _settle(self, future: Future[object], job: NodeJob, node: RayNode, waiting: list[NodeJob]) -> None:
        try:
            future.result()
        except Lost as error:
            self.drop(node, str(error))
            waiting.insert(0, job)
        except Unfit as error:
            job.unfit[node.id] = str(error)
            if all(other.id in job.unfit for other in self.ready if job.suits(other)):
                job.give_up(str(error))
            else:
                waiting.insert(0, job)

    def _wait_for_node(self, waiting: list[NodeJob], waited_s: float) -> None:
        if waited_s > PATIENCE_S:
            raise StageError(
                f"No node is left for {waiting[0].what}. Add one like the one that was lost; "
                "the same command, with the same --out, then resumes."
            )
        time.sleep(_TICK_S)


@contextlib.contextmanager
def connected(address: str, display: Display) -> Iterator[Pool]:
    """The agents belong to this connection, so Ray frees the nodes when it ends, however it does."""
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError) as error:
        raise InputError(f"--ray {address}: {error}") from None
    try:
        yield Pool(display)
    finally:
        ray.shutdown()


def check_address(address: str) -> None:
    """Ray itself would keep trying a wrong address for minutes."""
    if not importlib.util.find_spec("ray"):
        raise InputError("--ray needs Ray. Install evalkit with its 'ray' extra, here and on every node.")
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.path:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise InputError(f"--ray {address}: give the head node as HOST:PORT, or 'auto'.") from None
    except OSError as error:
        raise InputError(
            f"--ray {address}: nothing answers there ({error}). Start it: ray start --head"
        ) from None
