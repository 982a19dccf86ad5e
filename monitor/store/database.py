"""Connections, transactions and migrations, alike on SQLite and Postgres. Every wait has a deadline."""

import os
import re
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import URL, Connection, Engine, Insert, Table, create_engine, event, text
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError, ProgrammingError

from monitor.errors import ServiceUnavailable, UserError, install_hint
from monitor.store.address import shown
from monitor.store.schema import metadata

if TYPE_CHECKING:
    from sqlalchemy.dialects import postgresql

_FULL_BELOW_BYTES = 1 << 20
_SQLITE_ABSENT = re.compile(r"no such (table|column|view)|has no column named")
_SQLITE_AWAY = {
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_NOLFS,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_SCHEMA,
}
# Postgres error codes, or their first two characters: https://www.postgresql.org/docs/current/errcodes-appendix.html
_POSTGRES_BUSY = ("55P03", "40001", "40P01")  # lock timeout, serialization failure, deadlock
_POSTGRES_ABSENT = ("42P01", "42703", "3F000")  # table, column, schema
_POSTGRES_AWAY = ("08", "53", "57", "58", "25006", "25P03")  # connection, resources, shutdown, I/O, standby, idle
_POSTGRES_DAMAGED = ("XX001", "XX002")
_POSTGRES_FULL, _POSTGRES_CANCELED, _POSTGRES_DENIED = "53100", "57014", "42501"
GRANTS = (
    "the daemon's role needs USAGE and CREATE on the schema and must own the ckptmon tables; "
    "a role that only reads needs USAGE on the schema and SELECT on the tables"
)


class DatabaseUnavailable(ServiceUnavailable):
    """The database is out of reach, or did not answer in time."""


class DatabaseBusy(DatabaseUnavailable):
    """Someone else holds a lock. Even `run --once` waits for that."""


class DatabaseFull(DatabaseUnavailable):
    """The database's disk is full."""


class SchemaMissing(DatabaseUnavailable):
    """Tables or columns are absent, or the database was replaced. Forget cached ids and call `Database.migrate`."""


class DatabaseUnusable(UserError):
    """The database is damaged, newer than this program, or closed to this role. Someone has to act."""


def explained(error: DBAPIError, url: URL, *, is_connected: bool) -> UserError | None:
    """The error in our terms, or None for a fault in our own SQL, which must not read as an outage."""
    where, cause = shown(url), " ".join(str(error.orig).split())
    if isinstance(error.orig, sqlite3.Error):
        return _of_sqlite(getattr(error.orig, "sqlite_errorcode", 0) & 0xFF, where, cause)
    if is_connected and (code := getattr(error.orig, "sqlstate", None)):
        # The lines after the first quote the statement or a row.
        return _of_postgres(code, where, str(error.orig).partition("\n")[0])
    # psycopg also calls "too many parameters" an OperationalError, but then the connection stays open.
    if error.connection_invalidated or (not is_connected and isinstance(error, OperationalError | InterfaceError)):
        return _away(where, cause)
    if not is_connected:
        return DatabaseUnusable(f"{where}: cannot connect ({cause}); check the address and its options.")
    return None


def _of_sqlite(code: int, file: str, cause: str) -> UserError | None:
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        return _busy(file, cause)
    # With no room for the write-ahead log or its index, SQLite reports only an I/O error.
    if code == sqlite3.SQLITE_FULL or (code in _SQLITE_AWAY and _is_full(Path(file).parent)):
        return _full(file, cause)
    if code in _SQLITE_AWAY:
        return _away(file, cause)
    if code == sqlite3.SQLITE_INTERRUPT:
        return _too_slow(file, cause)
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return _damaged(file, cause)
    if code == sqlite3.SQLITE_ERROR and _SQLITE_ABSENT.search(cause):
        return incomplete(file, cause)
    return None


def _of_postgres(code: str, where: str, cause: str) -> UserError | None:
    if code in _POSTGRES_BUSY:
        return _busy(where, cause)
    if code == _POSTGRES_FULL:
        return _full(where, cause)
    if code == _POSTGRES_CANCELED:
        return _too_slow(where, cause)
    if code.startswith(_POSTGRES_AWAY):
        return _away(where, cause)
    if code in _POSTGRES_DAMAGED:
        return _damaged(where, cause)
    if code in _POSTGRES_ABSENT:
        return incomplete(where, cause)
    if code == _POSTGRES_DENIED:
        return DatabaseUnusable(f"{where}: {cause}; check the rights: {GRANTS}.")
    return None


def _is_full(folder: Path) -> bool:
    try:
        return shutil.disk_usage(folder).free < _FULL_BELOW_BYTES
    except OSError:
        return False


def _away(where: str, cause: str) -> DatabaseUnavailable:
    return DatabaseUnavailable(f"{where}: the database is away ({cause})")


def _too_slow(where: str, cause: str) -> DatabaseUnavailable:
    return DatabaseUnavailable(f"{where}: the database did not answer in time ({cause})")


def _busy(where: str, cause: str) -> DatabaseBusy:
    return DatabaseBusy(f"{where}: the database is locked ({cause}); end the transaction that holds the lock.")


def _full(where: str, cause: str) -> DatabaseFull:
    return DatabaseFull(f"{where}: the database's disk is full ({cause}); free some space.")


def _damaged(where: str, cause: str) -> DatabaseUnusable:
    return DatabaseUnusable(f"{where}: {cause}; restore it from a backup, or name another.")


def incomplete(where: str, cause: str) -> SchemaMissing:
    return SchemaMissing(f"{where}: the schema is incomplete ({cause}); finish the restore, or restore a whole backup.")


# SQLite connections with deadlines, and a check that their file is still the one at the path.

_STEPS_PER_CHECK = 1_000_000


def _sqlite_engine(url: URL, lock_seconds: float) -> Engine:
    engine = create_engine(url, connect_args={"timeout": lock_seconds}, hide_parameters=True, max_overflow=-1)
    event.listen(engine, "connect", _prepare)
    event.listen(engine, "before_cursor_execute", _start_deadline)
    return engine


def _prepare(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # `Database.writing` begins transactions, so that they cover the schema too
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA cache_size = -8192")  # KiB; the indexes of 100,000 tensor names fit
    connection.execute("PRAGMA journal_size_limit = 67108864")


def set_deadlines(connection: Connection, statement_seconds: float) -> None:
    connection.info["statement_seconds"] = statement_seconds


def _start_deadline(connection: Connection, cursor: sqlite3.Cursor, *_: object) -> None:
    deadline = time.monotonic() + connection.info["statement_seconds"]
    cursor.connection.set_progress_handler(lambda: time.monotonic() > deadline, _STEPS_PER_CHECK)


class DatabaseFile:
    """Notices that the file was deleted or replaced. SQLite would go on writing to the old one, which nobody sees."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._inode: tuple[int, int] | None = None
        self._log_inodes: dict[Path, tuple[int, int] | None] = {}
        self.replacements = 0

    def note_opened(self) -> None:
        """Remembers which files are in use, and keeps a connection to them."""
        with self._lock:
            if self._connection is None and (inode := _inode(self.path)):
                with suppress(sqlite3.Error):  # out of descriptors: the next call tries again
                    self._connection = sqlite3.connect(self.path, timeout=0, check_same_thread=False)
                    self._inode = inode
            if self._connection and not (self._log_inodes and all(self._log_inodes.values())):
                # SQLite puts the log beside the file that a link points to.
                logs = [Path(f"{self.path.resolve()}{suffix}") for suffix in ("-wal", "-shm")]
                self._log_inodes = {path: _inode(path) for path in logs}
                with suppress(sqlite3.Error):
                    self._connection.execute("PRAGMA schema_version").fetchall()  # opens the log, if there is one

    def was_replaced(self) -> bool:
        """True once for each replacement, after which the path may be opened anew."""
        with self._lock:
            if self._connection is None or not _is_other_file(self.path, self._inode):
                return False
            # The old file may have been moved aside to be kept, so it gets its last transactions.
            with suppress(sqlite3.Error):
                self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            # SQLite would apply the old file's log to the new file, and so corrupt it.
            for path, inode in self._log_inodes.items():
                if inode and _inode(path) == inode:
                    with suppress(OSError):
                        path.unlink()
            self._connection.close()
            self._connection, self._log_inodes = None, {}
            self.replacements += 1
            return True

    def exists(self) -> bool:
        """Raises UserError without the rights to read it. A reader must be able to create the log's index, too."""
        try:
            self.path.stat()
            can_share = Path(f"{self.path}-shm").exists() or os.access(self.path.parent, os.W_OK)
            if not (can_share and os.access(self.path, os.R_OK)):
                raise PermissionError
        except PermissionError:
            raise UserError(f"{self.path}: permission denied; run this command as the daemon's user.") from None
        except OSError:
            return False
        return True

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection, self._log_inodes = None, {}


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _is_other_file(path: Path, inode: tuple[int, int] | None) -> bool:
    try:
        found = path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)  # any other error says nothing of the file
    return (found.st_dev, found.st_ino) != inode


# The state that the schema is in, and the migrations.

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


# The one way in, for both.

READ_SECONDS, WRITE_SECONDS, PATIENT_SECONDS = 30.0, 300.0, 86_400.0
"""For each statement. The last is for migrations and exports."""
LOCK_SECONDS = 5.0
SETTLE_SECONDS = 5.0
"""Under a running daemon, a restored schema is upgraded once it has stayed the same for this long."""
EMPTY_POSTGRES_SECONDS = 300.0
"""Under a running daemon, an emptied Postgres is left alone for this long, since a restore usually follows."""


class Database:
    """Its methods raise DatabaseUnavailable or another UserError. Faults in our own SQL pass as SQLAlchemy's errors."""

    def __init__(
        self,
        url: URL,
        *,
        patient: bool = False,
        lock_seconds: float = LOCK_SECONDS,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.url = url
        self.is_near_reserve: Callable[[], bool] = lambda: False
        """The daemon sets it for a SQLite file, whose disk the trainer may share."""
        self._where, self._patient, self._lock_seconds, self._clock = shown(url), patient, lock_seconds, clock
        self._file = DatabaseFile(Path(str(url.database))) if url.drivername == "sqlite" else None
        # SQLite's own waiting for a writer is by sleeping and polling, so our threads queue here.
        self._one_writer = threading.Lock()
        self._has_migrated = False
        self._schema_fault: str | None = None
        self._checked_changes: int | None = None
        self._outdated: tuple[SchemaState, float] | None = None
        if self._file:
            self._engine = _sqlite_engine(url, lock_seconds)
            return
        try:
            from monitor.store import postgres
        except ImportError as error:
            raise UserError(f"Postgres needs the `postgres` extra; {install_hint('postgres')}.") from error
        self._engine = postgres.new_engine(url)

    @contextmanager
    def reading(self, timeout: float = READ_SECONDS) -> Iterator[Connection]:
        """A connection on which each statement may take `timeout` seconds."""
        self._require_same_file()
        with self._connection(timeout) as connection:
            yield connection

    @contextmanager
    def writing(self, timeout: float = WRITE_SECONDS) -> Iterator[Connection]:
        """A transaction, committed if the block ends well. After a SchemaMissing, it raises that until `migrate`."""
        self._require_same_file()
        with self._transaction(timeout) as connection:
            self._require_whole_schema(connection)
            connection.info["summaries_only"] = is_near_reserve = self.is_near_reserve()
            yield connection
        if is_near_reserve:
            self._empty_log()

    def check(self) -> None:
        """A quick test that the history can be read and, by a daemon, written."""
        with self.reading(2 * self._lock_seconds) as connection:
            self._require_whole_schema(connection)
            tables = ", ".join(sorted(schema_state(connection).tables))
            if not tables:
                raise incomplete(self._where, "it has no tables")
            if self._has_migrated and not self._file:
                connection.exec_driver_sql(f"LOCK TABLE {tables} IN ROW EXCLUSIVE MODE")
            elif not self._file:
                select_every_column(connection)
            elif self._has_migrated and self._one_writer.acquire(blocking=False):
                try:
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                    connection.rollback()
                finally:
                    self._one_writer.release()

    def migrate(self) -> None:
        """Creates or upgrades the schema. Raises SchemaMissing, and changes nothing, while a restore is under way."""
        if self._file and self._file.was_replaced():
            self._engine.dispose()
        if self._has_migrated and self._file and not self._file.path.exists():
            self._wait_for_restore(SchemaState(None, frozenset(), frozenset()))  # connecting would create the file
        with self._connection(READ_SECONDS) as connection:
            state = self._usable_state(connection)
            if not state.is_current and is_pg_restore_running(connection):
                raise incomplete(self._where, "pg_restore is running")
            if not state.is_current and self._has_migrated:
                self._wait_for_restore(state)
            if self._file:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")  # a restored file may have another mode
        if not state.is_current:
            self._upgrade()
        with self._connection(READ_SECONDS) as connection:
            select_every_column(connection)
        self._has_migrated, self._schema_fault, self._outdated = True, None, None

    def require_current(self) -> None:
        """For commands that only read: they neither create a database nor migrate one under a running daemon."""
        if not self._file or self._file.exists():
            with self.reading() as connection:
                state = self._usable_state(connection)
            if state.is_current:
                return
            if state.revision:
                raise UserError(f"{self._where}: the schema is older; start `ckptmon run` to upgrade it.")
        raise UserError(f"{self._where}: no history here; give the --state-dir, --db or -c that the daemon has.")

    def close(self) -> None:
        self._engine.dispose()
        if self._file:
            self._file.close()

    @contextmanager
    def _connection(self, timeout: float) -> Iterator[Connection]:
        timeout, is_connected = PATIENT_SECONDS if self._patient else timeout, False
        try:
            with self._engine.connect() as connection:
                is_connected = True
                self._set_deadlines(connection, timeout)
                yield connection
                if self._file:
                    self._file.note_opened()
        except DBAPIError as error:
            if (failure := explained(error, self.url, is_connected=is_connected)) is None:
                raise
            if isinstance(failure, SchemaMissing):
                failure = self._schema_missing(str(failure))
            raise self._for_caller(failure) from None

    def _set_deadlines(self, connection: Connection, timeout: float) -> None:
        if self._file:
            set_deadlines(connection, timeout)
        else:
            from monitor.store import postgres

            postgres.set_deadlines(connection, timeout, self._lock_seconds)

    @contextmanager
    def _transaction(self, timeout: float) -> Iterator[Connection]:
        if self._file and not self._one_writer.acquire(timeout=timeout):
            raise DatabaseBusy(f"{self._where}: another write of ours has taken more than {timeout:g} s")
        try:
            replacements = self._file.replacements if self._file else None
            with self._connection(timeout) as connection:
                if self._file:
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield connection
                self._require_same_file(replacements)
                connection.commit()
        finally:
            if self._file:
                self._one_writer.release()

    def _empty_log(self) -> None:
        """Give the room of the write-ahead log back. It would grow to 4 MiB and more, and stay so."""
        with suppress(DatabaseUnavailable), self._connection(self._lock_seconds) as connection:
            connection.exec_driver_sql("PRAGMA busy_timeout = 0")  # a long query must not hold up the next save
            try:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()
            finally:
                connection.exec_driver_sql(f"PRAGMA busy_timeout = {int(1000 * self._lock_seconds)}")

    def _upgrade(self) -> None:
        with self._transaction(PATIENT_SECONDS) as connection:
            lock_for_upgrade(connection)
            try:
                upgrade(connection)
            except ProgrammingError as error:
                cause = str(error.orig).partition("\n")[0]
                message = f"{self._where}: cannot create the schema ({cause}); check the rights: {GRANTS}."
                raise self._for_caller(DatabaseUnusable(message)) from None

    def _usable_state(self, connection: Connection) -> SchemaState:
        state = schema_state(connection)
        if state.is_newer:
            cause = f"a newer ckptmon wrote this database (schema {state.revision}); upgrade ckptmon"
            raise self._for_caller(DatabaseUnusable(f"{self._where}: {cause}."))
        if state.defect:
            raise self._schema_missing(str(incomplete(self._where, state.defect)))
        if not state.tables and (schema := forbidden_schema(connection)):
            cause = f"permission denied for schema {schema}; check the rights: {GRANTS}"
            raise self._for_caller(DatabaseUnusable(f"{self._where}: {cause}."))
        return state

    def _wait_for_restore(self, state: SchemaState) -> None:
        """Raises SchemaMissing until an older or empty schema has stayed the same for long enough."""
        if self._outdated is None or self._outdated[0] != state:
            self._outdated = state, self._clock()
        seconds = SETTLE_SECONDS if state.tables or self._file else EMPTY_POSTGRES_SECONDS
        if self._clock() - self._outdated[1] < seconds:
            if state.tables:
                raise self._schema_missing(f"{self._where}: an older schema was restored; it is upgraded shortly.")
            raise self._schema_missing(
                f"{self._where}: the history is gone; unless it is restored, a new one starts after {seconds:g} s "
                "or at the next start."
            )

    def _require_whole_schema(self, connection: Connection) -> None:
        """Keeps a daemon from writing into tables that are being restored, or that have gone back to an older form."""
        if not self._has_migrated:
            return
        # SQLite counts changes of its schema, which spares nearly every write the look at the tables.
        changes = connection.exec_driver_sql("PRAGMA schema_version").scalar() if self._file else None
        if changes is not None and changes == self._checked_changes and not self._schema_fault:
            return
        state = schema_state(connection)
        if state.defect or not (state.is_current or state.is_newer):
            cause = state.defect or (
                f"it went back to version {state.revision}" if state.tables else "it has no tables"
            )
            raise self._schema_missing(str(incomplete(self._where, cause)))
        if self._schema_fault:
            raise SchemaMissing(self._schema_fault)
        self._checked_changes = changes

    def _require_same_file(self, replacements_before: int | None = None) -> None:
        if self._file is None:
            return
        message = f"{self._where}: the file was deleted or replaced while it was in use."
        if self._file.was_replaced():
            self._engine.dispose()
            raise self._schema_missing(message)
        is_stale = replacements_before not in (None, self._file.replacements)
        if is_stale or (self._schema_fault and not self._file.path.exists()):
            raise self._schema_missing(message)

    def _schema_missing(self, message: str) -> SchemaMissing:
        """Remembered until `migrate`, so that the writer hears of it even if a reader met it first."""
        self._schema_fault = message
        return SchemaMissing(message)

    def _for_caller(self, failure: UserError) -> UserError:
        """What ends a command at its start, a daemon that was working waits out."""
        if self._has_migrated and isinstance(failure, DatabaseUnusable):
            return DatabaseUnavailable(str(failure))
        return failure


def summaries_only(connection: Connection) -> bool:
    """Whether this transaction must leave out what is stored for each tensor, because the disk is near its reserve."""
    return bool(connection.info.get("summaries_only"))


def upsert(connection: Connection, table: Table) -> "postgresql.Insert | sqlite.Insert":
    """An INSERT that can say what to do on a conflict."""
    return _insert(connection.dialect.name, table)


def _insert(dialect: str, table: Table) -> "postgresql.Insert | sqlite.Insert":
    if dialect == "sqlite":
        return sqlite.insert(table)
    from sqlalchemy.dialects import postgresql

    return postgresql.insert(table)


@cache
def replacing(dialect: str, table: Table) -> Insert:
    """An INSERT that replaces the row with the same primary key. Building one takes longer than running it."""
    insert = _insert(dialect, table)
    others = {column.name: insert.excluded[column.name] for column in table.columns if not column.primary_key}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=others)
