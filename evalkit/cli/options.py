"""The arguments, options and exit statuses that several commands share."""

from typing import Annotated

import typer

REGRESSION, NO_ANSWER = 3, 4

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
