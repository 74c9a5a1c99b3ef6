"""The commands that take a study from its file to its report.

Each reads the study before it imports the stages, so that a mistyped key is refused at once.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from evalkit.cli.options import NO_ANSWER, REGRESSION, AsJson, Settings, Strict, StudyFile, Trust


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
    from evalkit.study import parse_overrides
    from evalkit.workflows.study_request import make_request

    named = {"baseline": str(baseline.expanduser().absolute())} if baseline else {}
    request = make_request(study, parse_overrides(settings) | named)

    from evalkit.cli.printing import show_answer, show_comparison, show_objections
    from evalkit.workflows.compare import stored_comparison
    from evalkit.workflows.pipeline import run_request, stages_in
    from evalkit.workflows.strict import objections

    results = run_request(request, out, stages_in(only), ray=ray, trust=trust)
    if comparison := stored_comparison(results):
        show_comparison(comparison)
    show_answer(results)
    unmet = strict and show_objections(objections(results, stages_in(only), against_baseline=True))
    if any(
        (each.table("variants")["status"] == "failed").any() for each in (results, *results.services.values())
    ):
        raise typer.Exit(1)
    if comparison and comparison.regressions:
        raise typer.Exit(REGRESSION)
    if unmet:
        raise typer.Exit(NO_ANSWER)


def estimate(
    study: StudyFile,
    out: Annotated[Path | None, typer.Option(help="The folder for the estimate and its report.")] = None,
    settings: Settings = None,
) -> None:
    """Price a study's offers from its model's config, with no weights and no measurement."""
    from evalkit.cli.printing import show_answer
    from evalkit.workflows.estimate import estimate

    show_answer(estimate(study, out, overrides=settings))


def prices(
    path: Annotated[Path, typer.Argument(help="A folder of .tf files, or the JSON of terraform show -json.")],
    price_lists: Annotated[
        list[str] | None,
        typer.Option("--price-list", metavar="FILE", help="A file or an https address. It may be repeated."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the machines in Terraform, with their prices."""
    from evalkit.cli.printing import show_deployed
    from evalkit.inputs.terraform import read_terraform
    from evalkit.run import Manifest
    from evalkit.stages.cost.pricing.deployed import priced
    from evalkit.stages.cost.pricing.listings import read_price_lists
    from evalkit.study import build_study

    study = build_study({"offers": [{"name": "any"}], "price_lists": price_lists}, where="--price-list")
    stack, (listings, notes) = (
        read_terraform(path.expanduser()),
        read_price_lists(study.price_lists, Manifest()),
    )
    deployed = [priced(each, listings).deployed for each in stack.machines]
    if as_json:
        typer.echo(json.dumps([each.dump() for each in deployed], indent=2))
    else:
        show_deployed(deployed)
    for note in (*stack.notes, *notes):
        typer.echo(note, err=True)


def decide(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN")],
    settings: Settings = None,
    strict: Strict = False,
    trust: Trust = False,
) -> None:
    """Redo gates, cost and report in a run folder. No model is loaded."""
    from evalkit.run import Run
    from evalkit.study import stored_study
    from evalkit.workflows.study_request import changes_to

    if settings and not (before := stored_study(Run(run_dir))).services:
        stored_study(Run(run_dir), changes_to(before, settings))

    from evalkit.cli.printing import show_answer, show_objections
    from evalkit.workflows import pipeline
    from evalkit.workflows.strict import objections

    results = pipeline.decide(run_dir, settings, trust=trust)
    show_answer(results)
    if strict and show_objections(objections(results)):
        raise typer.Exit(NO_ANSWER)


def check(study: StudyFile, settings: Settings = None, as_json: AsJson = False, trust: Trust = False) -> None:
    """Validate a study without loading weights, and show its plan."""
    from evalkit.workflows.study_request import make_request

    request = make_request(study, settings)
    if not trust:  # checking tries each `evaluate` module, and loads tokenizers
        request.refuse_received_code()

    from evalkit.cli.printing import show_plan
    from evalkit.workflows.check import validate
    from evalkit.workflows.check.plan import describe

    if request.study.services:
        from evalkit.workflows.services import checked_services

        plans = {name: describe(checked) for name, checked in checked_services(request).items()}
        plan: dict[str, Any] = {"name": request.study.name, "services": plans}
    else:
        plans = {"": (plan := describe(validate(request.study)))}
    if as_json:
        typer.echo(json.dumps(plan, indent=2))
    for place, each in enumerate(() if as_json else plans.values()):
        typer.echo("\n" * bool(place), nl=False)
        show_plan(each)


def traffic(
    log: Annotated[Path, typer.Argument(help="CSV, JSON Lines, Parquet, xlsx or a web server's access log.")],
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="columns.time, columns.requests, date_order or time_unit.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Summarize a request log."""
    from evalkit.cli.printing import show_traffic
    from evalkit.core.errors import InputError, suggest
    from evalkit.inputs.logs import READ_OPTIONS, read_workload_log
    from evalkit.inputs.traffic import summarize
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
