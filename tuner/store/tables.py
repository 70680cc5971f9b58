"""The tables, and how values are encoded in them. A change to a table needs a revision in migrations/versions."""

import json
import re
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    DateTime,
    Double,
    ForeignKey,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    UniqueConstraint,
    false,
)

from tuner.engine.secrets import hide_in_urls
from tuner.store.errors import UnreadableValue

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]|\\.)*"|Infinity|NaN')
# PostgreSQL takes only strict JSON. This number is too large for a float, so it reads back as infinity.
_STRICT = {"Infinity": "1e999", "NaN": "null"}

# Optuna keeps its own `studies` and `trials` in the same database.
PREFIX = "spectune_"
VERSION_TABLE = "spectune_version"


class StorableText(sa.TypeDecorator[str]):
    """Text from an engine, stored without the secrets in URLs and without characters that a database refuses."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and hide_in_urls(_NOT_TEXT.sub("\ufffd", value))

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> str | None:
        # An earlier release may have stored them.
        return value and hide_in_urls(value)


metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
    }
)

studies = Table(
    "spectune_studies",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", String(100), nullable=False, unique=True),
    Column("spec", JSON, nullable=False),
    Column("setup", JSON, nullable=False),
    Column("notes", JSON, nullable=False),
    Column("state", String(16), nullable=False),
    Column("reason", StorableText),
    Column("verdict", JSON),
    Column("progress", JSON),
    Column("holder", Text),
    Column("heartbeat", Double),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("upload", String(64)),
    Column("cancelling", Boolean, nullable=False, server_default=false()),
)

trials = Table(
    "spectune_trials",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("study_id", ForeignKey("spectune_studies.id", ondelete="CASCADE"), nullable=False),
    Column("number", Integer, nullable=False),
    Column("role", String(16), nullable=False),
    Column("speculative_config", JSON),
    Column("state", String(16), nullable=False),
    Column("reason", StorableText),
    Column("feasible", Boolean),
    Column("gain", JSON),
    Column("checks", JSON, nullable=False),
    Column("server", JSON, nullable=False),
    Column("warnings", JSON, nullable=False),
    Column("duration_s", Double, nullable=False),
    Column("against", Integer),
    Column("prediction", JSON),
    Column("fidelity", JSON),
    Column("offline", JSON, nullable=False),
    Column("started_at", DateTime(timezone=True), nullable=False),
    Column("log", StorableText, nullable=False),
    Column("engine_args", JSON, nullable=False, server_default="[]"),
    Column("rival_gains", JSON, nullable=False, server_default="{}"),
    Column("depths", JSON, nullable=False, server_default="[]"),
    UniqueConstraint("study_id", "number"),
)

loads = Table(
    "spectune_loads",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("trial_id", ForeignKey("spectune_trials.id", ondelete="CASCADE"), nullable=False),
    Column("name", Text, nullable=False),
    Column("metrics", JSON, nullable=False),
    Column("segments", JSON, nullable=False),
    UniqueConstraint("trial_id", "name"),
)

requests = Table(
    "spectune_requests",
    metadata,
    Column("load_id", ForeignKey("spectune_loads.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("line", Integer, nullable=False),
    Column("outcome", String(16), nullable=False),
    Column("due_s", Double, nullable=False),
    Column("sent_s", Double),
    Column("start_s", Double, nullable=False),
    Column("end_s", Double, nullable=False),
    Column("first_token_s", Double),
    Column("last_token_s", Double),
    Column("prompt_tokens", Integer),
    Column("output_tokens", Integer, nullable=False),
    Column("tpot_s", Double),
    Column("gaps", LargeBinary, nullable=False),
    Column("counted", String(16), nullable=False),
    Column("drafts", Integer),
    Column("draft_tokens", Integer),
    Column("accepted_tokens", Integer),
    Column("error", StorableText),
    Column("called_tool", Boolean),
    Column("reasoned", Boolean),
    Column("idle_s", Double, nullable=False, server_default="0"),
    Column("traits", StorableText),
    Column("session", Integer),
    Column("stratum", Integer),
)


def write_json(value: Any) -> str:
    """Encode a value as the strict JSON that PostgreSQL takes. Infinities survive, and NaN becomes null."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return _STRING_OR_CONSTANT.sub(lambda found: _STRICT.get(found[0], found[0]), json.dumps(value))


def read_json(text: str | bytes) -> Any:
    """Decode with msgspec, which is faster, and with `json` what that refuses: infinities and lone surrogates."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError):
        try:
            return json.loads(text)
        except ValueError:
            raise UnreadableValue from None


def is_ours(name: str | None, kind: str, _parents: object) -> bool:
    """Alembic's `include_name`: without it, autogenerate would drop Optuna's tables."""
    return kind != "table" or (name or "").startswith(PREFIX)
