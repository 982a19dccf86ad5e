"""From a checkpoint that has come to rest to a job: check its structure, and take its snapshot."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from monitor import logs
from monitor.errors import Changed, CheckpointError, NotWeights
from monitor.gates.settings import is_probe_file
from monitor.pipeline.jobs import LARGE, Job
from monitor.pipeline.readers import ReaderFailed, Readers
from monitor.pipeline.reading import Target, survey
from monitor.settings import Folder
from monitor.snapshots import NoRoom, Snapshots
from monitor.watch.version import Stamp, stamps_of

_LONGEST_SURVEY = 30.0


@dataclass(frozen=True, slots=True)
class Camera:
    folder: Folder
    readers: Readers
    snapshots: Snapshots
    timeout: float

    @property
    def large(self) -> float:
        """From this size on, a copy would keep the scans waiting."""
        return min(LARGE, self.snapshots.bytes_per_second or LARGE)

    def survey(self, job: Job) -> tuple[Stamp, ...]:
        """The files to copy; none where it is for the worker to say what is wrong. Raises CheckpointError."""
        try:
            target = Target(job.version, self.folder.read_options())
            return self.readers.call(survey, target, min(self.timeout, _LONGEST_SURVEY))
        except NotWeights:
            return ()
        except ReaderFailed as error:
            logs.event("survey_failed", logging.WARNING, path=job.version.path, reader=error)
            return job.version.stamps

    def capture(self, job: Job, parts: tuple[Stamp, ...]) -> Job:
        """Raises CheckpointError where the files changed, went or cannot be read."""
        folder = job.version.folder
        try:
            token = self.snapshots.take(folder, (*parts, *self._for_probe(folder)), job.place.stream, job.to_json())
        except NoRoom as error:
            return replace(job, no_room=str(error))
        # An early shard may have been replaced while a later one was copied.
        for part in parts if len(parts) > 1 else ():
            with suppress(OSError):
                if stamps_of(folder, [part.name])[0][:3] != part[:3]:
                    self.snapshots.release(token)
                    raise Changed(job.version.path)
        return replace(job, snapshot=token)

    def _for_probe(self, folder: str) -> tuple[Stamp, ...]:
        try:
            beside = Path(folder).iterdir() if self.folder.probe else ()
            allowed = (path for path in beside if self.folder.follow_links or not path.is_symlink())
            return stamps_of(folder, [path.name for path in allowed if is_probe_file(path.name) and path.is_file()])
        except OSError as error:
            raise CheckpointError(folder, str(error.strerror), "check the folder") from error
