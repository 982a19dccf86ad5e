"""Connections, transactions and migrations, alike on SQLite and Postgres."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Row, Table, create_engine, event, inspect, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError

from monitor.errors import ServiceUnavailable, UserError, install_hint
from monitor.store.address import shown

Record = Row[*tuple[Any, ...]]
_PACKAGE = Path(__file__).parents[1]
MIGRATIONS = _PACKAGE / "migrations" if (_PACKAGE / "migrations").is_dir() else _PACKAGE.parent / "migrations"
"""The wheel has them inside the package, and a checkout at its root."""
REVISIONS = sorted(script.name[:4] for script in MIGRATIONS.glob("versions/[0-9]*.py"))
_MIGRATION_LOCK = 0x636B70746D6F6E  # "ckptmon"
_POSTGRES_DEFAULTS = {
    "connect_timeout": 5,
    "tcp_user_timeout": 60_000,
    "keepalives_idle": 30,
    "client_encoding": "utf8",
}
_READ_ONLY = "25006"  # what a Postgres that has become a standby answers


class DatabaseUnavailable(ServiceUnavailable):
    pass


class DatabaseBusy(DatabaseUnavailable):
    """Another writer holds SQLite. Even a single run waits for that."""


class Database:
    def __init__(self, url: URL) -> None:
        self.url = url
        self._is_sqlite = url.drivername == "sqlite"
        # SQLite's own waiting for a writer is by sleeping and polling.
        self._one_writer: AbstractContextManager[Any] = threading.Lock() if self._is_sqlite else nullcontext()
        defaults = {key: value for key, value in _POSTGRES_DEFAULTS.items() if key not in url.query}
        try:
            self._engine = create_engine(
                url, connect_args={"timeout": 5} if self._is_sqlite else defaults, hide_parameters=True, max_overflow=-1
            )
        except ImportError as error:
            raise UserError(f"Postgres needs the `postgres` extra; {install_hint('postgres')}.") from error
        if self._is_sqlite:
            event.listen(self._engine, "connect", _prepare_sqlite)

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except DBAPIError as error:
            cause = " ".join(str(error.orig).split())
            if type(error.orig) is sqlite3.DatabaseError:
                raise UserError(f"{shown(self.url)}: {cause}; restore it from a backup, or name another.") from None
            if (
                isinstance(error, OperationalError | InterfaceError)
                or getattr(error.orig, "sqlstate", "") == _READ_ONLY
            ):
                is_busy = getattr(error.orig, "sqlite_errorname", "").startswith("SQLITE_BUSY")
                raise (DatabaseBusy if is_busy else DatabaseUnavailable)(
                    f"{shown(self.url)}: the database is away ({cause})"
                ) from None
            raise

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self._one_writer, self.reading() as connection:
            if self._is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection
            connection.commit()

    def migrate(self) -> None:
        """Bring the schema up to date. Of two daemons that start together, one waits for the other."""
        with self.reading() as connection:
            if self._revision(connection) == REVISIONS[-1]:
                return
            if self._is_sqlite:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        from alembic import command
        from alembic.config import Config

        with self.writing() as connection:
            if not self._is_sqlite:
                connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _MIGRATION_LOCK})
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
            try:
                command.upgrade(config, "head")
            except DBAPIError as error:
                if isinstance(error, OperationalError):
                    raise
                cause = str(error.orig).splitlines()[0]
                raise UserError(f"{shown(self.url)}: cannot create the schema ({cause}); check the rights.") from None

    def require_current(self) -> None:
        """For commands that only look: they neither create a database nor migrate one under a running daemon."""
        if not self._is_sqlite or _is_there(Path(str(self.url.database))):
            with self.reading() as connection:
                if revision := self._revision(connection):
                    if revision != REVISIONS[-1]:
                        raise UserError(f"{shown(self.url)}: the schema is older; start `ckptmon run` to upgrade it.")
                    return
        raise UserError(f"{shown(self.url)}: no history here; give the --state-dir, --db or -c that the daemon has.")

    def _revision(self, connection: Connection) -> str | None:
        if not inspect(connection).has_table("ckptmon_version"):
            return None
        revision: str | None = connection.scalar(text("SELECT version_num FROM ckptmon_version"))
        if revision not in (None, *REVISIONS):
            raise UserError(
                f"{shown(self.url)}: a newer ckptmon wrote this database (schema {revision}); upgrade ckptmon."
            )
        return revision

    def close(self) -> None:
        self._engine.dispose()


def _is_there(file: Path) -> bool:
    """Even a reader of a write-ahead log must be able to write beside it, unless the daemon is running."""
    try:
        file.stat()
        can_share = file.with_name(f"{file.name}-shm").exists() or os.access(file.parent, os.W_OK)
        if not (can_share and os.access(file, os.R_OK)):
            raise PermissionError
    except PermissionError:
        raise UserError(f"{file}: permission denied; run this command as the daemon's user.") from None
    except OSError:
        return False
    return True


def _prepare_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # transactions are begun by `writing`, so that they cover the schema too
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA cache_size = -8192")  # KiB; the indexes of 100,000 tensor names fit
    connection.execute("PRAGMA journal_size_limit = 67108864")


def upsert(connection: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that can say what to do on a conflict."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)
