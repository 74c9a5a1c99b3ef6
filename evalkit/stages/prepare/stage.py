"""The steps of the quantize stage."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from evalkit.core import host
from evalkit.core.errors import InputError, StageError
from evalkit.core.files import cached_json, digest
from evalkit.core.progress import Report, progress
from evalkit.core.units import show_bytes
from evalkit.models.defaults import Lineup, fits, room_bytes, scoring_bytes
from evalkit.models.gguf_file import gguf_sha256, read_header, shards
from evalkit.models.source import Source
from evalkit.run import Note, Run, failures
from evalkit.runtimes import worker
from evalkit.runtimes.build import Build
from evalkit.runtimes.identity import EXTRA_FOR, runtime_key
from evalkit.runtimes.targets import twin_of
from evalkit.stages.prepare import ggufs
from evalkit.stages.prepare.conversion import Finding, check_conversion
from evalkit.study import Variant
from evalkit.study.variants import GGUF_BITS, TORCH_BITS

FAULTS = (StageError, InputError, OSError)  # what costs one variant, and not the run


class Preparation:
    """Take the steps in order: `fetch`, `convert`, `build`."""

    def __init__(self, lineup: Lineup, run: Run, token_prices: dict[str, tuple[float, float]]) -> None:
        self.lineup, self.study, self.run = lineup, lineup.study, run
        self._token_prices = token_prices
        self._sources = {source.name: source for source in lineup.sources.values()}
        self._hashes: dict[str, str] = {}
        self._findings: dict[str, list[Finding]] = {}
        self._unfetched: dict[str, str] = {}  # by model: why none of its variants can be built
        self._unconverted: dict[str, str] = {}  # by model: why none can on llama.cpp
        self._checked_all = False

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

    def convert(self) -> pd.DataFrame:
        """Convert each checkpoint that llama.cpp is to run, and check it. A row for each finding."""
        if not (self._hashes or self._unfetched):
            self.fetch()
        self._unconverted, self._checked_all = {}, True
        on_llama = (variant for variant in self.study.variants if variant.runtime == "llama.cpp")
        for name in dict.fromkeys(str(variant.model) for variant in on_llama):
            if name in self._unfetched:
                continue
            try:
                with host.cpu_turn(alone=False), progress(f"Converting and checking {name}") as report:
                    self._findings[name] = self._checked(self._sources[name], report)
            except FAULTS as error:
                self._unconverted[name] = f"The conversion to GGUF failed. {error}"
                continue
            faults = " ".join(finding.detail for finding in self._findings[name] if finding.result == "fault")
            if faults and not self.study.allow_conversion_faults:
                cure = "To measure it all the same, set allow_conversion_faults: true."
                self._unconverted[name] = f"Conversion fault. {faults} {cure}"
        rows = [(name, *finding) for name, findings in self._findings.items() for finding in findings]
        return pd.DataFrame(rows, columns=["model", *Finding._fields])

    def build(self, *, check: bool = True) -> pd.DataFrame:
        """Make every variant, and write variants.csv. The conversion is checked first, if it has not been."""
        if check and not self._checked_all:
            self.convert()
        rows, entries = [], {}
        for variant in self.study.variants:
            row, entries[variant.name] = self._outcome(variant)
            place = {"variant": variant.name, "machine": self.study.machine.name, "model": variant.model}
            settings = {"runtime": variant.runtime, "precision": variant.precision, "device": variant.device}
            kv_cache = variant.kv_cache if variant.runtime == "llama.cpp" else None
            rest = {
                "task": self.lineup.task(variant),
                "kv_cache": kv_cache,
                "tensor_types": None,
                "failed_in": None,
            }
            rows.append(place | settings | rest | row)
        for variant in self.study.variants:
            if twin := twin_of(variant, entries):
                entries[variant.name]["model"] = entries[twin]["model"]
        models = {
            name: {"sha256": self._hashes.get(name), "shape": asdict(source.shape)}
            | {"commit": source.repo and source.repo.commit}
            for name, source in self._sources.items()
        }
        findings = [(name, *finding) for name, found in self._findings.items() for finding in found]
        if _keys(entries) != _keys(self.run.manifest.get("variants", {})):  # other weights, or another build
            self.run.discard("quality")
            self.run.discard("speed")
        self.run.write_records("conversion", pd.DataFrame(findings, columns=["model", *Finding._fields]))
        failures.remember(self.run)
        self.run.update_manifest(models=models, variants=entries)
        failures.write_variants(self.run, pd.DataFrame(rows))
        self.run.set_notes("quantize", self._notes())
        return self.run.table("variants")

    def _original(self, source: Source) -> Source | None:
        """The checkpoint behind a source: itself, or the study's where a ready-made GGUF has its shape."""
        if not source.header:
            return source
        own = self._sources.get(self.study.model or "")
        return own if own and not own.header and own.shape.matches(source.shape) else None

    def _plain_build(self, source: Source, runtime: str, path: Path, precision: str) -> Build:
        encoder = (self._original(source) or source).encoder
        trust = self.study.trust_remote_code
        return Build(runtime, str(path), precision, source.shape.task, source.shape.context,
                     trust_remote_code=trust, encoder=encoder)  # fmt: skip

    def _checked(self, source: Source, report: Report) -> list[Finding]:
        path, original = ggufs.converted(source, self.study), self._original(source)
        report(0.5)
        if original is None or original.name in self._unfetched:
            return [
                Finding("all", "not checked", "There is no original checkpoint to check this GGUF against.")
            ]
        reason = (
            None if fits(original, "fp32", "cpu") else "the original does not fit in this machine's memory"
        )
        if source.header and source.header.precision not in ggufs.UNQUANTIZED:
            reason = "the file is already quantized"
        theirs = self._plain_build(original, "transformers", original.fetch(), "fp32")
        ours = self._plain_build(source, "llama.cpp", path, "f16")
        runtimes = [runtime_key(build.runtime, "cpu") for build in (theirs, ours)]
        key = digest(self._hashes[original.name], gguf_sha256(path), runtimes, reason)
        return [
            Finding(*row)
            for row in cached_json("checks", key, lambda: check_conversion(theirs, ours, reason))
        ]

    def _outcome(self, variant: Variant) -> tuple[dict[str, Any], dict[str, Any]]:
        """The variant's own cells of variants.csv, and its entry in the manifest."""
        if variant.endpoint:
            # It counts as one of the study's models only if it goes by that model's name.
            model = self._hashes.get(variant.model or "") or variant.model or variant.endpoint
            entry = {"usd_per_mtok": list(self._token_prices.get(variant.name, ())), "model": model}
            return {"status": "ok"}, entry
        source = self.lineup.sources[variant.name]
        lost = {"status": "failed", "failed_in": "quantize"}
        need, room = scoring_bytes(source, variant.precision), room_bytes(variant.device)
        if need > room and not variant.gpu_layers:
            return lost | {
                "status": "skipped",
                "error": f"It needs about {show_bytes(need)}, and {show_bytes(room)} is usable.",
            }, {}
        unconverted = self._unconverted.get(source.name) if variant.runtime == "llama.cpp" else None
        if error := self._unfetched.get(source.name) or unconverted:
            return lost | {"error": error}, {}
        try:
            with host.cpu_turn(alone=False), progress(f"Building {variant.name}") as report:
                make = self._gguf if variant.runtime == "llama.cpp" else self._checkpoint
                build, content, cells = make(variant, source, report)
        except FAULTS as error:
            return lost | {"error": str(error)}, {}
        placed = {"device": variant.device, "gpu_layers": variant.gpu_layers, "kv_cache": variant.kv_cache}
        runtime = runtime_key(variant.runtime, str(variant.device), build.precision)
        build = replace(build, **placed, key=digest(content, build.precision, build.encoder, placed, runtime))  # type: ignore[arg-type]
        original = self._original(source) or source
        shares = ", ".join(
            f"{kind} {share:.0%}" for kind, share in cells.pop("types").items() if share >= 0.005
        )
        return {"status": "ok", "precision": build.precision, "tensor_types": shares, **cells}, {
            "build": build.dump(),
            "sha256": content,
            "model": self._hashes[self._kin(original).name],
            "tokenizer": {"path": str(source.tokenizer_path()), "sha256": source.tokenizer_sha256()},
        }

    def _kin(self, source: Source) -> Source:
        """GGUF files of one shape, that give themselves one name, are taken for one model."""
        if not source.header:
            return source
        name = source.header.metadata.get("general.name")
        return next(
            other
            for other in self._sources.values()
            if other.header and other.name in self._hashes
            if other.shape.matches(source.shape) and other.header.metadata.get("general.name") == name
        )

    def _gguf(self, variant: Variant, source: Source, report: Report) -> tuple[Build, str, dict[str, Any]]:
        direct = variant.precision if variant.precision in ggufs.UNQUANTIZED else "f16"
        path = ggufs.converted(source, self.study, direct)
        base = self._plain_build(source, "llama.cpp", path, read_header(path).precision)
        if variant.precision not in (None, base.precision):
            path = ggufs.quantized(path, str(variant.precision), ggufs.importance(variant, base, report))
        header = read_header(path)
        cells = {
            "size_bytes": sum(file.stat().st_size for file in shards(path)),
            "bits_per_weight": round(8 * header.weights_bytes / header.parameters, 3),
            "types": header.tensor_types,
        }
        build = replace(base, path=str(path), precision=variant.precision or base.precision)
        return build, gguf_sha256(path), cells

    def _checkpoint(self, variant: Variant, source: Source, _: Report) -> tuple[Build, str, dict[str, Any]]:
        precision, content, count = str(variant.precision), self._hashes[source.name], source.shape.parameters
        build = self._plain_build(source, "transformers", source.fetch(), precision)
        size_bytes, types = round(count * TORCH_BITS[precision] / 8), {precision: 1.0}
        if precision in EXTRA_FOR:  # quantized while it loads, so only loading tells its size
            placed = replace(build, device=str(variant.device))
            size_bytes, types = cached_json(
                "checks",
                digest(content, precision, runtime_key("transformers", placed.device, precision)),
                lambda: worker.call("evalkit.runtimes.torch.loading:weigh", build=placed),
            )
        return (
            build,
            content,
            {"size_bytes": size_bytes, "bits_per_weight": round(8 * size_bytes / count, 3), "types": types},
        )

    def _notes(self) -> list[Note]:
        notes = [
            Note(f"{name}: {finding.detail}", warning=finding.result == "fault")
            for name, findings in self._findings.items()
            for finding in findings
            if finding.result != "same" and name not in self._unconverted
        ]
        for variant in self.study.variants:
            header = self.lineup.sources[variant.name].header if not variant.endpoint else None
            if header and header.precision not in (*ggufs.UNQUANTIZED, variant.precision or header.precision):
                notes.append(
                    Note(f"{variant.name} was quantized from {header.precision}, so it bears both losses.")
                )
            precision = variant.precision or (header.precision if header else "f32")
            if variant.name == self.study.reference and (TORCH_BITS | GGUF_BITS).get(precision, 0) < 16:
                text = f"The reference, {variant.name}, is itself quantized. Its own loss is unknown."
                notes.append(Note(text, warning=True))
        return notes


def _keys(entries: dict[str, Any]) -> dict[str, str]:
    return {name: entry["build"]["key"] for name, entry in entries.items() if "build" in entry}
