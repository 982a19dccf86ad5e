"""From a checkpoint that has come to rest to a job: check its structure, and take its snapshot."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from monitor.config.settings import Folder
from monitor.daemon.job import LARGE, Job
from monitor.daemon.reader_pool import ReaderFailed, ReaderPool
from monitor.daemon.reading import Target, validate
from monitor.daemon.snapshots.store import NoRoom, Snapshots
from monitor.errors import Changed, CheckpointError, NotWeights
from monitor.gates.settings import is_probe_file
from monitor.naming.file_set import FileStat, stat_files
from monitor.util import logs

_LONGEST_SURVEY = 30.0


@dataclass(frozen=True, slots=True)
class Snapshotter:
    folder: Folder
    readers: ReaderPool
    snapshots: Snapshots
    timeout: float

    @property
    def large(self) -> float:
        """From this size on, a copy would keep the scans waiting."""
        return min(LARGE, self.snapshots.bytes_per_second or LARGE)

    def validate(self, job: Job) -> tuple[FileStat, ...]:
        """The files to copy; none where it is for the worker to say what is wrong. Raises CheckpointError."""
        try:
            target = Target(job.version, self.folder.read_options())
            return self.readers.call(validate, target, min(self.timeout, _LONGEST_SURVEY))
        except NotWeights:
            return ()
        except ReaderFailed as error:
            logs.event("survey_failed", logging.WARNING, path=job.version.path, reader=error)
            return job.version.stats

    def capture(self, job: Job, parts: tuple[FileStat, ...]) -> Job:
        """Raises CheckpointError where the files changed, went or cannot be read."""
        folder = job.version.folder
        try:
            token = self.snapshots.take(folder, (*parts, *self._for_probe(folder)), job.place.stream, job.to_json())
        except NoRoom as error:
            return replace(job, no_room=str(error))
        # An early shard may have been replaced while a later one was copied.
        for part in parts if len(parts) > 1 else ():
            with suppress(OSError):
                if stat_files(folder, [part.name])[0][:3] != part[:3]:
                    self.snapshots.release(token)
                    raise Changed(job.version.path)
        return replace(job, snapshot=token)

    def _for_probe(self, folder: str) -> tuple[FileStat, ...]:
        try:
            beside = Path(folder).iterdir() if self.folder.probe else ()
            allowed = (path for path in beside if self.folder.follow_links or not path.is_symlink())
            return stat_files(folder, [path.name for path in allowed if is_probe_file(path.name) and path.is_file()])
        except OSError as error:
            raise CheckpointError(folder, str(error.strerror), "check the folder") from error
