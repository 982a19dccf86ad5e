"""Wires the parts together, starts them and stops them."""

import logging
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path

from apscheduler.executors.debug import DebugExecutor
from apscheduler.schedulers.background import BackgroundScheduler
from prometheus_client import disable_created_metrics

from monitor.config.settings import Settings, host_and_port
from monitor.daemon import systemd
from monitor.daemon.job import Job
from monitor.daemon.jobs.backlog import Backlog
from monitor.daemon.jobs.processor import JobProcessor
from monitor.daemon.jobs.workers import WorkerPool
from monitor.daemon.notify.webhook import Webhook
from monitor.daemon.periodic import PeriodicTasks
from monitor.daemon.reader_pool import ReaderPool
from monitor.daemon.snapshots.snapshotter import Snapshotter
from monitor.daemon.snapshots.store import Snapshots
from monitor.daemon.state import StateFolder
from monitor.daemon.watch.watcher import FolderWatcher
from monitor.diff.cluster import on_cluster
from monitor.diff.compare import ExecutionOptions, Progress
from monitor.errors import ServiceUnavailable, UserError
from monitor.store import address, checkpoints, federations
from monitor.store.database import Database, DatabaseBusy, DatabaseUnavailable
from monitor.store.diffs import TensorIds
from monitor.store.overview import Overview, overview
from monitor.util import logs
from monitor.util.text import printable
from monitor.web.exporter import Exporter, Server
from monitor.web.metrics import FolderHealth, Health

_COMPILE_FROM = 2_000_000
"""A reader lives long, so loading numba pays sooner than it does for one command."""
_TICK = 0.2
_STOP_SECONDS = 5.0


def run(settings: Settings, once: bool, progress: Progress) -> None:
    """Until SIGTERM or SIGINT or, with `once`, until what is there has been recorded. Raises UserError."""
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # In a thread of its own: the handler may interrupt the main thread while that holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stopping.set).start())
    url = address.parse(settings.database_text)
    logs.configure(
        settings.log_level, settings.log_format == "json", [*address.secrets(url), *filter(None, [settings.webhook])]
    )
    _check_folders(settings, once)
    with ExitStack() as stack:
        state = stack.enter_context(closing(StateFolder(settings.state_dir)))
        if url.drivername == "sqlite" and not Path(str(url.database)).parent.is_dir():
            raise UserError(f"{url.database}: its folder does not exist; create it, or give another --db.")
        daemon = _Daemon(settings, state, stack.enter_context(closing(Database(url))), once, stack)
        daemon.start(stack)
        daemon.wait(stopping, progress)
        systemd.notify("STOPPING=1")
    logs.event("stopped")


def _check_folders(settings: Settings, once: bool) -> None:
    if not settings.watch:
        raise UserError("nothing to watch; name a folder, or give a configuration with a [[watch]] section.")
    for folder in settings.watch:
        if folder.path.is_relative_to(settings.state_dir / "snapshots") or folder.path == settings.state_dir:
            raise UserError(f"{folder.path}: this is the state folder; give another --state-dir.")
        if once and not folder.path.is_dir():
            raise UserError(f"{folder.path}: no such folder; name the folder that the checkpoints are in.")


class _Daemon:
    def __init__(
        self, settings: Settings, state: StateFolder, database: Database, once: bool, stack: ExitStack
    ) -> None:
        self._settings, self._database, self._once = settings, database, once
        self._site = site = state.site(settings.site)
        self._ready = self._database_answers = False
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._exporter = Exporter(self._overview, self._health, self._healthy, settings.metrics.max_clients)
        self._server = None if once else stack.enter_context(Server(*host_and_port(settings.listen), self._exporter))
        self._backlog = backlog = Backlog(alias_delay=0) if once else Backlog()
        self._snapshots = snapshots = Snapshots(state.path / "snapshots", settings.snapshots, settings.read_rate)
        # Two pools, so that taking snapshots never waits for a comparison.
        self._surveyors = stack.enter_context(closing(ReaderPool()))
        self._readers = stack.enter_context(closing(ReaderPool(lambda: self._lanes.note_progress())))
        self._watchers = {
            name: FolderWatcher(
                name,
                Snapshotter(folder, self._surveyors, snapshots, settings.reader_timeout_seconds),
                backlog,
                state,
                once,
            )
            for name, folder in zip(state.names(settings.watch), settings.watch, strict=True)
        }
        execution = ExecutionOptions(
            settings.threads, settings.read_rate, on_cluster(settings.scheduler), _COMPILE_FROM
        )
        self._worker = JobProcessor(
            site,
            settings,
            database,
            TensorIds(database),
            snapshots,
            self._readers,
            backlog,
            self._watchers,
            execution,
            self._exporter.diff_duration.observe,
        )
        self._lanes: WorkerPool = WorkerPool(backlog, self._watchers, self._worker.process)
        self._upkeep = PeriodicTasks(site, settings, database, backlog, self._watchers)
        self._webhook = Webhook(settings.webhook, site, database, settings.event_hold_minutes * 60)

    def start(self, stack: ExitStack) -> None:
        stack.callback(self._stop)
        pending = [Job.from_json(text, token) for token, text in self._snapshots.recover()]
        pending = [job for job in pending if job.folder in self._watchers]
        known = self._open_history(first=True) or {}
        known |= {printable(job.version.path): job.version.signature for job in pending}
        self._backlog.add(pending)
        for watcher in self._watchers.values():
            prefix = printable(str(watcher.folder.path))
            watcher.tracker.know({path: signature for path, signature in known.items() if path.startswith(prefix)})
            watcher.start()
        listening = None
        if self._server:
            threading.Thread(target=self._server.serve_forever, args=[_TICK], daemon=True).start()
            stack.callback(self._server.shutdown)
            listening = "{}:{}".format(*self._server.server_address[:2])
            self._schedule(stack)
        logs.event("started", site=self._site, database=address.shown(self._database.url), listen=listening)
        systemd.notify("READY=1")

    def _open_history(self, first: bool = False) -> dict[str, str] | None:
        """Migrate, and tidy up after the last run. None while the database is away: snapshots go on without it."""
        try:
            self._database.migrate()
            with self._database.reading() as connection:
                known = checkpoints.signatures(connection, self._site)
                awaiting = federations.homes_awaiting(connection, self._site)
            base_offset = max(folder.federation.base_offset for folder in self._settings.watch)
            for stream in set(self._snapshots.recorded().values()):
                self._worker.release_spent(stream, base_offset)
            for row in awaiting:
                if row.folder in self._watchers:
                    self._worker.wake_awaiting(row.folder, row.home)
        except ServiceUnavailable as error:
            if self._once and not isinstance(error, DatabaseBusy):
                raise
            if first:
                logs.event("waiting", logging.WARNING, reason=error)
            return None
        self._ready = True
        self._exporter.refresh()
        return known

    def _schedule(self, stack: ExitStack) -> None:
        # A late run must still happen. Jobs only set a flag: a thread each does the work, so one that hangs harms none.
        defaults = {"misfire_grace_time": None, "coalesce": True}
        scheduler = BackgroundScheduler(executors={"default": DebugExecutor()}, job_defaults=defaults, timezone=UTC)
        for watcher in self._watchers.values():
            scheduler.add_job(watcher.rescan, "interval", seconds=self._settings.rescan_seconds)
        chores: list[tuple[Callable[[], None], float]] = [
            (self._upkeep.judge_rounds, 1),
            (self._upkeep.sweep, min(5, self._settings.rescan_seconds)),
            (self._deliver, 1 if self._settings.webhook else 60),
            (self._upkeep.prune, 3600),
            (self._snapshots.expire, 3600),
        ]
        for chore, seconds in chores:
            scheduler.add_job(self._on_call(chore), "interval", seconds=seconds, next_run_time=datetime.now(UTC))
        scheduler.start()
        stack.callback(scheduler.shutdown, wait=False)

    def _on_call(self, chore: Callable[[], None]) -> Callable[[], None]:
        called = threading.Event()

        def serve() -> None:
            while called.wait():
                called.clear()
                try:
                    if self._ready:
                        chore()
                except ServiceUnavailable:
                    pass  # ckptmon_database_up tells, and the next call tries again
                except Exception:
                    logs.event("upkeep_failed", logging.ERROR, traceback=not self._backlog.closed)

        threading.Thread(target=serve, daemon=True).start()
        return called.set

    def _deliver(self) -> None:
        self._webhook.deliver(lambda row: self._upkeep.is_catching_up(row.folder, row.stream, row.home))

    def wait(self, stopping: threading.Event, progress: Progress) -> None:
        started = backfilled = False
        fed_at = 0.0
        while not stopping.wait(_TICK if backfilled else _TICK / 10):
            if not self._ready and self._open_history() is None:
                stopping.wait(1)
            if self._ready and not started:
                self._lanes.start()
                started = True
            if time.monotonic() - fed_at > 1 and self._healthy():
                systemd.notify("WATCHDOG=1")
                fed_at = time.monotonic()
            if not backfilled:
                settled = all(watcher.settled.is_set() for watcher in self._watchers.values())
                backfilled = settled and not self._backlog
                progress(self._backlog.done, self._backlog.added + (not settled))
            if self._once and (away := self._lanes.waiting_for) and not isinstance(away, DatabaseBusy):
                raise away
            if self._once and backfilled and self._ready:
                self._upkeep.judge_rounds(now_or_never=True)
                for chore in (self._upkeep.sweep, self._upkeep.prune, self._snapshots.expire, self._deliver):
                    chore()
                return

    def _stop(self) -> None:
        """Whatever is under way is safe to drop: its snapshot or its file is met again at the next start."""
        for watcher in self._watchers.values():
            watcher.stop()
        self._lanes.stop()
        self._surveyors.close()
        self._readers.close()
        self._lanes.join(_STOP_SECONDS)

    def _overview(self) -> Overview:
        if not self._ready:
            return Overview()
        try:
            with self._database.reading() as connection:
                found = overview(connection, self._site)
        except ServiceUnavailable:
            self._database_answers = False
            raise
        self._database_answers = True
        return found

    def _healthy(self) -> bool:
        return not self._lanes.is_stuck(self._worker.timeout) and not all(i.stalled for i in self._watchers.values())

    def _health(self) -> Health:
        folders = {
            name: FolderHealth(watcher.feed.mode, watcher.last_scan_at, watcher.feed.unreadable_folders)
            for name, watcher in self._watchers.items()
        }
        database_up = self._database_answers and not isinstance(self._lanes.waiting_for, DatabaseUnavailable)
        return Health(
            len(self._backlog),
            self._snapshots.size,
            self._snapshots.room,
            database_up,
            self._settings.rescan_seconds,
            self._webhook.failures,
            folders,
        )
