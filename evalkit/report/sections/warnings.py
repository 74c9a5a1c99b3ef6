"""What could change the answer, in the order that a reader needs it."""

from collections.abc import Iterable

from evalkit.core.findings import Finding, as_finding, headed
from evalkit.run import Note, Run
from evalkit.run.decision import Decision, stored_decision
from evalkit.run.findings import StoredFindings

_SUBJECT, _EVERYONE, _OTHERS = range(3)


def ranked_warnings(run: Run) -> list[Finding]:
    """The decision's warnings and the stages', each once: the winner's, then the whole run's, then the losers'.

    Where nothing wins, the candidate that came closest stands in for the winner.
    """
    return rank_warnings(stored_decision(run) or Decision(), StoredFindings(run).notes())


def rank_warnings(decision: Decision, notes: Iterable[Note]) -> list[Finding]:
    found = list(
        dict.fromkeys([*decision.warnings, *(as_finding(note.text) for note in notes if note.warning)])
    )
    if not (subject := decision.subject):
        return found
    if not decision.winner and subject.flags:  # a winner's are among the decision's
        found.insert(0, headed(subject.candidate, subject.flags))
    ranks = {name: _OTHERS for row in decision.rows for name in (row.candidate, row.variant, row.offer)}
    # A note on a variant is about it as it was measured, which an offer that was not run on only borrows.
    ranks |= {subject.variant: _SUBJECT if subject.machine else _EVERYONE}
    ranks |= {subject.offer: _SUBJECT, subject.candidate: _SUBJECT}
    ranks |= {
        row.machine: _OTHERS for row in decision.rows if row.machine not in (subject.machine, subject.offer)
    }
    return sorted(
        found, key=lambda each: min((ranks[n] for n in each.names if n in ranks), default=_EVERYONE)
    )
