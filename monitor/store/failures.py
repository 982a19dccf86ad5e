"""The errors of SQLite and Postgres in our terms: away, busy, full, incomplete or unusable."""

import re
import shutil
import sqlite3
from pathlib import Path

from sqlalchemy import URL
from sqlalchemy.exc import DBAPIError, InterfaceError, OperationalError

from monitor.errors import ServiceUnavailable, UserError
from monitor.store.address import shown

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
