"""What runs on a node: the ordinary stages, in a scratch folder, with the node's own cache."""

import os
import platform
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from evalkit.core import host
from evalkit.core.errors import InputError, StageError
from evalkit.core.files import file_sha256
from evalkit.core.progress import FILE_VARIABLE
from evalkit.inputs.sets import ReferenceSet
from evalkit.run import Note, Run
from evalkit.run.findings import StoredFindings
from evalkit.runtimes import worker
from evalkit.runtimes.runtime import Build, runtime_named, versions
from evalkit.stages.prepare.defaults import resolve
from evalkit.stages.prepare.stage import Preparation, build_variant
from evalkit.stages.speed.stage import Benchmark
from evalkit.study import Study
from evalkit.tasks.methods import SCORE, Batch, Computed
from evalkit.workflows.cluster.transfers import Upload, Uploads, as_on_driver, unpacked

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Unfit(Exception):
    """This node cannot make the very build that is being measured. Another may."""


class Timed(NamedTuple):
    """What the speed stage leaves in a run folder."""

    variants: pd.DataFrame
    speed: pd.DataFrame
    records: dict[str, pd.DataFrame]
    notes: list[Note]


def run_benchmark(study: Study, run: Run, prompts: ReferenceSet | None) -> Timed:
    run.discard("speed")
    before = set(run.path.glob("records/*.parquet"))
    benchmark = Benchmark(study, run, prompts)
    for step in (benchmark.plan, benchmark.measure, benchmark.summarize):
        step()
    written = set(run.path.glob("records/*.parquet")) - before
    records = {file.stem: run.records(file.stem) for file in written}
    return Timed(run.table("variants"), run.table("speed"), records, StoredFindings(run).notes("speed"))


class Agent:
    """A Ray actor that holds a whole node. Long work is a generator, which the driver draws from."""

    def __init__(self) -> None:
        os.environ[FILE_VARIABLE] = os.devnull
        self._work: Iterator[Any] = iter(())
        self._builds: dict[str, Build] = {}  # by key

    def describe(self) -> dict[str, Any]:
        box = _BOOT_ID.read_text() if _BOOT_ID.exists() else platform.node()  # shared by containers
        return {"hardware": host.hardware(), "versions": versions(), "box": box}

    def runtime_keys(self, builds: Sequence[tuple[str, str, str]]) -> list[str]:
        return [runtime_named(name).fingerprint(*placed) for name, *placed in builds]

    def lacks(self, upload: Upload) -> list[str]:
        files = {name: upload.depot / name for name in upload.hashes}
        return [
            name
            for name, file in files.items()
            if not file.is_file() or file_sha256(file) != upload.hashes[name]
        ]

    def receive(self, upload: Upload, name: str, offset: int, content: bytes) -> None:
        """A piece of a file. An empty one ends it."""
        target = upload.depot / name
        partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("ab" if offset else "wb") as file:
            file.write(content)
        if not content:
            partial.replace(target)
            if file_sha256(target) != upload.hashes[name]:
                raise InputError(f"{upload.origin.parent / name} changed during the run. Run it again.")

    def begin(self, work: str, arguments: dict[str, Any]) -> None:
        if isinstance(self._work, Generator):
            self._work.close()
        works: dict[str, Callable[..., Iterator[Any]]] = {
            "quantize": self._quantize,
            "score": self._score,
            "time": self._time,
        }
        self._work = works[work](**arguments)

    def draw(self) -> Any:
        """The work's next result; None at its end."""
        return next(self._work, None)

    def _quantize(self, study: Study, uploads: Uploads, prices: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with tempfile.TemporaryDirectory() as folder:
            run = Run(folder)
            preparation = Preparation(resolve(unpacked(study, uploads)), run, prices)
            for step in (preparation.fetch, preparation.convert, preparation.build):
                step()
            tables = {"variants": run.table("variants"), "conversion": run.records("conversion")}
            yield {
                "manifest": as_on_driver(run.info.dump(), uploads),
                **{name: rows.map(as_on_driver, uploads=uploads) for name, rows in tables.items()},
            }

    def _build(self, study: Study, uploads: Uploads, name: str, key: str) -> Build:
        """The key covers the weights, the runtime's build and the device."""
        if key not in self._builds:
            try:
                build = build_variant(unpacked(study, uploads), name)[0]
            except (StageError, InputError, OSError) as error:
                raise Unfit(f"A node could not build {name}: {error}") from None
            if build.key != key:
                raise Unfit(f"A node built other weights for {name}. Run the quantize stage again.")
            self._builds[key] = build
        return self._builds[key]

    def _score(
        self, study: Study, uploads: Uploads, variant: str, keys: dict[str, str], batches: list[Batch]
    ) -> Iterator[Computed]:
        """The batches are of one method."""
        build, reference = self._build(study, uploads, variant, keys[variant]), str(study.reference)
        with host.cpu_turn(alone=False):
            # The reference's files stay on the node that made them, so another makes them anew.
            if first := batches[0].method.reads_files_of:
                lacking = [Batch(first, batch.inputs) for batch in batches if first.lacks(batch.inputs)]
                if lacking:
                    theirs = self._build(study, uploads, reference, keys[reference])
                    list(worker.stream(SCORE, target=theirs, batches=lacking))
            yield from worker.stream(SCORE, target=build, batches=batches)

    def _time(
        self, study: Study, uploads: Uploads, files: dict[str, bytes], prompts: ReferenceSet | None
    ) -> Iterator[dict[str, bytes] | Timed]:
        """`files` are of the driver's run folder. Yields those that each finished round changes, then Timed."""
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
            run = Run(folder)
            for name, content in files.items():
                (run.path / name).parent.mkdir(parents=True, exist_ok=True)
                (run.path / name).write_bytes(content)
            entries = {name: entry.dump() for name, entry in run.info.variants.items()}
            for name, key in run.info.build_keys.items():
                entries[name]["build"] = self._build(study, uploads, name, key).dump()
            run.update_manifest(variants=entries)
            local = study.model_copy(update={"variants": [v for v in study.variants if not v.remote]})
            sent = {file: file.stat().st_mtime_ns for file in run.work.glob("speed/*.json")}
            timing = pool.submit(run_benchmark, local, run, prompts)
            while True:
                done = wait([timing], 0.5).done
                for file in run.work.glob("speed/*.json"):
                    if sent.get(file) != (changed := file.stat().st_mtime_ns):
                        sent[file] = changed
                        yield {str(file.relative_to(run.path)): file.read_bytes()}
                if done:
                    break
            yield timing.result()
