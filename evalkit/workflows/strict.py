"""What `--strict` holds against a run: that it ended without the answer that was asked for."""

from collections.abc import Collection, Iterator

import pandas as pd

from evalkit.run import Run
from evalkit.study import Study, stored_study
from evalkit.workflows.compare import stored_comparison
from evalkit.workflows.run_setup import STAGES


def objections(run: Run, stages: Collection[str] = STAGES, *, against_baseline: bool = False) -> list[str]:
    """Each in a sentence. `stages` are those that `--only` named."""
    study, gates, found = stored_study(run), run.table("gates"), []
    in_part = bool(study.variants) and len(stages) < len(STAGES)
    could_recommend = not in_part or ({"cost", "report"} & set(stages) and len(run.table("speed")))
    if could_recommend and not run.decision.get("recommended"):
        found.append("No candidate is recommended.")
    if in_part and not _any_variant_passes(run, gates):
        found.append("No variant passes its quality gates.")
    found += _unjudged(study, gates)
    if against_baseline and study.baseline:
        comparison = stored_comparison(run)
        if comparison is None or comparison.is_empty:
            found.append("The baseline gave nothing to compare.")
    return found


def _any_variant_passes(run: Run, gates: pd.DataFrame) -> bool:
    variants = run.table("variants")
    sound = gates.merge(variants.loc[variants["status"] == "ok", ["variant", "machine"]])
    return bool((sound["verdict"] == "pass").groupby([sound["variant"], sound["machine"]]).all().any())


def _unjudged(study: Study, gates: pd.DataFrame) -> Iterator[str]:
    """A variant that is too close to call has been judged, unless the gate settled no variant at all."""
    gates = gates.reindex(columns=gates.columns.union(["rule", "cause"]))
    for gate in study.gates:
        name = f"The gate on {gate.set} ({gate.metric} {gate.rule})"
        rows = gates[
            (gates["set"] == gate.set) & (gates["metric"] == gate.metric) & (gates["rule"] == gate.rule)
        ]
        if rows.empty:
            yield f"{name} was not judged."
        if gate.margin is not None:  # the reference is like itself, which shows nothing
            rows = rows[(rows["variant"] != study.reference) | (rows["verdict"] != "pass")]
        unsettled = rows[rows["verdict"] == "inconclusive"]
        if len(unsettled) < len(rows):
            unsettled = unsettled[unsettled["cause"] != "too_close"]
        if len(unsettled):
            yield f"{name} could not be judged for {', '.join(unsettled['variant'].unique())}."
