"""The commands that take a study from its file to its report."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from evalkit.run import Run

_MOST_CANDIDATES = 10  # on the console; a price list can bring hundreds
StudyFile = Annotated[str, typer.Argument(help="A study file, or a ready study's name, such as quickstart.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a key; it may be dotted.")
]
Trust = Annotated[
    bool, typer.Option("--trust", help="Let a run folder that you did not make run the code that it names.")
]
Strict = Annotated[
    bool,
    typer.Option(
        "--strict",
        help="Exit with 4 if nothing is recommended, a gate cannot be judged, or nothing compares.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def run(
    study: StudyFile,
    out: Annotated[Path | None, typer.Option(help="The run folder. The same one resumes.")] = None,
    only: Annotated[str, typer.Option(help="The stages to run.")] = "quantize,quality,speed,cost,report",
    settings: Settings = None,
    baseline: Annotated[
        Path | None, typer.Option(help="A run to compare with. A regression exits with 3.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Measure on this Ray cluster: HOST:PORT, or auto.")
    ] = None,
    strict: Strict = False,
    trust: Trust = False,
) -> None:
    """Run a study's notebooks, and write its report."""
    from evalkit.cli.upkeep import NO_ANSWER, REGRESSION, show_comparison
    from evalkit.study import parse_overrides
    from evalkit.workflows.compare import stored_comparison
    from evalkit.workflows.pipeline import run_study, stages_in
    from evalkit.workflows.strict import objections

    named = {"baseline": str(baseline.expanduser().absolute())} if baseline else {}
    results = run_study(
        study, out, only=only, overrides=parse_overrides(settings) | named, ray=ray, trust=trust
    )
    if comparison := stored_comparison(results):
        show_comparison(comparison)
    show_answer(results)
    unmet = strict and _show_objections(objections(results, stages_in(only), against_baseline=True))
    if (results.table("variants")["status"] == "failed").any():
        raise typer.Exit(1)
    if comparison and comparison.regressions:
        raise typer.Exit(REGRESSION)
    if unmet:
        raise typer.Exit(NO_ANSWER)


def decide(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN")],
    settings: Settings = None,
    strict: Strict = False,
    trust: Trust = False,
) -> None:
    """Redo gates, cost and report in a run folder. No model is loaded."""
    from evalkit.cli.upkeep import NO_ANSWER
    from evalkit.workflows import pipeline
    from evalkit.workflows.strict import objections

    results = pipeline.decide(run_dir, settings, trust=trust)
    show_answer(results)
    if strict and _show_objections(objections(results)):
        raise typer.Exit(NO_ANSWER)


def _show_objections(objections: list[str]) -> bool:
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


def show_answer(results: "Run") -> None:
    from evalkit.report import ranked_warnings

    variants = results.table("variants")
    for row in variants[variants["status"] != "ok"].itertuples():
        typer.echo(
            f"{row.variant} {'was ' if row.status == 'skipped' else ''}{row.status}: {row.error}", err=True
        )
    for line in _gates_not_passed(results):
        typer.echo(line)
    if decision := results.decision:
        typer.echo(f"\n{decision['reason']}")
        for warning in ranked_warnings(results):
            typer.echo(f"Warning: {warning}")
    typer.echo(f"Report: {results.report}" if results.report.exists() else f"Run folder: {results.path}")


def check(study: StudyFile, settings: Settings = None, as_json: AsJson = False, trust: Trust = False) -> None:
    """Validate a study without loading weights, and show its plan."""
    from evalkit.cli.views import show_plan
    from evalkit.workflows.check import validate
    from evalkit.workflows.check.plan import describe
    from evalkit.workflows.study_request import make_request

    request = make_request(study, settings)
    if not trust:  # checking tries each `evaluate` module, and loads tokenizers
        request.refuse_received_code()
    plan = describe(validate(request.study))
    if as_json:
        typer.echo(json.dumps(plan, indent=2))
    else:
        show_plan(plan)


def traffic(
    log: Annotated[Path, typer.Argument(help="CSV, JSON Lines, Parquet, xlsx or a web server's access log.")],
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="columns.time=NAME, date_order or time_unit."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Summarize a request log."""
    from evalkit.cli.views import show_traffic
    from evalkit.core.errors import InputError, suggest
    from evalkit.inputs.logs import READ_OPTIONS, read_workload_log, summarize
    from evalkit.study import build_study, parse_overrides

    options = parse_overrides(settings)
    for key in options:
        if key.partition(".")[0] not in READ_OPTIONS:
            raise InputError(f"--set {key}: unknown key. {suggest(key, READ_OPTIONS)}")
    content = {"offers": [{"name": "any"}], "workload": {"log": str(log)}}
    study = build_study(content, {f"workload.{key}": value for key, value in options.items()}, where="--set")
    read = read_workload_log(study.workload)
    assert read is not None
    summary = {**asdict(summarize(read.requests, read.start)), "notes": read.notes}
    if as_json:
        typer.echo(json.dumps(summary, indent=2))
    else:
        show_traffic(summary)
