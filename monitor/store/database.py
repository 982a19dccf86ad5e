"""Connections and transactions, alike on SQLite and Postgres. Every wait has a deadline."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sqlalchemy import URL, Connection
from sqlalchemy.exc import DBAPIError, ProgrammingError

from monitor.errors import UserError, install_hint
from monitor.store import sqlite
from monitor.store.address import shown
from monitor.store.failures import (
    GRANTS,
    DatabaseBusy,
    DatabaseUnavailable,
    DatabaseUnusable,
    SchemaMissing,
    explained,
    incomplete,
)
from monitor.store.migrating import (
    SchemaState,
    forbidden_schema,
    is_pg_restore_running,
    lock_for_upgrade,
    schema_state,
    select_every_column,
    upgrade,
)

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
        self._file = sqlite.DatabaseFile(Path(str(url.database))) if url.drivername == "sqlite" else None
        # SQLite's own waiting for a writer is by sleeping and polling, so our threads queue here.
        self._one_writer = threading.Lock()
        self._has_migrated = False
        self._schema_fault: str | None = None
        self._checked_changes: int | None = None
        self._outdated: tuple[SchemaState, float] | None = None
        if self._file:
            self._engine = sqlite.new_engine(url, lock_seconds)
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
            sqlite.set_deadlines(connection, timeout)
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
