"""Validates a checkpoint that has come to rest, and takes its snapshot."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from monitor.config.settings import Folder
from monitor.daemon.job import LARGE, Job
from monitor.daemon.reader_pool import ReaderFailed, ReaderPool
from monitor.daemon.reading import Target, validate
from monitor.daemon.snapshots.companions import find_companions
from monitor.daemon.snapshots.store import NoRoom, SnapshotStore
from monitor.errors import Changed, CheckpointError, NotWeights, from_os_error
from monitor.gates.settings import is_probe_file
from monitor.naming.file_set import FileStat, file_stat, stat_files
from monitor.util import logs

_LONGEST_VALIDATION = 30.0


@dataclass(frozen=True, slots=True)
class Snapshotter:
    folder: Folder
    readers: ReaderPool
    snapshots: SnapshotStore
    timeout: float
    _incomplete: dict[Job, float] = field(default_factory=dict)
    """The full snapshots that may still gain files, each with the monotonic time at which it last did."""

    @property
    def large(self) -> float:
        """From this size on, a copy would keep the scans waiting."""
        return min(LARGE, self.snapshots.bytes_per_second or LARGE)

    def validate(self, job: Job) -> tuple[FileStat, ...]:
        """The files to copy; none for a file that holds no weights. Raises CheckpointError."""
        try:
            target = Target(job.files, self.folder.read_options())
            return self.readers.call(validate, target, min(self.timeout, _LONGEST_VALIDATION))
        except NotWeights:
            return ()
        except ReaderFailed as error:
            logs.event("survey_failed", logging.WARNING, path=job.files.path, reader=error)
            return job.files.stats

    def take(self, job: Job, parts: tuple[FileStat, ...]) -> Job:
        """The job with its snapshot, or with the reason why there is no room. Raises CheckpointError."""
        try:
            job = self.snapshots.take(job, (*parts, *self._probe_files(job.files.folder)))
        except NoRoom as error:
            return replace(job, no_room=str(error))
        # An early shard may have been replaced while a later one was copied.
        for part in parts if len(parts) > 1 else ():
            with suppress(OSError):
                if not stat_files(job.files.folder, [part.name])[0].has_same_bytes(part):
                    self.snapshots.release(job.snapshot or "")
                    raise Changed(job.files.path)
        self.expect_companions(job)
        return job

    def expect_companions(self, job: Job) -> None:
        if self.folder.snapshot == "full":
            self._incomplete[job] = time.monotonic()

    def copy_companions(self) -> bool:
        """Bring the full snapshots up to date with the files that were written after their weights.

        Returns whether one of them has changed lately, so that more may follow at any moment.
        """
        now, is_active = time.monotonic(), False
        for job, changed_at in list(self._incomplete.items()):
            # Beside a file that is overwritten, later state would be that of the next save.
            numbered = job.position.step is not None
            patience = self.folder.open_write_seconds if numbered else self.folder.corrupt_after_seconds
            copies = self.snapshots.files_if_whole(job.snapshot)
            if copies is None or not job.files.presence().has_same_bytes:
                del self._incomplete[job]
            elif self._copy_changed_companions(job, copies):
                self._incomplete[job], is_active = time.monotonic(), True
            elif now - changed_at > patience:
                self._incomplete.pop(job, None)
            else:
                is_active |= now - changed_at < self.folder.corrupt_after_seconds
        return is_active

    def _copy_changed_companions(self, job: Job, copies: Path) -> bool:
        try:
            companions = find_companions(job.files, job.position.step, self.folder.follow_links)
        except OSError:
            return False
        changed = [part for part in companions if not _is_copied(copies / part.name, part)]
        for part in sorted(changed, key=lambda part: part.size):
            try:
                self.snapshots.add_file(job.snapshot or "", Path(job.files.folder, part.name), part)
            except Changed:
                continue  # it is still being written
            except (NoRoom, CheckpointError) as error:
                logs.event("snapshot_incomplete", logging.WARNING, path=job.files.path, file=part.name, reason=error)
                del self._incomplete[job]
                return False
        return bool(changed)

    def _probe_files(self, folder: str) -> tuple[FileStat, ...]:
        try:
            beside = Path(folder).iterdir() if self.folder.probe else ()
            allowed = (path for path in beside if self.folder.follow_links or not path.is_symlink())
            return stat_files(folder, [path.name for path in allowed if is_probe_file(path.name) and path.is_file()])
        except OSError as error:
            raise from_os_error(folder, error) from error


def _is_copied(copy: Path, part: FileStat) -> bool:
    return copy.exists() and file_stat(part.name, copy.stat()).has_same_bytes(part)
