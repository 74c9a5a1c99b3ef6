"""What the commands print: an answer, a comparison, a plan and a traffic summary."""

import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import typer
from rich.console import Console
from rich.table import Table

from evalkit.core.findings import as_finding
from evalkit.core.messages import said, split_tools
from evalkit.core.units import show_bytes, show_duration, show_number, show_usd

if TYPE_CHECKING:
    from evalkit.run import Run
    from evalkit.run.decision import Deployed
    from evalkit.workflows.compare import Comparison

_BAR_WIDTH = 40
_MOST_CANDIDATES = 10  # a price list can bring hundreds
_TITLES = {"quality": "Quality", "speed": "Speed", "cost": "Cost", "materials": "Bill of materials"}
_VERDICTS = ("regression", "not confirmed", "not compared", "better", "changed")


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 160
    return console


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, padding=(0, 0, 0, 2))
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    _console().print(table, soft_wrap=False)


def _section(title: str, lines: Iterable[str] = ()) -> None:
    _console().print("\n".join([f"\n{title}", *(f"  {line}" for line in lines)]))


def _known(value: Any, show: Callable[[Any], str]) -> str:
    return "" if value is None else show(value)


def _range(row: dict[str, Any], name: str, show: Callable[[Any], str]) -> str:
    return " to ".join(
        dict.fromkeys(filter(None, (_known(row[f"{name}_{end}"], show) for end in ("low", "high"))))
    )


def show_objections(objections: list[str]) -> bool:
    for text in objections:
        typer.echo(f"--strict: {text}", err=True)
    return bool(objections)


def _gates_not_passed(results: "Run") -> Iterator[str]:
    """Every quality gate, since a run without costs has no other answer. Then what else a candidate failed."""
    gates, cost = results.table("gates"), results.table("cost")
    several = gates["machine"].nunique() > 1
    for verdict, words in (("fail", "fails"), ("inconclusive", "is inconclusive on")):
        for row in gates[gates["verdict"] == verdict].to_dict("records"):
            who = f"{row['variant']} on {row['machine']}" if several else row["variant"]
            yield f"{who} {words} the quality gate on {row['set']}: {row.get('reason') or row['metric']}"
    failed = cost[(cost["verdict"] == "fail") & (cost["failed_gate"] != "quality")]
    for row in failed.head(_MOST_CANDIDATES).to_dict("records"):
        yield f"{row['candidate']} fails the {row['failed_gate']} gate: {row['reason']}"
    if len(failed) > _MOST_CANDIDATES:
        yield f"cost.csv has {len(failed) - _MOST_CANDIDATES:,} more that fail."


def _refusals(results: "Run") -> Iterator[str]:
    from evalkit.run.findings import StoredFindings

    for note in StoredFindings(results).notes("quality"):
        if getattr(as_finding(note.text).values.get("said"), "code", "") == "refused_some":
            yield note.text


def show_deployed(deployed: list["Deployed"]) -> None:
    if not deployed:
        typer.echo("It has no machine that evalkit reads.")
        return
    shown = ("address", "kind", "count", "usd_per_hour", "usd_per_month")
    forms: tuple[Callable[[Any], str], ...] = (str, str, "{:,}".format, "${:g}".format, show_usd)
    rows = [
        [_known(getattr(each, key), show) or "unknown" for key, show in zip(shown, forms, strict=True)]
        for each in deployed
    ]
    show_table(["address", "type", "count", "each, an hour", "all, a month"], rows)
    total, whole = (
        sum(each.usd_per_month or 0 for each in deployed),
        all(each.usd_per_month is not None for each in deployed),
    )
    typer.echo(
        f"\nTogether they cost {'' if whole else 'at least '}{show_usd(total)} a month, without disks and network."
    )
    for each in (each for each in deployed if each.note):
        typer.echo(f"{each.address}: {each.note}")


def _show_costs(results: "Run") -> None:
    """Where there is no one answer to stand for them."""
    from evalkit.report.data import ReportData, monthly
    from evalkit.report.wording import known, price
    from evalkit.study import stored_study

    def whole(count: float) -> str:
        return f"{count:,.0f}" if known(count) else ""

    if results.info.study and results.info.study.get("services"):
        rows = results.table("services").fillna({"candidate": "", "shares_with": ""}).itertuples()
        show_table(
            ["service", "candidate", "replicas", "a month", "shares the machines of"],
            (
                [r.service, r.candidate, whole(r.replicas), price(r.usd_per_month).value, r.shares_with]
                for r in rows
            ),
        )
    elif results.info.estimated:
        candidates = [
            each for each in ReportData(stored_study(results), results).candidates if each.verdict != "fail"
        ]
        if priced := [each for each in candidates if known(each.usd_per_month)]:
            show_table(
                ["candidate", "machines", "replicas", "cost", "evidence"],
                (
                    [each.candidate, whole(each.machines), whole(each.replicas), monthly(each), each.evidence]
                    for each in priced[:_MOST_CANDIDATES]
                ),
            )
        for each in [each for each in candidates if not known(each.usd_per_month)][:_MOST_CANDIDATES]:
            typer.echo(f"{each.candidate} has no cost: {each.reason}")


def show_answer(results: "Run") -> None:
    from evalkit.report import ranked_warnings
    from evalkit.report.data import ReportData
    from evalkit.report.sections import search
    from evalkit.study import stored_study

    variants = results.table("variants")
    for row in variants[variants["status"] != "ok"].itertuples():
        typer.echo(
            f"{row.variant} {'was ' if row.status == 'skipped' else ''}{row.status}: {row.error}", err=True
        )
    for line in (*_refusals(results), *_gates_not_passed(results)):
        typer.echo(line)
    if decision := results.decision:
        _show_costs(results)
        typer.echo(f"\n{decision['reason']}")
        if served := decision.get("confirmation"):
            typer.echo(served["sentence"])
        if (study := stored_study(results)).search:
            typer.echo(search.outcome(ReportData(study, results)))
        for warning in ranked_warnings(results):
            typer.echo(f"Warning: {warning}")
    typer.echo(f"Report: {results.report}" if results.report.exists() else f"Run folder: {results.path}")


def show_comparison(comparison: "Comparison") -> None:
    lines = [f"Compared with {comparison.old}", *comparison.notes]
    for area, title in _TITLES.items():
        own = [change for change in comparison.changes if change.area == area]
        if not own and area != "materials":
            continue
        found = [
            change.text if area == "materials" else f"{verdict}: {change.text}"
            for verdict in _VERDICTS
            for change in own
            if change.verdict == verdict
        ]
        same = [change.text for change in own if change.verdict == "same"]
        if len(same) > 1:
            same = [
                f"{len(same)} {'other ' if found else ''}figures moved too little to matter, or not at all."
            ]
        lines += [title, *(f"  {line}" for line in found + same or ["Nothing changed."])]
    typer.echo("\n".join([*lines, comparison.headline]))


def _item_lines(item: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in item.items():
        if key == "messages":
            yield from ((message["role"], said(message)) for message in value)
            if tools := split_tools(value)[1]:
                yield "tools", ", ".join(tool["function"]["name"] for tool in tools)
        else:
            yield key, " | ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _slots(row: dict[str, Any]) -> str:
    """A request without tokens has a context of 1."""
    return f"{row['slots']:,.0f}" + (f" x {row['context']:,.0f}" if row["context"] > 1 else "")


def show_plan(plan: dict[str, Any]) -> None:
    _console().print(f"The study '{plan['name']}' is sound.")
    if plan["variants"]:
        _section(f"Variants, against the reference {plan['reference']}")
        show_table(
            ["variant", "runtime", "model", "weights", "memory", "slots x context"],
            (
                [row["name"], row["runtime"], row.get("endpoint") or row["model"]]
                + [_known(row.get(size), show_bytes) for size in ("size_bytes", "memory_bytes")]
                + [row.get("slots") and _slots(row)]
                for row in plan["variants"]
            ),
        )
        _section("Needs, about", _needs(plan))
    for entry in plan["sets"]:
        of = f" of {entry['total']:,}" if entry["total"] else ", about"
        first = [f"{key}: {textwrap.shorten(text, 200)}" for key, text in _item_lines(entry["first_item"])]
        title = (
            f"Set {entry['name']} ({entry['kind']}): {entry['items']:,} {entry['unit']}{of}. It starts with"
        )
        _section(title, [*first, *entry["notes"]])
    for row in plan["variants"]:
        for name, own in row.get("own_prompts", {}).items():
            first = [f"{key}: {textwrap.shorten(text, 200)}" for key, text in _item_lines(own["first_item"])]
            _section(f"{row['name']} has its own prompt on {name}. It starts with", [*first, *own["notes"]])
        if "sent" in row:
            _section(f"What {row['name']} will be sent", _sent(row["sent"]))
    if plan["traffic"]:
        _section("Traffic", _traffic(plan["traffic"]))
    _section("The workload that will be priced", _workload(plan["workload"]))
    _section("A first look, before any measurement")
    speed = "decode tokens/s" if "input_tokens" in plan["workload"]["sources"] else ""
    show_table(
        ["candidate", "fits", speed, "replicas", "a month", "evidence", "misses"],
        (
            [
                row["candidate"],
                {True: "yes", False: "no", None: ""}[row["fits"]],
                _range(row, "decode_tokens_per_s", lambda rate: show_number(rate, 2)),
                _range(row, "replicas", "{:,.0f}".format),
                _range(row, "usd_per_month", show_usd),
                row["evidence"],
                ", ".join(row["misses"]),
            ]
            for row in plan["first_look"]
        ),
    )
    for title in ("defaults", "warnings"):
        if plan[title]:
            _section(title.capitalize(), plan[title])


def _workload(workload: dict[str, Any]) -> list[str]:
    sources = workload["sources"]
    rate = f"{workload['requests_per_month']:,.0f} requests a month, {show_number(workload['peak_rps'])}/s at the peak"
    lengths = (
        f"{side.replace('_', ' ')}: {workload[f'{side}_mean']:,.0f} on average, {sources[side]}"
        for side in ("input_tokens", "shared_prefix", "output_tokens")
        if side in sources
    )
    return [f"traffic: {rate}, {sources['rate']}", *lengths]


def _needs(plan: dict[str, Any]) -> list[str]:
    lines = [
        f"download: {entry['what']}, {_known(entry['size_bytes'], show_bytes) or 'size unknown'}"
        for entry in plan["downloads"]
    ] or ["download: nothing"]
    if plan["memory_bytes"]:
        lines.append(f"disk: up to {show_bytes(plan['disk_bytes'])}")
        lines.append(
            f"memory: {show_bytes(plan['memory_bytes'])} of {show_bytes(plan['machine_memory_bytes'])}"
        )
    if plan["search_budget_s"]:
        lines.append(
            f"search: up to {show_duration(plan['search_budget_s'])}, and then the time for what it finds"
        )
    for entry in (each for each in plan["sets"] if each["scoring_s_high"]):
        time = _range(entry, "scoring_s", lambda time_s: show_duration(max(time_s, 1)))
        sooner = ", or less where it stops early" if plan["early_stop"] else ""
        lines.append(f"scoring {entry['name']} on this CPU: {time}{sooner}")
    return [*lines, f"timing: up to {show_duration(plan['speed_budget_s'])}, with the machine otherwise idle"]


def _sent(sent: dict[str, Any]) -> list[str]:
    prompts = (
        f"prompts from the set {sent['load_test_prompts']}" if sent["load_test_prompts"] else "random words"
    )
    if sent["reasoning_prompts"] and not sent["load_test_prompts"]:
        prompts += f" (or, if it reasons, prompts from the set {sent['reasoning_prompts']})"
    lines = [
        f"quality: {sent['texts']:,} texts from {', '.join(sent['sets'])}, about {sent['input_tokens']:,} tokens, "
        f"for answers of up to {sent['output_tokens_at_most']:,} tokens in all",
        f"speed: {prompts}, for up to {show_duration(sent['load_test_s'])}",
    ]
    if sent["max_spend_usd"] is None:
        return [
            *lines,
            "No offer prices it by the token, so it has no spending cap and is loaded to saturation.",
        ]
    cost = f"Quality costs about {show_usd(sent['quality_usd'])}."
    return [*lines, f"{cost} All spending stops at {show_usd(sent['max_spend_usd'])} (max_spend)."]


def _traffic(summary: dict[str, Any]) -> list[str]:
    from evalkit.inputs.traffic import show_span
    from evalkit.inputs.wording import show_period

    totals_per_s = summary["totals_per_s"] or 0
    busiest = show_period(totals_per_s) if totals_per_s > 60 else "60 s"
    lines = [
        f"requests: {summary['requests']:,} in {show_span(summary['duration_s'])}",
        f"mean rate: {show_number(summary['mean_rps'])}/s",
        f"peak rate: {show_number(summary['peak_rps'])}/s in the busiest {busiest}, "
        f"{show_number(summary['peak_to_mean'], 2)} times the mean",
    ]
    if summary["bursts"]:
        lines.append(f"bursts: {summary['bursts']}")
    if summary["burstiness"] is not None:
        lines.append(f"burstiness: {summary['burstiness']:.2f} (0 is even, 1 is random, more is bursts)")
    for side in ("input", "output"):
        figures = {name: summary[f"{side}_tokens_{name}"] for name in ("mean", "p50", "p95", "p99", "max")}
        known = [f"{name} {value:,.0f}" for name, value in figures.items() if value is not None]
        lines.append(f"{side} tokens: {', '.join(known) or 'not in the log'}")
    if (share := summary["shared_prefix_share"]) is not None:
        lines.append(f"shared prefixes: {share:.0%} of input tokens, for a prompt cache with no limit")
    month = f"a month: {summary['requests_per_month']:,.0f} requests. {summary['assumed']}"
    return [*lines, month, *summary["notes"]]


def show_traffic(summary: dict[str, Any]) -> None:
    _console().print("\n".join(_traffic(summary)))
    hours = {hour: rate for hour, rate in enumerate(summary["hourly_rps"]) if rate is not None}
    if len(hours) > 1:
        step = max(hours.values()) / _BAR_WIDTH or 1
        _section(
            "Requests a second, by hour "
            + ("of the log's clock" if summary["start"] else "from the first request"),
            (
                f"{hour:02d}  {'#' * round(rate / step):<{_BAR_WIDTH}} {show_number(rate)}"
                for hour, rate in hours.items()
            ),
        )
