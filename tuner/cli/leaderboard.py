"""`ui`."""

import os
import socket
import sys
from typing import Annotated

import typer

from tuner.bundled import bundled
from tuner.cli.options import Database
from tuner.errors import InputError


def ui(
    port: Annotated[int, typer.Option(metavar="N", min=1, max=65535, help="The port on 127.0.0.1.")] = 8501,
    db: Database = None,
) -> None:
    """Open the leaderboard."""
    from tuner.store.reader import Store

    # Fail here, not in the browser, if the database cannot be read.
    Store(db)
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise InputError(f"--port: cannot listen on {port} ({os.strerror(error.errno or 0)}); choose another") from None
    if db:
        os.environ["SPECTUNE_DB"] = db
    os.execv(sys.executable, [sys.executable, "-P", str(bundled("ui") / "serve.py"), str(port)])
