"""The steps of the quantize stage."""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import pandas as pd

from evalkit.core import host
from evalkit.core.errors import InputError, StageError
from evalkit.core.files import cached_json, digest
from evalkit.core.progress import Report, progress
from evalkit.core.units import show_bytes
from evalkit.models.gguf_file import UNQUANTIZED
from evalkit.models.kinds import ModelKind
from evalkit.models.source import Source
from evalkit.run import Note, Run, failures
from evalkit.run.manifest import Manifest, TokenPrices, VariantEntry
from evalkit.runtimes.calibration import sample_requests
from evalkit.runtimes.runtime import Artifact, Build, ConversionCheck, Runtime, room_bytes, runtime_of
from evalkit.runtimes.targets import served_entry
from evalkit.stages.prepare.conversion import check_conversion
from evalkit.stages.prepare.defaults import resolve
from evalkit.stages.prepare.resolved import ResolvedStudy, fits, scoring_bytes
from evalkit.stages.steps import Stage, step
from evalkit.study import Study, Variant

FAULTS = (StageError, InputError, OSError)  # what costs one variant, and not the run
Conversion = tuple[str, str]  # a model, and the runtime that it is converted for
Cells = dict[str, Any]  # of variants.csv


class Preparation(Stage):
    """Take the steps in order: `fetch`, `convert`, `build`."""

    kept = "The files that were downloaded and built are kept"

    def __init__(self, resolved: ResolvedStudy, run: Run, token_prices: dict[str, TokenPrices]) -> None:
        super().__init__(resolved.study, run)
        self.resolved = resolved
        self._token_prices = token_prices
        self._sources = {source.name: source for source in resolved.sources.values()}
        self._hashes: dict[str, str] = {}
        self._checks: dict[Conversion, list[ConversionCheck]] = {}
        self._unfetched: dict[str, str] = {}  # by model: why none of its variants can be built
        self._unconverted: dict[Conversion, str] = {}  # why none can on that runtime
        self._checked_all = False
        self._remarks: dict[str, Sequence[str]] = {}  # by variant: its runtime's

    @step
    def fetch(self) -> pd.DataFrame:
        """Download what is not cached, and hash it. A row for each model."""
        rows, self._unfetched = [], {}
        for name, source in self._sources.items():
            try:
                with progress(f"Fetching {name}"):
                    self._hashes[name] = source.sha256()
            except FAULTS as error:
                self._unfetched[name] = str(error)
            rows.append({"model": name, **asdict(source.shape), "sha256": self._hashes.get(name)})
        return pd.DataFrame(rows)

    @step
    def convert(self) -> pd.DataFrame:
        """Convert each checkpoint that a runtime needs in its own format, and check it. A row for each finding."""
        if self._sources.keys() - self._hashes.keys() - self._unfetched.keys():
            self.fetch()
        self._unconverted, self._checked_all = {}, False
        for runtime, variants in self.resolved.by_runtime().items():
            for name in dict.fromkeys(source.name for _, source in variants):
                if runtime.converts_to and name not in self._unfetched:
                    self._convert(runtime, name)
        self._checked_all = True
        return self._check_table()

    @step
    def build(self, *, check: bool = True) -> pd.DataFrame:
        """Make every variant, and write variants.csv. The conversion is checked first, if it has not been."""
        if check and not self._checked_all:
            self.convert()
        rows, entries = [], {}
        for variant in self.study.variants:
            cells, entries[variant.name] = self._outcome(variant)
            rows.append(variant_row(variant, self.study.machine.name, self.resolved.kind(variant)) | cells)
        for variant in self.study.variants:
            if variant.remote or (variant.same_model_as and entries[variant.name]):
                entries[variant.name] = served_entry(variant, self.study, entries)
        if Manifest(variants=entries).build_keys != self.run.info.build_keys:  # other weights or runtime
            self.run.discard("quality")
            self.run.discard("speed")
        self.run.write_records("conversion", self._check_table())
        failures.remember(self.run)
        self.run.update_manifest(models=self.models, variants=entries)
        failures.write_variants(self.run, pd.DataFrame(rows))
        self.run.set_notes("quantize", self._notes())
        return self.run.table("variants")

    @property
    def models(self) -> dict[str, dict[str, Any]]:
        """As the manifest has them."""
        return {
            name: {"sha256": self._hashes.get(name), "shape": asdict(source.shape)}
            | {"commit": source.repo and source.repo.commit}
            for name, source in self._sources.items()
        }

    def build_one(self, variant: Variant, source: Source) -> tuple[Cells, VariantEntry]:
        """Its row of variants.csv and its entry in the manifest, and neither is written. It need not be the study's."""
        self.resolved.sources[variant.name], runtime = source, runtime_of(variant)
        if source.name not in self._sources:
            self._sources[source.name] = source
            self.fetch()
        checked = (source.name, runtime.name) in self._checks.keys() | self._unconverted.keys()
        if runtime.converts_to and not checked and source.name not in self._unfetched:
            self._convert(runtime, source.name)
        cells, entry = self._outcome(variant)
        return variant_row(variant, self.study.machine.name, source.shape.kind) | cells, entry

    def _convert(self, runtime: Runtime, model: str) -> None:
        conversion = model, runtime.name
        try:
            with host.cpu_turn(alone=False), progress(f"Converting and checking {model}") as report:
                checks = self._checks[conversion] = self._checked(runtime, self._sources[model], report)
        except FAULTS as error:
            self._unconverted[conversion] = f"The conversion to {runtime.converts_to} failed. {error}"
            return
        faults = " ".join(each.detail for each in checks if each.result == "fault")
        if faults and not self.study.allow_conversion_faults:
            cure = "To measure it all the same, set allow_conversion_faults: true."
            self._unconverted[conversion] = f"Conversion fault. {faults} {cure}"

    def _checked(self, runtime: Runtime, source: Source, report: Report) -> list[ConversionCheck]:
        path, original = runtime.convert(source, self.study), self._original(source)
        report(0.5)
        if original is None or original.name in self._unfetched:
            why = f"There is no original checkpoint to check this {runtime.converts_to} against."
            return [ConversionCheck("all", "not checked", why)]
        as_published = Variant.model_validate(original.shape.kind.published)
        reason = (
            None if fits(as_published, original) else "the original does not fit in this machine's memory"
        )
        if (source.header and source.header.precision not in UNQUANTIZED) or source.exported.startswith(
            "int"
        ):
            reason = "the file is already quantized"
        theirs = Build.of(runtime_of(as_published), original, original.fetch(), as_published.name, self.study)
        ours = replace(Build.of(runtime, source, path, "unquantized", self.study), encoder=original.encoder)
        runtimes = [build.runtime.fingerprint("cpu") for build in (theirs, ours)]
        kind = source.shape.kind
        requests = sample_requests(self.study, kind, 500 if kind.tabular else 3) if kind.own_requests else []
        key = digest(self._hashes[original.name], runtime.sha256(path), runtimes, reason, *requests)
        rows = cached_json("checks", key, lambda: check_conversion(theirs, ours, reason, requests))
        return [ConversionCheck(*row) for row in rows]

    def _check_table(self) -> pd.DataFrame:
        rows = [(model, *each) for (model, _), checks in self._checks.items() for each in checks]
        return pd.DataFrame(rows, columns=["model", *ConversionCheck._fields])

    def _original(self, source: Source) -> Source | None:
        """The checkpoint behind a source: itself, or the study's where a ready-made file has its shape."""
        if not (source.header or source.exported):
            return source
        own = self._sources.get(self.study.model or "")
        return own if own and not (own.header or own.exported) and own.shape.matches(source.shape) else None

    def _outcome(self, variant: Variant) -> tuple[Cells, VariantEntry]:
        """What building the variant adds to its row, and its entry in the manifest."""
        if variant.remote:
            # It counts as one of the study's models only if it goes by that model's name.
            model = self._hashes.get(variant.model or "") or variant.model or variant.endpoint
            if not (prices := self._token_prices.get(variant.name)):
                return {}, VariantEntry(usd_per_mtok=[], model=model)
            return {}, VariantEntry(
                usd_per_mtok=list(prices[:2]),
                price_tiers=prices.tiers,
                usd_per_request=prices.usd_per_request,
                model=model,
            )
        source = self.resolved.sources[variant.name]
        need, room = scoring_bytes(variant, source), room_bytes(variant.device, variant.gpus_per_replica)
        if need > room and not variant.gpu_layers:
            return _lost(f"It needs about {show_bytes(need)}, and {show_bytes(room)} is usable.", "skipped")
        if why := self._unfetched.get(source.name) or self._unconverted.get((source.name, variant.runtime)):
            return _lost(why)
        # A ready-made file is run as its original would be, where that is known.
        encoder = (self._original(source) or source).encoder
        encoder = encoder and replace(encoder, prompts=encoder.prompts | variant.prefixes)
        source = replace(source, encoder=encoder)
        try:
            with host.cpu_turn(alone=False), progress(f"Building {variant.name}") as report:
                artifact = runtime_of(variant).build(variant, source, self.study, report)
        except FAULTS as error:
            return _lost(str(error))
        self._remarks[variant.name] = artifact.notes
        shares = (f"{kind} {share:.0%}" for kind, share in artifact.tensor_types.items() if share >= 0.005)
        return {
            "precision": artifact.precision,
            "tensor_types": ", ".join(shares),
            "size_bytes": artifact.size_bytes or None,
            "bits_per_weight": round(artifact.bits_per_weight, 3),
        }, self._entry(variant, source, artifact)

    def _entry(self, variant: Variant, source: Source, artifact: Artifact) -> VariantEntry:
        runtime, tokenizer = runtime_of(variant), self.resolved.tokenizer(variant)
        placed: dict[str, Any] = variant.model_dump(include={"device", "gpu_layers", "kv_cache"})
        placed |= variant.model_dump(include={"thinking"}, exclude_none=True)
        placed |= variant.model_dump(include={"gpus_per_replica"}, exclude_defaults=True)
        if artifact.depends_on_batch or artifact.entry:
            placed |= {
                "scoring_batch": self.study.speed_of(variant).slots or source.shape.kind.slots,
                "entry": artifact.entry,
            }
        fingerprint = runtime.fingerprint(str(variant.device), artifact.precision) + artifact.edition
        if source.is_file:  # the files that say how its inputs are made are no part of it
            fingerprint += tokenizer.key
        key = digest(artifact.sha256, artifact.precision, source.encoder, placed, fingerprint)
        build = Build.of(runtime, source, artifact.path, artifact.precision, self.study)
        return VariantEntry(
            build=replace(build, **placed, key=key).dump(),
            sha256=artifact.sha256,
            model=self._hashes[self._kin(self._original(source) or source).name],
            tokenizer={"path": str(tokenizer.path), "sha256": tokenizer.key},
        )

    def _kin(self, source: Source) -> Source:
        """GGUF files of one shape, that give themselves one name, are taken for one model."""
        if source.exported:  # likewise ONNX files with the same settings
            return next(
                other for other in self._sources.values()
                if other.exported and other.name in self._hashes and other.folder == source.folder
            )  # fmt: skip
        if not source.header:
            return source
        name = source.header.metadata.get("general.name")
        return next(
            other
            for other in self._sources.values()
            if other.header and other.name in self._hashes
            if other.shape.matches(source.shape) and other.header.metadata.get("general.name") == name
        )

    def _notes(self) -> list[Note]:
        notes = [
            Note(f"{model}: {each.detail}", warning=each.result == "fault")
            for (model, runtime), checks in self._checks.items()
            for each in checks
            if each.result != "same" and (model, runtime) not in self._unconverted
        ]
        for variant in self.study.variants:
            name, source = variant.name, self.resolved.sources.get(variant.name)
            of_file = source.header.precision if source and source.header else None
            precision = variant.precision or of_file or (source and source.exported)
            notes += [Note(f"{name}: {remark}") for remark in self._remarks.get(name, ())]
            if of_file not in (None, *UNQUANTIZED, precision):
                notes.append(Note(f"{name} was quantized from {of_file}, so it bears both losses."))
            if (
                name == self.study.reference
                and precision
                and runtime_of(variant).precisions.get(precision, 16 * (precision in ("fp16", "bf16"))) < 16
            ):
                text = f"The reference, {name}, is itself quantized. Its own loss is unknown."
                notes.append(Note(text, warning=True))
        return notes


def variant_row(variant: Variant, machine: str, kind: ModelKind) -> Cells:
    """Of variants.csv, before the variant is built."""
    return {
        "variant": variant.name,
        "machine": machine,
        "model": variant.model,
        "runtime": variant.runtime,
        "precision": variant.precision,
        "device": variant.device,
        "task": kind.name,
        "kv_cache": variant.kv_cache if "kv_cache" in runtime_of(variant).keys else None,
        "tensor_types": None,
        "failed_in": None,
        "status": "ok",
    }


def _lost(error: str, status: str = "failed") -> tuple[Cells, VariantEntry]:
    return {"status": status, "failed_in": "quantize", "error": error}, VariantEntry()


def build_variant(study: Study, name: str) -> tuple[Build, str]:
    """On a machine that did not run the quantize stage. The conversion is not checked again, so compare the
    SHA-256 that comes with the build."""
    resolved = resolve(study)
    alone = resolved.study.model_copy(update={"variants": [resolved.study.variant(name)]})
    with tempfile.TemporaryDirectory() as folder:
        preparation = Preparation(replace(resolved, study=alone), Run(folder), {})
        preparation.fetch()
        row = preparation.build(check=False).iloc[0]
        entry = preparation.run.info.variants[name]
        if not entry.build:
            raise StageError(row["error"])
        return Build.restore(entry.build), str(entry.sha256)
