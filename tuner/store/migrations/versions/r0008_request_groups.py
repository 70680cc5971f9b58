"""The groups in which a load drew its requests, which an interval has to draw alike."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("spectune_requests", sa.Column("session", sa.Integer))
    op.add_column("spectune_requests", sa.Column("stratum", sa.Integer))
