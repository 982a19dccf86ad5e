"""The way of a checkpoint from the backlog into the history. Start reading at `JobProcessor.process`."""

import logging
import time
from bisect import bisect_right
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, takewhile

from monitor.config.settings import Folder
from monitor.daemon.backlog import Backlog
from monitor.daemon.context import Context
from monitor.daemon.follow_ups import FollowUps
from monitor.daemon.renames import Renames
from monitor.daemon.watcher import FolderWatcher
from monitor.errors import Changed, CheckpointError, Missing, NotWeights, ServiceUnavailable
from monitor.formats.checkpoint import ReadOptions
from monitor.history import record, updates
from monitor.history.classify import Classification, Diffed, Kind, Reading, is_recorded
from monitor.history.job import GONE, LARGE, Failure, Job
from monitor.history.reconcile import log_findings
from monitor.history.transaction import JobTransaction, Predecessors, find_predecessors
from monitor.readers.reading import DiffRequest, Target, Touched, diff, diff_in_turn
from monitor.saves.file_set import FileSet
from monitor.saves.streams import StreamPosition
from monitor.storage.paths import in_bucket
from monitor.store import checkpoints, federations
from monitor.store.rows import Status
from monitor.util import logs

_MOST_IN_BATCH, _BATCH_BYTES = 16, 16 << 20
"""A live save may have to wait for a batch, which then takes a tenth of a second."""


class NotTakenYet(Exception):
    """The file changed or moved before it was read, and nothing was lost. Its watcher will queue it again."""


@dataclass(frozen=True)
class JobProcessor:
    context: Context
    backlog: Backlog
    watchers: Mapping[str, FolderWatcher]
    renames: Renames
    follow_ups: FollowUps
    on_diff: Callable[[float], None]
    _alone: set[FileSet] = field(default_factory=set)
    """Saves that have been in a batch. If it ended before them, each is taken on its own, and so read twice at most."""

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
            if self._process_batch(job, predecessors):
                return None
        try:
            reading = self._diff(job, predecessors)
        except NotTakenYet:
            return self.context.keepers[job.folder].discard(job)
        if isinstance(reading, Diffed) and self.renames.apply(job, predecessors, reading):
            return self.process(job)
        with self._transaction() as begin:
            outcome = self._record(begin(job), reading, predecessors)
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

    def _record(self, tx: JobTransaction, reading: Reading, predecessors: Predecessors) -> record.Outcome | None:
        outcome = record.record(
            tx,
            reading,
            predecessors,
            run_is_starting=isinstance(reading, Failure) and reading.unsure and self.backlog.has_sound_job(tx.job),
            has_copy=lambda row: self.context.snapshots.files_if_whole(row.snapshot) is not None,
            max_layers=self.context.settings.metrics.max_layers,
        )
        if outcome and outcome.stream and outcome.row and isinstance(reading, Diffed):
            self.follow_ups.queue(tx, outcome.stream, outcome.row, reading, outcome.found.kind is Kind.NEW)
        return outcome

    def _process_batch(self, job: Job, predecessors: Predecessors) -> bool:
        """Record a small save and those that wait behind it with one reading and one transaction.

        Returns whether the job was recorded. Whatever is unusual about a save ends the batch before it.
        """
        queued = _batch_of([job, *self.backlog.following(job, _MOST_IN_BATCH - 1)], self._alone, self.context.once)
        self._alone.discard(job.files)
        if len(queued) < 2 or not self.renames.is_settled(job, predecessors):
            return False
        started, jobs = time.monotonic(), list(map(self.context.keepers[job.folder].with_copy, queued))
        self._alone.update(each.files for each in jobs[1:])
        try:
            recorded = self._record_batch(jobs, predecessors)
        except ServiceUnavailable:
            raise
        except Exception:  # it comes again with the save that caused it, and counts against that one
            logs.event("batch_failed", logging.DEBUG, traceback=True, path=job.files.path)
            return False
        for each, reading, found in recorded:
            _log(each, reading, found, (time.monotonic() - started) / len(recorded))
            self._finish(each)
        self.backlog.finish_following(queued[1 : len(recorded)])
        return bool(recorded)

    def _record_batch(self, jobs: Sequence[Job], first: Predecessors) -> list[tuple[Job, Diffed, Classification]]:
        context, folder, recorded = self.context, self._folder(jobs[0]), []
        started, options = time.monotonic(), folder.read_options()
        requests = [self._request(job, first, options, job.snapshot) for job in jobs]
        answers = context.readers.call(diff_in_turn, requests, context.reader_timeout(_BATCH_BYTES))
        seconds = (time.monotonic() - started) / len(jobs)
        with self._transaction() as begin:
            for job, (asked, result) in zip(jobs, answers, strict=False):
                before = find_predecessors((tx := begin(job)).connection, context.site, job, folder)
                is_usual = self.renames.is_settled(job, before) and not is_recorded(job, before.at_path)
                if not (is_usual and asked == self._request(job, before, options, job.snapshot)):
                    break
                if (outcome := self._record(tx, reading := Diffed.of(result, before.bases), before)) is None:
                    break
                recorded.append((job, reading, outcome.found))
                self.on_diff(seconds)
        return recorded

    def _request(
        self, job: Job, before: Predecessors, options: ReadOptions, snapshot: str | None, fingerprint: str | None = None
    ) -> DiffRequest:
        context, folder = self.context, self._folder(job)
        new = Target(job.files, options, context.copy_of(job.files, snapshot), fingerprint)
        bases = tuple(context.target_of(row, options) for row in before.bases)
        is_urgent = _is_urgent(job, context.once)
        wait_seconds = None if is_urgent else 0 if job.stops_short else self.follow_ups.wait_seconds(folder)
        return record.request_for(job, folder, before, new, bases, context.execution, wait_seconds)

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
            if isinstance(error, Missing):
                is_lost = not watcher.was_renamed(job.files)
            else:
                is_lost = job.position.step is None and not isinstance(error, Touched)
            if is_lost and watcher.is_watching:
                return GONE
            raise NotTakenYet from error
        except CheckpointError as error:
            return Failure.of(error, unsure=isinstance(error, NotWeights))

    def _compare(self, job: Job, snapshot: str | None, fingerprint: str | None, predecessors: Predecessors) -> Diffed:
        """Have a reader compare the files. If a copy or an original goes under it, it starts again on the other."""
        context, bases, is_urgent = self.context, predecessors.bases, _is_urgent(job, self.context.once)
        request = partial(self._request, job, predecessors, self._folder(job).read_options(), snapshot, fingerprint)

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
        with self._transaction() as begin:
            if diffed and diffed.base:
                updates.replace_placeholder(begin(job), diffed, row)
            else:
                federations.give_up(begin(job).connection, row.id)

    def _finish(self, job: Job) -> None:
        position = job.position
        self._alone.discard(job.files)
        self.context.keepers[job.folder].finished(job)
        if position.federation and position.client is None and position.step is not None:
            number = position.step + self._folder(job).federation.base_offset
            self.queue_awaiting_clients(job.folder, position.home, number)

    @contextmanager
    def _transaction(self) -> Iterator[Callable[[Job], JobTransaction]]:
        """Yields a function that begins a job's part in it."""
        context, parts = self.context, list[JobTransaction]()

        def begin(job: Job) -> JobTransaction:
            parts.append(JobTransaction(connection, context.site, self._folder(job), job, context.clock()))
            return parts[-1]

        with context.database.writing() as connection:
            context.history.require_not_rewound(connection)
            yield begin
            newest = checkpoints.last_recorded(connection)
        context.history.note_committed(newest)
        for tx in parts:
            self.follow_ups.wake(tx.queued)
            log_findings(tx.job.position.stream, tx.raised)
            for name in tx.changed_streams:
                context.keepers[tx.job.folder].look_at(name)

    def _folder(self, job: Job) -> Folder:
        return self.context.folder_of(job.folder, job.files.folder)


def _batch_of(jobs: Sequence[Job], alone: Container[FileSet], once: bool) -> list[Job]:
    """The first of these jobs, for as long as they are whole, numbered saves of one run on a disk, and small in all."""

    def is_usual(job: Job) -> bool:
        is_numbered = job.position.step is not None and not job.position.federation
        is_whole = not (job.failure or job.amended or job.is_inquiry or _is_urgent(job, once))
        return is_numbered and is_whole and not in_bucket(job.files.folder) and job.files not in alone

    usual = list(takewhile(is_usual, jobs))
    return usual[: bisect_right(list(accumulate(job.files.size for job in usual)), _BATCH_BYTES)]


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
