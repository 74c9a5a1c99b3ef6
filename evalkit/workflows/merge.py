"""Runs of one study on several machines, joined into one run folder."""

import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from evalkit.core.errors import InputError
from evalkit.core.findings import headed
from evalkit.run import TABLES, Note, Run
from evalkit.run.findings import StoredFindings
from evalkit.run.manifest import Listings, ModelEntry, Origin, SetEntry
from evalkit.stages.cost.pricing.listings import has_price
from evalkit.study import Machine, Study, build_study, stored_study
from evalkit.workflows.as_run import forget_result
from evalkit.workflows.run_setup import check_folder, holding, refuse_services, withdraw_answer
from evalkit.workflows.trust import is_own, refuse_links, seal

T = TypeVar("T")
_PLACEMENT = {
    "model",
    "device",
    "gpu_layers",
    "gpus_per_replica",
    "endpoint",
    "api_key_env",
    "launch",
    "timeout_s",
    "max_spend_usd",
}
_OF_THE_WORKLOAD = ("traffic", "prompts", "lengths")  # records that belong to no machine


class Part:
    """A run that is to be joined, with its machine under another name if one is given."""

    def __init__(self, run: Run, name: str = "") -> None:
        self.run, self.study, self.info = run, stored_study(run), run.info
        refuse_services(self.study, run)
        measured = list(self.info.hardware)
        if not measured or run.table("variants").empty:
            raise InputError(f"{run.path} has measured nothing, so there is nothing to merge. Run it first.")
        if name and len(measured) > 1:
            raise InputError(f"{name}={run.path}: it holds several machines, so one name will not do.")
        self.renamed = bool(name) and name != self.study.machine.name
        self.names = {old: name or old for old in run.table("variants")["machine"].unique()}
        self.label = ", ".join(self.names.values())

    @classmethod
    def written(cls, given: str) -> "Part":
        """RUN, or NAME=RUN."""
        name, equals, path = given.partition("=")
        return cls(Run(path), name.strip()) if equals and not Path(given).exists() else cls(Run(given))

    def rows(self, table: pd.DataFrame) -> pd.DataFrame:
        if "machine" not in table:
            return table.assign(machine=next(iter(self.names.values())))
        return table.assign(machine=table["machine"].map(self.names))

    def by_new_name(self, by_machine: dict[str, T]) -> dict[str, T]:
        return {new: by_machine[old] for old, new in self.names.items()}

    def origins(self) -> dict[str, Origin]:
        """By machine: how it was measured, and its own builds."""
        own = Origin(created=self.info.created, command=self.info.command, variants=self.info.variants)
        return {new: (self.info.merged or {}).get(old, own) for old, new in self.names.items()}

    def afterwards(self) -> list[str]:
        """The commands that made it out of its machines' runs, with its own folder in place of RUN."""
        folder = str(self.run.path)
        steps = map(shlex.split, self.info.afterwards)
        return [shlex.join(folder if word == "RUN" else word for word in words) for words in steps]

    def machines(self) -> dict[str, dict[str, Any]]:
        """By new name: the entry that it was run under."""
        listed = {entry.name: entry for entry in (*self.study.offers, self.study.machine)}
        return {new: listed[old].dump() for old, new in self.names.items()}


def merge(sources: Sequence[str], out: str | os.PathLike[str], *, trust: bool = False) -> Run:
    """Write the measurements of all the sources to `out`. `pipeline.decide` then makes its report.

    The merged run is this user's own if all of the sources are, or with `trust`.
    """
    if len(sources) < 2:
        raise InputError("merge takes two or more run folders.")
    parts, run = [Part.written(source) for source in sources], Run(out)
    folders = [part.run.path.resolve() for part in parts]
    if len(set(folders)) < len(folders):
        raise InputError("One run is given twice. Give each machine's run once.")
    if any(run.path.resolve().is_relative_to(folder) for folder in folders):
        raise InputError(f"--out {run.path}: the runs that are merged stay as they are. Give a new folder.")
    if run.info.merged is None or run.info.cluster is not None:
        if run.info.study:
            raise InputError(f"--out {run.path} holds a run, which would be lost. Give a new folder.")
        check_folder(run)
    check_parts(parts)
    if not trust:
        refuse_links(run)
    with holding(run):
        first, command = parts[0].info, shlex.join(["evalkit", "merge", *sources, "--out", "RUN"])
        run.update_manifest(
            defaults=first.defaults,
            traffic=first.traffic,
            command=first.command or "",
            request=first.request,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            merged={},
            afterwards=[*(step for part in parts for step in part.afterwards()), command],
        )
        forget_result(run)
        join(parts, run)
        if trust:
            seal(run)
    return run


def check_parts(parts: Sequence[Part]) -> None:
    """Refuse runs that did not measure the same things, or that cannot be told apart."""
    for index, part in enumerate(parts):
        for other in parts[:index]:
            both = f"{other.run.path} and {part.run.path}"
            ours, theirs = _identity(part), _identity(other)
            if differences := [
                f"  {what}: {theirs[what]} against {ours[what]}"
                for what in ours
                if what in theirs and ours[what] != theirs[what]
            ]:
                cure = "Run the same study, on the same files, on both machines."
                raise InputError("\n".join([f"{both} differ in", *differences, cure]))
            if shared := set(part.names.values()) & set(other.names.values()):
                raise InputError(
                    f"{both} both call their machine '{min(shared)}'. Give one another name, as NAME=RUN: "
                    f"evalkit merge {other.run.path} second={part.run.path} --out DIR"
                )
    _joint_study(parts)


def _identity(part: Part) -> dict[str, Any]:
    """What has to be the same wherever two runs both know it. Paths and devices may differ."""
    study, info = part.study, part.info
    known: dict[str, Any] = {"the reference": study.reference, "the seed": study.seed}
    known["the sets"] = ", ".join(sorted(spec.name for spec in study.sets))
    for variant in study.variants:
        if sha256 := info.models.get(variant.model or "", ModelEntry()).sha256:
            known[f"the hash of the model of variant '{variant.name}'"] = sha256[:16]
        settings = variant.model_dump(exclude=_PLACEMENT)
        settings |= {key: settings[key] and Path(settings[key]).name for key in ("imatrix", "calibration")}
        settings |= {"model": variant.model} if variant.remote else {}
        known |= {f"'{key}' of variant '{variant.name}'": value for key, value in settings.items()}
    for spec in study.sets:
        if sha256 := info.data.get(spec.name, SetEntry()).sha256:
            known[f"the hash of set '{spec.name}'"] = sha256[:16]
        settings = spec.model_dump(exclude={"path", "metrics"})
        settings |= {named.function: (name, named.source_hash) for name, named in spec.functions.items()}
        known |= {f"'{key}' of set '{spec.name}'": value for key, value in settings.items()}
    if sha256 := info.traffic.sha256:
        known["the hash of the request log"] = sha256[:16]
    return known


def priced(machine: dict[str, Any], study: Study) -> dict[str, Any]:
    """The machine, on the terms of the study's entry of its name if it has no price of its own."""
    listed = (entry for entry in (study.machine, *study.offers) if entry.name == machine["name"])
    if (entry := next(listed, None)) is None or has_price(machine):
        return machine
    keys = set(Machine.study_keys()) - {"assume"}
    return {key: value for key, value in entry.dump().items() if key in keys} | machine


def _machines(parts: Sequence[Part]) -> Iterator[dict[str, Any]]:
    """Where one `machine` entry served two runs, its price is true of only one: that which keeps its name."""
    claimed = [entry for part in parts if not part.renamed for entry in part.machines().values()]
    for part in parts:
        for name, entry in part.machines().items():
            borrowed = part.renamed and entry in claimed
            claimed.append(entry)
            yield priced(({} if borrowed else entry) | {"name": name}, parts[0].study)


def _joint_study(parts: Sequence[Part]) -> Study:
    """The first's, with the other machines among its offers, and any variants that only they ran."""
    study, (own, *others) = parts[0].study, _machines(parts)
    variants = {variant.name: variant.dump() for variant in study.variants}
    offers = {offer.name: offer.dump() for offer in study.offers}
    for part in parts[1:]:
        added = {
            variant.name: variant.dump() for variant in part.study.variants if variant.name not in variants
        }
        variants |= added
        offers |= {o.name: o.dump() for o in part.study.offers if o.variant in added and o.name not in offers}
    offers |= {machine["name"]: machine for machine in others}
    offers.pop(own["name"], None)
    content = {"machine": own, "variants": list(variants.values()), "offers": list(offers.values())}
    if lists := list(dict.fromkeys(file for part in parts for file in part.study.price_lists)):
        content["price_lists"] = lists
    return build_study(study.dump() | content, where="merge")


def stacked(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    filled = [table for table in tables if len(table)]
    return pd.concat(filled, ignore_index=True) if filled else pd.DataFrame()


def join(parts: Sequence[Part], run: Run) -> None:
    """Replace the run's study and measurements with the parts'. Each row keeps its machine."""
    study = _joint_study(parts)
    withdraw_answer(run, study)
    for name in TABLES.keys() - {"cost"}:
        run.write_table(name, stacked([part.rows(part.run.table(name)) for part in parts]))
    for file in [*run.path.glob("records/*.parquet"), *run.path.glob("notebooks/0[123]_*.ipynb")]:
        file.unlink()
    for name in {file.stem for part in parts for file in part.run.path.glob("records/*.parquet")}:
        found = [(part, part.run.records(name)) for part in parts]
        if name in _OF_THE_WORKLOAD:
            run.write_records(name, next((rows for _, rows in found if len(rows)), pd.DataFrame()))
        elif name == "own_prompts":  # by variant, on whichever machine
            own = {
                key: rows
                for _, all_rows in found
                if len(all_rows)
                for key, rows in all_rows.groupby("variant")
            }
            run.write_records(name, pd.concat(own.values()) if own else pd.DataFrame())
        elif name == "conversion" or any({"variant", "machine"} <= set(rows) for _, rows in found):
            run.write_records(name, stacked([part.rows(rows) for part, rows in found]))
    run.update_manifest(
        study=study.dump(),
        notes={},
        seal=None,
        hardware=_united(part.by_new_name(part.info.hardware) for part in parts),
        versions=_united(part.by_new_name(part.info.versions) for part in parts),
        merged=_united(part.origins() for part in parts),
        models=_united(part.info.models for part in parts),
        variants=_united(part.info.variants for part in parts),
        data=_united(part.info.data for part in parts),
    )
    if listings := [part.info.listings for part in parts if part.info.listings]:
        run.update_manifest(
            listings=Listings(
                prices=_united(each.prices for each in listings),
                llama_bench=_united(each.llama_bench for each in listings),
                notes=[note for each in listings for note in each.notes],
            )
        )
    if all(is_own(part.run) for part in parts):
        seal(run)
    for stage in ("check", "quantize", "quality", "speed"):
        run.set_notes(stage, [*_notes(parts, stage), *_notes_on_differences(parts, study, stage)])


def _united(entries: Iterable[dict[str, T]]) -> dict[str, T]:
    """Where several have a key, the first that holds anything stands."""
    united: dict[str, T] = {}
    for key, value in (item for each in entries for item in each.items()):
        united[key] = united.get(key) or value
    return united


def _notes(parts: Sequence[Part], stage: str) -> Iterator[Note]:
    """A note that holds for only some machines says for which."""
    notes = [StoredFindings(part.run).notes(stage) for part in parts]
    for part, own in zip(parts, notes, strict=True):
        for note in own:
            plain = len(part.names) > 1 or all(note in each for each in notes)
            yield note if plain else note._replace(text=headed(f"On {part.label}", note.text, part.label))


def _notes_on_differences(parts: Sequence[Part], study: Study, stage: str) -> Iterator[Note]:
    """What only shows when the runs are side by side."""
    first, home = parts[0], study.machine.name
    for part in parts[1:]:
        if stage == "quantize":
            for name, origin in part.origins().items():
                for variant, entry in (origin.variants or {}).items():
                    theirs = first.info.variant(variant).sha256
                    if theirs and entry.sha256 not in (None, theirs):
                        yield Note(f"{variant} on {name} is not byte for byte the file on {home}.")
        workloads = [each.workload.model_dump(exclude={"log"}) for each in (part.study, study)]
        if stage == "speed" and workloads[0] != workloads[1]:
            yield Note(f"{part.label} was timed under another workload. Costs are for that of {home}.")


def unpriced(run: Run) -> dict[str, str]:
    """The measured machines that have no price, each with the key that sets it."""
    study = stored_study(run)
    keys = {study.machine.name: "machine"} | {offer.name: f"offers.{offer.name}" for offer in study.offers}
    bare = (each.name for each in (study.machine, *study.offers) if not has_price(each.dump()))
    return {name: f"{keys[name]}.price" for name in bare if name in run.info.hardware}
