"""Open a database and bring it to the current schema. Optuna keeps its own tables in the same one."""

import contextlib
import os
import re
import sqlite3
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tuner.errors import InputError, SpectuneError
from tuner.paths import home
from tuner.store.errors import DatabaseDamaged, damage_in, drivers_message, fails_integrity_check
from tuner.store.tables import VERSION_TABLE, read_json, write_json

# The newest revision. Naming it here spares every command the import of Alembic.
REVISION = "0008"

_MIGRATIONS = Path(__file__).parent / "migrations"
# Without these, a server that vanishes holds a connection for a quarter of an hour.
_TIME_OUTS = {"connect_timeout": 5, "tcp_user_timeout": 15_000, "keepalives_idle": 5, "keepalives_interval": 5}
_SCHEMA_LOCK = int.from_bytes(b"spectune")
# A password ends at its first @, so the rest of it would be shown, and looked up, as the host.
_AT_IN_PASSWORD = re.compile(r"[^:]*://[^:/]*:[^@]*@(?:[^?]*|[^=]*)@")

_opened_files: set[Path] = set()


def database_url(given: str | None) -> sa.URL:
    """The URL for `--db`, which is a SQLAlchemy URL or the path of a SQLite file."""
    if not given or "://" not in given:
        path = Path(os.path.expanduser(given)).absolute() if given else home() / "spectune.db"
        return sa.URL.create("sqlite", database=str(path))
    if _AT_IN_PASSWORD.match(given):
        raise InputError("--db: write an @ in the password as %40")
    try:
        url = sa.make_url(given)
    except (sa.exc.ArgumentError, ValueError):
        raise InputError("--db: not a database URL; write it like sqlite:///studies.db") from None
    if url.get_backend_name() == "sqlite" and url.database in (None, "", ":memory:"):
        raise InputError("--db: an in-memory database would lose the study; name a file")
    return url.set(drivername="postgresql") if url.drivername == "postgres" else url


def shown(url: sa.URL) -> str:
    """The URL for messages: without the password, which may also be among the options."""
    return str(url.set(query={}))


def engine_options(url: sa.URL) -> dict[str, Any]:
    options: dict[str, Any] = {"json_serializer": write_json, "json_deserializer": read_json}
    if url.get_backend_name() == "sqlite":
        return options | {"connect_args": {"timeout": 60}}
    time_outs = _TIME_OUTS if url.get_driver_name().startswith("psycopg") else {}
    unset = {key: value for key, value in time_outs.items() if key not in url.query}
    return options | {"pool_pre_ping": True, "connect_args": unset}


def lock_schema(connection: sa.Connection) -> None:
    """On PostgreSQL, keep others from changing tables until the transaction ends."""
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.literal(_SCHEMA_LOCK, sa.BigInteger))))


def open_database(url: sa.URL, *, create: bool) -> sa.Engine:
    """Connect and migrate. Without `create`, a SQLite file that does not exist reads as empty and is not made."""
    try:
        on_file = url.get_backend_name() == "sqlite"
        engine = _sqlite(url, create) if on_file else sa.create_engine(url, **engine_options(url))
        with engine.connect() as connection:
            if _revision(connection) != REVISION:
                _migrate(connection)
        if on_file and create:
            _keep_private(Path(url.database or "").resolve())
    except (ImportError, sa.exc.ArgumentError) as error:
        raise InputError(f"--db: no driver for `{url.drivername}` ({error}); install it, or check the URL") from None
    except (sa.exc.DBAPIError, OSError) as error:
        if damage := damage_in(error):
            raise DatabaseDamaged(shown(url), damage) from None
        if on_file:
            require_intact(url)
        cause = drivers_message(error)
        raise SpectuneError(f"cannot open the database {shown(url)}: {cause}; check --db and SPECTUNE_HOME") from None
    return engine


def require_intact(url: sa.URL) -> None:
    """Raise if a SQLite file is damaged. Damage can hide rows without any error, and then shows as some other fault."""
    if url.get_backend_name() == "sqlite" and fails_integrity_check(Path(url.database or "")):
        raise DatabaseDamaged(shown(url), "it fails SQLite's integrity check") from None


def explain_by_damage() -> None:
    """Raise if a SQLite file that this process has opened is damaged. Call it after an unexplained error."""
    for path in list(_opened_files):
        require_intact(database_url(str(path)))


def _sqlite(url: sa.URL, create: bool) -> sa.Engine:
    path = Path(url.database or "")
    if not path.exists():
        if not create:
            return sa.create_engine("sqlite://")
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
    engine = sa.create_engine(url, **engine_options(url))
    _opened_files.add(path)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _record: object) -> None:
        # With WAL, a reader such as the leaderboard cannot block a running study.
        try:
            connection.execute("PRAGMA journal_mode=WAL")
        except sqlite3.OperationalError as error:
            # SQLite does not wait for another process that is making the same change, which lasts.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
        connection.execute("PRAGMA foreign_keys=ON")

    return engine


def _keep_private(path: Path) -> None:
    """Restore the mode that a copied or restored file may have lost. A file that another user owns is left alone."""
    for suffix in ("", "-wal", "-shm"):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            Path(f"{path}{suffix}").chmod(0o600)


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.scalar(sa.select(sa.column("version_num", sa.String)).select_from(sa.table(VERSION_TABLE)))


def _migrate(connection: sa.Connection) -> None:
    from alembic import command
    from alembic.config import Config
    from alembic.script import ScriptDirectory

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    if (found := _revision(connection)) and found not in known:
        where = shown(connection.engine.url)
        raise SpectuneError(f"the database {where} was written by a newer spectune; upgrade this one")
    lock_schema(connection)
    if connection.dialect.name == "sqlite":
        # The driver starts no transaction for DDL. This makes the upgrade whole or nothing, and one at a time.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    command.upgrade(config, "head")
    connection.commit()
