"""A study's upload, and the request to cancel it."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("spectune_studies", sa.Column("upload", sa.String(64)))
    op.add_column("spectune_studies", sa.Column("cancelling", sa.Boolean, nullable=False, server_default=sa.false()))
