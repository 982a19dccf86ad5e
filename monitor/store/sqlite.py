"""SQLite connections with deadlines, and a check that their file is still the one at the path."""

import os
import sqlite3
import threading
import time
from contextlib import suppress
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, create_engine, event

from monitor.errors import UserError

_STEPS_PER_CHECK = 1_000_000


def new_engine(url: URL, lock_seconds: float) -> Engine:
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
