"""What changed in quality: on the same items, however they were asked, and in the gates' verdicts."""

from collections.abc import Iterator
from math import hypot, inf, isfinite
from typing import Any

import pandas as pd

from evalkit.core.stats.interval import student_t
from evalkit.core.units import show_number
from evalkit.stages.quality import gates as gating
from evalkit.stages.quality.summary import NOT_FINITE
from evalkit.study.sets import EVALUATE_PREFIX, LOWER_IS_BETTER, Gate
from evalkit.workflows.compare.changes import Change, Difference, judge
from evalkit.workflows.compare.compared_run import Pair, Side
from evalkit.workflows.compare.paired import Shift, paired_shift
from evalkit.workflows.compare.sets import Scores, SetPair, pair_sets

# The least change that matters. Each is above what another CPU or build of the runtime does to a variant.
LEAST_SCORE = 0.02
LEAST = {"kl_divergence": 0.01, "top1_agreement": 0.03, "cosine_to_reference": 0.002}
LEAST_RELATIVE = {"perplexity": 0.02, "bits_per_byte": 0.01}
# These repeat what others say, and would only use up the allowance. A gate on one still counts.
_ECHOES = ("kl_divergence_p99", "flip_rate", "flips_to_wrong", "flips_to_right")
_OF_THE_REFERENCE = ("kl_divergence", "top1_agreement", "cosine_to_reference", "ndcg_at_10_reference_index")


def compare_quality(old: Side, new: Side, pairs: list[Pair]) -> list[Change]:
    found = [each for sets in pair_sets(old, new) for each in _on_set(old, new, pairs, sets)]
    changes = (each for each in found if isinstance(each, Change))
    return [*judge([each for each in found if isinstance(each, Difference)]), *dict.fromkeys(changes)]


def _gap(subject: str, why: str) -> Change:
    return Change("quality", "not compared", f"{subject}: {why}")


def _on_set(old: Side, new: Side, pairs: list[Pair], sets: SetPair) -> Iterator[Difference | Change]:
    if sets.obstacle:
        yield _gap(sets.new, sets.obstacle)
        return
    data = new.manifest["data"][sets.new]
    if not data["labelled"] and data["kind"] != "text" and set(sets.differences) - {"content"}:
        yield _gap(
            sets.new, "it has no labels, so a loss from its new prompt that the reference shares cannot show."
        )
    for pair in pairs:
        scores = Scores(old, new, pair, sets)
        if scores.has_common_ground:
            yield from _figures(scores)
            yield from _gates(scores)
        elif scores.before and scores.after:
            yield _gap(sets.new, "the runs differ in its content, and share no item.")


def _noise_from(new: Side, pair: Pair, of_the_reference: bool) -> str:
    """A model that is run here gives the same results again, and a server may not."""
    involved = (pair.new.variant, new.study.reference if of_the_reference else None)
    return "quality" if any(each.endpoint and each.name in involved for each in new.study.variants) else ""


def _figures(scores: Scores) -> Iterator[Difference | Change]:
    old, new, pair, name = scores.old, scores.new, scores.pair, scores.sets.new
    for metric, before in scores.before.items():
        if pd.isna(before["value"]) or not _is_watched(new, name, metric):
            continue
        relative = _is_of_the_reference(new, name, metric)
        if metric not in scores.after:
            if new.variants[pair.new]["status"] == "ok":  # or else that is the finding
                yield _gap(f"{name}, {pair.label}", f"the new run has no {metric}.")
        elif pd.isna(scores.after[metric]["value"]):
            yield _lost(pair, name, scores.after[metric])
        elif relative and (pair.old.variant, pair.new.variant) == (old.study.reference, new.study.reference):
            continue  # it is like itself
        elif relative and old.content(old.study.reference) != new.content(new.study.reference):
            yield _gap(name, "the reference is another, so likeness to it does not compare.")
        elif scores.is_recut and metric != "bits_per_byte":
            yield _gap(
                f"{name}, {pair.label}", "its tokens are not the same, so only bits_per_byte compares."
            )
        elif not (shifts := _shifts(scores, metric)):
            why = "the runs scored different items, and it cannot be taken on those that they share."
            yield _gap(f"{name}, {metric}", why)
        else:
            basis = min(shifts, key=lambda each: shifts[each].error if isfinite(shifts[each].error) else inf)
            yield _difference(scores, metric, shifts[basis], basis, relative)


def _shifts(scores: Scores, metric: str) -> dict[str, Shift]:
    """The sound ways to take the change. Two samples of one file compare also where they hardly overlap."""
    before, after, items = scores.before[metric], scores.after[metric], scores.items
    # The records hold a retrieval set's queries, and its cosine is of the documents too.
    itemized = before["n"] <= len(scores.records[0]) and not (scores.is_recut or scores.has_unknown_groups)
    shifts = {}
    if itemized and (shift := paired_shift(metric, *items)):
        shifts[f"on {len(items[0]):,} shared {'windows' if 'nll' in items[0] else 'items'}"] = shift
    overlap = len(items[0]) / max(min(map(len, scores.records)), 1)
    if (scores.sets.same_file or scores.same_items) and (not shifts or overlap < 0.5):
        shifts["unpaired"] = _unpaired(before, after, scores.same_items)
    return {basis: shift for basis, shift in shifts.items() if isfinite(shift.new - shift.old)}


def _difference(scores: Scores, metric: str, shift: Shift, basis: str, relative: bool) -> Difference:
    new, pair, name = scores.new, scores.pair, scores.sets.new
    figures = " to ".join(show_number(value, 4) for value in shift[:2])
    if keys := scores.sets.differences:
        basis += f"; the set differs in {', '.join(keys)}"
    text = f"{pair.label}: {metric} on {name} went from {figures} ({basis})."
    change = Change(
        "quality", "same", text, pair.new.variant, metric, float(shift.old), float(shift.new),
        _noise_from(new, pair, relative),
    )  # fmt: skip
    loss = (shift.new - shift.old) * (1 if _less_is_better(new, name, metric) else -1)
    least = _least(new, name, metric, shift.old)
    return Difference(change, loss, shift.error, shift.freedom, least, sample=name)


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


def _unpaired(old: dict[str, Any], new: dict[str, Any], same_items: bool) -> Shift:
    """Where the reference scored the same in both runs, the distances from it have the narrower intervals."""
    ends = ("low", "high")
    if same_items and abs((old["value"] - old["delta"]) - (new["value"] - new["delta"])) < 1e-9:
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


def _gates(scores: Scores) -> Iterator[Change]:
    """From a pass to a failure, a whole interval has crossed the margin, which needs no further test."""
    new, pair, name = scores.new, scores.pair, scores.sets.new
    rows = [row for row in new.rows("gates", pair.new).to_dict("records") if row["set"] == name]
    for gate in (gate for gate in new.study.gates if gate.set == name):
        now, was = _verdict(rows, gate), _old_verdict(scores, gate)
        if now and was and was != now:
            text = f"{pair.label}: the gate on {name} ({gate.metric} {gate.rule}) went from {was} to {now}."
            yield Change(
                "quality", "regression" if (was, now) == ("pass", "fail") else "changed", text,
                pair.new.variant, gate.metric, noise_from=_noise_from(new, pair, True),
            )  # fmt: skip


def _verdict(rows: list[dict[str, Any]], gate: Gate) -> str | None:
    return next(
        (row["verdict"] for row in rows if (row["metric"], row.get("rule")) == (gate.metric, gate.rule)), None
    )


def _old_verdict(scores: Scores, gate: Gate) -> str | None:
    """A gate that is new, or was edited, is put to the old run's figures."""
    old, place, name = scores.old, scores.pair.old, scores.sets.old
    if stored := _verdict(
        [row for row in old.rows("gates", place).to_dict("records") if row["set"] == name], gate
    ):
        return stored
    if gate.metric not in scores.before:
        return None
    asked = [gate.model_copy(update={"set": name})]
    judged = gating.judge(old.tables["quality"], asked, old.tables["variants"], old.study.reference or "")
    return _verdict(old.rows(judged, place).to_dict("records"), gate)
