"""quality.csv as the gates need it, also from a run folder that was written without some of its columns."""

from functools import cache

import numpy as np
import pandas as pd

from evalkit.run import Run
from evalkit.stages.quality import summary
from evalkit.stages.quality.measures import NO_REFERENCE, NOT_FINITE
from evalkit.stages.quality.trivial import trivial_figures
from evalkit.study import Study

_PLACE = ["variant", "machine", "set"]


def completed_quality(study: Study, run: Run) -> pd.DataFrame:
    """Rows that lack `total`, `trivial` and `flaw` get them from the item records, as far as those tell."""
    quality = run.table("quality").reindex(columns=["machine", *summary.COLUMNS])
    quality = quality.astype({"total": float, "trivial": float, "flaw": object, "note": object})
    specs = {spec.name: spec for spec in study.sets}
    compared = {gate.set for gate in study.gates if gate.within is not None}
    overflown = quality.loc[(quality["variant"] == study.reference) & (quality["note"] == NOT_FINITE), "set"]
    records = cache(lambda: run.records("items"))

    def items_of(place: tuple[str, ...]) -> pd.DataFrame:
        return records()[(records().reindex(columns=_PLACE) == list(place)).all(axis=1)]

    for place, rows in quality[quality["total"].isna() & quality["set"].isin(specs)].groupby(_PLACE):
        variant, _, name = place
        if (scored := rows["n"].min()) != specs[name].limit:
            quality.loc[rows.index, "total"] = scored
        if variant == study.reference:
            if name in compared and "expected" in (items := items_of(place)) and len(items):
                quality.update(trivial_figures(rows, items, specs[name].kind))
        elif name in set(overflown) and _has_finite_losses(items_of(place)):
            # Only its divergence from the reference was not finite, which is no fault of its own.
            quality.loc[rows.index, "note"] = rows["note"].replace(NOT_FINITE, NO_REFERENCE)
    return quality


def _has_finite_losses(items: pd.DataFrame) -> bool:
    return "nll" in items and len(items) > 0 and bool(np.isfinite(items["nll"]).all())
