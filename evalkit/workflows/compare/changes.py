"""What a comparison finds, and the rule that tells a change from chance."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from math import isfinite
from typing import Any, Literal, NamedTuple

from evalkit.core.stats.interval import TAIL

Area = Literal["quality", "speed", "cost", "materials"]
Verdict = Literal["regression", "not confirmed", "not compared", "better", "changed", "same"]


@dataclass(frozen=True)
class RunChange:
    area: Area
    verdict: Verdict
    text: str
    variant: str = ""  # as the new run names it
    metric: str = ""
    old: float | None = None
    new: float | None = None
    noise_from: str = ""  # the stage that could come out otherwise if it were run again

    @property
    def is_suspect(self) -> bool:
        """It came out worse, on a quiet machine or a busy one, and noise could be the cause."""
        return bool(self.noise_from) and self.verdict in ("regression", "not compared")


class Difference(NamedTuple):
    """A change that is still to be judged. Its figures are on one scale, on which more is worse."""

    change: RunChange
    loss: float
    error: float  # the standard error of `loss`; NaN where it is unknown
    freedom: float
    least: float  # the smallest loss that matters
    evident: bool = False  # shown in some other way than by its error
    sample: str = ""  # what it was taken on; there, the very same loss and error are the same test over again


def judge(differences: Sequence[Difference]) -> list[RunChange]:
    """One family of comparisons, which share a 2.5% chance of a false alarm among them (Bonferroni).

    Figures that did not move at all could not have raised one, so they take no share. Nor do repeats.
    """
    from scipy.special import stdtrit

    tests = {
        (each.sample or index, each.loss, each.error) for index, each in enumerate(differences) if each.loss
    }
    chance = TAIL / max(len(tests), 1)
    judged = []
    for change, loss, error, freedom, least, evident, _ in differences:
        sure = evident or abs(loss) > error * stdtrit(freedom, 1 - chance)
        if loss == 0 or abs(loss) < least:
            judged.append(change)
        elif sure:
            judged.append(replace(change, verdict="regression" if loss > 0 else "better"))
        else:
            why = (
                "Chance could explain it."
                if isfinite(error)
                else "There is too little to tell it from chance."
            )
            judged.append(replace(change, verdict="changed", text=f"{change.text} {why}"))
    return judged


def confirmed(changes: Iterable[RunChange], first: "Comparison | None", area: Area) -> list[RunChange]:
    """After a second measurement, a regression that noise could cause stands only if both showed it."""
    changes = list(changes)
    if first is None:
        return changes
    suspects = [each for each in first.changes if each.area == area and each.is_suspect]
    before, now = ({each.variant for each in side if each.is_suspect} for side in (suspects, changes))
    undisturbed = {each.variant for each in suspects if each.verdict == "regression"}
    settled = []
    for change in changes:
        if change.is_suspect and change.variant in before:
            verdict = "regression" if change.variant in undisturbed else change.verdict
            change = replace(change, verdict=verdict, text=f"{change.text} It was measured twice.")
        elif change.is_suspect:
            change = _unconfirmed(change, "The first")
        settled.append(change)
    return settled + [_unconfirmed(each, "A second") for each in suspects if each.variant not in now]


def _unconfirmed(change: RunChange, which: str) -> RunChange:
    return replace(
        change, verdict="not confirmed", text=f"{change.text} {which} measurement did not show it."
    )


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


@dataclass(frozen=True)
class Comparison:
    old: str  # the two run folders
    new: str
    changes: list[RunChange]
    notes: list[str] = field(default_factory=list)  # on what was compared, such as that a side is a what-if

    @property
    def is_empty(self) -> bool:
        return all(change.verdict == "not compared" or change.area == "materials" for change in self.changes)

    @property
    def regressions(self) -> list[RunChange]:
        return [change for change in self.changes if change.verdict == "regression"]

    @property
    def stages_to_repeat(self) -> set[str]:
        return {change.noise_from for change in self.changes if change.is_suspect}

    @property
    def headline(self) -> str:
        gaps = sorted({change.area for change in self.changes if change.verdict == "not compared"})
        caveat = f" Not everything could be compared: see {_listed(gaps)}." if gaps else ""
        if areas := list(dict.fromkeys(change.area for change in self.regressions)):
            return f"Regression in {_listed(areas)}.{caveat}"
        if self.is_empty:
            return "Nothing could be compared."
        return f"No regression.{caveat}"

    def dump(self) -> dict[str, Any]:
        return {"regression": bool(self.regressions), "headline": self.headline, **asdict(self)}

    @classmethod
    def restore(cls, dumped: dict[str, Any]) -> "Comparison":
        changes = [RunChange(**change) for change in dumped["changes"]]
        return cls(dumped["old"], dumped["new"], changes, dumped.get("notes", []))
