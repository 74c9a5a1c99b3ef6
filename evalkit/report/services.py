"""The report of several services. Each service's own report stands behind it."""

from math import nan
from urllib.parse import quote

from markupsafe import Markup

from evalkit.core.units import show_number
from evalkit.report.charts import Axis, Chart, Row, Rows, chart_html, dollars
from evalkit.report.data import ReportData
from evalkit.report.export import export_sections
from evalkit.report.markup import NOTHING, Cell, Line, Shown, paragraph, part, section, table
from evalkit.report.sections.appendix import repeat
from evalkit.report.sections.estimates import deployed_table, today_against
from evalkit.report.sections.first_screen import REPLICA, FirstScreen, Term, eyebrow
from evalkit.report.sections.key_figures import KeyFigure
from evalkit.report.sections.workload import describe_workload
from evalkit.report.wording import (
    Rounded,
    capital,
    counted,
    duration,
    known,
    listed,
    price,
    sentences,
    time_name,
    time_unit,
    usd,
    when,
)
from evalkit.run import Run
from evalkit.run.services import FOLDER, Budget, ServiceRow, service_run
from evalkit.stages.cost.chain.planning import chain_targets
from evalkit.stages.cost.chain.simulation import SHARED_SPEED
from evalkit.study import Study, stored_study


def _total(budget: Budget) -> Rounded:
    exact = all(row.evidence == "simulated" for row in budget.services)
    return price(budget.usd_per_month, budget.usd_per_month_low, budget.usd_per_month_high, exact)


def _tiles(study: Study, budget: Budget) -> list[KeyFigure]:
    total, tiles = _total(budget), []
    if known(budget.usd_per_month):
        tiles.append(
            KeyFigure("Monthly cost", capital(total.value), [f"Range: {total.range}"] if total.range else [])
        )
    targets = {f"{measure}_p{percent}": ms for (measure, percent), ms in chain_targets(study).items()}
    for metric in (each for each in list(targets)[:2] or ["latency_ms_p95"] if each in budget.latency_ms):
        planned, time_ms = (
            known(budget.usd_per_month) or budget.status == "recommended",
            budget.latency_ms[metric],
        )
        details = ["Simulated at the peak" if planned else "Simulated with no other request"]
        details += [f"Target: {duration(targets[metric])}"] if targets else []
        verdict = (
            "fail" if time_ms > targets.get(metric, nan) else "pass" if budget.recommended else "inconclusive"
        )
        tiles.append(
            KeyFigure(
                f"{capital(time_name(metric))}, end to end",
                duration(time_ms),
                details,
                when(targets, verdict),
            )
        )
    if tiles and known(budget.usd_per_month):
        machines = sum(row.machines for row in budget.services if known(row.machines))
        guests = [row.service for row in budget.services if row.shares_with]
        tiles.append(
            KeyFigure(
                "Hardware", counted(machines, "machine"), [f"None for {listed(guests)}"] if guests else []
            )
        )
    return tiles


def _sharing(budget: Budget) -> str:
    shared = [
        f"{row.service} runs on the machines of {row.shares_with}."
        for row in budget.services
        if row.shares_with
    ]
    apart = when(
        known(budget.usd_per_month_apart),
        f"On machines of their own, the total is {usd(budget.usd_per_month_apart)}.",
    )
    return sentences(*shared, when(shared, apart))


def _today(budget: Budget) -> str:
    return today_against(
        budget.deployed, when(known(budget.usd_per_month), f"{_total(budget).value} for this plan")
    )


def _chain(study: Study) -> str:
    def called(calls: float, parallel: bool) -> str:
        if calls < 1:
            return f" for {calls:.0%} of requests"
        return when(calls > 1, f" {show_number(calls)} times {'at once' if parallel else 'in turn'}")

    links = [link.service + called(link.calls, link.parallel) for link in study.chain]
    return when(links, f"One request calls {', then '.join(links)}.")


def first_screen(study: Study, run: Run, budget: Budget) -> FirstScreen:
    total = when(known(budget.usd_per_month), f"for {_total(budget).value} a month")
    services = counted(len(budget.services), "service")
    if budget.recommended:
        headline = f"{'On trust: run' if budget.on_trust else 'Run'} {services}{when(total, ' ')}"
    else:
        headline = f"Likely cheapest: {services} " if total else budget.reason.partition(".")[0]
    fleets = (when(known(row.replicas), ", " + counted(row.replicas, "replica")) for row in budget.services)
    plan = [
        f"{row.service}: {row.candidate}{fleet}." for row, fleet in zip(budget.services, fleets, strict=True)
    ]
    terms = [
        Term("The plan" if total or budget.recommended else "Closest", sentences(*plan)),
        Term("Shared machines", _sharing(budget)),
        Term("Deployed today", _today(budget)),
        Term("The chain", _chain(study)),
    ]
    return FirstScreen(
        "on_trust" if budget.recommended and budget.on_trust else budget.status,
        eyebrow(study, run.info),
        headline,
        total,
        budget.reason,
        _tiles(study, budget),
        [term for term in terms if term.text],
        list(budget.warnings),
        REPLICA,
    )


def _line(place: int, row: ServiceRow) -> Line:
    return Line(
        [
            Cell(row.service, hue=place),
            Cell(row.candidate or "", row.evidence or ""),
            Cell(row.verdict, badge=row.verdict),
            when(known(row.replicas), f"{row.replicas:,.0f}"),
            Cell(usd(row.usd_per_month), when(row.shares_with, f"paid by {row.shares_with}")),
            when(known(row.latency_ms_p95), duration(row.latency_ms_p95)),
        ],
        row.note,
    )


def _costs(budget: Budget) -> Markup:
    rows = [
        Row(
            row.service,
            place,
            row.usd_per_month,
            text=usd(row.usd_per_month),
            estimated=row.verdict != "pass",
        )
        for place, row in enumerate(budget.services)
    ]
    if not (len(rows) > 1 and budget.usd_per_month > 0):
        return NOTHING
    most = max(rows, key=lambda row: row.value)
    sentence = f"{most.label} is {most.value / budget.usd_per_month:.0%} of the bill."
    return chart_html(
        "service_costs", Chart("Cost by service", sentence, [Rows(dollars("Cost (dollars a month)"), rows)])
    )


def _times(budget: Budget) -> Markup:
    timed = [
        (place, row)
        for place, row in enumerate(budget.services)
        if known(row.calls) and known(row.latency_ms_p95)
    ]
    if not (timed and known(budget.usd_per_month) and (whole_ms := budget.latency_ms.get("latency_ms_p95"))):
        return NOTHING
    unit = time_unit(whole_ms)
    rows = [
        Row(row.service, place, row.latency_ms_p95 / unit.size, text=duration(row.latency_ms_p95))
        for place, row in timed
    ]
    rows.append(Row("end to end", len(budget.services), whole_ms / unit.size, text=duration(whole_ms)))
    sentence = (
        f"95% of requests end within {duration(whole_ms)}. That comes from following each request through the chain, "
        "and is not a sum of these: a request is seldom slow in every service."
    )
    return chart_html(
        "service_times",
        Chart("Latency by service", sentence, [Rows(Axis(f"p95 latency of a call ({unit.name})"), rows)]),
    )


def _behind(study: Study, run: Run) -> Markup:
    entries = []
    for name in study.services:
        own = ReportData(stored_study(own_run := service_run(run, name)), own_run)
        address = quote(f"{FOLDER}/{name}/{own_run.report.name}")
        entries.append((name, part("linked", describe_workload(own, own.study.model), address, "Its report")))
    return part("terms", entries) + paragraph("To send these too, send the whole run folder.", quiet=True)


def _method(study: Study) -> Markup:
    entries = [
        (
            "Each service",
            "It is an ordinary study, with its own gates. A service outside the chain keeps its own traffic.",
        ),
        (
            "The chain",
            "User requests are replayed through every service's simulation in turn, at the usual rate and at the peak. "
            "Candidates, replicas and shared machines are chosen together. Network time between services is left out.",
        ),
        (
            "Sharing",
            "Services share a kind of machine if its memory holds them with a fifth to spare. While two work at once, "
            f"each is taken to run at {SHARED_SPEED:.0%} of its speed.",
        ),
    ]
    return part("terms", entries if study.chain else entries[:1])


def write_report(study: Study, run: Run, budget: Budget) -> None:
    headings = ["Service", "Candidate", "Its gates", "Replicas", "A month", "p95 latency of a call"]
    services = table(headings, [_line(*each) for each in enumerate(budget.services)], 3)
    pieces = [
        part("answer", first_screen(study, run, budget)),
        section(
            "services",
            "The services",
            services,
            _costs(budget),
            deployed_table(budget.deployed, _today(budget)),
        ),
        section("latency", "Where the time goes", _times(budget)),
        section("reports", "Each service's own report", _behind(study, run)),
        section("method", "Method", _method(study)),
        section("repeat", "Repeat this study", repeat(ReportData(study, run))),
    ]
    export_sections(map(Shown, pieces), run)
