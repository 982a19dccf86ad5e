"""Runs on the connection that `Database.migrate` hands over, inside its transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="ckptmon_version")
context.run_migrations()
