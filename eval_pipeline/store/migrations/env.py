"""Alembic runs this inside the transaction that `Store._upgrade_schema` opens."""

from alembic import context

from eval_pipeline.store.database import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
