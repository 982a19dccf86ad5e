"""Spares the tests the work that is the same for every database that they open, and is most of a small test.

An empty SQLite database gets the schema that the migrations gave the first one. Postgres, and a database that has any
table, are migrated as usual. And all engines of one kind share their compiled statements.
"""

from alembic import command
from sqlalchemy import Dialect, Engine, create_engine, event

from monitor.store.migrating import upgrade

migrate = command.upgrade
_statements = []


def copy_or_migrate(config, revision):
    """Stands in for `alembic.command.upgrade`."""
    connection = config.attributes["connection"]
    if revision != "head" or connection.dialect.name != "sqlite" or _definitions(connection):
        migrate(config, revision)
    elif _statements:
        for statement in _statements:
            connection.exec_driver_sql(statement)
    else:
        migrate(config, revision)
        rows = [line for line in connection.connection.iterdump() if line.startswith("INSERT")]
        _statements[:] = _definitions(connection) + rows


def _definitions(connection):
    query = "select sql from sqlite_master where name not like 'sqlite%' order by rowid"
    return connection.exec_driver_sql(query).scalars().all()


class _CompiledStatements(dict):
    """SQLAlchemy's keys hold each engine's own dialect object."""

    def get(self, key):
        return super().get(self._shared(key))

    def __setitem__(self, key, compiled):
        super().__setitem__(self._shared(key), compiled)

    def _shared(self, key):
        return tuple(type(part) if isinstance(part, Dialect) else part for part in key)


def share_from_now_on():
    command.upgrade, compiled = copy_or_migrate, _CompiledStatements()
    event.listen(Engine, "engine_connect", lambda connection: connection.execution_options(compiled_cache=compiled))


def learn():
    """For a process that is about to fork."""
    with (engine := create_engine("sqlite://")).begin() as connection:
        upgrade(connection)
    engine.dispose()
