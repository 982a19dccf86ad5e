"""Brings the snapshots from before a restart or a restore back in line with the watched folders and the history."""

import math
from collections.abc import Mapping
from dataclasses import replace

from monitor.config.settings import Folder
from monitor.daemon.context import Context
from monitor.daemon.job import Failure, Job
from monitor.daemon.snapshots.store import SnapshotStore
from monitor.storage.paths import as_path
from monitor.store import checkpoints
from monitor.store.states import Status
from monitor.util.text import printable

_UNWATCHED = Failure(Status.MISSED, "its folder is no longer watched; watch it again to have it recorded")


def pending_jobs(snapshots: SnapshotStore, folders: Mapping[str, Folder]) -> list[Job]:
    """The jobs of the snapshots that were taken and not recorded, the oldest first.

    One whose folder has another name now gets that name. One whose folder is not watched any more is recorded as
    missed, since we cannot know the settings that it was to be compared with.
    """
    jobs = []
    for token, manifest in snapshots.all().items():
        job = manifest.job
        if manifest.recorded:
            continue
        if job.folder not in folders:
            names = (name for name, folder in folders.items() if as_path(job.files.path).is_relative_to(folder.path))
            if name := next(names, None):
                snapshots.replace_job(token, job := job.renamed(name))
            else:
                job = replace(job, failure=_UNWATCHED)
        # The missed checkpoints that were queued before it had no snapshots, and ended with the last process.
        jobs.append(replace(job, unwatched_seconds=math.inf))
    return jobs


def jobs_without_rows(context: Context) -> list[Job]:
    """Make the recorded snapshots whose rows the history has lost pending again, and return their jobs."""
    lost = []
    with context.database.reading() as connection:
        for manifest in context.snapshots.all().values():
            job = manifest.job
            if manifest.recorded and job.folder in context.folders:
                row = checkpoints.last_at_path(connection, context.site, printable(job.files.path))
                if row is None or (row.snapshot != job.snapshot and row.seen_at < job.seen_at):
                    lost.append(job)
    for job in lost:
        context.snapshots.mark_recorded(job.snapshot or "", recorded=False)
    return lost
