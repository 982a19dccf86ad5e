"""The state that the schema is in, and the migrations that bring it up to date."""

from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Connection, text

from monitor.store.schema import metadata

_PACKAGE = Path(__file__).parents[1]
MIGRATIONS = _PACKAGE / "migrations" if (_PACKAGE / "migrations").is_dir() else _PACKAGE.parent / "migrations"
"""The wheel has them inside the package, and a checkout at its root."""
REVISIONS = sorted(script.name[:4] for script in MIGRATIONS.glob("versions/[0-9]*.py"))
VERSION_TABLE = "ckptmon_version"
_ADVISORY_LOCK = 0x636B70746D6F6E  # "ckptmon"
_SQLITE_TABLES = text("SELECT name, 1 FROM sqlite_master WHERE type = 'table' AND name LIKE 'ckptmon%'")
_POSTGRES_TABLES = text(
    "SELECT relname, EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary) FROM pg_class c"
    " WHERE relname = ANY(CAST(:names AS name[])) AND relkind IN ('r', 'p') AND pg_table_is_visible(c.oid)"
)


@dataclass(frozen=True, slots=True)
class SchemaState:
    revision: str | None
    tables: frozenset[str]
    without_key: frozenset[str]
    """A restore of Postgres creates the tables, then loads the rows, and only then adds the primary keys."""

    @property
    def is_current(self) -> bool:
        return self.revision == REVISIONS[-1]

    @property
    def is_newer(self) -> bool:
        return self.revision not in (None, *REVISIONS)

    @property
    def defect(self) -> str | None:
        """What shows that a restore is under way, or has stopped half-way. Writing then could make it fail."""
        if self.tables and self.revision is None:
            return f"{VERSION_TABLE} is absent or empty"
        if self.is_current and (absent := metadata.tables.keys() - self.tables):
            return f"the table {min(absent)} is absent"
        if self.without_key:
            return f"the table {min(self.without_key)} has no primary key"
        return None


def schema_state(connection: Connection) -> SchemaState:
    names = [VERSION_TABLE, *metadata.tables]
    if connection.dialect.name == "sqlite":
        rows = connection.execute(_SQLITE_TABLES)
    else:
        rows = connection.execute(_POSTGRES_TABLES, {"names": names})
    has_key = {name: bool(key) for name, key in rows if name in names}
    needs_key = {VERSION_TABLE, *(name for name, table in metadata.tables.items() if table.primary_key.columns)}
    revision = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}")) if VERSION_TABLE in has_key else None
    return SchemaState(
        revision, frozenset(has_key), frozenset(name for name in needs_key if has_key.get(name) is False)
    )


def select_every_column(connection: Connection) -> None:
    """Fails if a column is absent or may not be read."""
    for table in metadata.tables.values():  # as text: compiling them all would be a tenth of a daemon's start
        columns = ", ".join(f't."{column.name}"' for column in table.columns)
        connection.exec_driver_sql(f"SELECT {columns} FROM {table.name} t LIMIT 0").all()


def is_pg_restore_running(connection: Connection) -> bool:
    query = (
        "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pg_restore' AND datname = current_database()"
    )
    return connection.dialect.name != "sqlite" and bool(connection.scalar(text(query)))


def forbidden_schema(connection: Connection) -> str | None:
    """A Postgres schema on the search path that holds a history which this role may not see."""
    query = (
        "SELECT schemaname FROM pg_tables WHERE tablename = :name AND NOT has_schema_privilege(schemaname, 'USAGE')"
        " AND schemaname = ANY(regexp_split_to_array(current_setting('search_path'), '[\", ]+'))"
    )
    return None if connection.dialect.name == "sqlite" else connection.scalar(text(query), {"name": VERSION_TABLE})


def lock_for_upgrade(connection: Connection) -> None:
    """Of two daemons that start together, one waits here. On SQLite the write transaction is the lock."""
    if connection.dialect.name != "sqlite":
        connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _ADVISORY_LOCK})


def upgrade(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, "head")
