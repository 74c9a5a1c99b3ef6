"""The quality stage, with its batches computed on the cluster.

The driver cuts the very batches that one machine would, and keeps each result as it comes. So the figures
do not depend on the number of nodes, and a lost node costs one batch.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import numpy as np

from evalkit.core.errors import StageError
from evalkit.core.files import digest
from evalkit.core.progress import progress
from evalkit.runtimes.runtime import Build, TokenizerFile
from evalkit.runtimes.targets import Target
from evalkit.stages.quality.scoring import PendingBatch
from evalkit.stages.quality.stage import Scorer, Scoring
from evalkit.study import Variant
from evalkit.tasks.methods import Batch, Computed
from evalkit.workflows.check import Checked
from evalkit.workflows.cluster.kinds import KindOfNode
from evalkit.workflows.cluster.pool import NodeJob, Pool, RayNode


@dataclass
class _Ledger:
    """Shared by the kinds, since two with the same build and device have the same results."""

    planned: set[str] = field(default_factory=set)
    done: int = 0
    failures: dict[str, str] = field(default_factory=dict)  # by build
    homes: dict[str, str] = field(default_factory=dict)  # by input: the node where the reference scored it


def score(pool: Pool, kinds: list[KindOfNode], checked: Checked) -> None:
    ledger = _Ledger()
    scorers = [ClusterScorer(pool, kind, checked, ledger) for kind in kinds]
    scorings = {
        each: Scoring(kind.study, kind.run, checked.sets, each)
        for kind, each in zip(kinds, scorers, strict=True)
    }
    for label, of_reference in (("the reference", True), ("the variants", False)):
        ledger.done, ledger.planned = 0, set()
        shards = [job for scorer, scoring in scorings.items() for job in scorer.shards(scoring, of_reference)]
        with progress(f"Scoring {label} on the cluster") as report:
            pool.run(shards, lambda: report(ledger.done / len(ledger.planned)))
        for scoring in scorings.values():
            scoring.score_reference() if of_reference else scoring.score_variants()
    for scoring in scorings.values():
        scoring.compare()
        scoring.judge()


class ClusterScorer(Scorer):
    """Once its shards have run, the ordinary steps find every result in the driver's cache."""

    here = False

    def __init__(self, pool: Pool, kind: KindOfNode, checked: Checked, ledger: _Ledger) -> None:
        super().__init__(kind.run)
        self._pool, self._kind, self._ledger = pool, kind, ledger
        self._resolved, self._keys = checked.resolved, kind.run.info.build_keys

    def shards(self, scoring: Scoring, of_reference: bool) -> Iterator[NodeJob]:
        nodes = max(sum(map(self._kind.scores_on, self._pool.ready)), 1)
        for variant in scoring.variants:
            if variant.remote or (variant.name == scoring.study.reference) != of_reference:
                continue
            try:
                pending = scoring.plan(variant).pending
            except (StageError, OSError):  # the ordinary step meets it again, and records it
                continue
            key, what = self._keys[variant.name], f"scoring {variant.name} as '{self._kind.name}' would"
            for _, group in groupby(filter(partial(self._is_new, key), pending), lambda each: each.store):
                batches = list(group)
                for places in np.array_split(range(len(batches)), min(nodes, len(batches))):
                    shard = [batches[place] for place in places]
                    yield NodeJob(
                        what,
                        self._kind.scores_on,
                        partial(self._work, variant.name, shard),
                        home=self._ledger.homes.get(shard[0].keys[0]),
                        give_up=partial(self._ledger.failures.setdefault, key),
                    )

    def _is_new(self, key: str, entry: PendingBatch) -> bool:
        mark = digest(key, entry.batch.method.key, entry.keys)
        new = mark not in self._ledger.planned
        self._ledger.planned.add(mark)
        return new

    def _work(self, name: str, shard: list[PendingBatch], node: RayNode) -> None:
        """Finished batches leave `shard`, so that a second attempt starts where the first broke off."""
        ledger, key = self._ledger, self._keys[name]
        if key in ledger.failures or not shard:
            return
        task = {
            "study": self._kind.study,
            "variant": name,
            "keys": self._keys,
            "batches": [each.batch for each in shard],
        }
        try:
            for computed in node.work("score", self._pool.uploads, **task):
                shard[0].store.add(shard[0].keys, computed.rows)
                done = shard.pop(0)
                ledger.done += 1
                if done.batch.method.leaves_files:
                    ledger.homes[done.keys[0]] = node.id
        except (StageError, OSError) as error:
            ledger.failures[key] = str(error)

    def target(self, variant: Variant) -> Target:
        """A build's file is on the nodes."""
        build = self.run.info.variants[variant.name].build
        return Build.restore(build) if build else super().target(variant)

    def tokenizer(self, variant: Variant) -> TokenizerFile:
        return self._resolved.tokenizer(variant)

    def compute(self, target: Target, batches: list[Batch]) -> Generator[Computed, None, None]:
        if not target.runtime.remote:  # never here: the driver's build and device are not the kind's
            raise StageError(self._ledger.failures.get(target.key, "Some of its results were not kept."))
        return super().compute(target, batches)
