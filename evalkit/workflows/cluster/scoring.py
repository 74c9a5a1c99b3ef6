"""The quality stage, with its batches computed on the cluster.

The driver cuts the very batches that one machine would, and keeps each result as it comes. So the figures
do not depend on the number of nodes, and a lost node costs one batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import numpy as np

from evalkit.core.errors import StageError
from evalkit.core.files import digest
from evalkit.core.progress import Report, progress
from evalkit.inputs.items import ReferenceSet
from evalkit.run.manifest import BuildEntry
from evalkit.runtimes.runtime import Build
from evalkit.runtimes.targets import Target, target_of
from evalkit.stages.quality import jobs
from evalkit.stages.quality.stage import Pending, Scoring
from evalkit.stages.quality.store import Store
from evalkit.stages.quality.texts import Windows
from evalkit.study import Variant
from evalkit.workflows.check import Checked
from evalkit.workflows.cluster.kinds import Kind
from evalkit.workflows.cluster.pool import Job, Node, Pool
from evalkit.workflows.cluster.stages import build_keys


@dataclass
class _Ledger:
    """Shared by the kinds, since two with the same build and device have the same results."""

    planned: set[str] = field(default_factory=set)
    done: int = 0
    failures: dict[str, str] = field(default_factory=dict)  # by build
    homes: dict[str, str] = field(default_factory=dict)  # by input: the node where the reference scored it


def score(pool: Pool, kinds: list[Kind], checked: Checked) -> None:
    ledger = _Ledger()
    scorings = [_ClusterScoring(pool, kind, checked, ledger) for kind in kinds]
    for label, of_reference in (("the reference", True), ("the variants", False)):
        ledger.done, ledger.planned = 0, set()
        shards = [job for scoring in scorings for job in scoring.shards(of_reference)]
        with progress(f"Scoring {label} on the cluster") as report:
            pool.run(shards, lambda: report(ledger.done / len(ledger.planned)))
        for scoring in scorings:
            scoring.score_reference() if of_reference else scoring.score_variants()
    for scoring in scorings:
        scoring.compare()
        scoring.judge()


class _ClusterScoring(Scoring):
    """Once its shards have run, the ordinary steps find every result in the driver's cache."""

    def __init__(self, pool: Pool, kind: Kind, checked: Checked, ledger: _Ledger) -> None:
        super().__init__(kind.study, kind.run, checked.sets)
        self._pool, self._kind, self._ledger = pool, kind, ledger
        self._sources, self._keys = checked.lineup.sources, build_keys(kind.run)

    def shards(self, of_reference: bool) -> Iterator[Job]:
        nodes = max(sum(map(self._kind.scores_on, self._pool.ready)), 1)
        for variant in self._variants:
            if variant.endpoint or (variant.name == self.study.reference) != of_reference:
                continue
            try:
                *_, pending = self._plan(variant)
            except (StageError, OSError):  # the ordinary step meets it again, and records it
                continue
            key, what = self._keys[variant.name], f"scoring {variant.name} as '{self._kind.name}' would"
            for _, group in groupby(filter(partial(self._is_new, key), pending), lambda each: each[1]):
                batches = list(group)
                for places in np.array_split(range(len(batches)), min(nodes, len(batches))):
                    shard = [batches[place] for place in places]
                    yield Job(
                        what,
                        self._kind.scores_on,
                        partial(self._work, variant.name, shard),
                        home=self._ledger.homes.get(shard[0][2][0]),
                        give_up=partial(self._ledger.failures.setdefault, key),
                    )

    def _is_new(self, key: str, entry: Pending) -> bool:
        *_, inputs, batch = entry
        mark = digest(key, batch.method, batch.options, inputs)
        new = mark not in self._ledger.planned
        self._ledger.planned.add(mark)
        return new

    def _work(self, name: str, shard: list[Pending], node: Node) -> None:
        """Finished batches leave `shard`, so that a second attempt starts where the first broke off."""
        ledger, key = self._ledger, self._keys[name]
        if key in ledger.failures or not shard:
            return
        task = {
            "study": self.study,
            "variant": name,
            "keys": self._keys,
            "batches": [each[3] for each in shard],
        }
        try:
            for rows in node.work("score", self._pool.parcels, **task):
                if shard:  # the last result is an endpoint's notes, and a build has none
                    _, store, inputs, batch = shard[0]
                    store.add(inputs, rows)
                    del shard[0]
                    ledger.done += 1
                    if batch.options.get("is_reference"):
                        ledger.homes[inputs[0]] = node.id
        except (StageError, OSError) as error:
            ledger.failures[key] = str(error)

    def _target(self, variant: Variant) -> Target:
        entry = self._entries[variant.name]
        return (
            target_of(variant, self.run) if variant.endpoint else Build.restore(BuildEntry(**entry["build"]))
        )

    def _windows(self, data: ReferenceSet, variant: str) -> Windows:
        self._entries[variant]["tokenizer"]["path"] = str(self._sources[variant].tokenizer_path())
        return super()._windows(data, variant)

    @staticmethod
    def _missing(job: jobs.Job, store: Store) -> dict[str, object]:
        """The reference's states are left to the nodes."""
        return {key: entry for entry in job.inputs if (key := digest(entry)) not in store.rows}

    def _compute(self, variant: str, target: Target, pending: list[Pending], report: Report) -> None:
        if isinstance(target, Build):  # never here: the driver's build and device are not the kind's
            raise StageError(self._ledger.failures.get(target.key, "Some of its results were not kept."))
        super()._compute(variant, target, pending, report)
