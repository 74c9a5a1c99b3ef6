"""The candidates side by side, with their verdicts and prices."""

from markupsafe import Markup

from evalkit.report.charts import Row
from evalkit.report.data import ReportData, is_exact, monthly, passes_on_trust, price_of
from evalkit.report.markup import NOTHING, Cell, Cells, Line, folded, paragraph, part, table, titled
from evalkit.report.sections.quality import main_metrics
from evalkit.report.wording import (
    capital,
    counted,
    duration,
    known,
    percent,
    price,
    sentences,
    time_name,
    when,
)
from evalkit.run.decision import CostRow

FIRST_CANDIDATES = 12
_FIRST_COMMANDS = 3


def name_cell(data: ReportData, candidate: CostRow, small: str = "") -> Cell:
    return Cell(candidate.candidate, small, data.hue_of(candidate))


def unit_price(candidate: CostRow, value: float) -> str:
    """It is no surer than the monthly cost that it is a share of."""
    exact = is_exact(candidate) and not price_of(candidate).range
    return when(known(value), price(value, exact=exact).value)


def cost_row(data: ReportData, candidate: CostRow, value: float, low: float, high: float) -> Row:
    trusted = passes_on_trust(candidate)
    verdict = "recommended" if candidate.label == "recommended" else candidate.verdict
    return Row(
        candidate.candidate,
        data.hue_of(candidate),
        value,
        low,
        high,
        price(value, low, high, is_exact(candidate)).value,
        estimated=trusted or candidate.evidence == "estimated",
        faint=candidate.verdict == "fail",
        verdict="on trust" if trusted else verdict,
    )


def _verdict(candidate: CostRow) -> Cell:
    gate = candidate.failed_gate.replace("_", " ")
    label = candidate.label
    if passes_on_trust(candidate):
        return Cell("on trust", label, badge="trust")
    if label == "recommended":
        return Cell(label, badge=label)
    return Cell(candidate.verdict, label or when(gate, f"on {gate}"), badge=candidate.verdict)


def candidates(data: ReportData) -> Markup:
    main, lines = next(iter(main_metrics(data)), None), []
    for each in data.candidates:
        row = main.row_for(each) if main else None
        quality = Cell(*main.show(row)) if main and row else Cell("unknown" if main else "")
        if main and row and main.difference and each.variant == data.study.reference:
            quality = Cell("reference")
        if row and not each.machine:
            quality = quality._replace(small=f"on {row.machine}")
        wait_ms = 1000 * each.job_s if data.bulk else each.time_ms(data.time_metric)
        fleet = (
            Cell(f"{each.replicas:,.0f}", when(not data.bulk, f"{percent(each.utilization)} busy"))
            if known(each.replicas)
            else Cell("")
        )
        cells: Cells = [
            name_cell(data, each, each.evidence),
            _verdict(each),
            Cell(*price_of(each)),
            unit_price(each, each.usd_per_1k_requests),
            fleet,
            quality,
            duration(wait_ms) if known(wait_ms) else "",
        ]
        lines.append(
            Line(
                cells,
                sentences(each.reason, when(each.verdict == "inconclusive", each.cure), each.flags),
                each.label == "recommended",
                passes_on_trust(each),
            )
        )
    headings = ["Candidate", "Verdict", "A month", f"Per 1,000 {data.noun}s", "Replicas"]
    headings += [capital(main.metric.label) + when(main.difference, " change") if main else ""]
    headings += ["Time for the job" if data.bulk else capital(time_name(data.time_metric))]
    rest = lines[FIRST_CANDIDATES:]
    return table(headings, lines[:FIRST_CANDIDATES], 2) + folded(
        counted(len(rest), "more candidate"), table(headings, rest, 2)
    )


def unit_costs(data: ReportData) -> Markup:
    lines: list[list[Cell | str]] = []
    for each in (each for each in data.candidates if known(each.usd_per_month)):
        prices = (
            each.usd_per_1k_requests,
            each.usd_per_1k_requests_at_full,
            each.usd_per_mtok,
            each.usd_per_mtok_at_full,
        )
        lines.append([name_cell(data, each), *(unit_price(each, usd) or "unknown" for usd in prices)])
    headings = [
        "Candidate",
        f"Per 1,000 {data.noun}s",
        "If never idle",
        "Per million tokens",
        "If never idle",
    ]
    title = f"Cost per {data.noun}{when(data.counts_tokens, ' and per token')}, as used and if never idle"
    shown = slice(None if data.counts_tokens else 3)
    return folded(title, table(headings[shown], [line[shown] for line in lines]))


def worth_measuring(data: ReportData) -> Markup:
    by_command: dict[str, CostRow] = {}
    for entry in data.decision.worth_measuring:
        by_command.setdefault(entry.command, data.candidate(entry.candidate))
    blocks = [
        paragraph(f"{each.candidate} is estimated at {monthly(each)}. On that hardware, run:")
        + part("command", data.command(command))
        for command, each in by_command.items()
    ]
    if not blocks:
        return NOTHING
    rest = blocks[_FIRST_COMMANDS:]
    merges = any(command.startswith("evalkit run") for command in by_command) and not data.info.estimated
    closing = paragraph(
        sentences(
            when(merges, "After an evalkit run, join that run and this one with evalkit merge."),
            when(
                any(command.startswith("vllm") for command in by_command),
                "Start vllm serve in a terminal of its own. RUN is this report's folder.",
            ),
        ),
        quiet=True,
    )
    return titled("Worth measuring", *blocks[:_FIRST_COMMANDS], folded(f"{len(rest)} more", *rest), closing)
