"""The only owner of a watched folder's copies: it looks at files and rows, asks the policy, and does as that says."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from sqlalchemy import Connection

from monitor.config.settings import Folder, Settings
from monitor.copies import policy, resume
from monitor.copies.copying import Copier
from monitor.copies.policy import Worth
from monitor.copies.records import SPACE_RULE, Rows, files_of, read_rows, streams_with
from monitor.copies.store import Manifest, NoRoom, SnapshotStore
from monitor.copies.taking import copy_rest, copy_weights, probe_files
from monitor.errors import (
    CheckpointError,
    NotWeights,
    OutOfResources,
    ServiceUnavailable,
)
from monitor.evidence import OptimizerStatus
from monitor.history import reconcile
from monitor.history.job import LARGE, Job
from monitor.readers.pool import ReaderFailed, ReaderPool
from monitor.readers.reading import Target, validate
from monitor.rules.rule import Problem, Severity
from monitor.saves.file_set import FileSet, FileStat
from monitor.saves.members import Kind, Save, save_of
from monitor.saves.streams import AliasRank, StreamPosition
from monitor.storage.bucket import one_look
from monitor.storage.files import Pace, is_remote
from monitor.storage.paths import as_path, in_bucket
from monitor.store import findings, schema, streams
from monitor.store.database import Database
from monitor.store.rows import CheckpointRow, StreamRow
from monitor.util import logs
from monitor.util.text import size_text

_LONGEST_VALIDATION = 30.0
_LARGE_DOWNLOAD = 16 << 20
_COPY_THREADS = 4
_MOST_COPIED_AHEAD = 200
"""Of a backfill's saves. The rest are copied once they are recorded, or copying would starve the recording."""
_TICK, _SLOW_TICK, _FRESH_SECONDS = 0.1, 2.0, 5.0
"""How often a run is looked at in the seconds after a save, and from then on."""
_OUTLIVES_SECONDS = 0.25
"""A trainer keeps two if a save outlives its successor's row by this long. That is the time to open its files."""
_REMOTE_BYTES_PER_SECOND = 100e6
"""On a network file system they are not held open, so it must outlive their copy too."""
_REST_SECONDS = 1.0


class History(Protocol):
    times_opened: int

    def require_not_rewound(self, connection: Connection) -> None: ...


@dataclass(frozen=True, slots=True)
class Means:
    """What the keepers of all folders share."""

    site: str
    settings: Settings
    database: Database
    history: History
    store: SnapshotStore
    validators: ReaderPool
    clock: Callable[[], float]


@dataclass(slots=True)
class _Run:
    """What is remembered of a stream between two looks at it."""

    size: int = 0
    """Of a whole save."""
    saved_at: float | None = None
    interval: float | None = None
    has_companions: bool = True
    has_state_inside: bool = False
    is_awaited: bool = False
    keeps_two: bool = False
    is_twin: bool = False
    """Its last save was a copy of another stream's, as `last.ckpt` is."""
    waiting: dict[FileSet, tuple[Job, float]] = field(default_factory=dict)
    """The saves that are taken and not recorded, each with the monotonic time since when."""
    parts: dict[FileSet, tuple[FileStat, ...]] = field(default_factory=dict)
    without_room: dict[FileSet, str] = field(default_factory=dict)
    tried: dict[FileSet, float] = field(default_factory=dict)
    """When each copy was last begun. Few are begun again, so that a full disk is not written over and over."""
    newest: list[Job] = field(default_factory=list)
    """The newest recorded saves that the trainer still has, the oldest first."""
    recorded_at: float = -math.inf
    is_new: bool = False
    """It has not been seen yet whether the newest save's predecessor outlives it."""
    is_cached: bool = False
    group: str | None = None
    """Of its jobs in the backlog."""
    way_back: str | None = None
    live_until: float = -math.inf
    planned_for: object = None


class Keeper:
    """`is_behind` says whether a group's saves wait to be recorded. A folder without it gets no new copies."""

    def __init__(self, name: str, folder: Folder, means: Means, is_behind: Callable[[str], bool] | None = None) -> None:
        self.name, self.folder, self.snapshots, self._means = name, folder, means.store, means
        self.validators = means.validators
        self._is_watched, self._is_behind = is_behind is not None, is_behind or (lambda group: False)
        self._is_bucket, self._is_reflinked = in_bucket(folder.path), False
        self._lock, self._wake, self._stopping = threading.RLock(), threading.Event(), threading.Event()
        self._tending, self._swept_at = threading.Lock(), -math.inf
        self._runs: dict[str, _Run] = {}
        self._due: dict[str, None] = {}
        self._due_later: dict[str, None] = {}
        """The streams to plan for, in order. These can wait for their backlog."""
        self._fresh: set[str] = set()
        """Those of the live streams that have just saved."""
        self._live: set[str] = set()
        self._copied_ahead: set[FileSet] = set()
        self._copying: dict[FileSet, tuple[str, Future[None]]] = {}
        self._folder_locks = [threading.Lock() for _ in range(64)]
        self._urgent, self._patient = ThreadPoolExecutor(_COPY_THREADS), ThreadPoolExecutor(1)

    # A save's way through the daemon.

    def validate(self, job: Job) -> tuple[FileStat, ...]:
        """The weights' files; none for a file that holds no weights. Raises CheckpointError."""
        try:
            timeout = min(self._means.settings.reader_timeout_seconds, _LONGEST_VALIDATION)
            return self.validators.call(validate, Target(job.files, self.folder.read_options()), timeout)
        except NotWeights:
            return ()
        except ReaderFailed as error:
            logs.event("survey_failed", logging.WARNING, path=job.files.path, reader=error)
            return job.files.stats

    def take(self, job: Job, parts: tuple[FileStat, ...], save: Save | None = None, at_once: bool = False) -> Job:
        """Copy a new save if the policy wants that. Raises CheckpointError.

        A small one is copied now. A large one is copied while it is compared, so that the disk is read once for both.
        """
        run, files = self._run(job.position.stream), job.files
        if run.saved_at not in (None, files.modified_at):
            run.interval = abs(files.modified_at - run.saved_at)
        save = self._save_of(job, run, save)
        run.saved_at, run.size = files.modified_at, max(_size_of(save), files.size)
        silent = self._means.clock() - job.occurred_at
        is_old = job.backfill and silent > policy.live_seconds(None)
        if not is_old:
            run.live_until = job.occurred_at + policy.live_seconds(run.interval)
            self._expect_save(job.position.stream, run, files.folder, is_looked_after=not job.backfill)
            self.snapshots.set_worth(run.way_back or "", Worth.WAY_BACK)
        with self._lock:
            is_behind = not job.backfill and (run.is_awaited or any(each != files for each in run.waiting))
            run.waiting[files], run.parts[files] = (job, time.monotonic()), parts
        if is_behind:
            self._rescue(run, but=files)
        is_twin = run.is_twin and job.position.step is None
        # Of a twin or an old run we will know more once it is recorded, and its files do not go before that.
        if not at_once and self._in_place(job.position, run, is_behind, keeps_two=is_twin or is_old):
            return job
        if job.backfill and not at_once and len(self._copied_ahead) >= _MOST_COPIED_AHEAD:
            return job
        if job.backfill:
            self._copied_ahead.add(files)
        worth = Worth.SPARE if is_old else Worth.WAITING
        if not at_once and self._is_slow(run):
            self._copy_in_background(job, worth)
            return job
        try:
            self._copy(job, worth, save)
        except BaseException:
            self.discard(job)
            raise
        return replace(job, snapshot=self.snapshots.token_of(files))

    def complete(self, job: Job, save: Save | None) -> None:
        """Add the files that came after a save was taken to its copy, if it has one."""
        run = self._run(job.position.stream)
        save = self._save_of(job, run, save)
        run.size = max(run.size, _size_of(save))
        self._expect_save(job.position.stream, run, job.files.folder)
        if job.files in self._copying or (self.snapshots.token_of(job.files) and self._is_slow(run)):
            self._copy_in_background(job, Worth.WAITING, after_current=True)
        elif self.snapshots.token_of(job.files):
            with suppress(CheckpointError):
                self._copy(job, Worth.WAITING, save)

    def discard(self, job: Job) -> None:
        """Forget a save that was taken and will not be recorded."""
        with self._lock:
            self._run(job.position.stream).waiting.pop(job.files, None)
            self._copied_ahead.discard(job.files)
        token = self.snapshots.token_of(job.files, job.snapshot)
        if token and (manifest := self.snapshots.manifest(token)) and not manifest.recorded:
            self.snapshots.release(token)

    def is_downloading(self, job: Job) -> bool:
        return self._is_bucket and job.files in self._copying

    def with_copy(self, job: Job) -> Job:
        """The job whose turn has come, with its copy if it has one by now. Raises BucketUnavailable.

        A bucket's save gets one in any case: read in place, it would be fetched twice.
        """
        run = self._run(job.position.stream)
        if self._is_bucket and not (self.snapshots.token_of(job.files, job.snapshot) or job.files in run.without_room):
            with self._lock:
                run.waiting[job.files] = job, time.monotonic()
            with suppress(CheckpointError):  # it is left for the comparison to find
                self._copy(job, Worth.WAITING)
        return replace(job, snapshot=self.snapshots.token_of(job.files, job.snapshot))

    def await_copies(self, stream: str) -> None:
        """Wait for the stream's copies that are under way, since an original has gone."""
        wait([future for name, future in dict(self._copying).values() if name == stream])

    def finished(self, job: Job) -> None:
        """Note that the history is done with this job."""
        run = self._run(job.position.stream)
        with self._lock:
            if token := self.snapshots.token_of(job.files, job.snapshot):
                self.snapshots.mark_recorded(token)
            run.waiting.pop(job.files, None)
            self._copied_ahead.discard(job.files)
            run.recorded_at = time.monotonic() - _FRESH_SECONDS * job.backfill
            run.is_new = run.is_cached = True
            run.has_companions, run.group = job.has_companions, job.group
        if not job.backfill:
            self._fresh.add(job.position.stream)
        self.look_at(job.position.stream, is_urgent=not job.backfill)

    def look_at(self, stream: str, is_urgent: bool = True) -> None:
        """Have the stream's copies planned again, because its rows or its files have changed."""
        with self._lock:
            (self._due if is_urgent else self._due_later)[stream] = None
        if is_urgent:
            self._wake.set()

    def look_at_all(self) -> None:
        self._swept_at = -math.inf
        self._wake.set()

    # The keeper's own thread.

    def run(self) -> None:
        watched_at = planned_at = -math.inf
        while not self._stopping.is_set():
            self._wake.clear()
            now = time.monotonic()
            if is_for_all := now - watched_at > _SLOW_TICK:
                watched_at = now
            for name in list(self._live if is_for_all else self._fresh):
                self._watch(name)
            try:
                if now - self._swept_at > self._means.settings.rescan_seconds:
                    self._swept_at = now
                    self._sweep()
                is_turn_of_others = now - planned_at > _REST_SECONDS
                self._plan_due(others_too=is_turn_of_others)
                planned_at = now if is_turn_of_others else planned_at
            except ServiceUnavailable:
                self._stopping.wait(_REST_SECONDS)
            self._wake.wait(_TICK if self._fresh else _REST_SECONDS)

    def settle(self) -> None:
        """Do now all that the thread would do in time."""
        for _ in range(2):  # what is given back depends on the plans, and the findings on what was given back
            self._sweep()
            self._plan_due(others_too=True)
            while (self._due or self._copying) and not self._stopping.is_set():
                wait([future for _, future in dict(self._copying).values()])
                self._plan_due(others_too=True)
            self.snapshots.give_back()
        for name, run in dict(self._runs).items():
            if run.is_cached:
                self._drop_from_cache(name, run)

    def stop(self) -> None:
        self._stopping.set()
        self._wake.set()
        for pool in (self._urgent, self._patient):
            pool.shutdown(wait=False)

    def _watch(self, name: str) -> None:
        """Notice what the trainer deletes, and when we fall behind."""
        run, now = self._run(name), time.monotonic()
        age, oldest = now - run.recorded_at, run.newest[:1]
        if any(_is_overdue(run, since) for _, since in list(run.waiting.values())):
            self._rescue(run)
        has_lost = any(not self._is_present(job.files) for job in oldest)
        is_known_now = run.is_new and age > self._outlives_seconds(run)
        is_known_now |= run.is_awaited and _is_overdue(run, run.recorded_at)
        if has_lost or is_known_now or self._means.clock() > run.live_until:
            self.look_at(name)
        if run.is_cached and age > _REST_SECONDS and not run.waiting and name not in self._due:
            self._drop_from_cache(name, run, in_background=True)
        if age > _FRESH_SECONDS or name not in self._live:
            self._fresh.discard(name)

    def _sweep(self) -> None:
        """Find the streams that a command, the time or a deletion has changed, and copies that have no stream."""
        means, table = self._means, schema.stream.c
        with means.database.reading() as connection:
            query = streams.ROWS.select.where(table.site == means.site, table.folder == self.name)
            rows = {row.name: row for row in streams.ROWS.all(connection, query)}
        held = {
            each.job.position.stream
            for each in self.snapshots.all().values()
            if each.recorded and each.job.folder == self.name
        }
        for name in held | (rows.keys() if self._is_watched else set()):
            run = self._run(name)
            has_lost = any(not self._is_present(job.files) for job in run.newest[-1:])
            is_changed = name not in rows or run.planned_for != self._state_of(rows[name])
            if is_changed or has_lost or run.without_room:
                self.look_at(name, is_urgent=name in self._live)
        with self._lock:
            for name in self._runs.keys() - rows.keys() - held:
                if not self._runs[name].waiting and self._runs[name].live_until < means.clock():
                    del self._runs[name]

    def _state_of(self, stream: StreamRow) -> object:
        held = frozenset(self.snapshots.of_stream(stream.name))
        hour = self._means.clock() // 3600 if held else None
        return stream.id, stream.head_id, stream.last_good_id, self._has_ended(stream), held, hour

    def _plan_due(self, others_too: bool) -> None:
        """Plan for the streams that are urgent, and for the others that have caught up. An urgent one goes first."""
        with self._tending:
            others = [name for name in list(self._due_later) if others_too and not self._can_wait(name)][::-1]
            while (self._due or others) and not self._stopping.is_set():
                with self._lock:
                    name = next(iter(self._due)) if self._due else others.pop()
                    for due in (self._due, self._due_later):
                        due.pop(name, None)
                try:
                    self._plan(name)
                except BaseException as error:  # a fault of ours with one stream must not hold up the others
                    self.look_at(name, is_urgent=isinstance(error, ServiceUnavailable))
                    raise

    def _can_wait(self, name: str) -> bool:
        """Whether saves that are queued would outdate a plan, and no copies pile up meanwhile."""
        recorded = sum(each.recorded for each in self.snapshots.of_stream(name).values())
        return recorded < 2 and self._is_behind(self._run(name).group or name)

    # Planning one stream.

    def _plan(self, name: str) -> None:
        means, run = self._means, self._run(name)
        times_opened = means.history.times_opened
        # Taken before the query, so that a copy which is recorded meanwhile is not judged by older rows.
        recorded = {token: each for token, each in self.snapshots.of_stream(name).items() if each.recorded}
        with means.database.reading() as connection:
            stream = streams.named(connection, means.site, name)
            rows = read_rows(connection, stream, recorded, self._keep_last(stream)) if stream else None
            known = {row.snapshot for row in rows.line} if rows else set()
            moved = streams_with(connection, recorded.keys() - known)
            means.history.require_not_rewound(connection)  # a copy whose row is gone is needed most of all
        if means.history.times_opened != times_opened:  # restored meanwhile, so some copies are pending again
            return self.look_at(name)
        for token, owner in moved.items():
            if owner.name != name:
                job = recorded.pop(token).job
                position = replace(job.position, stream=owner.name, home=owner.home)
                self.snapshots.amend(token, job=replace(job, folder=owner.folder, position=position))
        if rows:
            if rows.has_state_inside is not None:
                run.has_state_inside = rows.has_state_inside
            return self._follow_policy(run, rows, recorded)
        if not run.waiting or means.clock() > run.live_until:
            self._live.discard(name)
        run.is_new, run.newest = False, []
        run.is_twin = run.recorded_at > -math.inf
        for token in recorded:
            self.snapshots.release(token)
        return None

    def _follow_policy(self, run: _Run, rows: Rows, recorded: Mapping[str, Manifest]) -> None:
        stream, now = rows.stream, self._means.clock()
        jobs = {row.id: self._job_of(stream, row) for row in rows.line}
        tokens = {row.id: self.snapshots.token_of(jobs[row.id].files, row.snapshot) for row in rows.line}
        saves = [
            policy.Save(
                row.id,
                row.good,
                bool(self.snapshots.files_if_whole(tokens[row.id])),
                self._is_present(jobs[row.id].files),
            )
            for row in rows.line
        ]
        seen = self._observe(run, rows, saves, jobs)
        wants = policy.wanted(seen)
        oldest = now - self._means.settings.snapshots.keep_days * 86_400
        is_expired = (stream.active_at or 0) < oldest
        kept = {tokens[row_id]: want.worth for row_id, want in wants.items()}
        for token, worth in rows.needed.items():
            kept[token] = max(worth, kept.get(token, worth))
        for token, manifest in recorded.items():
            has_expired = is_expired and manifest.taken_at < oldest and kept.get(token, 0) < Worth.STRANDED
            if token in kept and not has_expired:
                self.snapshots.set_worth(token, kept[token])
            else:
                self.snapshots.release(token)
        back = policy.way_back(saves)
        run.way_back = tokens[back.id] if back else None
        present = {save.id for save in saves if save.is_present and not is_expired and self._is_watched}
        for row_id, want in sorted(wants.items(), key=lambda each: -each[1].worth):
            if want.is_due and row_id in present:
                self._see_to_copy(run, jobs[row_id], want.worth)
        current = {job.files for job in jobs.values()} | run.waiting.keys()
        with self._lock:
            run.tried = {files: at for files, at in run.tried.items() if files in current}
            run.parts = {files: parts for files, parts in run.parts.items() if files in current}
            run.without_room = {files: why for files, why in run.without_room.items() if files in current}
        if self._is_watched or recorded.keys() - self.snapshots.of_stream(stream.name).keys():
            self._report(run, rows, seen, jobs)
        # What a finding or a follow-up holds may be freed at any time, and the stream's row would not show it.
        run.planned_for = None if rows.needed.keys() - {run.way_back} else self._state_of(stream)

    def _observe(self, run: _Run, rows: Rows, saves: list[policy.Save], jobs: Mapping[int, Job]) -> policy.Run:
        """Learn the trainer's habits from its saves, and say what the policy needs to know."""
        stream, line = rows.stream, rows.line
        if line and not run.waiting:
            run.saved_at, run.size = line[-1].modified_at, max(run.size, line[-1].size_bytes or 0)
            run.interval = resume.interval_before(line)
        # The longest of the last intervals, since a trainer may save twice in a row.
        gaps = [resume.interval_before(line[:end]) for end in range(len(line), 1, -1)[:3]]
        live_until = (stream.active_at or 0) + policy.live_seconds(max(filter(None, gaps), default=None))
        run.live_until = max(live_until, run.live_until) if run.waiting else live_until
        is_live = self._is_watched and self._means.clock() < run.live_until and not self._has_ended(stream)
        run.is_awaited = rows.is_awaited and not _is_overdue(run, run.recorded_at)
        seen = policy.Run(saves, is_live, is_awaited=run.is_awaited, keep_last=self._keep_last(stream))
        is_sure = time.monotonic() - run.recorded_at > self._outlives_seconds(run)
        if is_sure or seen.keeps > 2 or (run.is_new and seen.keeps < 2):
            run.keeps_two, run.is_new = seen.keeps > 1 or (run.keeps_two and not run.is_new), False
        run.newest = [jobs[save.id] for save in saves[len(saves) - seen.keeps :]]
        run.is_twin = not line
        if is_live and line:
            self._expect_save(stream.name, run, jobs[line[-1].id].files.folder)
        else:
            self.snapshots.expect_save(stream.name, 0, 0)
            self._live.discard(stream.name)
            if run.is_cached:
                self._drop_from_cache(stream.name, run, in_background=True)
        has_ladder = self.folder.snapshot == "auto" and stream.alias_rank != AliasRank.BEST
        position = jobs[line[-1].id].position if line else StreamPosition(stream.name)
        in_place = self._in_place(position, run, keeps_two=run.is_new and seen.keeps > 1)
        return replace(seen, in_place=in_place, has_ladder=has_ladder and not self._has_ended(stream))

    def _see_to_copy(self, run: _Run, job: Job, worth: Worth) -> None:
        manifest = self.snapshots.manifest(self.snapshots.token_of(job.files, job.snapshot))
        if self.folder.snapshot == "none" or (manifest and not (manifest.lacks and self._takes_whole(job))):
            return
        if manifest and run.is_awaited and job.files not in run.without_room:
            return  # the trainer is still writing what it lacks
        lacking = run.size - (manifest.size if manifest else 0)
        if job.files not in run.tried:
            self._copy_in_background(job, worth)
        elif (room := self.snapshots.room_for(worth)) < lacking:
            run.without_room.setdefault(
                job.files, f"it needs {size_text(lacking)}, and {size_text(max(room, 0))} are left"
            )
        elif worth >= Worth.BASE or (job.files in run.without_room and worth > Worth.SPARE):
            self._copy_in_background(job, worth, pause=self._means.settings.rescan_seconds)

    def _report(self, run: _Run, rows: Rows, seen: policy.Run, jobs: Mapping[int, Job]) -> None:
        """Tell the history of late copies, of what can be restored, and of a lack of room."""
        means, stream = self._means, rows.stream
        tokens = {row_id: self.snapshots.token_of(job.files, job.snapshot) for row_id, job in jobs.items()}
        late = {row_id: token for row_id, token in tokens.items() if token and token != jobs[row_id].snapshot}
        saves = [replace(save, is_held=bool(tokens[save.id])) for save in seen.saves]
        if self._is_bucket:
            saves = [replace(save, is_present=save.id == stream.last_good_id and not save.is_held) for save in saves]
        back = policy.way_back(saves)
        step = next((row.step for row in rows.line if back and row.id == back.id), None)
        whole = self._is_whole(run, rows, jobs[back.id], back) if back else None
        short = {row_id: why for row_id, job in jobs.items() if (why := run.without_room.get(job.files))}
        severity = policy.shortage(seen, short)
        is_settled = not any(name == stream.name for name, _ in dict(self._copying).values())
        closes = rows.has_finding and not severity and is_settled and self._is_watched
        if not (late or severity or closes or (step, whole) != (stream.restorable_step, stream.restorable_whole)):
            return
        raised, table = [], schema.checkpoint
        with means.database.writing() as connection:
            stream = streams.locked(connection, stream.id)
            streams.save(connection, replace(stream, restorable_step=step, restorable_whole=whole))
            for row_id, token in late.items():
                is_same = (table.c.id == row_id) & (table.c.signature == jobs[row_id].files.signature)
                connection.execute(table.update().where(is_same).values(snapshot=token))
            if severity:
                head, known = rows.line[-1], findings.holding(connection, stream.id)
                at = reconcile.FindingLocation(stream.id, head.id, head.step, means.clock())
                problem = _no_room(severity, [*short.values()][-1])
                raised = reconcile.raise_findings(connection, at, [problem], known, self.folder.rules, means.clock())
                reconcile.close_passed(connection, reconcile.of_rules(known, [SPACE_RULE]), [problem], means.clock())
            elif closes:
                reconcile.close_rule(connection, stream.id, SPACE_RULE, means.clock())
        reconcile.log_findings(stream.name, raised)

    def _is_whole(self, run: _Run, rows: Rows, job: Job, save: policy.Save) -> bool:
        manifest = self.snapshots.manifest(self.snapshots.token_of(job.files, job.snapshot))
        if manifest and not (save.is_present and manifest.lacks):
            return not manifest.lacks and (run.has_state_inside or resume.has_state(manifest.rest))
        if run.has_state_inside or (manifest and resume.has_state({*manifest.lacks, *manifest.rest})):
            return True
        optimizer = rows.stream.latest.get("optimizer")
        if manifest or self._is_bucket or optimizer == OptimizerStatus.ABSENT:
            return not manifest and optimizer == OptimizerStatus.CHECKED
        found = self._save_of(job, run)
        run.size = max(run.size, _size_of(found))
        return resume.has_state([part.name for part in _rest_of(found)])

    # Copying.

    def _in_place(self, position: StreamPosition, run: _Run, is_behind: bool = False, keeps_two: bool = False) -> bool:
        if self.folder.snapshot != "auto" or self._is_bucket or position.federation:
            return self.folder.snapshot == "none"
        return policy.compares_in_place(run.size, keeps_two or run.keeps_two, self._is_reflinked, is_behind)

    def _rescue(self, run: _Run, but: FileSet | None = None) -> None:
        """We are behind, so copy what waits and what it will be compared with, before the trainer deletes it."""
        waiting = [(job, Worth.WAITING) for job, _ in list(run.waiting.values()) if but or not job.backfill]
        for job, worth in [*((job, Worth.BASE) for job in run.newest[-1:] if waiting), *waiting]:
            if job.files not in (but, *run.tried) and not self.snapshots.token_of(job.files, job.snapshot):
                self._copy_in_background(job, worth)

    def _copy_in_background(self, job: Job, worth: Worth, pause: float = 0, after_current: bool = False) -> None:
        def copy() -> None:
            try:
                wait([current[1]] if current else [])
                self._copy(job, worth)
            except (CheckpointError, ServiceUnavailable) as error:
                logs.event("snapshot_failed", logging.DEBUG, path=job.files.path, reason=error)
            except Exception as error:
                logs.event("snapshot_failed", logging.ERROR, traceback=True, path=job.files.path, reason=error)
            finally:
                with self._lock:
                    self.look_at(job.position.stream)
                    if self._copying[job.files][1] is future:
                        del self._copying[job.files]

        with self._lock:
            run, now = self._run(job.position.stream), time.monotonic()
            current, is_due = self._copying.get(job.files), now >= run.tried.get(job.files, -math.inf) + pause
            if is_due and (after_current or not current) and not self._stopping.is_set():
                run.tried[job.files] = now
                pool = self._patient if job.backfill or worth is Worth.SPARE else self._urgent
                self._copying[job.files] = job.position.stream, (future := pool.submit(copy))

    def _copy(self, job: Job, worth: Worth, save: Save | None = None) -> None:
        """Copy a save, or what its copy lacks. A lack of room is noted. Raises CheckpointError."""
        if self.folder.snapshot == "none":
            return
        run, files = self._run(job.position.stream), job.files
        run.tried[files], save = time.monotonic(), save or self._save_of(job, run)
        token = self.snapshots.token_of(files, job.snapshot)
        parts = () if token else run.parts.get(files) or self.validate(job)
        if not (token or parts):
            return
        folder, inner = (save.folder, save.entry.removesuffix(files.entry)) if save else (as_path(files.folder), "")
        weights = {as_path(files.folder, part.name): part._replace(name=inner + part.name) for part in parts}
        held = manifest.parts if (manifest := self.snapshots.manifest(token)) else {p.name for p in weights.values()}
        others = [part for part in _rest_of(save) if part.name not in held]
        wanted = {
            folder / part.name: part for part in (others if self._takes_whole(job) and not job.is_unfinished else ())
        }
        probed = probe_files(job, self.folder)
        wanted |= {as_path(files.folder, part.name): part._replace(name=inner + part.name) for part in probed}
        pace = Pace(self._means.settings.read_rate, self._require_running)
        with Copier(pace) as copier:
            copier.hold([*weights, *wanted])
            # The models of one step's folder share its files, which the second then finds copied.
            with self._folder_locks[hash(folder) % len(self._folder_locks)] if inner else nullcontext():
                try:
                    if not token:
                        draft = Manifest(job, {}, 0, "", lacks=tuple(part.name for part in others), inner=inner)
                        is_new = files in run.waiting
                        token = copy_weights(self.snapshots, draft, folder, weights, worth, copier, is_new)
                        with self._lock:
                            if files not in run.waiting:
                                self.snapshots.mark_recorded(token)
                    if wanted or others:
                        copy_rest(self.snapshots, token, job, wanted, others, copier, bool(save and save.owns_folder))
                    run.without_room.pop(files, None)
                except NoRoom as error:
                    run.without_room[files] = str(error)
            if copier.has_reflinked is not None:
                self._is_reflinked = copier.has_reflinked
        run.is_cached = True

    def _is_slow(self, run: _Run) -> bool:
        """Whether a copy would keep the watcher's scans waiting."""
        return run.size >= min(_LARGE_DOWNLOAD if self._is_bucket else LARGE, self._means.settings.read_rate or LARGE)

    def _takes_whole(self, job: Job) -> bool:
        return self.folder.snapshot == "full" or (self.folder.snapshot == "auto" and job.position.client is None)

    def _save_of(self, job: Job, run: _Run, save: Save | None = None) -> Save | None:
        """None where there are only weights."""
        files, step = job.files, job.position.step
        if job.position.client is not None or not (save or job.has_companions or files.path == files.folder):
            return None
        try:
            with one_look(by_listing=True):
                return resume.own_files(
                    save or save_of(files, step, self.folder.follow_links), files, step, run.interval
                )
        except OSError:
            return None

    def _require_running(self) -> None:
        if self._stopping.is_set():
            raise OutOfResources("the daemon is stopping.")

    def _drop_from_cache(self, name: str, run: _Run, in_background: bool = False) -> None:
        run.is_cached = False
        for token in self.snapshots.of_stream(name):
            if not in_background:
                self.snapshots.drop_from_cache(token)
            elif not self._stopping.is_set():
                self._patient.submit(partial(self.snapshots.drop_from_cache, token))

    # Small questions.

    def _run(self, name: str) -> _Run:
        with self._lock:
            return self._runs.get(name) or self._runs.setdefault(name, _Run())

    def _expect_save(self, name: str, run: _Run, folder: str, is_looked_after: bool = True) -> None:
        if is_looked_after:
            self._live.add(name)
        if self.snapshots.shares_disk(as_path(folder)):
            self.snapshots.expect_save(name, run.size, run.live_until)

    def _is_present(self, files: FileSet) -> bool:
        """A bucket is not asked, since that costs money. Its saves count as gone, so that their copies are kept."""
        return not self._is_bucket and files.presence().has_same_bytes

    def _outlives_seconds(self, run: _Run) -> float:
        is_slow = run.size > policy.SMALL and not self._is_bucket and is_remote(self.folder.path)
        return _OUTLIVES_SECONDS + (run.size / _REMOTE_BYTES_PER_SECOND if is_slow else 0)

    def _has_ended(self, stream: StreamRow) -> bool:
        return stream.quiet_at is not None and stream.quiet_at < self._means.clock()

    def _keep_last(self, stream: StreamRow) -> int:
        """Late clients are compared with the global model that they started from."""
        return max(self.snapshots.keep_last, self.folder.federation.base_offset + 2 if stream.federation_id else 0)

    def _job_of(self, stream: StreamRow, row: CheckpointRow) -> Job:
        step, rank = resume.step_in_path(stream, row), AliasRank(stream.alias_rank)
        federation = stream.home if stream.federation_id else None
        position = StreamPosition(
            stream.name, step, row.epoch if step is not None else 0, rank, stream.home, federation
        )
        return Job(
            stream.folder,
            files_of(row),
            position,
            row.seen_at,
            has_companions=self._run(stream.name).has_companions,
            snapshot=row.snapshot,
        )


def _is_overdue(run: _Run, since: float) -> bool:
    """Whether a save has waited so long for its verdict that the trainer may delete what we still need."""
    return time.monotonic() - since > max((run.interval or 0) / 3, _FRESH_SECONDS)


def _rest_of(save: Save | None) -> list[FileStat]:
    return [member.stat for member in save.members if member.kind is not Kind.WEIGHTS] if save else []


def _size_of(save: Save | None) -> int:
    return sum(member.stat.size for member in save.members) if save else 0


def _no_room(severity: Severity, why: str) -> Problem:
    loss = "there may be no save to go back to" if severity == "warning" else "a slow fault may leave no good save"
    remedy = "Free some of the state folder's disk, or raise snapshots.budget."
    return Problem(
        SPACE_RULE, f"No room for a copy: {why}. Until there is, {loss}. {remedy}", subject=severity, severity=severity
    )
