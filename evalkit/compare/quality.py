"""What changed in quality. A set is compared only where both runs asked it in the same way."""

from collections.abc import Iterator
from math import hypot, inf, isfinite
from typing import Any

import pandas as pd

from evalkit.compare.changes import Change, Difference, judge
from evalkit.compare.paired import Shift, paired_shift, shared_items
from evalkit.compare.sides import Pair, Side
from evalkit.quality.summary import NOT_FINITE
from evalkit.stats.interval import student_t
from evalkit.study.sets import EVALUATE_PREFIX, LOWER_IS_BETTER, Gate
from evalkit.units import show_number

# The least change that matters. Each is above what another CPU or build of the runtime does to a variant.
LEAST_SCORE = 0.02
LEAST = {"kl_divergence": 0.01, "top1_agreement": 0.03, "cosine_to_reference": 0.002}
LEAST_RELATIVE = {"perplexity": 0.02, "bits_per_byte": 0.01}
# These repeat what others say, and would only use up the allowance. A gate on one still counts.
_ECHOES = ("kl_divergence_p99", "flip_rate", "flips_to_wrong", "flips_to_right")
_OF_THE_REFERENCE = ("kl_divergence", "top1_agreement", "cosine_to_reference", "ndcg_at_10_reference_index")


def compare_quality(old: Side, new: Side, pairs: list[Pair]) -> list[Change]:
    if not (old.study.sets or new.study.sets):
        return []
    changes: list[Change] = []
    differences: list[Difference] = []
    for name in dict.fromkeys(spec.name for side in (old, new) for spec in side.study.sets):
        if obstacle := _obstacle(old, new, name):
            changes.append(Change("quality", "not compared", f"{name}: {obstacle}"))
            continue
        for pair in pairs:
            for found in _on_set(old, new, pair, name):
                if isinstance(found, Difference):
                    differences.append(found)
                else:
                    changes.append(found)
            changes += _gates(old, new, pair, name)
    return [*judge(differences), *dict.fromkeys(changes)]


def _obstacle(old: Side, new: Side, name: str) -> str:
    before, after = old.data(name), new.data(name)
    if not (before and after):
        return f"it was not scored in the {'new' if before else 'old'} run."
    keys = [key for key in before if before[key] != after[key]]
    return f"the runs differ in its {', '.join(keys)}." if keys else ""


def _noise_from(new: Side, pair: Pair, of_the_reference: bool) -> str:
    """A model that is run here gives the same results again, and a server may not."""
    involved = (pair.new.variant, new.study.reference if of_the_reference else None)
    return "quality" if any(each.endpoint and each.name in involved for each in new.study.variants) else ""


def _on_set(old: Side, new: Side, pair: Pair, name: str) -> Iterator[Difference | Change]:
    sides = ((old, pair.old), (new, pair.new))
    before, after = (_figures(side.rows("quality", place), name) for side, place in sides)
    records = [side.rows(side.items, place) for side, place in sides]
    items = shared_items(*(each[each["set"] == name] if len(each) else each for each in records))
    recut = "nll" in items[0] and not _same_windows(old, new, pair, *items)
    for metric in [metric for metric in before if metric in after and _is_watched(new, name, metric)]:
        relative = _is_of_the_reference(new, name, metric)
        if pd.isna(before[metric]["value"]):
            continue
        if pd.isna(after[metric]["value"]):
            yield _lost(pair, name, after[metric])
            continue
        if relative and (pair.old.variant, pair.new.variant) == (old.study.reference, new.study.reference):
            continue  # it is like itself
        if relative and old.content(old.study.reference) != new.content(new.study.reference):
            why = "the reference is another, so likeness to it does not compare."
            yield Change("quality", "not compared", f"{name}: {why}")
            continue
        if recut and metric != "bits_per_byte":
            why = "its tokens are not the same, so only bits_per_byte compares."
            yield Change("quality", "not compared", f"{name}, {pair.label}: {why}")
            continue
        # The records hold a retrieval set's queries, and its cosine is of the documents too.
        whole = len(records[0]) and before[metric]["n"] <= (records[0]["set"] == name).sum()
        shift = paired_shift(metric, *items) if whole and not recut else None
        basis = f"on {len(items[0]):,} shared {'windows' if 'nll' in items[0] else 'items'}"
        if shift is None:
            if old.sample(name) != new.sample(name):
                why = "the runs scored different items, and it cannot be taken on those that they share."
                yield Change("quality", "not compared", f"{name}, {metric}: {why}")
                continue
            shift, basis = _unpaired(before[metric], after[metric]), "unpaired"
        if isfinite(shift.new - shift.old):
            figures = " to ".join(show_number(value, 4) for value in shift[:2])
            text = f"{pair.label}: {metric} on {name} went from {figures} ({basis})."
            change = Change(
                "quality", "same", text, pair.new.variant, metric, float(shift.old), float(shift.new),
                _noise_from(new, pair, relative),
            )  # fmt: skip
            loss = (shift.new - shift.old) * (1 if _less_is_better(new, name, metric) else -1)
            yield Difference(change, loss, shift.error, shift.freedom, _least(new, name, metric, shift.old))


def _figures(rows: pd.DataFrame, name: str) -> dict[str, dict[str, Any]]:
    return {row["metric"]: row for row in rows.to_dict("records") if row["set"] == name}


def _lost(pair: Pair, name: str, row: dict[str, Any]) -> Change:
    """A figure that only the old run has. A variant that overflows still counts as having run."""
    if row["note"] == NOT_FINITE:
        text = f"{pair.label} no longer has figures on {name}. {NOT_FINITE}"
        return Change("quality", "regression", text, pair.new.variant)
    return Change("quality", "not compared", f"{name}, {pair.label}: a figure is now unknown. {row['note']}")


def _gates_on(side: Side, name: str, metric: str) -> list[Gate]:
    return [gate for gate in side.study.gates if (gate.set, gate.metric) == (name, metric)]


def _is_watched(new: Side, name: str, metric: str) -> bool:
    if metric.startswith(EVALUATE_PREFIX):  # only a gate says which way is better
        return bool(_gates_on(new, name, metric))
    return metric not in _ECHOES


def _less_is_better(new: Side, name: str, metric: str) -> bool:
    if metric.startswith(EVALUATE_PREFIX):
        return any(gate.at_most is not None for gate in _gates_on(new, name, metric))
    return metric in LOWER_IS_BETTER


def _is_of_the_reference(new: Side, name: str, metric: str) -> bool:
    data = new.manifest["data"][name]
    unlabelled_answers = data["kind"] == "generate" and not data["labelled"] and metric != "valid_json"
    return metric in _OF_THE_REFERENCE or unlabelled_answers


def _same_windows(old: Side, new: Side, pair: Pair, before: pd.DataFrame, after: pd.DataFrame) -> bool:
    """Windows go by number, which means the same text only where it was cut at the same places."""
    ours, theirs = old.entry(pair.old.variant).get("tokenizer"), new.entry(pair.new.variant).get("tokenizer")
    if ours and theirs and ours["sha256"] == theirs["sha256"]:
        return True
    return all((before[size] == after[size]).all() for size in ("tokens", "bytes"))


def _unpaired(old: dict[str, Any], new: dict[str, Any]) -> Shift:
    """Where the reference scored the same in both runs, the distances from it have the narrower intervals."""
    ends = ("low", "high")
    if abs((old["value"] - old["delta"]) - (new["value"] - new["delta"])) < 1e-9:
        ends = ("delta_low", "delta_high")
    errors = ((row[ends[1]] - row[ends[0]]) / 2 / student_t(inf) for row in (old, new))
    return Shift(old["value"], new["value"], hypot(*errors), inf)


def _least(new: Side, name: str, metric: str, level: float) -> float:
    """A gate with a narrower margin says that less matters."""
    least = LEAST.get(metric, LEAST_SCORE * max(abs(level), 1))
    if metric in LEAST_RELATIVE:
        least = LEAST_RELATIVE[metric] * level
    gates = _gates_on(new, name, metric)
    margins = [gate.margin * (abs(level) if gate.relative else 1) for gate in gates if gate.margin]
    return min([least, *margins])


def _gates(old: Side, new: Side, pair: Pair, name: str) -> Iterator[Change]:
    """From a pass to a failure, a whole interval has crossed the margin, which needs no further test."""
    if old.sample(name) != new.sample(name) or "rule" not in old.tables["gates"]:
        return
    before = {
        (row.metric, row.rule): row.verdict
        for row in old.rows("gates", pair.old).itertuples()
        if row.set == name
    }
    for row in new.rows("gates", pair.new).itertuples():
        if row.set == name and (was := before.get((row.metric, row.rule), row.verdict)) != row.verdict:
            text = f"{pair.label}: the gate on {name} ({row.metric} {row.rule}) went from {was} to {row.verdict}."
            yield Change(
                "quality", "regression" if (was, row.verdict) == ("pass", "fail") else "changed", text,
                pair.new.variant, row.metric, noise_from=_noise_from(new, pair, True),
            )  # fmt: skip
