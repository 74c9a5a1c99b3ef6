"""A variant's failure in a stage stands until that stage succeeds, whatever else is run meanwhile.

variants.csv shows each variant's earliest failure. The manifest keeps them all, each with the variant that it
was of, since the table is written anew whenever the variants are built.
"""

import pandas as pd

from evalkit.core.files import digest
from evalkit.run import Run
from evalkit.run.manifest import FailureEntry

_STAGES = ("quantize", "quality", "speed")
Kept = dict[str, dict[str, FailureEntry]]  # by variant and stage


def _identities(run: Run) -> dict[str, str]:
    info = run.info
    builds, variants = info.build_keys, (info.study or {}).get("variants", ())
    return {each["name"]: digest(each, builds.get(each["name"])) for each in variants}


def _kept(run: Run) -> Kept:
    """With those that only the table has, as in a folder of an earlier release."""
    kept, identities = run.info.failures, _identities(run)
    table = run.table("variants").reindex(columns=["variant", "status", "error", "failed_in"])
    for row in table[table["failed_in"].isin(_STAGES[1:])].itertuples():
        failure = FailureEntry(status=row.status, error=str(row.error), of=identities.get(row.variant))
        kept.setdefault(row.variant, {}).setdefault(row.failed_in, failure)
    return kept


def _write(run: Run, kept: Kept, table: pd.DataFrame) -> None:
    identities = _identities(run)
    columns = ["status", "error", "failed_in"]
    table = table.reindex(columns=table.columns.union(columns, sort=False)).astype(
        dict.fromkeys(columns, object)
    )
    for place, row in table[table["failed_in"] != "quantize"].iterrows():
        own = kept.get(row["variant"], {})
        standing = [
            stage for stage in _STAGES if stage in own and own[stage].of == identities.get(row["variant"])
        ]
        first = [(own[stage].status, own[stage].error, stage) for stage in standing]
        table.loc[place, columns] = first[0] if first else ("ok", None, None)
    run.update_manifest(failures={name: own for name, own in kept.items() if own})
    run.write_table("variants", table)


def ready(run: Run, stage: str) -> set[str]:
    """The variants that no earlier stage has lost. What this stage or a later one lost gets another try."""
    table = run.table("variants").reindex(columns=["variant", "failed_in"])
    return set(table.loc[~table["failed_in"].isin(_STAGES[: _STAGES.index(stage)]), "variant"])


def give_up(run: Run, variant: str, stage: str, why: object, status: str = "failed") -> None:
    kept = _kept(run)
    failure = FailureEntry(status=status, error=str(why), of=_identities(run).get(variant))
    kept.setdefault(variant, {})[stage] = failure
    _write(run, kept, run.table("variants"))


def succeed(run: Run, variant: str, stage: str) -> None:
    if (kept := _kept(run)).get(variant, {}).pop(stage, None):
        _write(run, kept, run.table("variants"))


def remember(run: Run) -> None:
    """Before the variants are built again."""
    run.update_manifest(failures=_kept(run))


def write_variants(run: Run, built: pd.DataFrame) -> None:
    """variants.csv, from the quantize stage's own outcomes and the later failures that still stand."""
    _write(run, run.info.failures, built)
