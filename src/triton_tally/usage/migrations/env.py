"""Alembic runs this file. `Database` hands it a connection that already holds the write lock."""

from alembic import context

from triton_tally.usage.tables import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
