"""Keeps the daemon in step with its database: migrates it, and notices when it is away or has been restored."""

import logging
import threading
from collections.abc import Callable

from sqlalchemy import Connection

from monitor.errors import ServiceUnavailable
from monitor.store import checkpoints
from monitor.store.database import Database, SchemaMissing
from monitor.store.rows import CheckpointRow
from monitor.util import logs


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
        """Raises HistoryRewound unless the newest row that we know of is still there. Rows are never deleted."""
        if (newest := self._newest) and not self._is_stale:
            found = checkpoints.by_id(connection, newest.id)
            if found is None or found.path != newest.path:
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
