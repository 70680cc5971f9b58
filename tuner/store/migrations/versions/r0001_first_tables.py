"""Studies, trials, loads and requests."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "spectune_studies",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.String(100), nullable=False, unique=True),
        sa.Column("spec", sa.JSON, nullable=False),
        sa.Column("setup", sa.JSON, nullable=False),
        sa.Column("notes", sa.JSON, nullable=False),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("verdict", sa.JSON),
        sa.Column("progress", sa.JSON),
        sa.Column("holder", sa.Text),
        sa.Column("heartbeat", sa.Double),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "spectune_trials",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("study_id", sa.Integer, sa.ForeignKey("spectune_studies.id", ondelete="CASCADE"), nullable=False),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("role", sa.String(16), nullable=False),
        sa.Column("speculative_config", sa.JSON),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("feasible", sa.Boolean),
        sa.Column("gain", sa.JSON),
        sa.Column("checks", sa.JSON, nullable=False),
        sa.Column("server", sa.JSON, nullable=False),
        sa.Column("warnings", sa.JSON, nullable=False),
        sa.Column("duration_s", sa.Double, nullable=False),
        sa.Column("against", sa.Integer),
        sa.Column("prediction", sa.JSON),
        sa.Column("fidelity", sa.JSON),
        sa.Column("offline", sa.JSON, nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("log", sa.Text, nullable=False),
        sa.UniqueConstraint("study_id", "number"),
    )
    op.create_table(
        "spectune_loads",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("trial_id", sa.Integer, sa.ForeignKey("spectune_trials.id", ondelete="CASCADE"), nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("metrics", sa.JSON, nullable=False),
        sa.Column("segments", sa.JSON, nullable=False),
        sa.UniqueConstraint("trial_id", "name"),
    )
    op.create_table(
        "spectune_requests",
        sa.Column("load_id", sa.Integer, sa.ForeignKey("spectune_loads.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("line", sa.Integer, nullable=False),
        sa.Column("outcome", sa.String(16), nullable=False),
        sa.Column("due_s", sa.Double, nullable=False),
        sa.Column("sent_s", sa.Double),
        sa.Column("start_s", sa.Double, nullable=False),
        sa.Column("end_s", sa.Double, nullable=False),
        sa.Column("first_token_s", sa.Double),
        sa.Column("last_token_s", sa.Double),
        sa.Column("prompt_tokens", sa.Integer),
        sa.Column("output_tokens", sa.Integer, nullable=False),
        sa.Column("tpot_s", sa.Double),
        sa.Column("gaps", sa.LargeBinary, nullable=False),
        sa.Column("counted", sa.String(16), nullable=False),
        sa.Column("drafts", sa.Integer),
        sa.Column("draft_tokens", sa.Integer),
        sa.Column("accepted_tokens", sa.Integer),
        sa.Column("error", sa.Text),
    )
