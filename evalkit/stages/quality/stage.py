"""The steps of the quality stage."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pandas as pd

from evalkit.core import host
from evalkit.core.errors import StageError
from evalkit.core.files import cache_dir, digest
from evalkit.core.progress import Report, progress
from evalkit.inputs.items import ReferenceSet
from evalkit.run import Note, Run, failures
from evalkit.runtimes import worker
from evalkit.runtimes.runtime import Build, TokenizerFile, runtime_of
from evalkit.runtimes.targets import Target, ready_variants, running, target_of
from evalkit.stages.quality import jobs
from evalkit.stages.quality.gates import verdicts_of
from evalkit.stages.quality.jobs import Job, Recipe
from evalkit.stages.quality.scored import Scored
from evalkit.stages.quality.states import ReferenceStates
from evalkit.stages.quality.store import Store
from evalkit.stages.quality.summary import NOT_FINITE, summarize
from evalkit.stages.quality.tasks import Batch, Unavailable
from evalkit.stages.quality.texts import Windows, token_windows
from evalkit.study import Study, Variant

SCORING_VERSION = 1  # raise it when a change to scoring makes cached results wrong
_UNAVAILABLE = {
    "text": ("perplexity", "bits_per_byte"),
    "choice": ("accuracy", "accuracy_norm"),
    "classify": ("accuracy",),
}
Pending = tuple[str, Store, list[str], Batch]  # a batch, after its set, its store and its inputs' keys


def apply_gates(study: Study, run: Run) -> pd.DataFrame:
    """Write gates.csv. It needs no model and no set."""
    run.write_table("gates", verdicts_of(study, run))
    return run.table("gates")


class Scoring:
    """Take the steps in order: `score_reference`, `score_variants`, `compare`, `judge`."""

    def __init__(self, study: Study, run: Run, sets: list[ReferenceSet]) -> None:
        self.study, self.run, self.sets = study, run, sets
        self._variants = ready_variants(study, run, "quality")
        self._entries = run.manifest.get("variants", {})
        self._scored: dict[str, dict[str, Scored]] = {data.spec.name: {} for data in sets}
        self._unavailable: dict[tuple[str, str], str] = {}  # by set and variant
        self._notes = [Note(f"{data.spec.name}: {note}") for data in sets for note in data.notes]
        self._states: Path | None = None  # the reference's, once it has been scored
        self._taken: set[str] = set()  # steps; one that is taken too early takes those before it

    def describe_sets(self) -> pd.DataFrame:
        keys = ("name", "kind", "path", "limit")
        rows = [
            {key: getattr(data.spec, key) for key in keys} | {"labelled": data.labelled} for data in self.sets
        ]
        return pd.DataFrame(rows)

    def score_reference(self) -> pd.DataFrame:
        self._taken.add("score_reference")
        return self._score_all(
            [variant for variant in self._variants if variant.name == self.study.reference]
        )

    def score_variants(self) -> pd.DataFrame:
        if "score_reference" not in self._taken:
            self.score_reference()
        self._taken.add("score_variants")
        return self._score_all(
            [variant for variant in self._variants if variant.name != self.study.reference]
        )

    def compare(self) -> pd.DataFrame:
        """Metrics and paired differences. Writes quality.csv, and every item's result."""
        if "score_variants" not in self._taken:
            self.score_variants()
        tables, items, notes = [], [], list(self._notes)
        for data in self.sets:
            if scored := self._scored[data.spec.name]:
                summary = summarize(data, self.study.metrics_of(data.spec), scored, str(self.study.reference))
                tables.append(summary.table)
                items.append(summary.items.assign(set=data.spec.name, machine=self.study.machine.name))
                notes += map(Note, summary.notes)
                notes += [
                    Note(f"{data.spec.name}, {name}: {n}") for name, own in scored.items() for n in own.notes
                ]
        kinds = {data.spec.name: data.spec.kind for data in self.sets}
        for (name, variant), reason in self._unavailable.items():
            metrics = _UNAVAILABLE[kinds[name]]
            tables.append(pd.DataFrame({"variant": variant, "set": name, "metric": metrics, "note": reason}))
            notes.append(Note(f"{name}: {reason}"))
        table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
        self.run.write_records("items", pd.concat(items, ignore_index=True) if items else pd.DataFrame())
        self.run.write_table("quality", table.assign(machine=self.study.machine.name))
        if (
            not table.empty
            and (table.loc[table["note"] == NOT_FINITE, "variant"] == self.study.reference).any()
        ):
            failures.give_up(
                self.run, str(self.study.reference), "quality", NOT_FINITE
            )  # or it passes by definition
        described = {
            data.spec.name: {"kind": data.spec.kind, "sha256": data.sha256, "labelled": data.labelled}
            for data in self.sets
        }
        self.run.update_manifest(data=described)
        self.run.set_notes("quality", notes)
        return self.run.table("quality")

    def judge(self) -> pd.DataFrame:
        return apply_gates(self.study, self.run)

    def worse_items(self, count: int = 5) -> pd.DataFrame:
        """For each set and variant, the items that lost most against the reference, with both answers."""
        items = self.run.records("items")
        columns = ["set", "variant", "item", "prompt", "expected", "reference_answer", "answer", "change"]
        if items.empty:
            return pd.DataFrame(columns=columns)
        worse = items[(items["change"] < 0) & (items["answer"] != "")].sort_values("change", kind="stable")
        return (
            worse.groupby(["set", "variant"])
            .head(count)
            .sort_values(["set", "variant"], kind="stable")[columns]
        )

    def _score_all(self, variants: list[Variant]) -> pd.DataFrame:
        """A row for each variant: how many inputs were computed now, and how many were already known."""
        rows = []
        for variant in variants:
            self._unavailable = {key: why for key, why in self._unavailable.items() if key[1] != variant.name}
            try:
                with host.cpu_turn(alone=False), progress(f"Scoring {variant.name}") as report:
                    rows.append({"variant": variant.name, **self._score(variant, report)})
                failures.succeed(self.run, variant.name, "quality")
            except (StageError, OSError) as error:
                failures.give_up(self.run, variant.name, "quality", error)
                rows.append({"variant": variant.name, "error": str(error)})
        return pd.DataFrame(rows)

    def _windows(self, data: ReferenceSet, variant: str) -> Windows:
        tokenizer, study = self._entries[variant]["tokenizer"], self.study
        runtime, path = runtime_of(study.variant(variant)), Path(tokenizer["path"])
        file = TokenizerFile(runtime, path, tokenizer["sha256"], study.trust_remote_code)
        return token_windows(data, study.seed, file)

    def _recipe(self, data: ReferenceSet, name: str, target: Target) -> Recipe:
        if target.task == "embed":
            return jobs.embedding_recipe(data)
        if isinstance(target, Build) and target.encoder:
            return jobs.classifier_recipe(data, target.encoder.labels)
        if data.spec.kind != "text":
            return jobs.language_recipe(data)
        if not isinstance(target, Build):
            return jobs.span_recipe(data, self.study.seed)
        windows, reference = self._windows(data, name), str(self.study.reference)
        if name == reference:
            return jobs.window_recipe(windows, cache_dir("states") / target.key, is_reference=True)
        if self._states is None:
            return jobs.window_recipe(windows, None, is_reference=False)
        theirs, models = self._windows(data, reference), self.run.manifest["models"]
        sizes = {models[self.study.variant(each).model]["shape"]["vocabulary"] for each in (name, reference)}
        alike = len(sizes) == 1 and windows.tokens.tobytes() == theirs.tokens.tobytes()
        return jobs.window_recipe(windows, self._states if alike else None, is_reference=False)

    def _store(self, target: Target, job: Job) -> Store:
        root = cache_dir("scores") if isinstance(target, Build) else self.run.work / "scores"
        options = {
            key: value.name if isinstance(value, Path) else value for key, value in job.options.items()
        }
        return Store(root / digest(SCORING_VERSION, target.key, job.method, options))

    @staticmethod
    def _missing(job: Job, store: Store) -> dict[str, object]:
        states = ReferenceStates(job.options["states"]) if job.options.get("is_reference") else None
        keyed = {digest(entry): entry for entry in job.inputs}
        return {
            key: entry
            for key, entry in keyed.items()
            if key not in store.rows or (states and not states.has(entry[1]))
        }

    def _target(self, variant: Variant) -> Target:
        return target_of(variant, self.run)

    def _plan(
        self, variant: Variant
    ) -> tuple[Target, dict[str, Recipe], dict[str, list[Store]], list[Pending]]:
        """By set, its recipe and stores; and the batches that no store holds yet. A cluster shares those out."""
        target = self._target(variant)
        recipes = {data.spec.name: self._recipe(data, variant.name, target) for data in self.sets}
        stores = {name: [self._store(target, job) for job in recipe.jobs] for name, recipe in recipes.items()}
        pending: list[Pending] = []
        for name, recipe in recipes.items():
            for job, store in zip(recipe.jobs, stores[name], strict=True):
                missing = self._missing(job, store)
                for start in range(0, len(missing), job.batch_size):
                    keys = list(missing)[start : start + job.batch_size]
                    pending.append(
                        (name, store, keys, Batch(job.method, job.options, [missing[key] for key in keys]))
                    )
        return target, recipes, stores, pending

    def _score(self, variant: Variant, report: Report) -> dict[str, int]:
        target, recipes, stores, pending = self._plan(variant)
        if pending:
            self._compute(variant.name, target, pending, report)
        scored = {}
        for name, recipe in recipes.items():
            if (name, variant.name) not in self._unavailable:
                pairs = zip(recipe.jobs, stores[name], strict=True)
                scored[name] = recipe.assemble(
                    *([store.rows[digest(each)] for each in job.inputs] for job, store in pairs)
                )
        for name, own in scored.items():
            self._scored[name][variant.name] = replace(own, model=self._entries[variant.name]["model"])
        if variant.name == self.study.reference and isinstance(target, Build):
            self._states = cache_dir("states") / target.key
        computed = sum(len(keys) for _, _, keys, _ in pending)
        total = sum(len(job.inputs) for recipe in recipes.values() for job in recipe.jobs)
        return {"computed": computed, "reused": total - computed}

    def _compute(self, variant: str, target: Target, pending: list[Pending], report: Report) -> None:
        batches = [batch for *_, batch in pending]
        sizes = [len(str(batch.inputs)) for batch in batches]  # a fair guide to the time that each takes
        done, total = 0, sum(sizes)
        with (
            running(target, self.run),
            closing(
                worker.stream("evalkit.stages.quality.tasks:score", target=target, batches=batches)
            ) as results,
        ):
            for (name, store, keys, _), size, result in zip(pending, sizes, results, strict=False):
                if isinstance(result, Unavailable):
                    self._unavailable[name, variant] = result.reason
                else:
                    store.add(keys, result)
                done += size
                report(done / total)
            self._notes += [Note(f"{variant}: {note}") for note in next(results)]
