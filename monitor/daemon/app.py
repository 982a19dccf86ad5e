"""Builds the daemon from its parts, starts them and stops them."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from monitor.config.settings import Settings
from monitor.copies.keeper import Keeper, Means
from monitor.copies.records import jobs_without_rows, pending_jobs
from monitor.copies.store import SnapshotStore, snapshots_folder
from monitor.daemon.backlog import Backlog, WorkerPool
from monitor.daemon.context import Clock, Context, HistoryKeeper, HistoryRewound
from monitor.daemon.follow_ups import FollowUps
from monitor.daemon.notifier import Notifier
from monitor.daemon.processor import JobProcessor
from monitor.daemon.renames import Renames
from monitor.daemon.state import StateFolder, claim_names
from monitor.daemon.supervisor import Supervisor, Task, TaskScheduler, configure_logs
from monitor.daemon.watcher import FolderWatcher
from monitor.diff.cluster import on_cluster
from monitor.diff.compare import ExecutionOptions, Progress
from monitor.errors import ServiceUnavailable, UserError
from monitor.history import identity, rounds, upkeep
from monitor.history.job import LARGE, Job
from monitor.history.reconcile import log_findings
from monitor.readers.pool import ReaderPool
from monitor.storage.connection import traffic
from monitor.store import address, federations, streams
from monitor.store.database import WRITE_SECONDS, Database
from monitor.store.failures import DatabaseBusy, DatabaseFull, DatabaseUnavailable, SchemaMissing
from monitor.store.rows import StreamRow
from monitor.util import logs
from monitor.util.process import handle_signals, notify_systemd, release_freed_memory
from monitor.web.access import DaemonMonitor, Health
from monitor.web.server import Server

if TYPE_CHECKING:
    from monitor.daemon.uploader import Uploader

_COMPILE_FROM = 2_000_000
"""A reader lives long, so loading numba pays sooner than it does for one command."""
_NEAR_RESERVE = 4 << 20
"""What the write-ahead log may grow by before SQLite empties it."""
_TICK = 0.2
_IDLE_SECONDS = 45.0
_STOP_SECONDS = 5.0


class FolderRenamed(Exception):
    """A folder's default name belongs to another at this site. The daemon is built again with the new name."""


def run(
    settings: Settings,
    once: bool,
    progress: Progress,
    clock: Clock = time.time,
    stop_asked: threading.Event | None = None,
) -> bool:
    """Run until SIGTERM or SIGINT or, with `once`, until what is there has been recorded. Raises UserError.

    `stop_asked` stands in for those signals. Returns False if one of them ended it.
    """
    stop_asked, url = stop_asked or handle_signals(), address.parse(settings.database_text)
    configure_logs(settings)
    _check_folders(settings, once)
    file = Path(str(url.database)) if url.drivername == "sqlite" else None
    with closing(StateFolder(settings.state_dir, file)) as state, closing(Database(url)) as database:
        if file and not file.parent.is_dir():
            raise UserError(f"{url.database}: its folder does not exist; create it, or give another --db.")
        while not stop_asked.is_set():
            with suppress(FolderRenamed), ExitStack() as stack:
                Daemon(settings, state, database, once, clock, stack).run(stop_asked, progress)
                notify_systemd("STOPPING=1")
                break
    logs.event("stopped")
    return not stop_asked.is_set()


def _check_folders(settings: Settings, once: bool) -> None:
    if not settings.watch:
        raise UserError("nothing to watch; name a folder, or give a configuration with a [[watch]] section.")
    for folder in settings.watch:
        if folder.path.is_relative_to(snapshots_folder(settings.state_dir)) or folder.path == settings.state_dir:
            raise UserError(f"{folder.path}: this is the state folder; give another --state-dir.")
        if once and not folder.path.is_dir():
            raise UserError(f"{folder.path}: no such folder; name the folder that the checkpoints are in.")


class Daemon:
    def __init__(
        self, settings: Settings, state: StateFolder, database: Database, once: bool, clock: Clock, stack: ExitStack
    ) -> None:
        folders = dict(zip(state.names(settings.watch), settings.watch, strict=True))
        site, self._state = state.site(settings.site), state
        sqlite_file = Path(str(database.url.database)) if database.url.drivername == "sqlite" else None
        state.announce([str(folder.path) for folder in settings.watch], sqlite_file)
        snapshots = SnapshotStore(state.path, settings.snapshots, clock, sqlite_file)
        execution = ExecutionOptions(
            settings.threads, settings.read_rate, on_cluster(settings.scheduler), _COMPILE_FROM
        )
        self._was_near_reserve, database.is_near_reserve = False, self._is_near_reserve
        self._history = HistoryKeeper(database, self._read_history)
        monitor = DaemonMonitor(self._health, self._history.has_opened.is_set)
        self._server = None if once else Server(settings, database, site, monitor)
        self._notifier = stack.enter_context(closing(Notifier(settings, site, database, clock, list(folders))))
        # Three pools, so that a snapshot never waits for a process to start because the others are busy.
        self._validators, readers, self._inspectors = (stack.enter_context(closing(ReaderPool())) for _ in range(3))
        self._validators.start_ahead()
        if once:
            readers.start_ahead()  # it loads its libraries while the history is opened
        self._means = Means(site, settings, database, self._history, snapshots, self._validators, clock)
        self._keepers = {name: Keeper(name, folder, self._means, self._is_behind) for name, folder in folders.items()}
        self._context = context = Context(
            site, settings, folders, database, self._history, snapshots, self._keepers, readers, execution, clock, once
        )

        self._supervisor = supervisor = Supervisor()
        self._backlog = backlog = Backlog(_is_slow, self._can_start, alias_delay=0 if once else 1)
        self._watchers = {
            name: FolderWatcher(
                name,
                self._keepers[name],
                backlog,
                state,
                once,
                clock,
                settings.rescan_seconds,
                self._inspectors,
                readers.start_ahead,
            )
            for name in folders
        }
        self._follow_ups = FollowUps(context, supervisor)
        self._renames = Renames(context, backlog, self._watchers)
        self._processor = JobProcessor(
            context, backlog, self._watchers, self._renames, self._follow_ups, monitor.diff_duration.observe
        )
        self._workers = WorkerPool(backlog, supervisor, self._processor.process, self._on_unavailable)
        self._periodic = PeriodicTasks(context, backlog, self._watchers)
        self._uploader = _uploader(context, self._is_idle) if settings.upstream else None
        self._is_renamed = False
        stack.callback(self._stop)

    def run(self, stop_asked: threading.Event, progress: Progress) -> None:
        self._start_watching()
        is_recording = is_backfilled = False
        fed_at = 0.0
        while not stop_asked.wait(_TICK if is_backfilled else _TICK / 10):
            if self._is_renamed:
                raise FolderRenamed
            if not is_recording:
                is_recording = self._start_recording(stop_asked)
            if time.monotonic() - fed_at > 1 and not self._needs_restart():
                notify_systemd("WATCHDOG=1")
                fed_at = time.monotonic()
            if not is_backfilled:
                is_settled = all(watcher.is_settled.is_set() for watcher in self._watchers.values())
                is_backfilled = is_settled and not self._backlog
                progress(self._backlog.done, self._backlog.added + (not is_settled))
            if self._context.once and is_recording and self._finish_single_run(is_backfilled, stop_asked):
                return

    def _start_watching(self) -> None:
        """Start all that works without the database, so that snapshots are taken while it is away."""
        context = self._context
        context.snapshots.recover()
        pending = pending_jobs(context.snapshots, context.folders)
        for job in (manifest.job for manifest in context.snapshots.all().values()):
            if job.folder not in self._keepers:
                self._keepers[job.folder] = Keeper(
                    job.folder, context.folder_of(job.folder, job.files.folder), self._means
                )
        if error := self._open_history():
            logs.event("waiting", logging.WARNING, reason=error)
        self._backlog.add(pending)
        for name, watcher in self._watchers.items():
            held = [manifest for manifest in context.snapshots.all().values() if manifest.job.folder == name]
            watcher.start(self._supervisor, held)
        if self._server:
            self._supervisor.start("http", self._server.run)
        listen, pages = (self._server.address, self._server.url) if self._server else (None, None)
        logs.event(
            "started", site=context.site, database=address.shown(context.database.url), listen=listen, pages=pages
        )
        notify_systemd("READY=1")

    def _open_history(self) -> ServiceUnavailable | None:
        """Returns why the database cannot be used yet. A single run waits only for another writer."""
        try:
            self._history.keep_open()
        except ServiceUnavailable as error:
            if self._context.once and not isinstance(error, DatabaseBusy):
                raise
            self._make_room(error)
            return error
        return None

    def _start_recording(self, stop_asked: threading.Event) -> bool:
        if not self._history.has_opened.is_set() and self._open_history():
            stop_asked.wait(1)
            return False
        self._workers.start()
        self._follow_ups.start()
        if not self._context.once:
            self._supervisor.start("scheduler", TaskScheduler(self._tasks(), self._supervisor).run)
        if self._uploader and not self._context.once:
            self._supervisor.start("upload", partial(self._uploader.run, self._supervisor))
        return True

    def _read_history(self) -> None:
        """Tell the parts what the database holds: at the start, and again after it has been restored."""
        context = self._context
        with context.database.writing() as connection:
            self._is_renamed = claim_names(connection, context.site, context.folders, self._state)
        if self._is_renamed:
            raise FolderRenamed
        with context.database.reading() as connection:
            known = {
                name: identity.known_saves(connection, context.site, name, context.folders) for name in self._watchers
            }
            awaiting = federations.homes_awaiting(connection, context.site)
        lost = jobs_without_rows(context.snapshots, context.database, context.site, context.folders)
        for name, watcher in self._watchers.items():
            watcher.know(*known[name], forget_others=self._history.has_opened.is_set())
        self._backlog.add(lost)
        for row in awaiting:
            if row.folder in self._watchers:
                self._processor.queue_awaiting_clients(row.folder, row.home)
        self._follow_ups.wake()
        if self._uploader:
            self._uploader.forget_position()

    def _tasks(self) -> list[Task]:
        context, periodic = self._context, self._periodic
        rescan = context.settings.rescan_seconds
        often = min(5, rescan)
        return [
            Task("database", self._check_database, often),
            Task("idle readers", self._end_idle_readers, 5),
            Task("rescans", self._rescan, rescan),
            Task("moved runs", self._renames.queue_moved, rescan),
            Task("rounds", periodic.judge_rounds, 1, longest_seconds=3600),
            Task("expiry of findings", periodic.close_expired_findings, often),
            Task("overdue", periodic.raise_overdue, often),
            Task("stream limits", periodic.report_stream_limits, often),
            Task("notifications", partial(self._notifier.deliver, periodic.is_catching_up), 1),
            Task("room on the disk", context.snapshots.give_back, 1),
            Task("expiry of snapshots", partial(self._settle_copies, self._keepers.keys() - context.folders), 3600),
            Task("retention", periodic.prune, 3600, longest_seconds=86_400),
        ]

    def _finish_single_run(self, is_backfilled: bool, stop_asked: threading.Event) -> bool:
        """For `once`: do the periodic work a single time when all is recorded. Raises what it cannot wait out."""
        waiting_for = self._workers.waiting_for
        if waiting_for and not isinstance(waiting_for, DatabaseBusy | HistoryRewound):
            raise waiting_for
        outage = next(filter(None, (each.outage or each.unavailable for each in self._watchers.values())), None)
        if error := outage or self._workers.unrecordable or self._follow_ups.error:
            raise error
        if not (is_backfilled and self._follow_ups.are_done()):
            return False
        if not self._backlog:
            self._renames.queue_moved()
        if self._backlog:
            return False
        periodic = self._periodic
        steps: list[Callable[[], None]] = [
            partial(periodic.judge_rounds, now_or_never=True),
            *(periodic.close_expired_findings, periodic.raise_overdue, periodic.report_stream_limits, periodic.prune),
            partial(self._settle_copies, self._keepers),
        ]
        for step in steps:
            step()
        try:
            if self._uploader:
                self._uploader.finish(stop_asked)
        finally:
            self._notifier.deliver(periodic.is_catching_up, wait=True)
        return True

    def _check_database(self) -> None:
        with suppress(FolderRenamed):
            self._history.keep_open()

    def _is_near_reserve(self) -> bool:
        """Whether the history is to take only summaries and findings. Each change is logged."""
        room = self._context.snapshots.history_room()
        is_near = room is not None and room < _NEAR_RESERVE
        if is_near != self._was_near_reserve:
            self._was_near_reserve, reason = is_near, "its disk is near the reserve" if is_near else None
            logs.event(
                "summaries_only" if is_near else "full_history",
                logging.WARNING if is_near else logging.INFO,
                reason=reason,
            )
        return is_near

    def _end_idle_readers(self) -> None:
        """One validator stays, since a snapshot must not wait for Python to load."""
        self._validators.end_idle(_IDLE_SECONDS, keep=1)
        self._inspectors.end_idle(_IDLE_SECONDS)
        self._context.readers.end_idle(_IDLE_SECONDS)
        release_freed_memory()

    def _rescan(self) -> None:
        for watcher in self._watchers.values():
            watcher.rescan()

    def _on_unavailable(self, error: ServiceUnavailable) -> None:
        self._make_room(error)
        if isinstance(error, SchemaMissing | HistoryRewound):
            with suppress(ServiceUnavailable):
                self._check_database()

    def _make_room(self, error: ServiceUnavailable) -> None:
        if isinstance(error, DatabaseFull):
            self._context.snapshots.make_room_for_history()

    def _settle_copies(self, folders: Iterable[str]) -> None:
        for name in folders:
            self._keepers[name].settle()

    def _is_behind(self, group: str) -> bool:
        return self._backlog.first_step(group) is not None

    def _can_start(self, job: Job) -> bool:
        """A checkpoint without a snapshot waits while its folder is away or hangs."""
        if self._keepers[job.folder].is_downloading(job):
            return False
        if (watcher := self._watchers.get(job.folder)) is None:
            return True
        if watcher.is_rereading and not watcher.is_stalled:  # its listing may show that streams have other names now
            return False
        return self._context.once or bool(job.failure or job.snapshot or watcher.is_watching)

    def _is_idle(self) -> bool:
        return not self._backlog and all(watcher.is_settled.is_set() for watcher in self._watchers.values())

    def _needs_restart(self) -> bool:
        """Whether work has stopped in a way that a restart may cure. Waiting for the database is not that."""
        is_stuck = self._workers.is_stuck(self._longest_job_seconds)
        return is_stuck or all(watcher.is_stalled for watcher in self._watchers.values())

    def _longest_job_seconds(self, job: Job) -> float:
        """Each reading at the slowest rate that a reader may have, and each write at its deadline."""
        return 8 * self._context.reader_timeout(job.files.size) + 4 * WRITE_SECONDS

    def _health(self) -> Health:
        context, parts = self._context, self._supervisor.parts()
        troubles = (self._history.trouble, self._workers.waiting_for)
        if any(isinstance(trouble, SchemaMissing) for trouble in troubles):
            parts["database"] = "its tables are missing or incomplete; see the log"
        if self._workers.is_stuck(self._longest_job_seconds):
            parts["recording"] = "a checkpoint has been in work for too long"
        for watcher in self._watchers.values():
            parts[watcher.part] = parts.get(watcher.part) or watcher.trouble
        return Health(
            backlog=len(self._backlog),
            snapshot_bytes=context.snapshots.size,
            snapshot_room=context.snapshots.room,
            database_up=not any(isinstance(trouble, DatabaseUnavailable) for trouble in troubles),
            rescan_seconds=context.settings.rescan_seconds,
            webhook_failures=self._notifier.webhook_failures,
            folders={name: watcher.health() for name, watcher in self._watchers.items()},
            parts=parts,
            notify_failures=self._notifier.notify_failures,
            summaries_only=self._is_near_reserve(),
            bucket_traffic=traffic.totals(),
            upstream=self._uploader.health() if self._uploader else None,
        )

    def _stop(self) -> None:
        """Stop every part. Work that is under way is safe to drop: the next start finds its snapshot or its file."""
        self._supervisor.stopping.set()
        for watcher in self._watchers.values():
            watcher.stop()
        self._backlog.close()
        self._follow_ups.wake()
        self._validators.close()
        self._inspectors.close()
        self._context.readers.close()
        if self._server:
            self._server.stop()
        self._supervisor.join(_STOP_SECONDS)


@dataclass(frozen=True)
class PeriodicTasks:
    """Has the history do its upkeep, for the streams that have no saves waiting."""

    context: Context
    backlog: Backlog
    watchers: Mapping[str, FolderWatcher]

    def is_catching_up(self, folder: str, stream: str, home: str) -> bool:
        """Whether checkpoints of the stream, or of its federation, may still be waiting to be recorded."""
        if folder in self.watchers and not self.watchers[folder].has_scanned.is_set():
            return True
        return any(self.backlog.first_step(group) is not None for group in (stream, home))

    def judge_rounds(self, now_or_never: bool = False) -> None:
        database, clock = self.context.database, self.context.clock
        with database.reading() as connection:
            with_work = federations.with_work(connection, self.context.site)
        for local in with_work:
            watcher = self.watchers.get(local.folder)
            if watcher and watcher.folder.federation.name and self.context.settings.upstream:
                continue  # the server judges it, with the other sites' clients
            while watcher and watcher.has_scanned.is_set() and not self.backlog.closed:
                with database.reading() as connection:
                    unrecorded = self.backlog.first_step(local.home)
                    number = rounds.next_due(connection, local, watcher.folder, unrecorded, now_or_never, clock())
                if number is None:
                    break
                with database.writing() as connection:
                    raised = rounds.judge(connection, local, watcher.folder, number, clock())
                for stream, finding in raised:
                    log_findings(stream, [finding])
                if raised:  # the global model's last good save may have moved back
                    watcher.keeper.look_at_all()

    def close_expired_findings(self) -> None:
        context = self.context
        upkeep.close_expired(context.database, context.site, context.settings, self._has_work, context.clock())

    def raise_overdue(self) -> None:
        context = self.context
        with context.database.reading() as connection:
            overdue = streams.overdue(connection, context.site, context.clock())
        for stream in overdue:
            watcher = self.watchers.get(stream.folder)
            if watcher and watcher.is_watching and not self._has_work(stream):
                with context.database.writing() as connection:
                    raised = upkeep.raise_overdue(connection, stream, watcher.folder, context.clock())
                log_findings(stream.name, raised)

    def report_stream_limits(self) -> None:
        context = self.context
        for name, watcher in self.watchers.items():
            if watcher.is_watching:
                excess = watcher.stream_limit.excess
                upkeep.report_stream_limit(
                    context.database, context.site, name, watcher.folder, excess, context.clock()
                )

    def prune(self) -> None:
        context = self.context
        upkeep.prune(context.database, context.site, context.settings.retention_days, context.clock())

    def _has_work(self, stream: StreamRow) -> bool:
        return self.is_catching_up(stream.folder, stream.name, stream.home)


def _uploader(context: Context, is_idle: Callable[[], bool]) -> "Uploader":
    from monitor.daemon.uploader import Uploader  # a daemon without an upstream loads no HTTP client

    return Uploader(context.settings, context.site, context.database, is_idle, context.clock)


def _is_slow(job: Job) -> bool:
    return job.files.size >= LARGE
