"""Options and exit statuses that several commands share."""

from typing import Annotated

import typer

NO_ANSWER = 3

Name = Annotated[str, typer.Argument(metavar="NAME", help="The study's name.")]
AsJson = Annotated[bool, typer.Option("--json", help="Write one JSON document to stdout.")]
Database = Annotated[
    str | None,
    typer.Option("--db", metavar="URL", envvar="SPECTUNE_DB", help="The database. Default: SQLite in SPECTUNE_HOME."),
]
