"""What the daemon's workers and periodic tasks share."""

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Connection

from monitor.config.settings import Folder, Settings
from monitor.copies.keeper import Keeper
from monitor.copies.store import SnapshotStore
from monitor.diff.compare import ExecutionOptions
from monitor.errors import ServiceUnavailable
from monitor.formats.checkpoint import ReadOptions
from monitor.history import identity
from monitor.readers.pool import ReaderPool, patience
from monitor.readers.reading import Target
from monitor.saves.file_set import FileSet
from monitor.storage.paths import as_path
from monitor.store import checkpoints
from monitor.store.database import Database
from monitor.store.failures import SchemaMissing
from monitor.store.rows import CheckpointRow
from monitor.util import logs

# Keeps the daemon in step with its database: migrates it, and notices when it is away or has been restored.


class HistoryRewound(ServiceUnavailable):
    """Rows that we committed are gone, as after a restore or a failover. Recording waits until that is made up for."""


class HistoryKeeper:
    """`on_open` is called whenever what the daemon remembers of the history must be read from the database anew."""

    def __init__(self, database: Database, on_open: Callable[[], None]) -> None:
        self._database, self._on_open = database, on_open
        self._opening = threading.Lock()
        self._newest: CheckpointRow | None = None
        self._is_stale = True
        self.has_opened = threading.Event()
        self.times_opened = 0
        self.trouble: ServiceUnavailable | None = None
        """Why the last look at the database failed."""

    def keep_open(self) -> None:
        """Check the database, and open it if that is due. Raises ServiceUnavailable while it is away."""
        try:
            if not self._is_stale:
                self._database.check()
                with self._database.reading() as connection:
                    self.require_not_rewound(connection)
        except (SchemaMissing, HistoryRewound):
            self._is_stale = True
        except ServiceUnavailable as error:
            self.trouble = error
            raise
        try:
            with self._opening:
                if self._is_stale:
                    self._open()
        except ServiceUnavailable as error:
            self.trouble = error
            raise
        self.trouble = None

    def note_committed(self, newest: CheckpointRow | None) -> None:
        if newest and (self._newest is None or newest.id > self._newest.id):
            self._newest = newest

    def require_not_rewound(self, connection: Connection) -> None:
        """Raises HistoryRewound unless the newest row that we know of is still there, or was forgotten."""
        if (newest := self._newest) and not self._is_stale:
            found = checkpoints.by_id(connection, newest.id)
            if found and (found.path == newest.path or found.seen_at == newest.seen_at):  # a move changes the path
                self._newest = found if self._newest is newest else self._newest
            elif identity.is_forgotten(connection, newest.path):
                self._newest = checkpoints.last_recorded(connection)
            else:
                self._is_stale = True
                logs.event("history_rewound", logging.WARNING, reason="rows are gone; what is left is recorded again")
        if self._is_stale:
            raise HistoryRewound("the history has gone back to an earlier state.")

    def _open(self) -> None:
        self._database.migrate()
        with self._database.reading() as connection:
            self._newest = checkpoints.last_recorded(connection)
        self._on_open()
        self.times_opened += 1
        self._is_stale = False
        self.has_opened.set()


Clock = Callable[[], float]
"""Gives the Unix time."""


@dataclass(frozen=True, slots=True)
class Context:
    site: str
    settings: Settings
    folders: Mapping[str, Folder]
    """The watched folders, by name."""
    database: Database
    history: HistoryKeeper
    snapshots: SnapshotStore
    keepers: Mapping[str, Keeper]
    """By name: of the watched folders, and of those others that have left copies."""
    readers: ReaderPool
    execution: ExecutionOptions
    clock: Clock
    once: bool = False

    def folder_of(self, name: str, path: str) -> Folder:
        """A watched folder's settings. One that is no longer watched, at this path, has the defaults."""
        return self.folders.get(name) or Folder(path=as_path(path))

    def target_of(self, row: CheckpointRow, options: ReadOptions) -> Target:
        """A recorded checkpoint, for a reader to open."""
        assert row.files is not None
        files = FileSet.from_json(row.files)
        return Target(files, options, self.copy_of(files, row.snapshot), row.fingerprint)

    def copy_of(self, files: FileSet, token: str | None) -> Path | None:
        return self.snapshots.files_if_whole(self.snapshots.token_of(files, token))

    def reader_timeout(self, size_bytes: int) -> float:
        """How long a reader may show no progress on a checkpoint of this size."""
        return patience(self.settings.reader_timeout_seconds, size_bytes, self.execution.bytes_per_second)
