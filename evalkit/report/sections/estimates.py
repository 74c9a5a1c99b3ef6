"""What the estimates rest on, and what is deployed today."""

from markupsafe import Markup

from evalkit.core.units import show_bytes, show_number
from evalkit.report.data import ReportData, monthly
from evalkit.report.markup import Cell, Cells, Line, folded, paragraph, table, titled
from evalkit.report.sections.candidates import name_cell
from evalkit.report.wording import UNKNOWN, counted, duration, known, sentences, usd, when
from evalkit.run.decision import CostRow, Deployed

_MOST_TABULATED = 12
_AT_ONCE = (1, 4, 16, 64, 256)


def estimated_speeds(data: ReportData) -> Markup:
    rows, lines = data.run.table("estimates"), list[Cells]()
    for candidate in [each for each in data.candidates if each.evidence == "estimated"][:_MOST_TABULATED]:
        own = rows[rows["candidate"] == candidate.candidate]
        for row in own[own["concurrency"].isin([*_AT_ONCE, own["concurrency"].max()])].itertuples():
            gpus = when(row.gpus_per_replica, counted(row.gpus_per_replica, "GPU"))
            ends = f"{duration(row.tpot_ms_low)} to {duration(row.tpot_ms_high)}"
            lines.append(
                [
                    name_cell(data, candidate, gpus) if row.concurrency == 1 else "",
                    f"{row.concurrency:,}",
                    duration(row.ttft_ms),
                    Cell(duration(row.tpot_ms), ends) if known(row.tpot_ms) else "",
                    show_number(row.requests_per_s, 2),
                    show_bytes(row.memory_bytes),
                ]
            )
    headings = [
        "Candidate",
        "Requests at once",
        "First token",
        "Each later token",
        "Requests a second",
        "Memory",
    ]
    return folded("One replica's estimated speed, by the size of its batch", table(headings, lines))


def today_against(deployed: list[Deployed], what: str) -> str:
    """`what` is the plan, with its cost."""
    if not deployed:
        return ""
    unknown = sum(each.usd_per_month is None for each in deployed)
    if unknown == len(deployed):
        return "None of the machines in Terraform has both a price and a count."
    total = sum(each.usd_per_month or 0 for each in deployed)
    machines = counted(sum(each.count or 0 for each in deployed if each.usd_per_month), "machine")
    against = when(what, f", against {what}")
    return sentences(
        f"Terraform has {machines}, for {when(unknown, 'at least ')}{usd(total)} a month{against}.",
        when(unknown, f"That leaves out {counted(unknown, 'resource')} of unknown cost."),
        when(len(deployed) > 1, "Some may do other work: 'resources' picks those that serve this."),
    )


def deployed_today(data: ReportData, subject: CostRow | None) -> str:
    priced = subject and known(subject.usd_per_month) and (data.winner or data.decision.likely_cheapest)
    return today_against(
        data.decision.deployed, f"{monthly(subject)} for {subject.candidate}" if subject and priced else ""
    )


def deployed_table(deployed: list[Deployed], sentence: str) -> Markup:
    lines = [
        Line(
            [
                each.address,
                each.kind or UNKNOWN,
                UNKNOWN if each.count is None else f"{each.count:,}",
                *(
                    UNKNOWN if figure is None else usd(figure)
                    for figure in (each.usd_per_hour, each.usd_per_month)
                ),
            ],
            each.note,
        )
        for each in deployed
    ]
    headings = ["Resource", "Type", "Machines", "Each, an hour", "All, a month"]
    return titled("Deployed today", paragraph(sentence), table(headings, lines, 2))
