"""One job from the backlog to the database: find its predecessor, have it read, record it, free what is spent."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from monitor.config.settings import Folder, Settings
from monitor.daemon.job import GONE, Failure, Job
from monitor.daemon.jobs.backlog import Backlog
from monitor.daemon.reader_pool import ReaderPool
from monitor.daemon.reading import DiffResult, Request, Target, examine
from monitor.daemon.record import entries, gates, recording
from monitor.daemon.record.entries import JobTransaction
from monitor.daemon.record.predecessors import Predecessors, needed_snapshots, trace
from monitor.daemon.record.recording import Outcome
from monitor.daemon.snapshots.store import Snapshots
from monitor.daemon.watch.watcher import FolderWatcher
from monitor.diff.compare import ExecutionOptions
from monitor.errors import Changed, CheckpointError, Missing, NotWeights
from monitor.naming.file_set import FileSet
from monitor.naming.streams import StreamPosition
from monitor.store import checkpoints, federations, streams
from monitor.store.checkpoints import SOUND
from monitor.store.database import Database, Record
from monitor.store.diffs import TensorIds
from monitor.util import logs

_SLOWEST_DISK = 10e6
"""Bytes a second. A reader gets this much longer to show progress, since a compressed tensor is one piece."""


@dataclass(frozen=True)
class JobProcessor:
    site: str
    settings: Settings
    database: Database
    tensor_ids: TensorIds
    snapshots: Snapshots
    readers: ReaderPool
    backlog: Backlog
    watchers: Mapping[str, FolderWatcher]
    execution: ExecutionOptions
    on_diff: Callable[[float], None]

    def process(self, job: Job) -> None:
        """Safe to repeat. Raises what the caller waits out or tries again: Away or ReaderFailed."""
        folder = self.watchers[job.folder].folder
        with self.database.reading() as connection:
            predecessors = trace(connection, self.site, job, folder)
        earlier = predecessors.earlier
        if job.redo is not None:
            self._compare_late(job, predecessors)
        elif earlier and earlier.signature == job.version.signature and earlier.status in SOUND:
            self._touch(job, earlier)
        elif job.failure:
            self._fail(job, job.failure, predecessors)
        else:
            self._read_and_record(job, predecessors)
        if job.snapshot:
            self.snapshots.mark_recorded(job.snapshot)
        self.release_spent(job.place.stream, folder.federation.base_offset)
        if job.place.federation and job.place.client is None and job.place.step is not None:
            self.wake_awaiting(job.folder, job.place.home, job.place.step + folder.federation.base_offset)

    def release_spent(self, name: str, base_offset: int) -> None:
        if self.snapshots.recorded(name):
            with self.database.reading() as connection:
                stream = streams.named(connection, self.site, name)
                needed = needed_snapshots(connection, stream, base_offset) if stream else []
            self.snapshots.keep_only(name, needed)

    def wake_awaiting(self, folder: str, home: str, number: int | None = None) -> None:
        with self.database.reading() as connection:
            rows = federations.awaiting(connection, self.site, home, number)
        self.backlog.add(
            Job(
                folder,
                FileSet.from_json(row.version),
                StreamPosition(row.stream, row.step, home=home, federation=home, client=row.client),
                row.occurred_at,
                redo=row.id,
            )
            for row in rows
        )

    @contextmanager
    def _entry(self, job: Job) -> Iterator[JobTransaction]:
        with self.database.writing() as connection:
            entry = JobTransaction(connection, self.site, self.watchers[job.folder].folder, job)
            yield entry
        for problem in entry.raised:
            logs.event("finding", logging.WARNING, stream=job.place.stream, rule=problem.rule, message=problem.message)

    def _touch(self, job: Job, row: Record) -> None:
        with self._entry(job) as entry:
            entries.touch(entry, row, self.snapshots.has(row.snapshot))

    def _fail(self, job: Job, failure: Failure, predecessors: Predecessors) -> None:
        in_a_run = predecessors.stream is not None or (
            failure.status == GONE.status and self.backlog.has_sound_job(job)
        )
        if failure.unsure and not in_a_run:
            logs.event("skipped", logging.DEBUG, path=job.version.path, reason=failure.reason)
            return
        with self._entry(job) as entry:
            if entries.failed(entry, failure, predecessors.earlier):
                logs.event(
                    "recorded", stream=job.place.stream, step=job.place.step, status=failure.status, path=entry.path
                )

    def _read_and_record(self, job: Job, predecessors: Predecessors) -> None:
        started, earlier = time.monotonic(), predecessors.earlier
        try:
            reading = self._examine(job, job.snapshot, predecessors)
            if earlier and earlier.status in SOUND and earlier.content == reading.content:
                return self._touch(job, earlier)
            completes = earlier is not None and _completes(job, earlier, reading, predecessors)
            others = [base for base in predecessors.bases if earlier is None or base.id != earlier.id]
            if completes and others != predecessors.bases:
                predecessors = replace(predecessors, bases=others)
                reading = self._examine(job, job.snapshot, predecessors)
        except (Changed, Missing) as error:
            self.watchers[job.folder].give_back(job)
            is_lost = isinstance(error, Missing) or (job.place.step is None and not job.snapshot)
            return self._fail(job, GONE, predecessors) if is_lost and self.watchers[job.folder].watching else None
        except CheckpointError as error:
            return self._fail(job, Failure.of(error, unsure=isinstance(error, NotWeights)), predecessors)
        self.on_diff(time.monotonic() - started)
        outcome = self._outcome(reading, predecessors, completes)
        with self._entry(job) as entry:
            # Two daemons may, by mistake, share a site and a folder.
            if checkpoints.last_at_path(entry.connection, self.site, entry.path) != earlier:
                return None
            status, row_id = recording.record(entry, outcome, earlier)
        step, seconds = reading.step if job.place.step is None else job.place.step, time.monotonic() - started
        logs.event("recorded", stream=job.place.stream, step=step, status=status, path=entry.path, seconds=seconds)
        if row_id is not None and job.place.client is None:
            self._ask_gates(job, row_id, outcome.base)
        return None

    def _compare_late(self, job: Job, predecessors: Predecessors) -> None:
        row = predecessors.earlier
        if row is None or row.id != job.redo or row.reason is None or not predecessors.bases:
            return
        try:
            outcome = self._outcome(self._examine(job, row.snapshot, predecessors), predecessors, completes=False)
        except CheckpointError:
            outcome = None
        with self._entry(job) as entry:
            if outcome and outcome.base and not job.failure:
                recording.compared_late(entry, outcome, row)
            else:
                federations.give_up(entry.connection, row.id)

    def _target(self, folder: Folder, version: FileSet, snapshot: str | None) -> Target:
        files = self.snapshots.files(snapshot) if snapshot and self.snapshots.has(snapshot) else None
        return Target(version, folder.read_options(), files)

    def _targets(self, folder: Folder, rows: Sequence[Record]) -> tuple[Target, ...]:
        return tuple(self._target(folder, FileSet.from_json(row.version), row.snapshot) for row in rows)

    def timeout(self, job: Job) -> float:
        rate = min(self.execution.bytes_per_second or _SLOWEST_DISK, _SLOWEST_DISK)
        probe = self.watchers[job.folder].folder.probe
        return (
            (probe.timeout_seconds if probe else 0) + self.settings.reader_timeout_seconds + 2 * job.version.size / rate
        )

    def _examine(self, job: Job, snapshot: str | None, predecessors: Predecessors) -> DiffResult:
        folder = self.watchers[job.folder].folder
        new, bases = self._target(folder, job.version, snapshot), self._targets(folder, predecessors.bases)
        request = Request(
            new, bases, folder.threshold, self.execution, job.place.federation is not None, predecessors.deltas
        )
        return self.readers.call(examine, request, self.timeout(job))

    def _outcome(self, reading: DiffResult, predecessors: Predecessors, completes: bool) -> Outcome:
        base = None if reading.base is None else predecessors.bases[reading.base]
        lost = bool(predecessors.bases) and reading.base != 0
        tensor_ids = self.tensor_ids.of(reading.comparison.diffs)
        return Outcome(reading, base, lost, completes, tensor_ids, self.settings.metrics.max_layers)

    def _ask_gates(self, job: Job, row_id: int, base: Record | None) -> None:
        folder = self.watchers[job.folder].folder
        locally = replace(self.execution, executor=None)  # a scheduler that goes away must not fail a checkpoint
        asked = {"check": folder.check, "verify": folder.verify, "probe": folder.probe if base else None}
        for name, settings in asked.items():
            if settings is None:
                continue
            old = self._targets(folder, [base])[0] if base else None
            question = gates.Question(settings, self._target(folder, job.version, job.snapshot), old, locally)
            verdict = gates.answer(partial(self.readers.call, gates.ask, question, self.timeout(job)))
            with self._entry(job) as entry:
                if not self.backlog.closed and (row := checkpoints.by_id(entry.connection, row_id)):
                    gates.record(entry, row, name, verdict)


def _completes(job: Job, earlier: Record, reading: DiffResult, predecessors: Predecessors) -> bool:
    """Whether this is the finished form of a file that was recorded with zeros where its data was to come."""
    if not (earlier.status == checkpoints.OK and earlier.hollow and earlier.size_bytes == job.version.size):
        return False
    if job.place.step is not None:
        return True
    if reading.step not in (None, earlier.step):
        return False
    if reading.base is None or predecessors.bases[reading.base].id != earlier.id:
        return True
    # The next version of an overwritten file changes everything; a completion leaves what was written alone.
    return sum(bool(diff.max_abs_diff and diff.old_norm) for diff in reading.comparison.diffs) <= 1
