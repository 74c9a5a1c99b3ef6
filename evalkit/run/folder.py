"""The run folder: its tables, records and manifest. Stages talk to each other only through it."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from evalkit.core.errors import InputError
from evalkit.core.files import atomic, write_json
from evalkit.run.findings import store_findings
from evalkit.run.manifest import Entry, Manifest

Folder = str | os.PathLike[str]

FORMAT_VERSION = 1
SETTLED_VARIABLE = "EVALKIT_SETTLED_RUN"  # the folder that the pipeline has checked a study into

# The columns that outside programs rely on. A table may have more, after these.
TABLES = {
    "variants": "variant machine model runtime precision size_bytes bits_per_weight status error",
    "quality": "variant machine set metric value low high n delta delta_low delta_high",
    "gates": "variant machine set metric verdict items_needed",
    "speed": "variant machine scenario threads concurrency batch_size offered_rps metric value low high n "
    "evidence",
    "cost": "candidate variant machine offer replicas utilization usd_per_month usd_per_month_low "
    "usd_per_month_high usd_per_1k_requests evidence verdict failed_gate reason",
}
_COLUMNS = TABLES | {  # only some runs have these
    "confirm": "candidate replicas server offered_rps metric value low high n predicted target verdict",
    "estimates": "candidate offer gpus_per_replica concurrency ttft_ms tpot_ms tpot_ms_low tpot_ms_high memory_bytes",
    "services": "service candidate replicas usd_per_month",
}
_MEASURED = {  # by stage: its tables, and its records
    "quantize": ("variants", "conversion"),
    "quality": ("quality gates", "items refused"),
    "speed": ("speed", "requests steps engines lengths"),
}
_MAIN_TABLES = {stage: tables.split()[0] for stage, (tables, _) in _MEASURED.items()}
_NAMES = (
    "variant",
    "machine",
    "model",
    "set",
    "candidate",
    "offer",
    "service",
)  # text even where they look like 007
_COUNTS = ("size_bytes", "n", "items_needed", "threads", "concurrency", "batch_size", "replicas")
_FORMULA = r"^('*[=+\-@\t\r])"  # what a spreadsheet would run


class Note(NamedTuple):
    text: str
    warning: bool = False  # it could change the answer


class Notes(list[Note]):
    def _repr_html_(self) -> str:
        lines = (f"<li>{'<b>Warning.</b> ' * note.warning}{escape(note.text)}</li>" for note in self)
        return (
            f'<ul class="mathjax_ignore tex2jax_ignore">{"".join(lines)}</ul>' if self else "<p>No notes.</p>"
        )

    def __repr__(self) -> str:
        return "\n".join(f"{'Warning. ' * note.warning}{note.text}" for note in self) or "No notes."


class Run:
    """One run folder. Every write is atomic, so a reader never sees half a file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def previous_report(self) -> Path:
        return self.path / "report.previous.html"

    @property
    def report_notebook(self) -> Path:
        """As it was executed for the report."""
        return self.path / "notebooks" / "05_report.ipynb"

    @property
    def changed_answers(self) -> Path:
        """Beside the report, where that cannot hold them all in full."""
        return self.path / "changed_answers.html"

    @property
    def resolved_study(self) -> Path:
        return self.path / "resolved.yaml"

    @property
    def work(self) -> Path:
        """What a resumed run needs, and a reader does not."""
        return self.path / ".work"

    @property
    def under_pipeline(self) -> bool:
        """Whether this process is a kernel that `evalkit run` or `decide` started for this folder."""
        return os.environ.get(SETTLED_VARIABLE) == str(self.path)

    @property
    def manifest(self) -> dict[str, Any]:
        """manifest.json as it is, for users. It is empty in a folder that holds no run yet."""
        manifest = self._read_json("manifest.json")
        if manifest.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {manifest['format_version']}, and this evalkit reads up to "
                f"{FORMAT_VERSION}. Upgrade evalkit to open it."
            )
        return manifest

    @property
    def info(self) -> Manifest:
        """`manifest`, typed."""
        with _whole(self.path / "manifest.json"):
            return Manifest.model_validate(self.manifest)

    def update_manifest(self, **entries: object) -> None:
        """Each entry replaces the field of `Manifest` that it names."""
        plain = _dumped(entries)
        Manifest.model_validate(plain)
        write_json(self.path / "manifest.json", {**self.manifest, "format_version": FORMAT_VERSION, **plain})

    def set_notes(self, stage: str, notes: Iterable[Note]) -> None:
        entries = [note._asdict() for note in dict.fromkeys(notes)]
        store_findings(self, f"{stage} notes", (entry["text"] for entry in entries))
        self.update_manifest(notes={**self.info.notes, stage: entries})

    def notes(self, stage: str | None = None) -> list[Note]:
        stored = self.info.notes
        return Notes(
            Note(each.text, each.warning) for name in stored if stage in (None, name) for each in stored[name]
        )

    @property
    def decision(self) -> dict[str, Any]:
        """Empty until the cost stage has run."""
        return self._read_json("decision.json")

    def write_decision(self, decision: dict[str, Any]) -> None:
        write_json(self.path / "decision.json", decision)

    def table(self, name: str) -> pd.DataFrame:
        """Its NAME.csv, without rows if its stage has not run. What is unknown is NaN."""
        file = self.path / f"{name}.csv"
        if not file.exists():
            return pd.DataFrame(columns=_COLUMNS[name].split())
        with _whole(file):
            table = pd.read_csv(file, dtype=dict.fromkeys(_NAMES, str), keep_default_na=False, na_values=[""])
            if missing := [column for column in _COLUMNS[name].split() if column not in table]:
                raise ValueError(f"it has no column '{missing[0]}'")
        return table.replace(_FORMULA.replace("^", "^'"), r"\1", regex=True)

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        fixed = _COLUMNS[name].split()
        table = table.reindex(columns=fixed + [column for column in table if column not in fixed])
        for column in table.columns.intersection(_COUNTS):
            table[column] = pd.to_numeric(table[column]).round().astype("Int64")
        content = table.replace(_FORMULA, r"'\1", regex=True).to_csv(index=False).encode()
        if name in _MAIN_TABLES.values() and [content] != self.contents(f"{name}.csv"):
            self.withdraw_answer()
        with atomic(self.path / f"{name}.csv") as partial:
            partial.write_bytes(content)

    def contents(self, *names: str) -> list[bytes | None]:
        """Of these files, by which to tell whether they change."""
        return [file.read_bytes() if file.is_file() else None for file in map(self.path.joinpath, names)]

    def has_measured(self, stage: str) -> bool:
        return not self.table(_MAIN_TABLES[stage]).empty

    def withdraw_report(self) -> None:
        if self.report.exists():
            self.report.replace(self.previous_report)

    def withdraw_answer(self) -> None:
        """Before what it rests on changes, so that an old answer cannot pass for the new one."""
        self.withdraw_report()
        for name in ("decision.json", "cost.csv", "estimates.csv", "services.csv"):
            (self.path / name).unlink(missing_ok=True)

    def records(self, name: str) -> pd.DataFrame:
        """`records/<name>.parquet`, or an empty frame without columns if there is none."""
        file = self.path / "records" / f"{name}.parquet"
        with _whole(file):
            return pd.read_parquet(file) if file.exists() else pd.DataFrame()

    def write_records(self, name: str, records: pd.DataFrame) -> None:
        with atomic(self.path / "records" / f"{name}.parquet") as partial:
            records.to_parquet(partial, index=False, compression="zstd")

    def discard(self, stage: str) -> None:
        """Remove a measuring stage's results. The work behind them stays, to be found by its content."""
        tables, records = map(str.split, _MEASURED[stage])
        if (self.path / f"{_MAIN_TABLES[stage]}.csv").exists():
            self.withdraw_answer()
        for file in [f"{name}.csv" for name in tables] + [f"records/{name}.parquet" for name in records]:
            (self.path / file).unlink(missing_ok=True)
        self.set_notes(stage, [])

    def forget_work(self, stage: str) -> None:
        """So that `quality` asks endpoints afresh, or `speed` times afresh; a cluster's nodes included."""
        name = {"quality": "scores", "speed": "speed"}[stage]
        for saved in (*self.work.glob(name), *self.work.glob(f"nodes/*/.work/{name}")):
            shutil.rmtree(saved)

    def _read_json(self, name: str) -> dict[str, Any]:
        file = self.path / name
        if not file.is_file():
            return {}
        with _whole(file):
            return dict(json.loads(file.read_text(encoding="utf-8")))


def _dumped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _dumped(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_dumped(each) for each in value]
    return value.dump() if isinstance(value, Entry) else value


@contextmanager
def _whole(file: Path) -> Iterator[None]:
    """Our writes are atomic, but a copy can break off, and a spreadsheet can save a table in its own way."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{file} is damaged ({error}). Copy it again, or run the study into a new folder."
        ) from None
