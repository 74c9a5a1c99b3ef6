"""What could change the answer, in the order that a reader needs it."""

import re
from collections.abc import Iterable
from typing import Any

import pandas as pd

from evalkit.report.wording import known
from evalkit.run import Note, Run

_SUBJECT, _EVERYONE, _OTHERS = range(3)


def ranked_warnings(run: Run) -> list[str]:
    """The decision's warnings and the stages', each once: the winner's, then the whole run's, then the losers'.

    Where nothing wins, the candidate that came closest stands in for the winner.
    """
    return rank_warnings(run.decision, run.table("cost"), run.notes())


def rank_warnings(decision: dict[str, Any], cost: pd.DataFrame, notes: Iterable[Note]) -> list[str]:
    texts = list(
        dict.fromkeys([*decision.get("warnings", []), *(note.text for note in notes if note.warning)])
    )
    rows = {row.candidate: row for row in cost.itertuples()}
    subject: Any = rows.get(decision.get("recommended") or decision.get("closest"))
    if not subject:
        return texts
    if not decision.get("recommended") and known(subject.flags):  # a winner's are among the decision's
        texts.insert(0, f"{subject.candidate}: {subject.flags}")
    ranks = {name: _OTHERS for column in ("offer", "variant", "candidate") for name in cost[column].dropna()}
    # A note on a variant is about it as it was measured, which an offer that was not run on only borrows.
    ranks |= {subject.variant: _SUBJECT if known(subject.machine) else _EVERYONE}
    ranks |= {subject.offer: _SUBJECT, subject.candidate: _SUBJECT}
    ranks = {name: rank for name, rank in ranks.items() if known(name)}
    elsewhere = tuple(f"On {machine}: " for machine in cost["machine"].dropna() if machine != subject.machine)
    return sorted(texts, key=lambda text: _OTHERS if text.startswith(elsewhere) else _rank(text, ranks))


def _rank(text: str, ranks: dict[str, int]) -> int:
    """By the names in it, since a note is only a sentence. A name counts whole: q4 is not in q4_0 or q4@gpu."""
    if text.startswith("The reference"):  # every verdict on quality rests on it
        return _EVERYONE
    names = "|".join(map(re.escape, sorted(ranks, key=len, reverse=True)))
    if heading := re.match(f"({names}):", text):
        return ranks[heading[1]]
    found = re.findall(rf"(?<![\w@-])(?:{names})(?![\w@-])", text)
    return min((ranks[name] for name in found), default=_EVERYONE)
