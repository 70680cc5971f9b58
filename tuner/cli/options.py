"""Options and exit statuses that several commands share."""

import math
from typing import Annotated

import typer

NO_ANSWER = 3

Name = Annotated[str, typer.Argument(metavar="NAME", help="The study's name.")]
AsJson = Annotated[bool, typer.Option("--json", help="Write one JSON document to stdout.")]
Database = Annotated[
    str | None,
    typer.Option("--db", metavar="URL", envvar="SPECTUNE_DB", help="The database. Default: SQLite in SPECTUNE_HOME."),
]


def positive(value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and value > 0):
        raise typer.BadParameter("must be a number above 0")
    return value
