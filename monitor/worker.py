"""One job from the backlog to the database: find its predecessor, have it read, record it, free what is spent."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from monitor import logs
from monitor.diff.compare import Effort
from monitor.errors import Changed, CheckpointError, Missing, NotWeights
from monitor.pipeline import entries, gates, recording
from monitor.pipeline.backlog import Backlog
from monitor.pipeline.entries import Entry
from monitor.pipeline.intake import Intake
from monitor.pipeline.jobs import GONE, Failure, Job
from monitor.pipeline.lineage import Lineage, needed_snapshots, trace
from monitor.pipeline.readers import Readers
from monitor.pipeline.reading import Reading, Request, Target, examine
from monitor.pipeline.recording import Outcome
from monitor.settings import Folder, Settings
from monitor.snapshots import Snapshots
from monitor.store import checkpoints, federations, streams
from monitor.store.checkpoints import SOUND
from monitor.store.database import Database, Record
from monitor.store.diffs import TensorIds
from monitor.watch.naming import Place
from monitor.watch.version import Version

_SLOWEST_DISK = 10e6
"""Bytes a second. A reader gets this much longer to show progress, since a compressed tensor is one piece."""


@dataclass(frozen=True)
class Worker:
    site: str
    settings: Settings
    database: Database
    tensor_ids: TensorIds
    snapshots: Snapshots
    readers: Readers
    backlog: Backlog
    intakes: Mapping[str, Intake]
    effort: Effort
    on_diff: Callable[[float], None]

    def process(self, job: Job) -> None:
        """Safe to repeat. Raises what the caller waits out or tries again: Away or ReaderFailed."""
        folder = self.intakes[job.folder].folder
        with self.database.reading() as connection:
            lineage = trace(connection, self.site, job, folder)
        earlier = lineage.earlier
        if job.redo is not None:
            self._compare_late(job, lineage)
        elif earlier and earlier.signature == job.version.signature and earlier.status in SOUND:
            self._touch(job, earlier)
        elif job.failure:
            self._fail(job, job.failure, lineage)
        else:
            self._read_and_record(job, lineage)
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
                Version.from_json(row.version),
                Place(row.stream, row.step, home=home, federation=home, client=row.client),
                row.occurred_at,
                redo=row.id,
            )
            for row in rows
        )

    @contextmanager
    def _entry(self, job: Job) -> Iterator[Entry]:
        with self.database.writing() as connection:
            entry = Entry(connection, self.site, self.intakes[job.folder].folder, job)
            yield entry
        for problem in entry.raised:
            logs.event("finding", logging.WARNING, stream=job.place.stream, rule=problem.rule, message=problem.message)

    def _touch(self, job: Job, row: Record) -> None:
        with self._entry(job) as entry:
            entries.touch(entry, row, self.snapshots.has(row.snapshot))

    def _fail(self, job: Job, failure: Failure, lineage: Lineage) -> None:
        in_a_run = lineage.stream is not None or (failure.status == GONE.status and self.backlog.has_sound_job(job))
        if failure.unsure and not in_a_run:
            logs.event("skipped", logging.DEBUG, path=job.version.path, reason=failure.reason)
            return
        with self._entry(job) as entry:
            if entries.failed(entry, failure, lineage.earlier):
                logs.event(
                    "recorded", stream=job.place.stream, step=job.place.step, status=failure.status, path=entry.path
                )

    def _read_and_record(self, job: Job, lineage: Lineage) -> None:
        started, earlier = time.monotonic(), lineage.earlier
        try:
            reading = self._examine(job, job.snapshot, lineage)
            if earlier and earlier.status in SOUND and earlier.content == reading.content:
                return self._touch(job, earlier)
            completes = earlier is not None and _completes(job, earlier, reading, lineage)
            others = [base for base in lineage.bases if earlier is None or base.id != earlier.id]
            if completes and others != lineage.bases:
                lineage = replace(lineage, bases=others)
                reading = self._examine(job, job.snapshot, lineage)
        except (Changed, Missing) as error:
            self.intakes[job.folder].give_back(job)
            is_lost = isinstance(error, Missing) or (job.place.step is None and not job.snapshot)
            return self._fail(job, GONE, lineage) if is_lost and self.intakes[job.folder].watching else None
        except CheckpointError as error:
            return self._fail(job, Failure.of(error, unsure=isinstance(error, NotWeights)), lineage)
        self.on_diff(time.monotonic() - started)
        outcome = self._outcome(reading, lineage, completes)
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

    def _compare_late(self, job: Job, lineage: Lineage) -> None:
        row = lineage.earlier
        if row is None or row.id != job.redo or row.reason is None or not lineage.bases:
            return
        try:
            outcome = self._outcome(self._examine(job, row.snapshot, lineage), lineage, completes=False)
        except CheckpointError:
            outcome = None
        with self._entry(job) as entry:
            if outcome and outcome.base and not job.failure:
                recording.compared_late(entry, outcome, row)
            else:
                federations.give_up(entry.connection, row.id)

    def _target(self, folder: Folder, version: Version, snapshot: str | None) -> Target:
        files = self.snapshots.files(snapshot) if snapshot and self.snapshots.has(snapshot) else None
        return Target(version, folder.read_options(), files)

    def _targets(self, folder: Folder, rows: Sequence[Record]) -> tuple[Target, ...]:
        return tuple(self._target(folder, Version.from_json(row.version), row.snapshot) for row in rows)

    def timeout(self, job: Job) -> float:
        rate = min(self.effort.bytes_per_second or _SLOWEST_DISK, _SLOWEST_DISK)
        probe = self.intakes[job.folder].folder.probe
        return (
            (probe.timeout_seconds if probe else 0) + self.settings.reader_timeout_seconds + 2 * job.version.size / rate
        )

    def _examine(self, job: Job, snapshot: str | None, lineage: Lineage) -> Reading:
        folder = self.intakes[job.folder].folder
        new, bases = self._target(folder, job.version, snapshot), self._targets(folder, lineage.bases)
        request = Request(new, bases, folder.threshold, self.effort, job.place.federation is not None, lineage.deltas)
        return self.readers.call(examine, request, self.timeout(job))

    def _outcome(self, reading: Reading, lineage: Lineage, completes: bool) -> Outcome:
        base = None if reading.base is None else lineage.bases[reading.base]
        lost = bool(lineage.bases) and reading.base != 0
        tensor_ids = self.tensor_ids.of(reading.comparison.diffs)
        return Outcome(reading, base, lost, completes, tensor_ids, self.settings.metrics.max_layers)

    def _ask_gates(self, job: Job, row_id: int, base: Record | None) -> None:
        folder = self.intakes[job.folder].folder
        locally = replace(self.effort, executor=None)  # a scheduler that goes away must not fail a checkpoint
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


def _completes(job: Job, earlier: Record, reading: Reading, lineage: Lineage) -> bool:
    """Whether this is the finished form of a file that was recorded with zeros where its data was to come."""
    if not (earlier.status == checkpoints.OK and earlier.hollow and earlier.size_bytes == job.version.size):
        return False
    if job.place.step is not None:
        return True
    if reading.step not in (None, earlier.step):
        return False
    if reading.base is None or lineage.bases[reading.base].id != earlier.id:
        return True
    # The next version of an overwritten file changes everything; a completion leaves what was written alone.
    return sum(bool(diff.max_abs_diff and diff.old_norm) for diff in reading.comparison.diffs) <= 1
