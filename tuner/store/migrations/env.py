"""Alembic's entry point. It runs on the connection, and in the transaction, that `database.py` hands it."""

from alembic import context

from tuner.store.tables import VERSION_TABLE, is_ours, metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    version_table=VERSION_TABLE,
    include_name=is_ours,
    render_as_batch=True,
)
context.run_migrations()
