"""Options and exit statuses that several commands share."""

import math
import os
from typing import TYPE_CHECKING, Annotated

import typer

from tuner.errors import InputError

if TYPE_CHECKING:
    from tuner.service.client import Client

NO_ANSWER = 3

Name = Annotated[str, typer.Argument(metavar="NAME", help="The study's name.")]
AsJson = Annotated[bool, typer.Option("--json", help="Write one JSON document to stdout.")]
Database = Annotated[
    str | None,
    typer.Option("--db", metavar="URL", envvar="SPECTUNE_DB", help="The database. Default: SQLite in SPECTUNE_HOME."),
]
Server = Annotated[
    str | None, typer.Option("--server", metavar="URL", envvar="SPECTUNE_SERVER", help="A service's address.")
]


def client_for(server: str | None, db: str | None) -> "Client | None":
    """None for a local database. A flag wins over a variable, and of two variables the server's."""
    db_typed = db and db != os.environ.get("SPECTUNE_DB")
    if not server or (db_typed and server == os.environ.get("SPECTUNE_SERVER")):
        return None
    if db_typed:
        raise InputError("--db, --server: a service has its own database; give one of the two")

    from tuner.service.client import Client

    return Client(server)


def positive(value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and value > 0):
        raise typer.BadParameter("must be a number above 0")
    return value
