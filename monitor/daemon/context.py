"""What the daemon's workers and periodic tasks share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from monitor.config.settings import Folder, Settings
from monitor.daemon.history import HistoryKeeper
from monitor.daemon.reader_pool import ReaderPool
from monitor.daemon.reading import Target
from monitor.daemon.snapshots.store import SnapshotStore
from monitor.diff.compare import ExecutionOptions
from monitor.naming.file_set import FileSet
from monitor.storage.paths import as_path
from monitor.store.database import Database
from monitor.store.rows import CheckpointRow

Clock = Callable[[], float]
"""Gives the Unix time."""
_SLOWEST_DISK = 10e6
"""Bytes a second. A compressed tensor is read as one piece, so a reader gets this much longer to show progress."""


@dataclass(frozen=True, slots=True)
class Context:
    site: str
    settings: Settings
    folders: Mapping[str, Folder]
    """The watched folders, by name."""
    database: Database
    history: HistoryKeeper
    snapshots: SnapshotStore
    readers: ReaderPool
    execution: ExecutionOptions
    clock: Clock
    once: bool = False

    def folder_of(self, name: str, path: str) -> Folder:
        """A watched folder's settings. One that is no longer watched, at this path, has the defaults."""
        return self.folders.get(name) or Folder(path=as_path(path))

    def target_of(self, folder: Folder, row: CheckpointRow) -> Target:
        """A recorded checkpoint, for a reader to open."""
        assert row.files is not None
        snapshot = self.snapshots.files_if_whole(row.snapshot)
        return Target(FileSet.from_json(row.files), folder.read_options(), snapshot, row.fingerprint)

    def reader_timeout(self, size_bytes: int) -> float:
        """How long a reader may show no progress on a checkpoint of this size."""
        rate = min(self.execution.bytes_per_second or _SLOWEST_DISK, _SLOWEST_DISK)
        return self.settings.reader_timeout_seconds + 2 * size_bytes / rate
