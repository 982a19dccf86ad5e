"""The way of a checkpoint from the backlog into the history. Start reading at `JobProcessor.process`."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from monitor.config.settings import Folder
from monitor.daemon.backlog import Backlog
from monitor.daemon.context import Context
from monitor.daemon.follow_ups import FollowUps
from monitor.daemon.renames import Renames
from monitor.daemon.watcher import FolderWatcher
from monitor.errors import Changed, CheckpointError, Missing, NotWeights
from monitor.history import record, updates
from monitor.history.classify import Classification, Diffed, Kind, Reading, is_recorded
from monitor.history.job import GONE, LARGE, Failure, Job
from monitor.history.reconcile import log_findings
from monitor.history.transaction import JobTransaction, Predecessors, find_predecessors
from monitor.readers.reading import DiffRequest, Target, Touched, diff
from monitor.saves.file_set import FileSet
from monitor.saves.streams import StreamPosition
from monitor.store import checkpoints, federations
from monitor.store.rows import Status
from monitor.util import logs


class NotTakenYet(Exception):
    """The file changed before it was read, and nothing was lost. Its watcher will queue it again."""


@dataclass(frozen=True)
class JobProcessor:
    context: Context
    backlog: Backlog
    watchers: Mapping[str, FolderWatcher]
    renames: Renames
    follow_ups: FollowUps
    on_diff: Callable[[float], None]

    def process(self, job: Job) -> None:
        """Record one checkpoint. It is safe to repeat. Raises ServiceUnavailable or ReaderFailed."""
        started, predecessors = time.monotonic(), self._find_predecessors(job)
        if job.awaited_by is not None:
            self._compare_awaited(job, predecessors)
            return self._finish(job)
        if self.renames.apply(job, predecessors):
            return self.process(job)
        if job.is_inquiry:
            return self.context.keepers[job.folder].look_at_all()
        if not (job.failure or is_recorded(job, predecessors.at_path)):
            if predecessors.stream and self.follow_ups.finish_newest(predecessors.stream):
                predecessors = self._find_predecessors(job)
            job = self.context.keepers[job.folder].with_copy(job)
        try:
            reading = self._diff(job, predecessors)
        except NotTakenYet:
            return self.context.keepers[job.folder].discard(job)
        if isinstance(reading, Diffed) and self.renames.apply(job, predecessors, reading):
            return self.process(job)
        with self._transaction(job) as tx:
            outcome = record.record(
                tx,
                reading,
                predecessors,
                run_is_starting=isinstance(reading, Failure) and reading.unsure and self.backlog.has_sound_job(job),
                has_copy=lambda row: self.context.snapshots.files_if_whole(row.snapshot) is not None,
                max_layers=self.context.settings.metrics.max_layers,
            )
            if outcome and outcome.stream and outcome.row and isinstance(reading, Diffed):
                self.follow_ups.queue(tx, outcome.stream, outcome.row, reading, outcome.found.kind is Kind.NEW)
        if outcome is None:
            return self.process(job)  # its predecessors are others now
        if job.amended and outcome.found.kind is Kind.UNCHANGED and outcome.found.row:
            self.follow_ups.look_again(outcome.found.row, job.stops_short)
        _log(job, reading, outcome.found, time.monotonic() - started)
        return self._finish(job)

    def queue_awaiting_clients(self, folder: str, home: str, number: int | None = None) -> None:
        """Queue the clients that were recorded before the global model that they started from."""
        with self.context.database.reading() as connection:
            rows = federations.awaiting(connection, self.context.site, home, number)
        self.backlog.add(
            Job(
                folder,
                FileSet.from_json(row.version),
                StreamPosition(row.stream, row.step, home=home, federation=home, client=row.client),
                row.occurred_at,
                awaited_by=row.id,
            )
            for row in rows
        )

    def _find_predecessors(self, job: Job) -> Predecessors:
        with self.context.database.reading() as connection:
            return find_predecessors(connection, self.context.site, job, self._folder(job))

    def _diff(self, job: Job, predecessors: Predecessors) -> Reading:
        if is_recorded(job, predecessors.at_path):
            return None
        if job.failure:
            return job.failure
        try:
            return self._compare(job, job.snapshot, None, predecessors)
        except (Changed, Missing) as error:
            watcher = self.watchers[job.folder]
            watcher.look_again(job)
            is_lost = isinstance(error, Missing) or (job.position.step is None and not isinstance(error, Touched))
            if is_lost and watcher.is_watching:
                return GONE
            raise NotTakenYet from error
        except CheckpointError as error:
            return Failure.of(error, unsure=isinstance(error, NotWeights))

    def _compare(self, job: Job, snapshot: str | None, fingerprint: str | None, predecessors: Predecessors) -> Diffed:
        """Have a reader compare the files. If a copy or an original goes under it, it starts again on the other."""
        context, folder, bases = self.context, self._folder(job), predecessors.bases
        is_urgent, options = _is_urgent(job, context.once), folder.read_options()

        def request() -> DiffRequest:
            new = Target(job.files, options, context.copy_of(job.files, snapshot), fingerprint)
            old = tuple(context.target_of(row, options) for row in bases)
            wait_seconds = None if is_urgent else 0 if job.stops_short else self.follow_ups.wait_seconds(folder)
            return record.request_for(job, folder, predecessors, new, old, context.execution, wait_seconds)

        def has_other_files(asked: DiffRequest) -> bool:
            context.keepers[job.folder].await_copies(job.position.stream)
            return request() != asked

        while True:
            asked, started = request(), time.monotonic()
            try:
                result = context.readers.call(diff, asked, context.reader_timeout(job.files.size))
            except CheckpointError:
                if not has_other_files(asked):
                    raise
                continue
            diffed = Diffed.of(replace(result, is_pending=True) if is_urgent else result, bases)
            if not (diffed.base_lost and has_other_files(asked)):
                self.on_diff(time.monotonic() - started)
                return diffed

    def _compare_awaited(self, job: Job, predecessors: Predecessors) -> None:
        row = predecessors.at_path
        if row is None or row.id != job.awaited_by or row.reason is None or not predecessors.bases:
            return
        try:
            diffed = None if job.failure else self._compare(job, row.snapshot, row.fingerprint, predecessors)
        except CheckpointError:
            diffed = None
        with self._transaction(job) as tx:
            if diffed and diffed.base:
                updates.replace_placeholder(tx, diffed, row)
            else:
                federations.give_up(tx.connection, row.id)

    def _finish(self, job: Job) -> None:
        position = job.position
        self.context.keepers[job.folder].finished(job)
        if position.federation and position.client is None and position.step is not None:
            number = position.step + self._folder(job).federation.base_offset
            self.queue_awaiting_clients(job.folder, position.home, number)

    @contextmanager
    def _transaction(self, job: Job) -> Iterator[JobTransaction]:
        context = self.context
        with context.database.writing() as connection:
            tx = JobTransaction(connection, context.site, self._folder(job), job, context.clock())
            context.history.require_not_rewound(connection)
            yield tx
            newest = checkpoints.last_recorded(connection)
        context.history.note_committed(newest)
        self.follow_ups.wake(tx.queued)
        log_findings(job.position.stream, tx.raised)
        for name in tx.changed_streams:
            context.keepers[job.folder].look_at(name)

    def _folder(self, job: Job) -> Folder:
        return self.context.folder_of(job.folder, job.files.folder)


def _is_urgent(job: Job, once: bool) -> bool:
    """Whether to say what is wrong with the weights before the rest is written or, if large, read."""
    is_large = job.files.size >= LARGE and not (job.backfill or once)
    return (is_large or job.is_unfinished) and not job.position.federation


def _log(job: Job, reading: Reading, found: Classification, seconds: float) -> None:
    stream, step, path = job.position.stream, job.position.step, job.files.path
    if isinstance(reading, Failure) and found.kind is Kind.BAD:
        logs.event("recorded", stream=stream, step=step, status=reading.status, path=path)
    elif isinstance(reading, Failure) and found.kind is Kind.IGNORED:
        logs.event("skipped", logging.DEBUG, path=path, reason=reading.reason)
    elif isinstance(reading, Diffed) and found.kind is not Kind.UNCHANGED:
        status = Status.DUPLICATE if found.kind is Kind.DUPLICATE else Status.OK
        step = reading.result.step if step is None else step
        logs.event("recorded", stream=stream, step=step, status=status, path=path, seconds=seconds)
